//! Converts the reader thread's items to batches of events.

use std::sync::Arc;

use async_trait::async_trait;
use foldhash::HashSet;
use outboxd_core::{Event, ReadRequest, RowId};
use tokio::time::{Instant, timeout_at};

use super::alteration::AlterAction;
use super::decoder::{BinlogRow, Decoder, TransactionMetadata};
use super::events::{Operation, read_length_encoded_int};
use super::layout::TableLayout;
use super::position::{PositionTracker, TransactionBoundary};
use super::reader_thread::ReaderThread;
use super::schema_history::TrackedLayout;
use super::server::ServerInfo;
use super::transactions::{BinlogItem, Commit, GroupEnd};
use super::{charsets, replication, versioning};
use crate::catalog::Column;
use crate::cdc::{ChangeStream, LogBatch, LogOffset, OpenOptions, ReadDeadline, StreamError, StreamResult};
use crate::changes::{Change, EnvelopeEncoder};
use crate::databases::bytes::{ByteReader, DecodeError};
use crate::outbox::Outbox;
use crate::pipeline::{Pipeline, PipelineSource};
use crate::sql::{Session, sql};
use crate::store::LogPosition;
use crate::throttle::Throttle;
use crate::{Address, Result};

/// The minimum interval between warnings about statement-based logging.
const WARNING_INTERVAL_SECONDS: u64 = 60;

/// The [`ChangeStream`] that reads the binlog.
pub struct BinlogStream {
    reader: ReaderThread,
    server: ServerInfo,
    database: Address,
    pipeline: Arc<Pipeline>,
    tracker: PositionTracker,
    /// The decoder of each source table, or `None` until its table map has been read.
    decoders: Vec<Option<Arc<Decoder>>>,
    /// Whether a decoder has been built since the last batch of rows.
    has_new_layout: bool,
    transaction_metadata: Arc<TransactionMetadata>,
    /// Where the binlog ended when the stream was opened.
    initial_end: LogOffset,
    warning_throttle: Throttle,
}

#[derive(Default)]
struct PendingBatch {
    batch: LogBatch,
    row_count: usize,
    byte_count: usize,
    /// The first row whose text needs conversion to UTF-8, and every later row, so that their order is preserved.
    deferred_rows: Vec<(BinlogRow<'static>, Arc<TransactionMetadata>)>,
    /// The index of the last row of each transaction that has ended.
    group_end_indexes: Vec<usize>,
}

impl BinlogStream {
    /// Creates a stream of the items of `reader`. `initial_end` is the current end of the binlog.
    pub fn new(
        reader: ReaderThread,
        server: ServerInfo,
        options: &OpenOptions<'_>,
        tracker: PositionTracker,
        initial_end: LogOffset,
    ) -> Self {
        let database = options.database.clone();
        let pipeline = options.pipeline.clone();
        let decoders = vec![None; server.table_filter.tables.len()];
        Self {
            reader,
            server,
            database,
            pipeline,
            tracker,
            decoders,
            has_new_layout: false,
            transaction_metadata: Arc::default(),
            initial_end,
            warning_throttle: Throttle::from_secs(WARNING_INTERVAL_SECONDS),
        }
    }

    /// Processes the items that have arrived. Stops before an item that may cause an error, until the earlier rows have
    /// been returned.
    async fn collect_batch(&mut self, session: &mut Session, request: &ReadRequest) -> StreamResult<PendingBatch> {
        let mut pending = PendingBatch::default();
        while pending.row_count < request.max_events
            && pending.byte_count < request.max_bytes
            && let Some(item) = self.reader.peek()
        {
            let can_join_batch = match item {
                BinlogItem::TableMap(table_index, bytes) => {
                    self.decoders[*table_index].as_ref().is_some_and(|decoder| decoder.table_map == *bytes)
                }
                BinlogItem::Rows(..)
                | BinlogItem::Commit(_)
                | BinlogItem::PositionUpdate(_)
                | BinlogItem::UnloggedChange
                | BinlogItem::UpdateAfterInsert => true,
                BinlogItem::End(end) => !self.tracker.commits_unseen_xa(end),
                BinlogItem::UnloggedRows | BinlogItem::Alteration(..) | BinlogItem::Truncation(_) => false,
            };
            if !can_join_batch && pending.row_count > 0 {
                break;
            }
            match self.reader.pop().expect("peek returned an item") {
                BinlogItem::PositionUpdate(position) => self.tracker.advance_to(position),
                BinlogItem::End(end) if can_join_batch => {
                    pending.group_end_indexes.extend(pending.row_count.checked_sub(1));
                    self.tracker.end_group(end);
                }
                BinlogItem::End(end) => self.end_unseen_xa(end)?,
                _ if self.tracker.is_skipping_group() => {}
                BinlogItem::Commit(_) if self.pipeline.get_changes().is_none() => {}
                BinlogItem::Commit(commit) => {
                    self.transaction_metadata = Arc::new(TransactionMetadata::from_commit(commit));
                }
                BinlogItem::TableMap(..) if can_join_batch => {}
                BinlogItem::TableMap(table_index, bytes) => {
                    self.decoders[table_index] = Some(Arc::new(self.build_decoder(session, table_index, bytes).await?));
                    self.has_new_layout = true;
                }
                BinlogItem::Rows(table_index, operation, bytes) => {
                    self.decode_rows(table_index, operation, &bytes, &mut pending)?
                }
                BinlogItem::Alteration(table_index, _)
                    if !self.pipeline.list_source_tables()[table_index].exists(session).await? =>
                {
                    let table = self.pipeline.list_source_tables()[table_index];
                    return Err(StreamError::PositionLost(format!("{table} has been dropped or renamed")));
                }
                BinlogItem::Alteration(table_index, actions) => self.record_alteration(table_index, &actions),
                BinlogItem::Truncation(table_index) => {
                    let row_index = self.tracker.get_read_row_count();
                    if self.tracker.advance_row()
                        && let Some(changes) = self.pipeline.get_changes()
                    {
                        let encoder = EnvelopeEncoder::new(changes, table_index, [], Vec::new(), &[]);
                        self.transaction_metadata.add_events(
                            &encoder,
                            Change::Truncate,
                            row_index,
                            &mut pending.batch.events,
                        );
                    }
                    break;
                }
                BinlogItem::UnloggedChange => self.log_statement_logging(),
                BinlogItem::UpdateAfterInsert => {
                    let message = format!(
                        "a transaction inserted and then updated rows of {}, and only the inserted values are published",
                        self.pipeline.table
                    );
                    self.report_anomaly(
                        "update_after_insert",
                        message,
                        "Set every column of an event before it is inserted",
                    );
                }
                BinlogItem::UnloggedRows => {
                    let message =
                        format!("a session that logs statements in place of rows wrote to {}", self.pipeline.table);
                    return Err(StreamError::UnloggedRows(message));
                }
            }
        }
        Ok(pending)
    }

    fn record_alteration(&mut self, table_index: usize, actions: &[AlterAction]) {
        self.tracker.checkpoint.tables[table_index].record_alteration(actions);
        self.decoders[table_index] = None;
        let table = self.pipeline.list_source_tables()[table_index];
        match actions {
            [AlterAction::ReplaceTable] if self.server.table_filter.former_name.take().is_some() => {
                self.tracker.checkpoint.tables[table_index].name = Some(table.name.clone());
            }
            [AlterAction::ReplaceTable] => self.pipeline.anomalies.report(
                "table_renamed",
                format!("a table was renamed from or to {table}, and the binlog reader skips rows that were written under another name"),
                "Pending rows of a table that records progress are still published. Insert any other such event again",
            ),
            [AlterAction::SwapTable] if self.pipeline.relies_on_log() => tracing::warn!(
code = "table_swapped",
"another table has taken the name {table}. After an online schema change no action is needed, but any \
                 other rows that it brought are not published"
            ),
            _ => {}
        }
    }

    /// Warns about a statement that was logged in place of rows. It rarely affects the outbox, so it is not an anomaly.
    /// A table that records progress needs no warning, because it is also scanned.
    fn log_statement_logging(&mut self) {
        if self.pipeline.relies_on_log() && self.warning_throttle.try_acquire() {
            let table = &self.pipeline.table;
            tracing::warn!(
                code = "statement_logging",
                "a session logs statements in place of rows; what its triggers add to {table} is not published"
            );
        }
    }

    /// Reports an anomaly, unless the table records progress, in which case a table scan publishes the affected rows.
    fn report_anomaly(&self, code: &'static str, message: String, hint: &str) {
        if self.pipeline.relies_on_log() {
            self.pipeline.anomalies.report(code, message, hint);
        }
    }

    fn end_unseen_xa(&mut self, end: GroupEnd) -> StreamResult<()> {
        self.tracker.end_group(end);
        let message = "an XA transaction that was prepared before CDC began has committed";
        let table = &self.pipeline.table;
        if !self.pipeline.relies_on_log() {
            return Err(StreamError::UnloggedRows(message.into()));
        }
        self.report_anomaly(
            "xa_prepared_before_cdc",
            format!("{message}. If it wrote to {table}, those events are not published"),
            "Publish them with `outboxd replay`, or insert them again",
        );
        Ok(())
    }

    async fn build_decoder(
        &mut self,
        session: &mut Session,
        table_index: usize,
        table_map: Vec<u8>,
    ) -> StreamResult<Decoder> {
        let pipeline = self.pipeline.clone();
        let table = pipeline.list_source_tables()[table_index];
        let column_count = read_length_encoded_int(&mut ByteReader(&table_map))? as usize;
        let build_layout_error = || {
            StreamError::PositionLost(format!(
                "{table} has been altered, and the binlog does not say which column is which"
            ))
        };
        let catalog_layout = TableLayout::read(session, table).await?;
        let tracked = self.tracker.checkpoint.tables[table_index].clone();
        let mut layout = tracked.layout.clone();
        // A confirmed layout that matches neither the catalog nor the table map was altered with binary logging off.
        if !tracked.is_confirmed() || (catalog_layout != layout && column_count != layout.0.len()) {
            let later_alterations = self.read_later_alterations(session, table_index).await?;
            // The tracked layout still works for an outbox if the columns of its event fields are unchanged.
            let is_unchanged =
                |column: &Column| catalog_layout.find_column(&column.name) == layout.find_column(&column.name);
            let is_layout_usable = pipeline
                .get_outbox()
                .is_some_and(|outbox| outbox.row_decoder.iter_field_columns().flatten().all(is_unchanged));
            if let Some(resolved) = tracked.resolve_layout(&catalog_layout, &later_alterations) {
                layout = resolved;
                self.tracker.checkpoint.tables[table_index] =
                    TrackedLayout { layout: layout.clone(), is_stale: false, ..tracked };
            } else if !is_layout_usable {
                return Err(build_layout_error());
            }
        }
        let decoder = match &pipeline.source {
            PipelineSource::Outbox(outbox) => Decoder::for_outbox(outbox, table_map, &layout, &catalog_layout)?,
            PipelineSource::TableChanges(changes) => {
                let definition = changes.read_table_schema(session, table_index).await?;
                let key_indexes: Option<Vec<usize>> = definition
                    .get_key_columns()
                    .iter()
                    .map(|column| Some(layout.find_column(&column.name)?.0))
                    .collect();
                let columns = layout.0.iter().map(|column| (&*column.name, &*column.type_text));
                let encoder = EnvelopeEncoder::new(
                    changes,
                    table_index,
                    columns,
                    key_indexes.ok_or_else(build_layout_error)?,
                    &definition.columns,
                );
                Decoder::for_changes(encoder, table_map, &layout)?
            }
        };
        let mut decoder = decoder.ok_or_else(build_layout_error)?;
        if self.server.is_mariadb
            && let Some(row_end_index) = versioning::find_row_end_index(session, table, &layout).await?
        {
            decoder.column_mapping.add_row_end(row_end_index);
        }
        Ok(decoder)
    }

    /// Returns the actions of each statement that alters the table, from the current boundary to the end of the binlog.
    async fn read_later_alterations(
        &self,
        session: &mut Session,
        table_index: usize,
    ) -> StreamResult<Vec<Vec<AlterAction>>> {
        let end = self.server.read_end_position(session).await?.as_offset();
        let TransactionBoundary { position, gtids } = self.tracker.checkpoint.restart_point.clone();
        let restart_point = TransactionBoundary { gtids: gtids.filter(|_| !position.is_requestable()), position };
        let mut lookahead_reader = ReaderThread::spawn(&self.database, &self.server, &restart_point);
        let mut later_alterations = Vec::new();
        loop {
            match lookahead_reader.receive_item().await? {
                BinlogItem::Alteration(altered_index, actions) if altered_index == table_index => {
                    later_alterations.push(actions)
                }
                BinlogItem::End(GroupEnd { position, .. }) | BinlogItem::PositionUpdate(position)
                    if position.as_offset() >= end =>
                {
                    return Ok(later_alterations);
                }
                _ => {}
            }
        }
    }

    fn decode_rows(
        &mut self,
        table_index: usize,
        operation: Operation,
        rows: &[u8],
        pending: &mut PendingBatch,
    ) -> Result<()> {
        let decoder = self.decoders[table_index].as_ref().ok_or(DecodeError("rows came before their table map"))?;
        pending.byte_count += rows.len();
        for images in decoder.column_mapping.decode_rows(operation, rows)? {
            let (mut row, mut new_row) = images?;
            let row_index = self.tracker.get_read_row_count();
            if !self.tracker.advance_row() {
                continue;
            }
            let operation = if decoder.column_mapping.has_row_end {
                versioning::translate_change(operation, &mut row, &mut new_row)
            } else {
                Some(operation)
            };
            let Some(operation) = operation else { continue };
            pending.row_count += 1;
            let binlog_row = BinlogRow { decoder: decoder.clone(), operation, row, new_row, row_index };
            if pending.deferred_rows.is_empty() && !binlog_row.has_non_utf8_text() {
                pending.batch.is_partial |=
                    binlog_row.add_events(&self.transaction_metadata, &mut pending.batch.events)?;
            } else {
                pending.deferred_rows.push((binlog_row.into_owned(), self.transaction_metadata.clone()));
            }
        }
        Ok(())
    }

    /// Waits until the transactions of `events` are visible to other sessions.
    ///
    /// A commit is in the binlog before it is visible, and stays invisible while a semi-synchronous replica is
    /// unreachable. A shared lock on one of its rows is granted only once it is visible, and is released immediately.
    async fn wait_for_visibility(
        &self,
        session: &mut Session,
        Outbox { table, row_decoder, .. }: &Outbox,
        events: &[Event],
        group_end_indexes: &[usize],
    ) -> Result<()> {
        // If commits become visible in binlog order, checking the last row is sufficient.
        let group_end_events =
            group_end_indexes.iter().filter(|_| !self.server.orders_commits).map(|event_index| &events[*event_index]);
        let mut invisible_ids: Vec<RowId> =
            group_end_events.chain(events.last()).map(|event| event.row.clone()).collect();
        let table = &sql!(session.dialect.table_with_primary_key_hint, table = &table.sql);
        // Query without a lock first, because a later transaction may have locked a row that is already visible.
        for lock_clause in ["", "LOCK IN SHARE MODE"] {
            let visible_ids =
                HashSet::from_iter(row_decoder.filter_ids(session, table, &invisible_ids, &lock_clause.into()).await?);
            invisible_ids.retain(|row| !visible_ids.contains(row));
        }
        Ok(())
    }
}

#[async_trait]
impl ChangeStream for BinlogStream {
    async fn read(
        &mut self,
        session: &mut Session,
        request: &ReadRequest,
        deadline: ReadDeadline,
    ) -> StreamResult<LogBatch> {
        loop {
            let PendingBatch { mut batch, mut deferred_rows, group_end_indexes, .. } =
                self.collect_batch(session, request).await?;
            let rows = deferred_rows
                .iter_mut()
                .flat_map(|(binlog_row, _)| binlog_row.row.iter_mut().chain(binlog_row.new_row.iter_mut().flatten()));
            charsets::convert_to_utf8(session, rows.flatten().collect()).await?;
            for (binlog_row, metadata) in &deferred_rows {
                batch.is_partial |= binlog_row.add_events(metadata, &mut batch.events)?;
            }
            if !batch.events.is_empty() {
                // Table changes do not wait: application rows are often locked for a long time, and a change event
                // needs no lookup.
                if let Some(outbox) = self.pipeline.get_outbox() {
                    self.wait_for_visibility(session, outbox, &batch.events, &group_end_indexes).await?;
                    batch.has_new_layout = std::mem::take(&mut self.has_new_layout);
                }
                return Ok(batch);
            }
            if let Some(former_name) = &self.server.table_filter.former_name
                && self.tracker.get_current_offset() >= self.initial_end
            {
                let message =
                    format!("the binlog has no statement that renames {former_name} to {}", self.pipeline.table);
                return Err(StreamError::PositionLost(message));
            }
            if self.get_read_offset() >= deadline.offset || Instant::now() >= deadline.time {
                return Ok(batch);
            }
            let Ok(wait_result) = timeout_at(deadline.time, self.reader.wait_for_item()).await else {
                return Ok(batch);
            };
            wait_result?;
        }
    }

    fn get_position(&self) -> LogPosition {
        self.tracker.build_checkpoint().encode()
    }

    fn format_source_fields(&self) -> String {
        TransactionMetadata::from_commit(Commit {
            position: self.tracker.checkpoint.restart_point.position.clone(),
            ..Commit::default()
        })
        .format_source_fields(0)
    }

    fn get_read_offset(&self) -> LogOffset {
        let offset = self.tracker.get_current_offset();
        match self.server.table_filter.former_name {
            // Rows under the present name are skipped until the rename is read, so the log does not count as read to its end.
            Some(_) => offset.min(self.initial_end.saturating_sub(1)),
            None => offset,
        }
    }

    async fn read_end_offset(&mut self, session: &mut Session) -> StreamResult<LogOffset> {
        let end = self.server.read_end_position(session).await?.as_offset();
        if self.pipeline.relies_on_log() {
            replication::track_applied_gtids(session, &self.server, &mut self.tracker.checkpoint).await?;
            replication::require_logged_updates(session, &self.server).await?;
        }
        Ok(end)
    }
}
