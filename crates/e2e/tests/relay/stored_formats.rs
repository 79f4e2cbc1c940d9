//! Data in each released format is fully readable, and data in a later format is never modified.
//!
//! The files in `fixtures/format-1` and `fixtures/format-2` are dumps from releases, and must never be changed.

use std::process::Command;

use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::host::capture_stdout;
use outboxd_testkit::servers::Postgres;
use serde_json::Value;

use crate::harness::{App, get_fixture_path, suite};

suite! {
    postgres: Engine::Postgres,
    mysql: Engine::MySql,
    mariadb: Engine::MariaDb,
    sqlite: Engine::Sqlite
    => [format_1_is_readable, format_1_is_readable_after_upgrade, format_2_is_readable, printed_upgrade_runs, table_in_newer_format_is_refused_and_unchanged]
}

fn format_1_is_readable(engine: Engine) {
    let mut app = check_stored_data(restore_dump(engine, 1));
    assert_eq!(app.sql.query_integer("SELECT max(format_version) FROM outboxd_state"), 1);
}

fn format_1_is_readable_after_upgrade(engine: Engine) {
    let mut app = restore_dump(engine, 1);
    if engine != Engine::Sqlite {
        app.sql.execute("BEGIN; SELECT count(*) FROM outboxd_state");
        app.run(&["init", "--upgrade"]).assert_error(1, "upgrade_interrupted");
        app.sql.execute("COMMIT");
    }
    app.run_successfully(&["init", "--upgrade"]).assert_text("Upgraded");
    assert!(!app.run_successfully(&["init", "--upgrade"]).stdout.contains("Upgraded"));
    assert_format_2(&mut check_stored_data(app));
}

/// Besides the outboxes of format 1, the dump has `routed`, with a recorded destination and a discarded event.
fn format_2_is_readable(engine: Engine) {
    let app = restore_dump(engine, 2).with_setting("table", "routed");
    let matches = app.run_successfully(&["find", "discarded", "--json"]).parse_json();
    assert_eq!(matches[0]["outcome"], "discarded");
    app.run(&["run", "--drain", "--broker", "http://127.0.0.1:21090/events", "--topic", "other"])
        .assert_error(2, "destination_conflict")
        .assert_text("orders.{type}");
    assert_format_2(&mut check_stored_data(app));
}

fn printed_upgrade_runs(engine: Engine) {
    let mut app = restore_dump(engine, 1);
    app.sql.execute(&app.run_successfully(&["init", "--upgrade", "--print"]).stdout);
    assert_format_2(&mut app);
    assert_eq!(app.get_status()["held"], 2);
}

/// Asserts that the state tables are in format 2, and have the same columns as newly created ones.
fn assert_format_2(app: &mut App) {
    assert_eq!(app.sql.query_integer("SELECT min(format_version) FROM outboxd_state"), 2);
    let mut new_app = App::new_unconfigured(Database::new(app.database.engine)).initialize();
    for table in ["outboxd_state", "outboxd_held", "outboxd_discarded"] {
        let query = match app.database.engine {
            Engine::Sqlite => format!("SELECT name || ' ' || type FROM pragma_table_info('{table}')"),
            engine => format!(
                "SELECT concat(column_name, ' ', data_type) FROM information_schema.columns \
                 WHERE table_name = '{table}' AND table_schema = {} ORDER BY ordinal_position",
                if engine == Engine::Postgres { "current_schema()" } else { "database()" }
            ),
        };
        let columns = app.sql.query_column(&query);
        assert!(!columns.is_empty() && columns == new_app.sql.query_column(&query), "{table}: {columns:?}");
    }
}

/// Each outbox has two settled events, two held and two pending. `logged` was read from the log.
fn check_stored_data(app: App) -> App {
    let engine = app.database.engine;
    let mut app = app.with_setting("name", "shop").with_setting("broker", "stdout:");
    let outboxes: &[_] = match engine {
        Engine::Postgres => &[("outbox", "poll"), ("flagged", "poll"), ("logged", "cdc")],
        Engine::MySql | Engine::MariaDb => &[("outbox", "poll"), ("logged", "cdc")],
        Engine::Sqlite => &[("outbox", "poll")],
    };
    for (table, capture) in outboxes {
        app = app.with_setting("table", table).with_setting("capture", capture);
        let status = app.get_status();
        assert_eq!(status["pending"], 2, "{table}");
        assert_eq!(status["held"], 2, "{table}");
        app.assert_held("held", "headers");

        app.sql.execute(&format!("UPDATE {table} SET headers = NULL WHERE aggregate_id = 'held'"));
        let mut messages = app.drain().parse_json_lines();
        messages.sort_by_key(|message| message["key"].to_string());
        assert_eq!(messages, parse_json_lines(&read_format_1_fixture("messages.jsonl")), "{table}");

        app.run_successfully(&["prune", "--older-than", "0s", "--archive", table]);
        let archived = parse_json_lines(&capture_stdout(Command::new("zcat").arg("-r").arg(app.get_path(table))));
        assert_eq!(archived[..2], parse_json_lines(&read_format_1_fixture("archive.jsonl")), "{table}");
    }
    app.run_successfully(&["init", "--inbox"]).assert_text("Nothing was missing");
    let mut insert_claim =
        |id| app.sql.try_execute(&format!("INSERT INTO outboxd_inbox (consumer, event_id) VALUES ('billing', '{id}')"));
    assert!(insert_claim("00000000-0000-4000-8000-000000000001").is_err());
    assert!(insert_claim("another").is_ok());
    app
}

fn table_in_newer_format_is_refused_and_unchanged(engine: Engine) {
    let mut app = App::new_unconfigured(Database::new(engine)).with_setting("broker", "stdout:").initialize();
    app.run_successfully(&["init", "--inbox"]);
    app.drain();
    app.insert_events("k", [1]);
    let outbox_commands: &[&[&str]] = &[&["init"], &["run"], &["status"], &["doctor"], &["held", "restore"]];
    let inbox_commands: &[&[&str]] = &[&["init", "--inbox"]];
    for table in ["outbox", "outboxd_state", "outboxd_held", "outboxd_inbox"] {
        let version = if table == "outboxd_state" { 2 } else { 1 };
        app.sql.execute(&build_version_change_sql(engine, table, version, 12));
        for command in if table == "outboxd_inbox" { inbox_commands } else { outbox_commands } {
            assert_format_12_is_refused(&app, command, table);
        }
        app.sql.execute(&build_version_change_sql(engine, table, 12, version));
    }
    app.sql.execute("UPDATE outboxd_state SET format_version = 12");
    for command in outbox_commands {
        assert_format_12_is_refused(&app, command, "outboxd_state");
    }
    app.sql.execute("UPDATE outboxd_state SET format_version = 2");
    assert_eq!(app.drain().parse_json_lines().len(), 1);
}

/// Asserts that `command` fails because `table` is in format 12.
#[track_caller]
fn assert_format_12_is_refused(app: &App, command: &[&str], table: &str) {
    const CODE: &str = "unsupported_format_version";
    let message = match command {
        ["doctor"] => app.assert_finding(&[], 1, CODE)["cause"].to_string(),
        _ => app.run(command).assert_error(1, CODE).get_text(),
    };
    assert!(message.contains(&format!("{table} is in format 12")), "{message}");
}

fn build_version_change_sql(engine: Engine, table: &str, old_version: u32, new_version: u32) -> String {
    match engine {
        Engine::Postgres => format!("COMMENT ON TABLE {table} IS 'outboxd format {new_version}'"),
        Engine::MySql | Engine::MariaDb => format!("ALTER TABLE {table} COMMENT 'outboxd format {new_version}'"),
        Engine::Sqlite => format!(
            "PRAGMA writable_schema = ON; \
             UPDATE sqlite_schema SET sql = replace(sql, 'format {old_version}', 'format {new_version}') WHERE name = '{table}'"
        ),
    }
}

fn restore_dump(engine: Engine, format_version: u32) -> App {
    let database = if engine == Engine::Postgres {
        Postgres::get_shared_logical().create_database()
    } else {
        Database::new(engine)
    };
    let path = get_fixture_path(&format!("format-{format_version}/{engine:?}.sql").to_lowercase());
    database.connect().execute(&std::fs::read_to_string(path).unwrap());
    App::new_unconfigured(database)
}

fn read_format_1_fixture(name: &str) -> String {
    std::fs::read_to_string(get_fixture_path("format-1").join(name)).unwrap()
}

fn parse_json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
