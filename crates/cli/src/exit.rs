//! The exit status of a command, and the formatting of its error.

use outboxd_core::{Error, ErrorKind};
use outboxd_relay::{Address, Result};

use crate::settings::Settings;
use crate::terminal;

const UNREACHABLE_DATABASE_HINT: &str = "If the database is down, start it. If not, correct its URL or the login";

/// Exit status, in increasing severity. With several outboxes, the process returns the maximum.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ExitStatus {
    /// Exit code 0.
    Success,
    /// Exit code 3: `--drain` finished, but some events are held.
    EventsHeld,
    /// Exit code 1.
    Failure,
    /// Exit code 2: the command line or a setting is invalid.
    UsageError,
}

impl ExitStatus {
    /// Returns the status in `result`, or prints its error and returns the status for that error.
    pub fn from_result(result: Result<Self>, settings: &Settings) -> Self {
        result.unwrap_or_else(|error| {
            report_error(&error, settings);
            if error.kind() == ErrorKind::InvalidConfig { Self::UsageError } else { Self::Failure }
        })
    }
}

impl From<ExitStatus> for std::process::ExitCode {
    fn from(status: ExitStatus) -> Self {
        Self::from(match status {
            ExitStatus::Success => 0,
            ExitStatus::Failure => 1,
            ExitStatus::UsageError => 2,
            ExitStatus::EventsHeld => 3,
        })
    }
}

/// Writes `error` to standard error, as a log record if the log format is JSON.
fn report_error(error: &Error, settings: &Settings) {
    let section = settings.section.as_deref();
    let message = section.map_or(String::new(), |name| format!("{name}: ")) + &format_error(error, settings);
    if !terminal::has_json_logs() {
        return terminal::print_error(&format!("error: {message}"));
    }
    let hint = error.hint().or_else(|| find_unreachable_database(error, settings).map(|_| UNREACHABLE_DATABASE_HINT));
    let [setting, hint, section] =
        [error.setting(), hint, section].map(|text| text.map(|text| redact_secrets(text.to_owned())));
    tracing::error!(
        code = error.code(),
        kind = error.kind().as_str(),
        setting,
        hint,
        section,
        "{}",
        message.trim_end()
    );
}

/// Returns the configured database if `error` is transient, and so probably a failure to reach it.
fn find_unreachable_database(error: &Error, settings: &Settings) -> Option<Address> {
    error.is_transient().then(|| settings.build_config().ok())?.map(|config| config.database)
}

/// Formats `error` with its hint, and with the origin of the setting that it is about.
pub fn format_error(error: &Error, settings: &Settings) -> String {
    let mut text = error.message().to_owned();
    if let Some(setting) = settings.describe_setting(error) {
        text += &format!("\n  setting: {setting}");
    }
    if let Some(hint) = error.hint() {
        text += &format!("\n  fix: {hint}");
    } else if let Some(database) = find_unreachable_database(error, settings) {
        text = format!("cannot use {database}: {text}\n  fix: {UNREACHABLE_DATABASE_HINT}");
    }
    redact_secrets(text)
}

/// Hides each command-line argument in `text` that may contain a secret. A usage error quotes a misplaced argument,
/// which may be a URL with a password.
pub fn redact_secrets(text: String) -> String {
    redact_arguments(text, std::env::args_os().map(|argument| argument.to_string_lossy().into_owned()))
}

fn redact_arguments(mut text: String, arguments: impl IntoIterator<Item = String>) -> String {
    let may_be_secret = |word: &str| {
        let lowercase_word = word.to_lowercase();
        let Some((scheme, rest)) = lowercase_word.split_once("://") else {
            return lowercase_word.contains("password=");
        };
        // The path of a webhook's URL is often its token.
        let has_webhook_path = scheme.contains("http") && rest.trim_end_matches('/').contains('/');
        has_webhook_path || word.contains(['@', '?']) || lowercase_word.contains("password=")
    };
    for argument in arguments {
        let value =
            argument.strip_prefix("--").and_then(|flag| flag.split_once('=')).map_or(&*argument, |(_, value)| value);
        // An error about `--set KEY=VALUE` quotes only `KEY`, which is the start of a misplaced URL with a query.
        let key = value.split_once('=').map_or(value, |(key, _)| key);
        for secret in [value, key].into_iter().filter(|word| may_be_secret(word)) {
            text = text.replace(secret, "(hidden)");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_arguments_that_may_be_secret_are_hidden() {
        let cases = [
            ("postgres://app:secret@db/shop", "found postgres://app:secret@db/shop", "found (hidden)"),
            ("--alert-url=https://example.com/T0KEN", "found https://example.com/T0KEN", "found (hidden)"),
            ("host=db Password=secret", "found host=db Password=secret", "found (hidden)"),
            ("mysql://app:secret@db?ssl=true", "mysql://app:secret@db?ssl is unknown", "(hidden) is unknown"),
            ("kafka://broker:9092", "found kafka://broker:9092", "found kafka://broker:9092"),
            ("https://example.com/", "found https://example.com/", "found https://example.com/"),
        ];
        for (argument, text, expected) in cases {
            assert_eq!(redact_arguments(text.to_owned(), [argument.to_owned()]), expected);
        }
    }

    #[test]
    fn error_is_formatted_with_its_setting_and_hint() {
        let error = Error::invalid_config("--since", "not a time", "Write 2h");
        assert_eq!(format_error(&error, &Settings::default()), "not a time\n  setting: --since\n  fix: Write 2h");
    }
}
