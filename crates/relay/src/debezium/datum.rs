//! Kafka Connect values, and their serialization by its converters. The JSON matches Jackson's output.

use std::borrow::Cow;
use std::fmt::LowerExp;
use std::io::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

/// A value in Kafka Connect's data model.
#[derive(Clone, Debug, PartialEq)]
pub enum Datum<'a> {
    /// A null value.
    Null,
    /// A boolean.
    Bool(bool),
    /// An integer of any width.
    Integer(i128),
    /// A 32-bit floating-point number.
    Float(f32),
    /// A 64-bit floating-point number.
    Double(f64),
    /// A decimal's text, and its unscaled value in big-endian two's complement.
    Decimal(String, Vec<u8>),
    /// A string.
    Text(Cow<'a, str>),
    /// A byte string.
    Bytes(Cow<'a, [u8]>),
    /// An array.
    Array(Vec<Datum<'a>>),
    /// Named fields, in order.
    Struct(Vec<(Cow<'a, str>, Datum<'a>)>),
}

impl<'a> Datum<'a> {
    /// Creates a [`Self::Text`].
    pub fn from_text(text: impl Into<Cow<'a, str>>) -> Self {
        Self::Text(text.into())
    }

    /// Copies all borrowed data.
    pub fn into_owned(self) -> Datum<'static> {
        match self {
            Self::Null => Datum::Null,
            Self::Bool(value) => Datum::Bool(value),
            Self::Integer(number) => Datum::Integer(number),
            Self::Float(number) => Datum::Float(number),
            Self::Double(number) => Datum::Double(number),
            Self::Decimal(text, digits) => Datum::Decimal(text, digits),
            Self::Text(text) => Datum::from_text(text.into_owned()),
            Self::Bytes(bytes) => Datum::Bytes(bytes.into_owned().into()),
            Self::Array(items) => Datum::Array(items.into_iter().map(Self::into_owned).collect()),
            Self::Struct(members) => Datum::Struct(
                members.into_iter().map(|(name, member)| (name.into_owned().into(), member.into_owned())).collect(),
            ),
        }
    }

    /// Appends the value to `output` as JSON.
    pub fn write_json(&self, output: &mut Vec<u8>) {
        match self {
            Self::Null => output.extend(b"null"),
            Self::Integer(number) => {
                let _ = write!(output, "{number}");
            }
            Self::Text(text) => write_string(text, output),
            Self::Decimal(_, bytes) => write_string(&BASE64_STANDARD.encode(bytes), output),
            Self::Array(items) => write_list(items, b"[]", output, Self::write_json),
            Self::Struct(members) => write_list(members, b"{}", output, |(name, member), output| {
                write_string(name, output);
                output.push(b':');
                member.write_json(output);
            }),
            Self::Bytes(_) => write_string(&self.as_text().unwrap_or_default(), output),
            Self::Float(number) if !number.is_finite() => write_string(&format_java_number(*number), output),
            Self::Double(number) if !number.is_finite() => write_string(&format_java_number(*number), output),
            Self::Bool(_) | Self::Float(_) | Self::Double(_) => {
                output.extend(self.as_text().unwrap_or_default().bytes())
            }
        }
    }

    /// Returns the value as JSON.
    pub fn to_json(&self) -> Vec<u8> {
        let mut json = Vec::new();
        self.write_json(&mut json);
        json
    }

    /// Returns the value as the text of a header, or `None` for null.
    pub fn as_text(&self) -> Option<Cow<'_, str>> {
        Some(match self {
            Self::Null => return None,
            Self::Bool(value) => value.to_string().into(),
            Self::Integer(number) => number.to_string().into(),
            Self::Float(number) => format_java_number(*number).into(),
            Self::Double(number) => format_java_number(*number).into(),
            Self::Decimal(text, _) => text.into(),
            Self::Text(text) => Cow::Borrowed(text),
            Self::Bytes(bytes) => BASE64_STANDARD.encode(bytes).into(),
            Self::Array(_) | Self::Struct(_) => String::from_utf8_lossy(&self.to_json()).into_owned().into(),
        })
    }
}

/// Appends `text` as a JSON string. As in Jackson, a character outside the Basic Multilingual Plane becomes two escapes
/// with uppercase hexadecimal digits.
pub fn write_string(mut text: &str, output: &mut Vec<u8>) {
    output.push(b'"');
    while let Some(index) = text.bytes().position(|byte| byte < b' ' || byte == b'"' || byte == b'\\' || byte >= 0xf0) {
        let (plain, rest) = text.split_at(index);
        let special = rest.chars().next().expect("`rest` starts with the byte that was found");
        output.extend(plain.as_bytes());
        match b"\"\\\x08\t\n\x0c\r".iter().position(|byte| char::from(*byte) == special) {
            Some(index) => output.extend([b'\\', b"\"\\btnfr"[index]]),
            None => {
                for unit in special.encode_utf16(&mut [0; 2]) {
                    let _ = write!(output, "\\u{unit:04X}");
                }
            }
        }
        text = &rest[special.len_utf8()..];
    }
    output.extend(text.as_bytes());
    output.push(b'"');
}

/// Formats `number` as Java does: without an exponent from 0.001 up to 10,000,000, and with at least one decimal digit.
fn format_java_number(number: impl LowerExp + ToString) -> String {
    let scientific = format!("{number:e}");
    let Some((digits, exponent)) = scientific.split_once('e') else { return scientific.replace("inf", "Infinity") };
    let add_decimal_point = |digits: &str| if digits.contains('.') { digits.to_owned() } else { format!("{digits}.0") };
    match exponent.parse() {
        Ok(-3..7) => add_decimal_point(&number.to_string()),
        _ => format!("{}E{exponent}", add_decimal_point(digits)),
    }
}

fn write_list<T>(items: &[T], [open, close]: &[u8; 2], output: &mut Vec<u8>, write_item: impl Fn(&T, &mut Vec<u8>)) {
    output.push(*open);
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            output.push(b',');
        }
        write_item(item, output);
    }
    output.push(*close);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_formatted_as_in_java() {
        for (number, expected) in [
            (1.0, "1.0"),
            (0.001, "0.001"),
            (0.0001, "1.0E-4"),
            (9_999_999.0, "9999999.0"),
            (1e7, "1.0E7"),
            (f64::NEG_INFINITY, "\"-Infinity\""),
        ] {
            assert_eq!(Datum::Double(number).to_json(), expected.as_bytes(), "{number}");
        }
    }

    #[test]
    fn json_has_jacksons_escapes_and_base64_bytes() {
        let items = vec![Datum::from_text("é\n\u{1f600}"), Datum::Bytes(vec![1_u8, 2].into()), Datum::Null];
        let datum = Datum::Struct(vec![("a".into(), Datum::Array(items))]);
        assert_eq!(datum.as_text().unwrap(), r#"{"a":["é\n\uD83D\uDE00","AQI=",null]}"#);
    }
}
