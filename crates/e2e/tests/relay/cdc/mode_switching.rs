//! Tables that record their own progress, under CDC and when the capture mode changes.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::process::{Process, Signal};
use outboxd_testkit::servers::Kafka;
use outboxd_testkit::wait_until;
use serde_json::json;

use super::*;
use crate::harness::{App, Writers, suite};

suite!(
    postgres_cursor: App::with_cdc(create_postgres_database()),
    postgres_flag: App::with_cdc_and_flag(create_postgres_database()),
    mysql: App::with_cdc(create_mysql_database()),
    mariadb_delete: App::with_cdc(create_mariadb_database()).with_setting("after_publish", "delete")
    => [
        switching_modes_under_concurrent_writers_loses_no_event,
        events_are_published_in_commit_order,
        row_deleted_in_its_own_transaction_is_published,
        polling_backlog_and_log_stream_overlap_without_duplicates,
    ]
);

suite!(
    postgres_marks: App::with_cdc_and_flag(create_postgres_database()),
    mysql_marks: App::with_cdc(create_mysql_database())
    => [only_pending_rows_are_published_including_rows_reset_to_pending]
);

fn switching_modes_under_concurrent_writers_loses_no_event(app: App) {
    let app = app.with_setting("lease", "2s");
    let mut leader: Option<Process> = None;
    let writers = Writers::start(&app);
    for (mode, signal) in [
        ("cdc", Signal::TERM),
        ("poll", Signal::TERM),
        ("cdc", Signal::TERM),
        ("poll", Signal::KILL),
        ("cdc", Signal::KILL),
    ] {
        let relay = app.spawn(&["run", "--capture", mode]);
        if let Some(mut previous_leader) = leader.take() {
            previous_leader.signal_and_wait(signal);
        }
        relay.wait_for_code(if mode == "cdc" { "following_log" } else { "lease_acquired" });
        wait_until("the mode has changed", || {
            let status = app.run_successfully(&["status", "--json", "--capture", "poll"]).parse_json();
            status["capture"] == mode && status["log"].is_null() == (mode == "poll")
        });
        let previous_count = Kafka::get_shared().count_messages(&app.topic);
        wait_until("more events arrive", || Kafka::get_shared().count_messages(&app.topic) > previous_count + 100);
        leader = Some(relay);
    }
    let committed = writers.finish();
    app.wait_for_status(0, 0);
    app.audit_delivery(committed);
}

fn events_are_published_in_commit_order(mut app: App) {
    // Without the key's lock, the first transaction to commit can have the higher id.
    let is_postgres = app.database.engine == Engine::Postgres;
    let trigger = if is_postgres { "outboxd_lock_key ON outbox" } else { "outboxd_outbox_lock_key" };
    app.sql.execute(&format!("DROP TRIGGER {trigger}"));
    let mut slow_session = app.database.connect();
    slow_session.execute(&format!("BEGIN; {}", app.build_insert_sql("k", [2])));
    app.insert_events("k", [1]);
    slow_session.execute("COMMIT");
    app.drain();
    assert_eq!((app.audit_delivery([("k", 2)]), app.get_status()["pending"].as_u64()), (0, Some(0)));
}

fn row_deleted_in_its_own_transaction_is_published(mut app: App) {
    app.insert_and_delete("k", 1..=3);
    let output = app.drain();
    assert_eq!(app.audit_delivery([("k", 3)]), 0);
    assert!(output.records.iter().all(|record| record["level"] != "ERROR"), "{}", output.stderr);
}

fn polling_backlog_and_log_stream_overlap_without_duplicates(mut app: App) {
    app.insert_events("k", 1..=10);
    app.run_successfully(&["run", "--drain", "--capture", "poll"]);
    app.insert_events("k", 11..=3000);
    app.run_successfully(&["init"]);
    app.insert_events("k", 3001..=6000);
    app.drain();
    app.insert_events("k", 6001..=6010);
    app.drain();
    app.run_successfully(&["run", "--drain", "--capture", "poll"]).assert_published(0);
    assert_eq!(app.audit_delivery([("k", 6010)]), 0);
}

fn only_pending_rows_are_published_including_rows_reset_to_pending(app: App) {
    let mut app = app.with_setting("tuning.reconciliation_interval", "1s");
    let relay = app.spawn_cdc_leader();
    let published_row_insert =
        app.build_insert_sql("draft", [1]).replace("payload)", "payload, published)").replace("'1')", "'1', TRUE)");
    app.sql.execute(&published_row_insert);
    app.insert_events("k", [1]);
    app.wait_for_log_catch_up();
    assert_eq!(app.audit_delivery([("k", 1)]), 0);
    app.sql.execute("UPDATE outbox SET published = FALSE WHERE aggregate_id = 'draft'");
    relay.wait_for_record(json!({ "code": "unlogged_rows", "row_count": 1 }));
    app.wait_for_status(0, 0);
    assert_eq!(app.audit_delivery([("k", 1), ("draft", 1)]), 0);
}

#[test]
fn sqlite_has_no_log() {
    App::new_unconfigured(Database::new(Engine::Sqlite))
        .run(&["init", "--capture", "cdc"])
        .assert_invalid_setting("capture")
        .assert_hint("poll");
}
