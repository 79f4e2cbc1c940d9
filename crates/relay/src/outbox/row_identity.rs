//! Distinguishes a row that was read from a later row with the same primary key.
//!
//! Ids restart after `TRUNCATE`, after a table is swapped by a rename, and on SQLite after the last rows are deleted.

use std::hash::{BuildHasher, Hash};

use foldhash::quality::FixedState;
use outboxd_core::Event;

use super::Outbox;
use super::mapping::Mapping;
use crate::ColumnRole;

/// Larger events are not fetched a second time only to compare their payloads.
pub const MAX_COMPARED_EVENT_BYTES: usize = 64 << 10;

/// Hashes of the values that identify an event.
#[derive(Clone, Copy)]
pub struct RowIdentity {
    /// The hash of the event id if that is a UUID, and otherwise also of the key and the creation time.
    metadata_hash: u64,
    /// The hash of the type and the payload. Present only if the metadata alone could be equal for two events.
    content_hash: Option<u64>,
}

impl RowIdentity {
    /// The columns of the metadata, apart from the primary key.
    pub const METADATA_ROLES: [ColumnRole; 3] = [ColumnRole::EventId, ColumnRole::AggregateId, ColumnRole::OccurredAt];

    /// Computes the identity of the row that `event` was read from, in a table with `mapping`.
    pub fn from_event(event: &Event, mapping: &Mapping) -> Self {
        const MICROS_PER_SECOND: i64 = 1_000_000;
        if event.id.len() == uuid::fmt::Hyphenated::LENGTH {
            return Self { metadata_hash: compute_hash(&event.id), content_hash: None };
        }
        let is_time_stable = mapping.get(ColumnRole::OccurredAt).is_some_and(|column| !column.is_auto_updated);
        let time = event.occurred_at.filter(|_| is_time_stable);
        let has_fractional_time = time.is_some_and(|micros| micros % MICROS_PER_SECOND != 0);
        let needs_content = !has_fractional_time && event.size() <= MAX_COMPARED_EVENT_BYTES;
        Self {
            metadata_hash: compute_hash(&(&event.id, &event.aggregate_id, time)),
            content_hash: needs_content.then(|| compute_hash(&(&event.event_type, &event.payload))),
        }
    }

    /// Whether a comparison needs the whole row, and not only [`Self::METADATA_ROLES`].
    pub fn needs_content(&self) -> bool {
        self.content_hash.is_some()
    }

    /// Whether `current` is the row that this identity was computed from.
    pub fn matches(&self, current: &Self) -> bool {
        self.has_same_metadata(current) && (self.content_hash.is_none() || self.content_hash == current.content_hash)
    }

    /// Like [`Self::matches`], but an update of the type or the payload does not make it another row.
    pub fn has_same_metadata(&self, current: &Self) -> bool {
        self.metadata_hash == current.metadata_hash
    }
}

impl Outbox {
    /// Computes the identity of the row that `event` was read from.
    pub fn compute_row_identity(&self, event: &Event) -> RowIdentity {
        RowIdentity::from_event(event, &self.row_decoder.mapping)
    }
}

fn compute_hash(value: &impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::outbox::test_fixtures::build_mapping;
    use crate::sql::ColumnType;

    fn compute_identity(id: &str, occurred_at: i64, payload: &[u8]) -> RowIdentity {
        let event = Event {
            id: id.into(),
            occurred_at: Some(occurred_at),
            payload: Some(payload.to_vec()),
            ..Event::default()
        };
        RowIdentity::from_event(&event, &build_mapping(ColumnType::Integer(8)))
    }

    #[test]
    fn uuid_alone_identifies_row() {
        let uuid = "00000000-0000-0000-0000-000000000001";
        assert!(compute_identity(uuid, 0, b"a").matches(&compute_identity(uuid, 1, b"b")));
        assert!(!compute_identity(uuid, 0, b"a").matches(&compute_identity(&uuid.replace('1', "2"), 0, b"a")));
    }

    #[test]
    fn content_is_compared_only_for_small_event_with_whole_second_time() {
        let original = compute_identity("1", 1_000_000, b"a");
        let updated = compute_identity("1", 1_000_000, b"b");
        assert!(original.has_same_metadata(&updated) && !original.matches(&updated));
        assert!(compute_identity("1", 1_000_001, b"a").matches(&compute_identity("1", 1_000_001, b"b")));
        assert!(!compute_identity("1", 1_000_000, &vec![0; MAX_COMPARED_EVENT_BYTES]).needs_content());
    }
}
