//! Builds the conditions that find pending rows, and the statements that mark or delete them.

use std::fmt;

use outboxd_core::Error;

use super::mapping::Mapping;
use super::status_values::ResolvedStatusValues;
use super::timestamps::TimestampCodec;
use crate::catalog::{Column, Table};
use crate::sql::{ColumnType, Dialect, Session, Sql, sql};
use crate::{AfterPublish, Capture, ColumnRole, Config, Finding, Result, StatusValues};

/// The columns that record whether a row is pending, and what the relay does to a published row.
pub struct ProgressColumns {
    /// Whether a row is deleted once it is published.
    pub deletes_rows: bool,
    /// No row is ever changed or deleted.
    pub is_read_only: bool,
    /// The warning about rows whose status is neither pending nor published.
    pub warning: Option<Finding>,
    dialect: &'static Dialect,
    table: Sql,
    timestamp_codec: TimestampCodec,
    status: Option<(Column, ResolvedStatusValues)>,
    published_at: Option<Column>,
    attempts: Option<Column>,
    /// The creation time, if the database would change it on each update. Updates assign it to itself to prevent that.
    auto_updated_timestamp: Option<Column>,
    has_cursor: bool,
}

/// A change in the state of an event, which may be recorded in its row.
#[derive(Clone, Copy, PartialEq)]
pub enum Transition {
    /// A pending event was published.
    Published,
    /// A pending event was held.
    Held,
    /// A held event was rejected, which counts as an attempt.
    Rejected,
    /// A held event was published.
    Released,
    /// A held event is pending again.
    Restored,
}

impl ProgressColumns {
    /// Takes the progress columns from `mapping`. Fails if the table does not support the setting `after_publish`.
    pub async fn choose(
        session: &mut Session,
        table: &Table,
        mapping: &Mapping,
        timestamp_codec: &TimestampCodec,
        config: &Config,
        has_cursor: bool,
    ) -> Result<Self> {
        let get_progress_column = |role| mapping.get(role).filter(|_| !has_cursor);
        let status = get_progress_column(ColumnRole::Status);
        let published_at = get_progress_column(ColumnRole::PublishedAt).filter(|column| column.is_nullable);
        let reject_setting = |code, reason, hint| {
            Err(Error::invalid_config("after_publish", format!("{table} {reason}"), hint).with_code(code))
        };
        let has_marker = status.or(published_at).is_some();
        let is_cdc = config.capture == Some(Capture::Cdc);
        match (config.after_publish, has_marker, has_cursor || is_cdc) {
            (Some(AfterPublish::Mark), false, _) => {
                return reject_setting("no_marker_column", "has no column to mark", "Use keep or delete");
            }
            (Some(AfterPublish::Keep), _, false) => {
                return reject_setting(
                    "progress_only_in_rows",
                    "records progress only in its rows, so they have to change",
                    "Use mark or delete, or --capture cdc",
                );
            }
            // `Mapping::resolve` has rejected a table that has no way to record progress.
            _ => {}
        }
        let status = status.cloned().zip(mapping.status_values.clone());
        let warning = status.as_ref().filter(|(_, status_values)| !status_values.other_values.is_empty()).map(
            |(column, status_values)| {
                let message = format!(
                    "rows of {table} whose {} is {} are not pending",
                    column.name,
                    status_values.other_values.join(" or ")
                );
                let hint = format!(
                    "To publish one that `outboxd held list` does not show, set it to {}",
                    status_values.pending
                );
                Finding::new_warning("unknown_status", message, hint)
            },
        );
        Ok(Self {
            deletes_rows: config.after_publish == Some(AfterPublish::Delete),
            is_read_only: config.after_publish.map_or(!has_marker, |after| after == AfterPublish::Keep),
            warning,
            dialect: session.dialect,
            table: table.sql.clone(),
            timestamp_codec: timestamp_codec.clone(),
            status,
            published_at: published_at.cloned(),
            attempts: get_progress_column(ColumnRole::Attempts).cloned(),
            auto_updated_timestamp: mapping.get(ColumnRole::OccurredAt).filter(|time| time.is_auto_updated).cloned(),
            has_cursor,
        })
    }

    /// Returns the column that says whether a row is pending. With no such column and no cursor, every row is pending.
    pub fn get_marker_column(&self) -> Option<&Column> {
        self.status.as_ref().map(|(column, _)| column).or(self.published_at.as_ref())
    }

    /// Returns conditions that together match the pending rows. An index can serve each in order, but not their
    /// disjunction.
    pub fn build_pending_conditions(&self) -> Vec<Sql> {
        let Some(marker) = self.get_marker_column() else { return vec!["TRUE".into()] };
        let build_value_condition = |(_, status_values): &(Column, ResolvedStatusValues)| {
            sql!("{status} = {value}", status = &marker.sql, value = &status_values.pending)
        };
        let null_condition = marker.is_nullable.then(|| sql!("{marker} IS NULL", marker = &marker.sql));
        self.status.iter().map(build_value_condition).chain(null_condition).collect()
    }

    /// Returns the disjunction of [`Self::build_pending_conditions`].
    pub fn build_pending_condition(&self) -> Sql {
        sql!("({any})", any = Sql::join(self.build_pending_conditions(), " OR "))
    }

    /// Returns a condition that [`Self::build_pending_condition`] equals `expected`. No index can serve it, so the
    /// query planner keeps using the primary key.
    pub fn build_unindexed_pending_condition(&self, expected: bool) -> Sql {
        sql!(
            "CASE WHEN {pending} THEN 1 ELSE 0 END = {expected}",
            pending = self.build_pending_condition(),
            expected = i64::from(expected)
        )
    }

    /// Returns the condition for rows that are marked as published, which may include held rows. Any other non-pending
    /// status, such as an earlier poller's failure, does not prove that a row was published.
    pub fn build_published_condition(&self) -> Sql {
        match (&self.status, &self.published_at) {
            (Some((column, status_values)), _) => {
                sql!("{status} = {value}", status = &column.sql, value = &status_values.published)
            }
            (None, Some(time)) => sql!("{time} IS NOT NULL", time = &time.sql),
            (None, None) => "FALSE".into(),
        }
    }

    /// Whether the row of a held event stays in the outbox.
    pub fn keeps_held_rows(&self) -> bool {
        self.is_read_only || self.has_cursor || self.get_marker_column().is_some()
    }

    /// Whether `transition` updates or deletes rows.
    pub fn records_transition(&self, transition: Transition) -> bool {
        self.build_transition_statement(transition, "".into()).is_some()
    }

    /// Returns the statement that records `transition` in the rows that match the condition `rows`, or `None` if the
    /// transition does not change rows.
    pub fn build_transition_statement(&self, transition: Transition, rows: Sql) -> Option<Sql> {
        use Transition::*;
        let was_pending = matches!(transition, Published | Held);
        // A row in an unexpected state was changed by another publisher, or is a new row with an old id.
        let state_condition = self.get_marker_column().map(|_| self.build_unindexed_pending_condition(was_pending));
        let rows = Sql::join([rows].into_iter().chain(state_condition), " AND ");
        let by_primary_key = sql!(self.dialect.table_with_primary_key_hint, table = &self.table);
        match transition {
            _ if self.is_read_only => None,
            _ if !self.keeps_held_rows() => was_pending.then(|| self.build_delete_statement(rows)),
            Published | Released if self.deletes_rows => Some(self.build_delete_statement(rows)),
            _ => {
                let mut assignments = self.build_assignments(transition);
                if assignments.is_empty() {
                    return None;
                }
                if let Some(time) = &self.auto_updated_timestamp {
                    assignments.push(build_assignment(time, time.sql.clone()));
                }
                let assignments = Sql::join(assignments, ", ");
                Some(sql!("UPDATE {by_primary_key} SET {assignments} WHERE {rows}", by_primary_key, assignments, rows))
            }
        }
    }

    /// Returns the statement that deletes the rows that match `rows`, a condition on the primary key.
    pub fn build_delete_statement(&self, rows: Sql) -> Sql {
        let table = &self.table;
        let by_primary_key = sql!(self.dialect.table_with_primary_key_hint, table);
        sql!("{delete} WHERE {rows}", delete = sql!(self.dialect.delete_prefix, table, by_primary_key), rows)
    }

    /// Returns the status column and the value that makes a new row pending.
    pub fn get_pending_value(&self) -> Option<(&Column, Sql)> {
        self.status.as_ref().map(|(column, status_values)| (column, status_values.pending.clone()))
    }

    /// Returns the status values in use, which are stored for the next run.
    pub fn get_status_values(&self) -> Option<&StatusValues> {
        self.status.as_ref()?.1.text_values.as_ref()
    }

    /// Returns the column that counts rejected attempts, if there is one.
    pub fn get_attempts_column(&self) -> Option<&Column> {
        self.attempts.as_ref()
    }

    fn build_assignments(&self, transition: Transition) -> Vec<Sql> {
        let assign_status = |get_value: fn(&ResolvedStatusValues) -> &Sql| {
            self.status
                .as_ref()
                .map(|(column, status_values)| build_assignment(column, get_value(status_values).clone()))
        };
        let set_time =
            self.published_at.as_ref().map(|time| build_assignment(time, self.timestamp_codec.encode_now(time)));
        let clear_time = self.published_at.as_ref().map(|time| build_assignment(time, "NULL".into()));
        let assignments = match transition {
            Transition::Published | Transition::Released => [assign_status(|values| &values.published), set_time],
            // If the sent time is the only marker, setting it is the only way to make the row not pending.
            Transition::Held => [assign_status(|values| &values.held).or(set_time), None],
            Transition::Restored => [assign_status(|values| &values.pending), clear_time],
            Transition::Rejected => [self.attempts.as_ref().map(build_attempt_increment), None],
        };
        assignments.into_iter().flatten().collect()
    }
}

impl fmt::Display for ProgressColumns {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pending = self
            .get_marker_column()
            .map_or("every row".into(), |_| format!("a row with {}", self.build_pending_condition()));
        let status =
            self.status.iter().map(|(column, status_values)| format!("{} = {}", column.name, status_values.published));
        let marks: Vec<String> =
            status.chain(self.published_at.iter().map(|time| format!("the time in {}", time.name))).collect();
        match (self.deletes_rows, self.has_cursor) {
            (true, true) => formatter.write_str("a cursor; a row is deleted once published"),
            (true, false) => write!(formatter, "{pending} is pending, and is deleted once published"),
            (false, true) => formatter.write_str("a cursor; rows are never changed"),
            (false, false) if self.is_read_only => formatter.write_str("a position in the log; rows are never changed"),
            (false, false) => {
                write!(formatter, "{pending} is pending, and gets {} once published", marks.join(" and "))?;
                if let Some((_, status_values)) = &self.status
                    && status_values.text_values.is_some()
                {
                    write!(formatter, ", or {} while held", status_values.held)?;
                }
                Ok(())
            }
        }
    }
}

fn build_assignment(column: &Column, value: Sql) -> Sql {
    sql!("{column} = {value}", column = &column.sql, value)
}

/// Attempts are unbounded, so the count saturates at the maximum of the column's type.
fn build_attempt_increment(column: &Column) -> Sql {
    let byte_count = if let ColumnType::Integer(byte_count) = column.column_type { byte_count } else { 1 };
    let max_value = i64::MAX >> (64 - 8 * byte_count);
    let template = "CASE WHEN {count} >= {max_value} THEN {count} ELSE coalesce({count}, 0) + 1 END";
    build_assignment(column, sql!(template, count = &column.sql, max_value))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::outbox::test_fixtures::build_column;

    #[test]
    fn attempt_count_saturates_at_maximum_of_column_type() {
        for (byte_count, max_value) in [(1, 127), (2, 32_767), (8, i64::MAX)] {
            assert_eq!(
                build_attempt_increment(&build_column("n", ColumnType::Integer(byte_count))).to_string(),
                format!("n = CASE WHEN n >= {max_value} THEN n ELSE coalesce(n, 0) + 1 END")
            );
        }
    }
}
