//! Converts rows to events, and events back to column values.

mod cells;
mod keys;
mod log_fields;
mod payload;
mod search;
mod size_limit;

use std::ops::ControlFlow;

use cells::{PADDED_UUID_BYTES, bind_text, decode_uuid, format_uuid};
pub use cells::{build_read_expression, decode_text, get_leading_cells};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use outboxd_core::{Error, Event, RowId};
use payload::PayloadStorage;
use size_limit::SizeGuard;
pub use size_limit::apply_size_limit;

use super::mapping::Mapping;
use super::timestamps::{self, TimestampCodec};
use crate::catalog::{Column, Table};
use crate::sql::{Cell, ColumnType, Dialect, Session, Sql, Value, sql};
use crate::{ColumnRole, Config, Result, TextPayload};

/// Builds the queries that read an outbox's rows, and decodes the rows as events.
pub struct RowDecoder {
    /// The column for each role.
    pub mapping: Mapping,
    /// The SQL dialect of the database.
    pub dialect: &'static Dialect,
    table: Table,
    timestamp_codec: TimestampCodec,
    /// One expression for each entry of [`Self::iter_field_columns`].
    select_list: Sql,
    /// Like `select_list`, with no size limit.
    unlimited_select_list: Sql,
    /// The last expression of `select_list`: the size of the values that the others omit.
    omitted_bytes: Sql,
    /// The value of `max_event_size`.
    max_event_bytes: usize,
    is_binary: BinaryFields,
    payload_storage: PayloadStorage,
}

/// For each field that is decoded as text, whether its column is binary, so that a value of 16 bytes is a UUID.
struct BinaryFields {
    primary_key: bool,
    event_id: bool,
    aggregate_type: bool,
    aggregate_id: bool,
    event_type: bool,
    headers: bool,
    destination: bool,
}

/// The events of one query, unless they exceed the byte limit.
pub type FetchResult = std::result::Result<Vec<Event>, BatchOverflow>;

/// The fetched rows exceeded `max_bytes`.
pub struct BatchOverflow {
    /// The number of events before the one that exceeded the limit.
    pub fitting_event_count: usize,
}

impl RowDecoder {
    /// Builds the select lists for `mapping`. Fails if the payload column does not support the setting `text_payload`.
    pub fn new(
        dialect: &'static Dialect,
        table: &Table,
        mapping: Mapping,
        timestamp_codec: TimestampCodec,
        config: &Config,
        has_standard_columns: bool,
    ) -> Result<Self> {
        let payload_type = mapping.get(ColumnRole::Payload).map(|column| column.column_type);
        let payload_storage = match (&dialect.large_objects, payload_type, config.text_payload) {
            (Some(objects), Some(ColumnType::LargeObject), _) => PayloadStorage::LargeObject(objects),
            (Some(objects), Some(ColumnType::Text), Some(TextPayload::LargeObject)) => {
                PayloadStorage::LargeObjectOrText(objects)
            }
            (Some(objects), Some(ColumnType::Text), None) if !has_standard_columns => {
                PayloadStorage::Ambiguous(objects)
            }
            (_, _, Some(TextPayload::LargeObject)) => return Err(build_payload_not_text_error(table)),
            _ => PayloadStorage::Inline,
        };
        let max_event_bytes = config.get_max_event_bytes();
        let mut limited_fields = Vec::new();
        let mut unlimited_fields = Vec::new();
        let mut guards = Vec::new();
        for role in EVENT_FIELDS {
            let select_field =
                |max_object_bytes| match (role, mapping.get(ColumnRole::Payload)) {
                    (ColumnRole::Payload | ColumnRole::PayloadBytes, Some(column))
                        if let Some([content, object_id]) =
                            payload_storage.build_expressions(column, max_object_bytes) =>
                    {
                        if role == ColumnRole::Payload { content } else { object_id }
                    }
                    _ => mapping.get(role).map_or("NULL".into(), |column| build_read_expression(dialect, role, column)),
                };
            let is_guarded = |column: &&Column| match role {
                ColumnRole::Payload => true,
                ColumnRole::PayloadBytes => {
                    matches!(payload_storage, PayloadStorage::Inline | PayloadStorage::Ambiguous(_))
                }
                // The server cannot copy binary headers to the text column of `outboxd_held`.
                ColumnRole::Headers => column.column_type != ColumnType::Binary,
                _ => false,
            };
            let guarded_column = mapping.get(role).filter(is_guarded);
            let guard = guarded_column.and_then(|column| SizeGuard::for_column(dialect, column, max_event_bytes));
            // One byte more than the limit shows that a large object exceeds it.
            let value = select_field(Some(max_event_bytes + 1));
            limited_fields.push(match &guard {
                Some(guard) => guard.select_value(value),
                None => value,
            });
            unlimited_fields.push(select_field(None));
            guards.extend(guard);
        }
        let omitted_bytes = SizeGuard::select_omitted_bytes(&guards);
        let extras: Vec<Sql> = mapping
            .extra_columns
            .iter()
            .map(|column| build_read_expression(dialect, ColumnRole::Type, column))
            .collect();
        let select_list = Sql::join(limited_fields.iter().chain(&extras).chain([&omitted_bytes]), ", ");
        let unlimited_select_list = Sql::join(unlimited_fields.into_iter().chain(extras).chain(["NULL".into()]), ", ");
        let is_binary = |role| {
            mapping.get(role).is_some_and(|column| matches!(column.column_type, ColumnType::Uuid | ColumnType::Binary))
        };
        let is_binary = BinaryFields {
            primary_key: is_binary(ColumnRole::Id),
            event_id: is_binary(ColumnRole::EventId),
            aggregate_type: is_binary(ColumnRole::AggregateType),
            aggregate_id: is_binary(ColumnRole::AggregateId),
            event_type: is_binary(ColumnRole::Type),
            headers: is_binary(ColumnRole::Headers),
            destination: is_binary(ColumnRole::Destination),
        };
        let table = table.clone();
        Ok(Self {
            mapping,
            dialect,
            table,
            timestamp_codec,
            select_list,
            unlimited_select_list,
            omitted_bytes,
            max_event_bytes,
            is_binary,
            payload_storage,
        })
    }

    /// Returns the select list that [`Self::fetch_events`] expects.
    pub fn get_select_list(&self) -> Sql {
        self.select_list.clone()
    }

    /// Like [`Self::get_select_list`] with no size limit, for values that come from the log and so cannot be left in
    /// the table.
    pub fn get_unlimited_select_list(&self) -> Sql {
        self.unlimited_select_list.clone()
    }

    /// Returns the expression for the creation time, or NULL if the table has none.
    pub fn build_time_expression(&self) -> Sql {
        self.mapping
            .get(ColumnRole::OccurredAt)
            .map_or("NULL".into(), |time| build_read_expression(self.dialect, ColumnRole::OccurredAt, time))
    }

    /// Decodes a value of [`Self::build_time_expression`].
    pub fn decode_timestamp(&self, cell: Cell<'_>) -> Option<Timestamp> {
        outboxd_core::convert_to_timestamp(timestamps::decode_micros(cell)?, self.get_time_zone())
    }

    /// Returns the creation time of `event`, interpreted in the time zone of its column.
    pub fn get_creation_time(&self, event: &Event) -> Option<Timestamp> {
        outboxd_core::convert_to_timestamp(event.occurred_at?, self.get_time_zone())
    }

    /// Returns an expression for the time column `column`, and a function that decodes its values.
    pub fn build_timestamp_reader(
        &self,
        column: &Column,
    ) -> (Sql, impl Fn(Cell<'_>) -> Option<Timestamp> + Send + Sync + use<>) {
        let zone = self.timestamp_codec.get_time_zone(column).cloned();
        let decode =
            move |cell: Cell<'_>| outboxd_core::convert_to_timestamp(timestamps::decode_micros(cell)?, zone.as_ref());
        (build_read_expression(self.dialect, ColumnRole::OccurredAt, column), decode)
    }

    /// Returns the zone of the creation time, if its column type has none and the zone is not UTC.
    pub fn get_time_zone(&self) -> Option<&TimeZone> {
        self.timestamp_codec.get_time_zone(self.mapping.get(ColumnRole::OccurredAt)?)
    }

    /// Returns the zone in which `column` is read, if it comes from the URL and not from `time_zone`.
    pub fn get_zone_from_url(&self, column: &Column) -> Option<&TimeZone> {
        self.timestamp_codec.get_time_zone(column).filter(|_| !self.timestamp_codec.is_zone_explicit)
    }

    /// Returns the query for those of `ids` that meet `condition`, with `extra` appended to the select list.
    pub fn build_fetch_query(&self, ids: &[RowId], extra: &Sql, condition: &Sql) -> Sql {
        let template = "SELECT {columns}, {extra} FROM {table} WHERE {ids} AND {condition}";
        sql!(
            template,
            columns = &self.select_list,
            extra,
            table = &self.table.sql,
            ids = self.build_id_list_condition(ids, true),
            condition
        )
    }

    /// Runs `query`, whose columns start with [`Self::get_select_list`]. Any later columns are passed to
    /// `visit_extra_cells`, even for a row with no event.
    pub async fn fetch_events(
        &self,
        session: &mut Session,
        query: &Sql,
        max_bytes: usize,
        visit_extra_cells: &mut (dyn FnMut(&[Cell<'_>]) + Send),
    ) -> Result<FetchResult> {
        let mut events = Vec::new();
        let mut total_bytes = 0;
        let mut decode_error = None;
        let mut visit_row = |row: &[Cell<'_>]| {
            let (cells, extra) = row.split_at(EVENT_FIELDS.len() + self.mapping.extra_columns.len() + 1);
            visit_extra_cells(extra);
            if let [primary_key, ..] = cells
                && !matches!(primary_key, Cell::Null)
            {
                match self.decode_event(cells) {
                    Ok(event) => {
                        total_bytes += event.size();
                        events.push(event);
                    }
                    Err(error) => {
                        decode_error = Some(error);
                        return ControlFlow::Break(());
                    }
                }
            }
            if total_bytes > max_bytes && events.len() > 1 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        session.scan(query, &mut visit_row).await?;
        if let Some(error) = decode_error {
            return Err(error);
        }
        if total_bytes > max_bytes && events.len() > 1 {
            return Ok(Err(BatchOverflow { fitting_event_count: events.len() - 1 }));
        }
        self.require_no_large_object_ids(session, &events).await?;
        Ok(Ok(events))
    }

    /// Returns each mapped column, with the value that it had in the row of `event`.
    pub fn encode_column_values(&self, event: &Event) -> Vec<(&Column, Sql)> {
        let encode_text =
            |column: &Column, text: Option<&str>| text.map_or("NULL".into(), |text| bind_text(column, text));
        let payload = event.payload.clone().unwrap_or_default();
        let is_valid_text = std::str::from_utf8(&payload).is_ok() && !payload.contains(&0);
        let has_column = |role: ColumnRole| self.mapping.get(role).is_some();
        let encode_value = |role, column: &Column| match role {
            ColumnRole::Id => self.bind_id(&event.row),
            ColumnRole::EventId => encode_text(column, Some(&event.id)),
            ColumnRole::AggregateType => encode_text(column, event.aggregate_type.as_deref()),
            ColumnRole::AggregateId => encode_text(column, event.aggregate_id.as_deref()),
            ColumnRole::Type => encode_text(column, event.event_type.as_deref()),
            ColumnRole::Destination => encode_text(column, event.destination.as_deref()),
            ColumnRole::Headers => Sql::bind_optional_text(event.headers.as_ref()),
            ColumnRole::OccurredAt
                if !self.timestamp_codec.has_time_type(column)
                    && let Some((_, original_text)) = event.extras.iter().find(|(name, _)| column.name == name) =>
            {
                // An SQLite column with no type would keep a number's digits as text.
                let number = original_text.as_ref().and_then(|digits| digits.parse::<i64>().ok());
                event.occurred_at.and(number).map_or_else(|| encode_text(column, original_text.as_deref()), Sql::from)
            }
            ColumnRole::OccurredAt => {
                event.occurred_at.map_or("NULL".into(), |micros| self.timestamp_codec.encode_micros(column, micros))
            }
            _ if event.payload.is_none() => "NULL".into(),
            ColumnRole::Payload => match self.payload_storage {
                PayloadStorage::LargeObject(objects) | PayloadStorage::LargeObjectOrText(objects) => {
                    sql!(objects.create, bytes = Value::Bytes(payload.clone()))
                }
                _ if column.column_type == ColumnType::Binary => Value::Bytes(payload.clone()).into(),
                _ if !is_valid_text && has_column(ColumnRole::PayloadBytes) => Value::Null.into(),
                _ => self.bind_text_payload(column, &payload),
            },
            _ if is_valid_text && has_column(ColumnRole::Payload) => Value::Null.into(),
            _ => Value::Bytes(payload.clone()).into(),
        };
        let field_values = EVENT_FIELDS
            .into_iter()
            .filter_map(|role| self.mapping.get(role).map(|column| (column, encode_value(role, column))));
        let extras =
            self.mapping.extra_columns.iter().zip(&event.extras).filter(|(column, (name, _))| column.name == name);
        let mut values: Vec<_> = field_values
            .chain(extras.map(|(column, (_, value))| (column, encode_text(column, value.as_deref()))))
            .collect();
        // One column can have several roles, or also be an extra column.
        values.sort_by_key(|(column, _)| &column.name);
        values.dedup_by_key(|(column, _)| &column.name);
        values
    }

    /// Binds `payload` for the non-binary `column`. A payload that is not UTF-8 is in the database's encoding.
    fn bind_text_payload(&self, column: &Column, payload: &[u8]) -> Sql {
        // In a non-Unicode database, the PostgreSQL driver binds U+FFFD as `?`. Only unconverted text has it there.
        let may_replace_characters = column.column_type == ColumnType::Text
            && matches!(self.dialect.client_dialect, outboxd_client::Dialect::Postgres);
        match std::str::from_utf8(payload) {
            Ok(text) if !(may_replace_characters && text.contains(char::REPLACEMENT_CHARACTER)) => Sql::bind_text(text),
            _ => sql!(self.dialect.text_from_bytes, bytes = Value::Bytes(payload.to_vec())),
        }
    }

    /// Decodes one cell for each entry of [`Self::iter_field_columns`], as [`Self::get_select_list`] selects them.
    pub fn decode_event(&self, cells: &[Cell<'_>]) -> Result<Event> {
        let (cells, extra_cells): (&[_; EVENT_FIELDS.len()], _) =
            cells.split_first_chunk().expect("each field has a cell");
        // For a large object, `second_payload` is its OID. Otherwise it is the column for `PayloadBytes`.
        let [
            primary_key,
            event_id,
            aggregate_type,
            aggregate_id,
            event_type,
            headers,
            destination,
            occurred_at,
            payload,
            second_payload,
        ] = *cells;
        let row = self.decode_row_id(primary_key)?;
        let mut decode_error = None;
        let mut decode_field = |role: ColumnRole, cell: Cell<'_>, is_binary: bool| {
            decode_text(cell, is_binary).unwrap_or_else(|lossy| {
                decode_error = Some(format!("its {} is not UTF-8 text", role.as_str()));
                Some(lossy)
            })
        };
        let is_binary = &self.is_binary;
        let id = decode_field(ColumnRole::EventId, event_id, is_binary.event_id);
        let aggregate_type = decode_field(ColumnRole::AggregateType, aggregate_type, is_binary.aggregate_type);
        let aggregate_id = decode_field(ColumnRole::AggregateId, aggregate_id, is_binary.aggregate_id);
        let event_type = decode_field(ColumnRole::Type, event_type, is_binary.event_type);
        let headers = decode_field(ColumnRole::Headers, headers, is_binary.headers);
        let destination = decode_field(ColumnRole::Destination, destination, is_binary.destination).map(Into::into);
        // The cell is NULL or absent where no size limit was applied.
        let mut omitted_bytes =
            extra_cells.get(self.mapping.extra_columns.len()).and_then(|cell| cell.to_int()).map(|size| size as usize);
        let payload = match (&self.payload_storage, payload, second_payload) {
            (PayloadStorage::LargeObject(_) | PayloadStorage::LargeObjectOrText(_), Cell::Bytes(prefix), _)
                if prefix.len() > self.max_event_bytes
                    && let Some(omitted_bytes) = &mut omitted_bytes =>
            {
                *omitted_bytes += prefix.len();
                None
            }
            (PayloadStorage::LargeObject(_) | PayloadStorage::LargeObjectOrText(_), Cell::Null, Cell::Int(number)) => {
                decode_error = Some(format!("its payload is large object {number}, which does not exist"));
                None
            }
            (_, payload, second_payload) => payload.to_bytes().or_else(|| second_payload.to_bytes()),
        };
        let decode_extra = |(column, cell): (&Column, &Cell<'_>)| {
            let value = decode_text(*cell, matches!(column.column_type, ColumnType::Uuid | ColumnType::Binary))
                .unwrap_or_else(|lossy| {
                    decode_error = Some(format!("its {} is not UTF-8 text", column.name));
                    Some(lossy)
                });
            (column.name.as_str().into(), value)
        };
        let extras = self.mapping.extra_columns.iter().zip(extra_cells).map(decode_extra).collect();
        let format_primary_key = || match &row {
            RowId::Text(digits)
                if is_binary.primary_key
                    && digits.len() == 2 * PADDED_UUID_BYTES
                    && let Ok(bytes) = hex::decode(digits)
                    && let Some(uuid) = decode_uuid(&bytes) =>
            {
                format_uuid(uuid)
            }
            _ => row.to_text(),
        };
        Ok(Event {
            id: id.unwrap_or_else(format_primary_key),
            row,
            aggregate_type,
            aggregate_id,
            event_type,
            destination,
            occurred_at: timestamps::decode_micros(occurred_at),
            headers: headers.map(Into::into),
            payload,
            omitted_bytes: omitted_bytes.unwrap_or(0),
            extras,
            decode_error,
        })
    }
}

/// Returns the error for a `text_payload` that names large objects, although the payload of `table` is not text.
pub fn build_payload_not_text_error(table: &Table) -> Error {
    let message = format!("the payload of {table} is not text that could name a large object");
    Error::invalid_config("text_payload", message, "Remove the setting text_payload").with_code("payload_not_text")
}

/// The roles of the columns that make up an event, in the order of the select list.
pub const EVENT_FIELDS: [ColumnRole; 10] = [
    ColumnRole::Id,
    ColumnRole::EventId,
    ColumnRole::AggregateType,
    ColumnRole::AggregateId,
    ColumnRole::Type,
    ColumnRole::Headers,
    ColumnRole::Destination,
    ColumnRole::OccurredAt,
    ColumnRole::Payload,
    ColumnRole::PayloadBytes,
];
