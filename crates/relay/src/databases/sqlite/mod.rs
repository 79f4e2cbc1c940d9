//! The SQLite driver and its SQL dialect.

mod connection;
mod file_identity;
mod table_checks;

use async_trait::async_trait;
use outboxd_core::Error;

use super::Driver;
use crate::sql::{ColumnType, Connection, Dialect, ValueType};
use crate::{Address, Result};

/// The driver for SQLite.
pub struct Sqlite;

#[async_trait]
impl Driver for Sqlite {
    fn list_schemes(&self) -> &'static [&'static str] {
        &["sqlite"]
    }

    fn get_dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    fn validate_address(&self, address: &Address) -> Result<()> {
        match connection::get_database_path(address) {
            "" | ":memory:" => {
                Err(Error::invalid_config("database", "the URL names no file", "Write it as sqlite:app.db"))
            }
            _ => Ok(()),
        }
    }

    async fn connect(&self, address: &Address, may_create: bool) -> Result<Box<dyn Connection>> {
        connection::open(address, may_create)
    }
}

const DIALECT: Dialect = Dialect {
    identifier_quote: '"',
    lowercases_identifiers: false,
    compares_case_insensitively: false,
    parse_column_type,
    parse_value_type: |declared_type| match parse_column_type(declared_type) {
        ColumnType::Integer(_) => ValueType::Integer(64),
        ColumnType::Binary => ValueType::Bytes,
        _ => ValueType::Text,
    },
    cast_to_text: "CAST({column} AS text)",
    text_from_bytes: "CAST({bytes} AS text)",
    bytes_literal: "x'{digits}'",
    hex_text_literal: "CAST(x'{digits}' AS text)",
    read_dynamic_key: Some(
        "CASE typeof({column}) WHEN 'integer' THEN {value} \
         WHEN 'blob' THEN iif({is_binary}, '', '{blob_prefix}') || lower(hex({column})) \
         WHEN 'text' THEN iif({is_binary}, '{text_prefix}', \
           iif({column} GLOB '{blob_prefix}*', '{blob_prefix}', '')) || {column} \
         WHEN 'real' THEN iif(NOT {is_binary} AND {column} = iif(typeof({value}) = 'text', {value}, quote({column})), \
           {value}, '{unsupported}') END",
    ),
    parse_enum_labels: |_| None,
    utc_suffix: "",
    has_time_types: false,
    current_time_micros: "CAST(unixepoch('subsec') * 1000000 AS integer)",

    begin_transaction: "BEGIN IMMEDIATE",
    end_transaction: "{verb}",
    set_lock_timeout: None,
    skip_locked: None,
    value_size_limit: None,
    table_with_primary_key_hint: "{table}",
    delete_prefix: "DELETE FROM {table}",
    identity_override_clause: "",
    prefers_id_ranges: true,
    reuses_row_ids: true,
    has_global_write_lock: true,
    database_file: "(SELECT file FROM pragma_database_list WHERE name = 'main')",

    insertion_order: None,
    cursor_column: None,

    durable_value: "{value}",
    state_writer_assignment: "",
    state_moved_condition: "FALSE",
    server_epoch: "''",

    session_info_query: "SELECT replace(file, rtrim(file, replace(file, '/', '')), ''), NULL, NULL \
           FROM pragma_database_list WHERE name = 'main'",
    tables_query: "SELECT NULL, name, TRUE, sql FROM sqlite_schema WHERE type = 'table' AND lower(name) {operator} lower({name})",
    columns_query: include_str!("columns.sql"),
    table_checks: table_checks::TABLE_CHECKS,
    indexes_query: include_str!("indexes.sql"),
    foreign_key_columns_query: include_str!("foreign_key_columns.sql"),
    cached_sequence_query: None,
    json_storage_size: "octet_length({column})",
    oldest_transaction_query: None,
    lock_blocker_queries: &[],
    terminate_session: "",
    hidden_lock_holder_hint: "",
    prepared_transaction_hint: "",
    log_stall_hint: "",

    atomic_script: "BEGIN IMMEDIATE; {script} COMMIT",
    client_dialect: outboxd_client::Dialect::Sqlite,
    create_outbox: outboxd_client::schema::get_outbox_template(outboxd_client::Dialect::Sqlite),
    create_state: include_str!("create_state.sql"),
    upgrade_state: include_str!("upgrade_state.sql"),
    create_held: include_str!("create_held.sql"),
    create_discarded: include_str!("create_discarded.sql"),
    create_index: "CREATE INDEX {index} ON {table} ({columns})",
    supports_partial_indexes: false,
    make_transactional: "",
    add_order_column: None,
    large_objects: None,
};

/// SQLite allows a value of any type in any column, so `type_name` shows only the intended type.
fn parse_column_type(type_name: &str) -> ColumnType {
    let name_contains = |part| type_name.contains(part);
    match () {
        () if name_contains("int") => ColumnType::Integer(8),
        () if name_contains("bool") || name_contains("bit") => ColumnType::Boolean,
        () if name_contains("blob") || name_contains("binary") => ColumnType::Binary,
        () if name_contains("time") || name_contains("date") => ColumnType::LocalTimestamp,
        () if name_contains("real") || name_contains("floa") || name_contains("doub") => ColumnType::Other,
        () => ColumnType::Text,
    }
}
