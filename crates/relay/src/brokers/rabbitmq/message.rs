//! Converts a message to AMQP, with the properties that Spring AMQP reads.

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use outboxd_core::{Message, Template};

use crate::Result;
use crate::brokers::reject_event;

/// RabbitMQ's default `frame_max`, for checking a message without a connection.
pub const DEFAULT_MAX_FRAME_BYTES: usize = 128 << 10;

/// The arguments of `basic.publish`, except for the body.
#[derive(Debug)]
pub struct OutgoingMessage {
    /// The rendered `rabbitmq.exchange` template.
    pub exchange: ShortString,
    /// The message's topic.
    pub routing_key: ShortString,
    /// The AMQP properties, including the headers.
    pub properties: BasicProperties,
}

impl OutgoingMessage {
    /// Converts `message`, or rejects the event if AMQP cannot carry it. All properties must fit in one frame of
    /// `max_frame_bytes`, because a larger frame closes the connection.
    pub fn from_message(message: &Message, exchange: &Template, max_frame_bytes: usize) -> Result<Self> {
        const PERSISTENT_DELIVERY_MODE: u8 = 2;
        const PROPERTY_OVERHEAD_BYTES: usize = 1024;
        /// The name length, type tag and value length of a header table entry.
        const HEADER_OVERHEAD_BYTES: usize = 6;
        let mut exchange_name = String::new();
        exchange.render(message, None, &mut exchange_name).map_err(reject_event)?;
        if exchange_name.is_empty() && exchange.list_fields().next().is_some() {
            return Err(reject_event("the exchange name is empty, which would let the event reach any queue"));
        }
        // RabbitMQ strips these characters, so the name would select another exchange.
        if exchange_name.contains(['\r', '\n']) {
            return Err(reject_event("the exchange name has a line break"));
        }
        let mut headers = FieldTable::default();
        let mut content_type = None;
        let mut frame_bytes = PROPERTY_OVERHEAD_BYTES;
        message.try_for_each_header(|name, value| {
            frame_bytes += name.len() + value.len() + HEADER_OVERHEAD_BYTES;
            match name {
                "CC" | "BCC" => {
                    return Err(reject_event(format!("RabbitMQ would treat header {name} as further routing keys")));
                }
                // RabbitMQ closes the connection if it cannot decode one of these, and no text is a valid value.
                "x-amqp-1.0-properties" | "x-amqp-1.0-app-properties" | "x-amqp-1.0-message-annotations" => {
                    return Err(reject_event(format!(
                        "RabbitMQ would decode header {name} as binary AMQP 1.0; rename the header"
                    )));
                }
                _ if name.eq_ignore_ascii_case(Message::CONTENT_TYPE_HEADER) => {
                    content_type = Some(to_short_string("content type", value)?);
                }
                _ => {
                    headers.insert(to_short_string("header name", name)?, AMQPValue::LongString(value.into()));
                }
            }
            Ok(())
        })?;
        if frame_bytes > max_frame_bytes {
            return Err(reject_event(format!(
                "the headers are too large for one frame of {max_frame_bytes} bytes; move them to the payload"
            )));
        }
        let id = to_short_string("id", &message.unique_id())?;
        let mut properties = BasicProperties::default()
            .with_delivery_mode(PERSISTENT_DELIVERY_MODE)
            .with_message_id(id)
            .with_headers(headers);
        if let Some(content_type) = content_type {
            properties = properties.with_content_type(content_type);
        }
        if let Some(event_type) = &message.event.event_type {
            properties = properties.with_type(to_short_string("type", event_type)?);
        }
        if let Some(seconds) = message.occurred_at.and_then(|time| time.as_second().try_into().ok()) {
            properties = properties.with_timestamp(seconds);
        }
        Ok(Self {
            exchange: to_short_string("exchange", &exchange_name)?,
            routing_key: to_short_string("routing key", &message.topic)?,
            properties,
        })
    }
}

/// Converts `text` to an AMQP short string. The rejection for a longer text names `field_name`.
pub fn to_short_string(field_name: &str, text: &str) -> Result<ShortString> {
    ShortString::try_new(text)
        .map_err(|_| reject_event(format!("the {field_name} has {} bytes, and AMQP carries at most 255", text.len())))
}
