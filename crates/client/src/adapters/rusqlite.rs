//! The adapter for rusqlite.

use rusqlite::types::{ToSqlOutput, ValueRef};

use crate::driver_error::DriverError;
use crate::statement::{CachePolicy, Statement, Value};
use crate::transaction::{Execute, ExecuteResult};
use crate::{BlockingTransaction, Dialect};

impl BlockingTransaction for rusqlite::Transaction<'_> {}

impl Execute for rusqlite::Transaction<'_> {
    fn get_dialect(&self) -> Dialect {
        Dialect::Sqlite
    }

    fn execute(&mut self, statement: &Statement<'_>) -> impl Future<Output = ExecuteResult> + Send {
        let values = statement.iter_values().map(|value| match value {
            Value::Text(text) => ToSqlOutput::Borrowed(ValueRef::from(text.as_deref())),
            Value::Bytes(bytes) => ToSqlOutput::Borrowed(ValueRef::from(*bytes)),
        });
        let text = statement.render();
        let values = rusqlite::params_from_iter(values);
        let result = match statement.cache_policy {
            CachePolicy::Cached => self.prepare_cached(&text).and_then(|mut prepared| prepared.execute(values)),
            CachePolicy::Uncached => rusqlite::Connection::execute(self, &text, values),
            CachePolicy::Script => self.execute_batch(&text).map(|()| 0),
        };
        std::future::ready(result.map(|row_count| row_count as u64).map_err(|error| DriverError::new(error, None)))
    }
}
