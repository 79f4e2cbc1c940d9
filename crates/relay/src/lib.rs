//! The relay: it drives [`outboxd_core::Engine`] against real databases and brokers.
//!
//! [`Relay`] publishes an outbox, and [`admin`] implements the other commands. A service can run the relay as a task:
//!
//! ```no_run
//! use outboxd_relay::brokers::Destination;
//! use outboxd_relay::{Config, Relay, RunOptions};
//!
//! # async fn serve() -> outboxd_relay::Result<()> {
//! let config = Config::from_url("postgres://app@localhost/shop")?;
//! let destination = Destination::from_url("kafka://localhost:9092", &config)?;
//! let relay = Relay::new(config, destination, RunOptions::default()).spawn();
//! relay.stop_when(tokio::signal::ctrl_c()).await?;
//! # Ok(())
//! # }
//! ```
#![warn(missing_docs)]
// Some shared code is unused when only some database or broker features are enabled.
#![cfg_attr(not(feature = "default"), allow(dead_code, unused_imports))]

mod address;
pub mod admin;
pub mod brokers;
mod catalog;
mod cdc;
mod changes;
mod config;
mod databases;
pub mod debezium;
mod discovery;
mod escape;
mod finding;
mod format_version;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod json_payload;
mod leader_loop;
mod names;
mod outbox;
mod pipeline;
mod preflight;
mod run_options;
mod runner;
mod small_file;
mod sql;
mod store;
mod task;
mod temp_file;
mod throttle;
mod time_parsing;
mod tls;

pub use address::Address;
pub use async_trait::async_trait;
pub use config::{
    AdoptedSlot, AfterPublish, Capture, ChangeSettings, ColumnRole, Config, Format, Ordering, Start, StatusValues,
    TableName, TextPayload, Tuning, parse_time_zone,
};
pub use databases::validate_address as check_database;
pub use escape::escape_controls;
pub use finding::Finding;
pub use leader_loop::{RelayState, RelayStats};
pub use names::normalize_name;
pub use outboxd_core::engine::EventVolume;
pub use outboxd_core::{
    DeliveryId, Error, ErrorKind, FailureScope, Message, PublishRequest, PublishResult, RejectionScope, Sink,
};
pub use run_options::RunOptions;
pub use runner::{Relay, RelayTask, Report};
pub use small_file::read_small_file;
pub use time_parsing::{format_duration_hint, parse_duration, parse_timestamp};
pub use tls::{Tls, TlsVerifyMode};

/// A result whose error is [`Error`].
pub type Result<T> = std::result::Result<T, outboxd_core::Error>;
