//! The traits that a database driver implements to support CDC.

use std::sync::Arc;

use async_trait::async_trait;
use outboxd_core::{Error, Event, ReadRequest};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::catalog::Table;
use crate::changes::TableCaptureDriver;
use crate::pipeline::Pipeline;
use crate::sql::{Session, Sql};
use crate::store::LogPosition;
use crate::{Address, Result, Start};

/// Sets up, opens and inspects a database's replication log.
#[async_trait]
pub trait ReplicationLog: Sync {
    /// Fails if a setting or grant that CDC needs is missing. The error names it.
    async fn check(&self, session: &mut Session, database: &Address, pipeline: &Pipeline) -> Result<()>;

    /// Returns an `Unavailable` error while another program reads from the outbox's log position.
    async fn require_no_other_reader(&self, _session: &mut Session, _pipeline: &Pipeline) -> Result<()> {
        Ok(())
    }

    /// Returns the SQL for the part of [`Self::prepare`] that a migration can run.
    fn build_setup_script(&self, _table: &Table) -> Option<Sql> {
        None
    }

    /// Creates the objects that make the server retain its log for `pipeline`. It may wait for open transactions.
    ///
    /// If `start` specifies a position, that position is returned.
    async fn prepare(
        &self,
        session: &mut Session,
        database: &Address,
        pipeline: &Pipeline,
        start: Option<&Start>,
    ) -> Result<PreparedLog>;

    /// Returns the driver that captures the changes of ordinary tables.
    fn get_capture_driver(&self) -> &'static dyn TableCaptureDriver;

    /// If `guard` holds, stops the server from retaining its log for `pipeline`. Returns what was dropped.
    async fn release(&self, _session: &mut Session, _pipeline: &Pipeline, _guard: &Sql) -> Result<Option<String>> {
        Ok(None)
    }

    /// Opens a stream at `options.position`.
    async fn open(&self, session: &mut Session, options: OpenOptions<'_>) -> StreamResult<Box<dyn ChangeStream>>;

    /// Reads the lag and the retention of the log, for the stored `position`.
    async fn read_status(
        &self,
        session: &mut Session,
        pipeline: &Pipeline,
        position: Option<&LogPosition>,
    ) -> Result<LogStatus>;
}

/// The outbox's committed inserts, or the captured tables' changes, in commit order. A truncation has its own batch.
#[async_trait]
pub trait ChangeStream: Send {
    /// Returns as soon as there are rows, or at `deadline`. The rows' commits are visible to other sessions.
    async fn read(
        &mut self,
        session: &mut Session,
        request: &ReadRequest,
        deadline: ReadDeadline,
    ) -> StreamResult<LogBatch>;

    /// Returns the position just after the rows that have been returned.
    fn get_position(&self) -> LogPosition;

    /// Formats the current position as the database-specific JSON members of a change's `source`.
    fn format_source_fields(&self) -> String;

    /// Returns the offset before which every commit has been returned.
    fn get_read_offset(&self) -> LogOffset;

    /// Reads the current end of the log. Returns a [`StreamError`] if rows may have been omitted from the log.
    async fn read_end_offset(&mut self, session: &mut Session) -> StreamResult<LogOffset>;

    /// Tells the server that the log before the stored position will not be requested again.
    fn acknowledge(&mut self, _stored_position: &LogPosition) {}

    /// Ensures that the server has received the last acknowledgement.
    async fn close(&mut self) {}
}

/// An offset that increases monotonically within one server's log.
pub type LogOffset = u128;

/// The result of [`ReplicationLog::prepare`].
pub struct PreparedLog {
    /// The earliest position that can be read from.
    pub position: LogPosition,
    /// Whether `position` is the current end of the log, and was not acquired earlier.
    pub is_new: bool,
    /// Descriptions of the database objects that were created.
    pub created_objects: Vec<String>,
}

/// The parameters of [`ReplicationLog::open`].
pub struct OpenOptions<'a> {
    /// The address to connect to.
    pub database: &'a Address,
    /// The pipeline whose events are decoded.
    pub pipeline: &'a Arc<Pipeline>,
    /// The position to start from.
    pub position: &'a LogPosition,
    /// While this condition holds, any other reader of the position has lost the lease and may be evicted.
    pub eviction_guard: &'a Sql,
}

/// The limits at which [`ChangeStream::read`] returns even if it has no rows.
#[derive(Clone, Copy)]
pub struct ReadDeadline {
    /// The read returns at this time.
    pub time: Instant,
    /// The read returns when the stream has reached this offset.
    pub offset: LogOffset,
}

/// The result of [`ChangeStream::read`].
#[derive(Default)]
pub struct LogBatch {
    /// The events, in commit order.
    pub events: Vec<Event>,
    /// Whether the log lacks some values of `events`, so that their rows must be looked up in the table.
    pub is_partial: bool,
    /// This is the first batch whose rows were logged after the outbox's columns may have changed.
    pub has_new_layout: bool,
}

/// The state of the log for one outbox.
#[derive(Debug, Default, Serialize)]
pub struct LogStatus {
    /// The size of the log after the settled position, including other tables' changes.
    pub lag_bytes: Option<u64>,
    /// The size of the log that the server retains for this outbox.
    pub retained_bytes: u64,
    /// The name of the replication slot that retains the log.
    pub slot: Option<String>,
    /// The statement that drops `slot`, without a terminator. Present if `slot` is.
    #[serde(skip)]
    pub drop_slot_statement: Option<String>,
    /// The position at which another reader would resume, in the syntax of `--start`.
    pub position: Option<String>,
    /// The reason that the log cannot be read from the stored position.
    pub problem: Option<String>,
    /// Whether the stored position can be read from in spite of `problem`.
    #[serde(skip)]
    pub can_resume: bool,
}

/// The result of an operation on a [`ChangeStream`].
pub type StreamResult<T> = std::result::Result<T, StreamError>;

/// A condition that interrupts a stream. Each `String` describes the reason.
#[derive(Debug)]
pub enum StreamError {
    /// The table may have rows that are not in the log. The stream remains usable.
    UnloggedRows(String),
    /// The table may have rows that are not in the log. After a table scan, reopen the stream at this position.
    ReopenRequired(String, LogPosition),
    /// The stream's position can no longer be read from.
    PositionLost(String),
    /// Any other error.
    Failed(Error),
}

impl From<Error> for StreamError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Deserializes a driver's position. Returns [`StreamError::PositionLost`] if `position` is invalid.
pub fn parse_position<T: DeserializeOwned>(position: &LogPosition) -> StreamResult<T> {
    T::deserialize(position)
        .map_err(|error| StreamError::PositionLost(format!("the stored position in the log is damaged: {error}")))
}
