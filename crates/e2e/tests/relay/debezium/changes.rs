//! Change events of ordinary tables, which `changes.tables` selects.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};

use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::process::Signal;
use outboxd_testkit::wait_until;
use serde_json::{Value, json};

use super::{create_mysql_database, create_postgres_database};
use crate::harness::{App, select_size, suite};

suite!(
    postgres: create_postgres_database(),
    mysql: create_mysql_database(),
    mariadb: Database::new(Engine::MariaDb)
    => [
        events_rebuild_tables_after_kills_during_and_after_snapshot,
        column_changes_are_followed_and_truncate_keeps_its_order,
        snapshot_reads_each_row_once_for_any_key_type,
    ]
);

const UNAVAILABLE_VALUE: &str = "__debezium_unavailable_value";

fn create_capture_app(database: Database, statements: &str, tables: &str) -> App {
    let mut app = App::new_unconfigured(database)
        .with_setting("changes.tables", tables)
        .with_setting("start", "beginning")
        .with_setting("lease", "2s");
    app.sql.execute(statements);
    app.with_setting("broker", "file:events.jsonl")
}

/// Returns the published events, each with its `table`, `key` and `id` added. Skips a partly written line.
fn read_events(app: &App) -> Vec<Value> {
    let text = std::fs::read_to_string(app.get_path("events.jsonl")).unwrap_or_default();
    let parse_event = |line: Value| {
        let mut event: Value =
            serde_json::from_str(line["payload"].as_str().unwrap_or(r#"{"op":"tombstone"}"#)).unwrap();
        event["table"] = line["topic"].as_str().unwrap().rsplit('.').next().into();
        event["key"] = line["key"].clone();
        event["id"] = line["headers"]["id"].clone();
        event
    };
    text.lines().filter_map(|line| serde_json::from_str(line).ok()).map(parse_event).collect()
}

/// Applies `events` as a consumer would, and returns the rows by table and id. With `has_inbox`, skips duplicates and
/// asserts that no row's version decreases.
fn rebuild_tables(events: &[Value], has_inbox: bool) -> BTreeMap<(String, i64), Value> {
    let mut rows = BTreeMap::<(String, i64), Value>::new();
    let mut seen_ids = BTreeSet::new();
    for event in events.iter().filter(|event| seen_ids.insert(event["id"].to_string()) || !has_inbox) {
        let id = serde_json::from_str::<Value>(event["key"].as_str().unwrap()).unwrap()["id"].as_i64().unwrap();
        let row_key = (event["table"].as_str().unwrap().to_owned(), id);
        let mut row = event["after"].clone();
        let previous_row = rows.remove(&row_key).unwrap_or_default();
        if row.is_object() {
            assert!(
                !has_inbox || row["version"].as_i64() >= previous_row["version"].as_i64(),
                "{event} came after {previous_row}"
            );
            assert!(!has_inbox || event["op"] != "c" || previous_row.is_null(), "{event} came after {previous_row}");
            if row["large"] == UNAVAILABLE_VALUE {
                row["large"] = previous_row["large"].clone();
            }
            rows.insert(row_key, row);
        }
    }
    rows
}

fn events_rebuild_tables_after_kills_during_and_after_snapshot(database: Database) {
    const LARGE_ROW_INTERVAL: i64 = 500;
    // Each table spans several snapshot chunks, which grow from 32 rows by a factor of 4.
    let row_count = select_size(6000, 20_000) as i64;
    // This is the output of less than a third of the snapshot.
    let bytes_before_kill = row_count as u64 * 300;
    let write_interval = std::time::Duration::from_millis(select_size(6, 2) as u64);
    let storage_statement =
        if database.engine == Engine::Postgres { "ALTER TABLE a ALTER large SET STORAGE EXTERNAL;" } else { "" };
    let rows: Vec<String> = (0..row_count)
        .map(|id| format!("({id}, 0, repeat('{id}', {}))", if id % LARGE_ROW_INTERVAL == 0 { 3000 } else { 1 }))
        .collect();
    let definition = "(id bigint PRIMARY KEY, version integer, large text)";
    let statements = format!(
        "CREATE TABLE a {definition}; CREATE TABLE b {definition}; {storage_statement} INSERT INTO a VALUES {}; INSERT INTO b SELECT * FROM a",
        rows.join(",")
    );
    let mut app = create_capture_app(database, &statements, "b, a").initialize();
    let should_stop = AtomicBool::new(false);
    let write_changes = |table: &str| {
        let mut session = app.database.connect();
        let mut rng = fastrand::Rng::with_seed(7);
        let mut new_id = 0;
        while !should_stop.load(Ordering::Relaxed) {
            let id = rng.i64(0..row_count);
            let large_id = rng.i64(0..row_count / LARGE_ROW_INTERVAL) * LARGE_ROW_INTERVAL;
            new_id -= 1;
            let change = match rng.u8(..10) {
                0 => format!("DELETE FROM {table} WHERE id = {id}"),
                1 => format!("INSERT INTO {table} VALUES ({}, 0, 'new')", row_count - new_id),
                2 => format!(
                    "UPDATE {table} SET id = {new_id} WHERE id = {}",
                    if rng.u8(..20) == 0 { large_id } else { id }
                ),
                3..6 => format!("UPDATE {table} SET version = version + 1 WHERE id = {large_id}"),
                _ => format!("UPDATE {table} SET version = version + 1 WHERE id BETWEEN {id} AND {id} + 5"),
            };
            session.execute(&format!("BEGIN; {change}; {}", if rng.u8(..10) == 0 { "ROLLBACK" } else { "COMMIT" }));
            std::thread::sleep(write_interval);
        }
    };
    let get_output_size = || std::fs::metadata(app.get_path("events.jsonl")).map_or(0, |file| file.len());
    std::thread::scope(|scope| {
        let _stop = outboxd_testkit::on_drop(|| should_stop.store(true, Ordering::Relaxed));
        for table in ["a", "b"] {
            scope.spawn(move || write_changes(table));
        }
        let mut was_snapshot_interrupted = false;
        for kill_index in 0..4 {
            let initial_size = get_output_size();
            let mut relay = app.spawn(&["run"]);
            match kill_index {
                3 => {
                    relay.wait_for_code("following_log");
                }
                _ => wait_until("the relay has published part of the snapshot", || {
                    get_output_size() > initial_size + bytes_before_kill
                        || !relay.list_records("snapshot_finished").is_empty()
                }),
            }
            wait_until("the relay publishes", || get_output_size() > initial_size + 20_000);
            relay.signal_and_wait(Signal::KILL);
            was_snapshot_interrupted |= app.get_status()["snapshot_table"].is_string();
        }
        assert!(was_snapshot_interrupted, "no relay was killed during the snapshot");
    });
    app.drain();
    let mut expected = BTreeMap::new();
    for table in ["a", "b"] {
        for row in app.sql.query_column(&format!("SELECT concat(id, ' ', version, ' ', large) FROM {table}")) {
            let [id, version, large] = row.split(' ').collect::<Vec<_>>().try_into().unwrap();
            let id = id.parse::<i64>().unwrap();
            let version = version.parse::<i64>().unwrap();
            expected.insert((table.into(), id), json!({ "id": id, "version": version, "large": large }));
        }
    }
    let events = read_events(&app);
    for rows in [rebuild_tables(&events, true), rebuild_tables(&events, false)] {
        let first_mismatch = expected
            .iter()
            .find(|(row_key, row)| rows.get(row_key) != Some(row))
            .map(|(row_key, _)| (row_key, rows.get(row_key)));
        assert!(
            first_mismatch.is_none() && rows.len() == expected.len(),
            "{first_mismatch:?}; {} rows for {}",
            rows.len(),
            expected.len()
        );
    }
}

fn column_changes_are_followed_and_truncate_keeps_its_order(database: Database) {
    let statements =
        "CREATE TABLE things (id integer PRIMARY KEY, name text, secret text, status varchar(9), published boolean)";
    let mut app = create_capture_app(database, statements, "things")
        .with_setting("changes.exclude_columns", "things.secret,things.published")
        .with_setting("start", "now");
    app = app.initialize();
    app.drain();
    app.sql.execute("INSERT INTO things VALUES (1, 'a', 's3cret', 'PENDING', FALSE)");
    for statement in
        ["ALTER TABLE things ADD size integer", "UPDATE things SET size = 2", "ALTER TABLE things ADD weight integer"]
    {
        app.sql.execute(statement);
    }
    app.drain();
    let id_rows: Vec<String> = (10..3000).map(|id| format!("({id})")).collect();
    app.sql.execute(&format!("ALTER TABLE things DROP name; INSERT INTO things (id) VALUES {}", id_rows.join(",")));
    app.drain();
    app.sql
        .execute("UPDATE things SET size = 3; TRUNCATE things; INSERT INTO things (id, status) VALUES (1, 'PENDING')");
    app.drain();
    let events = read_events(&app);
    assert_eq!(events[0]["after"], json!({ "id": 1, "name": "a", "status": "PENDING" }));
    assert_eq!(events[1]["after"], json!({ "id": 1, "name": "a", "status": "PENDING", "size": 2 }));
    let [.., update, truncation, insert] = events.as_slice() else { panic!() };
    assert_eq!([&update["op"], &truncation["op"], &truncation["key"]], [&json!("u"), &json!("t"), &Value::Null]);
    assert_eq!(
        (events.len(), &insert["after"]),
        (2 + 2990 + 2991 + 2, &json!({ "id": 1, "status": "PENDING", "size": null, "weight": null }))
    );
    assert_eq!(app.sql.query_column("SELECT status FROM things"), ["PENDING"]);

    app.sql.execute("ALTER TABLE things RENAME COLUMN secret TO hidden; UPDATE things SET hidden = 's3cret'");
    app.run(&["run", "--drain"]).assert_error(2, "column_not_found").assert_text("column secret");
    app.run_successfully(&["run", "--drain", "--set", "changes.exclude_columns=things.secret?,things.hidden"]);
    assert!(!std::fs::read_to_string(app.get_path("events.jsonl")).unwrap().contains("s3cret"));
    app.run(&["prune", "--older-than", "0s"]).assert_error(2, "no_outbox_table");
    app.sql.execute("CREATE TABLE more (id integer PRIMARY KEY)");
    app.run(&["run", "--drain", "--set", "changes.tables=things,more", "--set", "changes.exclude_columns=more.id"])
        .assert_invalid_setting("changes.tables")
        .assert_hint("changes.name");
}

fn snapshot_reads_each_row_once_for_any_key_type(database: Database) {
    let (enum_type, bytes_type, type_definition) = match database.engine {
        Engine::Postgres => ("size", "bytea", "CREATE TYPE size AS ENUM ('small', 'big');"),
        _ => ("enum('small', 'big')", "varbinary(9)", ""),
    };
    let format_row = |n: i64| {
        let label = ["small", "big"][n as usize % 2];
        let name = ["a", "B", "é"][n as usize / 2 % 3];
        format!(
            "('{label}', '{name}', {}.5, '2027-01-01 00:00:0{}', 'x{}', {})",
            n / 6 % 3,
            n / 18 % 2,
            n / 36 % 2,
            i64::MAX - n
        )
    };
    let statements = format!(
        "{type_definition} CREATE TABLE things (a {enum_type}, b varchar(9), c decimal(4, 1), d timestamp, e {bytes_type}, f bigint, PRIMARY KEY (a, b, c, d, e, f)); \
         INSERT INTO things VALUES {}",
        (0..1000).map(format_row).collect::<Vec<_>>().join(",")
    );
    let app = create_capture_app(database, &statements, "things");
    assert_eq!(app.run_successfully(&["run", "--dry-run", "--limit", "40"]).parse_json_lines().len(), 40);
    let app = app.initialize();
    app.drain();
    let keys: Vec<String> = read_events(&app).iter().map(|event| event["key"].to_string()).collect();
    assert_eq!((keys.len(), BTreeSet::from_iter(&keys).len()), (1000, 1000));
}

#[test]
fn unchanged_toast_value_is_complete_or_marked_unavailable() {
    let statements = "CREATE TABLE things (id integer PRIMARY KEY, n integer, large text); ALTER TABLE things ALTER large SET STORAGE EXTERNAL; \
                      INSERT INTO things VALUES (1, 0, repeat('x', 9000))";
    let mut app = create_capture_app(create_postgres_database(), statements, "things")
        .with_setting("changes.tombstones", "false")
        .initialize();
    app.drain();
    app.sql.execute("UPDATE things SET n = 1; UPDATE things SET id = 2; ALTER TABLE things REPLICA IDENTITY FULL; UPDATE things SET n = 2");
    app.drain();
    let mut events = read_events(&app);
    let large_value = json!("x".repeat(9000));
    events.sort_by_key(|event| event["key"].to_string());
    assert_eq!(Vec::from_iter(events.iter().map(|event| &event["op"])), ["r", "u", "d", "c", "u"]);
    assert_eq!(
        [1, 3, 4].map(|index| &events[index]["after"]["large"]),
        [&json!(UNAVAILABLE_VALUE), &large_value, &large_value]
    );
    assert_eq!([1, 4].map(|index| &events[index]["before"]["n"]), [&Value::Null, &json!(1)]);
}

#[test]
fn unsupported_table_is_rejected_and_stays_writable() {
    let statements = "CREATE TABLE no_key (n integer); CREATE TABLE no_identity (n integer PRIMARY KEY); ALTER TABLE no_identity REPLICA IDENTITY NOTHING;
                      CREATE TABLE deferred (n integer PRIMARY KEY DEFERRABLE);
                      CREATE TABLE partitioned (n integer PRIMARY KEY) PARTITION BY RANGE (n); CREATE TABLE part PARTITION OF partitioned DEFAULT;
                      ALTER TABLE part REPLICA IDENTITY NOTHING; CREATE UNLOGGED TABLE not_logged (n integer PRIMARY KEY);
                      CREATE TABLE derived (n integer PRIMARY KEY, twice integer GENERATED ALWAYS AS (2 * n) STORED);
                      ALTER TABLE derived REPLICA IDENTITY FULL";
    let mut app = create_capture_app(create_postgres_database(), statements, "partitioned");
    for (table, expected_code, expected_text) in [
        ("no_key", "missing_primary_key", "no_key"),
        ("no_identity", "unsupported_replica_identity", "REPLICA IDENTITY DEFAULT"),
        ("deferred", "deferrable_primary_key", "deferred"),
        ("derived", "generated_column_in_replica_identity", "derived"),
        ("not_logged", "unlogged_table", "SET LOGGED"),
        ("partitioned", "unsupported_replica_identity", "ALTER TABLE part "),
    ] {
        for command in ["init", "run"] {
            app.run(&[command, "--set", &format!("changes.tables={table}")])
                .assert_error(1, expected_code)
                .assert_text(expected_text);
        }
        app.sql.execute(&format!("INSERT INTO {table} VALUES (1); UPDATE {table} SET n = 2; DELETE FROM {table}"));
    }
    app.sql.execute("ALTER TABLE part REPLICA IDENTITY DEFAULT");
    app.run(&["init", "--set", "changes.tables=partitioned,part"]).assert_error(1, "partition_listed_with_parent");
    app.drain();
    app.sql.execute("INSERT INTO partitioned VALUES (1); UPDATE no_key SET n = 1");
    app.drain();
    assert_eq!(read_events(&app)[0]["table"], "partitioned");
}

#[test]
fn changes_missing_from_binlog_stop_relay() {
    let statements = "CREATE TABLE parent (id integer PRIMARY KEY); \
                      CREATE TABLE child (id integer PRIMARY KEY, parent integer, FOREIGN KEY (parent) REFERENCES parent (id) ON DELETE CASCADE)";
    let mut app = create_capture_app(create_mysql_database(), statements, "parent,child");
    app.run(&["init"]).assert_invalid_setting("changes.allow_cascades");
    app = app.with_setting("changes.allow_cascades", "true").initialize();
    app.drain();
    app.sql.execute("INSERT INTO parent VALUES (1); SET binlog_format = STATEMENT; UPDATE parent SET id = 2");
    app.run(&["run", "--drain"]).assert_error(1, "unlogged_rows").assert_text("logs statements");
    assert_eq!(read_events(&app).len(), 1);
}

#[test]
fn backlog_is_decoded_across_successive_migrations() {
    for database in [create_mysql_database(), Database::new(Engine::MariaDb)] {
        let statements = "CREATE TABLE u (id integer PRIMARY KEY, name varchar(9), city varchar(9))";
        let mut app = create_capture_app(database, statements, "u")
            .with_setting("changes.exclude_columns", "u.ssn?")
            .initialize();
        app.drain();
        for statement in [
            "ALTER TABLE u ADD ssn varchar(20) COMMENT 'a, b # c'",
            "INSERT INTO u VALUES (1, 'a', 'x', 's3cret')",
            "/* step 2 */ ALTER TABLE `u` ADD COLUMN `nick name` varchar(20) AFTER name, ADD INDEX (city), ALGORITHM = COPY",
            "UPDATE u SET `nick name` = 'n'",
            "ANALYZE TABLE u",
            "ALTER TABLE u MODIFY `Nick Name` VARCHAR(40) NOT NULL FIRST, ADD (size int unsigned, mood enum('a', 'b'))",
            "UPDATE u SET size = 4000000000, mood = 'b'",
            "CREATE TABLE notes (u integer REFERENCES u (id))",
            "ALTER TABLE u RENAME COLUMN city TO town, DROP name, CHANGE ssn ssn text",
            "UPDATE u SET town = 'y'",
        ] {
            app.sql.execute(statement);
        }
        app.drain();
        assert_eq!(
            Value::from_iter(read_events(&app).iter().map(|event| event["after"].clone())),
            json!([
                { "id": 1, "name": "a", "city": "x" },
                { "id": 1, "name": "a", "nick name": "n", "city": "x" },
                { "id": 1, "name": "a", "Nick Name": "n", "city": "x", "size": 4000000000_u32, "mood": "b" },
                { "id": 1, "Nick Name": "n", "town": "y", "size": 4000000000_u32, "mood": "b" },
            ])
        );
        app.sql
            .execute("ALTER TABLE u ADD a text; UPDATE u SET a = 'a'; ALTER TABLE u DROP a; ALTER TABLE u ADD b text");
        app.run(&["run", "--drain"]).assert_error(1, "log_position_lost").assert_text("which column is which");
    }
}

#[test]
fn explicit_start_position_is_not_decoded_with_later_schema() {
    let mut app = create_capture_app(
        create_mysql_database(),
        "CREATE TABLE u (id integer PRIMARY KEY, ssn text, name text)",
        "u",
    );
    let start = format!("gtid:{}", app.sql.query_column("SELECT @@gtid_executed")[0]);
    app.sql.execute("INSERT INTO u VALUES (1, 's3cret', 'a'); ALTER TABLE u ADD n text FIRST");
    app = app.with_setting("start", &start).initialize();
    app.drain();
    assert_eq!(read_events(&app)[0]["after"], json!({ "id": 1, "ssn": "s3cret", "name": "a" }));
    app.sql.execute("ALTER TABLE u DROP ssn");
    app.run(&["run", "--drain", "--start-over"])
        .assert_error(1, "log_position_lost")
        .assert_text("which column is which");
    assert_eq!(read_events(&app).len(), 1);
}

#[test]
fn renamed_column_stays_excluded_and_change_without_key_stops_relay() {
    let statements =
        r#"CREATE TABLE "Old Users" (id integer PRIMARY KEY, pw text, mail text NOT NULL CONSTRAINT mail UNIQUE)"#;
    let mut app = create_capture_app(create_postgres_database(), statements, r#""Old Users""#)
        .with_setting("changes.exclude_columns", "Old Users.pw")
        .initialize();
    app.drain();
    app.sql.execute(r#"INSERT INTO "Old Users" VALUES (1, 's3cret', 'm'); ALTER TABLE "Old Users" RENAME pw TO hash"#);
    app = app.with_setting("changes.exclude_columns", "Old Users.hash");
    app.drain();
    assert_eq!(
        [&read_events(&app)[0]["table"], &read_events(&app)[0]["after"]],
        [&json!("Old_Users"), &json!({ "id": 1, "mail": "m" })]
    );
    app.sql.execute(
        r#"ALTER TABLE "Old Users" REPLICA IDENTITY USING INDEX mail; UPDATE "Old Users" SET id = 2;
           ALTER TABLE "Old Users" REPLICA IDENTITY DEFAULT"#,
    );
    app.run(&["run", "--drain"]).assert_error(1, "old_key_not_logged");
}
