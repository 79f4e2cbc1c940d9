//! The adapter for RabbitMQ, over AMQP 0-9-1.

mod batches;
mod channel;
mod connection;
mod message;
mod probe;
mod stalls;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use lapin::uri::{AMQPUri, AMQPUserInfo};
use message::{OutgoingMessage, to_short_string};
use outboxd_core::{Error, Message, Sink, SinkCapabilities, Template};
use stalls::ConfirmedRoutes;

use super::config::reject_value;
use super::probe::SharedProbe;
use super::{Broker, BrokerAddress, BrokerConfig, BrokerInfo, Setting, SinkFactory, publisher};
use crate::{Finding, Result, Tls, Tuning};

/// The adapter for `amqp:` and `amqps:` URLs.
pub struct RabbitMq;

const EXCHANGE_SETTING: &str = "rabbitmq.exchange";
const HEARTBEAT_SETTING: &str = "rabbitmq.heartbeat";
const AUTH_MECHANISM_SETTING: &str = "rabbitmq.auth_mechanism";

const DEFAULT_EXCHANGE: &str = "amq.topic";
const DEFAULT_PORT: u16 = 5672;
const DEFAULT_TLS_PORT: u16 = 5671;
const DEFAULT_HEARTBEAT_SECONDS: usize = 10;
const MAX_HEARTBEAT_SECONDS: usize = 600;

impl Broker for RabbitMq {
    fn list_schemes(&self) -> &'static [&'static str] {
        &["amqp", "amqps"]
    }

    fn list_settings(&self) -> &'static [Setting] {
        const { &[Setting::new(EXCHANGE_SETTING), Setting::new(HEARTBEAT_SETTING), Setting::new(AUTH_MECHANISM_SETTING)] }
    }

    fn create_sink_factory(
        &self,
        config @ BrokerConfig { address, .. }: &BrokerConfig,
        tuning: &Tuning,
    ) -> Result<Arc<dyn SinkFactory>> {
        config.reject_unknown_parameters(self.list_settings())?;
        let tls = config.get_tls_for_scheme("amqps")?;
        let exchange_hint = "Give an exchange's name, or a template as for topic";
        let exchange = config.parse_setting(EXCHANGE_SETTING, exchange_hint, |text| -> Result<Template> {
            let template = text.parse::<Template>().map_err(reject_value)?;
            to_short_string("exchange", &template.render_example("x"))?;
            Ok(template)
        })?;
        let mut uri = AMQPUri::default();
        if !address.path.is_empty() {
            let virtual_host = to_short_string("virtual host", &address.path).map_err(|error| {
                Error::invalid_config("broker", error.message(), "End the URL with the virtual host's name")
            })?;
            uri.vhost = virtual_host.to_string();
        }
        let AMQPUserInfo { username, password } = &mut uri.authority.userinfo;
        if let Some(url_user) = &address.user {
            username.clone_from(url_user);
        }
        if let Some(url_password) = &address.password {
            password.clone_from(url_password);
        }
        let heartbeat_seconds = config.parse_number(HEARTBEAT_SETTING, 1..=MAX_HEARTBEAT_SECONDS)?;
        uri.query.heartbeat = Some(heartbeat_seconds.unwrap_or(DEFAULT_HEARTBEAT_SECONDS) as u16);
        uri.query.auth_mechanism = config.parse_setting(AUTH_MECHANISM_SETTING, "Use plain or external", |name| {
            match &*name.to_lowercase() {
                mechanism @ ("plain" | "external") => {
                    mechanism.parse().map_err(|_| unreachable!("lapin supports plain and external"))
                }
                _ => Err(reject_value(format!("{name:?} is not a supported mechanism"))),
            }
        })?;
        let exchange =
            exchange.unwrap_or_else(|| DEFAULT_EXCHANGE.parse().expect("the default exchange is a valid template"));
        let hosts = config.list_hosts(if tls.is_some() { DEFAULT_TLS_PORT } else { DEFAULT_PORT })?;
        let exchange_name = config.get(EXCHANGE_SETTING).unwrap_or(DEFAULT_EXCHANGE);
        let namespace = format!("virtual host {}, exchange {exchange_name}", uri.vhost);
        let address = BrokerAddress::new("amqp", &hosts, namespace);
        let probe = SharedProbe::for_config(config);
        Ok(Arc::new(Settings {
            address,
            probe,
            hosts,
            uri,
            tls,
            exchange,
            route_timeout: tuning.rabbitmq_route_timeout,
            confirmed_routes: Arc::default(),
        }))
    }
}

#[derive(Clone)]
struct Settings {
    address: BrokerAddress,
    probe: SharedProbe<lapin::Connection>,
    hosts: Vec<(String, u16)>,
    uri: AMQPUri,
    tls: Option<Tls>,
    exchange: Template,
    route_timeout: Duration,
    confirmed_routes: Arc<ConfirmedRoutes>,
}

#[async_trait]
impl SinkFactory for Settings {
    fn open(self: Arc<Self>) -> Result<Box<dyn Sink>> {
        Ok(publisher::open_sink(self))
    }

    fn get_capabilities(&self) -> SinkCapabilities {
        // The nameless exchange treats the routing key as a queue name, which has no separator.
        let topic_separator = (!self.exchange.render_example("x").is_empty()).then_some('.');
        SinkCapabilities {
            topic_separator,
            has_key: false,
            requires_content_type: true,
            attribute_prefix: "ce-",
            escapes_attributes: false,
            has_content_type_attribute: false,
        }
    }

    fn check_topic(&self, name: &str) -> Result<()> {
        to_short_string("routing key", name).map(drop)
    }

    fn check_message(&self, message: &Message) -> Result<()> {
        OutgoingMessage::from_message(message, &self.exchange, message::DEFAULT_MAX_FRAME_BYTES).map(drop)
    }

    fn get_address(&self) -> Option<BrokerAddress> {
        Some(self.address.clone())
    }

    async fn probe(&self, _topics: &[&Template]) -> Result<BrokerInfo> {
        Ok(self.probe.run(self).await?.info.clone())
    }

    async fn check_durability(&self, _topics: &[&Template]) -> Result<Vec<Finding>> {
        let connection = publisher::connect_to_any_host(self, self.hosts.len()).await?;
        let warning = "RabbitMQ confirms before its disk has an event, unless the queue is a quorum queue";
        let hint = "AMQP does not show queues, so check that `rabbitmqctl list_queues name type` says quorum";
        let mut findings = vec![Finding::new_warning("confirm_before_sync", warning, hint)];
        let name = self.exchange.render_example("x");
        if self.exchange.list_fields().next().is_none()
            && !name.is_empty()
            && connection::is_exchange_missing(&connection, &name).await
        {
            findings.push(Finding::new_error(
                "exchange_not_found",
                format!("exchange {name:?} does not exist"),
                "Declare the exchange",
            ));
        }
        Ok(findings)
    }
}
