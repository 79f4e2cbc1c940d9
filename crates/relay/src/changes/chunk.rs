//! Reads a table in chunks of up to a few thousand rows, in primary key order.

use std::ops::ControlFlow;
use std::time::Duration;

use foldhash::HashMap;
use outboxd_core::{Event, SmallString};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::envelope::RowJson;
use super::{ChangeMetadata, EnvelopeEncoder, TableChangeSource, TableSchema};
use crate::Result;
use crate::sql::{Cell, RowVisitor, Session, Sql, sql};

/// The values of a key's columns, each in hexadecimal.
pub type KeyValues = Vec<String>;

/// Consecutive rows of one table, read for the snapshot.
pub struct Chunk {
    encoder: EnvelopeEncoder,
    label: SmallString,
    /// Each row's key, and the row unless a change from the log has superseded it.
    rows: Vec<(RowJson, Option<RowJson>)>,
    /// Indexes into `rows`. Built at the first change of this table from the log.
    index_by_key: Option<HashMap<Vec<u8>, usize>>,
    /// The key of the last row, or `None` if the table has no more rows.
    pub last_key: Option<KeyValues>,
    /// The total size of the rows as JSON.
    pub size_bytes: usize,
}

/// A range of primary keys of one captured table.
pub struct KeyRange<'a> {
    /// The index into [`TableChangeSource::tables`].
    pub table_index: usize,
    /// The table's current columns and key.
    pub schema: &'a TableSchema,
    /// The exclusive lower bound.
    pub after: Option<&'a KeyValues>,
    /// The inclusive upper bound.
    pub until: Option<&'a KeyValues>,
}

impl Chunk {
    /// Reads the first rows of `range`. Stops at `limit` rows, or after the row that exceeds `max_bytes`.
    pub async fn read(
        session: &mut Session,
        changes: &TableChangeSource,
        range: &KeyRange<'_>,
        limit: usize,
        max_bytes: usize,
    ) -> Result<Self> {
        let TableSchema { columns, key_indexes } = range.schema;
        let driver = changes.driver;
        let captured = &changes.tables[range.table_index];
        let encoder = EnvelopeEncoder::new(
            changes,
            range.table_index,
            columns.iter().map(|column| (&*column.name, &*column.declared_type)),
            key_indexes.clone(),
            columns,
        );
        let values = columns.iter().enumerate().map(|(index, column)| {
            if encoder.is_column_used(index) { driver.select_logged_value(column) } else { "NULL".into() }
        });
        let select = Sql::join(
            values.chain(range.schema.get_key_columns().into_iter().map(|column| driver.select_sort_key(column))),
            ", ",
        );
        let mut chunk = Self {
            encoder,
            label: captured.label.as_str().into(),
            rows: Vec::new(),
            index_by_key: None,
            last_key: None,
            size_bytes: 0,
        };
        let mut visit_row = |cells: &[Cell<'_>]| {
            let (cells, sort_key_cells) = cells.split_at(columns.len());
            let image: smallvec::SmallVec<_, 16> = cells.iter().copied().map(Some).collect();
            let key = chunk.encoder.encode_key(&image);
            let row = chunk.encoder.encode_row(&image, true);
            chunk.size_bytes += row.json.len();
            chunk.rows.push((key, Some(row)));
            chunk.last_key =
                (chunk.rows.len() == limit || chunk.size_bytes > max_bytes).then(|| encode_key_values(sort_key_cells));
            if chunk.last_key.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        changes.scan(session, &range.build_query(changes, select, "", limit), &mut visit_row).await?;
        Ok(chunk)
    }

    /// Returns the number of rows that were read.
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Applies `event`, which is from the log and may be newer than the chunk. The chunk's row for that key is dropped,
    /// unless `event` lacks a value. That value is then unchanged, so the two are merged into the current row.
    pub fn apply_newer_change(&mut self, event: &Event) {
        #[derive(Deserialize)]
        struct Envelope<'a> {
            #[serde(borrow)]
            after: &'a RawValue,
        }
        if event.aggregate_type.as_ref() != Some(&self.label) {
            return;
        }
        let Some(key) = &event.aggregate_id else {
            // Only a truncation has no key, and it supersedes every row.
            for (_, row) in &mut self.rows {
                *row = None;
            }
            return;
        };
        let index_by_key = self
            .index_by_key
            .get_or_insert_with(|| self.rows.iter().map(|(key, _)| key.json.clone()).zip(0..).collect());
        let Some(index) = index_by_key.get(key.as_bytes()) else { return };
        let row = &mut self.rows[*index].1;
        let merge_with_change = |snapshot_row: RowJson| {
            let Envelope { after } = serde_json::from_slice(event.payload.as_ref()?).ok()?;
            Some(RowJson {
                json: self.encoder.fill_unavailable_values(after.get(), &snapshot_row.json)?,
                // The placeholder for an invalid value does not mean that the value is unchanged.
                has_decode_error: snapshot_row.has_decode_error || event.decode_error.is_some(),
            })
        };
        *row = row.take().and_then(merge_with_change);
    }

    /// Converts the rows to events. Each id is derived from `started_at_micros` and the row, so a row that is read
    /// again unchanged gets the same id.
    pub fn into_events(self, started_at_micros: i64, source_fields: &str) -> impl Iterator<Item = Event> {
        let mut identity = Vec::new();
        self.rows.into_iter().filter_map(move |(key, row)| {
            let row = row?;
            identity.clear();
            identity.extend_from_slice(&started_at_micros.to_be_bytes());
            identity.extend_from_slice(&key.json);
            identity.extend_from_slice(&row.json);
            Some(self.encoder.build_event(
                "r",
                Some(&key),
                [None, Some(&row)],
                &ChangeMetadata { time_micros: started_at_micros, event_id_input: &identity, source_fields },
            ))
        })
    }
}

impl KeyRange<'_> {
    /// Reads the highest key in the range. Later keys come from the log, so writers cannot keep the snapshot from
    /// ending.
    pub async fn read_last_key(&self, session: &mut Session, changes: &TableChangeSource) -> Result<Option<KeyValues>> {
        let select = Sql::join(
            self.schema.get_key_columns().into_iter().map(|column| changes.driver.select_sort_key(column)),
            ", ",
        );
        let mut last_key = None;
        let mut visit_row = |cells: &[Cell<'_>]| {
            last_key = Some(encode_key_values(cells));
            ControlFlow::Continue(())
        };
        changes.scan(session, &self.build_query(changes, select, " DESC", 1), &mut visit_row).await?;
        Ok(last_key)
    }

    fn build_query(&self, changes: &TableChangeSource, select: Sql, direction: &'static str, limit: usize) -> Sql {
        let key_columns = self.schema.get_key_columns();
        let table = &changes.tables[self.table_index].table.sql;
        let build_after_condition = |values: &KeyValues| {
            let bounds = key_columns.iter().zip(values).map(|(column, value)| {
                changes.driver.build_key_expression(column, &hex::decode(value).unwrap_or_default())
            });
            changes.driver.build_after_key_condition(&key_columns, bounds.collect())
        };
        let until = self.until.map(|until| sql!("NOT {after}", after = build_after_condition(until)));
        let conditions =
            Sql::join(self.after.map(build_after_condition).into_iter().chain(until).chain(["TRUE".into()]), " AND ");
        let order = Sql::join(
            key_columns.iter().map(|column| sql!("o.{column}{direction}", column = &column.sql, direction)),
            ", ",
        );
        sql!(
            "SELECT {select} FROM {table} AS o WHERE {conditions} ORDER BY {order} LIMIT {limit}",
            select,
            table,
            conditions,
            order,
            limit
        )
    }
}

impl TableChangeSource {
    /// Runs `query` with the session settings that make the server format values as the log does.
    pub async fn scan(&self, session: &mut Session, query: &Sql, visit: RowVisitor<'_>) -> Result<()> {
        const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
        let Some(settings) = self.driver.get_session_settings() else { return session.scan(query, visit).await };
        session.begin(IDLE_TIMEOUT).await?;
        session.run_script(&settings).await?;
        session.scan(query, visit).await?;
        session.commit().await
    }
}

fn encode_key_values(cells: &[Cell<'_>]) -> KeyValues {
    cells.iter().map(|cell| hex::encode(cell.to_bytes().unwrap_or_default())).collect()
}
