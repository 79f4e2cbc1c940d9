//! The database drivers. Each has a directory with the same file names, and an entry in [`DRIVERS`].

#[cfg(any(feature = "postgres", feature = "mysql"))]
pub mod bytes;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod hosting;
#[cfg(feature = "mysql")]
pub mod mysql;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;
mod trigger;

use std::time::Duration;

use async_trait::async_trait;
use outboxd_core::{Error, ErrorKind};
pub use trigger::OrderingTrigger;

use crate::cdc::ReplicationLog;
use crate::outbox::Cursor;
use crate::sql::{Connection, Connector, Dialect, Session, catch_decoding_panic};
use crate::{Address, Capture, Config, Finding, Result};

const DRIVERS: &[&dyn Driver] = &[
    #[cfg(feature = "postgres")]
    &postgres::Postgres,
    #[cfg(feature = "mysql")]
    &mysql::MySql,
    #[cfg(feature = "sqlite")]
    &sqlite::Sqlite,
];

/// The operations that differ between database systems.
#[async_trait]
pub trait Driver: Sync {
    /// Returns the URL schemes that select this driver.
    fn list_schemes(&self) -> &'static [&'static str];

    /// Returns the database's SQL dialect.
    fn get_dialect(&self) -> &'static Dialect;

    /// Fails if `address` is invalid, or has a parameter that the driver cannot apply.
    fn validate_address(&self, address: &Address) -> Result<()>;

    /// Opens a connection. If `may_create` is true, a missing database file is created.
    async fn connect(&self, address: &Address, may_create: bool) -> Result<Box<dyn Connection>>;

    /// Returns warnings about unsafe server settings and abandoned objects. `own_slot` is the outbox's replication
    /// slot.
    async fn find_risks(&self, _session: &mut Session, _is_cdc: bool, _own_slot: Option<&str>) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    /// Returns the implementation of cursor tables, if the database supports them.
    fn get_cursor(&self) -> Option<&'static dyn Cursor> {
        None
    }

    /// Returns the implementation of the ordering trigger, unless ids are in commit order without one.
    fn get_ordering_trigger(&self) -> Option<&'static dyn OrderingTrigger> {
        None
    }

    /// Returns the implementation of CDC, if the database supports it.
    fn get_replication_log(&self) -> Option<&'static dyn ReplicationLog> {
        None
    }
}

/// Validates a database's `address` without connecting.
pub fn validate_address(address: &Address) -> Result<()> {
    find_driver(address)?.validate_address(address)
}

/// Returns the driver for the scheme of `address`.
pub fn find_driver(address: &Address) -> Result<&'static dyn Driver> {
    DRIVERS.iter().copied().find(|driver| driver.list_schemes().contains(&address.scheme.as_str())).ok_or_else(|| {
        let schemes: Vec<&str> = DRIVERS.iter().flat_map(|driver| driver.list_schemes()).copied().collect();
        let hint = format!("Start the URL with one of {}:", schemes.join(":, "));
        Error::invalid_config("database", format!("{}: is not a supported database", address.scheme), hint)
    })
}

/// Opens a session to `address`. If `may_create` is true, a missing database file is created.
pub async fn connect(address: &Address, may_create: bool) -> Result<Session> {
    const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
    let driver = find_driver(address)?;
    let connection =
        tokio::time::timeout(CONNECT_TIMEOUT, catch_decoding_panic(driver.connect(address, may_create))).await;
    let build_timeout_error = |_| {
        Error::timeout(format!(
            "no connection within {} s (check the URL's scheme, host and port)",
            CONNECT_TIMEOUT.as_secs()
        ))
    };
    Ok(Session::new(driver.get_dialect(), connection.map_err(build_timeout_error)??))
}

/// Fails on an unknown parameter that starts with `ssl`, so that a typo such as `sslmod=verify-full` cannot disable
/// verification. `known_suffixes` lists the valid names without that prefix, separated by spaces.
#[cfg(any(feature = "postgres", feature = "mysql"))]
fn reject_unknown_ssl_parameters(address: &Address, known_suffixes: &str) -> Result<()> {
    let is_unknown = |name: &&String| {
        crate::normalize_name(name)
            .strip_prefix("ssl")
            .is_some_and(|suffix| !suffix.is_empty() && !known_suffixes.split(' ').any(|known| known == suffix))
    };
    match address.parameters.iter().map(|(name, _)| name).find(is_unknown) {
        Some(name) => Err(build_unsupported_parameter_error(name, "Check its spelling, or leave it out")),
        None => Ok(()),
    }
}

/// Builds the error for the URL parameter `name`, which cannot be ignored without weakening the connection's security.
#[cfg(any(feature = "postgres", feature = "mysql"))]
fn build_unsupported_parameter_error(name: &str, hint: &str) -> Error {
    Error::invalid_config("database", format!("outboxd cannot honour the URL's {name}"), hint)
}

#[cfg(any(feature = "postgres", feature = "mysql"))]
fn build_authentication_error(message: &str) -> Error {
    Error::unavailable(format!("{message} (check the URL's user and password, or database_user and database_password)"))
        .with_code("authentication_failed")
}

#[cfg(any(feature = "postgres", feature = "mysql"))]
fn build_unknown_database_error(message: String) -> Error {
    Error::needs_operator("database_not_found", message, "Check the database's name in the URL")
}

/// Builds the error for data in the replication log that cannot be decoded.
#[cfg(any(feature = "postgres", feature = "mysql"))]
fn build_log_decode_error(reason: impl std::fmt::Display) -> Error {
    let hint = "Nothing is lost. Upgrade outboxd, or use --capture poll if the table records its progress";
    Error::needs_operator("log_decode_failed", format!("the database's log cannot be decoded: {reason}"), hint)
}

#[cfg(any(feature = "postgres", feature = "mysql"))]
fn build_permission_denied_error(message: String) -> Error {
    Error::new(ErrorKind::PermissionDenied, message).with_hint("Grant that to this user, or connect as another")
}

/// Returns the string literal of `query_text` that equals `code`, for a query that selects the code of each problem.
#[cfg(any(feature = "postgres", feature = "mysql"))]
fn find_code_literal(query_text: &'static str, code: &str) -> Result<&'static str> {
    let literal = query_text.split('\'').find(|literal| *literal == code);
    literal.ok_or_else(|| Error::unavailable(format!("the server returned the code {code}, which is not in the query")))
}

/// Builds the error for a failed statement that a retry cannot fix.
fn build_statement_error(message: String) -> Error {
    Error::needs_operator(
        "statement_failed",
        message,
        "Check the outbox's definition, triggers and grants; `outboxd init` shows what is used",
    )
}

impl Config {
    /// Creates the default configuration for the table `outbox` in the database at `url`.
    pub fn from_url(url: &str) -> Result<Self> {
        let database = url.parse().map_err(|message| Error::invalid_config("database", message, "Correct the URL"))?;
        validate_address(&database)?;
        Ok(Self::new(database))
    }
}

/// Returns the database's replication log if `config.capture` is CDC. Fails if the database has none.
pub fn find_cdc_log(config: &Config) -> Result<Option<&'static dyn ReplicationLog>> {
    let log = find_driver(&config.database)?.get_replication_log();
    match config.capture {
        Some(Capture::Cdc) if log.is_none() => {
            Err(Error::invalid_config("capture", format!("{} has no log to read", config.database), "Use poll"))
        }
        Some(Capture::Cdc) => Ok(log),
        _ => Ok(None),
    }
}

/// Returns a connector to the database at `address`, which must exist.
pub fn create_connector(address: &Address) -> Connector {
    Connector { address: address.clone(), open_session: |address| Box::pin(connect(address, false)) }
}
