//! Requests from other relays to the leader, which they make by writing to the state row.

use super::{LastRun, LeaderStatus, StateTables};
use crate::Result;
use crate::pipeline::Pipeline;
use crate::sql::{Session, sql};

/// The parts of the state row that a standby may change.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Signals {
    /// The fingerprint of the recorded destination. It changes when another relay is started with `reconfigure`.
    pub destination_fingerprint: Option<String>,
    /// See [`LeaderStatus::is_takeover_requested`].
    pub is_takeover_requested: bool,
}

impl Signals {
    /// Reads the signals from the state row of `pipeline`. Returns the default if there is no row.
    pub async fn read(session: &mut Session, pipeline: &Pipeline) -> Result<Self> {
        let StateTables { state, outbox_key, .. } = StateTables::for_outbox(session.dialect, &pipeline.table);
        let query =
            sql!("SELECT last_run, bulletin FROM {state} WHERE outbox = {key}", state = state.sql, key = outbox_key);
        let row = session.fetch_optional::<(Option<String>, Option<String>)>(&query).await?;
        let Some((last_run_json, leader_status_json)) = row else { return Ok(Self::default()) };
        let destination = LastRun::parse(last_run_json.as_deref()).destination;
        Ok(Self {
            destination_fingerprint: destination.map(|destination| destination.get_fingerprint()),
            is_takeover_requested: LeaderStatus::parse(leader_status_json.as_deref()).is_takeover_requested,
        })
    }
}
