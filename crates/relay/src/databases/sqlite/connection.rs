//! A SQLite connection, whose calls run on Tokio's blocking threads.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use outboxd_core::Error;
use rusqlite::types::{ToSqlOutput, ValueRef};
use rusqlite::{ErrorCode, OpenFlags, ToSql, params_from_iter};
use tokio::sync::mpsc;

use super::file_identity::FileIdentity;
use crate::databases::build_statement_error;
use crate::sql::{Cell, Connection, RowVisitor, Sql, Value};
use crate::{Address, Result};

/// The maximum time that a statement waits for another connection's lock.
const BUSY_TIMEOUT: Duration = Duration::from_secs(20);

/// Returns the file path in `address`, without the query parameters that other SQLite drivers accept.
pub fn get_database_path(address: &Address) -> &str {
    address.path.split('?').next().unwrap_or_default()
}

/// Opens the database file. If `may_create` is true, a missing file is created.
pub fn open(address: &Address, may_create: bool) -> Result<Box<dyn Connection>> {
    let mut flags = OpenFlags::default();
    flags.set(OpenFlags::SQLITE_OPEN_CREATE, may_create);
    let connection =
        rusqlite::Connection::open_with_flags(get_database_path(address), flags).map_err(classify_error)?;
    connection.busy_timeout(BUSY_TIMEOUT).map_err(classify_error)?;
    let identity = FileIdentity::new(&connection);
    Ok(Box::new(SqliteConnection(Arc::new(Mutex::new(OpenDatabase { connection, identity })))))
}

struct SqliteConnection(Arc<Mutex<OpenDatabase>>);

struct OpenDatabase {
    connection: rusqlite::Connection,
    identity: FileIdentity,
}

impl Drop for OpenDatabase {
    /// If the file has been replaced, `require_unchanged` disables the checkpoint on close, which would corrupt the new
    /// file.
    fn drop(&mut self) {
        let _ = self.identity.require_unchanged(&self.connection);
    }
}

impl SqliteConnection {
    /// Runs `call` on a blocking thread. It starts immediately, before the returned future is polled.
    fn run_blocking<T: Send + 'static, F>(&self, call: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        F: FnOnce(&rusqlite::Connection) -> rusqlite::Result<T> + Send + 'static,
    {
        let database = self.0.clone();
        let task = tokio::task::spawn_blocking(move || {
            let mut database = database.lock().expect("SQLite connection mutex poisoned");
            database.identity.require_unchanged(&database.connection)?;
            let result = call(&database.connection).map_err(classify_error);
            database.identity.record_wal();
            result
        });
        async { task.await.map_err(|error| Error::unavailable(error.to_string()))? }
    }
}

#[async_trait]
impl Connection for SqliteConnection {
    async fn scan(&mut self, query: &Sql, visit: RowVisitor<'_>) -> Result<()> {
        let (sender, mut batches) = mpsc::channel(1);
        let query = query.clone();
        let query_task = self.run_blocking(move |connection| send_rows(connection, &query, &sender));
        'rows: while let Some(batch) = batches.recv().await {
            for row in &batch {
                if visit(&row.iter().map(OwnedCell::as_cell).collect::<Vec<_>>()).is_break() {
                    break 'rows;
                }
            }
        }
        drop(batches);
        query_task.await
    }

    async fn execute(&mut self, statement: &Sql) -> Result<u64> {
        let sql = statement.clone();
        let row_count = self
            .run_blocking(move |connection| {
                connection.execute(&sql.render_with_question_marks(), params_from_iter(sql.values()))
            })
            .await?;
        Ok(row_count as u64)
    }

    async fn run_script(&mut self, script: &str) -> Result<()> {
        let script = script.to_owned();
        self.run_blocking(move |connection| connection.execute_batch(&script)).await
    }
}

/// An owned [`Cell`], which can be sent from the blocking thread.
enum OwnedCell {
    Null,
    Int(i64),
    Bytes(Vec<u8>),
}

impl OwnedCell {
    fn as_cell(&self) -> Cell<'_> {
        match self {
            Self::Null => Cell::Null,
            Self::Int(number) => Cell::Int(*number),
            Self::Bytes(bytes) => Cell::Bytes(bytes),
        }
    }
}

fn send_rows(
    connection: &rusqlite::Connection,
    query: &Sql,
    sender: &mpsc::Sender<Vec<Vec<OwnedCell>>>,
) -> rusqlite::Result<()> {
    const MAX_BATCH_BYTES: usize = 256 << 10;
    let mut statement = connection.prepare_cached(&query.render_with_question_marks())?;
    let column_count = statement.column_count();
    let mut rows = statement.query(params_from_iter(query.values()))?;
    let mut batch = Vec::new();
    let mut batch_bytes = 0;
    while let Some(row) = rows.next()? {
        let read_cell = |index| match row.get_ref_unwrap(index) {
            ValueRef::Null => OwnedCell::Null,
            ValueRef::Integer(number) => OwnedCell::Int(number),
            ValueRef::Real(number) => OwnedCell::Bytes(number.to_string().into_bytes()),
            ValueRef::Text(content) | ValueRef::Blob(content) => {
                batch_bytes += content.len();
                OwnedCell::Bytes(content.to_vec())
            }
        };
        batch.push((0..column_count).map(read_cell).collect());
        batch_bytes += column_count * size_of::<OwnedCell>();
        if batch_bytes >= MAX_BATCH_BYTES {
            batch_bytes = 0;
            if sender.blocking_send(std::mem::take(&mut batch)).is_err() {
                break;
            }
        }
    }
    let _ = sender.blocking_send(batch);
    Ok(())
}

impl ToSql for Value {
    fn to_sql(&self) -> rusqlite::Result<ToSqlOutput<'_>> {
        Ok(ToSqlOutput::Borrowed(match self {
            Self::Null => ValueRef::Null,
            Self::Text(text) | Self::Message(text) => ValueRef::Text(text.as_bytes()),
            Self::Bytes(bytes) => ValueRef::Blob(bytes),
            Self::Native { bytes, .. } => bytes.as_deref().into(),
        }))
    }
}

fn classify_error(error: rusqlite::Error) -> Error {
    convert_error(&error).with_source(error)
}

fn convert_error(error: &rusqlite::Error) -> Error {
    use ErrorCode::*;
    let message = error.to_string();
    match error.sqlite_error_code() {
        Some(DatabaseBusy | DatabaseLocked | DiskFull | SystemIoFailure | OutOfMemory | FileLockingProtocolFailed) => {
            Error::unavailable(message)
        }
        Some(CannotOpen | NotADatabase) => Error::needs_operator(
            "database_file_unreadable",
            message,
            "Check the path; `outboxd init` creates a database in a directory that exists",
        ),
        Some(ReadOnly | PermissionDenied) => Error::needs_operator(
            "database_file_not_writable",
            message,
            "Let outboxd write to the file and its directory",
        ),
        _ => build_statement_error(message),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_are_classified_by_result_code() {
        use rusqlite::ffi;
        for (result_code, is_transient, expected_code) in [
            (ffi::SQLITE_BUSY, true, "unavailable"),
            (ffi::SQLITE_FULL, true, "unavailable"),
            (ffi::SQLITE_NOTADB, false, "database_file_unreadable"),
            (ffi::SQLITE_READONLY, false, "database_file_not_writable"),
            (ffi::SQLITE_CONSTRAINT, false, "statement_failed"),
        ] {
            let error = convert_error(&rusqlite::Error::SqliteFailure(ffi::Error::new(result_code), None));
            assert_eq!((error.is_transient(), error.code()), (is_transient, expected_code), "{result_code}");
        }
    }
}
