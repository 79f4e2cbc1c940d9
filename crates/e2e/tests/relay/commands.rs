//! The behaviour of the commands: outages, grants, and the guards against consuming events by accident.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::generate_unique_name;
use outboxd_testkit::host::find_free_port;
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::{Kafka, Postgres};

use crate::harness::{App, CommandOutput, get_fixture_path};

#[test]
fn wrong_address_or_table_error_has_hint() {
    for engine in [Engine::Postgres, Engine::MySql, Engine::Sqlite] {
        let app = App::new_unconfigured(Database::new(engine)).with_setting("table", "outbox_event").initialize();
        app.run(&["status", "--table", "outbox"])
            .assert_error(1, "table_not_found")
            .assert_hint("--table")
            .assert_text("there is outbox_event\n");
        if engine != Engine::Sqlite {
            app.run(&["status", "--database", &app.database.with_port(find_free_port()).get_url()])
                .assert_error(1, "unavailable")
                .assert_hint("If the database");
        }
    }
}

#[test]
fn file_or_stdout_sink_requires_force_on_outbox_in_use() {
    let mut created_app = App::new(Engine::Sqlite);
    created_app.insert_events("k", [1]);
    created_app.drain();
    created_app.insert_events("k", [2]);
    created_app
        .run(&["run", "--drain", "--broker", "stdout:"])
        .assert_error(2, "destination_not_broker")
        .assert_hint("--dry-run");
    assert_eq!(
        created_app.run_successfully(&["run", "--drain", "--broker", "stdout:", "--force"]).parse_json_lines().len(),
        1
    );

    let mut existing_app = App::new_unconfigured(Database::new(Engine::MySql)).with_setting("table", "outbox_event");
    existing_app.sql.execute(&std::fs::read_to_string(get_fixture_path("tutorial.mysql.sql")).unwrap());
    assert!(!existing_app.run_successfully(&["init", "--print"]).stdout.contains("outbox_event"));
    existing_app.run_successfully(&["init"]);
    existing_app
        .run(&["run", "--broker", &Kafka::get_shared().get_url()])
        .assert_error(2, "topic_required")
        .assert_text("--topic");
    existing_app
        .run(&["run", "--topic", "t", "--broker", "file:x"])
        .assert_error(2, "destination_not_broker")
        .assert_hint("--dry-run");
    assert!(existing_app.get_status()["pending"] == 3 && !existing_app.get_path("x").exists());
}

#[test]
fn database_outage_is_retried_and_logged_once() {
    let mut postgres = Postgres::start(&[]);
    let mut app = App::from_database_and_broker(postgres.create_database(), Kafka::get_shared());
    app.insert_events("k", [1]);
    postgres.crash();
    let mut relay = app.spawn(&["run"]);
    app.run(&["run", "--drain", "--drain-timeout", "2s"]).assert_error(1, "drain_timeout").assert_text("after 2 s");
    app.run(&["status"]).assert_error(1, "unavailable").assert_text("postgres://127.0.0.1");
    app.run_successfully(&["init", "--print"]).assert_text("CREATE TABLE \"outbox\"");
    postgres.restart();
    app.wait_for_records(1);
    assert_eq!(relay.list_records("waiting_for_database").len(), 1);
    postgres.crash();
    assert_eq!(relay.signal_and_wait(Signal::TERM), 0);
}

#[test]
fn drain_times_out_on_unreachable_broker_and_releases_lease() {
    let mut app = App::new(Engine::Sqlite);
    app.insert_events("k", [1]);
    let unreachable_url = format!("kafka://127.0.0.1:{}", find_free_port());
    let output = app
        .run(&["run", "--drain", "--drain-timeout", "4s", "--broker", &unreachable_url])
        .assert_error(1, "drain_timeout")
        .assert_text("Connection refused");
    let warning_count = output.records.iter().filter(|record| record["level"] == "WARN").count();
    assert_eq!(warning_count, 1, "{}", output.stderr);
    assert_eq!(app.sql.query_integer("SELECT count(*) FROM outboxd_state WHERE token IS NOT NULL"), 0);
    app.drain();
    assert_eq!(app.audit_delivery([("k", 1)]), 0);
}

#[test]
fn suggested_grants_suffice_and_password_is_not_printed() {
    let apps = [
        App::new(Engine::Postgres),
        App::with_flag(Database::new(Engine::Postgres)),
        App::new(Engine::MySql),
        App::new(Engine::MariaDb),
    ];
    for mut app in apps {
        let user = generate_unique_name("relay");
        let Database { engine, port, name } = app.database.clone();
        let (scheme, account) = match engine {
            Engine::Postgres => ("postgresql", format!("{user} PASSWORD")),
            _ => ("mysql", format!("{user}@localhost IDENTIFIED BY")),
        };
        app.sql.execute(&format!("CREATE USER {account} 's3cret@/ +'"));
        for table in ["outbox", "outboxd_state", "outboxd_held"] {
            app.sql.execute(&format!("GRANT SELECT ON {table} TO {}", account.split(' ').next().unwrap()));
        }
        app.insert_events("k", [1]);
        let url = format!("jdbc:{scheme}://127.0.0.1:{port}/{name}?user={user}&password=s3cret%40%2F%20+");
        let mut app = app.with_setting("database", &url);
        let login_failure =
            CommandOutput::from_command(app.build_command(&["status"]).env("OUTBOXD_DATABASE_PASSWORD", "s3cret"))
                .assert_error(1, "authentication_failed");
        let permission_failure = app.run(&["run", "--drain"]).assert_error(1, "permission_denied").assert_hint("GRANT");
        assert_eq!(app.read_records(), []);
        let error_text = permission_failure.get_text();
        app.sql.execute(&error_text[error_text.find("GRANT ").unwrap()..]);
        let outputs = [login_failure, permission_failure, app.drain(), app.run_successfully(&["status"])];
        for CommandOutput { stdout, stderr, .. } in outputs {
            assert!(!stdout.contains("s3cret") && !stderr.contains("s3cret"), "{stdout}{stderr}");
        }
        assert_eq!(app.audit_delivery([("k", 1)]), 0);
    }
}

#[test]
fn outboxes_in_one_schema_have_separate_leases_and_held_events() {
    let mut app = App::new(Engine::Postgres);
    app.run_successfully(&["init", "--table", "Second"]).assert_text("Created public.second.");
    let _relay = app.spawn_leader();
    app.insert_malformed_event("k", 0);
    app.wait_for_status(0, 1);
    app.sql.execute(&app.build_insert_sql("k", [1]).replace("INTO outbox", "INTO second"));
    app.run_successfully(&["run", "--drain", "--table", "second"]);
    assert_eq!(app.audit_delivery([("k", 1)]), 0);
}

#[test]
fn url_schema_is_used_and_hibernate_sequence_does_not_change_order() {
    let app = App::with_flag(Database::new(Engine::Postgres));
    let url = format!("jdbc:{}?currentSchema=orders,public", app.database.get_url());
    let mut app = app.with_setting("database", &url);
    app.sql.execute("CREATE SCHEMA orders; SET search_path = orders; CREATE SEQUENCE hibernate_sequence");
    app.run_successfully(&["init"]).assert_text("Created orders.outbox").assert_text("order: id\n");
    app.insert_events("k", [1]);
    app.drain();
    assert_eq!(app.audit_delivery([("k", 1)]), 0);
}
