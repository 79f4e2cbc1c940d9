//! The settings that select an outbox and determine how its rows are read.

mod changes;
pub mod debezium;
mod tuning;

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

pub use changes::ChangeSettings;
use debezium::DebeziumConfig;
use jiff::fmt::temporal::DateTimeParser;
use jiff::tz::{Offset, TimeZone};
use outboxd_core::{Field, Routes, Template};
pub use tuning::Tuning;

use crate::Address;

/// The prefix of the pipeline id of captured tables.
pub(crate) const CHANGES_PREFIX: &str = "changes:";

/// The settings of one outbox.
#[derive(Clone, Debug)]
pub struct Config {
    /// The database's URL.
    pub database: Address,
    /// The name of the outbox table.
    pub table: TableName,
    /// The template of each event's topic. Required for a table that `init` did not create.
    pub topic: Option<Template>,
    /// The routing rules, which take precedence over `topic`.
    pub routes: Routes,
    /// The format of messages.
    pub format: Format,
    /// The `source` attribute of CloudEvents. The default is derived from the outbox's name.
    pub source: Option<String>,
    /// The outbox's name, which is part of `dedup_id`. The default is the database, schema and table.
    pub name: Option<String>,
    /// The capture mode. The default is the last relay's mode, and polling for a first run.
    pub capture: Option<Capture>,
    /// What happens to a published row. The default depends on the table's columns, and is never to delete.
    pub after_publish: Option<AfterPublish>,
    /// Column names by role, for names that are not recognised. An empty name means that the table has no such column.
    pub columns: BTreeMap<ColumnRole, String>,
    /// Columns that are excluded from recognition by name, and that cause no error.
    pub ignore_columns: Vec<String>,
    /// The values of the status column.
    pub status: StatusValues,
    /// How a numeric text payload is interpreted.
    pub text_payload: Option<TextPayload>,
    /// The time zone of an existing table's timestamp columns that have none. The default is the URL's, or else UTC.
    pub time_zone: Option<TimeZone>,
    /// The settings for [`Format::Debezium`], and for the values in change events.
    pub debezium: DebeziumConfig,
    /// Present if the events are the changes of ordinary tables, and there is no outbox.
    pub changes: Option<ChangeSettings>,
    /// The replication slot for [`Start::Slot`].
    pub adopted: Option<AdoptedSlot>,
    /// The order that polling must guarantee.
    pub ordering: Ordering,
    /// The maximum bytes of payload and headers in one event. A larger event is held. The default is
    /// [`Config::DEFAULT_MAX_EVENT_BYTES`].
    pub max_event_size: Option<usize>,
    /// The timeouts, intervals and thresholds that rarely need changing.
    pub tuning: Tuning,
}

/// The order that polling must guarantee for the events of one key.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Ordering {
    /// A first run is refused if the table has no reliable order.
    #[default]
    Strict,
    /// The order of the order column, which is commit order only if writers lock the key.
    BestEffort,
}

/// A replication slot that another program created. outboxd reads and advances it, and never drops it.
#[derive(Clone, Debug, serde::Deserialize, serde::Serialize)]
pub struct AdoptedSlot {
    /// The slot's name.
    #[serde(rename = "name")]
    pub name: String,
    /// The publication's name. The default is Debezium's, or outboxd's for a slot that outboxd created.
    #[serde(rename = "publication")]
    pub publication: Option<String>,
}

/// How committed events are found.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Capture {
    /// By querying the table.
    Poll,
    /// From the database's log.
    Cdc,
}

/// The format of published messages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// The payload as it is stored.
    Plain,
    /// The payload with CloudEvents attributes.
    CloudEvents,
    /// The output of Debezium's outbox router.
    Debezium,
}

/// Where the first run begins, on a table that records no progress.
#[derive(Clone, Debug, PartialEq)]
pub enum Start {
    /// With the rows that the table already has.
    Beginning,
    /// With the next commit.
    Now,
    /// Where the last reader of [`Config::adopted`] stopped.
    Slot,
    /// After these GTIDs.
    Gtids(String),
    /// At this offset of this file of the binlog.
    Binlog(String, u64),
}

/// What the relay does with a row after its event is published.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AfterPublish {
    /// Leave the row unchanged.
    Keep,
    /// Set the row's flag, status or sent time.
    Mark,
    /// Delete the row.
    Delete,
}

/// How a text payload that is a number is interpreted.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize, serde::Serialize)]
pub enum TextPayload {
    /// The text is the payload.
    #[serde(rename = "literal")]
    Literal,
    /// The text is the id of a PostgreSQL large object, which contains the payload.
    #[serde(rename = "large-object")]
    LargeObject,
}

/// The values of a status column, for values that are not recognised.
#[derive(Clone, Debug, Default, serde::Deserialize, serde::Serialize)]
pub struct StatusValues {
    /// The status of a pending row.
    #[serde(rename = "pending")]
    pub pending: Option<String>,
    /// The status of a published row.
    #[serde(rename = "published")]
    pub published: Option<String>,
    /// The status of a row whose event is held.
    #[serde(rename = "held")]
    pub held: Option<String>,
}

/// The purpose of an outbox column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ColumnRole {
    /// The row id.
    Id,
    /// The event id.
    EventId,
    /// The aggregate type, which is part of the key.
    AggregateType,
    /// The aggregate id, which is part of the key.
    AggregateId,
    /// The event type.
    Type,
    /// The destination that the writer chose for the event.
    Destination,
    /// The time at which the event was created.
    OccurredAt,
    /// The headers.
    Headers,
    /// The payload.
    Payload,
    /// A binary payload, which is used if the payload column is NULL.
    PayloadBytes,
    /// The flag or status that shows whether the row is published.
    Status,
    /// The time at which the row was published.
    PublishedAt,
    /// The number of delivery attempts.
    Attempts,
    /// The column that orders the rows.
    Order,
}

/// A table's name as the user wrote it.
#[derive(Clone, Debug, PartialEq)]
pub struct TableName {
    /// The schema, if the name is qualified.
    pub schema: Option<Identifier>,
    /// The unqualified name.
    pub table: Identifier,
}

/// One part of a [`TableName`].
#[derive(Clone, Debug, PartialEq)]
pub struct Identifier {
    /// The name, without quotes.
    pub text: String,
    /// Whether the name was quoted. An unquoted name matches in any letter case.
    pub is_quoted: bool,
}

impl Config {
    /// Keeps the relay under 512 MiB, although an event exists in several copies on its way to the broker.
    pub const DEFAULT_MAX_EVENT_BYTES: usize = 32 << 20;

    /// Creates the default settings for the table `outbox` in `database`.
    pub fn new(database: Address) -> Self {
        Self {
            database,
            table: TableName { schema: None, table: Identifier { text: "outbox".into(), is_quoted: false } },
            topic: None,
            routes: Routes::default(),
            format: Format::Plain,
            source: None,
            name: None,
            capture: None,
            after_publish: None,
            columns: BTreeMap::new(),
            ignore_columns: Vec::new(),
            status: StatusValues::default(),
            text_payload: None,
            time_zone: None,
            debezium: DebeziumConfig::default(),
            changes: None,
            adopted: None,
            ordering: Ordering::default(),
            max_event_size: None,
            tuning: Tuning::default(),
        }
    }

    /// Returns `max_event_size`, or its default.
    pub fn get_max_event_bytes(&self) -> usize {
        self.max_event_size.unwrap_or(Self::DEFAULT_MAX_EVENT_BYTES)
    }

    /// Publishes the changes of `changes.tables`. The state is stored under a name that no outbox has.
    pub fn with_changes(self, changes: ChangeSettings) -> Self {
        let table = TableName {
            schema: None,
            table: Identifier { text: format!("{CHANGES_PREFIX}{}", changes.name), is_quoted: true },
        };
        Self {
            table,
            capture: Some(Capture::Cdc),
            after_publish: Some(AfterPublish::Keep),
            changes: Some(changes),
            ..self
        }
    }

    /// Returns `table`, qualified as by [`Self::qualify_table_name`].
    pub(crate) fn get_qualified_table(&self) -> TableName {
        self.qualify_table_name(&self.table)
    }

    /// Returns `name`, with the schema that the URL selects if `name` has none.
    pub(crate) fn qualify_table_name(&self, name: &TableName) -> TableName {
        let first_url_schema = self.database.get_parameter(&["currentschema"]).and_then(|list| list.split(',').next());
        let url_schema =
            first_url_schema.and_then(|name| Identifier::parse_prefix(name.trim())).map(|(schema, _)| schema);
        TableName { schema: name.schema.clone().or(url_schema), table: name.table.clone() }
    }
}

impl ColumnRole {
    /// Every role with its name, in declaration order.
    pub const ALL: [(Self, &str); 14] = [
        (Self::Id, "id"),
        (Self::EventId, "event_id"),
        (Self::AggregateType, "aggregate_type"),
        (Self::AggregateId, "aggregate_id"),
        (Self::Type, "type"),
        (Self::Destination, "destination"),
        (Self::OccurredAt, "occurred_at"),
        (Self::Headers, "headers"),
        (Self::Payload, "payload"),
        (Self::PayloadBytes, "payload_bytes"),
        (Self::Status, "status"),
        (Self::PublishedAt, "published_at"),
        (Self::Attempts, "attempts"),
        (Self::Order, "order"),
    ];

    /// Returns the role's name, such as `event_id`.
    pub fn as_str(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    /// Returns the name of the role's setting, such as `columns.event_id`.
    pub fn get_setting_name(self) -> String {
        format!("columns.{}", self.as_str())
    }
}

impl From<&Field> for ColumnRole {
    /// Returns the role of the column that supplies the value of `field`.
    fn from(field: &Field) -> Self {
        match field {
            Field::Id => Self::Id,
            Field::EventId => Self::EventId,
            Field::AggregateType => Self::AggregateType,
            Field::AggregateId => Self::AggregateId,
            Field::Type => Self::Type,
            Field::Destination => Self::Destination,
            Field::OccurredAt => Self::OccurredAt,
            Field::Header(_) => Self::Headers,
        }
    }
}

impl FromStr for TableName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let build_error = || format!("{text:?} is not a table's name");
        let (first, rest) = Identifier::parse_prefix(text.trim()).ok_or_else(build_error)?;
        if rest.is_empty() {
            return Ok(Self { schema: None, table: first });
        }
        match rest.strip_prefix('.').and_then(Identifier::parse_prefix) {
            Some((table, "")) => Ok(Self { schema: Some(first), table }),
            _ => Err(build_error()),
        }
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(schema) = &self.schema {
            write!(formatter, "{}.", schema.text)?;
        }
        formatter.write_str(&self.table.text)
    }
}

impl Identifier {
    /// Parses the identifier at the start of `text`, and also returns the remaining text.
    fn parse_prefix(text: &str) -> Option<(Self, &str)> {
        let (name, rest, is_quoted) = match text.chars().next()? {
            quote @ ('"' | '`') => {
                let end = text.find(&format!("{quote}.")).filter(|end| *end > 0).unwrap_or(text.len() - 1);
                let name = text.get(1..=end)?.strip_suffix(quote)?;
                (name.replace(&format!("{quote}{quote}"), &quote.to_string()), &text[end + 1..], true)
            }
            _ => {
                let (name, rest) = text.split_at(text.find('.').unwrap_or(text.len()));
                (name.to_owned(), rest, false)
            }
        };
        (!name.is_empty()).then_some((Self { text: name, is_quoted }, rest))
    }
}

/// Parses a time zone name such as `Asia/Seoul`, or an offset such as `+09:00` or `GMT+9`.
pub fn parse_time_zone(name: &str) -> Result<TimeZone, String> {
    let offset = name.trim_start_matches("GMT").trim_start_matches("UTC");
    let whole_hours = offset.parse().ok().and_then(|hours| Offset::from_hours(hours).ok()).map(TimeZone::fixed);
    let zone =
        whole_hours.or_else(|| DateTimeParser::new().parse_time_zone(offset).ok()).or_else(|| TimeZone::get(name).ok());
    zone.ok_or_else(|| format!("{name:?} is not a time zone such as Asia/Seoul or +09:00"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn table_names_may_be_qualified_and_quoted() {
        let parse_parts =
            |text: &str| text.parse().map(|name: TableName| (name.schema.map(|schema| schema.text), name.table.text));
        assert_eq!(parse_parts("outbox"), Ok((None, "outbox".into())));
        assert_eq!(parse_parts(r#"app."Out.box""#), Ok((Some("app".into()), "Out.box".into())));
        assert_eq!(parse_parts("`my app`.`a``b`"), Ok((Some("my app".into()), "a`b".into())));
        for text in ["", "a.b.c", "\"open", "a.", "\"", "\"주"] {
            assert!(parse_parts(text).is_err(), "{text}");
        }
    }

    #[test]
    fn each_role_has_its_own_name() {
        assert!(ColumnRole::ALL.iter().all(|(role, name)| role.as_str() == *name));
        let distinct_names: std::collections::BTreeSet<&str> = ColumnRole::ALL.iter().map(|(_, name)| *name).collect();
        assert_eq!(distinct_names.len(), ColumnRole::ALL.len());
    }

    #[test]
    fn template_field_converts_to_role_of_same_name() {
        let text = "{id}{event_id}{aggregate_type}{aggregate_id}{type}{destination}{occurred_at}{headers.tenant}";
        let template: Template = text.parse().unwrap();
        for field in template.list_fields() {
            assert_eq!(ColumnRole::from(field).as_str(), field.to_string().trim_end_matches(".tenant"));
        }
    }
}
