//! The tests that every database, capture mode and kind of outbox must pass.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::{Kafka, MySql, Postgres};
use outboxd_testkit::wait_until;

use crate::harness::{App, Writers, audit_relay_kills_under_load, select_size, suite};

suite!(
    postgres_cursor: App::new(Engine::Postgres),
    postgres_flag: App::with_flag(Database::new(Engine::Postgres)),
    mysql: App::new(Engine::MySql),
    mariadb: App::new(Engine::MariaDb),
    sqlite: App::new(Engine::Sqlite),
    postgres_cursor_cdc: App::with_cdc(Postgres::get_shared_logical().create_database()),
    postgres_flag_cdc: App::with_cdc_and_flag(Postgres::get_shared_logical().create_database()),
    mysql_cdc: App::with_cdc(MySql::get_shared_with_gtids().create_database()),
    mariadb_cdc: App::with_cdc(Database::new(Engine::MariaDb))
    => [
        row_maps_to_exact_message,
        multi_batch_backlog_arrives_once_and_in_order,
        large_payloads_arrive_in_smaller_batches,
        rolled_back_events_never_arrive,
        status_counts_pending_events,
        dry_run_changes_nothing,
        delete_removes_only_published_rows,
        held_key_survives_restart_and_blocks_no_other_key,
        repaired_event_is_published_automatically,
        discard_unblocks_later_events_of_key,
        restore_makes_held_events_pending_again,
        restore_reinserts_pruned_rows,
        clean_stop_causes_no_duplicates,
        kills_under_concurrent_writers_lose_no_event,
        init_is_idempotent_and_printed_sql_is_equivalent,
    ]
);

fn row_maps_to_exact_message(mut app: App) {
    let topic = &app.topic;
    let id = "f3b6e0d4-91a7-4f0c-8d3e-5a2b7c9e1f00";
    let is_postgres = app.database.engine == Engine::Postgres;
    let (zone, bytes) = if is_postgres { ("Z", r"'\x00ff10'") } else { ("", "x'00ff10'") };
    let payload = r#"{"total":  12.50, "note": "주문 🧾 it''s {x} ?"}"#;
    app.sql.execute(&format!(
        r#"INSERT INTO outbox (event_id, aggregate_type, aggregate_id, type, occurred_at, headers, payload)
           VALUES ('{id}', '{topic}', '키', 'Paid', '2026-12-01 09:00:00.25{zone}', '{{"traceparent": "00-a", "id": "x"}}', '{payload}');
           INSERT INTO outbox (aggregate_type, aggregate_id, type, payload_bytes) VALUES ('{topic}', '키', 'Paid', {bytes})"#
    ));
    app.drain();
    let [text_record, binary_record] = app.read_records().try_into().unwrap();
    assert_eq!((text_record.key.as_deref(), text_record.as_text()), (Some("키"), &*payload.replace("''", "'")));
    let expected_headers = [
        ("aggregate_type", &**topic),
        ("id", id),
        ("occurred_at", "2026-12-01T09:00:00.25Z"),
        ("traceparent", "00-a"),
        ("type", "Paid"),
    ];
    assert_eq!(text_record.headers, expected_headers.map(|(name, value)| (name.into(), value.into())).into());
    assert_eq!(binary_record.value.unwrap(), [0, 0xff, 0x10]);
    assert_eq!(binary_record.headers["id"].len(), 36);
    let age = jiff::Timestamp::now().duration_since(binary_record.headers["occurred_at"].parse().unwrap());
    assert!((0..600).contains(&age.as_secs()), "{age:?}");
}

fn multi_batch_backlog_arrives_once_and_in_order(mut app: App) {
    const KEY_COUNT: usize = 50;
    // The backlog exceeds a batch of 2,048 events, and the 8,192 events that a relay keeps in memory.
    let events_per_key = select_size(200, 400);
    let committed = app.insert_interleaved_events(KEY_COUNT, events_per_key);
    app.drain().assert_published((KEY_COUNT * events_per_key) as u64);
    app.drain().assert_published(0);
    assert_eq!(app.audit_delivery(committed), 0);
}

fn large_payloads_arrive_in_smaller_batches(mut app: App) {
    for number in 1..=40 {
        let padding = " ".repeat(if number % 3 == 0 { 0 } else { 500_000 });
        app.sql.execute(&app.build_insert_rows_sql([("k".into(), format!("{number}{padding}"))]));
    }
    app.drain();
    assert_eq!(app.audit_delivery([("k", 40)]), 0);
}

fn rolled_back_events_never_arrive(mut app: App) {
    let _relay = app.spawn_leader();
    let rolled_back_insert = app.build_insert_rows_sql([("k".into(), "rolled back".into())]);
    app.sql.execute(&format!("BEGIN; {rolled_back_insert}; ROLLBACK"));
    let first_insert = app.build_insert_sql("k", [1]);
    let second_insert = app.build_insert_sql("k", [2]);
    app.sql.execute(&format!(
        "BEGIN; {first_insert}; SAVEPOINT s; {rolled_back_insert}; ROLLBACK TO SAVEPOINT s; {second_insert}; COMMIT"
    ));
    app.wait_for_status(0, 0);
    assert_eq!(app.audit_delivery([("k", 2)]), 0);
}

fn status_counts_pending_events(mut app: App) {
    app.insert_events("k", 1..=2);
    app.drain();
    app.insert_events("k", 3..=5);
    app.sql.execute("UPDATE outbox SET occurred_at = '2020-01-01 00:00:00' WHERE payload = '1'");
    let status = app.get_status();
    assert!(status["pending"] == 3 && status["oldest_pending_seconds"].as_f64().unwrap() < 600.0, "{status}");
    app.sql.execute("UPDATE outbox SET occurred_at = '2020-01-01 00:00:00' WHERE payload = '4'");
    assert!(app.get_status()["oldest_pending_seconds"].as_f64().unwrap() > 1e8);
    app.run_successfully(&["status"]).assert_text("3 events");
}

fn dry_run_changes_nothing(mut app: App) {
    app.insert_events("k", [1]);
    app.drain();
    app.insert_events("k", 2..=4);
    let lease_expiry = app.sql.query_column("SELECT lease_until FROM outboxd_state");
    let lines = app.run_successfully(&["run", "--dry-run", "--limit", "2"]).parse_json_lines();
    assert_eq!(lines.iter().map(|line| &line["payload"]).collect::<Vec<_>>(), ["2", "3"]);
    assert_eq!(app.sql.query_column("SELECT lease_until FROM outboxd_state"), lease_expiry);
    assert_eq!(app.get_status()["pending"], 3);
    assert_eq!(app.read_records().len(), 1);
}

fn delete_removes_only_published_rows(app: App) {
    let mut app = app.with_setting("after_publish", "delete");
    app.insert_events("j", 1..=100);
    app.insert_malformed_event("k", 1);
    app.run(&["run", "--drain"]).assert_held_keys(1);
    assert_eq!(app.sql.query_column("SELECT aggregate_id FROM outbox"), ["k"]);
    app.sql.execute("UPDATE outbox SET headers = NULL");
    app.drain();
    assert_eq!(app.sql.query_integer("SELECT count(*) FROM outbox"), 0);
    assert_eq!(app.audit_delivery([("j", 100), ("k", 1)]), 0);
}

fn held_key_survives_restart_and_blocks_no_other_key(mut app: App) {
    // The held events exceed a batch of 2,048 events.
    let held_count = select_size(3000, 5000);
    app.insert_malformed_event("k", 1);
    app.insert_events("k", 2..=held_count);
    app.insert_events("j", [1]);
    let mut relay = app.spawn_leader();
    wait_for_held_rows(&mut app, held_count);
    app.wait_for_status(0, held_count as u64);
    assert_eq!(relay.signal_and_wait(Signal::TERM), 0);
    app.insert_events("k", [held_count + 1]);
    app.insert_events("j", [2]);
    app.run(&["run", "--drain"]).assert_held_keys(1);
    assert_eq!(app.audit_delivery([("j", 2)]), 0);

    app.sql.execute("UPDATE outbox SET headers = NULL WHERE headers IS NOT NULL");
    app.drain();
    assert_eq!(app.audit_delivery([("j", 2), ("k", held_count + 1)]), 0);
    assert_eq!(app.list_held_events().len(), 0);
}

fn repaired_event_is_published_automatically(mut app: App) {
    let _relay = app.spawn_leader();
    app.insert_malformed_event("k", 1);
    app.insert_events("k", [2]);
    app.wait_for_status(0, 2);
    let output = app
        .run_successfully(&["held", "show", app.list_held_events()[0]["id"].as_str().unwrap()])
        .assert_text("not a JSON object");
    let repair_sql = &output.stdout[output.stdout.find("UPDATE").unwrap()..];
    app.sql.execute(&repair_sql.replace("...", "headers = '{}'"));
    app.wait_for_status(0, 0);
    assert_eq!(app.audit_delivery([("k", 2)]), 0);
}

fn discard_unblocks_later_events_of_key(mut app: App) {
    for key in ["j", "k"] {
        app.insert_malformed_event(key, 0);
        app.insert_events(key, 1..=2);
    }
    app.run(&["run", "--drain"]).assert_held_keys(2);
    let get_first_held_id = |key: &str| {
        app.list_held_events().iter().find(|held| held["key"] == key).unwrap()["id"].as_str().unwrap().to_owned()
    };
    app.run_successfully(&["held", "discard", &get_first_held_id("j")]);
    app.run(&["held", "discard", "no-such-id"]).assert_error(1, "not_found");
    let _relay = app.spawn_leader();
    app.wait_for_status(0, 3);
    app.run_successfully(&["held", "retry", "--all"]).assert_text("trying again");
    app.run_successfully(&["held", "discard", &get_first_held_id("k")]);
    app.wait_for_status(0, 0);
    assert_eq!(app.audit_delivery([("j", 2), ("k", 2)]), 0);
}

fn restore_makes_held_events_pending_again(mut app: App) {
    app.insert_events("j", [1]);
    app.insert_malformed_event("k", 1);
    app.insert_events("k", 2..=700);
    app.insert_events("j", [2]);
    let mut relay = app.spawn_leader();
    wait_for_held_rows(&mut app, 700);
    app.wait_for_status(0, 700);
    app.run(&["held", "restore"]).assert_error(1, "relay_running");
    relay.signal_and_wait(Signal::TERM);
    app.run_successfully(&["held", "restore"]).assert_text("Restored 700 events");
    app.wait_for_status(700, 0);
    app.sql.execute("UPDATE outbox SET headers = NULL WHERE headers IS NOT NULL");
    app.drain();
    assert_eq!(app.audit_delivery([("j", 2), ("k", 700)]), 0);
}

fn restore_reinserts_pruned_rows(mut app: App) {
    app.insert_malformed_event("k", 1);
    app.insert_events("k", [2]);
    app.run(&["run", "--drain"]).assert_held_keys(1);
    let read_columns = |app: &mut App| {
        ["id", "event_id", "occurred_at", "payload"]
            .map(|column| app.sql.query_column(&format!("SELECT {column} FROM outbox ORDER BY outbox.id")))
    };
    let [ids, event_ids, times, payloads] = read_columns(&mut app);
    app.sql.execute("DELETE FROM outbox");
    app.run_successfully(&["held", "restore"]);
    let [new_ids, new_event_ids, new_times, new_payloads] = read_columns(&mut app);
    assert_eq!((ids, event_ids, payloads), (new_ids, new_event_ids, new_payloads));
    assert!(new_times[0].starts_with(&times[0]), "{times:?} {new_times:?}");
    app.sql.execute("UPDATE outbox SET headers = NULL");
    app.drain();
    assert_eq!(app.audit_delivery([("k", 2)]), 0);
}

fn clean_stop_causes_no_duplicates(app: App) {
    let writers = Writers::start(&app);
    for _ in 0..4 {
        let mut relay = app.spawn_leader();
        wait_for_more_records(&app);
        assert_eq!(relay.signal_and_wait(Signal::TERM), 0);
    }
    let committed = writers.finish();
    app.drain();
    assert_eq!(app.audit_delivery(committed), 0);
}

fn kills_under_concurrent_writers_lose_no_event(app: App) {
    audit_relay_kills_under_load(app, |app| {
        let relay = app.spawn_leader();
        wait_for_more_records(app);
        relay
    });
}

fn init_is_idempotent_and_printed_sql_is_equivalent(mut app: App) {
    app.insert_events("k", [1]);
    let output = app.run_successfully(&["init"]).assert_text("Nothing was missing");
    assert!(!output.stdout.contains("Note"), "{}", output.stdout);
    assert_eq!(app.get_status()["pending"], 1);

    app.sql.execute("DROP TABLE outbox; DROP TABLE outboxd_state; DROP TABLE outboxd_held");
    if app.database.engine == Engine::Postgres {
        for publication in app.sql.query_column("SELECT pubname FROM pg_publication") {
            app.sql.execute(&format!("DROP PUBLICATION {publication}"));
        }
    }
    let script = app.run_successfully(&["init", "--print"]).stdout;
    app.run(&["status"]).assert_error(1, "table_not_found");
    if app.database.engine == Engine::MySql {
        // As the mysql client, Flyway and Liquibase do. MySQL would otherwise store each trigger with its semicolon.
        for statement in script.split_inclusive(";\n").filter(|statement| !statement.trim().is_empty()) {
            app.sql.execute(statement);
        }
    } else {
        app.sql.execute(&script);
    }
    assert_eq!(app.run_successfully(&["init"]).stdout, output.stdout);
    app.sql.execute("DROP TABLE outboxd_held");
    app.run(&["run"]).assert_error(1, "state_table_not_found").assert_text("CREATE TABLE");
}

/// Waits until `outboxd_held` has at least `row_count` rows. Unlike a status query, it starts no process.
fn wait_for_held_rows(app: &mut App, row_count: usize) {
    wait_until("the events are held", || {
        app.sql.query_integer("SELECT count(*) FROM outboxd_held") >= row_count as i64
    });
}

fn wait_for_more_records(app: &App) {
    const MIN_NEW_RECORDS: usize = 150;
    let initial_count = Kafka::get_shared().count_messages(&app.topic);
    wait_until("more events arrive", || {
        Kafka::get_shared().count_messages(&app.topic) > initial_count + MIN_NEW_RECORDS
    });
}
