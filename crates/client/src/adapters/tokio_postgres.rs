//! The adapter for tokio-postgres.

use tokio_postgres::Client;
use tokio_postgres::types::{ToSql, Type};

use crate::driver_error::DriverError;
use crate::statement::{Statement, Value};
use crate::transaction::{Execute, ExecuteResult};
use crate::{Dialect, Transaction};

impl Transaction for tokio_postgres::Transaction<'_> {}

impl Execute for tokio_postgres::Transaction<'_> {
    fn get_dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    async fn execute(&mut self, statement: &Statement<'_>) -> ExecuteResult {
        execute(self.client(), statement).await
    }
}

#[cfg(feature = "consumer")]
impl crate::consumer::pool::Connection<crate::consumer::pool::TokioPostgres> for Client {
    const DIALECT: Dialect = Dialect::Postgres;

    async fn begin(&mut self) -> Result<(), crate::BoxError> {
        Ok(self.batch_execute("BEGIN").await?)
    }

    async fn commit(&mut self) -> Result<(), crate::BoxError> {
        Ok(self.batch_execute("COMMIT").await?)
    }

    async fn run(&mut self, statement: &Statement<'_>) -> ExecuteResult {
        execute(self, statement).await
    }
}

/// Runs `statement` as an unnamed statement in one round trip, which also works through a pooler in transaction mode.
async fn execute(client: &Client, statement: &Statement<'_>) -> ExecuteResult {
    let typed_values = statement.iter_values().map(|value| match value {
        Value::Text(text) => (text as &(dyn ToSql + Sync), Type::TEXT),
        Value::Bytes(bytes) => (bytes as _, Type::BYTEA),
    });
    let result = client.execute_typed(&statement.render(), &typed_values.collect::<Vec<_>>()).await;
    result.map_err(|error| DriverError::new(error, None))
}
