//! MariaDB's system-versioned tables, whose history rows are in the binlog like current ones.
//!
//! An `UPDATE` also logs an insert of the old version, and a `DELETE` is logged as an update that ends the row's period.

use super::column_mapping::Row;
use super::events::Operation;
use super::layout::TableLayout;
use super::values::Value;
use crate::Result;
use crate::catalog::Table;
use crate::sql::Session;

/// A current row's period ends at the largest `TIMESTAMP`: this second, or from MariaDB 11.5 a later one.
const MAX_TIMESTAMP_MICROS: i64 = i32::MAX as i64 * 1_000_000;

/// Returns the index of the logged column that ends a row's period, if `table` is system-versioned.
pub async fn find_row_end_index(session: &mut Session, table: &Table, layout: &TableLayout) -> Result<Option<usize>> {
    let template = "SELECT (SELECT column_name FROM information_schema.columns \
                            WHERE table_schema = {schema} AND table_name = {name} AND generation_expression = 'ROW END') \
                    FROM information_schema.tables \
                    WHERE table_schema = {schema} AND table_name = {name} AND table_type = 'SYSTEM VERSIONED'";
    Ok(match session.fetch_optional::<Option<String>>(&table.build_catalog_query(template)).await? {
        None => None,
        Some(Some(column_name)) => layout.find_column(&column_name).map(|(index, _)| index),
        // The catalog omits the implicit row_start and row_end, which follow the declared columns.
        Some(None) => Some(layout.0.len() + 1),
    })
}

/// Returns what a logged change means for the table's current rows, or `None` if it concerns only history. It removes
/// the end of the period, which is the last value of `row` and of `new_row`.
pub fn translate_change(operation: Operation, row: &mut Row<'_>, new_row: &mut Option<Row<'_>>) -> Option<Operation> {
    if pop_is_history(row) {
        return None;
    }
    if new_row.as_mut().is_some_and(pop_is_history) {
        *new_row = None;
        return Some(Operation::Delete);
    }
    Some(operation)
}

fn pop_is_history(row: &mut Row<'_>) -> bool {
    matches!(row.pop(), Some(Some(Value::Time(row_end))) if row_end < MAX_TIMESTAMP_MICROS)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_row(row_end_micros: i64) -> Row<'static> {
        [Some(Value::Time(row_end_micros))].into_iter().collect()
    }

    #[test]
    fn history_row_is_skipped() {
        assert!(translate_change(Operation::Insert, &mut build_row(MAX_TIMESTAMP_MICROS - 1), &mut None).is_none());
    }

    #[test]
    fn update_that_ends_the_period_is_a_delete() {
        let mut row = build_row(MAX_TIMESTAMP_MICROS);
        let mut new_row = Some(build_row(1));
        assert!(matches!(translate_change(Operation::Update, &mut row, &mut new_row), Some(Operation::Delete)));
        assert!(row.is_empty() && new_row.is_none());
    }
}
