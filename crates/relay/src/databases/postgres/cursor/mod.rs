//! Records progress as a stored snapshot, for the append-only table that `init` creates.
//!
//! A window is the set of rows that one snapshot sees and the previous snapshot did not. The `.sql` files explain the
//! queries.

mod extent;
mod low_watermark;
mod position;
mod reader;
mod tracker;

use std::sync::Arc;

use async_trait::async_trait;
use outboxd_core::{Checkpoint, Error, RowId, Source};
pub use position::Snapshot;
use position::{CursorPosition, RowReference};

use crate::Result;
use crate::outbox::{Cursor, CursorTracker, Outbox, PendingPredicate};
use crate::sql::{Session, Sql, sql};

/// The [`Cursor`] for PostgreSQL, which compares each row's `xid` with stored snapshots.
pub struct SnapshotCursor;

#[async_trait]
impl Cursor for SnapshotCursor {
    fn get_create_outbox_template(&self) -> &'static str {
        outboxd_client::schema::get_outbox_template(outboxd_client::Dialect::Postgres)
    }

    fn get_column_name(&self) -> &'static str {
        "xid"
    }

    fn create_source(
        &self,
        session: Session,
        outbox: Arc<Outbox>,
        checkpoint: Option<Checkpoint>,
        guard: Sql,
    ) -> Result<Box<dyn Source>> {
        Ok(Box::new(reader::CursorReader::new(session, outbox, checkpoint, guard)?))
    }

    fn create_tracker(&self, checkpoint: Option<&Checkpoint>) -> Result<Box<dyn CursorTracker>> {
        Ok(Box::new(tracker::SnapshotTracker::new(CursorPosition::from_checkpoint(checkpoint)?)))
    }

    fn build_settled_condition(&self, outbox: &Outbox, checkpoint: Option<&Checkpoint>) -> Result<Sql> {
        let position = CursorPosition::from_checkpoint(checkpoint)?;
        let last_row_id = checkpoint.and_then(|checkpoint| checkpoint.row_id);
        let in_window = match last_row_id {
            Some(row_id) => {
                sql!("id <= {row} AND {in_window}", row = row_id, in_window = position.build_window_condition())
            }
            None => "false".into(),
        };
        let table = &outbox.table.sql;
        let is_foreign = match position.extent.as_ref().filter(|_| position.settled_snapshot.is_some()) {
            Some(extent) => {
                Sql::join([extent.build_below_range_condition(), extent.build_new_partition_condition(table)], " OR ")
            }
            None => "false".into(),
        };
        let template = "((NOT ({unsettled}) OR {in_window}) AND NOT ({is_foreign}))";
        Ok(sql!(template, unsettled = position.build_unsettled_condition(table), in_window, is_foreign))
    }

    fn build_pending_predicates(
        &self,
        outbox: &Outbox,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<Vec<PendingPredicate>> {
        let position = CursorPosition::from_checkpoint(checkpoint)?;
        let last_row_id = checkpoint.and_then(|checkpoint| checkpoint.row_id);
        // The ranges do not change the result. They let an index find the pending rows without visiting settled ones.
        let pending = sql!("NOT {settled}", settled = self.build_settled_condition(outbox, checkpoint)?);
        let build_predicate = |range: Sql, order_columns: &[&'static str]| PendingPredicate {
            condition: sql!("{range} AND {pending}", range, pending = &pending),
            order_by: order_columns.iter().copied().map(Sql::from).collect(),
        };
        let build_invisible_predicates = |snapshot: &Snapshot, last_id: i64| {
            let later_template = "xid >= {xmax} AND xid < pg_snapshot_xmax(pg_current_snapshot()) AND id <= {last_id}";
            let in_progress_template = "xid = ANY ({in_progress}) AND id <= {last_id}";
            [
                sql!(later_template, xmax = snapshot.build_xmax_sql(), last_id),
                sql!(in_progress_template, in_progress = snapshot.build_in_progress_sql(), last_id),
            ]
            .map(|range| build_predicate(range, &["xid", "id"]))
        };
        Ok(match (position.window_snapshot.as_ref().zip(last_row_id), &position.settled_snapshot) {
            (Some((window_snapshot, row_id)), _) => build_invisible_predicates(window_snapshot, row_id)
                .into_iter()
                .chain([build_predicate(sql!("id > {row}", row = row_id), &["id"])])
                .collect(),
            (None, Some(settled)) => {
                let mut predicates =
                    Vec::from(build_invisible_predicates(settled, position.last_id.unwrap_or(i64::MAX)));
                if let Some(last_id) = position.last_id {
                    predicates.push(build_predicate(sql!("id > {last_id}", last_id), &["id"]));
                }
                if let Some(extent) = &position.extent {
                    predicates.push(build_predicate(
                        Sql::join(
                            [extent.build_below_range_condition(), settled.build_visibility_condition()],
                            " AND ",
                        ),
                        &["id"],
                    ));
                }
                predicates
            }
            (None, None) => vec![build_predicate(position.build_unsettled_condition(&outbox.table.sql), &["id"])],
        })
    }

    fn list_referenced_rows(&self, checkpoint: Option<&Checkpoint>) -> Result<Vec<RowId>> {
        let CursorPosition { low_watermark, last_imported_row, .. } = CursorPosition::from_checkpoint(checkpoint)?;
        Ok(low_watermark.into_iter().chain(last_imported_row).map(|row| RowId::Int(row.id)).collect())
    }

    async fn recover_moved_checkpoint(
        &self,
        session: &mut Session,
        outbox: &Outbox,
        checkpoint: &Checkpoint,
    ) -> Result<Checkpoint> {
        // If the id sequence has restarted, there may be new rows below the low watermark.
        let is_low_watermark_valid = find_lagging_sequence(session, outbox).await?.is_none();
        Ok(build_checkpoint_after(
            CursorPosition::from_checkpoint(Some(checkpoint))?.low_watermark.filter(|_| is_low_watermark_valid),
        ))
    }

    async fn restore_rows(
        &self,
        session: &mut Session,
        outbox: &Outbox,
        checkpoint: Option<&Checkpoint>,
        rows: &[RowId],
    ) -> Result<Option<Checkpoint>> {
        let mut position = CursorPosition::from_checkpoint(checkpoint)?;
        let table = &outbox.table.sql;
        let Some(min_id) = rows.iter().filter_map(RowId::as_int).min() else { return Ok(None) };
        for id_condition in outbox.row_decoder.build_chunked_id_conditions(rows) {
            let template = "UPDATE {table} SET xid = pg_current_xact_id() WHERE {rows}";
            session.execute(&sql!(template, table, rows = id_condition)).await?;
        }
        if position.low_watermark.as_ref().is_some_and(|low_watermark| low_watermark.id >= min_id) {
            let previous_row_query = sql!(
                "SELECT id, event_id::text FROM {table} WHERE id < {min_id} ORDER BY id DESC LIMIT 1",
                table,
                min_id
            );
            position.low_watermark =
                session.fetch_with(&previous_row_query, RowReference::from_cells).await?.pop().flatten();
        }
        // The rest of an unfinished window would be published before the restored rows, and `last_imported_row` would
        // exclude them.
        let must_rewind = position.window_snapshot.is_some()
            || position.last_imported_row.as_ref().is_some_and(|imported_row| imported_row.id >= min_id);
        Ok(Some(if must_rewind {
            build_checkpoint_after(position.low_watermark)
        } else {
            Checkpoint { position: position.encode(), row_id: None }
        }))
    }
}

fn build_checkpoint_after(low_watermark: Option<RowReference>) -> Checkpoint {
    Checkpoint { position: CursorPosition { low_watermark, ..CursorPosition::default() }.encode(), row_id: None }
}

/// Fails if the id sequence is behind the table's rows, as after a logical upgrade, which copies rows but not
/// sequences. New ids below `last_imported_row` would never be read.
async fn require_sequence_ahead(session: &mut Session, outbox: &Outbox) -> Result<()> {
    let Some(sequence) = find_lagging_sequence(session, outbox).await? else { return Ok(()) };
    let repair_statement = sql!(
        "SELECT setval({name}, max(id)) FROM {table};",
        name = Sql::bind_text(sequence),
        table = &outbox.table.sql
    );
    Err(Error::needs_operator(
        "sequence_behind_rows",
        "the outbox's id sequence is behind its rows",
        format!("Advance the sequence with: {repair_statement}"),
    ))
}

/// Returns the name of the id sequence, if its value is known to be below the highest id in the table.
async fn find_lagging_sequence(session: &mut Session, outbox: &Outbox) -> Result<Option<String>> {
    let template = "SELECT name FROM pg_get_serial_sequence({quoted}, 'id') AS name \
                    WHERE CASE WHEN has_sequence_privilege(name, 'SELECT, USAGE') \
                    THEN coalesce(pg_sequence_last_value(name::regclass), 0) < (SELECT max(id) FROM {table}) END";
    let table = &outbox.table.sql;
    session.fetch_optional(&sql!(template, table, quoted = Sql::bind_text(table.to_string()))).await
}
