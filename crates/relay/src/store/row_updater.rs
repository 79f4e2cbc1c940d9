//! Updates the outbox's rows. A row that is locked, or that rejects its update, must not block the others.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use outboxd_core::{Error, ErrorKind, RowId};

use crate::Result;
use crate::outbox::{Outbox, Transition};
use crate::sql::{Cell, Session, Sql, sql};
use crate::throttle::Throttle;

/// The row ids to update, for each of [`TRANSITIONS`].
pub type RowUpdates = [Vec<RowId>; 4];

/// The transitions, in the order in which one row can go through them.
const TRANSITIONS: [Transition; 4] =
    [Transition::Held, Transition::Rejected, Transition::Released, Transition::Published];

const RETRY_INTERVAL_SECS: u64 = 1;
const ALERT_INTERVAL_SECS: u64 = 60;
/// How long a competing writer is still reported after it was last logged.
const COMPETING_WRITER_WINDOW: Duration = Duration::from_secs(300);

/// Records transitions on outbox rows, and retries the updates that it had to defer.
pub struct RowUpdater {
    outbox: Arc<Outbox>,
    deferred_updates: RowUpdates,
    /// The number of rows in `deferred_updates` whose update failed. The others are only locked.
    failed_row_count: usize,
    retry_throttle: Throttle,
    failure_alert_throttle: Throttle,
    competing_writer_alert_throttle: Throttle,
    /// Whether a statement matched more rows than it had ids. No part of such a statement may be committed.
    has_duplicate_ids: bool,
}

impl RowUpdater {
    /// Creates an updater with no deferred updates.
    pub fn new(outbox: Arc<Outbox>) -> Self {
        Self {
            outbox,
            deferred_updates: RowUpdates::default(),
            failed_row_count: 0,
            retry_throttle: Throttle::from_secs(RETRY_INTERVAL_SECS),
            failure_alert_throttle: Throttle::from_secs(ALERT_INTERVAL_SECS),
            competing_writer_alert_throttle: Throttle::from_secs(ALERT_INTERVAL_SECS),
            has_duplicate_ids: false,
        }
    }

    /// Iterates over the ids of the rows that have a deferred update.
    pub fn iter_deferred_row_ids(&self) -> impl Iterator<Item = &RowId> {
        self.deferred_updates.iter().flatten()
    }

    /// Whether a competing writer was logged within [`COMPETING_WRITER_WINDOW`].
    pub fn has_competing_writer(&self) -> bool {
        self.competing_writer_alert_throttle.was_acquired_within(COMPETING_WRITER_WINDOW)
    }

    /// Applies all of `updates`, or fails.
    pub async fn apply_all(&mut self, session: &mut Session, updates: &RowUpdates) -> Result<()> {
        for (transition, rows) in TRANSITIONS.into_iter().zip(updates) {
            if self.outbox.progress.records_transition(transition) {
                let rows = self.retain_unchanged(session, transition, rows.clone()).await?;
                self.update_rows(session, transition, &rows).await?;
            }
        }
        Ok(())
    }

    /// Applies the `updates` that are possible now, and defers the rest. Also retries deferred updates when they are
    /// due.
    pub async fn apply_or_defer(&mut self, session: &mut Session, mut updates: RowUpdates) -> Result<()> {
        if self.retry_throttle.try_acquire() {
            for (rows, deferred_rows) in updates.iter_mut().zip(&mut self.deferred_updates) {
                rows.append(deferred_rows);
            }
            self.failed_row_count = 0;
        }
        for (index, (transition, rows)) in TRANSITIONS.into_iter().zip(updates).enumerate() {
            if !self.outbox.progress.records_transition(transition) {
                continue;
            }
            let rows = self.retain_unchanged(session, transition, rows).await?;
            let mut blocked = find_locked_rows(session, &self.outbox, &rows).await?;
            if let Some(row) = blocked.iter().min() {
                self.log_update_failure(
                    row,
                    "row_locked",
                    "another transaction has it locked, which `outboxd status` may name",
                );
            }
            blocked.extend(self.iter_deferred_row_ids().cloned());
            let (blocked_rows, unblocked_rows): (Vec<_>, Vec<_>) =
                rows.into_iter().partition(|row| blocked.contains(row));
            let failed_rows = self.update_rows_with_bisection(session, transition, &unblocked_rows).await?;
            self.failed_row_count += failed_rows.len();
            self.deferred_updates[index].extend(blocked_rows.into_iter().chain(failed_rows));
        }
        Ok(())
    }

    /// Updates `rows`, bisecting each batch that fails. Returns the single rows whose update fails.
    async fn update_rows_with_bisection(
        &mut self,
        session: &mut Session,
        transition: Transition,
        rows: &[RowId],
    ) -> Result<Vec<RowId>> {
        const MAX_FAILED_ROWS: usize = 100;
        let mut batches = vec![rows];
        let mut failed_rows = Vec::new();
        while let Some(batch) = batches.pop().filter(|batch| !batch.is_empty()) {
            session.run_script(&SAVEPOINT.into()).await?;
            let Err(error) = self.update_rows(session, transition, batch).await else { continue };
            let is_row_error = error.is_fatal() && !is_table_wide_error(&error) && !self.has_duplicate_ids;
            if !is_row_error || failed_rows.len() + self.failed_row_count >= MAX_FAILED_ROWS {
                return Err(error);
            }
            session.run_script(&ROLLBACK_TO_SAVEPOINT.into()).await?;
            match batch {
                [row] => {
                    self.log_update_failure(row, error.code(), &error.to_string());
                    failed_rows.push(row.clone());
                }
                _ => batches.extend(batch.chunks(batch.len().div_ceil(2))),
            }
        }
        Ok(failed_rows)
    }

    /// Returns those of `rows` that are still the rows that were read. The held table checks its own rows.
    async fn retain_unchanged(
        &mut self,
        session: &mut Session,
        transition: Transition,
        mut rows: Vec<RowId>,
    ) -> Result<Vec<RowId>> {
        if !matches!(transition, Transition::Published | Transition::Held) {
            return Ok(rows);
        }
        let deleted_count = self.outbox.retain_unchanged_rows(session, &mut rows).await?;
        // The log also has rows that the application deleted again.
        if transition == Transition::Published && !self.outbox.is_cdc {
            self.log_competing_writer(deleted_count);
        }
        Ok(rows)
    }

    async fn update_rows(&mut self, session: &mut Session, transition: Transition, rows: &[RowId]) -> Result<()> {
        /// A trigger can undo an update that the server reports as applied, so this many rows are read back.
        const READ_BACK_ROW_COUNT: usize = 64;
        let changed_count = record_transition(session, &self.outbox, transition, rows).await?;
        let Some(changed_count) =
            changed_count.filter(|_| matches!(transition, Transition::Published | Transition::Held))
        else {
            return Ok(());
        };
        if changed_count > rows.len() {
            self.has_duplicate_ids = true;
            return Err(self.outbox.build_duplicate_id_error());
        }
        let missed_count = rows.len() - changed_count;
        let Outbox { table, row_decoder, progress, .. } = &*self.outbox;
        // A reported delete needs no read-back: a row with the same id would be a new row.
        let is_delete =
            progress.deletes_rows && (transition == Transition::Published || progress.get_marker_column().is_none());
        let read_back = match missed_count {
            0 if is_delete => &[],
            0 => &rows[..rows.len().min(READ_BACK_ROW_COUNT)],
            _ => rows,
        };
        for id_condition in row_decoder.build_chunked_id_conditions(read_back) {
            let query =
                build_select(session, &self.outbox, progress.build_unindexed_pending_condition(true), id_condition);
            // Rows that stay pending would be published again and again.
            if session.fetch_all::<bool>(&query).await?.contains(&true) {
                let message = format!("published rows of {table} are still pending after they were settled");
                return Err(Error::new(ErrorKind::IneffectiveWrite, message).with_hint(ALLOW_UPDATES_HINT));
            }
        }
        if transition == Transition::Published {
            self.log_competing_writer(missed_count);
        }
        Ok(())
    }

    fn log_competing_writer(&mut self, row_count: usize) {
        if row_count > 0 && self.competing_writer_alert_throttle.try_acquire() {
            tracing::error!(
                code = "competing_writer",
                row_count,
                "{row_count} published rows of {} were already marked or gone, so another publisher seems to be \
                 running. Stop it: events are being repeated, and may be out of order",
                self.outbox.table
            );
        }
    }

    fn log_update_failure(&mut self, row: &RowId, cause: &'static str, reason: &str) {
        if self.failure_alert_throttle.try_acquire() {
            let table = &self.outbox.table;
            let row = row.to_string();
            tracing::warn!(
                code = "row_update_deferred",
                cause,
                row_id = %row,
                "row {} of {table} cannot be marked yet, and a restart would repeat it: {reason}",
                row.escape_debug()
            );
        }
    }
}

/// Whether `error` applies to every row of the table, so that deferring single rows cannot help.
pub fn is_table_wide_error(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::IneffectiveWrite)
}

/// Records `transition` on `rows`. Returns the changed row count, or `None` if the outbox does not record `transition`.
pub async fn record_transition(
    session: &mut Session,
    outbox: &Outbox,
    transition: Transition,
    rows: &[RowId],
) -> Result<Option<usize>> {
    if !outbox.progress.records_transition(transition) {
        return Ok(None);
    }
    let mut changed_count = 0;
    for id_condition in outbox.row_decoder.build_chunked_id_conditions(rows) {
        if let Some(statement) = outbox.progress.build_transition_statement(transition, id_condition) {
            changed_count += session.execute(&statement).await? as usize;
        }
    }
    Ok(Some(changed_count))
}

/// Returns those of `rows` that another transaction has locked. It locks the others, so it needs a transaction.
pub async fn find_locked_rows(session: &mut Session, outbox: &Outbox, rows: &[RowId]) -> Result<HashSet<RowId>> {
    let mut locked = HashSet::default();
    let Some(skip_locked) = session.dialect.skip_locked else { return Ok(locked) };
    // An id that cannot be decoded does not end the scan.
    let decode_row = |cells: &[Cell<'_>]| -> Result<Result<RowId>> {
        let id_cell = cells.first().copied().unwrap_or_default();
        Ok(outbox.row_decoder.decode_row_id(id_cell))
    };
    for id_condition in outbox.row_decoder.build_chunked_id_conditions(rows) {
        let existing_query = build_select(session, outbox, outbox.row_decoder.build_id_expression(), id_condition);
        session.run_script(&SAVEPOINT.into()).await?;
        let unlocked_query = sql!("{existing_query} {skip_locked}", existing_query = &existing_query, skip_locked);
        let unlocked = match session.fetch_with(&unlocked_query, decode_row).await {
            // A user who has only the DELETE privilege cannot run a locking read, and must wait for the locks.
            Err(error) if error.is_permission_denied() => {
                session.run_script(&ROLLBACK_TO_SAVEPOINT.into()).await?;
                return Ok(locked);
            }
            result => result?.into_iter().collect::<Result<HashSet<_>>>()?,
        };
        let existing = session.fetch_with(&existing_query, decode_row).await?;
        locked.extend(existing.into_iter().flatten().filter(|row| !unlocked.contains(row)));
    }
    Ok(locked)
}

fn build_select(session: &Session, outbox: &Outbox, column: Sql, condition: Sql) -> Sql {
    let table = sql!(session.dialect.table_with_primary_key_hint, table = &outbox.table.sql);
    sql!("SELECT {column} FROM {table} WHERE {rows}", column, table, rows = condition)
}

const ALLOW_UPDATES_HINT: &str = "Let this user change them: check row security and triggers";
const SAVEPOINT: &str = "SAVEPOINT outboxd";
const ROLLBACK_TO_SAVEPOINT: &str = "ROLLBACK TO SAVEPOINT outboxd";
