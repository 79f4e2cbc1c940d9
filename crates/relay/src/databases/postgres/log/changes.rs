//! Decodes the logged changes of ordinary tables, whose values arrive in text format.

use std::ops::ControlFlow;

use outboxd_core::{Error, Event};

use super::pgoutput::{self, Attribute, Datum, Operation};
use super::row_buffer::BufferedRow;
use crate::Result;
use crate::changes::{Change, ChangeMetadata, EnvelopeEncoder, RowImage, TableChangeSource};
use crate::databases::bytes::{ByteReader, DecodeError};
use crate::sql::{Cell, Session, Sql, sql};

/// Decodes the changes of one table, with the columns that it had when those changes were logged.
pub struct ChangeDecoder {
    table_index: usize,
    column_names: Vec<String>,
    encoder: EnvelopeEncoder,
    /// Whether the table's replica identity includes all key columns.
    logs_old_key: bool,
}

impl ChangeDecoder {
    /// Creates a decoder for the captured table at `table_index`, from the `logged_columns` of a Relation message.
    /// `has_default_identity` is true for `REPLICA IDENTITY DEFAULT`, where the identity columns are the primary key.
    pub async fn new(
        session: &mut Session,
        changes: &TableChangeSource,
        table_index: usize,
        logged_columns: &[Attribute],
        has_default_identity: bool,
    ) -> Result<Self> {
        let current_schema = changes.read_table_schema(session, table_index).await?;
        let find_index = |name: &String| logged_columns.iter().position(|column| column.name == *name);
        let current_key_indexes: Option<Vec<usize>> =
            current_schema.get_key_columns().iter().map(|column| find_index(&column.name)).collect();
        let identity_indexes: Vec<usize> =
            (0..logged_columns.len()).filter(|index| logged_columns[*index].is_identity).collect();
        let matches_identity = |key_indexes: &Vec<usize>| {
            !has_default_identity
                || key_indexes.len() == identity_indexes.len()
                    && key_indexes.iter().all(|index| identity_indexes.contains(index))
        };
        let key_indexes = current_key_indexes
            .filter(matches_identity)
            .or((has_default_identity && !identity_indexes.is_empty()).then(|| identity_indexes.clone()));
        let build_unknown_key_error = || {
            let message = format!(
                "the log has rows of {} from before it had its present primary key",
                changes.tables[table_index].label
            );
            Error::needs_operator(
                "primary_key_changed",
                message,
                "Give the key's columns their old names until those rows are published",
            )
        };
        let types = read_declared_types(session, logged_columns).await?;
        let columns =
            logged_columns.iter().zip(&types).map(|(column, declared_type)| (&*column.name, &**declared_type));
        let key_indexes = key_indexes.ok_or_else(build_unknown_key_error)?;
        let logs_old_key = key_indexes.iter().all(|index| identity_indexes.contains(index));
        let encoder = EnvelopeEncoder::new(changes, table_index, columns, key_indexes, &current_schema.columns);
        Ok(Self {
            table_index,
            logs_old_key,
            column_names: logged_columns.iter().map(|column| column.name.clone()).collect(),
            encoder,
        })
    }

    /// Decodes `buffered_row`, and appends its events to `events`.
    pub async fn add_events(
        &self,
        session: &mut Session,
        changes: &TableChangeSource,
        buffered_row: &BufferedRow,
        events: &mut Vec<Event>,
    ) -> Result<()> {
        let mut before = None;
        let mut after = None;
        let input = &mut ByteReader(&buffered_row.tuple);
        let mut values = Vec::with_capacity(self.column_names.len());
        while !input.0.is_empty() {
            let tag = pgoutput::parse_tuple(input, &mut values)?;
            if values.len() != self.encoder.get_column_count() {
                return Err(DecodeError("a row does not have its table's columns").into());
            }
            // The tag is `N` for the new row, `O` for the old row, and `K` for the old key alone. In a `K` tuple, NULL
            // means that the value was not logged.
            let to_cell = |value| Datum::into_cell(value).filter(|cell| tag != b'K' || !matches!(cell, Cell::Null));
            let image = Some(values.iter().copied().map(to_cell).collect::<Vec<_>>());
            if tag == b'N' {
                after = image;
            } else {
                before = image;
            }
        }
        let lacks_key =
            |row: &Vec<Option<Cell<'_>>>| self.encoder.get_key_indexes().iter().any(|index| row[*index].is_none());
        if buffered_row.operation == Operation::Update && !self.logs_old_key || before.as_ref().is_some_and(lacks_key) {
            let label = &changes.tables[self.table_index].label;
            return Err(Error::needs_operator(
                "old_key_not_logged",
                format!(
                    "rows of {label} changed while its replica identity was not its primary key, so the log does not say which"
                ),
                "Restore the replica identity, and take a new snapshot with --drain --start-over --start beginning",
            ));
        }
        let fetched_values;
        if let (Some(before), Some(after)) = (&before, &mut after) {
            for (new, old) in after.iter_mut().zip(before) {
                *new = new.or(*old);
            }
            // If the key has changed, a consumer has no earlier event from which to take the unchanged values.
            if after.iter().any(Option::is_none)
                && self.encoder.encode_key(before).json != self.encoder.encode_key(after).json
            {
                fetched_values = self.fetch_missing_values(session, changes, after).await?;
                for (new, fetched) in after.iter_mut().zip(&fetched_values) {
                    *new = new.or(fetched.as_ref().map(FetchedValue::as_cell));
                }
            }
        }
        let change = match (buffered_row.operation, before.as_deref(), after.as_deref()) {
            (Operation::Insert, _, Some(after)) => Change::Insert(after),
            (Operation::Update, before, Some(after)) => Change::Update(before, after),
            (Operation::Delete, Some(before), _) => Change::Delete(before),
            (Operation::Truncate, ..) => Change::Truncate,
            _ => return Err(DecodeError("a change has no row").into()),
        };
        let BufferedRow { transaction, position, .. } = buffered_row;
        let source_fields = position.format_source_fields(transaction.xid);
        // The event id is derived from these values, which are the same each time the change is read.
        let change_identity =
            [position.lsn, position.row_count, transaction.committed_at.cast_unsigned()].map(u64::to_be_bytes);
        let metadata = ChangeMetadata {
            time_micros: transaction.committed_at,
            event_id_input: change_identity.as_flattened(),
            source_fields: &source_fields,
        };
        self.encoder.add_events(change, &metadata, events);
        Ok(())
    }

    /// Reads the current values of the columns that `row` lacks from the table.
    async fn fetch_missing_values(
        &self,
        session: &mut Session,
        changes: &TableChangeSource,
        row: &RowImage<'_>,
    ) -> Result<Vec<Option<FetchedValue>>> {
        let current_schema = changes.read_table_schema(session, self.table_index).await?;
        let mut fetched_values = Vec::new();
        let find_column =
            |index: usize| current_schema.columns.iter().find(|column| column.name == self.column_names[index]);
        let build_key_condition = |index: &usize| {
            let column = find_column(*index)?;
            let value = row[*index]?.to_bytes()?;
            Some(sql!(
                "{column} = {value}",
                column = &column.sql,
                value = changes.driver.build_key_expression(column, &value)
            ))
        };
        let Some(key_conditions) =
            self.encoder.get_key_indexes().iter().map(build_key_condition).collect::<Option<Vec<_>>>()
        else {
            return Ok(fetched_values);
        };
        let select_if_missing = |index: usize| {
            find_column(index)
                .filter(|_| row[index].is_none())
                .map_or("NULL".into(), |column| changes.driver.select_logged_value(column))
        };
        let values = Sql::join((0..row.len()).map(select_if_missing), ", ");
        let table = &changes.tables[self.table_index].table.sql;
        let mut capture_row = |cells: &[Cell<'_>]| {
            fetched_values = cells.iter().copied().map(FetchedValue::from_cell).collect();
            ControlFlow::Continue(())
        };
        let query =
            sql!("SELECT {values} FROM {table} WHERE {key}", values, table, key = Sql::join(key_conditions, " AND "));
        changes.scan(session, &query, &mut capture_row).await?;
        Ok(fetched_values)
    }
}

/// A value that was read from the table, because the log omits it.
struct FetchedValue {
    bytes: Vec<u8>,
    is_unconvertible: bool,
}

impl FetchedValue {
    fn from_cell(cell: Cell<'_>) -> Option<Self> {
        Some(Self { bytes: cell.to_bytes()?, is_unconvertible: matches!(cell, Cell::Unconvertible(_)) })
    }

    fn as_cell(&self) -> Cell<'_> {
        if self.is_unconvertible { Cell::Unconvertible(&self.bytes) } else { Cell::Bytes(&self.bytes) }
    }
}

impl<'a> Datum<'a> {
    fn into_cell(self) -> Option<Cell<'a>> {
        match self {
            Self::Null => Some(Cell::Null),
            Self::Text(bytes) | Self::Binary(bytes) => Some(Cell::Bytes(bytes)),
            Self::Unconvertible(bytes) => Some(Cell::Unconvertible(bytes)),
            Self::Unchanged => None,
        }
    }
}

/// Returns the declared type of each of `logged_columns`. A type that has since been dropped has an empty name.
async fn read_declared_types(session: &mut Session, logged_columns: &[Attribute]) -> Result<Vec<String>> {
    let template = "SELECT format_type(CASE typtype WHEN 'd' THEN typbasetype ELSE t.oid END, greatest(typtypmod, modifier::integer)) \
                    FROM (VALUES {types}) AS logged (ordinal, id, modifier) LEFT JOIN pg_type AS t ON t.oid = id::oid ORDER BY ordinal";
    let build_row = |(column, index): (&Attribute, usize)| {
        sql!(
            "({ordinal}, {id}, {modifier})",
            ordinal = index,
            id = i64::from(column.type_id),
            modifier = i64::from(column.type_modifier)
        )
    };
    let query = sql!(template, types = Sql::join(logged_columns.iter().zip(0..).map(build_row), ", "));
    let type_names = session.fetch_all::<Option<String>>(&query).await?;
    Ok(type_names.into_iter().map(Option::unwrap_or_default).collect())
}
