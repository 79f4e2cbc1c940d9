//! Prunes concurrently with the relay, on a separate connection, so that a pruning error never stops publishing.

use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::Config;
use crate::admin::{Admin, Pruner};
use crate::leader_loop::RelayStats;
use crate::run_options::Retention;
use crate::throttle::Throttle;

const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(60);
/// The number of scans per retention age, within the two interval limits.
const SCANS_PER_RETENTION_AGE: u32 = 10;
/// The minimum delay after a scan, as a multiple of the time that the scan spent on rows that it did not delete.
const SKIPPED_ROWS_DELAY_FACTOR: u32 = 20;
/// The maximum part of a failed scan that counts as time spent on such rows.
const MAX_FAILED_SCAN_DURATION: Duration = Duration::from_secs(3);
const ERROR_LOG_INTERVAL_SECONDS: u64 = 300;

/// Runs a [`Pruner`] periodically, and records its results in the relay's statistics.
pub struct RetentionTask {
    pruner: Pruner,
    interval: Duration,
    config: Config,
    stats: watch::Sender<RelayStats>,
    error_log_throttle: Throttle,
}

impl RetentionTask {
    /// Creates a task that applies `retention` to the outbox of `config`.
    pub fn new(retention: Retention, config: Config, stats: watch::Sender<RelayStats>) -> Self {
        let interval = (retention.age / SCANS_PER_RETENTION_AGE).clamp(MIN_INTERVAL, MAX_INTERVAL);
        Self {
            pruner: Pruner::new(retention),
            interval,
            config,
            stats,
            error_log_throttle: Throttle::from_secs(ERROR_LOG_INTERVAL_SECONDS),
        }
    }

    /// Prunes repeatedly, until the future is dropped.
    pub async fn run(mut self) {
        loop {
            let started_at = Instant::now();
            let skipped_rows_duration = self.prune_once().await;
            // A table with unordered ids needs a full scan each time, which must not keep the database busy.
            let min_delay = skipped_rows_duration * SKIPPED_ROWS_DELAY_FACTOR;
            tokio::time::sleep(self.interval.saturating_sub(started_at.elapsed()).max(min_delay)).await;
        }
    }

    /// Runs one scan, and returns the time that it spent on rows that it did not delete.
    pub async fn prune_once(&mut self) -> Duration {
        let started_at = Instant::now();
        let on_batch = |row_count| self.stats.send_modify(|stats| stats.pruned_count += row_count);
        let scan = async { self.pruner.prune(&mut Admin::connect(&self.config).await?, on_batch).await };
        let (skipped_rows_duration, error) = match scan.await {
            Ok(result) => (result.skipped_rows_duration, result.first_error),
            // A failed scan may also have been expensive.
            Err(error) => (started_at.elapsed().min(MAX_FAILED_SCAN_DURATION), Some(error)),
        };
        if let Some(error) = error {
            self.stats.send_modify(|stats| stats.prune_failure_count += 1);
            if self.error_log_throttle.try_acquire() {
                tracing::error!(
                    code = "prune_failed",
                    cause = error.code(),
                    "cannot prune, and publishing continues: {error}"
                );
            }
        }
        skipped_rows_duration
    }
}
