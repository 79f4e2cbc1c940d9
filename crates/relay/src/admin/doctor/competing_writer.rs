//! Detects another publisher of the outbox, such as the poller that outboxd replaces.

use std::time::Duration;

use super::Admin;
use crate::admin::get_leading_cells;
use crate::outbox::Outbox;
use crate::sql::{Cell, Session, Sql, sql};
use crate::store::PipelineState;
use crate::{ColumnRole, Finding, Result};

/// Returns a warning if a process other than outboxd marks or deletes the outbox's rows.
pub async fn detect_competing_writer(
    admin: &mut Admin,
    outbox: &Outbox,
    state: &PipelineState,
) -> Result<Option<Finding>> {
    let has_competing_writer = match state.leader {
        Some(_) => state.leader_status.has_competing_writer,
        None if outbox.get_cursor().is_some() => false,
        // If the lease has changed, a relay started during the check and may have marked the rows.
        None => {
            (has_published_rows_since(&mut admin.session, outbox, state.lease_until).await?
                || are_pending_rows_consumed(&mut admin.session, outbox).await?)
                && admin.read_state().await?.lease_until == state.lease_until
        }
    };
    let message = format!("another publisher is marking or deleting rows of {}", outbox.table);
    let hint = "Stop it, such as a @Scheduled poller. Together with outboxd, it duplicates events and can reorder them";
    Ok(has_competing_writer.then(|| Finding::new_warning("competing_writer", message, hint)))
}

/// Whether one of the newest rows was published in the last 10 minutes, and after `lease_end_micros`.
async fn has_published_rows_since(session: &mut Session, outbox: &Outbox, lease_end_micros: i64) -> Result<bool> {
    const LOOKBACK_MICROS: i64 = 600_000_000;
    const MAX_CLOCK_SKEW_MICROS: i64 = 2_000_000;
    let Outbox { table, row_decoder, progress, .. } = outbox;
    let Some(column) =
        row_decoder.mapping.get(ColumnRole::PublishedAt).or(row_decoder.mapping.get(ColumnRole::OccurredAt))
    else {
        return Ok(false);
    };
    let (time, decode_time) = row_decoder.build_timestamp_reader(column);
    let now = session.read_clock_micros().await?;
    let template = "SELECT CASE WHEN {published} THEN {time} END FROM {table} AS o ORDER BY o.{id} DESC LIMIT 2000";
    let query = sql!(
        template,
        published = progress.build_published_condition(),
        time,
        table = &table.sql,
        id = &row_decoder.mapping.get_id_column().sql
    );
    let unexplained_range =
        (lease_end_micros + MAX_CLOCK_SKEW_MICROS).max(now - LOOKBACK_MICROS)..now + MAX_CLOCK_SKEW_MICROS;
    let is_unexplained = |cells: &[Cell<'_>]| -> Result<bool> {
        let [time] = get_leading_cells::<1>(cells)?;
        Ok(decode_time(time).is_some_and(|time| unexplained_range.contains(&time.as_microsecond())))
    };
    Ok(session.fetch_with(&query, is_unexplained).await?.contains(&true))
}

/// Whether any of the first pending rows stops being pending within `RECHECK_DELAY`.
async fn are_pending_rows_consumed(session: &mut Session, outbox: &Outbox) -> Result<bool> {
    const RECHECK_DELAY: Duration = Duration::from_secs(1);
    const SAMPLE_ROW_COUNT: usize = 100;
    if !outbox.records_progress_in_rows() {
        return Ok(false);
    }
    let ids = outbox.list_pending_ids(session, "", SAMPLE_ROW_COUNT).await?;
    let Some(id_condition) = outbox.row_decoder.build_chunked_id_conditions(&ids).pop() else { return Ok(false) };
    tokio::time::sleep(RECHECK_DELAY).await;
    let still_pending = Sql::join([id_condition, outbox.progress.build_unindexed_pending_condition(true)], " AND ");
    let query = sql!("SELECT 1 FROM {table} WHERE {still_pending}", table = &outbox.table.sql, still_pending);
    Ok(session.fetch_all::<()>(&query).await?.len() < ids.len())
}
