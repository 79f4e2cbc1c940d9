//! Logs each change of a relay's state, and keeps its [`RelayStats`] current.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use outboxd_core::engine::{Diagnostic, Totals};
use outboxd_core::{Error, ErrorKind, Message};
use tokio::sync::watch;

use super::stats::{RateMeter, RelayState, RelayStats};
use crate::catalog::Table;
use crate::store::{LeaderStatus, PipelineState};
use crate::throttle::Throttle;
use crate::{Address, Finding};

/// The minimum interval between warnings about a broker that is still unavailable.
const BROKER_WARNING_INTERVAL_SECONDS: u64 = 30;

/// A callback for the messages that the broker has confirmed.
pub type ConfirmationObserver = Box<dyn Fn(&[Arc<Message>]) + Send + Sync>;

/// Why the broker is not accepting events.
#[derive(Clone, Debug, PartialEq)]
pub enum BrokerFailure {
    /// The sink reported this error.
    Reported(String),
    /// Each attempt to publish one event fails.
    EventFailing {
        /// The event's id.
        event_id: String,
        /// The error of the last attempt.
        error: String,
    },
    /// A message for this topic has no response.
    TopicStalled(String),
    /// The broker does not respond.
    NoResponse,
}

impl fmt::Display for BrokerFailure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reported(error) => formatter.write_str(error),
            Self::EventFailing { event_id, error } => {
                write!(formatter, "event {} keeps failing: {error}", event_id.escape_debug())
            }
            Self::TopicStalled(topic) => write!(
                formatter,
                "no answer for topic {} (the broker is stalled, or that topic is missing or lacks a leader)",
                topic.escape_debug()
            ),
            Self::NoResponse => formatter.write_str("no response"),
        }
    }
}

/// The failure that a warning was logged for.
#[derive(Debug, PartialEq)]
enum Warning {
    Database(Error),
    Broker(BrokerFailure),
}

/// Reports a relay's state through the log and through [`RelayStats`].
#[derive(Default)]
pub struct StatusReporter {
    /// The channel of the relay's statistics.
    pub stats: watch::Sender<RelayStats>,
    /// Whether an alert has been sent, and its recovery has not.
    pub is_alerting: Arc<AtomicBool>,
    /// Called with each batch of confirmed messages.
    pub observer: Option<ConfirmationObserver>,
    totals_before_term: Totals,
    rate_meter: RateMeter,
    has_started: bool,
    has_logged_standby: bool,
    database_failure_count: u32,
    repeated_failure_count: u32,
    /// The error that [`RelayStats::blocked_reason`] describes, if it is a database error or a fatal one.
    blocking_error: Option<Error>,
    last_warning: Option<Warning>,
    warning_throttle: Option<Throttle>,
    /// The start of the current rate limit interval, and the number of diagnostics in it.
    diagnostic_window: Option<(Instant, u32)>,
    /// The number of [`Diagnostic::Skipped`] that were logged. Their limit applies to the whole run.
    logged_skip_count: u32,
}

impl StatusReporter {
    /// Returns a function that builds the [`LeaderStatus`] to store with each settlement.
    pub fn create_leader_status_provider(&self, is_pruning_enabled: bool) -> impl Fn() -> LeaderStatus + use<> {
        let stats = self.stats.subscribe();
        let is_alerting = self.is_alerting.clone();
        move || {
            let stats = stats.borrow();
            let is_alerting = is_alerting.load(Ordering::Relaxed);
            LeaderStatus {
                last_error: stats.blocked_reason.clone(),
                events_per_second: stats.events_per_second,
                is_pruning_enabled,
                is_alerting,
                warnings: stats.warnings.iter().map(Finding::summarize).collect(),
                is_broker_unreachable: stats.broker_error.is_some(),
                ..LeaderStatus::default()
            }
        }
    }

    /// Returns true on the first call, and on the first call after [`Self::report_table_change`].
    pub fn record_start(&mut self) -> bool {
        !std::mem::replace(&mut self.has_started, true)
    }

    /// Reports a transient database `error`, and returns the number of consecutive failures.
    pub fn report_database_error(&mut self, database: &Address, error: &Error) -> u32 {
        const PERSISTENT_FAILURE_COUNT: u32 = 5;
        let (code, line) = match error.kind() {
            ErrorKind::LeaseLost => ("lease_lost", format!("reconnecting to {database}: {}", error.message())),
            _ => ("waiting_for_database", format!("waiting for the database {database}: {}", error.message())),
        };
        let warning = Some(Warning::Database(error.clone()));
        let is_repeated = self.blocking_error.as_ref() == Some(error);
        self.repeated_failure_count = if is_repeated { self.repeated_failure_count + 1 } else { 0 };
        // A server restart causes a series of different errors. Only a persistent one, such as a wrong password, gets a
        // second log line.
        let is_persistent = self.repeated_failure_count == PERSISTENT_FAILURE_COUNT && self.last_warning != warning;
        if is_persistent || self.get_state() != RelayState::DatabaseUnavailable {
            tracing::warn!(code = code, cause = error.code(), "{line}");
            self.last_warning = warning;
        }
        self.set_state(RelayState::DatabaseUnavailable, Some(line));
        self.blocking_error = Some(error.clone());
        self.database_failure_count += 1;
        self.database_failure_count
    }

    /// Reports an `error` that needs an operator. A repeated error is logged only once.
    pub fn report_fatal_error(&mut self, error: &Error) {
        let line = error.to_string();
        if self.blocking_error.as_ref() != Some(error) {
            tracing::error!(code = error.code(), "not publishing until this error is fixed: {line}");
        }
        self.set_state(RelayState::Failed, Some(line));
        self.blocking_error = Some(error.clone());
    }

    /// Reports that `leader` has the lease.
    pub fn report_standby(&mut self, leader: &str) {
        self.database_failure_count = 0;
        self.stats.send_modify(|stats| stats.last_contact_at = Some(Instant::now()));
        let line = format!("standing by: {leader} has the lease");
        if !std::mem::replace(&mut self.has_logged_standby, true) || self.get_state() != RelayState::Standby {
            tracing::info!(code = "standing_by", leader, "{line}");
        }
        self.set_state(RelayState::Standby, Some(line));
    }

    /// Reports a failed probe of a broker that the relay must check before it may take the lease.
    pub fn report_waiting_for_broker(&mut self, broker_label: &str, error: &Error) {
        let line = format!("waiting for the broker {broker_label}: {}", error.message());
        let warning = Some(Warning::Broker(BrokerFailure::Reported(error.message().into())));
        if self.last_warning != warning && self.try_acquire_warning() {
            tracing::warn!(code = "waiting_for_broker", cause = error.code(), "{line}");
            self.last_warning = warning;
        }
        self.has_logged_standby = false;
        self.stats.send_modify(|stats| stats.last_contact_at = Some(Instant::now()));
        self.set_state(RelayState::Standby, Some(line));
    }

    /// Reports that the relay is releasing the lease to a standby that can reach the broker.
    pub fn report_lease_yielded(&mut self) {
        let line = "giving the lease to a standby, which can reach the broker while this relay cannot";
        tracing::warn!(code = "lease_yielded", "{line}");
        self.last_warning = None;
        self.has_logged_standby = false;
        self.set_state(RelayState::Standby, Some(line.into()));
    }

    /// Reports that the definition of `table` has changed. The next term logs the start-up summary again.
    pub fn report_table_change(&mut self, table: &Table) {
        tracing::info!(code = "table_changed", "the definition of {table} has changed; checking it again");
        self.has_started = false;
    }

    /// Reports that the relay has become the leader, and takes over the alert flag of `previous_state`.
    pub fn report_lease_acquired(&mut self, previous_state: &PipelineState) {
        if previous_state.has_moved && previous_state.checkpoint.is_some() {
            tracing::warn!(
                code = "database_moved",
                "the database was restored from another server, or the table was replaced; the latest events may be repeated"
            );
        }
        self.is_alerting.fetch_or(previous_state.leader_status.is_alerting, Ordering::Relaxed);
        self.stats.send_modify(|stats| {
            stats.lease_count += 1;
            stats.last_contact_at = Some(Instant::now());
        });
        self.enter_working_state("lease_acquired", "took the lease");
    }

    /// Reports that the leader cannot publish to the broker.
    pub fn report_broker_error(&mut self, broker_label: &str, failure: BrokerFailure) {
        let line = format!("waiting for the broker {broker_label}: {failure}");
        let warning = Some(Warning::Broker(failure.clone()));
        if self.get_state() != RelayState::BrokerUnavailable {
            tracing::warn!(code = "waiting_for_broker", "{line}");
            self.last_warning = warning;
        } else if self.last_warning != warning && self.try_acquire_warning() {
            // The first error is often only a missing response, and the error that an operator needs comes later.
            tracing::warn!(code = "waiting_for_broker", "still waiting for {broker_label}: {failure}");
            self.last_warning = warning;
        }
        self.set_state(RelayState::BrokerUnavailable, Some(line));
    }

    /// Reports that the leader is not reading the outbox, for the cause `code`, which `line` describes.
    pub fn report_reading_paused(&mut self, code: &'static str, line: &str) {
        if self.get_state() != RelayState::ReadingPaused {
            tracing::error!(code = code, "{line}");
        }
        self.set_state(RelayState::ReadingPaused, Some(line.into()));
    }

    /// Reports the recovery from a broker error or from paused reading, if there was one.
    pub fn report_healthy(&mut self) {
        match self.get_state() {
            RelayState::BrokerUnavailable => self.enter_working_state("broker_recovered", "the broker answers again"),
            RelayState::ReadingPaused => self.enter_working_state("reading_resumed", "reading again"),
            _ => {}
        }
    }

    /// Sets [`RelayStats::expected_count`] to the events settled so far plus `pending_count`.
    pub fn set_pending_count(&mut self, pending_count: u64) {
        self.stats
            .send_modify(|stats| stats.expected_count = Some(stats.published_count + stats.held_count + pending_count));
    }

    /// Saves the current counters as the base for a new engine's totals, and resets the rate.
    pub fn begin_term(&mut self) {
        let RelayStats { published_count, held_count, retry_count, rejection_count, .. } = *self.stats.borrow();
        self.totals_before_term = Totals { published_count, held_count, retry_count, rejection_count };
        self.rate_meter = RateMeter::default();
        self.rate_meter.record_sample(published_count, Instant::now());
    }

    /// Updates the statistics after a settlement. `term_totals` are the totals of the current engine.
    pub fn record_settlement(&mut self, term_totals: Totals) {
        self.database_failure_count = 0;
        let Totals { published_count, held_count, retry_count, rejection_count } =
            self.totals_before_term + term_totals;
        let events_per_second = self.rate_meter.record_sample(published_count, Instant::now());
        let last_contact_at = Some(Instant::now());
        self.stats.send_modify(|stats| {
            *stats = RelayStats {
                published_count,
                held_count,
                retry_count,
                rejection_count,
                events_per_second,
                last_contact_at,
                ..std::mem::take(stats)
            }
        });
    }

    /// Logs `diagnostic`, subject to a rate limit.
    pub fn log_diagnostic(&mut self, diagnostic: Diagnostic) {
        const RATE_LIMIT_INTERVAL: Duration = Duration::from_secs(60);
        const MAX_DIAGNOSTICS_PER_INTERVAL: u32 = 20;
        const MAX_LOGGED_SKIPS: u32 = 20;
        self.diagnostic_window.take_if(|(window_start, _)| window_start.elapsed() > RATE_LIMIT_INTERVAL);
        let (_, count) = self.diagnostic_window.get_or_insert_with(|| (Instant::now(), 0));
        *count += 1;
        match diagnostic {
            Diagnostic::Skipped { .. } if self.logged_skip_count == MAX_LOGGED_SKIPS => {}
            Diagnostic::Skipped { row_id, reason } => {
                self.logged_skip_count += 1;
                let row_id = row_id.to_string();
                tracing::warn!(
                    code = "event_skipped",
                    row_id = row_id.as_str(),
                    "row {} is skipped, and so are the later events of its key: {reason}",
                    row_id.escape_debug()
                );
            }
            _ if *count == MAX_DIAGNOSTICS_PER_INTERVAL + 1 => {
                tracing::warn!(code = "log_rate_limited", "for more about held events, run `outboxd held list`")
            }
            _ if *count > MAX_DIAGNOSTICS_PER_INTERVAL => {}
            Diagnostic::Held { id, reason } => {
                tracing::warn!(
                    code = "event_held",
                    event_id = id.as_str(),
                    "event {} is held, and the later events of its key wait: {reason}",
                    id.escape_debug()
                );
            }
            Diagnostic::Stuck { id, reason, attempts } => {
                tracing::error!(
                    code = "event_stuck",
                    event_id = id.as_str(),
                    attempt_count = attempts,
                    "event {} is stuck after {attempts} attempts: {reason}",
                    id.escape_debug()
                );
            }
            Diagnostic::Released { id } => {
                tracing::info!(
                    code = "event_released",
                    event_id = id.as_str(),
                    "held event {} is published, and publishing resumes for its key",
                    id.escape_debug()
                )
            }
        }
    }

    fn get_state(&self) -> RelayState {
        self.stats.borrow().state
    }

    /// Whether the throttle allows another warning about the broker now.
    fn try_acquire_warning(&mut self) -> bool {
        self.warning_throttle.get_or_insert_with(|| Throttle::from_secs(BROKER_WARNING_INTERVAL_SECONDS)).try_acquire()
    }

    fn enter_working_state(&mut self, code: &'static str, line: &str) {
        tracing::info!(code = code, "{line}");
        self.warning_throttle = None;
        self.set_state(RelayState::Working, None);
    }

    fn set_state(&mut self, state: RelayState, blocked_reason: Option<String>) {
        self.blocking_error = None;
        self.stats.send_modify(|stats| {
            stats.state = state;
            stats.blocked_reason = blocked_reason;
            if !state.has_lease() {
                stats.events_per_second = 0.0;
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report_database_error(reporter: &mut StatusReporter, error: &Error) -> u32 {
        reporter.report_database_error(&"sqlite:test.db".parse().unwrap(), error)
    }

    #[test]
    fn second_database_error_is_logged_only_after_five_repeats() {
        let reporter = &mut StatusReporter::default();
        let first_error = Error::unavailable("connection refused");
        let second_error = Error::unavailable("authentication failed");
        report_database_error(reporter, &first_error);
        for _ in 0..5 {
            report_database_error(reporter, &second_error);
        }
        assert_eq!(reporter.last_warning, Some(Warning::Database(first_error)));
        assert_eq!(report_database_error(reporter, &second_error), 7);
        assert_eq!(reporter.last_warning, Some(Warning::Database(second_error)));
    }

    #[test]
    fn standby_state_resets_the_failure_counts() {
        let reporter = &mut StatusReporter::default();
        let error = Error::unavailable("connection refused");
        report_database_error(reporter, &error);
        report_database_error(reporter, &error);
        reporter.report_standby("other relay");
        assert_eq!(report_database_error(reporter, &error), 1);
        assert_eq!(reporter.repeated_failure_count, 0);
    }

    #[test]
    fn changed_broker_failure_is_logged_once_per_interval() {
        let mut reporter = StatusReporter::default();
        let second_failure = BrokerFailure::Reported("connection refused".into());
        for failure in [BrokerFailure::NoResponse, second_failure.clone(), BrokerFailure::TopicStalled("orders".into())]
        {
            reporter.report_broker_error("broker", failure);
        }
        assert_eq!(reporter.last_warning, Some(Warning::Broker(second_failure)));
    }

    #[test]
    fn healthy_report_ends_only_the_waiting_states_of_a_leader() {
        let mut reporter = StatusReporter::default();
        reporter.report_standby("other relay");
        reporter.report_healthy();
        assert_eq!(reporter.get_state(), RelayState::Standby);
        reporter.report_lease_acquired(&PipelineState::default());
        reporter.report_broker_error("broker", BrokerFailure::NoResponse);
        assert_eq!(reporter.get_state(), RelayState::BrokerUnavailable);
        reporter.report_healthy();
        assert_eq!(reporter.get_state(), RelayState::Working);
        assert_eq!(reporter.stats.borrow().blocked_reason, None);
    }

    #[test]
    fn counters_accumulate_across_terms() {
        let mut reporter = StatusReporter::default();
        for published_count in [3, 4] {
            reporter.begin_term();
            reporter.record_settlement(Totals { published_count, held_count: 1, ..Totals::default() });
        }
        reporter.set_pending_count(10);
        let stats = reporter.stats.borrow();
        assert_eq!((stats.published_count, stats.held_count, stats.expected_count), (7, 2, Some(19)));
    }
}
