//! Decodes logged outbox rows into the same cells that a polling query would return.

use std::sync::Arc;

use foldhash::HashMap;
use outboxd_core::{Error, Event};
use tokio_postgres::types::Type;

use super::pgoutput::{Attribute, Datum};
use crate::catalog::Column;
use crate::databases::bytes::DecodeError;
use crate::databases::postgres::connection::decode_cell;
use crate::databases::postgres::encoding::is_text_type;
use crate::outbox::{EVENT_FIELDS, FetchResult, Outbox};
use crate::sql::{Cell, Cells, ColumnType, Session, Sql, Value, sql};
use crate::{ColumnRole, Result};

/// The outbox's columns at the time when a row was logged, mapped to the fields of an event.
pub struct Relation {
    outbox: Arc<Outbox>,
    /// For each of the outbox's fields, the logged column that contains it.
    fields: Vec<Option<LoggedField>>,
    column_count: usize,
    /// Whether any mapped column is missing from the log.
    pub is_partial: bool,
    decode_error: Option<String>,
    /// Whether any value can be converted to text only by the server.
    pub needs_server_conversion: bool,
}

impl Relation {
    /// Maps the `logged_columns` of a Relation message to the outbox's fields. Fails if the id column is missing.
    pub async fn new(session: &mut Session, outbox: &Arc<Outbox>, logged_columns: &[Attribute]) -> Result<Self> {
        let base_types = read_base_types(session, logged_columns).await?;
        let current_columns = outbox.table.read_columns(session).await?;
        let has_no_rename =
            logged_columns.iter().all(|attribute| current_columns.iter().any(|column| column.name == attribute.name));
        let mut fields = Vec::from_iter(outbox.row_decoder.iter_field_columns().map(|_| None));
        let mut is_partial = false;
        let mut decode_error = None;
        let roles = EVENT_FIELDS.into_iter().chain(std::iter::repeat(ColumnRole::Type));
        for ((role, column), field) in roles.zip(outbox.row_decoder.iter_field_columns()).zip(&mut fields) {
            let Some(column) = column else { continue };
            let index = logged_columns.iter().position(|attribute| attribute.name == column.name);
            *field = index.and_then(|index| {
                let type_id = *base_types.get(&logged_columns[index].type_id)?;
                Some(LoggedField {
                    index,
                    type_id,
                    binary_type: Type::from_oid(type_id)
                        .filter(|binary_type| can_decode_locally(binary_type, role, column)),
                })
            });
            if field.is_none() {
                is_partial = true;
                decode_error = decode_error.or(column.describe_unlogged_value(index.is_none() && has_no_rename));
            }
        }
        if fields[0].is_none() {
            let message = format!(
                "the log has no column {} for rows of {}",
                outbox.row_decoder.mapping.get_id_column().name,
                outbox.table
            );
            return Err(Error::needs_operator(
                "id_column_not_logged",
                message,
                "Give the id its old name until those rows are published",
            ));
        }
        let needs_server_conversion = outbox.row_decoder.has_large_object_payload()
            || fields.iter().flatten().any(|field| field.binary_type.is_none());
        Ok(Self {
            outbox: outbox.clone(),
            fields,
            column_count: logged_columns.len(),
            is_partial,
            decode_error,
            needs_server_conversion,
        })
    }

    /// Whether the logged column at `index` is mapped, and its binary form is text.
    pub fn is_text_column(&self, index: usize) -> bool {
        let is_text =
            |field: &LoggedField| Type::from_oid(field.type_id).is_some_and(|logged_type| is_text_type(&logged_type));
        self.fields.iter().flatten().any(|field| field.index == index && is_text(field))
    }

    /// Decodes `values` locally. Call it only if `needs_server_conversion` is false.
    pub fn decode_event(&self, values: &[Datum<'_>]) -> Result<Event> {
        self.require_all_columns(values)?;
        let to_cell = |field: &Option<LoggedField>| match field {
            Some(LoggedField { index, binary_type: Some(binary_type), .. }) => match values[*index] {
                Datum::Binary(bytes) => decode_cell(binary_type, trim_binary_value(binary_type, bytes)),
                Datum::Unconvertible(bytes) => Cell::Unconvertible(trim_binary_value(binary_type, bytes)),
                Datum::Null | Datum::Text(_) | Datum::Unchanged => Cell::Null,
            },
            _ => Cell::Null,
        };
        let mut event =
            self.outbox.row_decoder.decode_event(&self.fields.iter().map(to_cell).collect::<Cells<'_>>())?;
        self.attach_decode_error(&mut event);
        Ok(event)
    }

    /// Decodes `rows` by making the server evaluate the polling query's select list over them.
    pub async fn decode_events_on_server(
        &self,
        session: &mut Session,
        rows: &[Vec<Datum<'_>>],
        max_bytes: usize,
    ) -> Result<FetchResult> {
        for values in rows {
            self.require_all_columns(values)?;
        }
        let outbox = &*self.outbox;
        let mut columns: Vec<(&Column, &Option<LoggedField>)> = outbox
            .row_decoder
            .iter_field_columns()
            .zip(&self.fields)
            .filter_map(|(column, field)| Some((column?, field)))
            .collect();
        columns.sort_by_key(|(column, _)| &column.name);
        columns.dedup_by_key(|(column, _)| &column.name);
        let build_row = |(values, row_index): (&Vec<Datum<'_>>, usize)| {
            let values = columns.iter().map(|(column, field)| bind_value(outbox, column, field, values));
            sql!("({row_index}, {values})", row_index, values = Sql::join(values, ", "))
        };
        let query = sql!(
            "SELECT {select} FROM (VALUES {rows}) AS logged (outboxd_place, {names}) ORDER BY outboxd_place",
            select = outbox.row_decoder.get_unlimited_select_list(),
            rows = Sql::join(rows.iter().zip(0..).map(build_row), ", "),
            names = Sql::join(columns.iter().map(|(column, _)| &column.sql), ", "),
        );
        let mut fetch_result = outbox.row_decoder.fetch_events(session, &query, max_bytes, &mut |_| ()).await?;
        if let Ok(events) = &mut fetch_result {
            for event in events {
                self.attach_decode_error(event);
            }
        }
        Ok(fetch_result)
    }

    fn attach_decode_error(&self, event: &mut Event) {
        if self.decode_error.is_some() {
            event.decode_error.clone_from(&self.decode_error);
        }
    }

    fn require_all_columns(&self, values: &[Datum<'_>]) -> Result<()> {
        if values.len() == self.column_count && !values.iter().any(|value| matches!(value, Datum::Unchanged)) {
            Ok(())
        } else {
            Err(DecodeError("a row does not have its table's columns").into())
        }
    }
}

struct LoggedField {
    index: usize,
    type_id: u32,
    /// Present if the binary value can be decoded locally.
    binary_type: Option<Type>,
}

/// Removes the bytes of a binary value of `value_type` that a cast to text omits.
fn trim_binary_value<'a>(value_type: &Type, bytes: &'a [u8]) -> &'a [u8] {
    match *value_type {
        // The first byte is the format's version.
        Type::JSONB => bytes.get(1..).unwrap_or_default(),
        Type::BPCHAR => &bytes[..bytes.iter().rposition(|byte| *byte != b' ').map_or(0, |last| last + 1)],
        _ => bytes,
    }
}

fn can_decode_locally(logged_type: &Type, role: ColumnRole, column: &Column) -> bool {
    match *logged_type {
        Type::INT2 | Type::INT4 | Type::INT8 => matches!(column.column_type, ColumnType::Integer(_)),
        Type::UUID => column.column_type == ColumnType::Uuid,
        Type::BYTEA => column.column_type == ColumnType::Binary,
        Type::TIMESTAMP | Type::TIMESTAMPTZ => role == ColumnRole::OccurredAt,
        Type::TEXT | Type::VARCHAR | Type::BPCHAR | Type::JSON | Type::JSONB => true,
        _ => false,
    }
}

fn bind_value(outbox: &Outbox, column: &Column, field: &Option<LoggedField>, values: &[Datum<'_>]) -> Sql {
    let Some(LoggedField { index, type_id, .. }) = *field else {
        return sql!("(NULL::{table}).{column}", table = &outbox.table.sql, column = &column.sql);
    };
    let value: Sql = match values[index] {
        Datum::Null | Datum::Unchanged => Value::Native { type_id, bytes: None }.into(),
        Datum::Binary(bytes) => Value::Native { type_id, bytes: Some(bytes.to_vec()) }.into(),
        Datum::Text(text) => Sql::bind_text(String::from_utf8_lossy(text)),
        Datum::Unconvertible(bytes) => {
            let value_type = Type::from_oid(type_id).unwrap_or(Type::TEXT);
            let bytes = Value::Bytes(trim_binary_value(&value_type, bytes).to_vec());
            let text = sql!(outbox.row_decoder.dialect.text_from_bytes, bytes);
            sql!("{text}::{type_name}", text, type_name = Sql::quote_identifier(value_type.name(), '"'))
        }
    };
    // The column may have had another type when the row was logged, and the select list does not cast a text column.
    if column.column_type == ColumnType::Text { sql!("{value}::text", value) } else { value }
}

/// Maps each logged type id to the type whose binary format it uses. A type that has since been dropped is omitted.
async fn read_base_types(session: &mut Session, logged_columns: &[Attribute]) -> Result<HashMap<u32, u32>> {
    let template = "SELECT oid::bigint, CASE typtype WHEN 'e' THEN 'text'::regtype::oid WHEN 'd' THEN typbasetype \
                    ELSE oid END::bigint FROM pg_type WHERE oid = ANY (ARRAY[{ids}]::oid[])";
    let ids = Sql::join(logged_columns.iter().map(|column| i64::from(column.type_id)), ", ");
    let rows = session.fetch_all::<(i64, i64)>(&sql!(template, ids)).await?;
    Ok(rows.into_iter().map(|(type_id, base_type_id)| (type_id as u32, base_type_id as u32)).collect())
}
