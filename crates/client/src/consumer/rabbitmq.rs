//! The RabbitMQ source of a consumer.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use lapin::options::{BasicAckOptions, QueueDeclareOptions};
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use lapin::tcp::OwnedTLSConfig;
use lapin::types::{FieldTable, ShortString};
use lapin::uri::AMQPUri;
use lapin::{Channel, Connection, ConnectionProperties};
use tokio::sync::mpsc::{Receiver, Sender, UnboundedReceiver, UnboundedSender, channel, unbounded_channel};
use tokio::task::JoinHandle;

use super::key_queues::MAX_BUFFERED_MESSAGES;
use super::subscription::{ReceivedMessage, Subscribe, Subscription};
use super::{Delivery, Source};
use crate::{BoxError, Error, Result};

const DEFAULT_PREFETCH: u16 = 250;
const DEFAULT_HEARTBEAT_SECONDS: u16 = 10;
const DEFAULT_CONNECTION_TIMEOUT_MILLIS: u64 = 10_000;
/// The range of the random delay before a reconnection.
const RECONNECT_DELAY_MILLIS: Range<u64> = 250..750;
/// The AMQP reply code of a normal close.
const REPLY_SUCCESS: u16 = 200;

/// A queue on RabbitMQ, which you declare and bind.
///
/// Consumers that share a queue would get one key's events out of order. So one instance consumes and the others stand
/// by, which they coordinate by declaring the exclusive queue `QUEUE.outboxd-lock`.
///
/// A quorum queue drops a message once it has been delivered 20 times, which crashes and RabbitMQ's consumer timeout
/// both count towards. Declare it with an `x-delivery-limit` of -1.
#[derive(Clone)]
pub struct RabbitMq {
    url: String,
    queue: String,
    prefetch: u16,
    tls: Arc<dyn Fn() -> OwnedTLSConfig + Send + Sync>,
}

impl RabbitMq {
    /// Creates a source for `queue`. `url` has the form `amqps://user:password@host/vhost`.
    pub fn new(url: impl Into<String>, queue: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            queue: queue.into(),
            prefetch: DEFAULT_PREFETCH,
            tls: Arc::new(OwnedTLSConfig::default),
        }
    }

    /// Sets the maximum number of messages in memory, whatever their size. Once that many wait behind failing messages,
    /// other keys wait too. The default is 250.
    #[must_use]
    pub fn prefetch(self, message_count: u16) -> Self {
        Self { prefetch: message_count.max(1), ..self }
    }

    /// Sets the function that returns each connection's TLS configuration, for a private CA or a client certificate.
    #[must_use]
    pub fn tls(self, config: impl Fn() -> OwnedTLSConfig + Send + Sync + 'static) -> Self {
        Self { tls: Arc::new(config), ..self }
    }
}

impl Source for RabbitMq {}

impl Subscribe for RabbitMq {
    type Subscription = RabbitMqSubscription;

    fn subscribe(self, _: &str) -> Result<RabbitMqSubscription> {
        let build_url_error =
            |_| Error::Invalid("RabbitMQ's URL is not of the form amqp://user:password@host:5672/vhost".into());
        let mut url: AMQPUri = self.url.parse().map_err(build_url_error)?;
        url.query.heartbeat.get_or_insert(DEFAULT_HEARTBEAT_SECONDS);
        url.query.connection_timeout.get_or_insert(DEFAULT_CONNECTION_TIMEOUT_MILLIS);
        if url.vhost.is_empty() {
            url.vhost = "/".into();
        }
        let lock_queue = ShortString::try_new(format!("{}.outboxd-lock", self.queue));
        let lock_queue = lock_queue.map_err(|_| Error::Invalid("the queue's name can have up to 240 bytes".into()))?;
        let (message_sender, message_receiver) = channel(1);
        let (ack_sender, ack_receiver) = unbounded_channel();
        let task = tokio::spawn(
            ConsumerTask { source: self, url, lock_queue, message_sender, ack_receiver }.consume_with_reconnect(),
        );
        Ok(RabbitMqSubscription { message_receiver, ack_sender, task })
    }
}

/// A delivery's tag, and whether its connection has been lost.
type PendingAck = (u64, Arc<AtomicBool>);

/// The channels to the background task that owns the RabbitMQ connection.
pub struct RabbitMqSubscription {
    message_receiver: Receiver<ReceivedMessage<u64>>,
    ack_sender: UnboundedSender<PendingAck>,
    /// The task ends by itself once `ack_sender` is dropped, and is never aborted. On an abort, lapin would cancel the
    /// consumer before closing the channel, and a quorum queue would then requeue the messages in transit ahead of
    /// those already received.
    task: JoinHandle<()>,
}

impl Subscription for RabbitMqSubscription {
    type AckHandle = u64;

    async fn receive_message(&mut self, has_capacity: bool) -> Result<ReceivedMessage<u64>> {
        if !has_capacity {
            std::future::pending::<()>().await;
        }
        self.message_receiver.recv().await.ok_or_else(|| Error::Broker("the RabbitMQ consumer task has ended".into()))
    }

    fn acknowledge(&mut self, message: &ReceivedMessage<u64>) {
        let _ = self.ack_sender.send((message.ack_handle, message.revoked.clone()));
    }

    async fn close(self) {
        const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
        drop(self.ack_sender);
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, self.task).await;
    }
}

struct ConsumerTask {
    source: RabbitMq,
    url: AMQPUri,
    lock_queue: ShortString,
    message_sender: Sender<ReceivedMessage<u64>>,
    ack_receiver: UnboundedReceiver<PendingAck>,
}

impl ConsumerTask {
    async fn consume_with_reconnect(mut self) {
        let mut last_error = String::new();
        while !self.ack_receiver.is_closed() {
            let is_lost = Arc::<AtomicBool>::default();
            let Err(error) = self.consume(&is_lost, &mut last_error).await else { return };
            is_lost.store(true, Ordering::Relaxed);
            match std::mem::replace(&mut last_error, error.to_string()) {
                previous_error if previous_error == last_error => {}
                _ if is_resource_locked(&error) => {
                    tracing::info!(code = "standing_by", "standing by: another instance has {}", self.source.queue)
                }
                _ => tracing::warn!(code = "waiting_for_broker", "waiting for RabbitMQ: {last_error}"),
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(RECONNECT_DELAY_MILLIS))).await;
        }
    }

    /// Returns `Ok` once the consumer has stopped.
    async fn consume(
        &mut self,
        is_lost: &Arc<AtomicBool>,
        last_error: &mut String,
    ) -> std::result::Result<(), BoxError> {
        let properties = ConnectionProperties::default();
        let runtime = lapin::runtime::default_runtime()?;
        let connection =
            Connection::connect_uri_with_config(self.url.clone(), properties, (self.source.tls)(), runtime).await?;
        let channel = connection.create_channel().await?;
        let mut deliveries = self.acquire_queue(&channel).await?;
        last_error.clear();
        let Self { message_sender, ack_receiver, .. } = self;
        let forward = async {
            while let Some(delivery) = deliveries.next().await {
                // If the receiver is dropped, `acknowledge` is about to close the channel, which requeues the message.
                let _ = message_sender.send(build_received_message(delivery?, is_lost)).await;
            }
            Err::<(), BoxError>("the broker cancelled the consumer, as it does when the queue is deleted".into())
        };
        let acknowledge = async {
            let mut pending_acks = Vec::new();
            while ack_receiver.recv_many(&mut pending_acks, MAX_BUFFERED_MESSAGES).await > 0 {
                // A delivery tag is valid only on the connection that delivered it, which its flag identifies.
                let current_acks = pending_acks.drain(..).filter(|(_, ack_is_lost)| Arc::ptr_eq(ack_is_lost, is_lost));
                futures_util::future::try_join_all(
                    current_acks.map(|(tag, _)| channel.basic_ack(tag, BasicAckOptions::default())),
                )
                .await?;
            }
            // Closing the channel first makes sure that the acknowledgements have reached the queue.
            Ok::<(), BoxError>(channel.close(REPLY_SUCCESS, "stopped".into()).await?)
        };
        tokio::select! { result = forward => result, result = acknowledge => result }?;
        Ok(connection.close(REPLY_SUCCESS, "stopped".into()).await?)
    }

    async fn acquire_queue(&self, channel: &Channel) -> std::result::Result<lapin::Consumer, BoxError> {
        let queue = ShortString::from(self.source.queue.as_str());
        let no_arguments = FieldTable::default;
        channel.queue_declare(self.lock_queue.clone(), QueueDeclareOptions::exclusive(), no_arguments()).await?;
        // The previous instance's messages are requeued in order only once the queue has removed that consumer.
        let passive_options = QueueDeclareOptions { passive: true, ..Default::default() };
        if channel.queue_declare(queue.clone(), passive_options, no_arguments()).await?.consumer_count() > 0 {
            return Err(format!("{queue} has another consumer, so key order cannot be preserved").into());
        }
        channel.basic_qos(self.source.prefetch, Default::default()).await?;
        Ok(channel.basic_consume(queue, "".into(), Default::default(), no_arguments()).await?)
    }
}

/// Whether `error` shows that another connection owns the exclusive lock queue.
fn is_resource_locked(error: &BoxError) -> bool {
    matches!(
        error.downcast_ref::<lapin::Error>().map(lapin::Error::kind),
        Some(lapin::ErrorKind::ProtocolError(amqp_error))
            if matches!(amqp_error.kind(), AMQPErrorKind::Soft(AMQPSoftError::RESOURCELOCKED))
    )
}

fn build_received_message(message: lapin::message::Delivery, is_lost: &Arc<AtomicBool>) -> ReceivedMessage<u64> {
    let properties = &message.properties;
    let headers = properties.headers().iter().flat_map(FieldTable::inner);
    let headers = headers.filter_map(|(name, value)| Some((name.to_string(), value.as_long_string()?.to_string())));
    let content_type = properties.content_type().iter().map(|name| ("content-type".into(), name.to_string()));
    let id = properties.message_id().as_ref().map(ToString::to_string);
    let headers = headers.chain(content_type).collect();
    let delivery = Delivery { topic: message.routing_key.to_string(), id, key: None, headers, payload: message.data }
        .with_id_and_key_from_headers();
    let ordering_key =
        delivery.key.as_ref().map(|key| format!("{}/{key}", delivery.aggregate_type().unwrap_or_default()));
    ReceivedMessage { delivery, ordering_key, ack_handle: message.delivery_tag, revoked: is_lost.clone() }
}
