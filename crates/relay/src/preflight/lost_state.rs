//! Before a first run, looks for evidence that the table had state which is now missing or stored under another name.

use outboxd_core::Event;

use super::{CheckContext, Severity, Violation};
use crate::catalog::Table;
use crate::outbox::{Outbox, RowIdentity};
use crate::sql::{Session, Sql, define_row, sql};
use crate::store::{StateTables, find_orphans, find_pipelines_in_other_schemas};
use crate::{ColumnRole, Result};

/// Returns a violation for each sign of lost state. It checks nothing after the first run.
pub async fn check(session: &mut Session, context: &CheckContext<'_>) -> Result<Vec<Violation>> {
    if !context.is_first_run {
        return Ok(Vec::new());
    }
    let mut violations = check_orphans(session, context.outbox).await?;
    violations.extend(check_other_schemas(session, context.outbox).await?);
    if violations.is_empty() {
        violations.extend(check_held_marks(session, context.outbox).await?);
    }
    Ok(violations)
}

/// Held events of a table that no longer exists may be this table's, and its later events would overtake them.
async fn check_orphans(session: &mut Session, outbox: &Outbox) -> Result<Vec<Violation>> {
    let StateTables { state, held, .. } = StateTables::for_outbox(session.dialect, &outbox.table);
    let mut violations = Vec::new();
    for orphan in find_orphans(session, &outbox.table).await? {
        let key = Sql::bind_text(&orphan.id);
        let Some(event) = read_first_held_event(session, outbox, &held, &key).await? else { continue };
        let old_name = &orphan.table_name;
        if orphan.is_table_hidden {
            if has_row_for_event(session, outbox, &event).await? {
                let message = format!("{} has the row of an event that is held for the table {old_name}", outbox.table);
                let hint = format!(
                    "If {old_name} was renamed, run the relay once as a user with SELECT on the whole schema, who can see \
                     that {old_name} no longer exists. Its state then follows the table"
                );
                violations.push(Violation::new(Severity::FirstRun, "held_events_of_hidden_table", message, hint));
            }
            continue;
        }
        let message = format!(
            "{held} has held events of the table {old_name}, which no longer exists and may be {} under an earlier name",
            outbox.table
        );
        let hint = format!(
            "If it is, rename it back, run the relay once, and rename it again with its columns unchanged. \
             If {old_name} was dropped, delete its state and its held events:\n\n\
             DELETE FROM {} WHERE outbox = {key};\nDELETE FROM {} WHERE outbox = {key};",
            held.sql, state.sql
        );
        violations.push(Violation::new(Severity::FirstRun, "orphaned_held_events", message, hint));
    }
    Ok(violations)
}

/// A table that is moved to another schema leaves its progress and its held events behind.
async fn check_other_schemas(session: &mut Session, outbox: &Outbox) -> Result<Option<Violation>> {
    for (former_table, pipeline) in find_pipelines_in_other_schemas(session, &outbox.table).await? {
        let StateTables { state, held, outbox_key: key, .. } = StateTables::for_outbox(session.dialect, &former_table);
        // A missing table alone is no evidence.
        if pipeline.table_id.is_none() {
            let event = match read_first_held_event(session, outbox, &held, &key).await {
                Err(error) if error.is_transient() => return Err(error),
                result => result.unwrap_or_default(),
            };
            let Some(event) = event else { continue };
            if !has_row_for_event(session, outbox, &event).await? {
                continue;
            }
        }
        let schema = former_table.schema.unwrap_or_default();
        let message = format!(
            "{} was moved from the schema {schema}, which still has its progress and its held events",
            outbox.table
        );
        let hint = format!(
            "Move outboxd_state, outboxd_held and outboxd_discarded from {schema} too, in place of the empty ones. If \
             they serve other outboxes, move the table back, drain it and release its held events. Then delete its \
             state, after which events may be repeated:\n\nDELETE FROM {} WHERE outbox = {key};",
            state.sql
        );
        return Ok(Some(Violation::new(Severity::FirstRun, "table_moved", message, hint)));
    }
    Ok(None)
}

define_row! {
    /// The columns of `outboxd_held` that identify an event.
    struct HeldEventRow {
        row_id: String,
        event_id: String,
        aggregate_id: Option<String>,
        occurred_at: Option<i64>,
        aggregate_type: Option<String>,
    }
}

/// Reads the oldest held event of the pipeline `key`, with only the values that identify it.
async fn read_first_held_event(
    session: &mut Session,
    outbox: &Outbox,
    held: &Table,
    key: &Sql,
) -> Result<Option<Event>> {
    let template = "SELECT row_id, event_id, aggregate_id, occurred_at, aggregate_type FROM {held} \
                    WHERE outbox = {key} ORDER BY seq LIMIT 1";
    let row = session.fetch_optional::<HeldEventRow>(&sql!(template, held = &held.sql, key)).await?;
    Ok(row.map(|row| Event {
        row: outbox.row_decoder.parse_id(&row.row_id),
        id: row.event_id.into(),
        aggregate_id: row.aggregate_id.map(Into::into),
        occurred_at: row.occurred_at,
        aggregate_type: row.aggregate_type.map(Into::into),
        ..Event::default()
    }))
}

async fn has_row_for_event(session: &mut Session, outbox: &Outbox, held: &Event) -> Result<bool> {
    let mut has_row = false;
    let compare = |row: Event| {
        has_row |= row.aggregate_type == held.aggregate_type
            && outbox.compute_row_identity(held).has_same_metadata(&outbox.compute_row_identity(&row));
        Ok(())
    };
    let clauses = sql!(
        "WHERE {has_id}",
        has_id = outbox.row_decoder.build_equality_condition(ColumnRole::Id, &held.row.to_text())
    );
    let roles = [RowIdentity::METADATA_ROLES.as_slice(), &[ColumnRole::AggregateType]].concat();
    outbox.row_decoder.scan_partial_events(session, &roles, clauses, compare).await?;
    Ok(has_row)
}

/// On the table that `init` creates, only a held event's row is marked as published without a time.
async fn check_held_marks(session: &mut Session, outbox: &Outbox) -> Result<Option<Violation>> {
    let Outbox { table, row_decoder, progress, .. } = outbox;
    let time = row_decoder
        .mapping
        .get(ColumnRole::PublishedAt)
        .filter(|_| outbox.has_standard_columns && outbox.records_progress_in_rows());
    let Some((time, (flag, pending))) = time.zip(progress.get_pending_value()) else { return Ok(None) };
    let is_held =
        sql!("{published} AND {time} IS NULL", published = progress.build_published_condition(), time = &time.sql);
    let query = sql!("SELECT 1 FROM {table} WHERE {is_held} LIMIT 1", table = &table.sql, is_held = &is_held);
    if session.fetch_optional::<()>(&query).await?.is_none() {
        return Ok(None);
    }
    let message = format!(
        "{table} has rows that are marked as {} with no {}, as held events are, but outboxd has no state for it",
        flag.name, time.name
    );
    let hint = format!(
        "If outboxd_state and outboxd_held were dropped, these events were never published. Make them pending:\n\n\
         UPDATE {table} SET {flag} = {pending} WHERE {is_held};\n\
         -- Or, if they were published or discarded:\n\
         -- UPDATE {table} SET {time} = occurred_at WHERE {is_held};",
        table = table.sql,
        flag = flag.sql,
        time = time.sql,
    );
    Ok(Some(Violation::new(Severity::FirstRun, "held_rows_without_state", message, hint)))
}
