//! The thread that reads the binlog, so that decompressing and spooling a large transaction do not block other tasks.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use outboxd_core::Error;
use tokio::sync::mpsc::{Receiver, Sender, channel};

use super::connection::{BinlogConnection, ServerError};
use super::events::ParseError;
use super::position::TransactionBoundary;
use super::server::ServerInfo;
use super::statement::TableFilter;
use super::transactions::{BinlogItem, StopReason, TransactionAssembler};
use crate::cdc::{StreamError, StreamResult};
use crate::databases::build_log_decode_error;
use crate::databases::mysql::error_codes;
use crate::{Address, temp_file};

/// The number of batches that the thread can send before it blocks.
const CHANNEL_CAPACITY: usize = 2;
/// The size at which a batch is sent, even if more input is buffered.
const MAX_BATCH_BYTES: usize = 512 << 10;

/// The handle of a thread that reads the binlog. The thread exits at the first heartbeat after the handle is dropped.
pub struct ReaderThread {
    receiver: Receiver<ItemBatch>,
    items: VecDeque<BinlogItem>,
    error: Option<StreamError>,
}

/// Items, and the error that ended the thread after them.
type ItemBatch = (Vec<BinlogItem>, Option<StreamError>);

impl ReaderThread {
    /// Starts a thread that connects to `server` and reads the binlog from `start`.
    pub fn spawn(database: &Address, server: &ServerInfo, start: &TransactionBoundary) -> Self {
        let (sender, receiver) = channel(CHANNEL_CAPACITY);
        let database = database.with_only_host(server.host_index);
        let start = start.clone();
        let table_filter = server.table_filter.clone();
        let is_mariadb = server.is_mariadb;
        let timeout = server.binlog_timeout;
        let grant_statement = server.build_grant_statement();
        std::thread::spawn(move || {
            let mut batcher = ItemBatcher { sender, items: Vec::new(), byte_count: 0, first_item_at: Instant::now() };
            let error = match BinlogConnection::connect(&database, timeout) {
                Ok(mut connection) => match connection.request_binlog_dump(&start, is_mariadb) {
                    Ok(()) => {
                        classify_stop_reason(forward_events(connection, table_filter, &mut batcher), grant_statement)
                    }
                    Err(error) => build_connection_error(&error),
                },
                Err(error) => build_connection_error(&error),
            };
            let _ = batcher.sender.blocking_send((batcher.items, Some(error)));
        });
        Self { receiver, items: VecDeque::new(), error: None }
    }

    /// Returns the next item, if it has arrived. Only [`Self::wait_for_item`] reports errors.
    pub fn peek(&mut self) -> Option<&BinlogItem> {
        if self.items.is_empty()
            && let Ok(batch) = self.receiver.try_recv()
        {
            self.store_batch(batch);
        }
        self.items.front()
    }

    /// Removes the item that [`Self::peek`] or [`Self::wait_for_item`] found.
    pub fn pop(&mut self) -> Option<BinlogItem> {
        self.items.pop_front()
    }

    /// Waits until an item is available. This is cancellation safe.
    pub async fn wait_for_item(&mut self) -> StreamResult<()> {
        while self.items.is_empty() {
            if let Some(error) = self.error.take() {
                return Err(error);
            }
            let batch = self.receiver.recv().await.ok_or(Error::unavailable("the binlog's reader has ended"))?;
            self.store_batch(batch);
        }
        Ok(())
    }

    /// Waits for the next item and removes it.
    pub async fn receive_item(&mut self) -> StreamResult<BinlogItem> {
        self.wait_for_item().await?;
        Ok(self.pop().expect("wait_for_item found an item"))
    }

    fn store_batch(&mut self, (items, error): ItemBatch) {
        self.items = items.into();
        self.error = error;
    }
}

/// Batches items while more input is buffered, because each send wakes the relay's task.
struct ItemBatcher {
    sender: Sender<ItemBatch>,
    items: Vec<BinlogItem>,
    byte_count: usize,
    /// The time at which the first of `items` was added.
    first_item_at: Instant,
}

impl ItemBatcher {
    fn push(&mut self, item: BinlogItem) -> Result<(), StopReason> {
        if self.items.is_empty() {
            self.first_item_at = Instant::now();
        }
        self.byte_count += size_of::<BinlogItem>();
        if let BinlogItem::TableMap(_, bytes) | BinlogItem::Rows(_, _, bytes) = &item {
            self.byte_count += bytes.len();
        }
        self.items.push(item);
        if self.byte_count < MAX_BATCH_BYTES { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> Result<(), StopReason> {
        self.byte_count = 0;
        self.sender.blocking_send((std::mem::take(&mut self.items), None)).map_err(|_| StopReason::ReceiverDropped)
    }
}

fn forward_events(
    mut connection: BinlogConnection,
    table_filter: TableFilter,
    batcher: &mut ItemBatcher,
) -> StopReason {
    const MAX_FLUSH_DELAY: Duration = Duration::from_millis(5);
    let mut assembler = TransactionAssembler::new(table_filter);
    let mut forward_next_event = || {
        assembler.read_event(&mut connection, &mut |item| batcher.push(item))?;
        let is_flush_due = !batcher.items.is_empty()
            && (connection.is_buffer_empty() || batcher.first_item_at.elapsed() > MAX_FLUSH_DELAY);
        if is_flush_due { batcher.flush() } else { Ok(()) }
    };
    loop {
        if let Err(reason) = forward_next_event() {
            return reason;
        }
    }
}

fn classify_stop_reason(reason: StopReason, grant_statement: String) -> StreamError {
    let error = match reason {
        StopReason::Parse(ParseError::Io(error)) => error,
        StopReason::Parse(ParseError::Malformed(error)) => return error.into(),
        StopReason::Parse(ParseError::UnknownEvent(event_type)) => {
            return build_log_decode_error(format!("unknown binlog event of type {event_type}")).into();
        }
        StopReason::Spool(error) => return temp_file::convert_io_error(error).into(),
        StopReason::Gap(message) => return StreamError::PositionLost(message.into()),
        StopReason::ReceiverDropped => io::ErrorKind::BrokenPipe.into(),
    };
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(ServerError { code: error_codes::ACCESS_DENIED | error_codes::SPECIFIC_ACCESS_DENIED, message }) => {
            Error::needs_operator("missing_replication_privilege", message, grant_statement).into()
        }
        Some(ServerError { code: error_codes::SOURCE_FATAL_ERROR_READING_BINLOG, message })
            if !is_connection_error_message(message) =>
        {
            StreamError::PositionLost(format!(
                "the binlog cannot be read from the stored position: {}",
                message.trim_end_matches('.')
            ))
        }
        _ if error.kind() == io::ErrorKind::WouldBlock => {
            Error::unavailable("the binlog connection timed out with no event or heartbeat").into()
        }
        _ => build_connection_error(&error),
    }
}

fn build_connection_error(error: &io::Error) -> StreamError {
    let connection_error = Error::unavailable(format!("the binlog connection failed: {error}"));
    match error.get_ref().and_then(|cause| cause.downcast_ref::<Error>()) {
        Some(cause) => connection_error.with_code(cause.code()).into(),
        None => connection_error.into(),
    }
}

/// Whether `message` reports a connection error, to which MySQL gives the same code as to a purged file.
fn is_connection_error_message(message: &str) -> bool {
    ["same server_uuid", "Failed on my_net_write", "failed on flush_net"]
        .iter()
        .any(|fragment| message.contains(fragment))
}
