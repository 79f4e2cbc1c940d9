//! No text from a broker terminates the relay, even if it is not UTF-8 or the database cannot represent it.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::Database;
use outboxd_testkit::servers::{Postgres, RabbitMq, Reply, Webhook};
use outboxd_testkit::{generate_unique_name, wait_until};

use crate::harness::{App, audit_records};

#[test]
fn response_outside_latin1_is_stored_as_held_reason_and_last_error() {
    /// A byte that is not UTF-8, a NUL, and a Hangul syllable.
    const BODY: &[u8] = b"invalid \xff \0 \xec\xa3\xbc order";
    let maintenance_database = Postgres::get_shared().get_maintenance_database();
    let name = generate_unique_name("latin1");
    maintenance_database.connect().execute(&format!("CREATE DATABASE {name} ENCODING 'LATIN1' TEMPLATE template0"));
    let webhook = Webhook::start();
    let mut app = App::from_database_and_broker(Database { name, ..maintenance_database }, &webhook);
    webhook.set_handler(|request| match request.get_header("aggregate_id") {
        Some("refused") => Reply::Raw(|socket| socket.write_all(&[b"HTTP/1.0 400 No\r\n\r\n", BODY].concat())),
        Some("failing") => Reply::Raw(|socket| socket.write_all(&[b"HTTP/1.0 500 No\r\n\r\n", BODY].concat())),
        _ => Reply::Normal,
    });
    app.insert_events("refused", [1]);
    app.insert_events("failing", [1]);
    let mut relay = app.spawn_leader();
    wait_until("the status has the response", || {
        assert!(relay.is_running());
        app.get_status()["trouble"].as_str().is_some_and(|last_error| last_error.contains("주 order"))
    });
    app.assert_held("refused", r"\uc8fc order");
    app.insert_events("other", [1]);
    webhook.wait_for_message_count(&app.topic, 1);
}

#[test]
fn rabbitmq_error_truncated_inside_a_character_blocks_no_other_key() {
    let rabbitmq = RabbitMq::get_shared();
    let mut app = App::from_broker(rabbitmq).with_setting("rabbitmq.exchange", "{type}");
    // The error quotes the missing exchange's name and is truncated at 255 bytes, for one of these inside a character.
    for prefix in ["", "a", "aa"] {
        app.insert_event_with_values(&format!("key_{prefix}"), &[("type", &format!("{prefix}{}", "주".repeat(80)))]);
    }
    let committed = app.insert_interleaved_events(20, 2);
    app.sql.execute("UPDATE outbox SET type = 'amq.topic' WHERE type = 'Changed'");
    let _relay = app.spawn_leader();
    app.wait_for_status(0, 3);
    audit_records(&rabbitmq.read_records(&app.topic), committed);
}
