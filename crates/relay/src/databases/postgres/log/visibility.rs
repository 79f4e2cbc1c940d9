//! Checks whether a logged commit is visible to other sessions.
//!
//! A commit appears in the log before it is visible, and stays invisible while a synchronous standby is unavailable.

use crate::Result;
use crate::databases::postgres::cursor::Snapshot;
use crate::sql::Session;

/// A parsed snapshot, against which transaction ids from the log are tested.
pub struct VisibilitySnapshot {
    xmax: u64,
    in_progress_xids: Vec<u64>,
}

impl VisibilitySnapshot {
    /// Reads the server's current snapshot.
    pub async fn read_current(session: &mut Session) -> Result<Self> {
        let snapshot = session.fetch_one::<Snapshot>(&"SELECT pg_current_snapshot()::text".into()).await?;
        Ok(Self { xmax: snapshot.get_xmax(), in_progress_xids: snapshot.list_in_progress_xids().collect() })
    }

    /// Whether transaction `xid` is visible in this snapshot. The log has only the low 32 bits of the id, which wrap
    /// around.
    pub fn is_visible(&self, xid: u32) -> bool {
        let distance = xid.wrapping_sub(self.xmax as u32).cast_signed();
        distance < 0 && self.in_progress_xids.binary_search(&self.xmax.wrapping_add_signed(distance.into())).is_err()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_compared_across_a_wraparound() {
        let visibility =
            VisibilitySnapshot { xmax: (1 << 32) + 10, in_progress_xids: vec![(1 << 32) - 2, (1 << 32) + 5] };
        let is_visible = [u32::MAX - 2, u32::MAX - 1, u32::MAX, 4, 5, 9, 10, 11].map(|xid| visibility.is_visible(xid));
        assert_eq!(is_visible, [true, false, true, true, false, true, false, false]);
    }
}
