//! Table definitions and settings for unit tests.

use super::RowDecoder;
use super::mapping::Mapping;
use super::timestamps::TimestampCodec;
use crate::Config;
use crate::catalog::{Column, Table};
use crate::sql::{ColumnType, Dialect};

/// Returns the default settings. No test connects to their database.
pub fn build_config() -> Config {
    Config::new("postgres://localhost/shop".parse().unwrap())
}

/// Returns the table `outbox`, with no schema.
pub fn build_table() -> Table {
    Table {
        schema: None,
        name: "outbox".into(),
        sql: "outbox".into(),
        pipeline_id: "outbox".into(),
        original_schema: None,
    }
}

/// Returns a nullable column, which is the primary key if `name` is `id`.
pub fn build_column(name: &'static str, column_type: ColumnType) -> Column {
    Column { sql: name.into(), ..Column::new_synthetic(name, column_type) }
}

/// Returns the mapping of a table with a primary key of `id_type` and a column for each field of an event.
pub fn build_mapping(id_type: ColumnType) -> Mapping {
    let text_columns = ["aggregate_type", "aggregate_id", "type", "headers", "destination", "payload"];
    let mut columns = Vec::from(text_columns.map(|name| build_column(name, ColumnType::Text)));
    columns.push(build_column("id", id_type));
    columns.push(build_column("event_id", ColumnType::Uuid));
    columns.push(build_column("occurred_at", ColumnType::ZonedTimestamp));
    Mapping::from_names(&build_table(), &columns, &build_config()).unwrap().0
}

/// Returns a codec whose time zone is UTC.
pub fn build_timestamp_codec(dialect: &'static Dialect) -> TimestampCodec {
    TimestampCodec::new(dialect, &build_config(), true).unwrap()
}

/// Returns a decoder for [`build_mapping`].
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub fn build_row_decoder(dialect: &'static Dialect, id_type: ColumnType) -> RowDecoder {
    RowDecoder::new(
        dialect,
        &build_table(),
        build_mapping(id_type),
        build_timestamp_codec(dialect),
        &build_config(),
        true,
    )
    .unwrap()
}
