//! The error type of every port. An adapter chooses the [`ErrorKind`], and its callers branch on nothing else.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// An error with a kind, a message, and optionally a hint for the operator and a source.
#[derive(Clone, Debug)]
pub struct Error(Box<ErrorDetails>);

#[derive(Clone, Debug)]
struct ErrorDetails {
    kind: ErrorKind,
    code: &'static str,
    message: String,
    hint: Option<String>,
    setting: Option<String>,
    retry_after: Option<Duration>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

/// The category of an [`Error`], which determines whether the operation is retried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A server is unreachable or failed temporarily. The operation may or may not have taken effect.
    Unavailable,
    /// A server did not respond in time. The operation may or may not have taken effect.
    Timeout,
    /// A statement's guard was false: another relay has the lease, the server has restarted, or the table has changed.
    LeaseLost,
    /// The broker has not confirmed the message, and a later attempt may succeed.
    Undelivered(FailureScope),
    /// The event cannot be delivered until it, or the broker's configuration, changes.
    Rejected(RejectionScope),
    /// The definition of the outbox table has changed since it was read.
    TableChanged,
    /// The database user lacks a privilege.
    PermissionDenied,
    /// The requested object does not exist.
    NotFound,
    /// A statement succeeded and left its rows unchanged, because of a trigger or a row-level security policy.
    IneffectiveWrite,
    /// Any other condition that only an operator can resolve.
    OperatorActionRequired,
    /// A setting is missing or invalid. [`Error::setting`] names it.
    InvalidConfig,
}

impl ErrorKind {
    /// The name of the kind in logs.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Unavailable => "unavailable",
            Self::Timeout => "timeout",
            Self::LeaseLost => "lease_lost",
            Self::Undelivered(_) => "undelivered",
            Self::Rejected(_) => "rejected",
            Self::TableChanged => "table_changed",
            Self::PermissionDenied => "permission_denied",
            Self::NotFound => "not_found",
            Self::IneffectiveWrite => "ineffective_write",
            Self::OperatorActionRequired => "operator_action_required",
            Self::InvalidConfig => "invalid_config",
        }
    }
}

/// The events that an [`ErrorKind::Rejected`] applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RejectionScope {
    /// Only this event.
    Event,
    /// Every event for the same topic.
    Destination,
    /// Probably every event for the same topic, but the broker may route by more than the topic.
    Routing,
}

/// What an [`ErrorKind::Undelivered`] shows about the broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureScope {
    /// The broker is reachable, and failed this message, its key or its topic.
    Message,
    /// The broker responded that it is overloaded as a whole.
    Broker,
    /// The sink did not send the message, because another one failed.
    NotSent,
}

impl Error {
    /// Creates an error with no hint and no source.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(ErrorDetails {
            kind,
            code: kind.as_str(),
            message: message.into(),
            hint: None,
            setting: None,
            retry_after: None,
            source: None,
        }))
    }

    /// Creates an [`ErrorKind::Unavailable`] error. A sink's event is retried, and uses up no attempt.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    /// Creates an [`ErrorKind::Timeout`] error, which is retried like [`Self::unavailable`].
    pub fn timeout(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Timeout, message)
    }

    /// Creates the error of a message that a reachable broker failed. Its key is retried, and held if it keeps failing.
    pub fn undelivered(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Undelivered(FailureScope::Message), message)
    }

    /// Creates an [`ErrorKind::Rejected`] error. The event is held, and so are the later events of its key.
    pub fn rejected(message: impl Into<String>, scope: RejectionScope) -> Self {
        Self::new(ErrorKind::Rejected(scope), message)
    }

    /// Creates an [`ErrorKind::OperatorActionRequired`] error, which stops the relay. See [`Self::code`] for `code`.
    pub fn needs_operator(code: &'static str, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(ErrorKind::OperatorActionRequired, message).with_code(code).with_hint(hint)
    }

    /// Creates an [`ErrorKind::InvalidConfig`] error for `setting`, which stops the relay.
    pub fn invalid_config(setting: impl Into<String>, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidConfig, message).with_hint(hint).with_setting(setting)
    }

    /// Sets the value of [`Self::code`].
    pub fn with_code(mut self, code: &'static str) -> Self {
        self.0.code = code;
        self
    }

    /// Sets the sentence that tells the operator how to resolve the error.
    pub fn with_hint(mut self, hint: impl Into<String>) -> Self {
        self.0.hint = Some(hint.into());
        self
    }

    /// Sets the name of the setting that the error is about.
    pub fn with_setting(mut self, setting: impl Into<String>) -> Self {
        self.0.setting = Some(setting.into());
        self
    }

    /// Sets the delay that the broker requested before the next attempt.
    pub fn with_retry_after(mut self, retry_after: Option<Duration>) -> Self {
        self.0.retry_after = retry_after;
        self
    }

    /// Sets the underlying error, which [`std::error::Error::source`] returns.
    pub fn with_source(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.0.source = Some(Arc::new(source));
        self
    }

    /// Returns an [`ErrorKind::OperatorActionRequired`] error whose message is `context`, a colon and this error's
    /// message, and whose source is this error.
    pub fn escalate(self, code: &'static str, context: impl fmt::Display, hint: impl Into<String>) -> Self {
        Self::needs_operator(code, format!("{context}: {}", self.message()), hint).with_source(self)
    }

    /// The category of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The identifier of the cause in logs and JSON output, such as `table_not_found`. It defaults to the kind's name.
    pub fn code(&self) -> &'static str {
        self.0.code
    }

    /// The description of what failed, without the hint.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The sentence that tells the operator how to resolve the error.
    pub fn hint(&self) -> Option<&str> {
        self.0.hint.as_deref()
    }

    /// The setting that an [`ErrorKind::InvalidConfig`] error is about.
    pub fn setting(&self) -> Option<&str> {
        self.0.setting.as_deref()
    }

    /// The delay that the broker requested before the next attempt.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after
    }

    /// The scope of an [`ErrorKind::Undelivered`] error, and `None` for any other kind.
    pub fn failure_scope(&self) -> Option<FailureScope> {
        match self.kind() {
            ErrorKind::Undelivered(scope) => Some(scope),
            _ => None,
        }
    }

    /// Whether the operation may succeed on a new connection, with no action by an operator.
    pub fn is_transient(&self) -> bool {
        matches!(self.kind(), ErrorKind::Unavailable | ErrorKind::Timeout | ErrorKind::LeaseLost)
    }

    /// Whether the error is neither transient nor about one message, so that repeating the operation cannot help.
    pub fn is_fatal(&self) -> bool {
        !self.is_transient() && !matches!(self.kind(), ErrorKind::Undelivered(_) | ErrorKind::Rejected(_))
    }

    /// Whether the kind is [`ErrorKind::PermissionDenied`].
    pub fn is_permission_denied(&self) -> bool {
        self.kind() == ErrorKind::PermissionDenied
    }
}

/// Sources are not compared.
impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        self.kind() == other.kind() && self.message() == other.message() && self.hint() == other.hint()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.hint() {
            Some(hint) => write!(formatter, "{}. {hint}", self.message()),
            None => formatter.write_str(self.message()),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    #[test]
    fn escalated_error_is_fatal_and_keeps_its_source() {
        let error = Error::timeout("no response").escalate("upgrade_failed", "cannot upgrade", "Run it again");
        assert!(error.is_fatal());
        assert_eq!(error.code(), "upgrade_failed");
        assert_eq!(error.to_string(), "cannot upgrade: no response. Run it again");
        let source = error.source().and_then(|source| source.downcast_ref::<Error>());
        assert_eq!(source.map(Error::kind), Some(ErrorKind::Timeout));
    }

    #[test]
    fn hint_does_not_change_how_an_error_is_handled() {
        let error = Error::unavailable("connection refused").with_hint("Start the server");
        assert!(error.is_transient() && !error.is_fatal());
    }
}
