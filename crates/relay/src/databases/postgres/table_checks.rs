//! PostgreSQL's SQL for checking a table's identity, definition and row-level security.

use crate::sql::table_checks::{RowSecurity, TableChecks};
use crate::sql::{Cell, Sql, sql};

/// The table checks of the PostgreSQL dialect.
pub const TABLE_CHECKS: TableChecks = TableChecks {
    table_id_expression: "to_regclass({name})::oid::bigint",
    definition_query: "SELECT c.oid::bigint, c.relnatts, k.oid::bigint FROM pg_class AS c \
                      LEFT JOIN pg_constraint AS k ON k.conrelid = c.oid AND k.contype = 'p' \
                      WHERE c.oid = to_regclass({name})",
    build_guard,
    index_exists_query: "SELECT 1 FROM pg_indexes \
                WHERE schemaname = {schema} AND tablename = {name} AND starts_with(indexname::text, {index})",
    index_name_taken_query: Some("SELECT 1 FROM pg_indexes WHERE schemaname = {schema} AND indexname = {index}"),
    former_schemas_query: Some(
        "SELECT n.nspname FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace \
         WHERE c.relname IN ('outboxd_held', {name}) AND c.relkind <> 'v' AND has_schema_privilege(n.oid, 'USAGE') \
         GROUP BY n.nspname HAVING bool_and(c.relname = 'outboxd_held')",
    ),
    row_security: Some(RowSecurity {
        inactive_condition: "row_security_active(to_regclass({name})) IS NOT TRUE",
        all_rows_visible_condition: include_str!("shows_all_rows.sql"),
        command_codes: ["'r'", "'w'", "'d'"],
        build_hint: |table, user| {
            format!(
                "ALTER ROLE {user} BYPASSRLS;\n\
                 -- Or, if no restrictive policy applies to the role:\n\
                 -- CREATE POLICY outboxd ON {table} TO {user} USING (true);"
            )
        },
    }),
};

/// Each term is a function that reads the catalog cache, which costs far less to plan than a join of catalog tables.
/// `has_column_privilege` is NULL for a column number that does not exist.
fn build_guard(table: &Sql, definition: &[Cell<'_>]) -> Sql {
    let [table_id, column_count, primary_key_id] = definition else { return "FALSE".into() };
    sql!(
        "to_regclass({name})::oid = {table_id}::oid \
         AND has_column_privilege({table_id}::oid, ({column_count} + 1)::int2, 'SELECT') IS NULL \
         AND pg_get_constraintdef({primary_key_id}::oid) IS NOT NULL",
        name = Sql::bind_text(table.to_string()),
        table_id = table_id.to_int(),
        column_count = column_count.to_int(),
        primary_key_id = primary_key_id.to_int(),
    )
}
