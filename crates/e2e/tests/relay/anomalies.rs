//! Events that are lost, altered or reordered outside the relay are reported in `status`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::process::Process;
use outboxd_testkit::servers::{MySql, Postgres, Reply};
use outboxd_testkit::wait_until;

use crate::harness::App;
use crate::identity::create_flag_table;

/// Waits until `relay` has logged an anomaly with `code`, and the status, which has no codes, warns of `text`.
#[track_caller]
fn wait_for_warning(app: &App, relay: &Process, code: &str, text: &str) {
    relay.wait_for_code(code);
    wait_until(&format!("the status warns of {text:?}"), || app.get_status()["warnings"].to_string().contains(text));
}

#[test]
fn overlapping_writers_of_one_key_are_reported() {
    let (mut app, webhook) = create_flag_table(Database::new(Engine::Postgres), &[]);
    let relay = app.spawn_leader();
    app.insert_events("first", [1]);
    let mut writer = app.database.connect();
    for (key, message_count) in [("other", 2), ("k", 4)] {
        assert!(relay.list_records("concurrent_key_writes").is_empty(), "{}", relay.read_log());
        writer.execute(&format!("BEGIN; {}", app.build_insert_sql(key, [1])));
        app.insert_events("k", [2]);
        webhook.wait_for_message_count(&app.topic, message_count);
        writer.execute("COMMIT");
        webhook.wait_for_message_count(&app.topic, message_count + 1);
    }
    wait_for_warning(&app, &relay, "concurrent_key_writes", "id order is not commit order");
}

#[test]
fn deleted_pending_rows_are_reported() {
    const ROW_COUNT: usize = 200;
    const PAYLOAD_BYTES: usize = 200_000;
    let (mut app, webhook) = create_flag_table(Database::new(Engine::Postgres), &[]);
    let is_down = Arc::new(AtomicBool::new(true));
    let webhook_is_down = is_down.clone();
    webhook.set_handler(move |_| {
        if webhook_is_down.load(Ordering::SeqCst) {
            Reply::StatusAndHeaders("503 Service Unavailable")
        } else {
            Reply::Normal
        }
    });
    // The last rows do not fit in the relay's memory.
    app.sql.execute(&format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, type, payload) \
         SELECT '{}', id, 'T', repeat('x', {PAYLOAD_BYTES}) FROM generate_series(1, {ROW_COUNT}) AS id",
        app.topic
    ));
    let relay = app.spawn_leader();
    relay.wait_for_log("503 Service Unavailable");
    app.sql.execute(&format!("DELETE FROM outbox WHERE id = {}", ROW_COUNT - 1));
    is_down.store(false, Ordering::SeqCst);
    wait_for_warning(&app, &relay, "pending_rows_removed", "were deleted or marked by another program");
}

#[test]
fn update_after_insert_is_reported_if_only_binlog_is_read() {
    let settings = [("capture", "cdc"), ("after_publish", "keep")];
    let (mut app, webhook) = create_flag_table(MySql::get_shared_mariadb().create_database(), &settings);
    let relay = app.spawn_cdc_leader();
    app.insert_events("k", [1]);
    app.sql.execute("UPDATE outbox SET type = 'Later'");
    app.insert_and_delete("k", [2]);
    webhook.wait_for_message_count(&app.topic, 2);
    assert!(relay.list_records("update_after_insert").is_empty(), "{}", relay.read_log());
    app.sql.execute(&format!("BEGIN; {}; UPDATE outbox SET payload = '4'; COMMIT", app.build_insert_sql("k", [3])));
    wait_for_warning(&app, &relay, "update_after_insert", "only the inserted values are published");
}

#[test]
fn lost_replication_slot_is_reported() {
    let (mut app, _webhook) =
        App::with_webhook(Postgres::get_shared_logical().create_database(), &[("capture", "cdc")]);
    app.drain();
    let slot = app.get_status()["log"]["slot"].as_str().unwrap().to_owned();
    wait_until("the slot is dropped", || {
        app.sql.try_execute(&format!("SELECT pg_drop_replication_slot('{slot}')")).is_ok()
    });
    let relay = app.spawn_leader();
    wait_for_warning(&app, &relay, "log_position_lost", "the position in the log was lost");
}
