//! Converts between timestamps and the representations that outbox columns use.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::{Offset, TimeZone};
use outboxd_core::Error;

use crate::catalog::Column;
use crate::sql::{Cell, ColumnType, Dialect, Sql};
use crate::{Config, Result};

const MICROS_PER_SECOND: i64 = 1_000_000;
const MICROS_PER_MILLISECOND: i64 = 1000;
const NANOS_PER_MICROSECOND: i64 = 1000;

/// Encodes timestamps for a column, according to its type and time zone.
#[derive(Clone)]
pub struct TimestampCodec {
    dialect: &'static Dialect,
    /// The time zone of columns whose type has none.
    zone: TimeZone,
    /// Whether the setting `time_zone` is set.
    pub is_zone_explicit: bool,
}

impl TimestampCodec {
    /// Takes the zone from `time_zone`, or else from the database URL, or else uses UTC. A table with the standard
    /// columns always uses UTC.
    pub fn new(dialect: &'static Dialect, config: &Config, has_standard_columns: bool) -> Result<Self> {
        let url_zone = config.database.get_parameter(&["servertimezone", "connectiontimezone"]);
        let is_zone_name = |name: &&str| !["local", "server"].contains(&name.to_lowercase().as_str());
        let zone = match (&config.time_zone, url_zone.filter(is_zone_name)) {
            _ if has_standard_columns => TimeZone::UTC,
            (Some(zone), _) => zone.clone(),
            (None, Some(name)) => crate::parse_time_zone(name).map_err(|message| {
                Error::invalid_config(
                    "database",
                    format!("in the URL, {message}"),
                    "Correct the time zone in the URL, or set time_zone",
                )
                .with_code("invalid_time_zone")
            })?,
            (None, None) => TimeZone::UTC,
        };
        Ok(Self { dialect, zone, is_zone_explicit: config.time_zone.is_some() })
    }

    /// Returns the zone of a local timestamp `column`, or `None` if its values need no conversion from UTC.
    pub fn get_time_zone(&self, column: &Column) -> Option<&TimeZone> {
        (column.column_type == ColumnType::LocalTimestamp && self.zone != TimeZone::UTC).then_some(&self.zone)
    }

    /// Whether `column` has a timestamp type. In any other type, one time has many possible formats and units.
    pub fn has_time_type(&self, column: &Column) -> bool {
        self.dialect.has_time_types
            && matches!(column.column_type, ColumnType::ZonedTimestamp | ColumnType::LocalTimestamp)
    }

    /// Returns the current time as a value for `column`.
    pub fn encode_now(&self, column: &Column) -> Sql {
        let now = Timestamp::now();
        let offset = self.get_time_zone(column).map_or(0, |zone| zone.to_offset(now).seconds());
        self.encode_micros(column, now.as_microsecond() + i64::from(offset) * MICROS_PER_SECOND)
    }

    /// Returns `micros` as a value for `column`. An integer of up to four bytes gets seconds, and a wider one gets
    /// milliseconds.
    pub fn encode_micros(&self, column: &Column, micros: i64) -> Sql {
        let datetime = Offset::UTC.to_datetime(Timestamp::from_microsecond(micros).unwrap_or_default());
        let text = datetime.strftime("%Y-%m-%d %H:%M:%S%.6f");
        match column.column_type {
            ColumnType::Integer(..=4) => (micros / MICROS_PER_SECOND).into(),
            ColumnType::Integer(_) => (micros / MICROS_PER_MILLISECOND).into(),
            ColumnType::ZonedTimestamp => Sql::bind_text(format!("{text}{}", self.dialect.utc_suffix)),
            _ => Sql::bind_text(text.to_string()),
        }
    }
}

/// Returns the microseconds since the Unix epoch, or `None` if `cell` is not a time.
pub fn decode_micros(cell: Cell<'_>) -> Option<i64> {
    match cell {
        Cell::Null | Cell::Unconvertible(_) => None,
        Cell::Time(micros) => Some(micros),
        // For years between 1973 and 5138, the magnitude of an epoch number determines its unit.
        Cell::Int(number) => match number.unsigned_abs() {
            ..100_000_000_000 => Some(number * MICROS_PER_SECOND),
            100_000_000_000..100_000_000_000_000 => Some(number * MICROS_PER_MILLISECOND),
            100_000_000_000_000..100_000_000_000_000_000 => Some(number),
            _ => Some(number / NANOS_PER_MICROSECOND),
        },
        Cell::Bytes(text) => {
            let text = std::str::from_utf8(text).ok()?;
            let parse_as_utc = |_| Offset::UTC.to_timestamp(text.parse::<DateTime>()?);
            text.parse::<Timestamp>().or_else(parse_as_utc).ok().map(Timestamp::as_microsecond)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_representations_decode_to_same_time() {
        let numbers = [1_796_115_600, 1_796_115_600_000, 1_796_115_600_000_000, 1_796_115_600_000_000_000];
        let texts = ["2026-12-01 09:00:00", "2026-12-01T09:00:00.000Z", "2026-12-01 18:00:00+09"];
        for cell in numbers.map(Cell::Int).into_iter().chain(texts.map(|text| Cell::Bytes(text.as_bytes()))) {
            assert_eq!(decode_micros(cell), Some(1_796_115_600_000_000), "{cell:?}");
        }
        assert_eq!(decode_micros(Cell::Bytes(b"soon")), None);
    }
}
