//! Polls a cursor table, one snapshot window at a time and each window in id order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use outboxd_core::{Checkpoint, Event, EventBatch, ReadRequest, Source};

use super::extent::{ExtentCheck, ExtentSchedule};
use super::low_watermark::LowWatermarkTracker;
use super::position::{CursorPosition, RowReference, Snapshot, build_after_row_condition};
use super::require_sequence_ahead;
use crate::Result;
use crate::outbox::{AdaptiveBatchSize, Outbox};
use crate::sql::{Cell, FromRow, Session, Sql, build_lease_lost_error, sql};

/// The [`Source`] that polls a cursor table.
pub struct CursorReader {
    session: Session,
    outbox: Arc<Outbox>,
    guard: Sql,
    position: CursorPosition,
    /// The last settled row of a window that an earlier relay left unfinished.
    resume_after_id: Option<i64>,
    window: Option<SnapshotWindow>,
    low_watermark_tracker: LowWatermarkTracker,
    /// The highest id that has been read from the open window, including by an earlier relay.
    max_read_id: Option<i64>,
    extent_schedule: ExtentSchedule,
    /// Whether the last window was empty.
    is_idle: bool,
    batch_size: AdaptiveBatchSize,
    /// Whether the last window was large. If so, the next one skips [`Self::read_small_window`].
    was_last_window_large: bool,
}

impl CursorReader {
    /// Creates a reader that resumes from `checkpoint`. Its reads fail unless `guard` holds.
    pub fn new(session: Session, outbox: Arc<Outbox>, checkpoint: Option<Checkpoint>, guard: Sql) -> Result<Self> {
        Ok(Self {
            session,
            outbox,
            guard,
            position: CursorPosition::from_checkpoint(checkpoint.as_ref())?,
            resume_after_id: checkpoint.as_ref().and_then(|checkpoint| checkpoint.row_id),
            window: None,
            low_watermark_tracker: LowWatermarkTracker::default(),
            max_read_id: checkpoint.and_then(|checkpoint| checkpoint.row_id),
            extent_schedule: ExtentSchedule::new(),
            is_idle: false,
            batch_size: AdaptiveBatchSize::default(),
            was_last_window_large: false,
        })
    }

    /// Checks for rows that the position would skip, and records the table's current extent in the position.
    async fn refresh_extent(&mut self) -> Result<()> {
        let start_time = Instant::now();
        let extent_check = ExtentCheck::read(&mut self.session, &self.outbox, &self.position, &self.guard).await?;
        extent_check.require_no_foreign_rows(&mut self.session, &self.outbox, &self.position).await?;
        let mut extent = extent_check.extent;
        // The table's last id is lower than the position's if its last rows have been deleted.
        extent.last_id = extent.last_id.min(self.position.last_id.unwrap_or(i64::MAX));
        self.position.last_id = Some(extent.last_id);
        self.position.extent = Some(extent);
        self.extent_schedule.record_check(start_time);
        Ok(())
    }

    /// Reads a whole window with one query. Returns `None` if the window exceeds the event limit or the byte limit.
    async fn read_small_window(&mut self, settled: &Snapshot, request: &ReadRequest) -> Result<Option<EventBatch>> {
        let table = &self.outbox.table.sql;
        let limit = MAX_SMALL_WINDOW_EVENTS.min(self.batch_size.get_event_limit(request));
        let query = sql!(
            include_str!("small_window.sql"),
            table,
            limit = limit + 1,
            last_id = self.position.last_id.unwrap_or(i64::MAX),
            is_visible = settled.build_visibility_condition(),
            header_query = self.build_header_query(),
            columns = self.outbox.row_decoder.get_select_list(),
            xmax = settled.build_xmax_sql(),
            in_progress = settled.build_in_progress_sql(),
            is_after_import = build_after_row_condition(&self.position.last_imported_row, table),
        );
        let mut header = None;
        let capture_header = &mut |cells: &[Cell<'_>]| {
            header.get_or_insert_with(|| WindowHeader::from_cells(cells));
        };
        let fetch_result =
            self.outbox.row_decoder.fetch_events(&mut self.session, &query, request.max_bytes, capture_header).await?;
        let header = WindowHeader::require_guard(header)?;
        let Some(events) = fetch_result.ok().filter(|events| events.len() <= limit) else { return Ok(None) };
        self.position.window_snapshot = Some(header.snapshot);
        self.window =
            Some(SnapshotWindow { next_xid: header.next_xid, has_own_snapshot: true, ..SnapshotWindow::default() });
        Ok(Some(self.build_batch(events)))
    }

    async fn open_large_window(&mut self) -> Result<()> {
        let table = &self.outbox.table.sql;
        let header_query = self.build_header_query();
        let query = match &self.position.settled_snapshot {
            Some(settled) => sql!(
                include_str!("window_blocks.sql"),
                last_id = self.position.last_id.unwrap_or(i64::MAX),
                table,
                header_query,
                xmax = settled.build_xmax_sql(),
                in_progress = settled.build_in_progress_sql(),
                is_after_import = build_after_row_condition(&self.position.last_imported_row, table),
            ),
            None => {
                require_sequence_ahead(&mut self.session, &self.outbox).await?;
                sql!(
                    include_str!("first_blocks.sql"),
                    table,
                    header_query,
                    is_above_low_watermark = build_after_row_condition(&self.position.low_watermark, table)
                )
            }
        };
        let mut header = None;
        let mut last_imported_row = None;
        let parse_id_range = |cells: &[Cell<'_>]| -> Result<_> {
            let (range_cells, other_cells) = cells.split_at(2);
            let (imported_row_cells, header_cells) = other_cells.split_at(2);
            header.get_or_insert_with(|| WindowHeader::from_cells(header_cells));
            last_imported_row = RowReference::from_cells(imported_row_cells)?;
            // Both are NULL in a row that has only the header.
            let (first_id, last_id) = <(Option<i64>, Option<i64>)>::from_row(range_cells)?;
            Ok(first_id.zip(last_id))
        };
        let mut id_ranges: Vec<(i64, i64)> =
            self.session.fetch_with(&query, parse_id_range).await?.into_iter().flatten().collect();
        let header = WindowHeader::require_guard(header)?;
        id_ranges.sort_unstable();
        if let Some(resume_after_id) = self.resume_after_id.take() {
            id_ranges.retain(|(_, last)| *last > resume_after_id);
            for (first, _) in &mut id_ranges {
                *first = (resume_after_id + 1).max(*first);
            }
        }
        let has_own_snapshot = self.position.window_snapshot.is_none();
        if has_own_snapshot {
            self.position.window_snapshot = Some(header.snapshot);
            if self.position.settled_snapshot.is_none() {
                self.position.last_imported_row = last_imported_row;
            }
        }
        self.window = Some(SnapshotWindow {
            id_ranges: id_ranges.into(),
            next_xid: header.next_xid,
            has_own_snapshot,
            ..SnapshotWindow::default()
        });
        Ok(())
    }

    async fn read_id_range(&mut self, request: &ReadRequest) -> Result<Vec<Event>> {
        let table = &self.outbox.table.sql;
        let id_ranges = &mut self.window.as_mut().expect("a window is open").id_ranges;
        while let Some((first, end)) = id_ranges.front_mut() {
            let last = (*end).min(*first + self.batch_size.get_event_limit(request) as i64 - 1);
            let in_window = Sql::join(
                [self.position.build_unsettled_condition(table), self.position.build_window_condition()],
                " AND ",
            );
            let guard = &self.guard;
            let columns = self.outbox.row_decoder.get_select_list();
            let null_columns = Sql::join(self.outbox.row_decoder.iter_field_columns().map(|_| "NULL"), ", ");
            let query =
                sql!(include_str!("page.sql"), guard, columns, null_columns, table, first = *first, last, in_window);
            let mut is_guard_satisfied = false;
            let capture_guard =
                &mut |cells: &[Cell<'_>]| is_guard_satisfied |= cells.first().is_some_and(|guard| guard.is_true());
            let fetch_result = self
                .outbox
                .row_decoder
                .fetch_events(&mut self.session, &query, request.max_bytes, capture_guard)
                .await?;
            if fetch_result.is_ok() && !is_guard_satisfied {
                return Err(build_lease_lost_error());
            }
            if let Some(events) = self.batch_size.adapt_to_result(fetch_result, request) {
                *first = last + 1;
                id_ranges.pop_front_if(|(first, end)| first > end);
                return Ok(events);
            }
        }
        Ok(Vec::new())
    }

    /// Builds the batch for `events`, and closes the window if they are its last events.
    fn build_batch(&mut self, mut events: Vec<Event>) -> EventBatch {
        events.sort_by_key(|event| event.row.as_int());
        self.max_read_id = self.max_read_id.max(events.last().and_then(|event| event.row.as_int()));
        let partial_position = (!events.is_empty()).then(|| self.position.encode());
        let window = self.window.as_mut().expect("a window is open");
        window.event_count += events.len();
        window.last_row = events.last().and_then(RowReference::from_event).or(window.last_row.take());
        let Some(window) = self.window.take_if(|window| window.id_ranges.is_empty()) else {
            return EventBatch { events, partial_position, has_more: true, ..EventBatch::default() };
        };
        let snapshot = self.position.window_snapshot.take().expect("an open window has a snapshot");
        self.position.low_watermark = self
            .low_watermark_tracker
            .advance(&snapshot, window.last_row, window.next_xid)
            .or(self.position.low_watermark.take());
        self.position.settled_snapshot = Some(snapshot);
        if let Some(max_read_id) = self.max_read_id.take()
            && let Some(last_id) = &mut self.position.last_id
        {
            *last_id = max_read_id.max(*last_id);
        }
        self.is_idle = window.event_count == 0;
        self.was_last_window_large = window.event_count > MAX_SMALL_WINDOW_EVENTS;
        let has_more = self.was_last_window_large || !window.has_own_snapshot;
        EventBatch {
            events,
            partial_position,
            end_position: Some(self.position.encode()),
            log_position: None,
            has_more,
            is_caught_up: window.has_own_snapshot,
        }
    }

    fn build_header_query(&self) -> Sql {
        sql!("SELECT {guard}, {snapshot} OFFSET 0", guard = &self.guard, snapshot = Snapshot::CURRENT_SNAPSHOT_SQL)
    }
}

#[async_trait]
impl Source for CursorReader {
    async fn read(&mut self, request: ReadRequest) -> Result<EventBatch> {
        if self.window.is_none() {
            if self.position.window_snapshot.is_none() && self.extent_schedule.is_due(self.is_idle) {
                self.refresh_extent().await?;
            }
            if let CursorPosition { settled_snapshot: Some(settled), window_snapshot: None, .. } = self.position.clone()
                && !self.was_last_window_large
                && let Some(batch) = self.read_small_window(&settled, &request).await?
            {
                return Ok(batch);
            }
            self.open_large_window().await?;
        }
        let events = self.read_id_range(&request).await?;
        Ok(self.build_batch(events))
    }
}

/// A window with more events than this is read by id ranges.
const MAX_SMALL_WINDOW_EVENTS: usize = 512;

#[derive(Default)]
struct SnapshotWindow {
    /// The inclusive id ranges that remain to be read.
    id_ranges: VecDeque<(i64, i64)>,
    next_xid: u64,
    /// Whether this reader took the window's snapshot. Otherwise it comes from the checkpoint.
    has_own_snapshot: bool,
    event_count: usize,
    last_row: Option<RowReference>,
}

/// The guard's result and the server's snapshot, from the query that opens a window.
struct WindowHeader {
    is_guard_satisfied: bool,
    snapshot: Snapshot,
    next_xid: u64,
}

impl WindowHeader {
    fn from_cells(cells: &[Cell<'_>]) -> Result<Self> {
        let (guard_cells, snapshot_cells) = cells.split_at(1);
        let (snapshot, next_xid) = Snapshot::parse_with_next_xid(snapshot_cells)?;
        Ok(Self { is_guard_satisfied: bool::from_row(guard_cells)?, snapshot, next_xid })
    }

    fn require_guard(header: Option<Result<Self>>) -> Result<Self> {
        header.transpose()?.filter(|header| header.is_guard_satisfied).ok_or_else(build_lease_lost_error)
    }
}
