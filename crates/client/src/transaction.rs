//! The traits that each driver adapter implements, and the check that a transaction is still open.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use crate::driver_error::{DriverError, DriverErrorKind, SAVEPOINT_NAME};
use crate::statement::{CachePolicy, Statement};
use crate::{Dialect, Error, Result};

#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an open transaction",
    note = "pass `&mut` the transaction that changes your data, and turn on outboxd-client's feature for its driver"
)]
/// An open transaction of an asynchronous driver. The crate's features select the drivers.
pub trait Transaction: Execute {}

#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an open transaction of a driver that blocks",
    note = "with Diesel, pass `&mut DieselTransaction::of(connection)?` inside `connection.transaction(..)`"
)]
/// An open transaction of a blocking driver.
pub trait BlockingTransaction: Execute {}

/// Runs statements on one driver's transaction.
pub trait Execute {
    /// Returns the SQL dialect of the connection.
    fn get_dialect(&self) -> Dialect;

    /// Runs `statement` and returns the affected row count. A blocking driver runs it before returning the future.
    fn execute(&mut self, statement: &Statement<'_>) -> impl Future<Output = ExecuteResult> + Send;
}

/// The number of affected rows, or the driver's error.
pub type ExecuteResult = std::result::Result<u64, DriverError>;

/// Returns the output of `future`, which must be ready, so that a [`BlockingTransaction`] can use the async code.
pub fn poll_once<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => unreachable!("a driver that blocks returns futures that are ready"),
    }
}

/// Starts a statement that changes nothing unless the transaction is still open.
///
/// After some errors MySQL and SQLite roll back and then autocommit each statement, and the driver does not notice.
/// PostgreSQL rejects every statement until the rollback.
pub async fn build_guarded_statement<'a>(
    transaction: &mut impl Execute,
    cache_policy: CachePolicy,
) -> Result<Statement<'a>> {
    let dialect = transaction.get_dialect();
    match dialect {
        Dialect::Postgres => {}
        // Outside a transaction, the savepoint no longer exists at the next statement, so the RELEASE fails.
        Dialect::MySql => {
            return Ok(Statement::new(
                dialect,
                CachePolicy::Script,
                format!("SAVEPOINT {SAVEPOINT_NAME}; RELEASE SAVEPOINT {SAVEPOINT_NAME}; "),
            ));
        }
        Dialect::Sqlite => {
            match transaction.execute(&Statement::new(dialect, CachePolicy::Script, "BEGIN; ROLLBACK")).await {
                Ok(_) => return Err(Error::NoTransaction),
                Err(DriverError { kind: DriverErrorKind::NestedTransaction, .. }) => {}
                Err(driver_error) => return Err(driver_error.into()),
            }
        }
    }
    Ok(Statement::new(dialect, cache_policy, ""))
}
