//! The cursor's stored position, and the SQL conditions that select rows relative to it.

use outboxd_core::{Checkpoint, Error, Event};
use serde::{Deserialize, Serialize};

use super::extent::Extent;
use crate::Result;
use crate::sql::{Cell, FromCell, FromRow, Sql, sql};

/// Below every id. As a literal, `i64::MIN` itself would be a `numeric`, which no index serves.
pub const MIN_ID: i64 = i64::MIN + 1;

/// The progress of a cursor table, which is stored as JSON in the checkpoint.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct CursorPosition {
    /// Every row that is visible in this snapshot is settled. `None` on the first run, and after a move to another
    /// server.
    #[serde(rename = "settled")]
    pub settled_snapshot: Option<Snapshot>,
    /// The upper bound of the window being read. The checkpoint's `row_id` is the last settled row of that window.
    #[serde(rename = "reading")]
    pub window_snapshot: Option<Snapshot>,
    /// Every row up to this one is settled. Unlike a snapshot, this stays valid on another server.
    #[serde(rename = "floor")]
    pub low_watermark: Option<RowReference>,
    /// Rows up to this one came from another server, so their xids are meaningless on this one.
    #[serde(rename = "fence")]
    pub last_imported_row: Option<RowReference>,
    /// No settled row has a higher id, so any row that has one is pending, whatever its xid.
    #[serde(rename = "last_id", default, skip_serializing_if = "Option::is_none")]
    pub last_id: Option<i64>,
    /// The table's id range and partitions at the last check.
    #[serde(rename = "extent", default, skip_serializing_if = "Option::is_none")]
    pub extent: Option<Extent>,
}

/// A row id that is valid only while the row with that `event_id` exists. Otherwise ids that are reused after `TRUNCATE
/// ... RESTART IDENTITY` would be skipped.
#[derive(Clone, Deserialize, Serialize)]
pub struct RowReference {
    /// The row's primary key.
    #[serde(rename = "id")]
    pub id: i64,
    /// The row's event id.
    #[serde(rename = "event_id")]
    pub event_id: String,
}

/// A `pg_snapshot` in its text form, `xmin:xmax:in,progress`.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Snapshot(pub String);

impl CursorPosition {
    /// Parses the position in `checkpoint`. Without a checkpoint, returns the position before all rows.
    pub fn from_checkpoint(checkpoint: Option<&Checkpoint>) -> Result<Self> {
        let Some(checkpoint) = checkpoint else { return Ok(Self::default()) };
        serde_json::from_str(&checkpoint.position).map_err(|error| {
            let hint = "Set it to NULL, which publishes every row that is still in the outbox again";
            Error::needs_operator(
                "invalid_checkpoint",
                format!("the checkpoint in outboxd_state is damaged: {error}"),
                hint,
            )
        })
    }

    /// Serializes the position as JSON.
    pub fn encode(&self) -> outboxd_core::Position {
        serde_json::to_string(self).expect("a position has only strings and numbers").into()
    }

    /// The condition for rows that no finished window has covered.
    pub fn build_unsettled_condition(&self, table: &Sql) -> Sql {
        match &self.settled_snapshot {
            Some(settled) => sql!(
                "(NOT {is_visible} OR id > {last_id}) AND {is_after_import}",
                is_visible = settled.build_visibility_condition(),
                last_id = self.last_id.unwrap_or(i64::MAX),
                is_after_import = build_after_row_condition(&self.last_imported_row, table)
            ),
            None => build_after_row_condition(&self.low_watermark, table),
        }
    }

    /// The condition for rows that are within the upper bound of the window being read.
    pub fn build_window_condition(&self) -> Sql {
        match (&self.window_snapshot, &self.settled_snapshot, &self.last_imported_row) {
            (None, _, _) => "false".into(),
            (Some(window_snapshot), None, Some(last_imported_row)) => {
                sql!(
                    "(id <= {id} OR {is_visible})",
                    id = last_imported_row.id,
                    is_visible = window_snapshot.build_visibility_condition()
                )
            }
            (Some(window_snapshot), _, _) => window_snapshot.build_visibility_condition(),
        }
    }
}

/// The condition for rows with a higher id than `row`. It holds for all rows if `row` is `None` or no longer exists.
pub fn build_after_row_condition(row: &Option<RowReference>, table: &Sql) -> Sql {
    let Some(RowReference { id, event_id }) = row else { return "true".into() };
    sql!(
        "id > coalesce((SELECT id FROM {table} WHERE id = {id} AND event_id = {event_id}), {default_id})",
        table,
        id = *id,
        event_id = Sql::bind_text(event_id),
        default_id = MIN_ID,
    )
}

impl RowReference {
    /// Parses `cells` as an id and an event id. Returns `None` if either is NULL.
    pub fn from_cells(cells: &[Cell<'_>]) -> Result<Option<Self>> {
        let (id, event_id) = <(Option<i64>, Option<String>)>::from_row(cells)?;
        Ok(id.zip(event_id).map(|(id, event_id)| Self { id, event_id }))
    }

    /// Returns a reference to the row of `event`, if its row id is an integer.
    pub fn from_event(event: &Event) -> Option<Self> {
        Some(Self { id: event.row.as_int()?, event_id: event.id.to_string() })
    }
}

impl FromCell for Snapshot {
    fn from_cell(cell: Cell<'_>) -> Option<Self> {
        cell.to_text().map(Self)
    }
}

impl Snapshot {
    /// Returns the lowest transaction id that was still in progress.
    pub fn get_xmin(&self) -> u64 {
        self.get_field(0).parse().unwrap_or(0)
    }

    /// Returns the transaction id from which no transaction had completed.
    pub fn get_xmax(&self) -> u64 {
        self.get_field(1).parse().unwrap_or(0)
    }

    /// Selects the current snapshot, and the distance from its xmax to the next unassigned transaction id. `age`
    /// measures from that id, so it reveals the id without allocating one.
    pub const CURRENT_SNAPSHOT_SQL: &str =
        "pg_current_snapshot()::text, age(xid(pg_snapshot_xmax(pg_current_snapshot())))";

    /// Parses the result of [`Self::CURRENT_SNAPSHOT_SQL`] into the snapshot and the next unassigned transaction id.
    pub fn parse_with_next_xid(cells: &[Cell<'_>]) -> Result<(Self, u64)> {
        let (snapshot, xmax_age) = <(Self, i64)>::from_row(cells)?;
        let next_xid = snapshot.get_xmax().saturating_add_signed(xmax_age);
        Ok((snapshot, next_xid))
    }

    /// Returns the ids of the transactions that were in progress, in ascending order.
    pub fn list_in_progress_xids(&self) -> impl Iterator<Item = u64> {
        self.get_field(2).split(',').filter_map(|xid| xid.parse().ok())
    }

    /// Returns xmax as an `xid8` expression.
    pub fn build_xmax_sql(&self) -> Sql {
        sql!("{xmax}::xid8", xmax = Sql::bind_text(self.get_field(1)))
    }

    /// Returns the ids of the transactions that were in progress as an `xid8[]` expression.
    pub fn build_in_progress_sql(&self) -> Sql {
        sql!("{xids}::xid8[]", xids = Sql::bind_text(format!("{{{}}}", self.get_field(2))))
    }

    /// The condition for rows whose `xid` is visible in this snapshot.
    pub fn build_visibility_condition(&self) -> Sql {
        sql!("pg_visible_in_snapshot(xid, {snapshot}::pg_snapshot)", snapshot = Sql::bind_text(&self.0))
    }

    fn get_field(&self, index: usize) -> &str {
        self.0.split(':').nth(index).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn snapshot_and_next_xid_are_parsed() {
        let (snapshot, next_xid) = Snapshot::parse_with_next_xid(&[Cell::Bytes(b"10:20:10,14"), Cell::Int(3)]).unwrap();
        assert_eq!((snapshot.get_xmin(), snapshot.get_xmax(), next_xid), (10, 20, 23));
        assert_eq!(snapshot.list_in_progress_xids().collect::<Vec<_>>(), [10, 14]);
        assert!(Snapshot::parse_with_next_xid(&[Cell::Null, Cell::Int(3)]).is_err());
    }

    #[test]
    fn stored_position_keeps_its_format() {
        let json = r#"{"settled":"10:20:14","reading":null,"floor":{"id":7,"event_id":"a"},"fence":null,"last_id":9}"#;
        let position: CursorPosition = serde_json::from_str(json).unwrap();
        assert_eq!(position.low_watermark.as_ref().map(|row| row.id), Some(7));
        assert_eq!(serde_json::to_string(&position).unwrap(), json);
    }
}
