//! Delivery to each kind of broker, and its failure modes.

mod cloud_events;
mod disconnects;
mod durability;
mod error_text;
mod failing_topics;
mod http;
mod json_lines;
mod kafka;
mod nats;
mod outages;
mod probes;
mod rabbitmq;
mod rabbitmq_stall;
mod redis;
mod suite;
