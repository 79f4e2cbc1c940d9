//! A database session: the interface that drivers implement, and query helpers with timeouts.

use std::ops::ControlFlow;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use outboxd_core::Error;

use super::{Dialect, FromRow, Sql, sql};
use crate::Result;

/// The interface of a database driver. No call may rely on state left by an earlier transaction.
#[async_trait]
pub trait Connection: Send {
    /// Passes each row of `query` to `visit` as it arrives, until `visit` returns `Break`.
    async fn scan(&mut self, query: &Sql, visit: RowVisitor<'_>) -> Result<()>;

    /// Runs `statement`, and returns the number of rows that it matched.
    async fn execute(&mut self, statement: &Sql) -> Result<u64>;

    /// Runs several statements that bind no values.
    async fn run_script(&mut self, script: &str) -> Result<()>;

    /// Runs a script that leaves a transaction open. [`Self::run_script`] must not be used for that.
    async fn begin_transaction(&mut self, script: &str) -> Result<()> {
        self.run_script(script).await
    }

    /// Runs a script that commits or rolls back the open transaction.
    async fn end_transaction(&mut self, script: &str) -> Result<()> {
        self.run_script(script).await
    }

    /// Returns the index of the connected host among the URL's hosts, for a log reader that cannot determine it.
    fn get_host_index(&self) -> usize {
        0
    }
}

/// A callback for each row of a query. Returning `Break` ends the scan.
pub type RowVisitor<'a> = &'a mut (dyn FnMut(&[Cell<'_>]) -> ControlFlow<()> + Send);

/// One column value of a result row.
#[derive(Clone, Copy, Debug, Default)]
pub enum Cell<'a> {
    /// SQL NULL.
    #[default]
    Null,
    /// An integer or a boolean.
    Int(i64),
    /// Binary data, or text in UTF-8.
    Bytes(&'a [u8]),
    /// Text in the database's encoding, with a character that Unicode lacks. It is not UTF-8, even if it parses as such.
    Unconvertible(&'a [u8]),
    /// A timestamp, in microseconds since 1970.
    Time(i64),
}

/// The cells of one row. The inline capacity covers the columns of an outbox, so those need no allocation.
pub type Cells<'a> = smallvec::SmallVec<Cell<'a>, 16>;

/// A connection and its dialect. Dropping it rolls back its transaction.
pub struct Session {
    /// The SQL dialect of the connected database.
    pub dialect: &'static Dialect,
    connection: Box<dyn Connection>,
}

impl Session {
    /// Wraps an open `connection`.
    pub fn new(dialect: &'static Dialect, connection: Box<dyn Connection>) -> Self {
        Self { dialect, connection }
    }

    /// See [`Connection::get_host_index`].
    pub fn get_host_index(&self) -> usize {
        self.connection.get_host_index()
    }

    /// Runs [`Connection::scan`] with the read timeout.
    pub async fn scan(&mut self, query: &Sql, visit: RowVisitor<'_>) -> Result<()> {
        run_with_timeout(READ_TIMEOUT, self.connection.scan(query, visit)).await
    }

    /// Calls `handle_row` for each row of `query`, and stops at the first error.
    pub async fn try_for_each_row(
        &mut self,
        query: &Sql,
        mut handle_row: impl FnMut(&[Cell<'_>]) -> Result<()> + Send,
    ) -> Result<()> {
        let mut result = Ok(());
        let mut visit = |row: &[Cell<'_>]| {
            result = handle_row(row);
            if result.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        self.scan(query, &mut visit).await?;
        result
    }

    /// Returns the result of `decode` for each row of `query`. It is for columns whose number or types are only known at
    /// run time; other queries use [`Self::fetch_all`].
    pub async fn fetch_with<T: Send>(
        &mut self,
        query: &Sql,
        mut decode: impl FnMut(&[Cell<'_>]) -> Result<T> + Send,
    ) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        self.try_for_each_row(query, |cells| decode(cells).map(|row| rows.push(row))).await?;
        Ok(rows)
    }

    /// Returns every row of `query`.
    pub async fn fetch_all<T: FromRow>(&mut self, query: &Sql) -> Result<Vec<T>> {
        self.fetch_with(query, T::from_row).await
    }

    /// Returns the first row of `query`, if there is one.
    pub async fn fetch_optional<T: FromRow>(&mut self, query: &Sql) -> Result<Option<T>> {
        Ok(self.fetch_all(query).await?.into_iter().next())
    }

    /// Returns the first row of a query that always has one. An empty result is a server or proxy error.
    pub async fn fetch_one<T: FromRow>(&mut self, query: &Sql) -> Result<T> {
        let row = self.fetch_optional(query).await?;
        row.ok_or_else(|| Error::unavailable("the server returned no row for a query that always has one"))
    }

    /// Runs `statement` with the write timeout, and returns the number of rows that it matched.
    pub async fn execute(&mut self, statement: &Sql) -> Result<u64> {
        run_with_timeout(WRITE_TIMEOUT, self.connection.execute(statement)).await
    }

    /// Runs the statements of `script` with the write timeout. Its values are written as literals.
    pub async fn run_script(&mut self, script: &Sql) -> Result<()> {
        run_with_timeout(WRITE_TIMEOUT, self.connection.run_script(&script.to_string())).await
    }

    /// Returns the time on the database's clock, in microseconds since 1970.
    pub async fn read_clock_micros(&mut self) -> Result<i64> {
        let query = sql!("SELECT {now}", now = self.dialect.current_time_micros);
        self.fetch_one(&query).await
    }

    /// Begins a transaction, which the server rolls back if this session is idle for `idle_timeout`.
    pub async fn begin(&mut self, idle_timeout: Duration) -> Result<()> {
        let script = sql!(self.dialect.begin_transaction, seconds = idle_timeout.as_secs().max(1) as usize);
        run_with_timeout(WRITE_TIMEOUT, self.connection.begin_transaction(&script.to_string())).await
    }

    /// Commits the open transaction.
    pub async fn commit(&mut self) -> Result<()> {
        self.end_transaction("COMMIT").await
    }

    /// Rolls back the open transaction.
    pub async fn roll_back(&mut self) -> Result<()> {
        self.end_transaction("ROLLBACK").await
    }

    async fn end_transaction(&mut self, verb: &'static str) -> Result<()> {
        let script = sql!(self.dialect.end_transaction, verb);
        run_with_timeout(WRITE_TIMEOUT, self.connection.end_transaction(&script.to_string())).await
    }

    /// Sets a lock timeout of 1 s for the rest of the transaction, if the database supports it.
    pub async fn set_lock_timeout(&mut self) -> Result<()> {
        let Some(statement) = self.dialect.set_lock_timeout else { return Ok(()) };
        self.run_script(&statement.into()).await
    }
}

impl Cell<'_> {
    /// Returns the value as an integer. Returns `None` for NULL, and for text that is not an integer.
    pub fn to_int(self) -> Option<i64> {
        match self {
            Self::Null | Self::Unconvertible(_) => None,
            Self::Int(number) | Self::Time(number) => Some(number),
            Self::Bytes(digits) => std::str::from_utf8(digits).ok()?.parse().ok(),
        }
    }

    /// Whether the value is a non-zero integer, or `ON`, which some MariaDB versions return for a boolean variable.
    pub fn is_true(self) -> bool {
        self.to_int().is_some_and(|number| number != 0) || matches!(self, Self::Bytes(b"ON"))
    }

    /// Returns the value as bytes, or `None` for NULL. A number is formatted in decimal.
    pub fn to_bytes(self) -> Option<Vec<u8>> {
        match self {
            Self::Null => None,
            Self::Int(number) | Self::Time(number) => Some(number.to_string().into_bytes()),
            Self::Bytes(bytes) | Self::Unconvertible(bytes) => Some(bytes.to_vec()),
        }
    }

    /// Returns the value as text, replacing invalid UTF-8. For the catalog and outboxd's own tables, whose text is
    /// valid.
    pub fn to_text(self) -> Option<String> {
        self.to_bytes().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// Both timeouts far exceed the duration of a normal statement. They detect an unresponsive connection.
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

async fn run_with_timeout<T>(timeout: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    let build_timeout_error = |_| Error::timeout(format!("the statement timed out after {} s", timeout.as_secs()));
    tokio::time::timeout(timeout, catch_decoding_panic(call)).await.map_err(build_timeout_error)?
}

/// Drivers and row visitors panic on a reply with unexpected types or too few columns. This reports such a reply as a
/// broken connection, so that the caller reconnects.
pub async fn catch_decoding_panic<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    let result = AssertUnwindSafe(call).catch_unwind().await;
    result.unwrap_or_else(|_| {
        Err(Error::unavailable("the server's reply cannot be decoded").with_code("reply_decode_failed"))
    })
}
