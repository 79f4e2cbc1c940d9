//! Groups messages into batches and limits the batches in flight, so that a queue that never confirms, such as a quorum
//! queue without a majority, delays no other route.
//!
//! Each batch has one route, and a channel to itself. Routes cannot share a channel, because RabbitMQ blocks a channel
//! on its first publish to a quorum queue until that queue responds. A healthy message behind that publish could
//! not be resent on another channel either, because the original could then follow a later event of its key.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use lapin::types::ShortString;
use outboxd_core::{DeliveryId, Error, PublishRequest};

use super::message::OutgoingMessage;
use super::stalls::{CHECK_INTERVAL, ConfirmedRoutes};

/// RabbitMQ stops reading the whole connection once one channel has used up its credit, and it withholds credit from a
/// channel with 32 unconfirmed messages for a quorum queue. By default a channel starts with credit for 400 messages
/// and gets more after each 200, so an idle channel has credit for more than 200.
const MAX_BATCH_SIZE: usize = 192;
/// A message above the broker's size limit closes the channel, so a large message gets its own batch.
const MAX_BATCH_BYTES: usize = 1 << 20;
/// With several batches of a route in flight, some are sent while the broker syncs others.
const MAX_BATCHES_PER_ROUTE: usize = 16;
/// The connection is probed only after a route has waited for this many checks, so normal publishing causes no probe.
const CHECKS_BEFORE_PROBE: u32 = 2;

/// Identifies a batch within one connection.
pub type BatchId = u64;

/// An exchange and a routing key.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Route {
    /// The name of the exchange.
    pub exchange: ShortString,
    /// The topic of the messages.
    pub routing_key: Arc<str>,
}

/// Messages that are published together on one channel.
pub struct Batch {
    /// The argument for [`BatchScheduler::finish_batch`].
    pub id: BatchId,
    /// The route of all the messages.
    pub route: Route,
    /// The requests, in publishing order.
    pub requests: Arc<[PublishRequest]>,
    /// The converted message of each request.
    pub outgoing_messages: Vec<OutgoingMessage>,
}

/// A route that has timed out. The caller must fail all these requests with `error`.
pub struct Stall {
    /// The error of the route's requests, until its last batch ends.
    pub error: Arc<Error>,
    /// The requests of each batch in flight.
    pub in_flight_batches: Vec<(BatchId, Arc<[PublishRequest]>)>,
    /// The requests that were not published.
    pub queued_ids: Vec<DeliveryId>,
}

/// The messages that wait for a channel. The engine's in-memory limit bounds their number.
pub struct BatchScheduler {
    max_channel_count: usize,
    /// A route is stalled if none of its batches ends during this many consecutive checks of a responsive connection.
    checks_before_stall: u32,
    in_flight_batch_count: usize,
    next_batch_id: BatchId,
    /// The routes that have a queued message or a batch in flight.
    routes: HashMap<Route, RouteState>,
    /// The routes that have a queued message, in round-robin order.
    waiting_routes: VecDeque<Route>,
}

#[derive(Default)]
struct RouteState {
    queued: VecDeque<(PublishRequest, OutgoingMessage)>,
    /// A batch that has timed out has no requests here, so that their payloads are freed.
    in_flight_batches: Vec<(BatchId, Arc<[PublishRequest]>)>,
    /// The consecutive successful checks during which a batch was in flight and none ended.
    check_count: u32,
    /// Set from the route's timeout until its last batch ends. No request is queued or published in that time.
    stall_error: Option<Arc<Error>>,
}

impl BatchScheduler {
    /// Creates a scheduler that has up to `max_channel_count` batches in flight, and whose routes stall after
    /// `route_timeout`.
    pub fn new(max_channel_count: usize, route_timeout: Duration) -> Self {
        Self {
            max_channel_count,
            checks_before_stall: route_timeout.div_duration_f64(CHECK_INTERVAL) as u32,
            in_flight_batch_count: 0,
            next_batch_id: 0,
            routes: HashMap::default(),
            waiting_routes: VecDeque::new(),
        }
    }

    /// Appends `request` to the queue of its route. Fails if the route is stalled.
    pub fn push_request(
        &mut self,
        request: PublishRequest,
        outgoing_message: OutgoingMessage,
    ) -> Result<(), Arc<Error>> {
        let route = Route { exchange: outgoing_message.exchange.clone(), routing_key: request.message.topic.clone() };
        let entry = self.routes.entry(route);
        if let Entry::Occupied(occupied) = &entry
            && let Some(error) = &occupied.get().stall_error
        {
            return Err(error.clone());
        }
        if !matches!(&entry, Entry::Occupied(occupied) if !occupied.get().queued.is_empty()) {
            self.waiting_routes.push_back(entry.key().clone());
        }
        entry.or_default().queued.push_back((request, outgoing_message));
        Ok(())
    }

    /// Returns a batch that may be published now, and counts it as in flight until [`Self::finish_batch`].
    pub fn take_batch(&mut self) -> Option<Batch> {
        if self.in_flight_batch_count >= self.max_channel_count {
            return None;
        }
        // Half of the channels are reserved for routes with no batch in flight, so a stalled route takes at most one.
        let has_spare_channels = self.in_flight_batch_count < self.max_channel_count / 2;
        let max_batch_count = if has_spare_channels { MAX_BATCHES_PER_ROUTE } else { 1 };
        let index = self
            .waiting_routes
            .iter()
            .position(|route| self.routes[route].in_flight_batches.len() < max_batch_count)?;
        let route = self.waiting_routes.remove(index)?;
        let state = self.routes.get_mut(&route).expect("a waiting route has a state");
        let batch_size = state.compute_batch_size();
        let (requests, outgoing_messages): (Vec<_>, Vec<_>) = state.queued.drain(..batch_size).unzip();
        let requests = Arc::<[PublishRequest]>::from(requests);
        let id = self.next_batch_id;
        self.next_batch_id += 1;
        state.in_flight_batches.push((id, requests.clone()));
        self.in_flight_batch_count += 1;
        if !state.queued.is_empty() {
            self.waiting_routes.push_back(route.clone());
        }
        Some(Batch { id, route, requests, outgoing_messages })
    }

    /// Records that the batch `batch_id` of `route` has ended. Returns its requests, or `None` if it had timed out, in
    /// which case they already have a result, and their delivery ids may have been reused.
    pub fn finish_batch(&mut self, route: &Route, batch_id: BatchId) -> Option<Arc<[PublishRequest]>> {
        let state = self.routes.get_mut(route).expect("a route with a batch in flight has a state");
        let index = state.in_flight_batches.iter().position(|(id, _)| *id == batch_id).expect("a batch ends once");
        let (_, requests) = state.in_flight_batches.remove(index);
        let has_timed_out = state.stall_error.is_some();
        state.check_count = 0;
        self.in_flight_batch_count -= 1;
        if state.in_flight_batches.is_empty() && state.queued.is_empty() {
            self.routes.remove(route);
        }
        (!has_timed_out).then_some(requests)
    }

    /// Records one check of the connection, and returns the routes that have now timed out. None times out while all
    /// of `confirmed_routes` are waiting, because that is an outage, which must hold no event.
    pub fn record_check(&mut self, is_responsive: bool, confirmed_routes: &ConfirmedRoutes) -> Vec<Stall> {
        for state in self.routes.values_mut() {
            let is_counted = is_responsive && !state.in_flight_batches.is_empty() && state.stall_error.is_none();
            state.check_count = if is_counted { state.check_count + 1 } else { 0 };
        }
        let mut stalls = Vec::new();
        if !confirmed_routes.has_route(|route| !self.routes.get(route).is_some_and(RouteState::is_waiting)) {
            return stalls;
        }
        for (route, state) in &mut self.routes {
            if state.check_count >= self.checks_before_stall {
                self.waiting_routes.retain(|waiting_route| waiting_route != route);
                stalls.push(state.mark_stalled(route, CHECK_INTERVAL * self.checks_before_stall));
            }
        }
        stalls
    }

    /// Whether the next check must probe the connection.
    pub fn requires_probe(&self) -> bool {
        self.routes.values().any(|state| state.check_count >= CHECKS_BEFORE_PROBE)
    }
}

impl RouteState {
    /// Whether the route is stalled, has no channel, or has ended no batch between the last two checks.
    fn is_waiting(&self) -> bool {
        self.stall_error.is_some() || self.in_flight_batches.is_empty() || self.check_count > 1
    }

    fn mark_stalled(&mut self, route: &Route, timeout: Duration) -> Stall {
        let message = format!(
            "a queue for {:?} on exchange {:?} has confirmed nothing for {} s; it may have lost its majority (see \
             `rabbitmq-queues quorum_status`)",
            route.routing_key,
            route.exchange.as_str(),
            timeout.as_secs()
        );
        let error = Arc::new(Error::undelivered(message).with_code("route_stalled"));
        self.stall_error = Some(error.clone());
        let queued_ids = self.queued.drain(..).map(|(request, _)| request.delivery_id).collect();
        let in_flight_batches =
            self.in_flight_batches.iter_mut().map(|(id, requests)| (*id, std::mem::take(requests))).collect();
        Stall { error, in_flight_batches, queued_ids }
    }

    /// Returns how many messages from the front of `queued` form the next batch, which is at least 1.
    fn compute_batch_size(&self) -> usize {
        let mut batch_size = 0;
        let mut batch_bytes = 0;
        for (request, _) in self.queued.iter().take(MAX_BATCH_SIZE) {
            batch_bytes += request.message.size();
            if request.requires_own_batch || batch_bytes > MAX_BATCH_BYTES {
                break;
            }
            batch_size += 1;
        }
        batch_size.max(1)
    }
}

#[cfg(test)]
mod tests {
    use outboxd_core::Event;

    use super::*;
    use crate::brokers::fixtures::{create_request, list_delivery_ids, route_event};

    const CHECKS_BEFORE_STALL: u32 = 10;

    fn create_scheduler(max_channel_count: usize) -> BatchScheduler {
        BatchScheduler::new(max_channel_count, CHECK_INTERVAL * CHECKS_BEFORE_STALL)
    }

    fn push_requests(scheduler: &mut BatchScheduler, requests: impl IntoIterator<Item = PublishRequest>) {
        let exchange = "amq.topic".parse().unwrap();
        for request in requests {
            let outgoing_message = OutgoingMessage::from_message(&request.message, &exchange, usize::MAX).unwrap();
            scheduler.push_request(request, outgoing_message).unwrap();
        }
    }

    fn take_all_batches(scheduler: &mut BatchScheduler) -> Vec<Vec<usize>> {
        std::iter::from_fn(|| scheduler.take_batch()).map(|batch| list_delivery_ids(&batch.requests)).collect()
    }

    #[test]
    fn routes_never_share_a_batch() {
        let mut scheduler = create_scheduler(8);
        push_requests(&mut scheduler, (0..5).map(|index| create_request(index, ["a", "b"][index % 2], "k")));
        assert_eq!(take_all_batches(&mut scheduler), [vec![0, 2, 4], vec![1, 3]]);
    }

    #[test]
    fn stalled_route_has_at_most_16_batches_of_192_messages_in_flight() {
        let mut scheduler = create_scheduler(256);
        push_requests(&mut scheduler, (0..4000).map(|index| create_request(index, "stalled", "k")));
        let batch_sizes: Vec<usize> = take_all_batches(&mut scheduler).iter().map(Vec::len).collect();
        assert_eq!(batch_sizes, [192; 16]);
        push_requests(&mut scheduler, [create_request(4000, "healthy", "k")]);
        assert_eq!(take_all_batches(&mut scheduler), [[4000]]);
    }

    #[test]
    fn half_of_the_channels_are_reserved_for_routes_with_no_batch_in_flight() {
        let mut scheduler = create_scheduler(4);
        push_requests(&mut scheduler, (0..1000).map(|index| create_request(index, "stalled", "k")));
        assert_eq!(take_all_batches(&mut scheduler).len(), 2);
        push_requests(
            &mut scheduler,
            [(1000, "a"), (1001, "b"), (1002, "c")].map(|(index, topic)| create_request(index, topic, "k")),
        );
        let first_batch = scheduler.take_batch().unwrap();
        assert_eq!(take_all_batches(&mut scheduler), [[1001]]);
        assert!(scheduler.finish_batch(&first_batch.route, first_batch.id).is_some());
        assert!(!scheduler.routes.contains_key(&first_batch.route));
        assert_eq!(take_all_batches(&mut scheduler), [[1002]]);
    }

    fn create_confirmed_routes(topics: &[&str]) -> ConfirmedRoutes {
        let routes = ConfirmedRoutes::default();
        for topic in topics {
            routes.record_batch(Route { exchange: "amq.topic".into(), routing_key: (*topic).into() }, true);
        }
        routes
    }

    fn record_checks(scheduler: &mut BatchScheduler, check_count: u32) -> Vec<Stall> {
        let confirmed_routes = create_confirmed_routes(&["healthy"]);
        (0..check_count).flat_map(|_| scheduler.record_check(true, &confirmed_routes)).collect()
    }

    #[test]
    fn no_route_times_out_until_a_confirmed_route_stops_waiting() {
        let mut scheduler = create_scheduler(8);
        push_requests(&mut scheduler, [create_request(0, "healthy", "a"), create_request(1, "stalled", "b")]);
        let batches: Vec<Batch> = std::iter::from_fn(|| scheduler.take_batch()).collect();
        assert!(record_checks(&mut scheduler, 3 * CHECKS_BEFORE_STALL).is_empty());
        assert!(scheduler.finish_batch(&batches[0].route, batches[0].id).is_some());
        // A busy route has a batch in flight at every check.
        push_requests(&mut scheduler, [create_request(0, "healthy", "a")]);
        assert_eq!(take_all_batches(&mut scheduler), [[0]]);
        assert_eq!(record_checks(&mut scheduler, 1).len(), 1);
        assert_eq!(Arc::strong_count(&batches[1].requests), 1, "the scheduler retains timed-out requests");
    }

    #[test]
    fn stalled_route_fails_each_request_once_and_accepts_none_until_its_last_batch_ends() {
        let mut scheduler = create_scheduler(4);
        push_requests(&mut scheduler, (0..400).map(|index| create_request(index, "stalled", "k")));
        let batches: Vec<Batch> = std::iter::from_fn(|| scheduler.take_batch()).collect();
        let stalls = record_checks(&mut scheduler, 3 * CHECKS_BEFORE_STALL);
        assert_eq!(stalls.len(), 1);
        assert_eq!((stalls[0].in_flight_batches.len(), stalls[0].queued_ids.len()), (2, 16));
        for batch in batches {
            let request = create_request(0, "stalled", "k");
            let exchange = "amq.topic".parse().unwrap();
            let outgoing_message = OutgoingMessage::from_message(&request.message, &exchange, usize::MAX).unwrap();
            assert_eq!(scheduler.push_request(request, outgoing_message).unwrap_err().code(), "route_stalled");
            assert!(scheduler.take_batch().is_none());
            assert!(scheduler.finish_batch(&batch.route, batch.id).is_none());
        }
        push_requests(&mut scheduler, [create_request(0, "stalled", "k")]);
        assert_eq!(take_all_batches(&mut scheduler), [[0]]);
    }

    #[test]
    fn route_does_not_time_out_after_a_failed_check_or_a_finished_batch_or_if_it_is_the_only_one() {
        let mut scheduler = create_scheduler(8);
        push_requests(&mut scheduler, (0..200).map(|index| create_request(index, "slow", "k")));
        let batches: Vec<Batch> = std::iter::from_fn(|| scheduler.take_batch()).collect();
        assert!(record_checks(&mut scheduler, CHECKS_BEFORE_STALL - 1).is_empty());
        assert!(scheduler.record_check(false, &create_confirmed_routes(&["healthy"])).is_empty());
        assert!(record_checks(&mut scheduler, CHECKS_BEFORE_STALL - 1).is_empty());
        assert!(scheduler.finish_batch(&batches[0].route, batches[0].id).is_some());
        assert!(record_checks(&mut scheduler, CHECKS_BEFORE_STALL - 1).is_empty());
        assert!(scheduler.record_check(true, &create_confirmed_routes(&["slow"])).is_empty());
        assert_eq!(record_checks(&mut scheduler, 1).len(), 1);
    }

    #[test]
    fn large_or_previously_rejected_message_gets_its_own_batch() {
        let mut scheduler = create_scheduler(256);
        let mut requests: Vec<_> = (0..6).map(|index| create_request(index, "orders", "k")).collect();
        requests[2].requires_own_batch = true;
        let large_event = Event { payload: Some(vec![0; MAX_BATCH_BYTES]), ..Event::default() };
        requests[4].message = Arc::new(route_event("orders", large_event));
        push_requests(&mut scheduler, requests);
        assert_eq!(take_all_batches(&mut scheduler), [vec![0, 1], vec![2], vec![3], vec![4], vec![5]]);
    }
}
