//! The cursor table on PostgreSQL: its checkpoint, and transaction ids (xids) or row ids that are reused.

use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::host::capture_stdout;
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::{Kafka, PgBouncer, Postgres, Reply, Webhook};
use outboxd_testkit::wait_until;

use crate::harness::{
    App, BACKENDS_FROM_CLAUSE, audit_records, lock_freezable_kafka, select_size, stop_inside_backlog,
};

#[test]
fn published_rows_are_never_updated() {
    let mut app = App::new(Engine::Postgres);
    app.insert_events("k", 1..=10);
    app.drain();
    assert_eq!(app.sql.query_integer("SELECT count(*) FROM outbox WHERE xmin = xid(xid) AND xmax = 0"), 10);
}

#[test]
fn rows_read_per_event_stay_constant_while_old_snapshot_is_open() {
    const EVENTS_PER_WINDOW: usize = 25_000;
    // A relay that read all earlier rows again for each of 8 windows would read 4.5 rows per event.
    let window_count = select_size(8, 20);
    let mut app = App::new(Engine::Postgres);
    let mut old_transaction = app.database.connect();
    old_transaction.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()");
    let mut relay = app.spawn_leader();
    let topic = app.topic.clone();
    for window_number in 1..=window_count {
        app.insert_in_bulk(&format!(
            "INSERT INTO outbox (aggregate_type, aggregate_id, type) \
             SELECT '{topic}', n % 1000, 'Changed' FROM generate_series(1, {EVENTS_PER_WINDOW}) AS n"
        ));
        app.wait_for_records(window_number * EVENTS_PER_WINDOW);
    }
    relay.signal_and_wait(Signal::TERM);
    // A backend flushes its statistics when it exits.
    let backend_count_query = &format!("SELECT count(*) FROM {BACKENDS_FROM_CLAUSE}");
    wait_until("the relay's backends have ended", || app.sql.query_integer(backend_count_query) == 0);
    let read_row_count =
        app.sql.query_integer("SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'outbox'");
    let event_count = (window_count * EVENTS_PER_WINDOW) as i64;
    assert!(
        (event_count..2 * event_count).contains(&read_row_count),
        "{read_row_count} rows were read for {event_count} events"
    );
}

/// The webhook delays a response until the relay is stopping, so the stop is inside the window at any machine speed.
#[test]
fn clean_stop_inside_large_window_resumes_at_checkpoint() {
    const KEY_COUNT: usize = 20;
    const EVENTS_PER_KEY: usize = 500;
    const EVENT_COUNT: usize = KEY_COUNT * EVENTS_PER_KEY;
    const WINDOW_QUERY: &str = "SELECT checkpoint::json ->> 'reading' FROM outboxd_state";
    const SETTLED_COUNT_QUERY: &str = "SELECT count(*) FROM outbox, outboxd_state WHERE outbox.id <= checkpoint_row";
    let (mut app, webhook) = App::with_webhook(Database::new(Engine::Postgres), &[]);
    let committed = app.insert_interleaved_events(KEY_COUNT, EVENTS_PER_KEY);
    let mut window_snapshots = Vec::new();
    // Each relay publishes more than one batch.
    for stop_number in [110, 220, 330] {
        let gate = ResponseGate::install(&webhook, stop_number);
        let mut relay = app.spawn_leader();
        wait_until("a request is blocked", || gate.has_blocked_request.load(Ordering::SeqCst));
        relay.send_signal(Signal::TERM);
        relay.wait_for_code("stopping");
        gate.is_open.store(true, Ordering::SeqCst);
        assert_eq!(relay.wait(), 0);

        let published_count = webhook.count_messages(&app.topic);
        assert!((KEY_COUNT * stop_number..EVENT_COUNT).contains(&published_count), "{published_count}");
        assert_eq!(app.sql.query_integer(SETTLED_COUNT_QUERY), published_count as i64);
        assert_eq!(app.get_status()["pending"], EVENT_COUNT - published_count);
        window_snapshots.extend(app.sql.query_column(WINDOW_QUERY));
    }
    window_snapshots.dedup();
    assert!(
        window_snapshots.len() == 1 && window_snapshots[0] != "NULL",
        "the checkpoints are not all inside one window: {window_snapshots:?}"
    );
    app.drain();
    assert_eq!(audit_records(&webhook.read_records(&app.topic), committed), 0);
}

/// Unlike a webhook, Kafka has many events of one key in flight.
#[test]
fn clean_stops_with_pipelined_backlog_cause_no_duplicates() {
    const KEY_COUNT: usize = 20;
    const STOP_COUNT: usize = 3;
    // Each backlog exceeds the relay's 8,192 events in memory by more than three batches of 2,048.
    let backlog_size = KEY_COUNT * select_size(800, 1700);
    let mut kafka = lock_freezable_kafka();
    let mut app = App::from_database_and_broker(Database::new(Engine::Postgres), &*kafka);
    let topic = app.topic.clone();
    for stop_number in 1..=STOP_COUNT {
        let event_count = stop_number * backlog_size;
        let initial_count = kafka.count_messages(&topic);
        stop_inside_backlog(app.spawn_leader(), &mut *kafka, || {
            app.insert_in_bulk(&format!(
                "INSERT INTO outbox (aggregate_type, aggregate_id, type, payload) \
                 SELECT '{topic}', n % {KEY_COUNT}, 'Changed', n / {KEY_COUNT} + 1 \
                 FROM generate_series({event_count} - {backlog_size}, {event_count} - 1) AS n"
            ));
        });
        let published_count = kafka.count_messages(&topic);
        assert!(
            initial_count < published_count && published_count < event_count,
            "the relay started at event {initial_count} and stopped at event {published_count} of {event_count}"
        );
        assert_eq!(app.get_status()["pending"], event_count - published_count);
    }
    app.drain();
    let committed = (0..KEY_COUNT).map(|key| (key, STOP_COUNT * backlog_size / KEY_COUNT));
    assert_eq!(audit_records(&kafka.read_records(&topic), committed), 0);
}

#[test]
fn restore_on_server_with_lower_or_higher_xids_loses_no_event() {
    let high_xid_server = Postgres::start(&["fsync=off"]);
    let low_xid_server = Postgres::start(&[]);
    high_xid_server
        .create_database()
        .connect()
        .execute("DO $$ BEGIN FOR i IN 1..3000 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$");
    for (source_server, target_server) in [(&high_xid_server, &low_xid_server), (&low_xid_server, &high_xid_server)] {
        let mut app = App::from_database_and_broker(source_server.create_database(), Kafka::get_shared());
        let mut late_writer = app.database.connect();
        app.insert_events("k", 1..=600);
        app.drain();
        late_writer.execute(&format!("BEGIN; {}", app.build_insert_sql("late", [1])));
        app.insert_events("k", [601]);
        app.drain();
        late_writer.execute("COMMIT");
        app.insert_events("k", [602]);

        let mut app = dump_and_restore(app, target_server.create_database());
        app.insert_events("k", [603]);
        app.drain().assert_code("database_moved");
        app.insert_events("k", [604]);
        // This server now assigns the xids of the restored rows, which must not make those rows pending.
        app.sql.execute("DO $$ BEGIN FOR i IN 1..100 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$");
        let initial_count = Kafka::get_shared().count_messages(&app.topic);
        app.drain();
        assert_eq!(Kafka::get_shared().count_messages(&app.topic), initial_count + 1);
        let duplicate_count = app.audit_delivery([("k", 604), ("late", 1)]);
        assert!(duplicate_count <= 1, "{duplicate_count} duplicates; only the row above the low watermark may repeat");
    }
}

#[test]
fn xids_reused_after_crash_hide_no_event() {
    let settings = ["synchronous_commit=off", "wal_writer_delay=10000", "wal_writer_flush_after=1GB"];
    let mut postgres = Postgres::start(&settings);
    let pooler = PgBouncer::start(&postgres);
    let mut apps = [false, true].map(|is_pooled| {
        let app =
            App::from_database_and_broker(postgres.create_database(), Kafka::get_shared()).with_setting("lease", "2s");
        let url = if is_pooled { pooler.to_pooled_database(&app.database) } else { app.database.clone() }.get_url();
        app.with_setting("database", &url)
    });
    let [_direct_relay, mut pooled_relay] = apps.each_ref().map(App::spawn_leader);
    apps[0].sql.execute("CHECKPOINT");
    for app in &mut apps {
        app.sql.execute("DO $$ BEGIN FOR i IN 1..500 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$");
        app.insert_events("before", [1]);
        app.wait_for_records(1);
    }
    let next_xid_query = "SELECT pg_snapshot_xmax(pg_current_snapshot())";
    let xid_before_crash = apps[0].sql.query_integer(next_xid_query);
    // A client that sends nothing keeps its connection to the pooler, and so sees no error.
    pooled_relay.send_signal(Signal::STOP);
    let active_count_query = &format!("SELECT count(*) FROM {BACKENDS_FROM_CLAUSE} AND state <> 'idle'");
    wait_until("the relay's statements have ended", || apps[1].sql.query_integer(active_count_query) == 0);
    postgres.crash();
    postgres.restart();
    for app in &mut apps {
        app.sql = app.database.connect();
        app.insert_events("after", 1..=3);
    }
    assert!(apps[0].sql.query_integer(next_xid_query) < xid_before_crash, "the crash did not reset the next xid");
    let pooled_database = pooler.to_pooled_database(&apps[1].database);
    wait_until("the pooler has reconnected", || {
        pooled_database.try_connect().and_then(|mut session| session.try_execute("SELECT")).is_ok()
    });
    pooled_relay.send_signal(Signal::CONT);
    for app in &apps {
        app.wait_for_status(0, 0);
        app.audit_delivery([("before", 1), ("after", 3)]);
    }
}

#[test]
fn ids_reused_after_truncate_are_published() {
    let mut app = App::new(Engine::Postgres);
    let _relay = app.spawn_leader();
    app.insert_events("k", 1..=1000);
    app.wait_for_status(0, 0);
    app.sql.execute("TRUNCATE outbox RESTART IDENTITY");
    app.insert_events("k", 1001..=1003);
    app.wait_for_status(0, 0);
    assert_eq!(app.audit_delivery([("k", 1003)]), 0);
}

#[test]
fn publishing_held_event_does_not_delete_new_row_with_same_id() {
    let mut app = App::new(Engine::Postgres).with_setting("after_publish", "delete");
    app.insert_malformed_event("old", 1);
    app.run(&["run", "--drain"]).assert_held_keys(1);
    app.sql.execute("TRUNCATE outbox RESTART IDENTITY; UPDATE outboxd_held SET headers = NULL");
    app.insert_malformed_event("new", 1);
    app.run(&["run", "--drain"]).assert_held_keys(1);
    assert_eq!(app.audit_delivery([("old", 1)]), 0);
    assert_eq!(app.sql.query_column("SELECT aggregate_id FROM outbox"), ["new"]);
}

#[test]
fn sequence_below_max_id_is_reported_with_fix() {
    let mut app = App::new(Engine::Postgres);
    app.insert_events("k", 1..=3);
    app.sql.execute("ALTER TABLE outbox ALTER id RESTART");
    let refusal = app.run(&["run", "--drain"]).assert_error(1, "sequence_behind_rows").get_text();
    app.sql.execute(&refusal[refusal.find("SELECT setval").unwrap()..]);
    app.drain();
    assert_eq!(app.audit_delivery([("k", 3)]), 0);
}

/// Delays a webhook's responses until `is_open` is set.
#[derive(Default)]
struct ResponseGate {
    has_blocked_request: AtomicBool,
    is_open: AtomicBool,
}

impl ResponseGate {
    /// Makes `webhook` block each request whose payload is a number above `max_number`.
    fn install(webhook: &Webhook, max_number: usize) -> Arc<Self> {
        let gate = Arc::new(Self::default());
        let handler_gate = gate.clone();
        webhook.set_handler(move |request| {
            let number: usize = str::from_utf8(&request.body).unwrap().parse().unwrap();
            if number > max_number {
                handler_gate.has_blocked_request.store(true, Ordering::SeqCst);
                wait_until("the gate is open", || handler_gate.is_open.load(Ordering::SeqCst));
            }
            Reply::Normal
        });
        gate
    }
}

/// Copies the database of `app` to `target` with `pg_dump`, and connects `app` to the copy.
fn dump_and_restore(mut app: App, target: Database) -> App {
    let mut dump = Postgres::build_client_command("pg_dump", &app.database).stdout(Stdio::piped()).spawn().unwrap();
    capture_stdout(
        Postgres::build_client_command("psql", &target)
            .args(["-v", "ON_ERROR_STOP=1"])
            .stdin(dump.stdout.take().unwrap()),
    );
    assert!(dump.wait().unwrap().success());
    app.sql = target.connect();
    app.database = target.clone();
    app.with_setting("database", &target.get_url())
}
