//! Lists, searches and reads held events.

use std::collections::BTreeMap;

use jiff::Timestamp;
use outboxd_core::{Error, ErrorKind, Event, HeldSeq, convert_to_timestamp};
use serde::Serialize;

use super::Admin;
use super::search_terms::{SearchTerms, compare_stored_column};
use crate::sql::{Sql, define_row, sql};
use crate::store::HeldRow;
use crate::{ColumnRole, Result};

/// The default size of a [`HeldKeyPage`].
const DEFAULT_KEYS_PER_PAGE: usize = 100;
/// Maximum candidates that the error for an ambiguous id lists.
const MAX_LISTED_CANDIDATES: usize = 10;

/// A held event, without its payload and headers.
#[derive(Debug, Serialize)]
pub struct HeldSummary {
    /// The event's `id` header.
    pub id: String,
    /// The event's aggregate type.
    pub aggregate_type: Option<String>,
    /// The event's aggregate id.
    pub key: Option<String>,
    /// The event's type.
    #[serde(rename = "type")]
    pub event_type: Option<String>,
    /// The number of failed attempts to publish the event.
    #[serde(rename = "attempts")]
    pub attempt_count: i64,
    /// The reason for the last rejection, or a note that the event waits behind an earlier one.
    pub reason: String,
    /// When the event was held, in RFC 3339 format.
    pub held_at: String,
    /// The event's sequence number among the held events. Unlike `id`, it is unique.
    pub seq: HeldSeq,
    /// The primary key of the event's row in the outbox.
    #[serde(rename = "row")]
    pub row_id: String,
}

define_row! {
    struct HeldSummaryRow {
        event_id: String,
        aggregate_type: Option<String>,
        aggregate_id: Option<String>,
        event_type: Option<String>,
        attempt_count: i64,
        /// NULL if the event has not been attempted.
        reason: Option<String>,
        held_at_micros: i64,
        seq: HeldSeq,
        row_id: String,
    }
}

impl HeldSummaryRow {
    fn into_summary(self) -> HeldSummary {
        HeldSummary {
            id: self.event_id,
            aggregate_type: self.aggregate_type,
            key: self.aggregate_id,
            event_type: self.event_type,
            attempt_count: self.attempt_count,
            reason: self.reason.unwrap_or_else(|| "it waits behind an earlier event of its key".into()),
            held_at: format!("{:.0}", convert_to_timestamp(self.held_at_micros, None).unwrap_or_default()),
            seq: self.seq,
            row_id: self.row_id,
        }
    }
}

/// A held key, represented by its first held event.
#[derive(Debug, Serialize)]
pub struct HeldKey {
    /// The key's oldest held event.
    #[serde(flatten)]
    pub first: HeldSummary,
    /// The number of held events of the key.
    #[serde(rename = "events")]
    pub event_count: u64,
    /// Whether `first` has reached `max_attempts`.
    pub is_stuck: bool,
}

/// A held event, with its content.
pub struct HeldDetail {
    /// The event's identity and retry state.
    pub summary: HeldSummary,
    /// The event as the next attempt will read it.
    pub event: Event,
    /// The event's creation time, if it has one.
    pub occurred_at: Option<Timestamp>,
    /// A template for an UPDATE of the row whose values the next attempt will use.
    pub repair_statement: String,
}

/// Identifies one held event.
#[derive(Clone, Copy, Debug)]
pub struct HeldSelector<'a> {
    /// The event id or the row id.
    pub id: &'a str,
    /// Chooses among the events that share `id`. It is not enough alone, because a later event can reuse it.
    pub seq: Option<HeldSeq>,
}

impl<'a> From<&'a str> for HeldSelector<'a> {
    fn from(id: &'a str) -> Self {
        Self { id, seq: None }
    }
}

impl<'a> From<&'a String> for HeldSelector<'a> {
    fn from(id: &'a String) -> Self {
        Self { id, seq: None }
    }
}

/// Selects a page of held keys.
#[derive(Clone, Copy, Debug)]
pub struct HeldKeyQuery<'a> {
    /// Keeps the keys with a held event that has this row id, or this text in any letter case in its id, aggregate
    /// type, key, type or reason, or across its aggregate type, a space and its key.
    pub search: Option<&'a str>,
    /// Whether `search` applies to reasons, which can quote a payload.
    pub include_reasons: bool,
    /// The previous page's [`HeldKeyPage::next_after_seq`], or 0 for the first page.
    pub after_seq: HeldSeq,
    /// The maximum number of keys.
    pub limit: usize,
}

impl Default for HeldKeyQuery<'_> {
    fn default() -> Self {
        Self { search: None, include_reasons: true, after_seq: 0, limit: DEFAULT_KEYS_PER_PAGE }
    }
}

/// Held keys, oldest first.
#[derive(Debug, Serialize)]
pub struct HeldKeyPage {
    /// The keys on this page.
    pub keys: Vec<HeldKey>,
    /// The number of matching keys on all pages.
    #[serde(rename = "total")]
    pub total_count: u64,
    /// The [`HeldKeyQuery::after_seq`] of the next page, or `None` on the last page.
    pub next_after_seq: Option<HeldSeq>,
}

impl Admin {
    /// Up to `limit` held events, oldest first.
    pub async fn list_held_events(&mut self, limit: usize) -> Result<Vec<HeldSummary>> {
        self.list_held_summaries("TRUE".into(), limit).await
    }

    /// One page of held keys. A key counts as stuck after `max_attempts`.
    pub async fn list_held_keys(&mut self, query: HeldKeyQuery<'_>, max_attempts: u32) -> Result<HeldKeyPage> {
        let table = &self.held_table.table;
        let outbox_condition = &self.held_table.outbox_condition;
        let is_match =
            &query.search.map_or("TRUE".into(), |search| build_search_condition(search, query.include_reasons));
        let template = "SELECT count(DISTINCT lane) FROM {table} WHERE {outbox_condition} AND ({is_match})";
        let count_query = sql!(template, table, outbox_condition, is_match);
        let total_count = self.session.fetch_one::<i64>(&count_query).await?.cast_unsigned();

        let template = "SELECT min(seq), count(*) FROM {table} WHERE {outbox_condition} GROUP BY lane \
                        HAVING min(seq) > {after_seq} AND max(CASE WHEN {is_match} THEN 1 ELSE 0 END) = 1 \
                        ORDER BY 1 LIMIT {limit}";
        // One more key shows whether there is another page.
        let limit = i64::try_from(query.limit.saturating_add(1)).unwrap_or(i64::MAX);
        let page_query = sql!(template, table, outbox_condition, after_seq = query.after_seq, is_match, limit);
        let mut counts: BTreeMap<HeldSeq, i64> =
            self.session.fetch_all::<(HeldSeq, i64)>(&page_query).await?.into_iter().collect();
        let mut next_after_seq = None;
        if counts.len() > query.limit {
            counts.pop_last();
            next_after_seq = counts.keys().next_back().copied();
        }

        let is_first = sql!("seq IN ({seqs})", seqs = Sql::join(counts.keys().copied().chain([0]), ","));
        let mut keys = Vec::new();
        for first in self.list_held_summaries(is_first, query.limit).await? {
            let is_stuck = first.attempt_count >= i64::from(max_attempts);
            keys.push(HeldKey { event_count: counts[&first.seq].cast_unsigned(), is_stuck, first });
        }
        Ok(HeldKeyPage { keys, total_count, next_after_seq })
    }

    /// Reads the held event that `selector` identifies.
    pub async fn get_held_event<'a>(&mut self, selector: impl Into<HeldSelector<'a>>) -> Result<HeldDetail> {
        let summary = self.select_held_event(selector.into()).await?;
        let row = self.held_table.read(&mut self.session, &[summary.seq]).await?.pop();
        let HeldRow { held, is_original } = row.ok_or_else(|| build_not_held_error(&summary.id))?;
        let (table, condition) = if is_original && let Some(outbox) = self.pipeline.get_outbox() {
            (&outbox.table.sql, outbox.row_decoder.build_id_condition(&held.event.row))
        } else {
            let condition = sql!(
                "{outbox_condition} AND seq = {seq}",
                outbox_condition = &self.held_table.outbox_condition,
                seq = held.seq
            );
            (&self.held_table.table, condition)
        };
        let condition = condition.render_with_literals(self.session.dialect);
        let flaw_assignment = if !is_original && held.event.decode_error.is_some() { ", flaw = NULL" } else { "" };
        let occurred_at = self.pipeline.get_creation_time(&held.event);
        Ok(HeldDetail {
            summary,
            event: held.event,
            occurred_at,
            repair_statement: format!("UPDATE {table} SET ...{flaw_assignment} WHERE {condition};"),
        })
    }

    /// The `seq` of the oldest `limit` held events that meet `condition`.
    pub(super) async fn list_held_seqs(&mut self, condition: Sql, limit: usize) -> Result<Vec<HeldSeq>> {
        let template = "SELECT seq FROM {table} WHERE {outbox_condition} AND ({condition}) ORDER BY seq LIMIT {limit}";
        let limit = i64::try_from(limit).unwrap_or(i64::MAX);
        let query = sql!(
            template,
            table = &self.held_table.table,
            outbox_condition = &self.held_table.outbox_condition,
            condition,
            limit
        );
        self.session.fetch_all(&query).await
    }

    /// The one held event that `selector` names. An event id takes precedence over a row id.
    pub(super) async fn select_held_event(&mut self, selector: HeldSelector<'_>) -> Result<HeldSummary> {
        let terms = SearchTerms::parse(selector.id);
        let has_seq = selector.seq.map_or("TRUE".into(), |seq| sql!("seq = {seq}", seq));
        for role in [ColumnRole::EventId, ColumnRole::Id] {
            let has_id = terms.build_condition(role, compare_stored_column);
            let condition = sql!("({has_id}) AND {has_seq}", has_id, has_seq = &has_seq);
            let mut candidates = self.list_held_summaries(condition, MAX_LISTED_CANDIDATES + 1).await?;
            if candidates.len() > 1 {
                return Err(build_ambiguity_error(selector.id, &candidates));
            }
            if let Some(summary) = candidates.pop() {
                return Ok(summary);
            }
        }
        Err(match selector.seq {
            None => build_not_held_error(selector.id),
            Some(seq) => {
                Error::new(ErrorKind::NotFound, format!("no held event has the id {:?} and the seq {seq}", selector.id))
                    .with_hint("`outboxd held list` shows those that are held")
            }
        })
    }

    async fn list_held_summaries(&mut self, condition: Sql, limit: usize) -> Result<Vec<HeldSummary>> {
        let template = "SELECT event_id, aggregate_type, aggregate_id, type, attempts, reason, held_at, seq, \
                        row_id FROM {table} WHERE {outbox_condition} AND {condition} ORDER BY seq LIMIT {limit}";
        let limit = i64::try_from(limit).unwrap_or(i64::MAX);
        let query = sql!(
            template,
            table = &self.held_table.table,
            outbox_condition = &self.held_table.outbox_condition,
            condition,
            limit
        );
        Ok(self
            .session
            .fetch_all::<HeldSummaryRow>(&query)
            .await?
            .into_iter()
            .map(HeldSummaryRow::into_summary)
            .collect())
    }
}

/// Returns the [`ErrorKind::NotFound`] error for an `id` that no held event has.
pub(super) fn build_not_held_error(id: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("no held event has the id {id:?}"))
        .with_hint("`outboxd held list` shows those that are held")
}

fn build_ambiguity_error(id: &str, candidates: &[HeldSummary]) -> Error {
    let mut hint = String::from("Add one of these options:");
    for candidate in candidates.iter().take(MAX_LISTED_CANDIDATES) {
        let key = candidate.key.as_deref().unwrap_or("NULL");
        let event_type = candidate.event_type.as_deref().unwrap_or("NULL");
        hint += &format!(
            "\n  --seq {}  (row {}, key {}, type {})",
            candidate.seq,
            candidate.row_id.escape_debug(),
            key.escape_debug(),
            event_type.escape_debug()
        );
    }
    if candidates.len() > MAX_LISTED_CANDIDATES {
        hint += "\n`outboxd held list` shows the others";
    }
    Error::needs_operator("ambiguous_event_id", format!("several held events have the id {id:?}"), hint)
}

/// The condition for [`HeldKeyQuery::search`].
fn build_search_condition(search: &str, include_reasons: bool) -> Sql {
    let escape = |text: &str| text.replace('!', "!!").replace('%', "!%").replace('_', "!_").replace('\0', " ");
    let is_like = |column: &'static str, pattern: String| {
        sql!("lower({column}) LIKE lower({pattern}) ESCAPE '!'", column, pattern = Sql::bind_text(pattern))
    };
    let mut alternatives = vec![compare_stored_column(ColumnRole::Id, search)];
    let reason_column = include_reasons.then_some("reason");
    for column in ["event_id", "aggregate_type", "aggregate_id", "type"].into_iter().chain(reason_column) {
        alternatives.push(is_like(column, format!("%{}%", escape(search))));
    }
    if let Some((aggregate_type, key)) = search.split_once(' ') {
        let has_type = is_like("aggregate_type", format!("%{}", escape(aggregate_type)));
        let has_key = is_like("aggregate_id", format!("{}%", escape(key)));
        alternatives.push(sql!("({has_type} AND {has_key})", has_type, has_key));
    }
    Sql::join(alternatives, " OR ")
}
