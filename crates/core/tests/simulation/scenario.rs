//! The parameters that a seed determines before its run starts, and the random number generator.

use std::time::Duration;

use outboxd_core::engine::{EngineMode, EventVolume, Limits, Time};

pub const TOPICS: [&str; 3] = ["a", "b", "c"];
/// The maximum delay that an injected fault causes.
pub const MAX_STALL_DURATION: Duration = Duration::from_millis(600);

#[derive(Clone, Debug)]
pub struct Scenario {
    pub limits: Limits,
    pub mode: EngineMode,
    pub progress: Progress,
    pub pipeline_limit: Option<usize>,
    /// The broker fails single keys, and the failure timeouts are short enough to hold them.
    pub holds_failing_keys: bool,
    pub key_count: usize,
    pub topic_count: usize,
    pub max_write_interval: Duration,
    pub max_fault_interval: Duration,
    pub database_latency: Duration,
    pub broker_latency: Duration,
    pub faults_end_at: Time,
    pub fault_kinds: Vec<FaultKind>,
    pub rates: Rates,
}

/// How the database records which events are settled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    /// Each row is marked, as in a flag table.
    RowState,
    /// A checkpoint is stored. Without `has_partial_positions`, a reader can resume only at the end of a batch.
    Cursor { has_partial_positions: bool },
}

#[derive(Clone, Copy, Debug)]
pub enum FaultKind {
    Crash,
    Freeze,
    Stop,
    Outage,
    RemoveTopic,
    RepairTopics,
    RepairEvent,
    FailKey,
    RepairKeys,
    Retry,
    Discard,
}

/// Probabilities, in percent.
#[derive(Clone, Debug, Default)]
pub struct Rates {
    pub null_key: u8,
    pub unroutable: u8,
    pub oversized: u8,
    pub poisoned: u8,
    pub late_commit: u8,
    pub rollback: u8,
    pub stall: u8,
    pub lost_message: u8,
    pub lost_confirmation: u8,
    pub overloaded: u8,
    pub not_sent: u8,
    pub bad_credentials: u8,
    pub database_error: u8,
    pub drain: u8,
}

/// The seeded generator. The order of its calls determines the run.
pub struct Rng(pub fastrand::Rng);

impl Scenario {
    /// Generates a scenario. Each fault is disabled in many runs, because a frequent fault masks the others.
    pub fn new(rng: &mut Rng) -> Self {
        use FaultKind::*;
        let mut fault_kinds = vec![Crash, Freeze, Stop, Outage, RemoveTopic, RepairTopics, RepairEvent, Retry, Discard];
        let holds_failing_keys = rng.sample_bool(50);
        if holds_failing_keys {
            fault_kinds.extend([FailKey, RepairKeys]);
        }
        fault_kinds.retain(|_| rng.sample_bool(60));
        let mut sample_rate = |max_percent: u8| if rng.sample_bool(50) { rng.0.u8(1..=max_percent) } else { 0 };
        let rates = Rates {
            null_key: sample_rate(30),
            unroutable: sample_rate(8),
            oversized: sample_rate(20),
            poisoned: sample_rate(20),
            late_commit: sample_rate(20),
            rollback: sample_rate(20),
            stall: sample_rate(3),
            lost_message: sample_rate(10),
            lost_confirmation: sample_rate(10),
            overloaded: if holds_failing_keys { sample_rate(10) } else { 0 },
            not_sent: sample_rate(5),
            bad_credentials: sample_rate(1).min(sample_rate(1)),
            database_error: sample_rate(3),
            drain: sample_rate(50),
        };
        let cursor = Progress::Cursor { has_partial_positions: rng.sample_bool(75) };
        let (mut limits, mode) = generate_small_limits_and_mode(rng);
        if holds_failing_keys {
            shorten_failure_timeouts(&mut limits, rng);
        }
        Self {
            limits,
            mode,
            holds_failing_keys,
            progress: if rng.sample_bool(50) { Progress::RowState } else { cursor },
            pipeline_limit: rng.sample_bool(60).then_some(400),
            key_count: rng.sample_size(8),
            topic_count: rng.sample_size(TOPICS.len()),
            max_write_interval: rng.sample_millis(10, 80),
            max_fault_interval: rng.sample_millis(20, 300),
            database_latency: rng.sample_millis(1, 12),
            broker_latency: rng.sample_millis(1, 30),
            faults_end_at: rng.sample_millis(200, 1500),
            fault_kinds,
            rates,
        }
    }
}

impl Rng {
    /// Returns `true` with a probability of `percent`. Does not advance the generator if `percent` is 0.
    pub fn sample_bool(&mut self, percent: u8) -> bool {
        percent > 0 && self.0.u8(..100) < percent
    }

    pub fn sample_duration(&mut self, max: Duration) -> Duration {
        Duration::from_nanos(self.0.u64(..=max.as_nanos() as u64))
    }

    pub fn sample_millis(&mut self, min: u64, max: u64) -> Duration {
        Duration::from_millis(self.0.u64(min..=max))
    }

    /// Returns a value in `1..=max`, biased toward small values.
    pub fn sample_size(&mut self, max: usize) -> usize {
        let max = if self.sample_bool(30) { max.div_ceil(4) } else { max };
        self.0.usize(1..=max)
    }

    /// Returns up to `normal_max`, or up to [`MAX_STALL_DURATION`] with a probability of `rates.stall`.
    pub fn sample_latency(&mut self, normal_max: Duration, rates: &Rates) -> Duration {
        let max = if self.sample_bool(rates.stall) { MAX_STALL_DURATION } else { normal_max };
        self.sample_duration(max)
    }
}

/// Sets failure timeouts that are short enough to expire during a run.
pub fn shorten_failure_timeouts(limits: &mut Limits, rng: &mut Rng) {
    limits.failure_timeout = rng.sample_millis(20, 400);
    limits.full_memory_failure_timeout = rng.sample_millis(5, 50);
}

fn generate_small_limits_and_mode(rng: &mut Rng) -> (Limits, EngineMode) {
    let max_batch = EventVolume { event_count: rng.sample_size(12), byte_count: rng.sample_size(1500) };
    let max_in_memory = EventVolume { event_count: rng.sample_size(40), byte_count: rng.sample_size(4000) };
    let max_unsettled_events = rng.sample_size(24);
    let max_window_events = rng.sample_size(60);
    let settle_delay = rng.sample_millis(0, 30);
    let max_settle_lag = rng.sample_millis(5, 150);
    let mode = EngineMode { read_while_settling: rng.sample_bool(75), ..EngineMode::default() };
    let limits = Limits {
        max_batch,
        max_in_memory,
        max_unsettled_events,
        max_window_events,
        settle_delay,
        max_settle_lag,
        lease_duration: rng.sample_millis(150, 500),
        idle_poll_interval: rng.sample_millis(5, 100),
        initial_retry_delay: Limits::default().initial_retry_delay,
        max_retry_delay: rng.sample_millis(5, 300),
        failure_timeout: Duration::MAX,
        full_memory_failure_timeout: Duration::MAX,
        max_attempts: rng.sample_size(5) as u32,
        max_held_keys: rng.sample_size(12),
        max_held_bytes: rng.sample_size(6000) as u64,
        shutdown_timeout: rng.sample_millis(10, 600),
    };
    (limits, mode)
}
