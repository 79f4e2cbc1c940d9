//! An outbox as the catalog describes it: its columns, its order, and how its rows record progress.

mod anomalies;
mod backlog;
mod batch_size;
mod builder;
mod column_names;
mod cursor;
mod id_fetcher;
mod id_spool;
mod index;
mod inspection;
mod key_ranges;
mod mapping;
mod mode;
mod order;
mod overlap;
mod pending_ids;
mod poller;
mod progress;
mod question;
mod row_identity;
mod rows;
mod status_values;
#[cfg(test)]
pub mod test_fixtures;
mod timestamps;
mod unsettled_rows;

use std::sync::Arc;

pub use anomalies::Anomalies;
pub use backlog::{Backlog, PendingPredicate};
pub use batch_size::AdaptiveBatchSize;
pub use builder::{OutboxParts, PreviousRun};
pub use cursor::{Cursor, CursorTracker, TrackedPosition};
pub use id_fetcher::IdFetcher;
pub use id_spool::{IdSpool, IdSpoolWriter};
pub use key_ranges::KeyRangeIterator;
pub use mapping::{build_missing_column_error, find_column};
pub use mode::OutboxMode;
use order::Order;
pub use order::format_order_column_hint;
use outboxd_core::{Checkpoint, Error, Source};
pub use progress::{ProgressColumns, Transition};
pub use question::{Impact, Question, combine_questions, find_first_setting};
pub use row_identity::RowIdentity;
pub use rows::{
    EVENT_FIELDS, FetchResult, RowDecoder, apply_size_limit, build_payload_not_text_error, get_leading_cells,
};
pub use timestamps::TimestampCodec;
use unsettled_rows::UnsettledRows;

use crate::catalog::{Column, Table};
use crate::sql::{Session, Sql, sql};
use crate::{ColumnRole, Finding, Result, Tuning};

/// An outbox, as resolved from the catalog, the settings and the stored state.
pub struct Outbox {
    /// The outbox table.
    pub table: Table,
    /// The database user of the session that read the catalog.
    user: Option<String>,
    /// The rows that have been read and are not settled yet.
    pub unsettled_rows: UnsettledRows,
    /// Recent evidence that events were lost, altered or reordered outside the relay.
    pub anomalies: Arc<Anomalies>,
    /// Id order is assumed to be commit order, although no trigger enforces it.
    pub relies_on_writer_locks: bool,
    /// Whether the table has the columns that `init` creates.
    pub has_standard_columns: bool,
    /// Converts rows to events, and owns the column mapping.
    pub row_decoder: RowDecoder,
    /// The columns that record whether a row is pending.
    pub progress: ProgressColumns,
    /// The stored state of the last run.
    pub previous_run: PreviousRun,
    /// Where progress is recorded.
    pub mode: OutboxMode,
    /// Events come from the database's log, and not from polling.
    pub is_cdc: bool,
    /// The columns by which rows are sorted.
    pub order: Order,
    tuning: Tuning,
}

impl Outbox {
    /// Creates a source that polls the table. Its reads fail once the condition `guard` is false.
    pub fn create_source(
        self: &Arc<Self>,
        session: Session,
        checkpoint: Option<Checkpoint>,
        guard: Sql,
    ) -> Result<Box<dyn Source>> {
        match self.get_cursor() {
            Some(cursor) => cursor.create_source(session, self.clone(), checkpoint, guard),
            None => Ok(Box::new(poller::Poller::new(session, self.clone(), guard))),
        }
    }

    /// Returns the condition for rows that are known to be published, discarded or held. No index can serve it, so the
    /// query planner keeps using the primary key.
    pub fn build_settled_condition(&self, checkpoint: Option<&Checkpoint>) -> Result<Sql> {
        let settled = match self.get_cursor() {
            Some(cursor) => cursor.build_settled_condition(self, checkpoint)?,
            None => self.progress.build_published_condition(),
        };
        Ok(sql!("CASE WHEN {settled} THEN 1 ELSE 0 END = 1", settled))
    }

    /// Returns the column that gives a row's age: the creation time, or else the sent time.
    pub fn find_age_column(&self) -> Option<&Column> {
        self.row_decoder.mapping.get(ColumnRole::OccurredAt).or(self.row_decoder.mapping.get(ColumnRole::PublishedAt))
    }

    /// Checks the DELETE privilege with a statement that matches no rows.
    pub async fn require_delete_grant(&self, session: &mut Session) -> Result<()> {
        let result = session.execute(&self.progress.build_delete_statement("1 = 0".into())).await;
        result.map(drop).map_err(|error| self.add_delete_grant_hint(error))
    }

    /// Adds the GRANT statement as a hint, if `error` is a DELETE that was denied.
    pub fn add_delete_grant_hint(&self, error: Error) -> Error {
        let Some(user) = self.user.as_ref().filter(|_| error.is_permission_denied()) else {
            return error;
        };
        Error::needs_operator(error.code(), error.message(), format!("GRANT DELETE ON {} TO {user};", self.table.sql))
    }

    /// Describes the column mapping, the order and the progress, one per line.
    pub fn describe(&self) -> Vec<String> {
        vec![
            format!("columns: {}", self.row_decoder.mapping),
            match self.is_cdc {
                true => "order: that of the commits in the database's log".into(),
                false => format!("order: {}", self.order),
            },
            format!("progress: {}", self.progress),
        ]
    }

    /// Returns the problems that do not stop delivery, such as a missing index.
    pub async fn list_warnings(&self, session: &mut Session) -> Result<Vec<Finding>> {
        let index_warning =
            if self.records_progress_in_rows() { index::check_pending_index(session, self).await? } else { None };
        Ok([index_warning, self.order.warning.clone(), self.progress.warning.clone()].into_iter().flatten().collect())
    }
}
