//! The Kafka sink. It has three producers: one for batches, one for messages that require their own batch, and one for
//! isolated messages.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use jiff::Timestamp;
use outboxd_core::{Error, PublishRequest, PublishResult, Sink};

use super::errors::check_topic;
use super::isolation::IsolationQueue;
use super::producer::{DeliveryReportQueue, Producer};
use super::retries::PersistentError;
use super::settings::Settings;
use crate::Result;
use crate::brokers::failed_keys::FailedKeys;
use crate::brokers::reject_event;

/// Publishes to Kafka. The producers are started on demand, and replaced after a failure.
pub struct KafkaSink {
    settings: Settings,
    report_queue: Arc<DeliveryReportQueue>,
    batching_producer: Option<Producer>,
    single_message_producer: Option<Producer>,
    isolated_producer: Option<Producer>,
    isolation_queue: IsolationQueue,
    /// Set from the time that the batching producer is dropped until the engine receives a failure. A new producer
    /// could otherwise deliver the events that follow the purged ones.
    batching_error: Option<Arc<Error>>,
    /// The keys for which `send` failed immediately.
    failed_keys: FailedKeys,
    last_valid_topic: Option<Arc<str>>,
    last_result_at: Instant,
    in_flight_count: usize,
    /// `Arc::strong_count` of this grows with the number of Kafka sinks in the process.
    live_sink_counter: Arc<()>,
}

impl KafkaSink {
    /// Starts the batching producer, which fails if librdkafka rejects the configuration.
    pub fn open(settings: Settings) -> Result<Self> {
        static LIVE_SINK_COUNTER: LazyLock<Arc<()>> = LazyLock::new(Arc::default);
        let report_queue = Arc::<DeliveryReportQueue>::default();
        let batching_producer = Some(Producer::start(&settings.get_batching_config(usize::MAX), report_queue.clone())?);
        Ok(Self {
            settings,
            report_queue,
            batching_producer,
            single_message_producer: None,
            isolated_producer: None,
            isolation_queue: IsolationQueue::default(),
            batching_error: None,
            failed_keys: FailedKeys::default(),
            last_valid_topic: None,
            last_result_at: Instant::now(),
            in_flight_count: 0,
            live_sink_counter: LIVE_SINK_COUNTER.clone(),
        })
    }

    /// Closes idle producers if the process has many sinks. Each producer has at least three threads that wake every
    /// second, and restarting one takes a few milliseconds.
    fn close_idle_producers(&mut self) {
        const MAX_SINKS_WITH_IDLE_PRODUCERS: usize = 16;
        const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
        let is_idle = || {
            self.in_flight_count == 0 && self.last_result_at.elapsed() > IDLE_TIMEOUT && self.get_last_error().is_none()
        };
        if Arc::strong_count(&self.live_sink_counter) > MAX_SINKS_WITH_IDLE_PRODUCERS && is_idle() {
            self.batching_producer = None;
            self.single_message_producer = None;
            self.isolated_producer = None;
        }
    }

    fn send(&mut self, request: &PublishRequest, now: Timestamp) -> Result<()> {
        let topic = &request.message.topic;
        if self.last_valid_topic.as_ref() != Some(topic) {
            check_topic(topic)?;
            self.last_valid_topic = Some(topic.clone());
        }
        if self.isolation_queue.is_above_limit(request) {
            self.isolation_queue.push_request(request.clone());
            self.send_next_isolated();
            return Ok(());
        }
        let slot =
            if request.requires_own_batch { &mut self.single_message_producer } else { &mut self.batching_producer };
        if let Some(producer) = slot {
            return producer.send(request, now);
        }
        let max_batch_bytes = self.isolation_queue.get_limit_bytes();
        let config = if request.requires_own_batch {
            self.settings.get_single_message_config()
        } else {
            self.settings.get_batching_config(max_batch_bytes)
        };
        slot.insert(Producer::start(&config, self.report_queue.clone())?).send(request, now)
    }

    /// Sends the next isolated message, unless one is in flight.
    fn send_next_isolated(&mut self) {
        let Some(request) = self.isolation_queue.take_next_request() else { return };
        let result = match &self.isolated_producer {
            Some(producer) => producer.send(&request, Timestamp::now()),
            None => Producer::start(&self.settings.get_single_message_config(), self.report_queue.clone())
                .and_then(|producer| self.isolated_producer.insert(producer).send(&request, Timestamp::now())),
        };
        if let Err(error) = result {
            self.report_queue.push(PublishResult { delivery_id: request.delivery_id, result: Err(Arc::new(error)) });
        }
    }

    /// Drops each producer with a persistent error, so that the engine can retry or hold its events by key.
    fn drop_failing_producers(&mut self) {
        if let Some((producer, error)) = take_failing_producer(&mut self.isolated_producer) {
            producer.fail_messages(self.classify_isolated_error(error));
        }
        if let Some((producer, error)) = take_failing_producer(&mut self.single_message_producer) {
            producer.fail_messages(self.classify_shared_error(error));
        }
        if let Some((producer, persistent_error)) = take_failing_producer(&mut self.batching_producer) {
            let error = self.classify_shared_error(persistent_error);
            self.batching_error = Some(Arc::new(Error::unavailable(error.message()).with_code(error.code())));
            producer.fail_messages(error);
        }
        if self.isolation_queue.remove_expired_limit() {
            self.isolated_producer = None;
            self.batching_producer = None;
            self.batching_error = Some(Arc::new(Error::unavailable("the producer is restarting with larger batches")));
        }
    }

    /// Converts the error of a producer that had one message in flight, which therefore caused any disconnects.
    fn classify_isolated_error(&mut self, error: PersistentError) -> Error {
        match error {
            PersistentError::Rejection(message) => Error::undelivered(message),
            PersistentError::Disconnects => {
                self.isolation_queue.extend_limit();
                let size_bytes = self.isolation_queue.get_in_flight_bytes().unwrap_or_default();
                let message = format!(
                    "Kafka closes the connection each time the event is sent, as it does for a request that is too \
                     large; raise socket.request.max.bytes, or the limit of the service or proxy, above {size_bytes}"
                );
                reject_event(message)
            }
        }
    }

    /// Converts the error of a producer that may have had several messages in flight.
    fn classify_shared_error(&mut self, error: PersistentError) -> Error {
        match error {
            PersistentError::Rejection(message) => Error::undelivered(message),
            PersistentError::Disconnects => {
                self.isolation_queue.lower_limit(self.settings.batch_bytes);
                Error::unavailable(
                    "Kafka closes the connection on a request, which may exceed socket.request.max.bytes",
                )
            }
        }
    }

    fn list_producers(&self) -> impl Iterator<Item = &Producer> {
        self.batching_producer.iter().chain(&self.single_message_producer).chain(&self.isolated_producer)
    }

    fn check_leaders(&mut self) {
        let now = Instant::now();
        for producer in [&mut self.batching_producer, &mut self.single_message_producer, &mut self.isolated_producer]
            .into_iter()
            .flatten()
        {
            producer.check_leaders(now);
        }
    }

    /// Allows new producers to start. Call it only when a failure is being returned to the engine, because a new
    /// producer does not know of the failed messages and could deliver their successors.
    fn reset_after_failure(&mut self) {
        const MIN_BATCH_BYTES: usize = 200;
        const BATCH_BYTES_DIVISOR: usize = 4;
        self.failed_keys.clear();
        self.batching_error = None;
        self.single_message_producer.take_if(|producer| producer.has_fatal_error());
        self.isolated_producer.take_if(|producer| producer.has_fatal_error());
        // A topic's size limit is below the batch size. Smaller batches keep its valid events from failing together.
        if self.batching_producer.as_ref().is_some_and(Producer::take_size_limit_exceeded) {
            self.settings.batch_bytes = (self.settings.batch_bytes / BATCH_BYTES_DIVISOR).max(MIN_BATCH_BYTES);
            self.batching_producer = None;
        }
        self.batching_producer.take_if(|producer| producer.has_fatal_error());
    }
}

#[async_trait]
impl Sink for KafkaSink {
    fn publish(&mut self, requests: Vec<PublishRequest>) {
        let now = Timestamp::now();
        self.in_flight_count += requests.len();
        for request in requests {
            let earlier_error = if request.requires_own_batch {
                None
            } else {
                self.batching_error.as_ref().or(self.failed_keys.find_predecessor_error(&request))
            };
            let error = match earlier_error {
                Some(error) => error.clone(),
                None => match self.send(&request, now) {
                    Ok(()) => continue,
                    Err(error) => Arc::new(error),
                },
            };
            self.failed_keys.record_failure(&request.message, &error);
            self.report_queue.push(PublishResult { delivery_id: request.delivery_id, result: Err(error) });
        }
    }

    async fn wait_for_results(&mut self) -> Vec<PublishResult> {
        loop {
            for producer in self.list_producers() {
                producer.poll_delivery_reports();
            }
            self.drop_failing_producers();
            let results = std::mem::take(&mut self.report_queue.lock().results);
            if results.iter().any(|publish_result| publish_result.result.is_err()) {
                self.reset_after_failure();
            }
            if !results.is_empty() {
                self.in_flight_count -= results.len();
                self.last_result_at = Instant::now();
                self.isolation_queue.record_results(&results);
                self.send_next_isolated();
                return results;
            }
            if self.in_flight_count > 0 {
                self.check_leaders();
            }
            self.close_idle_producers();
            self.report_queue.reports_available.notified().await;
        }
    }

    fn get_pipeline_limit(&self) -> Option<usize> {
        self.settings.is_gapless.then_some(self.settings.batch_bytes.min(self.isolation_queue.get_limit_bytes()))
    }

    fn get_last_error(&self) -> Option<String> {
        if self.in_flight_count > 0
            && let Some(rejection) = self.list_producers().find_map(Producer::get_rejection)
        {
            return Some(rejection);
        }
        self.report_queue.lock().last_error.as_ref().map(Error::to_string)
    }
}

fn take_failing_producer(slot: &mut Option<Producer>) -> Option<(Producer, PersistentError)> {
    let error = slot.as_ref()?.get_persistent_error()?;
    Some((slot.take()?, error))
}
