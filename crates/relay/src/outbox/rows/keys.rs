//! Converts a primary key to a [`RowId`], and row ids to SQL conditions.

use outboxd_core::{Error, RowId};
use uuid::Uuid;

use super::RowDecoder;
use super::cells::{bind_text, build_read_expression, decode_text, format_uuid, get_leading_cells};
use crate::sql::{Cell, ColumnType, Session, Sql, Value, sql};
use crate::{ColumnRole, Result};

/// Precedes the hexadecimal form of a text primary key that is not UTF-8. Such ids are stored and published.
/// In the id of a text that itself starts with the prefix, the prefix is doubled.
const INVALID_TEXT_PREFIX: &str = "invalid-utf8:";
/// Precedes the hexadecimal form of a blob in a non-binary primary key. Such ids are stored and published.
/// In the id of a text that itself starts with the prefix, the prefix is doubled.
pub const BLOB_KEY_PREFIX: &str = "blob-key:";
/// Precedes a text in a binary primary key. Such ids are stored and published.
pub const TEXT_KEY_PREFIX: &str = "text-key:";
/// Is read instead of a primary key that cannot be bound again. No other key is read as this text.
pub const UNSUPPORTED_KEY: &str = "blob-key:unsupported";
const MAX_IDS_PER_CONDITION: usize = 4096;

impl RowDecoder {
    /// Returns the expression whose value [`Self::decode_row_id`] accepts.
    pub fn build_id_expression(&self) -> Sql {
        build_read_expression(self.dialect, ColumnRole::Id, self.mapping.get_id_column())
    }

    /// Returns the plain condition `id = value` for one row.
    pub fn build_id_condition(&self, row_id: &RowId) -> Sql {
        sql!("{id} = {value}", id = &self.mapping.get_id_column().sql, value = self.bind_id(row_id))
    }

    /// Returns conditions, one per write statement, that together match exactly `ids`.
    pub fn build_chunked_id_conditions(&self, ids: &[RowId]) -> Vec<Sql> {
        let mut sorted_ids = ids.to_vec();
        // Confirmations come in any order, and runs of consecutive ids must not be split between statements.
        sorted_ids.sort_unstable();
        sorted_ids
            .chunks(MAX_IDS_PER_CONDITION)
            .map(|ids| self.build_id_list_condition(ids, self.dialect.prefers_id_ranges))
            .collect()
    }

    /// Returns those of `ids` that a query of `table` finds, with `suffix` appended to its WHERE condition.
    pub async fn filter_ids(
        &self,
        session: &mut Session,
        table: &Sql,
        ids: &[RowId],
        suffix: &Sql,
    ) -> Result<Vec<RowId>> {
        let mut matching_ids = Vec::new();
        for id_condition in self.build_chunked_id_conditions(ids) {
            let query = sql!(
                "SELECT {id} FROM {table} WHERE {ids} {suffix}",
                id = self.build_id_expression(),
                table,
                ids = id_condition,
                suffix
            );
            let collect_id = |id| {
                matching_ids.push(id);
                Ok(())
            };
            self.scan_row_ids(session, &query, collect_id).await?;
        }
        Ok(matching_ids)
    }

    /// Passes each id to `visit`. The first column of `query` must be [`Self::build_id_expression`].
    pub async fn scan_row_ids(
        &self,
        session: &mut Session,
        query: &Sql,
        mut visit: impl FnMut(RowId) -> Result<()> + Send,
    ) -> Result<()> {
        let visit_row = |cells: &[Cell<'_>]| -> Result<()> {
            let [id] = get_leading_cells(cells)?;
            visit(self.decode_row_id(id)?)
        };
        session.try_for_each_row(query, visit_row).await
    }

    /// Decodes a primary key. Fails if it is NULL, or cannot be bound again.
    pub fn decode_row_id(&self, cell: Cell<'_>) -> Result<RowId> {
        match cell {
            Cell::Int(id) => Ok(RowId::Int(id)),
            Cell::Bytes(bytes) if bytes == UNSUPPORTED_KEY.as_bytes() && self.has_dynamic_key() => {
                let message = format!("a primary key in {} is a REAL that cannot be matched as text", self.table);
                let hint = "Give that row an integer, text or blob key. Its key has typeof(...) = 'real'";
                Err(Error::needs_operator("invalid_primary_key", message, hint))
            }
            Cell::Bytes(bytes) if self.is_binary.primary_key && self.has_dynamic_key() => {
                Ok(RowId::Text(match str::from_utf8(bytes) {
                    Ok(text) => Uuid::try_parse(text).map_or_else(|_| text.into(), format_uuid),
                    Err(_) => {
                        let text = bytes.strip_prefix(TEXT_KEY_PREFIX.as_bytes()).unwrap_or(bytes);
                        format!("{INVALID_TEXT_PREFIX}{}", hex::encode(text)).into()
                    }
                }))
            }
            Cell::Bytes(bytes) if self.is_binary.primary_key && bytes.len() != size_of::<Uuid>() => {
                Ok(RowId::Text(hex::encode(bytes).into()))
            }
            _ => match (decode_text(cell, self.is_binary.primary_key), cell) {
                (Ok(Some(text)), _) if text.starts_with(INVALID_TEXT_PREFIX) => {
                    Ok(RowId::Text(format!("{INVALID_TEXT_PREFIX}{text}").into()))
                }
                (Ok(Some(text)), _) => Ok(RowId::Text(text)),
                (Err(_), Cell::Bytes(bytes) | Cell::Unconvertible(bytes)) if !self.is_binary.primary_key => {
                    // The read expression may have doubled the prefix.
                    let original_bytes = bytes.strip_prefix(BLOB_KEY_PREFIX.as_bytes());
                    let bytes = original_bytes.filter(|_| self.has_dynamic_key()).unwrap_or(bytes);
                    Ok(RowId::Text(format!("{INVALID_TEXT_PREFIX}{}", hex::encode(bytes)).into()))
                }
                _ => {
                    let message = format!("a primary key in {} is NULL", self.table);
                    Err(Error::needs_operator("invalid_primary_key", message, "Correct that row"))
                }
            },
        }
    }

    /// Parses the text form of a [`RowId`].
    pub fn parse_id(&self, text: &str) -> RowId {
        let is_integer = match self.mapping.get_id_column().column_type {
            ColumnType::Integer(_) => true,
            ColumnType::Binary => self.has_dynamic_key() && hex::decode(text).is_err(),
            _ => false,
        };
        text.parse().ok().filter(|_| is_integer).map_or_else(|| RowId::Text(text.into()), RowId::Int)
    }

    /// Returns a condition that matches `ids`. With `use_ranges`, long runs of consecutive ids become BETWEEN terms.
    pub(super) fn build_id_list_condition(&self, ids: &[RowId], use_ranges: bool) -> Sql {
        const MIN_RANGE_LENGTH: usize = 64;
        let id = &self.mapping.get_id_column().sql;
        let mut sorted_ids: Vec<&RowId> = ids.iter().collect();
        sorted_ids.sort_unstable();
        let is_consecutive = |previous: &&RowId, next: &&RowId| {
            previous.as_int().is_some_and(|previous| previous.checked_add(1) == next.as_int() && previous < i64::MAX)
        };
        let mut terms = Vec::new();
        let mut single_ids = Vec::new();
        for run in sorted_ids.chunk_by(is_consecutive) {
            match run {
                [first, .., last] if use_ranges && run.len() >= MIN_RANGE_LENGTH => {
                    // A range of a dynamically typed key can also contain reals.
                    let template = if self.has_dynamic_key() {
                        "{id} BETWEEN {first} AND {last} AND {id} = CAST({id} AS integer)"
                    } else {
                        "{id} BETWEEN {first} AND {last}"
                    };
                    terms.push(sql!(template, id, first = first.as_int(), last = last.as_int()));
                }
                _ => single_ids.extend(run.iter().map(|row_id| self.bind_id(row_id))),
            }
        }
        if !single_ids.is_empty() {
            terms.push(sql!("{id} IN ({single_ids})", id, single_ids = Sql::join(single_ids, ",")));
        }
        sql!("({any})", any = Sql::join(terms, " OR "))
    }

    /// Returns `row_id` as a value for the id column.
    pub fn bind_id(&self, row_id: &RowId) -> Sql {
        let column = self.mapping.get_id_column();
        match row_id {
            RowId::Int(id) => (*id).into(),
            RowId::Text(id)
                if self.is_binary.primary_key
                    && self.has_dynamic_key()
                    && let Some(text) = id.strip_prefix(TEXT_KEY_PREFIX) =>
            {
                Sql::bind_text(text)
            }
            RowId::Text(id)
                if column.column_type == ColumnType::Binary
                    && let Ok(bytes) = hex::decode(id) =>
            {
                Value::Bytes(bytes).into()
            }
            RowId::Text(id)
                if let Some(digits) = id.strip_prefix(INVALID_TEXT_PREFIX)
                    && let Ok(bytes) = hex::decode(digits)
                    && !bytes.is_ascii() =>
            {
                sql!(self.dialect.text_from_bytes, bytes = Value::Bytes(bytes))
            }
            RowId::Text(id)
                if self.has_dynamic_key()
                    && let Some(digits) = id.strip_prefix(BLOB_KEY_PREFIX)
                    && let Ok(bytes) = hex::decode(digits) =>
            {
                Value::Bytes(bytes).into()
            }
            RowId::Text(id) => {
                let strip_doubled = |prefix: &str| id.strip_prefix(prefix).filter(|text| text.starts_with(prefix));
                let text = strip_doubled(BLOB_KEY_PREFIX).filter(|_| self.has_dynamic_key());
                bind_text(column, text.or_else(|| strip_doubled(INVALID_TEXT_PREFIX)).unwrap_or(id.as_str()))
            }
        }
    }

    /// Whether the primary key can store a value of any type, so that [`Self::build_id_expression`] adds prefixes.
    pub(super) fn has_dynamic_key(&self) -> bool {
        self.dialect.read_dynamic_key.is_some() && !self.mapping.get_id_column().is_auto_increment
    }
}
