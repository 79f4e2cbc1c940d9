//! Classifies a database driver's error.

use crate::error::format_error_chain;
use crate::{BoxError, Error};

/// The savepoint that shows whether a MySQL transaction is still open.
pub const SAVEPOINT_NAME: &str = "outboxd_is_open";

/// An error of a database driver.
pub struct DriverError {
    /// The driver's own error.
    pub error: BoxError,
    /// The cause of the error.
    pub kind: DriverErrorKind,
}

/// The causes of a [`DriverError`] that this crate distinguishes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DriverErrorKind {
    /// A unique constraint was violated. Only adapters that support MySQL need to detect it.
    UniqueViolation,
    /// The database has rolled the transaction back.
    NoTransaction,
    /// SQLite refused a `BEGIN`, because a transaction is open.
    NestedTransaction,
    /// Any other cause.
    Other,
}

impl DriverError {
    /// Wraps `error`. If the adapter has no `known_kind`, the server's message determines the kind, because SQLite has
    /// one error code for these causes and Diesel exposes none.
    pub fn new(error: impl Into<BoxError>, known_kind: Option<DriverErrorKind>) -> Self {
        let error: BoxError = error.into();
        let kind = known_kind.unwrap_or_else(|| classify_message(&format_error_chain(&*error)));
        Self { error, kind }
    }
}

impl From<DriverError> for Error {
    fn from(DriverError { error, kind }: DriverError) -> Self {
        match kind {
            DriverErrorKind::NoTransaction => Self::NoTransaction,
            _ => Self::Database(error),
        }
    }
}

fn classify_message(message: &str) -> DriverErrorKind {
    if message.contains(&format!("{SAVEPOINT_NAME} does not exist")) {
        DriverErrorKind::NoTransaction
    } else if message.contains("within a transaction") {
        DriverErrorKind::NestedTransaction
    } else {
        DriverErrorKind::Other
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn server_message_determines_kind() {
        for (message, expected_kind) in [
            ("SAVEPOINT outboxd_is_open does not exist", DriverErrorKind::NoTransaction),
            ("cannot start a transaction within a transaction", DriverErrorKind::NestedTransaction),
            (r#"column "headers" of relation "outbox" does not exist"#, DriverErrorKind::Other),
        ] {
            assert_eq!(DriverError::new(message, None).kind, expected_kind, "{message}");
        }
    }
}
