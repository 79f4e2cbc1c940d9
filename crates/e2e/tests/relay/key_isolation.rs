//! A key whose deliveries keep failing does not block other keys, whatever the number or size of its events.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use outboxd_relay::brokers::Destination;
use outboxd_relay::{Config, Relay, RunOptions};
use outboxd_testkit::block_on;
use outboxd_testkit::broker::Broker;
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::{Reply, Webhook};

use crate::harness::{App, audit_records};

/// More events than the relay keeps in memory.
const BACKLOG_SIZE: usize = 12_000;
const HEALTHY_KEY_COUNT: usize = 10;

#[test]
fn failing_key_with_many_events_is_held_and_other_keys_arrive() {
    let webhook = Webhook::start();
    let mut app = App::from_broker(&webhook);
    fail_key(&webhook, "500 Oops");
    app.insert_events("failing", 1..=BACKLOG_SIZE);
    let committed = app.insert_interleaved_events(HEALTHY_KEY_COUNT, 1);

    let _relay = app.spawn_leader();
    webhook.wait_for_message_count(&app.topic, HEALTHY_KEY_COUNT);
    app.wait_for_status(0, BACKLOG_SIZE as u64);
    let first_held_event = app.run_successfully(&["held", "list", "--json", "--limit", "1"]).parse_json()[0].take();
    assert_eq!(
        first_held_event["reason"],
        "its delivery keeps failing: the receiver answers 500 Internal Server Error"
    );
    assert_eq!(audit_records(&webhook.read_records(&app.topic), committed), 0);
}

#[test]
fn failing_key_with_large_events_is_held_and_recovers_in_order() {
    const EVENT_COUNT: usize = 150;
    const PAYLOAD_BYTES: usize = 100_000;
    let webhook = Webhook::start();
    let mut app = App::from_broker(&webhook);
    let is_failing = fail_key(&webhook, "403 Forbidden");
    app.insert_events("failing", 1..=EVENT_COUNT);
    app.sql.execute(&format!("UPDATE outbox SET payload = printf('%-{PAYLOAD_BYTES}s', payload)"));
    let mut committed = app.insert_interleaved_events(HEALTHY_KEY_COUNT, 1);

    let _relay = app.spawn_leader();
    webhook.wait_for_message_count(&app.topic, HEALTHY_KEY_COUNT);
    app.wait_for_status(0, EVENT_COUNT as u64);
    is_failing.store(false, Ordering::SeqCst);
    webhook.wait_for_message_count(&app.topic, HEALTHY_KEY_COUNT + EVENT_COUNT);
    app.wait_for_status(0, 0);
    committed.push(("failing".into(), EVENT_COUNT));
    assert_eq!(audit_records(&webhook.read_records(&app.topic), committed), 0);
}

#[test]
fn long_retry_after_pauses_only_its_key_until_failure_timeout() {
    let webhook = Webhook::start();
    let mut app = App::from_broker(&webhook);
    let is_failing = fail_key(&webhook, "500 Oops\r\nretry-after: 3600");
    app.insert_events("failing", 1..=2);
    let mut relay = app.spawn_leader();
    relay.wait_for_log("500 Internal Server Error");
    let mut committed = app.insert_interleaved_events(HEALTHY_KEY_COUNT, 1);
    webhook.wait_for_message_count(&app.topic, HEALTHY_KEY_COUNT);
    app.wait_for_status(2, 0);
    assert_eq!(relay.signal_and_wait(Signal::TERM), 0);

    // The command line has no setting for the timeout.
    let mut options = RunOptions::default();
    options.limits.failure_timeout = Duration::from_millis(200);
    let mut config = Config::from_url(&app.database.get_url()).unwrap();
    config.topic = Some("{aggregate_type}".parse().unwrap());
    let destination = Destination::from_url(&webhook.get_url(), &config).unwrap();
    app.insert_events("healthy", [1]);
    let relay = block_on(async { Relay::new(config, destination, options).spawn() });
    app.wait_for_status(0, 2);
    is_failing.store(false, Ordering::SeqCst);
    app.run_successfully(&["held", "retry", "--all"]);
    app.wait_for_status(0, 0);
    block_on(relay.stop()).unwrap();
    committed.extend([("failing".into(), 2), ("healthy".into(), 1)]);
    assert_eq!(audit_records(&webhook.read_records(&app.topic), committed), 0);
}

#[test]
fn unreachable_receiver_holds_no_event_when_memory_is_full() {
    let mut webhook = Webhook::start();
    let mut app = App::from_broker(&webhook);
    app.insert_events("failing", 1..=BACKLOG_SIZE);
    webhook.crash();
    // The relay logs the outage after 2 s, and would have held a failing key after 1 s.
    app.assert_outage(&[], "waiting_for_broker");
}

/// Makes `webhook` respond to the key `failing` with `response_head` while the returned flag is set.
fn fail_key(webhook: &Webhook, response_head: &'static str) -> Arc<AtomicBool> {
    let is_failing = Arc::new(AtomicBool::new(true));
    let flag = is_failing.clone();
    webhook.set_handler(move |request| {
        if request.get_header("aggregate_id") == Some("failing") && flag.load(Ordering::SeqCst) {
            Reply::StatusAndHeaders(response_head)
        } else {
            Reply::Normal
        }
    });
    is_failing
}
