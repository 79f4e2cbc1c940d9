//! Detects rows whose `xid` is not that of the transaction that added them to the outbox.
//!
//! `INSERT ... SELECT *` and `ATTACH PARTITION` bring such rows, and a stored snapshot may count them as settled. Those
//! above the position's `last_id` are read like any other. For the rest, the position records the table's extent, and a
//! row outside it whose `xid` had committed by then was added later.

use std::time::{Duration, Instant};

use outboxd_core::Error;
use serde::{Deserialize, Serialize};

use super::position::{CursorPosition, MIN_ID, Snapshot, build_after_row_condition};
use crate::Result;
use crate::outbox::Outbox;
use crate::sql::{Session, Sql, build_lease_lost_error, define_row, sql};
use crate::store::StateTables;

/// The id range and the partitions of the outbox, as one snapshot saw them.
#[derive(Clone, Deserialize, Serialize)]
pub struct Extent {
    #[serde(rename = "snapshot")]
    snapshot: Snapshot,
    #[serde(rename = "first_id")]
    first_id: i64,
    /// The highest id in the range.
    #[serde(rename = "last_id")]
    pub last_id: i64,
    /// The OID of the outbox.
    #[serde(rename = "table_id")]
    table_id: i64,
    /// The OIDs of the outbox and of all its partitions and children.
    #[serde(rename = "member_ids")]
    member_ids: Vec<i64>,
}

/// The result of comparing the table's current extent with the extent stored in a position.
pub struct ExtentCheck {
    /// The current extent.
    pub extent: Extent,
    /// Whether a partition or child table that is missing from the stored extent has rows.
    pub has_new_partition: bool,
    has_future_xid: bool,
}

define_row! {
    /// The row of `extent.sql`.
    struct ExtentRow {
        is_guard_satisfied: bool,
        snapshot: Snapshot,
        /// NULL, like `last_id`, if the table is empty or its ids are not read.
        first_id: Option<i64>,
        last_id: Option<i64>,
        table_id: i64,
        member_ids: String,
        has_new_partition: bool,
        /// The id of a row whose xid the server has not assigned yet, if there is one.
        future_row_id: Option<i64>,
    }
}

/// Limits how often the extent is read.
pub struct ExtentSchedule {
    /// `None` before the first check.
    next_check_at: Option<Instant>,
}

impl Extent {
    /// The condition for rows that were added below this extent's range with an older `xid`.
    pub fn build_below_range_condition(&self) -> Sql {
        sql!("id < {first_id} AND {is_old}", first_id = self.first_id, is_old = self.build_old_row_condition())
    }

    /// The condition for rows with an older `xid` in a partition that has been attached to `table` since.
    pub fn build_new_partition_condition(&self, table: &Sql) -> Sql {
        sql!(
            "tableoid <> ALL ({member_ids}) AND to_regclass({name})::oid = {table_id}::oid AND {is_old}",
            member_ids = build_oid_array(&self.member_ids),
            name = Sql::bind_text(table.to_string()),
            table_id = self.table_id,
            is_old = self.build_old_row_condition(),
        )
    }

    fn build_old_row_condition(&self) -> Sql {
        sql!(
            "id <= {last_id} AND {is_visible}",
            last_id = self.last_id,
            is_visible = self.snapshot.build_visibility_condition()
        )
    }
}

impl ExtentCheck {
    /// Reads the current extent, and compares it with the one in `position`. Fails unless `guard` holds.
    pub async fn read(session: &mut Session, outbox: &Outbox, position: &CursorPosition, guard: &Sql) -> Result<Self> {
        let has_future_xid = build_future_xid_condition(position, &outbox.table.sql);
        Self::run_query(session, outbox, position, guard, has_future_xid, "true").await
    }

    /// Reads no row of the outbox, so the extent has no id range. CDC needs none, because the log shows every insert.
    pub async fn read_partitions(session: &mut Session, outbox: &Outbox, position: &CursorPosition) -> Result<Self> {
        Self::run_query(session, outbox, position, &"1".into(), "false".into(), "false").await
    }

    async fn run_query(
        session: &mut Session,
        outbox: &Outbox,
        position: &CursorPosition,
        guard: &Sql,
        has_future_xid: Sql,
        reads_ids: &'static str,
    ) -> Result<Self> {
        let table = &outbox.table.sql;
        let previous = position.extent.as_ref();
        let query = sql!(
            include_str!("extent.sql"),
            guard,
            table,
            name = Sql::bind_text(table.to_string()),
            known_ids = build_oid_array(previous.map_or(&[], |extent| &extent.member_ids)),
            has_future_xid,
            reads_ids,
        );
        let row = session.fetch_one::<ExtentRow>(&query).await?;
        if !row.is_guard_satisfied {
            return Err(build_lease_lost_error());
        }
        let extent = Extent {
            snapshot: row.snapshot,
            first_id: row.first_id.unwrap_or(MIN_ID),
            last_id: row.last_id.unwrap_or(MIN_ID),
            table_id: row.table_id,
            member_ids: row.member_ids.split(' ').filter_map(|id| id.parse().ok()).collect(),
        };
        Ok(Self { extent, has_new_partition: row.has_new_partition, has_future_xid: row.future_row_id.is_some() })
    }

    /// Fails if there are rows that no window after `position` would read. The hint has the SQL that makes them
    /// pending.
    pub async fn require_no_foreign_rows(
        &self,
        session: &mut Session,
        outbox: &Outbox,
        position: &CursorPosition,
    ) -> Result<()> {
        let table = &outbox.table.sql;
        let mut conditions = Vec::new();
        if let Some(previous) = position.extent.as_ref().filter(|_| position.settled_snapshot.is_some()) {
            if self.extent.first_id < previous.first_id {
                conditions.push(previous.build_below_range_condition());
            }
            if self.has_new_partition {
                conditions.push(previous.build_new_partition_condition(table));
            }
        }
        for condition in conditions {
            let query = sql!("SELECT min(id) FROM {table} WHERE {condition}", table, condition = &condition);
            if let Some(row_id) = session.fetch_one::<Option<i64>>(&query).await? {
                let StateTables { state, outbox_key, .. } = StateTables::for_outbox(session.dialect, &outbox.table);
                let message = format!(
                    "row {row_id} of {} was copied or attached with the xid of an earlier transaction, so the cursor \
                     would never publish it",
                    outbox.table
                );
                let hint = format!(
                    "{}\n\nIf all of them have been published before, run this instead:\n\n\
                     UPDATE {} SET checkpoint = (checkpoint::jsonb - 'extent')::text, \
                     written_by = pg_current_xact_id() WHERE outbox = {outbox_key};",
                    describe_repair(table, &condition),
                    state.sql
                );
                return Err(Error::needs_operator("row_with_old_xid", message, hint));
            }
        }
        if self.has_future_xid {
            let message = format!("{} has rows with an xid that this server has not assigned yet", outbox.table);
            return Err(Error::needs_operator(
                "row_with_future_xid",
                message,
                describe_repair(table, &build_future_xid_condition(position, table)),
            ));
        }
        Ok(())
    }
}

impl ExtentSchedule {
    const MIN_INTERVAL: Duration = Duration::from_secs(1);
    /// How long a check is postponed while events arrive, so that it rarely delays an event.
    const MAX_DELAY: Duration = Duration::from_secs(5);
    /// A check is slow on a table with many dead rows, so the interval is at least this multiple of its duration.
    const MIN_INTERVAL_FACTOR: u32 = 50;

    /// Creates a schedule whose first check is due immediately.
    pub fn new() -> Self {
        Self { next_check_at: None }
    }

    /// Whether a check should run now. Unless `is_idle`, it is postponed by up to [`Self::MAX_DELAY`].
    pub fn is_due(&self, is_idle: bool) -> bool {
        let delay = if is_idle { Duration::ZERO } else { Self::MAX_DELAY };
        self.next_check_at.is_none_or(|next_check_at| Instant::now() >= next_check_at + delay)
    }

    /// Records a check that began at `start_time` and has just ended.
    pub fn record_check(&mut self, start_time: Instant) {
        let interval = Self::MIN_INTERVAL.max(start_time.elapsed() * Self::MIN_INTERVAL_FACTOR);
        self.next_check_at = Some(Instant::now() + interval);
    }
}

/// Returns the condition for rows from a server whose transaction ids are higher. The first window covers those that it
/// finds with `last_imported_row`.
fn build_future_xid_condition(position: &CursorPosition, table: &Sql) -> Sql {
    if position.settled_snapshot.is_none() {
        return "false".into();
    }
    sql!(
        "xid >= pg_snapshot_xmax(pg_current_snapshot()) AND xid <= '18446744073709551615' AND {is_after_import}",
        is_after_import = build_after_row_condition(&position.last_imported_row, table)
    )
}

fn build_oid_array(ids: &[i64]) -> Sql {
    sql!("ARRAY[{ids}]::oid[]", ids = Sql::join(ids.iter().copied(), ", "))
}

fn describe_repair(table: &Sql, condition: &Sql) -> String {
    format!("To publish all such rows, run:\n\nUPDATE {table} SET xid = pg_current_xact_id() WHERE {condition};")
}
