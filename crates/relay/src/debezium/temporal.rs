//! Converts dates and times from a server's text to Debezium's representations.

use jiff::Timestamp;
use jiff::civil::{Date, DateTime};
use jiff::tz::Offset;

const MICROS_PER_DAY: i64 = 86_400_000_000;

/// Parses a date as days since 1970.
pub fn parse_epoch_days(text: &str) -> Option<i64> {
    Some(to_epoch_micros(text.parse::<Date>().ok()?.into())? / MICROS_PER_DAY)
}

/// Parses a date and time as microseconds since 1970. A value with no time zone is treated as UTC.
pub fn parse_epoch_micros(text: &str) -> Option<i64> {
    to_epoch_micros(text.parse().ok()?)
}

/// Parses a time as microseconds. A MySQL time may be negative, or longer than a day.
pub fn parse_time_micros(text: &str) -> Option<i64> {
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let seconds = whole
        .split(':')
        .try_fold(0_i64, |total, part| total.checked_mul(60)?.checked_add(part.parse::<u16>().ok()?.into()))?;
    Some(sign * seconds.checked_mul(1_000_000)?.checked_add(format!("{fraction:0<6}").parse().ok()?)?)
}

/// Formats the timestamp `text` in UTC, with `digits` fractional digits.
pub fn format_utc_timestamp(text: &str, digits: usize) -> Option<String> {
    let instant = text.parse().ok().or_else(|| Timestamp::from_microsecond(parse_epoch_micros(text)?).ok())?;
    Some(format!("{instant:.digits$}"))
}

/// Uses civil time, whose range extends a day further than [`Timestamp`]'s, because 9999-12-31 is a common sentinel.
fn to_epoch_micros(date_time: DateTime) -> Option<i64> {
    date_time.duration_since(Offset::UTC.to_datetime(Timestamp::UNIX_EPOCH)).as_micros().try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_count_from_1970() {
        assert_eq!(parse_epoch_days("1969-12-31"), Some(-1));
        assert_eq!(parse_epoch_days("9999-12-31"), Some(2_932_896));
        assert_eq!(parse_epoch_days("0000-00-00"), None);
        assert_eq!(parse_epoch_micros("1970-01-01 00:00:01.5"), Some(1_500_000));
    }

    #[test]
    fn time_may_be_negative_or_longer_than_a_day() {
        assert_eq!(parse_time_micros("-00:00:01.25"), Some(-1_250_000));
        assert_eq!(parse_time_micros("838:59:59"), Some(3_020_399_000_000));
    }

    #[test]
    fn timestamp_is_formatted_in_utc() {
        assert_eq!(format_utc_timestamp("2024-01-01 02:00:00.5+02", 3).unwrap(), "2024-01-01T00:00:00.500Z");
        assert_eq!(format_utc_timestamp("2024-01-01 02:00:00", 0).unwrap(), "2024-01-01T02:00:00Z");
    }
}
