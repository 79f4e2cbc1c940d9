//! Makes held events pending in the outbox again, so that another publisher can replace outboxd.

use outboxd_core::{Error, Event, HeldSeq, RowId};
use tokio::time::Instant;

use super::{Admin, RELAY_POLL_INTERVAL, RELAY_WAIT_TIMEOUT};
use crate::Result;
use crate::outbox::{Outbox, Transition};
use crate::sql::{Sql, sql};
use crate::store::{CdcCheckpoint, HeldRow, Lease, LeaseUpdate, PipelineState, record_transition};

impl Admin {
    /// Makes every held event pending, and returns their count. Fails if a relay is running.
    pub async fn restore_held_events(&mut self) -> Result<usize> {
        let Some(outbox) = self.pipeline.get_outbox().filter(|outbox| !outbox.relies_on_log()).cloned() else {
            let message =
                format!("outboxd never updates the rows of {}, so none can be made pending", self.pipeline.table);
            return Err(Error::needs_operator(
                "restore_unsupported",
                message,
                "Repair the held events and let a relay publish them",
            ));
        };
        let (lease, state) = self.wait_for_lease().await?;
        let result = self.restore_batches(&outbox, &lease, state).await;
        self.release_lease(&lease, result).await
    }

    /// Restores each batch of held events in its own transaction, and returns the number of events.
    async fn restore_batches(&mut self, outbox: &Outbox, lease: &Lease, state: PipelineState) -> Result<usize> {
        let PipelineState { mut checkpoint, cdc_checkpoint, .. } = state;
        // The log position is past these rows, so a CDC relay must scan the table to find them.
        let encoded_cdc_checkpoint =
            cdc_checkpoint.map(|cdc_checkpoint| CdcCheckpoint { needs_table_scan: true, ..cdc_checkpoint }.encode());
        let mut restored_count = 0;
        loop {
            self.discard_requested_events(lease).await?;
            let seqs = self.list_newest_held_seqs().await?;
            if seqs.is_empty() {
                return Ok(restored_count);
            }
            let update = LeaseUpdate { log_position: encoded_cdc_checkpoint.as_deref(), ..LeaseUpdate::default() };
            lease.begin_transaction(&mut self.session, update).await?;
            let row_ids = self.restore_rows(outbox, &seqs).await?;
            if let Some(cursor) = outbox.get_cursor() {
                checkpoint = cursor.restore_rows(&mut self.session, outbox, checkpoint.as_ref(), &row_ids).await?;
                let update = LeaseUpdate { checkpoint: checkpoint.as_ref(), ..LeaseUpdate::default() };
                lease.renew(&mut self.session, update).await?;
            }
            self.held_table.delete(&mut self.session, seqs).await?;
            self.session.commit().await?;
            restored_count += row_ids.len();
        }
    }

    /// Acquires the lease once it expires. Fails if its holder renews it, or after [`RELAY_WAIT_TIMEOUT`].
    async fn wait_for_lease(&mut self) -> Result<(Lease, PipelineState)> {
        let started_at = Instant::now();
        let mut first_expiry = None;
        loop {
            let (state, lease) = Lease::acquire_if_free(&mut self.session, &self.pipeline).await?;
            if let Some(lease) = lease {
                return Ok((lease, state));
            }
            let is_renewed = *first_expiry.get_or_insert(state.lease_until) != state.lease_until;
            if is_renewed || started_at.elapsed() > RELAY_WAIT_TIMEOUT {
                let message = format!("{} has the lease", state.leader.as_deref().unwrap_or("a relay"));
                return Err(Error::needs_operator(
                    "relay_running",
                    message,
                    "Stop every relay first, or it would hold the events again",
                ));
            }
            tokio::time::sleep(RELAY_POLL_INTERVAL).await;
        }
    }

    /// Returns the next batch to restore, newest first. After an interruption, the events that are still held therefore
    /// precede the restored ones.
    async fn list_newest_held_seqs(&mut self) -> Result<Vec<HeldSeq>> {
        const MAX_BATCH_BYTES: i64 = 4 << 20;
        let template = "SELECT seq, size FROM {table} WHERE {outbox_condition} ORDER BY seq DESC LIMIT 500";
        let query =
            sql!(template, table = &self.held_table.table, outbox_condition = &self.held_table.outbox_condition);
        let mut seqs = Vec::new();
        let mut batch_bytes = 0;
        for (seq, size_bytes) in self.session.fetch_all::<(HeldSeq, i64)>(&query).await? {
            if batch_bytes >= MAX_BATCH_BYTES {
                break;
            }
            seqs.push(seq);
            batch_bytes += size_bytes;
        }
        Ok(seqs)
    }

    async fn restore_rows(&mut self, outbox: &Outbox, seqs: &[HeldSeq]) -> Result<Vec<RowId>> {
        let mut row_ids = Vec::new();
        for HeldRow { held, is_original } in self.held_table.read(&mut self.session, seqs).await? {
            if !is_original {
                self.insert_event(outbox, &held.event).await?;
            }
            row_ids.push(held.event.row);
        }
        record_transition(&mut self.session, outbox, Transition::Restored, &row_ids).await?;
        Ok(row_ids)
    }

    async fn insert_event(&mut self, outbox: &Outbox, event: &Event) -> Result<()> {
        if event.omitted_bytes > 0 {
            let message = format!("event {} has no row any more, and is too large to read", event.id);
            let hint =
                format!("The event is still held. Raise max_event_size to at least {}", event.get_content_bytes());
            return Err(Error::invalid_config("max_event_size", message, hint));
        }
        if let Some(reason) = &event.decode_error {
            let message = format!("cannot restore event {} from its inexact copy: {reason}", event.id);
            let hint = "The event is still held. Correct the copy with the UPDATE that `outboxd held show` prints, \
                        or discard the event";
            return Err(Error::needs_operator("restore_copy_inexact", message, hint));
        }
        let table = &outbox.table;
        let progress = &outbox.progress;
        let mut values = outbox.row_decoder.encode_column_values(event);
        values.extend(progress.get_pending_value());
        if let Some(column) = progress.get_attempts_column() {
            values.push((column, "0".into()));
        }
        let statement = sql!(
            "INSERT INTO {table} ({columns}) {explicit_id} VALUES ({values})",
            table = &table.sql,
            columns = Sql::join(values.iter().map(|(column, _)| &column.sql), ", "),
            explicit_id = self.session.dialect.identity_override_clause,
            values = Sql::join(values.iter().map(|(_, value)| value), ", "),
        );
        match self.session.execute(&statement).await {
            Ok(_) => Ok(()),
            Err(error) if error.is_fatal() => Err(error.escalate(
                "restore_insert_failed",
                format!("cannot insert event {} into {table} again", event.id),
                "The event is still held. Remove what prevents the insert, or discard the event",
            )),
            Err(error) => Err(error),
        }
    }
}
