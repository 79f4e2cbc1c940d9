//! The recorded destination, readiness, and a leader that cannot reach its broker.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::host::find_free_port;
use outboxd_testkit::process::Signal;
use outboxd_testkit::proxy::Proxy;
use outboxd_testkit::servers::{Kafka, Webhook};

use crate::harness::{App, suite};

suite!(
    postgres: Engine::Postgres,
    mysql: Engine::MySql,
    sqlite: Engine::Sqlite
    => [changed_destination_is_refused_until_reconfigure]
);

/// Asserts that a drain with `arguments` is refused because `setting` differs. Returns the printed fingerprint.
#[track_caller]
fn assert_conflict(app: &App, arguments: &[&str], setting: &str) -> String {
    let output = app.run(&[&["run", "--drain"], arguments].concat());
    output.assert_error(2, "destination_conflict").assert_invalid_setting(setting).get_fingerprint()
}

fn changed_destination_is_refused_until_reconfigure(engine: Engine) {
    let (mut app, webhook) = App::with_webhook(Database::new(engine), &[]);
    let other_webhook = Webhook::start();
    other_webhook.declare_topic(&app.topic);
    let other_url = other_webhook.get_url();
    let mut leader = app.spawn_leader();
    assert_conflict(&app, &["--topic", "other"], "topic");
    assert_conflict(&app, &["--format", "cloudevents"], "format");
    assert_conflict(&app, &["--name", "other"], "name");
    let finding = app.assert_finding(&["--broker", &other_url], 1, "destination_conflict");
    assert!(finding["remedy"].as_str().unwrap().contains("--reconfigure"), "{finding}");
    let fingerprint = assert_conflict(&app, &["--broker", &other_url], "broker");
    assert_conflict(&app, &["--broker", &other_url, "--reconfigure", "d00000000"], "broker");
    app.insert_events("k", [1]);
    app.wait_for_status(0, 0);

    let mut successor = app.spawn(&["run", "--broker", &other_url, "--reconfigure", &fingerprint]);
    assert_eq!(leader.wait(), 2);
    successor.wait_for_code("lease_acquired");
    app.insert_events("k", [2]);
    app.wait_for_status(0, 0);
    assert_eq!(app.read_payloads(&webhook), ["1"]);
    assert_eq!(app.read_payloads(&other_webhook), ["2"]);

    // The successor still has its `reconfigure`, which must not undo a rollback.
    let fingerprint = assert_conflict(&app, &[], "broker");
    let rollback = app.spawn(&["run", "--reconfigure", &fingerprint]);
    assert_eq!(successor.wait(), 2);
    rollback.wait_for_code("lease_acquired");
}

#[test]
fn added_route_first_broker_and_unreached_broker_need_no_reconfigure() {
    let (mut app, webhook) = App::with_webhook(Database::new(Engine::Sqlite), &[]);
    app.run_successfully(&["run", "--drain", "--broker", "stdout:", "--topic", "trial"]);
    app.run_successfully(&["run", "--drain", "--broker", &format!("http://127.0.0.1:{}/events", find_free_port())]);
    app.insert_events("k", [1]);
    app.drain();
    app.run_successfully(&["run", "--drain", "--set", "routes.type.Other=other"]);
    assert_conflict(&app, &[], "routes.type.Other");
    app.run_successfully(&["run", "--drain", "--broker", "stdout:", "--force"]);
    assert_conflict(&app, &["--set", "routes.type.Other=changed"], "routes.type.Other");
    assert_eq!(app.read_payloads(&webhook), ["1"]);
}

#[test]
fn leader_that_cannot_reach_broker_yields_lease_to_standby() {
    let kafka = Kafka::get_shared();
    let mut app = App::from_database_and_broker(Database::new(Engine::Postgres), kafka)
        .with_setting("tuning.broker_probe_interval", "1s");
    // The same cluster at another address, which needs no reconfigure.
    let proxy = Proxy::start(kafka.get_url().rsplit(':').next().unwrap().parse().unwrap());
    let proxied_url = format!("kafka://127.0.0.1:{}", proxy.port);
    let mut leader = app.spawn_leader();
    app.spawn_http_process(&["run", "--broker", &proxied_url]).wait_for_response("readyz", 200, "ok");
    // The broker has no TLS, so this relay cannot connect.
    let mut isolated = app.spawn_http_process(&["run", "--set", "kafka.security.protocol=ssl"]);
    isolated.process.wait_for_code("standing_by");
    isolated.wait_for_response("readyz", 503, "cannot connect");

    assert_eq!(leader.signal_and_wait(Signal::TERM), 0);
    isolated.process.wait_for_code("lease_acquired");
    app.insert_events("k", [1]);
    let healthy = app.spawn_standby();
    healthy.wait_for_code("lease_acquired");
    app.wait_for_status(0, 0);
    assert_eq!(app.audit_delivery([("k", 1)]), 0);
    assert!(isolated.process.is_running());
}

#[test]
fn broker_recorded_by_format_1_is_enforced() {
    let (mut app, _webhook) = App::with_webhook(Database::new(Engine::Sqlite), &[]);
    app.insert_events("k", [1]);
    app.drain();
    app.sql.execute("UPDATE outboxd_state SET last_run = json_remove(last_run, '$.destination', '$.table')");
    assert_conflict(&app, &["--broker", &Webhook::start().get_url()], "broker");
    app.drain();
}
