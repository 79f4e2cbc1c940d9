//! The relay's lifecycle: connect, wait for the lease, publish while it is held, and start again.
//!
//! A term is the period for which a relay has the lease and runs one engine.

mod broker_monitor;
mod lock_cleanup;
mod retention;
mod standby;
mod start;
mod supervisor;
mod task;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use broker_monitor::BrokerMonitor;
use outboxd_core::engine::StopReason;
use outboxd_core::{Backoff, Error, ErrorKind, Message};
use standby::AcquireResult;
use start::StartedTerm;
use supervisor::TableChange;
pub use task::RelayTask;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::brokers::Destination;
use crate::leader_loop::{RelayStats, StatusReporter, wait_for_stall};
use crate::outbox::Anomalies;
use crate::run_options::RunOptions;
use crate::store::Lease;
use crate::{Config, Result, databases};

/// How long a relay that has given up the lease waits before it competes again, so that a standby takes it first.
const YIELD_DELAY: Duration = Duration::from_secs(2);
const INITIAL_RECONNECT_DELAY: Duration = Duration::from_millis(50);
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(2);
const LEASE_RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// Publishes one outbox. Any number may run; the one with the lease publishes.
pub struct Relay {
    config: Config,
    destination: Destination,
    options: RunOptions,
    reporter: StatusReporter,
    anomalies: Arc<Anomalies>,
    /// The token of the lease under which the log was published to its end, before a switch to polling.
    log_drain_lease_token: Option<i64>,
}

/// The summary of a finished run.
#[derive(Clone, Copy, Debug)]
pub struct Report {
    /// The number of events that this relay published.
    pub published: u64,
    /// The number of keys that are still held after a completed drain, and otherwise `None`.
    pub drained_with_held_keys: Option<usize>,
}

impl Relay {
    /// Creates a relay that publishes the outbox of `config` to `destination`. It does not connect yet.
    pub fn new(config: Config, destination: Destination, options: RunOptions) -> Self {
        Self {
            config,
            destination,
            options,
            anomalies: Arc::default(),
            reporter: StatusReporter::default(),
            log_drain_lease_token: None,
        }
    }

    /// Returns a receiver of the relay's state and counters.
    pub fn subscribe_stats(&self) -> watch::Receiver<RelayStats> {
        self.reporter.stats.subscribe()
    }

    /// Calls `observer` with the messages that the broker confirms. Publishing waits for each call to return.
    pub fn on_confirmed(&mut self, observer: impl Fn(&[Arc<Message>]) + Send + Sync + 'static) {
        self.reporter.observer = Some(Box::new(observer));
    }

    /// Returns the flag that an alert sender sets while an alert is active. The flag is stored, and restored in the
    /// next leader.
    pub fn get_alert_flag(&self) -> Arc<AtomicBool> {
        self.reporter.is_alerting.clone()
    }

    /// Runs until `stop` is cancelled or a drain ends. Retries through outages, so an error needs an operator.
    ///
    /// Dropping the future is as safe as a crash: it may repeat events, and loses none.
    pub async fn run(mut self, stop: CancellationToken) -> Result<Report> {
        let mut lease = None;
        let stats = self.subscribe_stats();
        let drain_timeout = self.options.drain_timeout;
        let is_drain = self.options.drain;
        let result = tokio::select! {
            result = self.run_terms(&mut lease, &stop) => result,
            stall_message = wait_for_stall(stats, drain_timeout), if is_drain => Err(Error::needs_operator("drain_timeout",
                format!("the drain {stall_message}"),
                "No event is lost. Check the addresses with `outboxd doctor`, and run the drain again, with a longer \
                 --drain-timeout if necessary",
            )),
        };
        self.release_lease(lease).await;
        crate::task::wait_for_cleanup_tasks().await;
        if let (Ok(StopReason::Drained { .. }), Some(retention)) = (&result, self.options.retention.clone()) {
            let mut retention_task =
                retention::RetentionTask::new(retention, self.config.clone(), self.reporter.stats.clone());
            stop.run_until_cancelled(retention_task.prune_once()).await;
        }
        let drained_with_held_keys = match result? {
            StopReason::Drained { held_keys } => Some(held_keys),
            StopReason::Stopped | StopReason::Abandoned { unanswered: 0 } => None,
            StopReason::Abandoned { unanswered } => {
                tracing::warn!(
                    code = "unanswered_events",
                    unanswered_count = unanswered,
                    "events that the broker has not answered ({unanswered}) stay pending, and may be repeated"
                );
                None
            }
            StopReason::Failed(error) => return Err(error),
        };
        Ok(Report { published: self.subscribe_stats().borrow().published_count, drained_with_held_keys })
    }

    async fn run_terms(&mut self, lease: &mut Option<Lease>, stop: &CancellationToken) -> Result<StopReason> {
        let mut backoff = Backoff::new(INITIAL_RECONNECT_DELAY, MAX_RECONNECT_DELAY, fastrand::u64(..));
        let mut broker_monitor = BrokerMonitor::spawn(&self.config, &self.destination, self.reporter.stats.clone());
        loop {
            let result = match stop.run_until_cancelled(self.start_term(lease, &mut broker_monitor)).await {
                None => Ok(StopReason::Stopped),
                Some(Ok(AcquireResult::Acquired(started))) => match self.run_term(*started, lease, stop).await {
                    Some(result) => result,
                    None => continue,
                },
                Some(Ok(AcquireResult::Recheck)) => continue,
                Some(Ok(AcquireResult::DrainedByOther { held_keys })) => Ok(StopReason::Drained { held_keys }),
                Some(Err(error)) => Err(error),
            };
            match result {
                Err(error) if error.is_transient() => {
                    let failure_count = self.reporter.report_database_error(&self.config.database, &error);
                    stop.run_until_cancelled(tokio::time::sleep(backoff.compute_delay(failure_count))).await;
                }
                Err(error) | Ok(StopReason::Failed(error))
                    if self.options.retries_fatal_errors && !stop.is_cancelled() =>
                {
                    self.reporter.report_fatal_error(&error);
                    self.release_lease(lease.take()).await;
                    stop.run_until_cancelled(tokio::time::sleep(self.config.tuning.fatal_error_retry_delay)).await;
                }
                other => return other,
            }
        }
    }

    /// Returns `None` if the relay has to start another term at once.
    async fn run_term(
        &mut self,
        StartedTerm { leader_loop, supervisor, is_log_drain }: StartedTerm,
        lease: &mut Option<Lease>,
        stop: &CancellationToken,
    ) -> Option<Result<StopReason>> {
        let config = supervisor.config.clone();
        let pipeline = supervisor.pipeline.clone();
        let stats = self.reporter.stats.clone();
        let spawn_retention_task =
            |retention| crate::task::spawn(retention::RetentionTask::new(retention, config.clone(), stats).run());
        let retention_task = self.options.retention.clone().map(spawn_retention_task);
        let lock_cleanup = crate::task::spawn(lock_cleanup::run(config.database.clone(), pipeline.clone()));
        let stop_term = stop.child_token();
        let result = tokio::select! {
            biased;
            () = supervisor.run(&stop_term) => None,
            result = leader_loop.run(&mut self.reporter, &stop_term) => Some(result),
        };
        drop(retention_task);
        drop(lock_cleanup);
        let Some(result) = result else {
            self.reporter.report_lease_yielded();
            self.release_lease(lease.take()).await;
            stop.run_until_cancelled(tokio::time::sleep(YIELD_DELAY)).await;
            return None;
        };
        match result {
            Ok(StopReason::Drained { .. }) if is_log_drain => {
                self.log_drain_lease_token = lease.as_ref().map(|lease| lease.token);
                None
            }
            // The events in flight are settled, and a relay that is stopping does not need the changed table.
            Ok(StopReason::Failed(_))
                if stop.is_cancelled()
                    && supervisor::find_table_change(&config, &pipeline, &"1".into()).await.is_some() =>
            {
                Some(Ok(StopReason::Stopped))
            }
            _ if stop.is_cancelled() => Some(result),
            Ok(StopReason::Stopped | StopReason::Abandoned { .. }) => None,
            Ok(StopReason::Drained { .. }) => Some(result),
            Err(error) if error.is_transient() => Some(Err(error)),
            Err(error) | Ok(StopReason::Failed(error)) => {
                match supervisor::find_table_change(&config, &pipeline, &"1".into()).await {
                    Some(TableChange::Altered) => {
                        self.reporter.report_table_change(&pipeline.table);
                        None
                    }
                    Some(TableChange::Missing) => Some(Err(pipeline.table.build_missing_error())),
                    // The change has been reverted.
                    None if error.kind() == ErrorKind::TableChanged => None,
                    None if is_log_drain => Some(Err(start::add_capture_switch_hint(error))),
                    None => Some(Err(error)),
                }
            }
        }
    }

    /// Releases `lease` on a new connection. Errors are ignored, because the lease then expires.
    async fn release_lease(&self, lease: Option<Lease>) {
        let Some(lease) = lease else { return };
        let release = async { lease.release(&mut databases::connect(&self.config.database, false).await?).await };
        let _ = tokio::time::timeout(LEASE_RELEASE_TIMEOUT, release).await;
    }
}
