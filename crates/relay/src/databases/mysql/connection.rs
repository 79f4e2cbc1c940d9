//! The connection for SQL statements on MySQL and MariaDB, and the classification of its errors.

use std::time::Duration;

use async_trait::async_trait;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, DriverError, OptsBuilder, Params, Row};
use outboxd_core::{Error, ErrorKind};

use super::error_codes;
use super::security::{ConnectionSecurity, NO_TLS_MESSAGE, TLS_SETTING_NAMES};
use crate::databases::{
    build_authentication_error, build_permission_denied_error, build_statement_error, build_unknown_database_error,
};
use crate::sql::{Cell, Connection, RowVisitor, Sql, Value};
use crate::tls::DriverFailure;
use crate::{Address, Result};

/// The port for a host that has none in the URL.
pub const DEFAULT_PORT: u16 = 3306;
/// The largest `max_allowed_packet` that the protocol supports.
const MAX_PACKET_BYTES: usize = 1 << 30;
const STATEMENT_CACHE_SIZE: usize = 8;
const TCP_KEEPALIVE_TIME: Duration = Duration::from_secs(10);
/// The timeout for each host, if the URL has several.
const HOST_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Adds the first host, the credentials and the session settings for `address` to `base`.
pub fn build_options(address: &Address, base: OptsBuilder) -> Result<OptsBuilder> {
    let invalid_config = |message, hint| Err(Error::invalid_config("database", message, hint));
    if address.path.is_empty() {
        return invalid_config("the URL names no database", "End it with the name, as in mysql://host:3306/shop");
    }
    let Some((host, port)) = address.hosts.first() else {
        return invalid_config("the URL has no host", "Name the primary, as in mysql://host:3306/shop");
    };
    let init_statements = [
        "SET NAMES utf8mb4, time_zone = '+00:00', sql_mode = 'STRICT_ALL_TABLES', autocommit = 1",
        // `sql_select_limit = DEFAULT` would use the global value. Unless `in_predicate_conversion_threshold` is 0,
        // MariaDB turns a long list of ids into a join, which may scan the table.
        "SET sql_select_limit = 18446744073709551615, sql_big_selects = 1, sql_safe_updates = 0, sql_auto_is_null = 0, \
         completion_type = 'NO_CHAIN' /*M!100318 , in_predicate_conversion_threshold = 0 */",
        // Unlike REPEATABLE READ, this level takes no gap locks, which would block inserts.
        "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED, READ WRITE",
    ];
    let options = base.ip_or_hostname(host).tcp_port(port.unwrap_or(DEFAULT_PORT)).prefer_socket(false);
    let options = options.user(address.user.clone()).pass(address.password.clone()).db_name(Some(&address.path));
    Ok(options
        .client_found_rows(true)
        .stmt_cache_size(STATEMENT_CACHE_SIZE)
        // The server's own limit applies only to what it receives, and a row can be larger.
        .max_allowed_packet(Some(MAX_PACKET_BYTES))
        // Only a pool uses this value. Setting it stops the driver from querying the server's value.
        .wait_timeout(Some(0))
        .tcp_keepalive(Some(TCP_KEEPALIVE_TIME))
        .init(init_statements.into()))
}

/// Opens a connection. If `address` has several hosts, uses the first one that is not read-only.
pub async fn open(address: &Address) -> Result<Box<dyn Connection>> {
    if address.hosts.len() == 1 {
        return Ok(Box::new(MySqlConnection { connection: connect(address).await?, host_index: 0 }));
    }
    let try_host = async |index| {
        let address = address.with_only_host(index);
        let connect_if_writable = async {
            let mut connection = connect(&address).await?;
            if is_read_only(&mut connection).await? {
                Err(Error::unavailable("the server is read-only"))
            } else {
                Ok(MySqlConnection { connection, host_index: index })
            }
        };
        tokio::time::timeout(HOST_CONNECT_TIMEOUT, connect_if_writable)
            .await
            .unwrap_or(Err(Error::unavailable("the connection attempt timed out")))
    };
    let mut errors = Vec::new();
    for index in 0..address.hosts.len() {
        match try_host(index).await {
            Ok(connection) => return Ok(Box::new(connection)),
            Err(error) => errors.push(error),
        }
    }
    // A host with a fatal error may be a replica while the primary is restarting, so every error must be fatal.
    if errors.iter().all(|error| error.is_fatal()) {
        return Err(errors.remove(0));
    }
    let describe_error =
        |(index, error): (_, &Error)| format!("{}: {}", address.with_only_host(index).format_hosts(), error.message());
    let messages: Vec<String> = errors.iter().enumerate().map(describe_error).collect();
    Err(Error::unavailable(format!("no host is the primary ({})", messages.join("; "))).with_code("primary_not_found"))
}

/// MariaDB 12 returns a name such as `OFF` or `NO_LOCK` for `read_only`. An Aurora reader sets only `innodb_read_only`.
async fn is_read_only(connection: &mut Conn) -> Result<bool> {
    let row: Option<Row> =
        connection.query_first("SELECT @@read_only, @@innodb_read_only").await.map_err(classify_error)?;
    let is_off =
        |value: &mysql_async::Value| matches!(convert_to_cell(value), Cell::Int(0) | Cell::Bytes(b"0" | b"OFF"));
    Ok(!row.is_some_and(|row| row.unwrap().iter().all(is_off)))
}

async fn connect(address: &Address) -> Result<Conn> {
    let security = ConnectionSecurity::from_address(address)?;
    let tls_options =
        security.as_ref().map(ConnectionSecurity::build_driver_options).transpose().map_err(Error::unavailable)?;
    let options = build_options(address, tls_options.unwrap_or_default())?;
    let connection = match Conn::new(options.clone()).await {
        Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer))
            if security.is_some_and(|security| !security.is_required) =>
        {
            Conn::new(options.ssl_opts(None)).await
        }
        other => other,
    };
    connection.map_err(classify_error)
}

struct MySqlConnection {
    connection: Conn,
    host_index: usize,
}

#[async_trait]
impl Connection for MySqlConnection {
    fn get_host_index(&self) -> usize {
        self.host_index
    }

    async fn scan(&mut self, query: &Sql, visit: RowVisitor<'_>) -> Result<()> {
        let mut rows = self
            .connection
            .exec_iter(query.render_with_question_marks(), build_params(query))
            .await
            .map_err(classify_error)?;
        while let Some(row) = rows.next().await.map_err(classify_error)? {
            let values: Vec<mysql_async::Value> = row.unwrap().into_iter().map(convert_large_uint_to_text).collect();
            if visit(&values.iter().map(convert_to_cell).collect::<Vec<_>>()).is_break() {
                break;
            }
        }
        rows.drop_result().await.map_err(classify_error)
    }

    async fn execute(&mut self, statement: &Sql) -> Result<u64> {
        self.connection
            .exec_drop(statement.render_with_question_marks(), build_params(statement))
            .await
            .map_err(classify_error)?;
        Ok(self.connection.affected_rows())
    }

    async fn run_script(&mut self, script: &str) -> Result<()> {
        self.connection.query_drop(script).await.map_err(classify_error)
    }
}

fn build_params(sql: &Sql) -> Params {
    let convert_value = |value: &Value| match value {
        Value::Null => mysql_async::Value::NULL,
        Value::Text(text) | Value::Message(text) => text.into(),
        Value::Bytes(bytes) => bytes.into(),
        Value::Native { bytes, .. } => bytes.clone().into(),
    };
    sql.values().map(convert_value).collect::<Vec<_>>().into()
}

fn convert_large_uint_to_text(value: mysql_async::Value) -> mysql_async::Value {
    match value {
        mysql_async::Value::UInt(number) if i64::try_from(number).is_err() => number.to_string().into(),
        other => other,
    }
}

fn convert_to_cell(value: &mysql_async::Value) -> Cell<'_> {
    match *value {
        mysql_async::Value::Bytes(ref bytes) => Cell::Bytes(bytes),
        mysql_async::Value::Int(number) => Cell::Int(number),
        mysql_async::Value::UInt(number) => Cell::Int(number.cast_signed()),
        mysql_async::Value::Date(year, month, day, hour, minute, second, micros) => {
            compute_epoch_micros(year, [month, day, hour, minute, second], micros).map_or(Cell::Null, Cell::Time)
        }
        // Columns of the other types are selected as text.
        _ => Cell::Null,
    }
}

/// Converts a UTC date and time to microseconds since the Unix epoch. Returns `None` for an invalid or zero date.
pub fn compute_epoch_micros(year: u16, month_to_second: [u8; 5], micros: u32) -> Option<i64> {
    let [month, day, hour, minute, second] = month_to_second.map(u8::cast_signed);
    let nanos = micros.cast_signed().checked_mul(1000)?;
    let time = DateTime::new(year.cast_signed(), month, day, hour, minute, second, nanos).ok()?;
    Offset::UTC.to_timestamp(time).ok().map(|time| time.as_microsecond())
}

fn classify_error(error: mysql_async::Error) -> Error {
    convert_error(&error).with_source(error)
}

fn convert_error(error: &mysql_async::Error) -> Error {
    let server_error = match error {
        mysql_async::Error::Server(server_error) => server_error,
        mysql_async::Error::Io(error) => {
            let message = error.to_string().replace("Input/output error: ", "");
            return DriverFailure::parse(message).into_error(&TLS_SETTING_NAMES);
        }
        mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer) => {
            return Error::unavailable(NO_TLS_MESSAGE).with_code("tls_not_offered");
        }
        // For an unknown user, the server requests an arbitrary authentication plugin.
        mysql_async::Error::Driver(error @ DriverError::UnknownAuthPlugin { .. }) => {
            return build_authentication_error(&error.to_string());
        }
        other => return Error::unavailable(other.to_string()),
    };
    let message = server_error.message.clone();
    match (server_error.code, server_error.state.get(..2).unwrap_or_default()) {
        // An account that requires TLS or a certificate gives the same error as a wrong password.
        (error_codes::ACCESS_DENIED, _) => build_authentication_error(&format!(
            "{message}, or the account requires TLS or {}",
            TLS_SETTING_NAMES.client_certificate
        )),
        (error_codes::PLUGIN_IS_NOT_LOADED | error_codes::ACCESS_DENIED_NO_PASSWORD, _) => {
            build_authentication_error(&message)
        }
        (error_codes::SECURE_TRANSPORT_REQUIRED, _) => {
            Error::unavailable(format!("{message} (set ssl-mode=VERIFY_IDENTITY in the URL)")).with_code("tls_required")
        }
        (error_codes::DBACCESS_DENIED | error_codes::BAD_DB, _) => build_unknown_database_error(message),
        (
            error_codes::TABLEACCESS_DENIED | error_codes::COLUMNACCESS_DENIED | error_codes::SPECIFIC_ACCESS_DENIED,
            _,
        ) => build_permission_denied_error(message),
        (error_codes::TRG_DOES_NOT_EXIST, _) => Error::new(ErrorKind::NotFound, message),
        (error_codes::NET_PACKET_TOO_LARGE, _) => Error::needs_operator(
            "max_allowed_packet_exceeded",
            message,
            "Raise the server's max_allowed_packet above the largest event",
        ),
        (error_codes::BINLOG_STMT_MODE_AND_ROW_ENGINE, _) => {
            Error::needs_operator("binlog_format_not_row", message, "Set the server's binlog_format to ROW or MIXED")
        }
        // The SQLSTATE classes that a retry cannot fix: data, constraints, syntax and grants, and a trigger's SIGNAL.
        (number, "22" | "23" | "42" | "45") if !error_codes::RESOURCE_LIMIT_ERRORS.contains(&number) => {
            build_statement_error(message)
        }
        (number, _) if error_codes::STATEMENT_ERRORS.contains(&number) => build_statement_error(message),
        _ => Error::unavailable(message),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn server_errors_are_classified_by_number_and_sqlstate() {
        for (code, state, is_transient, expected_code) in [
            (1045, "28000", true, "authentication_failed"),
            (3159, "HY000", true, "tls_required"),
            (1213, "40001", true, "unavailable"),
            (1226, "42000", true, "unavailable"),
            (1049, "42000", false, "database_not_found"),
            (1142, "42000", false, "permission_denied"),
            (1153, "08S01", false, "max_allowed_packet_exceeded"),
            (1064, "42000", false, "statement_failed"),
            (1364, "HY000", false, "statement_failed"),
        ] {
            let server_error = mysql_async::ServerError { code, message: "failed".into(), state: state.into() };
            let error = convert_error(&mysql_async::Error::Server(server_error));
            assert_eq!((error.is_transient(), error.code()), (is_transient, expected_code), "{code}");
        }
    }
}
