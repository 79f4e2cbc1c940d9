//! Appends a batch in one MULTI/EXEC transaction, which allows the batch to contain many events of one key.
//!
//! An error while commands are queued, such as OOM, discards the whole transaction. An error while they execute applies
//! to one stream, and because no other client runs in between, the later commands for that stream fail too.

use std::sync::Arc;

use foldhash::HashMap;
use outboxd_core::{Error, Message, PublishRequest, RejectionScope};
use redis::{Cmd, Pipeline, ServerError, Value};

use super::Settings;
use super::connection::{Connection, explain_error};
use crate::Result;
use crate::brokers::failed_keys::FailedKeys;
use crate::brokers::publish_queue::PublishQueue;
use crate::brokers::{SinkFactory, reject_event};

/// The lowest value that Redis accepts for its request size limits.
pub const MIN_SERVER_LIMIT_BYTES: usize = 1 << 20;

/// Appends `batch` and reports its results to `queue`. After an error, the remaining requests are still in flight and
/// `connection` is unusable.
pub async fn append_batch(
    settings: &Settings,
    connection: &Connection,
    mut batch: Vec<PublishRequest>,
    queue: &PublishQueue,
) -> Result<()> {
    let mut rejected_streams = HashMap::<Arc<str>, Arc<Error>>::default();
    if let [PublishRequest { message, .. }] = batch.as_slice()
        && let Some(error) = find_size_violation(connection, message).await
    {
        rejected_streams.insert(message.topic.clone(), Arc::new(error));
    }
    loop {
        let commands = build_pipeline(settings, connection.is_atomic, &mut batch, &rejected_streams, queue);
        if batch.is_empty() {
            return Ok(());
        }
        let mut replies = connection.send_pipeline(&commands).await?;
        let mut is_discarded = false;
        if connection.is_atomic {
            let exec_reply = replies.pop();
            let multi_reply = replies.remove(0);
            multi_reply.extract_error().map_err(explain_error)?;
            match exec_reply {
                Some(Value::Array(results)) => replies = results,
                Some(Value::ServerError(error)) if !replies.iter().any(is_error) => {
                    return Err(explain_error(error.into()));
                }
                _ => is_discarded = true,
            }
        }
        if replies.len() != batch.len() || is_discarded && !replies.iter().any(is_error) {
            return Err(Error::unavailable(
                "unexpected replies to a batch of XADD commands; the server may not be Redis",
            ));
        }
        if !is_discarded {
            wait_for_durability(settings, connection, queue).await?;
            let mut appended_ids = Vec::with_capacity(batch.len());
            let mut failures = Vec::new();
            for (request, reply) in batch.into_iter().zip(&replies) {
                match reply {
                    Value::ServerError(error) => failures.push((request, error)),
                    _ => appended_ids.push(request.delivery_id),
                }
            }
            queue.report_results(appended_ids, &Ok(()));
            for (request, server_error) in failures {
                let rejection = classify_server_error(server_error, &request.message.topic)?;
                queue.report_result(request.delivery_id, Err(rejection));
            }
            return Ok(());
        }
        // Redis discarded the transaction. Retry it without the streams that caused errors.
        for (PublishRequest { message, .. }, reply) in batch.iter().zip(&replies) {
            if let Value::ServerError(error) = reply {
                rejected_streams.insert(message.topic.clone(), classify_server_error(error, &message.topic)?);
            }
        }
    }
}

/// Builds the XADD command for `message`, or rejects the event if a stream entry cannot represent it.
pub fn build_xadd_command(settings: &Settings, message: &Message) -> Result<Cmd> {
    const PAYLOAD_FIELD: &str = "payload";
    const INITIAL_ARGUMENT_CAPACITY: usize = 24;
    settings.check_topic(&message.topic)?;
    let mut command = Cmd::with_capacity(INITIAL_ARGUMENT_CAPACITY, message.size() + message.topic.len());
    command.arg("XADD").arg(&*message.topic);
    if let Some(max_length) = settings.max_stream_length {
        command.arg("MAXLEN").arg("~").arg(max_length);
    }
    command.arg("*");
    message.try_for_each_header(|name, value| {
        if name == PAYLOAD_FIELD {
            return Err(reject_event(format!(
                "header {PAYLOAD_FIELD:?} has the name of the field that carries the payload"
            )));
        }
        command.arg(name).arg(value);
        Ok(())
    })?;
    if let Some(payload) = message.payload() {
        command.arg(PAYLOAD_FIELD).arg(payload);
    }
    Ok(command)
}

/// Builds the commands for `batch`. Fails and removes each request that cannot be sent, and its successors.
fn build_pipeline(
    settings: &Settings,
    is_atomic: bool,
    batch: &mut Vec<PublishRequest>,
    rejected_streams: &HashMap<Arc<str>, Arc<Error>>,
    queue: &PublishQueue,
) -> Pipeline {
    let mut commands = Pipeline::with_capacity(batch.len() + 2);
    let mut failed_keys = FailedKeys::default();
    if is_atomic {
        commands.cmd("MULTI");
    }
    batch.retain(|request @ PublishRequest { delivery_id, message, predecessor, .. }| {
        let predecessor_error = failed_keys.find_predecessor_error(request);
        let command = match rejected_streams.get(&message.topic).or(predecessor_error) {
            Some(error) => Err(error.clone()),
            // The request was pipelined while an earlier connection allowed MULTI.
            None if predecessor.is_some() && !is_atomic => {
                Err(Arc::new(Error::unavailable("MULTI is no longer allowed")))
            }
            None => build_xadd_command(settings, message).map_err(Arc::new),
        };
        match command {
            Ok(command) => {
                commands.add_command(command);
                true
            }
            Err(error) => {
                failed_keys.record_failure(message, &error);
                queue.report_result(*delivery_id, Err(error));
                false
            }
        }
    });
    if is_atomic {
        commands.cmd("EXEC");
    }
    commands
}

/// Returns a rejection if `message` exceeds a size limit of the server. Redis itself would close the connection without
/// identifying the command.
async fn find_size_violation(connection: &Connection, message: &Message) -> Option<Error> {
    const DEFAULT_SERVER_LIMIT_BYTES: usize = 512 << 20;
    let size_bytes = message.size();
    if size_bytes <= MIN_SERVER_LIMIT_BYTES {
        return None;
    }
    for name in ["proto-max-bulk-len", "client-query-buffer-limit"] {
        let value = connection.get_config_value(name).await;
        let limit_bytes = value.and_then(|value| value.parse().ok()).unwrap_or(DEFAULT_SERVER_LIMIT_BYTES);
        if size_bytes > limit_bytes {
            return Some(reject_event(format!("the event is too large for Redis; raise {name} above {size_bytes}")));
        }
    }
    None
}

/// Waits until the appended entries are durable. It has no deadline, because a retry would only append duplicates.
async fn wait_for_durability(settings: &Settings, connection: &Connection, queue: &PublishQueue) -> Result<()> {
    const WAIT_TIMEOUT_MS: u32 = 1000;
    let Some(wait_command) = settings.build_wait_command(WAIT_TIMEOUT_MS) else { return Ok(()) };
    loop {
        let (is_on_disk, replica_count) = match settings.waits_for_disk {
            true => connection.query::<(bool, usize)>(&wait_command).await?,
            false => (true, connection.query(&wait_command).await?),
        };
        if is_on_disk && replica_count >= settings.min_replica_count {
            queue.set_last_error(None);
            return Ok(());
        }
        let last_error = if is_on_disk {
            format!("{replica_count} of {} replicas have the latest events", settings.min_replica_count)
        } else {
            "Redis has not synced the latest events to disk".into()
        };
        queue.set_last_error(Some(last_error));
    }
}

/// Returns the rejection if `error` applies only to `stream`, and `Err` if it means that the server is unavailable.
pub fn classify_server_error(error: &ServerError, stream: &str) -> Result<Arc<Error>> {
    let details = error.details().unwrap_or_default();
    let message = match error.code() {
        "WRONGTYPE" => format!("the key {stream:?} is not a stream; delete or rename it"),
        "NOPERM" if details.contains("permissions to access") && details.contains(" key") => {
            format!("this user may not write to the key {stream:?}; allow it in the ACL")
        }
        "ERR" if details.contains("exhausted") => format!("the stream {stream:?} has exhausted its entry ids"),
        _ => return Err(explain_error(error.clone().into())),
    };
    Ok(Arc::new(Error::rejected(message, RejectionScope::Destination)))
}

fn is_error(reply: &Value) -> bool {
    matches!(reply, Value::ServerError(_))
}
