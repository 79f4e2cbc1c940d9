//! Keys of another type, full memory, replicas and trimming on Redis.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::servers::Redis;
use outboxd_testkit::{generate_unique_name, wait_until};

use crate::harness::{App, audit_records};

#[test]
fn non_stream_key_holds_only_its_own_events_until_it_is_deleted() {
    let redis = Redis::get_shared();
    let string_key = generate_unique_name("taken");
    let mut app = App::from_broker(redis);
    redis.execute(&format!("SET {string_key} text"));
    app.sql.execute(&app.build_insert_sql("k", 1..=3).replace(&app.topic, &string_key));
    let committed = app.insert_interleaved_events(1000, 1);
    let _relay = app.spawn_leader();
    app.wait_for_status(0, 3);
    app.assert_held("k", "is not a stream");
    assert_eq!(audit_records(&redis.read_records(&app.topic), committed), 0);
    redis.declare_topic(&string_key);
    app.wait_for_status(0, 0);
    assert_eq!(audit_records(&redis.read_records(&string_key), [("k", 3)]), 0);
}

#[test]
fn rejected_event_in_a_hot_key_is_not_overtaken() {
    let redis = Redis::start("--proto-max-bulk-len 1mb");
    let mut app = App::from_broker(&redis);
    let large_payload = format!("201{}", " ".repeat(1_500_000));
    for (key, invalid_value) in
        [("large", ("payload", &*large_payload)), ("reserved_header", ("headers", r#"{"payload": "forged"}"#))]
    {
        app.insert_events(key, 1..=200);
        app.insert_event_with_values(key, &[("payload", "201"), invalid_value]);
        app.insert_events(key, 202..=3000);
    }
    let _relay = app.spawn_leader();
    app.wait_for_status(0, 5600);
    app.assert_held("large", "raise proto-max-bulk-len");
    app.assert_held("reserved_header", "the field that carries the payload");
    assert_eq!(audit_records(&redis.read_records(&app.topic), [("large", 200), ("reserved_header", 200)]), 0);
    redis.execute("CONFIG SET proto-max-bulk-len 2mb");
    app.sql.execute("UPDATE outbox SET headers = NULL");
    app.wait_for_status(0, 0);
    assert_eq!(audit_records(&redis.read_records(&app.topic), [("large", 3000), ("reserved_header", 3000)]), 0);
}

#[test]
fn intermittent_out_of_memory_errors_hold_and_reorder_no_event() {
    let redis = Redis::start("--maxmemory 1");
    let mut app = App::from_broker(&redis).with_setting("max_attempts", "1");
    let committed = app.insert_interleaved_events(1, 30_000);
    let relay = app.spawn_leader();
    relay.wait_for_log("raise maxmemory");
    for _ in 0..20 {
        let message_count = redis.count_messages(&app.topic);
        redis.execute("CONFIG SET maxmemory 0");
        wait_until("more events arrive", || {
            redis.count_messages(&app.topic) > message_count || message_count == 30_000
        });
        redis.execute("CONFIG SET maxmemory 1");
    }
    redis.execute("CONFIG SET maxmemory 0");
    app.wait_for_status(0, 0);
    assert_eq!(audit_records(&redis.read_records(&app.topic), committed), 0);
    assert!(relay.list_records("event_held").is_empty());
}

#[test]
fn nearly_full_server_is_filled_before_an_outage_is_reported() {
    let redis = Redis::start("--maxmemory 4mb");
    let mut app = App::from_broker(&redis);
    app.sql
        .execute(&app.build_insert_rows_sql((0..6000).map(|number| (format!("key{}", number % 7), "x".repeat(1000)))));
    app.assert_outage(&[], "raise maxmemory");
    assert!(redis.count_messages(&app.topic) > 1000, "{}", redis.count_messages(&app.topic));
}

#[test]
fn doctor_reports_blocking_problems_and_writes_no_key() {
    let redis = Redis::start("");
    let app = App::from_broker(&redis).with_setting("topic", "orders");
    app.assert_finding(&["--set", "redis.wait=1"], 1, "too_few_replicas_online");
    for (permissions, expected_code, expected_text) in [
        ("~* +multi +exec", "command_not_allowed", "+xadd"),
        ("~other +@all", "stream_not_writable", "may not write to the key"),
    ] {
        redis.execute(&format!("ACL SETUSER access-relay reset on nopass {permissions}"));
        let finding = app.assert_finding(&["--broker-user", "access-relay"], 1, expected_code);
        assert!(finding["cause"].as_str().unwrap().contains(expected_text), "{finding}");
    }
    app.run_successfully(&["doctor"]);
    redis.execute("CONFIG SET maxmemory 1");
    app.assert_finding(&[], 1, "broker_out_of_memory");
    assert_eq!(redis.query::<usize>("DBSIZE"), 0);
}

#[test]
fn event_waits_for_its_replica_and_is_appended_once() {
    for parameters in ["wait=1", "wait=1&waitaof=true"] {
        let primary = Redis::start("");
        let mut app = App::from_broker(&primary).with_setting("broker", &format!("{}?{parameters}", primary.get_url()));
        app.insert_events("k", 1..=3);
        let relay = app.spawn_leader();
        relay.wait_for_log("0 of 1 replicas");
        app.wait_for_status(3, 0);
        let replica = Redis::start(&format!("--replicaof 127.0.0.1 {}", primary.port));
        app.wait_for_status(0, 0);
        assert_eq!(audit_records(&replica.read_records(&app.topic), [("k", 3)]), 0);
        let finding = app.assert_finding(&["--broker", &primary.get_url()], 0, "confirm_before_replication");
        assert!(finding["remedy"].as_str().unwrap().contains("redis.wait = 1"), "{finding}");
    }
}

#[test]
fn primary_is_selected_from_several_servers() {
    let primary = Redis::start("");
    let replica = Redis::start(&format!("--replicaof 127.0.0.1 {}", primary.port));
    let mut app = App::from_broker(&primary);
    app.insert_events("k", 1..=3);
    app.assert_outage(&["--broker", &replica.get_url()], "name the primary");
    app.run_successfully(&["run", "--drain", "--broker", &format!("{},{}", replica.get_url(), primary.get_url())]);
    assert_eq!(audit_records(&primary.read_records(&app.topic), [("k", 3)]), 0);
}

#[test]
fn doctor_reports_weak_durability_and_only_maxlen_trims() {
    let redis = Redis::start("--appendonly no --maxmemory-policy allkeys-lru");
    let mut app = App::from_broker(&redis).with_setting("allow_volatile_broker", "true");
    let finding = app.assert_finding(&[], 0, "confirm_before_sync");
    assert!(finding["cause"].as_str().unwrap().contains("appendonly is off"), "{finding}");
    app.assert_finding(&[], 0, "stream_eviction");
    app.insert_interleaved_events(10, 200);
    app.assert_outage(&["--set", "redis.waitaof=true"], "appendonly is disabled");
    assert_eq!(redis.count_messages(&app.topic), 0);
    app.drain();
    assert_eq!(redis.count_messages(&app.topic), 2000);
    app.insert_interleaved_events(1, 10);
    app.run_successfully(&["run", "--drain", "--set", "redis.maxlen=300"]);
    assert!((300..500).contains(&redis.count_messages(&app.topic)));
    assert_eq!(
        App::from_broker(Redis::get_shared()).run_successfully(&["doctor", "--json"]).parse_json(),
        serde_json::json!([])
    );
}
