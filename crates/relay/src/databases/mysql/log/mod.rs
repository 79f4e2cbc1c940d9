//! CDC from the binlog of MySQL and MariaDB. A reader thread forwards the committed rows of the source tables, and the
//! stream decodes them.

mod alteration;
mod capture;
mod charsets;
mod column_mapping;
mod connection;
mod decoder;
mod events;
mod format;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod gtid;
mod json;
mod layout;
mod position;
mod reader_thread;
mod replication;
mod schema_history;
mod server;
mod spool;
mod statement;
mod stream;
mod transactions;
mod values;
mod versioning;

use async_trait::async_trait;
use layout::TableLayout;
use outboxd_core::Error;
use position::{BinlogCheckpoint, FIRST_EVENT_OFFSET, FilePosition, PositionTracker, TransactionBoundary};
use reader_thread::ReaderThread;
use schema_history::TrackedLayout;
use server::ServerInfo;
use transactions::BinlogItem;

use crate::cdc::{
    ChangeStream, LogStatus, OpenOptions, PreparedLog, ReplicationLog, StreamError, StreamResult, parse_position,
};
use crate::changes::TableCaptureDriver;
use crate::pipeline::Pipeline;
use crate::sql::Session;
use crate::store::LogPosition;
use crate::{Address, Result, Start};

/// The [`ReplicationLog`] of MySQL and MariaDB.
pub struct Binlog;

#[async_trait]
impl ReplicationLog for Binlog {
    async fn check(&self, session: &mut Session, database: &Address, pipeline: &Pipeline) -> Result<()> {
        let server = ServerInfo::read(session, pipeline).await?;
        server.require_settings(session).await?;
        // If the table records progress, the reconciliation scan publishes the rows that the binlog lacks.
        if pipeline.relies_on_log() {
            replication::require_logged_updates(session, &server).await?;
        }
        if pipeline.adopted_slot.is_some() {
            return Err(Error::invalid_config("start", "MySQL has no slots", "Use gtid:SET or binlog:FILE:POSITION"));
        }
        // Reading from the binlog verifies the replication connection and its privileges.
        let end_position = server.read_end_position(session).await?;
        read_file_creation_time(&end_position, database, &server).await?;
        Ok(())
    }

    async fn prepare(
        &self,
        session: &mut Session,
        database: &Address,
        pipeline: &Pipeline,
        start: Option<&Start>,
    ) -> Result<PreparedLog> {
        let server = ServerInfo::read(session, pipeline).await?;
        let layouts = read_layouts(session, pipeline).await?;
        let end_boundary = server.read_end_boundary(session).await?;
        if layouts != read_layouts(session, pipeline).await? {
            return Err(Error::unavailable(format!("{} is being altered", pipeline.table)));
        }
        let requested_boundary =
            start.map(|start| resolve_start_boundary(start, &server, &end_boundary)).transpose()?.flatten();
        let is_new = requested_boundary.is_none();
        let mut restart_point = requested_boundary.unwrap_or(end_boundary);
        if is_new {
            restart_point.position.file_created_at =
                read_file_creation_time(&restart_point.position, database, &server).await?;
        } else {
            // Verify that the requested position is readable before it is stored.
            let hint = "Give the connector's last offset, or use --start beginning, which publishes every row that the table has";
            match ReaderThread::spawn(database, &server, &restart_point).receive_item().await {
                Err(
                    StreamError::PositionLost(message)
                    | StreamError::UnloggedRows(message)
                    | StreamError::ReopenRequired(message, _),
                ) => {
                    return Err(Error::invalid_config("start", message, hint).with_code("start_position_unreadable"));
                }
                Err(StreamError::Failed(error)) => return Err(error),
                Ok(_) => {}
            }
        }
        // The tables may have been altered since a requested position, so their layouts there are unknown.
        let name = pipeline.get_changes().is_none().then(|| pipeline.table.name.clone());
        let track_layout = |layout| TrackedLayout {
            name: name.clone(),
            schema: pipeline.table.schema.clone().filter(|_| name.is_some()),
            layout: if is_new { layout } else { TableLayout::default() },
            is_stale: !is_new,
        };
        let tables = layouts.into_iter().map(track_layout).collect();
        let mut checkpoint =
            BinlogCheckpoint { server_id: server.id, restart_point, tables, ..BinlogCheckpoint::default() };
        if pipeline.relies_on_log() && server.is_mariadb && !server.logs_replicated_updates {
            checkpoint.applied_gtids = Some(replication::read_applied_gtids(session).await?);
        }
        Ok(PreparedLog { position: checkpoint.encode(), is_new, created_objects: Vec::new() })
    }

    fn get_capture_driver(&self) -> &'static dyn TableCaptureDriver {
        &capture::MySqlTableCapture
    }

    async fn open(&self, session: &mut Session, options: OpenOptions<'_>) -> StreamResult<Box<dyn ChangeStream>> {
        let mut server = ServerInfo::read(session, options.pipeline).await?;
        let mut checkpoint = parse_position::<BinlogCheckpoint>(options.position)?.adapt_to_server(&server)?;
        if let Some(tracked) = checkpoint.tables.first_mut()
            && options.pipeline.get_changes().is_none()
        {
            let table = &options.pipeline.table;
            tracked.schema = tracked.schema.take().or_else(|| table.schema.clone());
            if tracked.schema != table.schema {
                return Err(StreamError::PositionLost(format!(
                    "{table} was in another database at the stored binlog position"
                )));
            }
            let logged_name = tracked.name.get_or_insert_with(|| table.pipeline_id.clone());
            server.table_filter.former_name = (*logged_name != table.name).then(|| logged_name.clone());
        }
        // After a binlog reset, the server reuses file names and GTIDs.
        let position = &checkpoint.restart_point.position;
        let end = server.read_end_position(session).await?;
        let created_at = if position.file_created_at.is_some() {
            read_file_creation_time(position, options.database, &server).await?
        } else {
            None
        };
        if position.as_offset() > end.as_offset()
            || created_at.is_some_and(|created_at| Some(created_at) != position.file_created_at)
        {
            return Err(StreamError::PositionLost("the binlog has been reset".into()));
        }
        if server.has_gtids && checkpoint.restart_point.gtids.is_none() {
            tracing::warn!(
                code = "position_without_gtids",
                "CDC began before GTIDs were on, so its position will not survive a failover until --start-over"
            );
        }
        let reader = ReaderThread::spawn(options.database, &server, &checkpoint.restart_point);
        Ok(Box::new(stream::BinlogStream::new(
            reader,
            server,
            &options,
            PositionTracker::new(checkpoint),
            end.as_offset(),
        )))
    }

    async fn read_status(
        &self,
        session: &mut Session,
        pipeline: &Pipeline,
        stored_position: Option<&LogPosition>,
    ) -> Result<LogStatus> {
        let Some(Ok(checkpoint)) = stored_position.map(parse_position::<BinlogCheckpoint>) else {
            return Ok(LogStatus::default());
        };
        let server = ServerInfo::read(session, pipeline).await?;
        let position = &checkpoint.restart_point.position;
        let files = match server.list_binlog_files(session).await {
            Ok(files) if server.id == checkpoint.server_id => files,
            Ok(_) => return Ok(LogStatus::default()),
            Err(error) if error.is_fatal() => {
                return Ok(LogStatus { problem: Some(error.message().into()), ..LogStatus::default() });
            }
            Err(error) => return Err(error),
        };
        let remaining_file_bytes = files
            .iter()
            .skip_while(|(name, _)| **name != *position.file)
            .map(|(_, size)| *size)
            .reduce(|total, size| total + size);
        Ok(LogStatus {
            lag_bytes: remaining_file_bytes.map(|bytes| bytes.saturating_sub(position.offset)),
            problem: (remaining_file_bytes.is_none() && !position.file.is_empty())
                .then(|| format!("{} has been purged", position.file)),
            position: Some(match &checkpoint.restart_point.gtids {
                Some(gtids) if !gtids.is_empty() => format!("gtid:{}", String::from(gtids.clone())),
                _ => format!("binlog:{}:{}", position.file, position.offset),
            }),
            ..LogStatus::default()
        })
    }
}

async fn read_layouts(session: &mut Session, pipeline: &Pipeline) -> Result<Vec<TableLayout>> {
    let mut layouts = Vec::new();
    for table in pipeline.list_source_tables() {
        layouts.push(TableLayout::read(session, table).await?);
    }
    Ok(layouts)
}

fn resolve_start_boundary(
    start: &Start,
    server: &ServerInfo,
    end_boundary: &TransactionBoundary,
) -> Result<Option<TransactionBoundary>> {
    let invalid_start = |message: String| {
        Error::invalid_config("start", message, "Give the connector's last offset, as gtid:SET or binlog:FILE:POSITION")
    };
    Ok(match start {
        Start::Gtids(_) if !server.has_gtids => {
            return Err(invalid_start("the server's gtid_mode is not ON".into()).with_code("gtid_mode_off"));
        }
        Start::Gtids(text) => Some(TransactionBoundary {
            position: FilePosition::default(),
            gtids: Some(text.clone().try_into().map_err(invalid_start)?),
        }),
        Start::Binlog(file, offset) => {
            let position = FilePosition { file: file.as_str().into(), file_created_at: None, offset: *offset };
            if position.as_offset() > end_boundary.position.as_offset() {
                return Err(invalid_start(format!(
                    "the binlog ends at {}:{}",
                    end_boundary.position.file, end_boundary.position.offset
                )));
            }
            Some(TransactionBoundary { position, gtids: None })
        }
        _ => None,
    })
}

/// Returns the creation time of the file that contains `position`, or `None` if that file has been purged.
async fn read_file_creation_time(
    position: &FilePosition,
    database: &Address,
    server: &ServerInfo,
) -> Result<Option<u32>> {
    let start =
        TransactionBoundary { position: FilePosition { offset: FIRST_EVENT_OFFSET, ..position.clone() }, gtids: None };
    match ReaderThread::spawn(database, server, &start).receive_item().await {
        Ok(BinlogItem::PositionUpdate(first)) => Ok(first.file_created_at),
        Err(StreamError::Failed(error)) => Err(error),
        _ => Ok(None),
    }
}
