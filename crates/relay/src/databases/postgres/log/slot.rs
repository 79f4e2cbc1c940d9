//! The outbox's replication slot and publication.
//!
//! The ones that outboxd creates have names derived from the table name, and only those are ever dropped.

use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use crate::catalog::Table;
use crate::pipeline::Pipeline;
use crate::sql::{Session, Sql, define_row, sql};
use crate::{AdoptedSlot, Result};

/// The state of the outbox's replication slot and publication, as read from the catalog.
pub struct Slot {
    /// The names of the slot and the publication.
    pub names: ReplicationNames,
    /// Whether the slot exists in this database.
    pub exists: bool,
    /// The LSN that the slot's consumer has confirmed. `None` if the slot is missing, invalidated or not for
    /// `pgoutput`.
    pub confirmed_lsn: Option<u64>,
    /// The oldest LSN that the server retains for the slot.
    pub restart_lsn: Option<u64>,
    /// The current end of the WAL.
    pub wal_end_lsn: u64,
    /// The publication's fingerprint, if the publication is usable. See [`build_fingerprint_sql`].
    pub publication_fingerprint: Option<String>,
    /// The OID of the publication's owner.
    pub publication_owner: Option<i64>,
    /// The OIDs of the outbox's source tables, in the same order. A missing table has 0.
    pub table_ids: Vec<u32>,
    /// The session user.
    pub user: String,
    /// The slot's output plugin.
    pub plugin: Option<String>,
    /// A description of the process that is attached to the slot, unless that process is an outboxd.
    pub foreign_consumer: Option<String>,
}

/// The names of the objects that logical replication uses.
pub struct ReplicationNames {
    /// The publication name.
    pub publication: String,
    /// The replication slot name.
    pub slot: String,
}

define_row! {
    /// A row of `slot.sql`. [`Slot`] documents the columns.
    struct SlotRow {
        name: String,
        exists: bool,
        confirmed_lsn: Option<i64>,
        restart_lsn: Option<i64>,
        wal_end_lsn: i64,
        publication_fingerprint: Option<String>,
        table_ids: String,
        user: String,
        plugin: Option<String>,
        foreign_consumer: Option<String>,
        publication_owner: Option<i64>,
    }
}

/// An expression for the end of the WAL as an integer. On a standby, it is the last replayed LSN.
pub const WAL_END_LSN_SQL: &str = "(CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_insert_lsn() END - '0/0')::bigint";

impl Slot {
    /// Reads the outbox's adopted slot if it has one, and otherwise the slot with the default name.
    pub async fn read(session: &mut Session, pipeline: &Pipeline) -> Result<Self> {
        Self::read_by_name(session, pipeline, pipeline.adopted_slot.as_ref().map(|adopted| &*adopted.name)).await
    }

    /// Reads the slot `adopted_name`, or the slot with the default name if that is `None`.
    pub async fn read_by_name(session: &mut Session, pipeline: &Pipeline, adopted_name: Option<&str>) -> Result<Self> {
        let query = sql!(
            include_str!("slot.sql"),
            log_end = WAL_END_LSN_SQL,
            fingerprint = build_fingerprint_sql(pipeline),
            tables = build_table_ids_sql(pipeline),
            publication = Sql::bind_text(get_publication_name(pipeline)),
            adopted_name = Sql::bind_optional_text(adopted_name),
            default_name = Sql::bind_text(build_default_name(&pipeline.table)),
        );
        let row = session.fetch_one::<SlotRow>(&query).await?;
        Ok(Self {
            names: ReplicationNames { publication: get_publication_name(pipeline), slot: row.name },
            exists: row.exists,
            confirmed_lsn: row.confirmed_lsn.map(i64::cast_unsigned),
            restart_lsn: row.restart_lsn.map(i64::cast_unsigned),
            wal_end_lsn: row.wal_end_lsn.cast_unsigned(),
            publication_fingerprint: row.publication_fingerprint,
            publication_owner: row.publication_owner,
            table_ids: row.table_ids.split(' ').map(|id| id.parse().unwrap_or(0)).collect(),
            user: row.user,
            plugin: row.plugin,
            foreign_consumer: row.foreign_consumer,
        })
    }

    /// Whether the slot with the default name exists. Polling checks this first, because it calls no WAL function, and
    /// Aurora rejects those unless `wal_level` is `logical`.
    pub async fn has_own_slot(session: &mut Session, pipeline: &Pipeline) -> Result<bool> {
        let level_query = "SELECT current_setting('wal_level') = 'logical'".into();
        if !session.fetch_one::<bool>(&level_query).await? {
            return Ok(false);
        }
        let template = "SELECT 1 FROM pg_replication_slots, pg_database \
                        WHERE datname = current_database() AND slot_name = concat({default_name}::text, '_', oid)";
        let slot_query = sql!(template, default_name = Sql::bind_text(build_default_name(&pipeline.table)));
        Ok(session.fetch_optional::<()>(&slot_query).await?.is_some())
    }

    /// Creates the slot, with failover on PostgreSQL 17 or later. The server first waits for open transactions to end.
    pub async fn create(&self, session: &mut Session) -> Result<()> {
        const NOTICE_DELAY: Duration = Duration::from_secs(2);
        let _notice_task = crate::task::spawn(async {
            tokio::time::sleep(NOTICE_DELAY).await;
            tracing::info!(
                code = "waiting_for_slot_creation",
                "creating the replication slot waits until the open transactions have ended"
            );
        });
        let version_query = "SELECT current_setting('server_version_num')::integer >= 170000";
        let has_failover = session.fetch_one::<bool>(&version_query.into()).await?;
        let template = "SELECT 1 FROM pg_create_logical_replication_slot({name}, 'pgoutput'{failover})";
        let failover = if has_failover { ", failover => true" } else { "" };
        session.fetch_one(&sql!(template, name = Sql::bind_text(&self.names.slot), failover)).await
    }

    /// Terminates the slot's consumer and drops the slot, if the slot exists and `guard` holds.
    pub async fn drop_slot(&self, session: &mut Session, guard: &Sql) -> Result<()> {
        self.terminate_consumer(session, guard).await?;
        self.call_slot_function(session, "pg_drop_replication_slot(slot_name)", guard).await
    }

    /// Terminates the backend that is attached to the slot, if `guard` holds. The server would otherwise reserve the
    /// slot for an unresponsive relay until `wal_sender_timeout`.
    pub async fn terminate_consumer(&self, session: &mut Session, guard: &Sql) -> Result<()> {
        self.call_slot_function(session, "pg_terminate_backend(active_pid, 2000)", guard).await
    }

    async fn call_slot_function(&self, session: &mut Session, function: &'static str, guard: &Sql) -> Result<()> {
        if !self.exists {
            return Ok(());
        }
        let template = "SELECT {function} FROM pg_replication_slots WHERE slot_name = {name} AND {guard} > 0";
        session.execute(&sql!(template, function, name = Sql::bind_text(&self.names.slot), guard)).await.map(drop)
    }
}

/// Returns the CREATE PUBLICATION statement for `tables`, with a name derived from `outbox_table`.
///
/// Unless `has_changes`, it publishes only inserts. That needs no replica identity, so updates and deletes cannot fail.
pub fn build_create_publication(outbox_table: &Table, tables: &[&Table], has_changes: bool) -> Sql {
    let template = "CREATE PUBLICATION {name} FOR TABLE {tables} \
                    WITH (publish = '{operations}', publish_via_partition_root = true);\n";
    let tables = Sql::join(tables.iter().map(|table| sql!("ONLY {table}", table = &table.sql)), ", ");
    let operations = if has_changes { "insert, update, delete, truncate" } else { "insert" };
    sql!(template, name = Sql::quote_identifier(&build_default_name(outbox_table), '"'), tables, operations)
}

/// Drops the publication with the default name if it exists, and creates it for the outbox's source tables.
pub async fn recreate_publication(session: &mut Session, pipeline: &Pipeline) -> Result<()> {
    let table = &pipeline.table;
    let name = Sql::quote_identifier(&build_default_name(table), '"');
    let create = build_create_publication(table, &pipeline.list_source_tables(), pipeline.get_changes().is_some());
    let script = sql!("DROP PUBLICATION IF EXISTS {name};\n{create}", name, create);
    session.run_script(&script).await.map_err(|error| {
        if !error.is_fatal() {
            return error;
        }
        error.escalate(
            "publication_creation_failed",
            format!("cannot create the publication for {table}"),
            format!("As the table's owner, with CREATE on the database, run:\n\n{script}"),
        )
    })
}

/// Returns an expression whose value changes with any change to the publication, and is NULL if that is unusable.
pub fn build_fingerprint_sql(pipeline: &Pipeline) -> Sql {
    let publication = Sql::bind_text(get_publication_name(pipeline));
    let has_changes = if pipeline.get_changes().is_some() { "true" } else { "false" };
    sql!(include_str!("publication.sql"), tables = build_table_ids_sql(pipeline), publication, has_changes)
}

/// Returns a comma-separated list of expressions for the OIDs of the outbox's source tables.
pub fn build_table_ids_sql(pipeline: &Pipeline) -> Sql {
    Sql::join(
        pipeline
            .list_source_tables()
            .iter()
            .map(|table| sql!("to_regclass({name})::oid", name = Sql::bind_text(table.sql.to_string()))),
        ", ",
    )
}

fn get_publication_name(pipeline: &Pipeline) -> String {
    match &pipeline.adopted_slot {
        Some(AdoptedSlot { publication: Some(name), .. }) => name.clone(),
        Some(AdoptedSlot { name, .. }) if !name.starts_with("outboxd_") => "dbz_publication".into(),
        _ => build_default_name(&pipeline.table),
    }
}

/// Derives the name of the publication, which is also the prefix of the slot name. Existing servers store these names,
/// so the derivation must never change.
fn build_default_name(table: &Table) -> String {
    const MAX_PREFIX_LENGTH: usize = 32;
    let sanitize =
        |character: char| if character.is_ascii_alphanumeric() { character.to_ascii_lowercase() } else { '_' };
    let qualified_name = format!("{}\0{}", table.original_schema.as_deref().unwrap_or("public"), table.pipeline_id);
    let prefix: String = table.pipeline_id.chars().take(MAX_PREFIX_LENGTH).map(sanitize).collect();
    format!("outboxd_{prefix}_{:08x}", xxh3_64(qualified_name.as_bytes()) as u32)
}
