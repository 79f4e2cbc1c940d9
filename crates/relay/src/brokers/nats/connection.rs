//! Publishes with a reply subject per message, and matches the acknowledgements itself. The client's JetStream layer
//! would keep a timer for each message, and would not report a message that the server drops for lack of permission.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use async_nats::header::NATS_EXPECTED_LAST_MESSAGE_ID;
use async_nats::{
    Client, ConnectError, ConnectErrorKind, ConnectOptions, Event, ServerError, StatusCode, Subject, Subscriber,
};
use async_trait::async_trait;
use bytes::Bytes;
use compact_str::ToCompactString;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use outboxd_core::engine::EventVolume;
use outboxd_core::{Error, PublishRequest};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{Instant, interval, sleep};

use super::acks::{PublishAck, STREAM_NAMES_SUBJECT, has_stream};
use super::in_flight::{InFlightMessages, UnconfirmedReason};
use super::message_id::derive_message_id;
use super::sequence_guard::SequenceGuard;
use super::{Settings, message};
use crate::Result;
use crate::brokers::config::{AUTHENTICATION_FAILED_CODE, create_connect_error};
use crate::brokers::publish_queue::PublishQueue;
use crate::brokers::publisher::Publisher;
use crate::brokers::reject_event;

/// A connection to NATS, with its subscription for acknowledgements.
pub struct Connection {
    /// The client, which can also send JetStream API requests.
    pub client: Client,
    events: UnboundedReceiver<Event>,
    inbox: String,
    replies: Subscriber,
}

#[async_trait]
impl Publisher for Settings {
    type Connection = Connection;

    async fn connect(&self, _attempt: usize) -> Result<Connection> {
        let (event_sender, events) = unbounded_channel();
        let options = self.build_connect_options()?.event_callback(move |event| {
            // The receiver is dropped with the connection, after which its events are irrelevant.
            let _ = event_sender.send(event);
            std::future::ready(())
        });
        let client = options
            .connect(self.servers.as_slice())
            .await
            .map_err(|error| explain_connect_error(error, self.tls.is_some()))?;
        let inbox = client.new_inbox();
        let replies = client.subscribe(format!("{inbox}.*")).await.map_err(convert_client_error)?;
        Ok(Connection { client, events, inbox, replies })
    }

    async fn deliver(&self, Connection { client, events, inbox, replies }: Connection, queue: &PublishQueue) -> Error {
        let in_flight = SharedInFlightMessages(Mutex::new(InFlightMessages::new(queue, SequenceGuard::new(&client))));
        let error = tokio::select! {
            error = run_receive_loop(&client, replies, events, &in_flight, self.ack_timeout) => error,
            error = run_publish_loop(&client, &inbox, queue, &in_flight) => error,
        };
        if !in_flight.lock().is_inbox_forbidden {
            queue.fail_disconnected(&error);
        }
        error
    }
}

impl Settings {
    /// Builds the client options, with the credentials and the TLS settings.
    pub fn build_connect_options(&self) -> Result<ConnectOptions> {
        /// Commands that the client buffers. A small buffer is still in the CPU cache when it is written.
        const CLIENT_CAPACITY: usize = 128;
        const PING_INTERVAL: Duration = Duration::from_secs(5);
        const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
        let mut options = ConnectOptions::new()
            .name("outboxd")
            .max_reconnects(self.servers.len())
            .client_capacity(CLIENT_CAPACITY)
            .ping_interval(PING_INTERVAL)
            .request_timeout(Some(REQUEST_TIMEOUT));
        if let Some((user, password)) = self.user_and_password.clone() {
            options = options.user_and_password(user, password);
        }
        if let Some(token) = self.token.clone() {
            options = options.token(token);
        }
        if let Some(seed) = self.nkey.clone() {
            options = options.nkey(seed);
        }
        if let Some(prefix) = &self.inbox_prefix {
            options = options.custom_inbox_prefix(prefix);
        }
        if let Some(tls) = self.tls.clone() {
            options = options.require_tls(true);
            if let Some(ca_path) = tls.ca {
                options = options.add_root_certificates(ca_path);
            }
            if let Some(certificate) = tls.certificate {
                options = options.add_client_certificate(certificate.clone(), tls.key.unwrap_or(certificate));
            }
        }
        if self.is_tls_first {
            options = options.tls_first();
        }
        if let Some(credentials) = &self.credentials {
            options = options.credentials(credentials).map_err(|error| Error::unavailable(error.to_string()))?;
        }
        Ok(options)
    }
}

/// Converts an error of the NATS client to a transient error.
pub fn convert_client_error(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::unavailable(error.to_string()).with_source(error)
}

/// Converts `error` to a transient error, with a hint if the login or TLS failed.
pub fn explain_connect_error(error: ConnectError, is_encrypted: bool) -> Error {
    match error.kind() {
        ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
            let message =
                format!("{error} (check the user and password, or nats.token, nats.nkey or nats.credentials_file)");
            Error::unavailable(message).with_code(AUTHENTICATION_FAILED_CODE).with_source(error)
        }
        _ => create_connect_error(error.to_string(), is_encrypted).with_source(error),
    }
}

/// Returns an error if `server_message` says that the inbox subscription is forbidden.
pub fn explain_subscription_violation(server_message: &str) -> Option<Error> {
    if !server_message.contains("Violation for Subscription") {
        return None;
    }
    let message = format!("{server_message} (let the user subscribe to its inbox, or set nats.inbox_prefix)");
    Some(Error::unavailable(message).with_code("inbox_not_allowed"))
}

struct SharedInFlightMessages<'a>(Mutex<InFlightMessages<'a>>);

impl<'a> SharedInFlightMessages<'a> {
    fn lock(&self) -> MutexGuard<'_, InFlightMessages<'a>> {
        self.0.lock().expect("in-flight messages mutex poisoned")
    }
}

async fn run_publish_loop(
    client: &Client,
    inbox: &str,
    queue: &PublishQueue,
    in_flight: &SharedInFlightMessages<'_>,
) -> Error {
    const MIN_AGE_BEFORE_RECONNECT: Duration = Duration::from_secs(5);
    const MAX_BATCH_VOLUME: EventVolume = EventVolume { event_count: 256, byte_count: 1 << 20 };
    const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(5);
    let connected_at = Instant::now();
    // The previous message's subject, if it was valid. Consecutive messages usually share it.
    let mut valid_subject = None::<Subject>;
    loop {
        let batch = queue.take_batch(MAX_BATCH_VOLUME).await;
        let now = Instant::now();
        for request @ PublishRequest { message, predecessor, .. } in &batch {
            let reply_id = in_flight.lock().register(request, now);
            let fail_request = |error: Error| in_flight.lock().complete(reply_id, PublishAck::Failed(error));
            if valid_subject.as_ref().is_none_or(|subject| **subject != *message.topic) {
                valid_subject = match message::check_subject(&message.topic) {
                    Ok(()) => Some((*message.topic).into()),
                    Err(error) => {
                        fail_request(error);
                        None
                    }
                };
            }
            let Some(subject) = valid_subject.clone() else { continue };
            let mut headers = match message::build_headers(message) {
                Ok(headers) => headers,
                Err(error) => {
                    fail_request(error);
                    continue;
                }
            };
            if let Some(predecessor) = predecessor {
                headers.insert(NATS_EXPECTED_LAST_MESSAGE_ID, derive_message_id(predecessor));
            }
            let reply_subject = [inbox, ".", &reply_id.to_compact_string()].concat();
            let payload = Bytes::copy_from_slice(message.payload().unwrap_or_default());
            match client.publish_with_reply_and_headers(subject, reply_subject, headers, payload).await {
                Ok(()) => {}
                Err(error) if error.kind() == async_nats::PublishErrorKind::MaxPayloadExceeded => {
                    fail_request(reject_event(format!(
                        "the event is too large for the server; raise max_payload above {}",
                        message.size()
                    )));
                    // The server sends `max_payload` only to a new connection.
                    if request.requires_own_batch && connected_at.elapsed() > MIN_AGE_BEFORE_RECONNECT {
                        while !in_flight.lock().is_empty() {
                            sleep(DRAIN_POLL_INTERVAL).await;
                        }
                        return Error::unavailable("reconnecting to read the server's max_payload again");
                    }
                }
                Err(error) => return convert_client_error(error),
            }
        }
        queue.set_pipeline_limit(in_flight.lock().sequence_guard.get_pipeline_limit());
    }
}

async fn run_receive_loop(
    client: &Client,
    replies: Subscriber,
    mut events: UnboundedReceiver<Event>,
    in_flight: &SharedInFlightMessages<'_>,
    ack_timeout: Duration,
) -> Error {
    const EXPIRY_CHECK_INTERVAL: Duration = Duration::from_secs(1);
    const MAX_REPLY_BATCH_SIZE: usize = 256;
    let mut stream_lookups = FuturesUnordered::new();
    let mut expiry_timer = interval(EXPIRY_CHECK_INTERVAL);
    let look_up_stream = async |subject: Arc<str>| (has_stream(client, &subject).await, subject);
    let mut reply_batches = replies.ready_chunks(MAX_REPLY_BATCH_SIZE);
    loop {
        tokio::select! {
            batch = reply_batches.next() => {
                let Some(batch) = batch else { return Error::unavailable("the connection was closed") };
                let mut in_flight = in_flight.lock();
                for reply in &batch {
                    handle_reply(reply, &mut in_flight);
                }
            }
            Some(event) = events.recv() => if let Err(error) = handle_event(event, &mut in_flight.lock()) {
                return error;
            },
            Some((result, subject)) = stream_lookups.next() => in_flight.lock().resolve_unconfirmed(subject, &result),
            _ = expiry_timer.tick() => in_flight.lock().expire_unacknowledged(ack_timeout),
        }
        stream_lookups.extend(in_flight.lock().subjects_to_check.drain(..).map(look_up_stream));
    }
}

fn handle_reply(reply: &async_nats::Message, in_flight: &mut InFlightMessages<'_>) {
    let Some(reply_id) = reply.subject.rsplit('.').next().and_then(|reply_id| reply_id.parse().ok()) else { return };
    match PublishAck::parse(&reply.payload) {
        _ if reply.status == Some(StatusCode::NO_RESPONDERS) => {
            in_flight.mark_unconfirmed(reply_id, UnconfirmedReason::NoResponders)
        }
        Some(ack) => in_flight.complete(reply_id, ack),
        None => {}
    }
}

/// Handles a connection event, and fails if it makes the connection unusable.
fn handle_event(event: Event, in_flight: &mut InFlightMessages<'_>) -> Result<()> {
    let Event::ServerError(ServerError::Other(server_message)) = &event else {
        return if matches!(event, Event::Disconnected | Event::Closed) {
            Err(Error::unavailable("the connection was lost"))
        } else {
            Ok(())
        };
    };
    if let Some(error) = explain_subscription_violation(server_message) {
        in_flight.is_inbox_forbidden = true;
        return Err(error);
    }
    match server_message.strip_prefix("Permissions Violation for Publish to ").map(unquote_subject) {
        Some(Some(subject)) if subject == STREAM_NAMES_SUBJECT => in_flight.can_list_streams = false,
        Some(Some(subject)) => in_flight.reject_subject(&subject),
        _ => return Err(Error::unavailable(server_message)),
    }
    Ok(())
}

/// Decodes a subject that the server quoted in Go syntax, which equals JSON except for `\U` escapes of eight digits.
fn unquote_subject(quoted: &str) -> Option<String> {
    let decode_long_escapes = |part: &str| {
        let mut pieces = part.split("\\U");
        let first = pieces.next()?.to_owned();
        pieces.try_fold(first, |text, piece| {
            let (digits, rest) = piece.split_at_checked(8)?;
            Some(format!("{text}{}{rest}", char::from_u32(u32::from_str_radix(digits, 16).ok()?)?))
        })
    };
    serde_json::from_str(&quoted.split("\\\\").map(decode_long_escapes).collect::<Option<Vec<_>>>()?.join("\\\\")).ok()
}
