//! Reads an outbox whose rows record their own progress.
//!
//! Paging with `id > last` is wrong even under an upper bound: a transaction that commits between two batches can have
//! its first event in a range that was already read and its second in the next batch. So the ids of the pending rows
//! are listed in one snapshot, and batches are then fetched by id.

use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use foldhash::HashSet;
use outboxd_core::{Error, Event, EventBatch, ReadRequest, RowId, Source};

use super::overlap::OverlapDetector;
use super::row_identity::MAX_COMPARED_EVENT_BYTES;
use super::{IdFetcher, IdSpool, Outbox, RowIdentity};
use crate::Result;
use crate::sql::{Session, Sql, require_guard, sql};
use crate::throttle::Throttle;

/// The [`Source`] that polls a table which has no cursor.
pub struct Poller {
    session: Session,
    outbox: Arc<Outbox>,
    guard: Sql,
    id_fetcher: IdFetcher,
    /// Rows that have been returned, and are pending only because they are not settled yet.
    unsettled_row_ids: HashSet<RowId>,
    /// The last id list reached its limit, so more rows may be pending.
    is_id_list_truncated: bool,
    initial_backlog: InitialBacklog,
    spool: Option<IdSpool>,
    /// A row that was read earlier, and that the next batch fetches again. If another row has its id by then, the table
    /// was replaced, and the listed ids no longer name the first pending rows.
    sentinel: Option<(RowId, RowIdentity)>,
    /// When new rows were found to have the ids of unsettled ones. Reading waits for those to be settled, or later
    /// rows would overtake the new ones.
    replaced_at: Option<Instant>,
    idle_guard_throttle: Throttle,
    overlap_detector: Option<OverlapDetector>,
}

impl Poller {
    /// Creates a poller whose reads fail once the condition `guard` is false.
    pub fn new(session: Session, outbox: Arc<Outbox>, guard: Sql) -> Self {
        Self {
            session,
            overlap_detector: outbox.relies_on_writer_locks.then(OverlapDetector::new),
            outbox,
            guard,
            id_fetcher: IdFetcher::default(),
            unsettled_row_ids: HashSet::default(),
            is_id_list_truncated: false,
            initial_backlog: InitialBacklog::Unknown,
            spool: None,
            sentinel: None,
            replaced_at: None,
            idle_guard_throttle: Throttle::from_secs(1),
        }
    }

    async fn refresh_id_list(&mut self) -> Result<()> {
        let limit = MAX_LISTED_IDS + self.unsettled_row_ids.len();
        let mut ids = self.outbox.list_pending_ids(&mut self.session, "", limit).await?;
        self.is_id_list_truncated = ids.len() == limit;
        if let InitialBacklog::Unknown = self.initial_backlog
            && self.is_id_list_truncated
        {
            // Writers may keep every later id list at its limit, so find the end of the initial backlog now.
            let last = self.outbox.list_pending_ids(&mut self.session, " DESC", 1).await?.pop();
            self.initial_backlog = last.map_or(InitialBacklog::Listed, InitialBacklog::EndsAt);
        }
        if !self.is_id_list_truncated
            || matches!(&self.initial_backlog, InitialBacklog::EndsAt(last) if ids.contains(last))
        {
            self.initial_backlog = InitialBacklog::Listed;
        }
        let unsettled_ids: Vec<RowId> = ids.extract_if(.., |id| self.unsettled_row_ids.contains(id)).collect();
        self.sentinel = self.outbox.unsettled_rows.find_first_read(&unsettled_ids);
        self.id_fetcher.ids = ids.into();
        Ok(())
    }

    /// Returns `None` if the table has been replaced.
    async fn fetch_batch(&mut self, request: &ReadRequest) -> Result<Option<Vec<Event>>> {
        let row_decoder = &self.outbox.row_decoder;
        let mut condition = self.outbox.progress.build_unindexed_pending_condition(true);
        let listed_count = self.id_fetcher.ids.len();
        let sentinel = self.sentinel.take();
        if let Some((row_id, _)) = &sentinel {
            condition =
                sql!("({condition} OR {is_sentinel})", condition, is_sentinel = row_decoder.build_id_condition(row_id));
            self.id_fetcher.ids.push_front(row_id.clone());
        }
        let mut events = self
            .id_fetcher
            .fetch_next_batch(&mut self.session, row_decoder, request, &condition, Some(&self.guard))
            .await?;
        if let Some((row_id, identity)) = sentinel
            && events.first().is_some_and(|first| first.row == row_id)
            && !identity.matches(&self.outbox.compute_row_identity(&events.remove(0)))
        {
            return Ok(None);
        }
        // A query that returns no rows has not evaluated the guard. Check it first, so that rows which have become
        // hidden are not reported as deleted.
        if events.len() + self.id_fetcher.ids.len() < listed_count && !self.outbox.is_cdc {
            require_guard(&mut self.session, &self.guard).await?;
            self.outbox.anomalies.report(
                "pending_rows_removed",
                format!(
                    "pending rows of {} were deleted or marked by another program, and outboxd did not publish them",
                    self.outbox.table
                ),
                "Stop any other publisher, and make sure that no clean-up job deletes pending rows",
            );
        }
        if self.overlap_detector.as_mut().is_some_and(|detector| detector.has_overlap(&events)) {
            self.outbox.anomalies.report(
                "concurrent_key_writes",
                format!("concurrent transactions write events of one key to {}, so id order is not commit order and events \
                     may be reordered", self.outbox.table),
                "Unless an older row was made pending again: lock or flush the aggregate before inserting its event, use \
                 --capture cdc, or set ordering = \"best-effort\"",
            );
        }
        let last = events.last().filter(|last| self.spool.is_none() && last.size() <= MAX_COMPARED_EVENT_BYTES);
        self.sentinel = last.map(|last| (last.row.clone(), self.outbox.compute_row_identity(last)));
        Ok(Some(events))
    }

    /// Takes the next ids from the spool. Rows that are never marked would be in every id list, so all ids are listed
    /// once and spooled.
    async fn refresh_id_list_from_spool(&mut self) -> Result<()> {
        let spool = match &mut self.spool {
            Some(spool) => spool,
            None => self.spool.insert(IdSpool::from_pending_rows(&mut self.session, &self.outbox).await?),
        };
        self.id_fetcher.ids = spool.take(MAX_LISTED_IDS)?.into();
        self.is_id_list_truncated = self.id_fetcher.ids.len() == MAX_LISTED_IDS;
        self.initial_backlog = if self.is_id_list_truncated { InitialBacklog::Unknown } else { InitialBacklog::Listed };
        Ok(())
    }
}

#[async_trait]
impl Source for Poller {
    async fn read(&mut self, request: ReadRequest) -> Result<EventBatch> {
        for row_id in &request.settled_row_ids {
            self.unsettled_row_ids.remove(row_id);
        }
        if self.unsettled_row_ids.is_empty() {
            self.replaced_at = None;
        }
        if let Some(replaced_at) = self.replaced_at {
            // The wait is limited, because an event that keeps failing must not block the other keys.
            if replaced_at.elapsed() < self.outbox.tuning.replaced_rows_timeout {
                return Ok(EventBatch::default());
            }
            return Err(Error::unavailable(format!(
                "rows of {} were changed or replaced while {} events awaited the broker; reading the table again",
                self.outbox.table,
                self.unsettled_row_ids.len()
            )));
        }
        if self.id_fetcher.ids.is_empty() {
            if self.outbox.relies_on_log() {
                self.refresh_id_list_from_spool().await?;
            } else {
                self.refresh_id_list().await?;
            }
        }
        let events = if self.id_fetcher.ids.is_empty() { Some(Vec::new()) } else { self.fetch_batch(&request).await? };
        let Some(events) = events else {
            self.id_fetcher.ids.clear();
            self.initial_backlog = InitialBacklog::Unknown;
            self.replaced_at = Some(Instant::now());
            return Ok(EventBatch::default());
        };
        // The guard is evaluated only with returned rows, so a table whose rows are all hidden would look empty.
        if events.is_empty() && self.idle_guard_throttle.try_acquire() {
            require_guard(&mut self.session, &self.guard).await?;
        }
        if self.spool.is_none() {
            self.unsettled_row_ids.extend(events.iter().map(|event| event.row.clone()));
        }
        let is_caught_up = self.id_fetcher.ids.is_empty() && matches!(self.initial_backlog, InitialBacklog::Listed);
        Ok(EventBatch {
            events,
            has_more: self.is_id_list_truncated || !self.id_fetcher.ids.is_empty(),
            is_caught_up,
            ..EventBatch::default()
        })
    }
}

const MAX_LISTED_IDS: usize = 65_536;

/// How much has been listed of the rows that were pending at the first read.
enum InitialBacklog {
    Unknown,
    EndsAt(RowId),
    Listed,
}
