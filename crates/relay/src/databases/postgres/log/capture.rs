//! Captures the changes of ordinary tables: the preconditions, and the SQL for their initial snapshot.

use async_trait::async_trait;
use outboxd_core::Error;

use crate::Result;
use crate::catalog::{Column, Table};
use crate::changes::{TableCaptureDriver, TableChangeSource};
use crate::databases::find_code_literal;
use crate::sql::{ColumnType, Session, Sql, Value, sql};

/// The [`TableCaptureDriver`] for PostgreSQL.
pub struct PostgresTableCapture;

/// Returns the SET statements that determine the text form of values. `scope` is `SESSION` or `LOCAL`.
///
/// The server formats logged values with the replication session's settings, so snapshot queries must use the same.
pub fn build_output_settings(scope: &'static str) -> Sql {
    let settings = [
        "DateStyle = ISO",
        "TimeZone = UTC",
        "IntervalStyle = iso_8601",
        "bytea_output = hex",
        "extra_float_digits = 3",
    ];
    Sql::join(settings.map(|setting| sql!("SET {scope} {setting}", scope, setting)), "; ")
}

#[async_trait]
impl TableCaptureDriver for PostgresTableCapture {
    fn get_connector_name(&self) -> &'static str {
        "postgresql"
    }

    async fn check_preconditions(
        &self,
        session: &mut Session,
        table: &Table,
        changes: &TableChangeSource,
    ) -> Result<()> {
        const PROBLEMS_QUERY: &str = include_str!("capture.sql");
        let build_regclass = |table: &Table| sql!("to_regclass({name})", name = Sql::bind_text(table.sql.to_string()));
        let captured_tables =
            Sql::join(changes.tables.iter().map(|captured_table| build_regclass(&captured_table.table)), ", ");
        let query = sql!(PROBLEMS_QUERY, table = build_regclass(table), captured_tables);
        match session.fetch_optional::<(String, String, String)>(&query).await? {
            Some((code, message, hint)) => {
                Err(Error::needs_operator(find_code_literal(PROBLEMS_QUERY, &code)?, message, hint))
            }
            None => Ok(()),
        }
    }

    async fn read_primary_key(&self, session: &mut Session, table: &Table) -> Result<Vec<String>> {
        let template = "SELECT attname::text FROM pg_constraint, unnest(conkey) WITH ORDINALITY AS part (number, ordinal), pg_attribute \
                        WHERE conrelid = to_regclass({table}) AND contype = 'p' AND attrelid = conrelid AND attnum = number ORDER BY ordinal";
        session.fetch_all(&sql!(template, table = Sql::bind_text(table.sql.to_string()))).await
    }

    fn is_logged(&self, column: &Column) -> bool {
        !column.is_generated
    }

    /// Row-level security would hide rows from the snapshot that the log contains. With it off, such a query fails.
    fn get_session_settings(&self) -> Option<Sql> {
        Some(sql!("{output_settings}; SET LOCAL row_security = off", output_settings = build_output_settings("LOCAL")))
    }

    fn select_logged_value(&self, column: &Column) -> Sql {
        match column.column_type {
            ColumnType::Integer(_) | ColumnType::Text => column.sql.clone(),
            // Unlike a cast, `concat` uses the type's output function.
            _ => sql!("CASE WHEN num_nulls({column}) = 0 THEN concat({column}) END", column = &column.sql),
        }
    }

    fn build_key_expression(&self, _: &Column, value: &[u8]) -> Sql {
        match std::str::from_utf8(value) {
            Ok(text) => Sql::bind_text(text),
            // `value` is not UTF-8, so the server sent it with no encoding conversion.
            Err(_) => sql!("convert_from({bytes}, 'SQL_ASCII')", bytes = Value::Bytes(value.into())),
        }
    }

    fn build_after_key_condition(&self, key: &[&Column], values: Vec<Sql>) -> Sql {
        let columns = Sql::join(key.iter().map(|column| &column.sql), ", ");
        sql!("(({columns}) > ({values}))", columns, values = Sql::join(values, ", "))
    }
}
