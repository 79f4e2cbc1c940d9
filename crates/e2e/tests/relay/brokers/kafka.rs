//! Rejections, outages and partitions on Kafka.

use std::collections::BTreeMap;

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::host::capture_stdout;
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::{Kafka, MockKafka};
use outboxd_testkit::{generate_unique_name, wait_until};

use crate::harness::{App, audit_records, get_fixture_path};

#[test]
fn partitions_match_the_java_client() {
    let kafka = Kafka::get_shared();
    let mut app = App::new(Engine::Sqlite);
    let java_topic = generate_unique_name("java");
    app.topic = generate_unique_name("outboxd");
    for topic in [&app.topic, &java_topic] {
        kafka.create_topic(topic, 12, &[]);
    }
    let keys: Vec<String> = (0..1000)
        .map(|index| format!("{}{}", "주".repeat(index % 3), "k7".repeat(index % 5) + &index.to_string()))
        .collect();
    let keys = [vec![String::new()], keys].concat();
    std::fs::write(app.get_path("keys"), keys.join("\n")).unwrap();
    capture_stdout(
        Kafka::build_java_command()
            .arg(get_fixture_path("ProduceKeys.java"))
            .args([&kafka.get_address(), &java_topic])
            .arg(app.get_path("keys")),
    );
    app.sql.execute(&app.build_insert_rows_sql(keys.into_iter().map(|key| (key, "1".into()))));
    app.drain();
    let read_partitions = |topic| {
        kafka.read_records(topic).into_iter().map(|record| (record.key, record.partition)).collect::<BTreeMap<_, _>>()
    };
    assert_eq!((read_partitions(&app.topic).len(), read_partitions(&app.topic)), (1001, read_partitions(&java_topic)));
}

#[test]
fn event_above_the_topic_limit_is_held_until_the_limit_is_raised() {
    // The cases vary whether the large event is the first of its partition, and whether it can share a batch.
    for (preceding_count, padding_bytes, max_bytes) in
        [(0, 5000, "2000"), (50, 5000, "2000"), (50, 1_500_000, "1048588")]
    {
        let mut app = with_size_limited_topic(App::new(Engine::Postgres), max_bytes);
        for number in 1..=preceding_count {
            app.insert_events("k", [number]);
        }
        app.sql.execute(
            &app.build_insert_rows_sql([("k".into(), format!("{}{}", preceding_count + 1, " ".repeat(padding_bytes)))]),
        );
        app.insert_events("k", preceding_count + 2..=preceding_count + 3);
        let mut committed = app.insert_interleaved_events(20, 10);
        let relay = app.spawn_leader();
        relay.wait_for_code("event_held");
        app.wait_for_status(0, 3);
        app.assert_held("k", "too large");
        app.audit_delivery([committed.clone(), vec![("k".into(), preceding_count)]].concat());

        Kafka::get_shared().configure_topic(&app.topic, "max.message.bytes", "2000000");
        app.wait_for_status(0, 0);
        committed.push(("k".into(), preceding_count + 3));
        app.audit_delivery(committed);
    }
}

#[test]
fn event_above_the_client_limit_is_held_until_the_limit_is_raised() {
    let mut app = App::new(Engine::MySql);
    app.insert_events("k", [1]);
    app.sql.execute(&app.build_insert_rows_sql([("k".into(), format!("2{}", " ".repeat(5000)))]));
    app.insert_events("k", 3..=4);
    app.insert_events("j", [1]);
    app.run(&["run", "--drain", "--set", "kafka.message.max.bytes=3000"]).assert_held_keys(1).assert_text("too large");
    assert_eq!(app.audit_delivery([("k", 1), ("j", 1)]), 0);
    app.drain();
    assert_eq!(app.audit_delivery([("k", 4), ("j", 1)]), 0);
}

#[test]
fn small_events_whose_batch_exceeds_the_topic_limit_are_not_held() {
    let mut app = with_size_limited_topic(App::new(Engine::Sqlite), "4000");
    let committed = app.insert_interleaved_events(200, 20);
    app.drain();
    app.audit_delivery(committed);
}

#[test]
fn compacted_topic_rejects_only_the_keyless_event() {
    let mut app = App::new(Engine::Sqlite);
    app.topic = generate_unique_name("compacted");
    Kafka::get_shared().create_topic(&app.topic, 1, &[("cleanup.policy", "compact")]);
    app.sql.execute(&format!("INSERT INTO outbox (aggregate_type, type) VALUES ('{}', 'Keyless')", app.topic));
    let committed = app.insert_interleaved_events(30, 5);
    app.run(&["run", "--drain"]).assert_exit_code(3).assert_text("no key");
    assert_eq!(app.list_held_events().len(), 1);
    app.audit_delivery(committed);
}

#[test]
fn illegal_topic_name_is_held_until_the_row_is_repaired() {
    let mut app = App::new(Engine::Postgres).with_setting("topic", "{type}");
    for (key, name) in
        [("a", "two words"), ("b", "^x.*"), ("c", ""), ("d", &"x".repeat(250)), ("good", &app.topic.clone())]
    {
        app.sql.execute(&app.build_insert_sql(key, [1]).replace("Changed", name));
        app.sql.execute(&app.build_insert_sql(key, [2]).replace("Changed", &app.topic));
    }
    app.run(&["run", "--drain"]).assert_held_keys(4);
    app.run_successfully(&["held", "show", "1"]).assert_text("\"two words\" is not a legal Kafka topic name");
    assert_eq!(app.audit_delivery([("good", 2)]), 0);
    app.sql.execute("UPDATE outbox SET type = aggregate_type");
    app.drain();
    assert_eq!(app.audit_delivery(["a", "b", "c", "d", "good"].map(|key| (key, 2))), 0);
}

#[test]
fn auto_created_topic_holds_no_event() {
    let mut app = App::new(Engine::Sqlite);
    app.topic = generate_unique_name("on_demand");
    let committed = app.insert_interleaved_events(10, 10);
    app.drain();
    assert_eq!(app.audit_delivery(committed), 0);
}

#[test]
fn missing_topic_delays_no_other_and_is_published_once_created() {
    let kafka = Kafka::start(&["auto.create.topics.enable=false"]);
    let mut app =
        App::from_database_and_broker(Database::new(Engine::Postgres), &kafka).with_setting("max_retry_delay", "2s");
    for key in ["j", "k"] {
        app.sql.execute(&app.build_insert_sql(key, 1..=2).replace(&app.topic, "missing"));
    }
    let committed = app.insert_interleaved_events(1000, 1);
    // While the client is still waiting to learn whether the topic exists, events of other topics must arrive.
    let mut waiting_relay =
        app.spawn(&["run", "--lease", "2s", "--set", "kafka.topic.metadata.propagation.max.ms=600000"]);
    wait_until("the events of the other topic arrive", || kafka.count_messages(&app.topic) == 1000);
    waiting_relay.wait_for_log("no answer for topic missing");
    waiting_relay.signal_and_wait(Signal::KILL);

    let relay = app.spawn_leader();
    relay.wait_for_code("event_held");
    app.wait_for_status(0, 4);
    assert_eq!(app.list_held_events()[0]["reason"], "topic missing does not exist; create it");
    kafka.create_topic("missing", 3, &[]);
    kafka.wait_for_message_count("missing", 4);
    app.wait_for_status(0, 0);
    assert_eq!(audit_records(&kafka.read_records("missing"), [("j", 2), ("k", 2)]), 0);
    audit_records(&kafka.read_records(&app.topic), committed);
}

#[test]
fn doctor_reports_topics_with_a_single_replica() {
    let app = App::new(Engine::Sqlite);
    let arguments = ["--topic", &app.topic, "--set", "kafka.acks=1"];
    for code in ["confirm_before_replication", "single_replica"] {
        app.assert_finding(&arguments, 0, code);
    }
    app.run_successfully(&["doctor", "--topic", &app.topic])
        .assert_text(&format!("has in memory, for {}\n  fix: Give each topic three replicas", app.topic));
}

#[test]
fn client_properties_apply_and_unsafe_ones_disable_pipelining() {
    let mut app = App::new(Engine::Sqlite);
    let committed = app.insert_interleaved_events(5, 20);
    let url = format!("{}?compression.type=zstd&acks=1", Kafka::get_shared().get_url());
    app.run_successfully(&["run", "--drain", "--broker", &url])
        .assert_code("confirm_before_replication")
        .assert_code("pipelining_disabled");
    assert_eq!(app.audit_delivery(committed), 0);
    app.run(&["run", "--set", "kafka.lingr.ms=1"])
        .assert_invalid_setting("kafka.lingr.ms")
        .assert_text("No such configuration property");
    app.run(&["run", "--set", "kafka.transactional.id=x"]).assert_invalid_setting("kafka.transactional.id");
    app.run(&["run", "--topic", "orders/{type}"])
        .assert_invalid_setting("topic")
        .assert_text("not a legal Kafka topic name");
}

#[test]
fn not_enough_replicas_is_reported_by_name_and_reorders_nothing() {
    let kafka = MockKafka::start();
    let mut app = create_mock_app(&kafka);
    let relay = app.spawn_leader();
    app.insert_events("k", 1..=100);
    app.wait_for_status(0, 0);
    kafka.set_under_min_isr(true);
    app.insert_events("k", 101..=200);
    relay.wait_for_code("waiting_for_broker");
    wait_until("the status names the error", || {
        app.get_status()["trouble"].as_str().is_some_and(|last_error| last_error.contains("NOT_ENOUGH_REPLICAS"))
    });
    assert!(!relay.read_log().contains("missing or lacks a leader"), "{}", relay.read_log());
    kafka.set_under_min_isr(false);
    app.wait_for_status(0, 0);
    assert_eq!(audit_records(&kafka.read_records(&app.topic), [("k", 200)]), 0);
}

#[test]
fn failing_metadata_requests_are_an_outage() {
    let kafka = MockKafka::start();
    let mut app = create_mock_app(&kafka);
    kafka.deny_topic("outboxd-probe");
    let mut leader = app.spawn_leader();
    let standby = app.spawn_http_process(&["run"]);
    standby.wait_for_response("readyz", 200, "");
    kafka.set_failing_metadata(true);
    wait_until("the standby is not ready", || {
        assert!(leader.is_running(), "{}", leader.read_log());
        standby.get("readyz").status == 503
    });
    kafka.set_failing_metadata(false);
    app.insert_events("k", [1]);
    app.wait_for_status(0, 0);
    assert!(leader.is_running(), "{}", leader.read_log());
    assert_eq!(audit_records(&kafka.read_records(&app.topic), [("k", 1)]), 0);
}

fn create_mock_app(kafka: &MockKafka) -> App {
    let app = App::new_unconfigured(Database::new(Engine::Sqlite)).with_setting("broker", &kafka.get_url());
    kafka.create_topic(&app.topic);
    app.with_setting("topic", "{aggregate_type}").with_setting("max_retry_delay", "500ms").initialize()
}

/// Gives `app` a new topic with one partition, whose `max.message.bytes` is `max_bytes`.
fn with_size_limited_topic(mut app: App, max_bytes: &str) -> App {
    app.topic = generate_unique_name("limited");
    Kafka::get_shared().create_topic(&app.topic, 1, &[("max.message.bytes", max_bytes)]);
    app.with_setting("max_retry_delay", "1s")
}
