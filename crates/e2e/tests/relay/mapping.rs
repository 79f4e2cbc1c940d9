//! An existing table is read correctly, or refused with one error that lists every missing setting.

use std::collections::BTreeSet;

use outboxd_testkit::database::{Database, Engine};
use serde_json::Value;

use crate::harness::{App, CommandOutput, get_fixture_path, suite};

suite!(
    postgres: Engine::Postgres,
    mysql: Engine::MySql,
    mariadb: Engine::MariaDb,
    sqlite: Engine::Sqlite
    => [
        inferred_event_id_with_duplicates_or_foreign_key_is_refused,
        status_value_that_violates_check_constraint_is_refused,
        rows_with_reused_id_get_distinct_dedup_ids,
    ]
);

const DRAIN: [&str; 3] = ["run", "--drain", "--force"];
const EVENT_COLUMNS: &str = "id integer PRIMARY KEY, aggregate_id varchar(9), type text, payload text";

fn create_app(engine: Engine, statements: &str) -> App {
    let mut app = App::new_unconfigured(Database::new(engine));
    app.sql.execute(statements);
    app.with_setting("broker", "stdout:").with_setting("topic", "events").with_setting("ordering", "best-effort")
}

fn load_fixture(file: &str, table: &str) -> App {
    let engine = if file.ends_with(".postgres.sql") { Engine::Postgres } else { Engine::MySql };
    create_app(engine, &std::fs::read_to_string(get_fixture_path(file)).unwrap()).with_setting("table", table)
}

/// Returns the lines of TOML in a refusal, including those that are commented.
fn get_proposed_settings(refusal_text: &str) -> Vec<&str> {
    let lines = refusal_text.lines().map(str::trim).skip_while(|line| !line.contains("top of outboxd.toml"));
    lines.skip(1).take_while(|line| !line.is_empty()).collect()
}

/// Checks that a run is refused with exactly these settings. Writes them to the config file, uncommented.
#[track_caller]
fn accept_proposals(app: &App, expected_settings: &[&str]) -> CommandOutput {
    let refusal = app.run(&DRAIN).assert_exit_code(2);
    let refusal_text = refusal.get_text();
    assert_eq!(get_proposed_settings(&refusal_text), expected_settings, "{refusal_text}");
    let lines: Vec<&str> = expected_settings.iter().map(|line| line.trim_start_matches("# ")).collect();
    std::fs::write(app.get_path("outboxd.toml"), lines.join("\n")).unwrap();
    refusal
}

/// Runs the UPDATE that a refusal proposes.
fn execute_proposed_update(app: &mut App, refusal: &CommandOutput) {
    let refusal_text = refusal.get_text();
    let statement = &refusal_text[refusal_text.find("UPDATE ").unwrap()..];
    app.sql.execute(statement.split_once(';').unwrap().0);
}

/// Drains the outbox, and returns the member `n` of each payload.
#[track_caller]
fn drain_numbers(app: &App) -> Vec<i64> {
    app.run_successfully(&["init"]);
    let parse_payload = |message: &Value| serde_json::from_str::<Value>(message["payload"].as_str().unwrap()).unwrap();
    app.run_successfully(&DRAIN)
        .parse_json_lines()
        .iter()
        .map(|message| parse_payload(message)["n"].as_i64().unwrap())
        .collect()
}

#[test]
fn unmapped_status_column_is_refused_before_publish_or_prune() {
    let app = load_fixture("saga-status.postgres.sql", "order_outbox").with_setting("columns.aggregate_id", "saga_id");
    let mut app = app.initialize();
    app.run(&DRAIN).assert_invalid_setting("columns.status").assert_hint("outbox_status");
    app.run(&["prune", "--older-than", "10m"]).assert_invalid_setting("columns.status").assert_hint("outbox_status");
    accept_proposals(&app, &[r#"columns.status = "outbox_status""#, r#"# status.pending = "STARTED""#]);
    app.run_successfully(&["prune", "--older-than", "10m"]).assert_text("Deleted 1");
    assert_eq!(drain_numbers(&app), [2, 3]);
    assert_eq!(app.sql.query_column("SELECT outbox_status FROM order_outbox"), ["COMPLETED", "COMPLETED"]);
}

#[test]
fn outbox_in_use_continues_with_warning_unless_events_would_be_lost() {
    let columns = "created_at timestamptz DEFAULT '2026-12-01 09:00:00.123456Z', processed_at timestamptz";
    let mut app = create_app(Engine::Postgres, &format!("CREATE TABLE outbox ({EVENT_COLUMNS}, {columns})"));
    assert_eq!(drain_numbers(&app), [0; 0]);
    app.sql.execute(
        r#"ALTER TABLE outbox ADD outbox_status text DEFAULT 'STARTED', ADD scheduled_at timestamptz;
           INSERT INTO outbox (id, payload) VALUES (1, '{"n": 1}')"#,
    );
    let output = app.run_successfully(&DRAIN).assert_code("unmapped_status_column").assert_text("outbox_status");
    let output = output.assert_code("unmapped_due_time_column").assert_text("scheduled_at");
    assert_eq!(output.parse_json_lines().len(), 1);
    app.run(&["prune", "--older-than", "0s"]).assert_error(2, "unmapped_status_column").assert_text("outbox_status");
    assert_eq!(app.sql.query_integer("SELECT count(*) FROM outbox"), 1);

    let output = app.run_successfully(&[&DRAIN[..], &["--ignore-columns", "outbox_status,scheduled_at"]].concat());
    for code in [
        "unmapped_status_column",
        "possible_status_column",
        "unmapped_due_time_column",
        "unmapped_sent_time_column",
        "unmapped_exclusion_column",
    ] {
        assert!(!output.has_code(code), "{}", output.stderr);
    }
    app.run_successfully(&["prune", "--older-than", "0s"]);
    assert_eq!(app.sql.query_integer("SELECT count(*) FROM outbox"), 0);

    app.sql.execute("INSERT INTO outbox (id, processed_at) VALUES (2, '2026-12-01 09:00:00.123456Z')");
    app.run(&DRAIN).assert_error(1, "sent_time_set_on_insert");
}

const MODULITH_SETTINGS: [&str; 5] = [
    r#"columns.payload = "SERIALIZED_EVENT""#,
    r#"# columns.aggregate_id = """#,
    r#"columns.occurred_at = "PUBLICATION_DATE""#,
    r#"columns.published_at = "COMPLETION_DATE""#,
    r#"# status.pending = "PUBLISHED""#,
];

#[test]
fn one_refusal_lists_every_setting_and_mapped_sent_time_is_set() {
    let mut app = load_fixture("modulith.mysql.sql", "EVENT_PUBLICATION");
    accept_proposals(&app, &MODULITH_SETTINGS);
    assert_eq!(drain_numbers(&app), [2]);
    let completed_count_query =
        "SELECT count(*) FROM EVENT_PUBLICATION WHERE STATUS = 'COMPLETED' AND COMPLETION_DATE IS NOT NULL";
    assert_eq!(app.sql.query_integer(completed_count_query), 2);
}

#[test]
fn row_with_null_status_and_sent_time_is_not_republished() {
    let mut app = load_fixture("modulith-upgraded.mysql.sql", "EVENT_PUBLICATION");
    accept_proposals(&app, &MODULITH_SETTINGS).assert_text("whose STATUS is NULL");
    app.run_successfully(&["init"]);
    let refusal = app.run(&DRAIN).assert_error(1, "null_status_with_sent_time");
    execute_proposed_update(&mut app, &refusal);
    let mut numbers = drain_numbers(&app);
    numbers.sort_unstable();
    assert_eq!(numbers, [3, 5]);
}

#[test]
fn due_time_column_is_refused_until_ignored() {
    let mut app = load_fixture("scheduled.postgres.sql", "outbox_events").initialize();
    app.run(&DRAIN).assert_error(2, "unmapped_due_time_column").assert_hint(r#"# ignore_columns = ["scheduled_at"]"#);
    app.sql.execute("DELETE FROM outbox_events WHERE scheduled_at > now()");
    accept_proposals(&app, &[r#"ignore_columns = ["scheduled_at"]"#]);
    assert_eq!(drain_numbers(&app), [2]);
}

#[test]
fn job_queue_tables_are_refused_with_each_relevant_column() {
    let symfony = load_fixture("symfony-messenger.mysql.sql", "messenger_messages");
    let expected_settings = [
        r#"columns.payload = "body""#,
        r#"# columns.aggregate_id = """#,
        r#"# columns.type = """#,
        r#"# columns.published_at = "delivered_at""#,
        r#"# ignore_columns = ["available_at", "queue_name"]"#,
    ];
    accept_proposals(&symfony, &expected_settings);
    symfony.run_successfully(&["run", "--dry-run"]);

    let gruelbox = load_fixture("gruelbox.mysql.sql", "TXNO_OUTBOX").with_setting("columns.payload", "invocation");
    let gruelbox = gruelbox.with_setting("columns.aggregate_id", "topic");
    let expected_settings = [
        r#"# columns.type = """#,
        r#"# columns.order = "seq""#,
        r#"# ignore_columns = ["nextAttemptTime", "blocked"]"#,
    ];
    let refusal = accept_proposals(&gruelbox, &expected_settings).assert_text("blocked is set in pending rows");
    assert!(!refusal.get_text().contains("ADD COLUMN"), "{}", refusal.stderr);
    gruelbox.run_successfully(&["run", "--dry-run"]);
}

#[test]
fn unconfirmed_status_value_is_never_written() {
    let app = load_fixture("only-pending-rows.postgres.sql", "outboxevent")
        .with_setting("columns.aggregate_id", "aggregate_root");
    let app = app.initialize();
    app.run(&DRAIN).assert_error(2, "guessed_status_value").assert_hint(r#"# status.published = "PUBLISHED""#);
    let mut app = app.with_setting("status.published", "PROCESSED");
    assert_eq!(drain_numbers(&app), [1]);
    assert_eq!(app.sql.query_column("SELECT status FROM outboxevent"), ["PROCESSED"]);
}

#[test]
fn rows_in_retry_status_keep_order_and_value_outside_enum_is_refused() {
    let app = load_fixture("retry-status.mysql.sql", "outbox_events").with_setting("columns.payload", "event_data");
    let mut app = app.initialize();
    app.run(&[&DRAIN[..], &["--set", "status.pending=pending,retry"]].concat()).assert_error(2, "invalid_status_value");
    let refusal = app.run(&DRAIN).assert_error(1, "retry_status_rows");
    execute_proposed_update(&mut app, &refusal);
    assert_eq!(drain_numbers(&app), [2, 3]);
}

fn status_value_that_violates_check_constraint_is_refused(engine: Engine) {
    let status = "status varchar(9) CHECK (status IN ('NEW', 'SENT'))";
    let app =
        create_app(engine, &format!("CREATE TABLE outbox ({EVENT_COLUMNS}, created_at timestamp NULL, {status})"));
    let refusal = app.run(&["init", "--set", "status.pending=READY", "--set", "status.held=DEAD"]);
    refusal
        .assert_error(2, "invalid_status_value")
        .assert_text(r#"status.pending is "READY""#)
        .assert_text(r#"status.held to one of "NEW", "SENT""#);
    app.run_successfully(&["init", "--set", "status.pending=NEW", "--set", "status.held=SENT"]);
}

#[test]
fn table_with_only_unrecognised_names_needs_one_refusal() {
    // An empty variable leaves the setting to the config file.
    let app = load_fixture("ef-core.postgres.sql", "OutboxMessages").with_setting("ordering", "");
    let expected_settings = [
        r#"columns.payload = "Content""#,
        r#"# columns.aggregate_id = """#,
        r#"columns.occurred_at = "OccurredOnUtc""#,
        r#"# ordering = "best-effort""#,
        r#"columns.published_at = "ProcessedOnUtc""#,
    ];
    accept_proposals(&app, &expected_settings);
    assert_eq!(drain_numbers(&app), [2]);
}

#[test]
fn zero_sent_time_in_pending_rows_is_refused() {
    let mut app = load_fixture("zero-sent-time.mysql.sql", "ob").with_setting("columns.published_at", "sent_at");
    app.run(&["init"]).assert_error(2, "non_nullable_sent_time");
    app.sql.execute("ALTER TABLE ob MODIFY sent_at datetime NULL");
    app.run_successfully(&["init"]);
    app.run(&DRAIN).assert_error(1, "zero_sent_time");
    app.sql.execute("UPDATE ob SET sent_at = NULL");
    assert_eq!(app.run_successfully(&DRAIN).parse_json_lines().len(), 1);
}

#[test]
fn local_times_read_as_utc_are_refused() {
    let mut app =
        load_fixture("seoul-times.mysql.sql", "outbox_events").with_setting("status.published", "SENT").initialize();
    accept_proposals(&app, &[r#"# time_zone = "+09:00""#]).assert_error(2, "time_zone_mismatch");
    assert_eq!(drain_numbers(&app), [1]);
    let delay_minutes =
        app.sql.query_integer("SELECT timestampdiff(MINUTE, created_at, processed_at) FROM outbox_events");
    assert!((0..10).contains(&delay_minutes), "{delay_minutes}");
}

#[test]
fn utc_times_with_other_url_time_zone_are_refused_and_not_pruned_early() {
    let app = load_fixture("hibernate-flag.mysql.sql", "outbox_event");
    let url = format!("jdbc:{}?serverTimezone=Asia/Seoul", app.database.get_url());
    let mut app = app.with_setting("database", &url).initialize();
    app.sql.execute("UPDATE outbox_event SET created_at = utc_timestamp() - INTERVAL 1 MINUTE");
    app.run(&DRAIN).assert_error(2, "time_zone_mismatch").assert_hint(r#"# time_zone = "UTC""#);
    app.run(&["prune", "--older-than", "6h"]).assert_error(2, "time_zone_mismatch");

    app.sql.execute("UPDATE outbox_event SET created_at = '2020-01-01'");
    app.run_successfully(&DRAIN);
    app.sql.execute("UPDATE outbox_event SET created_at = utc_timestamp() - INTERVAL 1 MINUTE WHERE id > 1");
    app.run_successfully(&DRAIN).assert_code("time_zone_mismatch");
    app.run_successfully(&["prune", "--older-than", "6h"]);
    assert_eq!(app.sql.query_integer("SELECT count(*) FROM outbox_event"), 3);

    // A time that is in the future as UTC shows that the URL's zone applies.
    app.sql.execute("UPDATE outbox_event SET created_at = utc_timestamp() + INTERVAL 9 HOUR WHERE id = 4");
    app.run_successfully(&["prune", "--older-than", "6h"]);
    assert_eq!(app.sql.query_integer("SELECT count(*) FROM outbox_event"), 1);
}

fn inferred_event_id_with_duplicates_or_foreign_key_is_refused(engine: Engine) {
    const UUID: &str = "f3b6e0d4-91a7-4f0c-8d3e-5a2b7c9e1f00";
    let columns = format!("{EVENT_COLUMNS}, created_at timestamp NULL, published boolean, message_id varchar(36)");
    let app = create_app(
        engine,
        &format!(
            "CREATE TABLE messages (id varchar(36) PRIMARY KEY); \
             CREATE TABLE linked ({columns}, FOREIGN KEY (message_id) REFERENCES messages (id)); \
             CREATE TABLE outbox ({columns}); \
             INSERT INTO outbox (id, message_id) VALUES (1, '{UUID}'), (2, '{UUID}')"
        ),
    );
    let app = app.initialize();
    app.run(&[&DRAIN[..], &["--table", "linked"]].concat())
        .assert_error(2, "non_unique_event_id")
        .assert_text("foreign key");
    app.run(&DRAIN).assert_error(2, "non_unique_event_id").assert_text(UUID).assert_hint(r#"columns.event_id = """#);
    let get_headers = |setting| {
        let messages = app.run_successfully(&["run", "--dry-run", "--set", setting]).parse_json_lines();
        [0, 1].map(|index| messages[index]["headers"].clone())
    };
    for headers in get_headers("columns.event_id=message_id") {
        assert_eq!((headers["id"].as_str(), headers.get("dedup_id")), (Some(UUID), None));
    }
    let [first, second] = get_headers("columns.event_id=");
    assert_ne!(first["dedup_id"], second["dedup_id"]);
}

fn rows_with_reused_id_get_distinct_dedup_ids(engine: Engine) {
    let (columns, reset_ids_sql) = match engine {
        Engine::Sqlite => {
            ("id integer PRIMARY KEY, created_at datetime DEFAULT '2026-12-01 09:00:00'", "DELETE FROM outbox")
        }
        Engine::Postgres => ("id serial PRIMARY KEY", "TRUNCATE outbox RESTART IDENTITY"),
        Engine::MySql | Engine::MariaDb => ("id serial PRIMARY KEY", "TRUNCATE outbox"),
    };
    let app =
        create_app(engine, &format!("CREATE TABLE outbox ({columns}, aggregate_id text, type text, payload text)"));
    let mut app = app.with_setting("after_publish", "delete").initialize();
    let mut dedup_ids = BTreeSet::new();
    for number in 1..=3 {
        app.sql.execute(&format!(
            "{reset_ids_sql}; INSERT INTO outbox (aggregate_id, type, payload) VALUES ('k', 'T', '{number}')"
        ));
        let preview = app.run_successfully(&["run", "--dry-run"]).parse_json();
        let headers = &app.run_successfully(&DRAIN).parse_json()["headers"];
        assert_eq!((&headers["id"], &headers["dedup_id"]), (&"1".into(), &preview["headers"]["dedup_id"]));
        dedup_ids.insert(headers["dedup_id"].to_string());
    }
    assert_eq!(dedup_ids.len(), 3);
}
