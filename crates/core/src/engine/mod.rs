//! The relay's delivery policy as a state machine with no I/O: it takes inputs and the current time, and returns
//! actions.
//!
//! An event is read from the outbox, waits in the queue of its key (`key_queues`), is published, and has its result
//! written to the database (`settlement_buffer`). `checkpoint_tracker` computes how far the stored position may
//! advance. `circuit_breaker` pauses all keys during an outage, and `key_backoff` pauses a single failing key.
//! `held_keys` retries the keys whose events were moved to the store.
//!
//! `inputs` applies each [`Input`], `actions` chooses each [`Action`], and `shutdown` decides when to finish.
//!
//! An engine lives for one lease. After any database error it is dropped, and a new one starts from the settled state.

mod actions;
mod checkpoint_tracker;
mod circuit_breaker;
mod discards;
mod entry;
mod held_keys;
mod inputs;
mod isolation;
mod key_backoff;
mod key_queues;
mod key_timers;
mod limits;
mod protocol;
mod read_scheduler;
mod retries;
mod settlement_buffer;
mod shutdown;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use checkpoint_tracker::{CheckpointTracker, ReadSeq};
use circuit_breaker::CircuitBreaker;
use discards::Discards;
use entry::{Entry, Origin};
use held_keys::HeldKeyTracker;
use key_backoff::KeyBackoff;
use key_queues::KeyQueues;
pub use limits::{EventVolume, Limits};
pub use protocol::{Action, Diagnostic, EngineConfig, EngineMode, Input, RejectionPolicy, StopReason, Time, Totals};
use read_scheduler::ReadScheduler;
use settlement_buffer::SettlementBuffer;

use crate::{Backoff, Error, KeyHash, Message, Position, Rejection, RejectionScope, Router};

/// The first delay of the backoff after a transient publish failure.
const INITIAL_PUBLISH_RETRY_DELAY: Duration = Duration::from_millis(10);
/// The maximum delay of the backoff after a transient publish failure.
const MAX_PUBLISH_RETRY_DELAY: Duration = Duration::from_secs(5);

/// Decides what to read, publish, hold and settle for one outbox, while preserving the order of each key.
pub struct Engine {
    limits: Limits,
    mode: EngineMode,
    router: Router,
    read_scheduler: ReadScheduler,
    checkpoint_tracker: CheckpointTracker,
    /// The oldest event that is neither confirmed nor held.
    oldest_unfinished_seq: Option<ReadSeq>,
    /// When `oldest_unfinished_seq` last changed.
    oldest_unfinished_since: Time,
    key_queues: KeyQueues,
    held_keys: HeldKeyTracker,
    settlement_buffer: SettlementBuffer,
    circuit_breaker: CircuitBreaker,
    key_backoff: KeyBackoff,
    /// Failing keys that are held if their events block the other keys.
    holdable_keys: BTreeSet<KeyHash>,
    discards: Discards,
    /// The sink's latest [`Input::PipelineLimit`].
    pipeline_limit: Option<usize>,
    /// When the shutdown stops waiting for the broker. It is `None` until a shutdown begins.
    shutdown_deadline: Option<Time>,
    /// The first fatal error that the sink reported.
    fatal_error: Option<Error>,
    /// Whether a read has started since the last settlement started.
    was_read_last: bool,
    diagnostics: VecDeque<Diagnostic>,
    totals: Totals,
    confirmed_messages: Vec<Arc<Message>>,
}

impl Engine {
    /// Creates the engine for a newly acquired lease.
    pub fn new(config: EngineConfig) -> Self {
        let backoff = Backoff::new(INITIAL_PUBLISH_RETRY_DELAY, MAX_PUBLISH_RETRY_DELAY, config.seed);
        Self {
            read_scheduler: ReadScheduler::default(),
            checkpoint_tracker: CheckpointTracker::default(),
            oldest_unfinished_seq: None,
            oldest_unfinished_since: Time::ZERO,
            key_queues: KeyQueues::default(),
            held_keys: HeldKeyTracker::new(&config.held_keys, &config.limits, config.seed),
            settlement_buffer: SettlementBuffer::default(),
            circuit_breaker: CircuitBreaker::new(backoff.clone()),
            key_backoff: KeyBackoff::new(backoff, &config.limits),
            holdable_keys: BTreeSet::new(),
            discards: Discards::default(),
            limits: config.limits,
            mode: config.mode,
            router: config.router,
            pipeline_limit: None,
            shutdown_deadline: None,
            fatal_error: None,
            was_read_last: false,
            diagnostics: VecDeque::new(),
            totals: Totals::default(),
            confirmed_messages: Vec::new(),
        }
    }

    /// Returns the event counters since the engine was created.
    pub fn get_totals(&self) -> Totals {
        self.totals
    }

    /// Returns the messages confirmed since the last call. It is empty unless [`EngineMode::keeps_confirmed`] is set.
    pub fn take_confirmed_messages(&mut self) -> Vec<Arc<Message>> {
        std::mem::take(&mut self.confirmed_messages)
    }

    /// Whether reading is paused by [`Limits::max_held_keys`] or [`Limits::max_held_bytes`].
    pub fn is_held_limit_reached(&self) -> bool {
        self.held_keys.is_full(&self.limits)
    }

    /// Returns the latest log position whose settlement has committed.
    pub fn get_stored_log_position(&self) -> Option<Position> {
        self.read_scheduler.stored_log_position.clone()
    }

    /// Returns since when the engine has been waiting for a response from the broker, and the last error message.
    pub fn get_broker_wait(&self) -> Option<(Time, Option<&str>)> {
        Some((self.circuit_breaker.waiting_since?, self.circuit_breaker.last_error.as_deref()))
    }

    /// Returns the oldest unfinished message and its key's last error, if it has been the oldest since before `time`
    /// and is in flight or failing. This detects a stalled key while other keys are being confirmed.
    pub fn find_stalled_message(&self, time: Time) -> Option<(&Message, Option<&str>)> {
        if self.oldest_unfinished_since >= time {
            return None;
        }
        let (entry, is_in_flight) = self.key_queues.find_entry(self.oldest_unfinished_seq?)?;
        let last_error = self.key_backoff.get_error_message(entry.key_hash);
        let message = entry.message.as_deref().ok()?;
        (is_in_flight || last_error.is_some()).then_some((message, last_error))
    }

    /// Whether the store has held events. A key stops being held once its last event is loaded, but that event stays in
    /// the store until it is confirmed.
    fn has_held_events(&self) -> bool {
        self.held_keys.get_key_count() > 0 || self.key_queues.get_held_volume().event_count > 0
    }

    /// Moves the whole queue of `key_hash` to the held events, because its first event failed with `reason`.
    fn hold_key(&mut self, key_hash: KeyHash, reason: String, scope: RejectionScope, now: Time) {
        let mut entries = self.key_queues.remove_queue(key_hash);
        self.key_backoff.clear_failures(key_hash);
        self.holdable_keys.remove(&key_hash);
        let id = entries[0].get_event().id.clone();
        let (held, attempt_count) = self.held_keys.hold_key(&mut entries, scope, now);
        self.store_as_held(entries, now);
        match self.mode.rejection_policy {
            RejectionPolicy::Hold => {
                if attempt_count == 1 {
                    self.diagnostics.push_back(Diagnostic::Held { id: id.clone(), reason: reason.clone() });
                }
                if attempt_count == self.limits.max_attempts {
                    self.diagnostics.push_back(Diagnostic::Stuck {
                        id,
                        reason: reason.clone(),
                        attempts: attempt_count,
                    });
                }
            }
            RejectionPolicy::Skip => {
                self.diagnostics.push_back(Diagnostic::Skipped { row_id: held.row_id.clone(), reason: reason.clone() });
            }
        }
        self.settlement_buffer.add_rejection(Rejection { held, reason }, now);
    }

    /// Adds `entries` to the next settlement as held events.
    ///
    /// Drops an entry that was loaded from the store, which still has it, or is past the shutdown cutoff and stays
    /// pending.
    fn store_as_held(&mut self, entries: impl IntoIterator<Item = Entry>, now: Time) {
        for entry in entries {
            if let Origin::Outbox(seq) = entry.origin
                && !self.key_queues.is_past_cutoff(seq)
            {
                self.settlement_buffer.add_held(self.held_keys.append(&entry), now);
                self.checkpoint_tracker.finish_event(seq);
            }
        }
    }
}
