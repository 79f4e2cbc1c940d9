//! Webhook alerts: one message when events are stuck or old, and one when they recover.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use outboxd_client::format_error_chain;
use outboxd_core::strip_quotation;
use outboxd_relay::admin::Status;
use reqwest::header::CONTENT_TYPE;
use reqwest::redirect::Policy;
use reqwest::{Client, Url};
use serde::Serialize;

use super::Monitor;
use crate::relay_spec::AlertConfig;
use crate::terminal::{format_age, format_count};

const WEBHOOK_TIMEOUT: Duration = Duration::from_secs(10);

impl AlertConfig {
    /// The interval between evaluations of an alert's condition.
    pub(super) fn get_check_interval(&self) -> Duration {
        const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(10);
        (self.max_event_age / 5).min(MAX_CHECK_INTERVAL)
    }
}

/// The `alert` field of a message. Each kind fires and resolves independently.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum AlertKind {
    /// Events are stuck or old.
    Delivery,
    /// A precondition does not hold, or rows have an unknown status.
    Warnings,
}

/// Sends an alert when events are stuck or older than `alert_after`, and another on recovery. Returns at once if
/// `alert_url` is not set.
pub async fn watch_delivery(monitor: &Monitor) {
    let Some(config @ AlertConfig { url, max_event_age }) = &monitor.spec.alert_config else { return };
    let mut last_response_at = Instant::now();
    let mut has_failed = false;
    let mut was_lease_vacant = false;
    loop {
        tokio::time::sleep(config.get_check_interval()).await;
        let status = monitor.get_status().await;
        let has_lease = monitor.get_stats().state.has_lease();
        let is_alerting = monitor.is_alerting.load(Ordering::Relaxed);
        if status.is_ok() {
            last_response_at = Instant::now();
        }
        let is_lease_vacant = !has_lease && status.as_ref().is_ok_and(|status| status.leader.is_none());
        // Skips the first sample with no leader: the lease is briefly free during a takeover, and the next leader will
        // know whether an alert is firing.
        if !std::mem::replace(&mut was_lease_vacant, is_lease_vacant) && is_lease_vacant {
            continue;
        }
        let alert_message = match status {
            Err(_) if last_response_at.elapsed() < *max_event_age => continue,
            Err(error) => Some(format!("the status query failed: {error}")),
            // The leader sends the outbox's alerts. A standby only resolves its own alert, if the leader does not know
            // of it.
            Ok(status) if !has_lease && status.leader.is_some() && (status.is_alerting || !is_alerting) => {
                monitor.is_alerting.store(false, Ordering::Relaxed);
                continue;
            }
            Ok(status) => build_alert_message(
                &status,
                monitor.get_readiness_error(),
                monitor.get_time_since_progress(),
                *max_event_age,
                is_alerting,
            ),
        };
        if alert_message.is_some() == is_alerting {
            continue;
        }
        let result = send_alert(url, &monitor.spec.label, AlertKind::Delivery, alert_message, None).await;
        match &result {
            Ok(()) => monitor.is_alerting.store(!is_alerting, Ordering::Relaxed),
            Err(error) if !has_failed => {
                tracing::error!(code = "alert_send_failed", "cannot send to alert_url, and will try again: {error}")
            }
            Err(_) => {}
        }
        has_failed = result.is_err();
    }
}

/// Returns the description of the late or held events, or `None` if there is nothing to alert about.
fn build_alert_message(
    status: &Status,
    readiness_error: Option<String>,
    time_since_progress: Duration,
    max_event_age: Duration,
    is_alerting: bool,
) -> Option<String> {
    // A firing alert resolves only below half of the threshold, so that it does not flap.
    let threshold = if is_alerting { max_event_age / 2 } else { max_event_age };
    // Rows may have missing or incorrect timestamps, so the time without progress also counts.
    let blocked_seconds =
        readiness_error.as_ref().filter(|_| status.pending_count != Some(0)).map(|_| time_since_progress.as_secs_f64());
    let filter_exceeded = |seconds: Option<f64>| seconds.filter(|seconds| *seconds > threshold.as_secs_f64());
    let format_reason =
        |reason: Option<&String>| reason.map_or(String::new(), |reason| format!(" ({})", strip_quotation(reason)));

    let mut parts = Vec::new();
    let wait_seconds = [status.oldest_pending_seconds, status.lag_seconds, blocked_seconds];
    if let Some(seconds) = wait_seconds.into_iter().find_map(filter_exceeded) {
        let reason = format_reason(readiness_error.as_ref().or(status.last_error.as_ref()));
        parts.push(format!("events have waited for {}{reason}", format_age(seconds)));
    }
    // An event that was late and is now held has not recovered.
    if status.stuck_key_count > 0
        || (is_alerting && status.held_event_count > 0)
        || filter_exceeded(status.oldest_held_seconds).is_some()
    {
        let events = format_count(status.held_event_count, "event");
        let keys = format_count(status.held_key_count, "key");
        let reason = format_reason(status.held_reason.as_ref());
        parts.push(format!("{events} of {keys} held, {} stuck{reason}", status.stuck_key_count));
    }
    if parts.is_empty() { None } else { Some(parts.join("; ")) }
}

/// Posts an alert to `url`: firing with `alert_message`, or resolved if that is `None`. `code` identifies the finding
/// that the message starts with. The error does not quote the URL, which is a secret.
pub(super) async fn send_alert(
    url: &Url,
    outbox: &str,
    kind: AlertKind,
    alert_message: Option<String>,
    code: Option<&str>,
) -> Result<(), String> {
    let (state, text) = match (alert_message, kind) {
        (Some(alert_message), _) => {
            ("firing", format!("outboxd, {outbox}: {alert_message}. `outboxd doctor` says what to do."))
        }
        (None, AlertKind::Warnings) => ("resolved", format!("outboxd, {outbox}: no warnings remain.")),
        (None, AlertKind::Delivery) => ("resolved", format!("outboxd, {outbox}: recovered. No event is stuck or old.")),
    };
    // Slack parses these characters as markup, so an error message could otherwise mention a whole channel.
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let mut body =
        serde_json::json!({ "text": text, "mrkdwn": false, "outbox": outbox, "alert": kind, "state": state });
    if let Some(code) = code {
        body["code"] = code.into();
    }
    let post = async {
        let client = Client::builder().redirect(Policy::none()).timeout(WEBHOOK_TIMEOUT).build()?;
        client.post(url.clone()).header(CONTENT_TYPE, "application/json").body(body.to_string()).send().await
    };
    let status = post.await.map_err(|error| format_error_chain(&error.without_url()))?.status();
    if status.is_success() { Ok(()) } else { Err(format!("the webhook responded with {status}")) }
}

#[cfg(test)]
mod tests {
    use outboxd_relay::Capture;

    use super::*;

    const MAX_EVENT_AGE: Duration = Duration::from_secs(60);

    fn build_status(pending_count: u64, oldest_pending_seconds: Option<f64>) -> Status {
        Status {
            outbox: "orders".into(),
            capture: Capture::Poll,
            pending_count: Some(pending_count),
            is_pending_count_estimated: false,
            oldest_pending_seconds,
            events_per_second: 0.0,
            held_event_count: 0,
            held_key_count: 0,
            stuck_key_count: 0,
            oldest_held_seconds: None,
            held_reason: None,
            unknown_status: None,
            leader: None,
            is_lease_expired: false,
            broker: None,
            last_error: None,
            warnings: Vec::new(),
            is_alerting: false,
            lag_seconds: None,
            snapshot_table: None,
            log: None,
            oldest_transaction: None,
        }
    }

    /// Returns whether `status` starts an alert, and whether it keeps one firing.
    fn evaluate_alert(status: &Status) -> [bool; 2] {
        [false, true]
            .map(|is_alerting| build_alert_message(status, None, Duration::ZERO, MAX_EVENT_AGE, is_alerting).is_some())
    }

    #[test]
    fn alert_fires_above_the_threshold_and_resolves_at_half_of_it() {
        for (seconds, expected) in [(61.0, [true, true]), (60.0, [false, true]), (30.0, [false, false])] {
            assert_eq!(evaluate_alert(&build_status(1, Some(seconds))), expected, "{seconds}");
        }
    }

    #[test]
    fn held_event_keeps_an_alert_firing_and_stuck_key_starts_one() {
        let held = Status { held_event_count: 1, held_key_count: 1, ..build_status(0, None) };
        assert_eq!(evaluate_alert(&held), [false, true]);
        assert_eq!(evaluate_alert(&Status { stuck_key_count: 1, ..held }), [true, true]);
    }

    #[test]
    fn blocked_relay_alerts_only_if_events_are_pending() {
        let build_message = |pending_count| {
            build_alert_message(
                &build_status(pending_count, None),
                Some("no broker".into()),
                Duration::from_secs(90),
                MAX_EVENT_AGE,
                false,
            )
        };
        assert_eq!(build_message(1).as_deref(), Some("events have waited for 1m 30s (no broker)"));
        assert_eq!(build_message(0), None);
    }
}
