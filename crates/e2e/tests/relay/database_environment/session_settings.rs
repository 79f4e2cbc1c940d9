//! Server defaults that the relay's sessions must not inherit.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::servers::{MySql, PgBouncer, Postgres, Webhook};
use outboxd_testkit::wait_until;

use super::take_payloads;
use crate::harness::App;

/// The key is the text form of a time, which depends on the session's time zone and date style.
const CREATE_OUTBOX: &str = "CREATE TABLE outbox (id bigserial PRIMARY KEY, aggregate_id timestamptz, type text, \
                             payload text, published boolean NOT NULL DEFAULT false)";
const INSERT_EVENT: &str = "INSERT INTO outbox (aggregate_id, type, payload) VALUES ('2027-01-02 03:04:05Z', 'T', '1')";
const EXPECTED_KEY: &str = "2027-01-02 03:04:05+00";

fn create_time_keyed_app(server: &Postgres, webhook: &Webhook) -> App {
    let mut app = App::new_unconfigured(server.create_database())
        .with_setting("broker", &webhook.get_url())
        .with_setting("topic", "t");
    app.sql.execute(CREATE_OUTBOX);
    webhook.declare_topic("t");
    app
}

fn publish_and_get_key(app: &mut App, webhook: &Webhook) -> String {
    app.sql.execute(INSERT_EVENT);
    webhook.wait_for_message_count("t", 1);
    webhook.read_records("t").remove(0).key.unwrap()
}

#[test]
fn postgres_defaults_are_overridden_and_do_not_leak_through_a_pooler() {
    let server = Postgres::start(&["fsync=off"]);
    let pooler = PgBouncer::start(&server);
    let defaults = [
        ("default_transaction_isolation", "serializable"),
        ("default_transaction_read_only", "on"),
        ("TimeZone", "Asia/Seoul"),
        ("DateStyle", "German, DMY"),
        ("quote_all_identifiers", "on"),
    ];
    for is_pooled in [false, true] {
        let webhook = Webhook::start();
        let mut app = create_time_keyed_app(&server, &webhook);
        for (name, value) in defaults {
            app.sql.execute(&format!("ALTER DATABASE {} SET {name} = '{value}'", app.database.name));
        }
        let target_database = if is_pooled { pooler.to_pooled_database(&app.database) } else { app.database.clone() };
        let mut app = app.with_setting("database", &target_database.get_url()).initialize();
        // The server keeps a serializable reader's predicate locks while a transaction that overlaps it is open.
        let mut overlapping_session = app.database.connect();
        overlapping_session.execute("BEGIN READ WRITE; SELECT 1");

        let _relay = app.spawn_leader();
        assert_eq!(publish_and_get_key(&mut app, &webhook), EXPECTED_KEY);
        app.wait_for_status(0, 0);
        assert_eq!(app.sql.query_integer("SELECT count(*) FROM pg_locks WHERE mode = 'SIReadLock'"), 0);

        // The pooler assigns its three backends round-robin.
        let mut other_client = target_database.connect();
        for (name, value) in defaults.repeat(3) {
            assert_eq!(other_client.query_column(&format!("SHOW {name}")), [value]);
        }
    }
}

#[test]
fn postgres_default_that_changes_while_running_is_overridden() {
    let server = Postgres::start(&["fsync=off"]);
    let webhook = Webhook::start();
    let mut app = create_time_keyed_app(&server, &webhook).initialize();
    let _relay = app.spawn_leader();
    assert_eq!(publish_and_get_key(&mut app, &webhook), EXPECTED_KEY);
    app.sql.execute("ALTER SYSTEM SET TimeZone = 'Asia/Seoul'");
    app.sql.execute("SELECT pg_reload_conf()");
    wait_until("the server has reloaded", || app.database.connect().query_column("SHOW TimeZone") == ["Asia/Seoul"]);
    wait_until("the key is in UTC", || publish_and_get_key(&mut app, &webhook) == EXPECTED_KEY);
}

#[test]
fn mysql_defaults_are_overridden() {
    let server = MySql::start_mariadb(&["--log-bin", "--binlog-format=ROW"]);
    let webhook = Webhook::start();
    let mut app = App::new_unconfigured(server.create_database()).with_broker(&webhook);
    app.sql.execute(
        "SET GLOBAL sql_select_limit = 1, GLOBAL max_join_size = 1, GLOBAL sql_safe_updates = 1, \
         GLOBAL autocommit = 0, GLOBAL completion_type = 'RELEASE', GLOBAL tx_read_only = 1, \
         GLOBAL tx_isolation = 'SERIALIZABLE', GLOBAL sql_mode = 'ANSI', GLOBAL time_zone = '+09:00'",
    );
    for capture in ["poll", "cdc"] {
        app.run_successfully(&["init", "--capture", capture]);
        app.insert_events("k", 1..=3);
        app.run_successfully(&["run", "--drain", "--capture", capture]);
        assert_eq!(take_payloads(&webhook, &app.topic), ["1", "2", "3"]);
    }
}
