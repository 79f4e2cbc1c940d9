//! A binlog that is interrupted, purged, corrupted or on another server.

use std::ops::Range;
use std::os::unix::fs::FileExt;

use outboxd_testkit::process::Signal;
use outboxd_testkit::proxy::Proxy;
use outboxd_testkit::wait_until;
use serde_json::json;

use super::*;
use crate::harness::{App, suite};

// The layout of a binlog event's header.
const HEADER_BYTES: usize = 19;
const EVENT_TYPE_OFFSET: usize = 4;
const EVENT_LENGTH_RANGE: Range<usize> = 9..13;
const NEXT_POSITION_RANGE: Range<usize> = 13..17;
const FLAGS_OFFSET: usize = 17;

suite!(
    mysql: create_mysql_database(),
    mysql_with_gtids: create_mysql_gtid_database(),
    mariadb: create_mariadb_database()
    => [disconnect_inside_a_transaction_loses_no_event]
);

suite!(
    mysql_purges: MySql::start(&[]),
    mysql_purges_with_gtids: MySql::start(&MySql::GTID_OPTIONS),
    mariadb_purges: MySql::start_mariadb(&["--log-bin", "--binlog-format=ROW"])
    => [purge_of_unread_binlogs_causes_a_table_scan_or_stops_the_relay]
);

fn disconnect_inside_a_transaction_loses_no_event(database: Database) {
    let (mut app, proxy) = create_proxied_app(database);
    let relay = app.spawn_cdc_leader();
    app.wait_for_log_catch_up();
    app.sql.execute("BEGIN");
    let committed = insert_large_transaction(&mut app);
    proxy.disconnect_after_bytes(2_000_000);
    app.sql.execute("COMMIT");
    relay.wait_for_log("the binlog connection failed");
    app.wait_for_records(committed.iter().map(|(_, event_count)| event_count).sum());
    app.wait_for_log_catch_up();
    assert_eq!(app.audit_delivery(committed), 0);
}

#[test]
fn unresponsive_connection_is_replaced() {
    let (app, proxy) = create_proxied_app(create_mysql_database());
    let mut app = app.with_setting("tuning.binlog_timeout", "2s");
    let relay = app.spawn_cdc_leader();
    app.wait_for_log_catch_up();
    proxy.drop_responses();
    app.insert_events("k", [1]);
    relay.wait_for_log("no event or heartbeat");
    app.wait_for_records(1);
}

#[test]
fn duplicate_server_id_causes_only_a_reconnect() {
    let server = MySql::start_mariadb(&["--log-bin", "--binlog-format=ROW"]);
    let mut app = App::with_log_only(server.create_database());
    let relay = app.spawn_cdc_leader();
    // The server kills the older of two binlog readers that have the same server id.
    let reader_query = "SELECT id FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'";
    app.wait_for_log_catch_up();
    for id in app.sql.query_column(reader_query) {
        let _ = app.sql.try_execute(&format!("KILL {id}"));
    }
    relay.wait_for_log("the binlog connection failed");
    app.insert_and_delete("k", [1]);
    app.wait_for_log_catch_up();
    assert_eq!(app.audit_delivery([("k", 1)]), 0);
}

fn purge_of_unread_binlogs_causes_a_table_scan_or_stops_the_relay(server: MySql) {
    let mut log_only_app = App::with_log_only(server.create_database());
    let mut flag_app = App::with_cdc(server.create_database());
    // A purge is harmless while the relay is running and has read the whole binlog.
    let mut relay = log_only_app.spawn_cdc_leader();
    log_only_app.sql.execute("FLUSH BINARY LOGS");
    log_only_app.wait_for_log_catch_up();
    purge_old_binlogs(&mut log_only_app);
    assert_eq!(relay.signal_and_wait(Signal::TERM), 0);
    log_only_app.insert_and_delete("k", [1]);
    log_only_app.drain();

    log_only_app.insert_events("k", [2]);
    flag_app.insert_events("k", [1]);
    log_only_app.sql.execute("FLUSH BINARY LOGS");
    purge_old_binlogs(&mut log_only_app);
    log_only_app.run_successfully(&["status"]).assert_text("has been purged");
    log_only_app.run(&["run"]).assert_error(1, "log_position_lost");
    flag_app.drain().assert_record(json!({ "code": "catching_up_from_table", "cause": "log_position_lost" }));
    assert_eq!((log_only_app.audit_delivery([("k", 1)]), flag_app.audit_delivery([("k", 1)])), (0, 0));
}

#[test]
fn binlog_reset_is_detected_although_gtids_are_reused() {
    let server = MySql::start(&MySql::GTID_OPTIONS);
    let mut app = App::with_log_only(server.create_database());
    app.drain();
    let start_time = app.sql.query_integer("SELECT unix_timestamp()");
    wait_until("a new binlog file would have a later timestamp", || {
        app.sql.query_integer("SELECT unix_timestamp()") > start_time
    });
    app.sql.try_execute("RESET BINARY LOGS AND GTIDS").or_else(|_| app.sql.try_execute("RESET MASTER")).unwrap();
    for number in 1..=50 {
        app.insert_events("k", [number]);
    }
    app.run(&["run"]).assert_error(1, "log_position_lost").assert_text("has been reset");
}

#[test]
fn event_header_positions_are_ignored_and_an_unknown_event_stops_the_relay() {
    const QUERY_EVENT: u8 = 2;
    const TABLE_MAP_EVENT: u8 = 19;
    const ROWS_QUERY_EVENT: u8 = 29;
    const WRITE_ROWS_EVENT: u8 = 30;
    const DELETE_ROWS_EVENT: u8 = 32;
    const UNKNOWN_EVENT: u8 = 99;
    const TRANSACTION_BODY_EVENTS: [u8; 5] =
        [QUERY_EVENT, TABLE_MAP_EVENT, ROWS_QUERY_EVENT, WRITE_ROWS_EVENT, DELETE_ROWS_EVENT];
    let server = MySql::start(&["--binlog-checksum=NONE", "--binlog-rows-query-log-events=ON"]);
    let mut app = App::with_log_only(server.create_database());
    for (number, position) in [(1, 0_u32), (2, 7)] {
        let start_offset = open_newest_binlog(&server).metadata().unwrap().len();
        app.insert_and_delete("k", [number]);
        edit_headers(&server, start_offset, |header| {
            if TRANSACTION_BODY_EVENTS.contains(&header[EVENT_TYPE_OFFSET]) {
                header[NEXT_POSITION_RANGE].copy_from_slice(&position.to_le_bytes());
            }
        });
        app.drain();
    }
    assert_eq!(app.audit_delivery([("k", 2)]), 0);

    let start_offset = open_newest_binlog(&server).metadata().unwrap().len();
    app.insert_events("k", [3]);
    edit_headers(&server, start_offset, |header| {
        if header[EVENT_TYPE_OFFSET] == ROWS_QUERY_EVENT {
            header[EVENT_TYPE_OFFSET] = UNKNOWN_EVENT;
            // This clears the flag that lets a reader ignore the event.
            header[FLAGS_OFFSET] = 0;
        }
    });
    app.run(&["run"]).assert_error(1, "log_decode_failed").assert_text("type 99");
}

#[test]
fn gtid_position_is_valid_on_a_promoted_replica() {
    let start_server = |server_id| MySql::start(&[&MySql::GTID_OPTIONS[..], &[server_id]].concat());
    let mut primary = start_server("--server-id=1");
    let replica = start_server("--server-id=2");
    let mut session = replica.create_database().connect();
    session.execute(&format!(
        "FLUSH BINARY LOGS; CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {}, \
         SOURCE_USER = 'root', SOURCE_AUTO_POSITION = 1; START REPLICA",
        primary.port
    ));
    let mut app = App::with_log_only(primary.create_database());
    app.insert_and_delete("k", [1]);
    app.drain();
    app.insert_and_delete("k", [2]);
    let executed_gtids = app.sql.query_column("SELECT @@gtid_executed").remove(0);
    wait_until("the replica has applied every transaction", || {
        session.query_integer(&format!("SELECT gtid_subset('{executed_gtids}', @@gtid_executed)")) == 1
    });
    primary.server.process.signal_and_wait(Signal::KILL);
    session.execute("STOP REPLICA");
    let promoted = Database { port: replica.port, ..app.database.clone() };
    promoted.connect().execute(&app.build_insert_sql("k", [3]));
    let app = app.with_setting("database", &promoted.get_url());
    app.drain();
    assert_eq!(app.audit_delivery([("k", 3)]), 0);
}

fn create_proxied_app(database: Database) -> (App, Proxy) {
    let proxy = Proxy::start_with_pattern(database.port, Some("heartbeat_period"));
    // TLS is off, so that the proxy can see which connection requests the binlog.
    let url = format!("{}?ssl-mode=DISABLED", database.with_port(proxy.port).get_url());
    (App::with_log_only(database).with_setting("database", &url), proxy)
}

fn purge_old_binlogs(app: &mut App) {
    wait_until("one binlog is left", || {
        let files = app.sql.query_column("SHOW BINARY LOGS");
        app.sql.execute(&format!("PURGE BINARY LOGS TO '{}'", files.last().unwrap()));
        files.len() == 1
    });
}

fn open_newest_binlog(server: &MySql) -> std::fs::File {
    let data_directory = server.server.directory().join("data");
    let index = std::fs::read_to_string(data_directory.join("binlog.index")).unwrap();
    std::fs::File::options().read(true).write(true).open(data_directory.join(index.lines().last().unwrap())).unwrap()
}

/// Applies `edit` to the header of each event in the newest binlog file, starting at `offset`.
fn edit_headers(server: &MySql, mut offset: u64, edit: impl Fn(&mut [u8; HEADER_BYTES])) {
    let file = open_newest_binlog(server);
    let mut header = [0; HEADER_BYTES];
    while file.read_exact_at(&mut header, offset).is_ok() {
        edit(&mut header);
        file.write_all_at(&header, offset).unwrap();
        offset += u64::from(u32::from_le_bytes(header[EVENT_LENGTH_RANGE].try_into().unwrap()));
    }
}
