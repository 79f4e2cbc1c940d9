//! Parses the text of the settings into the relay's configuration types.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use outboxd_core::{Error, Routes, Template};
use outboxd_relay::brokers::{BrokerConfig, Destination};
use outboxd_relay::{
    Address, AfterPublish, Capture, ColumnRole, Config, Format, Ordering, Result, RunOptions, StatusValues,
    TextPayload, Tls, check_database, format_duration_hint, normalize_name, parse_duration, parse_time_zone,
};

use super::catalog::{AGGREGATE_ROUTE_PREFIX, TYPE_ROUTE_PREFIX};
use super::{RETENTION_SECONDS_RANGE, Settings};

const BROKER_URL_HINT: &str =
    "Give it as kafka://host:9092, amqp://host, nats://host, redis://host, https://host/path or stdout:";
const TEMPLATE_HINT: &str = "Use plain text with {aggregate_type}, {aggregate_id}, {type}, {destination}, {id}, {event_id}, \
                               {occurred_at} or {headers.NAME}";

impl Settings {
    /// Builds the configuration of the database, the table and the messages.
    pub fn build_config(&self) -> Result<Config> {
        let mut database = self.get_address(
            "database",
            "Give it as postgres://user:password@host:5432/shop, mysql://... or sqlite:app.db",
        )?;
        database.user = self.get_string("database_user").or(database.user);
        database.password = self.get_string("database_password").or(database.password);
        check_database(&database)?;
        let defaults = Config::new(database);
        let after_publish =
            [("keep", AfterPublish::Keep), ("mark", AfterPublish::Mark), ("delete", AfterPublish::Delete)];
        let text_payload = [("literal", TextPayload::Literal), ("large-object", TextPayload::LargeObject)];
        let formats = [("plain", Format::Plain), ("cloudevents", Format::CloudEvents), ("debezium", Format::Debezium)];
        self.apply_debezium_settings(Config {
            table: self.parse_value("table", "Write it as name or schema.name", str::parse)?.unwrap_or(defaults.table),
            topic: self.parse_value("topic", TEMPLATE_HINT, str::parse)?,
            routes: Routes {
                by_type: self.get_routing_rules(TYPE_ROUTE_PREFIX)?,
                by_aggregate_type: self.get_routing_rules(AGGREGATE_ROUTE_PREFIX)?,
            },
            format: self.get_choice("format", &formats)?.unwrap_or(defaults.format),
            source: self.parse_value("source", "Write it as /shop/orders or https://example.com/orders", parse_uri)?,
            name: self.get_string("name"),
            capture: self.get_choice("capture", &[("poll", Capture::Poll), ("cdc", Capture::Cdc)])?,
            after_publish: self.get_choice("after_publish", &after_publish)?,
            columns: ColumnRole::ALL
                .iter()
                .filter_map(|(role, _)| Some((*role, self.get_string(&role.get_setting_name())?)))
                .collect(),
            ignore_columns: self.get_list("ignore_columns", "List the names with commas")?,
            status: StatusValues {
                pending: self.get_string("status.pending"),
                published: self.get_string("status.published"),
                held: self.get_string("status.held"),
            },
            text_payload: self.get_choice("text_payload", &text_payload)?,
            time_zone: self.parse_value(
                "time_zone",
                "Name the zone in which the application writes",
                parse_time_zone,
            )?,
            ordering: self
                .get_choice("ordering", &[("strict", Ordering::Strict), ("best-effort", Ordering::BestEffort)])?
                .unwrap_or_default(),
            max_event_size: self.parse_value(
                "max_event_size",
                "Use 1kB to 1GiB, with a unit: kB, MB, KiB, MiB or GiB",
                parse_event_size,
            )?,
            tuning: self.build_tuning()?,
            ..defaults
        })
    }

    /// Builds the destination from the broker settings. Fails if `broker` is not set.
    pub fn build_destination(&self, config: &Config) -> Result<Destination> {
        let mut address = self.get_address("broker", BROKER_URL_HINT)?;
        address.user = self.get_string("broker_user").or(address.user);
        address.password = self.get_string("broker_password").or(address.password);
        let [ca, certificate, key] =
            ["broker_ca", "broker_cert", "broker_key"].map(|key| self.get_string(key).map(Into::into));
        let tls = Tls { ca, certificate, key, key_password: self.get_string("broker_key_password"), ..Tls::default() };
        let settings = self.values.iter().map(|(key, setting)| (key.clone(), setting.value.clone())).collect();
        Destination::new(&BrokerConfig { address, tls, settings }, config)
    }

    /// Like [`Self::build_destination`], but returns `None` if `broker` is not set.
    pub fn build_optional_destination(&self, config: &Config) -> Result<Option<Destination>> {
        self.values.contains_key("broker").then(|| self.build_destination(config)).transpose()
    }

    /// Builds the run options that come from settings. The caller adds the flags of `run`.
    pub fn build_run_options(&self) -> Result<RunOptions> {
        let mut options = RunOptions::default();
        let limits = &mut options.limits;
        limits.lease_duration = self.get_duration("lease", 2.0..=600.0)?.unwrap_or(limits.lease_duration);
        limits.max_retry_delay =
            self.get_duration("max_retry_delay", 0.1..=86_400.0)?.unwrap_or(limits.max_retry_delay);
        let parse_positive_count =
            |text: &str| text.parse().ok().filter(|count| *count > 0).ok_or(format!("{text:?} is not a count"));
        limits.max_attempts = self
            .parse_value("max_attempts", "Use a whole number from 1 up", parse_positive_count)?
            .unwrap_or(limits.max_attempts);
        options.drain_timeout = self.get_duration("drain_timeout", 1.0..=86_400.0)?.unwrap_or(options.drain_timeout);
        options.retention = self.get_duration("retain", RETENTION_SECONDS_RANGE)?.map(|age| self.build_retention(age));
        options.start = self.get_start_position()?.map(|(start, _)| start);
        options.reconfigure = self.get_string("reconfigure");
        options.allow_volatile_broker = self.get_bool("allow_volatile_broker")?.unwrap_or(false);
        Ok(options)
    }

    /// Rejects empty values, and validates the settings that only some commands read.
    pub fn check(&self) -> Result<()> {
        let may_be_empty = |key: &str| {
            key.ends_with("password")
                || ["columns.", "kafka.", "rabbitmq.exchange"].iter().any(|prefix| key.starts_with(prefix))
        };
        if let Some((key, _)) = self.values.iter().find(|(key, setting)| setting.value.is_empty() && !may_be_empty(key))
        {
            return Err(Error::invalid_config(key, format!("{key} is empty"), "Give it a value, or leave it out"));
        }
        self.build_alert_config()?;
        self.build_run_options()?;
        Ok(())
    }

    /// Returns the text of `key`, if it is set.
    pub(super) fn get_string(&self, key: &str) -> Option<String> {
        self.values.get(key).map(|setting| setting.value.clone())
    }

    /// Parses `key` with `parse`, if it is set. An error names the key and has `hint`.
    pub(super) fn parse_value<T>(
        &self,
        key: &str,
        hint: &str,
        parse: impl Fn(&str) -> std::result::Result<T, String>,
    ) -> Result<Option<T>> {
        let to_error = |message| Error::invalid_config(key, format!("{key} is not valid: {message}"), hint);
        self.values.get(key).map(|setting| parse(&setting.value).map_err(to_error)).transpose()
    }

    fn get_address(&self, key: &str, hint: &str) -> Result<Address> {
        self.parse_value(key, hint, str::parse)?
            .ok_or_else(|| Error::invalid_config(key, format!("no {key} is given"), hint))
    }

    /// Returns the value in `choices` whose name matches `key`, ignoring letter case and separators.
    pub(super) fn get_choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
        self.parse_value(key, &format!("Use {}", names.join(" or ")), |text| {
            let choice = choices.iter().find(|(name, _)| normalize_name(name) == normalize_name(text));
            choice.map(|(_, value)| *value).ok_or(format!("{text:?} is not an allowed value"))
        })
    }

    /// Parses `key` as `true` or `false`.
    pub(super) fn get_bool(&self, key: &str) -> Result<Option<bool>> {
        self.get_choice(key, &[("true", true), ("false", false)])
    }

    /// Parses `key` as a comma-separated list, which is empty if `key` is not set.
    pub(super) fn get_list<T: FromStr<Err: ToString>>(&self, key: &str, hint: &str) -> Result<Vec<T>> {
        let parse = |text: &str| {
            let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
            items.map(|item| item.parse().map_err(|error: T::Err| error.to_string())).collect()
        };
        Ok(self.parse_value(key, hint, parse)?.unwrap_or_default())
    }

    /// Parses `key` as a duration within the range `seconds`.
    pub(super) fn get_duration(&self, key: &str, seconds: RangeInclusive<f64>) -> Result<Option<Duration>> {
        self.parse_value(key, &format_duration_hint(&seconds), |text| parse_duration(text, &seconds))
    }

    fn get_routing_rules(&self, prefix: &str) -> Result<BTreeMap<String, Template>> {
        let parse_rule = |key: &String| {
            let name = key.strip_prefix(prefix)?.to_owned();
            Some(self.parse_value(key, TEMPLATE_HINT, str::parse).transpose()?.map(|template| (name, template)))
        };
        self.values.keys().filter_map(parse_rule).collect()
    }
}

fn parse_uri(text: &str) -> std::result::Result<String, String> {
    let is_valid = text.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"<>\\^`{|}".contains(&byte));
    if is_valid { Ok(text.to_owned()) } else { Err(format!("{text:?} is not a URI")) }
}

/// Parses a size such as `500kB` or `64MiB` into bytes.
fn parse_event_size(text: &str) -> std::result::Result<usize, String> {
    const BYTES_PER_UNIT: [(&str, usize); 8] = [
        ("", 1),
        ("b", 1),
        ("kb", 1000),
        ("mb", 1_000_000),
        ("gb", 1_000_000_000),
        ("kib", 1 << 10),
        ("mib", 1 << 20),
        ("gib", 1 << 30),
    ];
    const ALLOWED_BYTES: RangeInclusive<usize> = 1000..=1 << 30;
    let build_error = || format!("{text:?} is not a size");
    let (digits, unit) = text.split_at(text.find(|character: char| !character.is_ascii_digit()).unwrap_or(text.len()));
    let count: usize = digits.parse().map_err(|_| build_error())?;
    let (_, unit_bytes) =
        BYTES_PER_UNIT.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim())).ok_or_else(build_error)?;
    let bytes = count.saturating_mul(*unit_bytes);
    if ALLOWED_BYTES.contains(&bytes) { Ok(bytes) } else { Err(format!("{text} is out of range")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn event_size_is_parsed_within_its_range() {
        for (text, expected) in [("1000", 1000), ("500kB", 500_000), ("64 mib", 67_108_864), ("1GiB", 1_073_741_824)] {
            assert_eq!(parse_event_size(text), Ok(expected));
        }
        for text in ["999", "2GB", "1.5MB", "MB", "1TB", "18446744073709551615GiB"] {
            assert!(parse_event_size(text).is_err(), "{text}");
        }
    }
}
