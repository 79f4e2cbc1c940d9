//! Assigns a [`ColumnRole`] to the columns of an outbox table.

use std::collections::BTreeMap;
use std::fmt;

use outboxd_core::Error;

use super::column_names::is_candidate;
use super::question::{Impact, Question};
use super::status_values::ResolvedStatusValues;
use crate::catalog::{Column, Table};
use crate::names::normalize_name;
use crate::sql::{ColumnType, Session};
use crate::{ColumnRole, Config, Format, Result};

/// The column for each role, and the values of the status column.
#[derive(Clone)]
pub struct Mapping {
    columns: BTreeMap<ColumnRole, Column>,
    /// The columns whose text each event carries: those that the message format uses, and a creation time that has no
    /// time type.
    pub extra_columns: Vec<Column>,
    /// The columns that have no role and are not in `ignore_columns`.
    unmapped_columns: Vec<Column>,
    /// The values of the status column, if rows record their progress in one.
    pub status_values: Option<ResolvedStatusValues>,
}

impl Mapping {
    /// Assigns the roles by settings and by names, and returns a question for each role that stays unclear. Such a
    /// role gets the proposed column, so that the questions which depend on it can be asked in the same run.
    pub fn from_names(table: &Table, columns: &[Column], config: &Config) -> Result<(Self, Vec<Question>)> {
        let is_ignored = |column: &Column| {
            config.ignore_columns.iter().any(|name| normalize_name(name) == normalize_name(&column.name))
        };
        let unmapped_columns = columns.iter().filter(|column| !is_ignored(column)).cloned().collect();
        let mut mapping =
            Self { columns: BTreeMap::new(), extra_columns: Vec::new(), unmapped_columns, status_values: None };
        let mut questions = Vec::new();
        for (role, name) in config.columns.iter().filter(|(_, name)| !name.is_empty()) {
            let setting = role.get_setting_name();
            match find_column(table, columns, name, &setting) {
                Ok(Some(column)) => mapping.assign_role(*role, column),
                Ok(None) => {
                    questions.push(Question::from_error(build_missing_column_error(table, columns, name, &setting))?)
                }
                Err(error) => questions.push(Question::from_error(error)?),
            }
        }
        let unnamed_columns = mapping.unmapped_columns.clone();
        for (role, _) in ColumnRole::ALL.into_iter().filter(|(role, _)| !config.columns.contains_key(role)) {
            let matching_columns: Vec<&Column> =
                unnamed_columns.iter().filter(|column| is_recognized(role, column)).collect();
            let Some(first) = matching_columns.first().copied() else { continue };
            if let Err(error) = require_at_most_one(table, role.as_str(), &role.get_setting_name(), matching_columns) {
                questions.push(Question::from_error(error)?.with_guess(role.get_setting_name(), &first.name));
            }
            mapping.assign_role(role, first.clone());
        }
        match find_primary_key(table, columns, mapping.get(ColumnRole::Id)) {
            Ok(key) => mapping.assign_role(ColumnRole::Id, key),
            Err(error) => {
                let Some(key) = columns.iter().find(|column| column.is_primary_key) else { return Err(error) };
                questions.push(Question::from_error(error)?.with_guess(ColumnRole::Id.get_setting_name(), &key.name));
                mapping.assign_role(ColumnRole::Id, key.clone());
            }
        }
        let has_type_header = config.format != Format::Debezium;
        for role in [ColumnRole::Payload, ColumnRole::AggregateId]
            .into_iter()
            .chain(has_type_header.then_some(ColumnRole::Type))
        {
            if mapping.get(role).is_none() && !config.columns.contains_key(&role) {
                questions.push(mapping.ask_for_required_role(table, role));
            }
        }
        Ok((mapping, questions))
    }

    fn ask_for_required_role(&mut self, table: &Table, role: ColumnRole) -> Question {
        let message = format!("no column of {table} is recognised as the {}", role.as_str());
        let hint = match join_column_names(&self.unmapped_columns).as_str() {
            "" => "Name its column, or give \"\" if the table has none".to_owned(),
            names => format!("Name one of {names}, or give \"\" if the table has none"),
        };
        let question = Question::new(Impact::Unreadable, "unmapped_role", message, hint);
        let candidates = self.find_unused_columns(|column| is_candidate(role, column));
        let Some(first) = candidates.first() else { return question.with_guess(role.get_setting_name(), "") };
        self.assign_role(role, first.clone());
        question.with_proposal(role.get_setting_name(), &first.name, candidates.len() > 1)
    }

    /// Maps `role` to `column`, which then no longer counts as unused.
    pub fn assign_role(&mut self, role: ColumnRole, column: Column) {
        self.unmapped_columns.retain(|unmapped| unmapped.name != column.name);
        self.columns.insert(role, column);
    }

    /// Returns the columns that match `predicate`, and that have no role and are not in `ignore_columns`.
    pub fn find_unused_columns(&self, predicate: impl Fn(&Column) -> bool) -> Vec<Column> {
        self.unmapped_columns.iter().filter(|column| predicate(column)).cloned().collect()
    }

    /// Returns the sent time, unless it is `NOT NULL` and so cannot show that a row is pending.
    pub fn get_sent_time(&self) -> Option<&Column> {
        self.get(ColumnRole::PublishedAt).filter(|column| column.is_nullable)
    }

    /// Returns the column for `role`, if there is one.
    pub fn get(&self, role: ColumnRole) -> Option<&Column> {
        self.columns.get(&role)
    }

    /// Returns the primary key column that identifies a row.
    pub fn get_id_column(&self) -> &Column {
        &self.columns[&ColumnRole::Id]
    }
}

impl fmt::Display for Mapping {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |(role, column): (&ColumnRole, &Column)| match column.name == role.as_str() {
            true => column.name.clone(),
            false => format!("{} as {}", column.name, role.as_str()),
        };
        formatter.write_str(&self.columns.iter().map(describe).collect::<Vec<_>>().join(", "))
    }
}

/// Whether the table has every column that `init` creates on all databases.
pub fn has_standard_columns(columns: &[Column]) -> bool {
    use ColumnRole::*;
    let standard_roles = [Id, EventId, AggregateType, AggregateId, Type, OccurredAt, Headers, Payload, PayloadBytes];
    standard_roles.iter().all(|role| columns.iter().any(|column| column.name == role.as_str()))
}

fn is_recognized(role: ColumnRole, column: &Column) -> bool {
    let name = normalize_name(&column.name);
    let is_any_of = |names: &str| names.split(' ').any(|known| known == name);
    let is_time = matches!(column.column_type, ColumnType::ZonedTimestamp | ColumnType::LocalTimestamp);
    const FLAG_COLUMN_NAMES: &str = "published processed sent dispatched delivered ispublished isprocessed issent";
    match role {
        ColumnRole::Id => false,
        // A primary key with such a name already has the role `Id`.
        ColumnRole::EventId => is_any_of("eventid eventuuid messageid") && !column.is_primary_key,
        ColumnRole::AggregateType => is_any_of("aggregatetype aggregatename"),
        ColumnRole::AggregateId => is_any_of("aggregateid aggregatekey"),
        ColumnRole::Type => is_any_of("type eventtype eventname messagetype"),
        ColumnRole::Destination => is_any_of("destination topic"),
        ColumnRole::OccurredAt => is_any_of(
            "occurredat occurredon createdat createdon createddate createdtime creationtime created timestamp",
        ),
        ColumnRole::Headers => is_any_of("headers"),
        ColumnRole::Payload => is_any_of("payload eventpayload"),
        ColumnRole::PayloadBytes => is_any_of("payloadbytes"),
        ColumnRole::Status => is_any_of("status state eventstatus") || (is_any_of(FLAG_COLUMN_NAMES) && !is_time),
        ColumnRole::PublishedAt => {
            let names = "publishedat processedat sentat dispatchedat deliveredat publishedon processedon senton";
            is_any_of(names) || (is_any_of(FLAG_COLUMN_NAMES) && is_time)
        }
        ColumnRole::Attempts => {
            is_any_of("attempts attemptcount retries retrycount")
                && matches!(column.column_type, ColumnType::Integer(_))
        }
        ColumnRole::Order => column.is_auto_increment && !column.is_primary_key,
    }
}

fn find_primary_key(table: &Table, columns: &[Column], configured_column: Option<&Column>) -> Result<Column> {
    let key: Vec<&Column> = columns.iter().filter(|column| column.is_primary_key).collect();
    match (configured_column, key.as_slice()) {
        (None, [key_column]) => Ok((*key_column).clone()),
        (Some(configured_column), _) if configured_column.is_primary_key => Ok(configured_column.clone()),
        (_, []) => Err(Error::needs_operator(
            "missing_primary_key",
            format!("{table} has no primary key, so its rows cannot be identified"),
            "Add a primary key",
        )),
        // A partitioned table's key has to include the partitioning column beside the id.
        (None, _)
            if let Some(id) =
                key.iter().find(|column| column.is_auto_increment || column.column_type == ColumnType::Uuid)
                && normalize_name(&id.name) == "id" =>
        {
            Ok((*id).clone())
        }
        _ => Err(Error::invalid_config(
            ColumnRole::Id.get_setting_name(),
            format!("the primary key of {table} is {}", join_column_names(key)),
            "Name the column of that key which is unique by itself",
        )
        .with_code("ambiguous_primary_key")),
    }
}

/// Finds the column `name` exactly, or else ignoring case and underscores. Several matches are an error for `setting`.
pub fn find_column(table: &Table, columns: &[Column], name: &str, setting: &str) -> Result<Option<Column>> {
    let exact_matches: Vec<&Column> = columns.iter().filter(|column| column.name == name).collect();
    let find_similar =
        || columns.iter().filter(|column| normalize_name(&column.name) == normalize_name(name)).collect();
    require_at_most_one(table, name, setting, if exact_matches.is_empty() { find_similar() } else { exact_matches })
}

/// Returns the error for a `setting` that names a column which `table` does not have.
pub fn build_missing_column_error(table: &Table, columns: &[Column], name: &str, setting: &str) -> Error {
    let hint = format!("Name one of its columns: {}", join_column_names(columns));
    Error::invalid_config(setting, format!("{table} has no column {name}"), hint).with_code("column_not_found")
}

fn require_at_most_one(
    table: &Table,
    subject: &str,
    setting: &str,
    matching_columns: Vec<&Column>,
) -> Result<Option<Column>> {
    if matching_columns.len() > 1 {
        let message = format!("the {subject} of {table} could be any of {}", join_column_names(matching_columns));
        return Err(Error::invalid_config(setting, message, format!("Set {setting} to one of these columns"))
            .with_code("ambiguous_column"));
    }
    Ok(matching_columns.first().copied().cloned())
}

/// Returns the names of `columns`, separated by commas.
pub fn join_column_names<'a>(columns: impl IntoIterator<Item = &'a Column>) -> String {
    columns.into_iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ")
}

impl Table {
    /// Reads the table's columns, and returns whether they include all that `init` creates on every database.
    pub async fn has_standard_columns(&self, session: &mut Session) -> Result<bool> {
        Ok(has_standard_columns(&self.read_columns(session).await?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::outbox::test_fixtures::{build_column, build_config, build_table};

    fn build_columns(names: &'static str) -> Vec<Column> {
        names.split(' ').map(|name| build_column(name, ColumnType::Text)).collect()
    }

    #[test]
    fn roles_are_recognized_in_any_naming_convention() {
        let columns = build_columns("id AggregateId EVENT_TYPE payload tenant");
        let (mapping, questions) = Mapping::from_names(&build_table(), &columns, &build_config()).unwrap();
        assert!(questions.is_empty(), "{questions:?}");
        assert_eq!(mapping.get(ColumnRole::AggregateId).unwrap().name, "AggregateId");
        assert_eq!(mapping.get(ColumnRole::Type).unwrap().name, "EVENT_TYPE");
        assert_eq!(join_column_names(&mapping.find_unused_columns(|_| true)), "tenant");
    }

    #[test]
    fn each_unclear_role_raises_question_with_code_and_setting() {
        let mut config = build_config();
        config.columns.insert(ColumnRole::Headers, "metadata".into());
        let columns = build_columns("id aggregate_id type event_type body");
        let (_, questions) = Mapping::from_names(&build_table(), &columns, &config).unwrap();
        assert_eq!(
            questions.iter().map(|question| (question.code, question.setting.as_deref().unwrap())).collect::<Vec<_>>(),
            [
                ("column_not_found", "columns.headers"),
                ("ambiguous_column", "columns.type"),
                ("unmapped_role", "columns.payload")
            ]
        );
    }

    #[test]
    fn table_without_primary_key_is_an_error() {
        let result = Mapping::from_names(&build_table(), &build_columns("type payload"), &build_config());
        assert_eq!(result.err().map(|error| error.code()), Some("missing_primary_key"));
    }

    #[test]
    fn exact_column_name_takes_precedence_over_similar_names() {
        let columns = build_columns("sent_at SentAt payload");
        let find_name = |name| {
            let result = find_column(&build_table(), &columns, name, "setting");
            result.map(|column| column.map(|column| column.name)).map_err(|error| error.code())
        };
        assert_eq!(find_name("SentAt"), Ok(Some("SentAt".into())));
        assert_eq!(find_name("PAYLOAD"), Ok(Some("payload".into())));
        assert_eq!(find_name("SENT_AT"), Err("ambiguous_column"));
        assert_eq!(find_name("status"), Ok(None));
    }
}
