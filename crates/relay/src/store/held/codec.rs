//! Converts between a held event and the columns of its row in `outboxd_held`.

use outboxd_core::{Event, HeldEvent, HeldSeq, KeyHash, SmallString};

use super::HeldTable;
use crate::Result;
use crate::outbox::apply_size_limit;
use crate::sql::{Cell, FromRow, Session, Sql, define_row, sql};

/// An SQL expression that gives the payload if nothing else identifies the event, and otherwise NULL.
pub(in crate::store) const IDENTIFYING_PAYLOAD: &str =
    "CASE WHEN occurred_at IS NULL AND event_id = row_id THEN payload END";
const HELD_EVENT_COLUMNS: &str = "seq, lane, row_id, event_id, aggregate_type, aggregate_id, type, occurred_at, \
                                  headers, payload, flaw, destination, extras";
const HELD_EVENT_COLUMN_COUNT: usize = 13;
const HEADERS_COLUMN_INDEX: usize = 8;

define_row! {
    /// The values of [`HELD_EVENT_COLUMNS`], with their text still escaped.
    struct HeldEventRow {
        seq: HeldSeq,
        key_hash: i64,
        row_id: String,
        event_id: String,
        aggregate_type: Option<String>,
        aggregate_id: Option<String>,
        event_type: Option<String>,
        occurred_at: Option<i64>,
        headers: Option<String>,
        payload: Option<Vec<u8>>,
        decode_error: Option<String>,
        destination: Option<String>,
        extras: Option<String>,
    }
}

impl HeldTable {
    /// Runs `query`, which selects [`HELD_EVENT_COLUMNS`], optionally followed by the omitted byte count.
    pub(in crate::store) async fn fetch_held_events(
        &self,
        session: &mut Session,
        query: &Sql,
    ) -> Result<Vec<HeldEvent>> {
        session.fetch_with(query, |cells| self.decode_held_event(cells)).await
    }

    /// Returns a select list of [`HELD_EVENT_COLUMNS`] with the size limit applied, followed by the omitted byte count.
    pub(super) fn select_limited_columns(&self) -> Sql {
        let ([headers, payload], omitted_bytes) =
            apply_size_limit(["headers", "payload"], self.pipeline.max_event_bytes);
        let template = "seq, lane, row_id, event_id, aggregate_type, aggregate_id, type, occurred_at, {headers}, \
                        {payload}, flaw, destination, extras, {omitted_bytes}";
        sql!(template, headers, payload, omitted_bytes)
    }

    /// Returns an INSERT statement up to the end of its column list.
    pub(super) fn build_insert_prefix(&self) -> Sql {
        sql!(
            "INSERT INTO {table} (outbox, size, held_at, {columns})",
            table = &self.table,
            columns = HELD_EVENT_COLUMNS
        )
    }

    /// The values for [`Self::build_insert_prefix`]. `headers` replaces those of the event.
    pub(super) fn build_insert_values(
        &self,
        HeldEvent { seq, key_hash, event }: &HeldEvent,
        payload: Sql,
        headers: Option<Sql>,
        now: i64,
    ) -> Sql {
        let values = [
            self.outbox_key.clone(),
            (event.size() + event.omitted_bytes).into(),
            now.into(),
            (*seq).into(),
            key_hash.0.into(),
            Sql::bind_text(event.row.to_string()),
            escape_text(Some(&event.id)),
            escape_text(event.aggregate_type.as_deref()),
            escape_text(event.aggregate_id.as_deref()),
            escape_text(event.event_type.as_deref()),
            event.occurred_at.into(),
            headers.unwrap_or_else(|| escape_text(event.headers.as_deref())),
            payload,
            escape_text(event.decode_error.as_deref()),
            escape_text(event.destination.as_deref()),
            Sql::bind_optional_text((!event.extras.is_empty()).then(|| serde_json::json!(event.extras).to_string())),
        ];
        Sql::join(values, ",")
    }

    fn decode_held_event(&self, cells: &[Cell<'_>]) -> Result<HeldEvent> {
        let row = HeldEventRow::from_row(cells)?;
        // Absent or NULL if the query omitted nothing.
        let omitted_bytes = cells.get(HELD_EVENT_COLUMN_COUNT).and_then(|cell| cell.to_int()).unwrap_or(0);
        // The server copies oversized headers from the outbox row, so they were not validated when the event was held.
        let has_invalid_headers = match cells.get(HEADERS_COLUMN_INDEX) {
            Some(Cell::Bytes(bytes)) => std::str::from_utf8(bytes).is_err(),
            cell => matches!(cell, Some(Cell::Unconvertible(_))),
        };
        let headers_error = has_invalid_headers.then(|| "its headers is not UTF-8 text".to_owned());
        let event = Event {
            row: self.pipeline.parse_row_id(&row.row_id),
            id: unescape_text(&row.event_id).into(),
            aggregate_type: row.aggregate_type.as_deref().map(unescape_text).map(SmallString::from),
            aggregate_id: row.aggregate_id.as_deref().map(unescape_text).map(SmallString::from),
            event_type: row.event_type.as_deref().map(unescape_text).map(SmallString::from),
            occurred_at: row.occurred_at,
            headers: row.headers.as_deref().map(unescape_text),
            payload: row.payload,
            omitted_bytes: omitted_bytes as usize,
            decode_error: row.decode_error.as_deref().map(unescape_text).or(headers_error),
            destination: row.destination.as_deref().map(unescape_text).map(Into::into),
            extras: row.extras.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default(),
        };
        Ok(HeldEvent { seq: row.seq, key_hash: KeyHash(row.key_hash), event })
    }
}

/// Binds `text` with NUL characters escaped. Text from a binary column can contain NUL, which PostgreSQL cannot store.
pub(super) fn escape_text(text: Option<&str>) -> Sql {
    Sql::bind_optional_text(text.map(|text| text.replace('\x01', "\x01\x02").replace('\0', "\x01\x03")))
}

fn unescape_text(text: &str) -> String {
    text.replace("\x01\x03", "\0").replace("\x01\x02", "\x01")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nul_and_the_escape_character_round_trip() {
        for (text, stored) in
            [("plain", "plain"), ("a\0b", "a\x01\x03b"), ("\x01\x03", "\x01\x02\x03"), ("\x01\0", "\x01\x02\x01\x03")]
        {
            assert_eq!(escape_text(Some(text)).to_string(), format!("'{stored}'"));
            assert_eq!(unescape_text(stored), text);
        }
        assert_eq!(escape_text(None).to_string(), "NULL");
    }

    #[test]
    fn column_count_matches_the_column_list_and_the_row() {
        assert_eq!(HELD_EVENT_COLUMNS.split(',').count(), HELD_EVENT_COLUMN_COUNT);
        assert_eq!(HELD_EVENT_COLUMNS.split(", ").nth(HEADERS_COLUMN_INDEX), Some("headers"));
        assert!(HeldEventRow::from_row(&[Cell::Int(1); HELD_EVENT_COLUMN_COUNT]).is_ok());
        assert!(HeldEventRow::from_row(&[Cell::Int(1); HELD_EVENT_COLUMN_COUNT - 1]).is_err());
    }
}
