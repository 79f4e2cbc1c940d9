//! The CDC progress that is stored in `outboxd_state.log_position`.

use outboxd_core::{Error, Position};
use serde::{Deserialize, Serialize};

use crate::changes::SnapshotProgress;
use crate::{AdoptedSlot, Result};

/// A position in the replication log. Only the driver that created the value can interpret it.
pub type LogPosition = serde_json::Value;

/// The value of `outboxd_state.log_position`.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct CdcCheckpoint {
    /// The position to resume from, or `None` while a new start position is being acquired.
    #[serde(rename = "place")]
    pub position: Option<LogPosition>,
    /// Whether the table may have pending rows from before `position`, and so must be scanned before the log is read.
    #[serde(rename = "owes_pass")]
    pub needs_table_scan: bool,
    /// Whether this checkpoint is the only record of progress, because the rows do not show what is published.
    #[serde(rename = "is_only_progress")]
    pub is_sole_progress_record: bool,
    /// Whether `init` stored this checkpoint and no relay has used it.
    #[serde(rename = "is_unused")]
    pub is_unused: bool,
    /// Every event committed before this time, in microseconds on the database's clock, is settled.
    #[serde(rename = "settled_until")]
    pub settled_until: Option<i64>,
    /// The replication slot that the relay reads, if another program created it.
    #[serde(rename = "adopted", skip_serializing_if = "Option::is_none")]
    pub adopted_slot: Option<AdoptedSlot>,
    /// The labels of the captured tables that `position` applies to.
    #[serde(rename = "tables", skip_serializing_if = "Vec::is_empty")]
    pub tables: Vec<String>,
    /// The progress of the initial snapshot, while one is running.
    #[serde(rename = "snapshot", skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<SnapshotProgress>,
}

impl CdcCheckpoint {
    /// Parses the stored JSON. Fails with an error that needs an operator if `text` is invalid.
    pub fn decode(text: &str) -> Result<Self> {
        serde_json::from_str(text).map_err(|error| {
            let hint = "Set it to NULL, which makes the next run a first one";
            Error::needs_operator(
                "invalid_log_position",
                format!("the log_position in outboxd_state is damaged: {error}"),
                hint,
            )
        })
    }

    /// Whether a relay has used `position`, in which case `--start` is ignored.
    pub fn is_in_use(&self) -> bool {
        self.position.is_some() && !self.is_unused
    }

    /// Serializes the checkpoint to the stored JSON.
    pub fn encode(&self) -> Position {
        serde_json::to_string(self).expect("a CDC checkpoint serializes to JSON").into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_json_round_trips() {
        let json = concat!(
            r#"{"place":{"lsn":7},"owes_pass":true,"is_only_progress":true,"is_unused":false,"settled_until":9,"#,
            r#""adopted":{"name":"slot","publication":null},"tables":["shop.orders"],"#,
            r#""snapshot":{"began":3,"table":1,"key":["id"],"after":["01"],"until":["ff"]}}"#
        );
        let checkpoint = CdcCheckpoint::decode(json).unwrap();
        assert!(checkpoint.is_in_use());
        assert_eq!(&*checkpoint.encode(), json);
        let snapshot = checkpoint.snapshot.unwrap();
        assert_eq!((snapshot.started_at_micros, snapshot.table_index), (3, 1));
        assert_eq!(snapshot.after_key.unwrap(), ["01"]);
        assert_eq!(snapshot.until_key.unwrap(), ["ff"]);
    }

    #[test]
    fn absent_or_unused_position_is_not_in_use() {
        for json in ["{}", r#"{"place":1,"is_unused":true}"#] {
            assert!(!CdcCheckpoint::decode(json).unwrap().is_in_use(), "{json}");
        }
    }

    #[test]
    fn invalid_json_or_incomplete_snapshot_progress_is_fatal() {
        for json in ["{", r#"{"snapshot":{"began":3}}"#] {
            let error = CdcCheckpoint::decode(json).err().unwrap();
            assert!(error.is_fatal());
            assert_eq!(error.code(), "invalid_log_position");
        }
    }
}
