//! The [`Connection`] for PostgreSQL: configuration, statement execution, value conversion and error classification.

use std::borrow::Cow;
use std::error::Error as StdError;
use std::pin::pin;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use futures_util::future::join3;
use outboxd_client::format_error_chain;
use outboxd_core::Error;
use tokio_postgres::config::{ChannelBinding, Host, TargetSessionAttrs};
use tokio_postgres::types::private::BytesMut;
use tokio_postgres::types::{Format, FromSql, IsNull, Kind, ToSql, Type, to_sql_checked};
use tokio_postgres::{Client, Config};
use tokio_util::task::AbortOnDropHandle;

use super::cancel::cancel_statement;
use super::encoding::{
    CodePage, SQL_ASCII, ServerEncoding, UTF8, build_unconverted_query, escape_non_ascii, is_text_type,
};
use super::security::{ConnectionSecurity, TLS_SETTING_NAMES};
use super::session_settings::SessionSettings;
use crate::databases::{
    build_authentication_error, build_permission_denied_error, build_statement_error, build_unknown_database_error,
    build_unsupported_parameter_error,
};
use crate::names::normalize_name;
use crate::sql::{Cell, Cells, Connection, RowVisitor, Sql, Value};
use crate::task::spawn_cleanup_task;
use crate::tls::{DriverFailure, TLS_FAILED_CODE};
use crate::{Address, Result};

const DEFAULT_PORT: u16 = 5432;
/// The connect timeout for each host, if the URL has several.
const PER_HOST_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const KEEPALIVE_IDLE_TIME: Duration = Duration::from_secs(10);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);
const TCP_USER_TIMEOUT: Duration = Duration::from_secs(20);

/// Converts `address` to a tokio-postgres configuration and TLS settings.
pub fn build_config(address: &Address) -> Result<(Config, ConnectionSecurity)> {
    let mut config = Config::new();
    for name in ["hostaddr", "service"] {
        if address.get_parameter(&[name]).is_some() {
            return Err(build_unsupported_parameter_error(
                name,
                "Write the host, port and database in the URL instead",
            ));
        }
    }
    let fallback = [("localhost".to_owned(), None)];
    for (host, port) in if address.hosts.is_empty() { &fallback[..] } else { &address.hosts } {
        config.host(host).port(port.unwrap_or(DEFAULT_PORT));
    }
    if address.hosts.len() > 1 {
        config.target_session_attrs(TargetSessionAttrs::ReadWrite).connect_timeout(PER_HOST_CONNECT_TIMEOUT);
    }
    if let Some(user) = &address.user {
        config.user(user);
    }
    if let Some(password) = &address.password {
        config.password(password);
    }
    if let Some(options) = address.get_parameter(&["options"]) {
        config.options(options);
    }
    if !address.path.is_empty() {
        config.dbname(&address.path);
    }
    config.application_name("outboxd").keepalives_idle(KEEPALIVE_IDLE_TIME);
    config.keepalives_interval(KEEPALIVE_INTERVAL).tcp_user_timeout(TCP_USER_TIMEOUT);
    config.channel_binding(match address.get_parameter(&["channelbinding"]).map(normalize_name).as_deref() {
        Some("disable") => ChannelBinding::Disable,
        None | Some("prefer") => ChannelBinding::Prefer,
        Some(_) => ChannelBinding::Require,
    });
    let is_local = config.get_hosts().iter().all(|host| matches!(host, Host::Unix(_)));
    Ok((config, ConnectionSecurity::from_address(address, is_local)?))
}

/// Connects to `address`, and reads the server's session defaults and encoding.
pub async fn open(address: &Address) -> Result<Box<dyn Connection>> {
    let (config, security) = &build_config(address)?;
    let connect_with_mode = |mode| async move { config.clone().ssl_mode(mode).connect(security.clone()).await };
    let (client, connection) = security.connect(connect_with_mode).await.map_err(classify_error)?;
    let encoding_name = connection.parameter("server_encoding").unwrap_or(UTF8).to_owned();
    let connection_task = Some(AbortOnDropHandle::new(tokio::spawn(async {
        let _ = connection.await;
    })));
    let mut settings = SessionSettings::new(address, (encoding_name == SQL_ASCII).then_some(SQL_ASCII));
    let check_reply = client.simple_query(&SessionSettings::build_check_query()).await.map_err(classify_error)?;
    settings.record_check(&check_reply);
    Ok(Box::new(PostgresConnection {
        client,
        config: config.clone(),
        security: security.clone(),
        settings,
        encoding: ServerEncoding::new(encoding_name),
        is_in_transaction: false,
        has_running_statement: false,
        connection_task,
    }))
}

struct PostgresConnection {
    client: Client,
    config: Config,
    security: ConnectionSecurity,
    settings: SessionSettings,
    encoding: ServerEncoding,
    is_in_transaction: bool,
    has_running_statement: bool,
    /// The task that drives the socket. Unless aborted, it would wait for the response to an abandoned statement.
    connection_task: Option<AbortOnDropHandle<()>>,
}

impl PostgresConnection {
    /// Loads the code page, if it is pending. That can take seconds, so it is not part of [`open`], to which the
    /// connect timeout applies.
    async fn load_pending_code_page(&mut self) {
        if self.encoding.is_code_page_pending {
            self.has_running_statement = true;
            self.encoding.load_code_page(&self.client).await;
            self.has_running_statement = false;
        }
    }

    /// Runs one statement with the session's settings, and returns the number of rows that it affected.
    async fn run_statement(&mut self, sql: &Sql, visit: Option<RowVisitor<'_>>) -> Result<u64> {
        self.load_pending_code_page().await;
        let text = sql.render(|number, _| format!("${number}"));
        let values: Vec<Cow<'_, Value>> =
            sql.values().map(|value| replace_unsupported_characters(value, &self.encoding)).collect();
        let (text, code_page) = match self.encoding.code_page.as_deref() {
            Some(code_page)
                if visit.is_some()
                    && let Some(query) = build_unconverted_query(&text) =>
            {
                (query, Some(code_page))
            }
            _ => (text, None),
        };
        let wrapper = self.build_wrapper(code_page.is_some());
        self.has_running_statement = true;
        let statement = send_statement(&self.client, &text, &values, code_page, visit);
        let Some((before, after)) = wrapper else {
            let result = statement.await;
            self.has_running_statement = false;
            return result;
        };
        // Each future sends its request when it is first polled, so the three share one round trip.
        let (before_result, result, after_result) =
            join3(self.client.simple_query(&before), statement, self.client.batch_execute(after)).await;
        self.has_running_statement = false;
        let reply = before_result
            .map_err(classify_error)
            .map_err(|error| Error::unavailable(error.message()).with_code(error.code()))?;
        self.settings.record_check(&reply);
        let row_count = result?;
        after_result.map_err(classify_error)?;
        Ok(row_count)
    }

    /// Returns the scripts to send before and after a statement, if it needs any.
    fn build_wrapper(&self, reads_unconverted_text: bool) -> Option<(String, &'static str)> {
        if self.is_in_transaction {
            return reads_unconverted_text.then_some((String::new(), "SET LOCAL client_encoding = 'UTF8'"));
        }
        let mut before = self.settings.build_overrides();
        if self.settings.is_check_due() {
            before += &SessionSettings::build_check_query();
        }
        (!before.is_empty()).then(|| (format!("BEGIN; {before}"), "COMMIT"))
    }
}

/// Sends an unnamed statement in a single request, which a pooler in transaction mode supports.
async fn send_statement(
    client: &Client,
    text: &str,
    values: &[Cow<'_, Value>],
    code_page: Option<&CodePage>,
    mut visit: Option<RowVisitor<'_>>,
) -> Result<u64> {
    let typed_values: Vec<(&Value, Type)> = values.iter().map(|value| (&**value, get_parameter_type(value))).collect();
    let mut rows = pin!(client.query_typed_raw(text, typed_values).await.map_err(classify_error)?);
    while let Some(row) = rows.try_next().await.map_err(classify_error)? {
        let Some(visit) = &mut visit else { continue };
        let mut converted_texts = Vec::new();
        let mut cells = Cells::from_iter(std::iter::repeat_n(Cell::Null, row.len()));
        for ((index, column), cell) in row.columns().iter().enumerate().zip(&mut cells) {
            if let Some(RawValue(bytes)) = row.try_get(index).map_err(classify_error)? {
                *cell = decode_cell(column.type_(), bytes);
                if let Some(code_page) = code_page
                    && is_text_type(column.type_())
                {
                    match code_page.convert_to_utf8(bytes) {
                        Some(Cow::Borrowed(_)) => {}
                        Some(Cow::Owned(converted_text)) => converted_texts.push((index, converted_text)),
                        None => *cell = Cell::Unconvertible(bytes),
                    }
                }
            }
        }
        for (index, converted_text) in &converted_texts {
            cells[*index] = Cell::Bytes(converted_text);
        }
        if visit(&cells).is_break() {
            break;
        }
    }
    Ok(rows.rows_affected().unwrap_or(0))
}

/// Replaces the characters that `encoding` may lack, where that alters no event. U+FFFD stands for an invalid byte.
fn replace_unsupported_characters<'a>(value: &'a Value, encoding: &ServerEncoding) -> Cow<'a, Value> {
    match value {
        _ if encoding.accepts_any_text() => Cow::Borrowed(value),
        Value::Message(text) => Cow::Owned(Value::Text(escape_non_ascii(text))),
        Value::Text(text) => Cow::Owned(Value::Text(text.replace(char::REPLACEMENT_CHARACTER, "?"))),
        _ => Cow::Borrowed(value),
    }
}

/// Cancels the running statement. A backend that waits for a lock does not notice a closed socket, so each abandoned
/// backend would occupy a connection slot.
impl Drop for PostgresConnection {
    fn drop(&mut self) {
        const MAX_DISCONNECT_DELAY: Duration = Duration::from_secs(1);
        if !self.has_running_statement {
            return;
        }
        let token = self.client.cancel_token();
        let connection_task = self.connection_task.take();
        let cancel_request = cancel_statement(token, self.config.clone(), self.security.clone());
        spawn_cleanup_task(async move {
            // A pooler discards the token of a disconnected client, so the connection is closed after the cancel
            // request.
            let mut cancel_request = pin!(cancel_request);
            let has_timed_out = tokio::time::timeout(MAX_DISCONNECT_DELAY, &mut cancel_request).await.is_err();
            drop(connection_task);
            if has_timed_out {
                cancel_request.await;
            }
        });
    }
}

#[async_trait]
impl Connection for PostgresConnection {
    async fn scan(&mut self, query: &Sql, visit: RowVisitor<'_>) -> Result<()> {
        self.run_statement(query, Some(visit)).await.map(drop)
    }

    async fn execute(&mut self, statement: &Sql) -> Result<u64> {
        self.run_statement(statement, None).await
    }

    /// A script is one implicit transaction, so overrides at its start apply to all of it.
    async fn run_script(&mut self, script: &str) -> Result<()> {
        let overrides = if self.is_in_transaction { String::new() } else { self.settings.build_overrides() };
        self.client.batch_execute(&(overrides + script)).await.map_err(classify_error)
    }

    async fn begin_transaction(&mut self, script: &str) -> Result<()> {
        self.load_pending_code_page().await;
        let script = self.settings.build_overrides() + script;
        self.is_in_transaction = true;
        self.client.batch_execute(&script).await.map_err(classify_error)
    }

    async fn end_transaction(&mut self, script: &str) -> Result<()> {
        self.is_in_transaction = false;
        self.client.batch_execute(script).await.map_err(classify_error)
    }
}

type CodecResult<T> = std::result::Result<T, Box<dyn StdError + Sync + Send>>;

/// A value of any type, in the binary format.
struct RawValue<'a>(&'a [u8]);

impl<'a> FromSql<'a> for RawValue<'a> {
    fn from_sql(_: &Type, bytes: &'a [u8]) -> CodecResult<Self> {
        Ok(Self(bytes))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

fn get_parameter_type(value: &Value) -> Type {
    match value {
        Value::Bytes(_) => Type::BYTEA,
        Value::Native { type_id, .. } => Type::new(String::new(), *type_id, Kind::Simple, String::new()),
        Value::Null | Value::Text(_) | Value::Message(_) => Type::UNKNOWN,
    }
}

/// The offset of PostgreSQL's epoch, 2000-01-01, from the Unix epoch.
pub const MICROS_FROM_1970_TO_2000: i64 = 946_684_800_000_000;

/// Decodes `bytes`, which is a value of `column_type` in PostgreSQL's binary format.
#[inline]
pub fn decode_cell<'a>(column_type: &Type, bytes: &'a [u8]) -> Cell<'a> {
    match *column_type {
        Type::INT8 if let Ok(number) = bytes.try_into() => Cell::Int(i64::from_be_bytes(number)),
        Type::INT4 if let Ok(number) = bytes.try_into() => Cell::Int(i32::from_be_bytes(number).into()),
        Type::INT2 if let Ok(number) = bytes.try_into() => Cell::Int(i16::from_be_bytes(number).into()),
        Type::BOOL => Cell::Int((bytes != [0]).into()),
        Type::TIMESTAMP | Type::TIMESTAMPTZ if let Ok(micros) = bytes.try_into() => {
            Cell::Time(i64::from_be_bytes(micros).saturating_add(MICROS_FROM_1970_TO_2000))
        }
        _ => Cell::Bytes(bytes),
    }
}

/// Text is sent untyped, so that the server parses it as the column's type, such as a UUID, an enum or a timestamp.
impl ToSql for Value {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> CodecResult<IsNull> {
        match self {
            Self::Null | Self::Native { bytes: None, .. } => return Ok(IsNull::Yes),
            Self::Text(text) | Self::Message(text) => out.extend_from_slice(text.as_bytes()),
            Self::Bytes(bytes) | Self::Native { bytes: Some(bytes), .. } => out.extend_from_slice(bytes),
        }
        Ok(IsNull::No)
    }

    fn encode_format(&self, _: &Type) -> Format {
        if matches!(self, Self::Text(_) | Self::Message(_)) { Format::Text } else { Format::Binary }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

fn classify_error(error: tokio_postgres::Error) -> Error {
    convert_error(&error).with_source(error)
}

fn convert_error(error: &tokio_postgres::Error) -> Error {
    let Some(server_error) = error.as_db_error() else {
        let message = format_error_chain(&error);
        return if message.contains("password missing") {
            build_authentication_error(&message)
        } else {
            DriverFailure::parse(message).into_error(&TLS_SETTING_NAMES)
        };
    };
    classify_server_error(server_error.code().code(), server_error.message().to_owned())
}

/// Converts a server error to an [`Error`], whose kind and hint depend on `sqlstate` and `message`.
pub fn classify_server_error(sqlstate: &str, message: String) -> Error {
    match sqlstate.get(..2).unwrap_or_default() {
        _ if sqlstate == "53400" && message.contains("slots") => Error::needs_operator(
            "too_many_replication_slots",
            message,
            "Drop a slot that nobody reads (see pg_replication_slots), or raise max_replication_slots and restart",
        ),
        "28" if message.contains("certificate") => {
            DriverFailure::parse(message).into_error(&TLS_SETTING_NAMES).with_code(TLS_FAILED_CODE)
        }
        "28" if message.contains("no encryption") => {
            Error::unavailable(format!("{message} (if the server wants TLS, set sslmode=verify-full in the URL)"))
                .with_code("tls_required")
        }
        "28" => build_authentication_error(&message),
        "3D" => build_unknown_database_error(message),
        _ if sqlstate == "25006" => Error::unavailable(message).with_code("database_read_only"),
        // Connection, transaction state, rollback, resources, locks, shutdown, I/O.
        "08" | "25" | "40" | "53" | "55" | "57" | "58" => Error::unavailable(message),
        // Neon's and Supabase's proxies report an outage as an internal error.
        _ if sqlstate == "XX000" => Error::unavailable(message),
        _ if sqlstate == "22P05" => Error::needs_operator(
            "untranslatable_character",
            message,
            "Correct the value that has this character, or move the outbox to a database whose encoding is UTF8",
        ),
        _ if sqlstate == "42501" && message.contains("large object") => Error::needs_operator(
            "large_object_permission_denied",
            message,
            "Large objects belong to the role that wrote them: connect as that role, or GRANT it to outboxd's role",
        ),
        _ if sqlstate == "42501" => build_permission_denied_error(message),
        _ => build_statement_error(message),
    }
}

#[cfg(test)]
mod tests {
    use outboxd_core::ErrorKind;

    use super::*;

    #[test]
    fn server_errors_are_classified_by_sqlstate_and_message() {
        use ErrorKind::{OperatorActionRequired, PermissionDenied, Unavailable};
        for (sqlstate, message, expected_kind, expected_code) in [
            ("53400", "all replication slots are in use", OperatorActionRequired, "too_many_replication_slots"),
            ("53400", "temporary file size exceeds temp_file_limit", Unavailable, "unavailable"),
            ("28000", "no pg_hba.conf entry, no encryption", Unavailable, "tls_required"),
            ("25006", "cannot execute UPDATE in a read-only transaction", Unavailable, "database_read_only"),
            ("40P01", "deadlock detected", Unavailable, "unavailable"),
            ("XX000", "endpoint is disabled", Unavailable, "unavailable"),
            ("22P05", "character has no equivalent", OperatorActionRequired, "untranslatable_character"),
            ("42501", "permission denied for large object 7", OperatorActionRequired, "large_object_permission_denied"),
            ("42501", "permission denied for table outbox", PermissionDenied, "permission_denied"),
        ] {
            let error = classify_server_error(sqlstate, message.to_owned());
            assert_eq!((error.kind(), error.code()), (expected_kind, expected_code), "{sqlstate}: {message}");
        }
    }

    #[test]
    fn binary_values_are_decoded_by_column_type() {
        assert_eq!(decode_cell(&Type::INT2, &[0xff, 0xfe]).to_int(), Some(-2));
        assert_eq!(decode_cell(&Type::INT4, &[0, 0, 1, 0]).to_int(), Some(256));
        assert_eq!(decode_cell(&Type::TIMESTAMPTZ, &1_i64.to_be_bytes()).to_int(), Some(946_684_800_000_001));
        assert_eq!(decode_cell(&Type::TIMESTAMP, &i64::MAX.to_be_bytes()).to_int(), Some(i64::MAX));
    }
}
