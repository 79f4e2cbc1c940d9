//! Detects an outbox whose pending rows can be found only by a full table scan.

use super::Outbox;
use crate::sql::{Session, Sql, sql};
use crate::{Finding, Result};

/// Returns a warning with a CREATE INDEX statement, if no index supports the query for pending rows.
pub async fn check_pending_index(session: &mut Session, outbox: &Outbox) -> Result<Option<Finding>> {
    let dialect = session.dialect;
    let table = &outbox.table;
    let progress = &outbox.progress;
    let marker = progress.get_marker_column();
    let order_columns = &outbox.order.columns;
    let leading_column = marker.unwrap_or(&order_columns[0]);
    if leading_column.is_primary_key {
        return Ok(None);
    }
    let has_two_conditions = progress.build_pending_conditions().len() > 1;
    let is_usable_index = |(first_column, predicate): &(Option<String>, Option<String>)| match (predicate, marker) {
        (Some(predicate), Some(marker)) => {
            let covers_null =
                ["IS NULL", "IS NOT TRUE"].iter().any(|null_test| predicate.to_uppercase().contains(null_test));
            let mut words = predicate.split(|character: char| !character.is_alphanumeric() && character != '_');
            words.any(|word| word == marker.name) && (covers_null || !has_two_conditions)
        }
        _ => predicate.is_none() && first_column.as_ref() == Some(&leading_column.name),
    };
    let indexes: Vec<(Option<String>, Option<String>)> =
        session.fetch_all(&table.build_catalog_query(dialect.indexes_query)).await?;
    if indexes.iter().any(is_usable_index) {
        return Ok(None);
    }
    let is_partial = dialect.supports_partial_indexes && marker.is_some();
    let columns =
        marker.filter(|_| has_two_conditions || !is_partial).into_iter().chain(order_columns).map(|column| &column.sql);
    let index = table.get_index_identifier(dialect);
    let columns = Sql::join(columns, ", ");
    let create_index = sql!(dialect.create_index, index, table = &table.sql, columns);
    let predicate = if is_partial { format!(" WHERE {}", progress.build_pending_condition()) } else { String::new() };
    let message = format!("{table} has no index for its pending rows, so each poll reads all of it");
    Ok(Some(Finding::new_warning("missing_index", message, format!("Add one: {create_index}{predicate};"))))
}
