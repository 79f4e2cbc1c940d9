//! Pauses all publishing while the broker is unavailable, and records how long it has been unresponsive.

use std::time::Duration;

use super::Time;
use crate::Backoff;

/// The maximum time for which the first `Retry-After` pauses keys other than the one that received it.
const INITIAL_RETRY_AFTER_LIMIT: Duration = Duration::from_secs(5);

/// The backoff state that all keys share.
pub struct CircuitBreaker {
    backoff: Backoff,
    failure_count: u32,
    /// No message is published before this time.
    pub resume_at: Time,
    /// The end of the pause that the broker requested with `Retry-After`.
    retry_after_deadline: Time,
    /// How many times in a row a pause has ended and another key has received a `Retry-After`.
    retry_after_round_count: u32,
    /// The message of the error that started the latest pause, until the broker responds.
    pub last_error: Option<String>,
    /// Since when a response from the broker has been outstanding.
    pub waiting_since: Option<Time>,
}

impl CircuitBreaker {
    /// Creates a circuit breaker that allows publishing.
    pub fn new(backoff: Backoff) -> Self {
        Self {
            backoff,
            failure_count: 0,
            resume_at: Time::ZERO,
            retry_after_deadline: Time::ZERO,
            retry_after_round_count: 0,
            last_error: None,
            waiting_since: None,
        }
    }

    /// Records that messages were published, which starts the wait for a response.
    pub fn record_publish(&mut self, now: Time) {
        self.waiting_since.get_or_insert(now);
    }

    /// Records that the broker confirmed or rejected a message. This ends the backoff, but not a `Retry-After` pause.
    pub fn record_response(&mut self, has_messages_in_flight: bool, now: Time) {
        self.failure_count = 0;
        self.last_error = None;
        self.waiting_since = has_messages_in_flight.then_some(now);
        self.resume_at = self.retry_after_deadline;
        self.retry_after_round_count = 0;
    }

    /// Starts a pause. A failure during a pause is ignored, because it belongs to the attempt that started the pause.
    pub fn record_failure(&mut self, message: &str, now: Time) {
        if now >= self.resume_at {
            self.failure_count += 1;
            self.resume_at = now + self.backoff.compute_delay(self.failure_count);
            self.last_error = Some(message.to_owned());
        }
    }

    /// Pauses every key for up to `retry_after`.
    ///
    /// One response does not show whether the delay applies to other keys, so the pause has a limit. The limit doubles
    /// each time that a key which had not failed before (`is_new_key`) gets such a response after a pause.
    pub fn record_retry_after(&mut self, retry_after: Duration, is_new_key: bool, now: Time) {
        if is_new_key && now >= self.retry_after_deadline {
            self.retry_after_round_count += 1;
        }
        let factor = 2u32.saturating_pow(self.retry_after_round_count.saturating_sub(1));
        let limit = INITIAL_RETRY_AFTER_LIMIT.saturating_mul(factor);
        self.retry_after_deadline = self.retry_after_deadline.max(now + retry_after.min(limit));
        self.resume_at = self.resume_at.max(self.retry_after_deadline);
    }
}
