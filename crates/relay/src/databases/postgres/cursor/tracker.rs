//! Advances the cursor's position while events are read from the log.

use async_trait::async_trait;

use super::extent::ExtentCheck;
use super::low_watermark::LowWatermarkTracker;
use super::position::{CursorPosition, MIN_ID, RowReference, Snapshot};
use crate::Result;
use crate::outbox::{CursorTracker, Outbox, TrackedPosition};
use crate::sql::{Cell, FromRow, Session, sql};

/// The [`CursorTracker`] for PostgreSQL.
pub struct SnapshotTracker {
    position: CursorPosition,
    low_watermark_tracker: LowWatermarkTracker,
}

/// The row with the highest id, if the table has one, and the snapshot in which it was read.
struct LastRowAndSnapshot {
    last_row: Option<RowReference>,
    snapshot: Snapshot,
    next_xid: u64,
}

impl FromRow for LastRowAndSnapshot {
    fn from_row(cells: &[Cell<'_>]) -> Result<Self> {
        let (row_cells, snapshot_cells) = cells.split_at(2);
        let (snapshot, next_xid) = Snapshot::parse_with_next_xid(snapshot_cells)?;
        Ok(Self { last_row: RowReference::from_cells(row_cells)?, snapshot, next_xid })
    }
}

impl SnapshotTracker {
    /// Starts from `position`, and discards its unfinished window.
    pub fn new(position: CursorPosition) -> Self {
        Self {
            position: CursorPosition { window_snapshot: None, ..position },
            low_watermark_tracker: LowWatermarkTracker::default(),
        }
    }

    /// Returns true once for each partition that may have been attached with rows, which the log does not show.
    async fn refresh_extent(&mut self, session: &mut Session, outbox: &Outbox, last_id: i64) -> Result<bool> {
        let mut extent_check = ExtentCheck::read_partitions(session, outbox, &self.position).await?;
        extent_check.extent.last_id = last_id;
        self.position.extent = Some(extent_check.extent);
        Ok(extent_check.has_new_partition)
    }
}

#[async_trait]
impl CursorTracker for SnapshotTracker {
    async fn read_current_position(&mut self, session: &mut Session, outbox: &Outbox) -> Result<TrackedPosition> {
        let template = "SELECT last.id, last.event_id::text, {snapshot} FROM (SELECT) AS one \
                        LEFT JOIN (SELECT id, event_id FROM {table} ORDER BY id DESC LIMIT 1) AS last ON true";
        let query = sql!(template, snapshot = Snapshot::CURRENT_SNAPSHOT_SQL, table = &outbox.table.sql);
        let LastRowAndSnapshot { last_row, snapshot, next_xid } = session.fetch_one(&query).await?;
        let last_id = last_row.as_ref().map_or(MIN_ID, |row| row.id);
        if self.refresh_extent(session, outbox, last_id).await? {
            return Ok(TrackedPosition::UnloggedRows(format!(
                "{} has a new partition that is not empty",
                outbox.table
            )));
        }
        self.position.last_id = Some(last_id);
        self.position.low_watermark =
            self.low_watermark_tracker.advance(&snapshot, last_row, next_xid).or(self.position.low_watermark.take());
        self.position.settled_snapshot = Some(snapshot);
        Ok(TrackedPosition::Known(self.position.encode()))
    }
}
