//! A timer queue with at most one timer per key.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::Time;
use crate::KeyHash;

/// Timers that expire in the order of their due times, and then of their keys.
#[derive(Default)]
pub struct KeyTimers {
    queue: BTreeSet<(Time, KeyHash)>,
    due_time_by_key: HashMap<KeyHash, Time>,
}

impl KeyTimers {
    /// Sets or replaces the timer of `key_hash`.
    pub fn set_due_time(&mut self, key_hash: KeyHash, due_at: Time) {
        if let Some(previous_due_at) = self.due_time_by_key.insert(key_hash, due_at) {
            self.queue.remove(&(previous_due_at, key_hash));
        }
        self.queue.insert((due_at, key_hash));
    }

    /// Returns when the timer of `key_hash` is due, if it has one.
    pub fn get_due_time(&self, key_hash: KeyHash) -> Option<Time> {
        self.due_time_by_key.get(&key_hash).copied()
    }

    /// Removes the timer of `key_hash`, if it has one.
    pub fn cancel_timer(&mut self, key_hash: KeyHash) {
        if let Some(due_at) = self.due_time_by_key.remove(&key_hash) {
            self.queue.remove(&(due_at, key_hash));
        }
    }

    /// Removes the earliest timer and returns its key, if it is due at `now`.
    pub fn pop_due_key(&mut self, now: Time) -> Option<KeyHash> {
        if now < self.get_next_due_time()? {
            return None;
        }
        let (_, key_hash) = self.queue.pop_first()?;
        self.due_time_by_key.remove(&key_hash);
        Some(key_hash)
    }

    /// Returns when the earliest timer is due.
    pub fn get_next_due_time(&self) -> Option<Time> {
        self.queue.first().map(|(due_at, _)| *due_at)
    }
}
