//! The database-specific part of capturing the changes of ordinary tables.

use async_trait::async_trait;

use super::TableChangeSource;
use crate::Result;
use crate::catalog::{Column, Table};
use crate::sql::{Session, Sql};

/// The operations, other than reading the log, that a database driver implements to capture ordinary tables.
#[async_trait]
pub trait TableCaptureDriver: Sync {
    /// The `connector` in an event's `source`.
    fn get_connector_name(&self) -> &'static str;

    /// Fails with a hint if the table or the server would lose changes, or if capture would break a writer.
    async fn check_preconditions(
        &self,
        session: &mut Session,
        table: &Table,
        changes: &TableChangeSource,
    ) -> Result<()>;

    /// Returns the names of the primary key's columns, in key order.
    async fn read_primary_key(&self, session: &mut Session, table: &Table) -> Result<Vec<String>>;

    /// Whether the log contains the column's values.
    fn is_logged(&self, _column: &Column) -> bool {
        true
    }

    /// Returns the statements that make the rest of a transaction format values as the log does.
    fn get_session_settings(&self) -> Option<Sql> {
        None
    }

    /// Returns an expression that gives the value of `column` as the log has it.
    fn select_logged_value(&self, column: &Column) -> Sql;

    /// Returns an expression that gives the `value` for [`Self::build_key_expression`].
    fn select_sort_key(&self, column: &Column) -> Sql {
        self.select_logged_value(column)
    }

    /// Converts `value` to an expression that compares with `column` as the column's own values do.
    fn build_key_expression(&self, column: &Column, value: &[u8]) -> Sql;

    /// Returns the condition for rows whose `key` sorts after `values`, in a form that can use the primary key index.
    fn build_after_key_condition(&self, key: &[&Column], values: Vec<Sql>) -> Sql;
}

/// The columns and the primary key of a captured table.
pub struct TableSchema {
    /// The columns that the log contains.
    pub columns: Vec<Column>,
    /// The primary key's columns, as indexes into `columns`.
    pub key_indexes: Vec<usize>,
}

impl TableSchema {
    /// Returns the primary key's columns, in key order.
    pub fn get_key_columns(&self) -> Vec<&Column> {
        self.key_indexes.iter().map(|index| &self.columns[*index]).collect()
    }
}
