//! Converts a value from the server's text to Debezium's representation.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE};
use num_bigint::BigInt;

use super::json_text::compact_json;
use super::{BinaryMode, Datum, DebeziumConfig, DecimalMode, temporal};
use crate::sql::{Cell, ValueType};

impl ValueType {
    /// Converts `cell`. A value that the type cannot represent, such as an infinite date, remains the server's text.
    /// Returns `None` if that text is not UTF-8.
    pub fn convert_cell<'a>(&self, cell: Cell<'a>, settings: &DebeziumConfig) -> Option<Datum<'a>> {
        Some(match (self, cell) {
            (_, Cell::Null) => Datum::Null,
            (Self::Integer(_), Cell::Int(number)) => Datum::Integer(number.into()),
            (_, Cell::Int(number) | Cell::Time(number)) => self.convert_text(number.to_string().into(), settings),
            (Self::Bytes, Cell::Bytes(bytes)) => encode_binary(bytes.into(), settings),
            (_, Cell::Bytes(bytes)) => self.convert_text(std::str::from_utf8(bytes).ok()?.into(), settings),
            (_, Cell::Unconvertible(_)) => return None,
        })
    }

    fn convert_text<'a>(&self, text: Cow<'a, str>, settings: &DebeziumConfig) -> Datum<'a> {
        self.try_convert_text(&text, settings).unwrap_or(Datum::Text(text))
    }

    fn try_convert_text(&self, text: &str, settings: &DebeziumConfig) -> Option<Datum<'static>> {
        let convert_micros =
            |micros: i64, digits| Datum::Integer(if digits <= 3 { micros.div_euclid(1000) } else { micros }.into());
        Some(match *self {
            Self::Text | Self::Uuid | Self::Json | Self::Bytes | Self::Other => return None,
            Self::Bool => Datum::Bool(["t", "true", "1", "\x01"].contains(&text)),
            Self::Integer(_) => Datum::Integer(text.parse().ok()?),
            Self::Float => Datum::Float(text.parse().ok()?),
            Self::Double => Datum::Double(text.parse().ok()?),
            Self::Decimal(size) => parse_decimal(text, size.is_some(), settings.decimal_mode)?,
            Self::PaddedText(length) => {
                Datum::from_text(text.to_owned() + &" ".repeat(length.checked_sub(text.chars().count())?))
            }
            Self::CompactJson => Datum::from_text(compact_json(text)),
            Self::HexBytes => encode_binary(hex::decode(text.strip_prefix("\\x")?).ok()?.into(), settings),
            Self::Bits(bits) => {
                Datum::Bytes(text.parse::<u64>().ok()?.to_le_bytes().get(..bits.div_ceil(8))?.to_vec().into())
            }
            Self::Date => Datum::Integer(temporal::parse_epoch_days(text).filter(|_| !text.ends_with("BC"))?.into()),
            Self::Time(digits) => convert_micros(temporal::parse_time_micros(text)?, digits),
            Self::LocalTimestamp(digits) => convert_micros(temporal::parse_epoch_micros(text)?, digits),
            Self::Instant(digits) => Datum::from_text(temporal::format_utc_timestamp(text, digits)?),
            Self::Array(ref item_type) => {
                parse_array(&mut text.split_once('{')?.1.chars().peekable(), item_type, settings)?
            }
        })
    }
}

fn encode_binary<'a>(bytes: Cow<'a, [u8]>, settings: &DebeziumConfig) -> Datum<'a> {
    match settings.binary_mode {
        BinaryMode::Bytes => Datum::Bytes(bytes),
        BinaryMode::Base64 => Datum::from_text(BASE64_STANDARD.encode(bytes)),
        BinaryMode::UrlSafeBase64 => Datum::from_text(BASE64_URL_SAFE.encode(bytes)),
        BinaryMode::Hex => Datum::from_text(hex::encode(bytes)),
    }
}

fn parse_decimal(text: &str, has_fixed_scale: bool, mode: DecimalMode) -> Option<Datum<'static>> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let fraction = if has_fixed_scale { fraction } else { fraction.trim_end_matches('0') };
    let digits = || Some([whole, fraction].concat().parse::<BigInt>().ok()?.to_signed_bytes_be());
    Some(match mode {
        DecimalMode::String => return None,
        DecimalMode::Double => Datum::Double(text.parse().ok()?),
        DecimalMode::Precise if has_fixed_scale => Datum::Decimal(text.into(), digits()?),
        DecimalMode::Precise => Datum::Struct(vec![
            ("scale".into(), Datum::Integer(fraction.len() as i128)),
            ("value".into(), Datum::Bytes(digits()?.into())),
        ]),
    })
}

/// Parses a PostgreSQL array literal. `text` starts just after the opening brace.
fn parse_array(
    text: &mut std::iter::Peekable<std::str::Chars<'_>>,
    item_type: &ValueType,
    settings: &DebeziumConfig,
) -> Option<Datum<'static>> {
    let mut items = Vec::new();
    while text.next_if_eq(&'}').is_none() {
        items.push(match text.next()? {
            '{' => parse_array(text, item_type, settings)?,
            '"' => {
                let next_unescaped = || {
                    text.next()
                        .filter(|next| *next != '"')
                        .and_then(|next| if next == '\\' { text.next() } else { Some(next) })
                };
                item_type.convert_text(std::iter::from_fn(next_unescaped).collect(), settings)
            }
            first => match [first]
                .into_iter()
                .chain(std::iter::from_fn(|| text.next_if(|next| !",}".contains(*next))))
                .collect()
            {
                Cow::<str>::Owned(word) if word == "NULL" => Datum::Null,
                word => item_type.convert_text(word, settings),
            },
        });
        text.next_if_eq(&',');
    }
    Some(Datum::Array(items))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn server_text_is_converted_to_debeziums_json() {
        let settings = DebeziumConfig {
            decimal_mode: DecimalMode::Precise,
            binary_mode: BinaryMode::Hex,
            ..DebeziumConfig::default()
        };
        for (value_type, text, expected_json) in [
            (ValueType::Decimal(Some((10, 2))), "1.28", r#""AIA=""#),
            (ValueType::Decimal(None), "-0.10", r#"{"scale":1,"value":"/w=="}"#),
            (ValueType::PaddedText(3), "é", r#""é  ""#),
            (ValueType::HexBytes, r"\x01ff", r#""01ff""#),
            (ValueType::Bits(9), "256", r#""AAE=""#),
            (ValueType::Time(3), "00:00:01.5", "1500"),
            (ValueType::Time(6), "00:00:01.5", "1500000"),
            (ValueType::Date, "infinity", r#""infinity""#),
            (ValueType::Array(Box::new(ValueType::Text)), r#"{NULL,"NULL","a\",b"}"#, r#"[null,"NULL","a\",b"]"#),
            (ValueType::Array(Box::new(ValueType::Integer(32))), "{{1,2},{3,4}}", "[[1,2],[3,4]]"),
        ] {
            let json = value_type.convert_cell(Cell::Bytes(text.as_bytes()), &settings).unwrap().to_json();
            assert_eq!(String::from_utf8(json).unwrap(), expected_json, "{value_type:?} {text}");
        }
    }
}
