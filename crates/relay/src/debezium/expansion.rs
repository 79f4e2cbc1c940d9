//! Parses a JSON payload into a Connect value. The schema is inferred from the JSON, and values that it omits are
//! dropped.

use serde_json::Value;

use super::json_text::tokenize_json;
use super::schema::{Schema, SchemaType};
use super::{Datum, JsonExpansion};

/// Returns the schema and value of `json`, or `None` where Debezium fails to expand it and sends it as a string.
pub fn expand_json(json: &str, name: &str, expansion: JsonExpansion) -> Option<(Schema, Datum<'static>)> {
    /// An integer with at most this many characters always fits in an `i64`.
    const MAX_SAFE_INTEGER_LENGTH: usize = 18;
    let is_too_large = |token: &str| {
        token.len() > MAX_SAFE_INTEGER_LENGTH
            && token.bytes().all(|byte| byte == b'-' || byte.is_ascii_digit())
            && token.parse::<i64>().is_err()
    };
    if !json.starts_with('{') || tokenize_json(json).any(is_too_large) {
        return None;
    }
    let value = serde_json::Deserializer::from_str(json).into_iter::<Value>().next()?.ok()?;
    let schema = infer_schema(&value, Some(name), expansion).ok()??;
    convert_value(&value, &schema).ok().map(|datum| (schema, datum))
}

struct SchemaMismatch;

/// Returns `None` for a value whose type cannot be inferred.
fn infer_schema(value: &Value, name: Option<&str>, expansion: JsonExpansion) -> Result<Option<Schema>, SchemaMismatch> {
    let schema_type = match value {
        Value::Null if expansion == JsonExpansion::DropNulls => return Ok(None),
        Value::Array(items) if items.is_empty() => return Ok(None),
        Value::Array(items) => SchemaType::Array(Box::new(infer_item_schema(items, name, expansion)?)),
        Value::Object(members) => {
            let mut fields = Vec::new();
            for (key, member) in members {
                let path = name.map_or(key.clone(), |name| format!("{name}.{key}"));
                fields.extend(infer_schema(member, Some(&path), expansion)?.map(|schema| (key.clone(), schema)));
            }
            return Ok(Some(Schema { name: name.map(Into::into), ..Schema::new_optional(SchemaType::Struct(fields)) }));
        }
        _ => SchemaType::Primitive(get_type_name(value)),
    };
    Ok(Some(Schema::new_optional(schema_type)))
}

fn infer_item_schema(items: &[Value], name: Option<&str>, expansion: JsonExpansion) -> Result<Schema, SchemaMismatch> {
    let mut non_null_items = items.iter().filter(|item| !item.is_null());
    let first = non_null_items.next().unwrap_or(&Value::Null);
    if non_null_items.clone().any(|item| get_type_name(item) != get_type_name(first)) {
        return Err(SchemaMismatch);
    }
    let mut schema = infer_schema(first, name.filter(|_| first.is_object()), expansion)?.ok_or(SchemaMismatch)?;
    for item in non_null_items.filter(|item| item.is_object()) {
        merge_schemas(&mut schema, infer_schema(item, name, expansion)?.ok_or(SchemaMismatch)?);
    }
    Ok(schema)
}

/// Adds the fields of `other` to `schema`, so that the objects of one array have the union of their fields.
fn merge_schemas(schema: &mut Schema, other: Schema) {
    let (SchemaType::Struct(fields), SchemaType::Struct(other_fields)) = (&mut schema.schema_type, other.schema_type)
    else {
        return;
    };
    for (name, other) in other_fields {
        match (fields.iter_mut().find(|(existing, _)| *existing == name), other) {
            (None, other) => fields.push((name, other)),
            (
                Some((_, Schema { schema_type: SchemaType::Array(existing), .. })),
                Schema { schema_type: SchemaType::Array(other), .. },
            ) => merge_schemas(existing, *other),
            (Some((_, existing)), other) if existing.schema_type == SchemaType::Primitive("bytes") => *existing = other,
            _ => {}
        }
    }
}

fn convert_value(value: &Value, schema: &Schema) -> Result<Datum<'static>, SchemaMismatch> {
    Ok(match (value, &schema.schema_type) {
        (Value::Null, _) => Datum::Null,
        (Value::Array(items), SchemaType::Array(schema)) => {
            Datum::Array(items.iter().map(|item| convert_value(item, schema)).collect::<Result<_, _>>()?)
        }
        (Value::Object(members), SchemaType::Struct(fields)) => {
            let convert_member = |(name, schema): &(String, Schema)| {
                Ok((name.clone().into(), convert_value(members.get(name).unwrap_or(&Value::Null), schema)?))
            };
            Datum::Struct(fields.iter().map(convert_member).collect::<Result<_, _>>()?)
        }
        (_, schema_type) if *schema_type != SchemaType::Primitive(get_type_name(value)) => return Err(SchemaMismatch),
        (Value::Number(number), _) => number
            .as_i64()
            .map_or(Datum::Double(number.as_f64().ok_or(SchemaMismatch)?), |integer| Datum::Integer(integer.into())),
        (Value::Bool(boolean), _) => Datum::Bool(*boolean),
        _ => Datum::from_text(value.as_str().ok_or(SchemaMismatch)?.to_owned()),
    })
}

fn get_type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "bytes",
        Value::Bool(_) => "boolean",
        Value::Number(number) => {
            number.as_i64().map_or("double", |integer| if i32::try_from(integer).is_ok() { "int32" } else { "int64" })
        }
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "struct",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand_to_text(json: &str, expansion: JsonExpansion) -> Option<String> {
        expand_json(json, "payload", expansion).map(|(_, datum)| String::from_utf8(datum.to_json()).unwrap())
    }

    #[test]
    fn empty_arrays_are_dropped_and_nulls_follow_the_setting() {
        let json = r#"{"a":1,"b":null,"c":[]}"#;
        assert_eq!(expand_to_text(json, JsonExpansion::DropNulls).unwrap(), r#"{"a":1}"#);
        assert_eq!(expand_to_text(json, JsonExpansion::KeepNulls).unwrap(), r#"{"a":1,"b":null}"#);
    }

    #[test]
    fn objects_of_an_array_get_the_union_of_their_fields() {
        let expanded = expand_to_text(r#"{"a":[{"x":1},{"y":2}]}"#, JsonExpansion::DropNulls);
        assert_eq!(expanded.unwrap(), r#"{"a":[{"x":1,"y":null},{"x":null,"y":2}]}"#);
    }

    #[test]
    fn json_without_a_connect_schema_is_not_expanded() {
        for json in ["[1]", r#"{"a":[1,"x"]}"#, r#"{"a":9223372036854775808}"#] {
            assert_eq!(expand_to_text(json, JsonExpansion::DropNulls), None, "{json}");
        }
    }
}
