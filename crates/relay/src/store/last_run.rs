//! The settings with which the last leader read the table, stored in `outboxd_state.last_run`. Commands reuse them,
//! because detecting them again could misread a pending row as published.

use std::collections::BTreeMap;

use jiff::fmt::temporal::DateTimePrinter;
use outboxd_core::Error;
use serde::{Deserialize, Serialize};

use super::{RecordedDestination, RecordedTable};
use crate::outbox::Outbox;
use crate::pipeline::Pipeline;
use crate::{AfterPublish, ColumnRole, Config, Format, Result, StatusValues, TextPayload, parse_time_zone};

/// The value of `outboxd_state.last_run`.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct LastRun {
    /// The configured column names, by role.
    #[serde(rename = "columns")]
    columns: BTreeMap<String, String>,
    #[serde(rename = "ignore_columns")]
    ignore_columns: Vec<String>,
    /// The values of the status column.
    #[serde(rename = "status")]
    pub status: StatusValues,
    #[serde(rename = "deletes")]
    deletes_rows: bool,
    #[serde(rename = "time_zone")]
    time_zone: Option<String>,
    #[serde(rename = "text_payload")]
    text_payload: Option<TextPayload>,
    #[serde(rename = "max_event_size")]
    max_event_size: Option<usize>,
    /// The condition for a row that is marked as published.
    #[serde(rename = "published")]
    published_condition: Option<String>,
    /// The names of the configured settings that affect the content or routing of messages.
    #[serde(rename = "message_settings")]
    message_settings: Vec<String>,
    /// The identity of the outbox table.
    #[serde(rename = "table")]
    pub table: Option<RecordedTable>,
    /// The recorded destination, or `None` until a relay has run with a broker.
    #[serde(rename = "destination")]
    pub destination: Option<RecordedDestination>,
}

impl LastRun {
    /// Parses the stored JSON. Returns the default if `json` is `None` or invalid.
    pub fn parse(json: Option<&str>) -> Self {
        json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    /// Records the settings of a relay that runs with `config`.
    pub fn new(config: &Config, pipeline: &Pipeline, destination: Option<RecordedDestination>) -> Self {
        // The lease fills in the id, which it reads together with the state.
        let table = RecordedTable {
            name: pipeline.table.name.clone(),
            original_schema: pipeline.table.original_schema.clone(),
            id: None,
            columns_hash: pipeline.definition.columns_hash.clone(),
        };
        let progress = pipeline.get_progress();
        Self {
            table: Some(table),
            destination,
            columns: config.columns.iter().map(|(role, column)| (role.as_str().into(), column.clone())).collect(),
            ignore_columns: config.ignore_columns.clone(),
            status: progress.and_then(|progress| progress.get_status_values()).unwrap_or(&config.status).clone(),
            deletes_rows: pipeline.deletes_rows(),
            time_zone: config.time_zone.as_ref().and_then(|zone| DateTimePrinter::new().time_zone_to_string(zone).ok()),
            text_payload: config.text_payload,
            max_event_size: config.max_event_size,
            published_condition: Some(
                progress
                    .map_or_else(|| "FALSE".to_owned(), |progress| progress.build_published_condition().to_string()),
            ),
            message_settings: list_message_settings(config).map(String::from).collect(),
        }
    }

    /// Whether a relay has ever taken the lease.
    pub fn has_run(&self) -> bool {
        self.published_condition.is_some()
    }

    /// Fills unset fields of `config` from the last run. Explicit settings take precedence.
    pub fn fill_unset_settings(&self, config: &mut Config) {
        for (role, name) in ColumnRole::ALL {
            if let Some(column) = self.columns.get(name) {
                config.columns.entry(role).or_insert(column.clone());
            }
        }
        if config.ignore_columns.is_empty() {
            config.ignore_columns.clone_from(&self.ignore_columns);
        }
        if config.columns.get(&ColumnRole::Status) == self.columns.get(ColumnRole::Status.as_str()) {
            let StatusValues { pending, published, held } = &mut config.status;
            let stored = &self.status;
            for (value, stored_value) in
                [(pending, &stored.pending), (published, &stored.published), (held, &stored.held)]
            {
                *value = value.take().or(stored_value.clone());
            }
        }
        config.after_publish = config.after_publish.or(self.deletes_rows.then_some(AfterPublish::Delete));
        config.time_zone = config.time_zone.take().or_else(|| parse_time_zone(self.time_zone.as_ref()?).ok());
        config.text_payload = config.text_payload.or(self.text_payload);
        config.max_event_size = config.max_event_size.or(self.max_event_size);
    }

    /// Fails if `outbox` has another condition for published rows than the last run had.
    pub fn require_same_progress(&self, outbox: &Outbox) -> Result<()> {
        let configured = outbox.progress.build_published_condition().to_string();
        let Some(stored) = self.published_condition.as_ref().filter(|stored| **stored != configured) else {
            return Ok(());
        };
        Err(Error::invalid_config(
            "columns.status",
            format!(
                "the published-row condition for {} differs from the last run: stored {stored}, \
                 configured {configured}",
                outbox.table
            ),
            "Give the relay's columns and status values, or run the relay with these first",
        )
        .with_code("published_condition_mismatch"))
    }

    /// Fails if `config` omits a message setting that the last run had. The values may differ.
    pub fn require_message_settings(&self, config: &Config) -> Result<()> {
        // `topic` may replace `routes`, because routing rules would divert events from a topic that overrides the
        // relay's.
        let is_set = |name: &&String| {
            list_message_settings(config).any(|setting| setting == *name || (setting == "topic" && *name == "routes"))
        };
        let Some(name) = self.message_settings.iter().find(|name| !is_set(name)) else { return Ok(()) };
        let message =
            format!("the relay runs with the setting {name}, so without it the messages would not be the same");
        Err(Error::invalid_config(name, message, "Give the relay's settings, or its config file")
            .with_code("missing_message_setting"))
    }
}

fn list_message_settings(config: &Config) -> impl Iterator<Item = &'static str> {
    let settings = [
        ("topic", config.topic.is_some()),
        ("routes", config.routes.list_rules().next().is_some()),
        ("format", config.format != Format::Plain),
        ("source", config.source.is_some()),
        ("name", config.name.is_some()),
    ];
    settings.into_iter().filter_map(|(name, is_set)| is_set.then_some(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_member_names_are_parsed() {
        let last_run = LastRun::parse(Some(r#"{"deletes":true,"published":"sent","columns":{"id":"seq"},"newer":1}"#));
        assert!(last_run.has_run() && last_run.deletes_rows);
        assert_eq!(last_run.columns["id"], "seq");
    }

    #[test]
    fn absent_or_invalid_json_means_no_run() {
        for json in [None, Some("{}"), Some("{")] {
            assert!(!LastRun::parse(json).has_run(), "{json:?}");
        }
    }
}
