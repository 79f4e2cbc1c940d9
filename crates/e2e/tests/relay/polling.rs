//! Polling with concurrent transactions, locked rows and lost connections.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::{Kafka, Webhook};
use outboxd_testkit::wait_until;
use serde_json::json;

use crate::harness::{App, BACKENDS_FROM_CLAUSE, audit_records, lock_freezable_kafka, select_size, suite};

suite!(
    postgres_cursor: App::new(Engine::Postgres),
    postgres_flag: App::with_flag(Database::new(Engine::Postgres)),
    mysql: App::new(Engine::MySql),
    mariadb: App::new(Engine::MariaDb)
    => [
        commit_after_lease_expiry_is_published,
        order_follows_key_lock_and_not_transaction_id,
        open_transaction_delays_no_event_and_appears_in_status,
        uncommitted_row_neither_blocks_nor_is_settled,
        relay_reconnects_after_connection_loss,
    ]
);

// InnoDB lets an UPDATE skip an uncommitted row, but makes a DELETE wait for it.
suite!(
    mysql_delete: App::new(Engine::MySql).with_setting("after_publish", "delete"),
    mariadb_delete: App::new(Engine::MariaDb).with_setting("after_publish", "delete")
    => [uncommitted_row_neither_blocks_nor_is_settled]
);

suite!(
    postgres_marks: App::with_flag(Database::new(Engine::Postgres)),
    mysql_marks: App::new(Engine::MySql),
    mariadb_deletes: App::new(Engine::MariaDb).with_setting("after_publish", "delete")
    => [locked_row_delays_only_its_own_mark]
);

fn locked_row_delays_only_its_own_mark(mut app: App) {
    app.insert_events("k", 1..=2000);
    let mut blocker = app.database.connect();
    blocker.execute("BEGIN; SELECT 1 FROM outbox WHERE id = 5 FOR UPDATE");
    let relay = app.spawn_leader();
    relay.wait_for_record(json!({ "code": "row_update_deferred", "row_id": "5" }));
    app.insert_events("k", [2001]);
    app.wait_for_records(2001);
    app.wait_for_status(1, 0);
    blocker.execute("COMMIT");
    app.wait_for_status(0, 0);
    assert_eq!(app.audit_delivery([("k", 2001)]), 0);
}

#[test]
fn row_that_cannot_be_marked_is_reported_and_fails_drain() {
    let mut app = App::with_flag(Database::new(Engine::Postgres)).with_setting("drain_timeout", "3s");
    app.insert_events("k", 1..=100);
    app.sql.execute("ALTER TABLE outbox ADD CONSTRAINT not_fifty CHECK (id <> 50) NOT VALID");
    app.run(&["run", "--drain"])
        .assert_error(1, "drain_timeout")
        .assert_record(json!({ "code": "row_update_deferred", "row_id": "50" }))
        .assert_text("not_fifty");
    assert_eq!(app.audit_delivery([("k", 100)]), 0);
    assert_eq!(app.sql.query_column("SELECT id FROM outbox WHERE NOT published"), ["50"]);
}

#[test]
fn row_above_packet_limit_is_held_intact_and_blocks_no_other_key() {
    let mut app = App::new(Engine::MariaDb).with_setting("after_publish", "delete");
    app.sql.execute("ALTER TABLE outbox MODIFY payload longtext CHARACTER SET latin1");
    app.sql.execute(&app.build_insert_sql("large", [0]).replace("'0'", "repeat(_latin1 x'e9', 9000000)"));
    app.insert_events("k", [1]);
    app.run(&["run", "--drain"]).assert_held_keys(1).assert_text("too large");
    assert_eq!(app.audit_delivery([("k", 1)]), 0);
    assert_eq!(
        app.sql.query_column("SELECT concat(length(payload), hex(left(payload, 2))) FROM outboxd_held"),
        ["18000000C3A9"]
    );
}

fn commit_after_lease_expiry_is_published(app: App) {
    let mut app = app.with_setting("lease", "2s");
    let mut slow_writer = app.database.connect();
    slow_writer.execute(&format!("BEGIN; {}", app.build_insert_sql("slow", [1])));
    let mut leader = app.spawn_leader();
    app.insert_events("quick", [1]);
    app.wait_for_status(0, 0);
    leader.signal_and_wait(Signal::KILL);
    let _successor = app.spawn_leader();
    app.insert_events("quick", [2]);
    app.wait_for_status(0, 0);
    slow_writer.execute("COMMIT");
    app.wait_for_status(0, 0);
    assert_eq!(app.audit_delivery([("slow", 1), ("quick", 2)]), 0);
}

fn order_follows_key_lock_and_not_transaction_id(mut app: App) {
    app.sql.execute("CREATE TABLE unrelated (n integer)");
    let mut early_writer = app.database.connect();
    let mut intervening_writer = app.database.connect();
    app.drain();
    for (key, has_intervening_transaction) in [("j", false), ("k", true)] {
        early_writer.execute("BEGIN; INSERT INTO unrelated VALUES (1)");
        if has_intervening_transaction {
            intervening_writer.execute("BEGIN; INSERT INTO unrelated VALUES (2)");
        }
        app.insert_events(key, [1]);
        early_writer.execute(&format!("{}; COMMIT", app.build_insert_sql(key, [2])));
        app.drain();
    }
    assert_eq!(app.audit_delivery([("j", 2), ("k", 2)]), 0);
}

fn open_transaction_delays_no_event_and_appears_in_status(mut app: App) {
    let (begin_sql, session_id_query) = match app.database.engine {
        Engine::Postgres => ("BEGIN ISOLATION LEVEL REPEATABLE READ", "SELECT pg_backend_pid()"),
        _ => ("START TRANSACTION WITH CONSISTENT SNAPSHOT", "SELECT connection_id()"),
    };
    app.sql.execute("CREATE TABLE unrelated (n integer)");
    let mut old_transaction = app.database.connect();
    old_transaction.execute(&format!("{begin_sql}; INSERT INTO unrelated SELECT count(*) FROM unrelated"));
    let _relay = app.spawn_leader();
    // The backlog exceeds a batch of 2,048 events.
    let events_per_key = select_size(30, 100);
    let committed = app.insert_interleaved_events(100, events_per_key);
    app.wait_for_records(100 * events_per_key);
    app.wait_for_status(0, 0);
    assert_eq!(app.audit_delivery(committed), 0);
    let session_id = old_transaction.query_integer(session_id_query);
    wait_until("status names the transaction", || app.get_status()["oldest_transaction"]["session"] == session_id);
}

fn uncommitted_row_neither_blocks_nor_is_settled(mut app: App) {
    let mut first_writer = app.database.connect();
    let mut middle_writer = app.database.connect();
    let mut last_writer = app.database.connect();
    first_writer.execute(&format!("BEGIN; {}", app.build_insert_sql("first", [1])));
    app.insert_events("k", 1..=1500);
    middle_writer.execute(&format!("BEGIN; {}", app.build_insert_sql("middle", [1])));
    app.insert_events("k", 1501..=3000);
    last_writer.execute(&format!("BEGIN; {}", app.build_insert_sql("last", [1])));
    app.drain();
    for writer in [&mut first_writer, &mut middle_writer, &mut last_writer] {
        writer.execute("COMMIT");
    }
    assert_eq!(app.get_status()["pending"], 3);
    app.drain();
    assert_eq!(app.audit_delivery([("k", 3000), ("first", 1), ("middle", 1), ("last", 1)]), 0);
}

fn relay_reconnects_after_connection_loss(mut app: App) {
    let relay = app.spawn_leader();
    app.insert_events("k", [1]);
    app.wait_for_status(0, 0);
    if app.database.engine == Engine::Postgres {
        app.sql.execute(&format!("SELECT pg_terminate_backend(pid) FROM {BACKENDS_FROM_CLAUSE}"));
    } else {
        let other_connections_query =
            "SELECT id FROM information_schema.processlist WHERE db = database() AND id <> connection_id()";
        for id in app.sql.query_column(other_connections_query) {
            // The connection may have closed since the query.
            let _ = app.sql.try_execute(&format!("KILL {id}"));
        }
    }
    app.insert_events("k", [2]);
    relay.wait_for_code("waiting_for_database");
    app.wait_for_status(0, 0);
    app.audit_delivery([("k", 2)]);
}

#[test]
fn suspended_broker_blocks_no_writer_and_only_confirmed_rows_are_marked() {
    let mut webhook = Webhook::start();
    let mut kafka = lock_freezable_kafka();
    let cases: [(Engine, &mut dyn Broker); 2] = [(Engine::MySql, &mut webhook), (Engine::Postgres, &mut *kafka)];
    for (engine, broker) in cases {
        let app = App::new_unconfigured(Database::new(engine)).with_broker(broker);
        let mut app = app.with_setting("after_publish", "mark").initialize();
        let mut relay = app.spawn_leader();
        let mut late_writer = app.database.connect();
        broker.set_frozen(true);
        late_writer.execute(&format!("BEGIN; {}", app.build_insert_sql("late", [1])));
        app.insert_events("k", [1]);
        relay.wait_for_code("waiting_for_broker");
        // The relay now reads nothing more, and settles only what is in flight.
        relay.send_signal(Signal::TERM);
        relay.wait_for_code("stopping");
        late_writer.execute("COMMIT");

        // Any lock of the relay's on the rows, or the gaps between them, would make these fail.
        app.sql.execute(if engine == Engine::MySql {
            "SET innodb_lock_wait_timeout = 1"
        } else {
            "SET lock_timeout = 1000"
        });
        app.sql.execute("SELECT id FROM outbox FOR UPDATE NOWAIT");
        app.insert_events("k", 2..=100);
        broker.set_frozen(false);
        assert_eq!(relay.wait(), 0);
        assert_eq!(app.sql.query_column("SELECT id FROM outbox WHERE published"), ["2"]);
        app.drain();
        assert_eq!(audit_records(&broker.read_records(&app.topic), [("late", 1), ("k", 100)]), 0);
    }
}

#[test]
fn drain_ends_under_continuous_inserts() {
    let mut app =
        App::new_unconfigured(Database::new(Engine::Sqlite)).with_setting("broker", "file:events.jsonl").initialize();
    app.insert_interleaved_events(10, 7000);
    app.sql.execute(
        "CREATE TRIGGER refill AFTER UPDATE ON outbox BEGIN \
         INSERT INTO outbox (aggregate_type, type) VALUES ('more', 'More'); END",
    );
    app.drain();
    assert_eq!(app.sql.query_integer("SELECT count(*) FROM outbox WHERE id <= 70000 AND NOT published"), 0);
}

#[test]
fn sqlite_rows_with_reused_ids_arrive_in_order() {
    let mut app = App::new_unconfigured(Database::new(Engine::Sqlite))
        .with_broker(Kafka::get_shared())
        .with_setting("after_publish", "delete");
    app.sql.execute("CREATE TABLE outbox (id integer PRIMARY KEY, aggregate_type, aggregate_id, type, payload)");
    let mut app = app.initialize();
    // The commit that empties the table also refills it with one more row than before, reusing the old ids.
    app.sql.execute(
        "CREATE TABLE numbers AS WITH RECURSIVE up (n) AS (SELECT 1 UNION SELECT n + 1 FROM up LIMIT 820) \
         SELECT n FROM up; \
         CREATE TRIGGER refill AFTER DELETE ON outbox WHEN NOT EXISTS (SELECT 1 FROM outbox) BEGIN \
         INSERT INTO outbox (aggregate_type, aggregate_id, type, payload) SELECT old.aggregate_type, 'k', 'Changed', n \
         FROM numbers WHERE n - old.payload BETWEEN 1 AND old.id + 1 ORDER BY n; END",
    );
    app.insert_events("k", [1]);
    let _relay = app.spawn_leader();
    wait_until("the table stays empty", || app.sql.query_integer("SELECT count(*) FROM outbox") == 0);
    assert_eq!(app.audit_delivery([("k", 820)]), 0);
}
