//! The differences between the SQL dialects of the supported databases.

/// The SQL and the behaviour that are specific to one database. Strings are templates for [`sql!`](super::sql).
pub struct Dialect {
    /// The character that quotes an identifier.
    pub identifier_quote: char,
    /// Unquoted names are stored in lower case.
    pub lowercases_identifiers: bool,
    /// Whether a column's collation may compare text case-insensitively by default.
    pub compares_case_insensitively: bool,
    /// Parses a type name, as [`Self::columns_query`] returns it.
    pub parse_column_type: fn(&str) -> ColumnType,
    /// Parses a declared type, including its modifiers, into the type that Debezium maps it to.
    pub parse_value_type: fn(&str) -> super::ValueType,
    /// Casts `{column}` to text.
    pub cast_to_text: &'static str,
    /// Converts `{bytes}` to text. The bytes need not be valid in any encoding.
    pub text_from_bytes: &'static str,
    /// The constant for the bytes whose hexadecimal form is `{digits}`.
    pub bytes_literal: &'static str,
    /// The constant for the UTF-8 text whose hexadecimal form is `{digits}`.
    pub hex_text_literal: &'static str,
    /// Reads the primary key `{column}`, if that can store a value of any type. A number is `{value}`, or the text
    /// `{unsupported}` if the text of a real does not match it. If `{is_binary}`, a blob is its hexadecimal form, and a
    /// text follows `{text_prefix}`. Otherwise a blob is `{blob_prefix}` and its hexadecimal form, and a text that
    /// starts with `{blob_prefix}` gets a second one.
    pub read_dynamic_key: Option<&'static str>,
    /// Returns the values that a declared type allows, if an index on it serves only equality.
    pub parse_enum_labels: fn(&str) -> Option<Vec<String>>,
    /// The suffix of a UTC timestamp that is bound to a column of [`ColumnType::ZonedTimestamp`].
    pub utc_suffix: &'static str,
    /// Whether a column that is declared as a timestamp stores and compares its values as timestamps.
    pub has_time_types: bool,
    /// Microseconds since 1970 on the database's clock.
    pub current_time_micros: &'static str,

    /// Begins a write transaction that the server aborts if the client is idle for `{seconds}`.
    pub begin_transaction: &'static str,
    /// Ends that transaction with `{verb}`, which is `COMMIT` or `ROLLBACK`.
    pub end_transaction: &'static str,
    /// Sets a lock timeout of 1 s for the rest of that transaction.
    pub set_lock_timeout: Option<&'static str>,
    /// The clause that makes a query lock its rows, and skip the rows that other sessions have locked.
    pub skip_locked: Option<&'static str>,
    /// Present if rows can store more bytes than a statement can bind.
    pub value_size_limit: Option<ValueSizeLimit>,
    /// `{table}` in a statement that must find its rows by primary key.
    pub table_with_primary_key_hint: &'static str,
    /// The start of a DELETE from `{table}`. `{by_primary_key}` is the same table with the primary key hint.
    pub delete_prefix: &'static str,
    /// The clause that lets an INSERT supply the value of an identity column.
    pub identity_override_clause: &'static str,
    /// Whether a range of ids is cheaper than a list, and locks no rows outside its bounds.
    pub prefers_id_ranges: bool,
    /// Whether the id of a deleted row may be assigned to the next inserted row.
    pub reuses_row_ids: bool,
    /// Whether any write blocks all other writers.
    pub has_global_write_lock: bool,
    /// The path of the database's file, or NULL for a server.
    pub database_file: &'static str,

    /// Sorts rows approximately by insertion order, in `{direction}`. Used if the table has no order column.
    pub insertion_order: Option<&'static str>,
    /// The column that only a cursor table has. Present if the database supports cursor tables.
    pub cursor_column: Option<&'static str>,

    /// Evaluates to the text `{value}`, and makes the commit of the enclosing write durable across a crash.
    pub durable_value: &'static str,
    /// Additional assignments for each update of the state row.
    pub state_writer_assignment: &'static str,
    /// A condition that holds if the state row was written on a different server than the current one.
    pub state_moved_condition: &'static str,
    /// Text that changes whenever the server may have lost commits. It is NULL unless the server is the primary.
    pub server_epoch: &'static str,

    /// Selects one row: the database name, the default schema and the user.
    pub session_info_query: &'static str,
    /// Selects the tables and sequences whose name matches `{name}` case-insensitively, with `{operator}` (`=`
    /// or `LIKE`). Searches `{schema}`, or if that is NULL, the tables that need no schema qualifier.
    /// `{schema_case_function}` is `lower` if the letter case of `{schema}` is unknown, and otherwise empty.
    /// Columns: the schema, the name, whether the table is transactional, and text that contains its comment.
    pub tables_query: &'static str,
    /// Selects, for each column of the table `{schema}`.`{name}`: its name, type name, whether it is nullable, its
    /// default, whether it is auto-increment, whether it is in the primary key, whether every update sets it
    /// automatically, the text of any constraint on its values, its declared type, and whether it is generated.
    pub columns_query: &'static str,
    /// The SQL that checks a table's identity, definition and row visibility.
    pub table_checks: super::TableChecks,
    /// For each index of `{schema}` and `{name}`: its first column and its predicate.
    pub indexes_query: &'static str,
    /// The name of each column of `{schema}` and `{name}` that is part of a foreign key.
    pub foreign_key_columns_query: &'static str,
    /// The name and cache size of the sequence of `{column}` in `{schema}`.`{name}`, if each connection caches its values.
    pub cached_sequence_query: Option<&'static str>,
    /// The stored size of the JSON `{column}`, which may be compressed. It is cheaper than the length of the text.
    pub json_storage_size: &'static str,
    /// At most one row: the oldest open transaction's session, user, application, and age in microseconds.
    pub oldest_transaction_query: Option<&'static str>,
    /// Alternative queries, most exact first, for the sessions that block statements on the table `{schema}`.`{name}`.
    /// Columns: the table, `holder`, `candidate` or `waiter`, the session, its user, its client, its transaction's age
    /// in microseconds, and the start of its running statement.
    pub lock_blocker_queries: &'static [&'static str],
    /// Terminates the connection whose id is `{session}`.
    pub terminate_session: &'static str,
    /// The hint for a lock whose holder the user cannot see.
    pub hidden_lock_holder_hint: &'static str,
    /// The hint for a lock that a prepared transaction holds.
    pub prepared_transaction_hint: &'static str,
    /// Names the settings that can make the log wait for a standby. It is appended to a warning, and may be empty.
    pub log_stall_hint: &'static str,

    /// Runs `{script}` so that no table is left without its indexes.
    pub atomic_script: &'static str,
    /// The matching dialect of the client library, which defines the tables that applications write to.
    pub client_dialect: outboxd_client::Dialect,
    /// Creates the outbox `{table}` with a `published` flag, and its `{index}`.
    pub create_outbox: &'static str,
    /// Creates the state `{table}`.
    pub create_state: &'static str,
    /// Migrates the state `{table}` from format 1 to format 2.
    pub upgrade_state: &'static str,
    /// Creates the `{table}` of held events, and its indexes.
    pub create_held: &'static str,
    /// Creates the `{table}` that records discards, unless it exists.
    pub create_discarded: &'static str,
    /// Creates `{index}` on `{columns}` of `{table}` without blocking writers.
    pub create_index: &'static str,
    /// Whether an index can have a WHERE clause.
    pub supports_partial_indexes: bool,
    /// Makes `{table}` transactional. Empty if [`Self::tables_query`] reports every table as transactional.
    pub make_transactional: &'static str,
    /// Adds an auto-increment column `seq` to `{table}`.
    pub add_order_column: Option<&'static str>,
    /// Present if the database has large objects.
    pub large_objects: Option<LargeObjectSql>,
}

/// The server's limit on the number of bytes that a statement can bind.
pub struct ValueSizeLimit {
    /// The name of the server setting.
    pub setting: &'static str,
    /// Selects its value.
    pub query: &'static str,
}

/// The SQL templates for large objects, which a row references by id.
pub struct LargeObjectSql {
    /// The object id if the text `{column}` contains one, else NULL.
    pub id_from_text: &'static str,
    /// The content of the object with id `{number}`, or NULL if it does not exist.
    pub content: &'static str,
    /// Like `content`, with at most `{length}` bytes.
    pub content_prefix: &'static str,
    /// The bytes of the text `{column}`.
    pub text_bytes: &'static str,
    /// Returns the bytes of the text `{column}` as they are stored, for text that [`Self::text_bytes`] cannot convert.
    pub unconverted_text_bytes: &'static str,
    /// Creates an object that contains `{bytes}`, and evaluates to its id.
    pub create: &'static str,
    /// Selects each of the ids in `{numbers}` that belongs to an existing object.
    pub existing_ids_query: &'static str,
}

/// The column types that the relay distinguishes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ColumnType {
    /// An integer, with its size in bytes.
    Integer(u8),
    /// A boolean.
    Boolean,
    /// A character string.
    Text,
    /// A UUID, which is read as 16 bytes and bound as text.
    Uuid,
    /// A byte string.
    Binary,
    /// The id of a large object.
    LargeObject,
    /// A timestamp with a time zone.
    ZonedTimestamp,
    /// A timestamp without a time zone.
    LocalTimestamp,
    /// Any other type, which is read as text.
    Other,
}
