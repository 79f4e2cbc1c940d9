//! The alerts that are sent to `alert_url`.

use std::sync::atomic::{AtomicBool, Ordering};

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::{Reply, Webhook};
use outboxd_testkit::wait_until;
use serde_json::Value;

use super::OLD_TIMESTAMP;
use crate::harness::App;

fn list_alerts(receiver: &Webhook) -> Vec<Value> {
    receiver.list_accepted_requests("").iter().map(|request| serde_json::from_slice(&request.body).unwrap()).collect()
}

#[test]
fn alert_fires_once_across_takeover_and_resolves_once() {
    let mut broker = Webhook::start();
    let alert_receiver = Webhook::start();
    let has_failed = AtomicBool::new(false);
    alert_receiver.set_handler(move |_| {
        Reply::StatusAndHeaders(if has_failed.swap(true, Ordering::Relaxed) {
            "200 OK"
        } else {
            "500 Internal Server Error"
        })
    });
    let mut app = App::from_broker(&broker)
        .with_setting("alert_url", &format!("{}/s3cret", alert_receiver.get_url()))
        .with_setting("alert_after", "5s");
    app = app.with_setting("max_attempts", "1").with_setting("name", "<!channel>");
    let wait_for_alerts = |count| {
        wait_until(&format!("{count} alerts have arrived"), || alert_receiver.count_messages("") >= count);
        list_alerts(&alert_receiver)
    };
    let mut leader = app.spawn_leader();
    let standby = app.spawn_standby();
    app.insert_malformed_event("held", 1);
    let text = wait_for_alerts(1)[0]["text"].as_str().unwrap().to_owned();
    assert!(text.contains("&lt;!channel&gt;: 1 event of 1 key held, 1 stuck (its headers are not"), "{text}");
    wait_until("the alert is stored", || {
        app.sql.query_column("SELECT bulletin FROM outboxd_state")[0].contains("alerting\":true")
    });
    leader.signal_and_wait(Signal::KILL);
    assert!(!leader.list_records("alert_send_failed").is_empty() && !leader.read_log().contains("s3cret"));
    standby.wait_for_code("lease_acquired");
    wait_until("the held event has more than 12 attempts", || {
        app.sql.query_integer("SELECT attempts FROM outboxd_held") > 12
    });
    app.sql.execute("UPDATE outbox SET headers = NULL");
    wait_for_alerts(2);

    broker.crash();
    app.insert_event_with_values("old", &[("occurred_at", OLD_TIMESTAMP)]);
    assert!(wait_for_alerts(3)[2]["text"].as_str().unwrap().contains("events have waited for"));
    broker.restart();
    assert_eq!(
        Vec::from_iter(wait_for_alerts(4).iter().map(|alert| &alert["state"])),
        ["firing", "resolved", "firing", "resolved"]
    );
}

#[test]
fn outage_alert_fires_despite_future_row_timestamps() {
    let mut broker = Webhook::start();
    let alert_receiver = Webhook::start();
    alert_receiver.set_handler(|_| Reply::StatusAndHeaders("200 OK"));
    let mut app = App::new_unconfigured(Database::new(Engine::Postgres)).with_broker(&broker);
    app.sql.execute(
        "CREATE TABLE outbox (id serial PRIMARY KEY, aggregate_id text, type text, payload text, published bool,
           created_at timestamp)",
    );
    let mut app = app.with_setting("topic", "orders").initialize();
    app.drain();
    app.sql.execute("INSERT INTO outbox VALUES (1, 'k', 'Paid', '{}', FALSE, now() AT TIME ZONE 'Asia/Seoul')");
    let app = app.with_setting("alert_url", &alert_receiver.get_url()).with_setting("alert_after", "5s");
    app.assert_finding(&[], 0, "time_zone_mismatch");
    broker.crash();
    let _relay = app.spawn_leader();
    // An alert about the table's warnings may arrive first.
    let find_delivery_alert = || list_alerts(&alert_receiver).into_iter().find(|alert| alert["alert"] == "delivery");
    wait_until("a delivery alert has arrived", || find_delivery_alert().is_some());
    let alert = find_delivery_alert().unwrap();
    assert_eq!(alert["state"], "firing", "{alert}");
    assert_eq!(alert["outbox"], format!("{}.outbox", app.database.name), "{alert}");
    assert!(alert["text"].as_str().unwrap().contains("events have waited for"), "{alert}");
    // The row's age is below `alert_after`, so only the time without progress can have fired the alert.
    let status = app.get_status();
    assert!(status["pending"] == 1 && status["oldest_pending_seconds"].as_f64() < Some(5.0), "{status}");
}
