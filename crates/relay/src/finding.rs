//! A problem that a check has found.

use std::fmt;

use serde::Serialize;

/// A problem that stops delivery, or could stop it later, with a hint that resolves it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Finding {
    /// The identifier of the problem, such as `missing_index`.
    pub code: &'static str,
    /// Whether the problem stops delivery. Otherwise it is a warning.
    pub stops_delivery: bool,
    /// Whether committed events are not being delivered, although a relay could run.
    #[serde(skip)]
    pub has_undelivered_events: bool,
    /// The description of the problem.
    #[serde(rename = "cause")]
    pub message: String,
    /// The action that resolves the problem.
    #[serde(rename = "remedy")]
    pub hint: String,
}

impl Finding {
    /// Creates a finding that does not stop delivery.
    pub fn new_warning(code: &'static str, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { code, stops_delivery: false, has_undelivered_events: false, message: message.into(), hint: hint.into() }
    }

    /// Creates a finding that stops delivery.
    pub fn new_error(code: &'static str, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { stops_delivery: true, ..Self::new_warning(code, message, hint) }
    }

    /// Formats the finding for a log line. A long script after the hint is replaced by a reference to `outboxd doctor`.
    pub fn summarize(&self) -> String {
        const MAX_SCRIPT_LINE_COUNT: usize = 5;
        match self.hint.split_once("\n\n") {
            Some((advice, script)) if script.lines().count() > MAX_SCRIPT_LINE_COUNT => {
                format!("{}. {advice} `outboxd doctor` prints the SQL", self.message)
            }
            _ => self.to_string(),
        }
    }

    /// Joins the first few `names` for a message, followed by the count of the rest.
    pub fn format_truncated_list(names: &[impl std::borrow::Borrow<str>]) -> String {
        const MAX_LISTED_NAMES: usize = 5;
        match names.split_at(names.len().min(MAX_LISTED_NAMES)) {
            (all, []) => all.join(", "),
            (first, rest) => format!("{} and {} more", first.join(", "), rest.len()),
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}. {}", self.message, self.hint)
    }
}
