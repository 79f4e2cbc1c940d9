//! The SQLite queries that check the outbox table's definition and indexes.

use crate::sql::table_checks::TableChecks;
use crate::sql::{Cell, Sql, sql};

/// The table checks for SQLite.
pub const TABLE_CHECKS: TableChecks = TableChecks {
    table_id_expression: "NULL",
    definition_query: "SELECT {plain_name}, count(*) FROM pragma_table_info({plain_name})",
    build_guard,
    index_exists_query: "SELECT 1 FROM pragma_index_list({name}) WHERE instr(name, {index}) = 1",
    index_name_taken_query: Some("SELECT 1 FROM sqlite_schema WHERE type = 'index' AND name = {index} COLLATE NOCASE"),
    former_schemas_query: None,
    row_security: None,
};

/// Builds a condition that is false once the table's column count differs from the one in `definition`.
fn build_guard(_table: &Sql, definition: &[Cell<'_>]) -> Sql {
    let [name, column_count] = definition else { return "FALSE".into() };
    let name = Sql::bind_optional_text(name.to_text());
    sql!(
        "(SELECT count(*) FROM pragma_table_info({name})) = {column_count}",
        name,
        column_count = column_count.to_int()
    )
}
