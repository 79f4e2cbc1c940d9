//! Rows whose status is neither the pending nor the published value.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::servers::{Reply, Webhook};
use outboxd_testkit::wait_until;
use serde_json::{Value, json};

use crate::harness::{App, BACKENDS_FROM_CLAUSE, get_fixture_path};

fn create_app(engine: Engine, table: &str, statements: &str) -> App {
    let mut app = App::new_unconfigured(Database::new(engine));
    app.sql.execute(statements);
    app.with_setting("table", table)
        .with_setting("topic", "orders")
        .with_setting("broker", "file:events.jsonl")
        .initialize()
}

/// Creates a table of `row_count` rows. The middle row is `PROCESSING`, the last is `PENDING`, and the rest are `SENT`.
fn create_large_table(engine: Engine, row_count: usize) -> App {
    let id_type = if engine == Engine::Postgres { "serial" } else { "integer" };
    let middle = row_count / 2;
    let statements = format!(
        "CREATE TABLE outbox (id {id_type} PRIMARY KEY, aggregate_id text, type text, payload text, status text NOT NULL);
         CREATE INDEX outbox_pending ON outbox (id) WHERE status = 'PENDING';
         WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {row_count})
         INSERT INTO outbox (aggregate_id, type, payload, status)
         SELECT 'key', 'Paid', '1', CASE n WHEN {middle} THEN 'PROCESSING' WHEN {row_count} THEN 'PENDING' ELSE 'SENT' END
         FROM numbers"
    );
    create_app(engine, "outbox", &statements)
}

#[test]
fn mysql_status_index_finds_row_in_middle_of_table() {
    let statements = std::fs::read_to_string(get_fixture_path("abandoned-processing-row.mysql.sql")).unwrap();
    let mut app = create_app(Engine::MySql, "outbox_events", &statements);
    let expected = json!({ "column": "status", "row_count": 1, "values": { "PROCESSING": 1 }, "is_complete": true });
    assert_eq!(app.get_status()["unknown_status"], expected);
    app.run_successfully(&["status"]).assert_text("warning  1 row is neither pending nor published");

    // An enum sorts by position, and compares with a string by text.
    app.sql.execute("ALTER TABLE outbox_events MODIFY status enum('SUCCESS', 'PROCESSING', 'PENDING') NOT NULL");
    assert_eq!(app.get_status()["unknown_status"], expected);

    let report = app.run_successfully(&["doctor"]).assert_text(r#"status is "PROCESSING" (1)"#).stdout;
    assert!(!report.contains("Nothing was found"), "{report}");
    let repair_statement = report.lines().find_map(|line| Some(&line[line.find("UPDATE ")?..])).unwrap();
    app.sql.execute(repair_statement);
    let status = app.get_status();
    assert_eq!([&status["pending"], &status["unknown_status"]["row_count"]], [2, 0]);
}

#[test]
fn postgres_table_without_status_index_is_scanned_in_chunks() {
    let mut app = create_large_table(Engine::Postgres, 120_000);
    let mut watcher = app.spawn(&["status", "--watch", "--json"]);
    watcher.wait_for_log(r#""row_count":1"#);
    watcher.wait_for_log(r#""is_complete":true"#);
    watcher.signal_and_wait(outboxd_testkit::process::Signal::KILL);

    app.sql.execute("CREATE INDEX ON outbox (status); ANALYZE outbox");
    let count_rows_read = |app: &mut App| {
        let backend_count = format!("SELECT count(*) FROM {BACKENDS_FROM_CLAUSE}");
        wait_until("the command's backend has reported its counts", || app.sql.query_integer(&backend_count) == 0);
        app.sql.execute("SELECT pg_stat_force_next_flush()");
        app.sql.query_integer("SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'outbox'")
    };
    let rows_read_before = count_rows_read(&mut app);
    assert_eq!(app.get_status()["unknown_status"]["values"], json!({ "PROCESSING": 1 }));
    // Discovering the status values reads 5,000 rows at each end of the table.
    let rows_read = count_rows_read(&mut app) - rows_read_before;
    assert!(rows_read < 50_000, "{rows_read}");
}

#[test]
fn warning_alert_fires_and_resolves_without_masking_stuck_key() {
    let broker = Webhook::start();
    let alert_receiver = Webhook::start();
    broker.set_handler(|request| Reply::StatusAndHeaders(if request.body == b"bad" { "400 No" } else { "200 OK" }));
    alert_receiver.set_handler(|_| Reply::StatusAndHeaders("200 OK"));
    let mut app = create_large_table(Engine::Sqlite, 10)
        .with_setting("broker", &broker.get_url())
        .with_setting("status.held", "FAILED")
        .with_setting("max_attempts", "1")
        .with_setting("alert_url", &alert_receiver.get_url())
        .with_setting("alert_after", "5s");
    let wait_for_alerts = |count: usize| -> Vec<Value> {
        wait_until(&format!("{count} alerts have arrived"), || alert_receiver.count_messages("") >= count);
        alert_receiver
            .list_accepted_requests("")
            .iter()
            .map(|request| serde_json::from_slice(&request.body).unwrap())
            .collect()
    };
    let relay = app.spawn_http_process(&["run"]);
    relay.wait_for_metric("unknown_status_rows", 1.0);
    let alert = wait_for_alerts(1).remove(0);
    assert_eq!(alert["code"], "unknown_status", "{alert}");
    assert!(alert["text"].as_str().unwrap().contains(r#"status is "PROCESSING" (1)"#), "{alert}");

    app.sql.execute("INSERT INTO outbox (aggregate_id, type, payload, status) VALUES ('k', 'Paid', 'bad', 'PENDING')");
    wait_for_alerts(2);
    assert_eq!(app.get_status()["unknown_status"]["values"], json!({ "PROCESSING": 1 }));
    app.sql.execute("UPDATE outbox SET status = 'PENDING' WHERE status = 'PROCESSING'");
    app.run_successfully(&["held", "discard", app.list_held_events()[0]["id"].as_str().unwrap()]);
    let states: Vec<Value> = wait_for_alerts(4).iter().map(|alert| json!([alert["alert"], alert["state"]])).collect();
    let expected =
        json!([["warnings", "firing"], ["delivery", "firing"], ["delivery", "resolved"], ["warnings", "resolved"]]);
    assert_eq!(Value::from(states), expected);
    assert_eq!(relay.read_metric("unknown_status_rows"), Some(0.0));
}
