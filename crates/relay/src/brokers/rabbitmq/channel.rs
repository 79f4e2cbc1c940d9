//! Publishing on a pool of AMQP channels, each with at most one batch in flight.
//!
//! lapin attaches a returned message to whichever confirmation arrives next. An ack is therefore reliable only after
//! all confirmations of its batch have arrived and the returned messages have been matched by id.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use lapin::options::BasicPublishOptions;
use lapin::protocol::AMQPSoftError;
use lapin::{Channel, Confirmation, Connection, PublisherConfirm};
use outboxd_core::engine::EventVolume;
use outboxd_core::{Error, Message, PublishRequest, RejectionScope, Template};

use super::batches::{Batch, BatchId, BatchScheduler, Route, Stall};
use super::connection::get_soft_error;
use super::message::OutgoingMessage;
use super::stalls::{ConfirmedRoutes, TimedOutMessages, check_connection, compute_digest};
use crate::brokers::publish_queue::PublishQueue;
use crate::brokers::reject_event;

/// Publishes the requests from `queue`, and returns the error that ends `connection`.
pub async fn run_publish_loop(
    connection: &Connection,
    exchange: &Template,
    route_timeout: Duration,
    confirmed_routes: &ConfirmedRoutes,
    queue: &PublishQueue,
) -> lapin::Error {
    /// Channels are opened on demand, so only many concurrent or stalled routes reach this limit.
    const MAX_CHANNEL_COUNT: usize = 256;
    /// The scheduler forms the batches. Requests of a stalled route must not stay at the front of `queue`.
    const UNLIMITED_VOLUME: EventVolume = EventVolume { event_count: usize::MAX, byte_count: usize::MAX };
    let max_frame_bytes = match connection.configuration().frame_max() {
        0 => usize::MAX,
        limit => limit as usize,
    };
    let max_channel_count = match connection.configuration().channel_max() {
        0 => MAX_CHANNEL_COUNT,
        // Use half of the limit, because the id of a channel that the broker has closed stays allocated briefly.
        channel_limit => (usize::from(channel_limit) / 2).clamp(1, MAX_CHANNEL_COUNT),
    };
    let has_fixed_exchange = exchange.list_fields().next().is_none();
    let mut scheduler = BatchScheduler::new(max_channel_count, route_timeout);
    let mut idle_channels = Vec::new();
    let mut deliveries = FuturesUnordered::new();
    let mut timed_out_messages = TimedOutMessages::default();
    let mut check = pin!(check_connection(connection, false));
    let convert_message = |message: &Message| OutgoingMessage::from_message(message, exchange, max_frame_bytes);
    let hash_message = |message: &Message| compute_digest(message, convert_message(message).ok().as_ref());
    loop {
        while let Some(batch) = scheduler.take_batch() {
            deliveries.push(deliver_batch(connection, idle_channels.pop(), batch, has_fixed_exchange, queue));
        }
        let has_batch_in_flight = !deliveries.is_empty();
        tokio::select! {
            Some(result) = deliveries.next() => {
                let FinishedBatch { id, route, results, idle_channel } = match result {
                    Ok(batch) => batch,
                    Err(error) => return error,
                };
                idle_channels.extend(idle_channel);
                let is_confirmed = results.iter().any(Result::is_ok);
                if let Some(requests) = scheduler.finish_batch(&route, id) {
                    for (request, result) in requests.iter().zip(results) {
                        queue.report_result(request.delivery_id, result);
                    }
                } else {
                    timed_out_messages.record_late_results(id, &results);
                }
                confirmed_routes.record_batch(route, is_confirmed);
            }
            requests = queue.take_batch(UNLIMITED_VOLUME) => {
                queue.mark_unsent(&requests);
                for request in requests {
                    let delivery_id = request.delivery_id;
                    let message = &*request.message;
                    if let Some(result) = timed_out_messages.take_result(message, hash_message) {
                        queue.report_result(delivery_id, result);
                        continue;
                    }
                    let result = convert_message(message)
                        .map_err(Arc::new)
                        .and_then(|outgoing_message| scheduler.push_request(request, outgoing_message));
                    if result.is_err() {
                        queue.report_result(delivery_id, result);
                    }
                }
            }
            is_responsive = check.as_mut(), if has_batch_in_flight => {
                for stall in scheduler.record_check(is_responsive, confirmed_routes) {
                    report_stall(stall, &mut timed_out_messages, hash_message, queue);
                }
                check.set(check_connection(connection, scheduler.requires_probe()));
            }
        }
    }
}

/// Fails the requests of a stalled route, so that the engine can hold their keys and continue to read.
fn report_stall(
    stall: Stall,
    timed_out_messages: &mut TimedOutMessages,
    hash_message: impl Fn(&Message) -> u128,
    queue: &PublishQueue,
) {
    let Stall { error, in_flight_batches, queued_ids: mut delivery_ids } = stall;
    for (batch_id, requests) in in_flight_batches {
        for PublishRequest { delivery_id, message, .. } in requests.iter() {
            timed_out_messages.record_timeout(batch_id, message, hash_message(message), &error);
            delivery_ids.push(*delivery_id);
        }
    }
    tracing::warn!(code = error.code(), event_count = delivery_ids.len(), "{error}");
    queue.report_results(delivery_ids, &Err(error));
}

struct FinishedBatch {
    id: BatchId,
    route: Route,
    /// The result of each request.
    results: Vec<Result<(), Arc<Error>>>,
    /// The batch's channel, unless the broker has closed it.
    idle_channel: Option<Channel>,
}

/// Publishes a batch on `idle_channel`, or on a new channel. After an error, `connection` is unusable.
async fn deliver_batch(
    connection: &Connection,
    idle_channel: Option<Channel>,
    batch: Batch,
    has_fixed_exchange: bool,
    queue: &PublishQueue,
) -> Result<FinishedBatch, lapin::Error> {
    let Batch { id, route, requests, outgoing_messages } = batch;
    let request_count = requests.len();
    // Keys that are held for one routing key share a retry, which is correct only if they also share the exchange.
    let limit_scope = |scope| if has_fixed_exchange { scope } else { RejectionScope::Event };
    let channel = match idle_channel {
        Some(channel) => channel,
        None => open_channel(connection).await?,
    };
    queue.mark_sent(&requests);
    let (results, idle_channel) = match publish_batch(&channel, requests, outgoing_messages).await {
        Ok(statuses) => {
            let scope = limit_scope(RejectionScope::Routing);
            let convert_status = |status: ConfirmStatus| {
                status.into_result(route.exchange.as_str(), &route.routing_key, scope).map_err(Arc::new)
            };
            (statuses.into_iter().map(convert_status).collect::<Vec<_>>(), Some(channel))
        }
        Err(error) => {
            let rejection = classify_channel_error(&error, limit_scope(RejectionScope::Destination)).ok_or(error)?;
            (vec![Err(Arc::new(rejection)); request_count], None)
        }
    };
    Ok(FinishedBatch { id, route, results, idle_channel })
}

#[derive(Clone, Copy)]
enum ConfirmStatus {
    Queued,
    Returned,
    Rejected,
}

impl ConfirmStatus {
    fn into_result(self, exchange: &str, routing_key: &str, scope: RejectionScope) -> Result<(), Error> {
        match self {
            Self::Queued => Ok(()),
            Self::Returned => Err(Error::rejected(
                format!("exchange {exchange:?} routes {routing_key:?} to no queue; bind one to it"),
                scope,
            )),
            Self::Rejected => Err(Error::undelivered(format!(
                "a queue for {routing_key:?} rejects events, because it is full or down (see `rabbitmqctl list_queues`)"
            ))),
        }
    }
}

async fn open_channel(connection: &Connection) -> Result<Channel, lapin::Error> {
    let channel = connection.create_channel().await?;
    channel.confirm_select(Default::default()).await?;
    Ok(channel)
}

async fn wait_for_confirmation(
    send_result: Result<PublisherConfirm, lapin::Error>,
) -> Result<Confirmation, lapin::Error> {
    send_result?.await
}

async fn publish_batch(
    channel: &Channel,
    requests: Arc<[PublishRequest]>,
    outgoing_messages: Vec<OutgoingMessage>,
) -> Result<Vec<ConfirmStatus>, lapin::Error> {
    let options = BasicPublishOptions { mandatory: true, immediate: false };
    let message_ids: Vec<String> = requests.iter().map(|request| request.message.unique_id()).collect();
    let send = async |(request, OutgoingMessage { exchange, routing_key, properties }): (&PublishRequest, _)| {
        let body = request.message.payload().unwrap_or_default();
        channel.basic_publish(exchange, routing_key, options, body, properties).await
    };
    let send_results = join_all(requests.iter().zip(outgoing_messages).map(send)).await;
    // A stalled queue can delay the confirmations indefinitely. lapin frees its copy of a body once it is written.
    drop(requests);
    let confirmations = join_all(send_results.into_iter().map(wait_for_confirmation)).await;
    // Prefer the error that closed the channel. Later messages report only that the channel is closed.
    let list_errors = || confirmations.iter().filter_map(|confirmation| confirmation.as_ref().err());
    if let Some(error) = list_errors().find(|error| get_soft_error(error).is_some()).or_else(|| list_errors().next()) {
        return Err(error.clone());
    }
    let mut statuses = Vec::with_capacity(message_ids.len());
    let mut returned_ids = HashSet::default();
    for confirmation in confirmations.into_iter().flatten() {
        statuses.push(if confirmation.is_ack() { ConfirmStatus::Queued } else { ConfirmStatus::Rejected });
        if let Some(message) = confirmation.take_message() {
            let id = message.properties.message_id().as_ref().map(ToString::to_string).unwrap_or_default();
            returned_ids.insert(id);
        }
    }
    if returned_ids.is_empty() {
        return Ok(statuses);
    }
    for (status, message_id) in statuses.iter_mut().zip(&message_ids) {
        if returned_ids.contains(message_id) {
            *status = ConfirmStatus::Returned;
        }
    }
    Ok(statuses)
}

/// Returns the rejection for an `error` that closed only the channel, and `None` for any other.
fn classify_channel_error(error: &lapin::Error, destination_scope: RejectionScope) -> Option<Error> {
    let (kind, message) = get_soft_error(error)?;
    Some(match kind {
        AMQPSoftError::NOTFOUND => Error::rejected(format!("{message}; declare it"), destination_scope),
        AMQPSoftError::ACCESSREFUSED => {
            Error::rejected(format!("{message}; grant the permission to write"), destination_scope)
        }
        _ if message.contains("message size") => {
            reject_event(format!("the event is too large: {message}; raise max_message_size"))
        }
        _ => reject_event(message),
    })
}
