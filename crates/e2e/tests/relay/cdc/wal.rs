//! PostgreSQL's WAL, while the replication slot and the publication are intact.

use std::time::{Duration, Instant};

use outboxd_testkit::broker::Broker;
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::Kafka;
use outboxd_testkit::wait_until;

use super::*;
use crate::harness::{App, audit_records, select_size};

#[test]
fn early_insert_that_commits_late_survives_a_kill_inside_a_large_transaction() {
    const KEY_COUNT: usize = 100;
    /// It exceeds one batch of 2,048 events, so the relay can store a position inside the transaction.
    const EVENTS_BEFORE_KILL: isize = 3000;
    let events_per_key = select_size(60, 1000);
    let server = start_private_postgres(&[]);
    let (mut app, webhook) = App::with_webhook(server.create_database(), &[("capture", "cdc"), ("lease", "2s")]);
    let limiter = ResponseLimiter::install(&webhook);
    let mut relay = app.spawn_cdc_leader();
    let mut early_session = app.database.connect();
    early_session.execute(&format!("BEGIN; {}", app.build_insert_sql("early", [1])));
    app.insert_events("k", [1]);
    app.wait_for_status(0, 0);
    limiter.set_limit(EVENTS_BEFORE_KILL);
    app.sql.execute(&format!(
        "COPY outbox (aggregate_type, aggregate_id, type, payload) FROM PROGRAM \
         'for number in $(seq {events_per_key}); do seq -f {},copied%.0f,Changed,$number {KEY_COUNT}; done' CSV",
        app.topic
    ));
    limiter.wait_for_blocked_request();
    relay.signal_and_wait(Signal::KILL);
    let copied_count = webhook.count_messages(&app.topic) - 1;
    assert!((1..KEY_COUNT * events_per_key).contains(&copied_count), "{copied_count} events preceded the kill");
    limiter.remove_limit();
    early_session.execute("COMMIT");
    app.drain();
    let copied_keys = (1..=KEY_COUNT).map(|index| (format!("copied{index}"), events_per_key));
    audit_records(&webhook.read_records(&app.topic), copied_keys.chain([("early".into(), 1), ("k".into(), 1)]));
}

#[test]
fn idle_outbox_retains_no_wal_and_does_not_delay_server_shutdown() {
    let mut server = start_private_postgres(&[]);
    let mut app = App::with_log_only(server.create_database());
    let _relay = app.spawn_cdc_leader();
    // Each row writes 1 MB of WAL, of which the slot may retain 10 MB.
    let generate_wal_sql = format!(
        "CREATE UNLOGGED TABLE filler AS SELECT pg_logical_emit_message(false, 'x', repeat('x', 1000000)) \
         FROM generate_series(1, {})",
        select_size(64, 200)
    );
    server.create_database().connect().execute(&generate_wal_sql);
    wait_until("the slot has advanced", || {
        app.sql.execute("CHECKPOINT");
        app.get_status()["log"]["retained_bytes"].as_u64().unwrap() < 10_000_000
    });
    let start = Instant::now();
    server.shut_down();
    assert!(start.elapsed() < Duration::from_secs(20), "{:?}", start.elapsed());
    server.restart();
    app.database.connect().execute(&app.build_insert_sql("k", [1]));
    app.wait_for_records(1);
}

#[test]
fn frozen_broker_causes_no_replication_timeout_and_loses_no_event() {
    let server = start_private_postgres(&["wal_sender_timeout=2s"]);
    let mut webhook = Webhook::start();
    let mut app = App::with_log_only(server.create_database())
        .with_broker(&webhook)
        .with_setting("lease", "2s")
        .with_setting("http.timeout", "10m");
    let mut relay = app.spawn_cdc_leader();
    let wal_sender_pids = app.sql.query_column("SELECT pid FROM pg_stat_replication");
    app.wait_for_log_catch_up();
    webhook.set_frozen(true);
    // The 40 MB exceed the 8 MiB that the relay keeps in memory, so it stops reading the replication connection.
    app.sql.execute(&format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, type, payload) SELECT '{}', 'key' || n % 100, 'Changed', \
         (n / 100 + 1) || repeat(' ', 100000) FROM generate_series(0, 399) AS n",
        app.topic
    ));
    // The relay must stay blocked for longer than `wal_sender_timeout`. The rest is the time to fill its memory.
    std::thread::sleep(Duration::from_secs(8));
    wait_until("the relay has been blocked for 8 s", || app.get_status()["lag_seconds"].as_f64() > Some(8.0));
    assert_eq!(app.sql.query_column("SELECT pid FROM pg_stat_replication"), wal_sender_pids);
    relay.signal_and_wait(Signal::KILL);
    webhook.set_frozen(false);
    app.drain();
    audit_records(&webhook.read_records(&app.topic), (0..100).map(|index| (format!("key{index}"), 4)));
}

#[test]
fn commit_that_waits_for_a_standby_is_not_published_before_it_is_visible() {
    let server = start_private_postgres(&["synchronous_standby_names=absent", "synchronous_commit=local"]);
    let mut app = App::with_cdc_and_flag(server.create_database()).with_setting("tuning.log_stall_threshold", "3s");
    let relay = app.spawn_cdc_leader();
    let mut writer = app.database.connect();
    let insert = app.build_insert_sql("k", [1]);
    app.wait_for_log_catch_up();
    let writer = std::thread::spawn(move || writer.execute(&format!("SET synchronous_commit = on; {insert}")));
    let waiting_from_clause = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    wait_until("the commit waits", || app.sql.query_integer(&format!("SELECT count(*) {waiting_from_clause}")) == 1);
    relay.wait_for_code("log_stalled");
    assert_eq!(app.read_records().len(), 0);
    app.sql.execute(&format!("SELECT pg_cancel_backend(pid) {waiting_from_clause}"));
    writer.join().unwrap();
    app.wait_for_status(0, 0);
    assert_eq!(app.audit_delivery([("k", 1)]), 0);
}

#[test]
fn gigabyte_transaction_uses_bounded_memory() {
    let server = start_private_postgres(&[]);
    let mut app = App::with_log_only(server.create_database());
    let build_insert = |payload: &str, first, last| {
        format!(
            "INSERT INTO outbox (aggregate_type, aggregate_id, type, payload) SELECT '{}', 'k', 'Changed', \
             {payload} || repeat(' ', 100000) FROM generate_series({first}, {last}) AS n",
            app.topic
        )
    };
    let first = build_insert("n", 1, 5000);
    let rolled_back = build_insert("'rolled back'", 1, 100);
    let second = build_insert("n", 5001, 10_000);
    app.sql.execute(&format!("BEGIN; {first}; SAVEPOINT s; {rolled_back}; ROLLBACK TO s; {second}; COMMIT"));
    let relay = app.spawn_cdc_leader();
    app.wait_for_records(10_000);
    app.wait_for_log_catch_up();
    assert_eq!(audit_padded_delivery(&app, &[("k", 10_000)]), 0);
    assert!(relay.read_peak_memory_megabytes() < 150, "{} MB", relay.read_peak_memory_megabytes());
}

#[test]
fn partition_attached_while_running_is_captured() {
    let mut app = App::new_unconfigured(create_postgres_database())
        .with_setting("capture", "cdc")
        .with_setting("start", "beginning")
        .with_broker(Kafka::get_shared());
    app.sql.execute(
        "CREATE TABLE outbox (id bigserial PRIMARY KEY, aggregate_type text, aggregate_id text, type text, payload text) \
         PARTITION BY RANGE (id); CREATE TABLE low PARTITION OF outbox FOR VALUES FROM (1) TO (6)",
    );
    let mut app = app.initialize();
    let _relay = app.spawn_cdc_leader();
    app.insert_events("k", 1..=5);
    app.sql.execute(
        "CREATE TABLE high (payload text, type text, aggregate_id text, aggregate_type text, id bigint NOT NULL); \
         ALTER TABLE outbox ATTACH PARTITION high FOR VALUES FROM (6) TO (100)",
    );
    app.insert_events("k", 6..=10);
    app.wait_for_log_catch_up();
    assert_eq!(app.audit_delivery([("k", 10)]), 0);
}

#[test]
fn init_creates_a_publication_of_only_outbox_inserts() {
    let mut app = App::new_unconfigured(create_postgres_database()).with_setting("capture", "cdc");
    app.sql.execute("CREATE TABLE keyless (n integer); INSERT INTO keyless VALUES (1)");
    app.run_successfully(&["init"]).assert_text("publication outboxd_outbox_").assert_text("slot outboxd_outbox_");
    app.sql.execute("UPDATE keyless SET n = 2; DELETE FROM keyless");
    assert_eq!(app.sql.query_column("SELECT tablename FROM pg_publication_tables"), ["outbox"]);
    assert_eq!(
        app.sql.query_integer("SELECT count(*) FROM pg_publication WHERE pubupdate OR pubdelete OR pubtruncate"),
        0
    );
    let failover_query = "SELECT coalesce(to_jsonb(s) ->> 'failover', 'true') FROM pg_replication_slots AS s \
                          WHERE database = current_database()";
    assert_eq!(app.sql.query_column(failover_query), ["true"]);
}

#[test]
fn each_insert_is_one_complete_event_despite_updates_and_schema_changes() {
    let mut app = App::with_log_only(create_postgres_database());
    app.sql.execute("ALTER TABLE outbox ADD spare integer, ALTER payload SET STORAGE EXTERNAL, DROP headers");
    app.sql.execute(&app.build_insert_rows_sql([("k".into(), format!("1{}", " ".repeat(50_000)))]));
    app.sql.execute("UPDATE outbox SET spare = 1; ALTER TABLE outbox DROP spare");
    app.insert_and_delete("k", [2]);
    app.drain();
    app.insert_and_delete("k", [3]);
    app.sql.execute("ALTER TABLE outbox ADD headers text, ALTER payload TYPE jsonb USING payload::jsonb");
    app.insert_events("k", [4]);
    app.sql.execute("TRUNCATE outbox");
    app.drain();
    assert_eq!((app.audit_delivery([("k", 4)]), app.read_records()[0].as_text().len()), (0, 50_001));
}

#[test]
fn value_missing_from_the_log_is_read_from_the_row_or_holds_the_event() {
    let mut app = App::with_log_only(create_postgres_database());
    app.sql.execute("ALTER TABLE outbox ADD event_id text GENERATED ALWAYS AS ('e' || id) STORED");
    app.insert_events("k", [1]);
    app.insert_and_delete("deleted", [1]);
    app.run(&["run", "--drain"]).assert_held_keys(1).assert_text("its event_id cannot be read from the log");
    assert_eq!((app.audit_delivery([("k", 1)]), app.read_records()[0].headers["id"].as_str()), (0, "e1"));
}

#[test]
fn standby_takes_the_slot_from_a_frozen_relay() {
    let mut app = App::with_log_only(create_postgres_database()).with_setting("lease", "2s");
    let mut frozen_relay = app.spawn_cdc_leader();
    let standby = app.spawn_standby();
    app.wait_for_log_catch_up();
    frozen_relay.send_signal(Signal::STOP);
    app.insert_events("k", [1]);
    standby.wait_for_code("following_log");
    app.wait_for_records(1);
    frozen_relay.send_signal(Signal::CONT);
    frozen_relay.wait_for_code("standing_by");
    app.insert_events("k", [2]);
    app.wait_for_log_catch_up();
    app.audit_delivery([("k", 2)]);
}

#[test]
fn missing_server_settings_and_grants_are_reported_with_a_fix() {
    App::new_unconfigured(Database::new(Engine::Postgres))
        .run(&["init", "--capture", "cdc"])
        .assert_error(1, "wal_level_not_logical")
        .assert_hint("SET wal_level = logical");

    let server = start_private_postgres(&["synchronous_commit=local"]);
    let mut app = App::with_cdc(server.create_database());
    app.sql.execute("CREATE ROLE relay LOGIN PASSWORD 'pässword'; GRANT ALL ON ALL TABLES IN SCHEMA public TO relay");
    let url = app.database.get_url().replace("postgres@", "relay:p%C3%A4ssword@");
    let mut app = app.with_setting("database", &url);
    app.run(&["run"]).assert_error(1, "missing_replication_privilege").assert_hint("ALTER ROLE relay REPLICATION;");
    app.sql.execute("ALTER ROLE relay REPLICATION");
    app.insert_and_delete("k", [1]);
    app.drain();
    assert_eq!(app.audit_delivery([("k", 1)]), 0);

    app.sql.execute("ALTER SYSTEM SET synchronous_standby_names = 'ANY 1 (*)'");
    app.sql.execute("SELECT pg_reload_conf()");
    wait_until("the setting applies", || app.sql.query_column("SHOW synchronous_standby_names") != [""]);
    app.run(&["run"]).assert_error(1, "synchronous_standby_name_conflict");
}
