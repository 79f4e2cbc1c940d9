//! Where an outbox's progress is recorded.

use super::{Cursor, Outbox};

/// The kind of an outbox. The first two can be polled or read from the log, and the last needs the log.
pub enum OutboxMode {
    /// A row stops being pending when it is marked or deleted.
    RowProgress,
    /// Rows never change, and a checkpoint records which are published.
    Cursor(&'static dyn Cursor),
    /// Rows never change, and only the position in the log records which are published.
    LogOnly,
}

impl Outbox {
    /// Whether the log position is the only record of progress, so that a scan of the table cannot replace a lost one.
    pub fn relies_on_log(&self) -> bool {
        matches!(self.mode, OutboxMode::LogOnly)
    }

    /// Whether the mode is [`OutboxMode::RowProgress`].
    pub fn records_progress_in_rows(&self) -> bool {
        matches!(self.mode, OutboxMode::RowProgress)
    }

    /// Returns the cursor of [`OutboxMode::Cursor`].
    pub fn get_cursor(&self) -> Option<&'static dyn Cursor> {
        match self.mode {
            OutboxMode::Cursor(cursor) => Some(cursor),
            _ => None,
        }
    }
}
