//! The `[tuning]` section.

use std::ops::RangeInclusive;
use std::time::Duration;

use outboxd_relay::{Result, Tuning};

use super::Settings;

/// A key, its allowed range in seconds, and a function that returns its field.
type DurationSetting = (&'static str, RangeInclusive<f64>, fn(&mut Tuning) -> &mut Duration);

const DURATION_SETTINGS: [DurationSetting; 12] = [
    // The server sends a heartbeat every 500 ms.
    ("tuning.binlog_timeout", 2.0..=600.0, |tuning| &mut tuning.binlog_timeout),
    ("tuning.log_stall_threshold", 2.0..=3600.0, |tuning| &mut tuning.log_stall_threshold),
    ("tuning.reconciliation_interval", 1.0..=3600.0, |tuning| &mut tuning.reconciliation_interval),
    ("tuning.replaced_rows_timeout", 1.0..=600.0, |tuning| &mut tuning.replaced_rows_timeout),
    ("tuning.slow_read_threshold", 1.0..=3600.0, |tuning| &mut tuning.slow_read_threshold),
    ("tuning.long_transaction_threshold", 1.0..=86_400.0, |tuning| &mut tuning.long_transaction_threshold),
    ("tuning.fatal_error_retry_delay", 1.0..=3600.0, |tuning| &mut tuning.fatal_error_retry_delay),
    ("tuning.broker_probe_interval", 1.0..=600.0, |tuning| &mut tuning.broker_probe_interval),
    ("tuning.recheck_interval", 1.0..=3600.0, |tuning| &mut tuning.recheck_interval),
    ("tuning.idle_sample_interval", 1.0..=600.0, |tuning| &mut tuning.idle_sample_interval),
    ("tuning.nats_ack_timeout", 1.0..=600.0, |tuning| &mut tuning.nats_ack_timeout),
    // The connection is first probed in the third second, and a route must not time out before that.
    ("tuning.rabbitmq_route_timeout", 3.0..=3600.0, |tuning| &mut tuning.rabbitmq_route_timeout),
];
const UNHEALTHY_AFTER_KEY: &str = "tuning.unhealthy_after";
const MAX_COUNTED_ROWS_KEY: &str = "tuning.max_counted_rows";

/// Lists the keys of the section.
pub fn list_keys() -> impl Iterator<Item = &'static str> {
    DURATION_SETTINGS.into_iter().map(|(key, ..)| key).chain([UNHEALTHY_AFTER_KEY, MAX_COUNTED_ROWS_KEY])
}

impl Settings {
    /// Returns the `tuning` settings, with the default for each that is not set.
    pub(super) fn build_tuning(&self) -> Result<Tuning> {
        let mut tuning = Tuning::default();
        for (key, seconds, get_field) in DURATION_SETTINGS {
            if let Some(duration) = self.get_duration(key, seconds)? {
                *get_field(&mut tuning) = duration;
            }
        }
        tuning.unhealthy_after = self.get_duration(UNHEALTHY_AFTER_KEY, 1.0..=86_400.0)?;
        let parse_row_count = |text: &str| {
            let row_count = text.parse::<usize>().ok().filter(|count| (10_000..=100_000_000).contains(count));
            row_count.ok_or_else(|| format!("{text:?} is not an integer in the allowed range"))
        };
        tuning.max_counted_rows = self
            .parse_value(MAX_COUNTED_ROWS_KEY, "Use a whole number from 10000 to 100000000", parse_row_count)?
            .unwrap_or(tuning.max_counted_rows);
        Ok(tuning)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Layer;

    fn parse_tuning(key: &str, value: &str) -> Result<Tuning> {
        let mut settings = Settings::default();
        settings.set(key, value, "--set".into(), Layer::Flag).unwrap();
        settings.build_tuning()
    }

    #[test]
    fn zero_and_excessive_values_are_refused() {
        for key in list_keys() {
            for value in ["0", "0s", "2d", "1000000000"] {
                assert_eq!(parse_tuning(key, value).unwrap_err().setting(), Some(key), "{value}");
            }
        }
    }

    #[test]
    fn each_duration_key_sets_the_field_of_its_name() {
        for (key, ..) in DURATION_SETTINGS {
            let fields = format!("{:?}", parse_tuning(key, "77s").unwrap());
            assert!(fields.contains(&format!(" {}: 77s", key.trim_start_matches("tuning."))), "{key}: {fields}");
        }
    }
}
