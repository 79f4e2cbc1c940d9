//! Fetches a list of rows by id, in batches.

use std::collections::VecDeque;

use foldhash::HashMap;
use outboxd_core::{Event, ReadRequest, RowId};

use super::{AdaptiveBatchSize, RowDecoder};
use crate::Result;
use crate::sql::{Cell, Session, Sql, build_lease_lost_error};

/// A queue of row ids whose events are fetched in order.
#[derive(Default)]
pub struct IdFetcher {
    /// The ids that have not been fetched yet, in order.
    pub ids: VecDeque<RowId>,
    batch_size: AdaptiveBatchSize,
}

impl IdFetcher {
    /// Takes the next batch of ids, and returns the events of the rows that meet `condition`. Fails with a lost lease
    /// if `guard` is false.
    pub async fn fetch_next_batch(
        &mut self,
        session: &mut Session,
        row_decoder: &RowDecoder,
        request: &ReadRequest,
        condition: &Sql,
        guard: Option<&Sql>,
    ) -> Result<Vec<Event>> {
        while !self.ids.is_empty() {
            let id_count = self.batch_size.get_event_limit(request).min(self.ids.len());
            let ids = &self.ids.make_contiguous()[..id_count];
            let mut is_guard_true = true;
            let read_guard =
                &mut |cells: &[Cell<'_>]| is_guard_true = matches!(cells, [guard_value, ..] if guard_value.is_true());
            let query = row_decoder.build_fetch_query(ids, guard.unwrap_or(&"1".into()), condition);
            let result = row_decoder.fetch_events(session, &query, request.max_bytes, read_guard).await?;
            if !is_guard_true {
                return Err(build_lease_lost_error());
            }
            if let Some(mut events) = self.batch_size.adapt_to_result(result, request) {
                if !events.iter().map(|event| &event.row).eq(ids) {
                    let index_by_id: HashMap<&RowId, usize> = ids.iter().zip(0..).collect();
                    events.sort_by_cached_key(|event| index_by_id.get(&event.row).copied());
                }
                self.ids.drain(..id_count);
                return Ok(events);
            }
        }
        Ok(Vec::new())
    }
}
