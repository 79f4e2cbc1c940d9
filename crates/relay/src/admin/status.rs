//! Reads the backlog, the held events and the leader of an outbox, for `outboxd status` and for monitoring.

use std::fmt;
use std::time::Duration;

use jiff::SignedDuration;
use serde::Serialize;

use super::Admin;
use super::diagnostics::{StatusColumn, UnknownStatus, UnknownStatusScan};
use crate::cdc::LogStatus;
use crate::outbox::Backlog;
use crate::sql::{Session, define_row, sql};
use crate::store::{CdcCheckpoint, HeldTable, LeaderStatus, PipelineState};
use crate::{Capture, Result};

/// The current state of an outbox and its relay.
#[derive(Debug, Serialize)]
pub struct Status {
    /// The outbox's name.
    pub outbox: String,
    /// The capture mode in use.
    pub capture: Capture,
    /// The number of pending events. `None` if only the log records progress.
    #[serde(rename = "pending")]
    pub pending_count: Option<u64>,
    /// Whether `pending_count` is an estimate, because more than a million events are pending.
    #[serde(rename = "pending_is_estimate")]
    pub is_pending_count_estimated: bool,
    /// The age of the oldest pending event. Zero if none is pending, and `None` if the pending rows have no timestamps.
    pub oldest_pending_seconds: Option<f64>,
    /// The publish rate over the last 5 seconds.
    #[serde(rename = "rate")]
    pub events_per_second: f64,
    /// The number of held events, including those that wait behind a rejected event.
    #[serde(rename = "held")]
    pub held_event_count: u64,
    /// The number of keys with a held event.
    #[serde(rename = "held_keys")]
    pub held_key_count: u64,
    /// The number of held keys that have reached `max_attempts`, which raises an alert.
    #[serde(rename = "stuck_keys")]
    pub stuck_key_count: u64,
    /// How long the oldest held event has been held.
    pub oldest_held_seconds: Option<f64>,
    /// The reason for the last rejection of the oldest held event.
    pub held_reason: Option<String>,
    /// The rows that are neither pending, published nor held. Absent unless the table has a status column.
    pub unknown_status: Option<UnknownStatus>,
    /// The name of the relay that has the lease.
    pub leader: Option<String>,
    /// The last leader's lease expired without being released: it was killed, or cannot use the database.
    #[serde(skip)]
    pub is_lease_expired: bool,
    /// The label of the broker that the last leader recorded.
    pub broker: Option<String>,
    /// Why the leader cannot publish.
    #[serde(rename = "trouble")]
    pub last_error: Option<String>,
    /// The leader's warnings about preconditions that do not hold. They raise an alert, and delivery continues.
    pub warnings: Vec<String>,
    /// The leader has sent an alert, and not yet its recovery.
    #[serde(skip)]
    pub is_alerting: bool,
    /// Under CDC, every event that was committed more than this many seconds ago is settled.
    pub lag_seconds: Option<f64>,
    /// The table that the initial snapshot is reading, while that snapshot runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_table: Option<String>,
    /// The state of the replication log. Present under CDC, and while a replication slot exists for this outbox.
    pub log: Option<LogStatus>,
    /// The oldest open transaction. It prevents the removal of old row versions, and its events are not visible yet.
    pub oldest_transaction: Option<OpenTransaction>,
}

/// A transaction that has been open for at least a second.
#[derive(Debug, Serialize)]
pub struct OpenTransaction {
    /// The server's id for the connection.
    #[serde(rename = "session")]
    pub session_id: i64,
    /// The session's database user.
    pub user: Option<String>,
    /// The client, as the server identifies it.
    pub client: Option<String>,
    /// How long the transaction has been open.
    #[serde(rename = "seconds")]
    pub age_seconds: f64,
}

impl fmt::Display for OpenTransaction {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let identity: Vec<&str> = [&self.user, &self.client].into_iter().flatten().map(String::as_str).collect();
        let age = SignedDuration::from_secs(self.age_seconds as i64);
        write!(
            formatter,
            "session {} ({}) has had a transaction open for {age:#}",
            self.session_id,
            identity.join(", ")
        )
    }
}

impl Status {
    /// The rows with an unknown status, if there are any.
    pub fn get_unknown_status_rows(&self) -> Option<&UnknownStatus> {
        self.unknown_status.as_ref().filter(|unknown| unknown.row_count > 0)
    }
}

impl Admin {
    /// Reads the outbox's status. A held key counts as stuck after `max_attempts`.
    pub async fn get_status(&mut self, max_attempts: u32) -> Result<Status> {
        self.sample_status(max_attempts, &mut UnknownStatusScan::default()).await
    }

    /// Like [`Self::get_status`], for repeated calls, each of which resumes `scan`.
    pub async fn sample_status(&mut self, max_attempts: u32, scan: &mut UnknownStatusScan) -> Result<Status> {
        let PipelineState { token, leader, broker, leader_status, cdc_checkpoint, checkpoint, .. } =
            self.read_state().await?;
        let Self { session, pipeline, held_table, replication_log, .. } = self;
        let backlog = pipeline.read_known_backlog(session, checkpoint.as_ref()).await?;
        let held_totals = HeldTotals::read(session, held_table, max_attempts).await?;
        let unknown_status = match pipeline.get_outbox().and_then(|outbox| StatusColumn::find(session.dialect, outbox))
        {
            Some(column) => Some(column.count_unknown(session, scan).await?),
            None => None,
        };
        let is_cdc = cdc_checkpoint.is_some() || (pipeline.is_cdc && leader.is_none());
        let CdcCheckpoint { position, settled_until, snapshot, tables, .. } = cdc_checkpoint.unwrap_or_default();
        let log = match replication_log {
            Some(log) => Some(log.read_status(session, pipeline, position.as_ref()).await?),
            None => None,
        };
        let now = session.read_clock_micros().await?;
        let compute_age = |micros: i64| micros_to_seconds(now - micros);
        let leader_status = if leader.is_some() { leader_status } else { LeaderStatus::default() };
        let get_oldest_pending_age = |backlog: &Backlog| match backlog.pending_count {
            0 => Some(0.0),
            _ => backlog.oldest_created_at.map(|time| compute_age(time.as_microsecond())),
        };
        Ok(Status {
            outbox: pipeline.name.clone(),
            capture: if is_cdc { Capture::Cdc } else { Capture::Poll },
            pending_count: backlog.as_ref().map(|backlog| backlog.pending_count),
            is_pending_count_estimated: backlog.as_ref().is_some_and(|backlog| backlog.is_estimate),
            oldest_pending_seconds: backlog.as_ref().and_then(get_oldest_pending_age),
            events_per_second: leader_status.events_per_second,
            held_event_count: held_totals.event_count,
            held_key_count: held_totals.key_count,
            stuck_key_count: held_totals.stuck_key_count,
            oldest_held_seconds: held_totals.oldest_held_at_micros.map(compute_age),
            held_reason: held_totals.oldest_reason,
            unknown_status,
            is_lease_expired: token.is_some() && leader.is_none(),
            leader,
            broker,
            last_error: leader_status.last_error,
            warnings: leader_status.warnings,
            is_alerting: leader_status.is_alerting,
            lag_seconds: settled_until.map(compute_age),
            snapshot_table: snapshot.and_then(|snapshot| tables.into_iter().nth(snapshot.table_index)),
            log: log.filter(|log| is_cdc || log.slot.is_some()),
            oldest_transaction: find_oldest_transaction(session).await,
        })
    }
}

#[derive(Default)]
struct HeldTotals {
    event_count: u64,
    key_count: u64,
    stuck_key_count: u64,

    oldest_held_at_micros: Option<i64>,
    oldest_reason: Option<String>,
}

impl HeldTotals {
    async fn read(
        session: &mut Session,
        HeldTable { table, outbox_condition, .. }: &HeldTable,
        max_attempts: u32,
    ) -> Result<Self> {
        let template = "SELECT held_at, reason FROM {table} WHERE {outbox_condition} ORDER BY seq LIMIT 1";
        let oldest_query = sql!(template, table, outbox_condition);
        let Some((oldest_held_at_micros, oldest_reason)) =
            session.fetch_optional::<(i64, Option<String>)>(&oldest_query).await?
        else {
            return Ok(Self::default());
        };
        let template = "SELECT count(*), count(DISTINCT lane), count(DISTINCT CASE WHEN attempts >= {max} THEN lane END) \
                        FROM {table} WHERE {outbox_condition}";
        let query = sql!(template, max = i64::from(max_attempts), table, outbox_condition);
        let (event_count, key_count, stuck_key_count) = session.fetch_one::<(i64, i64, i64)>(&query).await?;
        Ok(Self {
            event_count: event_count.cast_unsigned(),
            key_count: key_count.cast_unsigned(),
            stuck_key_count: stuck_key_count.cast_unsigned(),
            oldest_held_at_micros: Some(oldest_held_at_micros),
            oldest_reason,
        })
    }
}

define_row! {
    struct TransactionRow {
        session_id: i64,
        user: Option<String>,
        client: Option<String>,
        age_micros: i64,
    }
}

async fn find_oldest_transaction(session: &mut Session) -> Option<OpenTransaction> {
    const MIN_REPORTED_AGE: Duration = Duration::from_secs(1);
    let template = session.dialect.oldest_transaction_query?;
    // Errors are ignored: the query needs a privilege that a relay does not otherwise need, and on MySQL it fails on
    // some text in other sessions' statements.
    let TransactionRow { session_id, user, client, age_micros } =
        session.fetch_optional::<TransactionRow>(&sql!(template)).await.ok()??;
    let client = client.filter(|client| !client.is_empty());
    let age_seconds = micros_to_seconds(age_micros);
    (age_seconds >= MIN_REPORTED_AGE.as_secs_f64()).then_some(OpenTransaction { session_id, user, client, age_seconds })
}

/// Converts with millisecond precision. Clamps at zero, because `micros` is a difference between two clocks.
fn micros_to_seconds(micros: i64) -> f64 {
    (micros.max(0) / 1000) as f64 / 1000.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn age_is_truncated_to_milliseconds_and_never_negative() {
        assert_eq!([1_500_999, 999, -2_000_000].map(micros_to_seconds), [1.5, 0.0, 0.0]);
    }
}
