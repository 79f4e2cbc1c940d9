//! Counts the rows whose status is not the pending, published or held value. No relay publishes them.
//!
//! An index that starts with the status column gives each distinct value in one lookup. Without one, the table is read
//! in chunks by descending id, and a scan that does not finish in one call resumes in the next.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use outboxd_core::RowId;
use serde::Serialize;

use crate::admin::get_leading_cells;
use crate::catalog::Column;
use crate::outbox::Outbox;
use crate::sql::{Cell, ColumnType, Dialect, Session, Sql, sql};
use crate::{Finding, Result};

/// Maximum distinct status values that are read.
const MAX_STATUS_VALUES: usize = 50;
/// Maximum rows that are counted for one value through an index.
const MAX_ROWS_PER_VALUE: usize = 100_000;
/// Rows per statement of a scan without an index.
const CHUNK_ROW_COUNT: usize = 50_000;
/// How long the first call may keep reading chunks. Later calls read the newest chunk and one more.
const INITIAL_SCAN_TIMEOUT: Duration = Duration::from_secs(1);

/// Row counts by status value.
type RowCounts = BTreeMap<String, u64>;

/// The rows whose status is not the pending, published or held value.
#[derive(Debug, Serialize)]
pub struct UnknownStatus {
    /// The status column's name.
    pub column: String,
    /// The number of rows with an unknown status.
    pub row_count: u64,
    /// The row count of each unknown value.
    pub values: RowCounts,
    /// If false, a limit ended the count, and `row_count` is a lower bound.
    pub is_complete: bool,
}

impl fmt::Display for UnknownStatus {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let qualifier = if self.is_complete { "" } else { "at least " };
        let subject = if self.row_count == 1 { "row is" } else { "rows are" };
        let values: Vec<String> = self.values.iter().map(|(value, count)| format!("{value:?} ({count})")).collect();
        write!(
            formatter,
            "{qualifier}{} {subject} neither pending nor published, and will not be published: {} is {}",
            self.row_count,
            self.column,
            Finding::format_truncated_list(&values)
        )
    }
}

/// The position of a scan without an index. A caller that samples repeatedly keeps it, and so covers any table.
#[derive(Clone, Default)]
pub struct UnknownStatusScan {
    has_started: bool,
    /// The current scan has read every row from this id up. `None` between scans.
    lowest_scanned_id: Option<RowId>,
    current_scan_counts: RowCounts,
    last_complete_scan_counts: Option<RowCounts>,
}

/// An outbox's status column, where it can have values that the relay does not use.
pub struct StatusColumn<'a> {
    outbox: &'a Outbox,
    column: &'a Column,
    pending_value: Sql,
    /// The condition for rows with an unknown status.
    unknown_condition: Sql,
}

impl<'a> StatusColumn<'a> {
    /// Returns `None` for a boolean flag, and where the relay does not select rows by their status.
    pub fn find(dialect: &Dialect, outbox: &'a Outbox) -> Option<Self> {
        let (column, pending_value) = outbox.progress.get_pending_value()?;
        if !outbox.records_progress_in_rows()
            || outbox.has_standard_columns
            || column.column_type == ColumnType::Boolean
        {
            return None;
        }
        let mut conditions = vec![
            sql!("{status} <> {pending}", status = &column.sql, pending = &pending_value),
            sql!("NOT ({published})", published = outbox.progress.build_published_condition()),
        ];
        // The row of a discarded event keeps the held value too.
        if let Some(status_values) = outbox.progress.get_status_values()
            && let Some(held) = &status_values.held
            && status_values.held != status_values.published
        {
            conditions.push(sql!("{status} <> {held}", status = column.as_text(dialect), held = Sql::bind_text(held)));
        }
        Some(Self { outbox, column, pending_value, unknown_condition: Sql::join(conditions, " AND ") })
    }

    /// The statement that makes every row with an unknown status pending.
    pub fn build_repair_statement(&self) -> Sql {
        sql!(
            "UPDATE {table} SET {status} = {pending} WHERE {is_unknown};",
            table = &self.outbox.table.sql,
            status = &self.column.sql,
            pending = &self.pending_value,
            is_unknown = &self.unknown_condition,
        )
    }

    /// The query that counts the rows with an unknown status in the whole table.
    pub fn build_count_query(&self) -> Sql {
        sql!(
            "SELECT {status}, count(*) FROM {table} WHERE {is_unknown} GROUP BY 1;",
            status = &self.column.sql,
            table = &self.outbox.table.sql,
            is_unknown = &self.unknown_condition,
        )
    }

    /// Counts the rows with an unknown status, at a cost that does not grow with the table.
    pub async fn count_unknown(&self, session: &mut Session, scan: &mut UnknownStatusScan) -> Result<UnknownStatus> {
        let (values, is_complete) = if self.has_index(session).await? {
            self.count_by_index(session).await?
        } else {
            self.count_by_scan(session, scan).await?
        };
        Ok(UnknownStatus {
            column: self.column.name.clone(),
            row_count: values.values().sum(),
            is_complete: is_complete && values.len() < MAX_STATUS_VALUES,
            values,
        })
    }

    /// Whether an index without a predicate starts with the status column.
    async fn has_index(&self, session: &mut Session) -> Result<bool> {
        let query = self.outbox.table.build_catalog_query(session.dialect.indexes_query);
        // The first column is NULL for an index on an expression.
        let indexes = session.fetch_all::<(Option<String>, Option<String>)>(&query).await?;
        Ok(indexes
            .iter()
            .any(|(first_column, predicate)| first_column.as_ref() == Some(&self.column.name) && predicate.is_none()))
    }

    /// Also returns whether the counts are exact.
    async fn count_by_index(&self, session: &mut Session) -> Result<(RowCounts, bool)> {
        let values = self.list_values(session).await?;
        let mut is_complete = values.len() < MAX_STATUS_VALUES;
        let mut counts = RowCounts::new();
        for (value, is_unknown) in values {
            if !is_unknown {
                continue;
            }
            let query = sql!(
                "SELECT count(*) FROM (SELECT 1 FROM {table} WHERE {status} = {value} LIMIT {limit}) AS sample",
                table = &self.outbox.table.sql,
                status = &self.column.sql,
                value = Sql::bind_text(&value),
                limit = MAX_ROWS_PER_VALUE,
            );
            let count = session.fetch_one::<i64>(&query).await?.cast_unsigned();
            is_complete &= count < MAX_ROWS_PER_VALUE as u64;
            if count > 0 {
                counts.insert(value, count);
            }
        }
        Ok((counts, is_complete))
    }

    /// Returns each distinct value in the table, and whether it is unknown.
    async fn list_values(&self, session: &mut Session) -> Result<Vec<(String, bool)>> {
        let status = &self.column.sql;
        let mut values = Vec::new();
        if let Some(labels) = (session.dialect.parse_enum_labels)(&self.column.declared_type) {
            for label in labels.into_iter().take(MAX_STATUS_VALUES) {
                let condition = sql!("{status} = {label}", status, label = Sql::bind_text(label));
                values.extend(self.find_first_value(session, condition).await?);
            }
            return Ok(values);
        }
        let mut condition = sql!("{status} IS NOT NULL", status);
        while values.len() < MAX_STATUS_VALUES {
            let Some((value, is_unknown)) = self.find_first_value(session, condition).await? else { break };
            condition = sql!("{status} > {value}", status, value = Sql::bind_text(&value));
            values.push((value, is_unknown));
        }
        Ok(values)
    }

    /// Returns the lowest value that satisfies `condition`, and whether it is unknown.
    async fn find_first_value(&self, session: &mut Session, condition: Sql) -> Result<Option<(String, bool)>> {
        let query = sql!(
            "SELECT {text}, CASE WHEN {is_unknown} THEN 1 ELSE 0 END FROM {table} AS o \
             WHERE {condition} ORDER BY o.{status} LIMIT 1",
            text = self.column.as_text(session.dialect),
            is_unknown = &self.unknown_condition,
            table = &self.outbox.table.sql,
            condition,
            status = &self.column.sql,
        );
        // The text is NULL if the server cannot convert the value.
        let row = session.fetch_optional::<(Option<String>, bool)>(&query).await?;
        Ok(row.map(|(value, is_unknown)| (value.unwrap_or_default(), is_unknown)))
    }

    /// Advances `scan`. Also returns whether it has covered the whole table at least once.
    async fn count_by_scan(&self, session: &mut Session, scan: &mut UnknownStatusScan) -> Result<(RowCounts, bool)> {
        let timeout = if scan.has_started { Duration::ZERO } else { INITIAL_SCAN_TIMEOUT };
        let deadline = Instant::now() + timeout;
        scan.has_started = true;

        // Always count the newest chunk, so that new rows are reported wherever the current scan is.
        let (mut counts, lowest_id) = self.count_chunk(session, None).await?;
        if scan.lowest_scanned_id.is_none() {
            scan.current_scan_counts = counts.clone();
            scan.lowest_scanned_id = lowest_id;
        }
        while let Some(below_id) = scan.lowest_scanned_id.take() {
            let (chunk_counts, lowest_id) = self.count_chunk(session, Some(&below_id)).await?;
            for (value, count) in chunk_counts {
                if scan.current_scan_counts.len() < MAX_STATUS_VALUES || scan.current_scan_counts.contains_key(&value) {
                    *scan.current_scan_counts.entry(value).or_default() += count;
                }
            }
            scan.lowest_scanned_id = lowest_id;
            if Instant::now() >= deadline {
                break;
            }
        }
        if scan.lowest_scanned_id.is_none() {
            scan.last_complete_scan_counts = Some(std::mem::take(&mut scan.current_scan_counts));
        }

        // The three sets of rows overlap, so their counts cannot be added.
        for (value, count) in scan.current_scan_counts.iter().chain(scan.last_complete_scan_counts.iter().flatten()) {
            let highest_count = counts.entry(value.clone()).or_default();
            *highest_count = (*highest_count).max(*count);
        }
        Ok((counts, scan.last_complete_scan_counts.is_some()))
    }

    /// Counts unknown statuses in the [`CHUNK_ROW_COUNT`] rows below `below_id`. Also returns their lowest id, unless
    /// the table ends there.
    async fn count_chunk(&self, session: &mut Session, below_id: Option<&RowId>) -> Result<(RowCounts, Option<RowId>)> {
        let row_decoder = &self.outbox.row_decoder;
        let table = &self.outbox.table.sql;
        let id = &row_decoder.mapping.get_id_column().sql;
        let upper_bound =
            below_id.map_or("TRUE".into(), |row| sql!("{id} < {value}", id, value = row_decoder.bind_id(row)));
        let boundary_query = sql!(
            "SELECT {id_expression} FROM {table} AS o WHERE {upper_bound} ORDER BY o.{id} DESC LIMIT 1 OFFSET {offset}",
            id_expression = row_decoder.build_id_expression(),
            table,
            upper_bound = &upper_bound,
            id,
            offset = CHUNK_ROW_COUNT - 1,
        );
        let decode_id =
            |cells: &[Cell<'_>]| get_leading_cells::<1>(cells).and_then(|[id]| row_decoder.decode_row_id(id));
        let lowest_id = session.fetch_with(&boundary_query, decode_id).await?.pop();
        let lower_bound = lowest_id
            .as_ref()
            .map_or("TRUE".into(), |row| sql!("{id} >= {value}", id, value = row_decoder.bind_id(row)));
        let count_query = sql!(
            "SELECT {text}, count(*) FROM {table} WHERE {lower_bound} AND {upper_bound} AND {is_unknown} \
             GROUP BY 1 LIMIT {limit}",
            text = self.column.as_text(session.dialect),
            table,
            lower_bound,
            upper_bound,
            is_unknown = &self.unknown_condition,
            limit = MAX_STATUS_VALUES,
        );
        // The text is NULL if the server cannot convert the value.
        let rows = session.fetch_all::<(Option<String>, i64)>(&count_query).await?;
        let counts = rows.into_iter().map(|(value, count)| (value.unwrap_or_default(), count.cast_unsigned()));
        Ok((counts.collect(), lowest_id))
    }
}
