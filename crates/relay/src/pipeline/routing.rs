//! Validates the topic templates against the source, and builds the router.

use std::sync::{Arc, LazyLock};

use outboxd_core::{Error, Field, Router, SinkCapabilities, Template};

use super::Pipeline;
use crate::changes::TableChangeSource;
use crate::debezium::{DebeziumEncoder, EncodedColumns};
use crate::sql::Dialect;
use crate::{ColumnRole, Config, Format, Result};

/// The topic template for a table that `init` created, if `topic` is not set.
pub static DEFAULT_TOPIC: LazyLock<Template> =
    LazyLock::new(|| "outbox.event.{aggregate_type}".parse().expect("the default template is valid"));

impl Pipeline {
    /// Builds the router. Fails if a template, a route or the format needs a column that the table lacks.
    pub fn build_router(
        &self,
        dialect: &'static Dialect,
        config: &Config,
        capabilities: SinkCapabilities,
    ) -> Result<Router> {
        let topic = match &config.topic {
            Some(topic) => topic.clone(),
            None if let Some(changes) = &config.changes => format!("{}.{{+aggregate_type}}", changes.name)
                .parse()
                .map_err(|message| Error::invalid_config("changes.name", message, "Use a plain name"))?,
            None if !self.has_custom_outbox() => DEFAULT_TOPIC.clone(),
            None => {
                let message = format!("`topic` is required for the existing table {}", self.table);
                let hint = "Set it to the topic that consumers already read, for example with --topic '{type}'";
                return Err(Error::invalid_config("topic", message, hint).with_code("topic_required"));
            }
        };
        self.require_columns("topic", &topic)?;
        for (setting, template) in config.routes.list_rules() {
            self.require_columns(&setting, template)?;
        }
        let routes = &config.routes;
        let is_cloud_events = config.format == Format::CloudEvents;
        let requirements = [
            ("routes.type", "a rule", ColumnRole::Type, !routes.by_type.is_empty()),
            ("routes.aggregate_type", "a rule", ColumnRole::AggregateType, !routes.by_aggregate_type.is_empty()),
            ("format", "a CloudEvent", ColumnRole::Type, is_cloud_events),
        ];
        for (setting, feature, role, _) in requirements.into_iter().filter(|(.., is_needed)| *is_needed) {
            self.require_column(setting, &format!("{feature} needs the {}", role.as_str()), role)?;
        }
        let row_decoder = self.get_outbox().map(|outbox| &outbox.row_decoder);
        let time_column = row_decoder.and_then(|row_decoder| row_decoder.mapping.get(ColumnRole::OccurredAt));
        let has_only_dates = time_column.is_some_and(|time| time.declared_type == "date");
        let time_zone = row_decoder.and_then(|row_decoder| row_decoder.get_time_zone()).cloned();
        let router = Router::new(topic, self.name.clone(), time_zone)
            .with_max_event_bytes(self.max_event_bytes)
            .with_coarse_times(dialect.reuses_row_ids || has_only_dates);
        let mut routes = routes.clone();
        if config.topic.is_none()
            && let Some(changes) = self.get_changes()
        {
            for (label, topic) in changes.list_sanitized_topics() {
                routes.by_aggregate_type.entry(label).or_insert(topic);
            }
        }
        let router = router.with_routes(routes).with_capabilities(capabilities);
        Ok(match config.format {
            Format::Plain => router,
            Format::CloudEvents => router.with_cloud_events(config.source.clone()),
            Format::Debezium => {
                let Some(row_decoder) = row_decoder else {
                    let message = "changes always have Debezium's envelope";
                    return Err(Error::invalid_config("format", message, "Remove the format setting"));
                };
                let mapping = &row_decoder.mapping;
                let columns = EncodedColumns {
                    id: mapping.get(ColumnRole::EventId).unwrap_or(mapping.get_id_column()),
                    key: mapping.get(ColumnRole::AggregateId),
                    payload: mapping.get(ColumnRole::Payload),
                    extra: &mapping.extra_columns,
                };
                router.with_encoder(Arc::new(DebeziumEncoder::new(&config.debezium, dialect, columns)?))
            }
        })
    }

    fn require_columns(&self, setting: &str, template: &Template) -> Result<()> {
        // Without a column of its own, the event's id is the primary key.
        for field in template.list_fields().filter(|field| **field != Field::EventId) {
            self.require_column(setting, &format!("the topic uses {{{field}}}"), ColumnRole::from(field))?;
        }
        Ok(())
    }

    /// Fails with an error for `setting` unless events have the field `role`. The message starts with `requirement`.
    pub fn require_column(&self, setting: &str, requirement: &str, role: ColumnRole) -> Result<()> {
        let has_field = match self.get_outbox() {
            Some(outbox) => outbox.row_decoder.mapping.get(role).is_some(),
            None => TableChangeSource::EVENT_FIELDS.contains(&role),
        };
        if has_field {
            return Ok(());
        }
        let hint = format!("Change the setting, or name the column with {}", role.get_setting_name());
        Err(Error::invalid_config(setting, format!("{requirement}, and {} has no such column", self.table), hint)
            .with_code("unmapped_role"))
    }
}

/// Returns the template of every topic that events can be routed to.
pub fn list_topics(config: &Config) -> Vec<&Template> {
    let default_topic = config.topic.as_ref().unwrap_or(&DEFAULT_TOPIC);
    config.routes.list_rules().map(|(_, template)| template).chain([default_topic]).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use outboxd_core::Message;

    #[test]
    fn client_and_router_reserve_the_same_headers() {
        let router_headers: BTreeSet<&str> =
            Message::RESERVED_HEADERS.into_iter().chain([Message::KEY_HEADER]).collect();
        assert_eq!(BTreeSet::from(outboxd_client::RESERVED_HEADERS), router_headers);
    }
}
