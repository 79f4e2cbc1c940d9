//! Detects Produce requests that librdkafka retries indefinitely.
//!
//! Retries are unlimited, because a limit would let later messages be stored before the failed ones. No callback
//! reports an error that is retried, so this module parses librdkafka's `broker` debug log. That log has no line for a
//! request that succeeds, so a series of errors ends only after `MAX_ERROR_INTERVAL` without one.

use std::time::{Duration, Instant};

/// Errors that are further apart than this belong to different incidents. Retries are at most 2 s apart by default.
const MAX_ERROR_INTERVAL: Duration = Duration::from_secs(5);
/// Number of connections that close on a Produce request before a request is taken to be the cause.
const MAX_DISCONNECT_COUNT: u32 = 3;
/// Time for which a broker can reject Produce requests before the messages fail. A leader election is shorter.
const MAX_REJECTION_DURATION: Duration = Duration::from_secs(5);

/// Why a producer's messages are not going to be confirmed.
#[derive(Clone, Debug, PartialEq)]
pub enum PersistentError {
    /// The broker accepts connections, and closes each one when it receives a Produce request.
    Disconnects,
    /// The cluster responds, but does not accept writes to some partition, for the given reason.
    Rejection(String),
}

/// The recent errors of one producer's Produce requests.
#[derive(Default)]
pub struct RetryLog {
    /// A connection has closed, and no failed request has been counted for it yet.
    has_new_disconnect: bool,
    disconnects: Option<ErrorSeries>,
    rejections: Option<ErrorSeries>,
    rejection_message: String,
}

/// Errors of one kind, each within `MAX_ERROR_INTERVAL` of the previous one.
#[derive(Clone, Copy)]
struct ErrorSeries {
    first_at: Instant,
    last_at: Instant,
    count: u32,
}

impl RetryLog {
    /// Processes one line of librdkafka's log.
    pub fn record_log_line(&mut self, facility: &str, line: &str, now: Instant) {
        if facility == "FAIL" {
            self.has_new_disconnect = true;
            return;
        }
        let Some((_, error)) = line.split_once("ProduceRequest failed: ") else { return };
        if let Some(rejection) = error.strip_prefix("Broker: ") {
            let (description, actions) = rejection.rsplit_once(": ").unwrap_or((rejection, ""));
            // Other errors end in a delivery report.
            if actions.contains("Retry") || actions.contains("Refresh") {
                self.record_rejection(explain_rejection(description), now);
            }
            return;
        }
        let is_disconnect = error.starts_with("Local: Broker transport failure") || error.starts_with("Local: SSL");
        if is_disconnect && std::mem::take(&mut self.has_new_disconnect) {
            extend_series(&mut self.disconnects, now);
        }
    }

    /// Records that the cluster does not accept writes to some partition.
    pub fn record_rejection(&mut self, message: String, now: Instant) {
        extend_series(&mut self.rejections, now);
        self.rejection_message = message;
    }

    /// Returns the reason if a broker has recently rejected a request that is being retried.
    pub fn get_rejection(&self, now: Instant) -> Option<&str> {
        let rejections = self.rejections?;
        (now - rejections.last_at <= MAX_ERROR_INTERVAL).then_some(&self.rejection_message)
    }

    /// Returns the error, once retrying it is no longer useful.
    pub fn get_persistent_error(&self) -> Option<PersistentError> {
        if self.disconnects.is_some_and(|series| series.count >= MAX_DISCONNECT_COUNT) {
            return Some(PersistentError::Disconnects);
        }
        if self.rejections.is_some_and(|series| series.last_at - series.first_at >= MAX_REJECTION_DURATION) {
            return Some(PersistentError::Rejection(self.rejection_message.clone()));
        }
        None
    }
}

fn extend_series(series: &mut Option<ErrorSeries>, now: Instant) {
    match series {
        Some(series) if now - series.last_at <= MAX_ERROR_INTERVAL => {
            series.last_at = now;
            series.count += 1;
        }
        _ => *series = Some(ErrorSeries { first_at: now, last_at: now, count: 1 }),
    }
}

/// `description` is librdkafka's text for an error code.
fn explain_rejection(description: &str) -> String {
    if !description.contains("in-sync replicas") {
        return format!("Kafka rejects writes to a partition: {description}");
    }
    "Kafka rejects writes with NOT_ENOUGH_REPLICAS, because a partition has fewer in-sync replicas than \
     min.insync.replicas (restore the replicas that `kafka-topics --describe --under-min-isr-partitions` lists)"
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const DISCONNECT_LOG_LINE: &str = "[thrd:b:9092/1]: b:9092/1: ProduceRequest failed: Local: Broker transport failure: \
                              explicit actions Refresh,MsgPossiblyPersisted";

    fn record_disconnect(log: &mut RetryLog, now: Instant, request_count: usize) {
        log.record_log_line("FAIL", "Disconnected", now);
        for _ in 0..request_count {
            log.record_log_line("REQERR", DISCONNECT_LOG_LINE, now);
        }
    }

    #[test]
    fn only_consecutive_connections_that_close_on_a_request_are_a_persistent_error() {
        let start = Instant::now();
        let mut log = RetryLog::default();
        // One broker restart: many requests fail at once, and then connection attempts do.
        record_disconnect(&mut log, start, 10);
        for _ in 0..10 {
            record_disconnect(&mut log, start, 0);
        }
        for minute in 1..=3 {
            record_disconnect(&mut log, start + Duration::from_mins(minute), 1);
        }
        assert_eq!(log.get_persistent_error(), None);
        for _ in 0..2 {
            record_disconnect(&mut log, start + Duration::from_mins(3), 1);
        }
        assert_eq!(log.get_persistent_error(), Some(PersistentError::Disconnects));
    }
}
