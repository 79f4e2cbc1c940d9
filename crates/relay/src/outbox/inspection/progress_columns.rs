//! Checks the columns that say whether a row is published.

use super::sample::{build_indicator, build_time_expression};
use super::{Inspection, requires_marker};
use crate::catalog::Column;
use crate::outbox::column_names::{is_delivery_status, is_possible_sent_time, is_queue_name, is_sent_time, is_status};
use crate::outbox::mapping::join_column_names;
use crate::outbox::question::{IGNORE_COLUMNS, Impact, Question};
use crate::outbox::status_values::{ResolvedStatusValues, is_retry_word, is_unpublished_word};
use crate::outbox::timestamps;
use crate::sql::{Cell, Session, sql};
use crate::{AfterPublish, ColumnRole, Result};

const MICROS_PER_SECOND: i64 = 1_000_000;
/// A sent time before 1970-01-02, such as zero or a zero date, is a substitute for NULL.
const MIN_SENT_TIME_MICROS: i64 = 86_400 * MICROS_PER_SECOND;

impl Inspection<'_> {
    /// Checks the status and the sent time. With `asks_about_unused`, also asks about unmapped columns that look like
    /// either.
    pub(super) async fn check_progress_columns(
        &mut self,
        session: &mut Session,
        asks_about_unused: bool,
    ) -> Result<()> {
        let had_status = self.mapping.get(ColumnRole::Status).is_some();
        let had_sent_time = self.mapping.get_sent_time().is_some();
        if let Some(sent_time) = self.mapping.get_sent_time().filter(|_| !had_status).cloned() {
            self.check_sole_sent_time(session, &sent_time).await?;
        }
        if asks_about_unused {
            self.ask_about_unused_status(session).await?;
            self.ask_about_unused_sent_time();
        }
        if let Some(status) = self.mapping.get(ColumnRole::Status).cloned() {
            let has_proposed_column = !had_status || (!had_sent_time && self.mapping.get_sent_time().is_some());
            // A proposed sent time is further evidence for values that are unclear.
            let is_final =
                |status_values: &&ResolvedStatusValues| status_values.questions.is_empty() || !has_proposed_column;
            let status_values = match self.mapping.status_values.as_ref().filter(is_final) {
                Some(status_values) => status_values.clone(),
                None => {
                    ResolvedStatusValues::resolve(
                        session,
                        self.table,
                        &status,
                        &self.mapping,
                        &self.config.status,
                        self.last_run_values,
                    )
                    .await?
                }
            };
            // The table is readable without a column that is only proposed.
            let max_impact = if had_status { Impact::Unreadable } else { Impact::UnsafePrune };
            for question in &status_values.questions {
                self.questions.push(Question { impact: question.impact.min(max_impact), ..question.clone() });
            }
            self.mapping.status_values = Some(status_values.clone());
            // Later, such rows are the result of a deliberate reset or of a relay that is running.
            if self.is_first_run && !self.has_standard_columns {
                self.check_retry_status(&status, &status_values);
                self.check_pending_rows_are_unsent(session, &status, &status_values).await?;
            }
        }
        self.check_marker_exists();
        Ok(())
    }

    /// Checks a sent time that alone decides whether a row is published.
    async fn check_sole_sent_time(&mut self, session: &mut Session, sent_time: &Column) -> Result<()> {
        let label = format!("{}.{}", self.table, sent_time.name);
        let creation_time = self.mapping.get(ColumnRole::OccurredAt);
        let expressions = [
            build_indicator(sql!("{time} IS NOT NULL", time = &sent_time.sql)),
            build_time_expression(session, sent_time),
            creation_time.map_or("NULL".into(), |column| build_time_expression(session, column)),
        ];
        let read_row = |[has_sent_time, sent_at, created_at]: [Cell<'_>; 3]| {
            let sent_micros = timestamps::decode_micros(sent_at);
            // The MySQL driver reads a zero date as NULL.
            let is_zero_date = has_sent_time.is_true() && matches!(sent_at, Cell::Null);
            SentTimeEvidence {
                is_placeholder: is_zero_date || sent_micros.is_some_and(|micros| micros < MIN_SENT_TIME_MICROS),
                equals_creation_time: sent_micros.is_some() && sent_micros == timestamps::decode_micros(created_at),
                has_fraction: sent_micros.is_some_and(|micros| micros % MICROS_PER_SECOND != 0),
            }
        };
        let sample = self.read_sample(session, &expressions, read_row).await?;
        if sample.iter().any(|row| row.is_placeholder) {
            let message = format!("rows have a zero time in {label}, and count as published because it is not NULL");
            let hint =
                "Make NULL the column's default, and set it to NULL in pending rows and to a real time in the others";
            self.questions.push(Question::new(Impact::UnsafePrune, "zero_sent_time", message, hint));
            return Ok(());
        }
        if self.is_role_specified(ColumnRole::PublishedAt) {
            return Ok(());
        }
        // No publisher can reproduce the fraction of a second at which each row was created.
        let is_set_on_insert =
            sample.iter().all(|row| row.equals_creation_time) && sample.iter().any(|row| row.has_fraction);
        let (impact, code, evidence) = if is_set_on_insert {
            (
                Impact::EventLoss,
                "sent_time_set_on_insert",
                "equals the creation time in every sampled row, so it is set on insert",
            )
        } else if sent_time.has_default() {
            (Impact::UnsafePrune, "sent_time_has_default", "has a default, so it may be set on insert")
        } else if !self.mapping.find_unused_columns(is_queue_name).is_empty() {
            (
                Impact::UnsafePrune,
                "sent_time_in_queue_table",
                "is in a table of queues, where it may only mean that a worker claimed the row",
            )
        } else {
            return Ok(());
        };
        let message = format!("{label} {evidence}, and a row that has it is never published");
        let hint = "Name the real marker with columns.status, or confirm this one with columns.published_at";
        let question = Question::new(impact, code, message, hint);
        let has_alternative = !self.mapping.find_unused_columns(is_status).is_empty();
        self.questions.push(if has_alternative {
            question
        } else {
            question.with_guess(ColumnRole::PublishedAt.get_setting_name(), &sent_time.name)
        });
        Ok(())
    }

    async fn ask_about_unused_status(&mut self, session: &mut Session) -> Result<()> {
        if self.is_role_specified(ColumnRole::Status) {
            return Ok(());
        }
        let setting = ColumnRole::Status.get_setting_name();
        let candidates = self.mapping.find_unused_columns(|column| is_delivery_status(column) && !column.is_generated);
        if let Some(first) = candidates.first() {
            let message =
                format!("{} of {} looks like a status, and is not used", join_column_names(&candidates), self.table);
            let hint =
                format!("Set {setting} to the column that says whether a row is published, or to \"\" if none does");
            let has_status = self.mapping.get(ColumnRole::Status).is_some();
            let question = Question::new(Impact::UnsafePrune, "unmapped_status_column", message, hint);
            self.questions.push(question.with_proposal(setting, &first.name, has_status || candidates.len() > 1));
            if !has_status {
                self.mapping.assign_role(ColumnRole::Status, first.clone());
            }
            return Ok(());
        }
        if self.mapping.get(ColumnRole::Status).is_some() {
            return Ok(());
        }
        for column in self.mapping.find_unused_columns(|column| is_status(column) && !column.is_generated) {
            let is_unpublished =
                |[status]: [Cell<'_>; 1]| status.to_text().is_some_and(|value| is_unpublished_word(&value));
            let expressions = [column.as_text(session.dialect)];
            let sample = self.read_sample(session, &expressions, is_unpublished).await?;
            let impact = if sample.contains(&true) { Impact::UnsafePrune } else { Impact::Misread };
            let message = format!("{} of {} looks like a status, and is not used", column.name, self.table);
            let hint = format!(
                "If it says whether a row is published, name it in {setting}. If not, add it to {IGNORE_COLUMNS}"
            );
            self.questions.push(
                Question::new(impact, "possible_status_column", message, hint).with_guess(IGNORE_COLUMNS, column.name),
            );
        }
        Ok(())
    }

    fn ask_about_unused_sent_time(&mut self) {
        let is_deleted_by_status =
            self.config.after_publish == Some(AfterPublish::Delete) && self.mapping.get(ColumnRole::Status).is_some();
        if self.is_role_specified(ColumnRole::PublishedAt)
            || self.mapping.get(ColumnRole::PublishedAt).is_some()
            || is_deleted_by_status
        {
            return;
        }
        let is_writable = |column: &Column| column.is_nullable && !column.is_generated;
        let candidates =
            self.mapping.find_unused_columns(|column| is_possible_sent_time(column) && is_writable(column));
        let Some(first) = candidates.first() else { return };
        let setting = ColumnRole::PublishedAt.get_setting_name();
        let message = format!(
            "{} of {} looks like a sent time, and is neither read nor set",
            join_column_names(&candidates),
            self.table
        );
        let hint = format!("Set {setting} to the column that is NULL until a row is published, or to \"\" if none is");
        let is_guess = candidates.len() > 1 || !is_sent_time(first);
        self.questions.push(Question::new(Impact::Misread, "unmapped_sent_time_column", message, hint).with_proposal(
            setting,
            &first.name,
            is_guess,
        ));
        self.mapping.assign_role(ColumnRole::PublishedAt, first.clone());
    }

    /// Finds rows that an earlier poller was going to try again.
    fn check_retry_status(&mut self, status: &Column, status_values: &ResolvedStatusValues) {
        let held_value = status_values.text_values.as_ref().and_then(|text_values| text_values.held.as_ref());
        for value in
            status_values.other_values.iter().filter(|value| is_retry_word(value) && Some(*value) != held_value)
        {
            let message = format!(
                "rows of {} whose {} is {value:?} are not pending, so later events of their keys would overtake them",
                self.table, status.name
            );
            let hint = format!(
                "Stop the earlier poller, and make them pending: UPDATE {} SET {} = {} WHERE {} = '{value}';",
                self.table.sql, status.sql, status_values.pending, status.sql
            );
            self.questions.push(Question::new(Impact::Misread, "retry_status_rows", message, hint));
        }
    }

    /// Finds rows that are pending by their status and published by their sent time.
    async fn check_pending_rows_are_unsent(
        &mut self,
        session: &mut Session,
        status: &Column,
        status_values: &ResolvedStatusValues,
    ) -> Result<()> {
        let Some(sent_time) = self.mapping.get_sent_time().cloned() else { return Ok(()) };
        let null_status = sql!("{status} IS NULL AND {time} IS NOT NULL", status = &status.sql, time = &sent_time.sql);
        let pending_status = sql!(
            "{status} = {pending} AND {time} IS NOT NULL",
            status = &status.sql,
            pending = &status_values.pending,
            time = &sent_time.sql
        );
        let expressions = [build_indicator(null_status.clone()), build_indicator(pending_status)];
        let sample = self
            .read_sample(session, &expressions, |indicators| indicators.map(|indicator| indicator.is_true()))
            .await?;
        let describe_rows = |value: &str| {
            let table = self.table;
            format!(
                "rows of {table} whose {} is {value} have a {}, and would be published again",
                status.name, sent_time.name
            )
        };
        if sample.iter().any(|[has_null_status, _]| *has_null_status) {
            let hint = format!(
                "If they are pending, set their {} to {}. If they were published, mark them: UPDATE {} SET {} = {} WHERE {null_status};",
                status.name, status_values.pending, self.table.sql, status.sql, status_values.published
            );
            self.questions.push(Question::new(
                Impact::Misread,
                "null_status_with_sent_time",
                describe_rows("NULL"),
                hint,
            ));
        }
        let is_confirmed = self.is_role_specified(ColumnRole::Status) || self.config.status.pending.is_some();
        if !is_confirmed && sample.iter().any(|[_, has_pending_status]| *has_pending_status) {
            let setting = ColumnRole::Status.get_setting_name();
            let hint = format!(
                "If they are pending, confirm {setting}. If only {} records progress, set it to \"\"",
                sent_time.name
            );
            let question = Question::new(
                Impact::Misread,
                "pending_status_with_sent_time",
                describe_rows(&status_values.pending.to_string()),
                hint,
            );
            self.questions.push(question.with_guess(setting, &status.name));
        }
        Ok(())
    }

    /// Asks for a way to record progress, unless the mapping or a proposal has one.
    fn check_marker_exists(&mut self) {
        if self.mapping.get(ColumnRole::Status).or(self.mapping.get_sent_time()).is_some() {
            return;
        }
        let is_required = requires_marker(self.config, self.has_cursor);
        let impact = if is_required { Impact::Unreadable } else { Impact::Misread };
        if let Some(sent_time) = self.mapping.get(ColumnRole::PublishedAt) {
            let setting = ColumnRole::PublishedAt.get_setting_name();
            let message =
                format!("{}.{} is NOT NULL, so it cannot show that a row is pending", self.table, sent_time.name);
            let hint = format!(
                "Make it nullable with no default, and set it to NULL in the pending rows. If it is not the sent time, set {setting} to \"\""
            );
            self.questions.push(Question::new(impact, "non_nullable_sent_time", message, hint).with_setting(setting));
        } else if is_required {
            let message = format!("{} has no recognised column that says whether a row is published", self.table);
            let hint = "Name its flag or status with columns.status or its sent time with columns.published_at, pass \
                        --after-publish delete if every row is pending, or read the log with --capture cdc";
            self.questions.push(Question::new(impact, "no_marker_column", message, hint).with_setting("after_publish"));
        }
    }
}

/// What one sampled row shows about its sent time.
struct SentTimeEvidence {
    is_placeholder: bool,
    equals_creation_time: bool,
    has_fraction: bool,
}
