//! Returns, nacks, alarms and closed channels on RabbitMQ.

use std::process::Command;

use lapin::ExchangeKind;
use outboxd_testkit::broker::Broker;
use outboxd_testkit::host::{capture_stdout, get_installed_path};
use outboxd_testkit::servers::{RabbitMq, find_newest_java};
use outboxd_testkit::{generate_unique_name, wait_until};

use crate::harness::{App, audit_records, get_fixture_path, select_size};

#[test]
fn spring_amqp_reads_the_properties_and_the_json() {
    let rabbitmq = RabbitMq::get_shared();
    let id = "f3b6e0d4-91a7-4f0c-8d3e-5a2b7c9e1f00";
    let mut app = App::from_broker(rabbitmq);
    app.insert_event_with_values(
        "42",
        &[("event_id", id), ("occurred_at", "2026-12-01 09:00:00.200"), ("payload", r#"{"to": "주문"}"#)],
    );
    app.drain();
    let mut java = Command::new(find_newest_java());
    java.args(["-Dstdout.encoding=UTF-8", "-cp"]).arg(get_installed_path("spring-amqp/libs").join("*"));
    let output =
        capture_stdout(java.arg(get_fixture_path("ReceiveWithSpring.java")).args([&rabbitmq.get_url(), &app.topic]));
    let expected = [id, "Changed", "2026-12-01T09:00:00Z", "application/json", "PERSISTENT", "42", "{to=주문}"];
    assert_eq!(output.lines().collect::<Vec<_>>(), expected);
}

#[test]
fn only_unroutable_events_are_held_until_a_queue_is_bound() {
    let rabbitmq = RabbitMq::get_shared();
    let unbound_topic = generate_unique_name("unbound");
    let mut app = App::from_broker(rabbitmq);
    // Each topic has more keys than the 192 messages of a batch.
    let key_count = select_size(600, 2000);
    let committed = app.insert_interleaved_events(key_count, 2);
    app.sql.execute(&format!("UPDATE outbox SET aggregate_type = '{unbound_topic}' WHERE id % 2 = 0"));
    let filter_by_parity = |parity| committed.iter().skip(parity).step_by(2).cloned();
    let _relay = app.spawn_leader();
    rabbitmq.wait_for_message_count(&app.topic, key_count);
    app.wait_for_status(0, key_count as u64);
    app.assert_held("key1", "to no queue; bind one");
    assert_eq!(audit_records(&rabbitmq.read_records(&app.topic), filter_by_parity(0)), 0);
    rabbitmq.declare_topic(&unbound_topic);
    rabbitmq.wait_for_message_count(&unbound_topic, key_count);
    app.wait_for_status(0, 0);
    assert_eq!(audit_records(&rabbitmq.read_records(&unbound_topic), filter_by_parity(1)), 0);
}

#[test]
fn key_is_published_once_a_headers_exchange_routes_it_while_others_stay_held() {
    let rabbitmq = RabbitMq::get_shared();
    let exchange = generate_unique_name("by_header");
    rabbitmq.declare_exchange(&exchange, ExchangeKind::Headers);
    let mut app =
        App::from_broker(rabbitmq).with_setting("broker", &format!("{}?exchange={exchange}", rabbitmq.get_url()));
    for key in ["a", "b", "c"] {
        app.insert_events(key, [1]);
    }
    let _relay = app.spawn_leader();
    for (held_count, key) in [(3, "b"), (2, "c"), (1, "a")] {
        app.wait_for_status(0, held_count);
        rabbitmq.bind_queue(&app.topic, &exchange, "", &[("aggregate_id", key)]);
    }
    rabbitmq.wait_for_message_count(&app.topic, 3);
}

#[test]
fn full_queue_keeps_its_order_holds_no_event_and_delays_no_other_queue() {
    for queue_type in ["classic", "quorum"] {
        let rabbitmq = RabbitMq::get_shared();
        let bounded_queue = generate_unique_name("small");
        let mut app = App::from_broker(rabbitmq).with_setting("max_attempts", "1");
        rabbitmq.declare_queue(
            &bounded_queue,
            &[("x-queue-type", queue_type), ("x-max-length", "20"), ("x-overflow", "reject-publish")],
        );
        rabbitmq.bind_queue(&bounded_queue, "amq.topic", &bounded_queue, &[]);
        for key in ["j", "k"] {
            app.sql.execute(&app.build_insert_sql(key, 1..=30).replace(&app.topic, &bounded_queue));
        }
        let relay = app.spawn_leader();
        relay.wait_for_log("because it is full");
        let events_per_key = select_size(3, 10);
        let committed = app.insert_interleaved_events(100, events_per_key);
        rabbitmq.wait_for_message_count(&app.topic, 100 * events_per_key);
        let mut records = Vec::new();
        wait_until("the consumer has emptied the queue", || {
            let is_done = records.len() >= 60 && app.get_status()["pending"] == 0;
            records.extend(rabbitmq.read_records(&bounded_queue));
            is_done
        });
        audit_records(&records, [("j", 30), ("k", 30)]);
        assert_eq!(audit_records(&rabbitmq.read_records(&app.topic), committed), 0);
        assert!(relay.list_records("event_held").is_empty());
    }
}

/// Suspending the queue's Ra process stands in for a lost majority: in both cases the queue confirms nothing.
#[test]
fn stalled_quorum_queue_keeps_its_order_holds_no_event_and_delays_no_other_queue() {
    // Enough to exhaust a channel's credit of 400 messages, while three events per key fit in the relay's memory.
    let key_count = select_size(700, 1500);
    let rabbitmq = RabbitMq::start("");
    // RabbitMQ blocks on a channel's first publish to a quorum queue, and withholds credit on later ones.
    for has_published_before_stall in [false, true] {
        let stalled_queue = generate_unique_name("quorum");
        rabbitmq.declare_topic(&stalled_queue);
        let mut app = App::from_broker(&rabbitmq);
        let insert_round = |app: &mut App, number: usize| {
            let keys = (0..key_count).flat_map(|index| [format!("stalled{index}"), format!("healthy{index}")]);
            let sql = app.build_insert_rows_sql(keys.map(|key| (key, number.to_string())));
            let sql = sql.replace(&format!("'{}', 'stalled", app.topic), &format!("'{stalled_queue}', 'stalled"));
            app.sql.execute(&sql);
        };
        let relay = app.spawn_leader();
        if has_published_before_stall {
            insert_round(&mut app, 1);
            app.wait_for_status(0, 0);
        }
        rabbitmq.set_queue_suspended(&stalled_queue, true);
        let first_number = if has_published_before_stall { 2 } else { 1 };
        for number in first_number..=3 {
            insert_round(&mut app, number);
            rabbitmq.wait_for_message_count(&app.topic, key_count * number);
        }
        assert!(app.get_status()["held"] == 0 && app.get_status()["pending"] != 0);

        rabbitmq.set_queue_suspended(&stalled_queue, false);
        app.wait_for_status(0, 0);
        for (queue, key_prefix) in [(&app.topic, "healthy"), (&stalled_queue, "stalled")] {
            rabbitmq.wait_for_message_count(queue, key_count * 3);
            let committed = (0..key_count).map(|index| (format!("{key_prefix}{index}"), 3));
            assert_eq!(audit_records(&rabbitmq.read_records(queue), committed), 0);
        }
        assert!(relay.list_records("event_held").is_empty());
    }
}

#[test]
fn missing_exchange_holds_only_its_own_events_without_duplicates() {
    let rabbitmq = RabbitMq::get_shared();
    let missing_exchange = generate_unique_name("missing");
    let mut app = App::from_broker(rabbitmq).with_setting("rabbitmq.exchange", "{type}");
    // More than the 192 messages of a batch precede and follow the misrouted event.
    let key_count = select_size(500, 1000);
    let misrouted_id = key_count / 2;
    let mut committed = app.insert_interleaved_events(key_count, 1);
    app.sql.execute(&format!(
        "UPDATE outbox SET type = CASE id WHEN {misrouted_id} THEN '{missing_exchange}' ELSE 'amq.topic' END"
    ));
    app.insert_event_with_values("empty", &[("type", "")]);
    app.insert_event_with_values("broken", &[("type", "amq.\ntopic")]);
    let _relay = app.spawn_leader();
    let misrouted_key = committed.remove(misrouted_id - 1);
    app.wait_for_status(0, 3);
    app.assert_held(&misrouted_key.0, "no exchange");
    app.assert_held("empty", "reach any queue");
    app.assert_held("broken", "line break");
    assert_eq!(audit_records(&rabbitmq.read_records(&app.topic), committed), 0);
    app.assert_finding(&["--set", &format!("rabbitmq.exchange={missing_exchange}")], 1, "exchange_not_found");
    rabbitmq.declare_exchange(&missing_exchange, ExchangeKind::Direct);
    rabbitmq.bind_queue(&app.topic, &missing_exchange, &app.topic, &[]);
    app.wait_for_status(0, 2);
    assert_eq!(audit_records(&rabbitmq.read_records(&app.topic), [misrouted_key]), 0);
    for code in ["event_held", "confirm_before_sync"] {
        app.assert_finding(&[], 1, code);
    }
}

#[test]
fn default_exchange_uses_the_topic_as_the_queue_name() {
    let rabbitmq = RabbitMq::get_shared();
    let queue = generate_unique_name("shop.a.b");
    rabbitmq.declare_queue(&queue, &[]);
    let mut app = App::from_broker(rabbitmq)
        .with_setting("broker", &format!("{}?exchange=", rabbitmq.get_url()))
        .with_setting("topic", "shop.{type}");
    app.insert_event_with_values("k", &[("type", &queue["shop.".len()..])]);
    app.drain();
    assert_eq!(audit_records(&rabbitmq.read_records(&queue), [("k", 1)]), 0);
}

#[test]
fn events_that_amqp_cannot_encode_are_held_without_a_disconnect() {
    let rabbitmq = RabbitMq::get_shared();
    let long_text = "x".repeat(256);
    let mut app = App::from_broker(rabbitmq);
    let cases = [
        ("aggregate_type", long_text.clone(), "the routing key has 256 bytes"),
        ("type", long_text.clone(), "the type has 256 bytes"),
        ("headers", format!(r#"{{"{long_text}": ""}}"#), "the header name has 256 bytes"),
        ("headers", format!(r#"{{"Content-Type": "{long_text}"}}"#), "the content type has 256 bytes"),
        ("headers", format!(r#"{{"a": "{}"}}"#, long_text.repeat(600)), "too large for one frame"),
        ("headers", r#"{"BCC": "audit"}"#.into(), "further routing keys"),
    ];
    for (column, value, reason) in &cases {
        app.insert_event_with_values(reason, &[(column, value)]);
    }
    let committed = app.insert_interleaved_events(50, 2);
    app.run(&["run", "--drain"]).assert_held_keys(6);
    for (.., reason) in &cases {
        app.assert_held(reason, reason);
    }
    assert_eq!(audit_records(&rabbitmq.read_records(&app.topic), committed), 0);
}

#[test]
fn size_limit_holds_its_key_and_a_memory_alarm_holds_no_event() {
    let rabbitmq = RabbitMq::start("max_message_size = 4000");
    let mut app = App::from_broker(&rabbitmq);
    app.sql.execute(&app.build_insert_rows_sql([("k".into(), format!("1{}", " ".repeat(5000)))]));
    app.insert_events("k", 2..=3);
    let mut committed = app.insert_interleaved_events(50, 2);
    let relay = app.spawn_leader();
    relay.wait_for_code("event_held");
    app.wait_for_status(0, 3);
    app.assert_held("k", "raise max_message_size");
    rabbitmq.run_rabbitmqctl(&[
        "eval",
        "application:set_env(rabbit, max_message_size, 9000), persistent_term:put(max_message_size, 9000).",
    ]);
    app.wait_for_status(0, 0);

    rabbitmq.run_rabbitmqctl(&["set_vm_memory_high_watermark", "0"]);
    app.insert_events("j", 1..=20);
    relay.wait_for_log("RabbitMQ blocks publishers: low on memory");
    wait_until("the status shows the alarm", || {
        app.run_successfully(&["status"]).stdout.contains(": RabbitMQ blocks publishers")
    });
    assert!(app.get_status()["held"] == 0 && app.get_status()["pending"] != 0);
    rabbitmq.run_rabbitmqctl(&["set_vm_memory_high_watermark", "0.6"]);
    app.wait_for_status(0, 0);
    wait_until("the status shows no error", || app.get_status()["trouble"].is_null());

    rabbitmq.run_rabbitmqctl(&["close_all_connections", "for maintenance"]);
    app.insert_events("j", 21..=30);
    app.wait_for_status(0, 0);
    committed.extend([("k".into(), 3), ("j".into(), 30)]);
    audit_records(&rabbitmq.read_records(&app.topic), committed);
}
