//! The durability checks of `outboxd doctor` for JetStream streams.

use async_nats::Client;
use outboxd_core::{ErrorKind, Template};
use serde_json::{Value, json};

use super::acks::send_api_request;
use crate::{Finding, Result};

/// Lists the ways in which the streams for `templates` could lose or reject events.
pub async fn check_durability(client: &Client, templates: &[&Template]) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for template in templates {
        let filter = build_subject_filter(template);
        let streams = match send_api_request(client, "$JS.API.STREAM.LIST", json!({ "subject": filter })).await {
            Ok(response) => response["streams"].as_array().cloned().unwrap_or_default(),
            // The server does not respond to a request that the user may not send.
            Err(error) if error.kind() == ErrorKind::Timeout => {
                let message = "the streams cannot be listed, and a stream with a single replica confirms \
                               before its disk has an event";
                return Ok(vec![Finding::new_warning(
                    "stream_list_not_allowed",
                    message,
                    "Let this user publish to $JS.API.STREAM.LIST and .NAMES",
                )]);
            }
            Err(error) => return Err(error),
        };
        if streams.is_empty() {
            findings.push(Finding::new_error(
                "stream_not_found",
                format!("no stream takes {filter}"),
                "Create one with `nats stream add`",
            ));
        }
        for finding in
            streams.iter().flat_map(|stream| list_stream_risks(&stream["config"]).chain(check_stream_capacity(stream)))
        {
            if !findings.contains(&finding) {
                findings.push(finding);
            }
        }
    }
    Ok(findings)
}

fn check_stream_capacity(stream: &Value) -> Option<Finding> {
    /// A stream counts as full once its usage reaches `limit - limit / MARGIN_DIVISOR`.
    const MARGIN_DIVISOR: u64 = 1000;
    let config = &stream["config"];
    let state = &stream["state"];
    let is_limit_reached = |(limit_key, usage_key): (&str, &str)| {
        config[limit_key]
            .as_u64()
            .is_some_and(|limit| limit > 0 && state[usage_key].as_u64() >= Some(limit - limit / MARGIN_DIVISOR))
    };
    let is_full = config["discard"] == "new"
        && [("max_msgs", "messages"), ("max_bytes", "bytes")].into_iter().any(is_limit_reached);
    is_full.then(|| {
        Finding::new_error(
            "stream_full",
            format!("stream {} is full", config["name"].as_str().unwrap_or_default()),
            "Raise the stream's limit, or let consumers catch up",
        )
    })
}

fn list_stream_risks(config: &Value) -> impl Iterator<Item = Finding> {
    let is_limited = ["max_msgs", "max_bytes"].iter().any(|limit| config[limit].as_i64() > Some(0));
    let rejects_per_subject = config["discard"] == "new" && config["discard_new_per_subject"] == true;
    let risks = [
        (
            config["storage"] == "memory",
            "memory_storage",
            "is kept in memory alone",
            "Recreate the stream with file storage",
        ),
        (
            config["storage"] == "file" && config["num_replicas"].as_i64() < Some(2),
            "single_replica",
            "has one replica, and confirms before its disk has an event unless the server syncs each write",
            "Give the stream three replicas, or set sync_interval: always",
        ),
        (
            is_limited && config["discard"] == "old",
            "retention_limit",
            "drops its oldest events when full, whether or not they were consumed",
            "Set discard: new",
        ),
        (
            config["max_msgs_per_subject"].as_i64() > Some(0) && !rejects_per_subject,
            "subject_retention_limit",
            "has max_msgs_per_subject, so it deletes a subject's oldest events whether or not they were consumed",
            "Remove that limit, or set discard: new and discard_new_per_subject: true",
        ),
        (
            config["retention"] == "interest",
            "interest_retention",
            "confirms and drops events that match no consumer",
            "Create the consumers first",
        ),
        (config["no_ack"] == true, "acks_disabled", "confirms nothing", "Turn no_ack off"),
    ];
    let name = config["name"].as_str().unwrap_or_default();
    let present_risks = risks.into_iter().filter(|(is_present, ..)| *is_present);
    present_risks.map(move |(_, code, description, hint)| {
        Finding::new_warning(code, format!("stream {name} {description}"), hint)
    })
}

/// Returns the subject filter for `template`, with `>` in place of the first token that has a field and all later
/// tokens.
pub fn build_subject_filter(template: &Template) -> String {
    let example = template.render_example(">");
    match example.split_once('>') {
        Some((prefix, _)) => format!("{}>", prefix.trim_end_matches(|character| character != '.')),
        None => example,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subject_filter_ends_at_the_first_token_with_a_field() {
        for (template, expected_filter) in
            [("shop.orders", "shop.orders"), ("shop.v{type}.x", "shop.>"), ("{type}.x", ">")]
        {
            assert_eq!(build_subject_filter(&template.parse().unwrap()), expected_filter);
        }
    }

    #[test]
    fn each_risk_of_a_stream_has_a_code() {
        let list_codes = |config: Value| list_stream_risks(&config).map(|finding| finding.code).collect::<Vec<_>>();
        assert!(list_codes(json!({"storage": "file", "num_replicas": 3, "max_msgs": 9, "discard": "new"})).is_empty());
        let config = json!({"storage": "file", "num_replicas": 1, "max_msgs": 9, "discard": "old"});
        assert_eq!(list_codes(config), ["single_replica", "retention_limit"]);
    }
}
