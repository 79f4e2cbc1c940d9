//! A message on which the broker closes the connection is held, and blocks no other key.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::host::find_free_port;
use outboxd_testkit::proxy::Proxy;
use outboxd_testkit::servers::{Kafka, Nats, RabbitMq, Redis};
use outboxd_testkit::{generate_unique_name, wait_until};

use crate::harness::{App, audit_records, suite};

/// The proxy closes each connection on which a client sends this text.
const TRIGGER: &str = "close-this-connection";

/// A broker, and its port.
type Fixture = (&'static dyn Broker, u16);

suite!(
    rabbitmq: (RabbitMq::get_shared(), RabbitMq::get_shared().port),
    nats: (Nats::get_shared(), Nats::get_shared().port),
    redis: (Redis::get_shared(), Redis::get_shared().port)
    => [only_messages_that_close_the_connection_are_held]
);

fn only_messages_that_close_the_connection_are_held((broker, port): Fixture) {
    const OTHER_EVENT_COUNT: usize = 100;
    let proxy = Proxy::start_with_disconnect_trigger(port, TRIGGER);
    let url = broker.get_url().replace(&format!(":{port}"), &format!(":{}", proxy.port));
    let mut app = App::from_broker(broker).with_setting("broker", &url);
    for key in ["first", "second"] {
        app.insert_events(key, [1]);
        app.insert_event_with_values(key, &[("payload", "2"), ("type", TRIGGER)]);
        app.insert_events(key, [3]);
    }
    let mut committed = app.insert_interleaved_events(OTHER_EVENT_COUNT / 2, 2);
    let relay = app.spawn_leader();
    relay.wait_for_code("event_held");
    app.wait_for_status(0, 4);
    app.assert_held("first", "the connection closes each time it is sent");

    // The held events are being retried, and these are not in flight with them.
    app.insert_events("later", 1..=200);
    app.wait_for_status(0, 4);
    app.sql.execute("UPDATE outbox SET type = 'Changed' WHERE payload = '2' AND aggregate_id IN ('first', 'second')");
    app.wait_for_status(0, 0);
    committed.extend([("first".into(), 3), ("second".into(), 3), ("later".into(), 200)]);
    let duplicate_count = audit_records(&broker.read_records(&app.topic), committed);
    assert!(duplicate_count <= 2 * OTHER_EVENT_COUNT, "{duplicate_count} duplicates");
}

#[test]
fn kafka_holds_only_events_that_exceed_the_request_limit_or_cause_a_disconnect() {
    const LARGE_EVENT_COUNT: usize = 13;
    let port = find_free_port();
    let proxy = Proxy::start_with_disconnect_trigger(port, TRIGGER);
    let advertised_listeners = format!("advertised.listeners=PLAINTEXT://127.0.0.1:{}", proxy.port);
    let kafka = Kafka::start_on_port(port, &[&advertised_listeners, "socket.request.max.bytes=200000"]);
    let pad_payload = |number: usize, padding_bytes: usize| format!("{number}{}", " ".repeat(padding_bytes));

    // The large events fill the relay's memory, and the small ones exceed the limit as a batch.
    let mut app = App::from_broker(&kafka).with_setting("max_retry_delay", "30s");
    for index in 0..LARGE_EVENT_COUNT {
        app.insert_event_with_values(&format!("large{index}"), &[("payload", &pad_payload(1, 1_100_000))]);
    }
    let busy_rows =
        (1..=600).map(|number| ("busy".to_owned(), pad_payload(number, if number == 501 { 300_000 } else { 1000 })));
    app.sql.execute(&app.build_insert_rows_sql(busy_rows));
    app.insert_event_with_values("below_limit", &[("payload", &pad_payload(1, 150_000))]);
    let mut committed = app.insert_interleaved_events(100, 3);

    let mut proxied_app = App::from_broker(&kafka);
    proxied_app.insert_event_with_values("disconnected", &[("type", TRIGGER)]);
    let proxied_committed = proxied_app.insert_interleaved_events(20, 3);

    let [relay, proxied_relay] = [app.spawn_leader(), proxied_app.spawn_leader()];
    wait_until("the large keys and the busy key are held", || {
        relay.list_records("event_held").len() > LARGE_EVENT_COUNT
    });
    app.wait_for_status(0, LARGE_EVENT_COUNT as u64 + 100);
    app.assert_held("large0", "raise socket.request.max.bytes");
    app.assert_held("busy", "raise socket.request.max.bytes");
    committed.extend([("busy".into(), 500), ("below_limit".into(), 1)]);
    audit_records(&kafka.read_records(&app.topic), committed);
    proxied_relay.wait_for_code("event_held");
    proxied_app.wait_for_status(0, 1);
    audit_records(&kafka.read_records(&proxied_app.topic), proxied_committed);
}

#[test]
fn header_that_a_rabbitmq_stream_cannot_decode_is_held_without_duplicates() {
    let rabbitmq = RabbitMq::get_shared();
    let mut app = App::from_broker(rabbitmq);
    let stream = generate_unique_name("stream");
    rabbitmq.declare_queue(&stream, &[("x-queue-type", "stream")]);
    rabbitmq.bind_queue(&stream, "amq.topic", &app.topic, &[]);
    let header_names = ["x-amqp-1.0-properties", "x-amqp-1.0-app-properties", "x-amqp-1.0-message-annotations"];
    for name in header_names {
        app.insert_event_with_values(name, &[("headers", &format!(r#"{{"{name}": "text"}}"#))]);
    }
    let committed = app.insert_interleaved_events(50, 1);
    let relay = app.spawn_leader();
    relay.wait_for_code("event_held");
    app.wait_for_status(0, 3);
    for name in header_names {
        app.assert_held(name, "rename the header");
    }
    assert_eq!(audit_records(&rabbitmq.read_records(&app.topic), committed), 0);
}

#[test]
fn event_above_an_unreadable_redis_limit_is_held() {
    let redis = Redis::start("--proto-max-bulk-len 1mb");
    redis.execute("ACL SETUSER relay on nopass ~* +xadd +multi +exec");
    let mut app = App::from_broker(&redis).with_setting("broker_user", "relay");
    app.insert_event_with_values("large", &[("payload", &format!("1{}", " ".repeat(1_500_000)))]);
    let mut committed = app.insert_interleaved_events(50, 2);
    let relay = app.spawn_leader();
    relay.wait_for_code("event_held");
    app.wait_for_status(0, 1);
    app.assert_held("large", "the connection closes each time it is sent");
    redis.execute("CONFIG SET proto-max-bulk-len 2mb");
    app.wait_for_status(0, 0);
    committed.push(("large".into(), 1));
    audit_records(&redis.read_records(&app.topic), committed);
}
