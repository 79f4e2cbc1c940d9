//! The decision logic of outboxd: events, routing, and the engine that preserves order and tracks progress.
//!
//! This crate performs no I/O and reads no clock. An event flows from a [`Source`] through the [`Engine`] to a
//! [`Sink`], and its result is recorded in a [`Store`].
#![warn(missing_docs)]

mod backoff;
mod encoder;
pub mod engine;
mod error;
mod event;
mod message;
mod quotation;
mod routing;
mod sink;
mod source;
mod store;

pub use backoff::Backoff;
pub use encoder::{EncodedMessage, EncodedValue, Encoder};
pub use engine::Engine;
pub use error::{Error, ErrorKind, FailureScope, RejectionScope};
pub use event::{Event, KeyHash, RowId, SmallString};
pub use message::Message;
pub use quotation::{append_quotation, strip_quotation};
pub use routing::{Field, Router, Routes, SinkCapabilities, Template, UnroutableEvent, convert_to_timestamp};
pub use sink::{DeliveryId, PublishRequest, PublishResult, Sink};
pub use source::{EventBatch, Position, ReadRequest, Source};
pub use store::{
    Checkpoint, DiscardState, HeldBatch, HeldEvent, HeldKeySummary, HeldRange, HeldRef, HeldSeq, LoadRequest,
    Rejection, SettleRequest, SettleResponse, Store,
};
