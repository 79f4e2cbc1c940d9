//! Selects the events of a replay. Only settled events qualify: any other would overtake its own first delivery.

use jiff::Timestamp;
use outboxd_core::{Error, Event};
use tokio::time::Instant;

use crate::admin::{Admin, RELAY_POLL_INTERVAL, RELAY_WAIT_TIMEOUT};
use crate::outbox::{IdSpool, IdSpoolWriter, KeyRangeIterator, Outbox};
use crate::pipeline::Pipeline;
use crate::sql::{Sql, sql};
use crate::{ColumnRole, Result};

/// The number of ids that are read from an [`IdSpool`] at a time.
pub const ID_BATCH_SIZE: usize = 4096;

/// The filters of a replay. An event must satisfy every filter that is set.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Created at this time or later.
    pub since: Option<Timestamp>,
    /// Created before this time.
    pub until: Option<Timestamp>,
    /// The aggregate ids to include. Empty includes all.
    pub keys: Vec<String>,
    /// The event types to include. Empty includes all.
    pub types: Vec<String>,
    /// The primary keys of the rows to exclude.
    pub skipped_row_ids: Vec<String>,
    /// Accepts a table that does not record the order of its rows.
    pub allows_any_order: bool,
}

/// The rows that a [`Selection`] matched.
pub struct SelectedEvents {
    /// The row ids, in publishing order.
    pub ids: IdSpool,
    /// The number of ids in `ids`.
    pub event_count: u64,
    /// The condition for a settled row, which is checked again when the rows are fetched.
    pub settled_condition: Sql,
}

impl Selection {
    /// Scans the outbox for the settled events that match.
    pub(super) async fn list_events(&self, admin: &mut Admin, outbox: &Outbox) -> Result<SelectedEvents> {
        let state = admin.read_state().await?;
        let Outbox { table, row_decoder, order, .. } = outbox;
        let roles = self.list_required_roles(&admin.pipeline)?;
        let is_settled = if outbox.relies_on_log() {
            "TRUE".into()
        } else {
            outbox.build_settled_condition(state.checkpoint.as_ref())?
        };
        let build_any_condition = |role, texts: &[String]| match texts {
            [] => "TRUE".into(),
            _ => sql!(
                "({any})",
                any = Sql::join(texts.iter().map(|text| row_decoder.build_equality_condition(role, text)), " OR ")
            ),
        };
        let has_key = build_any_condition(ColumnRole::AggregateId, &self.keys);
        let has_type = build_any_condition(ColumnRole::Type, &self.types);
        let is_in_time_range = row_decoder.build_time_range_condition(self.since, self.until);
        let condition = Sql::join([is_in_time_range, has_key, has_type, is_settled.clone()], " AND ");
        let insertion_order = admin.session.dialect.insertion_order.filter(|_| order.is_unknown);
        if order.is_unknown && insertion_order.is_none() && !self.allows_any_order {
            let message =
                format!("no column of {table} records the order of its rows, so a key's events could be reordered");
            let hint = "Set columns.order to a column that records the order, or pass --any-order";
            return Err(Error::invalid_config(ColumnRole::Order.get_setting_name(), message, hint));
        }
        let order =
            insertion_order.map_or(order.build_order_by(&table.sql, ""), |template| sql!(template, direction = ""));
        let mut ids = IdSpoolWriter::new();
        for key_range in KeyRangeIterator::new_oldest_first(&mut admin.session, outbox).await? {
            let clauses = sql!(
                "WHERE {key_range} AND {condition} ORDER BY {order}",
                key_range,
                condition = &condition,
                order = &order
            );
            let collect_id = |event: Event| {
                if self.matches(&event, row_decoder.get_creation_time(&event)) { ids.push(&event.row) } else { Ok(()) }
            };
            row_decoder.scan_partial_events(&mut admin.session, &roles, clauses, collect_id).await?;
        }
        if outbox.relies_on_log() {
            wait_for_relay(admin).await?;
        }
        let (ids, event_count) = exclude_held_events(admin, ids.finish()?).await?;
        Ok(SelectedEvents { ids, event_count, settled_condition: is_settled })
    }

    fn matches(&self, event: &Event, time: Option<Timestamp>) -> bool {
        let matches_filter = |texts: &[String], text: Option<&str>| {
            texts.is_empty() || texts.iter().any(|candidate| Some(&**candidate) == text)
        };
        self.since.is_none_or(|since| time.is_some_and(|time| time >= since))
            && self.until.is_none_or(|until| time.is_some_and(|time| time < until))
            && matches_filter(&self.keys, event.aggregate_id.as_deref())
            && matches_filter(&self.types, event.event_type.as_deref())
            && !self.skipped_row_ids.iter().any(|row| *row == event.row.to_string())
    }

    /// Returns the roles of the columns that the filters read. Fails if the outbox lacks one of them.
    fn list_required_roles(&self, pipeline: &Pipeline) -> Result<Vec<ColumnRole>> {
        let filters = [
            ("--since", ColumnRole::OccurredAt, self.since.is_some()),
            ("--until", ColumnRole::OccurredAt, self.until.is_some()),
            ("--key", ColumnRole::AggregateId, !self.keys.is_empty()),
            ("--type", ColumnRole::Type, !self.types.is_empty()),
        ];
        let mut roles = Vec::new();
        for (flag, role, is_set) in filters {
            if is_set {
                pipeline.require_column(flag, &format!("{flag} needs the {}", role.as_str()), role)?;
                roles.push(role);
            }
        }
        Ok(roles)
    }
}

/// Removes the rows of held events, which can look settled, from `candidate_ids`. Also returns the remaining count.
async fn exclude_held_events(admin: &mut Admin, mut candidate_ids: IdSpool) -> Result<(IdSpool, u64)> {
    let mut ids = IdSpoolWriter::new();
    let mut event_count = 0;
    loop {
        let batch = candidate_ids.take(ID_BATCH_SIZE)?;
        if batch.is_empty() {
            return Ok((ids.finish()?, event_count));
        }
        let held_ids = admin.held_table.find_held_row_ids(&mut admin.session, &batch).await?;
        for id in batch.iter().filter(|id| !held_ids.contains(id)) {
            ids.push(id)?;
            event_count += 1;
        }
    }
}

/// Waits until the relay has settled everything that was committed before this call. If rows record no progress, only
/// that shows that the selected rows are published.
async fn wait_for_relay(admin: &mut Admin) -> Result<()> {
    let started_at = Instant::now();
    let now = admin.session.read_clock_micros().await?;
    loop {
        let state = admin.read_state().await?;
        if state.cdc_checkpoint.and_then(|cdc_checkpoint| cdc_checkpoint.settled_until) > Some(now) {
            return Ok(());
        }
        if state.leader.is_none() || started_at.elapsed() > RELAY_WAIT_TIMEOUT {
            let message =
                format!("only a relay that has caught up shows which rows of {} are published", admin.pipeline.table);
            return Err(Error::needs_operator(
                "relay_not_caught_up",
                message,
                "Run a relay, and wait until `outboxd status` shows a lag of seconds",
            ));
        }
        tokio::time::sleep(RELAY_POLL_INTERVAL).await;
    }
}

#[cfg(test)]
mod tests {
    use outboxd_core::RowId;

    use super::*;

    #[test]
    fn time_range_includes_since_and_excludes_until_and_unknown_times() {
        let to_time = |seconds| Timestamp::from_second(seconds).ok();
        let selection = Selection { since: to_time(10), until: to_time(20), ..Selection::default() };
        let times = [to_time(9), to_time(10), to_time(19), to_time(20), None];
        assert_eq!(times.map(|time| selection.matches(&Event::default(), time)), [false, true, true, false, false]);
    }

    #[test]
    fn event_must_have_a_listed_key_and_a_row_that_is_not_skipped() {
        let selection = Selection { keys: vec!["a".into()], skipped_row_ids: vec!["2".into()], ..Selection::default() };
        let results = [(1, Some("a")), (2, Some("a")), (3, Some("A")), (4, None)].map(|(row_id, key)| {
            let event = Event { row: RowId::Int(row_id), aggregate_id: key.map(Into::into), ..Event::default() };
            selection.matches(&event, None)
        });
        assert_eq!(results, [true, false, false, false]);
    }
}
