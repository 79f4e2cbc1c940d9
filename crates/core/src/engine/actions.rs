//! Decides which read, load, publish or settlement starts next, and when.

use super::key_queues::DispatchResult;
use super::{Action, Engine, RejectionPolicy, Time};
use crate::RejectionScope;

/// The maximum number of messages in one [`Action::Publish`]. A small batch is still in the CPU cache when it is sent.
const MAX_DISPATCH_BATCH_SIZE: usize = 128;

impl Engine {
    /// Returns the next action that is due at `now`.
    ///
    /// Call this until it returns `None`, after each input and at [`Self::get_next_deadline`].
    pub fn next_action(&mut self, now: Time) -> Option<Action> {
        loop {
            self.update_failing_keys(now);
            self.checkpoint_tracker.advance();
            let oldest_seq = self.checkpoint_tracker.get_oldest_seq();
            if self.oldest_unfinished_seq != oldest_seq {
                self.oldest_unfinished_seq = oldest_seq;
                self.oldest_unfinished_since = now;
            }
            if let Some(action) = self.try_start_read(now).or_else(|| self.try_start_load(now)) {
                return Some(action);
            }
            let DispatchResult { requests, unroutable_keys } = self.dispatch_messages(now);
            let has_held_keys = !unroutable_keys.is_empty();
            for (key_hash, reason) in unroutable_keys {
                self.hold_key(key_hash, reason, RejectionScope::Event, now);
            }
            if !requests.is_empty() {
                self.circuit_breaker.record_publish(now);
                return Some(Action::Publish(requests));
            }
            // Holding a key can free memory for a read or a load, and can make the retries of other keys due.
            if !has_held_keys {
                break;
            }
        }
        self.diagnostics.pop_front().map(Action::Report).or_else(|| self.settle_or_finish(now))
    }

    /// Returns the earliest time after `now` at which an action may be due without any input.
    pub fn get_next_deadline(&self, now: Time) -> Option<Time> {
        let resume_at = self.key_queues.has_ready_queues().then_some(self.circuit_breaker.resume_at);
        let retry_times = [self.held_keys.get_next_due_time(), self.key_backoff.get_next_due_time(), resume_at];
        let deadlines = [self.get_read_due_time(), self.get_settle_due_time(false), self.shutdown_deadline];
        deadlines.into_iter().chain(retry_times).flatten().filter(|deadline| *deadline > now).min()
    }

    /// Returns when the next read is due, or `None` if no read may start.
    fn get_read_due_time(&self) -> Option<Time> {
        let in_memory = self.key_queues.get_outbox_volume()
            + self.held_keys.get_parked_volume()
            + self.settlement_buffer.get_held_volume();
        let has_capacity = in_memory.is_below(self.limits.max_in_memory)
            && self.checkpoint_tracker.len() < self.limits.max_window_events
            && !self.held_keys.is_full(&self.limits);
        let needs_more_events =
            self.shutdown_deadline.is_none() && !(self.mode.drain && self.read_scheduler.is_caught_up());
        let may_overlap = self.mode.read_while_settling || !self.settlement_buffer.is_settling();
        self.read_scheduler.get_due_time().filter(|_| has_capacity && needs_more_events && may_overlap)
    }

    /// Returns when the next settlement is due, or `None` if no settlement may start.
    fn get_settle_due_time(&self, flush_immediately: bool) -> Option<Time> {
        let may_overlap = self.mode.read_while_settling || self.read_scheduler.get_due_time().is_some();
        self.settlement_buffer.get_due_time(&self.limits, flush_immediately).filter(|_| may_overlap)
    }

    fn try_start_read(&mut self, now: Time) -> Option<Action> {
        if now < self.get_read_due_time()? {
            return None;
        }
        // If reads and settlements cannot overlap they alternate. Otherwise consecutive reads could let the lease
        // expire.
        let must_yield = !self.mode.read_while_settling
            && self.was_read_last
            && self.get_settle_due_time(false).is_some_and(|due_at| due_at <= now);
        if must_yield {
            return None;
        }
        self.was_read_last = true;
        Some(Action::Read(self.read_scheduler.start_read(&self.limits, now)))
    }

    fn try_start_load(&mut self, now: Time) -> Option<Action> {
        if self.shutdown_deadline.is_some() || self.mode.rejection_policy == RejectionPolicy::Skip {
            return None;
        }
        // A drain that has read everything starts no more retries. Otherwise many held keys could keep it from ending.
        if !(self.mode.drain && self.read_scheduler.is_caught_up()) {
            self.held_keys.start_due_retries(now);
        }
        // Loaded events have a separate memory limit, because the parked events that wait for them may fill
        // `max_in_memory`.
        let has_capacity = self.key_queues.get_held_volume().is_below(self.limits.max_batch);
        if !has_capacity {
            return None;
        }
        self.held_keys.start_load(self.limits.max_batch).map(Action::Load)
    }

    fn dispatch_messages(&mut self, now: Time) -> DispatchResult {
        if now < self.circuit_breaker.resume_at || self.is_aborting(now) {
            return DispatchResult::default();
        }
        let sent_count = self.key_queues.get_sent_count();
        let capacity = self.settlement_buffer.get_available_capacity(sent_count, &self.limits, now);
        self.key_queues.dispatch(capacity.min(MAX_DISPATCH_BATCH_SIZE), self.pipeline_limit)
    }

    fn settle_or_finish(&mut self, now: Time) -> Option<Action> {
        let stop_reason = self.get_stop_reason(now);
        let due_at = self.get_settle_due_time(stop_reason.is_some())?;
        if let Some(stop_reason) = &stop_reason
            && !self.settlement_buffer.has_open_entries()
            && !self.checkpoint_tracker.has_advanced()
        {
            return Some(Action::Finish(stop_reason.clone()));
        }
        if now < due_at && stop_reason.is_none() {
            return None;
        }
        self.was_read_last = false;
        if self.discards.expire_tombstones(&self.checkpoint_tracker) {
            self.settlement_buffer.expire_tombstones();
        }
        let processes_operator_requests = self.has_held_events();
        let update = self.checkpoint_tracker.take_update();
        Some(Action::Settle(self.settlement_buffer.start_settlement(update, processes_operator_requests, now)))
    }
}
