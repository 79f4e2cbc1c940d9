//! The probe of Kafka: a metadata request from a producer that sends no messages.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use outboxd_core::Error;

use super::producer::{DeliveryReportQueue, Producer};
use super::settings::Settings;
use crate::brokers::BrokerInfo;
use crate::brokers::probe::ProbeClient;
use crate::{Finding, Result};

/// Timeout of each of the two requests of `Producer::ping`. Both fit in `PROBE_TIMEOUT`.
const REQUEST_TIMEOUT: Duration = Duration::from_millis(1200);
/// Maximum pings in one probe while the client reports no error, as during a slow login.
const MAX_PING_COUNT: usize = 8;
/// The topic of the first request. The probe never creates it.
const UNUSED_TOPIC: &str = "outboxd-probe";

/// The probe's producer, and the queue that receives its errors.
pub struct ProbeConnection {
    producer: Producer,
    report_queue: Arc<DeliveryReportQueue>,
    /// The topic that the next request names.
    topic: Mutex<String>,
}

#[async_trait]
impl ProbeClient for Settings {
    type Connection = ProbeConnection;

    async fn open_probe_connection(&self, _host_index: usize) -> Result<ProbeConnection> {
        let report_queue = Arc::<DeliveryReportQueue>::default();
        let producer = Producer::start(&self.get_probe_config(), report_queue.clone())
            .map_err(|error| Error::unavailable(error.to_string()))?;
        Ok(ProbeConnection { producer, report_queue, topic: Mutex::new(UNUSED_TOPIC.into()) })
    }

    async fn check_probe_connection(&self, connection: &ProbeConnection) -> Result<BrokerInfo> {
        let lock_topic = || connection.topic.lock().unwrap_or_else(PoisonError::into_inner);
        for _ in 0..MAX_PING_COUNT {
            let topic = lock_topic().clone();
            let next_topic = connection.producer.ping(topic, REQUEST_TIMEOUT).await;
            connection.producer.poll_delivery_reports();
            let last_error = connection.report_queue.lock().last_error.take();
            if let Some(next_topic) = next_topic {
                *lock_topic() = next_topic;
                return Ok(BrokerInfo {
                    cluster_id: connection.producer.get_cluster_id(),
                    volatility: self.describe_volatility(),
                });
            }
            if let Some(error) = last_error {
                return Err(error);
            }
        }
        Err(Error::timeout("no broker responds to a metadata request"))
    }
}

impl Settings {
    /// Returns a finding if the producer does not wait for the broker's acknowledgement.
    pub fn describe_volatility(&self) -> Option<Finding> {
        if self.get_property("acks") != Some("0") {
            return None;
        }
        Some(Finding::new_warning(
            "volatile_broker",
            "with kafka.acks = 0 an event is confirmed before Kafka receives it, so it is lost if the broker is killed",
            "Remove kafka.acks",
        ))
    }
}
