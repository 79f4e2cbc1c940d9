//! The observed state of one outbox: the relay's statistics, and rate-limited samples of its status in the database.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use outboxd_core::{Error, Message};
use outboxd_relay::admin::Status;
use outboxd_relay::admin::diagnostics::LockWait;
use outboxd_relay::{Relay, RelayState, RelayStats};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::history::{History, HistoryPoint};
use super::latency::LatencyHistogram;
use super::warning_alerts::watch_warnings;
use super::{Sampler, alerts};
use crate::relay_spec::RelaySpec;

const MIN_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// How long [`Monitor::get_status`] waits for a new sample.
const SAMPLE_WAIT_TIMEOUT: Duration = Duration::from_secs(2);
/// The interval between samples is at least this multiple of the duration of the status query.
const SAMPLE_INTERVAL_FACTOR: u32 = 5;
/// The default of `tuning.unhealthy_after`, in lease durations.
const STALL_LEASE_COUNT: u32 = 5;

/// Collects the state of one outbox for metrics, health checks, alerts and the console.
pub struct Monitor {
    /// The settings of the monitored relay.
    pub spec: RelaySpec,
    /// Whether a delivery alert is firing. The flag is shared with the relay.
    pub is_alerting: Arc<AtomicBool>,
    stats: watch::Receiver<RelayStats>,
    latest_sample: watch::Sender<(Option<Instant>, StatusSample)>,
    sample_requested: Notify,
    state: Mutex<MonitorState>,
}

/// The result of a status query, with the error as text.
pub type StatusSample = Result<Arc<Status>, String>;

struct MonitorState {
    latencies: LatencyHistogram,
    history: History,
    /// When the relay last published an event, or was last seen not to be blocked.
    last_progress_at: Instant,
    /// The lock wait with which the last sample failed.
    lock_wait: Option<LockWait>,
}

impl Monitor {
    /// Creates a monitor for `relay`. It takes no samples until [`Self::run`] is called.
    pub fn new(spec: RelaySpec, relay: &Relay) -> Self {
        let state = MonitorState {
            latencies: LatencyHistogram::default(),
            history: History::new(),
            last_progress_at: Instant::now(),
            lock_wait: None,
        };
        Self {
            spec,
            is_alerting: relay.get_alert_flag(),
            stats: relay.subscribe_stats(),
            latest_sample: watch::Sender::new((None, Err("the database has not answered yet".into()))),
            sample_requested: Notify::new(),
            state: state.into(),
        }
    }

    /// Samples the status, records the history and sends alerts, until the task is aborted.
    pub async fn run(self: Arc<Self>) {
        tokio::join!(
            self.run_sampling_loop(),
            self.run_history_loop(),
            alerts::watch_delivery(&self),
            watch_warnings(&self)
        );
    }

    /// Records the latency of each of `messages`, from its creation time until now.
    pub fn record_confirmed(&self, messages: &[Arc<Message>]) {
        if !messages.is_empty() {
            let now = Timestamp::now();
            let latencies = &mut self.lock_state().latencies;
            for occurred_at in messages.iter().filter_map(|message| message.occurred_at) {
                latencies.observe(now.duration_since(occurred_at).as_secs_f64());
            }
        }
    }

    /// Returns the relay's current statistics.
    pub fn get_stats(&self) -> RelayStats {
        self.stats.borrow().clone()
    }

    /// Returns the histogram of all latencies so far.
    pub fn get_latencies(&self) -> LatencyHistogram {
        self.lock_state().latencies.clone()
    }

    /// Returns the recent samples, oldest first.
    pub fn get_history(&self) -> Vec<HistoryPoint> {
        self.lock_state().history.points.iter().cloned().collect()
    }

    /// Returns a new sample if one arrives within `SAMPLE_WAIT_TIMEOUT`, and otherwise the latest one. The load on the
    /// database does not depend on the number of callers.
    pub async fn get_status(&self) -> StatusSample {
        let mut sample = self.latest_sample.subscribe();
        if sample.borrow().0.is_none_or(|time| time.elapsed() > MIN_SAMPLE_INTERVAL) {
            self.sample_requested.notify_one();
            let _ = timeout(SAMPLE_WAIT_TIMEOUT, sample.changed()).await;
        }
        sample.borrow().1.clone()
    }

    /// The lock wait that blocks statements on the outbox, if the sampler has found one and it has not ended.
    pub async fn get_lock_wait(&self) -> Option<LockWait> {
        self.lock_state().lock_wait.as_ref()?;
        let _ = self.get_status().await;
        self.lock_state().lock_wait.clone()
    }

    /// Returns why this process could not publish an event now. A standby has an error only if it could not take over.
    pub fn get_readiness_error(&self) -> Option<String> {
        self.get_progress_error().or_else(|| self.stats.borrow().broker_error.clone())
    }

    /// What the relay is waiting for. It excludes a failed broker probe, which a restart would not repair.
    fn get_progress_error(&self) -> Option<String> {
        let RelayStats { state, blocked_reason, last_contact_at, .. } = self.get_stats();
        let limits = &self.spec.options.limits;
        match (state, last_contact_at.map(|time| time.elapsed())) {
            (RelayState::Starting, _) => Some("starting".into()),
            (RelayState::Working | RelayState::Standby, Some(elapsed))
                if elapsed > limits.lease_duration + limits.idle_poll_interval =>
            {
                Some(format!("the database has not answered for {} s", elapsed.as_secs()))
            }
            (RelayState::Working | RelayState::Standby, _) => None,
            _ => blocked_reason,
        }
    }

    /// Returns why the relay is blocked, if it has made no progress for `tuning.unhealthy_after`.
    pub fn get_stall_error(&self) -> Option<String> {
        let default_threshold = self.spec.options.limits.lease_duration * STALL_LEASE_COUNT;
        let threshold = self.spec.config.tuning.unhealthy_after.unwrap_or(default_threshold);
        self.get_progress_error().filter(|_| self.get_time_since_progress() > threshold)
    }

    /// Returns the time since the relay last published an event, or was last seen not to be blocked.
    pub fn get_time_since_progress(&self) -> Duration {
        self.lock_state().last_progress_at.elapsed()
    }

    async fn run_sampling_loop(&self) {
        const STATUS_QUERY_TIMEOUT: Duration = Duration::from_secs(30);
        let mut sampler = Sampler::new(self.spec.config.clone(), self.spec.options.limits.max_attempts);
        loop {
            let started_at = Instant::now();
            let status = timeout(STATUS_QUERY_TIMEOUT, sampler.fetch_status(true)).await;
            let status = status.unwrap_or(Err(Error::unavailable("the database has not answered within 30 s")));
            // A slow query lengthens the interval, to limit the load on the database. The duration of a failed query
            // does not indicate load.
            let query_duration = if status.is_ok() { started_at.elapsed() } else { Duration::ZERO };
            let status = status.map(Arc::new).map_err(|error| error.to_string());
            self.lock_state().lock_wait = sampler.get_lock_wait();
            self.latest_sample.send_modify(|sample| *sample = (Some(Instant::now()), status));
            sleep((query_duration * SAMPLE_INTERVAL_FACTOR).clamp(MIN_SAMPLE_INTERVAL, STATUS_QUERY_TIMEOUT)).await;
            let _ = timeout(self.spec.config.tuning.idle_sample_interval, self.sample_requested.notified()).await;
        }
    }

    async fn run_history_loop(&self) {
        let mut previous_published_count = 0;
        loop {
            sleep(History::SAMPLE_INTERVAL).await;
            let stats = self.get_stats();
            let status = self.latest_sample.borrow().1.clone();
            let is_unblocked = self.get_progress_error().is_none();
            let MonitorState { latencies, history, last_progress_at, .. } = &mut *self.lock_state();
            history.add_point(&stats, latencies.clone(), status.as_deref().ok());
            if std::mem::replace(&mut previous_published_count, stats.published_count) < stats.published_count
                || is_unblocked
            {
                *last_progress_at = Instant::now();
            }
        }
    }

    fn lock_state(&self) -> MutexGuard<'_, MonitorState> {
        self.state.lock().expect("monitor state mutex poisoned")
    }
}
