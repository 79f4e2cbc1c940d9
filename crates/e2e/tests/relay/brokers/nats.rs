//! Streams that are missing, full or shared, and subjects that must not be reached, on NATS.

use futures_util::StreamExt;
use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::host::find_free_port;
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::{Nats, Postgres};
use outboxd_testkit::{block_on, generate_unique_name, wait_until};
use serde_json::json;

use crate::harness::{App, Writers, audit_records};

#[test]
fn deduplication_distinguishes_outboxes_with_the_same_row_ids() {
    let nats = Nats::get_shared();
    let topic = generate_unique_name("shared");
    nats.declare_topic(&topic);
    for repeat_count in [0, 1] {
        let mut app = App::new_unconfigured(Database::new(Engine::Postgres))
            .with_setting("broker", &nats.get_url())
            .with_setting("topic", &topic);
        app.sql.execute(
            "CREATE TABLE outbox (id serial PRIMARY KEY, aggregate_type text, aggregate_id text, type text, \
             payload text, published boolean NOT NULL DEFAULT false)",
        );
        app.insert_events("k", 1..=5);
        let mut app = app.initialize();
        for _ in 0..=repeat_count {
            app.sql.execute("UPDATE outbox SET published = false");
            app.drain().assert_published(5);
        }
    }
    let records = nats.read_records(&topic);
    assert_eq!(records.iter().map(|record| &*record.headers["id"]).collect::<String>(), "1234512345");
    assert!(records.iter().all(|record| record.properties["Nats-Msg-Id"] == record.headers["dedup_id"]));
}

#[test]
fn deduplication_distinguishes_rows_with_one_event_id_in_both_capture_modes() {
    const EVENT_ID: &str = "f3b6e0d4-91a7-4f0c-8d3e-5a2b7c9e1f00";
    let nats = Nats::get_shared();
    let app = App::new_unconfigured(Postgres::get_shared_logical().create_database())
        .with_setting("capture", "cdc")
        .with_setting("after_publish", "mark");
    let mut app = app.with_broker(nats).initialize();
    app.drain();
    // The rows differ only in their primary keys, and are numerous enough to be pipelined.
    app.sql.execute(&format!(
        "INSERT INTO outbox (event_id, aggregate_type, aggregate_id, type, payload) \
         SELECT '{EVENT_ID}', '{}', 'k', 'Changed', '1' FROM generate_series(1, 200)",
        app.topic
    ));
    app.drain().assert_published(200);
    assert_eq!(nats.count_messages(&app.topic), 200);

    app.run_successfully(&["run", "--drain", "--capture", "poll"]);
    app.sql.execute("UPDATE outbox SET published = false, published_at = NULL");
    app.run_successfully(&["run", "--drain", "--capture", "poll"]).assert_published(200);
    let records = nats.read_records(&app.topic);
    assert_eq!(records.len(), 200);
    assert!(records.iter().all(|record| record.headers["id"] == EVENT_ID && !record.headers.contains_key("dedup_id")));
}

#[test]
fn doctor_reports_a_per_subject_limit_unless_the_stream_rejects_new_messages() {
    let nats = Nats::get_shared();
    let app = App::from_broker(nats);
    let arguments = ["--topic", &app.topic];
    nats.configure_stream("UPDATE", &app.topic, json!({ "max_msgs_per_subject": 5, "discard": "new" }));
    app.assert_finding(&arguments, 0, "subject_retention_limit");
    let rejecting_config = json!({ "max_msgs_per_subject": 5, "discard": "new", "discard_new_per_subject": true });
    nats.configure_stream("UPDATE", &app.topic, rejecting_config);
    assert!(app.list_findings(&arguments, 0).iter().all(|finding| finding["code"] != "subject_retention_limit"));
}

#[test]
fn subject_without_a_stream_is_held_even_if_a_subscriber_replies() {
    let nats = Nats::get_shared();
    let [silent_subject, replying_subject] = ["silent", "answered"].map(generate_unique_name);
    let mut app = App::from_broker(nats).with_setting("tuning.nats_ack_timeout", "3s");
    let client = nats.get_client().clone();
    let mut requests = block_on(client.subscribe(replying_subject.clone())).unwrap();
    std::thread::spawn(move || {
        while let Some(request) = block_on(requests.next()) {
            block_on(client.publish(request.reply.unwrap(), r#"{"ok": true}"#.into())).unwrap();
        }
    });
    for topic in [&silent_subject, &replying_subject] {
        app.sql.execute(&app.build_insert_sql(topic, 1..=2).replacen(&app.topic, topic, 2));
    }
    let committed = app.insert_interleaved_events(1000, 1);
    let relay = app.spawn_leader();
    nats.wait_for_message_count(&app.topic, 1000);
    wait_until("both keys are held", || relay.list_records("event_held").len() >= 2);
    app.wait_for_status(0, 4);
    app.assert_finding(&["--topic", &silent_subject], 1, "stream_not_found");
    for topic in [&silent_subject, &replying_subject] {
        app.assert_held(topic, "no stream takes the subject");
        nats.declare_topic(topic);
    }
    app.wait_for_status(0, 0);
    assert_eq!(audit_records(&nats.read_records(&silent_subject), [(&silent_subject, 2)]), 0);
    assert_eq!(audit_records(&nats.read_records(&replying_subject), [(&replying_subject, 2)]), 0);
    assert_eq!(audit_records(&nats.read_records(&app.topic), committed), 0);
}

#[test]
fn event_above_the_stream_or_server_limit_is_held_until_the_limit_is_raised() {
    let mut nats = Nats::start("max_payload: 9000");
    let mut app = App::from_broker(&nats);
    nats.configure_stream("UPDATE", &app.topic, json!({ "max_msg_size": 3000 }));
    // With this many events before and after it, the large event is in the middle of a pipelined sequence.
    for (key, padding_bytes) in [("stream", 5000), ("server", 10_000)] {
        app.insert_events(key, 1..=200);
        app.sql.execute(&app.build_insert_rows_sql([(key.into(), format!("201{}", " ".repeat(padding_bytes)))]));
        app.insert_events(key, 202..=300);
        app.run(&["run", "--drain"]).assert_exit_code(3);
    }
    app.assert_held("stream", "raise the stream's limit");
    app.assert_held("server", "raise max_payload");
    assert_eq!(audit_records(&nats.read_records(&app.topic), [("stream", 200), ("server", 200)]), 0);
    let _relay = app.spawn_leader();
    nats.configure_stream("UPDATE", &app.topic, json!({ "max_msg_size": -1 }));
    app.wait_for_status(0, 100);
    nats.reconfigure("9000", "20000");
    app.wait_for_status(0, 0);
    assert_eq!(audit_records(&nats.read_records(&app.topic), [("stream", 300), ("server", 300)]), 0);
}

#[test]
fn hot_key_keeps_its_order_with_another_publisher_and_a_full_stream() {
    let nats = Nats::get_shared();
    let mut app = App::from_broker(nats);
    let mut other_app = App::from_broker(nats);
    other_app.topic.clone_from(&app.topic);
    nats.configure_stream("UPDATE", &app.topic, json!({ "max_msgs": 3000, "discard": "new" }));
    app.insert_events("k", 1..=4000);
    let relay = app.spawn_leader();
    relay.wait_for_log("maximum messages exceeded");
    app.assert_finding(&[], 1, "stream_full");
    other_app.insert_events("j", 1..=2000);
    let _other_relay = other_app.spawn_leader();
    nats.configure_stream("UPDATE", &app.topic, json!({}));
    nats.wait_for_message_count(&app.topic, 6000);
    for app in [&app, &other_app] {
        app.wait_for_status(0, 0);
    }
    let records = nats.read_records(&app.topic);
    assert_eq!(audit_records(&records, [("k", 4000), ("j", 2000)]), 0);
    assert!(records.iter().filter(|record| record.properties.contains_key("Nats-Expected-Last-Msg-Id")).count() > 2000);
    assert!(relay.list_records("event_held").is_empty());
}

#[test]
fn row_cannot_reach_another_subject_or_send_a_server_command() {
    let nats = Nats::get_shared();
    let subject_prefix = generate_unique_name("shop");
    let mut app = App::from_broker(nats).with_setting("topic", &format!("{subject_prefix}.{{type}}"));
    nats.configure_stream("CREATE", &format!("{subject_prefix}.>"), json!({ "allow_rollup_hdrs": true }));
    let purge_subject = format!("$JS.API.STREAM.PURGE.{subject_prefix}__");
    let cases: [(&[(&str, &str)], &str); 8] = [
        (&[("type", "a.b")], "write {+type}"),
        (&[("type", "*")], "not a legal NATS subject"),
        (&[("type", ">")], "not a legal NATS subject"),
        (&[("type", "a reply 0")], "not a legal NATS subject"),
        (&[("type", "")], "not a legal NATS subject"),
        (&[("aggregate_type", "Free"), ("type", &purge_subject)], "belongs to the server"),
        (&[("headers", r#"{"Nats-Rollup": "all"}"#)], "for a command"),
        (&[("headers", r#"{"a": "Nats-Rollup: all"}"#)], "for a command"),
    ];
    app.insert_event_with_values("first", &[("headers", r#"{"Nats-Msg-Id": "same"}"#)]);
    app.insert_event_with_values("second", &[("headers", r#"{"Nats-Msg-Id": "same"}"#)]);
    for (key, (values, _)) in cases.iter().enumerate() {
        app.insert_event_with_values(&key.to_string(), values);
    }
    let mut arguments = vec!["run", "--set", "routes.aggregate_type.Free={type}", "--dry-run"];
    assert_eq!(app.run_successfully(&arguments).parse_json_lines().len(), 2);
    arguments[3] = "--drain";
    app.run(&arguments).assert_held_keys(8);
    for (key, (_, reason)) in cases.iter().enumerate() {
        app.assert_held(&key.to_string(), reason);
    }
    assert_eq!(audit_records(&nats.read_records(&format!("{subject_prefix}.>")), [("first", 1), ("second", 1)]), 0);
}

#[test]
fn stream_leader_failover_holds_and_loses_no_event() {
    let ports = [(); 3].map(|()| find_free_port());
    let routes = ports.map(|port| format!("nats://127.0.0.1:{port}")).join(", ");
    let build_config =
        |port| format!("server_name: n{port}\ncluster {{ name: c, listen: 127.0.0.1:{port}, routes: [{routes}] }}");
    let mut servers: Vec<Nats> = ports.iter().map(|port| Nats::start(&build_config(port))).collect();
    let urls: Vec<String> = servers.iter().map(Nats::get_url).collect();
    let mut app =
        App::new_unconfigured(Database::new(Engine::Postgres)).with_setting("broker", &urls.join(",")).initialize();
    app = app.with_setting("topic", "{aggregate_type}").with_setting("max_attempts", "1");
    servers[0].configure_stream("CREATE", &app.topic, json!({ "num_replicas": 3 }));
    let writers = Writers::start(&app);
    let relay = app.spawn_leader();
    servers[0].wait_for_message_count(&app.topic, 100);
    let leader_name =
        servers[0].call_jetstream_api(&format!("STREAM.INFO.{}", app.topic), &json!({}))["cluster"]["leader"].clone();
    let mut leader = servers.remove(ports.iter().position(|port| leader_name == format!("n{port}")).unwrap());
    leader.server.process.signal_and_wait(Signal::KILL);
    servers[0].wait_for_message_count(&app.topic, servers[0].count_messages(&app.topic) + 100);
    let committed = writers.finish();
    app.wait_for_status(0, 0);
    let records = servers[0].read_records(&app.topic);
    audit_records(&records, committed);
    assert!(relay.list_records("event_held").is_empty());
}

#[test]
fn doctor_reports_stream_settings_that_can_lose_confirmed_events() {
    let nats = Nats::get_shared();
    let subject_prefix = generate_unique_name("risky");
    let app = App::from_broker(nats).with_setting("topic", &format!("{subject_prefix}.v{{type}}"));
    nats.configure_stream("CREATE", &format!("{subject_prefix}.a"), json!({ "storage": "memory", "max_msgs": 10 }));
    nats.configure_stream("CREATE", &format!("{subject_prefix}.b"), json!({ "retention": "interest" }));
    let findings = app.list_findings(&[], 0);
    let expected =
        [("memory_storage", "a"), ("retention_limit", "a"), ("single_replica", "b"), ("interest_retention", "b")];
    assert_eq!(findings.len(), expected.len(), "{findings:?}");
    for (finding, (code, stream_suffix)) in findings.iter().zip(expected) {
        assert_eq!(finding["code"], code);
        assert!(finding["cause"].as_str().unwrap().contains(&format!("_{stream_suffix} ")), "{finding}");
    }
}
