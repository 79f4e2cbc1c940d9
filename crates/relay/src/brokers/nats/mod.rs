//! The adapter for NATS JetStream.

mod acks;
mod connection;
mod durability;
mod in_flight;
mod message;
mod message_id;
mod probe;
mod sequence_guard;

use std::sync::Arc;
use std::time::Duration;

use async_nats::{ConnectOptions, ServerAddr};
use async_trait::async_trait;
use outboxd_core::{Error, Message, Sink, SinkCapabilities, Template};
use tokio::time::{Instant, timeout_at};

use super::probe::{PROBE_TIMEOUT, SharedProbe};
use super::{Broker, BrokerAddress, BrokerConfig, BrokerInfo, Setting, SinkFactory, publisher};
use crate::{Address, Finding, Result, Tls, Tuning};

/// The adapter for `nats:` and `tls:` URLs.
pub struct Nats;

const CREDENTIALS_SETTING: &str = "nats.credentials";
const NKEY_SETTING: &str = "nats.nkey";
const TOKEN_SETTING: &str = "nats.token";
const INBOX_PREFIX_SETTING: &str = "nats.inbox_prefix";
const TLS_FIRST_SETTING: &str = "nats.tls_first";

const DEFAULT_PORT: u16 = 4222;

impl Broker for Nats {
    fn list_schemes(&self) -> &'static [&'static str] {
        &["nats", "tls"]
    }

    fn list_settings(&self) -> &'static [Setting] {
        const {
            &[
                Setting::new_secret(CREDENTIALS_SETTING),
                Setting::new_secret(NKEY_SETTING),
                Setting::new_secret(TOKEN_SETTING),
                Setting::new(INBOX_PREFIX_SETTING),
                Setting::new(TLS_FIRST_SETTING),
            ]
        }
    }

    fn create_sink_factory(
        &self,
        config @ BrokerConfig { address, tls, .. }: &BrokerConfig,
        tuning: &Tuning,
    ) -> Result<Arc<dyn SinkFactory>> {
        config.reject_unknown_parameters(self.list_settings())?;
        config.check_certificates()?;
        let create_url_error =
            |message: String| Error::invalid_config("broker", message, "Write the URL as nats://host:4222,host:4222");
        if !address.path.is_empty() {
            return Err(create_url_error("the URL has a path".into()));
        }
        if tls.key_password.is_some() {
            return Err(Error::invalid_config(
                "broker_key_password",
                "the NATS client does not support encrypted keys",
                "Decrypt the key file",
            ));
        }
        let parse_server = |(host, port)| {
            let host_and_port = Address { hosts: vec![(host, Some(port))], ..Address::default() }.format_hosts();
            host_and_port.parse().map_err(|_| create_url_error(format!("{host_and_port} is not a host")))
        };
        let credentials =
            config.parse_setting(CREDENTIALS_SETTING, "Name the .creds file with nats.credentials_file", |text| {
                // The client requires a newline after the last line.
                let text = format!("{text}\n");
                ConnectOptions::with_credentials(&text).map(|_| text.clone())
            })?;
        let is_tls_first = config.parse_bool(TLS_FIRST_SETTING)?;
        let hosts = config.list_hosts(DEFAULT_PORT)?;
        Ok(Arc::new(Settings {
            address: BrokerAddress::new("nats", &hosts, String::new()),
            probe: SharedProbe::for_config(config),
            servers: hosts.into_iter().map(parse_server).collect::<Result<_>>()?,
            tls: (address.scheme == "tls" || tls.has_files() || is_tls_first).then(|| tls.clone()),
            is_tls_first,
            ack_timeout: tuning.nats_ack_timeout,
            user_and_password: address.user.clone().zip(address.password.clone()),
            // NATS clients treat a URL with only a user or only a password as a token login.
            token: config.get(TOKEN_SETTING).map(Into::into).or(address.user.clone().xor(address.password.clone())),
            nkey: config.get(NKEY_SETTING).map(|seed| seed.trim().into()),
            credentials,
            inbox_prefix: config.parse_setting(INBOX_PREFIX_SETTING, "Use words with dots between them", |prefix| {
                message::check_tokens(prefix).map(|()| prefix.to_owned())
            })?,
        }))
    }
}

#[derive(Clone)]
struct Settings {
    address: BrokerAddress,
    probe: SharedProbe<probe::ProbeConnection>,
    servers: Vec<ServerAddr>,
    /// With `None`, the client still uses TLS if the server requires it.
    tls: Option<Tls>,
    is_tls_first: bool,
    ack_timeout: Duration,
    user_and_password: Option<(String, String)>,
    token: Option<String>,
    nkey: Option<String>,
    credentials: Option<String>,
    inbox_prefix: Option<String>,
}

#[async_trait]
impl SinkFactory for Settings {
    fn open(self: Arc<Self>) -> Result<Box<dyn Sink>> {
        Ok(publisher::open_sink(self))
    }

    fn get_capabilities(&self) -> SinkCapabilities {
        SinkCapabilities {
            topic_separator: Some('.'),
            has_key: false,
            requires_content_type: true,
            attribute_prefix: "ce-",
            escapes_attributes: true,
            has_content_type_attribute: true,
        }
    }

    fn describe_deduplication(&self) -> Option<&'static str> {
        Some("JetStream drops an id that it has seen within the stream's duplicate window, 2 minutes by default")
    }

    fn check_topic(&self, name: &str) -> Result<()> {
        message::check_subject(name)
    }

    fn check_message(&self, message: &Message) -> Result<()> {
        self.check_topic(&message.topic)?;
        message::build_headers(message).map(drop)
    }

    fn get_address(&self) -> Option<BrokerAddress> {
        Some(self.address.clone())
    }

    fn can_be_volatile(&self) -> bool {
        true
    }

    async fn probe(&self, topics: &[&Template]) -> Result<BrokerInfo> {
        let deadline = Instant::now() + PROBE_TIMEOUT;
        let connection = self.probe.run(self).await?.connection.clone();
        let volatility = timeout_at(deadline, connection.find_volatile_stream(topics)).await.unwrap_or_default();
        connection.check_inbox_permission()?;
        Ok(BrokerInfo { cluster_id: None, volatility })
    }

    async fn check_durability(&self, topics: &[&Template]) -> Result<Vec<Finding>> {
        let connection = publisher::connect_to_any_host(self, 1).await?;
        durability::check_durability(&connection.client, topics).await
    }
}
