//! Converts values of any column type to text, and back.

use compact_str::ToCompactString;
use outboxd_core::{Error, SmallString};
use uuid::Uuid;

use super::keys::{BLOB_KEY_PREFIX, TEXT_KEY_PREFIX, UNSUPPORTED_KEY};
use crate::catalog::Column;
use crate::sql::{Cell, ColumnType, Dialect, Sql, Value, encode_binary, sql};
use crate::{ColumnRole, Result};

/// Hibernate 5 stores a UUID in `binary(255)`, which pads it with zeros.
pub const PADDED_UUID_BYTES: usize = 255;

/// Returns an expression for `column` whose value [`decode_text`] accepts, or `timestamps::decode_micros` if `role` is
/// the creation time.
pub fn build_read_expression(dialect: &Dialect, role: ColumnRole, column: &Column) -> Sql {
    let value = match column.column_type {
        ColumnType::Integer(_) | ColumnType::Uuid | ColumnType::Binary => column.sql.clone(),
        ColumnType::ZonedTimestamp | ColumnType::LocalTimestamp if role == ColumnRole::OccurredAt => column.sql.clone(),
        _ => column.as_text(dialect),
    };
    match dialect.read_dynamic_key {
        Some(template) if role == ColumnRole::Id && !column.is_auto_increment => sql!(
            template,
            column = &column.sql,
            value,
            is_binary = if column.column_type == ColumnType::Binary { "TRUE" } else { "FALSE" },
            blob_prefix = BLOB_KEY_PREFIX,
            text_prefix = TEXT_KEY_PREFIX,
            unsupported = UNSUPPORTED_KEY
        ),
        _ => value,
    }
}

/// Returns the first `N` of `cells`, to be destructured where the column types are only known at run time.
pub fn get_leading_cells<'a, const N: usize>(cells: &[Cell<'a>]) -> Result<[Cell<'a>; N]> {
    cells
        .first_chunk()
        .copied()
        .ok_or_else(|| Error::unavailable(format!("the server's reply has fewer than {N} columns")))
}

/// Decodes `cell` as text, or as a UUID if `is_binary` and it is one. For invalid UTF-8, the error is the lossy text.
#[inline]
pub fn decode_text(cell: Cell<'_>, is_binary: bool) -> std::result::Result<Option<SmallString>, SmallString> {
    match cell {
        Cell::Null => Ok(None),
        Cell::Int(number) | Cell::Time(number) => Ok(Some(number.to_compact_string())),
        Cell::Bytes(bytes) if is_binary && let Some(uuid) = decode_uuid(bytes) => Ok(Some(format_uuid(uuid))),
        Cell::Bytes(bytes) => SmallString::from_utf8(bytes).map(Some).map_err(|_| SmallString::from_utf8_lossy(bytes)),
        // The lossy text is stored with the held event, and the database's encoding may lack any non-ASCII character.
        Cell::Unconvertible(bytes) => {
            let decode_byte = |byte: &u8| if byte.is_ascii() { char::from(*byte) } else { char::REPLACEMENT_CHARACTER };
            Err(bytes.iter().map(decode_byte).collect())
        }
    }
}

/// Formats `uuid` in lowercase with hyphens.
pub fn format_uuid(uuid: Uuid) -> SmallString {
    SmallString::new(uuid.hyphenated().encode_lower(&mut Uuid::encode_buffer()))
}

/// Decodes a UUID of 16 bytes, or one that is padded with zeros to [`PADDED_UUID_BYTES`].
pub fn decode_uuid(bytes: &[u8]) -> Option<Uuid> {
    let (uuid, padding) = bytes.split_first_chunk()?;
    (padding.is_empty() || padding == [0; PADDED_UUID_BYTES - size_of::<Uuid>()]).then(|| Uuid::from_bytes(*uuid))
}

/// Binds `text` as a value for `column`. It is the inverse of [`decode_text`].
pub fn bind_text(column: &Column, text: &str) -> Sql {
    match column.column_type {
        ColumnType::Binary => Value::Bytes(encode_binary(text)).into(),
        _ => Sql::bind_text(text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sixteen_bytes_are_uuid_only_in_binary_column() {
        let cell = Cell::Bytes(b"0123456789abcdef");
        assert_eq!(decode_text(cell, true), Ok(Some("30313233-3435-3637-3839-616263646566".into())));
        assert_eq!(decode_text(cell, false), Ok(Some("0123456789abcdef".into())));
    }

    #[test]
    fn null_number_and_invalid_text_are_decoded() {
        assert_eq!(decode_text(Cell::Null, false), Ok(None));
        assert_eq!(decode_text(Cell::Int(-7), false), Ok(Some("-7".into())));
        assert_eq!(decode_text(Cell::Bytes(b"a\xff"), false), Err("a\u{fffd}".into()));
        assert_eq!(decode_text(Cell::Unconvertible(b"a\xc9\xa1"), false), Err("a\u{fffd}\u{fffd}".into()));
    }

    #[test]
    fn uuid_padding_must_be_complete_and_zero() {
        let mut bytes = [0; PADDED_UUID_BYTES];
        bytes[15] = 1;
        assert_eq!(decode_uuid(&bytes), Some(Uuid::from_u128(1)));
        assert_eq!(decode_uuid(&bytes[..17]), None);
        bytes[16] = 1;
        assert_eq!(decode_uuid(&bytes), None);
    }

    #[test]
    fn too_few_cells_are_transient_error() {
        let cells = [Cell::Int(1), Cell::Null];
        assert!(matches!(get_leading_cells::<1>(&cells), Ok([Cell::Int(1)])));
        assert!(get_leading_cells::<3>(&cells).is_err_and(|error| error.is_transient()));
    }
}
