//! A RabbitMQ queue that confirms nothing has more events than fit in the relay's memory.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::servers::RabbitMq;
use outboxd_testkit::{generate_unique_name, wait_until};

use crate::harness::{App, audit_records};

const KEY_COUNT: usize = 20;
const EVENTS_PER_KEY: usize = 10;
/// Few large events exceed the memory limit at the lowest cost. These total 20 MB, and the limit is 8 MiB.
const PAYLOAD_BYTES: usize = 100_000;

#[test]
fn stalled_queue_blocks_no_other_key_and_receives_each_event_once_in_order() {
    let rabbitmq = RabbitMq::get_shared();
    let stalled_queue = generate_unique_name("quorum");
    rabbitmq.declare_topic(&stalled_queue);
    let mut app = App::from_broker(rabbitmq)
        .with_setting("max_retry_delay", "2s")
        .with_setting("tuning.rabbitmq_route_timeout", "4s");
    let list_keys = || (0..KEY_COUNT).map(|index| format!("stalled{index}"));
    let padding = " ".repeat(PAYLOAD_BYTES);

    // This event shows the relay that a second route is in use.
    app.insert_events("healthy", [1]);
    for number in 1..=EVENTS_PER_KEY {
        let rows = list_keys().map(|key| (key, format!("{number}{padding}")));
        app.sql.execute(&app.build_insert_rows_sql(rows).replace(&app.topic, &stalled_queue));
    }
    app.insert_events("healthy", 2..=5);
    rabbitmq.set_queue_suspended(&stalled_queue, true);
    let relay = app.spawn_leader();
    relay.wait_for_code("route_stalled");
    rabbitmq.wait_for_message_count(&app.topic, 5);
    wait_until("the stalled queue's events are held", || app.get_status()["held"] != 0);

    rabbitmq.set_queue_suspended(&stalled_queue, false);
    app.wait_for_status(0, 0);
    assert_eq!(audit_records(&rabbitmq.read_records(&app.topic), [("healthy", 5)]), 0);
    let committed = list_keys().map(|key| (key, EVENTS_PER_KEY));
    assert_eq!(audit_records(&rabbitmq.read_records(&stalled_queue), committed), 0);
}
