//! Reads a bounded sample of a table through its primary key.

use foldhash::HashSet;

use super::Inspection;
use crate::catalog::{Column, Table};
use crate::outbox::mapping::Mapping;
use crate::outbox::rows::{build_read_expression, get_leading_cells};
use crate::sql::{Cell, Session, Sql, sql};
use crate::{ColumnRole, Result};

/// Rows read at each end of the table before the first run.
const FIRST_RUN_SAMPLE_ROWS: usize = 5000;
/// Rows with the highest ids that each later check reads.
const RECHECK_SAMPLE_ROWS: usize = 1000;

impl Inspection<'_> {
    /// Evaluates `expressions` on the sampled rows, and returns the result of `map` for each row.
    pub(super) async fn read_sample<T: Send, const N: usize>(
        &self,
        session: &mut Session,
        expressions: &[Sql; N],
        map: impl FnMut([Cell<'_>; N]) -> T + Send,
    ) -> Result<Vec<T>> {
        read_sample(session, self.table, &self.mapping, self.is_first_run, expressions, map).await
    }

    /// Returns an expression that is 1 for a pending row and 0 for any other.
    pub(super) fn build_pending_indicator(&self) -> Sql {
        let condition = match (
            self.mapping.get(ColumnRole::Status).zip(self.mapping.status_values.as_ref()),
            self.mapping.get_sent_time(),
        ) {
            (Some((status, status_values)), _) => {
                sql!("{status} = {pending} OR {status} IS NULL", status = &status.sql, pending = &status_values.pending)
            }
            (None, Some(time)) if !self.has_cursor => sql!("{time} IS NULL", time = &time.sql),
            (None, _) => "TRUE".into(),
        };
        build_indicator(condition)
    }
}

/// Returns an expression that is 1 where `condition` is true and 0 elsewhere.
pub fn build_indicator(condition: Sql) -> Sql {
    sql!("CASE WHEN {condition} THEN 1 ELSE 0 END", condition)
}

/// Returns an expression for `column` whose value `timestamps::decode_micros` accepts.
pub fn build_time_expression(session: &Session, column: &Column) -> Sql {
    build_read_expression(session.dialect, ColumnRole::OccurredAt, column)
}

/// Evaluates `expressions` on the rows with the highest ids, and before a first run also on those with the lowest.
/// The sample is empty if the user may not select one of the columns.
pub async fn read_sample<T: Send, const N: usize>(
    session: &mut Session,
    table: &Table,
    mapping: &Mapping,
    is_first_run: bool,
    expressions: &[Sql; N],
    mut map: impl FnMut([Cell<'_>; N]) -> T + Send,
) -> Result<Vec<T>> {
    let limit = if is_first_run { FIRST_RUN_SAMPLE_ROWS } else { RECHECK_SAMPLE_ROWS };
    let mut sampled_ids = HashSet::default();
    let mut sample = Vec::new();
    for direction in ["DESC", "ASC"] {
        let query = sql!(
            "SELECT {readable_id}, {expressions} FROM {table} AS o ORDER BY o.{id} {direction} LIMIT {limit}",
            readable_id = build_read_expression(session.dialect, ColumnRole::Id, mapping.get_id_column()),
            expressions = Sql::join(expressions, ", "),
            table = &table.sql,
            id = &mapping.get_id_column().sql,
            direction,
            limit
        );
        let read_row = |cells: &[Cell<'_>]| -> Result<Option<T>> {
            let (id, values) = cells.split_first().expect("the query selects the id");
            let values = get_leading_cells(values)?;
            Ok(sampled_ids.insert(id.to_bytes()).then(|| map(values)))
        };
        let rows = match session.fetch_with(&query, read_row).await {
            Err(error) if error.is_permission_denied() => break,
            result => result?,
        };
        let is_whole_table = rows.len() < limit;
        sample.extend(rows.into_iter().flatten());
        if is_whole_table || !is_first_run {
            break;
        }
    }
    Ok(sample)
}
