//! Servers that apply replicated transactions without writing them to their own binlog, as MariaDB does by default.

use outboxd_core::Error;

use super::position::BinlogCheckpoint;
use super::server::ServerInfo;
use crate::Result;
use crate::cdc::{StreamError, StreamResult};
use crate::sql::{Cell, Session};

/// How to make a server log the transactions that it applies.
const ENABLE_LOGGING_HINT: &str = "Put log_slave_updates = ON in the server's configuration, and restart it";

/// Fails if the server is applying transactions that its binlog will not have.
pub async fn require_logged_updates(session: &mut Session, server: &ServerInfo) -> Result<()> {
    if server.logs_replicated_updates || !is_applying_replication(session, server).await? {
        return Ok(());
    }
    let message =
        "the server applies replicated transactions with log_slave_updates = OFF, so its binlog lacks their rows";
    Err(Error::needs_operator(
        "replicated_updates_not_logged",
        message,
        format!("{ENABLE_LOGGING_HINT}, or connect to the server that the application writes to"),
    ))
}

/// Fails if the server has applied unlogged transactions since `checkpoint.applied_gtids` was recorded, and otherwise
/// updates that field. This detects replication that ran only between two checks, or while no relay was running.
pub async fn track_applied_gtids(
    session: &mut Session,
    server: &ServerInfo,
    checkpoint: &mut BinlogCheckpoint,
) -> StreamResult<()> {
    if !server.is_mariadb || (server.logs_replicated_updates && checkpoint.applied_gtids.is_none()) {
        return Ok(());
    }
    let applied_gtids = read_applied_gtids(session).await?;
    if checkpoint.applied_gtids.as_ref().is_some_and(|recorded_gtids| *recorded_gtids != applied_gtids) {
        let message = "the server has applied replicated transactions with log_slave_updates = OFF, so its binlog lacks \
                     their rows";
        return Err(StreamError::PositionLost(message.into()));
    }
    checkpoint.applied_gtids = (!server.logs_replicated_updates).then_some(applied_gtids);
    Ok(())
}

/// Returns the GTIDs that a MariaDB server has applied as a replica. They change with each applied transaction.
pub async fn read_applied_gtids(session: &mut Session) -> Result<String> {
    session.fetch_one(&"SELECT @@global.gtid_slave_pos".into()).await
}

/// Whether a replication applier is running, or the server is a node of a Galera cluster with other nodes.
async fn is_applying_replication(session: &mut Session, server: &ServerInfo) -> Result<bool> {
    /// The column `Replica_SQL_Running`.
    const SQL_RUNNING_INDEX: usize = 11;
    let applying = if server.is_mariadb {
        let query = "SELECT 1 FROM information_schema.global_status \
                     WHERE (variable_name = 'SLAVES_RUNNING' AND variable_value > 0) \
                     OR (variable_name = 'WSREP_CLUSTER_SIZE' AND variable_value > 1)";
        session.fetch_all::<bool>(&query.into()).await?
    } else {
        let is_running = |cells: &[Cell<'_>]| Ok(matches!(cells.get(SQL_RUNNING_INDEX), Some(Cell::Bytes(b"Yes"))));
        session.fetch_with(&server.get_replica_status_query().into(), is_running).await?
    };
    Ok(applying.contains(&true))
}
