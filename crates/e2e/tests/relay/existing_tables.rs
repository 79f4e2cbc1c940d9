//! Outbox tables that `init` did not create.

use outboxd_testkit::broker::Record;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::servers::Kafka;

use crate::harness::{App, audit_records, get_fixture_path, suite};

suite!(
    tutorial_mysql: load_fixture("tutorial.mysql.sql", Engine::MySql),
    tutorial_mariadb: load_fixture("tutorial.mysql.sql", Engine::MariaDb),
    hibernate_flag_mysql: load_fixture("hibernate-flag.mysql.sql", Engine::MySql),
    hibernate_flag_mariadb: load_fixture("hibernate-flag.mysql.sql", Engine::MariaDb),
    hibernate_flag_postgres: load_fixture("hibernate-flag.postgres.sql", Engine::Postgres),
    hibernate_lob_mysql: load_fixture("hibernate-lob.mysql.sql", Engine::MySql),
    hibernate_lob_mariadb: load_fixture("hibernate-lob.mysql.sql", Engine::MariaDb),
    hibernate_lob_postgres: load_fixture("hibernate-lob.postgres.sql", Engine::Postgres),
    hibernate_lob_text_postgres: load_fixture("hibernate-lob-text.postgres.sql", Engine::Postgres).with_setting("text_payload", "large-object"),
    status_postgres: load_fixture("status.postgres.sql", Engine::Postgres).with_setting("table", "OutboxEvent")
    => [drains_into_kafka_with_no_mapping, suggested_index_removes_warning, held_events_are_restored_intact]
);

/// Creates an app whose outbox is the table `outbox_event` of the fixture `file_name`.
fn load_fixture(file_name: &str, engine: Engine) -> App {
    create_app(&std::fs::read_to_string(get_fixture_path(file_name)).unwrap(), engine)
}

/// Creates an app whose outbox is the table `outbox_event`, which `sql` creates.
fn create_app(sql: &str, engine: Engine) -> App {
    let mut app = App::new_unconfigured(Database::new(engine)).with_broker(Kafka::get_shared());
    app.sql.execute(sql);
    let topic = app.topic.clone();
    app.with_setting("table", "outbox_event").with_setting("topic", &topic).with_setting("ordering", "best-effort")
}

/// Returns a template whose topics exceed Kafka's limit of 249 bytes, so that every event is held.
fn build_too_long_topic() -> String {
    "x".repeat(245) + "{type}"
}

fn drains_into_kafka_with_no_mapping(app: App) {
    app.run_successfully(&["init"]).assert_text("columns: id");
    assert_eq!(app.get_status()["pending"], 3);
    app.drain();
    assert_eq!(app.get_status()["pending"], 0);
    app.drain();
    assert_fixture_events(&app.read_records());
}

fn suggested_index_removes_warning(mut app: App) {
    let stdout = app.run_successfully(&["init"]).stdout;
    app.sql.execute(stdout[stdout.find("CREATE INDEX").unwrap()..].lines().next().unwrap());
    assert!(!app.drain().has_code("missing_index"));
    assert_fixture_events(&app.read_records());
}

fn held_events_are_restored_intact(app: App) {
    let app = app.initialize();
    let too_long_topic = build_too_long_topic();
    let preview = app.run_successfully(&["run", "--dry-run"]).parse_json_lines();
    app.run(&["run", "--drain", "--topic", &too_long_topic]).assert_exit_code(3).assert_text("not a legal");
    app.wait_for_status(0, 3);
    app.run_successfully(&["held", "restore"]);
    assert_eq!(app.run_successfully(&["run", "--dry-run"]).parse_json_lines(), preview);
    app.run(&["run", "--drain", "--topic", &too_long_topic]).assert_exit_code(3).assert_text("not a legal");
    app.drain_with_reconfigure(&[]).assert_exit_code(0);
    assert_fixture_events(&app.read_records());
    for (record, line) in app.read_records().iter().zip(preview) {
        assert_eq!(serde_json::json!(record.headers), line["headers"]);
    }
}

fn assert_fixture_events(records: &[Record]) {
    let actual: Vec<_> = records
        .iter()
        .map(|record| (record.key.as_deref().unwrap(), &*record.headers["type"], record.as_text()))
        .collect();
    let expected = [
        ("OrderCreated", r#"{"n": 1, "note": "주문"}"#),
        ("OrderPaid", r#"{"n": 2}"#),
        ("OrderShipped", r#"{"n": 3}"#),
    ];
    assert_eq!(actual, expected.map(|(event_type, payload)| ("42", event_type, payload)));
    for record in records {
        assert_eq!(record.headers.contains_key("dedup_id"), record.headers["id"].len() != 36);
        assert!(record.headers["occurred_at"].starts_with("2026-12-01T"));
    }
}

#[test]
fn large_object_oid_is_published_only_if_configured() {
    let mut app = load_fixture("hibernate-lob-text.postgres.sql", Engine::Postgres).initialize();
    app.run(&["run", "--drain"]).assert_error(2, "ambiguous_large_object").assert_invalid_setting("text_payload");
    app.run(&["run", "--dry-run"]).assert_error(2, "ambiguous_large_object").assert_invalid_setting("text_payload");
    assert_eq!(app.read_records(), []);
    app.run_successfully(&["run", "--drain", "--text-payload", "literal"]);
    let oids = app.sql.query_column("SELECT payload FROM outbox_event WHERE id > 1 ORDER BY occurred_at");
    assert_eq!(app.read_records().iter().map(Record::as_text).collect::<Vec<_>>(), oids);
}

#[test]
fn missing_large_object_holds_its_key() {
    let mut app = load_fixture("hibernate-lob.postgres.sql", Engine::Postgres).initialize();
    app.sql.execute("SELECT lo_unlink(payload) FROM outbox_event WHERE id = 2");
    app.run(&["run", "--drain"]).assert_exit_code(3).assert_text("which does not exist");
    app.sql.execute(r#"UPDATE outbox_event SET payload = lo_from_bytea(0, '{"n": 2}') WHERE id = 2"#);
    app.drain();
    assert_fixture_events(&app.read_records());
}

#[test]
fn pooled_ids_are_published_in_creation_time_order() {
    let mut app = load_fixture("hibernate-lob.mysql.sql", Engine::MySql);
    app.sql.execute("DELETE FROM outbox_event; ALTER TABLE outbox_event MODIFY id bigint AUTO_INCREMENT");
    app.run_successfully(&["init", "--ordering", "strict"])
        .assert_text("order: occurred_at, then id")
        .assert_text("best-effort");
    let insert_row = |app: &mut App, id, number| {
        let values = format!("{id}, 'k', 'Changed', '{number}', '2026-12-01 09:00:0{number}', FALSE, 0");
        let columns = "id, aggregate_id, type, payload, occurred_at, processed, attempts";
        app.sql.execute(&format!("INSERT INTO outbox_event ({columns}) VALUES ({values})"));
    };
    for (id, number) in [(51, 1), (1, 2), (52, 3)] {
        insert_row(&mut app, id, number);
    }
    let _relay = app.spawn_leader();
    app.wait_for_status(0, 0);
    insert_row(&mut app, 2, 4);
    app.wait_for_status(0, 0);
    assert_eq!(app.audit_delivery([("k", 4)]), 0);
}

#[test]
fn null_routing_column_holds_key_and_updates_row() {
    let mut app =
        load_fixture("tutorial.mysql.sql", Engine::MySql).with_setting("topic", "{aggregate_type}").initialize();
    let repair_sql = format!("UPDATE outbox_event SET aggregate_type = '{}'", app.topic);
    app.sql.execute("UPDATE outbox_event SET aggregate_type = NULL, processed = NULL WHERE id > 1");
    app.run(&["run", "--drain"]).assert_exit_code(3).assert_text("its aggregate_type is NULL");
    let progress_query =
        "SELECT concat(processed, ' ', processed_at IS NOT NULL, ' ', attempts) FROM outbox_event WHERE id > 1";
    assert_eq!(app.sql.query_column(progress_query), ["1 0 1", "1 0 0", "1 0 0"]);
    app.sql.execute(&repair_sql);
    app.drain();
    assert_eq!(app.sql.query_column(progress_query), ["1 1 1", "1 1 0", "1 1 0"]);
    assert_fixture_events(&app.read_records());
}

/// The rows are deleted as they are held, so the published events come from `outboxd_held`.
#[test]
fn text_that_postgres_cannot_store_or_index_is_held_intact() {
    let app = App::new_unconfigured(Database::new(Engine::Postgres)).with_setting("after_publish", "delete");
    let mut app = app.with_broker(Kafka::get_shared());
    let long_id: String = std::iter::repeat_with(fastrand::alphanumeric).take(9000).collect();
    app.sql.execute(&format!(
        "CREATE TABLE outbox (id serial PRIMARY KEY, event_id text, aggregate_type text, aggregate_id bytea, \
           type text, headers bytea, payload text); \
         INSERT INTO outbox (event_id, aggregate_type, aggregate_id, type, headers, payload) VALUES \
           ('{long_id}', '{0}', '\\x0001030102', 'Changed', NULL, '1'), \
           ('java', '{0}', 'other', 'Changed', '\\xaced0005', '1')",
        app.topic
    ));
    app.run_successfully(&["init"]);
    app.run(&["run", "--drain", "--topic", "{aggregate_id}"]).assert_exit_code(3).assert_text("not a legal");
    assert_eq!(app.sql.query_integer("SELECT count(*) FROM outbox"), 0);
    app.run_successfully(&["held", "discard", "java"]);
    app.drain_with_reconfigure(&[]).assert_exit_code(0);
    assert_eq!(app.audit_delivery([("\0\x01\x03\x01\x02", 1)]), 0);
    assert_eq!(app.read_records()[0].headers["id"], long_id);
}

#[test]
fn status_column_changes_from_pending_to_failed_to_sent() {
    let mut app = load_fixture("status.postgres.sql", Engine::Postgres)
        .with_setting("table", r#"public."OutboxEvent""#)
        .with_setting("status.held", "FAILED")
        .initialize();
    let progress_query = r#"SELECT concat_ws(' ', status, "retryCount", "sentAt" > now() - interval '1 hour')
                  FROM "OutboxEvent" WHERE "aggregateId" = '42' ORDER BY "createdAt""#;
    app.run(&["run", "--drain", "--topic", &build_too_long_topic()]).assert_held_keys(1);
    assert_eq!(app.sql.query_column(progress_query), ["FAILED 1", "FAILED 0", "FAILED 0"]);
    app.drain_with_reconfigure(&[]).assert_exit_code(0);
    assert_eq!(app.sql.query_column(progress_query), ["SENT 1 t", "SENT 0 t", "SENT 0 t"]);
    assert_eq!(app.read_records()[0].headers["id"], "f3b6e0d4-91a7-4f0c-8d3e-5a2b7c9e1f00");
}

#[test]
fn local_times_use_time_zone_of_url() {
    let app = load_fixture("hibernate-flag.mysql.sql", Engine::MySql);
    let read_occurred_at = |arguments: &[&str]| {
        let lines = app.run_successfully(&[&["run", "--dry-run"], arguments].concat()).parse_json_lines();
        lines[0]["headers"]["occurred_at"].as_str().unwrap().to_owned()
    };
    let url = format!("jdbc:{}?useSSL=false&serverTimezone=Asia/Seoul&characterEncoding=UTF-8", app.database.get_url());
    assert_eq!(read_occurred_at(&[]), "2026-12-01T18:00:00.2Z");
    assert_eq!(read_occurred_at(&["--database", &url]), "2026-12-01T09:00:00.2Z");
    assert_eq!(read_occurred_at(&["--database", &url, "--time-zone", "-03:30"]), "2026-12-01T21:30:00.2Z");
}

#[test]
fn mark_preserves_auto_updated_creation_time() {
    let sql = "CREATE TABLE outbox_event (id binary(16) PRIMARY KEY, aggregate_id bigint unsigned, type text, payload json, \
               created_at timestamp DEFAULT now() ON UPDATE now(), status enum('NEW', 'PUBLISHED')); \
               INSERT INTO outbox_event VALUES (uuid_to_bin('f3b6e0d4-91a7-4f0c-8d3e-5a2b7c9e1f00'), \
               18446744073709551615, 'T', '[1]', '2026-12-01', 'NEW')";
    let mut app = create_app(sql, Engine::MySql).initialize();
    app.drain();
    assert_eq!(
        app.sql.query_column("SELECT concat(status, ' ', created_at) FROM outbox_event"),
        ["PUBLISHED 2026-12-01 00:00:00"]
    );
    let [record] = app.read_records().try_into().unwrap();
    assert_eq!((record.key.as_deref(), record.as_text()), (Some("18446744073709551615"), "[1]"));
    assert_eq!(record.headers["id"], "f3b6e0d4-91a7-4f0c-8d3e-5a2b7c9e1f00");
}

#[test]
fn unrecognised_column_names_require_settings() {
    let sql = r#"CREATE SCHEMA "my app"; CREATE TABLE "my app"."x; {y}" (n serial PRIMARY KEY, "the ""key""" int, type text,
                 event_type text, body bytea, phase smallint);
                 INSERT INTO "my app"."x; {y}" VALUES (1, 7, 'a', 'b', '1', 10), (2, 7, 'a', 'b', '9', 20)"#;
    let app = create_app(sql, Engine::Postgres).with_setting("table", r#""my app"."x; {y}""#);
    let mut config_text = String::new();
    for (setting, value) in [
        ("columns.type", "EventType"),
        ("columns.payload", "body"),
        ("columns.aggregate_id", r#"the "key""#),
        ("columns.status", "phase"),
    ] {
        app.run(&["init"]).assert_exit_code(2).assert_text(setting);
        config_text += &format!("{setting} = '{value}'\n");
        std::fs::write(app.get_path("outboxd.toml"), &config_text).unwrap();
    }
    app.run(&["init"]).assert_invalid_setting("status.pending");
    let app = app.with_setting("status.pending", "10").with_setting("status.published", "20").initialize();
    app.run(&["init", "--set", "columns.headers=nope"]).assert_error(2, "column_not_found").assert_text("nope");
    app.drain();
    assert_eq!(app.audit_delivery([("7", 1)]), 0);
    assert_eq!(app.read_records()[0].headers["type"], "b");
}

#[test]
fn sent_time_alone_records_progress() {
    let sql = "CREATE TABLE outbox_event (id integer PRIMARY KEY, aggregateId, eventType, payload, sentAt datetime); \
               INSERT INTO outbox_event VALUES (1, 'k', 'T', '9', '2026-12-01'), (2, 'k', 'T', '1', NULL)";
    let app = create_app(sql, Engine::Sqlite).initialize();
    app.drain();
    app.drain();
    assert_eq!(app.audit_delivery([("k", 1)]), 0);
}

#[test]
fn held_event_is_not_confused_with_new_row_with_same_id() {
    let mut app = load_fixture("tutorial.mysql.sql", Engine::MySql).initialize();
    app.run(&["run", "--drain", "--topic", &build_too_long_topic()]).assert_held_keys(1);
    app.sql.execute(
        "TRUNCATE outbox_event; INSERT INTO outbox_event (aggregate_id, type, payload, occurred_at) \
         VALUES ('new', 'T', '1', now()), ('new', 'T', '2', now()), ('new', 'T', '3', now())",
    );
    app.drain_with_reconfigure(&[]).assert_exit_code(0);
    let (new_records, held_records): (Vec<_>, Vec<_>) =
        app.read_records().into_iter().partition(|record| record.key.as_deref() == Some("new"));
    assert_fixture_events(&held_records);
    assert_eq!(audit_records(&new_records, [("new", 3)]), 0);
}

#[test]
fn tables_unsafe_to_poll_are_refused_with_hint() {
    let debezium = load_fixture("debezium.postgres.sql", Engine::Postgres).with_setting("table", "outboxevent");
    let mut debezium = debezium.with_setting("ordering", "strict");
    debezium.run(&["init"]).assert_exit_code(2).assert_text("--after-publish delete");
    debezium.run(&["init", "--after-publish", "delete"]).assert_error(2, "unknown_order").assert_hint("ADD COLUMN seq");
    debezium.sql.execute("ALTER TABLE outboxevent ADD COLUMN seq bigint GENERATED ALWAYS AS IDENTITY");
    debezium.run_successfully(&["init", "--after-publish", "delete"]);

    let mut myisam = load_fixture("tutorial.mysql.sql", Engine::MySql);
    myisam.sql.execute("ALTER TABLE outbox_event ENGINE = MyISAM");
    myisam.run(&["init"]).assert_error(1, "table_not_transactional").assert_hint("ENGINE = InnoDB");
}

#[test]
fn row_marked_by_competing_writer_raises_alert() {
    let mut app = load_fixture("hibernate-flag.postgres.sql", Engine::Postgres).initialize();
    let mut competing_writer = app.database.connect();
    competing_writer.execute("BEGIN; UPDATE outbox_event SET published = true");
    let relay = app.spawn_leader();
    app.wait_for_records(3);
    competing_writer.execute("COMMIT");
    relay.wait_for_code("competing_writer");
    assert_eq!(app.sql.query_integer("SELECT count(*) FROM outbox_event WHERE NOT published"), 0);
}

#[test]
fn status_values_persist_after_drain_and_satisfy_check_constraint() {
    for engine in [Engine::Postgres, Engine::MySql, Engine::MariaDb, Engine::Sqlite] {
        for check in ["", "CHECK (status IN ('PENDING', 'SENT'))"] {
            let sql = format!(
                "CREATE TABLE outbox_event (id integer PRIMARY KEY, aggregate_id text, type text, payload text, \
                 created_at timestamp NULL, retries integer, status varchar(20) {check}); \
                 INSERT INTO outbox_event VALUES (1, 'k', 'T', '9', NULL, 0, 'SENT'), (2, 'k', 'Changed', '1', NULL, 0, 'PENDING')"
            );
            let mut app = create_app(&sql, engine).initialize();
            app.run(&["run", "--drain", "--topic", &build_too_long_topic()]).assert_held_keys(1);
            assert_eq!(app.sql.query_column("SELECT status FROM outbox_event WHERE id = 2"), ["SENT"], "{engine:?}");
            app.run_successfully(&["held", "restore"]);
            app.drain_with_reconfigure(&[]).assert_exit_code(0);
            app.drain();
            assert_eq!(app.audit_delivery([("k", 1)]), 0);
        }
    }
}

#[test]
fn restored_row_keeps_original_time_format() {
    let numbers = ["1796115600", "1796115600000", "1796115600123456", "1796115600123456789"];
    let texts = ["'2026-12-01T18:00:00+09:00'", "'2026-12-01 09:00:00'"];
    for engine in [Engine::Postgres, Engine::MySql, Engine::MariaDb, Engine::Sqlite] {
        let mut cases = vec![("bigint", &numbers[..]), ("decimal(20)", &numbers), ("varchar(30)", &texts)];
        if engine == Engine::Sqlite {
            cases.extend([("timestamp", &numbers[..]), ("", &numbers[..])]);
        }
        for (column_type, times) in cases {
            let sql = format!(
                "CREATE TABLE outbox_event (id bigint PRIMARY KEY, aggregate_id text, type text, payload text, \
                 created_at {column_type}, published boolean NOT NULL, headers text)"
            );
            let mut app = create_app(&sql, engine).initialize();
            for (id, time) in times.iter().enumerate() {
                app.sql.execute(&format!(
                    "INSERT INTO outbox_event VALUES ({id}, 'k', 'T', '1', {time}, false, 'broken')"
                ));
            }
            app.run(&["run", "--drain"]).assert_held_keys(1);
            app.sql.execute("DELETE FROM outbox_event");
            app.run_successfully(&["held", "restore"]);
            for (id, time) in times.iter().enumerate() {
                let matching_ids =
                    app.sql.query_column(&format!("SELECT id FROM outbox_event WHERE created_at = {time}"));
                assert_eq!(matching_ids, [id.to_string()], "{engine:?} {column_type} {time}");
            }
        }
    }
}

#[test]
fn uuid_padded_by_hibernate_is_read_as_uuid() {
    let id = "f3b6e0d4-91a7-4f0c-8d3e-5a2b7c9e1f00";
    let sql = format!(
        "CREATE TABLE outbox_event (id binary(255) PRIMARY KEY, aggregate_id binary(255), type text, payload text, \
         created_at datetime, sent bit); \
         INSERT INTO outbox_event VALUES (uuid_to_bin('{id}'), uuid_to_bin('{id}'), 'T', '1', now(), 0)"
    );
    let app = create_app(&sql, Engine::MySql).initialize();
    app.drain();
    app.drain();
    assert_eq!(app.audit_delivery([(id, 1)]), 0);
    assert_eq!(app.read_records()[0].headers["id"], id);
}

#[test]
fn ineffective_marks_stop_relay() {
    let mut app = load_fixture("hibernate-flag.postgres.sql", Engine::Postgres).initialize();
    app.sql.execute("CREATE RULE frozen AS ON UPDATE TO outbox_event DO INSTEAD NOTHING");
    app.run(&["run"]).assert_error(1, "ineffective_write");
    assert_fixture_events(&app.read_records());
}
