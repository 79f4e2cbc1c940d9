//! The precondition checks that `init`, `run`, `doctor`, `prune` and the dry run share.

mod destination;
mod lost_state;
mod mapping;
mod order;
mod retention;
mod violation;
mod visibility;

pub use destination::{DestinationAction, DestinationCheck};
use outboxd_core::SinkCapabilities;
pub use retention::check_retention;
pub use violation::{Severity, Violation, Violations};

use crate::outbox::Outbox;
use crate::pipeline::Pipeline;
use crate::sql::Session;
use crate::store::{PipelineState, StateTables, read_last_run};
use crate::{Config, Result, RunOptions, cdc};

/// The input of each check of an outbox table.
pub struct CheckContext<'a> {
    /// The settings to check.
    pub config: &'a Config,
    /// The outbox to check.
    pub outbox: &'a Outbox,
    /// No relay has taken this outbox's lease yet.
    pub is_first_run: bool,
}

/// Checks that the outbox's events can be read completely, correctly and in order. It writes nothing, and outboxd's own
/// tables need not exist.
pub async fn check(session: &mut Session, config: &Config, pipeline: &Pipeline) -> Result<Violations> {
    // Another relay may have started since the discovery, and its held rows would look like lost state.
    let is_first_run = !pipeline.has_run && !read_last_run(session, &pipeline.table).await?.has_run();
    let mut violations = check_rows(session, config, pipeline, is_first_run).await?;
    if let Some(outbox) = pipeline.get_outbox() {
        let context = CheckContext { config, outbox, is_first_run };
        violations.list.extend(order::check(session, &context).await?);
    }
    Ok(violations)
}

/// Fails unless the rows that look settled are known to be settled. Their order does not matter to pruning.
pub async fn require_prunable(session: &mut Session, config: &Config, pipeline: &Pipeline) -> Result<()> {
    // A pruner keeps its pipeline between scans, so `pipeline.has_run` may be stale.
    let is_first_run = !read_last_run(session, &pipeline.table).await?.has_run();
    let violations = check_rows(session, config, pipeline, is_first_run).await?;
    Violations { is_prune: true, ..violations }.enforce().map(drop)
}

/// Like [`check`], and also checks the settings, tables and grants that only a relay needs.
pub async fn check_for_relay(
    session: &mut Session,
    config: &Config,
    pipeline: &Pipeline,
    capabilities: SinkCapabilities,
    options: &RunOptions,
) -> Result<Violations> {
    let mut results = vec![pipeline.build_router(session.dialect, config, capabilities).map(drop)];
    results.extend(options.retention.iter().map(|retention| check_retention(retention, pipeline)));
    let storage_result = check_storage(session, pipeline).await;
    let is_storage_usable = storage_result.is_ok();
    results.push(storage_result);
    if let Some(log) = crate::databases::find_cdc_log(config)? {
        results.push(cdc::check(session, config, pipeline, log).await);
    }
    let mut list = Vec::new();
    for error in results.into_iter().filter_map(Result::err) {
        list.push(Violation::from_error(error)?);
    }
    match check(session, config, pipeline).await {
        Ok(violations) => Ok(Violations { list: [list, violations.list].concat(), ..violations }),
        // A missing grant, which is in the list, makes these checks fail too.
        Err(_) if !is_storage_usable => Ok(Violations { list, ..Violations::default() }),
        Err(error) => Err(error),
    }
}

async fn check_rows(
    session: &mut Session,
    config: &Config,
    pipeline: &Pipeline,
    is_first_run: bool,
) -> Result<Violations> {
    let mut list = visibility::check(session, pipeline).await?;
    // Data that is partly hidden is no evidence for the other checks.
    if let Some(outbox) = pipeline.get_outbox()
        && list.iter().all(|violation| violation.severity != Severity::Fatal)
    {
        let context = CheckContext { config, outbox, is_first_run };
        list.extend(lost_state::check(session, &context).await?);
        list.extend(mapping::check(session, &context).await?);
    }
    Ok(Violations { is_first_run, is_prune: false, list })
}

/// Checks outboxd's own tables, the grants, and that the stored state can be read.
async fn check_storage(session: &mut Session, pipeline: &Pipeline) -> Result<()> {
    let tables = StateTables::for_outbox(session.dialect, &pipeline.table);
    tables.require_tables(session).await?;
    tables.require_grants(session, pipeline).await?;
    PipelineState::read(session, pipeline).await.map(drop)
}
