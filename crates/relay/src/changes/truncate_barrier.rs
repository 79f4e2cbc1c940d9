//! Orders truncations. A truncation has no key and affects every key, so no other event may be in flight with it.

use std::time::Duration;

use async_trait::async_trait;
use outboxd_core::{Event, EventBatch, Position, ReadRequest, Source};

use crate::Result;

const SETTLEMENT_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Wraps a source that returns each truncation in its own batch. Waits for settlement before and after that batch.
pub struct TruncateBarrier<S> {
    source: S,
    last_log_position: Option<Position>,
    /// Whether reads return no events until `last_log_position` is stored.
    is_blocking: bool,
    pending_truncation: Option<EventBatch>,
}

impl<S> TruncateBarrier<S> {
    /// Wraps `source`.
    pub fn new(source: S) -> Self {
        Self { source, last_log_position: None, is_blocking: false, pending_truncation: None }
    }
}

#[async_trait]
impl<S: Source> Source for TruncateBarrier<S> {
    async fn read(&mut self, request: ReadRequest) -> Result<EventBatch> {
        if self.is_blocking && request.stored_log_position != self.last_log_position {
            tokio::time::sleep(SETTLEMENT_POLL_INTERVAL).await;
            return Ok(EventBatch { has_more: true, ..EventBatch::default() });
        }
        self.is_blocking = self.pending_truncation.is_some();
        let batch = match self.pending_truncation.take() {
            Some(batch) => batch,
            None => self.source.read(request).await?,
        };
        if !self.is_blocking && batch.events.first().is_some_and(is_truncation) {
            self.pending_truncation = Some(batch);
            self.is_blocking = true;
            return Ok(EventBatch { has_more: true, ..EventBatch::default() });
        }
        self.last_log_position = batch.log_position.clone().or(self.last_log_position.take());
        Ok(batch)
    }

    async fn finish(&mut self, stored_log_position: Option<Position>) {
        self.source.finish(stored_log_position).await;
    }
}

/// Whether `event`, a change of a captured table, is a truncation.
pub fn is_truncation(event: &Event) -> bool {
    event.aggregate_id.is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    struct ScriptedSource(std::vec::IntoIter<EventBatch>);

    #[async_trait]
    impl Source for ScriptedSource {
        async fn read(&mut self, _: ReadRequest) -> Result<EventBatch> {
            Ok(self.0.next().unwrap_or_default())
        }
    }

    fn build_batch(key: Option<&str>, position: &str) -> EventBatch {
        let event = Event { aggregate_id: key.map(Into::into), ..Event::default() };
        EventBatch { events: vec![event], log_position: Some(position.into()), ..EventBatch::default() }
    }

    #[tokio::test]
    async fn truncation_waits_for_earlier_events_and_blocks_later_ones() {
        let batches = vec![
            build_batch(Some("a"), "1"),
            build_batch(None, "2"),
            build_batch(Some("a"), "3"),
            build_batch(Some("a"), "4"),
        ];
        let mut barrier = TruncateBarrier::new(ScriptedSource(batches.into_iter()));
        for (stored_position, expected_position) in [
            (None, Some("1")),
            (None, None),
            (None, None),
            (Some("1"), Some("2")),
            (Some("1"), None),
            (Some("2"), Some("3")),
            (Some("2"), Some("4")),
        ] {
            let request =
                ReadRequest { stored_log_position: stored_position.map(Position::from), ..ReadRequest::default() };
            let batch = barrier.read(request).await.unwrap();
            assert_eq!(batch.log_position.as_deref(), expected_position);
            assert_eq!(batch.events.is_empty(), expected_position.is_none());
        }
    }
}
