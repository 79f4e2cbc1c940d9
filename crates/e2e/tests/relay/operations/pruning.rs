//! `outboxd prune`, and retention in a running relay.

use std::time::{Duration, Instant};

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::{Kafka, Postgres, Webhook};
use outboxd_testkit::{generate_unique_name, wait_until};

use super::{OLD_TIMESTAMP, count_rows, create_app_with_table, insert_old_events, read_archive};
use crate::harness::{App, audit_records, get_fixture_path, select_size, suite};

suite!(
    postgres: Engine::Postgres,
    mysql: Engine::MySql
    => [retention_keeps_pending_held_and_late_committed_events, prune_skips_locked_row,
        undeletable_row_blocks_no_other_row_and_is_archived_once]
);

/// Returns a row count that takes several batches, since the first batch of `prune` has 256 rows.
fn select_multi_batch_row_count() -> usize {
    select_size(1000, 3000)
}

fn retention_keeps_pending_held_and_late_committed_events(engine: Engine) {
    let mut broker = Webhook::start();
    let mut app = App::from_database_and_broker(Database::new(engine), &broker)
        .with_setting("retain", "1s")
        .with_setting("max_retry_delay", "200ms");
    let mut late_session = app.database.connect();
    let relay = app.spawn_http_process(&["run"]);
    late_session.execute(&format!("BEGIN; {}", app.build_insert_sql("late", [1])));
    let inserted_at = Instant::now();
    app.insert_malformed_event("held", 1);
    app.insert_events("sent", 1..=3);
    app.wait_for_status(0, 1);
    broker.crash();
    app.insert_events("waiting", 1..=3);
    late_session.execute("COMMIT");
    relay.process.wait_for_code("waiting_for_broker");
    wait_until("the pending rows are older than three retention periods", || {
        inserted_at.elapsed() > Duration::from_secs(3)
            && app.get_status()["oldest_pending_seconds"].as_f64() > Some(3.0)
    });
    app.run_successfully(&["prune", "--older-than", "0s"]);
    let remaining_keys =
        app.sql.query_column("SELECT aggregate_id FROM outbox WHERE aggregate_id <> 'sent' ORDER BY id");
    assert_eq!(remaining_keys, ["late", "held", "waiting", "waiting", "waiting"]);
    assert!(relay.read_metric("pruned_events_total") >= Some(2.0));

    broker.restart();
    app.sql.execute("UPDATE outbox SET headers = NULL WHERE aggregate_id = 'held'");
    wait_until("all events are published and pruned", || count_rows(&mut app) == 0);
    audit_records(&broker.read_records(&app.topic), [("late", 1), ("held", 1), ("sent", 3), ("waiting", 3)]);
}

fn prune_skips_locked_row(engine: Engine) {
    let mut app = App::with_flag(Database::new(engine));
    let row_count = select_multi_batch_row_count();
    insert_old_events(&mut app, row_count, true);
    let mut locking_session = app.database.connect();
    locking_session.execute(&format!(
        "BEGIN; SELECT 1 FROM outbox WHERE id = 100 FOR UPDATE; {}",
        app.build_insert_sql("open", [1])
    ));
    app.run_successfully(&["prune", "--older-than", "1d"]).assert_text("999 settled events").assert_text("Left 1 row");
    locking_session.execute("COMMIT");
    assert_eq!(count_rows(&mut app), 2);
}

#[test]
fn prune_deletes_million_rows_in_batches_without_blocking_writers() {
    let mut app = App::with_flag(Database::new(Engine::Postgres));
    insert_old_events(&mut app, 1_000_000, true);
    app.sql.execute(
        "CREATE TABLE batches (rows bigint, xid xid8 DEFAULT pg_current_xact_id());
         CREATE FUNCTION record_batch() RETURNS trigger LANGUAGE plpgsql AS
           $$ BEGIN INSERT INTO batches SELECT count(*) FROM deleted_rows; RETURN NULL; END $$;
         CREATE TRIGGER record_batch AFTER DELETE ON outbox REFERENCING OLD TABLE AS deleted_rows EXECUTE FUNCTION record_batch();
         SET lock_timeout = '1ms'",
    );
    let mut open_session = app.database.connect();
    open_session.execute(&format!("BEGIN; {}", app.build_insert_sql("open", [1])));
    let _relay = app.spawn_leader();
    let mut prune_process = app.spawn(&["prune", "--older-than", "1d"]);
    let mut written_count = 0;
    wait_until("prune has exited", || {
        written_count += 1;
        app.insert_events("k", [written_count]);
        !prune_process.is_running()
    });
    assert!(prune_process.read_log().contains("Deleted 1,000,000"), "{}", prune_process.read_log());
    assert!(
        app.sql.query_integer("SELECT max(rows) FROM (SELECT sum(rows) AS rows FROM batches GROUP BY xid) AS each")
            <= 4096
    );
    open_session.execute("COMMIT");
    app.wait_for_status(0, 0);
    assert_eq!(app.audit_delivery([("k", written_count), ("open", 1)]), 0);
}

#[test]
fn failed_retention_deletes_nothing_and_publishing_continues() {
    let mut app = App::new(Engine::Postgres).with_setting("retain", "0s");
    let user = generate_unique_name("relay");
    app.sql.execute(&format!(
        "CREATE USER {user} PASSWORD 'p'; GRANT SELECT ON outbox TO {user}; GRANT ALL ON outboxd_state, outboxd_held TO {user}"
    ));
    let mut app = app.with_setting("database_user", &user).with_setting("database_password", "p");
    let grant = format!(r#"GRANT DELETE ON "public"."outbox" TO {user};"#);
    assert_eq!(app.assert_finding(&[], 0, "permission_denied")["remedy"], grant);
    app.insert_events("k", [1]);
    let mut relay = app.spawn_http_process(&["run"]);
    let record = relay.process.wait_for_code("prune_failed");
    assert!(record["cause"] == "permission_denied" && record["message"].as_str().unwrap().contains(&grant), "{record}");
    app.insert_events("k", [2]);
    app.wait_for_records(2);
    assert!(relay.read_metric("prune_failures_total") > Some(0.0));
    assert_eq!(relay.process.signal_and_wait(Signal::TERM), 0);

    app.sql.execute(&grant);
    std::fs::write(app.get_path("file"), "").unwrap();
    app.run(&["prune", "--older-than", "0s", "--archive", "file/archive"]).assert_error(1, "archive_write_failed");
    assert_eq!(count_rows(&mut app), 2);
    app.run_successfully(&["run", "--drain", "--archive", "archive"]);
    assert_eq!((count_rows(&mut app), read_archive(&app).len()), (0, 2));
}

#[test]
fn prune_keeps_low_watermark_row_while_lower_ids_exist() {
    let server = Postgres::start(&["fsync=off"]);
    let mut app = App::from_database_and_broker(server.create_database(), Kafka::get_shared());
    app.insert_events("recent", 1..=3);
    app.insert_event_with_values("old", &[("occurred_at", OLD_TIMESTAMP)]);
    app.drain();
    assert_eq!(app.sql.query_integer("SELECT checkpoint::json #>> '{floor,id}' FROM outboxd_state"), 4);
    app.run_successfully(&["prune", "--older-than", "1d"]);
    assert_eq!(count_rows(&mut app), 4);
    // Simulates a dump and restore, after which only the low watermark (`floor`) determines which rows are settled.
    app.sql.execute("UPDATE outboxd_state SET lease_until = 0");
    app.insert_events("recent", [4]);
    app.run_successfully(&["prune", "--older-than", "0s"]);
    assert_eq!(count_rows(&mut app), 1);
    app.drain().assert_code("database_moved");
    assert_eq!(app.audit_delivery([("recent", 4), ("old", 1)]), 0);
}

#[test]
fn prune_deletes_only_published_rows_of_status_table() {
    let mut app = create_app_with_table(Engine::Postgres, &read_status_table_sql())
        .with_setting("ordering", "best-effort")
        .with_setting("status.published", "SENT");
    app.sql.execute("UPDATE outbox SET status = 'FAILED' WHERE \"eventType\" = 'OrderShipped'");
    app.run_successfully(&["prune", "--older-than", "0s"]).assert_text("Deleted 1 settled event.");
    assert_eq!(app.sql.query_column("SELECT status FROM outbox ORDER BY 1"), ["FAILED", "PENDING", "PENDING"]);
    app.drain();
    let replayed = app.run_successfully(&["replay", "--dry-run", "--key", "42"]).parse_json_lines();
    assert_eq!(Vec::from_iter(replayed.iter().map(|line| &line["headers"]["type"])), ["OrderCreated", "OrderPaid"]);
    app.run_successfully(&["find", "8C2F5A16-6e4d-4a9b-a7c0-3d1e9f8b7a62"]).assert_text("unknown");
}

fn read_status_table_sql() -> String {
    std::fs::read_to_string(get_fixture_path("status.postgres.sql")).unwrap().replace("\"OutboxEvent\"", "outbox")
}

#[test]
fn row_age_respects_time_zone_and_timestamp_format() {
    let mut app = create_app_with_table(
        Engine::Sqlite,
        "CREATE TABLE outbox (id integer PRIMARY KEY, aggregate_id text, type text, payload text, created_at datetime, published boolean);
         INSERT INTO outbox (payload, created_at, published) VALUES
           ('old', strftime('%FT%T', 'now', '+6 hours'), 1), ('recent', datetime('now', '+8 hours'), 1), ('no_timestamp', NULL, 1)",
    );
    app.run_successfully(&["prune", "--older-than", "2h", "--time-zone", "+09:00"]);
    assert_eq!(app.sql.query_column("SELECT payload FROM outbox"), ["recent", "no_timestamp"]);
}

#[test]
fn prune_rejects_log_only_table_and_ambiguous_duration() {
    let mut app = App::with_log_only(Database::new(Engine::MySql));
    app.insert_events("k", [1]);
    app.drain();
    app.run(&["prune", "--older-than", "0s"]).assert_error(2, "no_progress_in_rows");
    app.run(&["run", "--retain", "1d"]).assert_error(2, "no_progress_in_rows").assert_hint("--after-publish delete");
    app.run(&["prune", "--older-than", "6M"]).assert_exit_code(2).assert_text("minutes or months");
    app.run(&["prune", "--older-than", "7"]).assert_exit_code(2).assert_text("with a unit");
    assert_eq!(count_rows(&mut app), 1);
}

#[test]
fn commands_reuse_last_run_mapping_and_reject_conflicts() {
    let mut app = App::new_unconfigured(Database::new(Engine::Postgres)).with_broker(Kafka::get_shared());
    app.sql.execute(
        "CREATE TABLE outbox (id serial PRIMARY KEY, aggregate_id text DEFAULT 'k', type text, payload text,
           status text DEFAULT 'NEW', stage text);
         INSERT INTO outbox (status, stage) VALUES ('SENT', 'PROCESSED')",
    );
    let mapping =
        ["--set", "columns.status=stage", "--set", "status.pending=PROCESSED", "--set", "status.published=RELAYED"];
    app.run_successfully(&[&["init"], &mapping[..]].concat());
    app.run_successfully(&[&["run", "--drain", "--topic", &app.topic], &mapping[..]].concat());
    app.sql.execute("INSERT INTO outbox (status, stage) VALUES ('SENT', 'PROCESSED')");
    assert_eq!(app.get_status()["pending"], 1);
    app.run(&["prune", "--older-than", "0s", "--set", "status.published=PROCESSED", "--set", "status.pending=NEW"])
        .assert_error(2, "published_condition_mismatch");
    app.run_successfully(&["prune", "--older-than", "0s"]);
    assert_eq!(app.sql.query_column("SELECT stage FROM outbox"), ["PROCESSED"]);
}

fn undeletable_row_blocks_no_other_row_and_is_archived_once(engine: Engine) {
    let mut app = App::with_flag(Database::new(engine)).with_setting("archive", "archive");
    let row_count = select_multi_batch_row_count();
    insert_old_events(&mut app, row_count, true);
    app.sql.execute(
        "CREATE TABLE notes (event bigint, FOREIGN KEY (event) REFERENCES outbox (id)); INSERT INTO notes VALUES (500)",
    );
    let relay = app.spawn_http_process(&["run", "--retain", "1s"]);
    wait_until("three retention runs have failed on the row", || {
        relay.read_metric("prune_failures_total") >= Some(3.0)
    });
    drop(relay);
    assert_eq!((count_rows(&mut app), read_archive(&app).len()), (1, row_count));
    app.run(&["prune", "--older-than", "0s"])
        .assert_error(1, "row_not_deletable")
        .assert_text("Left 1 row")
        .assert_text("row 500 ");
    std::fs::write(app.get_path("file"), "").unwrap();
    app.assert_finding(&["--retain", "1s", "--archive", "file/below"], 0, "archive_write_failed");
}
