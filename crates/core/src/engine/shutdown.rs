//! Begins a shutdown, and decides when a shutdown or a drain is complete.

use super::{Engine, StopReason, Time};

impl Engine {
    /// Begins the shutdown, unless it has already begun.
    pub(super) fn stop(&mut self, now: Time) {
        if self.shutdown_deadline.is_none() {
            self.shutdown_deadline = Some(now + self.limits.shutdown_timeout);
            // An event that is published or held, but not covered by the final checkpoint, would be redelivered.
            let cutoff_seq = self.checkpoint_tracker.find_shutdown_position(self.key_queues.get_published_end_seq());
            self.key_queues.begin_shutdown(cutoff_seq);
            let parked_entries = self.held_keys.unpark_all();
            self.store_as_held(parked_entries, now);
        }
    }

    /// Returns the reason to finish, if at most a final settlement remains to be done.
    pub(super) fn get_stop_reason(&self, now: Time) -> Option<StopReason> {
        let in_flight_count = self.key_queues.get_in_flight_count();
        let is_idle = in_flight_count == 0
            && !self.key_queues.has_ready_queues()
            && self.key_backoff.get_next_due_time().is_none();
        if self.shutdown_deadline.is_none() {
            let is_all_marked = self.read_scheduler.is_caught_up() && !self.read_scheduler.has_deferred_rows();
            let is_drained = self.mode.drain && is_all_marked && is_idle && self.held_keys.is_idle();
            return is_drained.then(|| StopReason::Drained { held_keys: self.held_keys.get_key_count() });
        }
        match &self.fatal_error {
            Some(error) => {
                (in_flight_count == 0 || self.is_past_shutdown_deadline(now)).then(|| StopReason::Failed(error.clone()))
            }
            None if is_idle => Some(StopReason::Stopped),
            // Only retries remain, and the next leader can perform them.
            None if in_flight_count == 0
                && self.is_only_retrying(now)
                && !self.checkpoint_tracker.would_redeliver() =>
            {
                Some(StopReason::Abandoned { unanswered: in_flight_count })
            }
            None => {
                self.is_past_shutdown_deadline(now).then_some(StopReason::Abandoned { unanswered: in_flight_count })
            }
        }
    }

    fn is_only_retrying(&self, now: Time) -> bool {
        now < self.circuit_breaker.resume_at || !self.key_queues.has_ready_queues()
    }

    pub(super) fn is_aborting(&self, now: Time) -> bool {
        self.fatal_error.is_some() || self.is_past_shutdown_deadline(now)
    }

    fn is_past_shutdown_deadline(&self, now: Time) -> bool {
        self.shutdown_deadline.is_some_and(|deadline| now >= deadline)
    }
}
