//! The [`Source`] of a replay.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use compact_str::ToCompactString;
use outboxd_core::{Event, EventBatch, ReadRequest, Source};
use tokio::time::Instant;
use uuid::Uuid;

use super::ReplayOptions;
use super::selection::{ID_BATCH_SIZE, SelectedEvents};
use crate::Result;
use crate::outbox::{IdFetcher, Outbox};
use crate::sql::Session;

/// Fetches the selected events, at no more than `max_events_per_second`.
pub struct ReplayReader {
    session: Session,
    outbox: Arc<Outbox>,
    selected: SelectedEvents,
    id_fetcher: IdFetcher,
    remaining_id_count: u64,
    generates_new_ids: bool,
    max_events_per_second: Option<NonZeroU32>,
    next_read_at: Instant,
}

impl ReplayReader {
    /// Creates a reader that fetches `selected` from `outbox`, through `session`.
    pub fn new(session: Session, outbox: Arc<Outbox>, selected: SelectedEvents, options: &ReplayOptions) -> Self {
        Self {
            session,
            outbox,
            remaining_id_count: selected.event_count,
            selected,
            id_fetcher: IdFetcher::default(),
            generates_new_ids: options.generates_new_ids,
            max_events_per_second: options.max_events_per_second,
            next_read_at: Instant::now(),
        }
    }

    /// Whether every selected event has been fetched.
    pub fn is_finished(&self) -> bool {
        self.remaining_id_count == 0 && self.id_fetcher.ids.is_empty()
    }

    /// Fetches the next batch. Omits the rows that have been deleted since they were selected.
    pub async fn fetch_events(&mut self, request: ReadRequest) -> Result<Vec<Event>> {
        if self.id_fetcher.ids.is_empty() {
            let ids = self.selected.ids.take(ID_BATCH_SIZE)?;
            self.remaining_id_count -= ids.len() as u64;
            self.id_fetcher.ids = ids.into();
        }
        let mut events = self
            .id_fetcher
            .fetch_next_batch(
                &mut self.session,
                &self.outbox.row_decoder,
                &request,
                &self.selected.settled_condition,
                None,
            )
            .await?;
        if self.generates_new_ids {
            for event in &mut events {
                event.id = Uuid::now_v7().to_compact_string();
            }
        }
        Ok(events)
    }
}

#[async_trait]
impl Source for ReplayReader {
    async fn read(&mut self, mut request: ReadRequest) -> Result<EventBatch> {
        const READS_PER_SECOND: u32 = 20;
        if let Some(rate) = self.max_events_per_second {
            // Do not compensate for a slow broker with a burst.
            self.next_read_at = self.next_read_at.max(Instant::now());
            tokio::time::sleep_until(self.next_read_at).await;
            request.max_events = request.max_events.min(rate.get().div_ceil(READS_PER_SECOND) as usize);
        }
        let events = self.fetch_events(request).await?;
        if let Some(rate) = self.max_events_per_second {
            self.next_read_at += Duration::from_secs(events.len() as u64) / rate.get();
        }
        Ok(EventBatch {
            events,
            has_more: !self.is_finished(),
            is_caught_up: self.is_finished(),
            ..EventBatch::default()
        })
    }
}
