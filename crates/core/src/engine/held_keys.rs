//! The state of each held key. Its events are in the store, and memory records only how far they have been loaded.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::Time;
use super::discards::Discards;
use super::entry::{Entry, Origin};
use super::limits::{EventVolume, Limits};
use super::retries::RetryScheduler;
use crate::{
    Backoff, HeldBatch, HeldEvent, HeldKeySummary, HeldRange, HeldRef, HeldSeq, KeyHash, LoadRequest, RejectionScope,
    SettleResponse,
};

/// The maximum number of keys in one [`LoadRequest`].
const MAX_RANGES_PER_LOAD: usize = 128;

/// Tracks the held keys, schedules their retries, and loads their events from the store in order.
pub struct HeldKeyTracker {
    keys: HashMap<KeyHash, HeldKey>,
    retries: RetryScheduler,
    backoff: Backoff,
    /// The last sequence number that was assigned to a held event.
    last_seq: HeldSeq,
    /// Every held event up to this sequence number is committed to the store.
    stored_seq: HeldSeq,
    held_bytes: u64,
    /// The number of keys whose phase is not [`Phase::Waiting`].
    active_key_count: usize,
    parked_volume: EventVolume,
    load_queue: VecDeque<KeyHash>,
    /// Keys whose next event is not in the store yet.
    deferred_loads: Vec<KeyHash>,
    /// The ranges of the load in flight, and the value of `stored_seq` when it started.
    in_flight_load: Option<(Vec<HeldRange>, HeldSeq)>,
}

/// What to do with an event that was read from the outbox.
pub enum Admission {
    /// The key is not held, so queue the event for publishing.
    Publish(Entry),
    /// The key is held, so store the event after its other held events.
    Hold(Entry),
    /// The tracker keeps the event in memory until the key's last held events are loaded. See [`Phase::Closing`].
    Parked,
}

/// The events of one key that can be queued for publishing after a load.
pub struct LoadedEvents {
    /// The loaded events, in order.
    pub events: Vec<HeldEvent>,
    /// Whether `events` is the key's first held event, which is retried in a batch of its own.
    pub is_probe: bool,
    /// The parked events that follow `events`, if the key is no longer held.
    pub unparked_entries: Vec<Entry>,
}

impl HeldKeyTracker {
    /// Creates a tracker for the keys in `summaries`, and schedules an immediate retry for each.
    pub fn new(summaries: &[HeldKeySummary], limits: &Limits, seed: u64) -> Self {
        let last_seq = summaries.iter().map(|summary| summary.last_seq).max().unwrap_or(0);
        let mut retries = RetryScheduler::default();
        for summary in summaries {
            retries.set_due_time(summary.key_hash, Time::ZERO);
        }
        let build_key = |summary: &HeldKeySummary| HeldKey {
            last_seq: summary.last_seq,
            attempt_count: summary.attempt_count,
            ..HeldKey::default()
        };
        Self {
            keys: summaries.iter().map(|summary| (summary.key_hash, build_key(summary))).collect(),
            retries,
            backoff: Backoff::new(limits.initial_retry_delay, limits.max_retry_delay, seed),
            last_seq,
            stored_seq: last_seq,
            held_bytes: summaries.iter().map(|summary| summary.byte_count).sum(),
            active_key_count: 0,
            parked_volume: EventVolume::default(),
            load_queue: VecDeque::new(),
            deferred_loads: Vec::new(),
            in_flight_load: None,
        }
    }

    /// Decides whether `entry`, which was read from the outbox, is published, held or parked.
    pub fn admit(&mut self, entry: Entry) -> Admission {
        match self.keys.get_mut(&entry.key_hash) {
            None => Admission::Publish(entry),
            Some(key) if key.phase == Phase::Closing => {
                self.parked_volume.add(entry.size_bytes);
                key.parked_entries.push(entry);
                Admission::Parked
            }
            Some(_) => Admission::Hold(entry),
        }
    }

    /// Assigns the next held sequence number to `entry`, an outbox event whose key is held.
    pub fn append(&mut self, entry: &Entry) -> HeldEvent {
        self.last_seq += 1;
        self.held_bytes += entry.size_bytes as u64;
        self.keys.get_mut(&entry.key_hash).expect("only a held key is appended to").last_seq = self.last_seq;
        HeldEvent { seq: self.last_seq, key_hash: entry.key_hash, event: entry.get_event().clone() }
    }

    /// Holds the key of `entries`, a whole queue whose first event was rejected, and schedules its retry.
    ///
    /// Adds the key's parked events to `entries`. The caller must [`Self::append`] those that come from the outbox.
    /// Returns a reference to the first event, and its attempt count.
    pub fn hold_key(&mut self, entries: &mut Vec<Entry>, scope: RejectionScope, now: Time) -> (HeldRef, u32) {
        let head = &entries[0];
        let key_hash = head.key_hash;
        let seq = if let Origin::Held(seq) = head.origin { seq } else { self.last_seq + 1 };
        let rejected = HeldRef { seq, row_id: head.get_event().row.clone() };
        let key = self.keys.entry(key_hash).or_default();
        if key.phase != Phase::Waiting {
            self.active_key_count -= 1;
        }
        key.phase = Phase::Waiting;
        key.load_state = LoadState::Idle;
        key.loaded_seq = seq - 1;
        // After a discard, the attempt count restarts for the next event.
        let is_new_head = key.rejected_seq.replace(seq).is_some_and(|previous_seq| previous_seq != seq);
        key.attempt_count = if is_new_head { 1 } else { key.attempt_count + 1 };
        for entry in &*entries {
            if let Origin::Held(seq) = entry.origin {
                key.last_seq = key.last_seq.max(seq);
            }
        }
        let attempt_count = key.attempt_count;
        let failed_destination = head.get_topic().filter(|_| scope != RejectionScope::Event);
        let due_at = now + self.backoff.compute_delay(attempt_count);
        self.retries.schedule_retry(key_hash, due_at, failed_destination, now);
        if scope == RejectionScope::Routing {
            // The broker may route by more than the topic, so another waiting key may succeed where this one fails.
            self.retries.schedule_next_waiting_key(key_hash, due_at);
        }
        entries.extend(self.unpark(key_hash));
        (rejected, attempt_count)
    }

    /// Records that the held event `entry` was confirmed. Returns whether it was the probe, so that its key resumes.
    pub fn release(&mut self, entry: &Entry, now: Time) -> bool {
        self.held_bytes = self.held_bytes.saturating_sub(entry.size_bytes as u64);
        let Some(key) = self.keys.get_mut(&entry.key_hash).filter(|key| key.phase == Phase::Probing) else {
            return false;
        };
        key.phase = Phase::Releasing;
        key.attempt_count = 0;
        self.retries.end_probe(entry.key_hash, now);
        self.request_load(entry.key_hash);
        true
    }

    /// Whether the first held event of `key_hash` is being retried.
    pub fn is_probing(&self, key_hash: KeyHash) -> bool {
        self.keys.get(&key_hash).is_some_and(|key| key.phase == Phase::Probing)
    }

    /// Delays the next retry of the waiting key `key_hash` until at least `earliest`.
    pub fn postpone_retry(&mut self, key_hash: KeyHash, earliest: Time) {
        self.retries.postpone_retry(key_hash, earliest);
    }

    /// Retries the key's next event after a discard. `was_first` is set if the discarded event was first in its queue.
    pub fn continue_after_discard(&mut self, key_hash: KeyHash, was_first: bool, now: Time) {
        match self.keys.get(&key_hash).map(|key| key.phase) {
            Some(Phase::Waiting) => self.retries.set_due_time(key_hash, now),
            Some(Phase::Probing) if was_first => self.request_load(key_hash),
            _ => {}
        }
    }

    /// Removes and returns the key's parked events that match `predicate`.
    pub fn remove_parked_entries(&mut self, key_hash: KeyHash, predicate: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        let Some(key) = self.keys.get_mut(&key_hash) else { return Vec::new() };
        let removed: Vec<Entry> = key.parked_entries.extract_if(.., |entry| predicate(entry)).collect();
        for entry in &removed {
            self.parked_volume.remove(entry.size_bytes);
        }
        removed
    }

    /// Records a committed settlement. `stored_seq` is the last held event that it stored, if any.
    pub fn record_settlement(&mut self, stored_seq: Option<HeldSeq>, response: &SettleResponse, now: Time) {
        self.stored_seq = stored_seq.unwrap_or(self.stored_seq);
        self.held_bytes = self.held_bytes.saturating_sub(response.dropped_bytes);
        self.load_queue.extend(self.deferred_loads.drain(..));
        for &key_hash in &response.retry_requested_keys {
            self.retries.set_due_time(key_hash, now);
        }
    }

    /// Starts a probe for each waiting key whose retry is due.
    pub fn start_due_retries(&mut self, now: Time) {
        while let Some(key_hash) = self.retries.pop_due_key(now) {
            if let Some(key) = self.keys.get_mut(&key_hash).filter(|key| key.phase == Phase::Waiting) {
                key.phase = Phase::Probing;
                self.active_key_count += 1;
                self.request_load(key_hash);
            }
        }
    }

    /// Returns a request that divides `max_batch` among the keys in `load_queue`, unless a load is in flight.
    pub fn start_load(&mut self, max_batch: EventVolume) -> Option<LoadRequest> {
        if self.in_flight_load.is_some() {
            return None;
        }
        let max_events_per_key = (max_batch.event_count / self.load_queue.len().clamp(1, MAX_RANGES_PER_LOAD)).max(1);
        let mut ranges = Vec::new();
        while ranges.len() < MAX_RANGES_PER_LOAD.min(max_batch.event_count)
            && let Some(key_hash) = self.load_queue.pop_front()
        {
            if let Some(key) = self.keys.get_mut(&key_hash).filter(|key| key.load_state == LoadState::Requested) {
                key.load_state = LoadState::InFlight;
                let max_events = if key.phase == Phase::Probing { 1 } else { max_events_per_key };
                ranges.push(HeldRange { key_hash, after_seq: key.loaded_seq, max_events });
            }
        }
        if ranges.is_empty() {
            return None;
        }
        self.in_flight_load = Some((ranges.clone(), self.stored_seq));
        Some(LoadRequest { ranges, max_bytes: max_batch.byte_count })
    }

    /// Applies the result of the load in flight. `batches` has one element for each requested range.
    pub fn finish_load(&mut self, batches: Vec<HeldBatch>, discards: &Discards, now: Time) -> Vec<LoadedEvents> {
        let (ranges, stored_seq_at_start) = self.in_flight_load.take().expect("only a started load finishes");
        ranges
            .iter()
            .zip(batches)
            .filter_map(|(range, batch)| {
                self.apply_loaded_batch(range.key_hash, batch, stored_seq_at_start, discards, now)
            })
            .collect()
    }

    /// Removes and returns all parked events, so that a shutdown can hold them and advance the checkpoint past them.
    pub fn unpark_all(&mut self) -> Vec<Entry> {
        let closing_keys = self.keys.iter().filter(|(_, key)| key.phase == Phase::Closing);
        let mut key_hashes: Vec<KeyHash> = closing_keys.map(|(key_hash, _)| *key_hash).collect();
        key_hashes.sort();
        key_hashes.into_iter().flat_map(|key_hash| self.unpark(key_hash)).collect()
    }

    /// Returns when the earliest retry is due.
    pub fn get_next_due_time(&self) -> Option<Time> {
        self.retries.get_next_due_time()
    }

    /// Whether the held events have reached `limits.max_held_keys` or `limits.max_held_bytes`.
    pub fn is_full(&self, limits: &Limits) -> bool {
        self.keys.len() >= limits.max_held_keys || self.held_bytes >= limits.max_held_bytes
    }

    /// Whether every held key is waiting for its next retry.
    pub fn is_idle(&self) -> bool {
        self.active_key_count == 0
    }

    /// Returns the number of held keys.
    pub fn get_key_count(&self) -> usize {
        self.keys.len()
    }

    /// Returns the volume of the parked events.
    pub fn get_parked_volume(&self) -> EventVolume {
        self.parked_volume
    }

    fn apply_loaded_batch(
        &mut self,
        key_hash: KeyHash,
        mut batch: HeldBatch,
        stored_seq_at_start: HeldSeq,
        discards: &Discards,
        now: Time,
    ) -> Option<LoadedEvents> {
        // If the key was rejected during the load, the batch is ignored and the key restarts from the rejected event.
        let key = self.keys.get_mut(&key_hash).filter(|key| key.load_state == LoadState::InFlight)?;
        key.load_state = LoadState::Idle;
        key.loaded_seq = batch.events.last().map_or(key.loaded_seq, |held| held.seq);
        batch.events.retain(|held| !discards.is_accepted(held.seq));
        let is_probe = key.phase == Phase::Probing;
        let mut unparked_entries = Vec::new();
        if is_probe && !batch.events.is_empty() {
            // The probe's publish result determines the next phase.
        } else if !batch.is_exhausted {
            self.request_load(key_hash);
        } else if key.last_seq <= stored_seq_at_start {
            // Every held event of the key is loaded, so the key is no longer held.
            unparked_entries = self.unpark(key_hash);
            self.keys.remove(&key_hash);
            self.active_key_count -= 1;
            self.retries.end_probe(key_hash, now);
        } else {
            // The key has events that were not yet stored when the load started, so it needs another load.
            key.phase = if is_probe { Phase::Probing } else { Phase::Closing };
            key.load_state = LoadState::Requested;
            if key.last_seq <= self.stored_seq {
                self.load_queue.push_back(key_hash)
            } else {
                self.deferred_loads.push(key_hash)
            }
        }
        Some(LoadedEvents { events: batch.events, is_probe, unparked_entries })
    }

    fn request_load(&mut self, key_hash: KeyHash) {
        self.keys.get_mut(&key_hash).expect("only a held key is loaded").load_state = LoadState::Requested;
        self.load_queue.push_back(key_hash);
    }

    fn unpark(&mut self, key_hash: KeyHash) -> Vec<Entry> {
        let key = self.keys.get_mut(&key_hash).expect("only a held key has parked events");
        let parked_entries = std::mem::take(&mut key.parked_entries);
        for entry in &parked_entries {
            self.parked_volume.remove(entry.size_bytes);
        }
        parked_entries
    }
}

#[derive(Default)]
struct HeldKey {
    phase: Phase,
    load_state: LoadState,
    /// The key's events up to this sequence number are confirmed or in its queue.
    loaded_seq: HeldSeq,
    /// The sequence number of the key's last held event.
    last_seq: HeldSeq,
    attempt_count: u32,
    /// The event that `attempt_count` refers to, once this engine has seen it rejected.
    rejected_seq: Option<HeldSeq>,
    parked_entries: Vec<Entry>,
}

/// The stages of a held key, in order. A rejection returns the key to `Waiting`.
#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    /// The key waits for its next retry.
    #[default]
    Waiting,
    /// The key's first event is being retried in a batch of its own.
    Probing,
    /// The first event was confirmed, and the remaining events are loaded in batches.
    Releasing,
    /// Only events that were not yet stored at the last load remain. New events are parked in memory, because a busy
    /// key would otherwise stay held forever.
    Closing,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum LoadState {
    #[default]
    Idle,
    Requested,
    InFlight,
}
