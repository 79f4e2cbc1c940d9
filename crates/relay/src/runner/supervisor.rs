//! Repeats the start-up checks while a relay is the leader.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use outboxd_core::{Error, ErrorKind, EventBatch, Position, ReadRequest, SinkCapabilities, Source};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::broker_monitor::BrokerMonitor;
use crate::discovery::{discover_pipeline, find_outbox_table};
use crate::leader_loop::RelayStats;
use crate::pipeline::Pipeline;
use crate::run_options::RunOptions;
use crate::sql::{Sql, require_guard};
use crate::store::Signals;
use crate::{Config, Finding, Result, databases, preflight};

/// Monitors one term, and ends it when the relay must restart or release the lease.
pub struct Supervisor {
    /// The term's configuration, with the capture mode resolved.
    pub config: Config,
    /// The relay's options.
    pub options: RunOptions,
    /// The capabilities of the destination's sink.
    pub sink_capabilities: SinkCapabilities,
    /// The pipeline as it was discovered at the start of the term.
    pub pipeline: Arc<Pipeline>,
    /// The source of broker probe results.
    pub broker_monitor: BrokerMonitor,
    /// The values that other relays have written to the state row.
    pub signals: watch::Receiver<Signals>,
    /// The relay's statistics, in which the warnings are published.
    pub stats: watch::Sender<RelayStats>,
    /// The result of the latest precondition checks.
    pub warnings: Vec<Finding>,
}

impl Supervisor {
    /// Cancels `stop_term` when the relay has to repeat its start-up checks, which then report any refusal.
    ///
    /// Returns only when this relay cannot reach the broker and a standby can.
    pub async fn run(mut self, stop_term: &CancellationToken) {
        let fingerprint = self.signals.borrow().destination_fingerprint.clone();
        // What could lose an event is also checked by each read, through its guard.
        let recheck_interval = self.config.tuning.recheck_interval;
        let mut next_recheck = tokio::time::Instant::now() + recheck_interval;
        loop {
            self.publish_warnings();
            let signals = self.signals.borrow_and_update().clone();
            if signals.destination_fingerprint != fingerprint {
                stop_term.cancel();
            }
            // After an outage of the broker itself, a standby may merely have noticed the recovery first.
            if signals.is_takeover_requested && !self.broker_monitor.probe_now().await && self.is_broker_unreachable() {
                return;
            }
            tokio::select! {
                Ok(()) = self.signals.changed() => {}
                () = self.broker_monitor.wait_for_result() => {}
                () = tokio::time::sleep_until(next_recheck) => {
                    match self.recheck_preconditions().await {
                        Ok(Some(warnings)) => self.warnings = warnings,
                        // The term's own connections notice an outage.
                        Err(error) if error.is_transient() => {}
                        Ok(None) | Err(_) => stop_term.cancel(),
                    }
                    next_recheck = tokio::time::Instant::now() + recheck_interval;
                }
            }
        }
    }

    fn is_broker_unreachable(&self) -> bool {
        self.stats.borrow().broker_error.is_some()
    }

    /// Returns the warnings, or `None` if the table's definition has changed.
    async fn recheck_preconditions(&self) -> Result<Option<Vec<Finding>>> {
        let session = &mut databases::connect(&self.config.database, false).await?;
        let current_pipeline = discover_pipeline(session, &self.config).await?;
        if !current_pipeline.definition.is_same_as(&self.pipeline.definition) {
            return Ok(None);
        }
        let violations =
            preflight::check_for_relay(session, &self.config, &current_pipeline, self.sink_capabilities, &self.options);
        violations.await?.enforce().map(Some)
    }

    /// Logs each new warning, and makes all of them visible to `status`, the metrics and the alerts.
    fn publish_warnings(&mut self) {
        let volatility = self.broker_monitor.get_latest().and_then(|probe| probe.ok()?.volatility);
        let volatility = volatility.filter(|_| !self.options.allow_volatile_broker);
        let mut warnings: Vec<Finding> = self.warnings.iter().cloned().chain(volatility).collect();
        self.stats.send_if_modified(|stats| {
            for warning in warnings.iter().filter(|warning| !stats.warnings.contains(warning)) {
                tracing::warn!(code = warning.code, "{}", warning.summarize());
            }
            // These are logged when they occur.
            warnings.extend(self.pipeline.anomalies.list_recent());
            let has_changed = stats.warnings != warnings;
            stats.warnings = warnings;
            has_changed
        });
    }
}

/// How the outbox's table differs from the one that was discovered.
pub enum TableChange {
    /// The table's definition has changed.
    Altered,
    /// The table no longer exists.
    Missing,
}

/// Returns `None` if the table is unchanged, if the expression `condition` is false, or if the check fails.
pub async fn find_table_change(config: &Config, pipeline: &Pipeline, condition: &Sql) -> Option<TableChange> {
    const TABLE_CHECK_TIMEOUT: Duration = Duration::from_secs(2);
    let comparison = async {
        let session = &mut databases::connect(&config.database, false).await.ok()?;
        require_guard(session, condition).await.ok()?;
        if find_outbox_table(session, config).await.ok()?.is_none() {
            return Some(TableChange::Missing);
        }
        match discover_pipeline(session, config).await {
            Ok(current_pipeline) if current_pipeline.definition.is_same_as(&pipeline.definition) => None,
            Err(error) if error.is_transient() => None,
            _ => Some(TableChange::Altered),
        }
    };
    tokio::time::timeout(TABLE_CHECK_TIMEOUT, comparison).await.ok()?
}

/// A source that turns a transient read error into [`ErrorKind::TableChanged`] if the table has changed, so that the
/// term can still settle the events in flight.
pub struct DefinitionCheckingSource {
    /// The wrapped source.
    pub source: Box<dyn Source>,
    /// The configuration with which the table is discovered again.
    pub config: Config,
    /// The pipeline as it was discovered at the start of the term.
    pub pipeline: Arc<Pipeline>,
    /// True while this relay has the lease, whatever the table's definition.
    pub lease_condition: Sql,
}

#[async_trait]
impl Source for DefinitionCheckingSource {
    async fn read(&mut self, request: ReadRequest) -> Result<EventBatch> {
        match self.source.read(request).await {
            Err(error)
                if error.is_transient()
                    && find_table_change(&self.config, &self.pipeline, &self.lease_condition).await.is_some() =>
            {
                let message = format!("the definition of {} has changed", self.pipeline.table);
                Err(Error::new(ErrorKind::TableChanged, message).with_hint("Start the relay again"))
            }
            result => result,
        }
    }

    async fn finish(&mut self, stored_log_position: Option<Position>) {
        self.source.finish(stored_log_position).await;
    }
}
