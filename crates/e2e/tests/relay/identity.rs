//! State follows its table, and an update touches only the row that was published.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::{MySql, Postgres, Reply, Webhook};
use outboxd_testkit::{generate_unique_name, wait_until};

use crate::harness::{App, suite};

suite!(
    postgres: Engine::Postgres,
    mysql: Engine::MySql,
    mariadb: Engine::MariaDb,
    sqlite: Engine::Sqlite
    => [
        rows_with_restarted_ids_are_published_in_order,
        held_events_follow_renamed_table,
        added_headers_column_is_used_immediately,
        dropped_state_tables_are_detected,
        trigger_that_reverts_mark_stops_relay,
    ]
);

suite!(
    postgres_cdc: Postgres::get_shared_logical().create_database(),
    mariadb_cdc: MySql::get_shared_mariadb().create_database()
    => [logged_row_is_published_although_its_id_was_reused, added_headers_column_is_used_under_cdc, cdc_follows_renamed_table]
);

/// Creates an existing table with a flag, and with no event id or time that distinguishes two rows with one id.
pub fn create_flag_table(database: Database, settings: &[(&str, &str)]) -> (App, Webhook) {
    let id_type = if database.engine == Engine::Sqlite { "integer" } else { "serial" };
    database.connect().execute(&format!(
        "CREATE TABLE outbox (id {id_type} PRIMARY KEY, aggregate_type varchar(99), aggregate_id varchar(99), \
         type varchar(99), payload text, published boolean NOT NULL DEFAULT FALSE)"
    ));
    App::with_webhook(database, settings)
}

fn truncate_outbox(app: &mut App) {
    app.sql.execute(match app.database.engine {
        Engine::Postgres => "TRUNCATE outbox RESTART IDENTITY",
        Engine::MySql | Engine::MariaDb => "TRUNCATE outbox",
        Engine::Sqlite => "DELETE FROM outbox",
    });
}

fn format_numbers(numbers: impl IntoIterator<Item = usize>) -> Vec<String> {
    numbers.into_iter().map(|number| number.to_string()).collect()
}

fn rows_with_restarted_ids_are_published_in_order(engine: Engine) {
    let (mut app, webhook) = create_flag_table(Database::new(engine), &[]);
    let is_down = Arc::new(AtomicBool::new(true));
    let attempt_count = Arc::new(AtomicUsize::new(0));
    let webhook_is_down = is_down.clone();
    let webhook_attempt_count = attempt_count.clone();
    webhook.set_handler(move |_| {
        webhook_attempt_count.fetch_add(1, Ordering::SeqCst);
        if webhook_is_down.load(Ordering::SeqCst) {
            Reply::StatusAndHeaders("503 Service Unavailable")
        } else {
            Reply::Normal
        }
    });
    let wait_for_attempts = |count: usize| {
        let target = attempt_count.load(Ordering::SeqCst) + count;
        wait_until("the relay has tried to publish", || attempt_count.load(Ordering::SeqCst) >= target);
    };
    // These events fit in the first batch, so all of them are in memory at the first attempt.
    app.insert_events("k", 1..=30);
    let relay = app.spawn_leader();
    wait_for_attempts(1);
    truncate_outbox(&mut app);
    app.insert_events("k", 31..=70);
    wait_for_attempts(2);
    is_down.store(false, Ordering::SeqCst);
    app.wait_for_status(0, 0);
    assert_eq!(app.read_payloads(&webhook), format_numbers(1..=70));
    assert!(relay.list_records("competing_writer").is_empty(), "{}", relay.read_log());
}

fn logged_row_is_published_although_its_id_was_reused(database: Database) {
    let (mut app, webhook) = create_flag_table(database, &[("capture", "cdc")]);
    app.drain();
    app.insert_events("old", [1]);
    truncate_outbox(&mut app);
    app.insert_events("new", [2]);
    app.drain();
    let mut payloads = app.read_payloads(&webhook);
    payloads.sort();
    assert_eq!(payloads, ["1", "2"]);
    assert_eq!(app.get_status()["pending"], 0);
}

#[test]
fn cursor_reads_rows_of_replacement_table() {
    let (mut app, webhook) = App::with_webhook(Database::new(Engine::Postgres), &[]);
    app.sql.execute("CREATE TABLE replacement (LIKE outbox INCLUDING ALL)");
    app.sql.execute(&app.build_insert_sql("k", [2]).replace("INTO outbox", "INTO replacement"));
    let _relay = app.spawn_leader();
    app.insert_events("k", [1]);
    webhook.wait_for_message_count(&app.topic, 1);
    app.wait_for_status(0, 0);
    app.sql.execute("ALTER TABLE outbox RENAME TO retired; ALTER TABLE replacement RENAME TO outbox");
    webhook.wait_for_message_count(&app.topic, 2);
    assert_eq!(app.read_payloads(&webhook), ["1", "2"]);
}

#[test]
fn replaced_primary_key_is_detected() {
    let database = Database::new(Engine::Postgres);
    database.connect().execute(
        "CREATE TABLE outbox (reference varchar(50) PRIMARY KEY DEFAULT '', aggregate_type text, aggregate_id text, \
         type text, payload text, created_at timestamptz DEFAULT clock_timestamp(), published smallint DEFAULT 0)",
    );
    let (mut app, webhook) = App::with_webhook(database, &[("ordering", "best-effort")]);
    let _relay = app.spawn_leader();
    app.sql.execute("ALTER TABLE outbox DROP CONSTRAINT outbox_pkey, ADD id bigserial PRIMARY KEY");
    for number in 1..=100 {
        app.insert_events("k", [number]);
    }
    app.wait_for_status(0, 0);
    assert_eq!(app.read_payloads(&webhook), format_numbers(1..=100));
}

#[test]
fn mark_that_matches_second_row_is_rolled_back() {
    let database = Database::new(Engine::Postgres);
    database.connect().execute(
        "CREATE TABLE outbox (id serial, shard serial, aggregate_type text, aggregate_id text, type text, payload text, \
         published boolean NOT NULL DEFAULT FALSE, PRIMARY KEY (id, shard))",
    );
    let (mut app, webhook) = App::with_webhook(database, &[]);
    let database = app.database.clone();
    let insert = app.build_insert_sql("k", [2]);
    webhook.set_handler(move |_| {
        database.connect().execute(&format!("SELECT setval('outbox_id_seq', 1, false); {insert}"));
        Reply::Normal
    });
    app.insert_events("k", [1]);
    app.run(&["run", "--drain"]).assert_error(1, "duplicate_row_id");
    assert_eq!(app.sql.query_integer("SELECT count(*) FROM outbox WHERE NOT published"), 2);
}

fn held_events_follow_renamed_table(engine: Engine) {
    let (mut app, webhook) = App::with_webhook(Database::new(engine), &[]);
    app.insert_malformed_event("k", 1);
    app.run(&["run", "--drain"]).assert_held_keys(1);
    app.insert_events("k", [2]);
    app.sql.execute("ALTER TABLE outbox RENAME TO events");
    let mut app = app.with_setting("table", "events");
    assert_eq!(app.get_status()["held"], 1);
    app.run(&["run", "--drain"]).assert_held_keys(1);
    app.run_successfully(&["prune", "--older-than", "0s"]);
    assert_eq!(webhook.count_messages(&app.topic), 0);
    assert_eq!(app.sql.query_integer("SELECT count(*) FROM events"), 2);

    app.sql.execute("ALTER TABLE events RENAME TO outbox");
    assert_eq!(app.run_successfully(&["status", "--json", "--table", "outbox"]).parse_json()["held"], 2);
    app.sql.execute("ALTER TABLE outbox RENAME TO events");

    // A new table with the old name has state of its own.
    app.run_successfully(&["init", "--table", "outbox"]);
    app.run_successfully(&["run", "--drain", "--table", "outbox"]);
    app.sql.execute("UPDATE events SET headers = NULL");
    app.drain();
    assert_eq!(app.read_payloads(&webhook), ["1", "2"]);
}

fn cdc_follows_renamed_table(database: Database) {
    for after_publish in ["mark", "keep"] {
        let settings = [("capture", "cdc"), ("after_publish", after_publish)];
        let (mut app, webhook) = create_flag_table(database.create_database_on_same_server(), &settings);
        app.drain();
        let slot = app.get_status()["log"]["slot"].clone();
        app.insert_and_delete("k", [1]);
        app.insert_events("k", [2]);
        app.sql.execute("CREATE TABLE events AS SELECT * FROM outbox; DROP TABLE events");
        app.sql.execute("ALTER TABLE outbox RENAME TO events");
        app.sql.execute(&app.build_insert_sql("k", [3, 4]).replace("INTO outbox", "INTO events"));
        app.sql.execute("DELETE FROM events WHERE payload = '4'");
        let mut app = app.with_setting("table", "events");
        app.drain();
        assert_eq!(app.read_payloads(&webhook), ["1", "2", "3", "4"], "{after_publish}");
        assert_eq!(app.get_status()["log"]["slot"], slot);

        // The rows of a new table with the old name are not this outbox's.
        app.sql.execute("CREATE TABLE outbox AS SELECT * FROM events");
        app.sql.execute(&app.build_insert_sql("k", [5]).replace("INTO outbox", "INTO events"));
        app.drain();
        assert_eq!(app.read_payloads(&webhook), ["5"], "{after_publish}");
    }
}

#[test]
fn postgres_state_must_move_with_table_to_new_schema() {
    let (mut app, webhook) = create_flag_table(Postgres::get_shared_logical().create_database(), &[("capture", "cdc")]);
    hold_first_event(&mut app, &webhook);
    let slot = app.get_status()["log"]["slot"].clone();
    app.insert_and_delete("k", [2]);
    app.sql.execute("CREATE SCHEMA events; ALTER TABLE outbox SET SCHEMA events");
    let mut app = app.with_setting("table", "events.outbox").initialize();
    app.run(&["run", "--drain"]).assert_error(1, "table_moved").assert_text("schema public");
    for table in ["outboxd_state", "outboxd_held", "outboxd_discarded"] {
        app.sql.execute(&format!("DROP TABLE events.{table}; ALTER TABLE {table} SET SCHEMA events"));
    }
    app.drain();
    assert_eq!(app.read_payloads(&webhook), ["1", "2"]);
    assert_eq!(app.get_status()["log"]["slot"], slot);
}

#[test]
fn mysql_state_must_move_with_table_to_new_database() {
    let (mut app, webhook) = create_flag_table(Database::new(Engine::MySql), &[]);
    hold_first_event(&mut app, &webhook);
    app.insert_events("k", [2]);
    let schema = app.database.create_database_on_same_server().name;
    app.sql.execute(&format!("RENAME TABLE outbox TO {schema}.events"));
    let mut app = app.with_setting("table", &format!("{schema}.events")).initialize();
    app.run(&["run", "--drain"]).assert_error(1, "table_moved").assert_text(&format!("schema {}", app.database.name));
    for table in ["outboxd_state", "outboxd_held", "outboxd_discarded"] {
        app.sql.execute(&format!("DROP TABLE {schema}.{table}; RENAME TABLE {table} TO {schema}.{table}"));
    }
    app.drain();
    assert_eq!(app.read_payloads(&webhook), ["1", "2"]);
}

#[test]
fn binlog_position_is_lost_without_logged_rename() {
    let settings = [("capture", "cdc"), ("after_publish", "keep")];
    for change in ["other database", "copy", "unlogged rename"] {
        let (mut app, _webhook) = create_flag_table(MySql::get_shared_mariadb().create_database(), &settings);
        app.drain();
        app.insert_events("k", [1]);
        let mut table = "events".to_owned();
        match change {
            "copy" => app.sql.execute("CREATE TABLE events LIKE outbox; DROP TABLE outbox"),
            "unlogged rename" => app.sql.execute("SET sql_log_bin = 0; RENAME TABLE outbox TO events"),
            _ => {
                let schema = app.database.create_database_on_same_server().name;
                for name in ["outbox", "outboxd_state", "outboxd_held", "outboxd_discarded"] {
                    app.sql.execute(&format!("RENAME TABLE {name} TO {schema}.{name}"));
                }
                table = format!("{schema}.outbox");
            }
        }
        app.run(&["run", "--drain", "--table", &table]).assert_error(1, "log_position_lost");
    }
}

/// Inserts event 1 of the key `k` and makes the relay hold it. `webhook` accepts it at the next attempt.
fn hold_first_event(app: &mut App, webhook: &Webhook) {
    webhook.set_handler(|_| Reply::StatusAndHeaders("400 Bad Request"));
    app.insert_events("k", [1]);
    app.run(&["run", "--drain"]).assert_held_keys(1);
    webhook.set_handler(|_| Reply::Normal);
}

#[test]
fn held_events_of_missing_table_block_unknown_table() {
    let (mut app, _webhook) = App::with_webhook(Database::new(Engine::MySql), &[]);
    app.insert_malformed_event("k", 1);
    app.run(&["run", "--drain"]).assert_held_keys(1);
    app.sql.execute("ALTER TABLE outbox ADD note text, RENAME TO events");
    app.run(&["run", "--drain", "--table", "events"])
        .assert_error(1, "orphaned_held_events")
        .assert_text("of the table outbox");
}

fn check_added_headers_column(mut app: App, webhook: &Webhook) {
    let mut relay = app.spawn_leader();
    app.insert_events("k", [1]);
    webhook.wait_for_message_count(&app.topic, 1);
    app.sql.execute("ALTER TABLE outbox ADD headers text");
    app.insert_event_with_values("k", &[("payload", "2"), ("headers", r#"{"tenant": "a"}"#)]);
    webhook.wait_for_message_count(&app.topic, 2);
    assert_eq!(relay.signal_and_wait(Signal::TERM), 0);
    let records = webhook.read_records(&app.topic);
    let tenants: Vec<_> = records.iter().map(|record| record.headers.get("tenant").map(String::as_str)).collect();
    assert_eq!(tenants, [None, Some("a")]);
}

fn added_headers_column_is_used_immediately(engine: Engine) {
    let (app, webhook) = create_flag_table(Database::new(engine), &[]);
    check_added_headers_column(app, &webhook);
}

fn added_headers_column_is_used_under_cdc(database: Database) {
    for after_publish in ["mark", "keep"] {
        let settings = [("capture", "cdc"), ("after_publish", after_publish)];
        let (app, webhook) = create_flag_table(database.create_database_on_same_server(), &settings);
        check_added_headers_column(app, &webhook);
    }
}

fn dropped_state_tables_are_detected(engine: Engine) {
    let (mut app, webhook) = App::with_webhook(Database::new(engine), &[("after_publish", "mark")]);
    app.insert_malformed_event("k", 1);
    app.run(&["run", "--drain"]).assert_held_keys(1);
    app.sql.execute("DROP TABLE outboxd_held");
    app.run(&["init"]).assert_error(1, "held_table_not_found");
    app.sql.execute("DROP TABLE outboxd_state; UPDATE outbox SET headers = NULL");
    app.run_successfully(&["init"]);
    app.run(&["prune", "--older-than", "0s"]).assert_error(1, "held_rows_without_state");
    let refusal = app.run(&["run", "--drain"]).assert_error(1, "held_rows_without_state");
    app.sql.execute(refusal.get_text().lines().find(|line| line.starts_with("UPDATE")).unwrap());
    app.drain();
    assert_eq!(app.read_payloads(&webhook), ["1"]);
}

fn trigger_that_reverts_mark_stops_relay(engine: Engine) {
    let (mut app, webhook) = create_flag_table(Database::new(engine), &[]);
    app.sql.execute(match engine {
        Engine::Postgres => {
            "CREATE FUNCTION keep_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN OLD; END'; \
             CREATE TRIGGER keep_row BEFORE UPDATE ON outbox FOR EACH ROW EXECUTE FUNCTION keep_row()"
        }
        Engine::MySql | Engine::MariaDb => {
            "CREATE TRIGGER keep_row BEFORE UPDATE ON outbox FOR EACH ROW SET NEW.published = OLD.published"
        }
        Engine::Sqlite => {
            "CREATE TRIGGER keep_row AFTER UPDATE ON outbox BEGIN UPDATE outbox SET published = 0 WHERE id = NEW.id; END"
        }
    });
    app.insert_events("k", [1]);
    let mut relay = app.spawn(&["run"]);
    assert_eq!(relay.wait(), 1);
    relay.wait_for_code("ineffective_write");
    assert_eq!(webhook.count_messages(&app.topic), 1);
}

#[test]
fn new_outbox_does_not_inherit_state_of_dropped_one() {
    for engine in [Engine::MariaDb, Engine::Sqlite] {
        let (mut app, _webhook) = App::with_webhook(Database::new(engine), &[]);
        app.insert_malformed_event("k", 1);
        app.run(&["run", "--drain"]).assert_held_keys(1);
        app.sql.execute("DROP TABLE outbox");
        let app = app.with_setting("table", "payments").with_setting("topic", "payments").initialize();
        app.drain();
        assert_eq!(app.get_status()["held"], 0);
    }
}

#[test]
fn rename_is_detected_with_view_or_table_level_grants() {
    let (mut app, webhook) = create_flag_table(Database::new(Engine::MariaDb), &[]);
    webhook.set_handler(|_| Reply::StatusAndHeaders("400 Bad Request"));
    app.insert_events("k", [1]);
    app.run(&["run", "--drain"]).assert_held_keys(1);
    let user = generate_unique_name("relay");
    app.sql.execute(&format!("RENAME TABLE outbox TO events; CREATE USER {user}@localhost"));
    for table in ["events", "outboxd_state", "outboxd_held"] {
        app.sql.execute(&format!("GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO {user}@localhost"));
    }
    let mut app = app.with_setting("table", "events");
    app.run(&["run", "--drain", "--database-user", &user])
        .assert_error(1, "held_events_of_hidden_table")
        .assert_text("for the table outbox");

    app.sql.execute("CREATE VIEW outbox AS SELECT * FROM events");
    app.insert_events("k", [2]);
    webhook.set_handler(|_| Reply::Normal);
    app.drain();
    assert_eq!(app.read_payloads(&webhook), ["1", "2"]);
}

#[test]
fn edited_row_that_keeps_failing_blocks_no_other_key() {
    let (app, webhook) = create_flag_table(Database::new(Engine::Sqlite), &[]);
    let mut app = app.with_setting("tuning.replaced_rows_timeout", "2s");
    webhook.set_handler(|request| match request.get_header("aggregate_id") {
        Some("failing") => Reply::StatusAndHeaders("500 Internal Server Error"),
        _ => Reply::Normal,
    });
    app.insert_events("failing", [1]);
    let relay = app.spawn_leader();
    relay.wait_for_log("500 Internal Server Error");
    app.sql.execute("UPDATE outbox SET payload = 'edited'");
    app.insert_events("other", [2]);
    webhook.wait_for_message_count(&app.topic, 1);
    assert_eq!(app.read_payloads(&webhook), ["2"]);
}
