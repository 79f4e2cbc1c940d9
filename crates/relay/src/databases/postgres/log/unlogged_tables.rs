//! Detects partitions and child tables whose rows a query of the table returns, but the log does not contain.

use outboxd_core::Error;

use super::slot::build_table_ids_sql;
use crate::Result;
use crate::outbox::Outbox;
use crate::pipeline::Pipeline;
use crate::sql::{Session, Sql, define_row, sql};

define_row! {
    /// A row of `unlogged_tables.sql`.
    struct UnloggedTable {
        table: String,
        /// NULL if `table` is a source table itself.
        parent: Option<String>,
        is_partition: bool,
        is_foreign: bool,
    }
}

/// Returns a condition that holds if [`require_none`] would fail.
pub fn build_exists_condition(pipeline: &Pipeline) -> Sql {
    if pipeline.records_progress_in_rows() {
        return "false".into();
    }
    sql!("EXISTS ({query})", query = build_query(pipeline))
}

/// Fails if the outbox has such a table, unless rows are marked or deleted. In that case the reconciliation scan
/// publishes that table's rows.
pub async fn require_none(session: &mut Session, pipeline: &Pipeline) -> Result<()> {
    if pipeline.records_progress_in_rows() {
        return Ok(());
    }
    let Some(UnloggedTable { table, parent, is_partition, is_foreign }) =
        session.fetch_optional(&build_query(pipeline)).await?
    else {
        return Ok(());
    };
    let parent = parent.unwrap_or_default();
    let (code, reason, alteration) = if !is_partition {
        ("table_inheritance", format!("inherits from {parent}"), format!("ALTER TABLE {table} NO INHERIT {parent};"))
    } else if is_foreign {
        (
            "foreign_partition",
            format!("is a foreign partition of {parent}"),
            format!("ALTER TABLE {parent} DETACH PARTITION {table};"),
        )
    } else {
        ("unlogged_table", "is unlogged".to_owned(), format!("ALTER TABLE {table} SET LOGGED;"))
    };
    let hint = if let Some(outbox) = pipeline.get_outbox() {
        let reinsertion = build_reinsertion(session, outbox, &table).await?;
        format!(
            "Have the application write only to the outbox or its logged partitions, and run both statements. The \
             second puts the existing rows into the log:\n\nBEGIN;\n{alteration}\n{reinsertion}\nCOMMIT;"
        )
    } else {
        format!("{alteration} then take a new snapshot with --drain --start-over --start beginning")
    };
    Err(Error::needs_operator(code, format!("{table} {reason}, so the log does not show its rows"), hint))
}

fn build_query(pipeline: &Pipeline) -> Sql {
    sql!(include_str!("unlogged_tables.sql"), tables = build_table_ids_sql(pipeline))
}

/// Returns the statement that deletes the rows of `source_table` and inserts them into the outbox.
async fn build_reinsertion(session: &mut Session, outbox: &Outbox, source_table: &str) -> Result<String> {
    let cursor_column = outbox.get_cursor().map(|cursor| cursor.get_column_name());
    let mut columns = outbox.table.read_columns(session).await?;
    columns.retain(|column| !column.is_generated && Some(column.name.as_str()) != cursor_column);
    let columns = Sql::join(columns.iter().map(|column| &column.sql), ", ");
    let order = Sql::join(outbox.order.columns.iter().map(|column| &column.sql), ", ");
    Ok(format!(
        "WITH moved AS (DELETE FROM ONLY {source_table} RETURNING *)\n\
         INSERT INTO {} ({columns}) OVERRIDING SYSTEM VALUE SELECT {columns} FROM moved ORDER BY {order};",
        outbox.table.sql
    ))
}
