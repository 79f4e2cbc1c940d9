//! The adapter for Diesel, and the parts that it shares with diesel-async.

use std::ops::{Deref, DerefMut};

use diesel::QueryResult;
use diesel::connection::{Connection, TransactionManager};
use diesel::query_builder::{AstPass, QueryFragment, QueryId};
use diesel::result::{DatabaseErrorKind, Error as DieselError};

use crate::driver_error::{DriverError, DriverErrorKind};
use crate::statement::{CachePolicy, Statement, Value};
use crate::transaction::{Execute, ExecuteResult};
use crate::{BlockingTransaction, Dialect, Error, Result};

/// A Diesel connection that was verified to be inside a transaction. Diesel has no transaction type of its own.
///
/// ```
/// # use diesel::prelude::*;
/// # use outboxd_client::{BoxError, DieselTransaction, Event, Outbox};
/// fn cancel(connection: &mut PgConnection, outbox: &Outbox) -> Result<(), BoxError> {
///     connection.transaction(|connection| {
///         diesel::sql_query("DELETE FROM orders WHERE id = 42").execute(connection)?;
///         outbox.enqueue_blocking(&mut DieselTransaction::of(connection)?, Event::new("Order", 42, "OrderCancelled"))?;
///         Ok(())
///     })
/// }
/// ```
pub struct DieselTransaction<'a, C>(&'a mut C);

impl<'a, C: Connection> DieselTransaction<'a, C> {
    /// Wraps `connection`. Fails with [`Error::NoTransaction`] outside `Connection::transaction`.
    pub fn of(connection: &'a mut C) -> Result<Self> {
        require_open_transaction(
            C::TransactionManager::transaction_manager_status_mut(connection).transaction_depth(),
        )?;
        Ok(Self(connection))
    }
}

impl<C> Deref for DieselTransaction<'_, C> {
    type Target = C;

    fn deref(&self) -> &C {
        self.0
    }
}

impl<C> DerefMut for DieselTransaction<'_, C> {
    fn deref_mut(&mut self) -> &mut C {
        self.0
    }
}

impl<C: Connection<Backend: Backend>> BlockingTransaction for DieselTransaction<'_, C> {}

impl<C: Connection<Backend: Backend>> Execute for DieselTransaction<'_, C> {
    fn get_dialect(&self) -> Dialect {
        C::Backend::DIALECT
    }

    fn execute(&mut self, statement: &Statement<'_>) -> impl Future<Output = ExecuteResult> + Send {
        std::future::ready(to_execute_result(match statement.cache_policy {
            CachePolicy::Script => self.0.batch_execute(&statement.render()).map(|()| 0),
            _ => self.0.execute_returning_count(&Query(statement)),
        }))
    }
}

/// A Diesel backend that this crate supports.
pub trait Backend: diesel::backend::Backend {
    /// The SQL dialect of the backend.
    const DIALECT: Dialect;

    /// Adds `value` to `pass` as a bind parameter.
    fn bind<'b>(value: &'b Value<'_>, pass: &mut AstPass<'_, 'b, Self>) -> QueryResult<()>;
}

#[allow(unused_macros, reason = "`diesel-async` can be on before any backend is")]
macro_rules! backend {
    ($backend:ty, $dialect:expr) => {
        impl Backend for $backend {
            const DIALECT: Dialect = $dialect;

            fn bind<'b>(value: &'b Value<'_>, pass: &mut AstPass<'_, 'b, Self>) -> QueryResult<()> {
                use diesel::sql_types::{Binary, Nullable, Text};

                match value {
                    Value::Text(text) => pass.push_bind_param::<Nullable<Text>, _>(text),
                    Value::Bytes(bytes) => pass.push_bind_param::<Nullable<Binary>, _>(bytes),
                }
            }
        }
    };
}

#[cfg(feature = "diesel-postgres")]
backend!(diesel::pg::Pg, Dialect::Postgres);
#[cfg(feature = "diesel-mysql")]
backend!(diesel::mysql::Mysql, Dialect::MySql);
#[cfg(feature = "diesel-mariadb")]
backend!(diesel::mariadb::Mariadb, Dialect::MySql);
#[cfg(feature = "diesel-sqlite")]
backend!(diesel::sqlite::Sqlite, Dialect::Sqlite);

/// A [`Statement`] as a Diesel query. Unlike `sql_query`, it can use the prepared statement cache.
pub struct Query<'a>(pub &'a Statement<'a>);

impl QueryId for Query<'_> {
    type QueryId = ();
    const HAS_STATIC_QUERY_ID: bool = false;
}

impl<B: Backend> QueryFragment<B> for Query<'_> {
    fn walk_ast<'b>(&'b self, mut pass: AstPass<'_, 'b, B>) -> QueryResult<()> {
        if self.0.cache_policy != CachePolicy::Cached {
            pass.unsafe_to_cache_prepared();
        }
        for (text, value) in self.0.iter_fragments() {
            pass.push_sql(text);
            if let Some(value) = value {
                B::bind(value, &mut pass)?;
            }
        }
        Ok(())
    }
}

/// Fails with [`Error::NoTransaction`] if the transaction `depth` is `None`.
pub fn require_open_transaction<T>(depth: QueryResult<Option<T>>) -> Result<()> {
    match depth {
        Ok(Some(_)) => Ok(()),
        Ok(None) => Err(Error::NoTransaction),
        Err(error) => Err(Error::Database(error.into())),
    }
}

/// Converts Diesel's `result`, and classifies its error.
pub fn to_execute_result(result: QueryResult<usize>) -> ExecuteResult {
    result.map(|row_count| row_count as u64).map_err(|error| {
        let known_kind = match &error {
            DieselError::DatabaseError(DatabaseErrorKind::UniqueViolation, _) => Some(DriverErrorKind::UniqueViolation),
            // Diesel's own MySQL connection drops the code of an error in a script.
            DieselError::DatabaseError(DatabaseErrorKind::Unknown, details) => {
                details.message().starts_with("Duplicate entry '").then_some(DriverErrorKind::UniqueViolation)
            }
            DieselError::TransactionRolledBackByDatabase => Some(DriverErrorKind::NoTransaction),
            _ => None,
        };
        DriverError::new(error, known_kind)
    })
}
