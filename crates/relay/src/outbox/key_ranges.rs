//! Splits an unindexed search into id ranges, so that no statement keeps a snapshot or a lock for long.

use std::time::{Duration, Instant};

use super::{Outbox, get_leading_cells};
use crate::Result;
use crate::sql::{Cell, Session, Sql, sql};

/// Yields one SQL condition per id range. A table that is not ordered by an auto-increment id is a single range.
pub struct KeyRangeIterator {
    /// The id column, and the first and last id that no range has covered yet.
    remaining_ids: Option<(Sql, i64, i64)>,
    is_newest_first: bool,
    is_finished: bool,
    range_width: i64,
    last_yielded_at: Instant,
}

impl KeyRangeIterator {
    /// Creates an iterator that starts at the lowest id.
    pub async fn new_oldest_first(session: &mut Session, outbox: &Outbox) -> Result<Self> {
        let mut remaining_ids = None;
        if outbox.order.is_by_auto_increment_id() {
            let id = &outbox.row_decoder.mapping.get_id_column().sql;
            let table = &outbox.table.sql;
            let query = sql!("SELECT (SELECT min({id}) FROM {table}), (SELECT max({id}) FROM {table})", id, table);
            let read_bounds =
                |cells: &[Cell<'_>]| get_leading_cells(cells).map(|[first, last]| first.to_int().zip(last.to_int()));
            let id_bounds = session.fetch_with(&query, read_bounds).await?.pop().flatten();
            remaining_ids = id_bounds.map(|(first, last)| (id.clone(), first, last));
        }
        Ok(Self {
            remaining_ids,
            is_newest_first: false,
            is_finished: false,
            range_width: MIN_RANGE_WIDTH,
            last_yielded_at: Instant::now(),
        })
    }

    /// Creates an iterator that starts at the highest id.
    pub async fn new_newest_first(session: &mut Session, outbox: &Outbox) -> Result<Self> {
        Ok(Self { is_newest_first: true, ..Self::new_oldest_first(session, outbox).await? })
    }
}

impl Iterator for KeyRangeIterator {
    type Item = Sql;

    /// Ids may be sparse, so `range_width` adapts to the time that the caller spent on the previous range.
    fn next(&mut self) -> Option<Sql> {
        const TARGET_QUERY_DURATION: Duration = Duration::from_millis(100);
        if std::mem::replace(&mut self.is_finished, true) {
            return None;
        }
        let Some((id, first, last)) = &mut self.remaining_ids else { return Some("TRUE".into()) };
        let query_duration = std::mem::replace(&mut self.last_yielded_at, Instant::now()).elapsed();
        self.range_width = if query_duration < TARGET_QUERY_DURATION {
            self.range_width.saturating_mul(2)
        } else {
            (self.range_width / 2).max(MIN_RANGE_WIDTH)
        };
        let mut from = *first;
        let mut to = *last;
        if from.saturating_add(self.range_width) < to {
            self.is_finished = false;
            if self.is_newest_first {
                from = to - self.range_width + 1;
                *last = to - self.range_width;
            } else {
                to = from + self.range_width - 1;
                *first = from + self.range_width;
            }
        }
        Some(sql!("{id} BETWEEN {from} AND {to}", id = &*id, from, to))
    }
}

const MIN_RANGE_WIDTH: i64 = 8192;

#[cfg(test)]
mod tests {
    use super::*;

    /// Lists the conditions for `id_bounds`, as if each query were faster or slower than the target duration.
    fn list_ranges(id_bounds: Option<(i64, i64)>, is_newest_first: bool, is_fast: bool) -> Vec<String> {
        let now = Instant::now();
        let last_yielded_at = if is_fast { now + Duration::from_hours(1) } else { now - Duration::from_secs(1) };
        let mut ranges = KeyRangeIterator {
            remaining_ids: id_bounds.map(|(first, last)| ("id".into(), first, last)),
            is_newest_first,
            is_finished: false,
            range_width: MIN_RANGE_WIDTH,
            last_yielded_at,
        };
        let get_next_range = || {
            ranges.last_yielded_at = last_yielded_at;
            ranges.next().map(|condition| condition.to_string())
        };
        std::iter::from_fn(get_next_range).collect()
    }

    #[test]
    fn range_width_doubles_after_fast_query() {
        assert_eq!(
            list_ranges(Some((1, 50_000)), false, true),
            ["id BETWEEN 1 AND 16384", "id BETWEEN 16385 AND 49152", "id BETWEEN 49153 AND 50000"]
        );
        assert_eq!(
            list_ranges(Some((1, 50_000)), true, true),
            ["id BETWEEN 33617 AND 50000", "id BETWEEN 849 AND 33616", "id BETWEEN 1 AND 848"]
        );
    }

    #[test]
    fn range_width_stays_at_minimum_after_slow_query() {
        assert_eq!(
            list_ranges(Some((1, 20_000)), false, false),
            ["id BETWEEN 1 AND 8192", "id BETWEEN 8193 AND 16384", "id BETWEEN 16385 AND 20000"]
        );
    }

    #[test]
    fn maximum_id_does_not_overflow() {
        assert_eq!(list_ranges(Some((i64::MAX, i64::MAX)), false, true), [format!("id BETWEEN {0} AND {0}", i64::MAX)]);
    }

    #[test]
    fn table_without_id_bounds_is_one_range() {
        assert_eq!(list_ranges(None, false, true), ["TRUE"]);
    }
}
