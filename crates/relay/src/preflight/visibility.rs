//! Checks that this session can see every row and every column that the relay relies on.

use super::{Severity, Violation};
use crate::Result;
use crate::catalog::Table;
use crate::pipeline::Pipeline;
use crate::sql::{Session, sql};
use crate::store::StateTables;

/// How many of `RowSecurity::command_codes` must be allowed on every row.
const SELECT_ONLY: usize = 1;
const SELECT_AND_UPDATE: usize = 2;
const SELECT_UPDATE_AND_DELETE: usize = 3;

/// Checks the column privileges and row-level security of the source tables, and the row-level security of the state
/// tables.
pub async fn check(session: &mut Session, pipeline: &Pipeline) -> Result<Vec<Violation>> {
    let user = pipeline.session_info.user.as_deref().unwrap_or_default();
    // The log has every row, so where it is the only progress, only the first scan of the table would miss any.
    let source_severity = if pipeline.relies_on_log() { Severity::FirstRun } else { Severity::Fatal };
    let state_tables = StateTables::for_outbox(session.dialect, &pipeline.table);
    let mut violations = Vec::new();
    for table in pipeline.list_source_tables() {
        violations.extend(check_columns(session, table, user).await?);
        violations.extend(check_row_security(session, table, user, source_severity, SELECT_ONLY).await?);
    }
    // A policy makes an UPDATE or a DELETE skip rows without an error. Updates of the outbox are read back, but
    // those of the state tables are not.
    for (table, command_count) in
        [(&state_tables.state, SELECT_AND_UPDATE), (&state_tables.held, SELECT_UPDATE_AND_DELETE)]
    {
        violations.extend(check_row_security(session, table, user, Severity::Fatal, command_count).await?);
    }
    Ok(violations)
}

/// A column that the catalog omits would be ignored, or would shift the columns of a logged row.
async fn check_columns(session: &mut Session, table: &Table, user: &str) -> Result<Option<Violation>> {
    let query = table.build_check_sql(session.dialect.table_checks.definition_query);
    match session.fetch_optional::<()>(&query).await {
        Err(error) if error.is_permission_denied() => Ok(Some(Violation::new(
            Severity::Fatal,
            "missing_column_privilege",
            format!("{user} may not read every column of {table}, so its rows could be misread"),
            format!("Grant SELECT on the whole table:\n\nGRANT SELECT ON {} TO {user};", table.sql),
        ))),
        result => result.map(|_| None),
    }
}

async fn check_row_security(
    session: &mut Session,
    table: &Table,
    user: &str,
    severity: Severity,
    command_count: usize,
) -> Result<Option<Violation>> {
    let Some(row_security) = &session.dialect.table_checks.row_security else { return Ok(None) };
    let is_allowed = table.build_policy_check(row_security, &row_security.command_codes[..command_count]);
    let query = sql!("SELECT {is_allowed}", is_allowed);
    if session.fetch_one::<bool>(&query).await? {
        return Ok(None);
    }
    let statements = (row_security.build_hint)(&table.sql, user);
    Ok(Some(Violation::new(
        severity,
        "row_level_security",
        format!("row-level security may hide rows of {table} from {user}, so events could be skipped"),
        format!("Give the role access to every row:\n\n{statements}"),
    )))
}
