//! Rows that are added to the cursor table with the `xid` of another transaction.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::servers::{Postgres, Webhook};

use super::{extract_sql, take_payloads};
use crate::harness::{App, CommandOutput};

const COPY_STAGED_ROWS: &str = "INSERT INTO outbox OVERRIDING SYSTEM VALUE SELECT * FROM staging; DELETE FROM staging";

/// Returns an application whose outbox has published row 1000. Its session fires no trigger, as on a format 1 table.
fn create_app(webhook: &Webhook) -> App {
    let mut app = App::from_database_and_broker(Database::new(Engine::Postgres), webhook);
    app.sql.execute("SET session_replication_role = replica; CREATE TABLE staging (LIKE outbox INCLUDING DEFAULTS)");
    insert_rows(&mut app, "outbox", 1000, 1000);
    app.drain();
    assert_eq!(take_payloads(webhook, &app.topic), ["1000"]);
    app
}

/// Each row's payload is its id.
fn insert_rows(app: &mut App, table: &str, first_id: usize, last_id: usize) {
    app.sql.execute(&format!(
        "INSERT INTO {table} (id, aggregate_type, aggregate_id, type, payload) OVERRIDING SYSTEM VALUE \
         SELECT id, '{}', 'k', 'T', id FROM generate_series({first_id}, {last_id}) AS id; \
         SELECT setval(pg_get_serial_sequence('outbox', 'id'), 100000)",
        app.topic
    ));
}

fn prune_and_count_rows(app: &mut App, condition: &str) -> i64 {
    app.run_successfully(&["prune", "--older-than", "0s"]);
    app.sql.query_integer(&format!("SELECT count(*) FROM outbox WHERE {condition}"))
}

/// Expects a drain to stop with an error that has `code`, and runs the statement that it prints. Returns its output.
fn apply_suggested_repair(app: &mut App, code: &str) -> CommandOutput {
    let output = app.run(&["run", "--drain"]).assert_error(1, code);
    app.sql.execute(extract_sql(&output.get_text(), "UPDATE", ";"));
    output
}

#[test]
fn copied_rows_with_higher_ids_are_pending_and_published_once() {
    let webhook = Webhook::start();
    let mut app = create_app(&webhook);
    // The first batch fits in the cursor's small-window query, and the second does not.
    for (first_id, last_id) in [(1001, 1002), (2001, 2600)] {
        insert_rows(&mut app, "staging", first_id, last_id);
        app.drain();
        app.sql.execute(COPY_STAGED_ROWS);
        let expected: Vec<String> = (first_id..=last_id).map(|id| id.to_string()).collect();
        assert_eq!(app.get_status()["pending"], expected.len());
        assert_eq!(prune_and_count_rows(&mut app, &format!("id >= {first_id}")), expected.len() as i64);
        app.drain();
        app.drain();
        assert_eq!(take_payloads(&webhook, &app.topic), expected);
    }
}

#[test]
fn copied_rows_with_lower_ids_or_future_xids_stop_the_relay_until_repaired() {
    let webhook = Webhook::start();
    let mut app = create_app(&webhook);
    insert_rows(&mut app, "staging", 1, 2);
    app.drain();
    app.sql.execute(COPY_STAGED_ROWS);
    assert_eq!(app.get_status()["pending"], 2);
    assert_eq!(prune_and_count_rows(&mut app, "id <= 2"), 2);
    apply_suggested_repair(&mut app, "row_with_old_xid").assert_text("row 1 of public.outbox");
    app.drain();
    assert_eq!(take_payloads(&webhook, &app.topic), ["1", "2"]);

    insert_rows(&mut app, "staging", 3, 3);
    app.sql.execute(&format!("UPDATE staging SET xid = '4000000000'; {COPY_STAGED_ROWS}"));
    apply_suggested_repair(&mut app, "row_with_future_xid");
    app.drain();
    assert_eq!(take_payloads(&webhook, &app.topic), ["3"]);

    insert_rows(&mut app, "staging", 0, 0);
    app.drain();
    app.sql.execute(COPY_STAGED_ROWS);
    let output = app.run(&["run", "--drain"]).assert_error(1, "row_with_old_xid");
    app.sql.execute(extract_sql(&output.get_text(), "UPDATE \"public\".\"outboxd_state\"", ";"));
    app.drain();
    assert_eq!(webhook.count_messages(&app.topic), 0);
}

#[test]
fn rows_of_an_attached_partition_are_published_or_stop_the_relay() {
    for capture in ["poll", "cdc"] {
        let webhook = Webhook::start();
        let mut app = App::new_unconfigured(Postgres::get_shared_logical().create_database()).with_broker(&webhook);
        let script = app.run_successfully(&["init", "--print"]).stdout;
        app.sql.execute(&script.replacen("IS NULL)\n);", "IS NULL)\n) PARTITION BY RANGE (id);", 1));
        app.sql.execute(
            "SET session_replication_role = replica; \
             CREATE TABLE part_1 PARTITION OF outbox FOR VALUES FROM (0) TO (10); \
             CREATE TABLE part_3 PARTITION OF outbox FOR VALUES FROM (20) TO (30); \
             CREATE TABLE part_2 (LIKE outbox INCLUDING DEFAULTS INCLUDING CONSTRAINTS); \
             CREATE TABLE part_4 (LIKE part_2 INCLUDING ALL)",
        );
        let mut app = app.with_setting("capture", capture).initialize();
        app.drain();
        for (table, id) in [("outbox", 1), ("outbox", 21), ("part_2", 11), ("part_4", 31)] {
            insert_rows(&mut app, table, id, id);
        }
        app.drain();
        assert_eq!(take_payloads(&webhook, &app.topic), ["1", "21"]);

        app.sql.execute("ALTER TABLE outbox ATTACH PARTITION part_4 FOR VALUES FROM (30) TO (40)");
        app.drain();
        assert_eq!(take_payloads(&webhook, &app.topic), ["31"], "{capture}");

        app.sql.execute("ALTER TABLE outbox ATTACH PARTITION part_2 FOR VALUES FROM (10) TO (20)");
        assert_eq!(prune_and_count_rows(&mut app, "id = 11"), 1);
        apply_suggested_repair(&mut app, "row_with_old_xid").assert_text("row 11 of public.outbox");
        app.drain();
        assert_eq!(take_payloads(&webhook, &app.topic), ["11"], "{capture}");
    }
}
