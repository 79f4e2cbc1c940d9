//! Cutover from Debezium to outboxd and back, with concurrent writers.

use std::sync::{Mutex, PoisonError};

use outboxd_testkit::audit::Audit;
use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::process::{Process, Signal};
use outboxd_testkit::servers::{Kafka, KafkaConnect, Postgres};
use outboxd_testkit::wait_until;
use serde_json::json;

use super::{Connector, STRING_CONVERTERS, create_mysql_database, create_postgres_database, partition_by_sender};
use crate::harness::{App, CommandOutput, Writers, build_outboxd_command, suite};

suite!(
    postgres: create_postgres_database(),
    mysql_with_gtids: create_mysql_database(),
    mysql_by_position: Database::new(Engine::MySql)
    => [cutover_and_rollback_under_load_lose_no_events]
);

fn cutover_and_rollback_under_load_lose_no_events(database: Database) {
    // The shared worker can hang while it stops and resumes several connectors at once.
    static WORKER_LOCK: Mutex<()> = Mutex::new(());
    let _worker_guard = WORKER_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    let mut app = App::new_unconfigured(database);
    let connect = KafkaConnect::get_shared();
    let kafka = Kafka::get_shared();
    let is_postgres = app.database.engine == Engine::Postgres;
    kafka.declare_topic(&app.topic);
    app.sql.execute("CREATE TABLE outbox (id serial PRIMARY KEY, aggregate_type varchar(99), aggregate_id varchar(99), type text, payload text)");
    let settings = "T.table.field.event.key=aggregate_id\nT.route.by.field=aggregate_type\nT.route.topic.replacement=${routedByValue}";
    let connector = Connector::create(
        &app,
        "outbox",
        &format!("{STRING_CONVERTERS}\n{settings}\npublication.autocreate.mode=all_tables"),
    );
    app.insert_events("first", [1]);
    connector.wait_until("the connector runs", || kafka.count_messages(&app.topic) == 1);
    let writers = Writers::start(&app);
    let wait_for_more_records = |sender: &str, is_debezium: bool| {
        let count_records = || {
            let (debezium_records, outboxd_records) = partition_by_sender(kafka.read_raw_records(&app.topic));
            if is_debezium { debezium_records.len() } else { outboxd_records.len() }
        };
        let initial_total = kafka.count_messages(&app.topic);
        let initial_count = count_records();
        // Counting the messages is cheaper than reading them.
        connector.wait_until(&format!("{sender} publishes"), || {
            kafka.count_messages(&app.topic) > initial_total + 100 && count_records() > initial_count + 100
        });
    };
    wait_for_more_records("Debezium", true);

    let spawn_relay =
        || Process::spawn(&build_outboxd_command(&connector.directory, &["run"]), &connector.directory.join("log"));
    let mut relay = if is_postgres {
        connector.import_config(&[]);
        connector.run_successfully(&["init"]);
        let relay = spawn_relay();
        relay.wait_for_log("(Debezium Streaming) is still attached to slot");
        CommandOutput::from_command(&mut build_outboxd_command(&connector.directory, &["doctor"]))
            .assert_exit_code(1)
            .assert_text("stop that connector");
        connect.stop_connector(&connector.name);
        relay
    } else {
        connect.stop_connector(&connector.name);
        std::fs::write(
            connector.directory.join("offsets.json"),
            connect.send_connector_request("GET", &connector.name, "/offsets", None).body,
        )
        .unwrap();
        connector.import_config(&["--offsets", "offsets.json"]);
        connector.run_successfully(&["init"]);
        spawn_relay()
    };
    wait_for_more_records("outboxd", false);
    if is_postgres {
        let offset = connect.send_connector_request("GET", &connector.name, "/offsets", None).parse_json()["offsets"]
            [0]["offset"]["lsn"]
            .clone();
        let is_past_offset_query = format!(
            "SELECT count(*) FROM pg_replication_slots, pg_log_standby_snapshot() \
             WHERE database = current_database() AND restart_lsn - '0/0' > {offset}"
        );
        wait_until("the slot no longer has the connector's offset", || {
            app.database.connect().query_integer(&is_past_offset_query) == 1
        });
    }
    assert_eq!(relay.signal_and_wait(Signal::TERM), 0);

    if is_postgres {
        connect.send_connector_request(
            "PATCH",
            &connector.name,
            "/config",
            Some(&json!({ "offset.mismatch.strategy": "trust_slot" })),
        );
    } else {
        let status = connector.run_successfully(&["status", "--json"]).parse_json();
        let mut offsets = connect.send_connector_request("GET", &connector.name, "/offsets", None).parse_json();
        let offset = &mut offsets["offsets"][0]["offset"];
        offset["event"] = json!(0);
        offset["row"] = json!(0);
        match status["log"]["position"].as_str().unwrap().split_once(':').unwrap() {
            ("gtid", gtids) => offset["gtids"] = json!(gtids),
            (_, file_position) => {
                let (file, position) = file_position.split_once(':').unwrap();
                offset["file"] = json!(file);
                offset["pos"] = json!(position.parse::<u64>().unwrap());
            }
        }
        connect.send_connector_request("PATCH", &connector.name, "/offsets", Some(&offsets));
    }
    connect.send_connector_request("PUT", &connector.name, "/resume", None);
    wait_for_more_records("Debezium, again,", true);
    let committed = [writers.finish(), vec![("first".into(), 1)]].concat();
    let event_count: usize = committed.iter().map(|(_, count)| count).sum();
    let read_ids = || {
        std::collections::BTreeSet::from_iter(
            kafka.read_raw_records(&app.topic).into_iter().map(|record| record.headers["id"].clone()),
        )
    };
    connector.wait_until("all events have arrived", || {
        kafka.count_messages(&app.topic) >= event_count && read_ids().len() == event_count
    });
    let mut audit = Audit::default();
    for record in kafka.read_raw_records(&app.topic) {
        audit.record_delivery(&record.key.unwrap(), record.value.unwrap().parse().unwrap(), &record.headers["id"]);
    }
    let duplicate_count = audit.finish(committed);
    assert!(duplicate_count < 100, "{duplicate_count} of {event_count} events were duplicated");
}

#[test]
fn foreign_slot_is_never_dropped_and_unusable_slot_is_reported() {
    let server = Postgres::start(&["wal_level=logical", "fsync=off"]);
    let mut app =
        App::new_unconfigured(server.create_database()).with_setting("capture", "cdc").with_broker(Kafka::get_shared());
    app.sql.execute(
        "CREATE TABLE outbox (id serial PRIMARY KEY, aggregate_type text, aggregate_id text, type text, payload text)",
    );
    app.sql.execute("CREATE PUBLICATION \"Foreign pub\" FOR TABLES IN SCHEMA public");
    for (slot, plugin) in [("foreign_slot", "pgoutput"), ("other", "test_decoding")] {
        app.sql.execute(&format!("SELECT pg_create_logical_replication_slot('{slot}', '{plugin}')"));
    }
    app.run_successfully(&["init", "--start", "slot:foreign_slot"]);
    app.insert_events("k", 1..=2);
    app.sql.execute("UPDATE outbox SET type = 'x'; DELETE FROM outbox; TRUNCATE outbox");
    for (slot, expected_code, expected_name) in [
        ("slot:none", "slot_not_found", "slot none"),
        ("slot:other", "unsupported_output_plugin", "test_decoding"),
        ("slot:foreign_slot", "publication_unusable", "dbz_publication"),
    ] {
        app.run(&["run", "--drain", "--start", slot]).assert_error(2, expected_code).assert_text(expected_name);
    }
    app.run_successfully(&["run", "--drain", "--start", "slot:foreign_slot", "--set", "publication=Foreign pub"]);
    app.insert_events("k", [3]);
    app.drain();
    app.run_successfully(&["status"]).assert_text("for slot foreign_slot");
    app.run_successfully(&["run", "--drain", "--start-over", "--start", "now"]);
    assert_eq!(app.audit_delivery([("k", 3)]), 0);
    let slot_count_query = "SELECT count(*) FROM pg_replication_slots WHERE slot_name IN ('foreign_slot', 'other')";
    wait_until("both slots exist", || app.sql.query_integer(slot_count_query) == 2);
}
