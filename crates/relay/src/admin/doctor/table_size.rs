//! Detects tables that grow without bound, and retention that lacks the DELETE privilege.

use outboxd_client::schema;

use crate::catalog::Table;
use crate::outbox::Outbox;
use crate::run_options::Retention;
use crate::sql::{Session, Sql, sql};
use crate::store::PipelineState;
use crate::{Finding, Result};

const LARGE_TABLE_ROW_COUNT: usize = 100_000;

/// Returns warnings about the sizes of the outbox and `outboxd_locks`, and about `retention` that cannot delete.
pub async fn check_table_sizes(
    session: &mut Session,
    outbox: &Outbox,
    state: &PipelineState,
    retention: Option<&Retention>,
) -> Result<Vec<Finding>> {
    let table = &outbox.table;
    let mut findings = Vec::new();
    if retention.is_some() {
        if let Err(error) = outbox.require_delete_grant(session).await {
            let Some(hint) = error.hint() else { return Err(error) };
            findings.push(Finding::new_warning(
                error.code(),
                format!("retention cannot work: {}", error.message()),
                hint,
            ));
        }
    } else if !state.leader_status.is_pruning_enabled {
        let (is_settled, hint) = if outbox.relies_on_log() {
            ("TRUE".into(), "Have the application delete each row in the transaction that inserts it")
        } else {
            (
                outbox.build_settled_condition(state.checkpoint.as_ref())?,
                "Run the relay with --retain 7d, or schedule `outboxd prune --older-than 7d`",
            )
        };
        if is_large_table(session, table, is_settled).await? {
            findings.push(Finding::new_warning(
                "missing_retention",
                format!("{table} has over 100,000 settled rows, and the relay has no retention"),
                hint,
            ));
        }
    }
    let locks = table.get_sibling(session.dialect, schema::LOCKS_TABLE);
    if schema::get_locks_template(session.dialect.client_dialect).is_some() && locks.exists(session).await? {
        match is_large_table(session, &locks, "TRUE".into()).await {
            Err(error) if error.is_permission_denied() => {}
            Err(error) => return Err(error),
            Ok(false) => {}
            Ok(true) => {
                let hint = format!(
                    "Its rows hold no state, and a running relay deletes them if it has SELECT and DELETE on it. \
                     Otherwise, during low traffic, repeat: DELETE FROM {} LIMIT 1000;",
                    locks.sql
                );
                let message = format!("{locks} has over 100,000 rows, and gains one for each key");
                findings.push(Finding::new_warning("large_locks_table", message, hint));
            }
        }
    }
    Ok(findings)
}

/// Whether more than [`LARGE_TABLE_ROW_COUNT`] rows satisfy `condition`. Samples only the first rows, which are mostly
/// the oldest.
async fn is_large_table(session: &mut Session, table: &Table, condition: Sql) -> Result<bool> {
    let template = "SELECT count(is_match) FROM (SELECT CASE WHEN {condition} THEN 1 END AS is_match FROM {table} LIMIT {limit}) AS sample";
    let query = sql!(template, condition, table = &table.sql, limit = LARGE_TABLE_ROW_COUNT * 2);
    Ok(session.fetch_one::<i64>(&query).await? > LARGE_TABLE_ROW_COUNT as i64)
}
