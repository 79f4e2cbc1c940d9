//! Checks the time zone in which a column without a zone is read.

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use super::Inspection;
use super::sample::{build_time_expression, read_sample};
use crate::catalog::{Column, Table};
use crate::outbox::mapping::Mapping;
use crate::outbox::question::{Impact, Question};
use crate::outbox::{Outbox, timestamps};
use crate::sql::{ColumnType, Session};
use crate::{ColumnRole, Result};

const TIME_ZONE_SETTING: &str = "time_zone";
const MICROS_PER_SECOND: i64 = 1_000_000;
/// Less than the smallest difference between two zones, and more than that between two clocks.
const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(10);
/// No zone explains a time that is further in the future.
const MAX_ZONE_DIFFERENCE: SignedDuration = SignedDuration::from_hours(26);

/// The latest sampled value of a time column.
struct LatestTime {
    /// How far it is ahead of the database's clock if it is read as UTC. Negative for a time in the past.
    lead_as_utc: SignedDuration,
    /// The current offset of the zone in which the column is read.
    zone_offset: SignedDuration,
}

impl Inspection<'_> {
    /// Asks for `time_zone` if the latest creation time suggests that the column is read in the wrong zone.
    pub(super) async fn check_time_zone(&mut self, session: &mut Session) -> Result<()> {
        let Some(column) =
            self.mapping.get(ColumnRole::OccurredAt).filter(|column| column.column_type == ColumnType::LocalTimestamp)
        else {
            return Ok(());
        };
        let zone = self.timestamp_codec.get_time_zone(column);
        let latest = read_latest_time(session, self.table, &self.mapping, self.is_first_run, column, zone).await?;
        let Some(LatestTime { lead_as_utc, zone_offset }) = latest else { return Ok(()) };
        let label = format!("{}.{}", self.table, column.name);
        let is_explicit = self.config.time_zone.is_some();
        let lead = lead_as_utc - zone_offset;
        // In an outbox that is in use, an older row is more likely the last one before an idle period.
        let max_utc_age = if self.is_first_run { zone_offset } else { MAX_CLOCK_SKEW };
        let is_recent_as_utc = -max_utc_age < lead_as_utc && lead_as_utc <= MAX_CLOCK_SKEW;
        let message = if lead > MAX_CLOCK_SKEW {
            format!("{label} is {lead:#} in the future, so events' times and ages are wrong")
        } else if !is_explicit && zone_offset > MAX_CLOCK_SKEW && is_recent_as_utc {
            format!(
                "the latest {label} is {:#} old in the time zone of the URL and {:#} old in UTC, in which Hibernate stores an Instant",
                -lead,
                (-lead_as_utc).max(SignedDuration::ZERO)
            )
        } else {
            return Ok(());
        };
        let impact = if is_explicit { Impact::Suspicious } else { Impact::Misread };
        let hint = "Set time_zone to the zone that the application writes it in, such as UTC or Asia/Seoul";
        let question = Question::new(impact, "time_zone_mismatch", message, hint)
            .with_guess(TIME_ZONE_SETTING, guess_zone(lead_as_utc));
        self.questions.push(question);
        Ok(())
    }
}

impl Outbox {
    /// Returns how much younger a row may be than its `column` says. A zone from the URL may not apply to the column,
    /// since Hibernate stores an `Instant` as UTC whatever the URL says.
    pub async fn get_age_uncertainty(&self, session: &mut Session, column: &Column) -> Result<SignedDuration> {
        let Some(zone) = self.row_decoder.get_zone_from_url(column) else { return Ok(SignedDuration::ZERO) };
        let latest =
            read_latest_time(session, &self.table, &self.row_decoder.mapping, false, column, Some(zone)).await?;
        // A time that would be in the future as UTC proves that the column has local times.
        let is_local = latest.is_some_and(|latest| latest.lead_as_utc > MAX_CLOCK_SKEW);
        let offset = get_offset(Some(zone), Timestamp::now());
        Ok(if is_local { SignedDuration::ZERO } else { offset.max(SignedDuration::ZERO) })
    }
}

async fn read_latest_time(
    session: &mut Session,
    table: &Table,
    mapping: &Mapping,
    is_first_run: bool,
    column: &Column,
    zone: Option<&TimeZone>,
) -> Result<Option<LatestTime>> {
    let expressions = [build_time_expression(session, column)];
    let sample =
        read_sample(session, table, mapping, is_first_run, &expressions, |[time]| timestamps::decode_micros(time))
            .await?;
    let now_micros = session.read_clock_micros().await?;
    let get_lead = |micros: i64| SignedDuration::from_secs(micros.saturating_sub(now_micros) / MICROS_PER_SECOND);
    let lead_as_utc = sample.into_iter().flatten().map(get_lead).filter(|lead| *lead <= MAX_ZONE_DIFFERENCE).max();
    let zone_offset = get_offset(zone, Timestamp::from_microsecond(now_micros).unwrap_or_default());
    Ok(lead_as_utc.map(|lead_as_utc| LatestTime { lead_as_utc, zone_offset }))
}

fn get_offset(zone: Option<&TimeZone>, time: Timestamp) -> SignedDuration {
    SignedDuration::from_secs(zone.map_or(0, |zone| zone.to_offset(time).seconds()).into())
}

/// Returns UTC, or else the nearest offset in whole hours at which the latest row is not in the future.
fn guess_zone(lead_as_utc: SignedDuration) -> String {
    if lead_as_utc <= MAX_CLOCK_SKEW {
        return "UTC".into();
    }
    format!("+{:02}:00", (lead_as_utc - MAX_CLOCK_SKEW).as_hours() + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guessed_zone_is_smallest_offset_that_explains_lead() {
        for (lead_minutes, expected) in [(-600, "UTC"), (10, "UTC"), (11, "+01:00"), (535, "+09:00"), (545, "+09:00")] {
            assert_eq!(guess_zone(SignedDuration::from_mins(lead_minutes)), expected, "{lead_minutes}");
        }
    }
}
