//! Finds events by id or key. An outbox has no index on either, so the search scans backwards from the newest rows.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use outboxd_core::{Event, HeldSeq, RowId};
use serde::Serialize;

use super::search_terms::{MatchedBy, SearchTerms, compare_stored_column};
use super::{Admin, build_full_batch_request, get_leading_cells};
use crate::outbox::{IdFetcher, KeyRangeIterator, Outbox};
use crate::sql::{Sql, sql};
use crate::store::DiscardRecords;
use crate::{ColumnRole, Result};

/// Maximum matches from each of the outbox, the held events and the discard records.
const MAX_MATCH_COUNT: usize = 50;

/// An event that [`Admin::find_events`] has found.
pub struct EventMatch {
    /// The matching event.
    pub event: Event,
    /// The event's creation time, if it has one.
    pub occurred_at: Option<Timestamp>,
    /// Whether the event is pending, held or settled.
    pub state: EventState,
    /// `None` unless the event is settled and the discard records cover it.
    pub outcome: Option<EventOutcome>,
    /// Which value of the event matched.
    pub matched_by: MatchedBy,
    /// The `seq` of a held event, for a [`HeldSelector`](super::HeldSelector).
    pub held_seq: Option<HeldSeq>,
}

/// How a settled event ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum EventOutcome {
    /// The broker confirmed the event.
    Published,
    /// An operator discarded the event.
    Discarded,
}

/// The delivery state of an event.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum EventState {
    /// Committed, and not yet settled.
    Pending,
    /// Stored in `outboxd_held`, and retried.
    Held,
    /// Published, or discarded by an operator.
    Settled,
    /// The table records no progress, or the row has a status that outboxd does not use.
    Unknown,
}

/// The stored states of the rows that a search has found.
struct RowStates {
    settled_ids: Vec<RowId>,
    pending_ids: Vec<RowId>,
    discards: DiscardRecords,
}

impl RowStates {
    /// The state and the outcome of `event`, which has a row and is not held.
    fn classify_event(
        &mut self,
        outbox: &Outbox,
        event: &Event,
        occurred_at: Option<Timestamp>,
    ) -> (EventState, Option<EventOutcome>) {
        let is_pending = self.pending_ids.contains(&event.row);
        // An operator can make the row of a discarded event pending again.
        let is_marked_pending = is_pending && outbox.progress.get_marker_column().is_some();
        if self.discards.remove_event(event) && !is_marked_pending {
            (EventState::Settled, Some(EventOutcome::Discarded))
        } else if self.settled_ids.contains(&event.row) {
            (EventState::Settled, self.discards.is_complete_for(occurred_at).then_some(EventOutcome::Published))
        } else if is_pending {
            (EventState::Pending, None)
        } else {
            (EventState::Unknown, None)
        }
    }
}

impl Admin {
    /// Calls `on_match` for each event that matches `text`, and returns whether the results are complete.
    ///
    /// Matches by event id come first, then those by key, then the one by row id. Each group has up to 50 rows of the
    /// outbox, newest first, and then the held and the discarded events that are not among those rows.
    pub async fn find_events(
        &mut self,
        text: &str,
        timeout: Duration,
        mut on_match: impl FnMut(EventMatch) + Send,
    ) -> Result<bool> {
        let pipeline = self.pipeline.clone();
        let outbox = pipeline.get_outbox();
        let pipeline_state = self.read_state().await?;
        let terms = SearchTerms::parse(text);
        let (matches, is_complete) = match outbox {
            Some(outbox) => self.search_rows(outbox, &terms, timeout).await?,
            None => (Vec::new(), true),
        };
        let ids: Vec<RowId> = matches.iter().map(|(id, _)| id.clone()).collect();

        // The held events are read first: one that is released or discarded meanwhile is then seen in some state.
        let row_conditions = ids.iter().map(|id| compare_stored_column(ColumnRole::Id, &id.to_text()));
        let has_row_id = Sql::join(row_conditions.chain([Sql::from("FALSE")]), " OR ");
        let seqs = self.list_held_seqs(terms.build_stored_condition(), MAX_MATCH_COUNT).await?;
        let template = "{outbox_condition} AND (seq IN ({seqs}) OR {has_row_id})";
        let seqs = Sql::join(seqs.into_iter().chain([0]), ",");
        let condition =
            sql!(template, outbox_condition = &self.held_table.outbox_condition, seqs, has_row_id = &has_row_id);
        let mut held_copies = self.held_table.read_identities(&mut self.session, condition).await?;
        let condition = Sql::join([terms.build_stored_condition(), has_row_id], " OR ");
        let discards = self.held_table.find_discards(&mut self.session, &condition).await?;
        let mut states = RowStates { settled_ids: Vec::new(), pending_ids: Vec::new(), discards };
        if let Some(outbox) = outbox
            && !outbox.relies_on_log()
        {
            states.settled_ids = self
                .filter_row_ids(outbox, &ids, outbox.build_settled_condition(pipeline_state.checkpoint.as_ref())?)
                .await?;
            states.pending_ids =
                self.filter_row_ids(outbox, &ids, outbox.progress.build_unindexed_pending_condition(true)).await?;
        }

        for matched_by in [MatchedBy::EventId, MatchedBy::Key, MatchedBy::RowId] {
            let mut emit_match = |event: Event, state, outcome, held_seq| {
                let occurred_at = pipeline.get_creation_time(&event);
                on_match(EventMatch { event, occurred_at, state, outcome, matched_by, held_seq });
            };
            let mut id_fetcher = IdFetcher::default();
            id_fetcher.ids = matches.iter().filter(|(_, kind)| *kind == matched_by).map(|(id, _)| id.clone()).collect();
            while let Some(outbox) = outbox
                && !id_fetcher.ids.is_empty()
            {
                let all_rows = Sql::from("TRUE");
                let request = build_full_batch_request();
                let events = id_fetcher
                    .fetch_next_batch(&mut self.session, &outbox.row_decoder, &request, &all_rows, None)
                    .await?;
                for event in events {
                    if let Some(index) = held_copies.iter().position(|held_copy| event.is_same_event(&held_copy.event))
                    {
                        emit_match(event, EventState::Held, None, Some(held_copies.remove(index).seq));
                    } else {
                        let (state, outcome) =
                            states.classify_event(outbox, &event, pipeline.get_creation_time(&event));
                        emit_match(event, state, outcome, None);
                    }
                }
            }
            let is_in_group = |event: &Event| terms.match_event(event) == Some(matched_by);
            for held_copy in held_copies.iter().filter(|held_copy| is_in_group(&held_copy.event)) {
                for row in self.held_table.read(&mut self.session, &[held_copy.seq]).await? {
                    emit_match(row.held.event, EventState::Held, None, Some(held_copy.seq));
                }
            }
            for event in states.discards.events.iter().filter(|event| is_in_group(event)).take(MAX_MATCH_COUNT) {
                emit_match(event.clone(), EventState::Settled, Some(EventOutcome::Discarded), None);
            }
        }
        Ok(is_complete)
    }

    /// Returns the newest matching rows of the outbox, and whether the results are complete.
    async fn search_rows(
        &mut self,
        outbox: &Outbox,
        terms: &SearchTerms,
        timeout: Duration,
    ) -> Result<(Vec<(RowId, MatchedBy)>, bool)> {
        const ROLES: [ColumnRole; 3] = [ColumnRole::EventId, ColumnRole::AggregateType, ColumnRole::AggregateId];
        let started_at = Instant::now();
        let Outbox { table, row_decoder, order, .. } = outbox;
        let build_condition =
            |role| terms.build_condition(role, |role, value| row_decoder.build_equality_condition(role, value));
        let mut matches = Vec::new();
        let collect_match = |event: Event| {
            // The row's collation may equate values that differ as text.
            let matched_by = terms.match_event(&event).unwrap_or(MatchedBy::RowId);
            matches.push((event.row, matched_by));
            Ok(())
        };
        let clauses = sql!("WHERE {has_row_id}", has_row_id = build_condition(ColumnRole::Id));
        row_decoder.scan_partial_events(&mut self.session, &ROLES, clauses, collect_match).await?;
        // A row that also has the key belongs among the key's other rows, in the order of the scan.
        let row_id_matches = std::mem::take(&mut matches);

        let mut has_event_id = false;
        let mut is_truncated = false;
        let condition = Sql::join([ColumnRole::EventId, ColumnRole::AggregateId].map(build_condition), " OR ");
        for key_range in KeyRangeIterator::new_newest_first(&mut self.session, outbox).await? {
            is_truncated = matches.len() >= MAX_MATCH_COUNT || started_at.elapsed() > timeout;
            if is_truncated || has_event_id {
                break;
            }
            let template = "WHERE {key_range} AND ({condition}) ORDER BY {order} LIMIT {limit}";
            let order = order.build_order_by(&table.sql, " DESC");
            let clauses = sql!(template, key_range, condition = &condition, order, limit = MAX_MATCH_COUNT);
            let collect_match = |event: Event| {
                if let Some(matched_by) = terms.match_event(&event) {
                    let is_also_key = event.aggregate_id.as_ref() == Some(&event.id);
                    has_event_id |= matched_by == MatchedBy::EventId && !is_also_key;
                    matches.push((event.row, matched_by));
                }
                Ok(())
            };
            row_decoder.scan_partial_events(&mut self.session, &ROLES, clauses, collect_match).await?;
        }
        for row_id_match in row_id_matches {
            if !matches.iter().take(MAX_MATCH_COUNT).any(|(id, _)| *id == row_id_match.0) {
                matches.insert(matches.len().min(MAX_MATCH_COUNT - 1), row_id_match);
            }
        }
        matches.truncate(MAX_MATCH_COUNT);
        let is_complete = has_event_id || !(is_truncated || matches.len() == MAX_MATCH_COUNT);
        Ok((matches, is_complete))
    }

    /// Returns those of `ids` whose rows satisfy `condition`.
    async fn filter_row_ids(&mut self, outbox: &Outbox, ids: &[RowId], condition: Sql) -> Result<Vec<RowId>> {
        let Some(id_condition) = outbox.row_decoder.build_chunked_id_conditions(ids).pop() else {
            return Ok(Vec::new());
        };
        self.select_row_ids(outbox, Sql::join([id_condition, condition], " AND ")).await
    }

    async fn select_row_ids(&mut self, outbox: &Outbox, condition: Sql) -> Result<Vec<RowId>> {
        let Outbox { table, row_decoder, .. } = outbox;
        let query = sql!(
            "SELECT {id} FROM {table} WHERE {condition}",
            id = row_decoder.build_id_expression(),
            table = &table.sql,
            condition
        );
        self.session
            .fetch_with(&query, |cells| get_leading_cells::<1>(cells).and_then(|[id]| row_decoder.decode_row_id(id)))
            .await
    }
}
