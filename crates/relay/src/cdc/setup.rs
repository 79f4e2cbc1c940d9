//! Enables, validates and disables CDC.

use outboxd_core::Error;

use super::{PreparedLog, ReplicationLog};
use crate::changes::TableChangeSource;
use crate::pipeline::Pipeline;
use crate::sql::Session;
use crate::store::{CdcCheckpoint, Lease, LeaseUpdate, PipelineState};
use crate::{Config, Result, Start};

/// Makes the server retain its log from now on, so that the first run misses no event. Returns the created objects.
pub async fn initialize(
    session: &mut Session,
    config: &Config,
    pipeline: &Pipeline,
    log: &dyn ReplicationLog,
) -> Result<Vec<String>> {
    check(session, config, pipeline, log).await?;
    if pipeline.adopted_slot.is_some() {
        return Ok(Vec::new());
    }
    let state = PipelineState::read_or_create(session, pipeline).await?;
    // A running relay repairs its own log position.
    if state.cdc_checkpoint.is_some() && state.leader.is_some() {
        return Ok(Vec::new());
    }
    let PreparedLog { position, is_new, created_objects } =
        log.prepare(session, &config.database, pipeline, None).await?;
    // Starting from an old position would publish again every event that has been polled since.
    if state.cdc_checkpoint.is_some() || !(is_new || pipeline.relies_on_log()) {
        return Ok(created_objects);
    }
    if let (state @ PipelineState { cdc_checkpoint: None, .. }, Some(lease)) =
        Lease::acquire_if_free(session, pipeline).await?
    {
        let needs_table_scan = state.has_moved
            || match pipeline.get_outbox() {
                Some(outbox) => outbox.read_backlog(session, state.checkpoint.as_ref()).await?.pending_count > 0,
                None => true,
            };
        let checkpoint =
            CdcCheckpoint { position: Some(position), needs_table_scan, is_unused: true, ..CdcCheckpoint::default() };
        lease
            .renew(session, LeaseUpdate { log_position: Some(&checkpoint.encode()), ..LeaseUpdate::default() })
            .await?;
        lease.release(session).await?;
    }
    Ok(created_objects)
}

/// Fails if the server, the user or a captured table does not meet a requirement of CDC.
pub async fn check(
    session: &mut Session,
    config: &Config,
    pipeline: &Pipeline,
    log: &dyn ReplicationLog,
) -> Result<()> {
    log.check(session, &config.database, pipeline).await?;
    match pipeline.get_changes() {
        Some(changes) => changes.check(session).await,
        None => Ok(()),
    }
}

/// Returns where this run starts, or `None` if the stored progress decides that. Rejects a run that would republish or
/// skip a whole table.
pub fn resolve_start(
    pipeline: &Pipeline,
    stored: Option<&CdcCheckpoint>,
    start: Option<&Start>,
) -> Result<Option<Start>> {
    let table = &pipeline.table;
    let start = start.cloned();
    if pipeline.relies_on_log() {
        if let Some(stored) = stored.filter(|stored| stored.is_in_use()) {
            if let Some(changes) = pipeline.get_changes() {
                require_same_tables(stored, changes)?;
            }
            return Ok(None);
        }
        if pipeline.get_changes().is_some() && start.is_none() {
            let hint = "Pass --start beginning to begin with a snapshot of their rows, or --start now for changes only";
            return Err(Error::invalid_config("start", "this is the first run for these tables", hint));
        }
        let message = format!("{table} does not record what has been published, and this is its first run");
        let hint = "Pass --start beginning to publish the rows that it has, or --start now for new ones only";
        let start = start.or(pipeline.has_marker_column().then_some(Start::Beginning));
        return match start {
            Some(start) => Ok(Some(start)),
            None => Err(Error::invalid_config("start", message, hint)),
        };
    }
    if stored.is_some_and(|stored| stored.is_sole_progress_record) {
        let message =
            format!("{table} has been published from the log without its rows being marked, so they all look pending");
        let hint =
            "Use --capture cdc with --after-publish keep as before, or publish them again with --drain --start-over";
        return Err(Error::invalid_config("capture", message, hint));
    }
    if start.is_some_and(|start| start != Start::Beginning) {
        let message = format!("{table} records which rows are pending, and none of them is ever skipped");
        return Err(Error::invalid_config("start", message, "Leave the setting out"));
    }
    Ok(None)
}

/// Fails if `changes` has other tables than `stored`. A position counts the rows of exactly those tables, and the log
/// was not retained for any other.
fn require_same_tables(stored: &CdcCheckpoint, changes: &TableChangeSource) -> Result<()> {
    if stored.tables == changes.list_labels() {
        return Ok(());
    }
    let message = format!("the stored position of {} is for {}", changes.settings.name, stored.tables.join(", "));
    let hint = "Give further tables a section with a changes.name of their own, or run once with --drain --start-over";
    Err(Error::invalid_config("changes.tables", message, hint))
}

/// Clears the stored log position and lets the server discard its log. An unread slot would fill the server's disk.
pub async fn disable_cdc(
    session: &mut Session,
    log: &dyn ReplicationLog,
    pipeline: &Pipeline,
    lease: &Lease,
) -> Result<()> {
    lease.clear_log_position(session).await?;
    match log.release(session, pipeline, &lease.build_guard()).await {
        Ok(Some(dropped)) => tracing::warn!(code = "slot_dropped", "dropped {dropped}"),
        Ok(None) => {}
        Err(error) if error.is_permission_denied() => {
            tracing::error!(
                code = "abandoned_slot",
                cause = error.code(),
                "the server keeps its log for a slot that is no longer read; see `outboxd status`: {error}"
            );
        }
        Err(error) => return Err(error),
    }
    Ok(())
}
