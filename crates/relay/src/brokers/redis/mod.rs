//! The adapter for Redis Streams.

mod connection;
mod durability;
mod probe;
mod transaction;

use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use async_trait::async_trait;
use outboxd_core::{Error, Message, Sink, SinkCapabilities, Template};
use redis::RedisConnectionInfo;

use super::probe::SharedProbe;
use super::{Broker, BrokerAddress, BrokerConfig, BrokerInfo, Setting, SinkFactory, publisher, reject_event};
use crate::{Finding, Result, Tls, Tuning};

/// The adapter for `redis:` and `rediss:` URLs.
pub struct Redis;

const WAIT_SETTING: &str = "redis.wait";
const WAITAOF_SETTING: &str = "redis.waitaof";
const MAXLEN_SETTING: &str = "redis.maxlen";

const DEFAULT_PORT: u16 = 6379;
const MAX_REPLICA_COUNT: usize = 100;

impl Broker for Redis {
    fn list_schemes(&self) -> &'static [&'static str] {
        &["redis", "rediss"]
    }

    fn list_settings(&self) -> &'static [Setting] {
        const { &[Setting::new(WAIT_SETTING), Setting::new(WAITAOF_SETTING), Setting::new(MAXLEN_SETTING)] }
    }

    fn create_sink_factory(
        &self,
        config @ BrokerConfig { address, .. }: &BrokerConfig,
        _tuning: &Tuning,
    ) -> Result<Arc<dyn SinkFactory>> {
        config.reject_unknown_parameters(self.list_settings())?;
        let database = if address.path.is_empty() { Ok(0) } else { address.path.parse::<u32>() };
        let Ok(database) = database else {
            let message = "the URL's path is not a database's number";
            return Err(Error::invalid_config("broker", message, "Write redis://host:6379/0"));
        };
        let mut connection_info = RedisConnectionInfo::default().set_db(database.into()).set_skip_set_lib_name();
        if let Some(user) = &address.user {
            // With no password, the client would not log in at all, and would act as the default user.
            connection_info = connection_info.set_username(user).set_password("");
        }
        if let Some(password) = &address.password {
            connection_info = connection_info.set_password(password);
        }
        let hosts = config.list_hosts(DEFAULT_PORT)?;
        Ok(Arc::new(Settings {
            address: BrokerAddress::new("redis", &hosts, format!("database {database}")),
            probe: SharedProbe::for_config(config),
            hosts,
            connection_info,
            tls: config.get_tls_for_scheme("rediss")?,
            min_replica_count: config.parse_number(WAIT_SETTING, 0..=MAX_REPLICA_COUNT)?.unwrap_or(0),
            waits_for_disk: config.parse_bool(WAITAOF_SETTING)?,
            max_stream_length: config.parse_number(MAXLEN_SETTING, 1..=i64::MAX as usize)?,
            batch_size_shift: Arc::default(),
        }))
    }
}

#[derive(Clone)]
struct Settings {
    address: BrokerAddress,
    probe: SharedProbe<probe::ProbeConnection>,
    hosts: Vec<(String, u16)>,
    connection_info: RedisConnectionInfo,
    tls: Option<Tls>,
    min_replica_count: usize,
    waits_for_disk: bool,
    max_stream_length: Option<usize>,
    /// The number of times that the maximum batch size is halved. Queued commands count against `maxmemory`, so a
    /// nearly full server accepts only small batches.
    batch_size_shift: Arc<AtomicU8>,
}

#[async_trait]
impl SinkFactory for Settings {
    fn open(self: Arc<Self>) -> Result<Box<dyn Sink>> {
        Ok(publisher::open_sink(self))
    }

    fn get_capabilities(&self) -> SinkCapabilities {
        SinkCapabilities { has_key: false, ..SinkCapabilities::KEYED_RECORD }
    }

    fn check_topic(&self, name: &str) -> Result<()> {
        if name.is_empty() { Err(reject_event("the stream's name is empty")) } else { Ok(()) }
    }

    fn check_message(&self, message: &Message) -> Result<()> {
        transaction::build_xadd_command(self, message).map(drop)
    }

    fn get_address(&self) -> Option<BrokerAddress> {
        Some(self.address.clone())
    }

    fn can_be_volatile(&self) -> bool {
        true
    }

    async fn probe(&self, _topics: &[&Template]) -> Result<BrokerInfo> {
        Ok(self.probe.run(self).await?.info.clone())
    }

    async fn check_durability(&self, topics: &[&Template]) -> Result<Vec<Finding>> {
        let connection = publisher::connect_to_any_host(self, self.hosts.len()).await?;
        durability::check_durability(self, topics, &connection).await
    }
}
