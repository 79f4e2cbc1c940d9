//! Pruning, replaying and finding, on every database and in both capture modes.

use outboxd_testkit::broker::Record;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::{MySql, Postgres};
use outboxd_testkit::wait_until;
use serde_json::json;

use super::{OLD_TIMESTAMP, count_rows, read_archive};
use crate::harness::{App, select_size, suite};

suite!(
    postgres_cursor: App::new(Engine::Postgres),
    postgres_flag: App::with_flag(Database::new(Engine::Postgres)),
    mysql: App::new(Engine::MySql),
    mariadb: App::new(Engine::MariaDb),
    sqlite: App::new(Engine::Sqlite),
    postgres_cursor_cdc: App::with_cdc(Postgres::get_shared_logical().create_database()),
    mysql_cdc: App::with_cdc(MySql::get_shared_with_gtids().create_database())
    => [prune_archives_and_deletes_only_old_settled_events, replay_republishes_settled_events_while_relay_runs]
);

fn prune_archives_and_deletes_only_old_settled_events(mut app: App) {
    let mut committed = app.insert_interleaved_events(10, 60);
    app.insert_malformed_event("held", 1);
    app.insert_events("held", [2]);
    app.insert_events("recent", [1]);
    app.run(&["run", "--drain"]).assert_held_keys(1);
    app.insert_events("pending", [1]);
    app.sql.execute(&format!("UPDATE outbox SET occurred_at = '{OLD_TIMESTAMP}' WHERE aggregate_id <> 'recent'"));
    let states = ["key3", "held", "pending"]
        .map(|key| app.run_successfully(&["find", key, "--json"]).parse_json()[0]["state"].take());
    assert_eq!(states, ["settled", "held", "pending"]);

    app.run_successfully(&["prune", "--older-than", "7d", "--dry-run"]).assert_text("Would delete 600 settled events");
    assert_eq!(count_rows(&mut app), 604);
    app.run_successfully(&["prune", "--older-than", "7d", "--archive", "archive"])
        .assert_text("Deleted 600 settled events");
    assert_eq!(
        app.sql.query_column("SELECT aggregate_id FROM outbox ORDER BY id"),
        ["held", "held", "recent", "pending"]
    );
    let lines = read_archive(&app);
    let records = app.read_records();
    let is_archived = |record: &&Record| {
        let line = lines.iter().find(|line| line["id"] == record.headers["id"]);
        line.is_some_and(|line| {
            line["payload"] == record.as_text() && line["aggregate_id"].as_str() == record.key.as_deref()
        })
    };
    assert_eq!((lines.len(), records.iter().filter(is_archived).count()), (600, 600));

    app.sql.execute("UPDATE outbox SET headers = NULL");
    let mut relay = app.spawn(&["run", "--retain", "0s"]);
    wait_until("the relay has pruned the rest", || count_rows(&mut app) == 0);
    app.insert_events("recent", [2]);
    app.wait_for_records(605);
    assert_eq!(relay.signal_and_wait(Signal::TERM), 0);
    committed.extend([("held", 2), ("recent", 2), ("pending", 1)].map(|(key, count)| (key.into(), count)));
    assert_eq!(app.audit_delivery(committed), 0);
}

fn replay_republishes_settled_events_while_relay_runs(mut app: App) {
    // A replay reads 2,048 events at a time, or a twentieth of `--rate`. Both sizes take several reads.
    let events_per_key = if app.database.engine == Engine::Sqlite { 500 } else { select_size(60, 500) };
    let event_count = 5 * events_per_key;
    let replay_arguments: &[&str] = if event_count > 2048 { &["replay"] } else { &["replay", "--rate", "2000"] };
    let mut committed = app.insert_interleaved_events(5, events_per_key);
    app.insert_malformed_event("held", 1);
    app.insert_events("held", [2]);
    app.insert_event_with_values("old", &[("occurred_at", OLD_TIMESTAMP), ("type", "Born")]);
    let mut relay = app.spawn_leader();
    app.wait_for_records(event_count + 1);
    app.wait_for_status(0, 2);
    let original_records = app.read_records();

    app.run_successfully(replay_arguments)
        .assert_record(json!({ "code": "replay_finished", "published_count": event_count + 1 }))
        .assert_code("replay_keeps_ids");
    let all_records = app.read_records();
    for key in ["key0", "key4", "old"] {
        let filter_by_key = |records: &[Record]| {
            Vec::from_iter(records.iter().filter(|record| record.key.as_deref() == Some(key)).cloned())
        };
        assert_eq!(
            filter_by_key(&all_records),
            [filter_by_key(&original_records), filter_by_key(&original_records)].concat()
        );
    }
    let count_selected = |arguments: &[&str]| {
        app.run_successfully(&[&["replay", "--dry-run", "--limit", "9999"], arguments].concat())
            .parse_json_lines()
            .len()
    };
    assert_eq!(
        count_selected(&["--key", "key1", "--key", "old", "--key", "KEY2", "--key", "held"]),
        events_per_key + 1
    );
    assert_eq!(
        [
            count_selected(&["--type", "Born"]),
            count_selected(&["--since", "1h"]),
            count_selected(&["--until", "2021-01-01"])
        ],
        [1, event_count, 1]
    );
    assert_eq!(
        [count_selected(&["--since", OLD_TIMESTAMP, "--until", "1d"]), count_selected(&["--until", OLD_TIMESTAMP])],
        [1, 0]
    );

    assert_eq!(relay.signal_and_wait(Signal::TERM), 0);
    assert_eq!(relay.list_records("lease_acquired").len(), 1);
    app.insert_events("pending", [1]);
    let output = app.run_successfully(&["replay", "--key", "pending"]);
    assert_eq!(output.assert_record(json!({ "code": "replay_prepared", "event_count": 0 })).stdout, "");
    app.run(&["run", "--drain"]).assert_held_keys(1).assert_published(1);
    committed.extend([("old".into(), 1), ("pending".into(), 1)]);
    assert_eq!(app.audit_delivery(committed), event_count + 1);
}
