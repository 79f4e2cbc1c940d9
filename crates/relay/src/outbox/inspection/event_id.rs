//! Checks that a column which was taken for the event id by its name identifies one event.

use foldhash::HashSet;
use uuid::Uuid;

use super::Inspection;
use crate::names::normalize_name;
use crate::outbox::question::{Impact, Question};
use crate::outbox::rows::{build_read_expression, decode_text};
use crate::sql::{Cell, ColumnType, Session};
use crate::{ColumnRole, Result};

impl Inspection<'_> {
    /// Raises a question if the inferred event id column has duplicate values or is a foreign key.
    pub(super) async fn check_event_id(&mut self, session: &mut Session) -> Result<()> {
        let Some(column) =
            self.mapping.get(ColumnRole::EventId).filter(|_| !self.is_role_specified(ColumnRole::EventId))
        else {
            return Ok(());
        };
        let query = self.table.build_catalog_query(session.dialect.foreign_key_columns_query);
        let foreign_keys = session.fetch_all::<String>(&query).await?;
        let is_foreign_key = foreign_keys.iter().any(|name| name.eq_ignore_ascii_case(&column.name));
        let is_binary = matches!(column.column_type, ColumnType::Uuid | ColumnType::Binary);
        let expressions = [build_read_expression(session.dialect, ColumnRole::EventId, column)];
        let read_id = |[event_id]: [Cell<'_>; 1]| decode_text(event_id, is_binary).ok().flatten();
        let sample = self.read_sample(session, &expressions, read_id).await?;
        let mut distinct_ids = HashSet::default();
        let repeated_id = sample.iter().flatten().find(|id| !distinct_ids.insert(*id));
        let evidence = match repeated_id {
            Some(id) => format!("several rows have the value {id:?}"),
            None if is_foreign_key => "it is a foreign key".to_owned(),
            None => return Ok(()),
        };
        // Only a UUID is the deduplication id. In a plain `event_id`, a repeat may be a second insert of one event.
        let repeats_uuid = repeated_id.is_some_and(|id| Uuid::try_parse(id).is_ok());
        let identifies_other_entity = is_foreign_key || !normalize_name(&column.name).starts_with("event");
        let impact = if repeats_uuid && identifies_other_entity { Impact::EventLoss } else { Impact::Misread };
        let setting = ColumnRole::EventId.get_setting_name();
        let message = format!(
            "{}.{} is taken for the event id, but {evidence}, so consumers would drop distinct events as duplicates",
            self.table, column.name
        );
        let hint = format!(
            "Set {setting} to \"\" to use the primary key, or to {:?} if equal values mean one event",
            column.name
        );
        self.questions
            .push(Question::new(impact, "non_unique_event_id", message, hint).with_proposal(setting, "", false));
        Ok(())
    }
}
