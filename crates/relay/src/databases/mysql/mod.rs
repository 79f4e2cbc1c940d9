//! The driver for MySQL and MariaDB, and their SQL dialect.

mod connection;
mod error_codes;
pub mod log;
mod risks;
mod security;
mod table_checks;
mod trigger;
mod value_types;

use async_trait::async_trait;

use super::{Driver, OrderingTrigger};
use crate::cdc::ReplicationLog;
use crate::sql::{ColumnType, Connection, Dialect, Session, ValueSizeLimit};
use crate::{Address, Finding, Result};

/// The driver for MySQL and MariaDB.
pub struct MySql;

#[async_trait]
impl Driver for MySql {
    fn list_schemes(&self) -> &'static [&'static str] {
        &["mysql", "mariadb"]
    }

    fn get_dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    fn validate_address(&self, address: &Address) -> Result<()> {
        connection::build_options(address, Default::default())?;
        match security::ConnectionSecurity::from_address(address)? {
            Some(security) => security.tls.check("database"),
            None => Ok(()),
        }
    }

    async fn connect(&self, address: &Address, _may_create: bool) -> Result<Box<dyn Connection>> {
        connection::open(address).await
    }

    async fn find_risks(&self, session: &mut Session, is_cdc: bool, _own_slot: Option<&str>) -> Result<Vec<Finding>> {
        risks::find_risks(session, is_cdc).await
    }

    fn get_ordering_trigger(&self) -> Option<&'static dyn OrderingTrigger> {
        Some(&trigger::MySqlTrigger)
    }

    fn get_replication_log(&self) -> Option<&'static dyn ReplicationLog> {
        Some(&log::Binlog)
    }
}

const DIALECT: Dialect = Dialect {
    identifier_quote: '`',
    lowercases_identifiers: false,
    compares_case_insensitively: true,
    parse_column_type,
    parse_value_type: value_types::parse_value_type,
    // CAST would return NULL for a value larger than `max_allowed_packet`.
    cast_to_text: "CONVERT({column} USING utf8mb4)",
    text_from_bytes: "{bytes}",
    bytes_literal: "x'{digits}'",
    hex_text_literal: "_utf8mb4 x'{digits}'",
    read_dynamic_key: None,
    parse_enum_labels: value_types::parse_enum_labels,
    // The session's time zone is UTC.
    utc_suffix: "",
    has_time_types: true,
    current_time_micros: "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",

    begin_transaction: "SET wait_timeout = {seconds}, net_read_timeout = {seconds}; START TRANSACTION",
    end_transaction: "{verb}; SET wait_timeout = DEFAULT, net_read_timeout = DEFAULT, innodb_lock_wait_timeout = DEFAULT",
    set_lock_timeout: Some("SET innodb_lock_wait_timeout = 1"),
    skip_locked: Some("FOR UPDATE SKIP LOCKED"),
    value_size_limit: Some(ValueSizeLimit { setting: "max_allowed_packet", query: "SELECT @@max_allowed_packet" }),
    // A table scan, or the end of a range scan, would block on rows that the application has not committed.
    table_with_primary_key_hint: "{table} FORCE INDEX (PRIMARY)",
    delete_prefix: "DELETE {table} FROM {by_primary_key}",
    identity_override_clause: "",
    prefers_id_ranges: false,
    reuses_row_ids: false,
    has_global_write_lock: false,
    database_file: "NULL",

    insertion_order: None,
    cursor_column: None,

    durable_value: "{value}",
    state_writer_assignment: "",
    state_moved_condition: "FALSE",
    server_epoch: "CAST(@@server_id AS CHAR)",

    session_info_query: "SELECT NULL, DATABASE(), CONCAT('''', REPLACE(CURRENT_USER(), '@', '''@'''), '''')",
    tables_query: include_str!("tables.sql"),
    columns_query: include_str!("columns.sql"),
    table_checks: table_checks::TABLE_CHECKS,
    indexes_query: include_str!("indexes.sql"),
    foreign_key_columns_query: include_str!("foreign_key_columns.sql"),
    cached_sequence_query: None,
    json_storage_size: "JSON_STORAGE_SIZE({column})",
    oldest_transaction_query: Some(include_str!("oldest_transaction.sql")),
    lock_blocker_queries: &[
        include_str!("lock_blockers.sql"),
        include_str!("lock_candidates.sql"),
        include_str!("lock_waits.sql"),
    ],
    terminate_session: "KILL {session};",
    hidden_lock_holder_hint: "Run the command as a user with the PROCESS privilege, or look for LOCK TABLES in SHOW PROCESSLIST",
    prepared_transaction_hint: "Commit or roll back the transaction that XA RECOVER lists",
    log_stall_hint: "",

    atomic_script: "{script}",
    client_dialect: outboxd_client::Dialect::MySql,
    create_outbox: outboxd_client::schema::get_outbox_template(outboxd_client::Dialect::MySql),
    create_state: include_str!("create_state.sql"),
    upgrade_state: include_str!("upgrade_state.sql"),
    create_held: include_str!("create_held.sql"),
    create_discarded: include_str!("create_discarded.sql"),
    create_index: "CREATE INDEX {index} ON {table} ({columns})",
    supports_partial_indexes: false,
    make_transactional: "ALTER TABLE {table} ENGINE = InnoDB;",
    add_order_column: Some("ALTER TABLE {table} ADD COLUMN seq bigint NOT NULL AUTO_INCREMENT UNIQUE"),
    large_objects: None,
};

fn parse_column_type(type_name: &str) -> ColumnType {
    match type_name {
        "tinyint" => ColumnType::Integer(1),
        "smallint" => ColumnType::Integer(2),
        "mediumint" => ColumnType::Integer(3),
        "int" => ColumnType::Integer(4),
        "bigint" => ColumnType::Integer(8),
        "bit" => ColumnType::Boolean,
        "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" => ColumnType::Text,
        "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => ColumnType::Binary,
        "timestamp" => ColumnType::ZonedTimestamp,
        "datetime" => ColumnType::LocalTimestamp,
        _ => ColumnType::Other,
    }
}
