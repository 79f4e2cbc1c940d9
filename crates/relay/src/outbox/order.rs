//! Chooses the columns by which an outbox's rows are sorted.

use std::fmt;

use super::mapping::Mapping;
use crate::catalog::{Column, Table};
use crate::sql::{Dialect, Session, Sql, sql};
use crate::{ColumnRole, Finding, Result};

/// The order in which pending rows are read from the table.
pub struct Order {
    /// The sort columns. The last is the primary key.
    pub columns: Vec<Column>,
    /// No column records the order, so only the log has it.
    pub is_unknown: bool,
    /// The order is unknown, and rows are listed by the dialect's `insertion_order`.
    uses_insertion_order: bool,
    /// The warning for an unknown order under CDC.
    pub warning: Option<Finding>,
}

impl Order {
    /// Chooses the first that applies: the order column, an auto-increment id, the creation time.
    pub async fn choose(
        session: &mut Session,
        table: &Table,
        mapping: &Mapping,
        has_standard_columns: bool,
        is_cdc: bool,
    ) -> Result<Self> {
        let id = mapping.get_id_column();
        let order_by = |first: &Column| {
            let mut columns = vec![first.clone(), id.clone()];
            columns.dedup_by(|left, right| left.name == right.name);
            Ok(Self { columns, is_unknown: false, uses_insertion_order: false, warning: None })
        };
        let order_column = mapping.get(ColumnRole::Order);
        // The cursor reads by id, whatever the sequence and the settings are.
        if has_standard_columns
            && (order_column.is_some() || !id.is_auto_increment)
            && table.has_cursor_column(session).await?
        {
            return order_by(id);
        }
        if let Some(column) = order_column {
            return order_by(column);
        }
        if id.is_auto_increment && (has_standard_columns || !has_id_generator(session, table).await?) {
            return order_by(id);
        }
        if let Some(time) = mapping.get(ColumnRole::OccurredAt) {
            return order_by(time);
        }
        // Under polling, the precondition checks report this.
        let warning = is_cdc.then(|| {
            let message = format!(
                "no column of {table} records the order of its rows, so rows that have to be read from the table, \
                 at the start or in a repair, may be out of order"
            );
            Finding::new_warning(
                "unknown_order",
                message,
                format!("For exact order, {}", format_order_column_hint(session.dialect, table, id)),
            )
        });
        let uses_insertion_order = session.dialect.insertion_order.is_some();
        Ok(Self { columns: vec![id.clone()], is_unknown: true, uses_insertion_order, warning })
    }

    /// Whether rows are sorted only by an auto-increment primary key.
    pub fn is_by_auto_increment_id(&self) -> bool {
        matches!(self.columns.as_slice(), [id] if id.is_auto_increment)
    }

    /// Returns the ORDER BY list. Columns are qualified with `source`, because the id's text form in the select list
    /// has the id's name, and an unqualified name would sort by that text.
    pub fn build_order_by(&self, source: &Sql, direction: &'static str) -> Sql {
        let term = |column: &Column| sql!("{source}.{column}{direction}", source, column = &column.sql, direction);
        Sql::join(self.columns.iter().map(term), ", ")
    }
}

/// Returns the end of a hint sentence that says how to get a reliable order column.
pub fn format_order_column_hint(dialect: &Dialect, table: &Table, id: &Column) -> String {
    let Some(template) = dialect.add_order_column.filter(|_| !id.is_auto_increment) else {
        return "let the database assign the ids".into();
    };
    let statement = sql!(template, table = &table.sql);
    format!("add a column that the database numbers, while no row is pending (it locks the table): {statement};")
}

impl fmt::Display for Order {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.uses_insertion_order {
            return formatter.write_str("insertion, approximately");
        }
        formatter.write_str(&self.columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", then "))
    }
}

/// Whether a Hibernate id generator exists. Hibernate allocates blocks of ids from it, even for an auto-increment
/// column.
async fn has_id_generator(session: &mut Session, table: &Table) -> Result<bool> {
    for name in [&format!("{}_seq", table.name), "hibernate_sequence"] {
        if table.get_sibling(session.dialect, name).exists(session).await? {
            return Ok(true);
        }
    }
    Ok(false)
}
