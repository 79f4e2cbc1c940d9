//! The inputs and actions that the engine exchanges with the event loop that performs its I/O.

use std::sync::Arc;
use std::time::Duration;

use super::Limits;
use crate::{
    DiscardState, Error, EventBatch, HeldBatch, HeldKeySummary, LoadRequest, PublishRequest, PublishResult,
    ReadRequest, Router, RowId, SettleRequest, SettleResponse, SmallString,
};

/// A monotonic clock reading: the time elapsed since just before the lease was requested.
pub type Time = Duration;

/// The arguments of [`Engine::new`](super::Engine::new).
pub struct EngineConfig {
    /// The engine's memory limits and timeouts.
    pub limits: Limits,
    /// The behaviour that the command, the source and the store require.
    pub mode: EngineMode,
    /// Converts events to messages.
    pub router: Router,
    /// The keys that were already held when the lease was acquired.
    pub held_keys: Vec<HeldKeySummary>,
    /// The random seed for the jitter of retry delays.
    pub seed: u64,
}

/// The switches that adapt an engine to its command, source and store. Unlike [`Limits`], they are not tunable.
#[derive(Clone, Copy, Debug)]
pub struct EngineMode {
    /// Whether to finish once every event that was committed before the start is settled.
    pub drain: bool,
    /// What to do with a key whose event is rejected.
    pub rejection_policy: RejectionPolicy,
    /// Whether a read and a settlement may overlap. False for a database that reuses deleted row ids immediately.
    pub read_while_settling: bool,
    /// Whether settlements list the published rows. False if a position is the only record of progress.
    pub lists_published_rows: bool,
    /// Whether to keep messages for [`Engine::take_confirmed_messages`](super::Engine::take_confirmed_messages).
    pub keeps_confirmed: bool,
}

/// The mode of a relay that runs until it is stopped, holds rejected events, and marks each published row.
impl Default for EngineMode {
    fn default() -> Self {
        Self {
            drain: false,
            rejection_policy: RejectionPolicy::Hold,
            read_while_settling: true,
            lists_published_rows: true,
            keeps_confirmed: false,
        }
    }
}

/// What the engine does with a key whose event is rejected. Either way, no later event of that key overtakes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RejectionPolicy {
    /// Hold the key's events in the store, and retry them. A key that keeps failing is held too.
    Hold,
    /// Skip the key's events, and never retry them. A transient failure is retried without limit, and skips nothing.
    ///
    /// Settlements and [`Totals`] count skipped events as held. They are never loaded, so they need not be stored.
    Skip,
}

/// The result of an [`Action`], or a notification from the event loop.
#[derive(Debug)]
pub enum Input {
    /// The result of [`Store::load_discards`](crate::Store::load_discards). Pass it before requesting the first action.
    Discards(DiscardState),
    /// The result of [`Action::Read`].
    Read(EventBatch),
    /// The result of [`Action::Load`].
    Loaded(Vec<HeldBatch>),
    /// Results for messages of earlier [`Action::Publish`] actions.
    PublishResults(Vec<PublishResult>),
    /// The result of [`Action::Settle`].
    Settled(SettleResponse),
    /// The current value of [`Sink::get_pipeline_limit`](crate::Sink::get_pipeline_limit).
    PipelineLimit(Option<usize>),
    /// Begins a graceful shutdown: the engine completes the work in flight, and starts no more reads or loads.
    Stop,
}

/// An operation for the event loop to perform.
///
/// At most one read, one load and one settlement are in flight. If any of them fails, drop the engine.
#[derive(Debug)]
pub enum Action {
    /// Read pending events from the source.
    Read(ReadRequest),
    /// Load held events from the store.
    Load(LoadRequest),
    /// Pass these messages to the sink.
    Publish(Vec<PublishRequest>),
    /// Record results in the store, and renew the lease.
    Settle(Arc<SettleRequest>),
    /// Log a diagnostic.
    Report(Diagnostic),
    /// Stop. Every confirmed event is settled, and no action follows.
    Finish(StopReason),
}

/// A state change of a held or skipped event, which is reported to the operator.
#[derive(Debug, PartialEq)]
pub enum Diagnostic {
    /// The event `id` is now held, because of `reason`.
    Held {
        /// The event id.
        id: SmallString,
        /// Why it is held.
        reason: String,
    },
    /// The held event `id` has reached [`Limits::max_attempts`]. It is still retried.
    Stuck {
        /// The event id.
        id: SmallString,
        /// The error of the last attempt.
        reason: String,
        /// The number of attempts so far.
        attempts: u32,
    },
    /// The held event `id` was confirmed, so publishing resumes for its key.
    Released {
        /// The event id.
        id: SmallString,
    },
    /// The row `row_id` was rejected because of `reason`, and [`RejectionPolicy::Skip`] applies to its key.
    Skipped {
        /// The id of the event's row.
        row_id: RowId,
        /// Why it was rejected.
        reason: String,
    },
}

/// Why the engine finished.
#[derive(Clone, Debug, PartialEq)]
pub enum StopReason {
    /// The drain is complete.
    Drained {
        /// The number of keys that remain held.
        held_keys: usize,
    },
    /// The shutdown completed with no message in flight or waiting for a retry.
    Stopped,
    /// The shutdown ended with unconfirmed messages, which may be redelivered.
    Abandoned {
        /// The number of messages that were still in flight.
        unanswered: usize,
    },
    /// The sink reported a fatal error.
    Failed(Error),
}

/// The event counters of one engine.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    /// Events that were confirmed by the broker and settled.
    pub published_count: u64,
    /// Events that were moved from pending to held.
    pub held_count: u64,
    /// Publish attempts that failed with a transient error.
    pub retry_count: u64,
    /// Failed attempts that were recorded on held events.
    pub rejection_count: u64,
}

impl std::ops::Add for Totals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            published_count: self.published_count + other.published_count,
            held_count: self.held_count + other.held_count,
            retry_count: self.retry_count + other.retry_count,
            rejection_count: self.rejection_count + other.rejection_count,
        }
    }
}
