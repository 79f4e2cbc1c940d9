//! The Kafka source of a consumer.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, Rebalance, StreamConsumer};
use rdkafka::error::KafkaError;
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{ClientConfig, ClientContext, Message, Offset, TopicPartitionList};
use tokio::time::{Instant, sleep_until};

use super::subscription::{ReceivedMessage, Subscribe, Subscription};
use super::{Delivery, Source};
use crate::{Error, Result};

/// Topics on Kafka. Instances of one consumer share their partitions.
///
/// The group is the inbox's consumer, and a new group starts from the earliest message. A partition's offset moves only
/// past messages that have been handled.
#[derive(Clone)]
pub struct Kafka {
    config: ClientConfig,
    topics: Vec<String>,
}

impl Kafka {
    /// Creates a source for `topics`. `servers` is a comma-separated list of `host:port`.
    pub fn new(servers: &str, topics: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let mut config = ClientConfig::new();
        config
            .set("bootstrap.servers", servers)
            .set("auto.offset.reset", "earliest")
            .set_log_level(RDKafkaLogLevel::Warning);
        // A topic is often auto-created by its first event, which the default interval would detect after five minutes.
        config.set("topic.metadata.refresh.interval.ms", "5000").set("auto.commit.interval.ms", "1000");
        Self { config, topics: topics.into_iter().map(Into::into).collect() }
    }

    /// Sets a librdkafka property, such as `group.id` or those for TLS and SASL. `enable.auto.commit` and
    /// `enable.auto.offset.store` cannot be overridden.
    #[must_use]
    pub fn set(mut self, name: &str, value: &str) -> Self {
        self.config.set(name, value);
        self
    }
}

impl Source for Kafka {}

impl Subscribe for Kafka {
    type Subscription = KafkaSubscription;

    fn subscribe(mut self, consumer: &str) -> Result<KafkaSubscription> {
        if self.config.get("group.id").is_none() {
            self.config.set("group.id", consumer);
        }
        self.config.set("enable.auto.commit", "true").set("enable.auto.offset.store", "false");
        let client: StreamConsumer<PartitionTracker> =
            self.config.create_with_context(PartitionTracker::default()).map_err(|error| match error {
                // The error's own text would quote the value, which may be a password.
                KafkaError::ClientConfig(_, description, name, _) => {
                    Error::Invalid(format!("Kafka's property {name} is invalid: {description}"))
                }
                other => to_broker_error(other),
            })?;
        client.subscribe(&self.topics.iter().map(String::as_str).collect::<Vec<_>>()).map_err(to_broker_error)?;
        Ok(KafkaSubscription { client, full_since: None, is_paused: false })
    }
}

/// A member of a Kafka consumer group.
pub struct KafkaSubscription {
    client: StreamConsumer<PartitionTracker>,
    /// Since when the consumer's buffer has been full.
    full_since: Option<Instant>,
    is_paused: bool,
}

impl Subscription for KafkaSubscription {
    /// The partition and the offset.
    type AckHandle = (i32, i64);

    async fn receive_message(&mut self, has_capacity: bool) -> Result<ReceivedMessage<Self::AckHandle>> {
        /// How long a full buffer is tolerated before the partitions are paused. Pausing discards prefetched messages,
        /// so it is done only to keep polling, without which the consumer would be removed from its group.
        const PAUSE_DELAY: Duration = Duration::from_secs(1);
        if has_capacity {
            self.full_since = None;
            if std::mem::take(&mut self.is_paused) {
                self.client
                    .assignment()
                    .and_then(|partitions| self.client.resume(&partitions))
                    .map_err(to_broker_error)?;
            }
        } else {
            sleep_until(*self.full_since.get_or_insert_with(Instant::now) + PAUSE_DELAY).await;
            self.is_paused = true;
            self.client.assignment().and_then(|partitions| self.client.pause(&partitions)).map_err(to_broker_error)?;
        }
        loop {
            match self.client.recv().await {
                Ok(message) => return Ok(self.client.context().track_message(&message)),
                Err(error @ KafkaError::MessageConsumptionFatal(_)) => return Err(to_broker_error(error)),
                Err(error) => tracing::warn!(code = "waiting_for_broker", "waiting for Kafka: {error}"),
            }
        }
    }

    fn acknowledge(&mut self, message: &ReceivedMessage<Self::AckHandle>) {
        let (partition_number, offset) = message.ack_handle;
        let topic = &message.delivery.topic;
        let mut partitions = self.client.context().lock();
        let Some(partition) = partitions.get_mut(&(topic.clone(), partition_number)).filter(|_| !message.is_revoked())
        else {
            return;
        };
        partition.unhandled_offsets.remove(&offset);
        let next_offset = *partition.unhandled_offsets.first().unwrap_or(&partition.end_offset);
        let mut offsets = TopicPartitionList::new();
        let add_result = offsets.add_partition_offset(topic, partition_number, Offset::Offset(next_offset));
        if let Err(error) = add_result.and_then(|()| self.client.store_offsets(&offsets)) {
            tracing::debug!("an offset was not stored: {error}");
        }
    }

    /// Dropping the client commits the offsets and leaves the group, which blocks.
    async fn close(self) {
        let _ = tokio::task::spawn_blocking(move || drop(self)).await;
    }
}

#[derive(Default)]
struct PartitionTracker(Mutex<HashMap<(String, i32), PartitionState>>);

#[derive(Default)]
struct PartitionState {
    unhandled_offsets: BTreeSet<i64>,
    /// One past the latest message that has arrived.
    end_offset: i64,
    is_revoked: Arc<AtomicBool>,
}

impl PartitionTracker {
    fn track_message(&self, message: &BorrowedMessage<'_>) -> ReceivedMessage<(i32, i64)> {
        let topic = message.topic().to_owned();
        let partition_number = message.partition();
        let offset = message.offset();
        let mut partitions = self.lock();
        let partition = partitions.entry((topic.clone(), partition_number)).or_default();
        partition.unhandled_offsets.insert(offset);
        partition.end_offset = offset + 1;
        let decode_text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        // The fallback id includes the timestamp, because offsets restart when a topic is recreated.
        let timestamp_millis = message.timestamp().to_millis().unwrap_or_default();
        let id = Some(format!("{topic}/{partition_number}/{offset}/{timestamp_millis}"));
        let key = message.key().map(decode_text);
        let ordering_key = key.as_ref().map(|key| format!("{topic}/{partition_number}/{key}"));
        let delivery = Delivery {
            topic,
            id,
            key,
            headers: read_text_headers(message),
            payload: message.payload().unwrap_or_default().into(),
        };
        ReceivedMessage {
            delivery: delivery.with_id_and_key_from_headers(),
            ordering_key,
            ack_handle: (partition_number, offset),
            revoked: partition.is_revoked.clone(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<(String, i32), PartitionState>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ClientContext for PartitionTracker {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::warn!(code = "librdkafka_log", "librdkafka {facility}: {message}");
    }
}

impl ConsumerContext for PartitionTracker {
    /// Revokes the messages of the affected partitions. A running handler may still finish. If the next owner handles
    /// the same message concurrently, the inbox serializes the two.
    fn pre_rebalance(&self, _: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let mut partitions = self.lock();
        partitions.retain(|(topic, partition_number), partition| {
            let is_revoked = match rebalance {
                Rebalance::Assign(changed) | Rebalance::Revoke(changed) => {
                    changed.find_partition(topic, *partition_number).is_some()
                }
                Rebalance::Error(_) => true,
            };
            partition.is_revoked.store(is_revoked, Ordering::Relaxed);
            !is_revoked
        });
    }

    /// Resumes the assigned partitions, because librdkafka keeps a partition paused even across a reassignment.
    fn post_rebalance(&self, client: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        if let Rebalance::Assign(partitions) = rebalance {
            let _ = client.resume(partitions);
        }
    }
}

fn read_text_headers(message: &BorrowedMessage<'_>) -> BTreeMap<String, String> {
    let Some(headers) = message.headers() else { return BTreeMap::new() };
    let read_header = |index| {
        // rdkafka panics on a name that is not UTF-8, and the message would do so again after every restart.
        let header = catch_unwind(AssertUnwindSafe(|| headers.try_get(index))).ok()??;
        Some((header.key.to_owned(), str::from_utf8(header.value?).ok()?.to_owned()))
    };
    (0..headers.count()).filter_map(read_header).collect()
}

fn to_broker_error(error: KafkaError) -> Error {
    Error::Broker(error.into())
}
