//! Finds the rows that are old enough and settled. No index covers their timestamps, so the scan follows the primary
//! key.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use outboxd_core::RowId;

use crate::Result;
use crate::admin::get_leading_cells;
use crate::outbox::Outbox;
use crate::sql::{Cell, Session, Sql, sql};
use crate::store::PipelineState;

/// One scan of the outbox in primary key order.
pub struct TableScan {
    started_at: Timestamp,
    /// Only rows older than this are prunable. `None` if the retention age is zero.
    cutoff: Option<Timestamp>,
    last_row_id: Option<RowId>,
    /// The number of consecutive rows, up to `last_row_id`, that are newer than `cutoff` or pending.
    recent_row_count: usize,
    is_finished: bool,
}

/// A row that a [`TableScan`] has read.
pub struct ScannedRow {
    /// The row's primary key.
    pub id: RowId,
    /// Whether the row is settled and older than the cutoff.
    pub is_prunable: bool,
}

impl TableScan {
    /// Starts a scan for rows that are older than `age` by the database's clock.
    pub async fn start(session: &mut Session, outbox: &Outbox, age: Duration) -> Result<Self> {
        let started_at = Timestamp::from_microsecond(session.read_clock_micros().await?).unwrap_or_default();
        let mut cutoff = (!age.is_zero()).then(|| started_at.checked_sub(age).unwrap_or(Timestamp::MIN));
        if let (Some(cutoff), Some(column)) = (&mut cutoff, outbox.find_age_column()) {
            let uncertainty = outbox.get_age_uncertainty(session, column).await?;
            *cutoff = cutoff.checked_sub(uncertainty).unwrap_or(Timestamp::MIN);
        }
        Ok(Self { started_at, cutoff, last_row_id: None, recent_row_count: 0, is_finished: false })
    }

    /// Returns up to `limit` further rows, or `None` once the scan has finished.
    pub async fn next_batch(
        &mut self,
        session: &mut Session,
        outbox: &Outbox,
        state: &PipelineState,
        limit: usize,
    ) -> Result<Option<Vec<ScannedRow>>> {
        /// If ids increase with time, the scan ends after this many consecutive recent or pending rows.
        const MAX_RECENT_ROW_COUNT: usize = 20_000;
        /// A timestamp further in the future is invalid, and implies nothing about the rows that follow.
        const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_hours(24);
        let Outbox { table, row_decoder, progress, order, .. } = outbox;
        if self.is_finished || (order.is_by_auto_increment_id() && self.recent_row_count >= MAX_RECENT_ROW_COUNT) {
            return Ok(None);
        }
        let id = &row_decoder.mapping.get_id_column().sql;
        let timestamp_reader = outbox.find_age_column().map(|column| row_decoder.build_timestamp_reader(column));
        let query = sql!(
            "SELECT {readable_id}, {time}, {is_settled}, {is_pending} FROM {by_primary_key} WHERE {is_after_previous} \
             ORDER BY {table}.{id} LIMIT {limit}",
            readable_id = row_decoder.build_id_expression(),
            time = timestamp_reader.as_ref().map_or("NULL".into(), |(time, _)| time.clone()),
            is_settled = outbox.build_settled_condition(state.checkpoint.as_ref())?,
            is_pending = progress.build_unindexed_pending_condition(true),
            by_primary_key = sql!(session.dialect.table_with_primary_key_hint, table = &table.sql),
            is_after_previous = self.last_row_id.as_ref().map_or(Sql::from("TRUE"), |last| sql!(
                "{id} > {last}",
                id,
                last = row_decoder.bind_id(last)
            )),
            table = &table.sql,
            id,
            limit,
        );
        let decode_row = |cells: &[Cell<'_>]| {
            let [id, time, is_settled, is_pending] = get_leading_cells::<4>(cells)?;
            let time = timestamp_reader.as_ref().and_then(|(_, decode_time)| decode_time(time));
            let is_settled = is_settled.is_true();
            let is_old = self.cutoff.is_none_or(|cutoff| time.is_some_and(|time| time < cutoff));
            let is_within_retention =
                !is_old && time.is_some_and(|time| time.duration_since(self.started_at) < MAX_CLOCK_SKEW);
            let is_recent = is_within_retention || (!is_settled && is_pending.is_true());
            self.recent_row_count = if is_recent { self.recent_row_count + 1 } else { 0 };
            Ok(ScannedRow { id: row_decoder.decode_row_id(id)?, is_prunable: is_old && is_settled })
        };
        let rows = session.fetch_with(&query, decode_row).await?;
        self.last_row_id = rows.last().map(|row| row.id.clone());
        self.is_finished = rows.len() < limit;
        Ok(Some(rows))
    }
}
