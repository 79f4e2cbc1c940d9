//! The settings for operating a relay: logs, retention, the console, alerts and traces.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use clap::ArgMatches;
use outboxd_relay::admin::Retention;
use outboxd_relay::{Config, Result, normalize_name};
use reqwest::Url;
use tracing::level_filters::LevelFilter;

use super::catalog::{SET_FLAG, to_variable_name};
use super::{Settings, keys};
use crate::relay_spec::AlertConfig;
use crate::service::TelemetryConfig;
use crate::terminal::LogFormat;

/// The allowed range of `retain` and `--older-than`, in seconds.
pub const RETENTION_SECONDS_RANGE: RangeInclusive<f64> = 0.0..=36_500.0 * 86_400.0;

const IDLE_POLL_INTERVAL_PER_OUTBOX: Duration = Duration::from_millis(10);
const MAX_DEFAULT_IDLE_POLL_INTERVAL: Duration = Duration::from_secs(1);
const DEFAULT_ALERT_AFTER: Duration = Duration::from_secs(300);
const MIN_CONSOLE_TOKEN_LENGTH: usize = 16;

impl Settings {
    /// Returns `log_level` and `log_format`.
    pub fn get_log_settings(&self) -> Result<(LevelFilter, LogFormat)> {
        let levels = [
            ("error", LevelFilter::ERROR),
            ("warn", LevelFilter::WARN),
            ("info", LevelFilter::INFO),
            ("debug", LevelFilter::DEBUG),
        ];
        let format = self.get_choice("log_format", &[("text", LogFormat::Text), ("json", LogFormat::Json)])?;
        Ok((self.get_choice("log_level", &levels)?.unwrap_or(LevelFilter::INFO), format.unwrap_or(LogFormat::Text)))
    }

    /// Returns the log settings for reporting that [`Self::load`] or [`Self::get_log_settings`] failed. Loading stops at
    /// its first error, so `log_format` is read from `matches` and the environment again.
    pub fn get_fallback_log_settings(&self, matches: &ArgMatches) -> (LevelFilter, LogFormat) {
        const KEY: &str = "log_format";
        let pairs = matches.get_many::<String>(SET_FLAG).into_iter().flatten().filter_map(|pair| pair.split_once('='));
        let set_value = pairs.rev().find(|(key, _)| keys::resolve_key(key).as_deref() == Some(KEY));
        let format = matches
            .get_one::<String>(KEY)
            .cloned()
            .or_else(|| set_value.map(|(_, value)| value.to_owned()))
            .or_else(|| std::env::var(to_variable_name(KEY)).ok().filter(|value| !value.is_empty()))
            .or_else(|| self.get_string(KEY));
        let is_json = format.is_some_and(|format| normalize_name(format.trim()) == "json");
        (LevelFilter::ERROR, if is_json { LogFormat::Json } else { LogFormat::Text })
    }

    /// Returns the outbox's name for metrics, alerts and the console. It needs no database connection.
    pub fn get_label(&self, config: &Config) -> String {
        let database = Path::new(&config.database.path).file_name().unwrap_or_default().to_string_lossy();
        self.section.clone().or(config.name.clone()).unwrap_or_else(|| format!("{database}.{}", config.table))
    }

    /// Builds a retention policy from `age` and the `archive` setting.
    pub fn build_retention(&self, age: Duration) -> Retention {
        Retention { age, archive: self.get_string("archive").map(Into::into) }
    }

    /// Returns `idle_poll`. Its default grows with `outbox_count`, so that idle outboxes share 100 polls a second.
    pub fn get_idle_poll_interval(&self, outbox_count: usize, min_interval: Duration) -> Result<Duration> {
        let default_interval =
            (IDLE_POLL_INTERVAL_PER_OUTBOX * outbox_count as u32).clamp(min_interval, MAX_DEFAULT_IDLE_POLL_INTERVAL);
        Ok(self.get_duration("idle_poll", 0.001..=60.0)?.unwrap_or(default_interval))
    }

    /// Returns the alert settings, or `None` if `alert_url` is not set.
    pub fn build_alert_config(&self) -> Result<Option<AlertConfig>> {
        let max_event_age = self.get_duration("alert_after", 5.0..=30.0 * 86_400.0)?.unwrap_or(DEFAULT_ALERT_AFTER);
        let url = self.parse_value("alert_url", "Give it as https://host/path", parse_http_url)?;
        Ok(url.map(|url| AlertConfig { url, max_event_age }))
    }

    /// Returns `listen`, `console_token` and `otlp_endpoint`.
    pub fn build_telemetry_config(&self) -> Result<TelemetryConfig> {
        Ok(TelemetryConfig {
            listen_address: self.parse_value(
                "listen",
                "Give a port, such as 9464, or 0.0.0.0:9464 for every interface",
                parse_listen_address,
            )?,
            console_token: self.parse_value(
                "console_token",
                "Make one with `openssl rand -hex 24`",
                parse_console_token,
            )?,
            otlp_endpoint: self.parse_value("otlp_endpoint", "Give it as http://collector:4318", parse_http_url)?,
        })
    }
}

/// Parses a port, which binds to loopback, or `host:port`. Prefers an IPv4 address of the host.
pub fn parse_listen_address(text: &str) -> std::result::Result<SocketAddr, String> {
    if let Ok(port) = text.trim_start_matches(':').parse() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    let address = text.to_socket_addrs().ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    address.ok_or_else(|| format!("{text:?} is neither a port nor a host and port"))
}

/// The error does not quote `text`, because the URL's path may be a secret.
fn parse_http_url(text: &str) -> std::result::Result<Url, String> {
    let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    url.ok_or_else(|| "the value is not an http or https URL".into())
}

fn parse_console_token(token: &str) -> std::result::Result<String, String> {
    if token.len() < MIN_CONSOLE_TOKEN_LENGTH || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(format!("the token needs at least {MIN_CONSOLE_TOKEN_LENGTH} ASCII characters, and no spaces"));
    }
    Ok(token.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fallback_log_format_follows_the_precedence_of_flags() {
        let is_json = |flags: &str| {
            let matches = crate::build_cli().get_matches_from(format!("outboxd run {flags}").split(' '));
            Settings::default().get_fallback_log_settings(&matches).1 == LogFormat::Json
        };
        assert!(is_json("--log-format JSON"));
        assert!(is_json("--set log_format=text --set log-format=json"));
        assert!(!is_json("--log-format text --set log_format=json"));
    }

    #[test]
    fn port_alone_binds_to_loopback() {
        for (text, expected) in [("9464", "127.0.0.1:9464"), (":80", "127.0.0.1:80"), ("0.0.0.0:80", "0.0.0.0:80")] {
            assert_eq!(parse_listen_address(text).unwrap().to_string(), expected);
        }
        assert!(parse_listen_address("65536").is_err());
    }

    #[test]
    fn console_token_needs_16_printable_characters() {
        let tokens = ["0123456789abcdef", "0123456789abcde", "01234567 9abcdef"];
        assert_eq!(tokens.map(|token| parse_console_token(token).is_ok()), [true, false, false]);
    }

    #[test]
    fn default_idle_poll_interval_grows_with_the_outbox_count() {
        let get_interval =
            |count| Settings::default().get_idle_poll_interval(count, Duration::from_millis(50)).unwrap();
        assert_eq!([1, 20, 500].map(get_interval), [50, 200, 1000].map(Duration::from_millis));
    }
}
