//! The broker adapters. Each has a directory and an entry in [`BROKERS`].

mod callback;
mod config;
mod disconnects;
mod failed_keys;
#[cfg(test)]
mod fixtures;
#[cfg(feature = "http")]
mod http;
mod json_lines;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "nats")]
mod nats;
mod probe;
mod publish_queue;
mod publisher;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
#[cfg(feature = "redis")]
mod redis;
#[cfg(any(feature = "nats", feature = "http"))]
mod text_headers;

use std::sync::Arc;

use async_trait::async_trait;
pub use config::BrokerConfig;
pub use json_lines::write_line;
use outboxd_core::{Error, Message, RejectionScope, Sink, SinkCapabilities, Template};
pub use publish_queue::PublishQueue;
pub use publisher::Publisher;

use crate::{Config, Finding, Result, Tuning};

const BROKERS: &[&dyn Broker] = &[
    #[cfg(feature = "kafka")]
    &kafka::Kafka,
    #[cfg(feature = "rabbitmq")]
    &rabbitmq::RabbitMq,
    #[cfg(feature = "nats")]
    &nats::Nats,
    #[cfg(feature = "redis")]
    &redis::Redis,
    #[cfg(feature = "http")]
    &http::Http,
    &json_lines::JsonLines,
];

/// The broker, file or callback that events are published to.
#[derive(Clone)]
pub struct Destination {
    /// The name to show in logs and command output. It contains no secret.
    pub label: String,
    /// Opens the sinks for this destination.
    pub sink_factory: Arc<dyn SinkFactory>,
}

/// Opens sinks for one configured broker, and checks that broker.
#[async_trait]
pub trait SinkFactory: Send + Sync {
    /// Opens a sink. The relay calls this for each lease, so that no in-flight message carries over to the next one.
    fn open(self: Arc<Self>) -> Result<Box<dyn Sink>>;

    /// Returns the message format conventions of the broker's protocol.
    fn get_capabilities(&self) -> SinkCapabilities {
        SinkCapabilities::KEYED_RECORD
    }

    /// Returns false for a file or standard output, where events that are published by mistake never reach their
    /// consumers.
    fn is_broker(&self) -> bool {
        true
    }

    /// Describes when the broker drops a message with a duplicate id, or returns `None` if it never does.
    fn describe_deduplication(&self) -> Option<&'static str> {
        None
    }

    /// Returns [`Error::rejected`] if the topic name is invalid for the broker. It does not connect.
    fn check_topic(&self, _name: &str) -> Result<()> {
        Ok(())
    }

    /// Returns [`Error::rejected`] if the protocol cannot carry `message`. It does not connect.
    fn check_message(&self, message: &Message) -> Result<()> {
        self.check_topic(&message.topic)
    }

    /// Connects, and lists the ways in which the broker could lose confirmed messages for the topics. It publishes
    /// nothing.
    async fn check_durability(&self, _topics: &[&Template]) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    /// Returns the broker's address without connecting, or `None` for a file, standard output or an embedder's sink.
    fn get_address(&self) -> Option<BrokerAddress> {
        None
    }

    /// Whether [`Self::probe`] can report volatility.
    fn can_be_volatile(&self) -> bool {
        false
    }

    /// Connects and logs in, and publishes nothing. Each relay calls it every few seconds, so it must be cheap.
    ///
    /// It fails only if publishing would fail too. What the login may not read is left out of the result.
    async fn probe(&self, _topics: &[&Template]) -> Result<BrokerInfo> {
        Ok(BrokerInfo::default())
    }
}

/// The settings that select a destination. They are stored in the database, so they contain no secret.
#[derive(Clone, Debug, PartialEq)]
pub struct BrokerAddress {
    /// The same with and without TLS, such as `kafka` or `http`.
    pub protocol: String,
    /// Each as `host:port`, in lower case and with the default port filled in.
    pub hosts: Vec<String>,
    /// What separates destinations on one server: a virtual host and exchange, a database number, or a hash of a path.
    pub namespace: String,
}

impl BrokerAddress {
    fn new(protocol: &str, hosts: &[(String, u16)], namespace: String) -> Self {
        let format_host = |(host, port): &(String, u16)| {
            let host = host.to_lowercase();
            if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
        };
        Self { protocol: protocol.to_owned(), hosts: hosts.iter().map(format_host).collect(), namespace }
    }
}

/// The result of [`SinkFactory::probe`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BrokerInfo {
    /// An id that all nodes of one cluster share and that survives a restart, such as Kafka's cluster id.
    pub cluster_id: Option<String>,
    /// Present if the broker is known to lose confirmed messages when its process is killed.
    pub volatility: Option<Finding>,
}

impl Destination {
    /// Validates the `broker` settings and the topic templates of `outbox`, without connecting.
    pub fn new(broker: &BrokerConfig, outbox: &Config) -> Result<Self> {
        let scheme = broker.address.scheme.as_str();
        let Some(adapter) = BROKERS.iter().find(|adapter| adapter.list_schemes().contains(&scheme)) else {
            let schemes: Vec<&str> = BROKERS.iter().flat_map(|adapter| adapter.list_schemes()).copied().collect();
            let hint = format!("Start the URL with one of {}:", schemes.join(":, "));
            return Err(Error::invalid_config("broker", format!("{scheme}: is not a supported broker"), hint));
        };
        let sink_factory = adapter.create_sink_factory(broker, &outbox.tuning)?;
        for (setting, template) in
            outbox.topic.iter().map(|topic| ("topic".into(), topic)).chain(outbox.routes.list_rules())
        {
            if let Err(error) = sink_factory.check_topic(&template.render_example("x")) {
                let hint = "Change the template. A field is written as {type}, and x stands for its value above";
                return Err(Error::invalid_config(setting, error.message(), hint));
            }
        }
        Ok(Self { label: broker.address.to_string(), sink_factory })
    }

    /// Creates a destination with the settings in `url`, and the defaults for all others.
    pub fn from_url(url: &str, outbox: &Config) -> Result<Self> {
        let address = url.parse().map_err(|message| Error::invalid_config("broker", message, "Correct the URL"))?;
        Self::new(&BrokerConfig { address, ..BrokerConfig::default() }, outbox)
    }

    /// Creates a destination from a callback. `publish` is called for up to 64 keys concurrently, with one event per
    /// key at a time.
    ///
    /// The callback returns `Ok` once the message is durable, [`Error::unavailable`] to retry the event, or
    /// [`Error::rejected`] to hold it. No timeout applies. To publish in batches, implement [`SinkFactory`] and
    /// [`Sink`] instead.
    pub fn from_fn<F>(label: &str, publish: impl Fn(Arc<Message>) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        Self::from_publisher(label, callback::CallbackPublisher(publish))
    }

    /// Creates a destination for a broker whose protocol `publisher` implements. outboxd reconnects it after an error.
    pub fn from_publisher(label: &str, publisher: impl Publisher) -> Self {
        Self { label: label.into(), sink_factory: Arc::new(publisher::PublisherSinkFactory(Arc::new(publisher))) }
    }
}

/// Lists the settings of all brokers, such as `redis.wait`.
pub fn list_settings() -> impl Iterator<Item = &'static Setting> {
    BROKERS.iter().flat_map(|adapter| adapter.list_settings())
}

/// A setting that belongs to one kind of broker.
pub struct Setting {
    /// The setting's key. A key that ends in a dot is a prefix, which the user completes.
    pub key: &'static str,
    /// Whether the value is a secret, which can also be read from a file.
    pub is_secret: bool,
}

impl Setting {
    /// Declares a setting that is not a secret.
    pub const fn new(key: &'static str) -> Self {
        Self { key, is_secret: false }
    }

    /// Declares a setting whose value is a secret.
    pub const fn new_secret(key: &'static str) -> Self {
        Self { key, is_secret: true }
    }
}

/// Creates the error for an event that the broker or its protocol cannot accept, whatever the other events contain.
fn reject_event(message: impl Into<String>) -> Error {
    Error::rejected(message, RejectionScope::Event)
}

/// The adapter for one kind of broker.
trait Broker: Sync {
    /// Lists the URL schemes that select this broker.
    fn list_schemes(&self) -> &'static [&'static str];

    fn list_settings(&self) -> &'static [Setting] {
        &[]
    }

    fn create_sink_factory(&self, config: &BrokerConfig, tuning: &Tuning) -> Result<Arc<dyn SinkFactory>>;
}
