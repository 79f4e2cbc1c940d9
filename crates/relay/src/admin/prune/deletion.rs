//! Deletes each batch in a short transaction that does not wait for locks.

use std::time::{Duration, Instant};

use foldhash::HashSet;
use outboxd_core::{Error, RowId};

use super::PruneResult;
use crate::Result;
use crate::outbox::Outbox;
use crate::sql::{Session, Sql};
use crate::store::find_locked_rows;

const IDLE_TRANSACTION_TIMEOUT: Duration = Duration::from_secs(5);
/// Rows may be large, so the first batch is small.
const INITIAL_BATCH_SIZE: usize = 256;
const MIN_BATCH_SIZE: usize = 64;
const MAX_BATCH_SIZE: usize = 4096;
/// The batch size doubles after a faster deletion, and halves after one that takes over three times as long.
const TARGET_DURATION: Duration = Duration::from_millis(150);
/// Replaces [`TARGET_DURATION`] on a database with a global write lock, where a deletion blocks every writer.
const GLOBAL_LOCK_TARGET_DURATION: Duration = Duration::from_millis(15);

/// Deletes rows in batches of adaptive size, and tracks the rows that it cannot delete.
pub struct BatchDeleter {
    batch_size: usize,
    /// The rows that could not be deleted in the current scan.
    undeletable_row_ids: HashSet<RowId>,
    /// The rows that could not be deleted in the previous scan.
    previous_undeletable_row_ids: HashSet<RowId>,
}

#[derive(Clone, Copy, PartialEq)]
enum TransactionMode {
    Commit,
    RollBack,
}

impl Default for BatchDeleter {
    fn default() -> Self {
        Self {
            batch_size: INITIAL_BATCH_SIZE,
            undeletable_row_ids: HashSet::default(),
            previous_undeletable_row_ids: HashSet::default(),
        }
    }
}

impl BatchDeleter {
    /// Returns the number of rows to scan for the next batch.
    pub fn get_batch_size(&self) -> usize {
        self.batch_size
    }

    /// Doubles the batch size after a batch with no prunable row.
    pub fn record_empty_batch(&mut self) {
        self.set_batch_size(self.batch_size * 2);
    }

    /// Starts a new scan of the table. Fails if the database user lacks the DELETE privilege.
    pub async fn begin_scan(&mut self, session: &mut Session, outbox: &Outbox) -> Result<()> {
        self.previous_undeletable_row_ids = std::mem::take(&mut self.undeletable_row_ids);
        outbox.require_delete_grant(session).await
    }

    /// Returns those of `ids` that the previous scan could not delete, and that a rolled-back deletion still cannot.
    pub async fn recheck_undeletable_rows(
        &mut self,
        session: &mut Session,
        outbox: &Outbox,
        ids: &[RowId],
        guard: &Sql,
        result: &mut PruneResult,
    ) -> Result<Vec<RowId>> {
        let mut retried_ids: Vec<RowId> =
            ids.iter().filter(|id| self.previous_undeletable_row_ids.contains(id)).cloned().collect();
        if !retried_ids.is_empty() {
            self.delete_with_bisection(session, outbox, retried_ids.clone(), guard, TransactionMode::RollBack, result)
                .await?;
            retried_ids.retain(|id| self.undeletable_row_ids.contains(id));
        }
        Ok(retried_ids)
    }

    /// Deletes those of `ids` that still satisfy `guard`, and returns their count.
    ///
    /// If the batch fails, some rows may remain, so the retry keeps `referenced_row_ids`, which the checkpoint then
    /// needs.
    pub async fn delete_rows(
        &mut self,
        session: &mut Session,
        outbox: &Outbox,
        mut ids: Vec<RowId>,
        guard: &Sql,
        referenced_row_ids: &[RowId],
        result: &mut PruneResult,
    ) -> Result<u64> {
        let started_at = Instant::now();
        let has_global_write_lock = session.dialect.has_global_write_lock;
        let Ok(deleted_count) = try_delete_rows(session, outbox, &ids, guard, TransactionMode::Commit).await else {
            ids.retain(|id| !referenced_row_ids.contains(id));
            return self.delete_with_bisection(session, outbox, ids, guard, TransactionMode::Commit, result).await;
        };
        let elapsed = started_at.elapsed();
        self.record_deletion(elapsed, has_global_write_lock);
        if has_global_write_lock {
            // A writer that finds the lock taken sleeps and retries, so the lock must be free most of the time.
            tokio::time::sleep(elapsed * 2).await;
        }
        Ok(deleted_count)
    }

    /// Deletes `ids` except the locked rows, and isolates by bisection the rows that the database refuses to delete.
    async fn delete_with_bisection(
        &mut self,
        session: &mut Session,
        outbox: &Outbox,
        mut ids: Vec<RowId>,
        guard: &Sql,
        mode: TransactionMode,
        result: &mut PruneResult,
    ) -> Result<u64> {
        /// More failures than this indicate a cause that is not specific to the rows, and end the scan.
        const MAX_FAILED_ROW_COUNT: u64 = 1000;
        const MAX_TRACKED_ROW_COUNT: usize = 100_000;
        session.begin(IDLE_TRANSACTION_TIMEOUT).await?;
        let locked_ids = find_locked_rows(session, outbox, &ids).await?;
        session.roll_back().await?;
        ids.retain(|id| !locked_ids.contains(id));
        result.locked_count += locked_ids.len() as u64;
        let available_capacity = MAX_TRACKED_ROW_COUNT.saturating_sub(self.undeletable_row_ids.len());
        self.undeletable_row_ids.extend(locked_ids.into_iter().take(available_capacity));
        let mut parts = vec![&ids[..]];
        let mut deleted_count = 0;
        while let Some(part) = parts.pop() {
            let started_at = Instant::now();
            match (try_delete_rows(session, outbox, part, guard, mode).await, part) {
                (Ok(row_count), _) => deleted_count += row_count,
                (Err(error), _) if error.is_transient() => return Err(error),
                (Err(error), [id]) => {
                    let error = Error::needs_operator(
                        "row_not_deletable",
                        format!("row {} cannot be deleted: {}", id.to_string().escape_debug(), error.message()),
                        "Delete the rows that reference this row, or change the constraint or trigger",
                    );
                    self.undeletable_row_ids.insert(id.clone());
                    result.failed_count += 1;
                    result.skipped_rows_duration += started_at.elapsed();
                    let first_error = result.first_error.get_or_insert(error);
                    if result.failed_count > MAX_FAILED_ROW_COUNT {
                        return Err(first_error.clone());
                    }
                }
                (Err(_), _) => parts.extend([&part[part.len() / 2..], &part[..part.len() / 2]]),
            }
        }
        Ok(deleted_count)
    }

    /// Adapts the batch size to the `elapsed` time of a successful deletion.
    fn record_deletion(&mut self, elapsed: Duration, has_global_write_lock: bool) {
        let target_duration = if has_global_write_lock { GLOBAL_LOCK_TARGET_DURATION } else { TARGET_DURATION };
        if elapsed < target_duration {
            self.set_batch_size(self.batch_size * 2);
        } else if elapsed > target_duration * 3 {
            self.set_batch_size(self.batch_size / 2);
        }
    }

    fn set_batch_size(&mut self, size: usize) {
        self.batch_size = size.clamp(MIN_BATCH_SIZE, MAX_BATCH_SIZE);
    }
}

/// Deletes those of `ids` that satisfy `guard`, and returns the committed count. Leaves no transaction open.
async fn try_delete_rows(
    session: &mut Session,
    outbox: &Outbox,
    ids: &[RowId],
    guard: &Sql,
    mode: TransactionMode,
) -> Result<u64> {
    let mut deleted_count = 0;
    for id_condition in outbox.row_decoder.build_chunked_id_conditions(ids) {
        session.begin(IDLE_TRANSACTION_TIMEOUT).await?;
        session.set_lock_timeout().await?;
        match session.execute(&outbox.progress.build_delete_statement(Sql::join([&id_condition, guard], " AND "))).await
        {
            Ok(row_count) if mode == TransactionMode::Commit => {
                session.commit().await?;
                deleted_count += row_count;
            }
            delete_result => {
                let rollback_result = session.roll_back().await;
                delete_result?;
                rollback_result?;
            }
        }
    }
    Ok(deleted_count)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_batch_sizes<const N: usize>(durations_millis: [u64; N], has_global_write_lock: bool) -> [usize; N] {
        let mut deleter = BatchDeleter::default();
        durations_millis.map(|millis| {
            deleter.record_deletion(Duration::from_millis(millis), has_global_write_lock);
            deleter.get_batch_size()
        })
    }

    #[test]
    fn batch_size_doubles_below_the_target_duration_and_halves_above_three_times_it() {
        assert_eq!(list_batch_sizes([149, 150, 450, 451], false), [512, 512, 512, 256]);
        assert_eq!(list_batch_sizes([14, 15, 45, 46], true), [512, 512, 512, 256]);
    }

    #[test]
    fn batch_size_stays_within_its_limits() {
        assert_eq!(list_batch_sizes([1; 5], false), [512, 1024, 2048, 4096, 4096]);
        assert_eq!(list_batch_sizes([1000; 3], false), [128, 64, 64]);
    }
}
