//! The kinds of binlog content. Most tests use a table that records no progress, so that no table scan can hide a bug.

use outboxd_testkit::process::Signal;
use serde_json::json;

use super::*;
use crate::harness::{App, suite};

suite!(
    mysql: create_mysql_database(),
    mysql_with_gtids: create_mysql_gtid_database(),
    mariadb: create_mariadb_database()
    => [
        xa_transaction_is_published_only_on_commit,
        xa_transaction_prepared_before_cdc_is_read_from_the_table,
        rows_are_decoded_with_the_schema_at_their_commit,
        ambiguous_column_layout_stops_the_relay,
        minimal_row_image_reads_defaults_from_the_table,
        unlogged_rows_are_read_from_the_table,
        statement_logging_stops_the_relay_on_a_log_only_table,
    ]
);

suite!(
    mysql_rollbacks: create_mysql_database(),
    mariadb_rollbacks: create_mariadb_database()
    => [logged_rows_that_are_rolled_back_are_not_published]
);

fn xa_transaction_is_published_only_on_commit(database: Database) {
    let mut app = App::with_log_only(database);
    app.sql.execute("CREATE TABLE other (n integer)");
    let rolled_back_insert = app.build_insert_rows_sql([("k".into(), "rolled back".into())]);
    let statements = [app.build_insert_sql("k", 3..=4), rolled_back_insert, "INSERT INTO other VALUES (1)".into()];
    let [mut finish_committed, mut finish_rolled_back, mut finish_unrelated] = statements.map(|statement| {
        let mut session = app.database.connect();
        let xid = outboxd_testkit::generate_unique_name("xid");
        session.execute(&format!("XA START '{xid}'; {statement}; XA END '{xid}'; XA PREPARE '{xid}'"));
        move |action: &str| session.execute(&format!("XA {action} '{xid}'"))
    });
    for number in [1, 2] {
        app.insert_events("k", [number]);
        app.drain();
        assert_eq!(app.audit_delivery([("k", number)]), 0);
    }
    finish_unrelated("COMMIT");
    finish_rolled_back("ROLLBACK");
    finish_committed("COMMIT");
    let insert = app.build_insert_sql("k", [5]);
    let xid = &app.topic;
    app.sql.execute(&format!("XA START '{xid}'; {insert}; XA END '{xid}'; XA COMMIT '{xid}' ONE PHASE"));
    app.drain();
    app.drain();
    assert_eq!(app.audit_delivery([("k", 5)]), 0);
}

fn xa_transaction_prepared_before_cdc_is_read_from_the_table(database: Database) {
    let mut app = App::from_database_and_broker(database, Kafka::get_shared()).with_setting("capture", "cdc");
    let mut xa_session = app.database.connect();
    let insert = app.build_insert_sql("k", [1]);
    let xid = app.topic.clone();
    xa_session.execute(&format!("XA START '{xid}'; {insert}; XA END '{xid}'; XA PREPARE '{xid}'"));
    let _relay = app.spawn_cdc_leader();
    app.wait_for_log_catch_up();
    xa_session.execute(&format!("XA COMMIT '{xid}'"));
    app.insert_events("k", [2]);
    app.wait_for_status(0, 0);
    assert_eq!(app.audit_delivery([("k", 2)]), 0);
}

fn logged_rows_that_are_rolled_back_are_not_published(database: Database) {
    let mut app = App::with_log_only(database);
    app.sql.execute("CREATE TABLE plain (n integer) ENGINE = MyISAM");
    let rolled_back_insert = app.build_insert_rows_sql([("k".into(), "rolled back".into())]);
    let myisam_insert = "INSERT INTO plain VALUES (1)";
    let [first, second, third] = [1, 2, 3].map(|number| app.build_insert_sql("k", [number]));
    app.sql.execute(&format!(
        "BEGIN; {first}; SAVEPOINT `Outer`; {rolled_back_insert}; SAVEPOINT b; {myisam_insert}; {rolled_back_insert}; \
         ROLLBACK TO `outer`; {second}; COMMIT; \
         BEGIN; {rolled_back_insert}; {myisam_insert}; ROLLBACK; \
         BEGIN; SAVEPOINT a; {rolled_back_insert}; {myisam_insert}; ROLLBACK TO a; {third}; COMMIT"
    ));
    app.drain();
    assert_eq!(app.audit_delivery([("k", 3)]), 0);
}

fn rows_are_decoded_with_the_schema_at_their_commit(database: Database) {
    let mut app = App::with_log_only(database);
    let alterations = [
        "ALTER TABLE outbox ADD spare varchar(99) FIRST",
        "ALTER TABLE outbox MODIFY aggregate_id varchar(99) AFTER type",
        "ALTER TABLE outbox MODIFY type enum('Added', 'Changed'); ALTER TABLE outbox MODIFY type enum('Changed', 'Added')",
    ];
    for (round, alteration) in alterations.into_iter().enumerate() {
        app.insert_and_delete("k", [2 * round + 1]);
        app.sql.execute(alteration);
        app.insert_and_delete("k", [2 * round + 2]);
        app.drain();
    }
    for number in [7, 8] {
        app.sql.execute(&format!("ALTER TABLE outbox ADD last{number} integer"));
        app.insert_and_delete("k", [number]);
    }
    app.drain();
    assert_eq!(app.audit_delivery([("k", 8)]), 0);
    assert!(app.read_records().iter().all(|record| record.headers["type"] == "Changed"));
}

fn ambiguous_column_layout_stops_the_relay(database: Database) {
    let mut app = App::with_log_only(database);
    app.insert_events("k", [1]);
    app.sql.execute("ALTER TABLE outbox ADD INDEX (type)");
    app.insert_events("k", [2]);
    app.sql.execute("ALTER TABLE outbox MODIFY aggregate_id varchar(99) AFTER type");
    app.drain();
    assert_eq!(app.audit_delivery([("k", 2)]), 0);
    // The schema history can neither apply the first `ALTER TABLE` nor reverse the second.
    app.sql.execute("ALTER TABLE outbox CONVERT TO CHARACTER SET utf8mb4");
    app.insert_events("k", [3]);
    app.sql.execute("ALTER TABLE outbox MODIFY aggregate_id varchar(99) FIRST");
    app.run(&["run", "--drain"]).assert_error(1, "log_position_lost").assert_text("which column is which");
    app.run_successfully(&["run", "--drain", "--start-over"]);
    app.audit_delivery([("k", 3)]);
}

fn minimal_row_image_reads_defaults_from_the_table(database: Database) {
    let mut app = App::with_log_only(database);
    app.sql.execute("SET binlog_row_image = MINIMAL");
    app.insert_and_delete("k", [1]);
    app.drain();
    app.sql.execute("ALTER TABLE outbox MODIFY type varchar(99) DEFAULT 'Default'");
    let build_insert_without_type =
        |key, number| app.build_insert_sql(key, [number]).replace(" type,", "").replace("'Changed',", "");
    let kept_insert = build_insert_without_type("k", 2);
    let deleted_insert = build_insert_without_type("deleted", 1);
    app.sql.execute(&format!("{kept_insert}; {deleted_insert}; DELETE FROM outbox WHERE aggregate_id = 'deleted'"));
    app.run(&["run", "--drain"]).assert_held_keys(1).assert_text("its type cannot be read from the log");
    assert_eq!((app.audit_delivery([("k", 2)]), app.read_records()[1].headers["type"].as_str()), (0, "Default"));
}

fn unlogged_rows_are_read_from_the_table(database: Database) {
    let mut app = App::with_cdc(database);
    let mut relay = app.spawn_cdc_leader();
    let build_insert = |number| {
        app.build_insert_sql("k", [number]).replace("(agg", "(event_id, agg").replace("('", &format!("('e{number}', '"))
    };
    let first = build_insert(1);
    let second = build_insert(2);
    let third = build_insert(3);
    app.sql.execute(&format!("SET binlog_format = STATEMENT; {first}; SET binlog_format = ROW; {second}"));
    app.wait_for_status(0, 0);
    assert_eq!(relay.signal_and_wait(Signal::TERM), 0);
    app.sql.execute(&format!("SET sql_log_bin = 0; {third}"));
    app.drain().assert_record(json!({ "code": "unlogged_rows", "row_count": 1 }));
    assert_eq!(app.audit_delivery([("k", 3)]), 0);
}

fn statement_logging_stops_the_relay_on_a_log_only_table(database: Database) {
    let mut app = App::with_log_only(database);
    app.insert_events("k", [1]);
    app.sql.execute("SET binlog_format = STATEMENT");
    app.insert_events("k", [2]);
    for _ in 0..2 {
        app.run(&["run", "--drain"]).assert_error(1, "unlogged_rows").assert_text("logs statements");
    }
}

#[test]
fn unlogged_alter_table_shifts_no_values() {
    let mut app = App::with_log_only(create_mysql_database());
    app.sql.execute(
        "SET sql_log_bin = 0; ALTER TABLE outbox ADD spare varchar(99) AFTER aggregate_type; SET sql_log_bin = 1",
    );
    app.insert_and_delete("k", [1]);
    app.drain();
    assert_eq!(app.audit_delivery([("k", 1)]), 0);
}

#[test]
fn row_locked_after_its_commit_does_not_block_the_relay() {
    let mut app = App::with_log_only(create_mysql_database());
    app.insert_events("k", [1]);
    app.sql.execute("BEGIN; SELECT * FROM outbox FOR UPDATE");
    app.drain();
    assert_eq!(app.audit_delivery([("k", 1)]), 0);
}

#[test]
fn large_transaction_uses_bounded_memory_with_or_without_compression() {
    let server = MySql::start(&["--binlog-transaction-compression=ON"]);
    for compression in ["ON", "OFF"] {
        let mut app = App::with_log_only(server.create_database());
        app.sql.execute(&format!("SET binlog_transaction_compression = {compression}"));
        app.insert_events("small", [1]);
        app.sql.execute(&format!(
            "SET cte_max_recursion_depth = 5000; INSERT INTO outbox (aggregate_type, aggregate_id, type, payload) \
             WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 5000) \
             SELECT '{}', 'k', 'Changed', concat(n, space(60000)) FROM numbers",
            app.topic
        ));
        let relay = app.spawn_cdc_leader();
        app.wait_for_records(5001);
        app.wait_for_log_catch_up();
        assert_eq!(audit_padded_delivery(&app, &[("small", 1), ("k", 5000)]), 0);
        assert!(relay.read_peak_memory_megabytes() < 150, "{} MB", relay.read_peak_memory_megabytes());
    }
}

#[test]
fn mariadb_compressed_events_are_decompressed() {
    let options = ["--log-bin", "--binlog-format=ROW", "--log-bin-compress=ON", "--log-bin-compress-min-len=10"];
    let server = MySql::start_mariadb(&options);
    let mut app = App::with_log_only(server.create_database());
    app.insert_and_delete("k", 1..=1000);
    app.sql.execute("ALTER TABLE outbox ADD spare integer FIRST");
    app.insert_and_delete("k", 1001..=2000);
    app.drain();
    assert_eq!(app.audit_delivery([("k", 2000)]), 0);
}

#[test]
fn row_larger_than_a_packet_is_read_completely() {
    let mut app = App::with_log_only(create_mysql_database()).with_setting("broker", "stdout:");
    app.sql.execute("ALTER TABLE outbox MODIFY payload longtext");
    app.sql.execute(&app.build_insert_sql("k", [0, 1]).replace("'0'", "repeat('x', 17000000)"));
    let lines = app.run_successfully(&["run", "--drain", "--force"]).parse_json_lines();
    assert_eq!(lines.iter().map(|line| line["payload"].as_str().unwrap().len()).collect::<Vec<_>>(), [17_000_000, 1]);
}

#[test]
fn tagged_gtids_are_kept_in_the_position() {
    let mut app = App::with_log_only(create_mysql_gtid_database());
    // Servers before MySQL 8.3 have no GTID tags, and skip this statement.
    app.sql.execute("/*!80300 SET gtid_next = 'AUTOMATIC:blue' */");
    for number in 1..=2 {
        app.insert_and_delete("k", [number]);
        app.drain();
    }
    assert_eq!(app.audit_delivery([("k", 2)]), 0);
}

#[test]
fn missing_server_settings_and_grants_are_reported_with_a_fix() {
    for (options, expected_code, expected_hint) in
        [(&[][..], "binlog_disabled", "--log-bin"), (&["--log-bin"], "binlog_format_not_row", "binlog_format = 'ROW'")]
    {
        let server = MySql::start_mariadb(options);
        App::new_unconfigured(server.create_database())
            .run(&["init", "--capture", "cdc"])
            .assert_error(1, expected_code)
            .assert_hint(expected_hint);
    }
    for database in [create_mysql_database(), create_mariadb_database()] {
        let mut app = App::with_log_only(database);
        let name = app.database.name.clone();
        let url = app.database.get_url();
        app.sql.execute(&format!(
            "CREATE USER {name}@localhost IDENTIFIED BY 's3cret'; GRANT ALL ON {name}.* TO {name}@localhost"
        ));
        let mut app = app.with_setting("database", &url.replace("root@", &format!("{name}:s3cret@")));
        app.run(&["run"])
            .assert_error(1, "missing_replication_privilege")
            .assert_hint("GRANT REPLICATION SLAVE, REPLICATION CLIENT");
        app.sql.execute(&format!("GRANT REPLICATION CLIENT ON *.* TO {name}@localhost"));
        let text = app
            .run(&["run"])
            .assert_error(1, "missing_replication_privilege")
            .assert_hint("GRANT REPLICATION SLAVE")
            .get_text();
        app.sql.execute(&text[text.find("GRANT").unwrap()..]);
        app.insert_and_delete("k", [1]);
        app.drain();
        assert_eq!(app.audit_delivery([("k", 1)]), 0);
    }
}
