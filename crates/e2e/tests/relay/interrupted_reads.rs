//! Reads on PostgreSQL that are interrupted by the byte limit, a lock, or the loss of the lease.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::Engine;
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::{Kafka, PgBouncer, Postgres};
use outboxd_testkit::wait_until;

use crate::harness::{App, BACKENDS_FROM_CLAUSE, TAKE_LEASE_SQL, select_size};

#[test]
fn large_rows_among_small_ones_arrive_in_order() {
    let mut app = App::new(Engine::Postgres);
    let topic = app.topic.clone();
    app.insert_in_bulk(&format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, type, payload) \
         SELECT '{topic}', 'k', 'Changed', n || repeat(' ', CASE WHEN n % 6000 > 5980 THEN 600000 ELSE 0 END) \
         FROM generate_series(1, 13000) AS n"
    ));
    app.drain();
    assert_eq!(app.audit_delivery([("k", 13_000)]), 0);
}

#[test]
fn lease_loss_stops_read_of_large_window() {
    let mut app = App::new(Engine::Postgres).with_setting("lease", "60s");
    let mut blocker = app.database.connect();
    // The window exceeds the 16,384 unsettled events and the 8,192 events in memory at which a relay stops reading.
    let event_count = select_size(75_000, 150_000);
    let topic = app.topic.clone();
    app.insert_in_bulk(&format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, type) \
         SELECT '{topic}', n % 100, 'Changed' FROM generate_series(1, {event_count}) AS n"
    ));
    let relay = app.spawn_leader();
    app.wait_for_records(1);
    // The lock blocks settlements, so that only a read can detect the lost lease.
    blocker.execute(&format!(
        "BEGIN; LOCK outboxd_state; {TAKE_LEASE_SQL}; COMMIT AND CHAIN; LOCK outboxd_state IN SHARE MODE"
    ));
    relay.wait_for_code("lease_lost");
    assert!(Kafka::get_shared().count_messages(&app.topic) < event_count);
}

#[test]
fn lease_loss_cancels_read_blocked_by_lock() {
    let server = Postgres::start_secure("server", "", &[]);
    let pooler = PgBouncer::start(&server);
    for (is_pooled, ssl_mode) in [(false, "disable"), (false, "require"), (true, "disable")] {
        let mut app = App::from_database_and_broker(server.create_database(), Kafka::get_shared());
        let url = if is_pooled { pooler.to_pooled_database(&app.database) } else { app.database.clone() }.get_url();
        app = app.with_setting("database", &format!("{}?sslmode={ssl_mode}", url.replace("127.0.0.1", "localhost")));
        let relay = app.spawn_leader();
        let mut blocker = app.database.connect();
        blocker.execute("BEGIN; LOCK outbox");
        let blocked_reads_query =
            format!("SELECT pid || ' ' || query_start FROM {BACKENDS_FROM_CLAUSE} AND wait_event = 'relation'");
        wait_until("a read waits for the lock", || app.sql.query_column(&blocked_reads_query).len() == 1);
        let blocked_read = app.sql.query_column(&blocked_reads_query).remove(0);
        app.sql.execute(TAKE_LEASE_SQL);
        relay.wait_for_code("lease_lost");
        wait_until("the blocked read has ended", || {
            !app.sql.query_column(&blocked_reads_query).contains(&blocked_read)
        });
    }
}

#[test]
fn stop_during_lock_wait_leaves_no_blocked_backend() {
    let mut app = App::new(Engine::Postgres);
    let mut blocker = app.database.connect();
    blocker.execute("BEGIN; LOCK outboxd_state");
    let blocked_count_query = format!("SELECT count(*) FROM {BACKENDS_FROM_CLAUSE} AND wait_event = 'relation'");
    let mut relay = app.spawn(&["run"]);
    wait_until("the relay waits for the lock", || app.sql.query_integer(&blocked_count_query) == 1);
    assert_eq!(relay.signal_and_wait(Signal::TERM), 0);
    wait_until("the relay's backend has stopped waiting", || app.sql.query_integer(&blocked_count_query) == 0);
}
