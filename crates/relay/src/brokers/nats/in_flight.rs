//! The messages that await JetStream's acknowledgement.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use outboxd_core::{DeliveryId, Error, PublishRequest, RejectionScope};
use tokio::time::Instant;

use super::acks::PublishAck;
use super::sequence_guard::SequenceGuard;
use crate::Result;
use crate::brokers::publish_queue::PublishQueue;

/// The unacknowledged messages of one connection. It reports their results to the publish queue.
pub struct InFlightMessages<'a> {
    queue: &'a PublishQueue,
    /// Decides whether several messages of one key may be in flight.
    pub sequence_guard: SequenceGuard,
    /// Keyed by the reply id, which is the last token of the reply subject.
    by_reply_id: HashMap<u64, InFlightMessage>,
    last_reply_id: u64,
    /// By subject, the messages that got no acknowledgement. Their error depends on whether a stream exists.
    unconfirmed: HashMap<Arc<str>, Vec<(DeliveryId, UnconfirmedReason)>>,
    /// The subjects in `unconfirmed` whose stream lookup has not started.
    pub subjects_to_check: Vec<Arc<str>>,
    /// False once the server has denied a stream lookup.
    pub can_list_streams: bool,
    /// No acknowledgement can arrive on this connection, whichever messages are sent.
    pub is_inbox_forbidden: bool,
}

/// Why a message has no acknowledgement.
#[derive(Clone, Copy, PartialEq)]
pub enum UnconfirmedReason {
    /// The server reported that the subject has no subscriber.
    NoResponders,
    /// No acknowledgement arrived in time.
    AckTimeout,
}

impl<'a> InFlightMessages<'a> {
    /// Creates an empty set that reports results to `queue`.
    pub fn new(queue: &'a PublishQueue, sequence_guard: SequenceGuard) -> Self {
        Self {
            queue,
            sequence_guard,
            by_reply_id: HashMap::default(),
            last_reply_id: 0,
            unconfirmed: HashMap::default(),
            subjects_to_check: Vec::new(),
            can_list_streams: true,
            is_inbox_forbidden: false,
        }
    }

    /// Whether every message has a result.
    pub fn is_empty(&self) -> bool {
        self.by_reply_id.is_empty() && self.unconfirmed.is_empty()
    }

    /// Records that a request is being sent, and returns its reply id.
    pub fn register(&mut self, PublishRequest { delivery_id, message, .. }: &PublishRequest, sent_at: Instant) -> u64 {
        self.last_reply_id += 1;
        self.sequence_guard.record_sent(message);
        self.by_reply_id.insert(
            self.last_reply_id,
            InFlightMessage { delivery_id: *delivery_id, subject: message.topic.clone(), sent_at },
        );
        self.last_reply_id
    }

    /// Reports the result that `ack` stands for. An `ack` that arrives after its timeout is ignored.
    pub fn complete(&mut self, reply_id: u64, ack: PublishAck) {
        let Some(InFlightMessage { delivery_id, .. }) = self.by_reply_id.remove(&reply_id) else { return };
        let result = match ack {
            PublishAck::Stored => Ok(()),
            PublishAck::Failed(error) => Err(error),
            PublishAck::OutOfSequence => {
                self.sequence_guard.record_conflict();
                self.queue.set_pipeline_limit(None);
                Err(Error::unavailable("the stream stored another message between two messages of one key"))
            }
        };
        self.queue.report_result(delivery_id, result.map_err(Arc::new));
    }

    /// Defers the result of `reply_id` until a lookup shows whether its subject has a stream.
    pub fn mark_unconfirmed(&mut self, reply_id: u64, reason: UnconfirmedReason) {
        if let Some(InFlightMessage { delivery_id, subject, .. }) = self.by_reply_id.remove(&reply_id) {
            let entries = self.unconfirmed.entry(subject.clone()).or_default();
            if entries.is_empty() {
                self.subjects_to_check.push(subject);
            }
            entries.push((delivery_id, reason));
        }
    }

    /// Marks the messages whose acknowledgement has timed out as unconfirmed.
    pub fn expire_unacknowledged(&mut self, ack_timeout: Duration) {
        for reply_id in self.find_reply_ids(|message| message.sent_at.elapsed() > ack_timeout) {
            self.mark_unconfirmed(reply_id, UnconfirmedReason::AckTimeout);
        }
    }

    /// Fails the unconfirmed messages for `subject`. They are rejected if it has no stream, and otherwise retried.
    pub fn resolve_unconfirmed(&mut self, subject: Arc<str>, has_stream: &Result<bool>) {
        for (delivery_id, reason) in self.unconfirmed.remove(&subject).into_iter().flatten() {
            let is_stream_missing = !self.can_list_streams && reason == UnconfirmedReason::NoResponders;
            let error = match has_stream {
                Err(error) if !is_stream_missing => error.clone(),
                Ok(true) => Error::unavailable(format!(
                    "the stream for {subject} does not acknowledge messages, or has no_ack set"
                )),
                _ => Error::rejected(
                    format!("no stream takes the subject {subject}; create one"),
                    RejectionScope::Destination,
                ),
            };
            self.queue.report_result(delivery_id, Err(Arc::new(error)));
        }
    }

    /// Rejects the in-flight messages for `subject`, to which the user may not publish.
    pub fn reject_subject(&mut self, subject: &str) {
        for reply_id in self.find_reply_ids(|message| *message.subject == *subject) {
            let message = format!("this user may not publish to {subject}; allow it in the permissions");
            self.complete(reply_id, PublishAck::Failed(Error::rejected(message, RejectionScope::Destination)));
        }
    }

    fn find_reply_ids(&self, predicate: impl Fn(&InFlightMessage) -> bool) -> Vec<u64> {
        self.by_reply_id.iter().filter(|(_, message)| predicate(message)).map(|(reply_id, _)| *reply_id).collect()
    }
}

struct InFlightMessage {
    delivery_id: DeliveryId,
    subject: Arc<str>,
    sent_at: Instant,
}
