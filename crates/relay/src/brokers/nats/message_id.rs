//! The value of `Nats-Msg-Id`. JetStream acknowledges and drops a message whose id it has seen.

use outboxd_core::{Message, RowId};
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128_with_seed};

/// Returns a UUID that is the same for each delivery of a row, and differs between rows with the same `event_id`.
///
/// The algorithm must not change, or JetStream would not deduplicate messages that are resent across an upgrade.
pub fn derive_message_id(message: &Message) -> String {
    if let Some(dedup_id) = message.dedup_id {
        // `dedup_id` is derived from the row already.
        return dedup_id.to_string();
    }
    let event = &message.event;
    let mut seed = match &event.row {
        RowId::Int(id) => id.cast_unsigned(),
        RowId::Text(id) => xxh3_64_with_seed(id.as_bytes(), 0),
    };
    // The row id alone is not enough: SQLite can reuse one, and several outboxes can share a stream.
    let key = event.aggregate_id.as_deref().unwrap_or_default();
    let event_type = event.event_type.as_deref().unwrap_or_default();
    let payload = event.payload.as_deref().unwrap_or_default();
    for field in [message.topic.as_bytes(), key.as_bytes(), event_type.as_bytes(), payload] {
        seed = xxh3_64_with_seed(field, seed);
    }
    let hash = xxh3_128_with_seed(event.id.as_bytes(), seed);
    uuid::Builder::from_custom_bytes(hash.to_be_bytes()).into_uuid().to_string()
}

#[cfg(test)]
mod tests {
    use outboxd_core::Event;

    use super::*;
    use crate::brokers::fixtures::{create_request, route_event};

    /// The expected values were computed with the C implementation of XXH3.
    #[test]
    fn rows_with_the_same_event_id_have_different_stable_ids() {
        for (row, expected_id) in [
            (RowId::Int(1), "2bec416d-c615-83ac-8f59-38e5e0ce726a"),
            (RowId::Int(2), "bffd6178-61a0-89ca-93a6-7d35e79df208"),
            (RowId::Text("a".into()), "f5bd16f4-7370-8137-bcd2-5af6d1a67c88"),
        ] {
            let event = Event {
                row,
                id: "f3b6e0d4-91a7-4f0c-8d3e-5a2b7c9e1f00".into(),
                aggregate_id: Some("42".into()),
                event_type: Some("Paid".into()),
                payload: Some(b"{}".to_vec()),
                ..Event::default()
            };
            assert_eq!(derive_message_id(&route_event("orders", event)), expected_id);
        }
    }

    #[test]
    fn dedup_id_is_used_unchanged() {
        let message = create_request(1, "orders", "42").message;
        assert_eq!(derive_message_id(&message), message.dedup_id.unwrap().to_string());
    }
}
