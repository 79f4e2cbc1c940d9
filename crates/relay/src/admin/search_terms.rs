//! Parses search text into the event ids, keys and row ids that it may denote.

use outboxd_core::Event;
use serde::Serialize;
use uuid::Uuid;

use crate::ColumnRole;
use crate::sql::{Sql, sql};

/// How many spaces of the text are tried as the boundary between an aggregate type and a key.
const MAX_TYPE_KEY_SPLITS: usize = 4;

/// Which value of an event matched a search, from the most specific to the least.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MatchedBy {
    /// The event's id.
    EventId,
    /// The key, alone or after the aggregate type and a space.
    Key,
    /// The primary key of the event's row.
    RowId,
}

/// A search for an event id, a row id, a key, or an aggregate type and a key.
pub struct SearchTerms {
    variants: Vec<String>,
    /// Each aggregate type that the text may start with, and the variants of the key that follows it.
    typed_keys: Vec<(String, Vec<String>)>,
}

impl SearchTerms {
    /// Parses the `text` that an operator typed.
    pub fn parse(text: &str) -> Self {
        let mut typed_keys = Vec::new();
        for (index, _) in text.match_indices(' ').take(MAX_TYPE_KEY_SPLITS) {
            typed_keys.push((text[..index].to_owned(), list_text_variants(&text[index + 1..])));
        }
        Self { variants: list_text_variants(text), typed_keys }
    }

    /// The condition for rows whose column for `role` matches. `equals` compares one column with one value.
    pub fn build_condition(&self, role: ColumnRole, equals: impl Fn(ColumnRole, &str) -> Sql) -> Sql {
        let mut alternatives: Vec<Sql> = self.variants.iter().map(|variant| equals(role, variant)).collect();
        if role == ColumnRole::AggregateId {
            for (aggregate_type, keys) in &self.typed_keys {
                let has_type = equals(ColumnRole::AggregateType, aggregate_type);
                for key in keys {
                    alternatives.push(sql!(
                        "({has_type} AND {has_key})",
                        has_type = &has_type,
                        has_key = equals(role, key)
                    ));
                }
            }
        }
        Sql::join(alternatives, " OR ")
    }

    /// The condition for matching rows of `outboxd_held` or `outboxd_discarded`.
    pub fn build_stored_condition(&self) -> Sql {
        let roles = [ColumnRole::EventId, ColumnRole::AggregateId, ColumnRole::Id];
        Sql::join(roles.map(|role| self.build_condition(role, compare_stored_column)), " OR ")
    }

    /// The most specific value of `event` that matches.
    pub fn match_event(&self, event: &Event) -> Option<MatchedBy> {
        let matches_variant = |value: &str| self.variants.iter().any(|variant| variant.eq_ignore_ascii_case(value));
        if event.has_own_id() && matches_variant(&event.id) {
            return Some(MatchedBy::EventId);
        }
        if let Some(key) = event.aggregate_id.as_deref() {
            let has_key = |keys: &[String]| keys.iter().any(|variant| variant == key);
            let has_type_and_key = self.typed_keys.iter().any(|(aggregate_type, keys)| {
                event.aggregate_type.as_deref() == Some(aggregate_type.as_str()) && has_key(keys)
            });
            if has_type_and_key || has_key(&self.variants) {
                return Some(MatchedBy::Key);
            }
        }
        matches_variant(&event.row.to_text()).then_some(MatchedBy::RowId)
    }
}

/// Compares the column for `role` in `outboxd_held` or `outboxd_discarded` with `value`.
pub fn compare_stored_column(role: ColumnRole, value: &str) -> Sql {
    let column = match role {
        ColumnRole::EventId => "event_id",
        ColumnRole::AggregateType => "aggregate_type",
        ColumnRole::AggregateId => "aggregate_id",
        _ => "row_id",
    };
    sql!("{column} = {value}", column, value = Sql::bind_text(value.replace('\0', " ")))
}

/// `text`, and if it is a UUID, the forms in which a text column can store it.
fn list_text_variants(text: &str) -> Vec<String> {
    let mut variants = vec![text.to_owned()];
    if let Ok(uuid) = Uuid::try_parse(text) {
        let canonical = uuid.to_string();
        variants.extend([text.to_lowercase(), text.to_uppercase(), canonical.to_uppercase(), canonical]);
    }
    variants.sort();
    variants.dedup();
    variants
}

#[cfg(test)]
mod tests {
    use outboxd_core::RowId;

    use super::*;

    const EVENT_ID: &str = "0190a1b2-c3d4-7e5f-8a6b-7c8d9e0f1a2b";

    fn match_text(text: &str) -> Option<MatchedBy> {
        let event = Event {
            row: RowId::Int(7),
            id: EVENT_ID.into(),
            aggregate_type: Some("Sales Order".into()),
            aggregate_id: Some("key 1".into()),
            ..Event::default()
        };
        SearchTerms::parse(text).match_event(&event)
    }

    #[test]
    fn uuid_matches_in_any_letter_case_and_without_hyphens() {
        for text in [EVENT_ID.to_owned(), EVENT_ID.to_uppercase(), EVENT_ID.replace('-', "")] {
            assert_eq!(match_text(&text), Some(MatchedBy::EventId), "{text}");
        }
    }

    #[test]
    fn key_matches_exactly_either_alone_or_after_its_aggregate_type() {
        let results = ["key 1", "Sales Order key 1", "Order key 1", "KEY 1"].map(match_text);
        assert_eq!(results, [Some(MatchedBy::Key), Some(MatchedBy::Key), None, None]);
    }

    #[test]
    fn event_id_that_is_the_integer_primary_key_matches_as_a_row_id() {
        let event = Event { row: RowId::Int(7), id: "7".into(), ..Event::default() };
        assert_eq!(SearchTerms::parse("7").match_event(&event), Some(MatchedBy::RowId));
        assert_eq!(SearchTerms::parse("70").match_event(&event), None);
    }
}
