//! Converts the messages of a replication slot into batches of events.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use outboxd_core::{Error, Event, ReadRequest};
use tokio::time::{Instant, sleep, sleep_until};

use super::changes::ChangeDecoder;
use super::pgoutput::{self, Attribute, Message, Operation};
use super::read_throttle::ReadThrottle;
use super::relation::Relation;
use super::row_buffer::{BufferedRow, RelationDecoder, RowBuffer, Transaction};
use super::slot::{self, Slot, WAL_END_LSN_SQL};
use super::socket::ReplicationSocket;
use super::transcoding::convert_tuples;
use super::visibility::VisibilitySnapshot;
use super::{WalCheckpoint, build_publication_change_error, unlogged_tables};
use crate::Result;
use crate::cdc::{ChangeStream, LogBatch, LogOffset, ReadDeadline, StreamResult, parse_position};
use crate::databases::bytes::ByteReader;
use crate::databases::postgres::connection::MICROS_FROM_1970_TO_2000;
use crate::databases::postgres::encoding::CodePage;
use crate::outbox::AdaptiveBatchSize;
use crate::pipeline::{Pipeline, PipelineSource};
use crate::sql::{Session, define_row, sql};
use crate::store::LogPosition;

define_row! {
    /// The state of the WAL and of the publication, as one statement saw them.
    struct WalEndRow {
        /// NULL if the publication is unusable.
        fingerprint: Option<String>,
        /// NULL if the server has no replay position during recovery.
        end_lsn: Option<i64>,
        server_time: i64,
        has_unlogged_table: bool,
    }
}

/// The [`ChangeStream`] for PostgreSQL.
pub struct WalStream {
    socket: ReplicationSocket,
    pipeline: Arc<Pipeline>,
    slot: Slot,
    publication_fingerprint: String,
    /// The decoder for each source table. `None` until the server has sent its Relation message.
    decoders: Vec<Option<RelationDecoder>>,
    /// The relation of the last batch of outbox rows.
    last_batch_relation: Option<Arc<Relation>>,
    row_buffer: RowBuffer,
    visibility: Option<VisibilitySnapshot>,
    read_throttle: ReadThrottle,
    batch_size: AdaptiveBatchSize,
    /// Present if the server sends text unconverted, in a single-byte encoding.
    code_page: Option<Arc<CodePage>>,
}

impl WalStream {
    /// Creates a stream that returns the rows of `socket` after the position of `checkpoint`.
    pub fn new(
        socket: ReplicationSocket,
        pipeline: Arc<Pipeline>,
        slot: Slot,
        checkpoint: WalCheckpoint,
        code_page: Option<Arc<CodePage>>,
    ) -> Self {
        let decoders = vec![None; slot.table_ids.len()];
        Self {
            socket,
            pipeline,
            slot,
            publication_fingerprint: checkpoint.publication_fingerprint,
            decoders,
            last_batch_relation: None,
            row_buffer: RowBuffer::new(checkpoint.position),
            visibility: None,
            read_throttle: ReadThrottle::default(),
            batch_size: AdaptiveBatchSize::default(),
            code_page,
        }
    }

    async fn receive_messages(
        &mut self,
        session: &mut Session,
        request: &ReadRequest,
        deadline: ReadDeadline,
    ) -> StreamResult<()> {
        while self.row_buffer.queue.len() < request.max_events && self.row_buffer.byte_count < request.max_bytes {
            if let Some(body) = self.socket.take_buffered_message()? {
                self.handle_message(session, body).await?;
                if self.row_buffer.queue.is_empty() && Instant::now() >= deadline.time {
                    break;
                }
                continue;
            }
            // A Unix socket has no per-packet cost, and its buffer is too small for the server to continue during a
            // pause.
            let resume_time = self.read_throttle.compute_resume_time(Instant::now()).filter(|_| self.socket.is_tcp());
            if resume_time.is_none() && self.socket.read_available().await? {
                continue;
            }
            if !self.row_buffer.queue.is_empty()
                || self.get_read_offset() >= deadline.offset
                || Instant::now() >= deadline.time
            {
                break;
            }
            match resume_time {
                Some(resume_time) => sleep_until(resume_time).await,
                None => self.socket.wait_for_data(deadline.time).await?,
            }
        }
        Ok(())
    }

    async fn handle_message(&mut self, session: &mut Session, body: Bytes) -> StreamResult<()> {
        let find_table_index =
            |table_id: u32| self.slot.table_ids.iter().position(|source_table_id| *source_table_id == table_id);
        let changes = self.pipeline.get_changes();
        let to_unix_micros = |micros: i64| micros.saturating_add(MICROS_FROM_1970_TO_2000);
        match pgoutput::parse(&body)? {
            // An adopted publication may include other tables and other operations.
            Message::Row { table_id, operation, tuples, sent_at }
                if let Some(index) = find_table_index(table_id)
                    && (operation == Operation::Insert || changes.is_some()) =>
            {
                let decoder = self.decoders[index].as_ref();
                let is_text_column = |column_index| match decoder {
                    Some(RelationDecoder::Outbox(relation)) => relation.is_text_column(column_index),
                    _ => false,
                };
                let converted_tuples = match &self.code_page {
                    Some(code_page) => convert_tuples(tuples, code_page, is_text_column)?,
                    None => body.slice_ref(tuples),
                };
                self.row_buffer.push(decoder, operation, converted_tuples)?;
                if let Some(last) = self.row_buffer.queue.back() {
                    self.read_throttle.record_row(tuples.len(), last.transaction.committed_at, to_unix_micros(sent_at));
                }
            }
            Message::Truncate { table_ids } if changes.is_some() => {
                for index in table_ids.into_iter().filter_map(find_table_index) {
                    self.row_buffer.push(self.decoders[index].as_ref(), Operation::Truncate, Bytes::new())?;
                }
            }
            Message::Begin { commit_lsn, xid, committed_at } => {
                self.row_buffer
                    .begin_transaction(Transaction { xid, committed_at: to_unix_micros(committed_at) }, commit_lsn);
            }
            Message::Commit { end_lsn } => self.row_buffer.commit_transaction(end_lsn),
            Message::Keepalive { lsn } => self.row_buffer.advance_to(lsn),
            Message::Relation { table_id, has_default_identity, mut columns }
                if let Some(index) = find_table_index(table_id) =>
            {
                if let Some(code_page) = &self.code_page {
                    for column in &mut columns {
                        if let Some(name) = code_page.convert_to_utf8(&column.name_bytes) {
                            column.name = String::from_utf8_lossy(&name).into();
                        }
                    }
                }
                // A Relation message follows any change to the publication. Checking the fingerprint here prevents
                // later rows from overtaking rows that the publication excluded.
                self.read_end_offset(session).await?;
                self.decoders[index] =
                    Some(build_decoder(session, &self.pipeline, index, &columns, has_default_identity).await?);
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns the number of leading rows that are visible to other sessions and can be returned in one batch.
    async fn count_ready_rows(&mut self, session: &mut Session, deadline: ReadDeadline) -> Result<usize> {
        // The snapshot is reread without a pause for this long, and then with a pause that grows with the elapsed time.
        const BUSY_POLL_DURATION: Duration = Duration::from_millis(2);
        let queue = &self.row_buffer.queue;
        let start = Instant::now();
        let Some(first) = queue.front() else { return Ok(0) };
        while !self.visibility.as_ref().is_some_and(|visibility| visibility.is_visible(first.transaction.xid)) {
            let elapsed = start.elapsed();
            if elapsed > BUSY_POLL_DURATION {
                if Instant::now() >= deadline.time {
                    return Ok(0);
                }
                sleep(elapsed / 4).await;
            }
            self.visibility = Some(VisibilitySnapshot::read_current(session).await?);
        }
        let visibility = self.visibility.as_ref().expect("the loop ends only with a snapshot");
        let can_batch_with_first = |next: &BufferedRow| match (&first.decoder, &next.decoder) {
            (RelationDecoder::Outbox(first), RelationDecoder::Outbox(next)) => Arc::ptr_eq(first, next),
            _ => ![first, next].iter().any(|row| row.operation == Operation::Truncate),
        };
        Ok(1 + queue
            .iter()
            .skip(1)
            .take_while(|next| can_batch_with_first(next) && visibility.is_visible(next.transaction.xid))
            .count())
    }

    async fn decode_change_events(&mut self, session: &mut Session, count: usize) -> Result<Vec<Event>> {
        let mut events = Vec::with_capacity(count);
        for row in self.row_buffer.queue.range(..count) {
            if let (RelationDecoder::Table(decoder), Some(changes)) = (&row.decoder, self.pipeline.get_changes()) {
                decoder.add_events(session, changes, row, &mut events).await?;
            }
        }
        Ok(events)
    }

    fn decode_outbox_events(&self, relation: &Relation, count: usize) -> Result<Vec<Event>> {
        let mut events = Vec::with_capacity(count);
        let mut values = Vec::new();
        for insert in self.row_buffer.queue.range(..count) {
            pgoutput::parse_tuple(&mut ByteReader(&insert.tuple), &mut values)?;
            events.push(relation.decode_event(&values)?);
        }
        Ok(events)
    }

    async fn decode_events_on_server(
        &mut self,
        session: &mut Session,
        relation: &Relation,
        count: usize,
        request: &ReadRequest,
    ) -> Result<Vec<Event>> {
        const MAX_ROWS_PER_QUERY: usize = 1024;
        let mut rows = vec![Vec::new(); count.min(MAX_ROWS_PER_QUERY)];
        for (insert, values) in self.row_buffer.queue.iter().zip(&mut rows) {
            pgoutput::parse_tuple(&mut ByteReader(&insert.tuple), values)?;
        }
        loop {
            rows.truncate(self.batch_size.get_event_limit(request));
            let fetch_result = relation.decode_events_on_server(session, &rows, request.max_bytes).await?;
            if let Some(events) = self.batch_size.adapt_to_result(fetch_result, request) {
                return Ok(events);
            }
        }
    }
}

#[async_trait]
impl ChangeStream for WalStream {
    async fn read(
        &mut self,
        session: &mut Session,
        request: &ReadRequest,
        deadline: ReadDeadline,
    ) -> StreamResult<LogBatch> {
        self.receive_messages(session, request, deadline).await?;
        let count = self.count_ready_rows(session, deadline).await?;
        if count == 0 {
            return Ok(LogBatch::default());
        }
        let RelationDecoder::Outbox(relation) = self.row_buffer.queue[0].decoder.clone() else {
            let events = self.decode_change_events(session, count).await?;
            self.row_buffer.remove_front(count);
            return Ok(LogBatch { events, ..LogBatch::default() });
        };
        let events = if relation.needs_server_conversion {
            self.decode_events_on_server(session, &relation, count, request).await?
        } else {
            self.decode_outbox_events(&relation, count)?
        };
        self.row_buffer.remove_front(events.len());
        let previous_relation = self.last_batch_relation.replace(relation.clone());
        let has_new_layout = previous_relation.is_none_or(|previous| !Arc::ptr_eq(&previous, &relation));
        Ok(LogBatch { events, is_partial: relation.is_partial, has_new_layout })
    }

    fn get_position(&self) -> LogPosition {
        WalCheckpoint {
            position: self.row_buffer.get_start_position(),
            publication_fingerprint: self.publication_fingerprint.clone(),
            publication_owner: self.slot.publication_owner,
        }
        .encode()
    }

    fn format_source_fields(&self) -> String {
        self.row_buffer.get_start_position().format_source_fields("null")
    }

    fn get_read_offset(&self) -> LogOffset {
        self.row_buffer.get_start_position().lsn.into()
    }

    async fn read_end_offset(&mut self, session: &mut Session) -> StreamResult<LogOffset> {
        // Discards the snapshot, so that it never gets old enough for transaction ids to wrap around.
        self.visibility = None;
        let fingerprint = slot::build_fingerprint_sql(&self.pipeline);
        let now = session.dialect.current_time_micros;
        let has_unlogged = unlogged_tables::build_exists_condition(&self.pipeline);
        let query = sql!(
            "SELECT {fingerprint}, {end}, {now}, {has_unlogged}",
            fingerprint,
            end = WAL_END_LSN_SQL,
            now,
            has_unlogged
        );
        let WalEndRow { fingerprint, end_lsn, server_time, has_unlogged_table } = session.fetch_one(&query).await?;
        if fingerprint.as_ref() != Some(&self.publication_fingerprint) {
            if fingerprint
                .as_ref()
                .is_some_and(|current| super::can_keep_slot(&self.pipeline, &self.publication_fingerprint, current))
            {
                // The relay reconnects, and continues from the stored position.
                return Err(Error::unavailable(super::describe_publication_change(&self.slot.names)).into());
            }
            return Err(build_publication_change_error(
                session,
                &self.pipeline,
                &self.slot.names,
                fingerprint.as_deref(),
            ));
        }
        if has_unlogged_table {
            unlogged_tables::require_none(session, &self.pipeline).await?;
        }
        let Some(end_lsn) = end_lsn else {
            return Err(Error::unavailable("the server returned no WAL end position").into());
        };
        self.read_throttle.record_server_time(server_time, Instant::now());
        Ok(end_lsn.cast_unsigned().into())
    }

    fn acknowledge(&mut self, stored_position: &LogPosition) {
        if let Ok(checkpoint) = parse_position::<WalCheckpoint>(stored_position) {
            self.socket.acknowledge(checkpoint.position.lsn);
        }
    }

    async fn close(&mut self) {
        self.socket.close().await;
    }
}

async fn build_decoder(
    session: &mut Session,
    pipeline: &Pipeline,
    index: usize,
    columns: &[Attribute],
    has_default_identity: bool,
) -> Result<RelationDecoder> {
    Ok(match &pipeline.source {
        PipelineSource::TableChanges(changes) => RelationDecoder::Table(Arc::new(
            ChangeDecoder::new(session, changes, index, columns, has_default_identity).await?,
        )),
        PipelineSource::Outbox(outbox) => {
            RelationDecoder::Outbox(Arc::new(Relation::new(session, outbox, columns).await?))
        }
    })
}
