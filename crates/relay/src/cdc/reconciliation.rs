//! Finds pending rows that are not in the log: those written with logging off, or made pending by an update.

use std::time::Duration;

use foldhash::{HashMap, HashSet};
use outboxd_core::{Event, RowId};
use tokio::time::Instant;

use super::{LogOffset, StreamError, StreamResult};
use crate::Result;
use crate::outbox::Outbox;
use crate::sql::{Session, sql};
use crate::throttle::Throttle;

/// Periodically lists pending rows, and reports those that the log does not deliver.
pub struct ReconciliationScan {
    /// Rows that were pending and have not come from the log since, each with its index in the listed order.
    candidate_rows: HashMap<RowId, usize>,
    /// The log's end offset just after `candidate_rows` were listed.
    due_offset: Option<LogOffset>,
    next_scan_at: Instant,
    min_scan_interval: Duration,
    alert_throttle: Throttle,
}

impl ReconciliationScan {
    /// Creates a scan that is due immediately.
    pub fn new(min_scan_interval: Duration) -> Self {
        Self {
            candidate_rows: HashMap::default(),
            due_offset: None,
            next_scan_at: Instant::now(),
            min_scan_interval,
            alert_throttle: Throttle::from_secs(ALERT_INTERVAL_SECS),
        }
    }

    /// Lists the pending rows that are not in `unsettled`, if a scan is due. Call [`Self::record_end_offset`]
    /// afterwards.
    pub async fn list_candidates(
        &mut self,
        session: &mut Session,
        outbox: &Outbox,
        unsettled: &HashSet<RowId>,
    ) -> Result<()> {
        let started_at = Instant::now();
        if self.candidate_rows.is_empty() && started_at >= self.next_scan_at {
            let pending = outbox.list_pending_ids(session, "", unsettled.len() + MAX_CANDIDATE_ROWS).await?;
            self.candidate_rows = pending.into_iter().filter(|row| !unsettled.contains(row)).zip(0..).collect();
            self.due_offset = None;
            // Slow scans run less often, so that a table with no suitable index does not keep the database busy.
            self.next_scan_at =
                Instant::now() + (started_at.elapsed() * SCAN_INTERVAL_FACTOR).max(self.min_scan_interval);
        }
        Ok(())
    }

    /// Records the first `end_offset` that is read after the candidates were listed.
    pub fn record_end_offset(&mut self, end_offset: LogOffset) {
        self.due_offset.get_or_insert(end_offset);
    }

    /// Removes the rows of `events`, which came from the log, from the candidates.
    pub fn remove_logged_rows(&mut self, events: &[Event]) {
        if !self.candidate_rows.is_empty() {
            for event in events {
                self.candidate_rows.remove(&event.row);
            }
        }
    }

    /// Whether candidates remain although `read_offset` is past where they should have been in the log.
    pub fn has_missed_rows(&self, read_offset: LogOffset) -> bool {
        !self.candidate_rows.is_empty() && self.due_offset.is_some_and(|due_offset| due_offset <= read_offset)
    }

    /// Removes the candidates, and returns those that are still pending, in order. Returns
    /// [`StreamError::UnloggedRows`] if there may be many more.
    pub async fn take_missed_rows(&mut self, session: &mut Session, outbox: &Outbox) -> StreamResult<Vec<RowId>> {
        let Outbox { table, row_decoder, progress, .. } = outbox;
        let candidates = std::mem::take(&mut self.candidate_rows);
        let ids: Vec<_> = candidates.keys().cloned().collect();
        let pending = progress.build_unindexed_pending_condition(true);
        let mut missed_rows =
            row_decoder.filter_ids(session, &table.sql, &ids, &sql!("AND {pending}", pending)).await?;
        let message = format!("{table} has pending rows that the log does not show as inserts");
        if missed_rows.len() > MAX_CANDIDATE_ROWS / 2 {
            return Err(StreamError::UnloggedRows(message));
        }
        if !missed_rows.is_empty() && self.alert_throttle.try_acquire() {
            tracing::warn!(
                code = "unlogged_rows",
                row_count = missed_rows.len(),
                "{message}; publishing them from the table"
            );
        }
        missed_rows.sort_by_key(|row| candidates.get(row));
        Ok(missed_rows)
    }
}

const MAX_CANDIDATE_ROWS: usize = 16_384;
const ALERT_INTERVAL_SECS: u64 = 60;
/// The interval between scans is at least this multiple of the last scan's duration.
const SCAN_INTERVAL_FACTOR: u32 = 20;
