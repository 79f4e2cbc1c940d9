//! Adapts the number of rows per query to the size of the events.

use outboxd_core::{Event, ReadRequest};

use super::rows::{BatchOverflow, FetchResult};

/// The limit of the first batch. It is small, because an oversized batch is still transferred in full.
const INITIAL_EVENT_LIMIT: usize = 32;
/// A reduced limit doubles after a batch that is smaller than `max_bytes` divided by this.
const GROWTH_THRESHOLD_DIVISOR: usize = 3;

/// Chooses a row limit that keeps a batch within `max_bytes`, without the database measuring every payload.
pub struct AdaptiveBatchSize {
    /// Set while events are too large for a batch of `max_events`.
    reduced_limit: Option<usize>,
}

impl Default for AdaptiveBatchSize {
    fn default() -> Self {
        Self { reduced_limit: Some(INITIAL_EVENT_LIMIT) }
    }
}

impl AdaptiveBatchSize {
    /// Returns the number of rows to fetch for `request`, which is at least 1.
    pub fn get_event_limit(&self, request: &ReadRequest) -> usize {
        self.reduced_limit.unwrap_or(usize::MAX).min(request.max_events).max(1)
    }

    /// Adjusts the limit and returns the events, or `None` if they must be fetched again in a smaller batch.
    pub fn adapt_to_result(&mut self, result: FetchResult, request: &ReadRequest) -> Option<Vec<Event>> {
        let event_limit = self.get_event_limit(request);
        match result {
            Ok(events) => {
                if self.reduced_limit.is_some()
                    && events.iter().map(Event::size).sum::<usize>() < request.max_bytes / GROWTH_THRESHOLD_DIVISOR
                {
                    self.reduced_limit = Some(event_limit * 2).filter(|doubled| *doubled < request.max_events);
                }
                Some(events)
            }
            Err(BatchOverflow { fitting_event_count }) => {
                self.reduced_limit = Some((fitting_event_count * 3 / 4).min(event_limit / 2));
                None
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the event limit after `results`, for a request of at most 100 events and 3000 bytes.
    fn get_limit_after(results: impl IntoIterator<Item = FetchResult>) -> usize {
        let request = ReadRequest { max_events: 100, max_bytes: 3000, ..ReadRequest::default() };
        let mut batch_size = AdaptiveBatchSize::default();
        for result in results {
            let is_complete = result.is_ok();
            assert_eq!(batch_size.adapt_to_result(result, &request).is_some(), is_complete);
        }
        batch_size.get_event_limit(&request)
    }

    fn build_batch(payload_bytes: usize) -> FetchResult {
        Ok(vec![Event { payload: Some(vec![0; payload_bytes]), ..Event::default() }])
    }

    #[test]
    fn limit_doubles_after_small_batch_up_to_max_events() {
        assert_eq!(get_limit_after([build_batch(1000)]), 32);
        assert_eq!(get_limit_after([build_batch(999)]), 64);
        assert_eq!(get_limit_after([build_batch(999), build_batch(999)]), 100);
    }

    #[test]
    fn overflow_at_least_halves_limit_down_to_one() {
        for (fitting_event_count, expected) in [(31, 16), (10, 7), (1, 1)] {
            assert_eq!(get_limit_after([Err(BatchOverflow { fitting_event_count })]), expected);
        }
    }
}
