//! The durability and permission checks of `outboxd doctor` for Redis.

use outboxd_core::Template;
use redis::Value;

use super::connection::Connection;
use super::{Settings, transaction};
use crate::{Finding, Result};

/// Lists the ways in which the server could lose confirmed events, or reject events for `topics`.
pub async fn check_durability(
    settings: &Settings,
    topics: &[&Template],
    connection: &Connection,
) -> Result<Vec<Finding>> {
    let appendonly = connection.get_config_value("appendonly").await;
    let appendfsync = connection.get_config_value("appendfsync").await;
    let sync_warning = match (appendonly.as_deref(), appendfsync.as_deref()) {
        (Some("yes"), Some("always")) => None,
        _ if settings.waits_for_disk => None,
        (Some("yes"), _) => Some("Redis confirms before its disk has an event"),
        (Some(_), _) => Some("Redis confirms before its disk has an event, and appendonly is off"),
        (None, _) => Some("Redis does not show its settings, and usually confirms before its disk has an event"),
    };
    let hint = "Set appendonly yes and appendfsync always in Redis, or appendonly yes and redis.waitaof = true";
    let mut findings: Vec<Finding> =
        sync_warning.map(|message| Finding::new_warning("confirm_before_sync", message, hint)).into_iter().collect();
    if connection.get_config_value("maxmemory-policy").await.is_some_and(|policy| policy.starts_with("allkeys")) {
        findings.push(Finding::new_warning(
            "stream_eviction",
            "Redis may evict a whole stream when memory is short",
            "Set maxmemory-policy noeviction",
        ));
    }
    if let Some(max_length) = settings.max_stream_length {
        let message =
            format!("redis.maxlen trims an event after {max_length} later events, whether or not it was consumed");
        findings.push(Finding::new_warning(
            "retention_limit",
            message,
            "Leave redis.maxlen out, and trim what consumers have read",
        ));
    }
    let replication_info: String = connection.query(redis::cmd("INFO").arg("replication")).await.unwrap_or_default();
    let replica_count = replication_info.matches("state=online").count();
    if replication_info.contains("role:master") && replica_count < settings.min_replica_count {
        let message =
            format!("redis.wait asks for {} replicas, and {replica_count} are online", settings.min_replica_count);
        findings.push(Finding::new_error(
            "too_few_replicas_online",
            message,
            "Start the other replicas, or lower redis.wait",
        ));
    } else if replica_count > 0 && settings.min_replica_count == 0 {
        findings.push(Finding::new_warning(
            "confirm_before_replication",
            "Redis confirms before a replica has an event, so a failover can lose it",
            "Set redis.wait = 1",
        ));
    }
    if !connection.is_atomic {
        let message = "without MULTI, each key has one event in flight, and the XADD permission cannot be checked";
        findings.push(Finding::new_warning("multi_not_allowed", message, "Allow the user +multi +exec"));
        return Ok(findings);
    }
    for template in topics {
        const XADD_REPLY_INDEX: usize = 2;
        // Redis checks permissions, memory and the primary role when it queues a command. The unknown command aborts
        // the transaction, so nothing is appended.
        let stream = template.render_example("x");
        let mut dry_run = redis::pipe();
        dry_run
            .cmd("MULTI")
            .cmd("OUTBOXD-ADDS-NOTHING")
            .cmd("XADD")
            .arg(&[&stream, "NOMKSTREAM", "0-0", "a", "b"])
            .cmd("EXEC");
        if let Some(Value::ServerError(error)) = connection.send_pipeline(&dry_run).await?.get(XADD_REPLY_INDEX) {
            let rejection = transaction::classify_server_error(error, &stream)?;
            let is_literal_name = template.list_fields().next().is_none();
            let hint =
                "Let the user XADD to the stream (see ACL GETUSER), and remove any key of another type with that name";
            findings.push(Finding {
                stops_delivery: is_literal_name,
                ..Finding::new_warning("stream_not_writable", rejection.message(), hint)
            });
        }
    }
    Ok(findings)
}
