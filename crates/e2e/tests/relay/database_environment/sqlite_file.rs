//! An SQLite file in WAL mode that is replaced under a running relay.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::Webhook;
use outboxd_testkit::wait_until;

use super::take_payloads;
use crate::harness::App;

/// Replaces the database with a copy that has one more event, by `replace_file(copy_path, database_path)`.
fn check_replacement(replace_file: impl Fn(&str, &str)) {
    let webhook = Webhook::start();
    let mut app = App::from_broker(&webhook);
    app.sql.query_column("PRAGMA journal_mode = WAL");
    let copy = Database::new(Engine::Sqlite);
    app.sql.execute(&format!("VACUUM INTO '{}'", copy.name));
    copy.connect().query_column("PRAGMA journal_mode = WAL");
    copy.connect().execute(&app.build_insert_sql("k", [2]));

    let mut relay = app.spawn_leader();
    app.insert_events("k", [1]);
    app.wait_for_status(0, 0);
    // The application closes the database, and the relay is stopped between two writes.
    app.sql.execute("BEGIN IMMEDIATE");
    relay.send_signal(Signal::STOP);
    app.sql = Database::new(Engine::Sqlite).connect();
    replace_file(&copy.name, &app.database.name);
    relay.send_signal(Signal::CONT);

    wait_until("the new file's event has arrived", || webhook.count_messages(&app.topic) == 2 || !relay.is_running());
    assert_eq!(take_payloads(&webhook, &app.topic), ["1", "2"], "{}", relay.read_log());
    assert_eq!(app.database.connect().query_column("PRAGMA integrity_check"), ["ok"]);
}

fn remove_wal_files(database_path: &str) {
    for suffix in ["-wal", "-shm"] {
        std::fs::remove_file(format!("{database_path}{suffix}")).unwrap();
    }
}

#[test]
fn relay_reopens_a_file_renamed_over_the_database() {
    check_replacement(|copy_path, database_path| {
        remove_wal_files(database_path);
        std::fs::rename(copy_path, database_path).unwrap();
    });
}

#[test]
fn relay_reopens_a_file_copied_over_the_database() {
    check_replacement(|copy_path, database_path| {
        remove_wal_files(database_path);
        std::fs::copy(copy_path, database_path).unwrap();
    });
}

#[test]
fn stale_wal_is_not_applied_to_the_new_file() {
    check_replacement(|copy_path, database_path| std::fs::rename(copy_path, database_path).unwrap());
}
