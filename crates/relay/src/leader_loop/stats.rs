//! A relay's state and counters, for monitoring.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::Finding;

/// A snapshot of a relay's state. The counters are totals since the relay started.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RelayStats {
    /// Events that the broker confirmed, and that are settled.
    pub published_count: u64,
    /// Events that moved from pending to held.
    pub held_count: u64,
    /// Sends that failed with a transient error.
    pub retry_count: u64,
    /// Sends that were rejected.
    pub rejection_count: u64,
    /// How many times the relay has acquired the lease.
    pub lease_count: u64,
    /// Rows that retention has deleted.
    pub pruned_count: u64,
    /// Retention scans that failed, or could not delete a row.
    pub prune_failure_count: u64,
    /// The publish rate over the last 5 seconds.
    pub events_per_second: f64,
    /// For a drain or a replay, the expected final sum of `published_count` and `held_count`.
    pub expected_count: Option<u64>,
    /// What the relay is doing.
    pub state: RelayState,
    /// Why the relay is not publishing.
    pub blocked_reason: Option<String>,
    /// When the relay last renewed the lease, or saw that another relay has it.
    pub last_contact_at: Option<Instant>,
    /// Why the last probe of the broker failed. A relay that has this error is not ready, even as a standby.
    pub broker_error: Option<String>,
    /// The preconditions that do not hold and do not stop delivery, each with its hint.
    pub warnings: Vec<Finding>,
}

/// What a relay is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RelayState {
    /// The relay is running its first start-up checks.
    #[default]
    Starting,
    /// The relay is waiting for the lease.
    Standby,
    /// The relay has the lease and is publishing.
    Working,
    /// The relay has the lease, and the broker is failing or not responding.
    BrokerUnavailable,
    /// The relay has the lease, and either the limit on held events is reached or a read is slow.
    ReadingPaused,
    /// The relay is reconnecting to the database.
    DatabaseUnavailable,
    /// An error needs an operator. The relay retries periodically.
    Failed,
}

impl RelayState {
    /// Whether a relay in this state is the leader.
    pub fn has_lease(self) -> bool {
        matches!(self, Self::Working | Self::BrokerUnavailable | Self::ReadingPaused)
    }
}

/// Measures the rate of a counter over a sliding window of 5 seconds.
#[derive(Default)]
pub struct RateMeter {
    samples: VecDeque<(Instant, u64)>,
}

impl RateMeter {
    /// Records `count`, which must never decrease, at `now`, and returns its rate per second to one decimal place.
    pub fn record_sample(&mut self, count: u64, now: Instant) -> f64 {
        const WINDOW_DURATION: Duration = Duration::from_secs(5);
        const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
        if self.samples.back().is_none_or(|(time, _)| now - *time >= SAMPLE_INTERVAL) {
            self.samples.push_back((now, count));
        }
        while self.samples.get(1).is_some_and(|(time, _)| now - *time >= WINDOW_DURATION) {
            self.samples.pop_front();
        }
        let (oldest_time, oldest_count) = self.samples[0];
        let rate = (count - oldest_count) as f64 / (now - oldest_time).max(SAMPLE_INTERVAL).as_secs_f64();
        (rate * 10.0).round() / 10.0
    }
}

/// Returns once `stats` has shown no progress for `timeout`. The result is an error message without its subject, and
/// includes [`RelayStats::blocked_reason`].
pub async fn wait_for_stall(mut stats: watch::Receiver<RelayStats>, timeout: Duration) -> String {
    let get_progress = |stats: &RelayStats| (stats.published_count, stats.held_count, stats.expected_count);
    loop {
        let last_progress = get_progress(&stats.borrow());
        if tokio::time::timeout(timeout, stats.wait_for(|stats| get_progress(stats) != last_progress)).await.is_err() {
            let reason_suffix =
                stats.borrow().blocked_reason.as_ref().map_or(String::new(), |reason| format!(", {reason}"));
            return format!("gave up after {} s without progress{reason_suffix}", timeout.as_secs_f32());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each sample is a time in milliseconds and a count.
    fn measure_rates<const N: usize>(samples: [(u64, u64); N]) -> [f64; N] {
        let started_at = Instant::now();
        let mut meter = RateMeter::default();
        samples.map(|(millis, count)| meter.record_sample(count, started_at + Duration::from_millis(millis)))
    }

    #[test]
    fn rate_is_rounded_and_measured_over_at_least_500_ms() {
        assert_eq!(measure_rates([(0, 100), (1, 110), (3000, 200)]), [0.0, 20.0, 33.3]);
    }

    #[test]
    fn rate_excludes_counts_before_the_window() {
        assert_eq!(measure_rates([(0, 0), (1000, 500), (5000, 500), (6000, 500)]), [0.0, 500.0, 100.0, 0.0]);
    }
}
