//! A broker that freezes and crashes under load, while the same relay keeps running.

use std::time::{Duration, Instant};

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::log_records::parse_log_records;
use outboxd_testkit::process::Process;
use outboxd_testkit::servers::{Kafka, Nats, Postgres, RabbitMq, Redis, Webhook};
use outboxd_testkit::wait_until;

use crate::harness::{App, Writers, audit_records, select_size, suite};

/// How long events wait for the frozen broker. It exceeds the fixtures' timeouts and the 5 s ack timeout for NATS.
const MIN_FREEZE_DURATION: Duration = Duration::from_secs(9);

/// The broker, and settings that make its client time out before the freeze ends.
type Fixture = (Box<dyn Broker>, &'static [(&'static str, &'static str)]);

suite!(
    kafka: (Box::new(Kafka::start(&[])), &[("kafka.socket.timeout.ms", "1000"), ("kafka.request.timeout.ms", "500")]),
    rabbitmq: (Box::new(RabbitMq::start("")), &[("rabbitmq.heartbeat", "1")]),
    nats: (Box::new(Nats::start("")), &[]),
    redis: (Box::new(Redis::start("")), &[]),
    http: (Box::new(Webhook::start()), &[("http.timeout", "500ms")])
    => [no_event_is_held_lost_or_reordered]
);

fn no_event_is_held_lost_or_reordered((mut broker, settings): Fixture) {
    let polling_app = App::new_unconfigured(Database::new(Engine::Postgres));
    let cdc_app =
        App::new_unconfigured(Postgres::get_shared_logical().create_database()).with_setting("capture", "cdc");
    let apps = [polling_app, cdc_app].map(|mut app| {
        // A classic queue confirms before it syncs.
        app.topic.push_str("_quorum");
        let app = app.with_broker(&*broker).initialize().with_setting("max_attempts", "1").with_setting("lease", "2s");
        settings.iter().fold(app, |app, (name, value)| app.with_setting(name, value))
    });
    let writers = apps.each_ref().map(Writers::start);
    let relays = apps.each_ref().map(App::spawn_leader);
    let count_records = |code: &str| relays.each_ref().map(|relay| relay.list_records(code).len());
    let wait_for_progress = |broker: &dyn Broker| {
        for app in &apps {
            broker.wait_for_message_count(&app.topic, broker.count_messages(&app.topic) + select_size(50, 100));
        }
        wait_until("the relays resume", || !relays.iter().any(is_waiting_for_broker));
    };
    let wait_for_outage = |previous_counts: [usize; 2]| {
        wait_until("the relays report the outage", || {
            count_records("waiting_for_broker")
                .iter()
                .zip(previous_counts)
                .all(|(count, previous_count)| *count > previous_count)
        });
    };
    wait_for_progress(&*broker);

    let previous_counts = count_records("waiting_for_broker");
    broker.set_frozen(true);
    let frozen_at = Instant::now();
    wait_for_outage(previous_counts);
    wait_until("events have waited past the timeouts", || {
        frozen_at.elapsed() > MIN_FREEZE_DURATION
            && apps[0].get_status()["oldest_pending_seconds"].as_f64() > Some(MIN_FREEZE_DURATION.as_secs_f64())
    });
    broker.set_frozen(false);
    wait_for_progress(&*broker);

    let previous_counts = count_records("waiting_for_broker");
    broker.crash();
    wait_for_outage(previous_counts);
    broker.restart();
    wait_for_progress(&*broker);

    for (app, committed) in apps.iter().zip(writers.map(Writers::finish)) {
        app.wait_for_status(0, 0);
        audit_records(&broker.read_records(&app.topic), committed);
    }
    assert_eq!((count_records("event_held"), count_records("lease_acquired")), ([0, 0], [1, 1]));
}

/// Whether `relay` has logged a broker outage, and no recovery after it.
fn is_waiting_for_broker(relay: &Process) -> bool {
    let records = parse_log_records(&relay.read_log());
    let find_last_index = |code: &str| records.iter().rposition(|record| record["code"] == code);
    find_last_index("waiting_for_broker") > find_last_index("broker_recovered").max(find_last_index("lease_acquired"))
}
