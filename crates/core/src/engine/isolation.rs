//! Handles transient publish failures, and holds the keys that keep failing so that they do not block other keys.

use std::sync::Arc;

use super::key_backoff::HoldDecision;
use super::{Engine, RejectionPolicy, Time};
use crate::{DeliveryId, Error, FailureScope, KeyHash, RejectionScope};

impl Engine {
    /// Handles a transient error, or one of kind `Undelivered`.
    pub(super) fn handle_transient_failure(&mut self, delivery_id: DeliveryId, error: &Arc<Error>, now: Time) {
        let key_hash = self.key_queues.get_key_hash(delivery_id);
        self.totals.retry_count += 1;
        self.key_queues.fail_delivery(delivery_id);
        let is_idle = self.key_queues.is_idle(key_hash);
        match error.failure_scope() {
            Some(FailureScope::NotSent) => {
                self.circuit_breaker.record_failure(error.message(), now);
                return;
            }
            // The key is already held, and this probe shows that it still fails.
            Some(FailureScope::Message) if is_idle && self.held_keys.is_probing(key_hash) => {
                let earliest_retry = now + error.retry_after().unwrap_or_default();
                self.hold_after_failure(key_hash, error.message(), earliest_retry, now);
                return;
            }
            _ => {}
        }

        let assessment = self.key_backoff.record_failure(key_hash, error, is_idle, now);
        if assessment.is_key_specific {
            self.key_queues.set_paused(key_hash, true);
        } else {
            self.circuit_breaker.record_failure(error.message(), now);
        }
        if let Some(retry_after) = error.retry_after()
            && !assessment.is_isolated
        {
            self.circuit_breaker.record_failure(error.message(), now);
            self.circuit_breaker.record_retry_after(retry_after, assessment.is_new_key, now);
        }
        self.assess_failing_key(key_hash, now);
    }

    /// Ends the pauses that are due, and holds the failing keys that have timed out or that block the other keys.
    pub(super) fn update_failing_keys(&mut self, now: Time) {
        while let Some((key_hash, has_pause_ended)) = self.key_backoff.pop_due_key(now) {
            if has_pause_ended {
                self.key_queues.set_paused(key_hash, false);
            }
            self.assess_failing_key(key_hash, now);
        }
        if self.holdable_keys.is_empty() || !self.is_blocked_by_failures() {
            return;
        }
        // A key with a message in flight is assessed again when that message fails.
        for key_hash in std::mem::take(&mut self.holdable_keys) {
            if self.key_queues.is_failing(key_hash) && self.key_queues.is_idle(key_hash) {
                self.hold_failing_key(key_hash, now);
            }
        }
    }

    /// Clears the failures of `key_hash`, so that its first event is published with no delay.
    pub(super) fn reset_failures(&mut self, key_hash: KeyHash) {
        if self.key_backoff.clear_failures(key_hash) {
            self.resume_key(key_hash);
        }
    }

    /// Resumes publishing for `key_hash`, and no longer counts it as failing.
    pub(super) fn resume_key(&mut self, key_hash: KeyHash) {
        self.holdable_keys.remove(&key_hash);
        self.key_queues.set_failing(key_hash, false);
        self.key_queues.set_paused(key_hash, false);
    }

    /// Ends the wait for the broker if no message is in flight or waits for a retry.
    pub(super) fn end_wait_if_idle(&mut self, now: Time) {
        if self.key_queues.get_in_flight_count() == 0 && !self.key_backoff.has_failures() {
            self.circuit_breaker.record_response(false, now);
        }
    }

    /// Applies the [`HoldDecision`] for `key_hash`. A key with a message in flight is never held, because the sink may
    /// still deliver that message. Under [`RejectionPolicy::Skip`] no failing key is held, because that would skip it.
    fn assess_failing_key(&mut self, key_hash: KeyHash, now: Time) {
        if self.mode.rejection_policy == RejectionPolicy::Skip || !self.key_queues.is_idle(key_hash) {
            return;
        }
        match self.key_backoff.assess_key(key_hash, now) {
            HoldDecision::Retry => self.key_queues.set_failing(key_hash, false),
            HoldDecision::HoldIfMemoryIsFull => {
                self.key_queues.set_failing(key_hash, true);
                self.holdable_keys.insert(key_hash);
            }
            HoldDecision::Hold => self.hold_failing_key(key_hash, now),
        }
    }

    /// Whether the events of failing keys prevent reading the outbox or loading other held keys.
    fn is_blocked_by_failures(&self) -> bool {
        let volume = self.key_queues.get_failing_volume();
        !volume.from_outbox.is_below(self.limits.max_in_memory)
            || !volume.from_held.is_below(self.limits.max_batch)
            || self.checkpoint_tracker.len() >= self.limits.max_window_events
    }

    fn hold_failing_key(&mut self, key_hash: KeyHash, now: Time) {
        let message =
            self.key_backoff.get_error_message(key_hash).expect("only a key that has failed is held").to_owned();
        let earliest_retry = self.key_backoff.get_earliest_retry_time(key_hash);
        self.hold_after_failure(key_hash, &message, earliest_retry, now);
    }

    fn hold_after_failure(&mut self, key_hash: KeyHash, message: &str, earliest_retry: Time, now: Time) {
        self.hold_key(key_hash, format!("its delivery keeps failing: {message}"), RejectionScope::Event, now);
        self.held_keys.postpone_retry(key_hash, earliest_retry);
        self.end_wait_if_idle(now);
    }
}
