//! A topic that keeps failing has more events than fit in the relay's memory, and other topics are still published.

use outboxd_testkit::broker::{Broker, Record};
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::servers::{MockKafka, Nats, RabbitMq, Redis};
use outboxd_testkit::{generate_unique_name, wait_until};
use serde_json::json;

use crate::harness::{App, audit_records};

/// With `PAYLOAD_BYTES` each, more than the relay's memory limit and one more batch.
const FAILING_EVENT_COUNT: usize = 150;
const PAYLOAD_BYTES: usize = 100_000;

#[test]
fn full_rabbitmq_queue_blocks_no_other_key() {
    let rabbitmq = RabbitMq::get_shared();
    let topic = generate_unique_name("full");
    let full_queue = generate_unique_name("full_queue");
    rabbitmq.declare_queue(&full_queue, &[("x-max-length", "0"), ("x-overflow", "reject-publish")]);
    rabbitmq.bind_queue(&full_queue, "amq.topic", &topic, &[]);
    // The full queue is not deleted, because RabbitMQ confirms the messages in flight to a queue that it deletes.
    let repair = || {
        rabbitmq.declare_topic(&topic);
        rabbitmq.with_channel(async |channel| {
            let queue = full_queue.as_str().into();
            let routing_key = topic.as_str().into();
            channel.queue_unbind(queue, "amq.topic".into(), routing_key, Default::default()).await
        });
    };
    assert_other_keys_are_published(App::from_broker(rabbitmq), &topic, "because it is full", repair, |topic| {
        rabbitmq.read_records(topic)
    });
}

#[test]
fn full_nats_stream_blocks_no_other_key() {
    let nats = Nats::get_shared();
    let topic = generate_unique_name("full");
    nats.configure_stream("CREATE", &topic, json!({ "max_bytes": 5 * PAYLOAD_BYTES / 2, "discard": "new" }));
    let repair = || nats.configure_stream("UPDATE", &topic, json!({}));
    assert_other_keys_are_published(App::from_broker(nats), &topic, "maximum bytes exceeded", repair, |topic| {
        nats.read_records(topic)
    });
}

#[test]
fn redis_key_of_another_type_blocks_no_other_key() {
    let redis = Redis::get_shared();
    let topic = generate_unique_name("text");
    redis.execute(&format!("SET {topic} text"));
    let repair = || redis.declare_topic(&topic);
    assert_other_keys_are_published(App::from_broker(redis), &topic, "is not a stream", repair, |topic| {
        redis.read_records(topic)
    });
}

#[test]
fn leaderless_kafka_partition_blocks_no_other_key() {
    let kafka = MockKafka::start();
    let topic = generate_unique_name("offline");
    let app = App::new_unconfigured(Database::new(Engine::Sqlite)).with_setting("broker", &kafka.get_url());
    // The mock keeps only 5 MB of each partition, and the padding compresses well.
    let app = app.with_setting("kafka.compression.type", "zstd").with_setting("topic", "{aggregate_type}");
    let app = app.with_setting("max_retry_delay", "500ms").initialize();
    kafka.create_topic(&app.topic);
    kafka.create_topic(&topic);
    kafka.set_leaderless(&topic, true);
    let repair = || kafka.set_leaderless(&topic, false);
    assert_other_keys_are_published(app, &topic, "has no leader", repair, |topic| kafka.read_records(topic));
}

/// Checks that the key of `failing_topic` is held with `reason`, and that all its events arrive after `repair`.
fn assert_other_keys_are_published(
    mut app: App,
    failing_topic: &str,
    reason: &str,
    repair: impl FnOnce(),
    read_records: impl Fn(&str) -> Vec<Record>,
) {
    let padding = " ".repeat(PAYLOAD_BYTES);
    let rows = (1..=FAILING_EVENT_COUNT).map(|number| ("failing".to_owned(), format!("{number}{padding}")));
    app.sql.execute(&app.build_insert_rows_sql(rows).replace(&app.topic, failing_topic));
    let committed = app.insert_interleaved_events(10, 2);
    let relay = app.spawn_leader();
    relay.wait_for_code("event_held");
    wait_until("no event is pending", || app.get_status()["pending"] == 0);
    app.assert_held("failing", reason);
    audit_records(&read_records(&app.topic), committed);
    repair();
    app.wait_for_status(0, 0);
    audit_records(&read_records(failing_topic), [("failing", FAILING_EVENT_COUNT)]);
}
