//! The queue between the engine, which adds publish requests and collects their results, and the task that sends them
//! to the broker.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use foldhash::HashSet;
use outboxd_core::engine::EventVolume;
use outboxd_core::{DeliveryId, Error, Message, PublishRequest, PublishResult};
use tokio::sync::Notify;

use super::disconnects::DisconnectCounts;
use super::failed_keys::FailedKeys;
use super::reject_event;

/// The queued requests, the in-flight requests and the uncollected results of one sink.
#[derive(Default)]
pub struct PublishQueue {
    state: Mutex<QueueState>,
    requests_available: Notify,
    results_available: Notify,
}

impl PublishQueue {
    /// Appends `requests` to the queue.
    pub(super) fn enqueue(&self, requests: Vec<PublishRequest>) {
        self.lock().queued.extend(requests);
        self.requests_available.notify_one();
    }

    /// Waits for requests that may share a batch, and marks up to `max_volume` of them as in flight. It is cancellation
    /// safe.
    pub async fn take_batch(&self, max_volume: EventVolume) -> Vec<PublishRequest> {
        loop {
            let batch = self.try_take_batch(max_volume);
            if !batch.is_empty() {
                return batch;
            }
            self.requests_available.notified().await;
        }
    }

    /// Waits for one request, and marks it as in flight.
    pub async fn take_one(&self) -> PublishRequest {
        self.take_batch(EventVolume::default()).await.remove(0)
    }

    /// Records that the publisher has taken `requests` but buffers them, so they cannot have caused a disconnect.
    pub fn mark_unsent(&self, requests: &[PublishRequest]) {
        self.lock().unsent_ids.extend(requests.iter().map(|request| request.delivery_id.0));
    }

    /// Reverts [`Self::mark_unsent`], before the publisher writes `requests` to the connection.
    pub fn mark_sent(&self, requests: &[PublishRequest]) {
        let mut state = self.lock();
        for request in requests {
            state.unsent_ids.remove(&request.delivery_id.0);
        }
    }

    /// Records the `result` of an in-flight request.
    pub fn report_result(&self, delivery_id: DeliveryId, result: Result<(), Arc<Error>>) {
        self.report_results([delivery_id], &result);
    }

    /// Records the same `result` for several in-flight requests.
    pub fn report_results(&self, delivery_ids: impl IntoIterator<Item = DeliveryId>, result: &Result<(), Arc<Error>>) {
        let mut state = self.lock();
        for delivery_id in delivery_ids {
            let message = state.record_result(delivery_id, result);
            state.disconnects.record_response(&message);
        }
        self.notify_completion(&state);
    }

    fn notify_completion(&self, state: &QueueState) {
        if state.in_flight_count == 0 && !state.queued.is_empty() {
            self.requests_available.notify_one();
        }
        self.results_available.notify_one();
    }

    /// Fails every in-flight request with `error`.
    pub fn fail_in_flight(&self, error: Error) {
        let mut state = self.lock();
        let result = Err(Arc::new(error));
        for (delivery_id, _) in state.list_in_flight() {
            state.record_result(delivery_id, &result);
        }
        self.notify_completion(&state);
    }

    /// Fails the in-flight requests of a closed connection with `error`. Rejects a message that keeps causing
    /// disconnects.
    pub fn fail_disconnected(&self, error: &Error) {
        let mut state = self.lock();
        // The broker has reported why it withheld its responses, so no message caused the disconnect.
        let has_other_cause = state.last_error.is_some();
        let was_isolated = state.is_isolated_in_flight && !has_other_cause && state.unsent_ids.is_empty();
        state.has_isolated_disconnect = was_isolated;
        let disconnect_error = Arc::new(error.clone());
        for (delivery_id, message) in state.list_in_flight() {
            let was_sent = !state.unsent_ids.contains(&delivery_id.0);
            let must_reject = was_sent && !has_other_cause && state.disconnects.record_disconnect(&message);
            let request_error = if must_reject && was_isolated {
                Arc::new(reject_event(format!(
                    "the event is undeliverable, because the connection closes each time it is sent, even with no \
                     other event in flight: {error}"
                )))
            } else {
                disconnect_error.clone()
            };
            state.record_result(delivery_id, &Err(request_error));
        }
        self.notify_completion(&state);
    }

    /// Returns whether a connection has closed on an isolated message since the last call.
    pub(super) fn take_isolated_disconnect(&self) -> bool {
        std::mem::take(&mut self.lock().has_isolated_disconnect)
    }

    /// Fails every request that is not yet in flight with `error`.
    pub fn fail_queued(&self, error: &Arc<Error>) {
        let QueueState { queued, results, failed_keys, .. } = &mut *self.lock();
        for PublishRequest { delivery_id, message, .. } in queued.drain(..) {
            failed_keys.record_failure(&message, error);
            results.push(PublishResult { delivery_id, result: Err(error.clone()) });
        }
        self.results_available.notify_one();
    }

    /// Waits for at least one result, and returns all that are available. It is cancellation safe.
    pub(super) async fn wait_for_results(&self) -> Vec<PublishResult> {
        loop {
            let results = self.drain_results();
            if !results.is_empty() {
                return results;
            }
            self.results_available.notified().await;
        }
    }

    /// Sets or clears the reason why the broker is not confirming messages.
    pub fn set_last_error(&self, last_error: Option<String>) {
        self.lock().last_error = last_error;
    }

    /// Returns the reason why the broker is not confirming messages, if it is known.
    pub(super) fn get_last_error(&self) -> Option<String> {
        self.lock().last_error.clone()
    }

    /// Sets the value of [`outboxd_core::Sink::get_pipeline_limit`]. With `Some`, the caller guarantees that when a
    /// request fails, its in-flight successors fail too.
    pub fn set_pipeline_limit(&self, limit: Option<usize>) {
        self.lock().pipeline_limit = limit;
    }

    /// For a publisher that can give the guarantee of [`Self::set_pipeline_limit`] only within one batch. A request
    /// then stays queued while its predecessor could be in flight in another batch.
    pub fn require_predecessor_in_batch(&self) {
        self.lock().requires_predecessor_in_batch = true;
    }

    /// Returns the current pipeline limit, which is initially `None`.
    pub(super) fn get_pipeline_limit(&self) -> Option<usize> {
        self.lock().pipeline_limit
    }

    /// Takes the next batch, which is empty if no request can be sent now.
    fn try_take_batch(&self, max_volume: EventVolume) -> Vec<PublishRequest> {
        let mut state = self.lock();
        let mut batch = Vec::<PublishRequest>::new();
        let mut batch_bytes = 0;
        if !state.failed_keys.is_empty() || state.is_isolated_in_flight {
            return batch;
        }
        let state = &mut *state;
        let allows_any_predecessor = !state.requires_predecessor_in_batch || state.in_flight_count == 0;
        batch.reserve(max_volume.event_count.min(state.queued.len()));
        while let Some(request) = state.queued.pop_front_if(|next| {
            if state.is_isolated_in_flight {
                return false;
            }
            if state.disconnects.is_isolated(&next.message) {
                state.is_isolated_in_flight = batch.is_empty() && state.in_flight_count == 0;
                return state.is_isolated_in_flight;
            }
            batch_bytes += next.message.size();
            let fits_in_batch = batch.len() < max_volume.event_count && batch_bytes <= max_volume.byte_count;
            let is_last_in_batch =
                |predecessor| batch.last().is_some_and(|last| Arc::ptr_eq(&last.message, predecessor));
            let preserves_order = allows_any_predecessor || next.predecessor.as_ref().is_none_or(is_last_in_batch);
            preserves_order
                && batch
                    .first()
                    .is_none_or(|first| fits_in_batch && !first.requires_own_batch && !next.requires_own_batch)
        }) {
            let slot_count = state.in_flight.len().max(request.delivery_id.0 + 1);
            state.in_flight.resize(slot_count, None);
            state.in_flight[request.delivery_id.0] = Some(request.message.clone());
            batch.push(request);
        }
        state.in_flight_count += batch.len();
        if !batch.is_empty() && !state.queued.is_empty() {
            self.requests_available.notify_one();
        }
        batch
    }

    /// Drains the results. Also fails each queued request that is pipelined behind a failed one. That must happen
    /// here, because the engine can enqueue more successors until it receives the failure.
    fn drain_results(&self) -> Vec<PublishResult> {
        let QueueState { queued, results, failed_keys, .. } = &mut *self.lock();
        if !failed_keys.is_empty() {
            queued.retain(|request| {
                let Some(error) = failed_keys.find_predecessor_error(request).cloned() else { return true };
                // An operator may have changed the key of a held event, and its successor looks up the new key.
                failed_keys.record_failure(&request.message, &error);
                results.push(PublishResult { delivery_id: request.delivery_id, result: Err(error) });
                false
            });
            failed_keys.clear();
            self.requests_available.notify_one();
        }
        std::mem::take(results)
    }

    fn lock(&self) -> MutexGuard<'_, QueueState> {
        self.state.lock().expect("publish queue mutex poisoned")
    }
}

#[derive(Default)]
struct QueueState {
    queued: VecDeque<PublishRequest>,
    /// The message of each in-flight request, indexed by delivery id.
    in_flight: Vec<Option<Arc<Message>>>,
    in_flight_count: usize,
    /// The delivery ids of the in-flight requests that the publisher still buffers.
    unsent_ids: HashSet<usize>,
    results: Vec<PublishResult>,
    /// The keys with a failure that the engine has not collected yet. No batch is taken while there are any.
    failed_keys: FailedKeys,
    last_error: Option<String>,
    pipeline_limit: Option<usize>,
    requires_predecessor_in_batch: bool,
    disconnects: DisconnectCounts,
    /// The only in-flight message is an isolated one, so no other request is taken.
    is_isolated_in_flight: bool,
    has_isolated_disconnect: bool,
}

impl QueueState {
    fn list_in_flight(&self) -> Vec<(DeliveryId, Arc<Message>)> {
        let slots = self.in_flight.iter().enumerate();
        slots.filter_map(|(index, message)| Some((DeliveryId(index), message.clone()?))).collect()
    }

    /// Ends the in-flight request `delivery_id` with `result`, and returns its message.
    fn record_result(&mut self, delivery_id: DeliveryId, result: &Result<(), Arc<Error>>) -> Arc<Message> {
        let message =
            self.in_flight[delivery_id.0].take().expect("each delivery id gets one result, while it is in flight");
        self.in_flight_count -= 1;
        self.unsent_ids.remove(&delivery_id.0);
        self.is_isolated_in_flight = false;
        if let Err(error) = result {
            self.failed_keys.record_failure(&message, error);
        }
        self.results.push(PublishResult { delivery_id, result: result.clone() });
        message
    }
}

#[cfg(test)]
mod tests {
    use outboxd_core::{ErrorKind, RejectionScope};

    use super::*;
    use crate::brokers::fixtures::{create_request, create_successor, list_delivery_ids};

    fn take_delivery_ids(queue: &PublishQueue, event_count: usize) -> Vec<usize> {
        list_delivery_ids(&queue.try_take_batch(EventVolume { event_count, byte_count: usize::MAX }))
    }

    fn drain_error_kinds(queue: &PublishQueue) -> Vec<(usize, Option<ErrorKind>)> {
        let summarize = |PublishResult { delivery_id, result }| (delivery_id.0, result.err().map(|error| error.kind()));
        queue.drain_results().into_iter().map(summarize).collect()
    }

    #[test]
    fn batch_ends_at_the_count_limit_and_around_a_request_that_requires_its_own() {
        let queue = PublishQueue::default();
        let mut requests: Vec<_> = (0..5).map(|index| create_request(index, "orders", "a")).collect();
        requests[3].requires_own_batch = true;
        queue.enqueue(requests);
        for expected_ids in [vec![0, 1], vec![2], vec![3], vec![4]] {
            assert_eq!(take_delivery_ids(&queue, 2), expected_ids);
        }
    }

    #[test]
    fn successor_that_is_enqueued_after_a_failure_fails_without_being_sent() {
        let queue = PublishQueue::default();
        let first = create_request(0, "orders", "a");
        let successor = create_successor(1, &first);
        queue.enqueue(vec![first]);
        assert_eq!(take_delivery_ids(&queue, 9), [0]);
        queue.report_result(DeliveryId(0), Err(Arc::new(Error::timeout("no response"))));
        queue.enqueue(vec![successor, create_request(2, "orders", "b")]);
        assert!(take_delivery_ids(&queue, 9).is_empty());
        assert_eq!(drain_error_kinds(&queue), [(0, Some(ErrorKind::Timeout)), (1, Some(ErrorKind::Timeout))]);
        assert_eq!(take_delivery_ids(&queue, 9), [2]);
    }

    #[test]
    fn failure_of_a_queued_request_reaches_successors_whose_key_was_changed() {
        let queue = PublishQueue::default();
        let first = create_request(0, "orders", "a");
        let second =
            PublishRequest { predecessor: Some(first.message.clone()), ..create_request(1, "orders", "changed") };
        let third = create_successor(2, &second);
        queue.enqueue(vec![first]);
        queue.fail_queued(&Arc::new(Error::timeout("cannot connect")));
        queue.enqueue(vec![second, third]);
        assert!(take_delivery_ids(&queue, 9).is_empty());
        assert_eq!(drain_error_kinds(&queue), [0, 1, 2].map(|delivery_id| (delivery_id, Some(ErrorKind::Timeout))));
    }

    #[test]
    fn successor_waits_while_its_predecessor_is_in_another_batch() {
        let queue = PublishQueue::default();
        queue.require_predecessor_in_batch();
        let first = create_request(0, "orders", "a");
        let successor = create_successor(1, &first);
        queue.enqueue(vec![first, successor]);
        assert_eq!(take_delivery_ids(&queue, 1), [0]);
        assert!(take_delivery_ids(&queue, 1).is_empty());
        queue.report_result(DeliveryId(0), Ok(()));
        assert_eq!(take_delivery_ids(&queue, 1), [1]);
    }

    #[test]
    fn unsent_request_counts_no_disconnect() {
        let queue = PublishQueue::default();
        let requests = vec![create_request(0, "orders", "a"), create_request(1, "orders", "b")];
        for _ in 0..2 {
            queue.enqueue(requests.clone());
            assert_eq!(take_delivery_ids(&queue, 9), [0, 1]);
            queue.mark_unsent(&requests);
            queue.mark_sent(&requests[..1]);
            queue.fail_disconnected(&Error::unavailable("the connection was closed"));
            assert_eq!(queue.drain_results().len(), 2);
        }
        let is_isolated = |index: usize| queue.lock().disconnects.is_isolated(&requests[index].message);
        assert_eq!([0, 1].map(is_isolated), [true, false]);
    }

    #[test]
    fn message_is_isolated_after_two_disconnects_and_rejected_after_four() {
        let queue = PublishQueue::default();
        let disconnect_error = Error::unavailable("the connection was closed");
        let requests = vec![create_request(0, "orders", "a"), create_request(1, "orders", "b")];
        for _ in 0..2 {
            queue.enqueue(requests.clone());
            assert_eq!(take_delivery_ids(&queue, 9), [0, 1]);
            queue.fail_disconnected(&disconnect_error);
            assert_eq!(queue.drain_results().len(), 2);
        }
        for expected_kind in [ErrorKind::Unavailable, ErrorKind::Rejected(RejectionScope::Event)] {
            queue.enqueue(requests.clone());
            assert_eq!(take_delivery_ids(&queue, 9), [0]);
            assert!(take_delivery_ids(&queue, 9).is_empty());
            queue.fail_disconnected(&disconnect_error);
            queue.fail_queued(&Arc::new(disconnect_error.clone()));
            assert_eq!(drain_error_kinds(&queue), [(0, Some(expected_kind)), (1, Some(ErrorKind::Unavailable))]);
        }
    }
}
