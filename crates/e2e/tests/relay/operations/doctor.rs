//! `outboxd doctor`: its findings, and the fixes that their hints contain.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::host::find_free_port;
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::{MySql, Postgres, Webhook};
use outboxd_testkit::wait_until;
use serde_json::Value;

use super::create_app_with_table;
use crate::harness::{App, suite};

suite!(
    postgres: Engine::Postgres,
    mysql: Engine::MySql,
    sqlite: Engine::Sqlite
    => [table_problems_are_reported_with_working_fixes]
);

/// The codes of the findings that a column does not record the order of the rows.
const ORDER_COLUMN_CODES: [&str; 6] = [
    "auto_updated_order_column",
    "cached_sequence",
    "duplicate_order_value",
    "non_monotonic_order_column",
    "null_order_value",
    "timestamp_order_column",
];

/// Returns the hint of the first warning that has one of `codes`. Asserts that every check has run.
fn find_hint(app: &App, codes: &[&str]) -> Option<String> {
    let findings = app.list_findings(&[], 0);
    assert!(findings.iter().all(|finding| finding["code"] != "check_failed"), "{findings:#?}");
    let finding = findings.iter().find(|finding| codes.iter().any(|code| finding["code"] == *code));
    finding.map(|finding| finding["remedy"].as_str().unwrap().to_owned())
}

/// Runs the SQL in the hint for `code`, which starts at `sql_prefix`, and waits until the finding is resolved.
#[track_caller]
fn apply_hint(app: &mut App, code: &str, sql_prefix: &str) {
    let hint = find_hint(app, &[code]).unwrap_or_else(|| panic!("no finding has the code {code}"));
    let statements = &hint[hint.find(sql_prefix).unwrap()..=hint.rfind(';').unwrap()];
    for statement in statements.split_inclusive(';') {
        app.sql.execute(statement);
    }
    wait_until(&format!("no finding has the code {code}"), || find_hint(app, &[code]).is_none());
}

fn table_problems_are_reported_with_working_fixes(engine: Engine) {
    let id_type = if engine == Engine::Sqlite { "integer" } else { "serial" };
    let rows: Vec<String> = (0..100).map(|n| format!("('k', {}, TRUE)", n * 37 % 100)).collect();
    let mut app = create_app_with_table(
        engine,
        &format!(
            "CREATE TABLE outbox (id {id_type} PRIMARY KEY, aggregate_id varchar(9), type text, shuffled integer, payload text, \
             published boolean NOT NULL, published_at timestamp NULL); \
             INSERT INTO outbox (aggregate_id, shuffled, published) VALUES {}",
            rows.join(",")
        ),
    );
    assert_eq!(find_hint(&app, &[&ORDER_COLUMN_CODES[..], &["competing_writer"]].concat()), None);
    apply_hint(&mut app, "missing_index", "CREATE INDEX");
    let finding = app.assert_finding(&["--set", "columns.order=shuffled"], 1, "non_monotonic_order_column");
    assert!(finding["cause"].as_str().unwrap().contains("shuffled"), "{finding}");
    assert!(finding["remedy"].as_str().unwrap().contains(r#"columns.order = "id""#), "{finding}");
    let now = if engine == Engine::Postgres { "now() AT TIME ZONE 'UTC'" } else { "CURRENT_TIMESTAMP" };
    app.sql.execute(&format!("UPDATE outbox SET published_at = {now}"));
    assert!(find_hint(&app, &["competing_writer"]).is_some());
}

#[test]
fn running_relay_detects_competing_writer() {
    let mut broker = Webhook::start();
    let mut app = App::from_broker(&broker);
    let relay = app.spawn_leader();
    broker.set_frozen(true);
    app.insert_events("k", [1]);
    relay.wait_for_code("waiting_for_broker");
    app.sql.execute("UPDATE outbox SET published = TRUE");
    broker.set_frozen(false);
    relay.wait_for_code("competing_writer");
    wait_until("doctor reports the competing writer", || {
        let findings = app.run(&["doctor", "--json"]).parse_json();
        findings.as_array().unwrap().iter().any(|finding| finding["code"] == "competing_writer")
    });
}

#[test]
fn postgres_setting_slot_and_transaction_findings_have_working_fixes() {
    let server = Postgres::start(&["wal_level=logical"]);
    let settings = [("capture", "cdc"), ("tuning.long_transaction_threshold", "2s")];
    let (mut app, _webhook) = App::with_webhook(server.create_database(), &settings);
    app.drain();
    app.sql.execute("SELECT pg_create_logical_replication_slot('debezium', 'pgoutput')");
    let mut open_session = app.database.connect();
    open_session.execute("BEGIN; SELECT pg_current_xact_id()");
    apply_hint(&mut app, "unlimited_slot_retention", "ALTER SYSTEM");
    apply_hint(&mut app, "inactive_replication_slot", "SELECT");
    apply_hint(&mut app, "abandoned_slot", "SELECT");
    // It is only a warning, because the relay can catch up from the table.
    assert!(find_hint(&app, &["log_position_lost"]).is_some());
    wait_until("doctor reports the open transaction", || find_hint(&app, &["long_transaction"]).is_some());
    apply_hint(&mut app, "long_transaction", "SELECT");
}

#[test]
fn mysql_setting_findings_have_working_fixes() {
    let server = MySql::start_mariadb(&[
        "--log-bin",
        "--binlog-format=ROW",
        "--innodb-flush-log-at-trx-commit=2",
        "--sync-binlog=0",
        "--binlog-expire-logs-seconds=3600",
    ]);
    let (mut app, _webhook) = App::with_webhook(server.create_database(), &[("capture", "cdc")]);
    for code in ["asynchronous_commit", "binlog_sync_off", "short_binlog_retention"] {
        apply_hint(&mut app, code, "SET GLOBAL");
    }
}

#[test]
fn single_run_reports_every_blocking_problem() {
    let unreachable_url = format!("redis://127.0.0.1:{}", find_free_port());
    let mut app = App::new_unconfigured(Database::new(Engine::Sqlite)).with_setting("broker", &unreachable_url);
    app.sql.execute(
        "CREATE TABLE outbox (id integer PRIMARY KEY, aggregate_id text, type text, payload text, published boolean)",
    );
    let mut errors = app.list_findings(&[], 1);
    errors.retain(|finding| finding["stops_delivery"] == true);
    assert_eq!(errors.len(), 3, "{errors:#?}");
    for (code, fix) in [
        ("topic_required", "--topic"),
        ("state_table_not_found", "outboxd init"),
        ("unavailable", "If the broker is down"),
    ] {
        let is_expected = |error: &Value| error["code"] == code && error["remedy"].as_str().unwrap().contains(fix);
        assert!(errors.iter().any(is_expected), "no {code} in {errors:#?}");
    }
    let database_url = format!("postgres://u@127.0.0.1:{}/d", find_free_port());
    let finding = app.assert_finding(&["--database", &database_url], 1, "unavailable");
    assert!(finding["remedy"].as_str().unwrap().contains("If the database is down"), "{finding}");
}

#[test]
fn verdict_reports_held_events_and_relay_that_cannot_log_in() {
    let broker = Webhook::start();
    let mut app = App::from_database_and_broker(Database::new(Engine::Postgres), &broker).with_setting("lease", "2s");
    app.run_successfully(&["doctor"]).assert_text("Nothing was found that would stop delivery");
    app.insert_malformed_event("held", 1);
    app.run_successfully(&["doctor"]).assert_text("Events are not being delivered");
    app.run(&["run", "--drain"]).assert_held_keys(1);
    let report = app.run(&["doctor"]).assert_exit_code(1).assert_text("error: events are held").stdout;
    assert!(!report.contains("Nothing was found"), "{report}");

    app.sql.execute("UPDATE outbox SET headers = NULL");
    let role = format!("{}_relay", app.database.name);
    app.sql.execute(&format!("CREATE ROLE {role} LOGIN SUPERUSER PASSWORD 'password'"));
    let mut relay =
        app.spawn(&["run", "--database", &app.database.get_url().replace("postgres@", &format!("{role}:password@"))]);
    app.wait_for_status(0, 0);
    app.sql.execute(&format!("ALTER ROLE {role} NOLOGIN"));
    app.sql.execute(&format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{role}'"));
    wait_until("the lease has expired", || app.get_status()["leader"].is_null());
    app.run_successfully(&["doctor"])
        .assert_text("stopped renewing its lease")
        .assert_text("Events are not being delivered");
    app.insert_events("key", [1]);
    app.run(&["doctor"]).assert_exit_code(1).assert_text("error: no relay is running");
    relay.signal_and_wait(Signal::KILL);
}
