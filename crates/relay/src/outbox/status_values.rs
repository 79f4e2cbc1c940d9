//! Determines which values of a flag or status column mean pending, published and held.

use std::collections::BTreeSet;

use super::column_names::contains_word;
use super::mapping::Mapping;
use super::question::{Impact, Question};
use crate::catalog::{Column, Table};
use crate::names::normalize_name;
use crate::sql::{ColumnType, Session, Sql, sql};
use crate::{ColumnRole, Result, StatusValues};

/// The SQL values of a flag or status column, and the questions that remain about them.
#[derive(Clone)]
pub struct ResolvedStatusValues {
    /// The value of a pending row.
    pub pending: Sql,
    /// The value of a published row.
    pub published: Sql,
    /// The value of a held row, which may equal `published`.
    pub held: Sql,
    /// Values in the table that are neither pending nor published, such as an earlier poller's failures.
    pub other_values: Vec<String>,
    /// The three values as text. Absent if the column is a flag.
    pub text_values: Option<StatusValues>,
    /// The open questions. If one is [`Impact::Unreadable`], the values above are only proposals, or NULL.
    pub questions: Vec<Question>,
}

impl ResolvedStatusValues {
    /// Takes each value from `configured`, or infers it from the definition of `column`, a sample of its rows and
    /// `last_run_values`.
    pub async fn resolve(
        session: &mut Session,
        table: &Table,
        column: &Column,
        mapping: &Mapping,
        configured: &StatusValues,
        last_run_values: &StatusValues,
    ) -> Result<Self> {
        let name = normalize_name(&column.name);
        let is_named_as_flag = FLAG_WORDS.split(' ').any(|word| name.ends_with(word));
        let build_flag_values = |pending: &'static str, published: &'static str| {
            Ok(Self {
                pending: pending.into(),
                published: published.into(),
                held: published.into(),
                other_values: vec![],
                text_values: None,
                questions: vec![],
            })
        };
        let is_inverted = match &configured.pending {
            Some(value) => ["true", "1"].contains(&normalize_name(value).as_str()),
            None => name.contains("pending") || name.trim_start_matches("is").starts_with("un"),
        };
        match column.column_type {
            ColumnType::Boolean if is_inverted => return build_flag_values("TRUE", "FALSE"),
            ColumnType::Boolean => return build_flag_values("FALSE", "TRUE"),
            ColumnType::Integer(_) if is_named_as_flag && !is_inverted && configured.pending.is_none() => {
                return build_flag_values("0", "1");
            }
            _ => {}
        }
        let sent_time = mapping.get_sent_time();
        let build_sample_query = |direction: &'static str| {
            sql!(
                "SELECT * FROM (SELECT {state} AS state, {time} IS NULL AS is_unsent FROM {table} AS o \
                 ORDER BY o.{id} {direction} LIMIT {limit}) AS sample",
                state = column.as_text(session.dialect),
                time = sent_time.map_or("1".into(), |time| time.sql.clone()),
                table = &table.sql,
                id = &mapping.get_id_column().sql,
                direction,
                limit = SAMPLE_ROW_COUNT
            )
        };
        let query = Sql::join([build_sample_query("ASC"), build_sample_query("DESC")], " UNION ");
        let sample = session.fetch_all::<(Option<String>, bool)>(&query).await?;
        let constraint = column.constraint.as_deref().unwrap_or_default();
        let mut evidence = StatusEvidence {
            column_label: format!("{table}.{}", column.name),
            allowed_values: parse_quoted_values(constraint),
            is_enumeration: is_enumeration(&column.name, constraint),
            ignores_case: session.dialect.compares_case_insensitively,
            default: column.default.as_deref().and_then(parse_default_value),
            time_column: mapping.get(ColumnRole::PublishedAt).map(|time| normalize_name(&time.name)),
            last_run_values: last_run_values.clone(),
            ..StatusEvidence::default()
        };
        for (value, is_unsent) in sample {
            let Some(value) = value else { continue };
            if is_unsent {
                evidence.sampled_unsent_values.insert(value.clone());
            }
            evidence.sampled_values.insert(value);
        }
        let (text_values, questions) = evidence.choose_values(configured);
        let is_other = |value: &String| ![&text_values.pending, &text_values.published].contains(&&Some(value.clone()));
        let other_values = evidence.sampled_values.into_iter().filter(is_other).collect();
        let to_sql = |value: &Option<String>| value.as_ref().map_or("NULL".into(), Sql::bind_text);
        Ok(Self {
            pending: to_sql(&text_values.pending),
            published: to_sql(&text_values.published),
            held: to_sql(&text_values.held),
            other_values,
            text_values: Some(text_values),
            questions,
        })
    }
}

/// Whether `value` is a usual status of a row that has yet to be published.
pub fn is_unpublished_word(value: &str) -> bool {
    let word = normalize_name(value);
    contains_word(PENDING_WORDS, &word) || word == "started" || is_retry_word(value)
}

/// Whether `value` is a usual status of a row that an earlier poller was going to try again.
pub fn is_retry_word(value: &str) -> bool {
    contains_word(RETRY_WORDS, &normalize_name(value))
}

/// The number of rows that are sampled at each end of the table.
const SAMPLE_ROW_COUNT: usize = 5000;

const FLAG_WORDS: &str = "published processed sent dispatched delivered done";
const PENDING_WORDS: &str = "pending new created ready init initial waiting unsent unpublished unprocessed n false";
const PUBLISHED_WORDS: &str = "sent published processed dispatched delivered done completed success sendsuccess y true";
const HELD_WORDS: &str = "failed fail sendfail error";
const RETRY_WORDS: &str = "retry retrying retryable requeued resubmitted";

#[derive(Default)]
struct StatusEvidence {
    /// The qualified name of the status column, for messages.
    column_label: String,
    /// Empty unless the column is an enum or has a check.
    allowed_values: BTreeSet<String>,
    /// The column accepts no value outside `allowed_values`.
    is_enumeration: bool,
    /// The database may compare values case-insensitively.
    ignores_case: bool,
    sampled_values: BTreeSet<String>,
    /// The values of sampled rows whose sent time is NULL. Empty if the table has no sent time.
    sampled_unsent_values: BTreeSet<String>,
    default: Option<String>,
    time_column: Option<String>,
    /// The values that the last run used. They are needed because a drained table has no row with the pending value.
    last_run_values: StatusValues,
}

impl StatusEvidence {
    /// Returns the values to use, with a question for each that is unclear, guessed or not allowed.
    fn choose_values(&self, configured: &StatusValues) -> (StatusValues, Vec<Question>) {
        let mut questions = Vec::new();
        let mut pending = configured
            .pending
            .clone()
            .or_else(|| self.recognize_value(PENDING_WORDS, &self.last_run_values.pending, &None));
        if pending.is_none() {
            pending = self.guess_pending_value();
            questions.push(self.ask_for_value("pending", pending.as_deref()));
        }
        let recognize = || self.recognize_value(PUBLISHED_WORDS, &self.last_run_values.published, &pending);
        let mut published =
            configured.published.clone().or_else(recognize).filter(|value| Some(value) != pending.as_ref());
        if published.is_none() {
            published = self.derive_published_value(pending.as_deref());
            questions.push(match &published {
                Some(value) => {
                    let message = format!("nothing shows which value of {} means published", self.column_label);
                    let hint = "Set status.published to the value that the application expects";
                    Question::new(Impact::Misread, "guessed_status_value", message, hint)
                        .with_guess("status.published", value)
                }
                None => {
                    let is_sent = |value: &&String| {
                        Some(*value) != pending.as_ref() && !self.sampled_unsent_values.contains(*value)
                    };
                    self.ask_for_value(
                        "published",
                        get_single_value(self.sampled_values.iter().filter(is_sent)).as_deref(),
                    )
                }
            });
        }
        let recognize = || self.recognize_value(HELD_WORDS, &self.last_run_values.held, &pending);
        let held = configured.held.clone().or_else(recognize).or_else(|| published.clone());
        if held.is_some() && held == pending {
            questions.push(self.ask_for_value("held", published.as_deref()));
        }
        let mut values = StatusValues { pending, published, held };
        let checks = [
            ("pending", &configured.pending, &self.last_run_values.pending, &mut values.pending),
            ("published", &configured.published, &self.last_run_values.published, &mut values.published),
            ("held", &configured.held, &self.last_run_values.held, &mut values.held),
        ];
        for (state, configured_value, last_run_value, value) in checks {
            let Some(mut question) =
                configured_value.as_deref().and_then(|value| self.check_configured_value(state, value))
            else {
                continue;
            };
            if configured_value == last_run_value {
                question.impact = Impact::Misread;
            } else {
                // An enum type would reject any query that has this value.
                *value = None;
            }
            questions.push(question);
        }
        (values, questions)
    }

    fn get_known_values(&self) -> BTreeSet<&String> {
        let StatusValues { pending, published, held } = &self.last_run_values;
        let single_values = [&self.default, pending, published, held].into_iter().flatten();
        self.allowed_values.iter().chain(&self.sampled_values).chain(single_values).collect()
    }

    /// Returns the known value that is among `words`. Of several, it takes the one that the last run used.
    fn recognize_value(
        &self,
        words: &str,
        last_run_value: &Option<String>,
        excluded: &Option<String>,
    ) -> Option<String> {
        let is_match =
            |value: &&String| contains_word(words, &normalize_name(value)) && Some(*value) != excluded.as_ref();
        let only_match = get_single_value(self.get_known_values().into_iter().filter(is_match));
        only_match.or_else(|| last_run_value.as_ref().filter(is_match).cloned())
    }

    fn guess_pending_value(&self) -> Option<String> {
        let is_not_failure = |value: &&String| !contains_word(HELD_WORDS, &normalize_name(value));
        let is_not_final =
            |value: &&String| is_not_failure(value) && !contains_word(PUBLISHED_WORDS, &normalize_name(value));
        self.default
            .clone()
            .or_else(|| get_single_value(self.sampled_unsent_values.iter().filter(is_not_failure)))
            .or_else(|| get_single_value(self.get_known_values().into_iter().filter(is_not_final)))
    }

    /// Derives `SENT` from `sent_at`, beside `PENDING` in a column that takes any value.
    fn derive_published_value(&self, pending: Option<&str>) -> Option<String> {
        let pending =
            pending.filter(|pending| normalize_name(pending) == "pending" && self.allowed_values.is_empty())?;
        if self.get_known_values().iter().any(|value| contains_word(PUBLISHED_WORDS, &normalize_name(value))) {
            return None;
        }
        let time_column = self.time_column.as_deref()?;
        let word = PUBLISHED_WORDS.split(' ').find(|word| time_column.starts_with(word))?;
        Some(if pending.contains(char::is_lowercase) { word.to_owned() } else { word.to_uppercase() })
    }

    fn ask_for_value(&self, state: &str, guess: Option<&str>) -> Question {
        let mut message = format!("it is not clear which value of {} means {state}", self.column_label);
        let known_values: Vec<String> = self.get_known_values().iter().map(|value| format!("{value:?}")).collect();
        if !known_values.is_empty() {
            message += &format!(" (it has {})", known_values.join(", "));
        }
        let setting = format!("status.{state}");
        Question::new(Impact::Unreadable, "ambiguous_status_value", message, format!("Set {setting}"))
            .with_guess(setting, guess.unwrap_or_default())
    }

    /// Returns a question if the column cannot have the value that `status.{state}` gives.
    fn check_configured_value(&self, state: &str, value: &str) -> Option<Question> {
        let is_equal = |known: &String| known == value || (self.ignores_case && known.eq_ignore_ascii_case(value));
        if self.allowed_values.iter().chain(&self.sampled_values).any(is_equal) {
            return None;
        }
        // Catalogs escape quotes and non-ASCII text, so such a value may be allowed although it was not found.
        let is_rejected = self.is_enumeration && value.is_ascii() && !value.contains(['\'', '\\']);
        let setting = format!("status.{state}");
        let hint = if is_rejected {
            let quoted_values: Vec<String> = self.allowed_values.iter().map(|value| format!("{value:?}")).collect();
            format!("Set {setting} to one of {}", quoted_values.join(", "))
        } else if value.contains(',') {
            format!("Set {setting} to one value, not a list")
        } else {
            return None;
        };
        let message = format!("{setting} is {value:?}, which is not a value of {}", self.column_label);
        Some(Question::new(Impact::Unreadable, "invalid_status_value", message, hint).with_setting(setting))
    }
}

/// Returns the value if there is exactly one.
fn get_single_value<'a>(mut values: impl Iterator<Item = &'a String>) -> Option<String> {
    values.next().filter(|_| values.next().is_none()).cloned()
}

/// Whether `constraint` is an enum's labels, or a check that only lists the values of the column.
fn is_enumeration(column_name: &str, constraint: &str) -> bool {
    let text = constraint.to_lowercase();
    if text.starts_with("enum(") || text.starts_with('\'') {
        return true;
    }
    let is_punctuation = |character: char| character.is_whitespace() || "`\"()".contains(character);
    let compact = text.replace("::text", "").replace(is_punctuation, "");
    let has_list = ["in", "=any"].iter().any(|operator| {
        let comparison = format!("{}{operator}", column_name.to_lowercase());
        compact.starts_with(&comparison) || compact.contains(&format!("check{comparison}"))
    });
    has_list && text.contains('\'') && !text.contains(" or ")
}

fn parse_quoted_values(text: &str) -> BTreeSet<String> {
    text.split('\'')
        .skip(1)
        .step_by(2)
        .map(|value| value.trim_end_matches('\\'))
        .filter(|value| !value.is_empty())
        .map(str::to_owned)
        .collect()
}

/// Parses a column default, which a catalog returns quoted and cast, quoted, or unquoted.
fn parse_default_value(text: &str) -> Option<String> {
    parse_quoted_values(text).pop_first().or_else(|| (!text.starts_with("NULL")).then(|| text.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the three values, and the setting of each question.
    fn choose_values(evidence: StatusEvidence) -> (String, Vec<String>) {
        let (StatusValues { pending, published, held }, questions) = evidence.choose_values(&StatusValues::default());
        let values = [pending, published, held].map(|value| value.unwrap_or("?".into()));
        (values.join(" "), questions.into_iter().filter_map(|question| question.setting).collect())
    }

    #[test]
    fn constrained_column_gets_only_values_that_it_allows() {
        let allowed_values = parse_quoted_values("enum('NEW','PUBLISHED')");
        assert_eq!(
            choose_values(StatusEvidence { allowed_values, ..StatusEvidence::default() }),
            ("NEW PUBLISHED PUBLISHED".into(), vec![])
        );
    }

    #[test]
    fn published_value_without_evidence_raises_question() {
        let default = parse_default_value("'pending'::character varying");
        let evidence = StatusEvidence {
            default: default.clone(),
            time_column: Some("sentat".into()),
            ..StatusEvidence::default()
        };
        assert_eq!(choose_values(evidence), ("pending sent sent".into(), vec!["status.published".into()]));
        let evidence = StatusEvidence { default, ..StatusEvidence::default() };
        assert_eq!(choose_values(evidence), ("pending ? ?".into(), vec!["status.published".into()]));
    }

    #[test]
    fn ambiguous_pending_value_is_resolved_only_by_last_run() {
        let sampled_values = parse_quoted_values("'NEW' 'READY' 'SENT'");
        assert_eq!(
            choose_values(StatusEvidence { sampled_values: sampled_values.clone(), ..StatusEvidence::default() }).1,
            ["status.pending"]
        );
        let last_run_values =
            StatusValues { pending: Some("READY".into()), published: None, held: Some("FAILED".into()) };
        let evidence = StatusEvidence { sampled_values, last_run_values, ..StatusEvidence::default() };
        assert_eq!(choose_values(evidence), ("READY SENT FAILED".into(), vec![]));
    }

    #[test]
    fn only_a_list_of_values_is_an_enumeration() {
        for constraint in [
            "CHECK (status <> 'x'::text)",
            "(`status` not in (_utf8mb4\\'x\\'))",
            "CHECK (payment_status IN ('A')), status text)",
            "CHECK (status IN ('A') OR status LIKE 'B%')",
            "CHECK ((status = ANY (ARRAY[0, 1])))",
        ] {
            assert!(!is_enumeration("status", constraint), "{constraint}");
        }
    }
}
