//! The right to publish one outbox: a token in its state row, which expires by the database's clock.

use std::time::Duration;

use outboxd_core::Checkpoint;
use outboxd_core::engine::Limits;

use super::heartbeat_file::HeartbeatFile;
use super::{LastRun, LeaderStatus, PipelineState, StateTables};
use crate::Result;
use crate::pipeline::Pipeline;
use crate::sql::{Dialect, Session, Sql, build_lease_lost_error, require_guard, sql};

/// A handle with which to acquire, renew and release the lease of one outbox.
#[derive(Clone)]
pub struct Lease {
    /// The random value that the state row has while this handle owns the lease.
    pub token: i64,
    dialect: &'static Dialect,
    state_table: Sql,
    outbox_key: Sql,
    duration: Duration,
    /// False after a server restart, when the relay's in-memory state may be ahead of the server's.
    server_guard: Sql,
    /// See [`TableDefinition::guard`](crate::outbox::TableDefinition::guard).
    table_guard: Sql,
    heartbeat_file: Option<HeartbeatFile>,
}

/// The values that a renewal also stores. A field that is `None` leaves its column unchanged.
#[derive(Clone, Copy, Default)]
pub struct LeaseUpdate<'a> {
    /// The checkpoint of a cursor table.
    pub checkpoint: Option<&'a Checkpoint>,
    /// An encoded [`CdcCheckpoint`](super::CdcCheckpoint).
    pub log_position: Option<&'a str>,
    /// The label of the broker that events were published to.
    pub broker: Option<&'a str>,
    /// The leader's current status.
    pub leader_status: Option<&'a LeaderStatus>,
}

impl Lease {
    /// Creates a handle with a new token, without acquiring the lease.
    pub fn new(
        dialect: &'static Dialect,
        pipeline: &Pipeline,
        state: &PipelineState,
        duration: Duration,
    ) -> Result<Self> {
        let server_guard = state.build_server_guard(dialect)?;
        let table_guard = pipeline.definition.guard.clone();
        let heartbeat_file = state.heartbeat_file.clone();
        let StateTables { state, outbox_key, .. } = StateTables::for_outbox(dialect, &pipeline.table);
        let token = uuid::Uuid::new_v4().as_u64_pair().1.cast_signed() & i64::MAX;
        Ok(Self {
            token,
            dialect,
            state_table: state.sql,
            outbox_key,
            duration,
            server_guard,
            table_guard,
            heartbeat_file,
        })
    }

    /// Acquires the lease for a command, unless a relay has it. Also returns the state from before the attempt.
    pub async fn acquire_if_free(session: &mut Session, pipeline: &Pipeline) -> Result<(PipelineState, Option<Self>)> {
        let state = PipelineState::read_or_create(session, pipeline).await?;
        let lease = Self::new(session.dialect, pipeline, &state, Limits::default().lease_duration)?;
        let is_acquired = state.leader.is_none()
            && lease.try_acquire(session, &state, &Self::format_holder_name(), &state.last_run).await?;
        Ok((state, is_acquired.then_some(lease)))
    }

    /// Returns the host name and process id, which identify this process in the `leader` column.
    pub fn format_holder_name() -> String {
        format!("{} pid {}", gethostname::gethostname().to_string_lossy(), std::process::id())
    }

    /// Acquires the lease only if the state row still matches `expected_state`, whose checkpoint is then the latest.
    pub async fn try_acquire(
        &self,
        session: &mut Session,
        expected_state: &PipelineState,
        leader: &str,
        last_run: &LastRun,
    ) -> Result<bool> {
        let mut assignments =
            vec![sql!("token = {token}, leader = {leader}", token = self.token, leader = Sql::bind_text(leader))];
        let LeaderStatus { is_pruning_enabled, is_alerting, has_competing_writer, .. } = expected_state.leader_status;
        assignments.push(build_leader_status_assignment(&LeaderStatus {
            is_pruning_enabled,
            is_alerting,
            has_competing_writer,
            ..LeaderStatus::default()
        }));
        let mut last_run = last_run.clone();
        if let Some(table) = &mut last_run.table {
            table.id = expected_state.table_id;
        }
        assignments.push(sql!("last_run = {json}", json = encode_json(&last_run)));
        // This write erases the evidence that the database has moved, so it must also store the recovered checkpoint.
        if expected_state.has_moved
            && let Some(checkpoint) = &expected_state.checkpoint
        {
            assignments.push(build_checkpoint_assignment(checkpoint));
        }
        let unchanged_condition = sql!(
            "lease_until = {until} AND coalesce(token, -1) = {token} AND {has_same_run}",
            until = expected_state.stored_lease_until,
            token = expected_state.token.unwrap_or(-1),
            has_same_run = expected_state.build_same_run_condition(),
        );
        self.update_state_row(session, assignments, self.duration, unchanged_condition).await
    }

    /// Extends the lease and stores `update`. Fails if the lease is lost.
    pub async fn renew(&self, session: &mut Session, update: LeaseUpdate<'_>) -> Result<()> {
        let mut assignments = Vec::new();
        if let Some(checkpoint) = update.checkpoint {
            assignments.push(build_checkpoint_assignment(checkpoint));
        }
        if let Some(log_position) = update.log_position {
            // The write must be durable, because the server is then told that it may discard its log up to here.
            let durable_value = sql!(self.dialect.durable_value, value = Sql::bind_text(log_position));
            assignments.push(sql!("log_position = {log}", log = durable_value));
        }
        if let Some(broker) = update.broker {
            assignments.push(sql!("broker = {broker}", broker = Sql::bind_text(broker)));
        }
        if let Some(leader_status) = update.leader_status {
            assignments.push(build_leader_status_assignment(leader_status));
        }
        self.renew_with_assignments(session, assignments).await
    }

    /// Renews the lease outside a transaction. If `update` is empty and there is a heartbeat file, extends that file
    /// instead of writing to the database.
    pub async fn renew_outside_transaction(&self, session: &mut Session, update: LeaseUpdate<'_>) -> Result<()> {
        let is_idle =
            matches!(update, LeaseUpdate { checkpoint: None, log_position: None, broker: None, leader_status: None });
        match self.heartbeat_file.as_ref().filter(|_| is_idle) {
            // The file is extended before the guard is checked, so a standby that takes the lease after the check has
            // seen the extension.
            Some(file) if file.extend(self.duration).is_ok() => {
                require_guard(session, &self.build_ownership_guard()).await
            }
            _ => self.renew(session, update).await,
        }
    }

    /// Renews the lease and sets `log_position` to NULL.
    pub async fn clear_log_position(&self, session: &mut Session) -> Result<()> {
        self.renew_with_assignments(session, vec!["log_position = NULL".into()]).await
    }

    /// Begins a transaction and renews the lease in it. The lock on the state row blocks other relays until the
    /// transaction ends. If this relay freezes, the server ends the transaction before the lease expires.
    pub async fn begin_transaction(&self, session: &mut Session, update: LeaseUpdate<'_>) -> Result<()> {
        session.begin(self.duration / 2).await?;
        self.renew(session, update).await
    }

    /// Releases the lease, if this handle still owns it.
    pub async fn release(&self, session: &mut Session) -> Result<()> {
        let assignments = vec!["token = NULL, leader = NULL".into()];
        let is_released =
            self.update_state_row(session, assignments, Duration::ZERO, self.build_token_condition()).await?;
        if let Some(file) = self.heartbeat_file.as_ref().filter(|_| is_released) {
            file.remove();
        }
        Ok(())
    }

    /// Returns an expression that is true while this handle owns the lease, and the outbox's table is unchanged and
    /// fully visible.
    pub fn build_guard(&self) -> Sql {
        self.build_count_expression(Sql::join([&self.build_token_condition(), &self.table_guard], " AND "))
    }

    /// Returns an expression that is true while this handle owns the lease.
    pub fn build_ownership_guard(&self) -> Sql {
        self.build_count_expression(self.build_token_condition())
    }

    fn build_count_expression(&self, condition: Sql) -> Sql {
        sql!(
            "(SELECT count(*) FROM {state} WHERE {row})",
            state = &self.state_table,
            row = self.build_row_condition(condition)
        )
    }

    async fn renew_with_assignments(&self, session: &mut Session, assignments: Vec<Sql>) -> Result<()> {
        let is_renewed =
            self.update_state_row(session, assignments, self.duration, self.build_token_condition()).await?;
        if is_renewed { Ok(()) } else { Err(build_lease_lost_error()) }
    }

    async fn update_state_row(
        &self,
        session: &mut Session,
        mut assignments: Vec<Sql>,
        duration: Duration,
        condition: Sql,
    ) -> Result<bool> {
        assignments.push(sql!(
            "lease_until = {now} + {micros}{writer_assignment}",
            now = self.dialect.current_time_micros,
            micros = duration.as_micros() as i64,
            writer_assignment = self.dialect.state_writer_assignment
        ));
        let statement = sql!(
            "UPDATE {state} SET {assignments} WHERE {row}",
            state = &self.state_table,
            assignments = Sql::join(assignments, ", "),
            row = self.build_row_condition(condition)
        );
        Ok(session.execute(&statement).await? == 1)
    }

    fn build_token_condition(&self) -> Sql {
        sql!("token = {token}", token = self.token)
    }

    fn build_row_condition(&self, condition: Sql) -> Sql {
        sql!(
            "outbox = {key} AND {condition} AND {server_guard}",
            key = &self.outbox_key,
            condition,
            server_guard = &self.server_guard
        )
    }
}

fn build_checkpoint_assignment(checkpoint: &Checkpoint) -> Sql {
    let template = "checkpoint = {position}, checkpoint_row = {row}";
    sql!(template, position = Sql::bind_text(&*checkpoint.position), row = checkpoint.row_id)
}

fn build_leader_status_assignment(leader_status: &LeaderStatus) -> Sql {
    sql!("bulletin = {json}", json = encode_json(leader_status))
}

/// Serializes `value` and binds it as a text parameter.
pub(super) fn encode_json(value: &impl serde::Serialize) -> Sql {
    Sql::bind_text(serde_json::to_string(value).expect("stored values serialize to JSON")).into_message()
}
