//! Ambiguities in the mapping of an existing table, and their formatting as proposed settings.

use std::collections::BTreeSet;

use outboxd_core::Error;

use crate::catalog::Table;
use crate::{Config, Finding};

/// The setting that lists the columns which outboxd must neither use nor ask about.
pub const IGNORE_COLUMNS: &str = "ignore_columns";

/// An ambiguity or a contradiction in a table's definition or data, which the operator has to resolve.
#[derive(Clone, Debug)]
pub struct Question {
    /// The consequence of leaving the question unanswered.
    pub impact: Impact,
    /// The identifier of the problem, such as `unmapped_status_column`.
    pub code: &'static str,
    /// The description of the problem.
    pub message: String,
    /// The sentence that tells the operator how to resolve the problem.
    pub hint: String,
    /// The setting that answers the question. Absent if the table has to change.
    pub setting: Option<String>,
    /// A proposed value for `setting`.
    pub proposal: Option<Proposal>,
}

/// What follows if a [`Question`] stays unanswered, from the least to the most severe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Impact {
    /// The data contradicts a setting that was given explicitly.
    Suspicious,
    /// Events may be repeated, published early, or published with wrong values.
    Misread,
    /// `prune` may delete rows that were never published.
    UnsafePrune,
    /// Events are being lost.
    EventLoss,
    /// No command can read the table.
    Unreadable,
}

/// A value for a question's setting. For [`IGNORE_COLUMNS`] it is one element of the list.
#[derive(Clone, Debug)]
pub struct Proposal {
    /// The proposed value, unquoted.
    pub value: String,
    /// A guess is printed as a comment, so that it takes effect only after someone has confirmed it.
    pub is_guess: bool,
}

impl Question {
    /// Creates a question with no setting and no proposal.
    pub fn new(impact: Impact, code: &'static str, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { impact, code, message: message.into(), hint: hint.into(), setting: None, proposal: None }
    }

    /// Sets the setting that answers the question.
    pub fn with_setting(self, setting: impl Into<String>) -> Self {
        Self { setting: Some(setting.into()), ..self }
    }

    /// Sets `setting`, and proposes `value` for it.
    pub fn with_proposal(self, setting: impl Into<String>, value: impl Into<String>, is_guess: bool) -> Self {
        let proposal = Some(Proposal { value: value.into(), is_guess });
        Self { proposal, ..self.with_setting(setting) }
    }

    /// Like [`Self::with_proposal`], with `is_guess` set.
    pub fn with_guess(self, setting: impl Into<String>, value: impl Into<String>) -> Self {
        self.with_proposal(setting, value, true)
    }

    /// Converts a configuration error to a question. Any other error is returned unchanged.
    pub fn from_error(error: Error) -> Result<Self, Error> {
        let Some(setting) = error.setting() else { return Err(error) };
        Ok(Self::new(Impact::Unreadable, error.code(), error.message(), error.hint().unwrap_or_default())
            .with_setting(setting))
    }
}

/// Returns the setting of the first question that has one.
pub fn find_first_setting(questions: &[Question]) -> Option<String> {
    questions.iter().find_map(|question| question.setting.clone())
}

/// Combines `questions`, which must not be empty, into one finding with the code of the first. The hint ends with the
/// proposed settings as TOML.
pub fn combine_questions(table: &Table, config: &Config, questions: &[Question]) -> Finding {
    let mut finding = match questions {
        [question] => Finding::new_warning(question.code, &question.message, &question.hint),
        _ => {
            let code = questions.first().expect("`questions` is not empty").code;
            let mut message = format!("{} things about {table} are unclear:", questions.len());
            for question in questions {
                message += &format!("\n  - {}. {}", question.message, question.hint);
            }
            Finding::new_warning(code, message, "Answer each of them")
        }
    };
    let lines = format_settings(config, questions);
    if !lines.is_empty() {
        finding.hint += "\n\n# For the top of outboxd.toml. Check each value. A commented setting is only a guess.\n";
        finding.hint += &lines.join("\n");
    }
    finding
}

/// Returns one TOML line for each setting that has a proposal.
fn format_settings(config: &Config, questions: &[Question]) -> Vec<String> {
    let mut lines = Vec::new();
    let mut printed_settings = BTreeSet::new();
    let mut ignored_columns: Vec<&Proposal> = Vec::new();
    for question in questions {
        let (Some(setting), Some(proposal)) = (&question.setting, &question.proposal) else { continue };
        if setting == IGNORE_COLUMNS {
            ignored_columns.push(proposal);
        } else if printed_settings.insert(setting) {
            lines.push(format_line(setting, &quote_string(&proposal.value), proposal.is_guess));
        }
    }
    if !ignored_columns.is_empty() {
        let names = config.ignore_columns.iter().chain(ignored_columns.iter().map(|proposal| &proposal.value));
        let quoted_names: Vec<String> = names.map(|name| quote_string(name)).collect();
        let is_guess = ignored_columns.iter().any(|proposal| proposal.is_guess);
        lines.push(format_line(IGNORE_COLUMNS, &format!("[{}]", quoted_names.join(", ")), is_guess));
    }
    lines
}

fn format_line(setting: &str, value: &str, is_guess: bool) -> String {
    let prefix = if is_guess { "# " } else { "" };
    format!("{prefix}{setting} = {value}")
}

/// JSON's escapes are also valid in a TOML string.
fn quote_string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::outbox::test_fixtures::{build_config, build_table};

    fn build_question(code: &'static str) -> Question {
        Question::new(Impact::Misread, code, format!("{code} message"), format!("{code} hint"))
    }

    #[test]
    fn single_question_keeps_its_text() {
        let finding = combine_questions(&build_table(), &build_config(), &[build_question("a")]);
        assert_eq!(finding, Finding::new_warning("a", "a message", "a hint"));
    }

    #[test]
    fn combined_finding_lists_every_question_and_has_first_code() {
        let questions = [build_question("a"), build_question("b").with_proposal("columns.type", "kind", false)];
        let finding = combine_questions(&build_table(), &build_config(), &questions);
        assert_eq!(finding.code, "a");
        assert_eq!(
            finding.message.lines().skip(1).collect::<Vec<_>>(),
            ["  - a message. a hint", "  - b message. b hint"]
        );
        assert_eq!(finding.hint.lines().last(), Some(r#"columns.type = "kind""#));
        assert_eq!(find_first_setting(&questions).as_deref(), Some("columns.type"));
    }

    #[test]
    fn each_setting_is_proposed_once_and_guesses_are_comments() {
        let config = Config { ignore_columns: vec!["tenant".into()], ..build_config() };
        let questions = [
            build_question("a").with_proposal(IGNORE_COLUMNS, "queue", false),
            build_question("b").with_proposal("columns.type", "a\"b", false),
            build_question("c").with_guess("columns.type", "kind"),
            build_question("d").with_guess(IGNORE_COLUMNS, "due_at"),
        ];
        assert_eq!(
            format_settings(&config, &questions),
            [r#"columns.type = "a\"b""#, r#"# ignore_columns = ["tenant", "queue", "due_at"]"#]
        );
    }
}
