//! Checks, from its inputs and actions, that one engine respects its [`Limits`] and the action protocol.
//!
//! An event counts toward a limit only if the inputs and actions prove that the engine still has it in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use outboxd_core::engine::{Action, EngineMode, EventVolume, Input, Limits, Time};
use outboxd_core::{ErrorKind, Event, KeyHash, PublishRequest, PublishResult, RowId, SettleRequest};

use crate::database::{Id, to_id};

/// A model of the events and requests that one engine has outstanding.
#[derive(Default)]
pub struct BoundsChecker {
    /// Events that were read and are neither confirmed nor stored as held.
    read_events: BTreeMap<Id, TrackedEvent>,
    read_event_count: usize,
    loaded_events: BTreeMap<Id, TrackedEvent>,
    /// Keys that the engine may have held. Holding a key drops its loaded events and advances the checkpoint window
    /// past its read events.
    possibly_held_keys: BTreeSet<KeyHash>,
    unroutable_keys: BTreeSet<KeyHash>,
    keys_rejected_during_load: BTreeSet<KeyHash>,
    holds_failing_keys: bool,
    mode: EngineMode,
    /// Events whose last attempt failed. The engine can hold their keys at any time.
    failed_events: BTreeSet<(KeyHash, Id)>,
    /// Events that the engine may drop on reading or loading them.
    discarded_ids: BTreeSet<Id>,
    settled_since_read: Vec<RowId>,
    is_reading: bool,
    is_loading: bool,
    is_stopping: bool,
    /// The request, and when it started.
    in_flight_settlement: Option<(Arc<SettleRequest>, Time)>,
    lease_renewed_at: Time,
}

struct TrackedEvent {
    key_hash: KeyHash,
    size_bytes: usize,
    /// The number of events that were read before this one.
    read_index: usize,
}

impl BoundsChecker {
    pub fn new(held_keys: impl Iterator<Item = KeyHash>, holds_failing_keys: bool, mode: EngineMode) -> Self {
        Self { possibly_held_keys: held_keys.collect(), holds_failing_keys, mode, ..Self::default() }
    }

    pub fn on_input(&mut self, input: &Input) {
        match input {
            Input::Read(batch) => {
                self.is_reading = false;
                for event in &batch.events {
                    let tracked = self.track_event(event);
                    self.read_events.insert(to_id(&event.row), tracked);
                    self.read_event_count += 1;
                }
            }
            Input::Loaded(batches) => {
                self.is_loading = false;
                for held in batches.iter().flat_map(|batch| &batch.events) {
                    let tracked = self.track_event(&held.event);
                    if !self.keys_rejected_during_load.contains(&held.key_hash) {
                        self.loaded_events.insert(to_id(&held.event.row), tracked);
                    }
                }
            }
            Input::Settled(response) => {
                self.on_settled();
                self.discarded_ids.extend(response.discard_requests.iter().map(|held| to_id(&held.event.row)));
            }
            Input::Discards(state) => {
                let events = state.requests.iter().map(|held| &held.event).chain(&state.tombstones);
                self.discarded_ids.extend(events.map(|event| to_id(&event.row)));
            }
            Input::Stop => self.is_stopping = true,
            Input::PublishResults(_) | Input::PipelineLimit(_) => {}
        }
        for id in &self.discarded_ids {
            self.read_events.remove(id);
            self.loaded_events.remove(id);
        }
    }

    pub fn on_publish_result(&mut self, request: &PublishRequest, publish_result: &PublishResult) {
        let id = to_id(&request.message.event.row);
        let key_hash = request.message.event.compute_key_hash();
        let Err(error) = &publish_result.result else {
            self.read_events.remove(&id);
            self.loaded_events.remove(&id);
            self.failed_events.remove(&(key_hash, id));
            return;
        };
        let is_rejection = matches!(error.kind(), ErrorKind::Rejected(_));
        let may_time_out = self.holds_failing_keys && !is_rejection;
        if may_time_out {
            self.failed_events.insert((key_hash, id));
        }
        if may_time_out || (request.requires_own_batch && is_rejection) {
            self.possibly_held_keys.insert(key_hash);
            self.keys_rejected_during_load.insert(key_hash);
            self.loaded_events.retain(|_, tracked| tracked.key_hash != key_hash);
        }
    }

    pub fn on_action(&mut self, action: &Action, in_flight_count: usize, limits: &Limits, now: Time) {
        match action {
            Action::Read(request) => {
                assert!(!self.is_reading, "two reads are in flight");
                self.is_reading = true;
                assert!(!self.is_stopping, "a read started during shutdown");
                let expected_rows = std::mem::take(&mut self.settled_since_read);
                let is_not_discarded = |row: &&RowId| !self.discarded_ids.contains(&to_id(row));
                let actual_rows = request.settled_row_ids.iter().filter(is_not_discarded);
                assert!(actual_rows.eq(expected_rows.iter().filter(is_not_discarded)));
                assert_below_limit(self.read_events.values(), limits.max_in_memory);
                let unheld_events =
                    self.read_events.values().filter(|tracked| !self.possibly_held_keys.contains(&tracked.key_hash));
                let window_size =
                    unheld_events.map(|tracked| self.read_event_count - tracked.read_index).max().unwrap_or(0);
                assert!(
                    window_size < limits.max_window_events,
                    "memory: a read started with a checkpoint window of {window_size} events"
                );
            }
            Action::Load(_) => {
                assert!(!self.is_loading, "two loads are in flight");
                self.is_loading = true;
                self.keys_rejected_during_load = self.failed_events.iter().map(|(key_hash, _)| *key_hash).collect();
                assert_below_limit(
                    self.loaded_events.values().filter(|tracked| !self.unroutable_keys.contains(&tracked.key_hash)),
                    limits.max_batch,
                );
            }
            Action::Publish(requests) => {
                assert!(
                    now < self.lease_renewed_at + limits.lease_duration,
                    "lease: published after the lease expired"
                );
                let mut settling_count = 0;
                if let Some((settlement, started_at)) = &self.in_flight_settlement {
                    settling_count = settlement.published_row_ids.len() + settlement.released.len();
                    assert!(
                        settling_count == 0 || now < *started_at + limits.max_settle_lag,
                        "crash: published while a settlement exceeded max_settle_lag"
                    );
                }
                let unsettled_count = in_flight_count + requests.len() + settling_count;
                assert!(
                    unsettled_count <= limits.max_unsettled_events,
                    "memory: {unsettled_count} events are unsettled"
                );
            }
            Action::Settle(settlement) => {
                assert!(self.in_flight_settlement.is_none(), "two settlements are in flight");
                self.in_flight_settlement = Some((settlement.clone(), now));
            }
            Action::Finish(_) => assert!(self.in_flight_settlement.is_none(), "finished during a settlement"),
            Action::Report(_) => {}
        }
        let has_overlap = self.is_reading && self.in_flight_settlement.is_some();
        assert!(self.mode.read_while_settling || !has_overlap, "a read overlaps a settlement");
    }

    pub fn is_waiting_for_database(&self) -> bool {
        self.is_reading || self.in_flight_settlement.is_some()
    }

    fn on_settled(&mut self) {
        let (settlement, started_at) = self.in_flight_settlement.take().expect("a settlement is in flight");
        self.lease_renewed_at = started_at;
        for row in settlement.published_row_ids.iter().chain(settlement.held.iter().map(|held| &held.event.row)) {
            self.read_events.remove(&to_id(row));
            self.settled_since_read.push(row.clone());
        }
    }

    fn track_event(&mut self, event: &Event) -> TrackedEvent {
        let key_hash = event.compute_key_hash();
        if event.event_type.is_none() {
            self.unroutable_keys.insert(key_hash);
            self.possibly_held_keys.insert(key_hash);
        }
        TrackedEvent { key_hash, size_bytes: event.size(), read_index: self.read_event_count }
    }
}

fn assert_below_limit<'a>(events: impl Iterator<Item = &'a TrackedEvent>, limit: EventVolume) {
    let mut volume = EventVolume::default();
    for event in events {
        volume.event_count += 1;
        volume.byte_count += event.size_bytes;
    }
    assert!(
        volume.event_count < limit.event_count && volume.byte_count < limit.byte_count,
        "memory: requested more events with {volume:?} in memory"
    );
}
