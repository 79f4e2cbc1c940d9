//! Conditions that narrow a search. A collation or a time zone may match extra rows, so callers check each row again.

use jiff::{SignedDuration, Timestamp};
use outboxd_core::Event;
use uuid::Uuid;

use super::cells::build_read_expression;
use super::{EVENT_FIELDS, RowDecoder};
use crate::sql::{ColumnType, Session, Sql, Value, encode_binary, sql};
use crate::{ColumnRole, Result};

impl RowDecoder {
    /// Returns the condition for rows whose column for `role` decodes to `text`.
    pub fn build_equality_condition(&self, role: ColumnRole, text: &str) -> Sql {
        let Some(column) = self.mapping.get(role).filter(|_| !text.contains('\0')) else { return "FALSE".into() };
        let is_dynamic_key = role == ColumnRole::Id && self.has_dynamic_key();
        let (column, value) = match column.column_type {
            column_type if is_dynamic_key && column_type != ColumnType::Binary => {
                return self.build_id_condition(&self.parse_id(text));
            }
            ColumnType::Integer(_) if column.declared_type.contains("unsigned") => {
                (column.sql.clone(), text.parse::<u64>().ok().map(Sql::from))
            }
            ColumnType::Integer(_) => (column.sql.clone(), text.parse::<i64>().ok().map(Sql::from)),
            ColumnType::Uuid => {
                (column.sql.clone(), Uuid::try_parse(text).ok().map(|id| Sql::bind_text(id.to_string())))
            }
            ColumnType::Binary => {
                // A column of a fixed width pads its bytes with zeros.
                let bytes = encode_binary(text);
                let end = Value::Bytes([&bytes[..], &[1]].concat());
                let start = Value::Bytes(bytes);
                let range = sql!("{column} >= {start} AND {column} < {end}", column = &column.sql, start, end);
                let has_id = is_dynamic_key.then(|| self.build_id_condition(&self.parse_id(text)));
                return sql!("({any})", any = Sql::join([range].into_iter().chain(has_id), " OR "));
            }
            _ if role == ColumnRole::Id => (column.as_text(self.dialect), Some(self.bind_id(&self.parse_id(text)))),
            _ => (column.as_text(self.dialect), Some(Sql::bind_text(text))),
        };
        value.map_or("FALSE".into(), |value| sql!("{column} = {value}", column, value))
    }

    /// Returns a condition that matches at least the rows created between `since` and `until`.
    pub fn build_time_range_condition(&self, since: Option<Timestamp>, until: Option<Timestamp>) -> Sql {
        const MAX_ZONE_OFFSET: SignedDuration = SignedDuration::from_hours(26);
        let mut bounds = vec![Sql::from("TRUE")];
        if let Some(column) =
            self.mapping.get(ColumnRole::OccurredAt).filter(|column| self.timestamp_codec.has_time_type(column))
        {
            let margin = if self.get_time_zone().is_some() { MAX_ZONE_OFFSET } else { SignedDuration::ZERO };
            let build_bound = |time: Option<Timestamp>, margin, operator: &'static str| {
                let value =
                    self.timestamp_codec.encode_micros(column, time?.checked_add(margin).ok()?.as_microsecond());
                Some(sql!("{column} {operator} {value}", column = &column.sql, operator, value))
            };
            bounds.extend(build_bound(since, -margin, ">=").into_iter().chain(build_bound(until, margin, "<=")));
        }
        Sql::join(bounds, " AND ")
    }

    /// Passes each row to `visit`, as an event with only its id and the fields in `roles`. `clauses` follow the table
    /// name in the query.
    pub async fn scan_partial_events(
        &self,
        session: &mut Session,
        roles: &[ColumnRole],
        clauses: Sql,
        mut visit: impl FnMut(Event) -> Result<()> + Send,
    ) -> Result<()> {
        let build_expression = |role| {
            let column = self.mapping.get(role).filter(|_| role == ColumnRole::Id || roles.contains(&role));
            column.map_or("NULL".into(), |column| build_read_expression(self.dialect, role, column))
        };
        let columns = Sql::join(EVENT_FIELDS.map(build_expression), ", ");
        let query = sql!("SELECT {columns} FROM {table} {clauses}", columns, table = &self.table.sql, clauses);
        session.try_for_each_row(&query, |row| self.decode_event(row).and_then(&mut visit)).await
    }
}
