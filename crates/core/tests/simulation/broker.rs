//! The model broker, and one relay's sink, which orders messages only as far as `Sink::get_pipeline_limit` requires.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use outboxd_core::engine::Time;
use outboxd_core::{
    DeliveryId, Error, ErrorKind, FailureScope, Message, PublishRequest, PublishResult, RejectionScope,
};

use crate::database::{Id, to_id};
use crate::scenario::{Rng, Scenario};

/// The chance that a rejection also fails another message of the same batch.
const BATCH_REJECTION_PERCENT: u8 = 70;
const MAX_RETRY_AFTER: Duration = Duration::from_millis(100);

/// The broker's active faults.
#[derive(Default)]
pub struct Broker {
    /// Events that are rejected with [`RejectionScope::Event`].
    pub poisoned: BTreeSet<Id>,
    pub missing_topics: BTreeSet<&'static str>,
    /// Keys whose messages fail without being rejected, each with the `Retry-After` of its error.
    pub failing_keys: BTreeMap<String, Option<Duration>>,
    pub down_until: Time,
}

#[derive(Default)]
pub struct Sink {
    /// Results that have not been reported to the engine yet.
    pub buffered_results: Vec<PublishResult>,
    in_flight: BTreeMap<usize, InFlightMessage>,
    /// Incremented on each reported failure, as if the producer were replaced.
    epoch: u64,
    /// One message for each route (key and topic) that has had a confirmation in this epoch.
    confirmed_routes: Vec<Arc<Message>>,
}

pub struct InFlightMessage {
    pub request: PublishRequest,
    /// When the message arrives at the broker, or `None` if it never arrives.
    pub arrives_at: Option<Time>,
    epoch: u64,
}

/// The result and timing of a [`PublishRequest`], which are chosen when it is sent.
pub struct PlannedResult {
    pub id: Id,
    pub arrives_at: Option<Time>,
    pub responds_at: Time,
    pub result: PublishResult,
}

impl Broker {
    fn get_rejection(&self, message: &Message) -> Option<Error> {
        if self.missing_topics.contains(&*message.topic) {
            return Some(Error::rejected("no such topic", RejectionScope::Destination));
        }
        self.poisoned.contains(&to_id(&message.event.row)).then(|| Error::rejected("poisoned", RejectionScope::Event))
    }
}

impl Sink {
    /// Sends `requests` as one batch, and returns the planned result of each.
    pub fn publish(
        &mut self,
        requests: Vec<PublishRequest>,
        broker: &Broker,
        scenario: &Scenario,
        rng: &mut Rng,
        now: Time,
    ) -> Vec<PlannedResult> {
        let rates = &scenario.rates;
        let batch_rejection = requests
            .iter()
            .filter(|request| !request.requires_own_batch)
            .find_map(|request| broker.get_rejection(&request.message));
        let mut planned_results = Vec::new();
        for request in requests {
            let mut failure = if now < broker.down_until || rng.sample_bool(rates.lost_message) {
                let retry_after = rng.sample_bool(10).then(|| rng.sample_duration(MAX_RETRY_AFTER));
                Some(Error::unavailable("down").with_retry_after(retry_after))
            } else if rng.sample_bool(rates.not_sent) {
                Some(Error::new(ErrorKind::Undelivered(FailureScope::NotSent), "not sent"))
            } else if rng.sample_bool(rates.overloaded) {
                let retry_after = Some(rng.sample_duration(MAX_RETRY_AFTER));
                Some(
                    Error::new(ErrorKind::Undelivered(FailureScope::Broker), "overloaded")
                        .with_retry_after(retry_after),
                )
            } else if let Some(&retry_after) = request.message.key().and_then(|key| broker.failing_keys.get(key)) {
                Some(
                    Error::new(ErrorKind::Undelivered(FailureScope::Message), "handler failed")
                        .with_retry_after(retry_after),
                )
            } else if rng.sample_bool(rates.bad_credentials) {
                Some(Error::needs_operator("authentication_failed", "bad credentials", "renew them"))
            } else {
                let inherited_rejection = batch_rejection
                    .clone()
                    .filter(|_| !request.requires_own_batch && rng.sample_bool(BATCH_REJECTION_PERCENT));
                broker.get_rejection(&request.message).or(inherited_rejection)
            };
            let mut arrival_time = now + rng.sample_latency(scenario.broker_latency, rates);
            for predecessor in self.list_ordered_predecessors(&request.message, scenario.pipeline_limit) {
                match predecessor.arrives_at {
                    Some(time) => arrival_time = arrival_time.max(time),
                    None => failure = failure.or_else(|| Some(Error::unavailable("predecessor failed"))),
                }
            }
            let arrives_at = failure.is_none().then_some(arrival_time);
            let mut responds_at = arrival_time + rng.sample_latency(scenario.broker_latency, rates);
            if failure.is_none() && rng.sample_bool(rates.lost_confirmation) {
                // A timeout can be reported before the message arrives at the broker.
                responds_at = now + rng.sample_duration(responds_at - now);
                failure = Some(Error::unavailable("timed out"));
            }
            let id = to_id(&request.message.event.row);
            let delivery_id = request.delivery_id;
            let replaced =
                self.in_flight.insert(delivery_id.0, InFlightMessage { request, arrives_at, epoch: self.epoch });
            assert!(replaced.is_none(), "{delivery_id:?} is in flight twice");
            let result = match failure {
                Some(error) => Err(Arc::new(error)),
                None => Ok(()),
            };
            planned_results.push(PlannedResult {
                id,
                arrives_at,
                responds_at,
                result: PublishResult { delivery_id, result },
            });
        }
        planned_results
    }

    /// Records that `publish_result` is being reported to the engine, and returns its request.
    pub fn report_result(&mut self, publish_result: &PublishResult) -> PublishRequest {
        let DeliveryId(delivery_id) = publish_result.delivery_id;
        let InFlightMessage { request, epoch, .. } =
            self.in_flight.remove(&delivery_id).expect("each request has exactly one result");
        if publish_result.result.is_err() {
            self.epoch += 1;
            self.confirmed_routes.clear();
        } else if epoch == self.epoch && !self.is_route_confirmed(&request.message) {
            self.confirmed_routes.push(request.message.clone());
        }
        request
    }

    /// Whether event `id` has a message whose result has not been reported to the engine.
    pub fn is_in_flight(&self, id: Id) -> bool {
        self.in_flight.values().any(|in_flight| to_id(&in_flight.request.message.event.row) == id)
    }

    pub fn get_in_flight_count(&self) -> usize {
        self.in_flight.len()
    }

    /// Returns the in-flight messages that must arrive before `message` can.
    fn list_ordered_predecessors(
        &self,
        message: &Message,
        pipeline_limit: Option<usize>,
    ) -> impl Iterator<Item = &InFlightMessage> {
        let is_order_guaranteed =
            pipeline_limit.is_some_and(|limit| message.size() <= limit) && self.is_route_confirmed(message);
        self.in_flight.values().filter(move |in_flight| {
            is_order_guaranteed && in_flight.epoch == self.epoch && is_same_route(&in_flight.request.message, message)
        })
    }

    fn is_route_confirmed(&self, message: &Message) -> bool {
        self.confirmed_routes.iter().any(|confirmed| is_same_route(confirmed, message))
    }
}

fn is_same_route(left: &Message, right: &Message) -> bool {
    left.key().is_some() && left.key() == right.key() && left.topic == right.topic
}
