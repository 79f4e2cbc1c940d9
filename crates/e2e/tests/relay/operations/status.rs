//! `outboxd status`.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::Engine;
use outboxd_testkit::servers::Webhook;
use outboxd_testkit::wait_until;
use serde_json::{Value, json};

use super::insert_old_events;
use crate::harness::{App, BACKENDS_FROM_CLAUSE};

#[test]
fn status_shows_rate_and_hold_reason() {
    let mut app = App::new(Engine::Sqlite);
    let watcher = app.spawn(&["status", "--watch", "--json"]);
    let _relay = app.spawn_leader();
    app.insert_interleaved_events(10, 100);
    app.insert_malformed_event("held", 1);
    let read_lines =
        || Vec::from_iter(watcher.read_log().lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()));
    wait_until("a line has the rate", || {
        read_lines().iter().any(|line| line["rate"].as_f64() > Some(100.0) && line["held"] == 1)
    });
    app.run_successfully(&["status"]).assert_text("events a second").assert_text("not a JSON object");
}

#[test]
fn outage_clears_from_status_once_events_are_settled() {
    let mut broker = Webhook::start();
    // A long lease, so that no renewal updates the status shortly after the settlement.
    let mut app = App::from_broker(&broker).with_setting("lease", "10s");
    let relay = app.spawn_leader();
    broker.crash();
    app.insert_events("k", [1]);
    relay.wait_for_code("waiting_for_broker");
    wait_until("status shows the outage", || app.get_status()["trouble"].is_string());
    broker.restart();
    app.wait_for_status(0, 0);
    assert_eq!(app.get_status()["trouble"], Value::Null);
    app.run_successfully(&["doctor"]);
}

#[test]
fn large_backlog_is_estimated_and_settled_rows_are_not_read() {
    let mut app = App::new(Engine::Postgres).with_setting("tuning.max_counted_rows", "100000");
    app.sql.execute("ALTER TABLE outbox SET (autovacuum_enabled = off)");
    // This exceeds `tuning.max_counted_rows`, and the 100,000 settled rows above which `doctor` asks for retention.
    insert_old_events(&mut app, 110_000, false);
    let status = app.get_status();
    assert_eq!((&status["pending"], &status["pending_is_estimate"]), (&110_000.into(), &true.into()));
    assert!(status["oldest_pending_seconds"].as_f64() > Some(1e8));

    app.sql.execute(
        "INSERT INTO outboxd_state (outbox, format_version, lease_until, checkpoint, written_by) \
         VALUES ('outbox', 1, 0, json_build_object('settled', pg_current_snapshot()::text), pg_current_xact_id())",
    );
    app.insert_events("k", 1..=5);
    let count_rows_read = |app: &mut App| {
        let backend_count_query = format!("SELECT count(*) FROM {BACKENDS_FROM_CLAUSE}");
        wait_until("the command's backend has reported its counts", || {
            app.sql.query_integer(&backend_count_query) == 0
        });
        app.sql.query_integer("SELECT seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes) FROM pg_stat_user_tables WHERE relname = 'outbox'")
    };
    let rows_read_before = count_rows_read(&mut app);
    assert_eq!(app.get_status()["pending"], 5);
    assert!(count_rows_read(&mut app) - rows_read_before < 1000);
    let finding = app.assert_finding(&[], 0, "missing_retention");
    assert!(finding["remedy"].as_str().unwrap().contains("--retain"), "{finding}");
    let findings = app.list_findings(&["--retain", "7d"], 0);
    let is_about_retention =
        |finding: &Value| finding["code"] == "missing_retention" || finding["code"] == "permission_denied";
    assert!(!findings.iter().any(is_about_retention), "{findings:#?}");
    app.run_successfully(&["find", "999"]).assert_code("results_truncated");
    app.run_successfully(&["replay", "--dry-run", "--key", "7"])
        .assert_record(json!({ "code": "replay_prepared", "event_count": 110 }));
}
