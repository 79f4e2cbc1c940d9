//! Finds unused columns that may say that a pending row must not be published now.

use std::collections::BTreeSet;

use super::Inspection;
use super::sample::{build_indicator, build_time_expression};
use crate::Result;
use crate::catalog::Column;
use crate::outbox::column_names::{is_due_time, is_exclusion_flag, is_exclusion_time, is_queue_name};
use crate::outbox::question::{IGNORE_COLUMNS, Impact, Question};
use crate::outbox::timestamps;
use crate::sql::{Cell, ColumnType, Session, Sql, sql};

impl Inspection<'_> {
    /// Asks about each unused column that looks like a due time, an exclusion or a queue name.
    pub(super) async fn check_unused_columns(&mut self, session: &mut Session) -> Result<()> {
        for column in self.mapping.find_unused_columns(is_due_time) {
            self.ask_about_due_time(session, &column).await?;
        }
        for column in self.mapping.find_unused_columns(|column| is_exclusion_flag(column) || is_exclusion_time(column))
        {
            self.ask_about_exclusion(session, &column).await?;
        }
        for column in self.mapping.find_unused_columns(is_queue_name) {
            self.ask_about_queue(session, &column).await?;
        }
        Ok(())
    }

    async fn ask_about_due_time(&mut self, session: &mut Session, column: &Column) -> Result<()> {
        let now_micros = session.read_clock_micros().await?;
        let zone = self.timestamp_codec.get_time_zone(column).cloned();
        let is_future = move |cell: Cell<'_>| {
            let time = timestamps::decode_micros(cell)
                .and_then(|micros| outboxd_core::convert_to_timestamp(micros, zone.as_ref()));
            time.is_some_and(|time| time.as_microsecond() > now_micros)
        };
        let expression = build_time_expression(session, column);
        let has_future_rows = self.read_pending_values(session, expression, is_future).await?.contains(&true);
        let evidence = if has_future_rows { ", though pending rows have a time in the future" } else { "" };
        let consequence = format!("looks like a due time, and outboxd publishes each pending row at once{evidence}");
        self.ask_to_ignore(column, "unmapped_due_time_column", &consequence, has_future_rows);
        Ok(())
    }

    async fn ask_about_exclusion(&mut self, session: &mut Session, column: &Column) -> Result<()> {
        let is_flag = is_exclusion_flag(column);
        let is_set = match column.column_type {
            ColumnType::Boolean => column.sql.clone(),
            _ if is_flag => sql!("{column} <> 0", column = &column.sql),
            _ => sql!("{column} IS NOT NULL", column = &column.sql),
        };
        let values = self.read_pending_values(session, build_indicator(is_set), |cell| cell.is_true()).await?;
        if values.contains(&true) {
            self.ask_to_ignore(
                column,
                "unmapped_exclusion_column",
                "is set in pending rows, and outboxd would publish them all the same",
                true,
            );
        } else if is_flag {
            self.ask_to_ignore(
                column,
                "unmapped_exclusion_column",
                "looks like a status, and outboxd would publish a row in which it is set",
                false,
            );
        }
        Ok(())
    }

    async fn ask_about_queue(&mut self, session: &mut Session, column: &Column) -> Result<()> {
        let expression = column.as_text(session.dialect);
        let values = self.read_pending_values(session, expression, |cell| cell.to_text()).await?;
        let queue_count = values.into_iter().collect::<BTreeSet<_>>().len();
        if queue_count > 1 {
            let consequence =
                format!("divides the pending rows into {queue_count} queues, and outboxd would publish all of them");
            self.ask_to_ignore(column, "unmapped_queue_column", &consequence, true);
        }
        Ok(())
    }

    /// Applies `map` to the value of `expression` in each sampled row that is pending.
    async fn read_pending_values<T: Send>(
        &self,
        session: &mut Session,
        expression: Sql,
        map: impl Fn(Cell<'_>) -> T + Send + Sync,
    ) -> Result<Vec<T>> {
        let expressions = [self.build_pending_indicator(), expression];
        let sample = self
            .read_sample(session, &expressions, |[is_pending, value]| is_pending.is_true().then(|| map(value)))
            .await?;
        Ok(sample.into_iter().flatten().collect())
    }

    /// `affects_rows` says that ignoring the column changes what happens to rows that are pending now.
    fn ask_to_ignore(&mut self, column: &Column, code: &'static str, consequence: &str, affects_rows: bool) {
        let message = format!("{}.{} {consequence}", self.table, column.name);
        let hint = format!("If that is right, add it to {IGNORE_COLUMNS}. If not, keep such rows out of the outbox");
        let question = Question::new(Impact::Misread, code, message, hint);
        self.questions.push(question.with_proposal(IGNORE_COLUMNS, &column.name, affects_rows));
    }
}
