//! Deletes the held events that an operator discards, and writes the tombstones and records of those discards.

mod markers;
mod record;

use markers::MarkerKind;
use outboxd_core::{DiscardState, Event, HeldEvent, HeldSeq};
pub use record::DiscardRecords;

use super::held::MAX_ROWS_PER_STATEMENT;
use super::{HeldTable, OperatorRequest};
use crate::Result;
use crate::sql::{Session, sql};

impl HeldTable {
    /// The requested discards and the tombstones, which a new leader must know before it publishes.
    pub async fn load_discards(&self, session: &mut Session) -> Result<DiscardState> {
        let requests = self.list_discard_requests(session).await?;
        let uses_tombstones = self.uses_tombstones();
        let mut tombstones = Vec::new();
        if uses_tombstones {
            let markers = self.read_identities(session, self.build_marker_condition(MarkerKind::Tombstone)).await?;
            tombstones.extend(markers.into_iter().map(|marker| marker.event));
        }
        Ok(DiscardState { uses_tombstones, tombstones, requests })
    }

    /// Deletes and records `events`, and returns their size in bytes. It needs the lease's transaction.
    pub async fn discard_events(&self, session: &mut Session, events: &[HeldEvent]) -> Result<u64> {
        let mut total_bytes = 0;
        for events in events.chunks(MAX_ROWS_PER_STATEMENT) {
            let seqs: Vec<HeldSeq> = events.iter().map(|held| held.seq).collect();
            let query = sql!(
                "SELECT size FROM {table} WHERE {rows}",
                table = &self.table,
                rows = self.build_seq_condition(&seqs)
            );
            let sizes = session.fetch_all::<i64>(&query).await?;
            total_bytes += sizes.into_iter().sum::<i64>() as u64;
            if !self.try_record_discards(session, &seqs).await? {
                self.insert_markers(session, MarkerKind::Discarded, &seqs).await?;
            }
            if self.uses_tombstones() {
                self.insert_markers(session, MarkerKind::Tombstone, &seqs).await?;
            }
            self.delete(session, seqs).await?;
        }
        Ok(total_bytes)
    }

    /// Deletes the held events `seqs`, which the broker has confirmed.
    ///
    /// One that an operator has asked to discard leaves a marker, so that the command can report it as published.
    pub async fn delete_released(&self, session: &mut Session, seqs: &[HeldSeq]) -> Result<()> {
        let template = "DELETE FROM {table} WHERE {rows} AND coalesce(request, '') <> {discard}";
        for seqs in seqs.chunks(MAX_ROWS_PER_STATEMENT) {
            let delete = sql!(
                template,
                table = &self.table,
                rows = self.build_seq_condition(seqs),
                discard = OperatorRequest::Discard.to_sql()
            );
            if session.execute(&delete).await? < seqs.len() as u64 {
                self.delete_old_published_markers(session).await?;
                self.insert_markers(session, MarkerKind::Published, seqs).await?;
                self.delete(session, seqs.iter().copied()).await?;
            }
        }
        Ok(())
    }

    /// Whether progress is a position, from which a later relay can read a discarded event again.
    fn uses_tombstones(&self) -> bool {
        self.pipeline.has_stored_position()
    }
}

/// Logs the discard of `event`. Call it after the commit.
pub fn log_discard(event: &Event) {
    let row_id = event.row.to_string();
    tracing::warn!(
        code = "event_discarded",
        event_id = %event.id,
        row_id = %row_id,
        "held event {} (row {}) is discarded at an operator's request, and will not be published",
        event.id.escape_debug(),
        row_id.escape_debug()
    );
}
