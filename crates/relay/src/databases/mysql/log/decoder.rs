//! Converts a table's binlog rows to events.

use std::sync::Arc;

use outboxd_core::{Error, Event};

use super::column_mapping::{ColumnMapping, Row};
use super::events::Operation;
use super::layout::TableLayout;
use super::transactions::Commit;
use super::values::{DecodeTarget, Value};
use crate::changes::{Change, ChangeMetadata, EnvelopeEncoder};
use crate::databases::bytes::DecodeResult;
use crate::outbox::{EVENT_FIELDS, Outbox};
use crate::sql::{Cell, Cells};
use crate::{ColumnRole, Result};

/// Decodes the rows that follow one table map.
pub struct Decoder {
    /// The table map that the decoder was built for.
    pub table_map: Vec<u8>,
    /// The mapping from the logged columns to the output fields.
    pub column_mapping: ColumnMapping,
    output: DecoderOutput,
}

enum DecoderOutput {
    Outbox {
        outbox: Arc<Outbox>,
        /// For each field, whether its absence from a logged row proves that the insert did not assign it.
        is_unassigned_if_absent: Vec<bool>,
    },
    Changes(Box<EnvelopeEncoder>),
}

/// One row change from the binlog.
pub struct BinlogRow<'a> {
    /// The decoder of the row's table.
    pub decoder: Arc<Decoder>,
    /// The kind of change.
    pub operation: Operation,
    /// The inserted or deleted row, or the before image of an update.
    pub row: Row<'a>,
    /// The after image of an update.
    pub new_row: Option<Row<'a>>,
    /// The index of the row in its transaction.
    pub row_index: u64,
}

/// The source metadata that all change events of one transaction share.
#[derive(Default)]
pub struct TransactionMetadata {
    committed_at_micros: i64,
    /// Identifies the transaction by its GTID if it has one, because a file position differs between servers.
    identity: String,
    source_json_fields: String,
}

impl Decoder {
    /// Creates a decoder of outbox events. `layout` describes the logged rows, and `catalog_layout` the table as it is
    /// now. Returns `None` if `table_map` does not match `layout`.
    pub fn for_outbox(
        outbox: &Arc<Outbox>,
        table_map: Vec<u8>,
        layout: &TableLayout,
        catalog_layout: &TableLayout,
    ) -> DecodeResult<Option<Self>> {
        let get_decode_target = |index| {
            if EVENT_FIELDS.get(index) == Some(&ColumnRole::OccurredAt) {
                DecodeTarget::Time
            } else {
                DecodeTarget::Text
            }
        };
        let fields: Vec<_> = outbox
            .row_decoder
            .iter_field_columns()
            .enumerate()
            .map(|(index, column)| Some((&*column?.name, get_decode_target(index))))
            .collect();
        // If every column of `layout` still exists, a column that `layout` lacks was added, not renamed.
        let has_no_rename = layout.0.iter().all(|column| catalog_layout.find_column(&column.name).is_some());
        let is_unassigned_if_absent =
            |(name, _): (&str, _)| layout.find_column(name).map_or(has_no_rename, |(_, column)| !column.is_generated);
        let output = DecoderOutput::Outbox {
            outbox: outbox.clone(),
            is_unassigned_if_absent: fields.iter().map(|field| field.is_some_and(is_unassigned_if_absent)).collect(),
        };
        Ok(ColumnMapping::new(&table_map, layout, &fields)?.map(|column_mapping| Self {
            table_map,
            column_mapping,
            output,
        }))
    }

    /// Creates a decoder of change events. Returns `None` if `table_map` does not match `layout`.
    pub fn for_changes(
        encoder: EnvelopeEncoder,
        table_map: Vec<u8>,
        layout: &TableLayout,
    ) -> DecodeResult<Option<Self>> {
        let fields: Vec<_> = layout
            .0
            .iter()
            .zip(0..)
            .map(|(column, index)| encoder.is_column_used(index).then_some((&*column.name, DecodeTarget::Value)))
            .collect();
        Ok(ColumnMapping::new(&table_map, layout, &fields)?.map(|column_mapping| Self {
            table_map,
            column_mapping,
            output: DecoderOutput::Changes(encoder.into()),
        }))
    }
}

impl BinlogRow<'_> {
    /// Whether a value needs conversion to UTF-8.
    pub fn has_non_utf8_text(&self) -> bool {
        self.row.iter().chain(self.new_row.iter().flatten()).any(|value| matches!(value, Some(Value::NonUtf8Text(..))))
    }

    /// Copies any borrowed bytes.
    pub fn into_owned(self) -> BinlogRow<'static> {
        let copy_row = |row: Row<'_>| row.into_iter().map(|value| value.map(Value::into_owned)).collect();
        BinlogRow {
            row: copy_row(self.row),
            new_row: self.new_row.map(copy_row),
            decoder: self.decoder,
            operation: self.operation,
            row_index: self.row_index,
        }
    }

    /// Appends the row's events to `events`. Returns whether the row must be queried from the outbox table, because the
    /// binlog lacks some of its values.
    pub fn add_events(&self, metadata: &TransactionMetadata, events: &mut Vec<Event>) -> Result<bool> {
        let encoder = match &self.decoder.output {
            DecoderOutput::Changes(encoder) => encoder,
            DecoderOutput::Outbox { outbox, is_unassigned_if_absent } => {
                return self.add_outbox_event(outbox, is_unassigned_if_absent, events);
            }
        };
        let row = build_row_image(&self.row);
        let mut new_row = self.new_row.as_ref().map(build_row_image).unwrap_or_default();
        // A minimal image has only the columns that were assigned.
        for ((new_cell, old_cell), logged_value) in new_row.iter_mut().zip(&row).zip(self.new_row.iter().flatten()) {
            if logged_value.is_none() {
                *new_cell = *old_cell;
            }
        }
        let change = match self.operation {
            Operation::Insert => Change::Insert(&row),
            Operation::Update => Change::Update(Some(&row), &new_row),
            Operation::Delete => Change::Delete(&row),
        };
        metadata.add_events(encoder, change, self.row_index, events);
        Ok(false)
    }

    fn add_outbox_event(
        &self,
        Outbox { row_decoder, table, .. }: &Outbox,
        is_unassigned_if_absent: &[bool],
        events: &mut Vec<Event>,
    ) -> Result<bool> {
        let is_missing = |value: &Option<Value<'_>>| matches!(value, None | Some(Value::Unknown));
        if is_missing(&self.row[0]) {
            let message = format!(
                "the binlog does not contain the {} of rows of {table}",
                row_decoder.mapping.get_id_column().name
            );
            return Err(Error::needs_operator("id_column_not_logged", message, "Use --capture poll"));
        }
        let cells: Cells<'_> =
            self.row.iter().map(|value| value.as_ref().map(Value::as_cell).unwrap_or_default()).collect();
        let mut event = row_decoder.decode_event(&cells)?;
        let is_partial = self.row.iter().any(is_missing);
        if is_partial {
            let mut missing_fields = self
                .row
                .iter()
                .zip(row_decoder.iter_field_columns())
                .zip(is_unassigned_if_absent)
                .filter(|((value, _), _)| is_missing(value));
            event.decode_error =
                event.decode_error.or(missing_fields.find_map(|((value, column), is_unassigned_if_absent)| {
                    column?.describe_unlogged_value(value.is_none() && *is_unassigned_if_absent)
                }));
        }
        events.push(event);
        Ok(is_partial)
    }
}

impl TransactionMetadata {
    /// Creates the metadata of a committed transaction.
    pub fn from_commit(Commit { gtid, position, server_id, timestamp_seconds }: Commit) -> Self {
        let gtid = gtid.map(|gtid| gtid.to_string());
        let file = serde_json::json!(position.file);
        Self {
            committed_at_micros: i64::from(timestamp_seconds) * 1_000_000,
            source_json_fields: format!(
                r#""sequence":null,"server_id":{server_id},"gtid":{},"file":{file},"pos":{}"#,
                serde_json::json!(gtid),
                position.offset
            ),
            identity: gtid.unwrap_or_else(|| format!("{server_id} {file} {}", position.offset))
                + &format!(" {timestamp_seconds}"),
        }
    }

    /// Returns the MySQL-specific JSON fields of a change event's `source`, for the row at `row_index`.
    pub fn format_source_fields(&self, row_index: u64) -> String {
        format!(r#"{},"row":{row_index},"thread":null,"query":null"#, self.source_json_fields)
    }

    /// Appends the events for `change`, which has `row_index` in this transaction, to `events`.
    pub fn add_events(&self, encoder: &EnvelopeEncoder, change: Change<'_>, row_index: u64, events: &mut Vec<Event>) {
        let identity = [self.identity.as_bytes(), &row_index.to_be_bytes()].concat();
        let source_fields = self.format_source_fields(row_index);
        encoder.add_events(
            change,
            &ChangeMetadata {
                time_micros: self.committed_at_micros,
                event_id_input: &identity,
                source_fields: &source_fields,
            },
            events,
        );
    }
}

fn build_row_image<'a>(row: &'a Row<'_>) -> Vec<Option<Cell<'a>>> {
    row.iter()
        .map(|value| value.as_ref().filter(|value| !matches!(value, Value::Unknown)).map(Value::as_cell))
        .collect()
}
