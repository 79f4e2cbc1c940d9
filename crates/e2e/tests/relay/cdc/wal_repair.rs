//! A slot or a publication that is lost or damaged, and the first start.

use outboxd_testkit::process::Signal;
use outboxd_testkit::wait_until;

use super::*;
use crate::harness::{App, Writers, suite};

suite!(
    cursor: App::with_cdc,
    flag: App::with_cdc_and_flag
    => [
        damaged_slot_or_publication_is_recreated,
        publication_change_while_running_loses_no_event,
        first_start_leaves_no_gap_between_backlog_and_stream,
    ]
);

fn damaged_slot_or_publication_is_recreated(create_app: fn(Database) -> App) {
    let server = start_private_postgres(&[]);
    let mut app = create_app(server.create_database());
    for (number, damage) in (1..).zip(DAMAGE_CASES) {
        let expected_error = insert_event_with_damage(&mut app, damage, number);
        assert!(app.get_status()["log"]["problem"].as_str().is_some_and(|problem| problem.contains(expected_error)));
        app.drain().assert_code("catching_up_from_table").assert_text(expected_error).assert_code("following_log");
        assert_eq!(app.audit_delivery([("k", number)]), 0);
    }
    app.insert_and_delete("logged", [1]);
    app.drain();
    app.audit_delivery([("k", DAMAGE_CASES.len()), ("logged", 1)]);
}

#[test]
fn damaged_slot_or_publication_stops_the_relay_on_a_log_only_table() {
    let server = start_private_postgres(&[]);
    let mut app = App::with_log_only(server.create_database());
    app.drain();
    for (number, damage) in (1..).zip(DAMAGE_CASES) {
        let expected_error = insert_event_with_damage(&mut app, damage, number);
        app.run_successfully(&["init"]);
        let output = app.run(&["run", "--force", "--start", "now"]).assert_exit_code(1);
        assert!(output.has_code("log_position_lost") || output.has_code("publication_changed"), "{}", output.stderr);
        assert_eq!(
            app.read_records().iter().filter(|record| record.as_text() == number.to_string()).count(),
            0,
            "{expected_error}"
        );
        app.run_successfully(&["run", "--drain", "--start-over"]);
        app.audit_delivery([("k", number)]);
    }
}

fn publication_change_while_running_loses_no_event(create_app: fn(Database) -> App) {
    let server = start_private_postgres(&[]);
    let mut app = create_app(server.create_database());
    let relay = app.spawn_cdc_leader();
    let publication = app.sql.query_column("SELECT pubname FROM pg_publication").remove(0);
    app.sql.execute(&format!(
        "BEGIN; ALTER PUBLICATION {publication} DROP TABLE outbox; COMMIT; BEGIN; {}; COMMIT; \
         BEGIN; ALTER PUBLICATION {publication} ADD TABLE outbox; COMMIT; {}",
        app.build_insert_sql("k", [1]),
        app.build_insert_sql("k", [2])
    ));
    relay.wait_for_log("has been changed");
    app.wait_for_status(0, 0);
    app.audit_delivery([("k", 2)]);
}

fn first_start_leaves_no_gap_between_backlog_and_stream(create_app: fn(Database) -> App) {
    let server = start_private_postgres(&[]);
    let mut app = create_app(server.create_database()).with_setting("lease", "2s");
    app.run_successfully(&["run", "--drain", "--capture", "poll"]).assert_code("slot_dropped");
    app.insert_in_bulk(&app.build_insert_sql("backlog", 1..=30_000));
    let writers = Writers::start(&app);
    let mut open_session = app.database.connect();
    open_session.execute(&format!("BEGIN; {}", app.build_insert_sql("open", [1])));
    let mut relay = app.spawn_leader();
    app.wait_for_records(1);
    relay.signal_and_wait(Signal::KILL);

    let relay = app.spawn_leader();
    app.wait_for_records(30_500);
    assert!(relay.list_records("following_log").is_empty());
    open_session.execute("COMMIT");
    relay.wait_for_code("following_log");
    let mut committed = writers.finish();
    app.wait_for_status(0, 0);
    committed.extend([("backlog".into(), 30_000), ("open".into(), 1)]);
    app.audit_delivery(committed);
}

/// The statements to run before an event is inserted, those to run after it, and the error text that outboxd reports.
type Damage = (&'static [&'static str], &'static [&'static str], &'static str);

const DROP_SLOT: &str = "SELECT pg_drop_replication_slot('{slot}')";
const DAMAGE_CASES: [Damage; 6] = [
    (&[], &[DROP_SLOT], "no longer exists"),
    (&[DROP_SLOT], &["SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')"], "recreated"),
    (
        &["DROP PUBLICATION {publication}"],
        &["CREATE PUBLICATION {publication} FOR TABLE outbox WITH (publish_via_partition_root = true)"],
        "has been changed",
    ),
    (&["ALTER PUBLICATION {publication} DROP TABLE outbox"], &[], "has been changed"),
    (
        &["ALTER PUBLICATION {publication} SET (publish = 'truncate')"],
        &["ALTER PUBLICATION {publication} SET (publish = 'insert')"],
        "has been changed",
    ),
    (&["ALTER SYSTEM SET max_slot_wal_keep_size = 1", "SELECT pg_reload_conf()"], &[], "invalidated"),
];

/// Inserts event `number` between the statements of a [`Damage`], and returns the expected error text.
fn insert_event_with_damage(
    app: &mut App,
    (statements_before, statements_after, expected_error): Damage,
    number: usize,
) -> &'static str {
    wait_until("the slot is free", || {
        app.sql.query_integer("SELECT count(*) FROM pg_replication_slots WHERE active") == 0
    });
    let slot = app.sql.query_column("SELECT slot_name FROM pg_replication_slots").remove(0);
    let publication = app.sql.query_column("SELECT pubname FROM pg_publication").remove(0);
    let insert = app.build_insert_sql("k", [number]);
    for statement in statements_before.iter().chain([&insert.as_str()]).chain(statements_after) {
        app.sql.execute(&statement.replace("{slot}", &slot).replace("{publication}", &publication));
    }
    if expected_error == "invalidated" {
        wait_until("the slot is lost", || {
            app.sql.execute("SELECT pg_logical_emit_message(true, 'x', 'x'), pg_switch_wal()");
            app.sql.execute("CHECKPOINT");
            app.sql.query_column("SELECT wal_status FROM pg_replication_slots") == ["lost"]
        });
        app.sql.execute("ALTER SYSTEM RESET max_slot_wal_keep_size");
        app.sql.execute("SELECT pg_reload_conf()");
    }
    expected_error
}
