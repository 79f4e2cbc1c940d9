//! Counts the pending rows, in a time that does not grow with the table.

use jiff::Timestamp;
use outboxd_core::{Checkpoint, Error};

use super::{Outbox, get_leading_cells};
use crate::Result;
use crate::sql::{Cell, ColumnType, FromRow, Session, Sql, sql};

/// The size and age of the set of pending rows.
#[derive(Default)]
pub struct Backlog {
    /// The number of pending rows.
    pub pending_count: u64,
    /// Whether `pending_count` is extrapolated, because there were too many rows to count.
    pub is_estimate: bool,
    /// The creation time of the oldest pending row, if known.
    pub oldest_created_at: Option<Timestamp>,
}

/// Selects a subset of the pending rows that one index scan can return in order.
pub struct PendingPredicate {
    /// The WHERE condition.
    pub condition: Sql,
    /// The expressions by which the index sorts the rows.
    pub order_by: Vec<Sql>,
}

impl Outbox {
    /// Counts the pending rows. If the log position is the only record of progress, it counts the rows that a first run
    /// would publish.
    pub async fn read_backlog(&self, session: &mut Session, checkpoint: Option<&Checkpoint>) -> Result<Backlog> {
        /// Row order approximates creation order, so the oldest row is among this many first rows.
        const AGE_SAMPLE_ROW_COUNT: usize = 2000;
        let max_counted_rows = self.tuning.max_counted_rows;
        let mut backlog = Backlog::default();
        for predicate in self.build_pending_predicates(checkpoint)? {
            let mut sample = self
                .sample_backlog(session, &predicate, AGE_SAMPLE_ROW_COUNT, self.row_decoder.build_time_expression())
                .await?;
            backlog.oldest_created_at = backlog.oldest_created_at.into_iter().chain(sample.oldest_created_at).min();
            if sample.row_count == AGE_SAMPLE_ROW_COUNT {
                sample = self.sample_backlog(session, &predicate, max_counted_rows, "NULL".into()).await?;
            }
            if sample.row_count == max_counted_rows {
                backlog.is_estimate = true;
                sample.row_count = self.estimate_row_count(session, &predicate, &sample).await?;
            }
            backlog.pending_count += sample.row_count as u64;
        }
        Ok(backlog)
    }

    fn build_pending_predicates(&self, checkpoint: Option<&Checkpoint>) -> Result<Vec<PendingPredicate>> {
        if let Some(cursor) = self.get_cursor() {
            return cursor.build_pending_predicates(self, checkpoint);
        }
        let order_by: Vec<Sql> = self.order.columns.iter().map(|column| column.sql.clone()).collect();
        let conditions = self.progress.build_pending_conditions();
        Ok(conditions.into_iter().map(|condition| PendingPredicate { condition, order_by: order_by.clone() }).collect())
    }

    async fn sample_backlog(
        &self,
        session: &mut Session,
        predicate: &PendingPredicate,
        limit: usize,
        time_expression: Sql,
    ) -> Result<BacklogSample> {
        let template =
            "SELECT count(*), min(outboxd_time), min(outboxd_place), max(outboxd_place) FROM ({rows}) AS sample";
        let columns = sql!(
            "{time} AS outboxd_time, {order_value} AS outboxd_place",
            time = time_expression,
            order_value = self.build_order_expression()
        );
        let read_row = |cells: &[Cell<'_>]| -> Result<_> {
            let [row_count, oldest_time, min_order_value, max_order_value] = get_leading_cells(cells)?;
            Ok(BacklogSample {
                row_count: i64::from_row(&[row_count])? as usize,
                oldest_created_at: self.row_decoder.decode_timestamp(oldest_time),
                order_value_range: min_order_value.to_int().zip(max_order_value.to_int()),
            })
        };
        let query = sql!(template, rows = self.build_ordered_query(columns, predicate, "", limit));
        let sample = session.fetch_with(&query, read_row).await?.pop();
        sample.ok_or_else(|| Error::unavailable("the server returned no row for the count of pending rows"))
    }

    /// Extrapolates the row count, assuming that the remaining order values are as dense as those of `sample`.
    async fn estimate_row_count(
        &self,
        session: &mut Session,
        predicate: &PendingPredicate,
        sample: &BacklogSample,
    ) -> Result<usize> {
        let query = self.build_ordered_query(self.build_order_expression(), predicate, " DESC", 1);
        let read_value = |cells: &[Cell<'_>]| get_leading_cells(cells).map(|[order_value]| order_value.to_int());
        let max_value = session.fetch_with(&query, read_value).await?.pop().flatten();
        let Some(((sample_min, sample_max), max_value)) = sample.order_value_range.zip(max_value) else {
            return Ok(sample.row_count);
        };
        let sampled_width = sample_max.saturating_sub(sample_min).max(1) as f64;
        let remaining_width = max_value.saturating_sub(sample_max) as f64;
        let remaining_row_count = remaining_width * (sample.row_count - 1) as f64 / sampled_width;
        Ok(sample.row_count.saturating_add(remaining_row_count.round() as usize))
    }

    /// Returns the first order column if it is an integer or a timestamp, and otherwise NULL.
    fn build_order_expression(&self) -> Sql {
        let column = &self.order.columns[0];
        let is_number_or_time = matches!(
            column.column_type,
            ColumnType::Integer(_) | ColumnType::ZonedTimestamp | ColumnType::LocalTimestamp
        );
        if is_number_or_time { column.sql.clone() } else { "NULL".into() }
    }

    fn build_ordered_query(
        &self,
        columns: Sql,
        PendingPredicate { condition, order_by }: &PendingPredicate,
        direction: &'static str,
        limit: usize,
    ) -> Sql {
        let order = Sql::join(order_by.iter().map(|column| sql!("{column}{direction}", column, direction)), ", ");
        let template = "SELECT {columns} FROM {table} WHERE {condition} ORDER BY {order} LIMIT {limit}";
        sql!(template, columns, table = &self.table.sql, condition, order, limit)
    }
}

struct BacklogSample {
    row_count: usize,
    oldest_created_at: Option<Timestamp>,
    order_value_range: Option<(i64, i64)>,
}
