//! Tables that record no progress, such as Debezium's.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::Kafka;

use super::*;
use crate::harness::{
    App, audit_records, audit_relay_kills_under_load, get_fixture_path, lock_freezable_kafka, stop_inside_backlog,
    suite,
};

suite!(
    postgres: App::with_log_only(create_postgres_database()),
    mysql: App::with_log_only(create_mysql_database()),
    mysql_with_gtids: App::with_log_only(create_mysql_gtid_database()),
    mariadb: App::with_log_only(create_mariadb_database())
    => [
        graceful_stops_inside_one_transaction_cause_no_duplicates,
        kills_under_concurrent_writers_lose_no_event,
        held_event_is_published_without_its_row,
        dry_run_and_status_do_not_advance_the_position,
        start_now_skips_only_earlier_events,
        temporary_table_rename_loses_no_event,
    ]
);

fn graceful_stops_inside_one_transaction_cause_no_duplicates(app: App) {
    let webhook = Webhook::start();
    let limiter = ResponseLimiter::install(&webhook);
    let mut app = app.with_broker(&webhook);
    app.sql.execute("BEGIN");
    let committed = insert_large_transaction(&mut app);
    app.sql.execute("COMMIT");
    let event_count: usize = committed.iter().map(|(_, count)| count).sum();
    // Each relay stops with its first events in flight, so it publishes only to the end of their batch.
    for _ in 0..3 {
        let previous_count = webhook.count_messages(&app.topic);
        limiter.set_limit(0);
        let mut relay = app.spawn_cdc_leader();
        limiter.wait_for_blocked_request();
        relay.send_signal(Signal::TERM);
        relay.wait_for_code("stopping");
        limiter.remove_limit();
        assert_eq!(relay.wait(), 0);
        let published_count = webhook.count_messages(&app.topic);
        assert!(
            previous_count < published_count && published_count < event_count,
            "the relay started at event {previous_count} and stopped at event {published_count} of {event_count}"
        );
    }
    app.drain();
    assert_eq!(audit_records(&webhook.read_records(&app.topic), committed), 0);
}

/// Unlike a webhook, Kafka has many events of one key in flight.
#[test]
fn pipelined_stop_inside_one_transaction_causes_no_duplicates() {
    const KEY_COUNT: usize = 100;
    // The transaction is more than twice the relay's 8,192 events in memory.
    const EVENTS_PER_KEY: usize = 200;
    let mut kafka = lock_freezable_kafka();
    let mut app =
        App::new_unconfigured(create_postgres_database()).with_log_only_table().with_broker(&*kafka).initialize();
    // The first drain lets the transaction come from the log, not from the scan that CDC begins with.
    app.drain();
    let mut committed = Vec::new();
    stop_inside_backlog(app.spawn_cdc_leader(), &mut *kafka, || {
        app.sql.execute("BEGIN");
        committed = app.insert_interleaved_events(KEY_COUNT, EVENTS_PER_KEY);
        app.sql.execute("COMMIT");
    });
    let published_count = kafka.count_messages(&app.topic);
    assert!((1..KEY_COUNT * EVENTS_PER_KEY).contains(&published_count), "{published_count} events were published");
    app.drain();
    assert_eq!(audit_records(&kafka.read_records(&app.topic), committed), 0);
}

fn kills_under_concurrent_writers_lose_no_event(app: App) {
    audit_relay_kills_under_load(app, |app| {
        let previous_count = Kafka::get_shared().count_messages(&app.topic);
        let relay = app.spawn_cdc_leader();
        app.wait_for_records(previous_count + 300);
        relay
    });
}

fn held_event_is_published_without_its_row(mut app: App) {
    app.insert_malformed_event("k", 1);
    app.insert_and_delete("k", 2..=3);
    app.insert_events("j", [1]);
    app.run(&["run", "--drain"]).assert_held_keys(1);
    app.run(&["held", "restore"]).assert_error(1, "restore_unsupported");
    let show_output = app.run_successfully(&["held", "show", app.list_held_events()[0]["id"].as_str().unwrap()]).stdout;
    app.sql.execute(&show_output[show_output.find("UPDATE").unwrap()..].replace("...", "headers = NULL"));
    app.drain();
    assert_eq!(app.audit_delivery([("k", 3), ("j", 1)]), 0);
}

fn dry_run_and_status_do_not_advance_the_position(mut app: App) {
    app.insert_events("k", [1]);
    app.drain();
    app.insert_and_delete("k", 2..=4);
    let lines = app.run_successfully(&["run", "--dry-run", "--limit", "2"]).parse_json_lines();
    assert_eq!(lines.iter().map(|line| &line["payload"]).collect::<Vec<_>>(), ["2", "3"]);
    let status = app.run_successfully(&["status", "--json", "--capture", "poll"]).parse_json();
    assert!(status["capture"] == "cdc" && status["pending"].is_null(), "{status}");
    assert!(status["log"]["lag_bytes"].as_u64() > Some(100) && status["log"]["problem"].is_null(), "{status}");
    app.run_successfully(&["status"]).assert_text("of log");
    app.run(&["run", "--capture", "poll", "--after-publish", "delete"])
        .assert_invalid_setting("capture")
        .assert_hint("--after-publish keep");
    let _leader = app.spawn_cdc_leader();
    app.drain();
    assert_eq!(app.audit_delivery([("k", 4)]), 0);
}

fn temporary_table_rename_loses_no_event(mut app: App) {
    let mut relay = app.spawn_cdc_leader();
    app.sql.execute("ALTER TABLE outbox RENAME TO gone");
    assert_eq!(relay.wait(), 1);
    let error = relay.wait_for_code("table_not_found");
    assert!(error["hint"].as_str().unwrap().contains("rename it back"), "{error}");
    app.sql.execute("ALTER TABLE gone RENAME TO outbox");
    app.insert_and_delete("k", [1]);
    app.run(&["run", "--start-over"]).assert_exit_code(2).assert_text("--drain");
    app.drain();
    assert_eq!(app.audit_delivery([("k", 1)]), 0);
}

fn start_now_skips_only_earlier_events(app: App) {
    let mut app = app.with_setting("start", "now");
    app.insert_events("early", [1]);
    app.drain();
    app.insert_events("k", [1]);
    app.drain();
    assert_eq!(app.audit_delivery([("k", 1)]), 0);
    app.run_successfully(&["run", "--drain", "--start-over", "--start", "beginning"]);
    assert_eq!(app.audit_delivery([("early", 1), ("k", 1)]), 1);
}

#[test]
fn debezium_table_requires_start_and_publishes_existing_and_deleted_rows() {
    let app = App::new_unconfigured(create_postgres_database())
        .with_setting("capture", "cdc")
        .with_broker(Kafka::get_shared());
    let topic = app.topic.clone();
    let mut app = app.with_setting("table", "outboxevent").with_setting("topic", &topic);
    app.sql.execute(&std::fs::read_to_string(get_fixture_path("debezium.postgres.sql")).unwrap());
    app.run_successfully(&["init"]).assert_text("--start beginning");
    app.sql.execute(
        r#"INSERT INTO outboxevent VALUES (gen_random_uuid(), 'Order', '42', 'Kept', '{"n": 4}');
           INSERT INTO outboxevent VALUES (gen_random_uuid(), 'Order', '42', 'Deleted', '{"n": 5}');
           DELETE FROM outboxevent WHERE type = 'Deleted'"#,
    );
    app.run(&["run"]).assert_invalid_setting("start").assert_hint("--start beginning");
    app.run_successfully(&["run", "--drain", "--start", "beginning"]);
    app.drain().assert_published(0);
    let records = app.read_records();
    let payloads: Vec<&str> = records.iter().map(|record| record.as_text()).collect();
    assert_eq!(payloads, [r#"{"n": 1, "note": "주문"}"#, r#"{"n": 2}"#, r#"{"n": 3}"#, r#"{"n": 4}"#, r#"{"n": 5}"#]);
    assert_eq!(records[0].headers["id"], "f3b6e0d4-91a7-4f0c-8d3e-5a2b7c9e1f00");
}

#[test]
fn keep_on_a_flag_table_starts_from_its_pending_rows() {
    let mut app = App::new(Engine::MySql);
    app.insert_events("k", [1]);
    app.drain();
    // The rows exceed one list of 65,536 ids. They are inserted faster without the trigger, which `init` restores.
    app.sql.execute("DROP TRIGGER outboxd_outbox_lock_key");
    app.insert_interleaved_events(10, 7000);
    let mut app = app.initialize().with_setting("capture", "cdc").with_setting("after_publish", "keep");
    let _relay = app.spawn_cdc_leader();
    app.insert_events("k", [2]);
    app.wait_for_records(70_002);
    assert_eq!(app.audit_delivery((0..10).map(|key| (format!("key{key}"), 7000)).chain([("k".into(), 2)])), 0);
    assert_eq!(app.sql.query_integer("SELECT count(*) FROM outbox WHERE published"), 1);
}
