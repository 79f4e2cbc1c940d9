//! The destination that an outbox publishes to, as its state records it. A relay with other settings may not run.

use std::collections::BTreeMap;

use outboxd_core::Template;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::brokers::{BrokerInfo, Destination};
use crate::pipeline::DEFAULT_TOPIC;
use crate::{Config, Format};

/// The settings that decide which consumers get an event, and which ids they see. It contains no secret.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct RecordedDestination {
    /// The broker's URL, for messages.
    #[serde(rename = "label")]
    pub label: String,
    /// `protocol`, `hosts` and `namespace` are those of a [`BrokerAddress`](crate::brokers::BrokerAddress). They are
    /// empty for an embedder's sink.
    #[serde(rename = "protocol")]
    protocol: String,
    #[serde(rename = "hosts")]
    hosts: Vec<String>,
    #[serde(rename = "namespace")]
    namespace: String,
    #[serde(rename = "cluster_id")]
    cluster_id: Option<String>,
    /// Whether a relay has connected to this broker, which shows that the address is not a typo.
    #[serde(rename = "is_verified")]
    pub is_verified: bool,
    #[serde(rename = "topic")]
    topic: String,
    /// The template of each routing rule, by the rule's setting.
    #[serde(rename = "routes")]
    routes: BTreeMap<String, String>,
    #[serde(rename = "format")]
    format: String,
    /// Absent unless it was set, because the default includes the database's name, which a restore may change.
    #[serde(rename = "name")]
    name: Option<String>,
    /// The number of times that the record was replaced. It keeps an old fingerprint from matching again if the same
    /// settings are restored.
    #[serde(rename = "generation")]
    generation: u32,
}

impl RecordedDestination {
    /// Describes a relay's settings. `broker` is the result of a successful probe.
    pub fn new(config: &Config, destination: &Destination, broker: Option<&BrokerInfo>) -> Self {
        let default_topic = config.changes.is_none().then_some(&*DEFAULT_TOPIC);
        let format = match config.format {
            Format::Plain => "plain",
            Format::CloudEvents => "cloudevents",
            Format::Debezium => "debezium",
        };
        let settings = Self {
            label: destination.label.clone(),
            cluster_id: broker.and_then(|broker| broker.cluster_id.clone()),
            is_verified: broker.is_some(),
            topic: config.topic.as_ref().or(default_topic).map(format_template).unwrap_or_default(),
            routes: config
                .routes
                .list_rules()
                .map(|(setting, template)| (setting, format_template(template)))
                .collect(),
            format: format.into(),
            name: config.name.clone(),
            ..Self::default()
        };
        match destination.sink_factory.get_address() {
            Some(address) => {
                Self { protocol: address.protocol, hosts: address.hosts, namespace: address.namespace, ..settings }
            }
            None => settings,
        }
    }

    /// Builds the record that format 1 lacks, from these settings and the broker whose URL is `label`.
    pub fn with_last_broker(&self, label: &str, config: &Config) -> Option<Self> {
        let address = Destination::from_url(label, config).ok()?.sink_factory.get_address()?;
        Some(Self {
            label: label.into(),
            protocol: address.protocol,
            hosts: address.hosts,
            cluster_id: None,
            ..self.clone()
        })
    }

    /// The value that the setting `reconfigure` must have to replace this record.
    pub fn get_fingerprint(&self) -> String {
        let Self { protocol, hosts, namespace, topic, routes, format, name, generation, .. } = self;
        let settings = serde_json::json!([protocol, hosts, namespace, topic, routes, format, name, generation]);
        // The prefix keeps TOML and YAML from reading it as a number.
        format!("d{:08x}", xxh3_64(settings.to_string().as_bytes()) as u32)
    }

    /// Whether only the cluster id can show that `other`, which has other hosts, is the recorded broker.
    pub fn needs_cluster_id_of(&self, other: &Self) -> bool {
        self.cluster_id.is_some() && self.is_same_kind_as(other) && !self.shares_host_with(other)
    }

    /// Describes each setting of `other` that conflicts with this record, with that setting's name. An added route
    /// is no conflict. `default_name` is the outbox's name when the setting is absent.
    pub fn list_conflicts(&self, other: &Self, default_name: &str) -> Vec<(String, String)> {
        let mut conflicts = Vec::new();
        let mut add_conflict = |setting: &str, recorded: &str, configured: &str| {
            conflicts.push((setting.to_owned(), format!("{setting} is {configured}, and the record has {recorded}")));
        };
        let is_same_cluster = self.cluster_id.is_some() && self.cluster_id == other.cluster_id;
        if !(self.is_same_kind_as(other) && (self.shares_host_with(other) || is_same_cluster)) {
            let describe = |broker: &Self| match self.label == other.label {
                true => format!("{} ({})", broker.label, broker.namespace),
                false => broker.label.clone(),
            };
            add_conflict("broker", &describe(self), &describe(other));
        }
        let names = [&self.name, &other.name].map(|name| name.as_deref().unwrap_or(default_name));
        for (setting, [recorded, configured]) in
            [("topic", [&*self.topic, &*other.topic]), ("format", [&*self.format, &*other.format]), ("name", names)]
        {
            if recorded != configured {
                add_conflict(setting, recorded, configured);
            }
        }
        for (setting, recorded) in &self.routes {
            if other.routes.get(setting) != Some(recorded) {
                add_conflict(setting, recorded, other.routes.get(setting).map_or("not set", String::as_str));
            }
        }
        conflicts
    }

    /// Returns `other`, which has no conflict with this record, with what is known about the broker carried over.
    pub fn update_with(&self, other: Self) -> Self {
        let other = Self { generation: self.generation, ..other };
        match other.is_verified {
            true => other,
            false => Self { cluster_id: self.cluster_id.clone(), is_verified: self.is_verified, ..other },
        }
    }

    /// Returns `other` as the successor of this record.
    pub fn replace_with(&self, other: Self) -> Self {
        Self { generation: self.generation + 1, ..other }
    }

    fn is_same_kind_as(&self, other: &Self) -> bool {
        self.protocol == other.protocol && self.namespace == other.namespace
    }

    fn shares_host_with(&self, other: &Self) -> bool {
        self.hosts == other.hosts || self.hosts.iter().any(|host| other.hosts.contains(host))
    }
}

/// Prints a template in a canonical form. `{+field}` gives the same topics as `{field}`, so both print alike.
fn format_template(template: &Template) -> String {
    let mut fields = template.list_fields();
    let mut text = String::new();
    for literal in template.render_example("{}").split("{}") {
        text += literal;
        if let Some(field) = fields.next() {
            text += &format!("{{{field}}}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_record(hosts: &[&str], cluster_id: Option<&str>) -> RecordedDestination {
        let json = serde_json::json!({ "protocol": "kafka", "hosts": hosts, "cluster_id": cluster_id });
        serde_json::from_value(json).unwrap()
    }

    fn list_conflicting_settings(recorded: &RecordedDestination, configured: &RecordedDestination) -> Vec<String> {
        recorded.list_conflicts(configured, "outbox").into_iter().map(|(setting, _)| setting).collect()
    }

    #[test]
    fn broker_is_identified_by_a_shared_host_or_the_cluster_id() {
        let recorded = build_record(&["a", "b"], Some("one"));
        assert!(list_conflicting_settings(&recorded, &build_record(&["b", "c"], None)).is_empty());
        assert!(list_conflicting_settings(&recorded, &build_record(&["c"], Some("one"))).is_empty());
        assert_eq!(list_conflicting_settings(&recorded, &build_record(&["c"], Some("two"))), ["broker"]);
    }

    #[test]
    fn removed_route_conflicts_and_added_route_does_not() {
        let without_route = build_record(&["a"], None);
        let mut with_route = without_route.clone();
        with_route.routes.insert("routes.paid".into(), "payments".into());
        assert!(list_conflicting_settings(&without_route, &with_route).is_empty());
        assert_eq!(list_conflicting_settings(&with_route, &without_route), ["routes.paid"]);
    }

    #[test]
    fn only_a_replacement_changes_the_fingerprint_of_equal_settings() {
        let recorded = build_record(&["a"], None);
        assert_eq!(recorded.update_with(recorded.clone()).get_fingerprint(), recorded.get_fingerprint());
        assert_ne!(recorded.replace_with(recorded.clone()).get_fingerprint(), recorded.get_fingerprint());
    }
}
