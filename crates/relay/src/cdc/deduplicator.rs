//! Prevents a row that is read from both the table and the log from being published twice.

use std::hash::Hash;

use foldhash::HashSet;
use outboxd_core::{Event, RowId};
use xxhash_rust::xxh3::Xxh3;

/// Tracks the events that the source has returned.
pub struct Deduplicator {
    /// Rows that were returned, and are pending only until they are settled. `None` if rows do not record progress.
    unsettled_row_ids: Option<HashSet<RowId>>,
    /// Hashes of the latest events from the table, in two generations, newest first. An older event that is also in the
    /// log is published twice.
    table_event_hashes: [HashSet<u128>; 2],
}

impl Deduplicator {
    /// Creates a deduplicator, which tracks unsettled rows only if `records_progress_in_rows` is true.
    pub fn new(records_progress_in_rows: bool) -> Self {
        Self {
            unsettled_row_ids: records_progress_in_rows.then(HashSet::default),
            table_event_hashes: Default::default(),
        }
    }

    /// Stops tracking `row_ids`, which have been settled.
    pub fn remove_settled_rows(&mut self, row_ids: &[RowId]) {
        if let Some(unsettled) = &mut self.unsettled_row_ids {
            for row_id in row_ids {
                unsettled.remove(row_id);
            }
        }
    }

    /// Returns the rows that were returned and are not settled, or `None` if rows do not record progress.
    pub fn get_unsettled_row_ids(&self) -> Option<&HashSet<RowId>> {
        self.unsettled_row_ids.as_ref()
    }

    /// Removes the `events` whose rows are already awaiting settlement, and records the rest.
    pub fn deduplicate_table_events(&mut self, events: &mut Vec<Event>) {
        const MAX_HASHES_PER_GENERATION: usize = 100_000;
        if let Some(unsettled) = &mut self.unsettled_row_ids {
            events.retain(|event| unsettled.insert(event.row.clone()));
        }
        if self.table_event_hashes[0].len() >= MAX_HASHES_PER_GENERATION {
            self.table_event_hashes[1] = std::mem::take(&mut self.table_event_hashes[0]);
        }
        self.table_event_hashes[0].extend(events.iter().map(hash_event));
    }

    /// Removes the `events` that were already read from the table, and records the rest as unsettled.
    pub fn deduplicate_log_events(&mut self, events: &mut Vec<Event>) {
        if self.table_event_hashes.iter().any(|generation| !generation.is_empty()) {
            events.retain(|event| {
                let hash = hash_event(event);
                !self.table_event_hashes.iter_mut().any(|generation| generation.remove(&hash))
            });
        }
        if let Some(unsettled) = &mut self.unsettled_row_ids {
            unsettled.extend(events.iter().map(|event| event.row.clone()));
        }
    }

    /// Clears the hashes. Call it when the log has been read past every event that came from the table.
    pub fn clear_table_event_hashes(&mut self) {
        self.table_event_hashes = Default::default();
    }
}

/// Hashes the content as well as the row id, because a later row may reuse the id.
fn hash_event(event: &Event) -> u128 {
    let mut hasher = Xxh3::new();
    (&event.row, &event.id, &event.aggregate_id, &event.event_type, event.occurred_at, &event.payload)
        .hash(&mut hasher);
    hasher.digest128()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_events(row_ids: impl IntoIterator<Item = i64>) -> Vec<Event> {
        row_ids.into_iter().map(|row_id| Event { row: RowId::Int(row_id), ..Event::default() }).collect()
    }

    fn read_table(deduplicator: &mut Deduplicator, mut events: Vec<Event>) -> Vec<Event> {
        deduplicator.deduplicate_table_events(&mut events);
        events
    }

    fn read_log(deduplicator: &mut Deduplicator, mut events: Vec<Event>) -> Vec<Event> {
        deduplicator.deduplicate_log_events(&mut events);
        events
    }

    #[test]
    fn table_event_suppresses_its_log_event_once() {
        let deduplicator = &mut Deduplicator::new(false);
        read_table(deduplicator, build_events([1, 2]));
        assert_eq!(read_log(deduplicator, build_events([2, 3])), build_events([3]));
        assert_eq!(read_log(deduplicator, build_events([2])), build_events([2]));
        deduplicator.clear_table_event_hashes();
        assert_eq!(read_log(deduplicator, build_events([1])), build_events([1]));
    }

    #[test]
    fn log_event_that_reuses_a_row_id_is_kept() {
        let deduplicator = &mut Deduplicator::new(true);
        read_table(deduplicator, build_events([1]));
        let events = vec![Event { row: RowId::Int(1), payload: Some(b"later".to_vec()), ..Event::default() }];
        assert_eq!(read_log(deduplicator, events.clone()), events);
    }

    #[test]
    fn table_scan_skips_a_returned_row_until_it_is_settled() {
        let deduplicator = &mut Deduplicator::new(true);
        read_log(deduplicator, build_events([1]));
        assert_eq!(read_table(deduplicator, build_events([1, 2])), build_events([2]));
        deduplicator.remove_settled_rows(&[RowId::Int(1)]);
        assert_eq!(read_table(deduplicator, build_events([1, 2])), build_events([1]));
    }

    #[test]
    fn only_two_generations_of_hashes_are_kept() {
        let deduplicator = &mut Deduplicator::new(false);
        for row_ids in [0..100_000, 100_000..200_000, 200_000..200_001] {
            read_table(deduplicator, build_events(row_ids));
        }
        assert_eq!(read_log(deduplicator, build_events([99_999, 100_000, 200_000])), build_events([99_999]));
    }
}
