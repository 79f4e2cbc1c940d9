//! The librdkafka properties: outboxd's defaults, overridden by the user's `kafka.*` settings.

use outboxd_core::Error;
use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;

use super::probe::ProbeConnection;
use crate::Result;
use crate::brokers::probe::SharedProbe;
use crate::brokers::{BrokerAddress, BrokerConfig};

const DEFAULT_PORT: u16 = 9092;

/// The validated configuration of a Kafka destination.
#[derive(Clone)]
pub struct Settings {
    /// The bootstrap servers.
    pub address: BrokerAddress,
    /// The probe connection, which destinations with the same settings share.
    pub probe: SharedProbe<ProbeConnection>,
    common_config: ClientConfig,
    /// Whether all `ORDERING_PROPERTIES` have their defaults, so that a batch can contain several events of one key.
    pub is_gapless: bool,
    /// The maximum size of a batch.
    pub batch_bytes: usize,
}

impl Settings {
    /// Validates `config`, and merges its properties with the defaults.
    pub fn new(config @ BrokerConfig { address, .. }: &BrokerConfig) -> Result<Self> {
        // With this initialisation, OpenSSL does not free its state at exit, while librdkafka's threads still use it.
        openssl::init();
        if address.hosts.is_empty() || !address.path.is_empty() {
            return Err(Error::invalid_config(
                "broker",
                "the URL must have hosts and no path",
                "Write the URL as kafka://host:9092,host:9092; --topic names the topic",
            ));
        }
        let mut common_config = ClientConfig::new();
        common_config.set("bootstrap.servers", address.format_hosts()).set_log_level(RDKafkaLogLevel::Warning);
        for (name, value) in DEFAULT_PROPERTIES {
            common_config.set(name, value);
        }
        let mut is_gapless = true;
        for (name, value) in config.list_section("kafka.").chain(address.iter_non_credential_parameters()) {
            let name = PROPERTY_ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, name)| name);
            let value = if (name, value) == ("acks", "-1") { "all" } else { value };
            check_property(name, value)?;
            let is_changed =
                common_config.get(name).is_none_or(|current_value| !current_value.eq_ignore_ascii_case(value));
            if is_changed && ORDERING_PROPERTIES.contains(&name) {
                tracing::warn!(
                    code = "pipelining_disabled",
                    property = name,
                    "kafka.{name} is set, so each key has one event in flight, and a busy key is slower"
                );
                is_gapless = false;
            }
            if is_changed && name == "acks" {
                tracing::warn!(
                    code = "confirm_before_replication",
                    "with kafka.acks below all, Kafka can lose an event that it has confirmed"
                );
                common_config.set("enable.idempotence", "false");
            }
            common_config.set(name, value);
        }
        super::security::apply_security_settings(&mut common_config, config)?;
        let get_number = |name| common_config.get(name).and_then(|value| value.parse().ok()).unwrap_or(usize::MAX);
        Ok(Self {
            address: BrokerAddress::new("kafka", &config.list_hosts(DEFAULT_PORT)?, String::new()),
            probe: SharedProbe::for_config(config),
            batch_bytes: get_number("batch.size").min(get_number("message.max.bytes")),
            is_gapless,
            common_config,
        })
    }

    /// Returns the value of a librdkafka property that outboxd or the user has set.
    pub fn get_property(&self, name: &str) -> Option<&str> {
        self.common_config.get(name)
    }

    /// Returns the configuration for the probe, which requests no producer id and creates no topic.
    pub fn get_probe_config(&self) -> ClientConfig {
        let mut config = self.common_config.clone();
        config.set("enable.idempotence", "false");
        config.set("enable.gapless.guarantee", "false");
        config.set("allow.auto.create.topics", "false");
        config
    }

    /// Returns the configuration for batches of up to `max_batch_bytes`. With the gapless guarantee, a failed message
    /// stops the producer before a later one can overtake it.
    pub fn get_batching_config(&self, max_batch_bytes: usize) -> ClientConfig {
        let mut config = self.get_publishing_config();
        config.set("batch.size", self.batch_bytes.min(max_batch_bytes).to_string());
        config.set("enable.gapless.guarantee", self.is_gapless.to_string());
        config
    }

    /// Returns the configuration for one message per batch, so that a rejection applies to a single event.
    pub fn get_single_message_config(&self) -> ClientConfig {
        let mut config = self.get_publishing_config();
        config.set("batch.num.messages", "1").set("max.in.flight.requests.per.connection", "5");
        // This producer retries held events, so it must detect quickly that a missing topic has been created.
        config.set("enable.gapless.guarantee", "false").set("topic.metadata.refresh.interval.ms", "2000");
        config
    }

    /// The common properties, with the debug log that `RetryLog` reads.
    fn get_publishing_config(&self) -> ClientConfig {
        let mut config = self.common_config.clone();
        config.set("debug", "broker");
        config.set_log_level(RDKafkaLogLevel::Debug);
        config
    }
}

const DEFAULT_PROPERTIES: [(&str, &str); 16] = [
    ("client.id", "outboxd"),
    ("acks", "all"),
    ("enable.idempotence", "true"),
    ("enable.gapless.guarantee", "true"),
    ("partitioner", "murmur2_random"),
    // No timeout, because an expired message would leave a gap in its key's order.
    ("message.timeout.ms", "0"),
    // Messages accumulate while the single request is in flight, so batching needs no linger time.
    ("max.in.flight.requests.per.connection", "1"),
    ("linger.ms", "0"),
    // Below a topic's default size limit. Larger events are left to the broker to check, so that raising the broker's
    // limit is enough.
    ("batch.size", "1000000"),
    ("message.max.bytes", "67108864"),
    // The engine bounds what is in flight.
    ("queue.buffering.max.messages", "0"),
    ("topic.metadata.propagation.max.ms", "3000"),
    ("topic.metadata.refresh.interval.ms", "10000"),
    ("metadata.max.age.ms", "900000"),
    ("reconnect.backoff.max.ms", "2000"),
    ("socket.keepalive.enable", "true"),
];

/// The properties on which the order of one key's pipelined events depends.
const ORDERING_PROPERTIES: [&str; 8] = [
    "acks",
    "enable.idempotence",
    "enable.gapless.guarantee",
    "message.timeout.ms",
    "max.in.flight.requests.per.connection",
    "retries",
    "queuing.strategy",
    "queue.buffering.max.messages",
];

/// Each alias with its canonical name. If both were set, they would be applied in no fixed order.
const PROPERTY_ALIASES: [(&str, &str); 7] = [
    ("sasl.mechanism", "sasl.mechanisms"),
    ("request.required.acks", "acks"),
    ("delivery.timeout.ms", "message.timeout.ms"),
    ("max.in.flight", "max.in.flight.requests.per.connection"),
    ("queue.buffering.max.ms", "linger.ms"),
    ("message.send.max.retries", "retries"),
    ("metadata.broker.list", "bootstrap.servers"),
];

fn check_property(name: &str, value: &str) -> Result<()> {
    let reject_property = |message: String, hint| Err(Error::invalid_config(format!("kafka.{name}"), message, hint));
    if ["transactional.id", "delivery.report.only.error"].contains(&name) {
        return reject_property("with this property, no event would ever be confirmed".into(), "Leave it out");
    }
    if name == "bootstrap.servers" {
        return reject_property(
            "the broker's URL says where Kafka is".into(),
            "List the hosts there, and leave this out",
        );
    }
    let hint = "Use the names and values of librdkafka, some of which differ from the Java client's";
    match ClientConfig::new().set(name, value).create_native_config() {
        Ok(_) => Ok(()),
        // The error's own text would quote the value, which may be a password.
        Err(KafkaError::ClientConfig(_, description, ..)) => reject_property(description, hint),
        Err(other) => reject_property(other.to_string(), hint),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_settings(query: &str) -> Result<Settings> {
        let address = format!("kafka://127.0.0.1:9092?{query}").parse().unwrap();
        Settings::new(&BrokerConfig { address, ..BrokerConfig::default() })
    }

    #[test]
    fn only_a_changed_ordering_property_disables_pipelining() {
        let cases = [
            ("linger.ms=5", true),
            ("acks=-1", true),
            ("max.in.flight=1", true),
            ("max.in.flight=5", false),
            ("delivery.timeout.ms=1000", false),
            ("acks=1", false),
        ];
        for (query, expected_is_gapless) in cases {
            assert_eq!(parse_settings(query).unwrap().is_gapless, expected_is_gapless, "{query}");
        }
    }

    #[test]
    fn acks_below_all_disables_idempotence() {
        let settings = parse_settings("request.required.acks=0").unwrap();
        assert_eq!(settings.get_property("enable.idempotence"), Some("false"));
        assert_eq!(settings.describe_volatility().unwrap().code, "volatile_broker");
    }

    #[test]
    fn batch_size_is_the_lowest_limit() {
        let settings = parse_settings("message.max.bytes=5000").unwrap();
        assert_eq!(settings.get_batching_config(usize::MAX).get("batch.size"), Some("5000"));
        assert_eq!(settings.get_batching_config(300).get("batch.size"), Some("300"));
    }

    #[test]
    fn unsupported_property_is_named_in_the_error() {
        for (query, expected_setting) in [
            ("transactional.id=a", "kafka.transactional.id"),
            ("metadata.broker.list=a", "kafka.bootstrap.servers"),
            ("no.such.property=1", "kafka.no.such.property"),
        ] {
            assert_eq!(parse_settings(query).err().unwrap().setting(), Some(expected_setting));
        }
    }
}
