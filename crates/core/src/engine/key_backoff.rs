//! Per-key backoff, for keys that keep failing while others are confirmed, as with a full queue or a consumer's bug.
//!
//! If such a failure were treated as an outage, it would pause the other keys and be retried after every confirmation.
//! This module also decides when the failures are proven to be specific to the key, so that the engine may hold it.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::Time;
use super::key_timers::KeyTimers;
use super::limits::Limits;
use crate::{Backoff, Error, FailureScope, KeyHash};

/// Results this close in time may belong to messages that were in flight together, so their order proves nothing.
const CONCURRENT_OUTCOME_WINDOW: Duration = Duration::from_secs(1);
/// The minimum retry delay for each failing key. It bounds the total rate of retries when many keys fail.
const RETRY_DELAY_PER_FAILING_KEY: Duration = Duration::from_millis(1);
/// If the error has no [`FailureScope`], this many retries must fail with other keys confirmed in between.
const MIN_ISOLATED_FAILURES: u32 = 2;
/// The minimum interval at which a paused key is assessed.
const MIN_ASSESSMENT_INTERVAL: Duration = Duration::from_millis(1);
/// Up to this many failing keys are retried individually even in an outage, so that they do not delay a new key.
const MAX_INDIVIDUALLY_RETRIED_KEYS: usize = 32;

/// The failure history and pause timers of the keys that are failing but not held.
pub struct KeyBackoff {
    backoff: Backoff,
    failure_timeout: Duration,
    full_memory_failure_timeout: Duration,
    confirmation_count: u64,
    last_confirmation: Option<(KeyHash, Time)>,
    /// When a key was last added to `failing_keys`.
    last_new_failure_at: Time,
    /// The keys whose first event has failed.
    failing_keys: HashMap<KeyHash, KeyFailureState>,
    /// When each paused key is next assessed or retried.
    pause_timers: KeyTimers,
}

/// The classification of one failure.
pub struct FailureAssessment {
    /// Whether to pause only this key, instead of all publishing.
    pub is_key_specific: bool,
    /// Whether this is the key's first failure.
    pub is_new_key: bool,
    /// Whether the error has [`FailureScope::Message`], or other keys were confirmed since the key's previous failure.
    pub is_isolated: bool,
}

/// Whether to hold a failing key.
#[derive(Clone, Copy, PartialEq)]
pub enum HoldDecision {
    /// Keep retrying the key from memory.
    Retry,
    /// Hold the key only if the events of failing keys block reading or loading.
    HoldIfMemoryIsFull,
    /// Hold the key now.
    Hold,
}

impl KeyBackoff {
    /// Creates an instance with no failing keys, which uses the failure timeouts of `limits`.
    pub fn new(backoff: Backoff, limits: &Limits) -> Self {
        Self {
            backoff,
            failure_timeout: limits.failure_timeout,
            full_memory_failure_timeout: limits.full_memory_failure_timeout,
            confirmation_count: 0,
            last_confirmation: None,
            last_new_failure_at: Time::ZERO,
            failing_keys: HashMap::default(),
            pause_timers: KeyTimers::default(),
        }
    }

    /// Records a confirmation for `key_hash` and clears its failures. Returns whether it had any.
    pub fn record_confirmation(&mut self, key_hash: KeyHash, now: Time) -> bool {
        self.confirmation_count += 1;
        self.last_confirmation = Some((key_hash, now));
        self.clear_failures(key_hash)
    }

    /// Removes the failure state and the pause timer of `key_hash`. Returns whether it had failed.
    pub fn clear_failures(&mut self, key_hash: KeyHash) -> bool {
        if self.failing_keys.is_empty() || self.failing_keys.remove(&key_hash).is_none() {
            return false;
        }
        self.pause_timers.cancel_timer(key_hash);
        true
    }

    /// Records that a message of `key_hash` failed. `ends_attempt` is set if the key has no other message in flight.
    pub fn record_failure(
        &mut self,
        key_hash: KeyHash,
        error: &Arc<Error>,
        ends_attempt: bool,
        now: Time,
    ) -> FailureAssessment {
        let is_new_key = !self.failing_keys.contains_key(&key_hash);
        let is_retried_individually = self.failing_keys.len() <= MAX_INDIVIDUALLY_RETRIED_KEYS && !is_new_key;
        if is_new_key {
            self.last_new_failure_at = now;
        }
        let min_delay = RETRY_DELAY_PER_FAILING_KEY * self.failing_keys.len() as u32;
        let assessment_at = self.get_next_assessment_time(now);
        let confirmation_count = self.confirmation_count;
        let state = self
            .failing_keys
            .entry(key_hash)
            .or_insert_with(|| KeyFailureState::new(error.clone(), confirmation_count, now));
        state.last_error = error.clone();
        if ends_attempt {
            let previous_count = state.confirmation_count_at_last_attempt.replace(confirmation_count);
            state.follows_confirmation =
                previous_count.is_some_and(|previous_count| previous_count != confirmation_count);
            state.isolated_failure_count += u32::from(state.follows_confirmation);
        }
        let retry_after = error.retry_after().unwrap_or_default();
        state.not_before = state.not_before.max(now + retry_after);
        let is_about_message = error.failure_scope() == Some(FailureScope::Message);
        let is_key_specific = is_about_message
            || is_retried_individually
            || state.confirmation_count_at_first_failure != confirmation_count
            || !retry_after.is_zero();
        if is_key_specific && self.pause_timers.get_due_time(key_hash).is_none() {
            state.pause_count += 1;
            state.retry_at = now + self.backoff.compute_delay(state.pause_count).max(min_delay);
            self.pause_timers.set_due_time(key_hash, state.retry_at.min(assessment_at));
        }
        FailureAssessment { is_key_specific, is_new_key, is_isolated: is_about_message || state.follows_confirmation }
    }

    /// Decides whether to hold `key_hash`, which must have no message in flight.
    pub fn assess_key(&mut self, key_hash: KeyHash, now: Time) -> HoldDecision {
        let confirmed_at = self.get_undisputed_confirmation_time();
        let is_only_failing_key = self.failing_keys.len() == 1;
        let Some(state) = self.failing_keys.get_mut(&key_hash) else { return HoldDecision::Retry };
        let scope = state.last_error.failure_scope();
        let has_later_confirmation =
            confirmed_at.is_some_and(|time| time > state.first_failed_at + CONCURRENT_OUTCOME_WINDOW);
        let is_isolated = match scope {
            Some(FailureScope::Message) => state.follows_confirmation || confirmed_at.is_some(),
            Some(FailureScope::Broker) => state.follows_confirmation || has_later_confirmation,
            Some(FailureScope::NotSent) | None => state.follows_confirmation,
        };
        if is_isolated {
            let isolated_since = *state.isolated_since.get_or_insert(now);
            let is_proven = scope.is_some() || state.isolated_failure_count >= MIN_ISOLATED_FAILURES;
            if is_proven && now - isolated_since >= self.failure_timeout {
                return HoldDecision::Hold;
            }
        } else if confirmed_at.is_none() {
            // Other keys fail too, so this is an outage.
            state.isolated_since = None;
            state.isolated_failure_count = 0;
        }

        // When memory is full no other key can be confirmed, so only the error's scope and earlier attempts can show
        // that the broker is reachable.
        let failure_duration = now - state.first_failed_at;
        let was_isolated = state.isolated_failure_count >= MIN_ISOLATED_FAILURES && confirmed_at.is_some();
        let is_reachable = match scope {
            Some(FailureScope::Message) => true,
            Some(FailureScope::Broker) => {
                was_isolated || (is_only_failing_key && failure_duration >= self.failure_timeout)
            }
            Some(FailureScope::NotSent) | None => was_isolated,
        };
        if is_reachable && failure_duration >= self.full_memory_failure_timeout {
            HoldDecision::HoldIfMemoryIsFull
        } else {
            HoldDecision::Retry
        }
    }

    /// Returns a paused key that is due for an assessment, and whether its pause has ended.
    pub fn pop_due_key(&mut self, now: Time) -> Option<(KeyHash, bool)> {
        let key_hash = self.pause_timers.pop_due_key(now)?;
        let assessment_at = self.get_next_assessment_time(now);
        let state = self.failing_keys.get(&key_hash).expect("a paused key has failed");
        let retry_at = state.retry_at.max(state.not_before);
        if retry_at <= now {
            return Some((key_hash, true));
        }
        self.pause_timers.set_due_time(key_hash, retry_at.min(assessment_at));
        Some((key_hash, false))
    }

    /// Returns when the earliest pause timer is due.
    pub fn get_next_due_time(&self) -> Option<Time> {
        self.pause_timers.get_next_due_time()
    }

    /// Returns the message of the last error of `key_hash`, if it is failing.
    pub fn get_error_message(&self, key_hash: KeyHash) -> Option<&str> {
        self.failing_keys.get(&key_hash).map(|state| state.last_error.message())
    }

    /// Returns the end of the delay that the broker requested for `key_hash`.
    pub fn get_earliest_retry_time(&self, key_hash: KeyHash) -> Time {
        self.failing_keys.get(&key_hash).map_or(Time::ZERO, |state| state.not_before)
    }

    /// Whether the last attempt of any key failed.
    pub fn has_failures(&self) -> bool {
        !self.failing_keys.is_empty()
    }

    fn get_next_assessment_time(&self, now: Time) -> Time {
        now.saturating_add(self.full_memory_failure_timeout.max(MIN_ASSESSMENT_INTERVAL))
    }

    /// Returns the time of the last confirmation, unless its key or a new one has started to fail since.
    fn get_undisputed_confirmation_time(&self) -> Option<Time> {
        let (key_hash, time) = self.last_confirmation?;
        let is_disputed =
            self.failing_keys.contains_key(&key_hash) || self.last_new_failure_at > time + CONCURRENT_OUTCOME_WINDOW;
        (!is_disputed).then_some(time)
    }
}

struct KeyFailureState {
    last_error: Arc<Error>,
    first_failed_at: Time,
    /// The value of [`KeyBackoff::confirmation_count`] at the key's first failure.
    confirmation_count_at_first_failure: u64,
    confirmation_count_at_last_attempt: Option<u64>,
    /// Whether another key was confirmed between this key's last two failed attempts.
    follows_confirmation: bool,
    /// The number of failed attempts that followed a confirmation of another key.
    isolated_failure_count: u32,
    /// Since when the key has been failing while other keys were confirmed.
    isolated_since: Option<Time>,
    pause_count: u32,
    /// The end of the key's backoff delay.
    retry_at: Time,
    /// The end of the delay that the broker requested.
    not_before: Time,
}

impl KeyFailureState {
    fn new(error: Arc<Error>, confirmation_count: u64, now: Time) -> Self {
        Self {
            last_error: error,
            first_failed_at: now,
            confirmation_count_at_first_failure: confirmation_count,
            confirmation_count_at_last_attempt: None,
            follows_confirmation: false,
            isolated_failure_count: 0,
            isolated_since: None,
            pause_count: 0,
            retry_at: now,
            not_before: now,
        }
    }
}
