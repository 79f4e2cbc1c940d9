//! Derives findings about current delivery problems from a [`Status`].

use super::Admin;
use crate::admin::diagnostics::StatusColumn;
use crate::admin::{LogStatus, OpenTransaction, Status};
use crate::sql::sql;
use crate::{Capture, Finding};

/// Returns a finding for each problem that `status` shows.
pub fn check_status(status: &Status, admin: &Admin) -> impl Iterator<Item = Finding> {
    let relay_error = status.last_error.as_ref().map(|last_error| {
        Finding::new_error(
            "relay_blocked",
            format!("the relay is blocked: {last_error}"),
            "Fix that error. The relay then resumes automatically, and no event is lost",
        )
    });
    let old_transaction =
        status.oldest_transaction.as_ref().and_then(|transaction| check_transaction_age(transaction, admin));
    let mut findings = vec![
        relay_error,
        check_leader(status),
        check_held_events(status),
        check_unknown_status(status, admin),
        old_transaction,
    ];
    if let Some(log) = &status.log {
        findings.push(check_abandoned_slot(status, log));
        findings.push(check_log_position(log, admin));
    }
    findings.into_iter().flatten()
}

fn check_leader(status: &Status) -> Option<Finding> {
    if status.leader.is_some() {
        return None;
    }
    if status.is_lease_expired {
        let message =
            "no relay is running: the last one stopped renewing its lease, so it was killed or cannot use the database";
        let hint = "Look for a refused login or a missing grant in its log, or start one with `outboxd run`";
        // If only the log records progress, `pending_count` is `None`.
        let stops_delivery = status.pending_count != Some(0);
        return Some(Finding {
            stops_delivery,
            has_undelivered_events: true,
            ..Finding::new_warning("lease_expired", message, hint)
        });
    }
    // This is normal before the first run, and between scheduled drains.
    let finding = Finding::new_warning(
        "relay_not_running",
        "events are pending, and no relay is running",
        "Start one with `outboxd run`",
    );
    (status.pending_count > Some(0)).then_some(Finding { has_undelivered_events: true, ..finding })
}

fn check_unknown_status(status: &Status, admin: &Admin) -> Option<Finding> {
    let unknown = status.unknown_status.as_ref()?;
    let column = StatusColumn::find(admin.session.dialect, admin.pipeline.get_outbox()?)?;
    if unknown.row_count > 0 {
        let hint = format!(
            "If the value means pending, correct status.pending. If the rows need no publishing, delete them or give \
             them the published value. To publish all of them, after any later events of their keys: {}",
            column.build_repair_statement()
        );
        return Some(Finding {
            has_undelivered_events: true,
            ..Finding::new_warning("unknown_status", unknown.to_string(), hint)
        });
    }
    if unknown.is_complete {
        return None;
    }
    let message = format!(
        "only the newest rows of {} were checked for an unknown status, because no full index starts with {}",
        admin.pipeline.table, unknown.column
    );
    let hint = format!(
        "A relay with --listen or alert_url checks the rest over time. To check now: {}",
        column.build_count_query()
    );
    Some(Finding::new_warning("unknown_status_scan_incomplete", message, hint))
}

fn check_held_events(status: &Status) -> Option<Finding> {
    let Status { held_event_count, held_key_count, stuck_key_count, held_reason, .. } = status;
    let reason = held_reason.as_ref().map_or(String::new(), |reason| format!("; the oldest because {reason}"));
    let message = format!(
        "events are held ({held_event_count} in all, keys: {held_key_count}, stuck: {stuck_key_count}){reason}"
    );
    let hint = "Fix the cause, and the relay publishes them automatically. `outboxd held list` shows each event, \
                `outboxd held retry --all` retries now, and `outboxd held discard ID` discards one";
    (*held_event_count > 0).then(|| Finding::new_error("event_held", message, hint))
}

fn check_abandoned_slot(status: &Status, log: &LogStatus) -> Option<Finding> {
    const BYTES_PER_MIB: u64 = 1 << 20;
    let slot = log.slot.as_ref().filter(|_| status.leader.is_none() || status.capture == Capture::Poll)?;
    let drop_statement = log.drop_slot_statement.as_ref()?;
    let message = format!(
        "no relay reads slot {slot}, which keeps {} MiB of log and grows",
        log.retained_bytes.div_ceil(BYTES_PER_MIB)
    );
    let consequence = if status.pending_count.is_some() {
        "loses no row that is in the table"
    } else {
        "loses the events that are only in the log"
    };
    let hint = format!("Start `outboxd run --capture cdc`, or drop it, which {consequence}: {drop_statement};");
    Some(Finding::new_warning("abandoned_slot", message, hint))
}

fn check_log_position(log: &LogStatus, admin: &Admin) -> Option<Finding> {
    let problem = log.problem.as_ref()?;
    let code = if log.can_resume { "log_unreadable" } else { "log_position_lost" };
    if admin.pipeline.relies_on_log() {
        Some(Finding::new_error(code, problem, crate::cdc::START_OVER_HINT))
    } else {
        Some(Finding::new_warning(
            code,
            problem,
            "Run the relay, which catches up from the table and makes a new position",
        ))
    }
}

fn check_transaction_age(transaction: &OpenTransaction, admin: &Admin) -> Option<Finding> {
    let message =
        format!("{transaction}, which delays its own events and prevents the database from removing old row versions");
    let terminate_statement = sql!(admin.session.dialect.terminate_session, session = transaction.session_id);
    (transaction.age_seconds >= admin.pipeline.tuning.long_transaction_threshold.as_secs_f64()).then(|| {
        Finding::new_warning(
            "long_transaction",
            message,
            format!("Commit the transaction, or roll it back with: {terminate_statement}"),
        )
    })
}
