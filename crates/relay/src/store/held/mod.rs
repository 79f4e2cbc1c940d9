//! An outbox's rows in `outboxd_held`: stores and loads the events that the engine holds.

mod codec;
mod operator_requests;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(super) use codec::IDENTIFYING_PAYLOAD;
use codec::escape_text;
use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
pub use operator_requests::OperatorRequest;
use outboxd_core::{
    Error, Event, HeldBatch, HeldEvent, HeldKeySummary, HeldRange, HeldSeq, KeyHash, LoadRequest, Rejection, RowId,
    SmallString,
};

use super::StateTables;
use crate::outbox::{Outbox, Transition, apply_size_limit};
use crate::pipeline::Pipeline;
use crate::sql::{Dialect, Session, Sql, Value, define_row, sql};
use crate::{ColumnRole, Result};

/// Reads and writes the held events of one outbox.
pub struct HeldTable {
    /// The quoted name of `outboxd_held`.
    pub table: Sql,
    /// The condition for this outbox's rows.
    pub outbox_condition: Sql,
    outbox_key: Sql,
    /// The pipeline that the held events belong to.
    pub(super) pipeline: Arc<Pipeline>,
}

/// A held event, as it would be published now.
pub struct HeldRow {
    /// The event, with its sequence number and key hash.
    pub held: HeldEvent,
    /// Whether the event was read from its outbox row, in which case a repair must be made to that row.
    pub is_original: bool,
}

define_row! {
    /// The aggregates over the held events of one key.
    struct KeySummaryRow {
        key_hash: i64,
        last_seq: HeldSeq,
        attempt_count: i64,
        byte_count: i64,
    }
}

impl HeldTable {
    /// Creates the accessor for the held events of `pipeline`.
    pub fn new(dialect: &Dialect, pipeline: Arc<Pipeline>) -> Self {
        let StateTables { held, outbox_key, .. } = StateTables::for_outbox(dialect, &pipeline.table);
        Self { table: held.sql, outbox_condition: sql!("outbox = {key}", key = &outbox_key), outbox_key, pipeline }
    }

    /// Returns one summary for each key that has held events.
    pub async fn list_key_summaries(&self, session: &mut Session) -> Result<Vec<HeldKeySummary>> {
        let template =
            "SELECT lane, max(seq), max(attempts), {bytes} FROM {table} WHERE {outbox_condition} GROUP BY lane";
        let bytes = sql!(session.dialect.cast_to_text, column = "sum(size)");
        let query = sql!(template, bytes, table = &self.table, outbox_condition = &self.outbox_condition);
        let to_summary = |row: KeySummaryRow| HeldKeySummary {
            key_hash: KeyHash(row.key_hash),
            last_seq: row.last_seq,
            attempt_count: row.attempt_count as u32,
            byte_count: row.byte_count as u64,
        };
        Ok(session.fetch_all::<KeySummaryRow>(&query).await?.into_iter().map(to_summary).collect())
    }

    /// Returns every id in `row_ids` whose event is held. The result may also contain ids of other held events.
    pub async fn find_held_row_ids(&self, session: &mut Session, row_ids: &[RowId]) -> Result<HashSet<RowId>> {
        /// A range query is used if the range spans fewer than this many ids per requested id.
        const MAX_RANGE_SPARSENESS: i64 = 16;
        let table = &self.table;
        let outbox_condition = &self.outbox_condition;
        let (Some(first), Some(last)) = (row_ids.iter().min(), row_ids.iter().max()) else {
            return Ok(HashSet::default());
        };
        let bind_row_id = |row_id: &RowId| Sql::bind_text(row_id.to_string());
        // `row_id` is text. Numbers with equal digit counts sort as their text does, and a range query is much cheaper
        // than an IN list.
        let id_condition = match first.as_int().zip(last.as_int()) {
            Some((low @ 1.., high))
                if low.ilog10() == high.ilog10() && high - low < MAX_RANGE_SPARSENESS * row_ids.len() as i64 =>
            {
                sql!("row_id BETWEEN {first} AND {last}", first = bind_row_id(first), last = bind_row_id(last))
            }
            _ => {
                let any_held_query =
                    sql!("SELECT 1 FROM {table} WHERE {outbox_condition} LIMIT 1", table, outbox_condition);
                if session.fetch_optional::<()>(&any_held_query).await?.is_none() {
                    return Ok(HashSet::default());
                }
                sql!("row_id IN ({ids})", ids = Sql::join(row_ids.iter().map(bind_row_id), ","))
            }
        };
        let query = sql!(
            "SELECT row_id FROM {table} WHERE {id_condition} AND ({outbox_condition}) IS TRUE",
            table,
            id_condition,
            outbox_condition
        );
        let held_ids = session.fetch_all::<String>(&query).await?;
        Ok(held_ids.iter().map(|id| self.pipeline.parse_row_id(id)).collect())
    }

    /// Inserts `events`, except those that are already held. Returns the total size in bytes of the skipped events.
    pub async fn insert(&self, session: &mut Session, events: &[HeldEvent]) -> Result<u64> {
        /// Events below this size share an INSERT statement.
        const MAX_BATCHED_EVENT_BYTES: usize = 16 << 10;
        let mut dropped_bytes = 0;
        let now = Timestamp::now().as_microsecond();
        for chunk in events.chunks(MAX_ROWS_PER_STATEMENT) {
            let stored_copies = self.find_stored_copies(session, chunk).await?;
            let is_stored = |held: &&HeldEvent| {
                let mut copies = stored_copies.get(&held.event.id).into_iter().flatten();
                copies.any(|copy| held.event.is_same_event(copy))
            };
            let (duplicates, new_events): (Vec<_>, Vec<_>) = chunk.iter().partition(is_stored);
            dropped_bytes += duplicates.iter().map(|held| held.event.size() as u64).sum::<u64>();
            // A large event gets its own statement, so that no statement is larger than the one that first stored it.
            let is_small =
                |held: &HeldEvent| held.event.size() < MAX_BATCHED_EVENT_BYTES && held.event.omitted_bytes == 0;
            for batch in new_events.chunk_by(|left, right| is_small(left) && is_small(right)) {
                if let [held] = batch
                    && self.try_insert_large_event(session, held, now).await?
                {
                    continue;
                }
                let mut rows = Vec::new();
                for held in batch {
                    let payload = held.event.payload.clone().map_or(Value::Null, Value::Bytes).into();
                    // Unlike a template, a join does not copy the payload.
                    rows.push(Sql::join(
                        ["(".into(), self.build_insert_values(held, payload, None, now), ")".into()],
                        "",
                    ));
                }
                session.execute(&Sql::join([self.build_insert_prefix(), Sql::join(rows, ", ")], " VALUES ")).await?;
            }
        }
        Ok(dropped_bytes)
    }

    /// Increments the attempt count, and stores the reason, of each event in `rejections`.
    pub async fn record_rejections(&self, session: &mut Session, rejections: &[Rejection]) -> Result<()> {
        let mut seqs_by_reason: BTreeMap<&str, Vec<HeldSeq>> = BTreeMap::new();
        for rejection in rejections {
            seqs_by_reason.entry(&rejection.reason).or_default().push(rejection.held.seq);
        }
        for (reason, seqs) in seqs_by_reason {
            for seqs in seqs.chunks(MAX_ROWS_PER_STATEMENT) {
                let update = sql!(
                    "UPDATE {table} SET attempts = attempts + 1, reason = {reason} \
                     WHERE {rows} AND ({is_counted} OR reason <> {reason})",
                    table = &self.table,
                    reason = escape_text(Some(reason)).into_message(),
                    rows = self.build_seq_condition(seqs),
                    is_counted = self.build_counted_events_condition()
                );
                session.execute(&update).await?;
            }
        }
        Ok(())
    }

    /// Deletes the held events `seqs`.
    pub async fn delete(&self, session: &mut Session, seqs: impl IntoIterator<Item = HeldSeq>) -> Result<()> {
        self.execute_in_chunks(session, sql!("DELETE FROM {table}", table = &self.table), seqs.into_iter().collect())
            .await
    }

    /// Returns the events that meet `condition`, ordered by `seq`, with only their event type and the fields that
    /// [`Event::is_same_event`] compares.
    pub async fn read_identities(&self, session: &mut Session, condition: Sql) -> Result<Vec<HeldEvent>> {
        let template = "SELECT seq, lane, row_id, event_id, aggregate_type, aggregate_id, type, occurred_at, NULL, \
                        {payload}, NULL, NULL, NULL, {omitted_bytes} FROM {table} WHERE {condition}";
        let ([payload], omitted_bytes) = apply_size_limit([IDENTIFYING_PAYLOAD], self.pipeline.max_event_bytes);
        let query = sql!(template, payload, omitted_bytes, table = &self.table, condition);
        let mut events = self.fetch_held_events(session, &query).await?;
        events.sort_by_key(|held| held.seq);
        Ok(events)
    }

    /// Returns one batch for each of `request.ranges`. Reads the sizes first, so that it fetches only the events that
    /// fit in `request.max_bytes`.
    pub async fn load(&self, session: &mut Session, request: &LoadRequest) -> Result<Vec<HeldBatch>> {
        let build_range_query = |range: &HeldRange| {
            let template = "SELECT * FROM (SELECT lane, seq, size FROM {table} \
                            WHERE {outbox_condition} AND lane = {lane} AND seq > {after} \
                            ORDER BY seq LIMIT {limit}) AS branch";
            sql!(
                template,
                table = &self.table,
                outbox_condition = &self.outbox_condition,
                lane = range.key_hash.0,
                after = range.after_seq,
                limit = range.max_events + 1
            )
        };
        let query = Sql::join(request.ranges.iter().map(build_range_query), " UNION ALL ");
        // Each row is `(key_hash, seq, size)`.
        let mut stored_rows = session.fetch_all::<(i64, HeldSeq, i64)>(&query).await?;
        stored_rows.sort_unstable();
        let mut selected_seqs = Vec::new();
        let mut total_bytes = 0;
        let mut batches = Vec::new();
        for range in &request.ranges {
            let key_rows = &stored_rows[stored_rows.partition_point(|(key_hash, ..)| *key_hash < range.key_hash.0)..];
            let key_rows = &key_rows[..key_rows.partition_point(|(key_hash, ..)| *key_hash == range.key_hash.0)];
            let previous_count = selected_seqs.len();
            for (_, seq, size) in key_rows.iter().take(range.max_events) {
                if !selected_seqs.is_empty() && total_bytes + *size as usize > request.max_bytes {
                    break;
                }
                total_bytes += *size as usize;
                selected_seqs.push(*seq);
            }
            batches.push(HeldBatch {
                events: Vec::new(),
                is_exhausted: selected_seqs.len() - previous_count == key_rows.len(),
            });
        }
        let batch_index_by_key: HashMap<KeyHash, usize> =
            request.ranges.iter().map(|range| range.key_hash).zip(0..).collect();
        for HeldRow { held, .. } in self.read(session, &selected_seqs).await? {
            batches[batch_index_by_key[&held.key_hash]].events.push(held);
        }
        Ok(batches)
    }

    /// Returns the events `seqs` in order. Each is read from its outbox row if that exists, so that a repair takes
    /// effect.
    pub async fn read(&self, session: &mut Session, seqs: &[HeldSeq]) -> Result<Vec<HeldRow>> {
        if seqs.is_empty() {
            return Ok(Vec::new());
        }
        let template = "SELECT {columns} FROM {table} WHERE {rows} ORDER BY seq";
        let query = sql!(
            template,
            columns = self.select_limited_columns(),
            table = &self.table,
            rows = self.build_seq_condition(seqs)
        );
        let copies = self.fetch_held_events(session, &query).await?;
        let mut originals = self.fetch_original_events(session, &copies).await?;
        let mut rows = Vec::new();
        for copy in copies {
            // After a TRUNCATE, several held events can have one row id, and at most one of them has the row.
            let is_original = originals.get(&copy.event.row).is_some_and(|row| row.is_same_event(&copy.event));
            let original = if is_original { originals.remove(&copy.event.row) } else { None };
            let event = original.unwrap_or(copy.event);
            rows.push(HeldRow { held: HeldEvent { seq: copy.seq, key_hash: copy.key_hash, event }, is_original });
        }
        Ok(rows)
    }

    /// Returns the ids of the outbox rows on which to record `transition` for the held events `seqs`.
    ///
    /// A row id may have been reused by another event, so each row is compared with the held copy. Call this in the
    /// transaction that marks the rows: its read blocks a TRUNCATE until that transaction ends.
    pub async fn list_rows_to_mark(
        &self,
        session: &mut Session,
        seqs: &[HeldSeq],
        transition: Transition,
    ) -> Result<Vec<RowId>> {
        /// The number of events that one query reads with their payloads.
        const PAYLOAD_BATCH_SIZE: usize = 32;
        const IDENTITY_ROLES: [ColumnRole; 3] = [ColumnRole::EventId, ColumnRole::AggregateId, ColumnRole::OccurredAt];
        let mut row_ids = Vec::new();
        let Some(outbox) = self.pipeline.get_outbox() else { return Ok(row_ids) };
        let Outbox { row_decoder, progress, .. } = &**outbox;
        if seqs.is_empty() || !progress.keeps_held_rows() || !progress.records_transition(transition) {
            return Ok(row_ids);
        }
        let mut identified_by_payload = Vec::new();
        for seqs in seqs.chunks(MAX_ROWS_PER_STATEMENT) {
            let mut copies = HashMap::<RowId, Vec<Event>>::default();
            let is_counted = (transition == Transition::Rejected).then(|| self.build_counted_events_condition());
            let condition = Sql::join([self.build_seq_condition(seqs)].into_iter().chain(is_counted), " AND ");
            for HeldEvent { seq, event, .. } in self.read_identities(session, condition).await? {
                if event.has_own_id() || event.occurred_at.is_some() {
                    copies.entry(event.row.clone()).or_default().push(event);
                } else {
                    identified_by_payload.push(seq);
                }
            }
            let ids: Vec<RowId> = copies.keys().cloned().collect();
            for condition in row_decoder.build_chunked_id_conditions(&ids) {
                let keep_if_original = |row: Event| {
                    if copies.get(&row.row).into_iter().flatten().any(|copy| row.is_same_event(copy)) {
                        row_ids.push(row.row);
                    }
                    Ok(())
                };
                let clauses = sql!("WHERE {condition}", condition);
                row_decoder.scan_partial_events(session, &IDENTITY_ROLES, clauses, keep_if_original).await?;
            }
        }
        for seqs in identified_by_payload.chunks(PAYLOAD_BATCH_SIZE) {
            let stored = self.read(session, seqs).await?;
            row_ids.extend(stored.into_iter().filter(|row| row.is_original).map(|row| row.held.event.row));
        }
        Ok(row_ids)
    }

    async fn fetch_original_events(
        &self,
        session: &mut Session,
        copies: &[HeldEvent],
    ) -> Result<HashMap<RowId, Event>> {
        let Some(outbox) = self.pipeline.get_outbox() else { return Ok(HashMap::default()) };
        let Outbox { row_decoder, progress, .. } = &**outbox;
        if copies.is_empty() || !progress.keeps_held_rows() {
            return Ok(HashMap::default());
        }
        let ids: Vec<RowId> = copies.iter().map(|copy| copy.event.row.clone()).collect();
        let fetched = row_decoder
            .fetch_events(
                session,
                &row_decoder.build_fetch_query(&ids, &"1".into(), &"TRUE".into()),
                usize::MAX,
                &mut |_| (),
            )
            .await?;
        Ok(fetched.unwrap_or_default().into_iter().map(|event| (event.row.clone(), event)).collect())
    }

    /// Returns the held events that have the id of one of `events`, by event id. A cursor or a log position can lag
    /// behind rows that are already held, and the next relay then reads them again.
    async fn find_stored_copies(
        &self,
        session: &mut Session,
        events: &[HeldEvent],
    ) -> Result<HashMap<SmallString, Vec<Event>>> {
        let mut stored = HashMap::<SmallString, Vec<Event>>::default();
        if !self.pipeline.has_stored_position() {
            return Ok(stored);
        }
        let ids = Sql::join(events.iter().map(|held| escape_text(Some(&held.event.id))), ",");
        // `IS TRUE` keeps the planner from using an index on `outbox`, so it uses the index on `event_id`.
        let template = "SELECT {columns} FROM {table} WHERE event_id IN ({ids}) AND ({outbox_condition}) IS TRUE";
        let query = sql!(
            template,
            columns = self.select_limited_columns(),
            table = &self.table,
            ids,
            outbox_condition = &self.outbox_condition
        );
        for HeldEvent { event: copy, .. } in self.fetch_held_events(session, &query).await? {
            stored.entry(copy.id.clone()).or_default().push(copy);
        }
        Ok(stored)
    }

    /// Copies a large event from its outbox row on the server. Returns false if the caller must send the event instead.
    async fn try_insert_large_event(&self, session: &mut Session, held: &HeldEvent, now: i64) -> Result<bool> {
        let event = &held.event;
        let exceeds_size_limit = is_too_large_to_send(session, event).await?;
        if !exceeds_size_limit && event.omitted_bytes == 0 && event.get_content_bytes() <= self.pipeline.max_event_bytes
        {
            return Ok(false);
        }
        if let Some(outbox) = self.pipeline.get_outbox() {
            let build_insert = |converts_text| {
                let content = outbox.row_decoder.select_content(event, converts_text);
                sql!(
                    "{prefix} SELECT {values} FROM {source}",
                    prefix = self.build_insert_prefix(),
                    values = self.build_insert_values(held, content.payload, content.headers, now),
                    source = content.source
                )
            };
            // The server can only tell that a payload has a character that Unicode lacks by failing to convert it.
            session.run_script(&"SAVEPOINT outboxd_copy".into()).await?;
            let row_count = match session.execute(&build_insert(true)).await {
                Err(error) if error.code() == "untranslatable_character" => {
                    session.run_script(&"ROLLBACK TO SAVEPOINT outboxd_copy".into()).await?;
                    session.execute(&build_insert(false)).await?
                }
                result => result?,
            };
            session.run_script(&"RELEASE SAVEPOINT outboxd_copy".into()).await?;
            if row_count > 0 {
                return Ok(true);
            }
        }
        if event.omitted_bytes > 0 {
            // Nothing is settled, so the next read finds the row as it is now, or takes the event from the log.
            return Err(Error::unavailable(format!("row {} changed while its event was being held", event.row)));
        }
        if exceeds_size_limit && let Some(limit) = &session.dialect.value_size_limit {
            let message = format!("event {} has to be held, and is too large to send to the database", event.id);
            let hint = format!("Raise the server's {} above {}", limit.setting, event.size());
            return Err(Error::needs_operator("event_too_large_to_hold", message, hint));
        }
        Ok(false)
    }

    /// Returns the condition for held events whose attempts are still counted.
    fn build_counted_events_condition(&self) -> Sql {
        /// Limits the updates of an oversized event, because MySQL logs, and SQLite rewrites, the whole row at each
        /// update. This is the default of `max_attempts`.
        const MAX_COUNTED_ATTEMPTS: i64 = 10;
        let max_bytes = self.pipeline.max_event_bytes;
        sql!("(size <= {max_bytes} OR attempts < {max_attempts})", max_bytes, max_attempts = MAX_COUNTED_ATTEMPTS)
    }

    async fn execute_in_chunks(&self, session: &mut Session, statement: Sql, seqs: Vec<HeldSeq>) -> Result<()> {
        for seqs in seqs.chunks(MAX_ROWS_PER_STATEMENT) {
            session
                .execute(&sql!(
                    "{statement} WHERE {rows}",
                    statement = &statement,
                    rows = self.build_seq_condition(seqs)
                ))
                .await?;
        }
        Ok(())
    }

    /// Returns the condition for this outbox's held events `seqs`.
    pub(super) fn build_seq_condition(&self, seqs: &[HeldSeq]) -> Sql {
        sql!(
            "{outbox_condition} AND seq IN ({seqs})",
            outbox_condition = &self.outbox_condition,
            seqs = Sql::join(seqs.iter().copied(), ",")
        )
    }
}

async fn is_too_large_to_send(session: &mut Session, event: &Event) -> Result<bool> {
    const STATEMENT_OVERHEAD_BYTES: usize = 4096;
    /// The server's limit is queried only for events above this size.
    const MAX_UNCHECKED_EVENT_BYTES: usize = 512 << 10;
    let Some(limit) = session.dialect.value_size_limit.as_ref().filter(|_| event.size() > MAX_UNCHECKED_EVENT_BYTES)
    else {
        return Ok(false);
    };
    let max_value_bytes = session.fetch_one::<i64>(&limit.query.into()).await?;
    Ok(event.size() + STATEMENT_OVERHEAD_BYTES > max_value_bytes as usize)
}

/// The maximum number of held events that one statement names.
pub(super) const MAX_ROWS_PER_STATEMENT: usize = 500;
