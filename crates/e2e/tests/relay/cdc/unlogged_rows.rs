//! Rows that are in the table but not in the log, and changes that only appear to omit rows from the log.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::servers::Webhook;
use outboxd_testkit::{generate_unique_name, wait_until};

use super::*;
use crate::database_environment::{create_fixture_app, extract_sql, take_payloads};
use crate::harness::App;

fn create_app_without_progress(database: Database, webhook: &Webhook) -> App {
    App::new_unconfigured(database).with_log_only_table().with_broker(webhook).initialize()
}

#[test]
fn inheritance_child_is_refused_at_startup_and_while_running() {
    let webhook = Webhook::start();
    let mut app = create_fixture_app(create_postgres_database(), "inherited.postgres.sql", &webhook)
        .with_setting("capture", "cdc")
        .with_setting("start", "beginning");
    app.sql.execute("INSERT INTO ob_c (aggregate_id, event_type, payload) VALUES ('k', 'T', 'child')");
    let output =
        app.run(&["init"]).assert_error(1, "table_inheritance").assert_text("public.ob_c inherits from public.ob");
    app.sql.execute(extract_sql(&output.get_text(), "BEGIN;", "COMMIT;"));
    app.run_successfully(&["init"]);

    let mut relay = app.spawn_cdc_leader();
    app.wait_for_log_catch_up();
    app.sql.execute(
        "CREATE TABLE ob_d () INHERITS (ob); \
         INSERT INTO ob_d (aggregate_id, event_type, payload) VALUES ('k', 'T', 'new child')",
    );
    assert_eq!(relay.wait(), 1);
    let error = relay.wait_for_code("table_inheritance");
    app.sql.execute(extract_sql(error["hint"].as_str().unwrap(), "BEGIN;", "COMMIT;"));
    app.drain();
    assert_eq!(take_payloads(&webhook, "t"), ["child", "new child"]);
}

#[test]
fn cursor_does_not_skip_the_rows_of_an_unlogged_partition() {
    let webhook = Webhook::start();
    let mut app = App::new_unconfigured(create_postgres_database()).with_broker(&webhook);
    let script = app.run_successfully(&["init", "--print"]).stdout;
    app.sql.execute(&script.replacen("IS NULL)\n);", "IS NULL)\n) PARTITION BY RANGE (id);", 1));
    let mut app = app.with_setting("capture", "cdc").initialize();
    let mut relay = app.spawn_cdc_leader();
    app.wait_for_log_catch_up();
    let insert = app.build_insert_sql("k", [1]);
    app.sql.execute(&format!("CREATE UNLOGGED TABLE part PARTITION OF outbox DEFAULT; {insert}"));
    assert_eq!(relay.wait(), 1);
    let output = app.run(&["run", "--drain"]).assert_error(1, "unlogged_table").assert_text("public.part");
    // The relay reads the table once if it sees the new partition before it sees that the partition is unlogged.
    let is_published = webhook.read_records(&app.topic).len() == 1;
    assert_eq!(app.get_status()["pending"], u64::from(!is_published));

    app.sql.execute(extract_sql(&output.get_text(), "BEGIN;", "COMMIT;"));
    app.drain();
    assert_eq!(take_payloads(&webhook, &app.topic), ["1"]);
}

#[test]
fn new_publication_owner_loses_no_event_of_a_log_only_table() {
    let webhook = Webhook::start();
    let mut app = create_app_without_progress(create_postgres_database(), &webhook);
    app.drain();
    app.insert_and_delete("k", [1]);
    let role = generate_unique_name("owner");
    let publication = app.sql.query_column("SELECT pubname FROM pg_publication").remove(0);
    app.sql.execute(&format!("CREATE ROLE {role}; ALTER PUBLICATION {publication} OWNER TO {role}"));
    app.insert_and_delete("k", [2]);
    let output = app.run(&["run", "--drain"]).assert_error(1, "publication_changed").assert_hint("OWNER TO");
    app.sql.execute(extract_sql(&output.get_text(), "UPDATE", ";"));
    app.drain();
    assert_eq!(take_payloads(&webhook, &app.topic), ["1", "2"]);
}

#[test]
fn new_publication_owner_keeps_the_slot_of_a_table_with_progress() {
    for (after_publish, capture) in [("keep", "cdc"), ("mark", "cdc"), ("mark", "poll")] {
        let (mut app, webhook) =
            App::with_webhook(create_postgres_database(), &[("capture", "cdc"), ("after_publish", after_publish)]);
        app.drain();
        app.insert_and_delete("k", [1]);
        let role = generate_unique_name("owner");
        let publication = app.sql.query_column("SELECT pubname FROM pg_publication").remove(0);
        app.sql.execute(&format!("CREATE ROLE {role}; ALTER PUBLICATION {publication} OWNER TO {role}"));
        app.insert_and_delete("k", [2]);
        app.insert_events("k", [3]);
        app.run_successfully(&["run", "--drain", "--capture", capture]);
        let mut payloads = take_payloads(&webhook, &app.topic);
        // The cursor table is read before the log.
        if after_publish == "keep" {
            payloads.sort();
        }
        assert_eq!(payloads, ["1", "2", "3"], "{after_publish} {capture}");
    }
}

#[test]
fn replicated_writes_that_mariadb_does_not_log_stop_the_relay() {
    let start_server = |server_id| MySql::start_mariadb(&["--log-bin", "--binlog-format=ROW", server_id]);
    let source = start_server("--server-id=1");
    let replica = start_server("--server-id=2");
    let webhook = Webhook::start();
    let mut app = create_app_without_progress(replica.create_database(), &webhook);
    app.drain();

    let mut writer = source.get_maintenance_database().connect();
    writer.execute(&format!(
        "SET sql_log_bin = 0; CREATE DATABASE {0} CHARACTER SET utf8mb4; USE {0}; \
         CREATE TABLE outbox (id serial PRIMARY KEY, aggregate_type varchar(99), aggregate_id varchar(99), \
         type varchar(99), headers text, payload text); SET sql_log_bin = 1; RESET MASTER; {1}",
        app.database.name,
        app.build_insert_sql("k", [1])
    ));
    app.sql.execute(&format!(
        "CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {}, MASTER_USER = 'root', \
         MASTER_USE_GTID = slave_pos; START SLAVE",
        source.port
    ));
    wait_until("the row is replicated", || app.sql.query_integer("SELECT count(*) FROM outbox") == 1);
    app.run(&["run", "--drain"]).assert_error(1, "replicated_updates_not_logged").assert_hint("log_slave_updates = ON");

    // With the replica stopped, the stored position still shows that it has applied a transaction.
    app.sql.execute("STOP SLAVE");
    app.run(&["run", "--drain"]).assert_error(1, "log_position_lost").assert_text("log_slave_updates = OFF");
    assert_eq!(webhook.count_messages(&app.topic), 0);
    app.run_successfully(&["run", "--drain", "--start-over"]);
    assert_eq!(take_payloads(&webhook, &app.topic), ["1"]);
}

#[test]
fn create_table_as_select_is_not_mistaken_for_statement_logging() {
    let webhook = Webhook::start();
    // Other tests log statements on the shared servers.
    for server in [MySql::start(&[]), MySql::start_mariadb(&["--log-bin", "--binlog-format=ROW"])] {
        let mut app = create_app_without_progress(server.create_database(), &webhook);
        app.drain();
        app.sql.execute("CREATE TABLE report AS SELECT 1 AS total");
        app.insert_events("k", [1]);
        let output = app.drain();
        assert!(!output.has_code("statement_logging"), "{}", output.stderr);
        assert_eq!(take_payloads(&webhook, &app.topic), ["1"]);
    }
}
