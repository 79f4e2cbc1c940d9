//! The status that the leader shares with commands, standbys and the next leader.

use serde::{Deserialize, Serialize};

/// The value of `outboxd_state.bulletin`. Delivery does not depend on it.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct LeaderStatus {
    /// The error that keeps the leader from publishing.
    #[serde(rename = "trouble")]
    pub last_error: Option<String>,
    /// The current publish rate.
    #[serde(rename = "rate")]
    pub events_per_second: f64,
    /// Whether the leader prunes settled events while it runs.
    #[serde(rename = "prunes")]
    pub is_pruning_enabled: bool,
    /// Whether an alert has been sent and its recovery notification has not.
    #[serde(rename = "is_alerting")]
    pub is_alerting: bool,
    /// Whether another process has marked rows that the leader published, within the last few minutes.
    #[serde(rename = "has_rival")]
    pub has_competing_writer: bool,
    /// The failed preconditions that do not stop delivery, each with its hint.
    #[serde(rename = "warnings")]
    pub warnings: Vec<String>,
    /// Whether the leader's last broker probe failed, and nothing has been published since the probe before it.
    #[serde(rename = "is_broker_unreachable")]
    pub is_broker_unreachable: bool,
    /// Set by a standby that can reach the broker while the leader cannot.
    #[serde(rename = "is_takeover_requested")]
    pub is_takeover_requested: bool,
}

impl LeaderStatus {
    /// Parses the stored JSON. Returns the default if `json` is `None` or invalid.
    pub fn parse(json: Option<&str>) -> Self {
        json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_member_names_are_parsed() {
        let status = LeaderStatus::parse(Some(r#"{"trouble":"timeout","rate":2.5,"prunes":true,"has_rival":true}"#));
        assert_eq!(status.last_error.as_deref(), Some("timeout"));
        assert_eq!(status.events_per_second, 2.5);
        assert!(status.is_pruning_enabled && status.has_competing_writer && !status.is_takeover_requested);
    }
}
