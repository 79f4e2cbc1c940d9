//! What a relay publishes, and the identity of its stored state. The events come from an outbox or from table changes.

mod routing;

use std::sync::Arc;

use jiff::Timestamp;
use outboxd_core::{Checkpoint, Error, Event, RowId};
pub use routing::{DEFAULT_TOPIC, list_topics};

use crate::catalog::{SessionInfo, Table, TableDefinition};
use crate::changes::TableChangeSource;
use crate::outbox::{Anomalies, Backlog, Outbox, ProgressColumns};
use crate::sql::Session;
use crate::{AdoptedSlot, Finding, Result, Tuning};

/// A source of events and its stored state, as resolved from the catalog and the settings.
pub struct Pipeline {
    /// The name, the schema and the pipeline id of the stored state. They are those of the outbox table. For table
    /// changes the name is `changes:NAME`, which no table has.
    pub table: Table,
    /// The database and the user of the session that read the catalog.
    pub session_info: SessionInfo,
    /// The value of the setting `name`, or else `default_name`.
    pub name: String,
    /// The name if none is set: the database, the schema and the pipeline id.
    pub default_name: String,
    /// The table definition that the relay assumes, and the guard that detects a change to it.
    pub definition: TableDefinition,
    /// Recent evidence that events were lost, altered or reordered outside the relay.
    pub anomalies: Arc<Anomalies>,

    /// Whether any relay had run when the pipeline was discovered.
    pub has_run: bool,
    /// Events come from the database's log, and not from polling.
    pub is_cdc: bool,
    /// A replication slot that another program created, and that the relay reads.
    pub adopted_slot: Option<AdoptedSlot>,
    /// The value of `max_event_size`.
    pub max_event_bytes: usize,
    /// The `tuning` settings.
    pub tuning: Tuning,
    /// Where the events come from.
    pub source: PipelineSource,
}

/// Where the events of a [`Pipeline`] come from.
pub enum PipelineSource {
    /// Each event is a row of an outbox table.
    Outbox(Arc<Outbox>),
    /// Each event is a change of an ordinary table, and has no row.
    TableChanges(Box<TableChangeSource>),
}

impl Pipeline {
    /// Returns the outbox of [`PipelineSource::Outbox`].
    pub fn get_outbox(&self) -> Option<&Arc<Outbox>> {
        match &self.source {
            PipelineSource::Outbox(outbox) => Some(outbox),
            PipelineSource::TableChanges(_) => None,
        }
    }

    /// Returns the outbox, whose rows `command` needs. Fails if the events are table changes.
    pub fn require_outbox(&self, command: &str) -> Result<&Arc<Outbox>> {
        self.get_outbox().ok_or_else(|| {
            Error::invalid_config(
                "changes.tables",
                format!("change events are not stored in a table, so there is nothing to {command}"),
                "To publish the tables' rows again, run once with --drain --start-over --start beginning",
            )
            .with_code("no_outbox_table")
        })
    }

    /// Returns the source of [`PipelineSource::TableChanges`].
    pub fn get_changes(&self) -> Option<&TableChangeSource> {
        match &self.source {
            PipelineSource::Outbox(_) => None,
            PipelineSource::TableChanges(changes) => Some(changes),
        }
    }

    /// Returns the tables that events come from.
    pub fn list_source_tables(&self) -> Vec<&Table> {
        match &self.source {
            PipelineSource::Outbox(outbox) => vec![&outbox.table],
            PipelineSource::TableChanges(changes) => changes.tables.iter().map(|captured| &captured.table).collect(),
        }
    }

    /// Whether the log position is the only record of progress, so that a scan of a table cannot replace a lost one.
    pub fn relies_on_log(&self) -> bool {
        self.get_outbox().is_none_or(|outbox| outbox.relies_on_log())
    }

    /// Whether an event stops being pending when its row is marked or deleted.
    pub fn records_progress_in_rows(&self) -> bool {
        self.get_outbox().is_some_and(|outbox| outbox.records_progress_in_rows())
    }

    /// Whether reading resumes from a stored cursor or log position, which can lag behind the settled events.
    pub fn has_stored_position(&self) -> bool {
        self.is_cdc || self.get_outbox().is_some_and(|outbox| outbox.get_cursor().is_some())
    }

    /// Whether the source is an outbox table that lacks the columns that `init` creates.
    pub fn has_custom_outbox(&self) -> bool {
        self.get_outbox().is_some_and(|outbox| !outbox.has_standard_columns)
    }

    /// Whether no row of a source table is ever changed or deleted.
    pub fn is_read_only(&self) -> bool {
        self.get_progress().is_none_or(|progress| progress.is_read_only)
    }

    /// Whether a row is deleted once it is published.
    pub fn deletes_rows(&self) -> bool {
        self.get_progress().is_some_and(|progress| progress.deletes_rows)
    }

    /// Whether a column says which rows are pending.
    pub fn has_marker_column(&self) -> bool {
        self.get_progress().is_some_and(|progress| progress.get_marker_column().is_some())
    }

    /// Returns the progress columns of the outbox, if there is one.
    pub fn get_progress(&self) -> Option<&ProgressColumns> {
        self.get_outbox().map(|outbox| &outbox.progress)
    }

    /// Parses the `row_id` of a stored event.
    pub fn parse_row_id(&self, text: &str) -> RowId {
        match self.get_outbox() {
            Some(outbox) => outbox.row_decoder.parse_id(text),
            None => text.parse().map_or_else(|_| RowId::Text(text.into()), RowId::Int),
        }
    }

    /// Returns the creation time of `event`. An outbox's is interpreted in the time zone of its column.
    pub fn get_creation_time(&self, event: &Event) -> Option<Timestamp> {
        match self.get_outbox() {
            Some(outbox) => outbox.row_decoder.get_creation_time(event),
            None => outboxd_core::convert_to_timestamp(event.occurred_at?, None),
        }
    }

    /// Counts the pending rows. Returns `None` if the log position is the only record of progress.
    pub async fn read_known_backlog(
        &self,
        session: &mut Session,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<Option<Backlog>> {
        match self.get_outbox() {
            Some(outbox) if !outbox.relies_on_log() => outbox.read_backlog(session, checkpoint).await.map(Some),
            _ => Ok(None),
        }
    }

    /// Logs the results of [`Self::describe`] and [`Self::list_warnings`].
    pub async fn log_startup_summary(&self, session: &mut Session) -> Result<()> {
        for line in self.describe() {
            tracing::info!(code = "outbox_description", "{line}");
        }
        for warning in self.list_warnings(session).await? {
            tracing::warn!(code = warning.code, "{warning}");
        }
        Ok(())
    }

    /// Returns lines that describe the source to an operator.
    pub fn describe(&self) -> Vec<String> {
        match &self.source {
            PipelineSource::Outbox(outbox) => outbox.describe(),
            PipelineSource::TableChanges(changes) => changes.describe(),
        }
    }

    /// Returns the problems that do not stop delivery, such as a missing index.
    pub async fn list_warnings(&self, session: &mut Session) -> Result<Vec<Finding>> {
        match self.get_outbox() {
            Some(outbox) => outbox.list_warnings(session).await,
            None => Ok(Vec::new()),
        }
    }
}
