//! A destination that loses confirmed messages when its process is killed is refused on an outbox's first run.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::generate_unique_name;
use outboxd_testkit::servers::{Nats, Redis};

use crate::harness::{App, audit_records};

#[test]
fn volatile_redis_is_refused_unless_allowed_or_replicated() {
    let redis = Redis::start_volatile();
    let mut app = App::from_broker(&redis);
    app.insert_events("k", 1..=3);
    let output = app.run(&["run", "--drain"]).assert_error(2, "volatile_broker");
    output.assert_hint("appendonly yes").assert_hint("allow_volatile_broker");
    assert_eq!(redis.count_messages(&app.topic), 0);
    app.run_successfully(&["run", "--drain", "--set", "allow_volatile_broker=true"]);

    // An outbox that is in use continues, with a warning.
    app.insert_events("k", [4]);
    let relay = app.spawn_leader();
    relay.wait_for_code("volatile_broker");
    app.wait_for_status(0, 0);
    assert_eq!(audit_records(&redis.read_records(&app.topic), [("k", 4)]), 0);

    let replica = Redis::start(&format!("--replicaof 127.0.0.1 {}", redis.port));
    let mut replicated_app = App::from_broker(&redis).with_setting("redis.wait", "1");
    replicated_app.insert_events("k", 1..=3);
    replicated_app.drain();
    assert_eq!(audit_records(&replica.read_records(&replicated_app.topic), [("k", 3)]), 0);
}

#[test]
fn nats_memory_stream_is_refused_only_for_its_own_outbox() {
    let nats = Nats::get_shared();
    let subject = generate_unique_name("memory");
    let mut app = App::from_broker(nats).with_setting("topic", &subject);
    nats.create_volatile_stream(&subject);
    app.insert_events("k", 1..=3);
    app.run(&["run", "--drain"])
        .assert_error(2, "volatile_broker")
        .assert_hint("allow_volatile_broker")
        .assert_text("memory storage");
    assert_eq!(nats.count_messages(&subject), 0);
    app.run_successfully(&["run", "--drain", "--set", "allow_volatile_broker=true"]);
    assert_eq!(audit_records(&nats.read_records(&subject), [("k", 3)]), 0);

    let mut durable_app = App::from_broker(nats);
    durable_app.insert_events("k", [1]);
    durable_app.drain();
    assert_eq!(nats.count_messages(&durable_app.topic), 1);
}
