//! Distinguishes a stalled route from an unresponsive broker, and tracks the messages that have timed out.
//!
//! AMQP cannot cancel a publish, so RabbitMQ may still store a message after its request has failed.

use std::hash::Hash;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use lapin::Connection;
use outboxd_core::{Error, KeyHash, Message};
use tokio::time::{Instant, sleep};
use xxhash_rust::xxh3::Xxh3;

use super::batches::{BatchId, Route};
use super::message::OutgoingMessage;
use super::probe::open_and_close_channel;

/// The interval between checks for stalled routes, and the maximum response time of a responsive connection.
pub const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A topic template can produce any number of routes. This exceeds the number that can have a batch in flight.
const MAX_CONFIRMED_ROUTE_COUNT: usize = 1024;
/// The entry of a discarded event is never taken. This exceeds the 49,152 messages that can be in flight.
const MAX_LATE_CONFIRMATION_COUNT: usize = 50_000;

/// Waits for [`CHECK_INTERVAL`], and then probes `connection` if `must_probe` is set. Returns false if the probe fails
/// or is slow. RabbitMQ does not read a publisher's connection during an alarm, so the probe then waits for its end.
pub async fn check_connection(connection: &Connection, must_probe: bool) -> bool {
    sleep(CHECK_INTERVAL).await;
    let started_at = Instant::now();
    !must_probe || (open_and_close_channel(connection).await.is_ok() && started_at.elapsed() < CHECK_INTERVAL)
}

/// The routes whose latest batch had a confirmed message. It outlives a connection, because the node failure that
/// stalls a queue can also close the connection.
#[derive(Default)]
pub struct ConfirmedRoutes {
    routes: Mutex<HashSet<Route>>,
}

impl ConfirmedRoutes {
    /// Records that a batch of `route` has ended, and whether RabbitMQ confirmed any of its messages.
    pub fn record_batch(&self, route: Route, is_confirmed: bool) {
        let mut routes = self.lock();
        if !is_confirmed {
            routes.remove(&route);
        } else if routes.len() < MAX_CONFIRMED_ROUTE_COUNT {
            routes.insert(route);
        }
    }

    /// Whether any confirmed route satisfies `predicate`.
    pub fn has_route(&self, predicate: impl Fn(&Route) -> bool) -> bool {
        self.lock().iter().any(predicate)
    }

    fn lock(&self) -> MutexGuard<'_, HashSet<Route>> {
        self.routes.lock().expect("confirmed routes mutex poisoned")
    }
}

/// Hashes the row id of `message` and everything that is sent for it. `outgoing_message` is `None` if it is unsendable.
pub fn compute_digest(message: &Message, outgoing_message: Option<&OutgoingMessage>) -> u128 {
    let mut hasher = Xxh3::new();
    // lapin's properties do not implement `Hash`.
    (&message.event.row, message.payload(), format!("{outgoing_message:?}")).hash(&mut hasher);
    hasher.digest128()
}

/// The messages that were published, and whose requests have failed with a timeout. A key has at most one, because the
/// sink does not pipeline. Only hashes are kept, because the engine no longer counts a held event's payload.
#[derive(Default)]
pub struct TimedOutMessages {
    /// The key hash and the digest of each message of each batch that has not ended, in publishing order.
    batches: HashMap<BatchId, Vec<(KeyHash, u128)>>,
    /// The keys whose message RabbitMQ may still store. Their requests fail with this error on every route, because an
    /// operator can discard or reroute the held event, and the key's next event could then overtake the message.
    unconfirmed_keys: HashMap<KeyHash, Arc<Error>>,
    /// The digest of each key's message that RabbitMQ has stored, so that its retry need not be published.
    confirmed_digests: HashMap<KeyHash, u128>,
}

impl TimedOutMessages {
    /// Records that the request for the next `message` of the batch `batch_id` has failed with `error`.
    pub fn record_timeout(&mut self, batch_id: BatchId, message: &Message, digest: u128, error: &Arc<Error>) {
        let key_hash = message.event.compute_key_hash();
        self.batches.entry(batch_id).or_default().push((key_hash, digest));
        self.unconfirmed_keys.insert(key_hash, error.clone());
    }

    /// Records that the timed-out batch `batch_id` has ended, with one of `results` for each message.
    pub fn record_late_results(&mut self, batch_id: BatchId, results: &[Result<(), Arc<Error>>]) {
        if self.confirmed_digests.len() + results.len() > MAX_LATE_CONFIRMATION_COUNT {
            // A missing entry causes only a duplicate.
            self.confirmed_digests.clear();
        }
        for ((key_hash, digest), result) in self.batches.remove(&batch_id).into_iter().flatten().zip(results) {
            self.unconfirmed_keys.remove(&key_hash);
            if result.is_ok() {
                self.confirmed_digests.insert(key_hash, digest);
            }
        }
    }

    /// Returns the result of a request for `message`, or `None` if it must be published. `compute_digest` is called
    /// only if the key has a confirmed message.
    pub fn take_result(
        &mut self,
        message: &Message,
        compute_digest: impl FnOnce(&Message) -> u128,
    ) -> Option<Result<(), Arc<Error>>> {
        if self.unconfirmed_keys.is_empty() && self.confirmed_digests.is_empty() {
            return None;
        }
        let key_hash = message.event.compute_key_hash();
        if let Some(error) = self.unconfirmed_keys.get(&key_hash) {
            return Some(Err(error.clone()));
        }
        (self.confirmed_digests.remove(&key_hash)? == compute_digest(message)).then_some(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use outboxd_core::{Event, RowId};

    use super::*;
    use crate::brokers::fixtures::{create_request, route_event};

    const DIGEST: u128 = 7;

    #[test]
    fn key_fails_on_every_route_until_its_batch_ends() {
        let original = create_request(0, "stalled", "a").message;
        let next_message = create_request(1, "healthy", "a").message;
        let error = Arc::new(Error::undelivered("stalled"));
        let mut messages = TimedOutMessages::default();
        messages.record_timeout(0, &original, DIGEST, &error);
        assert_eq!(messages.take_result(&next_message, |_| 0), Some(Err(error.clone())));
        assert_eq!(messages.take_result(&create_request(2, "healthy", "b").message, |_| 0), None);
        messages.record_late_results(0, &[Err(error)]);
        assert_eq!(messages.take_result(&original, |_| DIGEST), None);
    }

    fn record_late_confirmation(messages: &mut TimedOutMessages, message: &Message) {
        messages.record_timeout(0, message, DIGEST, &Arc::new(Error::undelivered("stalled")));
        messages.record_late_results(0, &[Ok(())]);
    }

    #[test]
    fn late_confirmation_applies_only_to_the_next_request_and_only_if_its_digest_is_the_same() {
        let message = create_request(0, "stalled", "a").message;
        for (digest, expected_result) in [(DIGEST, Some(Ok(()))), (DIGEST + 1, None)] {
            let mut messages = TimedOutMessages::default();
            record_late_confirmation(&mut messages, &message);
            assert_eq!(messages.take_result(&message, |_| digest), expected_result);
            assert_eq!(messages.take_result(&message, |_| DIGEST), None);
        }
    }

    #[test]
    fn late_confirmations_are_bounded() {
        let confirmed_digests = (0..MAX_LATE_CONFIRMATION_COUNT).map(|index| (KeyHash(index as i64), DIGEST)).collect();
        let mut messages = TimedOutMessages { confirmed_digests, ..TimedOutMessages::default() };
        record_late_confirmation(&mut messages, &create_request(0, "stalled", "a").message);
        assert_eq!(messages.confirmed_digests.len(), 1);
    }

    #[test]
    fn digest_covers_the_row_id_topic_payload_and_headers() {
        let hash_event = |topic, event| {
            let message = route_event(topic, event);
            let outgoing_message = OutgoingMessage::from_message(&message, &"amq.topic".parse().unwrap(), usize::MAX);
            compute_digest(&message, Some(&outgoing_message.unwrap()))
        };
        let digests = [
            hash_event("a", Event::default()),
            hash_event("b", Event::default()),
            hash_event("a", Event { row: RowId::Int(99), ..Event::default() }),
            hash_event("a", Event { payload: Some(vec![1]), ..Event::default() }),
            hash_event("a", Event { headers: Some(r#"{"name": "1"}"#.into()), ..Event::default() }),
            hash_event("a", Event { headers: Some(r#"{"name": "2"}"#.into()), ..Event::default() }),
        ];
        assert_eq!(digests[0], hash_event("a", Event::default()));
        assert_eq!(HashSet::from_iter(digests).len(), digests.len());
    }

    #[test]
    fn confirmed_routes_are_bounded_and_exclude_a_route_whose_latest_batch_failed() {
        let create_route = |index: usize| Route { exchange: "amq.topic".into(), routing_key: index.to_string().into() };
        let routes = ConfirmedRoutes::default();
        for index in 0..=MAX_CONFIRMED_ROUTE_COUNT {
            routes.record_batch(create_route(index), true);
        }
        assert_eq!(routes.lock().len(), MAX_CONFIRMED_ROUTE_COUNT);
        routes.record_batch(create_route(0), false);
        assert!(!routes.has_route(|route| *route == create_route(0)));
    }
}
