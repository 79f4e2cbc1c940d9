//! Schedules the retries of held keys. Of the keys that one destination rejected, only one (the probe) is retried.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use super::Time;
use super::key_timers::KeyTimers;
use crate::KeyHash;

/// The retry timers of the held keys.
#[derive(Default)]
pub struct RetryScheduler {
    timers: KeyTimers,
    /// The destination that each probe key tests.
    destination_by_probe_key: HashMap<KeyHash, Arc<str>>,
    /// For each destination that has a probe, the other keys that wait for its result.
    waiting_keys_by_destination: HashMap<Arc<str>, VecDeque<KeyHash>>,
}

impl RetryScheduler {
    /// Schedules a retry of the rejected key `key_hash` at `due_at`.
    ///
    /// `failed_destination` is its topic, if the rejection applies to the whole topic. If another key already probes
    /// that topic, `key_hash` waits for the probe instead.
    pub fn schedule_retry(
        &mut self,
        key_hash: KeyHash,
        due_at: Time,
        failed_destination: Option<&Arc<str>>,
        now: Time,
    ) {
        if self.destination_by_probe_key.get(&key_hash) != failed_destination {
            self.end_probe(key_hash, now);
            if let Some(destination) = failed_destination {
                if let Some(waiting_keys) = self.waiting_keys_by_destination.get_mut(destination) {
                    waiting_keys.push_back(key_hash);
                    return;
                }
                self.waiting_keys_by_destination.insert(destination.clone(), VecDeque::new());
                self.destination_by_probe_key.insert(key_hash, destination.clone());
            }
        }
        self.set_due_time(key_hash, due_at);
    }

    /// If `key_hash` is a probe, also schedules the longest-waiting key of its destination at `due_at`.
    pub fn schedule_next_waiting_key(&mut self, key_hash: KeyHash, due_at: Time) {
        if let Some(next_key) = self
            .destination_by_probe_key
            .get(&key_hash)
            .and_then(|destination| self.waiting_keys_by_destination.get_mut(destination)?.pop_front())
        {
            self.set_due_time(next_key, due_at);
        }
    }

    /// If `key_hash` is a probe, ends it and schedules the keys that waited for it at `now`.
    pub fn end_probe(&mut self, key_hash: KeyHash, now: Time) {
        let waiting_keys = self
            .destination_by_probe_key
            .remove(&key_hash)
            .and_then(|destination| self.waiting_keys_by_destination.remove(&destination));
        for waiting_key in waiting_keys.into_iter().flatten() {
            self.set_due_time(waiting_key, now);
        }
    }

    /// Sets or replaces the retry time of `key_hash`.
    pub fn set_due_time(&mut self, key_hash: KeyHash, due_at: Time) {
        self.timers.set_due_time(key_hash, due_at);
    }

    /// Moves the scheduled retry of `key_hash` to `earliest`, unless it is already later.
    pub fn postpone_retry(&mut self, key_hash: KeyHash, earliest: Time) {
        if self.timers.get_due_time(key_hash).is_some_and(|due_at| due_at < earliest) {
            self.set_due_time(key_hash, earliest);
        }
    }

    /// Removes and returns a key whose retry is due at `now`.
    pub fn pop_due_key(&mut self, now: Time) -> Option<KeyHash> {
        self.timers.pop_due_key(now)
    }

    /// Returns when the earliest retry is due.
    pub fn get_next_due_time(&self) -> Option<Time> {
        self.timers.get_next_due_time()
    }
}
