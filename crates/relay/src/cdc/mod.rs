//! Change data capture: reads events from the database's log, and keeps the table's own progress up to date.

mod deduplicator;
mod log;
mod log_reader;
mod reconciliation;
mod setup;
mod snapshot;
mod source;

pub use log::{
    ChangeStream, LogBatch, LogOffset, LogStatus, OpenOptions, PreparedLog, ReadDeadline, ReplicationLog, StreamError,
    StreamResult, parse_position,
};
pub use setup::{check, disable_cdc, initialize, resolve_start};
pub use source::{CdcSource, START_OVER_HINT, SourceMode};
