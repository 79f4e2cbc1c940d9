//! Evidence, found while events are read, that some were lost, altered or reordered outside the relay.

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crate::Finding;

/// How long an anomaly stays in `status` and in the alerts after its last occurrence.
const ANOMALY_RETENTION: Duration = Duration::from_hours(1);

/// The recent anomalies of one outbox, each with the time of its last occurrence.
#[derive(Default)]
pub struct Anomalies(Mutex<Vec<(Finding, Instant)>>);

impl Anomalies {
    /// Records an anomaly, and logs it unless it is recent. The text of a repeated anomaly must not vary.
    pub fn report(&self, code: &'static str, message: impl Into<String>, hint: &str) {
        let finding = Finding::new_warning(code, message, hint);
        let mut anomalies = self.lock_recent();
        match anomalies.iter_mut().find(|(known, _)| *known == finding) {
            Some((_, last_time)) => *last_time = Instant::now(),
            None => {
                tracing::warn!(code, "{finding}");
                anomalies.push((finding, Instant::now()));
            }
        }
    }

    /// Returns the anomalies that occurred within [`ANOMALY_RETENTION`].
    pub fn list_recent(&self) -> Vec<Finding> {
        self.lock_recent().iter().map(|(finding, _)| finding.clone()).collect()
    }

    fn lock_recent(&self) -> MutexGuard<'_, Vec<(Finding, Instant)>> {
        let mut anomalies = self.0.lock().expect("anomalies mutex poisoned");
        anomalies.retain(|(_, last_time)| last_time.elapsed() < ANOMALY_RETENTION);
        anomalies
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_anomaly_is_listed_once() {
        let anomalies = Anomalies::default();
        for code in ["a", "b", "a"] {
            anomalies.report(code, "message", "hint");
        }
        assert_eq!(anomalies.list_recent(), ["a", "b"].map(|code| Finding::new_warning(code, "message", "hint")));
    }
}
