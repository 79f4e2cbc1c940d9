//! The record of discards: `outboxd_discarded`, and markers for the discards that could not be written there.

use jiff::Timestamp;
use outboxd_core::{Event, HeldSeq};

use super::markers::MarkerKind;
use crate::Result;
use crate::sql::{Session, Sql, sql};
use crate::store::{HeldTable, StateTables};

/// The select list that [`HeldTable::fetch_held_events`] expects, from the columns that both tables have.
const RECORD_COLUMNS: &str =
    "seq, 0, row_id, event_id, aggregate_type, aggregate_id, type, occurred_at, NULL, NULL, NULL, NULL, NULL";

/// The discards that a search has found.
pub struct DiscardRecords {
    /// The discarded events, without headers or payloads.
    pub events: Vec<Event>,
    coverage: Coverage,
}

/// Which events are certain to be in the record if they were discarded.
enum Coverage {
    /// `outboxd_discarded` is missing or not readable.
    Unknown,
    /// Those created after the upgrade to format 2, at this time in microseconds.
    Since(i64),
    Complete,
}

impl DiscardRecords {
    /// Whether the record would have an event that was created at `occurred_at`, had it been discarded.
    pub fn is_complete_for(&self, occurred_at: Option<Timestamp>) -> bool {
        match self.coverage {
            Coverage::Unknown => false,
            Coverage::Since(start) => occurred_at.is_some_and(|time| time.as_microsecond() > start),
            Coverage::Complete => true,
        }
    }

    /// Removes the records of `event`, and returns whether there were any.
    pub fn remove_event(&mut self, event: &Event) -> bool {
        let record_count = self.events.len();
        let identity = Event {
            row: event.row.clone(),
            id: event.id.clone(),
            aggregate_id: event.aggregate_id.clone(),
            occurred_at: event.occurred_at,
            ..Event::default()
        };
        self.events.retain(|record| !identity.is_same_event(record));
        self.events.len() < record_count
    }
}

impl HeldTable {
    /// The recorded discards that meet `condition`, newest first.
    pub async fn find_discards(&self, session: &mut Session, condition: &Sql) -> Result<DiscardRecords> {
        let markers = self.build_marker_condition(MarkerKind::Discarded);
        let mut events = self.read_records(session, &self.table, &markers, condition).await?;
        let table = StateTables::for_outbox(session.dialect, &self.pipeline.table).discarded;
        if !table.exists(session).await? {
            return Ok(DiscardRecords { events, coverage: Coverage::Unknown });
        }
        let template = "SELECT discarded_at FROM {table} WHERE {outbox_condition} AND seq = 0";
        let start_query = sql!(template, table = &table.sql, outbox_condition = &self.outbox_condition);
        let coverage = match session.fetch_optional::<i64>(&start_query).await {
            Ok(start) => start.map_or(Coverage::Complete, Coverage::Since),
            Err(error) if error.is_permission_denied() => {
                return Ok(DiscardRecords { events, coverage: Coverage::Unknown });
            }
            Err(error) => return Err(error),
        };
        let records = sql!("{outbox_condition} AND seq > 0", outbox_condition = &self.outbox_condition);
        events.extend(self.read_records(session, &table.sql, &records, condition).await?);
        Ok(DiscardRecords { events, coverage })
    }

    /// Copies the held events `seqs` to `outboxd_discarded`. Returns false if it is missing or refuses them.
    pub(super) async fn try_record_discards(&self, session: &mut Session, seqs: &[HeldSeq]) -> Result<bool> {
        let table = StateTables::for_outbox(session.dialect, &self.pipeline.table).discarded;
        if !table.exists(session).await? {
            return Ok(false);
        }
        session.run_script(&"SAVEPOINT outboxd_record".into()).await?;
        match self.insert_records(session, &table.sql, seqs).await {
            Ok(()) => Ok(true),
            Err(error) if error.is_transient() => Err(error),
            Err(error) => {
                session.run_script(&"ROLLBACK TO SAVEPOINT outboxd_record".into()).await?;
                let message = error.message();
                tracing::warn!(
                    code = "discard_not_recorded",
                    cause = error.code(),
                    "cannot record a discard in {table}, which needs SELECT and INSERT: {message}"
                );
                Ok(false)
            }
        }
    }

    async fn insert_records(&self, session: &mut Session, table: &Sql, seqs: &[HeldSeq]) -> Result<()> {
        let last_seq_query = sql!(
            "SELECT max(seq) FROM {table} WHERE {outbox_condition}",
            table,
            outbox_condition = &self.outbox_condition
        );
        // `max` is NULL if the outbox has no records yet.
        let last_seq = session.fetch_one::<Option<i64>>(&last_seq_query).await?.unwrap_or(0);
        let insert = sql!(
            "INSERT INTO {table} (outbox, seq, row_id, event_id, aggregate_type, aggregate_id, type, occurred_at, \
             reason, discarded_at) \
             SELECT outbox, seq + {last_seq}, row_id, event_id, aggregate_type, aggregate_id, type, occurred_at, \
             reason, {now} FROM {held} WHERE {rows}",
            table,
            last_seq,
            now = session.dialect.current_time_micros,
            held = &self.table,
            rows = self.build_seq_condition(seqs),
        );
        session.execute(&insert).await?;
        Ok(())
    }

    async fn read_records(
        &self,
        session: &mut Session,
        table: &Sql,
        scope: &Sql,
        condition: &Sql,
    ) -> Result<Vec<Event>> {
        let template = "SELECT {columns} FROM {table} WHERE {scope} AND ({condition}) ORDER BY seq DESC";
        let query = sql!(template, columns = RECORD_COLUMNS, table, scope, condition);
        Ok(self.fetch_held_events(session, &query).await?.into_iter().map(|record| record.event).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn upgraded_record_is_complete_only_for_later_events() {
        let is_complete = |coverage, micros: Option<i64>| {
            let occurred_at = micros.map(|micros| Timestamp::from_microsecond(micros).unwrap());
            DiscardRecords { events: Vec::new(), coverage }.is_complete_for(occurred_at)
        };
        assert!(is_complete(Coverage::Since(10), Some(11)));
        assert!(!is_complete(Coverage::Since(10), Some(10)));
        assert!(!is_complete(Coverage::Since(10), None));
        assert!(!is_complete(Coverage::Unknown, Some(11)));
        assert!(is_complete(Coverage::Complete, None));
    }
}
