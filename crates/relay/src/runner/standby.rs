//! Waits for the lease.

use std::sync::Arc;
use std::time::Duration;

use outboxd_core::Error;
use tokio::time::Instant;

use super::broker_monitor::BrokerMonitor;
use crate::Result;
use crate::leader_loop::StatusReporter;
use crate::pipeline::Pipeline;
use crate::preflight::{DestinationAction, DestinationCheck};
use crate::sql::Session;
use crate::store::{HeldTable, LastRun, Lease, PipelineState};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How many poll intervals a standby that cannot reach the broker waits before it competes for a free lease.
const UNREACHABLE_DELAY_FACTOR: u32 = 5;

/// How a wait for the lease ended.
pub enum AcquireResult<T> {
    /// This relay has the lease.
    Acquired(T),
    /// The leader has settled every event that this relay's drain would have published.
    DrainedByOther {
        /// The number of keys that are still held.
        held_keys: usize,
    },
    /// The lease is free, but the start-up checks are too old to rely on.
    Recheck,
}

/// A lease that this relay has just acquired.
pub struct AcquiredLease {
    /// The acquired lease.
    pub lease: Lease,
    /// The state row as it was just before the acquisition.
    pub previous_state: PipelineState,
    /// The settings that were stored with the lease.
    pub run_record: LastRun,
    /// When the lease was requested. Its duration in the database starts no earlier than this.
    pub requested_at: Instant,
}

/// A relay that has passed its start-up checks, and competes for the lease.
pub struct Standby<'a> {
    /// The pipeline whose lease the relay waits for.
    pub pipeline: &'a Arc<Pipeline>,
    /// Compares this relay's destination with the recorded one.
    pub destination_check: DestinationCheck<'a>,
    /// The source of broker probe results.
    pub broker_monitor: &'a mut BrokerMonitor,
    /// Receives the relay's state changes.
    pub reporter: &'a mut StatusReporter,
    /// The lease that this relay last requested, which it may reacquire without waiting.
    pub last_lease: &'a mut Option<Lease>,
}

impl Standby<'_> {
    /// Polls the state row until this relay acquires the lease, or another [`AcquireResult`] applies.
    pub async fn wait_for_lease(&mut self, session: &mut Session) -> Result<AcquireResult<AcquiredLease>> {
        let poll_interval = self.destination_check.options.limits.idle_poll_interval.max(MIN_POLL_INTERVAL);
        let mut drain = DrainProgress {
            started_at_micros: session.read_clock_micros().await?,
            last_lease_expiry: None,
            min_pending_count: u64::MAX,
        };
        let mut has_waited = false;
        loop {
            let probe = self.broker_monitor.get_latest();
            let state = PipelineState::read_or_create(session, self.pipeline).await?;
            let is_own_lease = self.last_lease.as_ref().is_some_and(|lease| Some(lease.token) == state.token);
            let leader = state.leader.as_ref().filter(|_| !is_own_lease);
            if let Some(leader) = leader {
                self.reject_duplicate_section(leader)?;
            }
            match (self.destination_check.run(self.pipeline, &state, probe.as_ref())?, leader) {
                (DestinationAction::WaitForBroker, _) => {
                    if let Some(Err(error)) = &probe {
                        self.reporter.report_waiting_for_broker(&self.destination_check.destination.label, error);
                        has_waited = true;
                    }
                }
                (DestinationAction::Replace(destination), _) => {
                    if state.replace_destination(session, self.pipeline, destination).await? {
                        tracing::warn!(
                            code = "destination_replaced",
                            "replaced the recorded destination; relays with the old settings stop"
                        );
                    }
                    continue;
                }
                (DestinationAction::Accept(destination), None) => {
                    let is_unreachable = matches!(probe, Some(Err(_)));
                    if has_waited {
                        // A standby that can publish goes first.
                        let delay =
                            if is_unreachable { poll_interval * UNREACHABLE_DELAY_FACTOR } else { Duration::ZERO };
                        tokio::time::sleep(delay).await;
                        return Ok(AcquireResult::Recheck);
                    }
                    let run_record = LastRun::new(self.destination_check.config, self.pipeline, destination);
                    if let Some(acquired) = self.try_acquire_lease(session, state, run_record).await? {
                        return Ok(AcquireResult::Acquired(acquired));
                    }
                }
                // A standby counts as ready, so that state is not reported before the first probe has finished.
                (DestinationAction::Accept(_), Some(_)) if probe.is_none() => {}
                (DestinationAction::Accept(_), Some(leader)) => {
                    self.reporter.report_standby(leader);
                    has_waited = true;
                    let may_take_over =
                        state.leader_status.is_broker_unreachable && !state.leader_status.is_takeover_requested;
                    if may_take_over && matches!(probe, Some(Ok(_))) && self.broker_monitor.probe_now().await {
                        state.request_takeover(session, self.pipeline).await?;
                    }
                    if self.destination_check.options.drain
                        && self.is_drained_by_leader(session, &state, &mut drain).await?
                    {
                        let key_summaries =
                            HeldTable::new(session.dialect, self.pipeline.clone()).list_key_summaries(session).await?;
                        return Ok(AcquireResult::DrainedByOther { held_keys: key_summaries.len() });
                    }
                }
            }
            let _ = tokio::time::timeout(poll_interval, self.broker_monitor.wait_for_result()).await;
        }
    }

    /// Returns `None` if another relay has changed the state row since it was read.
    async fn try_acquire_lease(
        &mut self,
        session: &mut Session,
        state: PipelineState,
        run_record: LastRun,
    ) -> Result<Option<AcquiredLease>> {
        let lease =
            Lease::new(session.dialect, self.pipeline, &state, self.destination_check.options.limits.lease_duration)?;
        let holder = self.get_holder_name();
        let requested_at = Instant::now();
        // Store the lease first, because the response may be lost although the lease was granted.
        if !self.last_lease.insert(lease.clone()).try_acquire(session, &state, &holder, &run_record).await? {
            return Ok(None);
        }
        self.reporter.report_lease_acquired(&state);
        Ok(Some(AcquiredLease { lease, previous_state: state, run_record, requested_at }))
    }

    fn get_holder_name(&self) -> String {
        match &self.destination_check.options.section {
            Some(section) => get_section_prefix() + section,
            None => Lease::format_holder_name(),
        }
    }

    /// Fails if `leader` is another section of this process. Two sections can name one table in different ways.
    fn reject_duplicate_section(&self, leader: &str) -> Result<()> {
        let Some(section) = leader.strip_prefix(&get_section_prefix()).filter(|_| leader != self.get_holder_name())
        else {
            return Ok(());
        };
        let message =
            format!("{} is the outbox of section {section} too, which gets all its events", self.pipeline.table);
        Err(Error::invalid_config("table", message, "Give each section an outbox of its own"))
    }

    async fn is_drained_by_leader(
        &mut self,
        session: &mut Session,
        state: &PipelineState,
        drain: &mut DrainProgress,
    ) -> Result<bool> {
        let previous_expiry = drain.last_lease_expiry.replace(state.lease_until);
        let is_lease_renewed = previous_expiry.is_some_and(|expiry| expiry != state.lease_until);
        if !is_lease_renewed {
            return Ok(false);
        }
        let pending_count = self
            .pipeline
            .read_known_backlog(session, state.checkpoint.as_ref())
            .await?
            .map(|backlog| backlog.pending_count);
        if let Some(pending_count) =
            pending_count.filter(|pending_count| (1..drain.min_pending_count).contains(pending_count))
        {
            drain.min_pending_count = pending_count;
            self.reporter.set_pending_count(pending_count);
        }
        let settled_until = state.cdc_checkpoint.as_ref().and_then(|cdc_checkpoint| cdc_checkpoint.settled_until);
        Ok(pending_count == Some(0) || settled_until > Some(drain.started_at_micros))
    }
}

/// The leader's progress, as observed by a standby that runs a drain.
struct DrainProgress {
    /// In microseconds on the database's clock.
    started_at_micros: i64,
    last_lease_expiry: Option<i64>,
    min_pending_count: u64,
}

fn get_section_prefix() -> String {
    Lease::format_holder_name() + ", section "
}
