//! The adapter for Kafka, through librdkafka.

mod delivery_reports;
mod durability;
mod errors;
mod isolation;
mod metadata;
mod probe;
mod producer;
mod retries;
mod security;
mod settings;
mod sink;

use std::sync::Arc;

use async_trait::async_trait;
use outboxd_core::{Sink, Template};
use settings::Settings;

use super::{Broker, BrokerAddress, BrokerConfig, BrokerInfo, Setting, SinkFactory};
use crate::{Finding, Result, Tuning};

/// The adapter for `kafka:` URLs.
pub struct Kafka;

impl Broker for Kafka {
    fn list_schemes(&self) -> &'static [&'static str] {
        &["kafka"]
    }

    fn list_settings(&self) -> &'static [Setting] {
        const { &[Setting::new_secret("kafka.")] }
    }

    fn create_sink_factory(&self, config: &BrokerConfig, _tuning: &Tuning) -> Result<Arc<dyn SinkFactory>> {
        Ok(Arc::new(Settings::new(config)?))
    }
}

#[async_trait]
impl SinkFactory for Settings {
    fn open(self: Arc<Self>) -> Result<Box<dyn Sink>> {
        Ok(Box::new(sink::KafkaSink::open(Settings::clone(&self))?))
    }

    fn check_topic(&self, name: &str) -> Result<()> {
        errors::check_topic(name)
    }

    fn get_address(&self) -> Option<BrokerAddress> {
        Some(self.address.clone())
    }

    fn can_be_volatile(&self) -> bool {
        self.describe_volatility().is_some()
    }

    async fn probe(&self, _topics: &[&Template]) -> Result<BrokerInfo> {
        Ok(self.probe.run(self).await?.info.clone())
    }

    async fn check_durability(&self, topics: &[&Template]) -> Result<Vec<Finding>> {
        durability::check_durability(self, topics).await
    }
}
