//! Schedules reads: immediately while there is a backlog, and otherwise at an interval that grows with the idle time.

use std::time::Duration;

use foldhash::HashSet;

use super::Time;
use super::limits::Limits;
use crate::{EventBatch, Position, ReadRequest, RowId};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// The poll interval is the time since the last event, divided by this.
const IDLE_TIME_DIVISOR: u32 = 50;
/// A read that returns no events is slow if it takes longer than this.
const SLOW_EMPTY_READ_THRESHOLD: Duration = Duration::from_millis(25);
/// A read that returns events is slow if it takes longer than this.
const SLOW_READ_THRESHOLD: Duration = Duration::from_millis(200);
/// The maximum delay after a slow read.
const MAX_SLOW_READ_DELAY: Duration = Duration::from_secs(1);

/// Decides when the next read starts, and collects the settled progress that its request reports to the source.
#[derive(Default)]
pub struct ReadScheduler {
    /// When the read in flight started.
    started_at: Option<Time>,
    next_read_at: Time,
    last_event_at: Time,
    was_last_read_slow: bool,
    /// Rows that were settled since the last read started.
    settled_row_ids: Vec<RowId>,
    /// Settled rows that the store has yet to mark.
    deferred_row_ids: HashSet<RowId>,
    is_caught_up: bool,
    /// The latest log position whose settlement has committed.
    pub stored_log_position: Option<Position>,
}

impl ReadScheduler {
    /// Returns when the next read should start, or `None` while one is in flight.
    pub fn get_due_time(&self) -> Option<Time> {
        self.started_at.is_none().then_some(self.next_read_at)
    }

    /// Marks a read as in flight, and returns its request.
    pub fn start_read(&mut self, limits: &Limits, now: Time) -> ReadRequest {
        self.started_at = Some(now);
        let settled_row_ids = std::mem::take(&mut self.settled_row_ids);
        ReadRequest {
            max_events: limits.max_batch.event_count,
            max_bytes: limits.max_batch.byte_count,
            settled_row_ids,
            stored_log_position: self.stored_log_position.clone(),
        }
    }

    /// Records that the read in flight returned `batch`, and schedules the next read.
    pub fn finish_read(&mut self, batch: &EventBatch, limits: &Limits, now: Time) {
        let started_at = self.started_at.take().expect("only a started read finishes");
        self.is_caught_up |= batch.is_caught_up;
        if !batch.events.is_empty() {
            self.last_event_at = now;
        }
        let read_duration = now - started_at;
        let slow_threshold = if batch.events.is_empty() { SLOW_EMPTY_READ_THRESHOLD } else { SLOW_READ_THRESHOLD };
        let is_slow = read_duration > slow_threshold;
        let was_slow = std::mem::replace(&mut self.was_last_read_slow, is_slow);
        self.next_read_at = if batch.has_more {
            now
        } else if is_slow && was_slow {
            // Polling a table that lacks a suitable index must not keep the database continuously busy. A single slow
            // read is a pause of the server or the process, and must not delay the events that arrived meanwhile.
            now + (read_duration * 2).min(MAX_SLOW_READ_DELAY)
        } else {
            let idle_time = now - self.last_event_at;
            started_at + (idle_time / IDLE_TIME_DIVISOR).min(limits.idle_poll_interval).max(MIN_POLL_INTERVAL)
        };
    }

    /// Records `row_ids` as settled. A row in `deferred_row_ids` still appears pending, so it is reported to the source
    /// only once a later settlement no longer defers it.
    pub fn record_settled_rows(&mut self, row_ids: impl Iterator<Item = RowId>, deferred_row_ids: &[RowId]) {
        let previously_deferred =
            std::mem::replace(&mut self.deferred_row_ids, deferred_row_ids.iter().cloned().collect());
        self.settled_row_ids
            .extend(row_ids.chain(previously_deferred).filter(|row_id| !self.deferred_row_ids.contains(row_id)));
    }

    /// Records a row that needs no settlement, so that the source stops tracking it.
    pub fn record_skipped_row(&mut self, row_id: RowId) {
        self.settled_row_ids.push(row_id);
    }

    /// Whether the store has yet to mark `row_id`.
    pub fn is_deferred(&self, row_id: &RowId) -> bool {
        self.deferred_row_ids.contains(row_id)
    }

    /// Whether the store has yet to mark any settled row.
    pub fn has_deferred_rows(&self) -> bool {
        !self.deferred_row_ids.is_empty()
    }

    /// Whether any read has returned [`EventBatch::is_caught_up`].
    pub fn is_caught_up(&self) -> bool {
        self.is_caught_up
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Event;

    #[test]
    fn poll_interval_grows_with_idle_time_and_read_duration() {
        let get_interval = |idle_millis, read_millis, event_count| {
            let mut scheduler = ReadScheduler { was_last_read_slow: true, ..ReadScheduler::default() };
            let limits = Limits::default();
            let started_at = Duration::from_millis(idle_millis);
            let batch = EventBatch { events: vec![Event::default(); event_count], ..EventBatch::default() };
            scheduler.start_read(&limits, started_at);
            scheduler.finish_read(&batch, &limits, started_at + Duration::from_millis(read_millis));
            (scheduler.get_due_time().unwrap() - started_at).as_millis()
        };
        assert_eq!([0, 500, 60_000].map(|idle_millis| get_interval(idle_millis, 0, 0)), [1, 10, 50]);
        assert_eq!(
            [get_interval(0, 100, 0), get_interval(0, 100, 1), get_interval(0, 300, 1), get_interval(0, 900, 0)],
            [300, 1, 900, 1900]
        );
    }

    #[test]
    fn only_consecutive_slow_reads_delay_the_next_read() {
        let mut scheduler = ReadScheduler::default();
        let limits = Limits::default();
        let mut now = Duration::ZERO;
        let delays = [900, 900, 1, 900].map(|read_millis| {
            scheduler.start_read(&limits, now);
            now += Duration::from_millis(read_millis);
            scheduler.finish_read(&EventBatch::default(), &limits, now);
            scheduler.get_due_time().unwrap().saturating_sub(now) == MAX_SLOW_READ_DELAY
        });
        assert_eq!(delays, [false, true, false, false]);
    }
}
