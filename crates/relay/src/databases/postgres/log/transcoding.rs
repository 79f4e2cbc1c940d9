//! Converts logged rows to UTF-8, where the server's conversion could fail. See [`encoding`](super::super::encoding).

use bytes::{BufMut, Bytes};

use super::pgoutput::{self, Datum, UNCONVERTIBLE_TAG};
use crate::catalog::Column;
use crate::databases::bytes::{ByteReader, DecodeResult};
use crate::databases::postgres::encoding::CodePage;
use crate::pipeline::Pipeline;
use crate::sql::ColumnType;

/// Whether all the text that the relay uses can be found in the logged rows of `pipeline`. The binary form of an array
/// or a composite has text at offsets that only the server knows.
pub fn can_convert_rows(pipeline: &Pipeline) -> bool {
    const SCALAR_TYPES: [&str; 6] = ["json", "jsonb", "character", "numeric", "date", "double precision"];
    let is_scalar = |column: &Column| {
        let type_name = column.declared_type.split('(').next().unwrap_or_default();
        column.column_type != ColumnType::Other
            || (SCALAR_TYPES.contains(&type_name) && !column.declared_type.ends_with(']'))
    };
    pipeline.get_outbox().is_none_or(|outbox| outbox.row_decoder.iter_field_columns().flatten().all(is_scalar))
}

/// Returns `tuples` with its text in UTF-8. `is_text_column` takes the index of a value that is in binary form.
pub fn convert_tuples(
    tuples: &[u8],
    code_page: &CodePage,
    is_text_column: impl Fn(usize) -> bool,
) -> DecodeResult<Bytes> {
    let put_text = |output: &mut Vec<u8>, tag: u8, text: &[u8]| match code_page.convert_to_utf8(text) {
        Some(converted_text) => put_value(output, tag, &converted_text),
        None => put_value(output, UNCONVERTIBLE_TAG, text),
    };
    let mut input = ByteReader(tuples);
    let mut output = Vec::with_capacity(tuples.len());
    let mut values = Vec::new();
    while !input.0.is_empty() {
        output.put_u8(pgoutput::parse_tuple(&mut input, &mut values)?);
        output.put_u16(values.len() as u16);
        for (index, value) in values.iter().enumerate() {
            match *value {
                Datum::Null => output.put_u8(b'n'),
                Datum::Unchanged => output.put_u8(b'u'),
                Datum::Text(text) => put_text(&mut output, b't', text),
                Datum::Binary(text) if is_text_column(index) => put_text(&mut output, b'b', text),
                Datum::Unconvertible(text) => put_value(&mut output, UNCONVERTIBLE_TAG, text),
                Datum::Binary(bytes) => put_value(&mut output, b'b', bytes),
            }
        }
    }
    Ok(output.into())
}

fn put_value(output: &mut Vec<u8>, tag: u8, bytes: &[u8]) {
    output.put_u8(tag);
    output.put_u32(bytes.len() as u32);
    output.put_slice(bytes);
}
