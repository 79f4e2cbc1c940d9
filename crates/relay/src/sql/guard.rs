//! Guards: SQL conditions that a statement evaluates to prove that the relay still has its lease and its table.

use outboxd_core::{Error, ErrorKind};

use super::{Session, Sql, sql};
use crate::Result;

/// Returns the [`ErrorKind::LeaseLost`] error for a guard that was false.
pub fn build_lease_lost_error() -> Error {
    Error::new(
        ErrorKind::LeaseLost,
        "the lease has passed to another relay, the server has restarted, or the table has changed",
    )
}

/// Fails with [`build_lease_lost_error`] unless the expression `guard` is true.
pub async fn require_guard(session: &mut Session, guard: &Sql) -> Result<()> {
    let is_true = session.fetch_optional::<bool>(&sql!("SELECT {guard}", guard)).await?;
    if is_true == Some(true) { Ok(()) } else { Err(build_lease_lost_error()) }
}
