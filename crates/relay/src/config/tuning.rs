//! The timeouts, intervals and thresholds that rarely need changing.

use std::time::Duration;

/// The `tuning` settings. No value may be zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tuning {
    /// How long the binlog connection may receive no event or heartbeat before it is replaced.
    pub binlog_timeout: Duration,
    /// How long the WAL or binlog may stay at one position before the relay logs a warning. It must exceed the time
    /// between lease renewals.
    pub log_stall_threshold: Duration,
    /// The minimum interval between scans for pending rows that the log did not deliver.
    pub reconciliation_interval: Duration,
    /// How long polling waits for the events of edited or replaced rows to settle, before it reads the table again.
    pub replaced_rows_timeout: Duration,
    /// How long a read of the outbox may take before the relay reports that it is blocked.
    pub slow_read_threshold: Duration,
    /// The age from which `doctor` reports an open transaction.
    pub long_transaction_threshold: Duration,
    /// How long one of several outboxes waits after a fatal error before it starts again.
    pub fatal_error_retry_delay: Duration,
    /// The interval between probes of a reachable broker.
    pub broker_probe_interval: Duration,
    /// The interval at which the leader repeats its start-up checks.
    pub recheck_interval: Duration,
    /// How long the status sampler waits for a request before it queries the database anyway.
    pub idle_sample_interval: Duration,
    /// How long NATS may take to acknowledge a message before its attempt fails.
    pub nats_ack_timeout: Duration,
    /// How long a RabbitMQ route may confirm nothing, while the connection responds, before its attempts fail. It is
    /// rounded down to whole seconds.
    pub rabbitmq_route_timeout: Duration,
    /// How long a blocked relay may make no progress before `/healthz` fails. The default is five lease durations.
    pub unhealthy_after: Option<Duration>,
    /// The number of pending rows that `status` counts. It estimates a larger backlog.
    pub max_counted_rows: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            binlog_timeout: Duration::from_secs(10),
            log_stall_threshold: Duration::from_secs(10),
            reconciliation_interval: Duration::from_secs(5),
            replaced_rows_timeout: Duration::from_secs(10),
            slow_read_threshold: Duration::from_secs(10),
            long_transaction_threshold: Duration::from_secs(5),
            fatal_error_retry_delay: Duration::from_secs(5),
            broker_probe_interval: Duration::from_secs(5),
            recheck_interval: Duration::from_secs(60),
            idle_sample_interval: Duration::from_secs(10),
            nats_ack_timeout: Duration::from_secs(5),
            rabbitmq_route_timeout: Duration::from_secs(10),
            unhealthy_after: None,
            max_counted_rows: 1_000_000,
        }
    }
}
