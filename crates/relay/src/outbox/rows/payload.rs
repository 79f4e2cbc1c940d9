//! Payloads that are kept outside their rows, as large objects.

use outboxd_core::{Error, Event};

use super::RowDecoder;
use crate::Result;
use crate::catalog::Column;
use crate::sql::{LargeObjectSql, Session, Sql, sql};

/// The number of decimal digits in the largest OID, which is a `u32`.
const MAX_OID_DIGITS: usize = 10;

/// Where the bytes of a payload are stored.
pub enum PayloadStorage {
    /// In the payload column.
    Inline,
    /// In the large object whose OID is in the column.
    LargeObject(&'static LargeObjectSql),
    /// In the large object whose OID is the column's text. Text that is not a number is the payload itself.
    LargeObjectOrText(&'static LargeObjectSql),
    /// In the column's text. Text that is the OID of an existing large object is an error.
    Ambiguous(&'static LargeObjectSql),
}

impl PayloadStorage {
    /// Returns the expressions for the content and for the OID, or `None` if the payload is in the column. `max_bytes`
    /// truncates the content of a large object.
    pub fn build_expressions(&self, column: &Column, max_bytes: Option<usize>) -> Option<[Sql; 2]> {
        let column = &column.sql;
        let select_object = |objects: &LargeObjectSql, number: &Sql| match max_bytes {
            Some(length) => sql!(objects.content_prefix, number, length),
            None => sql!(objects.content, number),
        };
        let (content, number) = match self {
            Self::Inline | Self::Ambiguous(_) => return None,
            Self::LargeObject(objects) => (select_object(objects, column), column.clone()),
            Self::LargeObjectOrText(objects) => {
                let number = sql!(objects.id_from_text, column);
                let text = sql!(objects.text_bytes, column);
                let template = "CASE WHEN {number} IS NULL THEN {text} ELSE {content} END";
                (sql!(template, number = &number, text, content = select_object(objects, &number)), number)
            }
        };
        Some([content, sql!("CAST({number} AS bigint)", number)])
    }
}

impl RowDecoder {
    /// Fails if the storage is ambiguous and a payload is the OID of a large object, which is how Hibernate writes a
    /// `@Lob` to a text column.
    pub async fn require_no_large_object_ids(&self, session: &mut Session, events: &[Event]) -> Result<()> {
        let PayloadStorage::Ambiguous(objects) = self.payload_storage else { return Ok(()) };
        let parse_oid = |event: &Event| {
            let digits = event.payload.as_deref().filter(|payload| payload.len() <= MAX_OID_DIGITS)?;
            std::str::from_utf8(digits).ok()?.parse::<u32>().ok().map(i64::from)
        };
        let numbers: Vec<i64> = events.iter().filter_map(parse_oid).collect();
        if numbers.is_empty() {
            return Ok(());
        }
        let query = sql!(objects.existing_ids_query, numbers = Sql::join(numbers, ", "));
        let Some(number) = session.fetch_optional::<i64>(&query).await? else { return Ok(()) };
        Err(Error::invalid_config(
            "text_payload",
            format!("a payload in {} is {number}, which is also the number of a large object", self.table),
            "Set text_payload to large-object if the entity's payload is a @Lob, or to literal if the number is meant",
        )
        .with_code("ambiguous_large_object"))
    }
}
