//! The results of the precondition checks, and which of them block a command.

use outboxd_core::Error;

use crate::{Finding, Result};

/// A precondition that does not hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Violation {
    /// When the violation is blocking.
    pub severity: Severity,
    /// The identifier of the problem, such as `row_level_security`.
    pub code: &'static str,
    /// The setting that resolves the violation, if any. A blocking violation is then a configuration error.
    pub setting: Option<String>,
    /// The description of the problem.
    pub message: String,
    /// The sentence that tells the operator how to resolve the problem.
    pub hint: String,
}

/// When a [`Violation`] blocks a command. Otherwise it raises an alert.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Severity {
    /// Always, because continuing would lose an event.
    Fatal,
    /// Only before the outbox's first run.
    FirstRun,
    /// Before the outbox's first run, and whenever rows would be pruned.
    Prune,
    /// Never.
    Warning,
}

/// The result of all precondition checks.
#[derive(Default)]
pub struct Violations {
    /// No relay has taken this outbox's lease yet.
    pub is_first_run: bool,
    /// The caller is about to delete settled rows.
    pub is_prune: bool,
    /// The violations, in the order in which they were found.
    pub list: Vec<Violation>,
}

impl Violation {
    /// Creates a violation with no setting.
    pub fn new(severity: Severity, code: &'static str, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { severity, code, setting: None, message: message.into(), hint: hint.into() }
    }

    /// Sets the setting that resolves the violation.
    pub fn with_setting(self, setting: impl Into<String>) -> Self {
        Self { setting: Some(setting.into()), ..self }
    }

    /// Converts a fatal `error` to a fatal violation. Any other error is returned unchanged.
    pub fn from_error(error: Error) -> Result<Self> {
        if !error.is_fatal() {
            return Err(error);
        }
        let violation = Self::new(Severity::Fatal, error.code(), error.message(), error.hint().unwrap_or_default());
        Ok(Self { setting: error.setting().map(String::from), ..violation })
    }
}

impl Violations {
    fn is_blocking(&self, violation: &Violation) -> bool {
        match violation.severity {
            Severity::Fatal => true,
            Severity::FirstRun => self.is_first_run,
            Severity::Prune => self.is_first_run || self.is_prune,
            Severity::Warning => false,
        }
    }

    /// Fails with every blocking violation in one error, which has the code and the setting of the first. Otherwise
    /// returns the warnings.
    pub fn enforce(self) -> Result<Vec<Finding>> {
        let blocking_violations: Vec<&Violation> =
            self.list.iter().filter(|violation| self.is_blocking(violation)).collect();
        let Some((last, earlier_violations)) = blocking_violations.split_last() else {
            return Ok(self.into_findings());
        };
        let first = earlier_violations.first().unwrap_or(last);
        let mut message = String::new();
        for earlier in earlier_violations {
            message += &format!("{}. {}\n\n", earlier.message, earlier.hint);
        }
        message += &last.message;
        Err(match &first.setting {
            Some(setting) => Error::invalid_config(setting, message, &last.hint).with_code(first.code),
            None => Error::needs_operator(first.code, message, &last.hint),
        })
    }

    /// Converts each violation to a finding, which stops delivery if the violation is blocking.
    pub fn into_findings(self) -> Vec<Finding> {
        let to_finding = |violation: &Violation| match (self.is_blocking(violation), &violation.setting) {
            (true, Some(setting)) => Finding::new_error(
                violation.code,
                format!("{} (the setting is {setting})", violation.message),
                &violation.hint,
            ),
            (true, None) => Finding::new_error(violation.code, &violation.message, &violation.hint),
            (false, _) => Finding::new_warning(violation.code, &violation.message, &violation.hint),
        };
        self.list.iter().map(to_finding).collect()
    }
}

#[cfg(test)]
mod tests {
    use outboxd_core::ErrorKind;

    use super::*;

    fn build_violation(severity: Severity, code: &'static str) -> Violation {
        Violation::new(severity, code, format!("{code} message"), format!("{code} hint"))
    }

    #[test]
    fn severity_and_command_determine_which_violations_block() {
        let list = [Severity::Fatal, Severity::FirstRun, Severity::Prune, Severity::Warning]
            .map(|severity| build_violation(severity, "a"));
        for (is_first_run, is_prune, expected) in [
            (false, false, [true, false, false, false]),
            (false, true, [true, false, true, false]),
            (true, false, [true, true, true, false]),
        ] {
            let findings = Violations { is_first_run, is_prune, list: list.to_vec() }.into_findings();
            assert_eq!(findings.iter().map(|finding| finding.stops_delivery).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn error_has_code_and_setting_of_first_blocking_violation() {
        let list = vec![
            build_violation(Severity::Warning, "a").with_setting("topic"),
            build_violation(Severity::Fatal, "b").with_setting("ordering"),
            build_violation(Severity::Fatal, "c"),
        ];
        let error = Violations { list, ..Violations::default() }.enforce().unwrap_err();
        assert_eq!((error.kind(), error.code(), error.setting()), (ErrorKind::InvalidConfig, "b", Some("ordering")));
        assert_eq!(error.to_string(), "b message. b hint\n\nc message. c hint");
    }

    #[test]
    fn non_blocking_violation_is_returned_as_warning() {
        let violations = Violations { list: vec![build_violation(Severity::FirstRun, "a")], ..Violations::default() };
        assert_eq!(violations.enforce(), Ok(vec![Finding::new_warning("a", "a message", "a hint")]));
    }

    #[test]
    fn only_fatal_error_becomes_violation_and_keeps_its_code() {
        let violation = Violation::from_error(Error::needs_operator("a", "a message", "a hint")).unwrap();
        assert_eq!(violation, build_violation(Severity::Fatal, "a"));
        let error = Violations { list: vec![violation], ..Violations::default() }.enforce().unwrap_err();
        assert_eq!((error.kind(), error.code()), (ErrorKind::OperatorActionRequired, "a"));
        assert_eq!(Violation::from_error(Error::timeout("no response")), Err(Error::timeout("no response")));
    }
}
