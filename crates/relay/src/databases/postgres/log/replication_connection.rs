//! Opens and authenticates a connection in replication mode, which tokio-postgres does not support.

use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use outboxd_core::Error;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio_postgres::Config;
use tokio_postgres::config::{self, Host, SslMode};

use super::read_throttle::RECEIVE_BUFFER_BYTES;
use crate::cdc::{StreamError, StreamResult};
use crate::databases::bytes::{ByteReader, DecodeError};
use crate::databases::postgres::connection::classify_server_error;
use crate::databases::postgres::endpoint::Endpoint;
use crate::databases::postgres::security::{ConnectionSecurity, TLS_SETTING_NAMES};
use crate::tls::{DriverFailure, Transport};

/// The write half of a replication connection.
pub type MessageWriter = WriteHalf<Box<dyn Transport>>;

/// A larger message gets an allocation of its own size, which is released with the message.
const LARGE_MESSAGE_BYTES: usize = 4 << 20;
/// The buffer grows when it has less free capacity than this.
const MIN_SPARE_BYTES: usize = 32 << 10;
/// The free capacity that the buffer reserves when it grows.
const BUFFER_GROWTH_BYTES: usize = 256 << 10;
/// The size of a message's length field, which the length includes.
const LENGTH_FIELD_BYTES: usize = 4;
/// The size of a message's tag and length field.
const HEADER_BYTES: usize = 1 + LENGTH_FIELD_BYTES;
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECTION_ERROR_PREFIX: &str = "the replication connection failed";

// The request codes of an Authentication message.
const AUTH_OK: u64 = 0;
const AUTH_CLEARTEXT_PASSWORD: u64 = 3;
const AUTH_MD5_PASSWORD: u64 = 5;
const AUTH_SASL: u64 = 10;
const AUTH_SASL_CONTINUE: u64 = 11;
const AUTH_SASL_FINAL: u64 = 12;

/// Splits the bytes from the server into protocol messages.
pub struct MessageReader {
    /// Whether the connection uses TCP, and not a Unix socket.
    pub is_tcp: bool,
    read_half: ReadHalf<Box<dyn Transport>>,
    buffer: BytesMut,
}

impl MessageReader {
    /// Returns the next message's tag and body, if it is completely buffered. An ErrorResponse is returned as an error.
    pub fn take_buffered_message(&mut self) -> StreamResult<Option<(u8, Bytes)>> {
        let Some(&[tag, ref length @ ..]) = self.buffer.first_chunk::<HEADER_BYTES>() else { return Ok(None) };
        let length = (u32::from_be_bytes(*length) as usize)
            .checked_sub(LENGTH_FIELD_BYTES)
            .ok_or(DecodeError("a message has a length below 4"))?;
        let is_large = length > LARGE_MESSAGE_BYTES;
        if self.buffer.len() < HEADER_BYTES + length {
            if is_large {
                // Growth by doubling would need up to three times the message's size.
                self.buffer.reserve(HEADER_BYTES + length + MIN_SPARE_BYTES - self.buffer.len());
            }
            return Ok(None);
        }
        self.buffer.advance(HEADER_BYTES);
        let body = self.buffer.split_to(length).freeze();
        if is_large {
            // Otherwise the buffer would keep the allocation after `body` is dropped.
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        if tag == b'E' { Err(parse_error_response(&body)?) } else { Ok(Some((tag, body))) }
    }

    /// Waits for more bytes from the server. It is cancellation-safe.
    pub async fn fill_buffer(&mut self) -> StreamResult<()> {
        if self.buffer.capacity() - self.buffer.len() < MIN_SPARE_BYTES {
            self.buffer.reserve(BUFFER_GROWTH_BYTES);
        }
        match self.read_half.read_buf(&mut self.buffer).await.map_err(build_connection_error)? {
            0 => Err(build_connection_error("the server closed the connection")),
            _ => Ok(()),
        }
    }

    /// Waits for the next message, and returns its tag and body.
    pub async fn read_message(&mut self) -> StreamResult<(u8, Bytes)> {
        loop {
            match self.take_buffered_message()? {
                Some(message) => return Ok(message),
                None => self.fill_buffer().await?,
            }
        }
    }
}

/// Connects to the first host in `config` that is not a standby. `user` applies if `config` has none.
pub async fn connect(
    config: &Config,
    security: &ConnectionSecurity,
    mode: SslMode,
    user: &str,
) -> StreamResult<(MessageReader, MessageWriter)> {
    let connect_timeout = *config.get_connect_timeout().unwrap_or(&DEFAULT_CONNECT_TIMEOUT);
    let mut last_error = build_connection_error("no host");
    for (host, port) in config.get_hosts().iter().zip(config.get_ports()) {
        let attempt = async {
            let transport = connect_transport(host, *port).await.map_err(build_connection_error)?;
            let (transport, certificate_hash) = match host {
                Host::Tcp(name) if mode != SslMode::Disable => negotiate_tls(transport, security, mode, name).await?,
                _ => (transport, None),
            };
            let (read_half, writer) = tokio::io::split(transport);
            let reader = MessageReader { is_tcp: matches!(host, Host::Tcp(_)), read_half, buffer: BytesMut::new() };
            authenticate((reader, writer), certificate_hash, config, user).await
        };
        match tokio::time::timeout(connect_timeout, attempt)
            .await
            .unwrap_or_else(|elapsed| Err(build_connection_error(elapsed)))
        {
            Ok(connection) => return Ok(connection),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

/// Sends the message that `write` encodes.
pub async fn send_message(
    writer: &mut MessageWriter,
    write: impl FnOnce(&mut BytesMut) -> std::io::Result<()>,
) -> StreamResult<()> {
    let mut message = BytesMut::new();
    write(&mut message).map_err(build_connection_error)?;
    writer.write_all(&message).await.map_err(build_connection_error)
}

/// Returns a transient error for a replication connection that failed with `message`.
pub fn build_connection_error(message: impl std::fmt::Display) -> StreamError {
    Error::unavailable(format!("{CONNECTION_ERROR_PREFIX}: {message}")).into()
}

/// Like [`build_connection_error`], with the hint and the code of the TLS failure that `driver_message` describes.
fn build_tls_error(driver_message: String) -> StreamError {
    let cause = DriverFailure::parse(driver_message).into_error(&TLS_SETTING_NAMES);
    Error::unavailable(format!("{CONNECTION_ERROR_PREFIX}: {}", cause.message())).with_code(cause.code()).into()
}

async fn connect_transport(host: &Host, port: u16) -> std::io::Result<Box<dyn Transport>> {
    let mut last_error = std::io::ErrorKind::NotFound.into();
    for endpoint in Endpoint::resolve_all(host, port).await? {
        match endpoint.connect(Some(RECEIVE_BUFFER_BYTES)).await {
            Ok(transport) => return Ok(transport),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

/// Requests TLS. Returns the transport, and if it is encrypted, the certificate hash for channel binding.
async fn negotiate_tls(
    mut transport: Box<dyn Transport>,
    security: &ConnectionSecurity,
    mode: SslMode,
    host: &str,
) -> StreamResult<(Box<dyn Transport>, Option<Vec<u8>>)> {
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    transport.write_all(&request).await.map_err(build_connection_error)?;
    match transport.read_u8().await.map_err(build_connection_error)? {
        b'S' => {
            let tls_stream = security.start_tls(transport, host).await.map_err(build_tls_error)?;
            let certificate_hash = tls_stream.compute_certificate_hash();
            Ok((Box::new(tls_stream), certificate_hash))
        }
        _ if mode == SslMode::Require => Err(build_connection_error("the server does not support TLS")),
        _ => Ok((transport, None)),
    }
}

async fn authenticate(
    (mut reader, mut writer): (MessageReader, MessageWriter),
    certificate_hash: Option<Vec<u8>>,
    config: &Config,
    user: &str,
) -> StreamResult<(MessageReader, MessageWriter)> {
    let user = config.get_user().unwrap_or(user);
    let password = config.get_password().unwrap_or_default();
    let required_parameters =
        [("user", user), ("replication", "database"), ("application_name", "outboxd"), ("client_encoding", "UTF8")];
    let optional_parameters = [("database", config.get_dbname()), ("options", config.get_options())];
    let parameters = required_parameters
        .into_iter()
        .chain(optional_parameters.into_iter().filter_map(|(name, value)| Some((name, value?))));
    send_message(&mut writer, |out| frontend::startup_message(parameters, out)).await?;
    let mut certificate_hash =
        certificate_hash.filter(|_| config.get_channel_binding() != config::ChannelBinding::Disable);
    let must_bind = config.get_channel_binding() == config::ChannelBinding::Require;
    let mut scram = None;
    let mut is_bound = false;
    loop {
        let (tag, body) = reader.read_message().await?;
        let mut body = ByteReader(&body);
        match tag {
            b'Z' if must_bind && !is_bound => return Err(build_connection_error(NO_CHANNEL_BINDING_MESSAGE)),
            b'Z' => return Ok((reader, writer)),
            b'S' if body.0 == b"in_hot_standby\0on\0" => return Err(build_connection_error("the server is a standby")),
            b'R' => {}
            _ => continue,
        }
        let writer = &mut writer;
        match body.read_uint_be(4)? {
            AUTH_CLEARTEXT_PASSWORD | AUTH_MD5_PASSWORD if must_bind => {
                return Err(build_connection_error(NO_CHANNEL_BINDING_MESSAGE));
            }
            AUTH_OK => {}
            AUTH_CLEARTEXT_PASSWORD => send_message(writer, |out| frontend::password_message(password, out)).await?,
            AUTH_MD5_PASSWORD => {
                let hash = md5_hash(user.as_bytes(), password, (body.read_uint_be(4)? as u32).to_be_bytes());
                send_message(writer, |out| frontend::password_message(hash.as_bytes(), out)).await?;
            }
            AUTH_SASL => {
                let can_bind = body.0.split(|byte| *byte == 0).any(|name| name == SCRAM_SHA_256_PLUS.as_bytes());
                let (name, binding) = match certificate_hash.take() {
                    Some(hash) if can_bind => (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash)),
                    _ if must_bind => return Err(build_connection_error(NO_CHANNEL_BINDING_MESSAGE)),
                    Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
                    None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
                };
                let scram = scram.insert(ScramSha256::new(password, binding));
                send_message(writer, |out| frontend::sasl_initial_response(name, scram.message(), out)).await?;
            }
            AUTH_SASL_CONTINUE if let Some(scram) = &mut scram => {
                scram.update(body.0).map_err(build_connection_error)?;
                send_message(writer, |out| frontend::sasl_response(scram.message(), out)).await?;
            }
            AUTH_SASL_FINAL if let Some(scram) = &mut scram => {
                scram.finish(body.0).map_err(build_connection_error)?;
                is_bound = must_bind;
            }
            _ => {
                return Err(build_connection_error("the server requests an unsupported authentication method"));
            }
        }
    }
}

const NO_CHANNEL_BINDING_MESSAGE: &str = "the server did not use channel binding";

fn parse_error_response(body: &[u8]) -> StreamResult<StreamError> {
    let mut fields = ByteReader(body);
    let mut sqlstate = String::new();
    let mut message = String::new();
    while let field @ 1.. = fields.read_u8()? {
        let text = String::from_utf8_lossy(fields.read_null_terminated()?).into_owned();
        match field {
            b'C' => sqlstate = text,
            b'M' => message = text,
            _ => {}
        }
    }
    Ok(match sqlstate.as_str() {
        // The slot, the publication or a WAL segment that the slot needs is missing.
        "42704" | "58P01" => StreamError::PositionLost(message),
        "55006" => Error::unavailable(format!("{message} (a dry run needs the relay to be stopped)"))
            .with_code("slot_in_use")
            .into(),
        "08P01" if message.contains("replication") => Error::needs_operator(
            "pooler_without_replication",
            message,
            "Connect to PostgreSQL itself: this pooler does not support replication connections",
        )
        .into(),
        _ => classify_server_error(&sqlstate, message).into(),
    })
}
