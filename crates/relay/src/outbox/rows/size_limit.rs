//! Keeps a value that exceeds `max_event_size` in the database. The query that reads a row measures the value, and
//! returns its size instead.

use outboxd_core::Event;

use super::RowDecoder;
use crate::ColumnRole;
use crate::catalog::Column;
use crate::sql::{ColumnType, Dialect, Sql, sql};

/// JSON text is at most this many times larger than its stored form. LZ4 reaches 255.
const MAX_JSON_EXPANSION: usize = 256;

/// The expressions that apply the size limit to one column.
pub struct SizeGuard {
    is_too_large: Sql,
    size: Sql,
}

/// The parts of a query that selects an event's values, so that the server can copy them.
pub struct RowContent {
    /// The expression for the payload, as bytes.
    pub payload: Sql,
    /// The expression for the headers. Absent if the event has its headers in memory.
    pub headers: Option<Sql>,
    /// The table and a WHERE clause. It matches no row if the row has been deleted, or its size has changed.
    pub source: Sql,
}

impl SizeGuard {
    /// Guards `value`, which is text or binary.
    pub fn new(value: Sql, max_bytes: usize) -> Self {
        let size = sql!("octet_length({value})", value);
        Self { is_too_large: sql!("{size} > {max_bytes}", size = &size, max_bytes), size }
    }

    /// Returns `None` for a column whose values are always small.
    pub(super) fn for_column(dialect: &Dialect, column: &Column, max_bytes: usize) -> Option<Self> {
        match column.column_type {
            ColumnType::Text | ColumnType::Binary => Some(Self::new(column.sql.clone(), max_bytes)),
            ColumnType::Other => {
                let mut guard = Self::new(column.as_text(dialect), max_bytes);
                if column.declared_type.starts_with("json") {
                    // Measuring the text of every row would convert each value to text several times.
                    guard.is_too_large = sql!(
                        "{stored_size} > {min_stored_bytes} AND {is_too_large}",
                        stored_size = sql!(dialect.json_storage_size, column = &column.sql),
                        min_stored_bytes = max_bytes / MAX_JSON_EXPANSION,
                        is_too_large = guard.is_too_large
                    );
                }
                Some(guard)
            }
            _ => None,
        }
    }

    /// Returns an expression that is `value`, or NULL if that is too large.
    pub fn select_value(&self, value: Sql) -> Sql {
        sql!("CASE WHEN {is_too_large} THEN NULL ELSE {value} END", is_too_large = &self.is_too_large, value)
    }

    /// Returns an expression for the total size of the values that `guards` omit.
    pub fn select_omitted_bytes<'a>(guards: impl IntoIterator<Item = &'a Self>) -> Sql {
        let mut terms = Vec::new();
        for Self { is_too_large, size } in guards {
            terms.push(sql!("CASE WHEN {is_too_large} THEN {size} ELSE 0 END", is_too_large, size));
        }
        if terms.is_empty() { "0".into() } else { Sql::join(terms, " + ") }
    }
}

/// Applies the limit `max_bytes` to `values`, which are text or binary. Also returns the size of what is omitted.
pub fn apply_size_limit<const N: usize>(values: [&'static str; N], max_bytes: usize) -> ([Sql; N], Sql) {
    let guards = values.map(|value| SizeGuard::new(value.into(), max_bytes));
    let limited_values = std::array::from_fn(|index| guards[index].select_value(values[index].into()));
    (limited_values, SizeGuard::select_omitted_bytes(&guards))
}

impl RowDecoder {
    /// Returns the SQL with which the server can copy the payload and the headers of `event` from its row. Unless
    /// `converts_text`, a text payload stays in the database's encoding.
    pub fn select_content(&self, event: &Event, converts_text: bool) -> RowContent {
        let payload = self.select_whole_payload(converts_text);
        let has_same_size = match &event.payload {
            Some(bytes) if event.omitted_bytes == 0 => {
                sql!("octet_length({payload}) = {length}", payload = &payload, length = bytes.len())
            }
            // Only the start of a large object is read, so its size is not known.
            None if self.has_large_object_payload() => sql!("{payload} IS NOT NULL", payload = &payload),
            _ => sql!("{omitted} = {expected}", omitted = &self.omitted_bytes, expected = event.omitted_bytes),
        };
        let may_lack_headers = event.omitted_bytes > 0 && event.headers.is_none();
        let headers = self.mapping.get(ColumnRole::Headers).filter(|_| may_lack_headers);
        RowContent {
            payload,
            headers: headers.map(|column| column.as_text(self.dialect)),
            source: sql!(
                "{table} WHERE {row} AND {has_same_size}",
                table = &self.table.sql,
                row = self.build_id_condition(&event.row),
                has_same_size
            ),
        }
    }

    fn select_whole_payload(&self, converts_text: bool) -> Sql {
        if let Some([content, _]) = self
            .mapping
            .get(ColumnRole::Payload)
            .and_then(|column| self.payload_storage.build_expressions(column, None))
        {
            return content;
        }
        let mut alternatives = Vec::new();
        for column in
            [ColumnRole::Payload, ColumnRole::PayloadBytes].into_iter().filter_map(|role| self.mapping.get(role))
        {
            alternatives.push(match &self.dialect.large_objects {
                _ if column.column_type == ColumnType::Binary => column.sql.clone(),
                Some(objects) if converts_text => sql!(objects.text_bytes, column = column.as_text(self.dialect)),
                Some(objects) => sql!(objects.unconverted_text_bytes, column = column.as_text(self.dialect)),
                None => sql!(self.dialect.cast_to_text, column = &column.sql),
            });
        }
        match alternatives.len() {
            0 => "NULL".into(),
            1 => alternatives.remove(0),
            _ => sql!("coalesce({alternatives})", alternatives = Sql::join(alternatives, ", ")),
        }
    }
}
