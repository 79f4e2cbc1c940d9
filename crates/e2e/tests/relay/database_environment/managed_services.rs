//! Managed services and newer servers, simulated by a real server with other grants or names, or behind a proxy.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::generate_unique_name;
use outboxd_testkit::host::find_free_port;
use outboxd_testkit::servers::{MySql, Postgres, Webhook};
use serde_json::{Value, json};

use super::take_payloads;
use crate::harness::App;

/// Runs `serve` on a thread for each connection to a new loopback port, which it returns.
fn start_listener(serve: impl Fn(TcpStream) + Copy + Send + 'static) -> u16 {
    let port = find_free_port();
    let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            std::thread::spawn(move || serve(client));
        }
    });
    port
}

/// Starts a proxy that replaces `original` in the client's statements with `replacement`, padded to the same length.
fn start_rewriting_proxy(server_port: u16, original: &'static str, replacement: &'static str) -> u16 {
    start_listener(move |mut client| {
        let mut server = TcpStream::connect(("127.0.0.1", server_port)).unwrap();
        let mut replies = server.try_clone().unwrap();
        let mut reply_target = client.try_clone().unwrap();
        let _ = server.set_nodelay(true);
        let _ = client.set_nodelay(true);
        std::thread::spawn(move || std::io::copy(&mut replies, &mut reply_target));
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = client.read(&mut buffer) {
            let request = &mut buffer[..length];
            if let Some(start) = request.windows(original.len()).position(|part| part == original.as_bytes()) {
                let padded = format!("{replacement:0$}", original.len());
                request[start..start + original.len()].copy_from_slice(padded.as_bytes());
            }
            if server.write_all(request).is_err() {
                break;
            }
        }
        let _ = server.shutdown(Shutdown::Both);
    })
}

/// Returns the hint of each finding of `doctor`, by code.
fn list_hints(app: &App) -> BTreeMap<String, String> {
    let findings = app.run(&["doctor", "--json"]).parse_json();
    let get_field = |finding: &Value, name: &str| finding[name].as_str().unwrap().to_owned();
    findings
        .as_array()
        .unwrap()
        .iter()
        .map(|finding| (get_field(finding, "code"), get_field(finding, "remedy")))
        .collect()
}

#[test]
fn polling_calls_no_wal_function() {
    let webhook = Webhook::start();
    for server in [Postgres::get_shared(), Postgres::get_shared_logical()] {
        let mut app = App::new_unconfigured(server.create_database()).with_broker(&webhook);
        let role = generate_unique_name("owner");
        app.sql.execute(&format!(
            "CREATE ROLE {role} LOGIN PASSWORD 'pw'; ALTER DATABASE {} OWNER TO {role}; \
             REVOKE EXECUTE ON FUNCTION pg_current_wal_insert_lsn, pg_current_wal_lsn, pg_last_wal_replay_lsn FROM PUBLIC",
            app.database.name
        ));
        let mut app = app.with_setting("database_user", &role).with_setting("database_password", "pw").initialize();
        app.insert_events("k", [1]);
        app.drain();
        assert_eq!(take_payloads(&webhook, &app.topic), ["1"]);
        assert_eq!(app.get_status()["pending"], 0);
        let report = app.run(&["doctor"]).stdout;
        assert!(!report.contains("permission denied"), "{report}");
    }
}

#[test]
fn internal_error_from_a_postgres_proxy_is_an_outage() {
    let port = start_listener(|mut client| {
        let fields = b"SFATAL\0CXX000\0MCouldn't connect to compute node\0\0";
        let length = (fields.len() as u32 + 4).to_be_bytes();
        let _ = client.read(&mut [0; 1024]);
        let _ = client.write_all(&[&b"E"[..], &length, fields].concat());
    });
    let url = format!("postgres://relay@127.0.0.1:{port}/shop?sslmode=disable");
    let app = App::new_unconfigured(Database::new(Engine::Sqlite))
        .with_setting("broker", "stdout:")
        .with_setting("database", &url);
    let relay = app.spawn(&["run"]);
    let record = relay.wait_for_code("waiting_for_database");
    assert!(record["message"].as_str().unwrap().contains("compute node"), "{record}");
}

#[test]
fn unexpected_mysql_replies_do_not_terminate_the_relay() {
    let webhook = Webhook::start();
    let mut app = App::from_database_and_broker(Database::new(Engine::MariaDb), &webhook);
    let start_proxy = |original, replacement| start_rewriting_proxy(app.database.port, original, replacement);
    // MariaDB 12 returns `read_only` as a name instead of a number.
    let replica_port = start_proxy("@@read_only", "'NO_LOCK'");
    let primary_port = start_proxy("@@read_only", "'OFF'");
    let short_row_port = start_proxy(", @@lower_case_table_names, @@server_id", "");
    let name = app.database.name.clone();
    let build_url = |hosts: String| format!("mariadb://root@{hosts}/{name}?ssl-mode=DISABLED");

    app.insert_events("k", [1]);
    let url = build_url(format!("127.0.0.1:{replica_port},127.0.0.1:{primary_port}"));
    app.run_successfully(&["run", "--drain", "--database", &url]);
    assert_eq!(take_payloads(&webhook, &app.topic), ["1"]);
    let url = build_url(format!("127.0.0.1:{replica_port},127.0.0.1:{replica_port}"));
    app.run(&["status", "--database", &url])
        .assert_error(1, "primary_not_found")
        .assert_text("the server is read-only");

    let url = build_url(format!("127.0.0.1:{short_row_port}"));
    let relay = app.spawn(&["run", "--capture", "cdc", "--database", &url]);
    relay.wait_for_record(json!({ "code": "waiting_for_database", "cause": "reply_decode_failed" }));
}

#[test]
fn doctor_reports_binlog_retention_on_azure_and_rds() {
    let options = ["--log-bin", "--binlog-format=ROW", "--binlog-expire-logs-seconds=0", "--sync-binlog=0"];
    let azure = MySql::start_mariadb(&[&options[..], &["--version=10.11.0-MariaDB-azure"]].concat());
    let app = App::new_unconfigured(azure.create_database()).with_setting("capture", "cdc").initialize();
    let hints = list_hints(&app);
    assert!(
        hints["short_binlog_retention"].contains("Azure server parameter binlog_expire_logs_seconds to 604800"),
        "{hints:#?}"
    );

    let rds = MySql::start_mariadb(&options);
    let mut app = App::new_unconfigured(rds.create_database()).with_setting("capture", "cdc").initialize();
    app.sql.execute(
        "CREATE TABLE mysql.rds_configuration (name varchar(100) PRIMARY KEY, value varchar(100)); \
         INSERT INTO mysql.rds_configuration VALUES ('binlog retention hours', NULL)",
    );
    let hints = list_hints(&app);
    assert!(
        hints["short_binlog_retention"].contains("CALL mysql.rds_set_configuration('binlog retention hours', 168);"),
        "{hints:#?}"
    );
    assert!(hints["binlog_sync_off"].contains("sync_binlog to 1 in the RDS parameter group"), "{hints:#?}");
    assert!(hints.values().all(|hint| !hint.contains("SET GLOBAL")), "{hints:#?}");
    app.sql.execute("UPDATE mysql.rds_configuration SET value = 168");
    let hints = list_hints(&app);
    assert!(
        !hints.contains_key("short_binlog_retention") && !hints.contains_key("binlog_retention_unreadable"),
        "{hints:#?}"
    );
}

#[test]
fn postgres_hints_on_rds_name_its_parameters() {
    let server = Postgres::start(&["synchronous_commit=off"]);
    let mut app =
        App::from_database_and_broker(server.create_database(), &Webhook::start()).with_setting("broker", "stdout:");
    app.sql.execute("CREATE ROLE rds_superuser");
    let hints = list_hints(&app);
    assert!(hints["asynchronous_commit"].contains("synchronous_commit to on in the RDS parameter group"), "{hints:#?}");
    app.run(&["init", "--capture", "cdc"])
        .assert_error(1, "wal_level_not_logical")
        .assert_hint("rds.logical_replication to 1");
}
