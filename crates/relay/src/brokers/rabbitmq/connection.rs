//! The connection to RabbitMQ, and the conversion of its errors.

use std::pin::pin;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::StreamExt;
use lapin::options::ExchangeDeclareOptions;
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use lapin::{AsyncTcpStream, Connection, ConnectionProperties, ErrorKind, Event, ExchangeKind};
use outboxd_core::Error;

use super::Settings;
use super::channel::run_publish_loop;
use crate::Result;
use crate::brokers::config::{create_connect_error, create_login_error};
use crate::brokers::publish_queue::PublishQueue;
use crate::brokers::publisher::Publisher;

#[async_trait]
impl Publisher for Settings {
    type Connection = Connection;

    async fn connect(&self, attempt: usize) -> Result<Connection> {
        let (host, port) = self.hosts[attempt % self.hosts.len()].clone();
        let connector = self.tls.as_ref().map(|tls| tls.get_connector()).transpose().map_err(Error::unavailable)?;
        let runtime = lapin::runtime::default_runtime().map_err(explain_error)?;
        let properties = ConnectionProperties::default().with_connection_name("outboxd".into());
        let reactor = runtime.clone();
        let open_stream = async move |_, _| {
            let stream = AsyncTcpStream::connect(&reactor, reactor.to_socket_addrs((host.clone(), port))).await?;
            Ok(if let Some(connector) = &connector { stream.into_openssl(connector, &host).await? } else { stream })
        };
        Connection::connector(self.uri.clone(), runtime, open_stream, properties)
            .await
            .map_err(|error| explain_connect_error(error, self.tls.is_some()))
    }

    async fn deliver(&self, connection: Connection, queue: &PublishQueue) -> Error {
        let error = tokio::select! {
            error = monitor_connection(&connection, queue) => error,
            error = run_publish_loop(&connection, &self.exchange, self.route_timeout, &self.confirmed_routes, queue) => {
                explain_error(error)
            }
        };
        queue.fail_disconnected(&error);
        error
    }
}

/// Whether the broker reports that the exchange `name` does not exist.
pub async fn is_exchange_missing(connection: &Connection, name: &str) -> bool {
    let Ok(channel) = connection.create_channel().await else { return false };
    let options = ExchangeDeclareOptions { passive: true, ..Default::default() };
    let result = channel.exchange_declare(name.into(), ExchangeKind::Topic, options, Default::default()).await;
    result.is_err_and(|error| get_soft_error(&error).is_some_and(|(kind, _)| *kind == AMQPSoftError::NOTFOUND))
}

/// Returns the kind and the broker's message if `error` is a soft error, which closes only its channel.
pub fn get_soft_error(error: &lapin::Error) -> Option<(&AMQPSoftError, &str)> {
    match error.kind() {
        ErrorKind::ProtocolError(error) if let AMQPErrorKind::Soft(kind) = error.kind() => {
            Some((kind, error.get_message().as_str()))
        }
        _ => None,
    }
}

/// Reports resource alarms to `queue` until the connection is lost, and then returns the reason.
async fn monitor_connection(connection: &Connection, queue: &PublishQueue) -> Error {
    const STATUS_POLL_INTERVAL: Duration = Duration::from_secs(1);
    let mut events = pin!(connection.events_listener());
    let mut close_error = Error::unavailable("the connection was closed");
    while connection.status().connected() {
        match tokio::time::timeout(STATUS_POLL_INTERVAL, events.next()).await {
            Ok(Some(Event::ConnectionBlocked(reason))) => {
                queue.set_last_error(Some(format!(
                    "RabbitMQ blocks publishers: {reason} (see `rabbitmq-diagnostics alarms`)"
                )));
            }
            Ok(Some(Event::ConnectionUnblocked)) => queue.set_last_error(None),
            Ok(Some(Event::Error(error))) if get_soft_error(&error).is_none() => close_error = explain_error(error),
            Ok(None) => break,
            _ => {}
        }
    }
    close_error
}

/// Converts a driver error to a transient error whose message includes the likely fix.
pub fn explain_error(error: lapin::Error) -> Error {
    let explained_error = match error.kind() {
        ErrorKind::ProtocolError(protocol_error) => match protocol_error.get_message().as_str() {
            text if text.starts_with("ACCESS_REFUSED") => create_login_error(text),
            text if text.contains("vhost") => {
                Error::unavailable(format!("{text} (end the URL with a virtual host that the user may use)"))
                    .with_code("virtual_host_not_allowed")
            }
            text => Error::unavailable(text),
        },
        _ => Error::unavailable(format_driver_error(&error)),
    };
    explained_error.with_source(error)
}

/// Like [`explain_error`], for a connection attempt, where any error but the broker's reply can be a TLS failure.
fn explain_connect_error(error: lapin::Error, is_encrypted: bool) -> Error {
    if matches!(error.kind(), ErrorKind::ProtocolError(_)) {
        return explain_error(error);
    }
    create_connect_error(format_driver_error(&error), is_encrypted).with_source(error)
}

fn format_driver_error(error: &lapin::Error) -> String {
    error.to_string().replace("IO error: ", "")
}
