//! Remembers the identity of each row from its read until its settlement, so that only that row is marked or deleted.

use std::sync::{Arc, Mutex, MutexGuard};

use async_trait::async_trait;
use foldhash::{HashMap, HashSet};
use outboxd_core::{Error, Event, EventBatch, Position, ReadRequest, RowId, Source};

use super::mapping::Mapping;
use super::{Outbox, RowIdentity};
use crate::Result;
use crate::sql::{Session, sql};

/// A settlement of up to this many rows compares them all. A larger one first compares a sample.
const MAX_FULLY_COMPARED_ROWS: usize = 32;

/// The rows that a relay has read and whose settlement it has not yet reported back to the source.
#[derive(Default)]
pub struct UnsettledRows(Mutex<UnsettledRowMap>);

#[derive(Default)]
struct UnsettledRowMap {
    by_id: HashMap<RowId, UnsettledRow>,
    read_count: u64,
}

#[derive(Clone, Copy)]
struct UnsettledRow {
    /// The identity of the latest event that was read with this id.
    identity: RowIdentity,
    /// The value of [`UnsettledRowMap::read_count`] at that read.
    read_number: u64,
    /// The events with this id that are neither confirmed nor held. A log can return several.
    in_flight_count: u32,
    /// The events with this id whose settlement has begun, and has not been reported back to the source.
    settling_count: u32,
}

impl UnsettledRows {
    /// Starts settling `row_ids`, and removes from it each id that a later event, still in flight, also has.
    pub fn begin_settlement(&self, row_ids: &mut Vec<RowId>) {
        let by_id = &mut self.lock().by_id;
        row_ids.retain(|row| {
            let Some(unsettled) = by_id.get_mut(row) else { return true };
            unsettled.in_flight_count = unsettled.in_flight_count.saturating_sub(1);
            unsettled.settling_count += 1;
            unsettled.in_flight_count == 0
        });
    }

    /// Returns the one of `row_ids` that was read first. If it is unchanged, the table has not been replaced since.
    pub fn find_first_read<'a>(&self, row_ids: impl IntoIterator<Item = &'a RowId>) -> Option<(RowId, RowIdentity)> {
        let by_id = &self.lock().by_id;
        let known_rows = row_ids.into_iter().filter_map(|row| by_id.get_key_value(row));
        let (row, unsettled) = known_rows.min_by_key(|(_, unsettled)| unsettled.read_number)?;
        Some((row.clone(), unsettled.identity))
    }

    fn remove_settled_rows(&self, settled_ids: &[RowId]) {
        let by_id = &mut self.lock().by_id;
        for row in settled_ids {
            let Some((row, mut unsettled)) = by_id.remove_entry(row) else { continue };
            match unsettled.settling_count {
                // The engine has skipped the event, which needs no settlement.
                0 => unsettled.in_flight_count -= 1,
                _ => unsettled.settling_count -= 1,
            }
            if unsettled.in_flight_count + unsettled.settling_count > 0 {
                by_id.insert(row, unsettled);
            }
        }
    }

    fn record_identities(&self, events: &[Event], mapping: &Mapping) {
        let UnsettledRowMap { by_id, read_count } = &mut *self.lock();
        for event in events {
            *read_count += 1;
            let row = UnsettledRow {
                identity: RowIdentity::from_event(event, mapping),
                read_number: *read_count,
                in_flight_count: 1,
                settling_count: 0,
            };
            let replace = |earlier: &mut UnsettledRow| {
                *earlier = UnsettledRow {
                    in_flight_count: earlier.in_flight_count + 1,
                    settling_count: earlier.settling_count,
                    ..row
                };
            };
            by_id.entry(event.row.clone()).and_modify(replace).or_insert(row);
        }
    }

    fn get(&self, row: &RowId) -> Option<UnsettledRow> {
        self.lock().by_id.get(row).copied()
    }

    fn lock(&self) -> MutexGuard<'_, UnsettledRowMap> {
        self.0.lock().expect("unsettled rows mutex poisoned")
    }
}

impl Outbox {
    /// Wraps `source` so that it records each row that it returns in [`Outbox::unsettled_rows`].
    pub fn record_identities(self: &Arc<Self>, source: Box<dyn Source>) -> Box<dyn Source> {
        if self.progress.is_read_only {
            return source;
        }
        Box::new(RecordingSource { source, outbox: self.clone() })
    }

    /// Removes from `row_ids` each id whose row has been deleted or replaced since it was read. Call it in the
    /// transaction that changes the rows, whose table lock then prevents a `TRUNCATE` or a rename.
    ///
    /// Returns the number of rows that another program may have published and deleted.
    pub async fn retain_unchanged_rows(&self, session: &mut Session, row_ids: &mut Vec<RowId>) -> Result<usize> {
        let sample = self.choose_sample(row_ids);
        let is_unchanged = self.compare_pending_rows(session, &sample).await?;
        if sample.iter().all(|row| is_unchanged.get(row) == Some(&true)) {
            return Ok(0);
        }
        let is_unchanged = self.compare_pending_rows(session, row_ids).await?;
        let non_pending_ids: Vec<RowId> =
            row_ids.iter().filter(|row| !is_unchanged.contains_key(*row)).cloned().collect();
        let condition = sql!("AND {is_marked}", is_marked = self.progress.build_unindexed_pending_condition(false));
        let marked_ids = self.row_decoder.filter_ids(session, &self.table.sql, &non_pending_ids, &condition).await?;
        let marked_ids: HashSet<RowId> = marked_ids.into_iter().collect();
        // Rows that are marked already stay in the list: the update skips them, and reports the competing writer.
        row_ids.retain(|row| is_unchanged.get(row) == Some(&true) || marked_ids.contains(row));
        let has_replaced_rows = is_unchanged.values().any(|is_unchanged| !is_unchanged);
        Ok(if has_replaced_rows { 0 } else { non_pending_ids.len().saturating_sub(marked_ids.len()) })
    }

    /// The error for a table in which the id column does not identify one row.
    pub fn build_duplicate_id_error(&self) -> Error {
        let id = &self.row_decoder.mapping.get_id_column().name;
        Error::needs_operator(
            "duplicate_row_id",
            format!("several pending rows of {} have the same {id}, so they cannot be marked separately", self.table),
            format!(
                "No row was changed. Make {id} unique, or name a unique column with {}",
                crate::ColumnRole::Id.get_setting_name()
            ),
        )
    }

    /// Chooses the rows to compare first. Ids restart from the lowest after the whole table is replaced, and from the
    /// highest after its last rows are deleted. The row that was read first and the row with the highest id detect
    /// these two cases.
    fn choose_sample(&self, row_ids: &[RowId]) -> Vec<RowId> {
        if row_ids.len() <= MAX_FULLY_COMPARED_ROWS {
            return row_ids.to_vec();
        }
        let first_read = self.unsettled_rows.find_first_read(row_ids).map(|(row, _)| row);
        first_read.into_iter().chain(row_ids.iter().max().cloned()).collect()
    }

    /// For each of `ids` that has a pending row, returns whether that is the row that was read.
    async fn compare_pending_rows(&self, session: &mut Session, ids: &[RowId]) -> Result<HashMap<RowId, bool>> {
        let mut is_unchanged = HashMap::default();
        let mut compare = |event: Event| {
            let is_same = |unsettled: UnsettledRow| {
                unsettled.in_flight_count == 0 && unsettled.identity.matches(&self.compute_row_identity(&event))
            };
            let is_same = self.unsettled_rows.get(&event.row).is_none_or(is_same);
            match is_unchanged.insert(event.row, is_same) {
                Some(_) => Err(self.build_duplicate_id_error()),
                None => Ok(()),
            }
        };
        let needs_content =
            |id| self.unsettled_rows.get(id).is_some_and(|unsettled| unsettled.identity.needs_content());
        let needs_content = ids.iter().any(needs_content);
        for id_condition in self.row_decoder.build_chunked_id_conditions(ids) {
            let clauses = sql!(
                "WHERE {rows} AND {is_pending}",
                rows = id_condition,
                is_pending = self.progress.build_unindexed_pending_condition(true)
            );
            if needs_content {
                let template = "SELECT {columns} FROM {table} {clauses}";
                let query =
                    sql!(template, columns = self.row_decoder.get_select_list(), table = &self.table.sql, clauses);
                session
                    .try_for_each_row(&query, |row| self.row_decoder.decode_event(row).and_then(&mut compare))
                    .await?;
            } else {
                self.row_decoder
                    .scan_partial_events(session, &RowIdentity::METADATA_ROLES, clauses, &mut compare)
                    .await?;
            }
        }
        Ok(is_unchanged)
    }
}

struct RecordingSource {
    source: Box<dyn Source>,
    outbox: Arc<Outbox>,
}

#[async_trait]
impl Source for RecordingSource {
    async fn read(&mut self, request: ReadRequest) -> Result<EventBatch> {
        self.outbox.unsettled_rows.remove_settled_rows(&request.settled_row_ids);
        let batch = self.source.read(request).await?;
        self.outbox.unsettled_rows.record_identities(&batch.events, &self.outbox.row_decoder.mapping);
        Ok(batch)
    }

    async fn finish(&mut self, stored_log: Option<Position>) {
        self.source.finish(stored_log).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::outbox::test_fixtures::build_mapping;
    use crate::sql::ColumnType;

    fn build_unsettled_rows(ids: &[i64]) -> UnsettledRows {
        let events: Vec<Event> = ids.iter().map(|id| Event { row: RowId::Int(*id), ..Event::default() }).collect();
        let rows = UnsettledRows::default();
        rows.record_identities(&events, &build_mapping(ColumnType::Integer(8)));
        rows
    }

    #[test]
    fn reused_id_is_settled_only_with_its_last_event() {
        let rows = build_unsettled_rows(&[1, 2, 1]);
        let mut row_ids = Vec::from([1, 2, 3].map(RowId::Int));
        rows.begin_settlement(&mut row_ids);
        assert_eq!(row_ids, [2, 3].map(RowId::Int));
        rows.remove_settled_rows(&[1, 2].map(RowId::Int));
        assert_eq!(rows.lock().by_id.keys().collect::<Vec<_>>(), [&RowId::Int(1)]);

        let mut row_ids = vec![RowId::Int(1)];
        rows.begin_settlement(&mut row_ids);
        assert_eq!(row_ids, [RowId::Int(1)]);
        rows.remove_settled_rows(&row_ids);
        assert!(rows.lock().by_id.is_empty());
    }

    #[test]
    fn first_read_row_is_chosen_by_read_order_among_unsettled_rows() {
        let rows = build_unsettled_rows(&[9, 7, 5]);
        let row_ids = [1, 5, 7].map(RowId::Int);
        assert_eq!(rows.find_first_read(&row_ids).map(|(row, _)| row), Some(RowId::Int(7)));
        rows.remove_settled_rows(&[RowId::Int(7)]);
        assert_eq!(rows.find_first_read(&row_ids).map(|(row, _)| row), Some(RowId::Int(5)));
    }
}
