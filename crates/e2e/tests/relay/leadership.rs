//! Leader election among several relays on one outbox.

use std::path::Path;
use std::sync::{Arc, Barrier};

use jiff::Timestamp;
use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::process::{Process, Signal};
use outboxd_testkit::servers::{Kafka, PgBouncer, Postgres, Reply, Webhook};
use outboxd_testkit::wait_until;

use crate::harness::{App, TAKE_LEASE_SQL, Writers, suite};

suite!(
    postgres_cursor: App::new(Engine::Postgres),
    postgres_flag: App::with_flag(Database::new(Engine::Postgres)),
    mysql: App::new(Engine::MySql),
    mariadb: App::new(Engine::MariaDb)
    => [
        suspended_and_resumed_leader_preserves_order_and_progress,
        leader_suspended_inside_transaction_is_replaced,
        relay_writes_nothing_after_losing_lease,
    ]
);

fn suspended_and_resumed_leader_preserves_order_and_progress(app: App) {
    let app = app.with_setting("lease", "2s");
    let mut leader = app.spawn_leader();
    let mut standby = app.spawn_standby();
    let writers = Writers::start(&app);
    app.wait_for_records(100);
    leader.send_signal(Signal::STOP);
    // Both signals arrive under load. Writing while the lease expires would only enlarge the backlog.
    writers.pause();
    standby.wait_for_code("lease_acquired");
    writers.resume();
    app.wait_for_records(Kafka::get_shared().count_messages(&app.topic) + 100);
    leader.send_signal(Signal::CONT);
    leader.wait_for_code("standing_by");
    let committed = writers.finish();
    app.wait_for_status(0, 0);

    let delivered_count = app.read_records().len();
    assert_eq!([leader.signal_and_wait(Signal::TERM), standby.signal_and_wait(Signal::TERM)], [0, 0]);
    app.drain();
    app.audit_delivery(committed);
    assert_eq!(app.read_records().len(), delivered_count);
}

fn leader_suspended_inside_transaction_is_replaced(app: App) {
    let mut app = app.with_setting("lease", "2s");
    let mut leader = app.spawn_leader();
    let mut blocker = app.database.connect();
    // Holding an event takes a transaction in every mode, and this lock blocks it before its commit.
    let (lock_sql, unlock_sql, blocked_from_clause) = match app.database.engine {
        Engine::Postgres => (
            "BEGIN; LOCK outboxd_held IN SHARE MODE",
            "COMMIT",
            "pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'",
        ),
        _ => (
            "LOCK TABLES outboxd_held READ",
            "UNLOCK TABLES",
            "information_schema.processlist WHERE db = database() AND state LIKE '%metadata lock'",
        ),
    };
    blocker.execute(lock_sql);
    app.insert_malformed_event("k", 1);
    wait_until("the relay is in its transaction", || {
        app.sql.query_integer(&format!("SELECT count(*) FROM {blocked_from_clause}")) == 1
    });
    leader.send_signal(Signal::STOP);
    blocker.execute(unlock_sql);

    let _successor = app.spawn_leader();
    app.insert_events("k", [2]);
    app.wait_for_status(0, 2);
    leader.send_signal(Signal::CONT);
    leader.wait_for_code("standing_by");
    app.sql.execute("UPDATE outbox SET headers = NULL");
    app.wait_for_status(0, 0);
    assert_eq!(app.audit_delivery([("k", 2)]), 0);
}

fn relay_writes_nothing_after_losing_lease(app: App) {
    let webhook = Webhook::start();
    let mut app = app.with_broker(&webhook).with_setting("lease", "60s");
    let barrier = Arc::new(Barrier::new(2));
    let handler_barrier = barrier.clone();
    webhook.set_handler(move |_| {
        // The first wait reports that the event is in flight. The second delays the response.
        handler_barrier.wait();
        handler_barrier.wait();
        Reply::Normal
    });
    let mut relay = app.spawn_leader();
    app.insert_events("k", [1]);
    barrier.wait();
    // A relay that is stopping starts no read, so only its settlement can detect the lost lease.
    relay.send_signal(Signal::TERM);
    relay.wait_for_code("stopping");
    app.sql.execute(TAKE_LEASE_SQL);
    barrier.wait();
    // A lost lease is not a failure, because the next leader publishes the event again.
    assert_eq!(relay.wait(), 0, "{}", relay.read_log());
    assert_eq!(webhook.count_messages(&app.topic), 1);
    assert_eq!(app.get_status()["pending"], 1);
    assert_eq!(app.sql.query_integer("SELECT token FROM outboxd_state"), 1);
}

/// A takeover must never precede the lease's expiry. Other load on the machine can delay one, so only the fastest of
/// several has to meet the upper bound.
#[test]
fn standby_takes_over_when_lease_of_killed_leader_expires() {
    const DEFAULT_LEASE_MICROS: i64 = 6_000_000;
    /// The standby's poll interval of 0.2 s, plus time to repeat its start-up checks.
    const MAX_DELAY_MICROS: i64 = 1_000_000;
    const MAX_ATTEMPTS: usize = 5;
    let mut app = App::new(Engine::Sqlite);
    // A renewal overwrites `lease_until`, so a trigger records its values at each change of leader.
    app.sql.execute(
        "CREATE TABLE takeovers (old_expiry integer, new_expiry integer, acquired_at integer); \
         CREATE TRIGGER record_takeover AFTER UPDATE ON outboxd_state WHEN NEW.token <> OLD.token BEGIN \
         INSERT INTO takeovers \
         VALUES (OLD.lease_until, NEW.lease_until, CAST(unixepoch('subsec') * 1000000 AS integer)); END",
    );
    let mut leader = app.spawn_leader();
    let mut delays_micros = Vec::new();
    for _ in 0..MAX_ATTEMPTS {
        let mut standby = app.spawn_standby();
        // While the standby is suspended, it cannot overwrite the killed leader's heartbeat file.
        standby.send_signal(Signal::STOP);
        leader.signal_and_wait(Signal::KILL);
        let killed_at = Timestamp::now().as_microsecond();
        let heartbeat_expiry = read_heartbeat_expiry(&app.database);
        standby.send_signal(Signal::CONT);
        standby.wait_for_code("lease_acquired");

        let [old_expiry, new_expiry, acquired_at] = ["old_expiry", "new_expiry", "acquired_at"].map(|column| {
            app.sql.query_integer(&format!("SELECT {column} FROM takeovers ORDER BY rowid DESC LIMIT 1"))
        });
        assert_eq!(new_expiry - acquired_at, DEFAULT_LEASE_MICROS);
        let expiry = old_expiry.max(heartbeat_expiry.unwrap_or(0));
        assert!(expiry <= killed_at + DEFAULT_LEASE_MICROS, "killed at {killed_at}, but the lease expires at {expiry}");
        let delay_micros = acquired_at - expiry;
        assert!(delay_micros >= 0, "the standby took the lease {} µs before its expiry", -delay_micros);
        if delay_micros <= MAX_DELAY_MICROS {
            return;
        }
        delays_micros.push(delay_micros);
        leader = standby;
    }
    panic!("every takeover came more than {MAX_DELAY_MICROS} µs after the lease's expiry: {delays_micros:?}");
}

/// Returns the modification time of the heartbeat file of a SQLite `database`, in microseconds since 1970. An idle
/// leader stores its lease's expiry there instead of in `lease_until`.
fn read_heartbeat_expiry(database: &Database) -> Option<i64> {
    let database_path = Path::new(&database.name);
    let prefix = format!("{}-outboxd-", database_path.file_name().unwrap().to_str().unwrap());
    let mut entries = database_path.parent().unwrap().read_dir().unwrap().map(Result::unwrap);
    let heartbeat_file = entries.find(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))?;
    let modified_at = heartbeat_file.metadata().unwrap().modified().unwrap();
    Some(Timestamp::try_from(modified_at).unwrap().as_microsecond())
}

#[test]
fn clean_stop_releases_lease_before_expiry() {
    let app = App::new(Engine::MySql).with_setting("lease", "10m");
    let mut leader = app.spawn_leader();
    let standby = app.spawn_standby();
    assert_eq!(leader.signal_and_wait(Signal::INT), 0);
    standby.wait_for_code("lease_acquired");
}

#[test]
fn standby_drain_ends_when_leader_has_published_backlog() {
    let mut app = App::new(Engine::Postgres);
    let _leader = app.spawn_leader();
    let committed = app.insert_interleaved_events(10, 500);
    app.drain().assert_code("standing_by");
    assert_eq!(app.audit_delivery(committed), 0);
}

#[test]
fn relays_behind_transaction_pooler_have_one_leader() {
    let pooler = PgBouncer::start(Postgres::get_shared());
    for app in [App::new(Engine::Postgres), App::with_flag(Database::new(Engine::Postgres))] {
        let url = pooler.to_pooled_database(&app.database).get_url();
        let app = app.with_setting("database", &url);
        let mut relays = [(); 2].map(|()| app.spawn(&["run"]));
        let writers = Writers::start(&app);
        app.wait_for_records(300);
        let has_acquired_lease = |relay: &Process| !relay.list_records("lease_acquired").is_empty();
        relays.sort_by_key(has_acquired_lease);
        assert_eq!(relays.each_ref().map(has_acquired_lease), [false, true]);
        assert_eq!(relays[1].signal_and_wait(Signal::TERM), 0);
        relays[0].wait_for_code("lease_acquired");
        let committed = writers.finish();
        app.wait_for_status(0, 0);
        assert_eq!(app.audit_delivery(committed), 0);
    }
}
