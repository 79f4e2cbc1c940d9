//! The adapter for SeaORM.

use sea_orm::{ConnectionTrait, DatabaseTransaction, DbBackend, SqlErr};

use crate::driver_error::{DriverError, DriverErrorKind};
use crate::statement::{CachePolicy, Statement, Value};
use crate::transaction::{Execute, ExecuteResult};
use crate::{Dialect, Transaction};

impl Transaction for DatabaseTransaction {}

impl Execute for DatabaseTransaction {
    fn get_dialect(&self) -> Dialect {
        <&Self as Execute>::get_dialect(&self)
    }

    async fn execute(&mut self, statement: &Statement<'_>) -> ExecuteResult {
        Execute::execute(&mut &*self, statement).await
    }
}

/// `TransactionTrait::transaction` passes a shared reference to its closure.
impl Transaction for &DatabaseTransaction {}

impl Execute for &DatabaseTransaction {
    fn get_dialect(&self) -> Dialect {
        match self.get_database_backend() {
            DbBackend::MySql => Dialect::MySql,
            DbBackend::Sqlite => Dialect::Sqlite,
            _ => Dialect::Postgres,
        }
    }

    async fn execute(&mut self, statement: &Statement<'_>) -> ExecuteResult {
        let values = statement.iter_values().map(|value| match value {
            Value::Text(text) => sea_orm::Value::from(text.as_deref().map(str::to_owned)),
            Value::Bytes(bytes) => bytes.map(<[u8]>::to_vec).into(),
        });
        let bound_statement =
            sea_orm::Statement::from_sql_and_values(self.get_database_backend(), statement.render(), values);
        let result = if statement.cache_policy == CachePolicy::Script {
            self.execute_unprepared(&bound_statement.sql).await
        } else {
            self.execute_raw(bound_statement).await
        };
        result.map(|result| result.rows_affected()).map_err(|error| {
            let is_unique_violation = matches!(error.sql_err(), Some(SqlErr::UniqueConstraintViolation(_)));
            DriverError::new(error, is_unique_violation.then_some(DriverErrorKind::UniqueViolation))
        })
    }
}

#[cfg(feature = "consumer")]
impl crate::consumer::Database for sea_orm::DatabaseConnection {
    type Transaction = DatabaseTransaction;

    async fn begin(&self) -> Result<DatabaseTransaction, crate::BoxError> {
        let pool = self.clone();
        // It is spawned because a cancelled `begin` would return the connection to the pool with its transaction open.
        Ok(tokio::spawn(async move { sea_orm::TransactionTrait::begin(&pool).await }).await??)
    }

    async fn commit(&self, transaction: DatabaseTransaction) -> Result<(), crate::BoxError> {
        Ok(transaction.commit().await?)
    }
}
