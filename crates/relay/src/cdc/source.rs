//! The event source under CDC. Startup and recovery use one procedure: acquire a log position, commit a write so that
//! everything before that position is visible, scan the table once, and then stream from the position.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use outboxd_core::{Checkpoint, Error, EventBatch, Position, ReadRequest, Source};
use tokio_util::task::AbortOnDropHandle;

use super::deduplicator::Deduplicator;
use super::log_reader::{LogReadResult, LogReader};
use super::{LogOffset, OpenOptions, PreparedLog, ReplicationLog, StreamError, StreamResult};
use crate::cdc::snapshot::Snapshot;
use crate::changes::{SnapshotProgress, TableChangeSource, TruncateBarrier};
use crate::pipeline::Pipeline;
use crate::sql::{Connector, Session, Sql};
use crate::store::{CdcCheckpoint, Lease, LeaseUpdate, LogPosition, PipelineState};
use crate::throttle::Throttle;
use crate::{Result, Start};

/// The hint for a lost log position, when nothing else records progress.
pub const START_OVER_HINT: &str = "Run once with --drain --start-over, and either --start beginning, which publishes \
                                   every row that the table still has, or --start now, which skips those events";

const ALERT_INTERVAL_SECS: u64 = 60;

/// Whether a [`CdcSource`] may write to the database.
pub enum SourceMode {
    /// The source runs under this lease, and stores its start position.
    Publish(Box<Lease>),
    /// The source writes nothing, and acquires no log position.
    DryRun,
}

type PositionTask = AbortOnDropHandle<Result<PreparedLog>>;

/// What a [`CdcSource`] has open. The work that remains is in its [`CdcCheckpoint`], which survives a restart.
#[derive(Default)]
enum State {
    /// Nothing is open. This is the initial state, and the state after a stream has become unusable.
    #[default]
    Closed,
    /// There is no log position yet, and the task is acquiring one.
    AwaitingPosition(PositionTask),
    /// The table is polled while the task is blocked. This does not count as the scan that must follow the position.
    Polling { scan: Box<dyn Source>, position_task: PositionTask },
    /// The table is scanned once. A stream that was open stays open, and resumes afterwards.
    Scanning { scan: Box<dyn Source>, suspended_reader: Option<LogReader> },
    /// Events are read from the log.
    Following(LogReader),
}

impl State {
    /// Returns the reader of the open stream, even while it is suspended.
    fn get_log_reader(&mut self) -> Option<&mut LogReader> {
        match self {
            Self::Following(log_reader) => Some(log_reader),
            Self::Scanning { suspended_reader, .. } => suspended_reader.as_mut(),
            Self::Closed | Self::AwaitingPosition(_) | Self::Polling { .. } => None,
        }
    }
}

/// The [`Source`] that reads events from the replication log.
pub struct CdcSource {
    session: Session,
    connector: Connector,
    pipeline: Arc<Pipeline>,
    log: &'static dyn ReplicationLog,
    mode: SourceMode,
    state: State,
    /// `cdc_checkpoint` and `checkpoint` are the progress after the last batch that was returned.
    cdc_checkpoint: CdcCheckpoint,
    checkpoint: Option<Checkpoint>,
    /// Present on a first run.
    start: Option<Start>,
    snapshot: Option<Snapshot>,
    deduplicator: Deduplicator,
    alert_throttle: Throttle,
}

impl CdcSource {
    /// Creates a source that resumes from `state`. For captured tables, it is wrapped in a [`TruncateBarrier`].
    pub fn create_source(
        session: Session,
        connector: Connector,
        log: &'static dyn ReplicationLog,
        pipeline: Arc<Pipeline>,
        state: PipelineState,
        start: Option<Start>,
        mode: SourceMode,
    ) -> Box<dyn Source> {
        let PipelineState { cdc_checkpoint, checkpoint, .. } = state;
        let includes_existing_rows = matches!(start, None | Some(Start::Beginning));
        let cdc_checkpoint = cdc_checkpoint.filter(|stored| stored.position.is_some() && includes_existing_rows);
        let cdc_checkpoint = CdcCheckpoint {
            is_unused: false,
            is_sole_progress_record: pipeline.relies_on_log(),
            adopted_slot: pipeline.adopted_slot.clone(),
            tables: pipeline.get_changes().map(TableChangeSource::list_labels).unwrap_or_default(),
            ..cdc_checkpoint
                .unwrap_or(CdcCheckpoint { needs_table_scan: includes_existing_rows, ..CdcCheckpoint::default() })
        };
        let source = Self {
            session,
            connector,
            log,
            mode,
            state: State::Closed,
            snapshot: cdc_checkpoint.snapshot.clone().map(Snapshot::new),
            cdc_checkpoint,
            checkpoint,
            start,
            deduplicator: Deduplicator::new(pipeline.records_progress_in_rows()),
            alert_throttle: Throttle::from_secs(ALERT_INTERVAL_SECS),
            pipeline,
        };
        if source.pipeline.get_changes().is_some() { Box::new(TruncateBarrier::new(source)) } else { Box::new(source) }
    }

    /// Runs the current stage. Returns `None` if it only advanced to the next stage.
    async fn run_step(&mut self, request: &ReadRequest) -> StreamResult<Option<EventBatch>> {
        let is_dry_run = matches!(self.mode, SourceMode::DryRun);
        let has_snapshot = self.snapshot.is_some() && self.pipeline.get_changes().is_some();
        match self.state {
            State::Polling { .. } | State::Scanning { .. } => return Ok(Some(self.read_table(request).await?)),
            State::AwaitingPosition(_) => self.acquire_start_position().await?,
            State::Closed if self.cdc_checkpoint.position.is_none() && !is_dry_run => {
                self.acquire_start_position().await?;
            }
            State::Closed | State::Following(_) if self.cdc_checkpoint.needs_table_scan => {
                self.begin_table_scan().await?
            }
            State::Closed | State::Following(_) if is_dry_run && has_snapshot => {
                return Ok(Some(self.preview_snapshot(request).await?));
            }
            State::Following(_) => {
                let result = self.read_log(request).await?;
                return Ok(Some(self.build_batch(result)));
            }
            State::Closed => match self.cdc_checkpoint.position.clone() {
                Some(position) => self.open_log(&position).await?,
                // Only a dry run continues without a position.
                None => return Ok(Some(EventBatch { is_caught_up: true, ..EventBatch::default() })),
            },
        }
        Ok(None)
    }

    async fn preview_snapshot(&mut self, request: &ReadRequest) -> Result<EventBatch> {
        let (snapshot, changes) =
            self.snapshot.as_mut().zip(self.pipeline.get_changes()).expect("a snapshot is in progress");
        let events = snapshot.preview_chunk(&mut self.session, changes, request).await?;
        Ok(EventBatch { events, is_caught_up: snapshot.is_finished(changes), ..EventBatch::default() })
    }

    async fn open_log(&mut self, position: &LogPosition) -> StreamResult<()> {
        let eviction_guard = &match &self.mode {
            SourceMode::Publish(lease) => lease.build_guard(),
            SourceMode::DryRun => "0".into(),
        };
        let options =
            OpenOptions { database: &self.connector.address, pipeline: &self.pipeline, position, eviction_guard };
        let stream = self.log.open(&mut self.session, options).await?;
        let log_reader = LogReader::new(
            stream,
            self.pipeline.get_outbox().cloned(),
            self.checkpoint.as_ref(),
            self.build_guard(),
            &self.pipeline.tuning,
        )?;
        self.state = State::Following(log_reader);
        tracing::info!(code = "following_log", "following the log");
        Ok(())
    }

    async fn read_log(&mut self, request: &ReadRequest) -> StreamResult<LogReadResult> {
        let log_reader = self.state.get_log_reader().expect("the stream is open");
        let session = &mut self.session;
        let (Some(snapshot), Some(changes), SourceMode::Publish(lease)) =
            (&mut self.snapshot, self.pipeline.get_changes(), &self.mode)
        else {
            return log_reader.read(session, request, &self.deduplicator, LogOffset::MAX).await;
        };
        let target_offset = snapshot.prepare_chunk(session, changes, &mut *log_reader.stream, lease, request).await?;
        let mut result = log_reader.read(session, request, &self.deduplicator, target_offset).await?;
        snapshot.merge_snapshot_chunk(&mut result.events, &*log_reader.stream);
        if self.snapshot.take_if(|snapshot| snapshot.is_finished(changes)).is_some() {
            tracing::info!(code = "snapshot_finished", "the snapshot has been read");
            log_reader.clear_watermarks();
        }
        self.cdc_checkpoint.snapshot = self.snapshot.as_ref().map(|snapshot| snapshot.progress.clone());
        // No watermark is reported, because the rows committed before it include those that the snapshot has not read.
        Ok(LogReadResult { watermark: None, ..result })
    }

    /// Waits up to `START_POSITION_TIMEOUT` for a start position. While an open transaction blocks slot creation, falls
    /// back to polling if the table supports it.
    async fn acquire_start_position(&mut self) -> Result<()> {
        const START_POSITION_TIMEOUT: Duration = Duration::from_secs(2);
        let mut task = match std::mem::take(&mut self.state) {
            State::AwaitingPosition(task) => task,
            State::Closed => self.spawn_start_position_task(),
            _ => unreachable!("no scan or stream is open while a position is acquired"),
        };
        let Ok(task_result) = tokio::time::timeout(START_POSITION_TIMEOUT, &mut task).await else {
            self.state = State::AwaitingPosition(task);
            return if self.pipeline.relies_on_log() { Ok(()) } else { self.begin_table_scan().await };
        };
        let PreparedLog { position, created_objects, .. } =
            task_result.expect("the start position task does not panic")?;
        for object in &created_objects {
            tracing::info!(code = "log_object_created", "created {object}");
        }
        self.cdc_checkpoint.position = Some(position);
        self.commit_barrier(Some(self.cdc_checkpoint.encode())).await
    }

    fn spawn_start_position_task(&self) -> PositionTask {
        let connector = self.connector.clone();
        let pipeline = self.pipeline.clone();
        let guard = self.build_guard();
        let log = self.log;
        let start = self.start.clone();
        crate::task::spawn(async move {
            let mut session = connector.connect().await?;
            // Release the old position, except on a first run that can use one that the server has retained.
            if matches!(start, None | Some(Start::Now)) {
                log.release(&mut session, &pipeline, &guard).await?;
            }
            log.prepare(&mut session, &connector.address, &pipeline, start.as_ref()).await
        })
    }

    async fn begin_table_scan(&mut self) -> Result<()> {
        self.commit_barrier(None).await?;
        let Some(outbox) = self.pipeline.get_outbox().cloned() else {
            let progress = SnapshotProgress::new(self.session.read_clock_micros().await?);
            self.snapshot = Some(Snapshot::new(progress.clone()));
            self.cdc_checkpoint.snapshot = Some(progress);
            self.cdc_checkpoint.needs_table_scan = false;
            // The snapshot's start time is part of its event ids, so it is stored before any id is used.
            return self.commit_barrier(Some(self.cdc_checkpoint.encode())).await;
        };
        let session = self.connector.connect().await?;
        let scan = outbox.create_source(session, self.checkpoint.clone(), self.build_guard())?;
        self.state = match std::mem::take(&mut self.state) {
            State::Closed => State::Scanning { scan, suspended_reader: None },
            State::Following(log_reader) => State::Scanning { scan, suspended_reader: Some(log_reader) },
            State::AwaitingPosition(position_task) => State::Polling { scan, position_task },
            State::Polling { .. } | State::Scanning { .. } => unreachable!("a table scan is already in progress"),
        };
        Ok(())
    }

    /// Commits a lease renewal, after which every earlier commit is visible. Also stores `log_position` if present.
    async fn commit_barrier(&mut self, log_position: Option<Position>) -> Result<()> {
        let SourceMode::Publish(lease) = &self.mode else { return Ok(()) };
        lease
            .renew(&mut self.session, LeaseUpdate { log_position: log_position.as_deref(), ..LeaseUpdate::default() })
            .await
    }

    async fn read_table(&mut self, request: &ReadRequest) -> Result<EventBatch> {
        let (State::Polling { scan, .. } | State::Scanning { scan, .. }) = &mut self.state else {
            unreachable!("no table scan is in progress")
        };
        let mut batch = scan.read(request.clone()).await?;
        self.deduplicator.deduplicate_table_events(&mut batch.events);
        self.update_cursor_checkpoint(&batch);
        if batch.is_caught_up {
            if matches!(&self.state, State::Polling { position_task, .. } if !position_task.is_finished()) {
                return Ok(batch);
            }
            self.state = match std::mem::take(&mut self.state) {
                // This scan began before the start position was acquired, so another scan is still needed.
                State::Polling { position_task, .. } => State::AwaitingPosition(position_task),
                State::Scanning { mut suspended_reader, .. } => {
                    self.cdc_checkpoint.needs_table_scan = false;
                    if let Some(log_reader) = &mut suspended_reader {
                        log_reader.clear_watermarks();
                    }
                    batch.log_position = Some(self.cdc_checkpoint.encode());
                    suspended_reader.map_or(State::Closed, State::Following)
                }
                _ => unreachable!("no table scan is in progress"),
            };
        }
        Ok(EventBatch { is_caught_up: false, has_more: true, ..batch })
    }

    fn build_batch(&mut self, result: LogReadResult) -> EventBatch {
        let LogReadResult { mut events, position, watermark } = result;
        self.deduplicator.deduplicate_log_events(&mut events);
        let mut batch = EventBatch { events, has_more: true, ..EventBatch::default() };
        if let Some(watermark) = watermark {
            self.deduplicator.clear_table_event_hashes();
            batch.is_caught_up = true;
            batch.end_position = watermark.cursor_position;
            self.cdc_checkpoint.settled_until = Some(watermark.time_micros);
            self.update_cursor_checkpoint(&batch);
        }
        if position.is_some() {
            self.cdc_checkpoint.position = position;
            batch.log_position = Some(self.cdc_checkpoint.encode());
        }
        batch
    }

    fn update_cursor_checkpoint(&mut self, batch: &EventBatch) {
        if let Some(position) = batch.end_position.clone() {
            self.checkpoint = Some(Checkpoint { position, row_id: None });
        }
    }

    async fn schedule_table_scan(&mut self, code: &'static str, message: &str) -> Result<()> {
        for table in self.pipeline.list_source_tables() {
            if !table.exists(&mut self.session).await? {
                return Err(table.build_missing_error());
            }
        }
        let table = self.pipeline.list_source_tables()[0];
        if self.pipeline.relies_on_log() {
            let message =
                format!("{message}. {table} does not record what has been published, so events may be missing");
            return Err(Error::needs_operator(code, message, START_OVER_HINT));
        }
        if self.alert_throttle.try_acquire() {
            tracing::warn!(code = "catching_up_from_table", cause = code, "{message}; catching up from the table");
        }
        self.cdc_checkpoint.needs_table_scan = true;
        Ok(())
    }

    fn acknowledge(&mut self, stored_log_position: Option<&Position>) {
        let position = stored_log_position.and_then(|json| CdcCheckpoint::decode(json).ok()?.position);
        if let (Some(log_reader), Some(position)) = (self.state.get_log_reader(), position) {
            log_reader.stream.acknowledge(&position);
        }
    }

    fn build_guard(&self) -> Sql {
        match &self.mode {
            SourceMode::Publish(lease) => lease.build_guard(),
            SourceMode::DryRun => "1".into(),
        }
    }
}

#[async_trait]
impl Source for CdcSource {
    async fn read(&mut self, request: ReadRequest) -> Result<EventBatch> {
        self.deduplicator.remove_settled_rows(&request.settled_row_ids);
        self.acknowledge(request.stored_log_position.as_ref());
        loop {
            match self.run_step(&request).await {
                Ok(Some(batch)) => return Ok(batch),
                Ok(None) => {}
                Err(StreamError::Failed(error)) => return Err(error),
                Err(StreamError::UnloggedRows(message)) => self.schedule_table_scan("unlogged_rows", &message).await?,
                Err(StreamError::ReopenRequired(message, position)) => {
                    self.schedule_table_scan("unlogged_rows", &message).await?;
                    self.pipeline.anomalies.report(
                        "unlogged_rows",
                        format!(
                            "{message}, so {} was read before the log, and events may be out of commit order",
                            self.pipeline.table
                        ),
                        "If the log left out rows for a time, those that were also deleted are not published",
                    );
                    self.state = State::Closed;
                    self.cdc_checkpoint.position = Some(position);
                }
                Err(StreamError::PositionLost(message)) => {
                    self.schedule_table_scan("log_position_lost", &message).await?;
                    self.pipeline.anomalies.report(
                        "log_position_lost",
                        format!(
                            "the position in the log was lost, so an event whose row was deleted from {} meanwhile \
                             is not published",
                            self.pipeline.table
                        ),
                        "If writers keep their rows until they are published, no event is missing",
                    );
                    self.state = State::Closed;
                    self.cdc_checkpoint.position = None;
                }
            }
        }
    }

    async fn finish(&mut self, stored_log_position: Option<Position>) {
        self.acknowledge(stored_log_position.as_ref());
        if let Some(log_reader) = self.state.get_log_reader() {
            log_reader.stream.close().await;
        }
    }
}
