//! Encodes an outbox row as Debezium's event router and a connector's converters would.

use std::borrow::Cow;

use outboxd_core::{EncodedMessage, EncodedValue, Encoder, Error, Event};

use super::expansion::expand_json;
use super::schema::{Schema, SchemaType};
use super::{Converter, Datum, DebeziumConfig, FieldPlacement, PlacementTarget};
use crate::catalog::Column;
use crate::names::normalize_name;
use crate::sql::{Cell, Dialect, ValueType, encode_binary};
use crate::{ColumnRole, Result};

/// The [`Encoder`] for `format = "debezium"`.
#[derive(Debug)]
pub struct DebeziumEncoder {
    settings: DebeziumConfig,
    id: Field,
    key: Option<Field>,
    payload: Field,
    additional_fields: Vec<(FieldPlacement, Field)>,
    trace_column: Option<String>,
}

/// The outbox columns that a message is built from.
pub struct EncodedColumns<'a> {
    /// The column of the event id.
    pub id: &'a Column,
    /// The column of the record key.
    pub key: Option<&'a Column>,
    /// The payload column.
    pub payload: Option<&'a Column>,
    /// The columns that `debezium.placement` and the trace column name.
    pub extra: &'a [Column],
}

#[derive(Debug)]
struct Field {
    name: String,
    value_type: ValueType,
    /// Matches Debezium's schema only if the converter prints it.
    schema: Schema,
}

impl DebeziumEncoder {
    /// Creates the encoder. Fails for a column whose output would differ from Debezium's.
    pub fn new(settings: &DebeziumConfig, dialect: &Dialect, columns: EncodedColumns<'_>) -> Result<Self> {
        let build_field = |column: &Column, converter| Field::new(column, converter, dialect, settings);
        let find_extra_column =
            |name: &str| columns.extra.iter().find(|column| normalize_name(&column.name) == normalize_name(name));
        let mut additional_fields = Vec::new();
        for (placement, column) in
            settings.placements.iter().filter_map(|placement| Some((placement, find_extra_column(&placement.column)?)))
        {
            let converter = (placement.target == PlacementTarget::Envelope)
                .then_some(("debezium.value_converter", settings.value_converter));
            additional_fields.push((placement.clone(), build_field(column, converter)?));
        }
        let has_envelope = additional_fields.iter().any(|(placement, _)| placement.target == PlacementTarget::Envelope);
        if (has_envelope || settings.expansion.is_some())
            && [Converter::String, Converter::Bytes].contains(&settings.value_converter)
        {
            let message = "an envelope or an expanded payload needs a JSON converter";
            return Err(Error::invalid_config("debezium.value_converter", message, "Use json or json-with-schema"));
        }
        let build_no_payload_error = || {
            Error::invalid_config(
                ColumnRole::Payload.get_setting_name(),
                "Debezium's format needs a payload",
                "Name its column",
            )
        };
        Ok(Self {
            id: build_field(columns.id, None)?,
            key: columns
                .key
                .map(|key| build_field(key, Some(("debezium.key_converter", settings.key_converter))))
                .transpose()?,
            payload: build_field(
                columns.payload.ok_or_else(build_no_payload_error)?,
                Some(("debezium.value_converter", settings.value_converter)),
            )?,
            additional_fields,
            trace_column: settings
                .trace_column
                .as_deref()
                .and_then(find_extra_column)
                .map(|column| column.name.clone()),
            settings: settings.clone(),
        })
    }

    fn encode_value(
        &self,
        event: &Event,
        routed_by: &str,
        envelope_fields: Vec<(&str, &Field, Datum<'_>)>,
    ) -> std::result::Result<EncodedValue, String> {
        let Self { settings, payload: field, .. } = self;
        let mut payload = field.convert_cell(event.payload.as_deref().map_or(Cell::Null, Cell::Bytes), settings)?;
        let is_blank = |text: &str| text.bytes().all(|byte| byte <= b' ');
        match &payload {
            Datum::Null if settings.emits_tombstones => return Ok(EncodedValue::Null),
            Datum::Text(text) if settings.emits_tombstones && is_blank(text) => return Ok(EncodedValue::Null),
            Datum::Text(Cow::Borrowed(_)) if settings.value_converter == Converter::String => {
                return Ok(EncodedValue::Payload);
            }
            _ => {}
        }
        let mut schema = Cow::Borrowed(&field.schema);
        if let (Some(expansion), Datum::Text(json)) = (settings.expansion, &payload)
            && let Some((inferred_schema, expanded)) = expand_json(json, &field.name, expansion)
        {
            schema = Cow::Owned(inferred_schema);
            payload = expanded;
        }
        if !envelope_fields.is_empty() {
            let mut fields = vec![("payload".to_owned(), schema.into_owned())];
            let mut members = vec![("payload".into(), payload)];
            for (alias, field, datum) in envelope_fields {
                fields.push((alias.into(), field.schema.clone()));
                members.push((Cow::Owned(alias.into()), datum));
            }
            let name = Some(format!("{}.{routed_by}.Value", settings.schema_name_prefix));
            schema =
                Cow::Owned(Schema { is_optional: false, name, ..Schema::new_optional(SchemaType::Struct(fields)) });
            payload = Datum::Struct(members);
        }
        Ok(serialize_datum(settings.value_converter, &schema, payload).map_or(EncodedValue::Null, EncodedValue::Bytes))
    }
}

impl Encoder for DebeziumEncoder {
    fn encode(&self, event: &Event, topic: &mut String) -> std::result::Result<EncodedMessage, String> {
        let settings = &self.settings;
        let mut encoded = EncodedMessage::default();
        let mut envelope_fields = Vec::new();
        let get_extra_value = |name: &str| match event.extras.iter().find(|(extra_name, _)| extra_name == name) {
            Some((_, value)) => Ok(value.as_deref()),
            None => {
                Err(format!("the event was read before column {name} was configured, and its row has been deleted"))
            }
        };
        encoded.id = self.id.convert_text(Some(&event.id), settings)?.as_text().unwrap_or_default().into();
        if let Some(key) = &self.key {
            encoded.key = serialize_datum(
                settings.key_converter,
                &key.schema,
                key.convert_text(event.aggregate_id.as_deref(), settings)?,
            );
        }
        for (FieldPlacement { target, alias, .. }, field) in &self.additional_fields {
            match (target, field.convert_text(get_extra_value(&field.name)?, settings)?) {
                (PlacementTarget::Header, datum) => {
                    encoded.headers.push((alias.into(), datum.as_text().map(Into::into)))
                }
                (PlacementTarget::Envelope, datum) => envelope_fields.push((alias.as_str(), field, datum)),
                (PlacementTarget::Partition, Datum::Null) => {}
                (PlacementTarget::Partition, Datum::Integer(number @ 0..=0x7fff_ffff)) => {
                    encoded.partition = Some(number as i32)
                }
                (PlacementTarget::Partition, _) => {
                    return Err(format!("the value of column {} is not a valid partition number", field.name));
                }
            }
        }
        if let Some(context) = self.trace_column.as_deref().map(get_extra_value).transpose()?.flatten() {
            // An invalid trace context is ignored, because it is no reason to hold the event.
            let mut context = java_properties::read(context.as_bytes()).unwrap_or_default();
            let take_header = |name: &str| Some((name.into(), Some(context.remove(name)?.into())));
            encoded.headers.extend(["traceparent", "tracestate", "baggage"].into_iter().filter_map(take_header));
        }
        let routed_by = event.destination.as_deref().or(event.aggregate_type.as_deref()).unwrap_or_default();
        encoded.value = self.encode_value(event, routed_by, envelope_fields)?;
        encoded.timestamp_millis =
            event.occurred_at.filter(|micros| settings.uses_event_time && *micros >= 1000).map(|micros| micros / 1000);
        if let Some(rewrite) = &settings.topic_rewrite {
            rewrite.apply(topic);
        }
        Ok(encoded)
    }
}

impl Field {
    /// `converter` is the setting's name and its value for the column's target, or `None` for a header or a partition.
    fn new(
        column: &Column,
        converter: Option<(&str, Converter)>,
        dialect: &Dialect,
        settings: &DebeziumConfig,
    ) -> Result<Self> {
        let value_type = match (dialect.parse_value_type)(&column.declared_type) {
            // An outbox's cells contain raw bytes, not hexadecimal text.
            ValueType::HexBytes => ValueType::Bytes,
            other => other,
        };
        let known_schema = Schema::from_value_type(&value_type, settings);
        let literal_default = column.get_literal_default();
        let is_bytes = known_schema
            .as_ref()
            .is_some_and(|schema| schema.schema_type == SchemaType::Primitive("bytes") && schema.name.is_none());
        let problem = match converter.map(|(_, converter)| converter) {
            Some(Converter::String) if is_bytes => {
                Some("is binary, and the string converter would send Java's name for a buffer")
            }
            Some(Converter::Bytes) if !is_bytes => Some("is not binary, which that converter needs"),
            Some(Converter::JsonWithSchema) if known_schema.is_none() => {
                Some("has a type whose schema outboxd cannot print")
            }
            Some(Converter::JsonWithSchema) if column.has_default() && literal_default.is_none() => {
                Some("has a computed default, which the schema would show")
            }
            _ => None,
        };
        if let Some((problem, (setting, _))) = problem.zip(converter) {
            let message = format!("column {}, of type {}, {problem}", column.name, column.declared_type);
            return Err(Error::invalid_config(setting, message, "Choose a converter that fits it, such as json"));
        }
        let default = literal_default
            .and_then(|text| value_type.convert_cell(Cell::Bytes(text.as_bytes()), settings).map(Datum::into_owned));
        let schema = known_schema.unwrap_or(Schema::new_optional(SchemaType::Primitive("string")));
        Ok(Self {
            name: column.name.clone(),
            value_type,
            schema: Schema { is_optional: column.is_nullable, default, ..schema },
        })
    }

    /// Converts `cell`. NULL becomes the column's default, as in Kafka Connect.
    fn convert_cell<'a>(&self, cell: Cell<'a>, settings: &DebeziumConfig) -> std::result::Result<Datum<'a>, String> {
        match self
            .value_type
            .convert_cell(cell, settings)
            .ok_or_else(|| format!("its {} is not UTF-8 text", self.name))?
        {
            Datum::Null => Ok(self.schema.default.clone().unwrap_or(Datum::Null)),
            datum => Ok(datum),
        }
    }

    fn convert_text<'a>(
        &self,
        text: Option<&'a str>,
        settings: &DebeziumConfig,
    ) -> std::result::Result<Datum<'a>, String> {
        match text {
            Some(text) if self.value_type == ValueType::Bytes => {
                self.convert_cell(Cell::Bytes(&encode_binary(text)), settings).map(Datum::into_owned)
            }
            _ => self.convert_cell(text.map_or(Cell::Null, |text| Cell::Bytes(text.as_bytes())), settings),
        }
    }
}

fn serialize_datum(converter: Converter, schema: &Schema, datum: Datum<'_>) -> Option<Vec<u8>> {
    match (converter, datum) {
        (Converter::Bytes, Datum::Bytes(bytes)) => Some(bytes.into_owned()),
        (Converter::String | Converter::Bytes, datum) => datum.as_text().map(|text| text.as_bytes().to_vec()),
        (Converter::Json, datum) => Some(datum.to_json()),
        (Converter::JsonWithSchema, datum) => {
            Some(Datum::Struct(vec![("schema".into(), schema.to_datum(None)), ("payload".into(), datum)]).to_json())
        }
    }
}
