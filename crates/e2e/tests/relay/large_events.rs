//! An event above `max_event_size` is held with its payload intact, and neither fills the memory nor stops other keys.

use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::{MySql, Postgres};
use outboxd_testkit::wait_until;

use crate::harness::{App, suite};

suite!(
    postgres: Engine::Postgres,
    mysql: Engine::MySql,
    mariadb: Engine::MariaDb,
    sqlite: Engine::Sqlite
    => [oversized_value_of_any_type_is_held_intact, no_command_loses_oversized_event]
);

const DRAIN: [&str; 3] = ["run", "--drain", "--force"];
const DRAIN_WITH_HIGHER_LIMIT: [&str; 5] = ["run", "--drain", "--force", "--max-event-size", "1MB"];
/// The limit in `deploy/kubernetes.yaml`.
const MEMORY_LIMIT_MEGABYTES: u64 = 512;
const HUGE_PAYLOAD_BYTES: i64 = 100_000_000;

fn create_app(database: Database) -> App {
    App::new_unconfigured(database).with_setting("broker", "stdout:").with_setting("topic", "events")
}

/// Returns the payload of each message that a command prints.
#[track_caller]
fn get_payloads(app: &App, arguments: &[&str], expected_status: i32) -> Vec<String> {
    let messages = app.run(arguments).assert_exit_code(expected_status).parse_json_lines();
    messages.iter().map(|message| message["payload"].as_str().unwrap().to_owned()).collect()
}

/// The rows are deleted as they are held, so the published events come from `outboxd_held`.
fn oversized_value_of_any_type_is_held_intact(engine: Engine) {
    let payload = format!("\"{}\"", "주".repeat(1000));
    let trace = "x".repeat(3000);
    let text = format!("'{payload}'");
    let large_object = format!("lo_from_bytea(0, convert_to({text}, 'UTF8'))");
    let cases = match engine {
        Engine::Postgres => vec![("text", &text), ("jsonb", &text), ("bytea", &text), ("oid", &large_object)],
        _ => vec![("text", &text), ("json", &text), ("blob", &text)],
    };
    let id_type = if engine == Engine::Sqlite { "integer" } else { "serial" };
    for (payload_type, value) in cases {
        let mut app = create_app(Database::new(engine))
            .with_setting("after_publish", "delete")
            .with_setting("max_event_size", "2kB");
        app.sql.execute(&format!(
            "CREATE TABLE outbox (id {id_type} PRIMARY KEY, aggregate_id text, type text, headers text, payload {payload_type}); \
             INSERT INTO outbox (aggregate_id, type, headers, payload) \
             VALUES ('k', 'T', '{{\"trace\": \"short\"}}', {value}), ('k', 'T', '{{\"trace\": \"{trace}\"}}', {value})"
        ));
        app.run_successfully(&["init"]);
        app.run(&DRAIN).assert_held_keys(1).assert_text("max_event_size is 2000");
        assert_eq!(app.sql.query_integer("SELECT count(*) FROM outbox"), 0, "{payload_type}");
        app.run(&["held", "restore"]).assert_invalid_setting("max_event_size");
        let lease_count = app.sql.query_integer("SELECT count(*) FROM outboxd_state WHERE leader IS NOT NULL");
        assert_eq!(lease_count, 0, "the failed restore kept the lease ({payload_type})");
        assert_eq!(app.sql.query_integer("SELECT count(*) FROM outbox"), 0, "{payload_type}");
        let messages = app.run_successfully(&DRAIN_WITH_HIGHER_LIMIT).parse_json_lines();
        let values: Vec<_> = messages
            .iter()
            .map(|message| (message["payload"].as_str(), message["headers"]["trace"].as_str()))
            .collect();
        assert_eq!(values, [(Some(&*payload), Some("short")), (Some(&*payload), Some(&*trace))], "{payload_type}");
    }
}

fn no_command_loses_oversized_event(engine: Engine) {
    let mut app = create_app(Database::new(engine)).with_setting("max_event_size", "2kB").initialize();
    let [at_limit, above_limit] = [2000, 2001].map(|length| "x".repeat(length));
    app.insert_event_with_values("large", &[("payload", &above_limit)]);
    app.insert_events("large", [2]);
    app.insert_event_with_values("other", &[("payload", &at_limit)]);
    assert_eq!(get_payloads(&app, &DRAIN, 3), [&*at_limit]);
    app.assert_held("large", "at least 2001 bytes, and max_event_size is 2000");
    app.run_successfully(&["held", "show", "1"]).assert_text("2001 bytes, not read");
    app.run_successfully(&["find", "large"]).assert_text("held");
    assert_eq!(get_payloads(&app, &DRAIN_WITH_HIGHER_LIMIT, 0), [&*above_limit, "2"]);

    let replay = app.run(&["replay", "--dry-run", "--key", "large"]);
    assert!(replay.stderr.contains("max_event_size") && !replay.stdout.contains("null"), "{}", replay.stderr);
    let prune = ["prune", "--older-than", "0s", "--archive", "archive"];
    app.run_successfully(&prune).assert_code("event_too_large");
    assert_eq!(app.sql.query_column("SELECT payload FROM outbox WHERE id = 1"), [&*above_limit]);
    app.run_successfully(&[&prune[..], &["--max-event-size", "1MB"]].concat());
    assert_eq!(app.sql.query_integer("SELECT count(*) FROM outbox"), 0);
}

/// Checks that the event of key `huge` is held intact through a retry, while another key is delivered.
fn assert_huge_event_is_held(app: App, insert_statements: &str, max_megabytes: u64) {
    let mut app = app.with_setting("broker", "file:events.jsonl").with_setting("max_retry_delay", "100ms");
    app.sql.execute(insert_statements);
    app.insert_events("other", [1]);
    let mut relay = app.spawn(&["run", "--force", "--lease", "60s"]);
    wait_until("the event has been retried", || {
        app.sql.query_integer("SELECT count(*) FROM outboxd_held WHERE attempts > 1") == 1
    });
    wait_until("the other key is delivered", || {
        std::fs::read_to_string(app.get_path("events.jsonl")).is_ok_and(|lines| lines.contains("other"))
    });
    let peak_megabytes = relay.read_peak_memory_megabytes();
    relay.signal_and_wait(Signal::KILL);
    assert!(peak_megabytes < max_megabytes, "{peak_megabytes} MB");
    app.assert_held("huge", "max_event_size");
    assert_eq!(app.sql.query_integer("SELECT octet_length(payload) FROM outboxd_held"), HUGE_PAYLOAD_BYTES);
}

fn build_huge_insert(app: &App) -> String {
    app.build_insert_sql("huge", [0]).replace("'0'", &format!("repeat('x', {HUGE_PAYLOAD_BYTES})"))
}

#[test]
fn polling_never_fetches_100_megabyte_payload() {
    let app = create_app(Database::new(Engine::Postgres)).initialize();
    let insert = build_huge_insert(&app);
    assert_huge_event_is_held(app, &insert, 100);
}

#[test]
fn wal_only_100_megabyte_payload_is_held_within_memory_limit() {
    let app = create_app(Postgres::get_shared_logical().create_database()).with_log_only_table().initialize();
    app.run_successfully(&DRAIN);
    let statements = format!("BEGIN; {}; DELETE FROM outbox; COMMIT", build_huge_insert(&app));
    assert_huge_event_is_held(app, &statements, MEMORY_LIMIT_MEGABYTES);
}

#[test]
fn binlog_100_megabyte_payload_is_held_within_memory_limit() {
    let server = MySql::start_mariadb(&["--log-bin", "--binlog-format=ROW", "--max-allowed-packet=256M"]);
    for cleanup in ["DO 0", "DELETE FROM outbox"] {
        let mut app = create_app(server.create_database()).with_log_only_table();
        app.sql.execute("ALTER TABLE outbox MODIFY payload longtext");
        let app = app.initialize();
        app.run_successfully(&DRAIN);
        let statements = format!("BEGIN; {}; {cleanup}; COMMIT", build_huge_insert(&app));
        assert_huge_event_is_held(app, &statements, MEMORY_LIMIT_MEGABYTES);
    }
}
