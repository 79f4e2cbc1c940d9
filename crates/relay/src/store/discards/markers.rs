//! Markers: rows of `outboxd_held` that say what became of an event that is no longer held.
//!
//! They are in that table because every relay may write to it, in every format. Their `outbox` value is derived from
//! the pipeline id and differs from it, so no query for held events finds them.

use std::time::Duration;

use outboxd_core::HeldSeq;
use xxhash_rust::xxh3::xxh3_64;

use crate::Result;
use crate::sql::{Session, Sql, sql};
use crate::store::HeldTable;
use crate::store::held::IDENTIFYING_PAYLOAD;

/// How long a [`MarkerKind::Published`] marker is kept. The command that reads it waits for seconds.
const PUBLISHED_MARKER_RETENTION: Duration = Duration::from_secs(3600);

/// A marker's `request` column.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum MarkerKind {
    /// The event is discarded, and the stored position may not have passed it.
    Tombstone,
    /// The event is discarded, and `outboxd_discarded` was missing or not writable.
    Discarded,
    /// The broker confirmed the event before a requested discard took effect.
    Published,
}

impl MarkerKind {
    fn to_sql(self) -> &'static str {
        match self {
            Self::Tombstone => "'tombstone'",
            Self::Discarded => "'discarded'",
            Self::Published => "'published'",
        }
    }
}

impl HeldTable {
    /// Deletes every tombstone. The same transaction must store a position that has passed their events.
    pub async fn delete_tombstones(&self, session: &mut Session) -> Result<()> {
        let markers = self.build_marker_condition(MarkerKind::Tombstone);
        session.execute(&sql!("DELETE FROM {table} WHERE {markers}", table = &self.table, markers)).await?;
        Ok(())
    }

    /// Whether the event that meets `condition` was published despite a discard that was requested at `requested_at`.
    ///
    /// `requested_at` is in microseconds on the database's clock.
    pub async fn was_published_first(&self, session: &mut Session, condition: Sql, requested_at: i64) -> Result<bool> {
        let template = "SELECT 1 FROM {table} WHERE {markers} AND {condition} AND held_at >= {requested_at}";
        let markers = self.build_marker_condition(MarkerKind::Published);
        let query = sql!(template, table = &self.table, markers, condition, requested_at);
        Ok(session.fetch_optional::<()>(&query).await?.is_some())
    }

    /// The condition for this outbox's markers of one `kind`.
    pub(super) fn build_marker_condition(&self, kind: MarkerKind) -> Sql {
        sql!("outbox = {key} AND request = {kind}", key = self.get_marker_key(), kind = kind.to_sql())
    }

    /// Adds a marker for each of the held events `seqs` that exists.
    pub(super) async fn insert_markers(&self, session: &mut Session, kind: MarkerKind, seqs: &[HeldSeq]) -> Result<()> {
        let table = &self.table;
        let key = &self.get_marker_key();
        // A held event's `seq` is reused later, so it is not unique among markers.
        let last_seq_query = sql!("SELECT max(seq) FROM {table} WHERE outbox = {key}", table, key);
        // `max` is NULL if the outbox has no markers yet.
        let last_seq = session.fetch_one::<Option<i64>>(&last_seq_query).await?.unwrap_or(0);
        let payload = if kind == MarkerKind::Tombstone { IDENTIFYING_PAYLOAD } else { "NULL" };
        let insert = sql!(
            "INSERT INTO {table} (outbox, seq, lane, row_id, event_id, aggregate_type, aggregate_id, type, \
             occurred_at, payload, size, held_at, request) \
             SELECT {key}, seq + {last_seq}, lane, row_id, event_id, aggregate_type, aggregate_id, type, \
             occurred_at, {payload}, 0, {now}, {kind} FROM {table} WHERE {rows}",
            table,
            key,
            last_seq,
            payload,
            now = session.dialect.current_time_micros,
            kind = kind.to_sql(),
            rows = self.build_seq_condition(seqs),
        );
        session.execute(&insert).await?;
        Ok(())
    }

    /// Deletes the [`MarkerKind::Published`] markers that are past their retention.
    pub(super) async fn delete_old_published_markers(&self, session: &mut Session) -> Result<()> {
        let delete = sql!(
            "DELETE FROM {table} WHERE {markers} AND held_at < {now} - {retention}",
            table = &self.table,
            markers = self.build_marker_condition(MarkerKind::Published),
            now = session.dialect.current_time_micros,
            retention = PUBLISHED_MARKER_RETENTION.as_micros() as i64,
        );
        session.execute(&delete).await?;
        Ok(())
    }

    /// Returns the `outbox` value of markers. It uses a hash because the pipeline id can fill the column on MySQL. The
    /// value is stored, so it must never change.
    fn get_marker_key(&self) -> Sql {
        Sql::bind_text(format!("discarded:{:016x}", xxh3_64(self.pipeline.table.pipeline_id.as_bytes())))
    }
}
