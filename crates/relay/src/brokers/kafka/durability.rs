//! The durability checks of `outboxd doctor` for Kafka. Kafka confirms a record without syncing it to disk, so
//! durability depends on how many replicas must have the record.

use std::sync::Arc;
use std::time::Duration;

use outboxd_core::{Error, Template};
use rdkafka::admin::{AdminClient, AdminOptions, ResourceSpecifier};

use super::producer::{CallbackContext, DeliveryReportQueue, Producer};
use super::settings::Settings;
use crate::{Finding, Result};

/// Lists the ways in which Kafka could lose confirmed events on the topics that match `templates`.
pub async fn check_durability(settings: &Settings, templates: &[&Template]) -> Result<Vec<Finding>> {
    const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
    let report_queue = Arc::<DeliveryReportQueue>::default();
    let config = settings.get_single_message_config();
    let producer =
        Producer::start(&config, report_queue.clone()).map_err(|error| Error::unavailable(error.to_string()))?;
    let metadata = tokio::task::spawn_blocking(move || producer.fetch_topic_metadata(REQUEST_TIMEOUT))
        .await
        .expect("fetching metadata does not panic");
    let metadata = metadata.map_err(|code| {
        let last_error = report_queue.lock().last_error.clone();
        last_error.unwrap_or_else(|| Error::unavailable(code.to_string()))
    })?;
    let is_outbox_topic =
        |name: &str| !name.starts_with("__") && templates.iter().any(|template| template.matches(name));
    let outbox_topics = metadata.into_iter().filter(|topic| is_outbox_topic(&topic.name));
    let topics: Vec<_> = outbox_topics.map(|topic| (topic.name, topic.min_replica_count)).collect();
    let mut findings = Vec::new();
    if config.get("acks") != Some("all") {
        findings.push(Finding::new_warning(
            "confirm_before_replication",
            "Kafka confirms before its replicas have an event",
            "Leave kafka.acks out",
        ));
    }
    if topics.is_empty() {
        return Ok(findings);
    }
    let admin: AdminClient<CallbackContext> = config
        .create_with_context(CallbackContext::new(report_queue))
        .map_err(|error| Error::unavailable(error.to_string()))?;
    let resources: Vec<_> = topics.iter().map(|(name, _)| ResourceSpecifier::Topic(name)).collect();
    // Without the DescribeConfigs permission, only the replica count is known.
    let describe_request =
        admin.describe_configs(&resources, &AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT)));
    let topic_configs = describe_request.await.unwrap_or_default();
    let get_min_insync_replicas =
        |index: usize| topic_configs.get(index)?.as_ref().ok()?.get("min.insync.replicas")?.value.as_deref();
    let mut single_replica_topics: Vec<&str> = Vec::new();
    for (index, (name, replica_count)) in topics.iter().enumerate() {
        if *replica_count == Some(1) || get_min_insync_replicas(index) == Some("1") {
            single_replica_topics.push(name);
        }
    }
    if !single_replica_topics.is_empty() {
        let message = format!(
            "a broker failure can lose events, because Kafka confirms what a single replica has in memory, for {}",
            Finding::format_truncated_list(&single_replica_topics)
        );
        findings.push(Finding::new_warning(
            "single_replica",
            message,
            "Give each topic three replicas and min.insync.replicas=2",
        ));
    }
    Ok(findings)
}
