//! The MySQL-specific checks and SQL for capturing the changes of application tables.

use async_trait::async_trait;
use outboxd_core::Error;

use crate::Result;
use crate::catalog::{Column, Table};
use crate::changes::{TableCaptureDriver, TableChangeSource};
use crate::databases::mysql::risks::detect_hosting;
use crate::databases::mysql::value_types;
use crate::sql::{ColumnType, Session, Sql, Value, ValueType, sql};

/// The [`TableCaptureDriver`] for MySQL and MariaDB.
pub struct MySqlTableCapture;

#[async_trait]
impl TableCaptureDriver for MySqlTableCapture {
    fn get_connector_name(&self) -> &'static str {
        "mysql"
    }

    async fn check_preconditions(
        &self,
        session: &mut Session,
        table: &Table,
        changes: &TableChangeSource,
    ) -> Result<()> {
        let required_settings =
            [("binlog_row_image", "FULL"), ("binlog_row_value_options", ""), ("binlog_order_commits", "ON")];
        let query = "SHOW GLOBAL VARIABLES WHERE variable_name IN ('binlog_row_image', 'binlog_row_value_options', 'binlog_order_commits')";
        for (name, value) in session.fetch_all::<(String, Option<String>)>(&query.into()).await? {
            // A variable without a value is NULL or empty.
            let value = value.unwrap_or_default();
            if let Some((name, required_value)) = required_settings
                .iter()
                .find(|(required_name, required_value)| name == *required_name && value != *required_value)
            {
                let self_hosted_hint =
                    format!("SET GLOBAL {name} = '{required_value}'; put that in its configuration too");
                let hosting = detect_hosting(session).await?;
                let hint = hosting.describe_parameter_change(name, &format!("'{required_value}'"), &self_hosted_hint)
                    + ", and reconnect the application";
                return Err(Error::needs_operator(
                    "unsupported_binlog_setting",
                    format!("with {name} = {value}, the binlog does not contain full rows in commit order"),
                    hint,
                ));
            }
        }
        let cascades_query = "SELECT constraint_name FROM information_schema.referential_constraints \
                        WHERE constraint_schema = {schema} AND table_name = {name} \
                        AND (delete_rule IN ('CASCADE', 'SET NULL') OR update_rule IN ('CASCADE', 'SET NULL'))";
        match session.fetch_optional::<String>(&table.build_catalog_query(cascades_query)).await? {
            Some(foreign_key) if !changes.settings.allows_cascades => {
                let message =
                    format!("foreign key {foreign_key} changes rows of {table} without the binlog showing it");
                let hint = "Have the application change those rows itself, or set this to true if consumers do not need those changes";
                Err(Error::invalid_config("changes.allow_cascades", message, hint))
            }
            _ => Ok(()),
        }
    }

    async fn read_primary_key(&self, session: &mut Session, table: &Table) -> Result<Vec<String>> {
        let template = "SELECT column_name FROM information_schema.statistics \
                        WHERE table_schema = {schema} AND table_name = {name} AND index_name = 'PRIMARY' ORDER BY seq_in_index";
        session.fetch_all(&table.build_catalog_query(template)).await
    }

    fn select_logged_value(&self, column: &Column) -> Sql {
        let template = match value_types::parse_value_type(&column.declared_type) {
            // A FLOAT is formatted with only six digits, so convert it to a DOUBLE first.
            ValueType::Float => "CONVERT({column} + 0e0 USING utf8mb4)",
            ValueType::Bool | ValueType::Bits(_) | ValueType::Decimal(_) => "CONVERT({column} + 0 USING utf8mb4)",
            ValueType::Bytes => "{column}",
            _ if matches!(column.column_type, ColumnType::Integer(_)) => "{column}",
            _ => "CONVERT({column} USING utf8mb4)",
        };
        sql!(template, column = &column.sql)
    }

    fn select_sort_key(&self, column: &Column) -> Sql {
        if has_labels(column) {
            sql!("CONVERT({column} + 0 USING utf8mb4)", column = &column.sql)
        } else {
            self.select_logged_value(column)
        }
    }

    /// Casts numeric bounds, because the server compares a number with text as a `DOUBLE`, which loses precision.
    fn build_key_expression(&self, column: &Column, value: &[u8]) -> Sql {
        let text = Sql::bind_text(String::from_utf8_lossy(value));
        let cast_to = |cast: &'static str| sql!("CAST({text} AS {cast})", text = &text, cast);
        let is_negative = value.starts_with(b"-");
        match value_types::parse_value_type(&column.declared_type) {
            ValueType::Bytes => Value::Bytes(value.into()).into(),
            ValueType::Decimal(modifiers) => {
                sql!("CAST({text} AS DECIMAL(65, {scale}))", text = &text, scale = modifiers.unwrap_or_default().1)
            }
            ValueType::Integer(_) if is_negative => cast_to("SIGNED"),
            ValueType::Integer(_) | ValueType::Bool | ValueType::Bits(_) => cast_to("UNSIGNED"),
            _ if has_labels(column) => cast_to("UNSIGNED"),
            _ => text,
        }
    }

    /// Expands the comparison column by column, because the server does not use an index for a row comparison.
    fn build_after_key_condition(&self, key: &[&Column], values: Vec<Sql>) -> Sql {
        let prepend_column = |later: Sql, (column, value): (&&Column, Sql)| {
            sql!("({column} > {value} OR {column} = {value} AND {later})", column = &column.sql, value, later)
        };
        key.iter().zip(values).rev().fold("FALSE".into(), prepend_column)
    }
}

/// Whether `column` is an `ENUM` or `SET`, which sorts by its numeric value but compares with text by its labels.
fn has_labels(column: &Column) -> bool {
    column.declared_type.starts_with("enum(") || column.declared_type.starts_with("set(")
}
