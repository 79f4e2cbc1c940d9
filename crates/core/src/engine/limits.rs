//! The engine's limits and timeouts, and the unit in which it measures memory.

use std::time::Duration;

/// The engine's limits and timeouts.
#[derive(Clone, Debug)]
pub struct Limits {
    /// The maximum volume that one read or load returns.
    pub max_batch: EventVolume,
    /// Reading pauses while this volume of events from the outbox is in memory.
    pub max_in_memory: EventVolume,
    /// Publishing pauses while this many events are published but not settled.
    pub max_unsettled_events: usize,
    /// Reading pauses this many events after the oldest one that is neither confirmed nor held.
    pub max_window_events: usize,
    /// How long results are buffered before they are settled.
    pub settle_delay: Duration,
    /// Publishing pauses while a result has waited this long to be settled, which bounds the duplicates after a crash.
    pub max_settle_lag: Duration,
    /// How long the lease is valid after a renewal. Publishing pauses if no settlement has renewed it in this time.
    pub lease_duration: Duration,
    /// The maximum interval between reads of an idle outbox.
    pub idle_poll_interval: Duration,
    /// The delay before the first retry of a held key.
    pub initial_retry_delay: Duration,
    /// The maximum delay between retries of a held key.
    pub max_retry_delay: Duration,
    /// A key is held once it has failed for this long while other keys were confirmed.
    pub failure_timeout: Duration,
    /// A key whose events fill the memory is held once it has failed for this long, so a brief error holds no key.
    pub full_memory_failure_timeout: Duration,
    /// A held key counts as stuck after this many attempts. It is still retried.
    pub max_attempts: u32,
    /// Reading pauses while this many keys are held.
    pub max_held_keys: usize,
    /// Reading pauses while this many bytes are held.
    pub max_held_bytes: u64,
    /// How long a shutdown waits for the broker's responses.
    pub shutdown_timeout: Duration,
}

/// A number of events and their total size.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EventVolume {
    /// The number of events.
    pub event_count: usize,
    /// The total size of the events.
    pub byte_count: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_batch: EventVolume { event_count: 2048, byte_count: 4 << 20 },
            max_in_memory: EventVolume { event_count: 8192, byte_count: 8 << 20 },
            max_unsettled_events: 16_384,
            max_window_events: 262_144,
            settle_delay: Duration::from_millis(20),
            max_settle_lag: Duration::from_millis(500),
            lease_duration: Duration::from_secs(6),
            idle_poll_interval: Duration::from_millis(50),
            initial_retry_delay: Duration::from_millis(500),
            max_retry_delay: Duration::from_secs(30),
            failure_timeout: Duration::from_secs(30),
            full_memory_failure_timeout: Duration::from_secs(1),
            max_attempts: 10,
            max_held_keys: 250_000,
            max_held_bytes: 10 << 30,
            shutdown_timeout: Duration::from_secs(15),
        }
    }
}

impl EventVolume {
    /// Counts one more event of `size_bytes`.
    pub(super) fn add(&mut self, size_bytes: usize) {
        self.event_count += 1;
        self.byte_count += size_bytes;
    }

    /// Subtracts one event of `size_bytes`.
    pub(super) fn remove(&mut self, size_bytes: usize) {
        self.event_count -= 1;
        self.byte_count -= size_bytes;
    }

    /// Whether both counts are less than those of `limit`.
    pub(super) fn is_below(self, limit: Self) -> bool {
        self.event_count < limit.event_count && self.byte_count < limit.byte_count
    }
}

impl std::ops::Add for EventVolume {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { event_count: self.event_count + other.event_count, byte_count: self.byte_count + other.byte_count }
    }
}
