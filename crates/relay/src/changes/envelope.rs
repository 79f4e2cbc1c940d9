//! Encodes row changes as events in Debezium's envelope format.

use std::io::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use outboxd_core::{Event, RowId, SmallString};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::TableChangeSource;
use crate::catalog::Column;
use crate::debezium::{Datum, DebeziumConfig};
use crate::sql::{Cell, ValueType};

/// One cell for each column of an [`EnvelopeEncoder`]. A cell is `None` if the log has no value for it.
pub type RowImage<'a> = [Option<Cell<'a>>];

/// One change of a captured table.
pub enum Change<'a> {
    /// An insert, with the new row.
    Insert(&'a RowImage<'a>),
    /// An update, with the old row and the new row. The log may have no old row if the key is unchanged.
    Update(Option<&'a RowImage<'a>>, &'a RowImage<'a>),
    /// A delete, with the old row.
    Delete(&'a RowImage<'a>),
    /// A truncation of the table.
    Truncate,
}

/// The time and the log position of a change.
pub struct ChangeMetadata<'a> {
    /// The time of the change, in microseconds since 1970.
    pub time_micros: i64,
    /// Bytes that are unique to this change, and the same each time it is read. The event id is derived from them.
    pub event_id_input: &'a [u8],
    /// The database-specific JSON members of `source`.
    pub source_fields: &'a str,
}

/// Encodes the rows of one table, with one version of its columns, as JSON.
pub struct EnvelopeEncoder {
    label: SmallString,
    columns: Vec<ColumnEncoder>,
    key_indexes: Vec<usize>,
    /// The first JSON members of `source`, and its members that name the table.
    source_fragments: [Vec<u8>; 2],
    id_seed: u64,
    debezium: DebeziumConfig,
    emits_tombstones: bool,
    emits_truncates: bool,
}

struct ColumnEncoder {
    /// The column's name as a JSON string, followed by a colon.
    json_key: Vec<u8>,
    value_type: ValueType,
    is_included: bool,
}

/// A row, or its key, as JSON.
#[derive(Default)]
pub struct RowJson {
    /// The JSON object.
    pub json: Vec<u8>,
    /// Whether a text value was not valid UTF-8.
    pub has_decode_error: bool,
}

/// Debezium's placeholder for a value that the log does not have.
const UNAVAILABLE_VALUE: &str = "__debezium_unavailable_value";

impl EnvelopeEncoder {
    /// Creates an encoder for rows that have `columns`, each given as its name and declared type. `current_columns` are
    /// the columns that the table has now.
    pub fn new<'a>(
        changes: &TableChangeSource,
        table_index: usize,
        columns: impl IntoIterator<Item = (&'a str, &'a str)>,
        key_indexes: Vec<usize>,
        current_columns: &[Column],
    ) -> Self {
        let captured = &changes.tables[table_index];
        let name = &changes.settings.name;
        let columns = Vec::from_iter(columns);
        let names: Vec<&str> = columns.iter().map(|(name, _)| *name).collect();
        let build_column_encoder = |(name, declared_type)| ColumnEncoder {
            json_key: [Datum::from_text(name).to_json(), vec![b':']].concat(),
            value_type: (changes.dialect.parse_value_type)(declared_type),
            is_included: captured.is_column_included(name, &names, current_columns),
        };
        let encode_members = |members: &[(&str, Option<&str>)]| {
            let fields = members.iter().filter_map(|(name, text)| Some(((*name).into(), Datum::from_text((*text)?))));
            let object = Datum::Struct(fields.collect()).to_json();
            object[1..object.len() - 1].to_vec()
        };
        let database = changes.database.as_deref();
        let schema = captured.table.schema.as_deref();
        let source_fragments = [
            encode_members(&[
                ("version", Some(concat!("outboxd ", env!("CARGO_PKG_VERSION")))),
                ("connector", Some(changes.driver.get_connector_name())),
                ("name", Some(name)),
            ]),
            encode_members(&[
                ("db", database.or(schema)),
                ("schema", database.and(schema)),
                ("table", Some(&captured.table.name)),
            ]),
        ];
        Self {
            label: captured.label.as_str().into(),
            columns: columns.into_iter().map(build_column_encoder).collect(),
            key_indexes,
            id_seed: xxh3_64(format!("{name}\0{}\0{}", database.unwrap_or_default(), captured.label).as_bytes()),
            source_fragments,
            debezium: changes.debezium.clone(),
            emits_tombstones: changes.settings.tombstones,
            emits_truncates: changes.settings.truncates,
        }
    }

    /// Returns the number of cells in a [`RowImage`].
    pub fn get_column_count(&self) -> usize {
        self.columns.len()
    }

    /// Whether the column at `index` is included in rows or is part of the key.
    pub fn is_column_used(&self, index: usize) -> bool {
        self.columns[index].is_included || self.key_indexes.contains(&index)
    }

    /// Returns the indexes of the primary key's columns.
    pub fn get_key_indexes(&self) -> &[usize] {
        &self.key_indexes
    }

    /// Appends the events of `change` to `events`. An update of the key becomes a delete and a create, because events
    /// with different keys are not ordered.
    pub fn add_events(&self, change: Change<'_>, metadata: &ChangeMetadata<'_>, events: &mut Vec<Event>) {
        let (before, after) = match change {
            Change::Insert(after) => (None, Some(after)),
            Change::Update(before, after) => (before, Some(after)),
            Change::Delete(before) => (Some(before), None),
            Change::Truncate => {
                if self.emits_truncates {
                    events.push(self.build_event("t", None, [None, None], metadata));
                }
                return;
            }
        };
        let keys = [before, after].map(|image| image.map(|image| self.encode_key(image)));
        // If the key changed, the events of each key have the other key in a header.
        let has_decode_error = keys.iter().flatten().any(|key| key.has_decode_error);
        let [old_key, new_key] = keys.map(|key| key.map(|key| RowJson { has_decode_error, ..key }));
        let before = before.map(|image| self.encode_row(image, false));
        let after = after.map(|image| self.encode_row(image, true));
        let is_key_changed = old_key.as_ref().zip(new_key.as_ref()).is_some_and(|(old, new)| old.json != new.json);
        let build_key_header = |name: &str, key: &Option<RowJson>| {
            let key = key.as_ref().filter(|_| is_key_changed)?;
            Some(serde_json::json!({ name: String::from_utf8_lossy(&key.json) }).to_string())
        };
        if is_key_changed || after.is_none() {
            let event = self.build_event("d", old_key.as_ref(), [before.as_ref(), None], metadata);
            events.push(Event { headers: build_key_header("__debezium.newkey", &new_key), ..event });
            if self.emits_tombstones {
                let event = self.build_event("tombstone", old_key.as_ref(), [None, None], metadata);
                events.push(Event { headers: build_key_header("__debezium.newkey", &new_key), payload: None, ..event });
            }
        }
        if after.is_some() {
            let (operation, before) = if is_key_changed || matches!(change, Change::Insert(_)) {
                ("c", None)
            } else {
                ("u", before.as_ref())
            };
            let event = self.build_event(operation, new_key.as_ref(), [before, after.as_ref()], metadata);
            events.push(Event { headers: build_key_header("__debezium.oldkey", &old_key), ..event });
        }
    }

    /// Encodes the primary key's columns of `image`.
    pub fn encode_key(&self, image: &RowImage<'_>) -> RowJson {
        self.encode_columns(self.key_indexes.iter().copied(), image, true)
    }

    /// Encodes the included columns of `image`. A value that the log lacks is the placeholder if `is_new`. In an old
    /// row it is NULL, as the non-key columns are under the default replica identity.
    pub fn encode_row(&self, image: &RowImage<'_>, is_new: bool) -> RowJson {
        self.encode_columns((0..self.columns.len()).filter(|index| self.columns[*index].is_included), image, is_new)
    }

    /// Returns `row` with each placeholder replaced by the value from `earlier`, or `None` if `row` has no placeholder.
    pub fn fill_unavailable_values(&self, row: &str, earlier: &[u8]) -> Option<Vec<u8>> {
        let build_placeholder = |column: &ColumnEncoder| {
            String::from_utf8([&column.json_key[..], &column.encode_unavailable_value()].concat()).ok()
        };
        let unavailable_members: Vec<_> = self
            .columns
            .iter()
            .filter_map(|column| Some((column, build_placeholder(column).filter(|member| row.contains(member))?)))
            .collect();
        if unavailable_members.is_empty() {
            return None;
        }
        let earlier: std::collections::HashMap<String, &serde_json::value::RawValue> =
            serde_json::from_slice(earlier).ok()?;
        let fill_member = |row: String, (column, member): (&ColumnEncoder, String)| {
            let name = &member[..column.json_key.len()];
            let earlier_value =
                serde_json::from_str::<String>(name.trim_end_matches(':')).ok().and_then(|name| earlier.get(&name));
            earlier_value.map_or(row.clone(), |value| row.replacen(&member, &format!("{name}{value}"), 1))
        };
        Some(unavailable_members.into_iter().fold(row.to_owned(), fill_member).into_bytes())
    }

    /// Builds the event for `operation`. `rows` are the envelope's `before` and `after`.
    pub fn build_event(
        &self,
        operation: &str,
        key: Option<&RowJson>,
        rows: [Option<&RowJson>; 2],
        metadata: &ChangeMetadata<'_>,
    ) -> Event {
        let [before, after] = rows.map(|row| row.map_or(&b"null"[..], |row| &row.json));
        let micros = metadata.time_micros;
        let mut timestamp_fields = smallvec::SmallVec::<u8, 96>::new();
        let _ = write!(timestamp_fields, r#""ts_ms":{},"ts_us":{micros},"ts_ns":{micros}000"#, micros / 1000);
        let snapshot: &[u8] = if operation == "r" { br#","snapshot":"true","# } else { br#","snapshot":"false","# };
        let [source_start, source_table] = &self.source_fragments;
        let parts: [&[u8]; 17] = [
            br#"{"before":"#,
            before,
            br#","after":"#,
            after,
            br#","source":{"#,
            source_start,
            b",",
            &timestamp_fields,
            snapshot,
            source_table,
            b",",
            metadata.source_fields.as_bytes(),
            br#"},"transaction":null,"op":""#,
            operation.as_bytes(),
            br#"","#,
            &timestamp_fields,
            b"}",
        ];
        let hash = xxh3_128_with_seed(metadata.event_id_input, self.id_seed ^ xxh3_64(operation.as_bytes()));
        let id = SmallString::new(
            uuid::Builder::from_custom_bytes(hash.to_be_bytes()).into_uuid().hyphenated().encode_lower(&mut [0; 36]),
        );
        let has_decode_error = key.into_iter().chain(rows.into_iter().flatten()).any(|object| object.has_decode_error);
        Event {
            // The top 63 bits of the hash, which are a non-negative `i64`.
            row: RowId::Int((hash >> 65) as i64),
            id,
            aggregate_type: Some(self.label.clone()),
            aggregate_id: key.map(|key| SmallString::from_utf8_lossy(&key.json)),
            event_type: Some(operation.into()),
            occurred_at: Some(micros),
            payload: Some(parts.concat()),
            decode_error: has_decode_error.then(|| "a value of its row is not UTF-8 text".into()),
            ..Event::default()
        }
    }

    fn encode_columns(
        &self,
        indexes: impl Iterator<Item = usize>,
        image: &RowImage<'_>,
        uses_placeholder: bool,
    ) -> RowJson {
        const INITIAL_CAPACITY: usize = 256;
        let mut object = RowJson { json: Vec::with_capacity(INITIAL_CAPACITY), has_decode_error: false };
        for index in indexes {
            let column = &self.columns[index];
            object.json.push(if object.json.is_empty() { b'{' } else { b',' });
            object.json.extend(&column.json_key);
            match image[index].map(|cell| column.value_type.convert_cell(cell, &self.debezium)) {
                Some(Some(datum)) => datum.write_json(&mut object.json),
                None if !uses_placeholder => object.json.extend(b"null"),
                missing_or_invalid => {
                    object.has_decode_error |= missing_or_invalid.is_some();
                    object.json.extend(column.encode_unavailable_value());
                }
            }
        }
        object.json.extend(if object.json.is_empty() { &b"{}"[..] } else { b"}" });
        object
    }
}

impl ColumnEncoder {
    fn encode_unavailable_value(&self) -> Vec<u8> {
        let datum = match &self.value_type {
            ValueType::Bytes | ValueType::HexBytes => Datum::from_text(BASE64_STANDARD.encode(UNAVAILABLE_VALUE)),
            ValueType::Array(item) if matches!(**item, ValueType::Integer(_)) => {
                Datum::Array(UNAVAILABLE_VALUE.bytes().map(|byte| Datum::Integer(byte.into())).collect())
            }
            ValueType::Array(_) => Datum::Array(vec![Datum::from_text(UNAVAILABLE_VALUE)]),
            _ => Datum::from_text(UNAVAILABLE_VALUE),
        };
        datum.to_json()
    }
}
