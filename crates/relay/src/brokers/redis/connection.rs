//! The connection to Redis, its delivery loops, and the conversion of its errors.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::select_all;
use outboxd_core::Error;
use outboxd_core::engine::EventVolume;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, ErrorKind, FromRedisValue, Pipeline, RedisError, Value, cmd};
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

use super::{Settings, transaction};
use crate::Result;
use crate::brokers::config::{create_connect_error, create_login_error};
use crate::brokers::publish_queue::PublishQueue;
use crate::brokers::publisher::Publisher;
use crate::tls::Transport;

/// The code of an error from a server that is a replica.
pub const READ_ONLY_CODE: &str = "broker_read_only";
/// The code of an error from a server that is still loading its data.
pub const LOADING_CODE: &str = "broker_loading";
/// The code of an error from a server that has reached `maxmemory`.
const OUT_OF_MEMORY_CODE: &str = "broker_out_of_memory";

/// An authenticated connection to one Redis server.
pub struct Connection {
    inner: MultiplexedConnection,
    /// Whether the user may use MULTI. Without it, one command can fail while the next succeeds.
    pub is_atomic: bool,
    /// The connection has closed. An error reply, such as OOM, does not set this.
    is_closed: AtomicBool,
    _driver: AbortOnDropHandle<()>,
}

#[async_trait]
impl Publisher for Settings {
    type Connection = Connection;

    async fn connect(&self, attempt: usize) -> Result<Connection> {
        const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);
        let is_encrypted = self.tls.is_some();
        let convert_io_error =
            |error: std::io::Error| create_connect_error(error.to_string(), is_encrypted).with_source(error);
        let (host, port) = &self.hosts[attempt % self.hosts.len()];
        let socket = TcpStream::connect((host.as_str(), *port)).await.map_err(convert_io_error)?;
        socket.set_nodelay(true).map_err(convert_io_error)?;
        let stream: Box<dyn Transport> = match &self.tls {
            Some(tls) => Box::new(
                tls.perform_handshake(socket, host)
                    .await
                    .map_err(|message| create_connect_error(message, is_encrypted))?,
            ),
            None => Box::new(socket),
        };
        let config = AsyncConnectionConfig::new().set_response_timeout(Some(RESPONSE_TIMEOUT));
        let (inner, driver) = MultiplexedConnection::new_with_config(&self.connection_info, stream, config)
            .await
            .map_err(|error| explain_connect_error(error, is_encrypted))?;
        let mut connection = Connection {
            inner,
            is_atomic: false,
            is_closed: false.into(),
            _driver: AbortOnDropHandle::new(tokio::spawn(driver)),
        };
        // Try EXEC and the wait command now. If one failed only after XADD, each retry would append the event again.
        let replies = connection.inner.send_packed_commands(redis::pipe().cmd("MULTI").cmd("EXEC"), 0, 2).await;
        connection.is_atomic = match replies.map_err(|error| explain_connect_error(error, is_encrypted))?.as_slice() {
            [Value::Okay, Value::Array(_)] => true,
            [Value::ServerError(error), _] if error.code() == "NOPERM" => false,
            [Value::ServerError(error), _] | [_, Value::ServerError(error)] => {
                return Err(explain_error(error.clone().into()));
            }
            _ => return Err(Error::unavailable("unexpected reply to MULTI/EXEC; the server may not be Redis")),
        };
        if let Some(wait_command) = self.build_wait_command(1) {
            connection.query::<Value>(&wait_command).await.map_err(|error| {
                Error::new(error.kind(), format!("{error} (redis.wait or redis.waitaof needs this command)"))
                    .with_code(error.code())
                    .with_source(error)
            })?;
        }
        Ok(connection)
    }

    async fn deliver(&self, connection: Connection, queue: &PublishQueue) -> Error {
        /// One batch is being sent while Redis executes a second and syncs a third.
        const MAX_IN_FLIGHT_BATCHES: usize = 3;
        queue.require_predecessor_in_batch();
        queue.set_pipeline_limit(connection.is_atomic.then_some(usize::MAX));
        let append_loops = (0..MAX_IN_FLIGHT_BATCHES).map(|_| Box::pin(self.run_append_loop(&connection, queue)));
        let error = select_all(append_loops).await.0;
        if connection.is_closed.load(Ordering::Relaxed) {
            queue.fail_disconnected(&error);
        }
        error
    }
}

impl Settings {
    /// Appends one batch at a time, and returns the error that makes `connection` unusable.
    async fn run_append_loop(&self, connection: &Connection, queue: &PublishQueue) -> Error {
        /// Redis serves no other client during a transaction, and a batch of this size takes a few milliseconds.
        const MAX_BATCH_SIZE: usize = 2048;
        /// A successful batch of at least this size, after the shift, doubles the size of later batches.
        const LARGE_BATCH_SIZE: usize = MAX_BATCH_SIZE / 2;
        /// Added to the shift after an OOM error, which divides the batch size by 8.
        const OUT_OF_MEMORY_SHIFT: u8 = 3;
        /// The shift at which a batch has one event.
        const MAX_SHIFT: u8 = 11;
        loop {
            let shift = self.batch_size_shift.load(Ordering::Relaxed);
            let max_volume = EventVolume {
                event_count: MAX_BATCH_SIZE >> shift,
                byte_count: transaction::MIN_SERVER_LIMIT_BYTES >> shift,
            };
            let batch = queue.take_batch(max_volume).await;
            let is_large = batch.len() >= LARGE_BATCH_SIZE >> shift;
            match transaction::append_batch(self, connection, batch, queue).await {
                Ok(()) if is_large => self.batch_size_shift.store(shift.saturating_sub(1), Ordering::Relaxed),
                Ok(()) => {}
                Err(error) => {
                    let is_out_of_memory = error.code() == OUT_OF_MEMORY_CODE;
                    let next_shift = if is_out_of_memory { shift + OUT_OF_MEMORY_SHIFT } else { shift };
                    self.batch_size_shift.store(next_shift.min(MAX_SHIFT), Ordering::Relaxed);
                    return error;
                }
            }
        }
    }

    /// Builds the command that waits up to `timeout_ms` for the durability that `redis.wait` and `redis.waitaof`
    /// require. Returns `None` if they require none.
    pub fn build_wait_command(&self, timeout_ms: u32) -> Option<Cmd> {
        match (self.waits_for_disk, self.min_replica_count) {
            (false, 0) => None,
            (false, replica_count) => Some(cmd("WAIT").arg(replica_count).arg(timeout_ms).take()),
            (true, replica_count) => Some(cmd("WAITAOF").arg(1).arg(replica_count).arg(timeout_ms).take()),
        }
    }
}

impl Connection {
    /// Sends `commands` and returns their replies. An error reply is a [`Value::ServerError`], not an `Err`.
    pub async fn send_pipeline(&self, commands: &Pipeline) -> Result<Vec<Value>> {
        let replies = self.inner.clone().send_packed_commands(commands, 0, commands.len()).await;
        let is_closed = match &replies {
            Ok(replies) => replies.last().is_some_and(is_protocol_error),
            Err(error) => !error.is_timeout(),
        };
        self.is_closed.fetch_or(is_closed, Ordering::Relaxed);
        replies.map_err(explain_error)
    }

    /// Sends `command` and converts its reply. An error reply is an `Err`.
    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        command.query_async(&mut self.inner.clone()).await.map_err(explain_error)
    }

    /// Returns the server setting `name`, or `None` if the server denies `CONFIG GET`, as managed services do.
    pub async fn get_config_value(&self, name: &str) -> Option<String> {
        self.query::<Vec<String>>(cmd("CONFIG").arg("GET").arg(name)).await.ok()?.into_iter().nth(1)
    }
}

/// Redis closes the connection after this reply, which it sends for a command above `proto-max-bulk-len`.
fn is_protocol_error(reply: &Value) -> bool {
    let Value::ServerError(error) = reply else { return false };
    error.details().is_some_and(|details| details.starts_with("Protocol error"))
}

/// Like [`explain_error`], for a connection attempt, where an error with no reply from Redis can be a TLS failure.
fn explain_connect_error(error: RedisError, is_encrypted: bool) -> Error {
    if error.code().is_some() || error.kind() == ErrorKind::AuthenticationFailed || error.is_timeout() {
        return explain_error(error);
    }
    create_connect_error(error.to_string(), is_encrypted).with_source(error)
}

/// Converts a driver error to a transient error whose message includes the likely fix.
pub fn explain_error(error: RedisError) -> Error {
    let message = match error.code() {
        Some(code) => format!("{code} {}", error.detail().unwrap_or_default()),
        None => error.to_string(),
    };
    let create_error = |code, hint: &str| Error::unavailable(format!("{message} ({hint})")).with_code(code);
    let explained_error = match error.code() {
        _ if error.kind() == ErrorKind::AuthenticationFailed => create_login_error(&message),
        Some("NOAUTH" | "WRONGPASS") => create_login_error(&message),
        // An EXECABORT reply can have OOM in its details.
        _ if message.contains("OOM") => {
            create_error(OUT_OF_MEMORY_CODE, "raise maxmemory, or trim what consumers have read")
        }
        Some("NOPERM" | "EXECABORT") => create_error(
            "command_not_allowed",
            "allow the user +xadd +multi +exec, and +select, +wait or +waitaof where they are used",
        ),
        Some("READONLY") => create_error(READ_ONLY_CODE, "name the primary in the URL, or list all the servers"),
        Some("LOADING") => Error::unavailable(&message).with_code(LOADING_CODE),
        Some("MOVED" | "ASK" | "CROSSSLOT") => {
            create_error("cluster_not_supported", "Redis Cluster is not supported; name a server that has all the keys")
        }
        _ if error.is_timeout() => Error::timeout(&message),
        _ => Error::unavailable(&message),
    };
    explained_error.with_source(error)
}
