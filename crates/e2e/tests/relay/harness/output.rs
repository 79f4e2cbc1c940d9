//! The result of a command, and assertions on its exit code and its JSON log records.

use std::process::Command;

use outboxd_testkit::log_records::{has_fields, parse_log_records};
use outboxd_testkit::process::run_with_timeout;
use serde_json::{Value, json};

/// The result of a command that has exited.
pub struct CommandOutput {
    /// The exit code.
    pub exit_code: i32,
    /// The standard output.
    pub stdout: String,
    /// The standard error.
    pub stderr: String,
    /// The JSON log records on standard error.
    pub records: Vec<Value>,
}

impl CommandOutput {
    /// Runs `command` until it exits. Panics if a signal ended it.
    pub fn from_command(command: &mut Command) -> Self {
        let output = run_with_timeout(command);
        let stdout = String::from_utf8(output.stdout).unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        let exit_code =
            output.status.code().unwrap_or_else(|| panic!("the command ended with {}:\n{stderr}", output.status));
        Self { exit_code, stdout, records: parse_log_records(&stderr), stderr }
    }

    /// Asserts the exit code.
    #[track_caller]
    pub fn assert_exit_code(self, expected_code: i32) -> Self {
        let is_satisfied = self.exit_code == expected_code;
        self.require(is_satisfied, format!("exit code {expected_code}"))
    }

    /// Asserts the exit code, and that the command reported an error whose code is `error_code`.
    #[track_caller]
    pub fn assert_error(self, exit_code: i32, error_code: &str) -> Self {
        let is_satisfied = self.iter_errors().any(|error| error["code"] == error_code);
        self.assert_exit_code(exit_code).require(is_satisfied, format!("an error with the code {error_code}"))
    }

    /// Asserts exit code 2, and an error about `setting`.
    #[track_caller]
    pub fn assert_invalid_setting(self, setting: &str) -> Self {
        self.assert_exit_code(2).assert_record(json!({ "kind": "invalid_config", "setting": setting }))
    }

    /// Asserts that the hint of an error contains `fix`, which is something to run or to set, such as an SQL statement.
    #[track_caller]
    pub fn assert_hint(self, fix: &str) -> Self {
        let is_satisfied =
            self.iter_errors().any(|error| error["hint"].as_str().is_some_and(|hint| hint.contains(fix)));
        self.require(is_satisfied, format!("a hint with {fix:?}"))
    }

    /// Asserts that a drain has finished with `held_key_count` held keys, and the exit code for that.
    #[track_caller]
    pub fn assert_held_keys(self, held_key_count: u64) -> Self {
        self.assert_exit_code(if held_key_count == 0 { 0 } else { 3 })
            .assert_record(json!({ "code": "drain_finished", "held_key_count": held_key_count }))
    }

    /// Asserts that a drain has finished, and has published `published_count` events.
    #[track_caller]
    pub fn assert_published(self, published_count: u64) -> Self {
        self.assert_record(json!({ "code": "drain_finished", "published_count": published_count }))
    }

    /// Asserts that a log record has the code `code`.
    #[track_caller]
    pub fn assert_code(self, code: &str) -> Self {
        self.assert_record(json!({ "code": code }))
    }

    /// Asserts that a log record has all of `fields`.
    #[track_caller]
    pub fn assert_record(self, fields: Value) -> Self {
        let is_satisfied = self.records.iter().any(|record| has_fields(record, &fields));
        self.require(is_satisfied, format!("a log record with {fields}"))
    }

    /// Asserts that [`Self::get_text`] contains `text`. It is for names, values and a server's words that the output
    /// must quote, and for tests of the wording itself.
    #[track_caller]
    pub fn assert_text(self, text: &str) -> Self {
        let is_satisfied = self.get_text().contains(text);
        self.require(is_satisfied, format!("the text {text:?}"))
    }

    /// Whether a log record has the code `code`.
    pub fn has_code(&self, code: &str) -> bool {
        self.records.iter().any(|record| record["code"] == code)
    }

    /// Returns standard output and standard error, with each JSON log record replaced by its message.
    pub fn get_text(&self) -> String {
        let mut text = self.stdout.clone();
        for line in self.stderr.lines() {
            let record: Value = serde_json::from_str(line).unwrap_or_default();
            text += record["message"].as_str().unwrap_or(line);
            text.push('\n');
        }
        text
    }

    /// Returns the value for `--reconfigure` from the error about a changed destination.
    pub fn get_fingerprint(&self) -> String {
        let text = self.get_text();
        let (_, rest) = text.split_once("--reconfigure ").unwrap();
        rest.split(',').next().unwrap().to_owned()
    }

    /// Parses standard output as one JSON value.
    pub fn parse_json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// Parses standard output as JSON Lines.
    pub fn parse_json_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn iter_errors(&self) -> impl Iterator<Item = &Value> {
        self.records.iter().filter(|record| record["kind"].is_string())
    }

    #[track_caller]
    fn require(self, is_satisfied: bool, expectation: String) -> Self {
        let Self { exit_code, stdout, stderr, .. } = &self;
        assert!(is_satisfied, "expected {expectation}, got exit code {exit_code}:\n{stdout}{stderr}");
        self
    }
}
