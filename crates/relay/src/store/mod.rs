//! outboxd's own tables, and the fenced transaction that records progress.

mod cdc_checkpoint;
mod destination;
mod discards;
mod heartbeat_file;
mod held;
mod last_run;
mod leader_status;
mod lease;
mod pipeline;
mod row_updater;
mod signals;
mod state;
mod tables;

use std::sync::Arc;

use async_trait::async_trait;
pub use cdc_checkpoint::{CdcCheckpoint, LogPosition};
pub use destination::RecordedDestination;
pub use discards::{DiscardRecords, log_discard};
pub use held::{HeldRow, HeldTable, OperatorRequest};
pub use last_run::LastRun;
pub use leader_status::LeaderStatus;
pub use lease::{Lease, LeaseUpdate};
use outboxd_core::{DiscardState, HeldBatch, LoadRequest, RowId, SettleRequest, SettleResponse, Store};
pub use pipeline::{RecordedTable, assign_pipeline, find_orphans, find_pipelines_in_other_schemas};
use row_updater::{RowUpdater, RowUpdates};
pub use row_updater::{find_locked_rows, record_transition};
pub use signals::Signals;
pub use state::{PipelineState, read_cdc_checkpoint, read_last_run};
pub use tables::StateTables;
use tokio::sync::watch;

use crate::Result;
use crate::outbox::Transition;
use crate::pipeline::Pipeline;
use crate::sql::Session;
use crate::throttle::Throttle;

const SIGNAL_READ_INTERVAL_SECS: u64 = 1;

/// The [`Store`] that records settlements in the outbox's database, under the lease.
pub struct SqlStore {
    session: Session,
    pipeline: Arc<Pipeline>,
    held_table: HeldTable,
    /// Absent if the events have no rows.
    row_updater: Option<RowUpdater>,
    lease: Lease,
    /// The label of the destination, if it is a real broker. It is stored, and then cleared, at the first confirmation.
    broker: Option<String>,
    leader_status_provider: Box<dyn Fn() -> LeaderStatus + Send>,
    stored_leader_status: Option<LeaderStatus>,
    signals: watch::Sender<Signals>,
    signal_read_throttle: Throttle,
}

impl SqlStore {
    /// Creates the store. Each settlement calls `leader_status_provider`, and stores the status if it has changed.
    pub fn new(
        session: Session,
        pipeline: Arc<Pipeline>,
        lease: Lease,
        broker: Option<String>,
        leader_status_provider: impl Fn() -> LeaderStatus + Send + 'static,
    ) -> Self {
        let held_table = HeldTable::new(session.dialect, pipeline.clone());
        let row_updater = pipeline.get_outbox().cloned().map(RowUpdater::new);
        Self {
            session,
            pipeline,
            held_table,
            row_updater,
            lease,
            broker,
            leader_status_provider: Box::new(leader_status_provider),
            stored_leader_status: None,
            signals: watch::Sender::default(),
            signal_read_throttle: Throttle::from_secs(SIGNAL_READ_INTERVAL_SECS),
        }
    }

    /// Returns a receiver of the signals that other relays write to the state row. `initial` has their values from when
    /// the lease was acquired.
    pub fn watch_signals(&self, initial: Signals) -> watch::Receiver<Signals> {
        self.signals.send_replace(initial);
        self.signals.subscribe()
    }

    /// Applies `request` to the held table. Also returns the updates that the outbox's rows need.
    async fn update_held_table(
        &mut self,
        request: &SettleRequest,
        rows: &PendingRows,
    ) -> Result<(SettleResponse, RowUpdates)> {
        let Self { session, held_table, .. } = self;
        let mut response = SettleResponse {
            dropped_bytes: held_table.insert(session, &request.held).await?,
            ..SettleResponse::default()
        };
        held_table.record_rejections(session, &request.rejections).await?;
        let rejected_seqs: Vec<_> = request.rejections.iter().map(|rejection| rejection.held.seq).collect();
        let rejected_rows = held_table.list_rows_to_mark(session, &rejected_seqs, Transition::Rejected).await?;
        let released_seqs: Vec<_> = request.released.iter().map(|released| released.seq).collect();
        let released_rows = held_table.list_rows_to_mark(session, &released_seqs, Transition::Released).await?;
        held_table.delete_released(session, &released_seqs).await?;
        response.dropped_bytes += held_table.discard_events(session, &request.discarded).await?;
        if request.expires_tombstones {
            held_table.delete_tombstones(session).await?;
        }
        if request.processes_operator_requests {
            held_table.collect_operator_requests(session, &mut response).await?;
        }
        let row_updates = [rows.held.clone(), rejected_rows, released_rows, rows.published.clone()];
        Ok((response, row_updates))
    }

    /// Settles `request` in one transaction. Rolls back and returns `None` if an outbox row cannot be updated.
    async fn settle_all(
        &mut self,
        request: &SettleRequest,
        rows: &PendingRows,
        lease_update: LeaseUpdate<'_>,
    ) -> Result<Option<SettleResponse>> {
        self.lease.begin_transaction(&mut self.session, lease_update).await?;
        let (response, row_updates) = self.update_held_table(request, rows).await?;
        self.session.set_lock_timeout().await?;
        let update_result = match &mut self.row_updater {
            Some(row_updater) => row_updater.apply_all(&mut self.session, &row_updates).await,
            None => Ok(()),
        };
        match update_result {
            Ok(()) => self.session.commit().await.map(|()| Some(response)),
            Err(error) if row_updater::is_table_wide_error(&error) => Err(error),
            Err(error) => self.session.roll_back().await.map(|()| None).map_err(|_| error),
        }
    }

    /// Settles `request`, and defers the updates of outbox rows that are locked or that reject the update.
    async fn settle_or_defer(
        &mut self,
        request: &SettleRequest,
        rows: &PendingRows,
        lease_update: LeaseUpdate<'_>,
    ) -> Result<SettleResponse> {
        self.lease.begin_transaction(&mut self.session, lease_update).await?;
        let (response, row_updates) = self.update_held_table(request, rows).await?;
        if let Some(row_updater) = &mut self.row_updater {
            row_updater.apply_or_defer(&mut self.session, row_updates).await?;
        }
        self.session.commit().await?;
        Ok(SettleResponse { deferred_row_ids: self.iter_deferred_row_ids().cloned().collect(), ..response })
    }

    fn iter_deferred_row_ids(&self) -> impl Iterator<Item = &RowId> {
        self.row_updater.iter().flat_map(RowUpdater::iter_deferred_row_ids)
    }

    async fn apply_settlement(&mut self, request: &SettleRequest) -> Result<SettleResponse> {
        let SettleRequest {
            confirmed_count,
            published_row_ids,
            held,
            rejections,
            released,
            checkpoint,
            log_position,
            ..
        } = request;
        let marks_rows = !published_row_ids.is_empty()
            && self.pipeline.get_progress().is_some_and(|progress| progress.records_transition(Transition::Published));
        let has_operator_work =
            request.processes_operator_requests || request.expires_tombstones || !request.discarded.is_empty();
        let only_renews =
            !marks_rows && held.is_empty() && rejections.is_empty() && released.is_empty() && !has_operator_work;
        let broker = self.broker.take_if(|_| *confirmed_count > 0);
        let leader_status = LeaderStatus {
            has_competing_writer: self.row_updater.as_ref().is_some_and(RowUpdater::has_competing_writer),
            ..(self.leader_status_provider)()
        };
        let is_changed = self.stored_leader_status.replace(leader_status.clone()).as_ref() != Some(&leader_status);
        let leader_status = is_changed.then_some(&leader_status);
        let lease_update = LeaseUpdate {
            checkpoint: checkpoint.as_ref(),
            log_position: log_position.as_deref(),
            broker: broker.as_deref(),
            leader_status,
        };
        let mut rows = PendingRows {
            held: held.iter().map(|held| held.event.row.clone()).collect(),
            published: published_row_ids.clone(),
        };
        if let Some(outbox) = self.pipeline.get_outbox() {
            outbox.unsettled_rows.begin_settlement(&mut rows.held);
            outbox.unsettled_rows.begin_settlement(&mut rows.published);
        }
        if self.iter_deferred_row_ids().next().is_none() {
            if only_renews {
                self.lease.renew_outside_transaction(&mut self.session, lease_update).await?;
                return Ok(SettleResponse::default());
            }
            if let Some(response) = self.settle_all(request, &rows, lease_update).await? {
                return Ok(response);
            }
        }
        self.settle_or_defer(request, &rows, lease_update).await
    }
}

/// The rows of a settlement that stop being pending.
struct PendingRows {
    held: Vec<RowId>,
    published: Vec<RowId>,
}

#[async_trait]
impl Store for SqlStore {
    async fn settle(&mut self, request: &SettleRequest) -> Result<SettleResponse> {
        let response = self.apply_settlement(request).await?;
        if self.signal_read_throttle.try_acquire() {
            let signals = Signals::read(&mut self.session, &self.pipeline).await?;
            self.signals.send_if_modified(|current| {
                let previous = std::mem::replace(current, signals);
                previous != *current
            });
        }
        Ok(response)
    }

    async fn load_held(&mut self, request: &LoadRequest) -> Result<Vec<HeldBatch>> {
        self.held_table.load(&mut self.session, request).await
    }

    async fn load_discards(&mut self) -> Result<DiscardState> {
        self.held_table.load_discards(&mut self.session).await
    }
}
