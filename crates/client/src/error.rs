//! The error type of this crate.

use std::fmt;

/// Any error, such as a driver's or a handler's.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The result of this crate's calls.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. Roll the transaction back, or its change would commit without its event.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The event exceeds [`Outbox::max_event_bytes`](crate::Outbox::max_event_bytes). Nothing was written.
    TooLarge {
        /// The size of the event's payload, key, types and headers.
        bytes: usize,
        /// The maximum size in bytes.
        limit: usize,
    },
    /// A value or a setting is invalid. Nothing was written.
    Invalid(String),
    /// A payload could not be serialized to JSON, or deserialized from it.
    Json(serde_json::Error),
    /// No transaction is open. The database has rolled it back, as MySQL does after a deadlock. Nothing was written.
    NoTransaction,
    /// The named table has a storage engine that cannot roll back. Nothing was written.
    NotTransactional(String),
    /// The driver's own error, which `downcast_ref` returns.
    Database(BoxError),
    /// The error of a broker's client.
    Broker(BoxError),
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooLarge { bytes, limit } => write!(
                formatter,
                "the event has {bytes} bytes, and the limit is {limit}; send a reference to the data, \
                 or raise the broker's limit and Outbox::max_event_bytes"
            ),
            Self::Invalid(message) => formatter.write_str(message),
            Self::Json(error) => write!(formatter, "the payload cannot be converted to or from JSON: {error}"),
            Self::NoTransaction => formatter.write_str(
                "no transaction is open: none was begun, or the database rolled it back after an earlier error; \
                 retry the whole transaction",
            ),
            Self::NotTransactional(table) => {
                write!(formatter, "{table} cannot roll back; run ALTER TABLE {table} ENGINE = InnoDB")
            }
            Self::Database(error) => {
                let message = format_error_chain(&**error);
                formatter.write_str(&message)?;
                if is_missing_table(&message) {
                    formatter.write_str("; `outboxd init` creates the outbox, and with --inbox the inbox")?;
                }
                Ok(())
            }
            Self::Broker(error) => error.fmt(formatter),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Json(error) => Some(error),
            Self::Database(error) | Self::Broker(error) => Some(&**error),
            _ => None,
        }
    }
}

/// Formats `error` followed by each source that adds text. Some drivers put the server's message only in a source.
pub fn format_error_chain(error: &dyn std::error::Error) -> String {
    let sources = std::iter::successors(error.source(), |source| (*source).source()).map(ToString::to_string);
    sources
        .fold(error.to_string(), |text, source| if text.contains(&source) { text } else { format!("{text}: {source}") })
}

/// Whether the server's `message` is about a table that does not exist. It only decides whether a hint is shown.
fn is_missing_table(message: &str) -> bool {
    // PostgreSQL also names the relation of a column that does not exist.
    let names_relation = message.contains("relation \"") && !message.contains(" of relation \"");
    (names_relation && message.contains("does not exist"))
        || message.contains("doesn't exist")
        || message.contains("no such table")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_missing_table_gets_the_init_hint() {
        for (message, has_hint) in [
            (r#"relation "outbox" does not exist"#, true),
            ("Table 'shop.outbox' doesn't exist", true),
            ("no such table: outbox", true),
            (r#"column "headers" of relation "outbox" does not exist"#, false),
        ] {
            assert_eq!(Error::Database(message.into()).to_string().contains("`outboxd init`"), has_hint, "{message}");
        }
    }
}
