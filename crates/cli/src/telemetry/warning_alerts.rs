//! Webhook alerts for conditions that do not stop the relay: unmet preconditions, and rows with an unknown status.
//!
//! They can last for months, so they have their own state, and cannot mask an alert about stuck or old events.

use std::sync::atomic::Ordering;
use std::time::Instant;

use outboxd_core::strip_quotation;
use outboxd_relay::admin::Status;

use super::Monitor;
use super::alerts::{AlertKind, send_alert};
use crate::relay_spec::AlertConfig;

/// A new leader has no warnings until its first check, so one sample without any does not resolve the alert.
const CLEAN_SAMPLES_TO_RESOLVE: u32 = 2;

/// Sends an alert when warnings have lasted for `alert_after`, another when their number rises, and one on recovery.
pub async fn watch_warnings(monitor: &Monitor) {
    let Some(config @ AlertConfig { url, max_event_age }) = &monitor.spec.alert_config else { return };
    let mut reported_count = 0;
    let mut unreported_since: Option<Instant> = None;
    let mut clean_sample_count = 0_u32;
    let mut has_failed = false;
    loop {
        tokio::time::sleep(config.get_check_interval()).await;
        let Ok(status) = monitor.get_status().await else { continue };
        if status.leader.is_none() {
            continue;
        }
        let warnings = list_warnings(&status);
        clean_sample_count = if warnings.is_empty() { clean_sample_count.saturating_add(1) } else { 0 };

        let alert_message = if warnings.len() > reported_count && monitor.get_stats().state.has_lease() {
            if unreported_since.get_or_insert_with(Instant::now).elapsed() < *max_event_age {
                continue;
            }
            Some(warnings.join("; "))
        } else {
            unreported_since = None;
            // A receiver that tracks one state per outbox must not see `resolved` while events are stuck.
            let is_delivery_alert_firing = monitor.is_alerting.load(Ordering::Relaxed);
            if reported_count == 0 || clean_sample_count < CLEAN_SAMPLES_TO_RESOLVE || is_delivery_alert_firing {
                continue;
            }
            None
        };

        let code = alert_message.as_ref().and_then(|_| get_first_warning_code(&status, monitor));
        let result = send_alert(url, &monitor.spec.label, AlertKind::Warnings, alert_message, code).await;
        match &result {
            Ok(()) => reported_count = warnings.len(),
            Err(error) if !has_failed => {
                tracing::error!(code = "alert_send_failed", "cannot send to alert_url, and will try again: {error}")
            }
            Err(_) => {}
        }
        has_failed = result.is_err();
    }
}

/// Returns the code of the first item of [`list_warnings`]. The database stores no codes, so only the leader knows it.
fn get_first_warning_code(status: &Status, monitor: &Monitor) -> Option<&'static str> {
    if status.get_unknown_status_rows().is_some() {
        return Some("unknown_status");
    }
    monitor.get_stats().warnings.first().map(|finding| finding.code)
}

fn list_warnings(status: &Status) -> Vec<String> {
    let mut warnings: Vec<String> = status.get_unknown_status_rows().iter().map(ToString::to_string).collect();
    warnings.extend(status.warnings.iter().map(|warning| strip_quotation(warning).to_owned()));
    warnings
}
