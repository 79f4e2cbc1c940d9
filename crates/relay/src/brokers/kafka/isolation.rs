//! Finds the messages on which Kafka closes the connection, as it does above `socket.request.max.bytes`.
//!
//! Clients cannot read that limit. Each time a producer keeps being disconnected, the assumed limit is lowered: batches
//! stay below it, and each larger message is sent with no other in flight, on a separate connection.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use outboxd_core::{DeliveryId, PublishRequest, PublishResult};

/// Factor by which each series of disconnects lowers the assumed limit.
const LIMIT_DIVISOR: usize = 4;
/// Lowest assumed limit. Every message is larger, so at this limit all are isolated.
const MIN_LIMIT_BYTES: usize = 200;
/// Time without disconnects after which the limit is removed, since a network failure may have caused them.
const LIMIT_LIFETIME: Duration = Duration::from_secs(300);

/// The assumed limit, and the messages above it.
#[derive(Default)]
pub struct IsolationQueue {
    limit: Option<RequestLimit>,
    queued: VecDeque<PublishRequest>,
    /// The delivery id and the size in bytes of the message that is in flight.
    in_flight: Option<(DeliveryId, usize)>,
}

struct RequestLimit {
    bytes: usize,
    last_disconnect_at: Instant,
}

impl IsolationQueue {
    /// Returns the largest size that may share a connection with other messages.
    pub fn get_limit_bytes(&self) -> usize {
        self.limit.as_ref().map_or(usize::MAX, |limit| limit.bytes)
    }

    /// Lowers the limit after disconnects of a producer whose batches had up to `batch_bytes`.
    pub fn lower_limit(&mut self, batch_bytes: usize) {
        let bytes = (batch_bytes.min(self.get_limit_bytes()) / LIMIT_DIVISOR).max(MIN_LIMIT_BYTES);
        self.limit = Some(RequestLimit { bytes, last_disconnect_at: Instant::now() });
    }

    /// Keeps the limit for another `LIMIT_LIFETIME`, because an isolated message has caused disconnects.
    pub fn extend_limit(&mut self) {
        if let Some(limit) = &mut self.limit {
            limit.last_disconnect_at = Instant::now();
        }
    }

    /// Removes the limit if its lifetime has ended, and returns whether it did.
    pub fn remove_expired_limit(&mut self) -> bool {
        let is_idle = self.in_flight.is_none() && self.queued.is_empty();
        self.limit.take_if(|limit| is_idle && limit.last_disconnect_at.elapsed() > LIMIT_LIFETIME).is_some()
    }

    /// Whether `request` must go through this queue.
    pub fn is_above_limit(&self, request: &PublishRequest) -> bool {
        self.limit.as_ref().is_some_and(|limit| request.message.size() > limit.bytes)
    }

    /// Queues `request` to be sent with no other message in flight.
    pub fn push_request(&mut self, request: PublishRequest) {
        self.queued.push_back(request);
    }

    /// Returns the request to send now, if none is in flight.
    pub fn take_next_request(&mut self) -> Option<PublishRequest> {
        if self.in_flight.is_some() {
            return None;
        }
        let request = self.queued.pop_front()?;
        self.in_flight = Some((request.delivery_id, request.message.size()));
        Some(request)
    }

    /// Returns the size of the message that is in flight.
    pub fn get_in_flight_bytes(&self) -> Option<usize> {
        self.in_flight.map(|(_, bytes)| bytes)
    }

    /// Allows the next request to be sent if `results` includes the one in flight.
    pub fn record_results(&mut self, results: &[PublishResult]) {
        self.in_flight.take_if(|(delivery_id, _)| results.iter().any(|result| result.delivery_id == *delivery_id));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::brokers::fixtures::create_request;

    #[test]
    fn limit_is_divided_by_four_down_to_200_bytes() {
        let mut queue = IsolationQueue::default();
        for expected_bytes in [2000, 500, 200, 200] {
            queue.lower_limit(8000);
            assert_eq!(queue.get_limit_bytes(), expected_bytes);
        }
        assert!(queue.is_above_limit(&create_request(0, "orders", "a")));
    }

    #[test]
    fn next_request_waits_for_the_result_of_the_one_in_flight() {
        let mut queue = IsolationQueue::default();
        queue.push_request(create_request(0, "orders", "a"));
        queue.push_request(create_request(1, "orders", "b"));
        assert_eq!(queue.take_next_request().unwrap().delivery_id, DeliveryId(0));
        queue.record_results(&[PublishResult { delivery_id: DeliveryId(7), result: Ok(()) }]);
        assert!(queue.take_next_request().is_none());
        queue.record_results(&[PublishResult { delivery_id: DeliveryId(0), result: Ok(()) }]);
        assert_eq!(queue.take_next_request().unwrap().delivery_id, DeliveryId(1));
    }
}
