//! Text that the database stores, and cannot convert to or from UTF-8.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::servers::{Postgres, Reply, Webhook};
use outboxd_testkit::{generate_unique_name, wait_until};

use super::create_fixture_app;
use crate::harness::App;

fn create_database(encoding: &str) -> Database {
    let maintenance_database = Postgres::get_shared_logical().get_maintenance_database();
    let name = generate_unique_name("app");
    maintenance_database.connect().execute(&format!("CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0"));
    Database { name, ..maintenance_database }
}

/// Returns the UPDATE that `held show` prints for the event `id`, completed with `assignment`.
fn read_repair_statement(app: &App, id: &str, assignment: &str) -> String {
    let output = app.run_successfully(&["held", "show", id]);
    let statement = output.stdout.lines().find_map(|line| line.strip_prefix("to change it")).unwrap();
    statement.trim().replace("...", assignment)
}

/// Removes the messages of `topic`, and returns their keys and payloads, sorted by key.
fn take_messages(webhook: &Webhook, topic: &str) -> Vec<(String, Vec<u8>)> {
    let mut messages: Vec<_> =
        webhook.read_records(topic).into_iter().map(|record| (record.key.unwrap(), record.value.unwrap())).collect();
    messages.sort();
    messages
}

#[test]
fn invalid_byte_is_delivered_in_a_payload_and_held_in_a_key() {
    // 0x81 is undefined in WIN1252, where 0xFF is a letter.
    for (encoding, expected_payload) in [("SQL_ASCII", &b"\xff"[..]), ("WIN1252", "ÿ".as_bytes())] {
        for capture in ["poll", "cdc"] {
            let webhook = Webhook::start();
            let mut app = create_fixture_app(create_database(encoding), "invalid-byte.postgres.sql", &webhook)
                .with_setting("capture", capture)
                .initialize();
            app.drain();
            let expected = [("a", &b"before"[..]), ("b", expected_payload), ("c", b"after")];
            assert_eq!(take_messages(&webhook, "t"), expected.map(|(key, payload)| (key.into(), payload.into())));

            app.sql.execute(
                "INSERT INTO ob (aggregate_id, event_type, payload) VALUES \
                 ('d', 'T', E'x\\201'), (E'e\\201', 'T', 'held'), ('f', 'T', '€ é')",
            );
            if capture == "cdc" {
                // The log is then the only source of these events.
                app.sql.execute("DELETE FROM ob");
            }
            app.run(&["run", "--drain"]).assert_held_keys(1);
            let expected = [("d", &b"x\x81"[..]), ("f", "€ é".as_bytes())];
            assert_eq!(take_messages(&webhook, "t"), expected.map(|(key, payload)| (key.into(), payload.into())));
            assert!(
                app.list_held_events()[0]["reason"].as_str().unwrap().contains("not UTF-8"),
                "{encoding} {capture}"
            );
        }
    }
}

#[test]
fn multi_byte_character_that_unicode_lacks_is_delivered_in_a_payload_and_held_in_a_key() {
    // 0xFEFE is a user-defined character. The status and a column name make the relay's queries non-ASCII.
    for (encoding, word) in [("EUC_KR", "대기"), ("EUC_JP", "待機ｱ丂"), ("EUC_CN", "等待"), ("EUC_TW", "等待乂")]
    {
        for capture in ["poll", "cdc"] {
            let database = create_database(encoding);
            database.connect().execute(&format!(
                "CREATE TABLE outbox (id bigserial PRIMARY KEY, aggregate_type text, aggregate_id text, type text, \
                 \"{word}\" text, status text NOT NULL DEFAULT '{word}')"
            ));
            let settings = [
                ("capture", capture),
                ("ordering", "best-effort"),
                ("columns.payload", word),
                ("status.pending", word),
                ("status.published", "SENT"),
            ];
            let (mut app, webhook) = App::with_webhook(database, &settings);
            app.drain();
            app.sql.execute(&format!(
                "INSERT INTO outbox (aggregate_type, aggregate_id, type, \"{word}\") VALUES \
                 ('{0}', 'a', 'T', E'x\\376\\376'), ('{0}', E'b\\376\\376', 'T', 'held'), ('{0}', 'c', 'T', '{word}')",
                app.topic
            ));
            app.run(&["run", "--drain"]).assert_held_keys(1);
            let expected = [("a", &b"x\xfe\xfe"[..]), ("c", word.as_bytes())];
            let expected = expected.map(|(key, payload)| (key.into(), payload.into()));
            assert_eq!(take_messages(&webhook, &app.topic), expected, "{encoding} {capture}");
        }
    }
}

#[test]
fn unconvertible_text_that_parses_as_utf8_is_not_decoded_as_utf8() {
    // As UTF-8, 0xC9A1 is U+0261 and 0xC381 is U+00C1. In CDC, a numeric column makes the server decode the row.
    for (encoding, bytes, digits) in [("EUC_KR", b"\xc9\xa1", "c9a1"), ("WIN1252", b"\xc3\x81", "c381")] {
        for (capture, type_column_type) in [("poll", "text"), ("cdc", "text"), ("cdc", "numeric")] {
            let database = create_database(encoding);
            database.connect().execute(&format!(
                "CREATE TABLE outbox (id text PRIMARY KEY, seq bigserial, aggregate_type text, aggregate_id text, \
                 type {type_column_type}, payload text, published boolean NOT NULL DEFAULT FALSE)"
            ));
            let (mut app, webhook) = App::with_webhook(database, &[("capture", capture), ("columns.type", "type")]);
            app.drain();
            let text = format!("convert_from(decode('{digits}', 'hex'), '{encoding}')");
            app.sql.execute(&format!(
                "INSERT INTO outbox (id, aggregate_type, aggregate_id, type, payload) \
                 VALUES ({text}, '{0}', 'a', '1', {text}), ('b', '{0}', {text}, '1', 'held')",
                app.topic
            ));
            app.run(&["run", "--drain"]).assert_held_keys(1);
            let context = format!("{encoding} {capture} {type_column_type}");
            let records = webhook.read_records(&app.topic);
            assert_eq!(records.len(), 1, "{context}");
            assert_eq!(records[0].headers["id"], format!("invalid-utf8:{digits}"), "{context}");
            assert_eq!(records[0].value.as_deref(), Some(&bytes[..]), "{context}");
            assert_eq!(app.sql.query_integer("SELECT count(*) FROM outbox WHERE published AND id <> 'b'"), 1);
            assert!(app.list_held_events()[0]["reason"].as_str().unwrap().contains("not UTF-8"), "{context}");
        }
    }
}

#[test]
fn sqlite_text_primary_key_may_be_invalid_text_or_a_blob() {
    let database = Database::new(Engine::Sqlite);
    database.connect().execute(
        "CREATE TABLE outbox (id text PRIMARY KEY, seq integer, aggregate_type text, aggregate_id text, type text, \
         payload text, published boolean NOT NULL DEFAULT FALSE)",
    );
    let (mut app, webhook) = App::with_webhook(database, &[("columns.order", "seq")]);
    let cases = [
        ("CAST(x'61ff' AS text)", "invalid-utf8:61ff"),
        ("x'61ff'", "blob-key:61ff"),
        ("x'62'", "blob-key:62"),
        ("'b'", "b"),
        ("'blob-key:62'", "blob-key:blob-key:62"),
        ("'invalid-utf8:61ff'", "invalid-utf8:invalid-utf8:61ff"),
        ("'blob-key:' || CAST(x'ff' AS text)", "invalid-utf8:626c6f622d6b65793aff"),
    ];
    for (index, (id, _)) in cases.into_iter().enumerate() {
        app.sql.execute(&format!("INSERT INTO outbox VALUES ({id}, {index}, '{}', 'k', 'T', '1', FALSE)", app.topic));
    }
    app.drain();
    let ids: Vec<String> = webhook.read_records(&app.topic).iter().map(|record| record.headers["id"].clone()).collect();
    assert_eq!(ids, cases.map(|(_, expected_id)| expected_id));
    assert_eq!(app.sql.query_integer("SELECT count(*) FROM outbox WHERE published"), 7);
    for id in &ids {
        let events = app.run_successfully(&["find", id.as_str(), "--json"]).parse_json();
        assert_eq!(events.as_array().unwrap().len(), 1, "{id}");
    }
}

#[test]
fn invalid_byte_in_a_text_primary_key_is_published_in_hexadecimal() {
    for (encoding, capture) in [("SQL_ASCII", "poll"), ("SQL_ASCII", "cdc"), ("WIN1252", "poll"), ("WIN1252", "cdc")] {
        let database = create_database(encoding);
        database.connect().execute(
            "CREATE TABLE outbox (id text PRIMARY KEY, seq bigserial, aggregate_type text, aggregate_id text, \
             type text, payload text, published boolean NOT NULL DEFAULT FALSE)",
        );
        let (mut app, webhook) = App::with_webhook(database, &[("capture", capture)]);
        app.drain();
        app.sql.execute(&format!(
            "INSERT INTO outbox (id, aggregate_type, aggregate_id, type, payload) \
             VALUES (E'a\\201', '{0}', 'k', 'T', '1'), ('b', '{0}', 'k', 'T', '2')",
            app.topic
        ));
        app.drain();
        let ids: Vec<String> =
            webhook.read_records(&app.topic).iter().map(|record| record.headers["id"].clone()).collect();
        assert_eq!(ids, ["invalid-utf8:6181", "b"], "{encoding} {capture}");
        assert_eq!(app.sql.query_integer("SELECT count(*) FROM outbox WHERE published"), 2);
    }
}

#[test]
fn broker_response_that_the_database_cannot_encode_is_stored_escaped() {
    let webhook = Webhook::start();
    webhook.set_handler(|request| match request.get_header("aggregate_id") {
        Some("refused") => Reply::Raw(|stream| {
            stream.write_all("HTTP/1.1 400 Bad\r\nconnection: close\r\ncontent-length: 6\r\n\r\n거부".as_bytes())
        }),
        _ => Reply::Normal,
    });
    let mut app = App::from_database_and_broker(create_database("LATIN1"), &webhook);
    let mut relay = app.spawn_leader();
    app.insert_events("refused", [1]);
    wait_until("the event is held", || !relay.is_running() || app.get_status()["held"] == 1);
    app.assert_held("refused", "\\uac70\\ubd80");
    app.insert_events("other", [1]);
    webhook.wait_for_message_count(&app.topic, 1);
}

#[test]
fn mysql_surrogate_is_delivered_in_a_payload_and_held_in_a_key() {
    for capture in ["poll", "cdc"] {
        let webhook = Webhook::start();
        let database = Database::new(Engine::MariaDb);
        let mut app =
            App::new_unconfigured(database).with_setting("capture", capture).with_broker(&webhook).initialize();
        app.sql.execute(&format!(
            "INSERT INTO outbox (aggregate_type, aggregate_id, type, payload) VALUES \
             ('{0}', _utf8mb4 x'EDA080', 'T', 'held'), ('{0}', 'b', 'T', _utf8mb4 x'EDA080')",
            app.topic
        ));
        app.run(&["run", "--drain"]).assert_held_keys(1);
        assert_eq!(take_messages(&webhook, &app.topic), [("b".into(), b"\xed\xa0\x80".into())]);
    }
}

#[test]
fn restore_writes_the_original_payload_and_refuses_an_inexact_copy() {
    for (database, id_type, invalid_text, expected_payload) in [
        (create_database("EUC_KR"), "bigserial", r"E'\260\241\311\241'", &b"\xb0\xa1\xc9\xa1"[..]),
        (create_database("SQL_ASCII"), "bigserial", r"E'a\377'", &b"a\xff"[..]),
        (Database::new(Engine::Sqlite), "integer", "CAST(x'61ff' AS text)", &b"a\xff"[..]),
    ] {
        database.connect().execute(&format!(
            "CREATE TABLE outbox (id {id_type} PRIMARY KEY, aggregate_type text, aggregate_id text, type text, \
             payload text, headers text, published boolean NOT NULL DEFAULT FALSE)"
        ));
        let (mut app, webhook) = App::with_webhook(database, &[("ordering", "best-effort")]);
        app.drain();
        app.sql.execute(&format!(
            "INSERT INTO outbox (aggregate_type, aggregate_id, type, payload) \
             VALUES ('{0}', {invalid_text}, 'T', {invalid_text})",
            app.topic
        ));
        app.run(&["run", "--drain"]).assert_held_keys(1);
        app.sql.execute("DELETE FROM outbox");
        app.run(&["run", "--drain"]).assert_held_keys(1);
        app.run(&["held", "restore"]).assert_error(1, "restore_copy_inexact").assert_hint("held show");
        assert_eq!(app.sql.query_integer("SELECT count(*) FROM outbox"), 0);

        app.sql.execute(&read_repair_statement(&app, "1", "aggregate_id = 'k'"));
        app.run_successfully(&["held", "restore"]);
        assert_eq!(app.sql.query_integer(&format!("SELECT count(*) FROM outbox WHERE payload = {invalid_text}")), 1);
        app.drain();
        assert_eq!(take_messages(&webhook, &app.topic), [("k".to_owned(), expected_payload.to_vec())]);
    }
}

#[test]
fn sqlite_primary_key_of_any_declared_type_accepts_other_storage_classes() {
    let keys = ["'order-1'", "7", "x'00ff'", "CAST(x'61ff' AS text)"];
    for (key_type, expected_ids, accepts_real) in [
        ("blob", ["text-key:order-1", "7", "00ff", "invalid-utf8:61ff"], false),
        ("", ["order-1", "7", "blob-key:00ff", "invalid-utf8:61ff"], false),
        ("int", ["order-1", "7", "blob-key:00ff", "invalid-utf8:61ff"], true),
        ("real", ["order-1", "7.0", "blob-key:00ff", "invalid-utf8:61ff"], true),
    ] {
        let database = Database::new(Engine::Sqlite);
        database.connect().execute(&format!(
            "CREATE TABLE outbox (id {key_type} PRIMARY KEY, seq integer, aggregate_type text, aggregate_id text, \
             type text, payload text, published boolean NOT NULL DEFAULT FALSE)"
        ));
        let (mut app, webhook) = App::with_webhook(database, &[("columns.order", "seq")]);
        let topic = app.topic.clone();
        let build_insert = |key: &str, seq: usize| {
            format!("INSERT INTO outbox VALUES ({key}, {seq}, '{topic}', 'k', 'T', '1', FALSE)")
        };
        for (index, key) in keys.into_iter().enumerate() {
            app.sql.execute(&build_insert(key, index));
        }
        app.drain();
        let ids: Vec<String> = webhook.read_records(&topic).iter().map(|record| record.headers["id"].clone()).collect();
        assert_eq!(ids, expected_ids, "{key_type}");
        let events = app.run_successfully(&["find", expected_ids[0], "--json"]).parse_json();
        assert_eq!(events.as_array().unwrap().len(), 1, "{key_type}");

        app.sql.execute(&build_insert("1.5", keys.len()));
        if accepts_real {
            app.drain();
        } else {
            app.run(&["run", "--drain"]).assert_error(1, "invalid_primary_key");
        }
        let published_count = app.sql.query_integer("SELECT count(*) FROM outbox WHERE published");
        assert_eq!(published_count, 4 + i64::from(accepts_real), "{key_type}");
    }
}

#[test]
fn repair_statement_runs_for_any_primary_key() {
    for (database, key_type, key, id) in [
        (create_database("SQL_ASCII"), "text", r"E'a\377'", "invalid-utf8:61ff"),
        (create_database("SQL_ASCII"), "bytea", "decode('61ff', 'hex')", "61ff"),
        (create_database("SQL_ASCII"), "text", r"E'a\nb'", "a\nb"),
        (Database::new(Engine::MariaDb), "varchar(20)", r"'a\\b'", r"a\b"),
    ] {
        database.connect().execute(&format!(
            "CREATE TABLE outbox (id {key_type} PRIMARY KEY, seq integer, aggregate_type text, aggregate_id text, \
             type text, payload text, headers text, published boolean NOT NULL DEFAULT FALSE)"
        ));
        let (mut app, webhook) = App::with_webhook(database, &[("columns.order", "seq"), ("ordering", "best-effort")]);
        app.drain();
        app.sql
            .execute(&format!("INSERT INTO outbox VALUES ({key}, 1, '{}', 'k', 'T', '1', 'broken', FALSE)", app.topic));
        app.run(&["run", "--drain"]).assert_held_keys(1);
        app.sql.execute(&read_repair_statement(&app, id, "payload = '2'"));
        assert_eq!(app.sql.query_column("SELECT payload FROM outbox"), ["2"], "{key}");
        assert!(webhook.read_records(&app.topic).is_empty());
    }
}

#[test]
fn unsigned_id_and_key_above_the_signed_range_are_selected() {
    const ROW_ID: &str = "9223372036854775808";
    const KEY: &str = "18446744073709551615";
    let database = Database::new(Engine::MariaDb);
    database.connect().execute(
        "CREATE TABLE outbox (id bigint unsigned AUTO_INCREMENT PRIMARY KEY, aggregate_type text, \
         aggregate_id bigint unsigned, type text, payload text, headers text, published boolean NOT NULL DEFAULT FALSE)",
    );
    let (mut app, _webhook) = App::with_webhook(database, &[("ordering", "best-effort")]);
    app.drain();
    app.sql
        .execute(&format!("INSERT INTO outbox VALUES ({ROW_ID}, '{}', {KEY}, 'T', '1', 'broken', FALSE)", app.topic));
    app.run(&["run", "--drain"]).assert_held_keys(1);
    app.sql.execute(&read_repair_statement(&app, ROW_ID, "headers = NULL"));
    app.drain();
    for text in [ROW_ID, KEY] {
        let events = app.run_successfully(&["find", text, "--json"]).parse_json();
        assert_eq!(events.as_array().unwrap().len(), 1, "{text}");
    }
}

#[test]
fn change_with_unconvertible_text_is_never_published_with_the_placeholder() {
    let database = create_database("WIN1252");
    database.connect().execute("CREATE TABLE items (id text PRIMARY KEY, name text)");
    let (mut app, webhook) =
        App::with_webhook(database, &[("changes.tables", "items"), ("topic", "changes"), ("start", "now")]);
    webhook.declare_topic("changes");
    app.drain();
    app.sql.execute(r"INSERT INTO items VALUES ('a', E'\201'), (E'\201', 'x'), ('b', 'valid')");
    // The create event of the new key has the old key in a header.
    app.sql.execute("UPDATE items SET id = 'c' WHERE name = 'x'");
    // The second run retries the held copies.
    for _ in 0..2 {
        app.run(&["run", "--drain"]).assert_held_keys(3);
    }
    assert_eq!(webhook.read_records("changes").len(), 1);
}

#[test]
fn oversized_payload_with_a_character_that_unicode_lacks_holds_only_its_key() {
    let (mut app, webhook) = App::with_webhook(create_database("WIN1252"), &[("max_event_size", "2000")]);
    app.sql.execute(&format!(
        r"INSERT INTO outbox (aggregate_type, aggregate_id, type, payload) VALUES
          ('{0}', 'a', 'T', repeat(E'\201', 3000)), ('{0}', 'b', 'T', 'small')",
        app.topic
    ));
    app.run(&["run", "--drain"]).assert_held_keys(1).assert_published(1);
    app.sql.execute("DELETE FROM outbox");
    let app = app.with_setting("max_event_size", "4000");
    app.drain().assert_published(1);
    assert_eq!(take_messages(&webhook, &app.topic), [("a".into(), vec![0x81; 3000]), ("b".into(), b"small".into())]);
}
