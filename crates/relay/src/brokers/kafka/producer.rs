//! One librdkafka producer, and the queue that receives its delivery reports.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use outboxd_core::{DeliveryId, Error, PublishRequest, PublishResult};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer as _, ProducerContext, PurgeConfig};
use rdkafka::types::RDKafkaErrorCode as Code;
use rdkafka::{ClientConfig, ClientContext, Message};
use tokio::sync::{Notify, oneshot};

use super::metadata::{self, TopicMetadata, TopicScope};
use super::retries::{PersistentError, RetryLog};
use super::{delivery_reports, errors};
use crate::Result;
use crate::brokers::config::{TLS_SETTING_NAMES, create_login_error};
use crate::tls::DriverFailure;

/// A librdkafka producer. Dropping it fails the messages that it has not sent.
pub struct Producer {
    client: Option<Arc<BaseProducer<CallbackContext>>>,
    first_send: Once,
    last_leader_check_at: Instant,
}

/// Collects the delivery results and connection errors of all producers of one sink.
#[derive(Default)]
pub struct DeliveryReportQueue {
    reports: Mutex<DeliveryReports>,
    /// Notified when a producer has delivery reports or errors to poll.
    pub reports_available: Notify,
}

/// The contents of a [`DeliveryReportQueue`].
#[derive(Default)]
pub struct DeliveryReports {
    /// The results that the engine has not collected yet.
    pub results: Vec<PublishResult>,
    /// The latest connection error. A confirmed message clears it.
    pub last_error: Option<Error>,
}

impl Producer {
    /// Creates a producer that reports to `report_queue`.
    pub fn start(config: &ClientConfig, report_queue: Arc<DeliveryReportQueue>) -> Result<Self> {
        let client = config.create_with_context(CallbackContext::new(report_queue)).map_err(|error| {
            Error::invalid_config("kafka", error.to_string(), "Correct the properties that are set for Kafka")
        })?;
        delivery_reports::enable_notifications(&client);
        Ok(Self { client: Some(Arc::new(client)), first_send: Once::new(), last_leader_check_at: Instant::now() })
    }

    /// Moves the available delivery reports to the report queue, without blocking.
    pub fn poll_delivery_reports(&self) {
        delivery_reports::poll_delivery_reports(self.get_client());
    }

    /// Queues a message in librdkafka, with `now` as its default timestamp. After an error, no delivery report follows.
    pub fn send(&self, PublishRequest { delivery_id, message, .. }: &PublishRequest, now: Timestamp) -> Result<()> {
        self.first_send.call_once(|| self.prefetch_metadata(message.topic.clone()));
        let add_header =
            |headers: OwnedHeaders, key: &str, value: &str| headers.insert(Header { key, value: Some(value) });
        let add_null_header = |headers: OwnedHeaders, key: &str| headers.insert(Header::<&str> { key, value: None });
        let mut record = BaseRecord::with_opaque_to(&message.topic, delivery_id.0);
        record.key = message.key_bytes();
        record.payload = message.payload();
        record.partition = message.partition();
        record.timestamp = message.get_timestamp_millis().or(Some(now.as_millisecond()));
        let headers = message.fold_headers(OwnedHeaders::new(), add_header);
        record.headers = Some(message.list_null_header_names().fold(headers, add_null_header));
        self.get_client()
            .send(record)
            .map_err(|(error, _)| self.get_client().context().classify_error(&error, &message.topic))
    }

    /// Fetches the metadata of all topics, blocking for up to `timeout`. After an error, the report queue's
    /// `last_error` has the connection error, if there was one.
    pub fn fetch_topic_metadata(&self, timeout: Duration) -> std::result::Result<Vec<TopicMetadata>, Code> {
        metadata::fetch_topics(self.get_client(), TopicScope::All, timeout)
            .inspect_err(|_| self.poll_delivery_reports())
    }

    /// Requests the metadata of `topic`, which need not exist. Returns `None` unless a broker responds within `timeout`.
    /// Otherwise returns the topic to request next time, which differs if an ACL denies this one.
    ///
    /// librdkafka's `DescribeCluster` needs no topic, but aborts the process if the response has an error code or no
    /// brokers, as it does while a broker starts.
    pub async fn ping(&self, topic: String, timeout: Duration) -> Option<String> {
        let client = self.get_client().clone();
        let request_metadata = move || {
            let response = client.client().fetch_metadata(Some(&topic), timeout).ok()?;
            let is_denied = response
                .topics()
                .iter()
                .any(|topic| topic.error().map(Code::from) == Some(Code::TopicAuthorizationFailed));
            if !is_denied {
                return Some(topic);
            }
            // The broker logs each denial. A request for all topics returns the permitted ones, and is not logged.
            let permitted_topics = metadata::fetch_topics(&client, TopicScope::All, timeout).unwrap_or_default();
            Some(permitted_topics.into_iter().next().map_or(topic, |permitted| permitted.name))
        };
        let (sender, receiver) = oneshot::channel();
        // Not `spawn_blocking`, because dropping a runtime waits for those tasks.
        std::thread::spawn(move || sender.send(request_metadata()));
        receiver.await.ok()?
    }

    /// Returns the id of the cluster that last responded.
    pub fn get_cluster_id(&self) -> Option<String> {
        metadata::get_cluster_id(self.get_client())
    }

    /// Whether the producer has had a fatal error, after which it sends nothing.
    pub fn has_fatal_error(&self) -> bool {
        metadata::has_fatal_error(self.get_client())
    }

    /// Returns the error that librdkafka has retried for too long, if there is one.
    pub fn get_persistent_error(&self) -> Option<PersistentError> {
        self.get_client().context().lock_retry_log().get_persistent_error()
    }

    /// Returns why the cluster rejects a request that is being retried.
    pub fn get_rejection(&self) -> Option<String> {
        self.get_client().context().lock_retry_log().get_rejection(Instant::now()).map(str::to_owned)
    }

    /// Checks in the background, at intervals, for a partition with no leader. Its messages wait without any error.
    pub fn check_leaders(&mut self, now: Instant) {
        const CHECK_INTERVAL: Duration = Duration::from_secs(2);
        if now - self.last_leader_check_at < CHECK_INTERVAL || self.get_client().in_flight_count() == 0 {
            return;
        }
        self.last_leader_check_at = now;
        let client = self.get_client().clone();
        std::thread::spawn(move || {
            for topic in metadata::fetch_topics(&client, TopicScope::Used, CHECK_INTERVAL).unwrap_or_default() {
                let Some(partition) = topic.leaderless_partition else { continue };
                let name = topic.name.escape_debug();
                let message =
                    format!("partition {partition} of topic {name} has no leader (restore one of its replicas)");
                client.context().lock_retry_log().record_rejection(message, Instant::now());
                client.context().report_queue.reports_available.notify_one();
                break;
            }
        });
    }

    /// Drops the producer. Each message that it has not delivered fails with `error`.
    pub fn fail_messages(self, error: Error) {
        self.get_client().context().purge_error.get_or_init(|| error);
    }

    /// Whether a message or batch was rejected for its size since the last call.
    pub fn take_size_limit_exceeded(&self) -> bool {
        self.get_client().context().size_limit_exceeded.swap(false, Ordering::Relaxed)
    }

    /// Requests the metadata of `topic` in the background, to shorten startup. librdkafka requests its producer id when
    /// metadata arrives, or else after 500 ms. The first response closes the bootstrap connection, which leaves no
    /// broker to ask, so a second request is needed.
    fn prefetch_metadata(&self, topic: Arc<str>) {
        const METADATA_TIMEOUT: Duration = Duration::from_millis(500);
        const REQUEST_COUNT: usize = 2;
        let producer = self.get_client().clone();
        std::thread::spawn(move || {
            for _ in 0..REQUEST_COUNT {
                if producer.client().fetch_metadata(Some(&topic), METADATA_TIMEOUT).is_err() {
                    break;
                }
            }
        });
    }

    fn get_client(&self) -> &Arc<BaseProducer<CallbackContext>> {
        self.client.as_ref().expect("only `drop` takes the client")
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
        const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(2);
        let Some(client) = self.client.take() else { return };
        client.purge(PurgeConfig::default().queue().non_blocking());
        // Wait for the responses to requests that were already sent. Each confirmation avoids a duplicate.
        std::thread::spawn(move || {
            let started_at = Instant::now();
            while client.in_flight_count() > 0 {
                if started_at.elapsed() > DRAIN_TIMEOUT {
                    client.purge(PurgeConfig::default().queue().inflight());
                }
                std::thread::sleep(DRAIN_POLL_INTERVAL);
                delivery_reports::poll_delivery_reports(&client);
                client.context().report_queue.reports_available.notify_one();
            }
        });
    }
}

impl DeliveryReportQueue {
    /// Locks the reports.
    pub fn lock(&self) -> MutexGuard<'_, DeliveryReports> {
        self.reports.lock().expect("delivery report mutex poisoned")
    }

    /// Appends `result`, and clears `last_error` if it is a success.
    pub fn push(&self, publish_result: PublishResult) {
        let mut reports = self.lock();
        if publish_result.result.is_ok() {
            reports.last_error = None;
        }
        reports.results.push(publish_result);
    }
}

/// The state that librdkafka's callbacks update for one producer.
pub struct CallbackContext {
    /// Receives the delivery results and connection errors.
    pub report_queue: Arc<DeliveryReportQueue>,
    size_limit_exceeded: AtomicBool,
    retry_log: Mutex<RetryLog>,
    /// The error for the messages that are purged when the producer is dropped.
    purge_error: OnceLock<Error>,
}

impl CallbackContext {
    /// Creates a context that reports to `report_queue`.
    pub fn new(report_queue: Arc<DeliveryReportQueue>) -> Self {
        Self {
            report_queue,
            size_limit_exceeded: false.into(),
            retry_log: Mutex::default(),
            purge_error: OnceLock::new(),
        }
    }

    fn lock_retry_log(&self) -> MutexGuard<'_, RetryLog> {
        self.retry_log.lock().expect("no method of RetryLog panics")
    }

    fn classify_error(&self, error: &KafkaError, topic: &str) -> Error {
        let code = error.rdkafka_error_code().unwrap_or(Code::Unknown);
        if matches!(code, Code::PurgeQueue | Code::PurgeInflight)
            && let Some(purge_error) = self.purge_error.get()
        {
            return purge_error.clone();
        }
        self.size_limit_exceeded.fetch_or(errors::is_too_large(code), Ordering::Relaxed);
        errors::classify_error(code, topic)
    }
}

impl ClientContext for CallbackContext {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.lock_retry_log().record_log_line(facility, message, Instant::now());
        if !matches!(level, RDKafkaLogLevel::Debug) {
            tracing::debug!("librdkafka {facility}: {message}");
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!("librdkafka: {error}: {reason}");
        // Remove the elapsed time, so that a repeated error has the same text.
        let reason = reason.rsplit_once(" (after ").map_or(reason, |(prefix, _)| prefix);
        // `AllBrokersDown` follows the error that gives the reason, and must not replace it.
        self.report_queue.lock().last_error = Some(match error.rdkafka_error_code() {
            Some(Code::AllBrokersDown) => return,
            Some(Code::Authentication) => create_login_error(reason),
            _ => DriverFailure::parse(reason.to_owned()).into_error(&TLS_SETTING_NAMES),
        });
    }
}

impl ProducerContext for CallbackContext {
    type DeliveryOpaque = usize;

    fn delivery(&self, delivery: &DeliveryResult<'_>, delivery_id: usize) {
        let result = match delivery {
            Ok(_) => Ok(()),
            Err((kafka_error, message)) => {
                let mut error = self.classify_error(kafka_error, message.topic());
                if error.failure_scope().is_some() && delivery_reports::may_be_persisted(message) {
                    error = Error::unavailable(error.message()).with_code(error.code());
                }
                Err(Arc::new(error))
            }
        };
        self.report_queue.push(PublishResult { delivery_id: DeliveryId(delivery_id), result });
    }
}
