//! Reads a change stream, and derives the table's progress from the stream's offset.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use outboxd_core::{Checkpoint, Event, Position, ReadRequest, RowId};
use tokio::time::Instant;

use super::deduplicator::Deduplicator;
use super::reconciliation::ReconciliationScan;
use super::{ChangeStream, LogOffset, ReadDeadline, StreamResult};
use crate::outbox::{AdaptiveBatchSize, CursorTracker, Outbox, TrackedPosition};
use crate::sql::{Cell, Session, Sql, build_lease_lost_error, require_guard, sql};
use crate::store::LogPosition;
use crate::throttle::Throttle;
use crate::{Result, Tuning};

const STALL_ALERT_INTERVAL_SECS: u64 = 60;

/// Reads events from a [`ChangeStream`], and looks their rows up in the table where necessary.
pub struct LogReader {
    /// The open stream.
    pub stream: Box<dyn ChangeStream>,
    /// Absent for table changes, whose events have no rows to look up.
    outbox: Option<Arc<Outbox>>,
    guard: Sql,
    cursor_tracker: Option<Box<dyn CursorTracker>>,
    watermarks: VecDeque<Watermark>,
    next_watermark_at: Instant,
    reconciliation: ReconciliationScan,
    /// Rows that have yet to be looked up in the table, each with its event from the log, if there is one.
    rows_to_look_up: Vec<(RowId, Option<Event>)>,
    batch_size: AdaptiveBatchSize,
    /// The stream's read offset, and the time at which the stream last made progress.
    last_advance: (LogOffset, Instant),
    stall_threshold: Duration,
    stall_alert_throttle: Throttle,
}

/// The result of [`LogReader::read`].
#[derive(Default)]
pub struct LogReadResult {
    /// The events to publish, in order.
    pub events: Vec<Event>,
    /// The position just after `events`, or `None` if they are only a part of a batch.
    pub position: Option<LogPosition>,
    /// The latest watermark that `events` reach.
    pub watermark: Option<Watermark>,
}

/// A time at which the log's end offset was recorded. When the stream reaches that offset, everything committed before
/// that time has been read.
pub struct Watermark {
    /// The time, on the database's clock.
    pub time_micros: i64,
    /// The position of a cursor table at that time.
    pub cursor_position: Option<Position>,
    end_offset: LogOffset,
}

impl LogReader {
    /// Creates a reader. It fails with a lost lease when it finds `guard` false.
    pub fn new(
        stream: Box<dyn ChangeStream>,
        outbox: Option<Arc<Outbox>>,
        checkpoint: Option<&Checkpoint>,
        guard: Sql,
        tuning: &Tuning,
    ) -> Result<Self> {
        let cursor = outbox.as_ref().and_then(|outbox| outbox.get_cursor());
        let cursor_tracker = cursor.map(|cursor| cursor.create_tracker(checkpoint)).transpose()?;
        Ok(Self {
            stream,
            outbox,
            guard,
            cursor_tracker,
            watermarks: VecDeque::new(),
            next_watermark_at: Instant::now(),
            reconciliation: ReconciliationScan::new(tuning.reconciliation_interval),
            rows_to_look_up: Vec::new(),
            batch_size: AdaptiveBatchSize::default(),
            last_advance: (0, Instant::now()),
            stall_threshold: tuning.log_stall_threshold,
            stall_alert_throttle: Throttle::from_secs(STALL_ALERT_INTERVAL_SECS),
        })
    }

    /// Reads the next events. Returns no later than when the stream reaches `target_offset`.
    pub async fn read(
        &mut self,
        session: &mut Session,
        request: &ReadRequest,
        deduplicator: &Deduplicator,
        target_offset: LogOffset,
    ) -> StreamResult<LogReadResult> {
        let mut events = Vec::new();
        if let Some(outbox) = &self.outbox
            && self.rows_to_look_up.is_empty()
            && self.reconciliation.has_missed_rows(self.stream.get_read_offset())
        {
            let missed_rows = self.reconciliation.take_missed_rows(session, outbox).await?;
            self.rows_to_look_up = missed_rows.into_iter().map(|row| (row, None)).collect();
        }
        if self.rows_to_look_up.is_empty() {
            if Instant::now() >= self.next_watermark_at {
                self.record_watermark(session, deduplicator).await?;
            }
            let deadline_offset =
                self.watermarks.front().map_or(target_offset, |oldest| oldest.end_offset.min(target_offset));
            let deadline = ReadDeadline { time: self.next_watermark_at, offset: deadline_offset };
            let batch = self.stream.read(session, request, deadline).await?;
            if batch.has_new_layout {
                require_guard(session, &self.guard).await?;
            }
            self.detect_stall(!batch.events.is_empty(), session.dialect.log_stall_hint);
            self.reconciliation.remove_logged_rows(&batch.events);
            let mut needs_lookup = false;
            if let Some(outbox) = &self.outbox {
                outbox.row_decoder.require_no_large_object_ids(session, &batch.events).await?;
                needs_lookup = batch.is_partial || uses_marker_column(outbox);
            }
            if needs_lookup {
                self.rows_to_look_up = batch.events.into_iter().map(|event| (event.row.clone(), Some(event))).collect();
            } else {
                events = batch.events;
            }
        }
        if !self.rows_to_look_up.is_empty()
            && let Some(outbox) = self.outbox.clone()
        {
            events = self.look_up_rows(session, &outbox, request).await?;
        }
        if !self.rows_to_look_up.is_empty() {
            return Ok(LogReadResult { events, ..LogReadResult::default() });
        }
        let read_offset = self.stream.get_read_offset();
        let is_passed = |watermark: &mut Watermark| {
            watermark.end_offset <= read_offset && !self.reconciliation.has_missed_rows(read_offset)
        };
        let watermark = std::iter::from_fn(|| self.watermarks.pop_front_if(is_passed)).last();
        Ok(LogReadResult { events, position: Some(self.stream.get_position()), watermark })
    }

    /// Discards the watermarks, so that the next one is later than every row that was read from the table meanwhile.
    pub fn clear_watermarks(&mut self) {
        self.watermarks.clear();
        self.next_watermark_at = Instant::now();
    }

    async fn record_watermark(&mut self, session: &mut Session, deduplicator: &Deduplicator) -> StreamResult<()> {
        const WATERMARK_INTERVAL: Duration = Duration::from_millis(500);
        const MAX_WATERMARKS: usize = 64;
        if let Some(outbox) = &self.outbox
            && let Some(unsettled) = deduplicator.get_unsettled_row_ids()
        {
            self.reconciliation.list_candidates(session, outbox, unsettled).await?;
        }
        let query = sql!("SELECT {now}, {guard}", now = session.dialect.current_time_micros, guard = &self.guard);
        let Some((time_micros, true)) = session.fetch_optional::<(i64, bool)>(&query).await? else {
            return Err(build_lease_lost_error().into());
        };
        let mut cursor_position = None;
        if let Some(outbox) = &self.outbox
            && let Some(cursor_tracker) = &mut self.cursor_tracker
        {
            match cursor_tracker.read_current_position(session, outbox).await? {
                TrackedPosition::Known(position) => cursor_position = Some(position),
                TrackedPosition::UnloggedRows(reason) => return Err(super::StreamError::UnloggedRows(reason)),
            }
        }
        let end_offset = self.stream.read_end_offset(session).await?;
        self.reconciliation.record_end_offset(end_offset);
        self.watermarks.truncate(MAX_WATERMARKS - 1);
        self.watermarks.push_back(Watermark { time_micros, cursor_position, end_offset });
        self.next_watermark_at = Instant::now() + WATERMARK_INTERVAL;
        Ok(())
    }

    /// Logs a warning if the stream has stalled. Each lease renewal is in the log, so a healthy stream always advances.
    fn detect_stall(&mut self, has_rows: bool, hint: &str) {
        let (read_offset, advanced_at) = &mut self.last_advance;
        if has_rows || self.stream.get_read_offset() != *read_offset {
            *read_offset = self.stream.get_read_offset();
            *advanced_at = Instant::now();
        } else if advanced_at.elapsed() > self.stall_threshold && self.stall_alert_throttle.try_acquire() {
            tracing::warn!(
                code = "log_stalled",
                stalled_seconds = advanced_at.elapsed().as_secs(),
                "the log has not advanced for {} s: the server is sending a huge transaction, or waits for a standby{}",
                advanced_at.elapsed().as_secs(),
                hint
            );
        }
    }

    /// Returns the next `rows_to_look_up` as a poll would read them now. Uses the event from the log only if the row
    /// has been deleted or replaced.
    async fn look_up_rows(
        &mut self,
        session: &mut Session,
        outbox: &Outbox,
        request: &ReadRequest,
    ) -> Result<Vec<Event>> {
        let Outbox { row_decoder, progress, .. } = outbox;
        let is_pending =
            if uses_marker_column(outbox) { progress.build_unindexed_pending_condition(true) } else { "1".into() };
        loop {
            let row_count = self.batch_size.get_event_limit(request).min(self.rows_to_look_up.len());
            let ids: Vec<RowId> = self.rows_to_look_up[..row_count].iter().map(|(row, _)| row.clone()).collect();
            let query =
                row_decoder.build_fetch_query(&ids, &Sql::join([&is_pending, &self.guard], ", "), &"TRUE".into());
            let mut pending_flags = Vec::new();
            let mut is_guard_true = true;
            let visit_row = &mut |cells: &[Cell<'_>]| {
                let [pending_cell, guard_cell, ..] = cells else {
                    is_guard_true = false;
                    return;
                };
                pending_flags.push(pending_cell.is_true());
                is_guard_true = guard_cell.is_true();
            };
            let fetched = row_decoder.fetch_events(session, &query, request.max_bytes, visit_row).await?;
            if !is_guard_true {
                return Err(build_lease_lost_error());
            }
            let Some(current_rows) = self.batch_size.adapt_to_result(fetched, request) else { continue };
            let build_entry = |(event, is_pending): (Event, bool)| (event.row.clone(), (event, is_pending));
            let mut current_rows: HashMap<RowId, (Event, bool)> =
                current_rows.into_iter().zip(pending_flags).map(build_entry).collect();
            let select_event = |(row, logged): (RowId, Option<Event>)| match current_rows.get(&row) {
                Some((current, _)) if !is_id_reused(outbox, logged.as_ref(), current) => {
                    current_rows.remove(&row).and_then(|(current, is_pending)| is_pending.then_some(current))
                }
                _ => logged,
            };
            return Ok(self.rows_to_look_up.drain(..row_count).filter_map(select_event).collect());
        }
    }
}

fn uses_marker_column(outbox: &Outbox) -> bool {
    outbox.records_progress_in_rows() && outbox.progress.get_marker_column().is_some()
}

/// Whether `current` is a later row with the id of the `logged` one. A partly logged row cannot be compared.
fn is_id_reused(outbox: &Outbox, logged: Option<&Event>, current: &Event) -> bool {
    let logged = logged.filter(|logged| logged.decode_error.is_none());
    logged.is_some_and(|logged| {
        !outbox.compute_row_identity(logged).has_same_metadata(&outbox.compute_row_identity(current))
    })
}
