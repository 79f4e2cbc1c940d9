//! The PostgreSQL driver and its SQL dialect.

mod cancel;
mod connection;
mod cursor;
mod encoding;
mod endpoint;
pub mod log;
mod risks;
mod security;
mod session_settings;
mod table_checks;
mod trigger;
mod value_types;

use async_trait::async_trait;

use super::{Cursor, Driver, OrderingTrigger};
use crate::cdc::ReplicationLog;
use crate::sql::{ColumnType, Connection, Dialect, LargeObjectSql, Session};
use crate::{Address, Finding, Result};

/// The [`Driver`] for PostgreSQL.
pub struct Postgres;

#[async_trait]
impl Driver for Postgres {
    fn list_schemes(&self) -> &'static [&'static str] {
        &["postgres", "postgresql"]
    }

    fn get_dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    fn validate_address(&self, address: &Address) -> Result<()> {
        let (_, security) = connection::build_config(address)?;
        security.tls.check("database")
    }

    async fn connect(&self, address: &Address, _: bool) -> Result<Box<dyn Connection>> {
        connection::open(address).await
    }

    async fn find_risks(&self, session: &mut Session, is_cdc: bool, own_slot: Option<&str>) -> Result<Vec<Finding>> {
        risks::find_risks(session, is_cdc, own_slot).await
    }

    fn get_cursor(&self) -> Option<&'static dyn Cursor> {
        Some(&cursor::SnapshotCursor)
    }

    fn get_ordering_trigger(&self) -> Option<&'static dyn OrderingTrigger> {
        Some(&trigger::PostgresTrigger)
    }

    fn get_replication_log(&self) -> Option<&'static dyn ReplicationLog> {
        Some(&log::Wal)
    }
}

const DIALECT: Dialect = Dialect {
    identifier_quote: '"',
    lowercases_identifiers: true,
    compares_case_insensitively: false,
    parse_column_type,
    parse_value_type: value_types::parse_value_type,
    cast_to_text: "{column}::text",
    text_from_bytes: "convert_from({bytes}, getdatabaseencoding())",
    bytes_literal: "decode('{digits}', 'hex')",
    hex_text_literal: "convert_from(decode('{digits}', 'hex'), 'UTF8')",
    read_dynamic_key: None,
    parse_enum_labels: |_| None,
    utc_suffix: "+00",
    has_time_types: true,
    current_time_micros: "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint",

    begin_transaction: "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '{seconds}s'; \
            SET LOCAL statement_timeout = '30s'",
    end_transaction: "{verb}",
    set_lock_timeout: Some("SET LOCAL lock_timeout = '1s'"),
    skip_locked: Some("FOR UPDATE SKIP LOCKED"),
    value_size_limit: None,
    table_with_primary_key_hint: "{table}",
    delete_prefix: "DELETE FROM {table}",
    identity_override_clause: "OVERRIDING SYSTEM VALUE",
    prefers_id_ranges: true,
    reuses_row_ids: false,
    has_global_write_lock: false,
    database_file: "NULL",

    insertion_order: Some("0 - age(xmin){direction}, ctid{direction}"),
    cursor_column: Some("xid"),

    durable_value: "(SELECT {value}::text FROM \
              set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'local'), true))",
    // A dump and restore preserves `written_by` but gives the row a new xmin.
    state_writer_assignment: ", written_by = pg_current_xact_id()",
    state_moved_condition: "NOT xmin = xid(written_by)",
    // Recovery from one backend's crash keeps the start time, but it resets the statistics.
    server_epoch: "CASE WHEN NOT pg_is_in_recovery() THEN concat(extract(epoch FROM pg_postmaster_start_time()), ' ', \
                  extract(epoch FROM pg_stat_get_bgwriter_stat_reset_time())) END",

    session_info_query: "SELECT current_database()::text, current_schema()::text, quote_ident(current_user)",
    tables_query: include_str!("tables.sql"),
    columns_query: include_str!("columns.sql"),
    table_checks: table_checks::TABLE_CHECKS,
    indexes_query: include_str!("indexes.sql"),
    foreign_key_columns_query: include_str!("foreign_key_columns.sql"),
    cached_sequence_query: Some(include_str!("cached_sequence.sql")),
    json_storage_size: "pg_column_size({column})",
    oldest_transaction_query: Some(include_str!("oldest_transaction.sql")),
    lock_blocker_queries: &[include_str!("lock_blockers.sql")],
    terminate_session: "SELECT pg_terminate_backend({session});",
    hidden_lock_holder_hint: "Look for the lock in pg_locks",
    prepared_transaction_hint: "Commit or roll back the transaction that pg_prepared_xacts lists",
    log_stall_hint: " (see synchronous_standby_names and synchronized_standby_slots)",

    atomic_script: "{script}",
    client_dialect: outboxd_client::Dialect::Postgres,
    create_outbox: include_str!("create_outbox.sql"),
    create_state: include_str!("create_state.sql"),
    upgrade_state: include_str!("upgrade_state.sql"),
    create_held: include_str!("create_held.sql"),
    create_discarded: include_str!("create_discarded.sql"),
    create_index: "CREATE INDEX CONCURRENTLY {index} ON {table} ({columns})",
    supports_partial_indexes: true,
    make_transactional: "",
    add_order_column: Some("ALTER TABLE {table} ADD COLUMN seq bigint GENERATED ALWAYS AS IDENTITY"),
    large_objects: Some(LargeObjectSql {
        id_from_text: "CASE WHEN octet_length({column}) <= 10 AND {column} ~ '^[0-9]+$' \
                         THEN least({column}::bigint, 4294967295)::oid END",
        content: "(SELECT lo_get(object.oid) FROM pg_largeobject_metadata AS object WHERE object.oid = {number})",
        content_prefix: "(SELECT lo_get(object.oid, 0, {length}) FROM pg_largeobject_metadata AS object \
                         WHERE object.oid = {number})",
        unconverted_text_bytes: "convert_to({column}, getdatabaseencoding())",
        text_bytes: "CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN textsend({column}) \
                     ELSE convert_to({column}, 'UTF8') END",
        create: "lo_from_bytea(0, {bytes})",
        existing_ids_query: "SELECT oid::bigint FROM pg_largeobject_metadata WHERE oid = ANY (ARRAY[{numbers}]::oid[])",
    }),
};

fn parse_column_type(type_name: &str) -> ColumnType {
    match type_name {
        "int2" => ColumnType::Integer(2),
        "int4" => ColumnType::Integer(4),
        "int8" => ColumnType::Integer(8),
        "bool" => ColumnType::Boolean,
        "text" | "varchar" => ColumnType::Text,
        "uuid" => ColumnType::Uuid,
        "bytea" => ColumnType::Binary,
        "oid" => ColumnType::LargeObject,
        "timestamptz" => ColumnType::ZonedTimestamp,
        "timestamp" => ColumnType::LocalTimestamp,
        _ => ColumnType::Other,
    }
}
