//! Maps MySQL column types to the value types of change events.

use crate::sql::{ValueType, parse_type_modifiers};

/// Parses `declared_type`, which is a `column_type` of `information_schema.columns`.
pub fn parse_value_type(declared_type: &str) -> ValueType {
    let modifiers = parse_type_modifiers(declared_type);
    let is_signed = !declared_type.contains("unsigned");
    let digits = modifiers.first().copied().unwrap_or(0);
    match (declared_type.split(['(', ' ']).next().unwrap_or_default(), modifiers.as_slice()) {
        ("bit", [1]) => ValueType::Bool,
        ("bit", _) => ValueType::Bits(digits),
        ("tinyint", _) => ValueType::Integer(16),
        ("smallint", _) if is_signed => ValueType::Integer(16),
        ("smallint" | "mediumint" | "year", _) => ValueType::Integer(32),
        ("int", _) if is_signed => ValueType::Integer(32),
        ("int" | "bigint", _) => ValueType::Integer(64),
        ("float", _) => ValueType::Float,
        ("double", _) => ValueType::Double,
        ("decimal", &[precision, scale]) => ValueType::Decimal(Some((precision, scale))),
        ("json", _) => ValueType::CompactJson,
        ("date", _) => ValueType::Date,
        ("time", _) => ValueType::Time(6),
        ("datetime", _) => ValueType::LocalTimestamp(digits),
        ("timestamp", _) => ValueType::Instant(digits),
        (name, _) if name.ends_with("char") || name.ends_with("text") => ValueType::Text,
        (name, _)
            if ["binary", "blob", "point", "string", "polygon", "geometry", "collection", "vector"]
                .iter()
                .any(|suffix| name.ends_with(suffix)) =>
        {
            ValueType::Bytes
        }
        _ => ValueType::Other,
    }
}

/// Returns the labels of a MySQL type such as `enum('NEW','SENT')`, and the empty label that an invalid value gets.
pub fn parse_enum_labels(declared_type: &str) -> Option<Vec<String>> {
    let quoted_labels = declared_type.strip_prefix("enum('")?.strip_suffix("')")?;
    let mut labels: Vec<String> = quoted_labels.split("','").map(|label| label.replace("''", "'")).collect();
    labels.push(String::new());
    Some(labels)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn enum_labels_are_unescaped_and_include_the_empty_label() {
        assert_eq!(parse_enum_labels("enum('NEW','won''t send')").unwrap(), ["NEW", "won't send", ""]);
        assert_eq!(parse_enum_labels("varchar(16)"), None);
    }
}
