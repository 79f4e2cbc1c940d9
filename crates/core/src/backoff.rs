//! Exponential backoff with jitter.

use std::time::Duration;

/// Computes exponential delays. Jitter keeps operations that failed together from being retried together.
#[derive(Clone, Debug)]
pub struct Backoff {
    initial_delay: Duration,
    max_delay: Duration,
    rng: fastrand::Rng,
}

impl Backoff {
    /// Creates a backoff that doubles from `initial_delay` up to `max_delay`. `seed` seeds the jitter.
    pub fn new(initial_delay: Duration, max_delay: Duration, seed: u64) -> Self {
        Self { initial_delay, max_delay, rng: fastrand::Rng::with_seed(seed) }
    }

    /// Returns the delay after `failure_count` failures: a random value from 50% to 100% of the exponential delay.
    pub fn compute_delay(&mut self, failure_count: u32) -> Duration {
        let factor = 2u32.saturating_pow(failure_count.saturating_sub(1));
        let full_delay = self.initial_delay.saturating_mul(factor).min(self.max_delay);
        full_delay.mul_f64(0.5 + self.rng.f64() / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delay_doubles_up_to_max_delay_and_has_jitter() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30), 1);
        for (failure_count, max_seconds) in [(1, 1.0), (2, 2.0), (5, 16.0), (6, 30.0), (u32::MAX, 30.0)] {
            let delay = backoff.compute_delay(failure_count);
            assert!(
                (max_seconds / 2.0..=max_seconds).contains(&delay.as_secs_f64()),
                "{delay:?} after {failure_count} failures"
            );
            assert_ne!(delay, backoff.compute_delay(failure_count));
        }
    }
}
