//! Messages and publish requests for the unit tests of the brokers.

use std::sync::Arc;

use outboxd_core::{DeliveryId, Event, Message, PublishRequest, Router, RowId};

/// Routes `event` to `topic`.
pub fn route_event(topic: &str, event: Event) -> Message {
    Router::new(topic.parse().unwrap(), "outbox".into(), None).route(event).unwrap()
}

/// Creates a request with no predecessor, whose delivery id and row id are `index`.
pub fn create_request(index: usize, topic: &str, key: &str) -> PublishRequest {
    let event = Event {
        row: RowId::Int(index as i64),
        id: index.to_string().into(),
        aggregate_id: Some(key.into()),
        ..Event::default()
    };
    let message = Arc::new(route_event(topic, event));
    PublishRequest { delivery_id: DeliveryId(index), message, requires_own_batch: false, predecessor: None }
}

/// Creates a request that is pipelined behind `predecessor`.
pub fn create_successor(index: usize, predecessor: &PublishRequest) -> PublishRequest {
    let message = &predecessor.message;
    PublishRequest {
        predecessor: Some(message.clone()),
        ..create_request(index, &message.topic, message.key().unwrap())
    }
}

/// Lists the delivery ids of `requests`.
pub fn list_delivery_ids(requests: &[PublishRequest]) -> Vec<usize> {
    requests.iter().map(|request| request.delivery_id.0).collect()
}
