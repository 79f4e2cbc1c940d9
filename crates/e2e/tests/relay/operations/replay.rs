//! `outboxd replay`.

use std::time::Instant;

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::servers::{Kafka, Nats, Reply, Webhook};
use serde_json::json;

use crate::harness::App;

#[test]
fn replay_warns_of_broker_deduplication_and_new_ids_avoid_it() {
    let nats = Nats::get_shared();
    let mut app = App::from_broker(nats);
    app.insert_events("k", 1..=3);
    app.drain();
    app.run_successfully(&["replay"]).assert_code("broker_deduplication").assert_code("replay_keeps_ids");
    assert_eq!(nats.count_messages(&app.topic), 3);
    app.run_successfully(&["replay", "--new-ids"]).assert_code("replay_generates_new_ids");
    let records = nats.read_records(&app.topic);
    assert_eq!(Vec::from_iter(records.iter().map(|record| record.as_text())), ["1", "2", "3", "1", "2", "3"]);
    assert_eq!(std::collections::BTreeSet::from_iter(records.iter().map(|record| &record.headers["id"])).len(), 6);
}

#[test]
fn rejected_event_skips_rest_of_key_and_is_not_held() {
    let broker = Webhook::start();
    let mut app = App::from_broker(&broker);
    app.insert_interleaved_events(2, 30);
    app.drain();
    broker.read_records(&app.topic);
    broker.set_handler(|request| match (request.get_header("aggregate_id"), &*request.body) {
        (Some("key0"), b"2") => Reply::StatusAndHeaders("422 No"),
        _ => Reply::Normal,
    });
    let start = Instant::now();
    app.run(&["replay", "--rate", "40"])
        .assert_exit_code(1)
        .assert_record(json!({ "code": "replay_finished", "published_count": 31 }))
        .assert_record(json!({ "code": "replay_events_skipped", "skipped_count": 29 }))
        .assert_text("422");
    assert!(start.elapsed().as_secs_f64() > 1.4, "60 events at 40 a second took {:?}", start.elapsed());
    crate::harness::audit_records(&broker.read_records(&app.topic), [("key0", 1), ("key1", 30)]);
    assert_eq!(app.get_status()["held"], 0);
    app.run_successfully(&["replay", "--key", "key0", "--skip", "3"])
        .assert_record(json!({ "code": "replay_finished", "published_count": 29 }));
}

#[test]
fn replay_excludes_held_events_and_fails_if_rows_are_deleted() {
    let mut app = App::new(Engine::Postgres);
    app.insert_events("k", 1..=200);
    app.insert_malformed_event("held", 1);
    app.run(&["run", "--drain"]).assert_held_keys(1);
    let mut replay = app.spawn(&["replay", "--rate", "20"]);
    assert_eq!(replay.wait_for_code("replay_prepared")["event_count"], 200);
    app.sql.execute("DELETE FROM outbox WHERE aggregate_id = 'k'");
    assert_eq!(replay.wait(), 1);
    replay.wait_for_code("replay_rows_deleted");
}

#[test]
fn replay_requires_message_settings_and_known_order() {
    let mut app = App::new(Engine::Sqlite);
    app.insert_events("k", [1]);
    app.run_successfully(&["run", "--drain", "--format", "cloudevents"]);
    app.run(&["replay"]).assert_error(2, "missing_message_setting").assert_invalid_setting("format");

    let mut app = App::new_unconfigured(Database::new(Engine::MySql)).with_broker(Kafka::get_shared());
    app.sql.execute("CREATE TABLE outbox (id char(36) PRIMARY KEY, aggregate_id text, type text, payload text)");
    let topic = app.topic.clone();
    let app =
        app.with_setting("topic", &topic).with_setting("capture", "cdc").with_setting("start", "now").initialize();
    let _relay = app.spawn_cdc_leader();
    app.run(&["replay"]).assert_invalid_setting("columns.order").assert_hint("--any-order");
    app.run_successfully(&["replay", "--any-order"]);
}

#[test]
fn log_only_table_is_replayed_after_relay_catches_up() {
    let mut app = App::with_log_only(Database::new(Engine::MySql));
    app.insert_events("k", 1..=3);
    app.run(&["replay"]).assert_error(1, "relay_not_caught_up");
    let _relay = app.spawn_cdc_leader();
    app.run_successfully(&["replay", "--key", "k"])
        .assert_record(json!({ "code": "replay_finished", "published_count": 3 }));
    assert_eq!(app.audit_delivery([("k", 3)]), 3);
    app.run(&["replay", "--since", "1h"]).assert_error(2, "unmapped_role").assert_invalid_setting("--since");
}

#[test]
fn invalid_time_and_broker_outage_are_reported() {
    let mut broker = Webhook::start();
    let mut app = App::from_broker(&broker);
    app.insert_events("k", [1]);
    app.drain();
    app.run(&["replay", "--since", "01/02/2027"]).assert_invalid_setting("--since").assert_text("01/02/2027");
    app.run(&["replay", "--since", "1h", "--until", "2h"]).assert_invalid_setting("--since").assert_hint("--until");
    broker.crash();
    app.run(&["replay", "--drain-timeout", "1s"]).assert_error(1, "replay_interrupted").assert_text("0 of 1 events");
}
