//! Converts text in other character sets to UTF-8. The server does the conversion, because its mapping tables differ
//! from the standard ones.

use super::values::Value;
use crate::Result;
use crate::sql::{Cell, Session, Sql, sql};

/// Converts each [`Value::NonUtf8Text`] of `values` in place. One that is too large to send becomes [`Value::Unknown`].
pub async fn convert_to_utf8(session: &mut Session, values: Vec<&mut Value<'static>>) -> Result<()> {
    const MAX_VALUES_PER_QUERY: usize = 500;
    const TARGET_QUERY_BYTES: usize = 1 << 20;
    const MAX_VALUE_BYTES: usize = 7 << 20;
    let mut values = values.into_iter().peekable();
    while values.peek().is_some() {
        let mut targets = Vec::new();
        let mut expressions = Vec::new();
        let mut total_bytes = 0;
        while let Some(value) =
            values.next_if(|_| targets.len() < MAX_VALUES_PER_QUERY && total_bytes < TARGET_QUERY_BYTES)
        {
            match std::mem::replace(value, Value::Unknown) {
                Value::NonUtf8Text(bytes, charset) if bytes.len() <= MAX_VALUE_BYTES => {
                    let digits = Sql::bind_text(hex::encode(&bytes));
                    let charset = Sql::quote_identifier(&charset, '`');
                    expressions.push(sql!("CONVERT(unhex({digits}) USING {charset})", digits, charset));
                    total_bytes += bytes.len();
                    targets.push(value);
                }
                Value::NonUtf8Text(..) => {}
                other => *value = other,
            }
        }
        let store_results = |cells: &[Cell<'_>]| {
            for (target, cell) in targets.iter_mut().zip(cells) {
                **target = cell.to_bytes().map_or(Value::Unknown, |text| Value::Bytes(text.into()));
            }
            Ok(())
        };
        if !expressions.is_empty() {
            session.fetch_with(&sql!("SELECT {values}", values = Sql::join(expressions, ", ")), store_results).await?;
        }
    }
    Ok(())
}
