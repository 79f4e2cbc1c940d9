//! Deletes old rows that are known to be settled, scanning the primary key in small batches.

mod deletion;
mod scan;

use std::time::{Duration, Instant};

use deletion::BatchDeleter;
use foldhash::HashSet;
use outboxd_core::{Error, RowId};
use scan::{ScannedRow, TableScan};

use super::archive::Archive;
use super::{Admin, build_full_batch_request};
use crate::outbox::{IdFetcher, Outbox};
use crate::run_options::Retention;
use crate::sql::Sql;
use crate::{Result, preflight};

/// The result of one scan of the table.
#[derive(Debug, Default)]
pub struct PruneResult {
    /// The number of deleted rows, or in a dry run the number that would be deleted.
    pub deleted_count: u64,
    /// The number of prunable rows that another transaction has locked.
    pub locked_count: u64,
    /// The number of prunable rows that the database refused to delete, for example because of a foreign key.
    pub failed_count: u64,
    /// The error for the first row in `failed_count`.
    pub first_error: Option<Error>,
    /// The time spent on rows that were not deleted.
    pub skipped_rows_duration: Duration,
}

/// Deletes the settled rows that are older than the retention age, and optionally archives them first.
pub struct Pruner {
    retention: Retention,
    archive: Option<Archive>,
    is_dry_run: bool,
    deleter: BatchDeleter,
}

impl Retention {
    /// Checks that the archive directory is writable. This is separate from the preflight checks, because a full disk
    /// must not stop a relay from publishing.
    pub(crate) fn check_archive(&self) -> Result<()> {
        match &self.archive {
            Some(directory) => Archive::check_writable(directory),
            None => Ok(()),
        }
    }
}

impl Pruner {
    /// Creates a pruner that applies `retention`.
    pub fn new(retention: Retention) -> Self {
        let archive = retention.archive.clone().map(Archive::new);
        Self { retention, archive, is_dry_run: false, deleter: BatchDeleter::default() }
    }

    /// Creates a pruner that counts rows, and neither archives nor deletes them.
    pub fn new_dry_run(retention: Retention) -> Self {
        Self { is_dry_run: true, ..Self::new(retention) }
    }

    /// Scans the table once, and calls `on_batch` with each batch's deleted row count. Dropping the future is safe.
    pub async fn prune(&mut self, admin: &mut Admin, mut on_batch: impl FnMut(u64) + Send) -> Result<PruneResult> {
        let outbox = &admin.pipeline.require_outbox("prune")?.clone();
        preflight::check_retention(&self.retention, &admin.pipeline)?;
        admin.last_run.require_same_progress(outbox)?;
        preflight::require_prunable(&mut admin.session, &admin.config, &admin.pipeline).await?;
        if !self.is_dry_run {
            self.retention.check_archive()?;
            self.deleter.begin_scan(&mut admin.session, outbox).await?;
        }
        let mut scan = TableScan::start(&mut admin.session, outbox, self.retention.age).await?;
        let mut state = admin.read_state().await?;
        let mut result = PruneResult::default();
        // The rows that the checkpoint references may be deleted only if no row with a lower id remains.
        let mut has_kept_rows = false;
        loop {
            let started_at = Instant::now();
            let Some(rows) = scan.next_batch(&mut admin.session, outbox, &state, self.deleter.get_batch_size()).await?
            else {
                return Ok(result);
            };
            let prunable_ids: Vec<RowId> =
                rows.iter().filter(|row| row.is_prunable).map(|row| row.id.clone()).collect();
            if prunable_ids.is_empty() {
                result.skipped_rows_duration += started_at.elapsed();
                has_kept_rows = true;
                self.deleter.record_empty_batch();
                continue;
            }
            // Read the held rows before the state, so that a row that `held restore` moves meanwhile is seen as held or
            // as pending.
            let held_ids = admin.held_table.find_held_row_ids(&mut admin.session, &prunable_ids).await?;
            state = admin.read_state().await?;
            let checkpoint = state.checkpoint.as_ref();
            let is_settled = outbox.build_settled_condition(checkpoint)?;
            // Without this check, every scan would archive an undeletable row again.
            let undeletable_ids = match self.archive {
                Some(_) => {
                    self.deleter
                        .recheck_undeletable_rows(&mut admin.session, outbox, &prunable_ids, &is_settled, &mut result)
                        .await?
                }
                None => Vec::new(),
            };
            let kept_ids: HashSet<RowId> = held_ids.into_iter().chain(undeletable_ids).collect();
            let referenced_row_ids = match outbox.get_cursor() {
                Some(cursor) => cursor.list_referenced_rows(checkpoint)?,
                None => Vec::new(),
            };
            let mut ids = Vec::new();
            for ScannedRow { id, is_prunable } in rows {
                if !is_prunable || kept_ids.contains(&id) || (has_kept_rows && referenced_row_ids.contains(&id)) {
                    has_kept_rows = true;
                } else {
                    ids.push(id);
                }
            }
            let selected_count = ids.len() as u64;
            let mut deleted_count = selected_count;
            if !self.is_dry_run {
                if let Some(archive) = &mut self.archive {
                    ids = archive_rows(admin, outbox, archive, ids, &is_settled).await?;
                }
                let server_guard = checkpoint.map(|_| state.build_server_guard(admin.session.dialect)).transpose()?;
                let guard = Sql::join([is_settled].into_iter().chain(server_guard), " AND ");
                deleted_count = self
                    .deleter
                    .delete_rows(&mut admin.session, outbox, ids, &guard, &referenced_row_ids, &mut result)
                    .await?;
            }
            has_kept_rows |= deleted_count < selected_count;
            result.deleted_count += deleted_count;
            on_batch(deleted_count);
        }
    }
}

/// Archives the settled rows among `ids`, and returns the ids of those whose events were archived in full.
async fn archive_rows(
    admin: &mut Admin,
    outbox: &Outbox,
    archive: &mut Archive,
    ids: Vec<RowId>,
    is_settled: &Sql,
) -> Result<Vec<RowId>> {
    let mut id_fetcher = IdFetcher::default();
    let mut archived_ids = Vec::new();
    let mut events = Vec::new();
    let mut buffered_bytes = 0;
    id_fetcher.ids = ids.into();
    while !id_fetcher.ids.is_empty() {
        let batch = id_fetcher
            .fetch_next_batch(&mut admin.session, &outbox.row_decoder, &build_full_batch_request(), is_settled, None)
            .await?;
        for event in batch.into_iter().filter(|event| event.decode_error.is_none()) {
            if event.omitted_bytes > 0 {
                let row = event.row.to_string();
                tracing::warn!(
                    code = "event_too_large",
                    row_id = row.as_str(),
                    "row {} is kept, since it exceeds max_event_size and cannot be archived",
                    row.escape_debug()
                );
                continue;
            }
            buffered_bytes += event.size();
            archived_ids.push(event.row.clone());
            events.push(event);
        }
        if !events.is_empty() && (buffered_bytes >= build_full_batch_request().max_bytes || id_fetcher.ids.is_empty()) {
            archive.append(admin.pipeline.clone(), std::mem::take(&mut events)).await?;
            buffered_bytes = 0;
        }
    }
    Ok(archived_ids)
}
