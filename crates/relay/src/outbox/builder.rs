//! Builds an [`Outbox`] from its table's catalog entries, the settings and the stored state.

use std::sync::Arc;

use super::mapping::{Mapping, has_standard_columns};
use super::order::Order;
use super::timestamps::TimestampCodec;
use super::unsettled_rows::UnsettledRows;
use super::{
    Anomalies, Cursor, Outbox, OutboxMode, ProgressColumns, RowDecoder, build_missing_column_error, find_column,
};
use crate::catalog::{Column, Table};
use crate::sql::Session;
use crate::{Capture, ColumnRole, Config, Format, Ordering, Result, StatusValues};

/// The inputs of [`Outbox::build`] that come from the catalog, the database driver or outboxd's own tables.
pub struct OutboxParts<'a> {
    /// The outbox table.
    pub table: Table,
    /// The table's columns.
    pub columns: &'a [Column],
    /// The database user of the session.
    pub user: Option<String>,
    /// The driver's cursor, which is used if the table has its column.
    pub cursor: Option<&'static dyn Cursor>,
    /// The stored state of the last run.
    pub previous_run: PreviousRun,
    /// The list to which readers of the table report anomalies.
    pub anomalies: Arc<Anomalies>,
}

/// What the stored state says about the last relay that ran on the outbox.
pub struct PreviousRun {
    /// Whether any relay has run on the outbox.
    pub has_run: bool,
    /// The status values that the last run used.
    pub status_values: StatusValues,
}

impl Outbox {
    /// Chooses the column mapping, the order and the mode of `parts.table`.
    pub async fn build(session: &mut Session, config: &Config, parts: OutboxParts<'_>) -> Result<Self> {
        let OutboxParts { table, columns, user, cursor, previous_run, anomalies } = parts;
        let has_standard_columns = has_standard_columns(columns);
        let is_cdc = config.capture == Some(Capture::Cdc);
        let cursor = cursor.filter(|cursor| {
            has_standard_columns && columns.iter().any(|column| column.name == cursor.get_column_name())
        });
        let mut mapping = Mapping::resolve(session, &table, columns, config, cursor.is_some(), &previous_run).await?;
        if config.format == Format::Debezium {
            mapping.extra_columns = find_extra_columns(&table, columns, config)?;
        }
        let order = Order::choose(session, &table, &mapping, has_standard_columns, is_cdc).await?;
        let timestamp_codec = TimestampCodec::new(session.dialect, config, has_standard_columns)?;
        // Events carry the text of a creation time that has no time type. A restored row then gets the original value,
        // which its order and its id depend on.
        let untyped_time = mapping
            .get(ColumnRole::OccurredAt)
            .filter(|time| !has_standard_columns && !timestamp_codec.has_time_type(time))
            .cloned();
        let untyped_time =
            untyped_time.filter(|time| mapping.extra_columns.iter().all(|extra| extra.name != time.name));
        mapping.extra_columns.extend(untyped_time);
        let progress =
            ProgressColumns::choose(session, &table, &mapping, &timestamp_codec, config, cursor.is_some()).await?;
        let mode = match cursor {
            Some(cursor) => OutboxMode::Cursor(cursor),
            None if progress.is_read_only => OutboxMode::LogOnly,
            None => OutboxMode::RowProgress,
        };
        Ok(Self {
            unsettled_rows: UnsettledRows::default(),
            tuning: config.tuning,
            anomalies,
            relies_on_writer_locks: config.ordering == Ordering::Strict
                && !is_cdc
                && !has_standard_columns
                && !session.dialect.has_global_write_lock
                && order.is_by_auto_increment_id(),
            row_decoder: RowDecoder::new(
                session.dialect,
                &table,
                mapping,
                timestamp_codec,
                config,
                has_standard_columns,
            )?,
            table,
            user,
            has_standard_columns,
            progress,
            previous_run,
            mode,
            is_cdc,
            order,
        })
    }
}

/// Returns the extra columns that Debezium's format uses.
fn find_extra_columns(table: &Table, columns: &[Column], Config { debezium, .. }: &Config) -> Result<Vec<Column>> {
    const PLACEMENT_SETTING: &str = "debezium.placement";
    let placement_columns = debezium.placements.iter().map(|placement| (&placement.column, placement.is_optional));
    let mut extra_columns = Vec::new();
    for (name, is_optional) in placement_columns.chain(debezium.trace_column.iter().map(|name| (name, true))) {
        match find_column(table, columns, name, PLACEMENT_SETTING)? {
            None if !is_optional => return Err(build_missing_column_error(table, columns, name, PLACEMENT_SETTING)),
            column => extra_columns.extend(column),
        }
    }
    Ok(extra_columns)
}
