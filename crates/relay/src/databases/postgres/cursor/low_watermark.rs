//! Advances the low watermark, which is the row up to which all rows are settled.

use super::position::{RowReference, Snapshot};

/// Promotes a row to low watermark once every transaction that might have a lower row id has ended and been read.
#[derive(Default)]
pub struct LowWatermarkTracker {
    /// Each candidate has the next unassigned transaction id at the time when its row was read. The oldest is kept
    /// until it is eligible. Otherwise a busy server would keep replacing it, and the watermark would never advance.
    oldest_candidate: Option<(RowReference, u64)>,
    newest_candidate: Option<(RowReference, u64)>,
}

impl LowWatermarkTracker {
    /// Records the `snapshot` and `last_row` of a finished window. Returns the new low watermark, if it has advanced.
    pub fn advance(
        &mut self,
        snapshot: &Snapshot,
        last_row: Option<RowReference>,
        next_xid: u64,
    ) -> Option<RowReference> {
        if let Some(row) = last_row {
            self.newest_candidate = Some((row, next_xid));
        }
        let is_eligible = |candidate: &mut (RowReference, u64)| snapshot.get_xmin() >= candidate.1;
        let oldest = self.oldest_candidate.take_if(is_eligible);
        let newest = self.newest_candidate.take_if(is_eligible);
        self.oldest_candidate = self.oldest_candidate.take().or_else(|| self.newest_candidate.take());
        newest.or(oldest).map(|(row, _)| row)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn row_is_promoted_once_all_earlier_transactions_have_ended() {
        let mut tracker = LowWatermarkTracker::default();
        let mut advance_watermark = |xmin: u64, id: i64, next_xid: u64| {
            let last_row = RowReference { id, event_id: id.to_string() };
            tracker.advance(&Snapshot(format!("{xmin}:{next_xid}:")), Some(last_row), next_xid).map(|row| row.id)
        };
        assert_eq!(advance_watermark(10, 1, 20), None);
        assert_eq!(advance_watermark(19, 2, 30), None);
        assert_eq!(advance_watermark(20, 3, 40), Some(1));
        assert_eq!(advance_watermark(50, 4, 50), Some(4));
    }
}
