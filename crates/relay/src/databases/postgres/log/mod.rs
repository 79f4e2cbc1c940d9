//! Reads the write-ahead log through a publication, a logical replication slot and `pgoutput`.

mod capture;
mod changes;
pub mod pgoutput;
mod read_throttle;
mod relation;
mod replication_connection;
mod row_buffer;
mod slot;
mod socket;
mod stream;
mod transcoding;
mod unlogged_tables;
mod visibility;

use std::fmt::{self, Write};

use async_trait::async_trait;
use outboxd_core::Error;
use serde::{Deserialize, Serialize};
use slot::{ReplicationNames, Slot};

use super::encoding::{SQL_ASCII, ServerEncoding, UTF8};
use super::risks::detect_hosting;
use crate::catalog::Table;
use crate::cdc::{
    ChangeStream, LogStatus, OpenOptions, PreparedLog, ReplicationLog, START_OVER_HINT, StreamError, StreamResult,
    parse_position,
};
use crate::changes::TableCaptureDriver;
use crate::databases::hosting::HostingProvider;
use crate::pipeline::Pipeline;
use crate::sql::{Session, Sql, define_row, sql};
use crate::store::{LogPosition, StateTables};
use crate::{Address, Result, Start};

/// The [`ReplicationLog`] for PostgreSQL.
pub struct Wal;

define_row! {
    /// The row of `settings.sql`.
    struct ReplicationSettings {
        is_supported_version: bool,
        is_logical: bool,
        may_replicate: bool,
        could_be_standby: bool,
    }
}

#[async_trait]
impl ReplicationLog for Wal {
    async fn check(&self, session: &mut Session, _: &Address, pipeline: &Pipeline) -> Result<()> {
        let ReplicationSettings { is_supported_version, is_logical, may_replicate, could_be_standby } =
            session.fetch_one(&sql!(include_str!("settings.sql"))).await?;
        let user = pipeline.session_info.user.as_deref().unwrap_or_default();
        let (code, message, hint) = if !is_supported_version {
            (
                "unsupported_server_version",
                "reading the log needs PostgreSQL 14 or later",
                "Upgrade the server, or use --capture poll".into(),
            )
        } else if !is_logical {
            (
                "wal_level_not_logical",
                "the server's wal_level is not logical",
                describe_wal_level_change(detect_hosting(session).await?),
            )
        } else if !may_replicate {
            let hint = match detect_hosting(session).await? {
                HostingProvider::Rds => format!("GRANT rds_replication TO {user};"),
                _ => format!("ALTER ROLE {user} REPLICATION;"),
            };
            ("missing_replication_privilege", "this user may not read the log", hint)
        } else if could_be_standby {
            let message = "synchronous_standby_names matches outboxd, so commits could come to wait for the broker";
            ("synchronous_standby_name_conflict", message, "List the standbys there by name, in place of *".into())
        } else if pipeline.get_changes().is_some() {
            return Ok(());
        } else {
            return unlogged_tables::require_none(session, pipeline).await;
        };
        Err(Error::needs_operator(code, message, hint))
    }

    async fn require_no_other_reader(&self, session: &mut Session, pipeline: &Pipeline) -> Result<()> {
        if pipeline.adopted_slot.is_none() {
            return Ok(());
        }
        let Slot { foreign_consumer, names, .. } = Slot::read(session, pipeline).await?;
        if let Some(consumer) = foreign_consumer {
            let message = format!("{consumer} is still attached to slot {}; stop that connector", names.slot);
            return Err(Error::unavailable(message));
        }
        Ok(())
    }

    fn build_setup_script(&self, table: &Table) -> Option<Sql> {
        Some(slot::build_create_publication(table, &[table], false))
    }

    fn get_capture_driver(&self) -> &'static dyn TableCaptureDriver {
        &capture::PostgresTableCapture
    }

    async fn prepare(
        &self,
        session: &mut Session,
        _: &Address,
        pipeline: &Pipeline,
        start: Option<&Start>,
    ) -> Result<PreparedLog> {
        if matches!(start, Some(Start::Gtids(_) | Start::Binlog(..))) {
            return Err(Error::invalid_config("start", "PostgreSQL has no binlog", "Use slot:NAME, beginning or now"));
        }
        let mut slot = Slot::read(session, pipeline).await?;
        let mut created_objects = Vec::new();
        if pipeline.adopted_slot.is_some() {
            return adopt_slot(slot, pipeline);
        }
        if slot.publication_fingerprint.is_none() {
            slot::recreate_publication(session, pipeline).await?;
            created_objects.push(format!("publication {}", slot.names.publication));
        }
        // A new publication needs a new slot. Creating a slot waits for the open transactions, whose rows the
        // publication would not cover.
        let is_new = slot.publication_fingerprint.is_none() || slot.confirmed_lsn.is_none();
        if is_new {
            slot.drop_slot(session, &"1".into()).await?;
            slot.create(session).await?;
            created_objects.push(format!("slot {}", slot.names.slot));
            slot = Slot::read(session, pipeline).await?;
        }
        let (Some(lsn), Some(publication_fingerprint)) = (slot.confirmed_lsn, slot.publication_fingerprint) else {
            return Err(Error::unavailable("the slot or the publication was dropped immediately after its creation"));
        };
        Ok(PreparedLog {
            position: WalCheckpoint {
                publication_owner: slot.publication_owner,
                position: WalPosition { lsn, row_count: 0 },
                publication_fingerprint,
            }
            .encode(),
            is_new,
            created_objects,
        })
    }

    async fn release(&self, session: &mut Session, pipeline: &Pipeline, guard: &Sql) -> Result<Option<String>> {
        if !Slot::has_own_slot(session, pipeline).await? {
            return Ok(None);
        }
        let slot = Slot::read_by_name(session, pipeline, None).await?;
        slot.drop_slot(session, guard).await?;
        Ok(slot.exists.then(|| format!("slot {}", slot.names.slot)))
    }

    async fn open(&self, session: &mut Session, options: OpenOptions<'_>) -> StreamResult<Box<dyn ChangeStream>> {
        let mut checkpoint = parse_position::<WalCheckpoint>(options.position)?;
        let slot = Slot::read(session, options.pipeline).await?;
        if let Some(problem) = find_slot_problem(&slot, &checkpoint) {
            return Err(StreamError::PositionLost(problem));
        }
        if let Some(fingerprint) = slot
            .publication_fingerprint
            .as_ref()
            .filter(|fingerprint| **fingerprint != checkpoint.publication_fingerprint)
            && can_keep_slot(options.pipeline, &checkpoint.publication_fingerprint, fingerprint)
        {
            let can_continue = options.pipeline.records_progress_in_rows() && has_only_new_owner(&checkpoint, &slot);
            checkpoint.publication_fingerprint = fingerprint.clone();
            checkpoint.publication_owner = slot.publication_owner;
            if !can_continue {
                return Err(StreamError::ReopenRequired(describe_publication_change(&slot.names), checkpoint.encode()));
            }
        }
        if slot.publication_fingerprint.as_ref() != Some(&checkpoint.publication_fingerprint) {
            return Err(build_publication_change_error(
                session,
                options.pipeline,
                &slot.names,
                slot.publication_fingerprint.as_deref(),
            ));
        }
        self.require_no_other_reader(session, options.pipeline).await?;
        slot.terminate_consumer(session, options.eviction_guard).await?;
        let as_text = options.pipeline.get_changes().is_some();
        let ServerEncoding { name: server_encoding, code_page, .. } = ServerEncoding::read(session).await?;
        let code_page =
            code_page.filter(|_| slot.names.publication.is_ascii() && transcoding::can_convert_rows(options.pipeline));
        let client_encoding = if code_page.is_some() || server_encoding == SQL_ASCII { &server_encoding } else { UTF8 };
        let socket = socket::ReplicationSocket::open(
            options.database,
            &slot.user,
            &slot.names,
            checkpoint.position.lsn,
            as_text,
            client_encoding,
        )
        .await?;
        Ok(Box::new(stream::WalStream::new(socket, options.pipeline.clone(), slot, checkpoint, code_page)))
    }

    async fn read_status(
        &self,
        session: &mut Session,
        pipeline: &Pipeline,
        position: Option<&LogPosition>,
    ) -> Result<LogStatus> {
        if !pipeline.is_cdc && position.is_none() && !Slot::has_own_slot(session, pipeline).await? {
            return Ok(LogStatus::default());
        }
        let slot = Slot::read(session, pipeline).await?;
        let checkpoint = position.and_then(|position| parse_position::<WalCheckpoint>(position).ok());
        Ok(LogStatus {
            lag_bytes: checkpoint.as_ref().map(|checkpoint| slot.wal_end_lsn.saturating_sub(checkpoint.position.lsn)),
            retained_bytes: slot.restart_lsn.map_or(0, |restart_lsn| slot.wal_end_lsn.saturating_sub(restart_lsn)),
            can_resume: checkpoint.as_ref().zip(slot.publication_fingerprint.as_ref()).is_some_and(
                |(checkpoint, fingerprint)| {
                    find_slot_problem(&slot, checkpoint).is_none()
                        && can_keep_slot(pipeline, &checkpoint.publication_fingerprint, fingerprint)
                },
            ),
            problem: checkpoint.and_then(|checkpoint| find_resume_problem(&slot, &checkpoint)),
            drop_slot_statement: slot.exists.then(|| format!("SELECT pg_drop_replication_slot('{}')", slot.names.slot)),
            slot: slot.exists.then_some(slot.names.slot),
            position: None,
        })
    }
}

#[derive(Clone, Deserialize, Serialize)]
struct WalCheckpoint {
    #[serde(flatten)]
    position: WalPosition,
    /// The publication's fingerprint when the position was established.
    #[serde(rename = "publication")]
    publication_fingerprint: String,
    /// The OID of the publication's owner. It is absent from positions stored in format 1.
    #[serde(rename = "publication_owner", default)]
    publication_owner: Option<i64>,
}

/// A position after every commit that begins before `lsn`, and after `row_count` rows of the commit that begins at
/// `lsn`.
#[derive(Clone, Copy, Deserialize, Serialize, PartialEq, Eq, PartialOrd, Ord)]
struct WalPosition {
    #[serde(rename = "lsn")]
    lsn: u64,
    #[serde(rename = "rows")]
    row_count: u64,
}

impl WalPosition {
    /// Formats PostgreSQL's JSON members of a change's `source`. `transaction_id` must display as a JSON value.
    fn format_source_fields(self, transaction_id: impl fmt::Display) -> String {
        const SOURCE_FIELDS_CAPACITY: usize = 96;
        let Self { lsn, row_count } = self;
        let mut fields = String::with_capacity(SOURCE_FIELDS_CAPACITY);
        let _ = write!(
            fields,
            r#""sequence":"[\"{lsn}\",\"{row_count}\"]","txId":{transaction_id},"lsn":{lsn},"xmin":null,"origin":null,"origin_lsn":null"#
        );
        fields
    }
}

impl WalCheckpoint {
    fn encode(&self) -> LogPosition {
        serde_json::to_value(self).expect("a checkpoint has only strings and numbers")
    }
}

/// Starts from the confirmed LSN of another connector's slot. That connector has confirmed only what it published.
fn adopt_slot(slot: Slot, pipeline: &Pipeline) -> Result<PreparedLog> {
    let ReplicationNames { slot: name, publication } = &slot.names;
    let (setting, code, message, hint) = match (slot.confirmed_lsn, slot.publication_fingerprint, slot.plugin) {
        (Some(lsn), Some(publication_fingerprint), _) => {
            return Ok(PreparedLog {
                position: WalCheckpoint {
                    publication_owner: slot.publication_owner,
                    position: WalPosition { lsn, row_count: 0 },
                    publication_fingerprint,
                }
                .encode(),
                is_new: false,
                created_objects: Vec::new(),
            });
        }
        (Some(_), None, _) => (
            "publication",
            "publication_unusable",
            format!(
                "publication {publication} is missing, or does not show every row of {}",
                pipeline.list_source_tables()[0]
            ),
            "Name the connector's publication.name. It must have no row filter or column list, and a partitioned table needs publish_via_partition_root",
        ),
        (None, _, None) => (
            "start",
            "slot_not_found",
            format!("this database has no slot {name}"),
            "Name the connector's slot.name; see pg_replication_slots",
        ),
        (None, _, Some(plugin)) if plugin != "pgoutput" => (
            "start",
            "unsupported_output_plugin",
            format!("slot {name} is for {plugin}, and only one for pgoutput can be taken over"),
            "While the connector runs, create a slot with `outboxd init --start beginning`. Stop the connector once it has published \
             a later event, and run with --start slot: and that slot's name",
        ),
        (None, ..) => (
            "start",
            "slot_invalidated",
            format!("the server has invalidated slot {name}"),
            "Use --start beginning, which publishes every row that the table has",
        ),
    };
    Err(Error::invalid_config(setting, message, hint).with_code(code))
}

fn describe_wal_level_change(hosting: HostingProvider) -> String {
    let (name, value) = match hosting {
        HostingProvider::Rds => ("rds.logical_replication", "1"),
        HostingProvider::CloudSql => ("cloudsql.logical_decoding", "on"),
        HostingProvider::Azure | HostingProvider::SelfHosted => ("wal_level", "logical"),
    };
    hosting.describe_parameter_change(name, value, "ALTER SYSTEM SET wal_level = logical") + "; then restart it"
}

/// Whether the slot remains in use after a change of the publication, such as OWNER TO. The slot may have rows that
/// were deleted from the table, and a table scan finds any rows that the publication temporarily excluded.
///
/// A fingerprint starts with the publication's OID. The slot cannot be decoded past a publication that was dropped.
fn can_keep_slot(pipeline: &Pipeline, stored_fingerprint: &str, current_fingerprint: &str) -> bool {
    !pipeline.relies_on_log() && stored_fingerprint.split(' ').next() == current_fingerprint.split(' ').next()
}

/// Whether the publication has a new owner and the same tables, so that reading can continue in commit order. If it
/// also excluded inserts temporarily, the reconciliation scan finds their rows.
fn has_only_new_owner(checkpoint: &WalCheckpoint, slot: &Slot) -> bool {
    // The second field is the publication's own row version, and the tables follow it.
    let get_tables = |fingerprint: &str| fingerprint.splitn(3, ' ').nth(2).map(String::from);
    checkpoint.publication_owner.is_some_and(|owner| Some(owner) != slot.publication_owner)
        && get_tables(&checkpoint.publication_fingerprint)
            == slot.publication_fingerprint.as_deref().and_then(get_tables)
}

/// Returns the error for a changed publication. The catalog does not record what changed, so only an operator can
/// confirm that the log omits no row. `fingerprint` is the publication's current fingerprint, if it is usable.
fn build_publication_change_error(
    session: &Session,
    pipeline: &Pipeline,
    names: &ReplicationNames,
    fingerprint: Option<&str>,
) -> StreamError {
    let Some(fingerprint) = fingerprint.filter(|_| pipeline.relies_on_log()) else {
        return StreamError::PositionLost(describe_publication_change(names));
    };
    let StateTables { state, outbox_key, .. } = StateTables::for_outbox(session.dialect, &pipeline.table);
    let statement = sql!(
        "UPDATE {state} SET written_by = pg_current_xact_id(), \
         log_position = jsonb_set(log_position::jsonb, ARRAY['place', 'publication'], to_jsonb({fingerprint}::text))::text \
         WHERE outbox = {key};",
        state = state.sql,
        fingerprint = Sql::bind_text(fingerprint),
        key = outbox_key,
    );
    let message = format!(
        "publication {} has been changed. If it left out rows for a time, events may be missing",
        names.publication
    );
    let hint = format!(
        "If it covered {} throughout, as with OWNER TO or REASSIGN OWNED, slot {} has every event. Stop all relays, and \
         continue from the stored position with:\n\n{statement}\n\nOtherwise: {START_OVER_HINT}",
        pipeline.list_source_tables()[0],
        names.slot
    );
    Error::needs_operator("publication_changed", message, hint).into()
}

fn find_resume_problem(slot: &Slot, checkpoint: &WalCheckpoint) -> Option<String> {
    let is_publication_changed = slot.publication_fingerprint.as_ref() != Some(&checkpoint.publication_fingerprint);
    find_slot_problem(slot, checkpoint)
        .or_else(|| is_publication_changed.then(|| describe_publication_change(&slot.names)))
}

fn find_slot_problem(slot: &Slot, checkpoint: &WalCheckpoint) -> Option<String> {
    let name = &slot.names.slot;
    match slot.confirmed_lsn {
        None if slot.exists => Some(format!("the server has invalidated slot {name}")),
        None => Some(format!("slot {name} no longer exists")),
        // The relay confirms only positions that it has stored.
        Some(confirmed_lsn) if confirmed_lsn > checkpoint.position.lsn => {
            Some(format!("slot {name} was recreated, or moved by another reader"))
        }
        Some(_) if checkpoint.position.lsn > slot.wal_end_lsn => {
            Some("the stored position belongs to another server's log".into())
        }
        Some(_) => None,
    }
}

fn describe_publication_change(names: &ReplicationNames) -> String {
    format!("publication {} has been changed or dropped", names.publication)
}

#[cfg(test)]
mod tests {
    use super::WalPosition;

    #[test]
    fn source_fields_have_position_and_transaction_id() {
        assert_eq!(
            WalPosition { lsn: 100, row_count: 2 }.format_source_fields(7),
            r#""sequence":"[\"100\",\"2\"]","txId":7,"lsn":100,"xmin":null,"origin":null,"origin_lsn":null"#
        );
    }
}
