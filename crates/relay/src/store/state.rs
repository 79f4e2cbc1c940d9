//! An outbox's row in `outboxd_state`.

use outboxd_core::{Checkpoint, Error};
use serde::de::DeserializeOwned;

use super::heartbeat_file::HeartbeatFile;
use super::lease::encode_json;
use super::{LastRun, LeaderStatus, RecordedDestination, StateTables};
use crate::Result;
use crate::catalog::Table;
use crate::format_version::require_supported_version;
use crate::pipeline::Pipeline;
use crate::sql::{Dialect, Session, Sql, define_row, sql};
use crate::store::CdcCheckpoint;

/// The decoded state row of one outbox.
#[derive(Default)]
pub struct PipelineState {
    /// The random token of the last lease holder, or `None` if the lease was released or never acquired.
    pub token: Option<i64>,
    /// The name of the lease holder, or `None` if the lease has expired or was released.
    pub leader: Option<String>,
    /// The later of `stored_lease_until` and the heartbeat file's time.
    pub lease_until: i64,
    /// The `lease_until` column, in microseconds since 1970.
    pub stored_lease_until: i64,
    /// The heartbeat file, if the database is a file.
    pub heartbeat_file: Option<HeartbeatFile>,
    /// The cursor checkpoint for this server. It differs from the stored one if `has_moved` is true.
    pub checkpoint: Option<Checkpoint>,
    /// The checkpoint was made on another server, or for another table with this name.
    pub has_moved: bool,
    /// The current id of the outbox's table.
    pub table_id: Option<i64>,
    /// The settings that the last leader stored.
    pub last_run: LastRun,
    /// The JSON of `last_run` as it is stored.
    stored_last_run: Option<String>,
    /// The CDC progress. Present while CDC is enabled.
    pub cdc_checkpoint: Option<CdcCheckpoint>,
    /// The label of the last broker that confirmed an event. A file or standard output is not recorded.
    pub broker: Option<String>,
    /// The status that the last leader stored, in the `bulletin` column.
    pub leader_status: LeaderStatus,
    /// The value of [`Dialect::server_epoch`], which changes whenever the server may have lost commits. It is `None` on
    /// a standby database server.
    pub server_epoch: Option<String>,
}

define_row! {
    /// The columns that [`PipelineState::read`] selects.
    struct StateRow {
        format_version: i64,
        token: Option<i64>,
        leader: Option<String>,
        lease_until: i64,
        checkpoint_position: Option<String>,
        checkpoint_row_id: Option<i64>,
        is_from_other_server: bool,
        broker: Option<String>,
        server_epoch: Option<String>,
        cdc_checkpoint_json: Option<String>,
        leader_status_json: Option<String>,
        last_run_json: Option<String>,
        now_micros: i64,
        table_id: Option<i64>,
        database_file: Option<String>,
    }
}

impl PipelineState {
    /// Reads the state row. Returns `None` until a relay has first tried to acquire the lease.
    pub async fn read(session: &mut Session, pipeline: &Pipeline) -> Result<Option<Self>> {
        let dialect = session.dialect;
        let tables = StateTables::for_outbox(session.dialect, &pipeline.table);
        let query = sql!(
            "SELECT format_version, token, leader, lease_until, checkpoint, \
             checkpoint_row, {has_moved}, broker, {server_epoch}, log_position, bulletin, last_run, {now}, {table_id}, \
             {database_file} \
             FROM {state} WHERE outbox = {key}",
            now = dialect.current_time_micros,
            table_id = pipeline.table.build_check_sql(dialect.table_checks.table_id_expression),
            database_file = dialect.database_file,
            has_moved = dialect.state_moved_condition,
            server_epoch = dialect.server_epoch,
            state = &tables.state.sql,
            key = &tables.outbox_key,
        );
        let row = session
            .fetch_optional::<StateRow>(&query)
            .await
            .map_err(|error| tables.add_grants_hint(error, pipeline))?;
        let Some(row) = row else { return Ok(None) };
        require_supported_version(&tables.state, row.format_version)?;
        let mut state = Self::decode(row, &pipeline.table.pipeline_id)?;
        if state.has_moved
            && let Some(outbox) = pipeline.get_outbox()
            && let Some(cursor) = outbox.get_cursor()
            && let Some(checkpoint) = &state.checkpoint
        {
            state.checkpoint = Some(cursor.recover_moved_checkpoint(session, outbox, checkpoint).await?);
        }
        Ok(Some(state))
    }

    fn decode(row: StateRow, pipeline_id: &str) -> Result<Self> {
        let heartbeat_file = row.database_file.map(|file| HeartbeatFile::new(&file, pipeline_id));
        let active_heartbeat_file = heartbeat_file.as_ref().filter(|_| row.token.is_some());
        let lease_until = active_heartbeat_file.and_then(HeartbeatFile::read_expiry).unwrap_or(0).max(row.lease_until);
        let last_run = LastRun::parse(row.last_run_json.as_deref());
        let recorded_table_id = last_run.table.as_ref().and_then(|table| table.id);
        Ok(Self {
            token: row.token,
            leader: row.leader.filter(|_| lease_until > row.now_micros),
            lease_until,
            stored_lease_until: row.lease_until,
            heartbeat_file,
            checkpoint: row
                .checkpoint_position
                .map(|position| Checkpoint { position: position.into(), row_id: row.checkpoint_row_id }),
            has_moved: row.is_from_other_server || (recorded_table_id.is_some() && recorded_table_id != row.table_id),
            table_id: row.table_id,
            last_run,
            stored_last_run: row.last_run_json,
            cdc_checkpoint: row.cdc_checkpoint_json.as_deref().map(CdcCheckpoint::decode).transpose()?,
            broker: row.broker,
            server_epoch: row.server_epoch,
            leader_status: LeaderStatus::parse(row.leader_status_json.as_deref()),
        })
    }

    /// Returns a condition that holds until the server may have lost commits, which could include this state.
    pub fn build_server_guard(&self, dialect: &Dialect) -> Result<Sql> {
        let server_epoch = self
            .server_epoch
            .as_ref()
            .ok_or_else(|| Error::unavailable("the server is a read-only standby").with_code("database_read_only"))?;
        Ok(sql!(
            "{current_epoch} = {expected_epoch}",
            current_epoch = dialect.server_epoch,
            expected_epoch = Sql::bind_text(server_epoch)
        ))
    }

    /// A condition that holds while `last_run` is as it was read.
    pub fn build_same_run_condition(&self) -> Sql {
        sql!(
            "coalesce(last_run, '') = {json}",
            json = Sql::bind_text(self.stored_last_run.as_deref().unwrap_or_default())
        )
    }

    /// Stores `destination` without acquiring the lease. Returns false if `token` or `last_run` has changed since the
    /// row was read.
    pub async fn replace_destination(
        &self,
        session: &mut Session,
        pipeline: &Pipeline,
        destination: RecordedDestination,
    ) -> Result<bool> {
        let mut last_run = self.last_run.clone();
        last_run.destination = Some(destination);
        self.update_without_lease(session, pipeline, sql!("last_run = {json}", json = encode_json(&last_run))).await
    }

    /// Tells the leader, which cannot reach the broker, that a standby can reach it.
    pub async fn request_takeover(&self, session: &mut Session, pipeline: &Pipeline) -> Result<()> {
        let leader_status = LeaderStatus { is_takeover_requested: true, ..self.leader_status.clone() };
        self.update_without_lease(session, pipeline, sql!("bulletin = {json}", json = encode_json(&leader_status)))
            .await?;
        Ok(())
    }

    async fn update_without_lease(&self, session: &mut Session, pipeline: &Pipeline, assignment: Sql) -> Result<bool> {
        let StateTables { state, outbox_key, .. } = StateTables::for_outbox(session.dialect, &pipeline.table);
        let statement = sql!(
            "UPDATE {state} SET {assignment}{writer_assignment} \
             WHERE outbox = {key} AND coalesce(token, -1) = {token} AND {has_same_run}",
            state = state.sql,
            assignment,
            // Updating `written_by` would hide from the next leader that the database was restored on another server.
            writer_assignment = if self.has_moved { "" } else { session.dialect.state_writer_assignment },
            key = outbox_key,
            token = self.token.unwrap_or(-1),
            has_same_run = self.build_same_run_condition(),
        );
        Ok(session.execute(&statement).await? == 1)
    }

    /// Reads the state row, and inserts it first if it is missing.
    pub async fn read_or_create(session: &mut Session, pipeline: &Pipeline) -> Result<Self> {
        if let Some(state) = Self::read(session, pipeline).await? {
            return Ok(state);
        }
        let tables = StateTables::for_outbox(session.dialect, &pipeline.table);
        let version = tables.read_format_version(session).await?;
        let StateTables { state, outbox_key, .. } = tables;
        let template = "INSERT INTO {state} (outbox, format_version, lease_until) VALUES ({key}, {version}, 0)";
        // The insert fails if another relay has just inserted the row, so its error matters only if the row is missing.
        let insert_result = session.execute(&sql!(template, state = state.sql, key = outbox_key, version)).await;
        let build_missing_error =
            || insert_result.err().unwrap_or(Error::unavailable("the state row was deleted just after it was created"));
        Self::read(session, pipeline).await?.ok_or_else(build_missing_error)
    }
}

/// Reads the settings of the last leader of `table`. Returns the default if none can be read.
pub async fn read_last_run(session: &mut Session, table: &Table) -> Result<LastRun> {
    Ok(read_json_column(session, table, "last_run").await?.unwrap_or_default())
}

/// Reads the CDC checkpoint of `table`. Returns `None` if none can be read.
pub async fn read_cdc_checkpoint(session: &mut Session, table: &Table) -> Result<Option<CdcCheckpoint>> {
    read_json_column(session, table, "log_position").await
}

/// Reads a JSON column of the state row before the outbox is discovered. A missing table, a missing privilege or
/// invalid JSON gives `None`, because later checks report those.
async fn read_json_column<T: DeserializeOwned + Send>(
    session: &mut Session,
    table: &Table,
    column: &'static str,
) -> Result<Option<T>> {
    let StateTables { state, outbox_key, .. } = StateTables::for_outbox(session.dialect, table);
    if !state.exists(session).await? {
        return Ok(None);
    }
    let query = sql!("SELECT {column} FROM {state} WHERE outbox = {key}", column, state = state.sql, key = outbox_key);
    match session.fetch_optional::<Option<String>>(&query).await {
        Err(error) if error.is_permission_denied() => Ok(None),
        result => Ok(result?.flatten().and_then(|json| serde_json::from_str(&json).ok())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_row() -> StateRow {
        StateRow {
            format_version: 2,
            token: Some(7),
            leader: Some("host pid 1".into()),
            lease_until: 100,
            checkpoint_position: None,
            checkpoint_row_id: None,
            is_from_other_server: false,
            broker: None,
            server_epoch: None,
            cdc_checkpoint_json: None,
            leader_status_json: None,
            last_run_json: Some(r#"{"table":{"id":5}}"#.into()),
            now_micros: 99,
            table_id: Some(5),
            database_file: None,
        }
    }

    #[test]
    fn expired_lease_has_no_leader() {
        let get_leader =
            |now_micros| PipelineState::decode(StateRow { now_micros, ..build_row() }, "outbox").unwrap().leader;
        assert_eq!(get_leader(99).as_deref(), Some("host pid 1"));
        assert_eq!(get_leader(100), None);
    }

    #[test]
    fn state_has_moved_if_the_server_or_the_recorded_table_id_differs() {
        let has_moved = |row| PipelineState::decode(row, "outbox").unwrap().has_moved;
        assert!(!has_moved(build_row()));
        assert!(!has_moved(StateRow { last_run_json: None, ..build_row() }));
        assert!(has_moved(StateRow { table_id: Some(6), ..build_row() }));
        assert!(has_moved(StateRow { is_from_other_server: true, ..build_row() }));
    }
}
