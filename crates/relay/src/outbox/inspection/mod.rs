//! Checks a mapping against the table's definition and a sample of its rows, and collects every question in one pass.

mod event_id;
mod progress_columns;
mod sample;
mod time_zone;
mod unused_columns;

use outboxd_core::Error;

use super::column_names::is_candidate;
use super::mapping::{Mapping, has_standard_columns};
use super::order::{Order, format_order_column_hint};
use super::question::{Impact, Question, combine_questions, find_first_setting};
use super::status_values::ResolvedStatusValues;
use super::timestamps::TimestampCodec;
use super::{Outbox, PreviousRun};
use crate::catalog::{Column, Table};
use crate::sql::{ColumnType, Session};
use crate::{AfterPublish, Capture, ColumnRole, Config, Format, Ordering, Result, StatusValues};

/// The state of one pass over all checks.
struct Inspection<'a> {
    table: &'a Table,
    config: &'a Config,
    /// A copy that takes each proposed column, so that the questions which depend on it are found too.
    mapping: Mapping,
    timestamp_codec: TimestampCodec,
    has_standard_columns: bool,
    has_cursor: bool,
    is_first_run: bool,
    last_run_values: &'a StatusValues,
    questions: Vec<Question>,
}

impl Mapping {
    /// Assigns the roles and the status values. If the table cannot be read without an answer, the error lists every
    /// question, including those that [`Outbox::find_mapping_questions`] would return afterwards.
    pub async fn resolve(
        session: &mut Session,
        table: &Table,
        columns: &[Column],
        config: &Config,
        has_cursor: bool,
        previous_run: &PreviousRun,
    ) -> Result<Self> {
        let (mut mapping, mut questions) = Self::from_names(table, columns, config)?;
        let has_standard_columns = has_standard_columns(columns);
        if let Some(column) = mapping.get(ColumnRole::Status).filter(|_| !has_cursor) {
            mapping.status_values = Some(
                ResolvedStatusValues::resolve(
                    session,
                    table,
                    column,
                    &mapping,
                    &config.status,
                    &previous_run.status_values,
                )
                .await?,
            );
        }
        let is_polled = config.capture != Some(Capture::Cdc);
        if is_polled && mapping.get(ColumnRole::Order).or(mapping.get(ColumnRole::OccurredAt)).is_none() {
            questions.extend(ask_for_order(session, table, config, &mut mapping, has_standard_columns).await?);
        }
        let has_marker = mapping.get(ColumnRole::Status).or(mapping.get_sent_time()).is_some();
        let lacks_marker = requires_marker(config, has_cursor) && !has_marker;
        let mut status_questions = mapping.status_values.iter().flat_map(|status_values| &status_values.questions);
        let has_unclear_status = status_questions.any(|question| question.impact == Impact::Unreadable);
        if questions.is_empty() && !lacks_marker && !has_unclear_status {
            return Ok(mapping);
        }
        let timestamp_codec = TimestampCodec::new(session.dialect, config, has_standard_columns)?;
        let is_first_run = !previous_run.has_run;
        if is_polled && is_first_run && !has_standard_columns && config.ordering == Ordering::Strict {
            questions.extend(ask_for_ordering(session, table, &mapping).await?);
        }
        let inspection = Inspection {
            table,
            config,
            mapping,
            timestamp_codec,
            has_standard_columns,
            has_cursor,
            is_first_run,
            last_run_values: &previous_run.status_values,
            questions,
        };
        let questions = inspection.run_checks(session).await?;
        let setting = find_first_setting(&questions).unwrap_or_else(|| ColumnRole::Status.get_setting_name());
        let finding = combine_questions(table, config, &questions);
        Err(Error::invalid_config(setting, finding.message, finding.hint).with_code(finding.code))
    }
}

impl Outbox {
    /// Checks the mapping against the table's data. It reads a bounded sample, and usually nothing of a table that
    /// `init` created.
    pub async fn find_mapping_questions(
        &self,
        session: &mut Session,
        config: &Config,
        is_first_run: bool,
    ) -> Result<Vec<Question>> {
        let inspection = Inspection {
            table: &self.table,
            config,
            mapping: self.row_decoder.mapping.clone(),
            timestamp_codec: TimestampCodec::new(session.dialect, config, self.has_standard_columns)?,
            has_standard_columns: self.has_standard_columns,
            has_cursor: self.get_cursor().is_some(),
            is_first_run,
            last_run_values: &self.previous_run.status_values,
            questions: Vec::new(),
        };
        inspection.run_checks(session).await
    }
}

impl Inspection<'_> {
    async fn run_checks(mut self, session: &mut Session) -> Result<Vec<Question>> {
        // Debezium's connector publishes every insert at once, whatever the other columns say.
        let replaces_connector = self.config.format == Format::Debezium && self.config.capture == Some(Capture::Cdc);
        if !self.has_cursor {
            self.check_progress_columns(session, !replaces_connector).await?;
        }
        if !replaces_connector {
            self.check_unused_columns(session).await?;
        }
        if !self.has_standard_columns {
            self.check_event_id(session).await?;
            self.check_time_zone(session).await?;
        }
        Ok(self.questions)
    }

    /// Whether a setting names the column for `role` or says that there is none, or a question already asks for it.
    fn is_role_specified(&self, role: ColumnRole) -> bool {
        let setting = Some(role.get_setting_name());
        self.config.columns.contains_key(&role) || self.questions.iter().any(|question| question.setting == setting)
    }
}

/// Whether progress can be recorded only in a flag, a status or a sent time.
fn requires_marker(config: &Config, has_cursor: bool) -> bool {
    !has_cursor && config.capture != Some(Capture::Cdc) && config.after_publish != Some(AfterPublish::Delete)
}

/// Returns a question if no mapped column records the order of the rows, and an unused one may. If none may, the
/// precondition checks reject the table.
async fn ask_for_order(
    session: &mut Session,
    table: &Table,
    config: &Config,
    mapping: &mut Mapping,
    has_standard_columns: bool,
) -> Result<Option<Question>> {
    if !Order::choose(session, table, mapping, has_standard_columns, false).await?.is_unknown {
        return Ok(None);
    }
    for role in
        [ColumnRole::Order, ColumnRole::OccurredAt].into_iter().filter(|role| !config.columns.contains_key(role))
    {
        if let Some(column) = mapping.find_unused_columns(|column| is_candidate(role, column)).first() {
            let message = format!("nothing in {table} records the order of its rows, so it cannot be polled");
            let hint =
                format!("Set {} to {}, or read the log with --capture cdc", role.get_setting_name(), column.name);
            let question = Question::new(Impact::Unreadable, "unknown_order", message, hint);
            mapping.assign_role(role, column.clone());
            return Ok(Some(question.with_proposal(role.get_setting_name(), &column.name, role == ColumnRole::Order)));
        }
    }
    Ok(None)
}

/// Returns a question if the order is unknown or is that of a time. The precondition checks reject such a table too,
/// but they run only once it is readable.
async fn ask_for_ordering(session: &mut Session, table: &Table, mapping: &Mapping) -> Result<Option<Question>> {
    let order = Order::choose(session, table, mapping, false, false).await?;
    let column = &order.columns[0];
    let is_creation_time = mapping.get(ColumnRole::OccurredAt).is_some_and(|time| time.name == column.name);
    if !order.is_unknown
        && !is_creation_time
        && !matches!(column.column_type, ColumnType::ZonedTimestamp | ColumnType::LocalTimestamp)
    {
        return Ok(None);
    }
    let code = if order.is_unknown { "unknown_order" } else { "timestamp_order_column" };
    let message = format!("no column of {table} gives a reliable order");
    let hint = format!(
        "Read the log with --capture cdc, or accept a best-effort order (by {order}), or {}",
        format_order_column_hint(session.dialect, table, mapping.get_id_column())
    );
    Ok(Some(Question::new(Impact::Misread, code, message, hint).with_guess("ordering", "best-effort")))
}
