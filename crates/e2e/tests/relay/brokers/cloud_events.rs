//! `--format cloudevents`, with the official Python SDK as the consumer.

use std::collections::BTreeMap;
use std::process::Command;

use outboxd_testkit::broker::{Broker, Record};
use outboxd_testkit::host::{capture_stdout, get_installed_path};
use outboxd_testkit::servers::{Kafka, Nats, RabbitMq, Redis, Webhook};
use serde_json::{Value, json};

use crate::harness::{App, get_fixture_path, suite};

// The SDK has no reader for NATS, whose binding has HTTP's headers, or for Redis, which gets Kafka's.
suite!(
    kafka: (Kafka::get_shared(), "kafka"),
    rabbitmq: (RabbitMq::get_shared(), "rabbitmq"),
    nats: (Nats::get_shared(), "http"),
    redis: (Redis::get_shared(), "kafka"),
    http: (&Webhook::start(), "http")
    => [sdk_reads_every_attribute]
);

fn sdk_reads_every_attribute((broker, binding): (&dyn Broker, &str)) {
    let id = "f3b6e0d4-91a7-4f0c-8d3e-5a2b7c9e1f00";
    let key = "주문 \"100%\"";
    let traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let mut app = App::from_broker(broker)
        .with_setting("format", "CloudEvents")
        .with_setting("source", "https://example.com/shop");
    let headers = json!({ "traceparent": traceparent, "ce-tenant": "acme", "ce_source": "forged" }).to_string();
    let payload = r#"{"total": 12.50}"#;
    app.insert_event_with_values(
        key,
        &[("event_id", id), ("occurred_at", "2026-12-01 09:00:00.200"), ("headers", &headers), ("payload", payload)],
    );
    app.insert_event_with_values("untyped", &[("type", "")]);
    app.run(&["run", "--drain"]).assert_held_keys(1).assert_text("a CloudEvent needs one");
    let [record] = broker.read_records(&app.topic).try_into().unwrap();
    let expected = json!({
        "specversion": "1.0", "id": id, "source": "https://example.com/shop", "type": "Changed", "subject": key,
        "time": "2026-12-01T09:00:00.200000+00:00", "datacontenttype": "application/json", "partitionkey": key,
        "aggregatetype": app.topic, "traceparent": traceparent, "tenant": "acme", "data": { "total": 12.5 },
    });
    assert_eq!((consume_with_python(&[binding], &record), record.as_text()), (expected, payload));
}

/// Passes `record` to the fixture `consume.py`, and returns the JSON that the script prints.
pub fn consume_with_python(arguments: &[&str], record: &Record) -> Value {
    let headers: BTreeMap<_, _> = record.headers.iter().chain(&record.properties).collect();
    let mut python = Command::new("python3");
    python.env("PYTHONPATH", get_installed_path("python")).arg(get_fixture_path("consume.py")).args(arguments);
    serde_json::from_str(&capture_stdout(
        python.arg(json!({ "headers": headers, "body": record.as_text() }).to_string()),
    ))
    .unwrap()
}
