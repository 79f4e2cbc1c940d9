//! The adapter for sqlx.

use sqlx::{AssertSqlSafe, Executor};

use crate::driver_error::{DriverError, DriverErrorKind};
use crate::statement::{CachePolicy, Statement, Value};
use crate::transaction::{Execute, ExecuteResult};
use crate::{Dialect, Transaction};

macro_rules! adapter {
    ($database:ty, $dialect:expr) => {
        impl Transaction for sqlx::Transaction<'_, $database> {}

        impl Execute for sqlx::Transaction<'_, $database> {
            fn get_dialect(&self) -> Dialect {
                $dialect
            }

            async fn execute(&mut self, statement: &Statement<'_>) -> ExecuteResult {
                let text = AssertSqlSafe(statement.render());
                let result = if statement.cache_policy == CachePolicy::Script {
                    (&mut **self).execute(sqlx::raw_sql(text)).await
                } else {
                    let query = sqlx::query(text).persistent(statement.cache_policy == CachePolicy::Cached);
                    let query = statement.iter_values().fold(query, |query, value| match value {
                        Value::Text(text) => query.bind(text.as_deref()),
                        Value::Bytes(bytes) => query.bind(*bytes),
                    });
                    (&mut **self).execute(query).await
                };
                result.map(|result| result.rows_affected()).map_err(to_driver_error)
            }
        }

        #[cfg(feature = "consumer")]
        impl crate::consumer::Database for sqlx::Pool<$database> {
            type Transaction = sqlx::Transaction<'static, $database>;

            async fn begin(&self) -> Result<Self::Transaction, crate::BoxError> {
                let pool = self.clone();
                // It is spawned because a cancelled `begin` would return the connection to the pool with its
                // transaction open.
                Ok(tokio::spawn(async move { sqlx::Pool::begin(&pool).await }).await??)
            }

            async fn commit(&self, transaction: Self::Transaction) -> Result<(), crate::BoxError> {
                Ok(transaction.commit().await?)
            }
        }
    };
}

#[cfg(feature = "sqlx-postgres")]
adapter!(sqlx::Postgres, Dialect::Postgres);
#[cfg(feature = "sqlx-mysql")]
adapter!(sqlx::MySql, Dialect::MySql);
#[cfg(feature = "sqlx-sqlite")]
adapter!(sqlx::Sqlite, Dialect::Sqlite);

fn to_driver_error(error: sqlx::Error) -> DriverError {
    let is_unique_violation = error.as_database_error().is_some_and(|error| error.is_unique_violation());
    DriverError::new(error, is_unique_violation.then_some(DriverErrorKind::UniqueViolation))
}
