//! Names the sessions whose locks block statements on an outbox.
//!
//! A blocked connection cannot run another query, so a second connection reads the server's lock tables.

use std::fmt;
use std::time::Duration;

use jiff::SignedDuration;
use outboxd_core::Error;
use tokio::time::sleep;

use crate::sql::{Dialect, Session, Sql, define_row, sql};
use crate::{Config, Finding, databases};

/// How long an operation runs before the first check, and the interval between checks that find no lock wait.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A lock wait is reported only if a second check finds it after this delay.
const CONFIRMATION_DELAY: Duration = Duration::from_millis(300);
/// Maximum lock holders that a message names.
const MAX_NAMED_HOLDERS: usize = 3;

/// Statements on the outbox are waiting for another session's lock.
#[derive(Clone, Debug)]
pub struct LockWait {
    code: &'static str,
    message: String,
    hint: String,
}

/// Runs `operation`, and drops it if statements on the outbox are waiting for a lock.
pub async fn abort_on_lock_wait<T>(config: &Config, operation: impl Future<Output = T>) -> Result<T, LockWait> {
    let lock_wait = tokio::select! {
        output = operation => return Ok(output),
        lock_wait = detect_lock_wait(config) => lock_wait,
    };
    super::wait_for_query_cancellations().await;
    Err(lock_wait)
}

/// Returns once statements on the outbox are waiting for a lock. It does not connect during the first second.
pub async fn detect_lock_wait(config: &Config) -> LockWait {
    let is_supported = databases::find_driver(&config.database)
        .is_ok_and(|driver| !driver.get_dialect().lock_blocker_queries.is_empty());
    if !is_supported {
        return std::future::pending().await;
    }
    let mut open_session = None;
    loop {
        sleep(CHECK_INTERVAL).await;
        if open_session.is_none() {
            // The monitored operation reports connection errors.
            open_session = databases::connect(&config.database, false).await.ok();
        }
        let Some(session) = &mut open_session else { continue };
        if list_blockers(session, config).await.is_empty() {
            continue;
        }
        sleep(CONFIRMATION_DELAY).await;
        let blockers = list_blockers(session, config).await;
        if let Some(first) = blockers.first() {
            return describe_lock_wait(session.dialect, &first.table, &blockers);
        }
    }
}

impl From<LockWait> for Error {
    fn from(lock_wait: LockWait) -> Self {
        Self::needs_operator(lock_wait.code, lock_wait.message, lock_wait.hint)
    }
}

impl From<LockWait> for Finding {
    fn from(lock_wait: LockWait) -> Self {
        Self::new_error(lock_wait.code, lock_wait.message, lock_wait.hint)
    }
}

/// A session in the wait graph of a blocked statement.
struct Blocker {
    table: String,
    role: BlockerRole,
    session_id: i64,
    /// Its user, client, transaction age and statement type, as far as the server shows them.
    details: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum BlockerRole {
    /// It holds a lock, and waits for none.
    Holder,
    /// It may be a holder. The server does not record that.
    Candidate,
    /// It waits for an exclusive lock, and later statements queue behind it.
    Waiter,
    /// This user cannot see the blocking sessions.
    Hidden,
}

define_row! {
    /// A row of [`Dialect::lock_blocker_queries`]. A value that the server does not show is NULL.
    struct BlockerRow {
        table: String,
        role: String,
        session_id: Option<i64>,
        user: Option<String>,
        client: Option<String>,
        transaction_age_micros: Option<i64>,
        statement: Option<String>,
    }
}

impl Blocker {
    fn from_row(row: BlockerRow) -> Self {
        let role = match row.role.as_str() {
            "holder" => BlockerRole::Holder,
            "candidate" => BlockerRole::Candidate,
            "waiter" => BlockerRole::Waiter,
            _ => BlockerRole::Hidden,
        };
        let transaction_age =
            row.transaction_age_micros.map(|micros| SignedDuration::from_secs(micros.max(0) / 1_000_000));
        let statement_type = row.statement.and_then(|statement| get_statement_type(&statement));
        let activity = match (statement_type, transaction_age) {
            (Some(statement_type), _) => Some(format!("running {statement_type}")),
            (None, Some(age)) => Some(format!("transaction open for {age:#}")),
            (None, None) => None,
        };
        let details = [row.user, row.client, activity].into_iter().flatten();
        Self {
            table: row.table,
            role,
            // NULL if the role is `Hidden`, and such a blocker is never named.
            session_id: row.session_id.unwrap_or(0),
            details: details.filter(|detail| !detail.is_empty()).collect(),
        }
    }
}

impl fmt::Display for Blocker {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.session_id == 0 {
            return formatter.write_str("a prepared transaction");
        }
        write!(formatter, "session {} ({})", self.session_id, self.details.join(", "))
    }
}

/// Returns the result of the first query that has rows. A query fails if the user lacks a privilege for it.
async fn list_blockers(session: &mut Session, config: &Config) -> Vec<Blocker> {
    let table = config.get_qualified_table();
    let schema = Sql::bind_optional_text(table.schema.map(|schema| schema.text));
    let name = Sql::bind_text(table.table.text);
    for template in session.dialect.lock_blocker_queries {
        let query = sql!(template, schema = &schema, name = &name);
        match session.fetch_all::<BlockerRow>(&query).await {
            Ok(rows) if !rows.is_empty() => return rows.into_iter().map(Blocker::from_row).collect(),
            Ok(_) => {}
            Err(error) => tracing::debug!("cannot read the server's locks: {}", error.message()),
        }
    }
    Vec::new()
}

fn describe_lock_wait(dialect: &Dialect, table: &str, blockers: &[Blocker]) -> LockWait {
    let is_holder = |blocker: &&Blocker| matches!(blocker.role, BlockerRole::Holder | BlockerRole::Candidate);
    let holders: Vec<&Blocker> = blockers.iter().filter(is_holder).collect();
    let waiter = blockers.iter().find(|blocker| blocker.role == BlockerRole::Waiter);
    let build_end_statement = |blocker: &Blocker| sql!(dialect.terminate_session, session = blocker.session_id);

    let mut message = format!("statements on {table} are blocked by a lock");
    let mut hint = match holders.first() {
        None => {
            message += " whose holder is not visible to this user";
            dialect.hidden_lock_holder_hint.into()
        }
        Some(holder) => {
            let (verb, separator) = match holder.role {
                BlockerRole::Holder => ("held", " and "),
                _ => ("probably held", " or "),
            };
            let names: Vec<String> = holders.iter().take(MAX_NAMED_HOLDERS).map(ToString::to_string).collect();
            message += &format!(" that is {verb} by {}", names.join(separator));
            if holders.len() > MAX_NAMED_HOLDERS {
                message += &format!("{separator}{} more", holders.len() - MAX_NAMED_HOLDERS);
            }
            match holder.session_id {
                0 => dialect.prepared_transaction_hint.into(),
                id => format!("Have session {id} commit, or roll it back with: {}", build_end_statement(holder)),
            }
        }
    };
    if let Some(waiter) = waiter {
        message += &format!("; {waiter} waits for it, and later statements queue behind that session");
        hint += &format!("\nTo end the waiting statement instead: {}", build_end_statement(waiter));
    }
    let code = if holders.is_empty() { "lock_holder_hidden" } else { "lock_wait" };
    LockWait { code, message, hint }
}

/// Returns the leading keywords, such as `ALTER TABLE`. The rest of a statement may contain private data.
fn get_statement_type(statement: &str) -> Option<String> {
    let mut words = statement.split_whitespace().map(str::to_ascii_uppercase);
    let verb = words.next().filter(|word| word.bytes().all(|byte| byte.is_ascii_alphabetic()))?;
    match words.next() {
        Some(object) if ["TABLE", "TABLES", "INDEX", "TRIGGER"].contains(&object.as_str()) => {
            Some(format!("{verb} {object}"))
        }
        _ => Some(verb),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statement_type_has_only_the_leading_keywords() {
        assert_eq!(get_statement_type(" alter  table outbox ADD x int").as_deref(), Some("ALTER TABLE"));
        assert_eq!(get_statement_type("select 'private'").as_deref(), Some("SELECT"));
        assert_eq!(get_statement_type("/* private */ SELECT 1"), None);
    }
}
