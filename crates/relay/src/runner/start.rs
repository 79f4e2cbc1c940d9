//! Starts a term: the start-up checks, the wait for the lease, and the switch between polling and CDC.

use std::sync::Arc;
use std::time::Duration;

use outboxd_core::engine::{EngineConfig, EngineMode, Limits, RejectionPolicy};
use outboxd_core::{Error, Source};

use super::Relay;
use super::broker_monitor::BrokerMonitor;
use super::standby::{AcquireResult, AcquiredLease, Standby};
use super::supervisor::{DefinitionCheckingSource, Supervisor};
use crate::discovery::PipelineLocation;
use crate::leader_loop::LeaderLoop;
use crate::pipeline::Pipeline;
use crate::preflight::{self, DestinationCheck};
use crate::sql::Session;
use crate::store::{HeldTable, Lease, PipelineState, Signals, SqlStore};
use crate::{Capture, Config, Finding, Result, cdc, databases};

/// The settle delay for an outbox whose rows are never updated.
const READ_ONLY_SETTLE_DELAY: Duration = Duration::from_millis(200);
/// Maximum unsettled events for an outbox whose rows are never updated.
const READ_ONLY_MAX_UNSETTLED_EVENTS: usize = 131_072;

/// A term that is ready to run.
pub struct StartedTerm {
    /// The loop that publishes events.
    pub leader_loop: Box<LeaderLoop>,
    /// The checks that run concurrently with `leader_loop`.
    pub supervisor: Supervisor,
    /// Whether the term only publishes the rest of the log, before a switch to polling.
    pub is_log_drain: bool,
}

/// A pipeline that has passed the start-up checks.
struct CheckedPipeline {
    config: Config,
    pipeline: Arc<Pipeline>,
    warnings: Vec<Finding>,
}

/// Adds the `--start-over` alternative to an `error` that prevents publishing the log before a switch to polling.
pub fn add_capture_switch_hint(error: Error) -> Error {
    let Some(hint) = error.hint() else { return error };
    Error::needs_operator(
        error.code(),
        format!("the log must be published before a switch to polling, but {}", error.message()),
        format!(
            "{hint}\n\nTo switch anyway, and give up the events whose rows were deleted, run once with \
             --capture poll --drain --start-over"
        ),
    )
}

impl Relay {
    /// Runs the start-up checks, and waits for the lease.
    ///
    /// `lease` is the one that this relay last requested, which it may reacquire without waiting.
    pub(super) async fn start_term(
        &mut self,
        lease: &mut Option<Lease>,
        broker_monitor: &mut BrokerMonitor,
    ) -> Result<AcquireResult<Box<StartedTerm>>> {
        let mut session = databases::connect(&self.config.database, false).await?;
        let mut checked = self.check_pipeline(&mut session).await?;
        let destination_check =
            DestinationCheck { config: &checked.config, destination: &self.destination, options: &self.options };
        let reporter = &mut self.reporter;
        let mut standby =
            Standby { pipeline: &checked.pipeline, destination_check, broker_monitor, reporter, last_lease: lease };
        let acquired = match standby.wait_for_lease(&mut session).await? {
            AcquireResult::Acquired(acquired) => acquired,
            AcquireResult::DrainedByOther { held_keys } => return Ok(AcquireResult::DrainedByOther { held_keys }),
            AcquireResult::Recheck => return Ok(AcquireResult::Recheck),
        };
        // Another relay may have switched the mode since it was read.
        if self.config.capture.is_none() && acquired.previous_state.cdc_checkpoint.is_some() != checked.pipeline.is_cdc
        {
            return Ok(AcquireResult::Recheck);
        }
        let table = &checked.pipeline.table;
        if let Some(recorded_table) =
            acquired.previous_state.last_run.table.as_ref().filter(|recorded_table| recorded_table.name != table.name)
        {
            tracing::warn!(
                code = "table_renamed",
                "{table} was renamed from {}, and continues with that table's state",
                recorded_table.name
            );
        }
        if self.options.drain {
            let backlog =
                checked.pipeline.read_known_backlog(&mut session, acquired.previous_state.checkpoint.as_ref()).await?;
            if let Some(backlog) = backlog {
                self.reporter.set_pending_count(backlog.pending_count);
            }
        }
        let log_drain = self.prepare_log_drain(&mut session, &mut checked, &acquired.previous_state).await;
        let is_log_drain = log_drain.map_err(add_capture_switch_hint)?;
        let (leader_loop, supervisor) =
            self.start_leader_loop(session, checked, acquired, broker_monitor.clone(), is_log_drain).await?;
        Ok(AcquireResult::Acquired(Box::new(StartedTerm { leader_loop, supervisor, is_log_drain })))
    }

    async fn check_pipeline(&mut self, session: &mut Session) -> Result<CheckedPipeline> {
        let location = PipelineLocation::find(session, &self.config).await?;
        let mut config = location.resolve_capture(session, &self.config).await?;
        if self.options.start_over {
            // The stored position, which shows the mode, is about to be deleted.
            self.config.capture = config.capture.or(Some(Capture::Poll));
            self.config.after_publish = config.after_publish;
            config = self.config.clone();
        }
        self.config.adopted.clone_from(&config.adopted);
        let pipeline = Arc::new(location.discover(session, &config, self.anomalies.clone()).await?);
        let Self { destination, options, reporter, .. } = self;
        DestinationCheck { config: &config, destination, options }
            .check_local_output(&pipeline, &PipelineState::default())?;
        let sink_capabilities = destination.sink_factory.get_capabilities();
        let warnings =
            preflight::check_for_relay(session, &config, &pipeline, sink_capabilities, options).await?.enforce()?;
        if let Some(log) = databases::find_cdc_log(&config)? {
            log.require_no_other_reader(session, &pipeline).await?;
        }
        let cdc_checkpoint = PipelineState::read(session, &pipeline).await?.and_then(|state| state.cdc_checkpoint);
        cdc::resolve_start(&pipeline, cdc_checkpoint.as_ref().filter(|_| !options.start_over), options.start.as_ref())?;
        if reporter.record_start() {
            tracing::info!(
                code = "relay_started",
                "relaying {} of {} to {}",
                pipeline.table,
                config.database,
                destination.label
            );
            pipeline.log_startup_summary(session).await?;
        }
        Ok(CheckedPipeline { config, pipeline, warnings })
    }

    /// A row that was deleted in its own transaction exists only in the log, which a switch to polling discards.
    ///
    /// If this relay polls and the log may have unpublished events, changes `checked` to CDC and returns true.
    async fn prepare_log_drain(
        &self,
        session: &mut Session,
        checked: &mut CheckedPipeline,
        state: &PipelineState,
    ) -> Result<bool> {
        let is_drained = state.token.is_some() && state.token == self.log_drain_lease_token;
        let is_switch = !checked.pipeline.is_cdc && !is_drained && !self.options.start_over;
        let position = state
            .cdc_checkpoint
            .as_ref()
            .and_then(|cdc_checkpoint| cdc_checkpoint.position.as_ref())
            .filter(|_| is_switch);
        let Some((position, log)) =
            position.zip(databases::find_driver(&checked.config.database)?.get_replication_log())
        else {
            return Ok(false);
        };
        let config = Config { capture: Some(Capture::Cdc), ..checked.config.clone() };
        let location = PipelineLocation::find(session, &config).await?;
        let pipeline = Arc::new(location.discover(session, &config, self.anomalies.clone()).await?);
        let status = log.read_status(session, &pipeline, Some(position)).await?;
        if let Some(problem) = status.problem.filter(|_| !status.can_resume) {
            tracing::warn!(
                code = "log_position_lost",
                "{problem}; switching to polling, which publishes only the rows that are in the table"
            );
            return Ok(false);
        }
        cdc::check(session, &config, &pipeline, log).await?;
        tracing::info!(code = "draining_log", "publishing the rest of the log before the switch to polling");
        checked.config = config;
        checked.pipeline = pipeline;
        Ok(true)
    }

    async fn start_leader_loop(
        &mut self,
        mut session: Session,
        CheckedPipeline { config, pipeline, warnings }: CheckedPipeline,
        AcquiredLease { lease, previous_state: state, run_record, requested_at }: AcquiredLease,
        broker_monitor: BrokerMonitor,
        is_log_drain: bool,
    ) -> Result<(Box<LeaderLoop>, Supervisor)> {
        let source = self.open_source(&mut session, &pipeline, &lease, state).await?;
        let source = Box::new(DefinitionCheckingSource {
            source: match pipeline.get_outbox() {
                Some(outbox) => outbox.record_identities(source),
                None => source,
            },
            config: config.clone(),
            pipeline: pipeline.clone(),
            lease_condition: lease.build_ownership_guard(),
        });
        let Self { destination, options, reporter, .. } = self;
        let sink_capabilities = destination.sink_factory.get_capabilities();
        let engine_config = EngineConfig {
            limits: adjust_limits(options.limits.clone(), &pipeline),
            mode: EngineMode {
                drain: options.drain || is_log_drain,
                rejection_policy: RejectionPolicy::Hold,
                read_while_settling: !(session.dialect.reuses_row_ids && pipeline.deletes_rows()),
                lists_published_rows: !pipeline.is_read_only(),
                keeps_confirmed: reporter.observer.is_some(),
            },
            router: pipeline.build_router(session.dialect, &config, sink_capabilities)?,
            held_keys: HeldTable::new(session.dialect, pipeline.clone()).list_key_summaries(&mut session).await?,
            seed: fastrand::u64(..),
        };
        let broker_label = destination.sink_factory.is_broker().then(|| destination.label.clone());
        let leader_status_provider = reporter.create_leader_status_provider(options.retention.is_some());
        let store = SqlStore::new(session, pipeline.clone(), lease, broker_label, leader_status_provider);
        let signals = store.watch_signals(Signals {
            destination_fingerprint: run_record.destination.map(|destination| destination.get_fingerprint()),
            is_takeover_requested: false,
        });
        let stats = reporter.stats.clone();
        let supervisor = Supervisor {
            config,
            options: options.clone(),
            sink_capabilities,
            pipeline,
            broker_monitor,
            signals,
            stats,
            warnings,
        };
        let slow_read_threshold = supervisor.config.tuning.slow_read_threshold;
        let leader_loop =
            LeaderLoop::start(destination, engine_config, source, store, requested_at, slow_read_threshold)?;
        Ok((leader_loop, supervisor))
    }

    /// Opens the source for this relay's capture mode. It may switch the stored mode, which requires `lease`.
    async fn open_source(
        &mut self,
        session: &mut Session,
        pipeline: &Arc<Pipeline>,
        lease: &Lease,
        mut state: PipelineState,
    ) -> Result<Box<dyn Source>> {
        if state.cdc_checkpoint.take_if(|_| self.options.start_over).is_some() {
            tracing::warn!(
                code = "starting_over",
                "starting over: events after the stored position that are only in the log will not be published"
            );
        }
        let start = cdc::resolve_start(pipeline, state.cdc_checkpoint.as_ref(), self.options.start.as_ref())?;
        let log = databases::find_driver(&self.config.database)?.get_replication_log();
        if !pipeline.is_cdc || self.options.start_over {
            if let Some(log) = log {
                cdc::disable_cdc(session, log, pipeline, lease).await?;
            }
            self.options.start_over = false;
        }
        let connector = databases::create_connector(&self.config.database);
        let session = connector.connect().await?;
        match log.filter(|_| pipeline.is_cdc) {
            Some(log) => Ok(cdc::CdcSource::create_source(
                session,
                connector,
                log,
                pipeline.clone(),
                state,
                start,
                cdc::SourceMode::Publish(Box::new(lease.clone())),
            )),
            None => pipeline.require_outbox("poll")?.create_source(session, state.checkpoint, lease.build_guard()),
        }
    }
}

fn adjust_limits(mut limits: Limits, pipeline: &Pipeline) -> Limits {
    if pipeline.is_cdc && pipeline.get_outbox().is_some() {
        // A batch from the log needs no large query, and a smaller batch fits the CPU cache better.
        limits.max_batch.event_count = limits.max_batch.event_count.div_ceil(2);
    }
    if pipeline.is_read_only() {
        // A checkpoint costs one commit however many events it covers.
        limits.settle_delay = READ_ONLY_SETTLE_DELAY;
        limits.max_unsettled_events = READ_ONLY_MAX_UNSETTLED_EVENTS;
    }
    limits
}
