//! Requests a retry or a discard of held events.
//!
//! A command only stores the request. The holder of the lease carries it out, because only it knows what is in flight.

use std::time::Duration;

use outboxd_core::{HeldEvent, HeldSeq, SettleResponse};
use tokio::time::Instant;

use super::held::build_not_held_error;
use super::{Admin, HeldSelector, HeldSummary, RELAY_POLL_INTERVAL, RELAY_WAIT_TIMEOUT};
use crate::Result;
use crate::outbox::Transition;
use crate::sql::{Sql, sql};
use crate::store::{Lease, LeaseUpdate, OperatorRequest, StateTables, log_discard, record_transition};

/// Maximum requests that one transaction stores. The relay cannot settle during that transaction.
const REQUEST_BATCH_SIZE: usize = 500;
/// The server ends that transaction if it is idle for this long.
const REQUEST_TRANSACTION_TIMEOUT: Duration = Duration::from_secs(3);

/// The result of a retry or discard request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RequestResult {
    /// The leader has applied the request.
    AppliedByRelay,
    /// No relay is running, so this process took the lease and applied the request.
    AppliedLocally,
    /// The request is stored, and the leader has not applied it yet.
    Recorded,
    /// The broker confirmed the event before the discard could take effect.
    AlreadyPublished,
}

impl RequestResult {
    /// Returns the operator's message for this result of a retry.
    pub fn describe_retry(self) -> &'static str {
        match self {
            Self::AppliedByRelay => "The relay is trying again.",
            Self::AppliedLocally => "No relay is running. The next one tries every held key as it starts.",
            Self::Recorded => "The retry is recorded, and the relay has yet to see it.",
            Self::AlreadyPublished => "The event is published.",
        }
    }

    /// Returns the operator's message for this result of a discard.
    pub fn describe_discard(self) -> &'static str {
        match self {
            Self::AppliedByRelay | Self::AppliedLocally => "Discarded.",
            Self::Recorded => {
                "The discard is recorded, and the relay has yet to carry it out. If the event is in flight, the broker \
                 may still confirm it."
            }
            Self::AlreadyPublished => "Not discarded: the broker confirmed the event first, so it is published.",
        }
    }

    /// Whether a discard has taken effect, so that the event will never be published.
    pub fn is_discarded(self) -> bool {
        matches!(self, Self::AppliedByRelay | Self::AppliedLocally)
    }
}

impl Admin {
    /// Requests an immediate retry of the key of the event that `selector` identifies.
    pub async fn retry_event<'a>(&mut self, selector: impl Into<HeldSelector<'a>>) -> Result<RequestResult> {
        let event = self.select_held_event(selector.into()).await?;
        let condition = sql!("seq = {seq} AND request IS NULL", seq = event.seq);
        self.store_requests(OperatorRequest::Retry, &condition).await?;
        self.wait_for_requests(OperatorRequest::Retry, sql!("seq = {seq}", seq = event.seq)).await
    }

    /// Requests an immediate retry of every held key.
    pub async fn retry_all(&mut self) -> Result<RequestResult> {
        let seqs = self.list_held_seqs("attempts > 0".into(), usize::MAX).await?;
        for seqs in seqs.chunks(REQUEST_BATCH_SIZE) {
            let condition = sql!("seq IN ({seqs}) AND request IS NULL", seqs = Sql::join(seqs.iter().copied(), ","));
            self.store_requests(OperatorRequest::Retry, &condition).await?;
        }
        self.wait_for_requests(OperatorRequest::Retry, "TRUE".into()).await
    }

    /// Permanently discards one event, unless the broker confirms it first. The later events of its key are published.
    pub async fn discard_event<'a>(&mut self, selector: impl Into<HeldSelector<'a>>) -> Result<RequestResult> {
        let HeldSummary { id, row_id, seq, .. } = self.select_held_event(selector.into()).await?;
        let has_ids =
            sql!("event_id = {id} AND row_id = {row}", id = Sql::bind_text(&id), row = Sql::bind_text(row_id));
        let is_event = sql!("seq = {seq} AND {has_ids}", seq, has_ids = &has_ids);
        let requested_at = self.session.read_clock_micros().await?;
        if self.store_requests(OperatorRequest::Discard, &is_event).await? == 0 {
            return Err(build_not_held_error(&id));
        }
        let result = self.wait_for_requests(OperatorRequest::Discard, is_event).await?;
        if self.held_table.was_published_first(&mut self.session, has_ids, requested_at).await? {
            return Ok(RequestResult::AlreadyPublished);
        }
        Ok(result)
    }

    /// Applies the stored discard requests while no relay runs. The caller must hold `lease`.
    pub(super) async fn discard_requested_events(&mut self, lease: &Lease) -> Result<()> {
        lease.begin_transaction(&mut self.session, LeaseUpdate::default()).await?;
        let events = self.held_table.list_discard_requests(&mut self.session).await?;
        self.commit_discards(&events).await
    }

    /// Stores `request` on the held events that meet `condition`, and returns how many there are.
    ///
    /// A settlement locks the state row and then held rows. This takes its locks in that order too, so the two cannot
    /// deadlock.
    async fn store_requests(&mut self, request: OperatorRequest, condition: &Sql) -> Result<u64> {
        let tables = StateTables::for_outbox(self.session.dialect, &self.pipeline.table);
        self.session.begin(REQUEST_TRANSACTION_TIMEOUT).await?;
        if !self.session.dialect.has_global_write_lock {
            let template = "SELECT 1 FROM {state} WHERE outbox = {key} FOR UPDATE";
            self.session
                .fetch_optional::<()>(&sql!(template, state = tables.state.sql, key = tables.outbox_key))
                .await?;
        }
        let template = "UPDATE {table} SET request = {request} WHERE {outbox_condition} AND {condition}";
        let update = sql!(
            template,
            table = &self.held_table.table,
            request = request.to_sql(),
            outbox_condition = &self.held_table.outbox_condition,
            condition
        );
        let row_count = self.session.execute(&update).await?;
        self.session.commit().await?;
        Ok(row_count)
    }

    /// Waits until no held event that meets `condition` has `request`. With no relay, it carries out the requests.
    async fn wait_for_requests(&mut self, request: OperatorRequest, condition: Sql) -> Result<RequestResult> {
        let template = "SELECT 1 FROM {table} WHERE request = {request} AND {outbox_condition} AND {condition} LIMIT 1";
        let pending_request_query = sql!(
            template,
            table = &self.held_table.table,
            request = request.to_sql(),
            outbox_condition = &self.held_table.outbox_condition,
            condition
        );
        let started_at = Instant::now();
        while started_at.elapsed() < RELAY_WAIT_TIMEOUT {
            if let (_, Some(lease)) = Lease::acquire_if_free(&mut self.session, &self.pipeline).await? {
                let result = self.apply_requests(&lease, &pending_request_query).await;
                self.release_lease(&lease, result).await?;
                return Ok(RequestResult::AppliedLocally);
            }
            if self.session.fetch_optional::<()>(&pending_request_query).await?.is_none() {
                return Ok(RequestResult::AppliedByRelay);
            }
            tokio::time::sleep(RELAY_POLL_INTERVAL).await;
        }
        Ok(RequestResult::Recorded)
    }

    /// Carries out stored requests until `pending_request_query` returns no row.
    async fn apply_requests(&mut self, lease: &Lease, pending_request_query: &Sql) -> Result<()> {
        while self.session.fetch_optional::<()>(pending_request_query).await?.is_some() {
            lease.begin_transaction(&mut self.session, LeaseUpdate::default()).await?;
            let mut response = SettleResponse::default();
            self.held_table.collect_operator_requests(&mut self.session, &mut response).await?;
            self.commit_discards(&response.discard_requests).await?;
        }
        Ok(())
    }

    /// Releases `lease`, so that a relay need not wait for it to expire, and returns the `result` of the work that was
    /// done under it. If that work failed, its transaction is rolled back first.
    pub(super) async fn release_lease<T>(&mut self, lease: &Lease, result: Result<T>) -> Result<T> {
        const CLEANUP_TIMEOUT: Duration = Duration::from_secs(5);
        if result.is_ok() {
            lease.release(&mut self.session).await?;
            return result;
        }
        let cleanup = async {
            // SQLite refuses the rollback if no transaction is open.
            let _ = self.session.roll_back().await;
            lease.release(&mut self.session).await
        };
        // The connection may be broken, and the lease then expires.
        let _ = tokio::time::timeout(CLEANUP_TIMEOUT, cleanup).await;
        result
    }

    /// Discards `events`, and commits the lease's open transaction.
    async fn commit_discards(&mut self, events: &[HeldEvent]) -> Result<()> {
        // A row that was locked when its event was held may still be pending, and the next relay would publish it.
        let seqs: Vec<HeldSeq> = events.iter().map(|held| held.seq).collect();
        let row_ids = self.held_table.list_rows_to_mark(&mut self.session, &seqs, Transition::Held).await?;
        if let Some(outbox) = self.pipeline.get_outbox() {
            record_transition(&mut self.session, outbox, Transition::Held, &row_ids).await?;
        }
        self.held_table.discard_events(&mut self.session, events).await?;
        self.session.commit().await?;
        for held in events {
            log_discard(&held.event);
        }
        Ok(())
    }
}
