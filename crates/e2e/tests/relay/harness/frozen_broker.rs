//! Stops a relay at a known point, by freezing its broker.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use outboxd_testkit::broker::Broker;
use outboxd_testkit::process::{Process, Signal};
use outboxd_testkit::servers::Kafka;

/// Returns exclusive access to a Kafka broker for the tests that freeze it. They share it, because a start is expensive.
pub fn lock_freezable_kafka() -> MutexGuard<'static, Kafka> {
    static KAFKA: LazyLock<Mutex<Kafka>> = LazyLock::new(|| Mutex::new(Kafka::start(&[])));
    let mut kafka = KAFKA.lock().unwrap_or_else(PoisonError::into_inner);
    // A failed test may have left it frozen.
    kafka.set_frozen(false);
    kafka
}

/// Commits a backlog with `insert_backlog` while `broker` is frozen, and stops `relay` with its events in flight. The
/// relay can therefore publish no more of the backlog than fits in its memory, at any machine speed.
pub fn stop_inside_backlog(mut relay: Process, broker: &mut dyn Broker, insert_backlog: impl FnOnce()) {
    broker.set_frozen(true);
    insert_backlog();
    relay.wait_for_code("waiting_for_broker");
    relay.send_signal(Signal::TERM);
    relay.wait_for_code("stopping");
    broker.set_frozen(false);
    assert_eq!(relay.wait(), 0);
}
