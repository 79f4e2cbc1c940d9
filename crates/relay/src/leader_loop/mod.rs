//! Runs the engine for one term or one replay, and performs its I/O.

mod stats;
mod status_reporter;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use outboxd_core::engine::{Action, EngineConfig, Input, RejectionPolicy, StopReason};
use outboxd_core::{
    DiscardState, Engine, EventBatch, LoadRequest, ReadRequest, SettleRequest, SettleResponse, Sink, Source, Store,
};
pub use stats::{RelayState, RelayStats, wait_for_stall};
use status_reporter::BrokerFailure;
pub use status_reporter::StatusReporter;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::brokers::Destination;
use crate::store::log_discard;
use crate::task::spawn;
use crate::{Result, Tuning};

/// How long the loop sleeps if the engine has no deadline.
const IDLE_WAKE_INTERVAL: Duration = Duration::from_secs(60);

/// The event loop that connects an [`Engine`] to its source, sink and store.
pub struct LeaderLoop {
    engine: Engine,
    sink: Box<dyn Sink>,
    broker_label: String,
    read_started_at: Option<Instant>,
    slow_read_threshold: Duration,
    read_requests: UnboundedSender<ReadRequest>,
    store_calls: UnboundedSender<StoreCall>,
    replies: UnboundedReceiver<TaskReply>,
    /// The reader and the store each have a task and a connection, so that they overlap with publishing.
    reader_task: AbortOnDropHandle<Box<dyn Source>>,
    _store_task: StoreTask,
    /// The engine's time zero.
    started_at: Instant,
}

impl LeaderLoop {
    /// Opens the sink, and spawns the tasks for `source` and `store`. The engine's clock counts from `started_at`.
    pub fn start(
        destination: &Destination,
        engine_config: EngineConfig,
        source: Box<dyn Source>,
        store: impl Store + 'static,
        started_at: Instant,
        slow_read_threshold: Duration,
    ) -> Result<Box<Self>> {
        let spawn_store_task = |calls, replies| spawn(serve_store(store, calls, replies));
        Self::start_engine(
            destination,
            Engine::new(engine_config),
            source,
            spawn_store_task,
            started_at,
            slow_read_threshold,
        )
    }

    /// Like [`Self::start`], but records nothing. Rejected events cannot be held, so `engine_config` must have
    /// [`RejectionPolicy::Skip`].
    pub fn start_without_store(
        destination: &Destination,
        engine_config: EngineConfig,
        source: Box<dyn Source>,
    ) -> Result<Box<Self>> {
        assert_eq!(engine_config.mode.rejection_policy, RejectionPolicy::Skip, "holding events requires a store");
        let engine = Engine::new(engine_config);
        let spawn_store_task = |calls, replies| spawn(acknowledge_settlements(calls, replies));
        let slow_read_threshold = Tuning::default().slow_read_threshold;
        Self::start_engine(destination, engine, source, spawn_store_task, Instant::now(), slow_read_threshold)
    }

    fn start_engine(
        destination: &Destination,
        engine: Engine,
        source: Box<dyn Source>,
        spawn_store_task: impl FnOnce(UnboundedReceiver<StoreCall>, UnboundedSender<TaskReply>) -> StoreTask,
        started_at: Instant,
        slow_read_threshold: Duration,
    ) -> Result<Box<Self>> {
        let sink = destination.sink_factory.clone().open()?;
        let broker_label = destination.label.clone();
        let (read_requests, read_request_receiver) = unbounded_channel();
        let (store_calls, store_call_receiver) = unbounded_channel();
        let (reply_sender, replies) = unbounded_channel();
        let reader_task = spawn(serve_reads(source, read_request_receiver, reply_sender.clone()));
        let store_task = spawn_store_task(store_call_receiver, reply_sender);
        Ok(Box::new(Self {
            engine,
            sink,
            broker_label,
            read_started_at: None,
            slow_read_threshold,
            read_requests,
            store_calls,
            replies,
            reader_task,
            _store_task: store_task,
            started_at,
        }))
    }

    /// Runs until the engine finishes. Cancelling `stop` starts a graceful shutdown.
    ///
    /// A store error or a transient read error is returned at once. Any other read error shuts the engine down, and is
    /// returned as [`StopReason::Failed`].
    pub async fn run(mut self, reporter: &mut StatusReporter, stop: &CancellationToken) -> Result<StopReason> {
        let mut is_stopping = false;
        let mut read_error = None;
        let mut stop = std::pin::pin!(stop.cancelled());
        let mut timer = std::pin::pin!(sleep_until(self.started_at));
        reporter.begin_term();
        // The engine must know the stored discards before it reads or loads any event.
        tokio::select! {
            () = &mut stop => return Ok(StopReason::Stopped),
            reply = self.replies.recv() => {
                let Some(TaskReply::Store(discards)) = reply else { unreachable!("the store replies first") };
                self.engine.handle_input(discards?, self.started_at.elapsed());
            }
        }
        loop {
            self.engine.handle_input(Input::PipelineLimit(self.sink.get_pipeline_limit()), self.started_at.elapsed());
            let deadline = match self.run_actions(reporter).await {
                NextStep::Wait(deadline) => deadline,
                NextStep::Finish(stop_reason) => {
                    self.finish().await;
                    return Ok(read_error.map_or(stop_reason, StopReason::Failed));
                }
            };
            timer.as_mut().reset(align_deadline(deadline));
            let input = tokio::select! {
                biased;
                () = &mut stop, if !is_stopping => {
                    is_stopping = true;
                    Input::Stop
                }
                reply = self.replies.recv() => match reply.expect("the tasks outlive the term") {
                    TaskReply::Read(Ok(batch)) => Input::Read(batch),
                    TaskReply::Read(Err(error)) if error.is_transient() => return Err(error),
                    // The connection still works, so the events in flight can be settled.
                    TaskReply::Read(Err(error)) => {
                        read_error = Some(error);
                        self.engine.handle_input(Input::Stop, self.started_at.elapsed());
                        Input::Read(EventBatch::default())
                    }
                    TaskReply::Store(input) => input?,
                },
                results = self.sink.wait_for_results() => Input::PublishResults(results),
                () = &mut timer => continue,
            };
            let is_settlement = matches!(input, Input::Settled(_));
            if matches!(input, Input::Read(_)) {
                self.read_started_at = None;
            }
            self.engine.handle_input(input, self.started_at.elapsed());
            if let Some(observer) = &reporter.observer {
                observer(&self.engine.take_confirmed_messages());
            }
            if is_settlement {
                reporter.record_settlement(self.engine.get_totals());
            }
        }
    }

    /// Stops the reader task, and passes the last stored log position to the source.
    async fn finish(self) {
        const SOURCE_FINISH_TIMEOUT: Duration = Duration::from_secs(1);
        drop(self.read_requests);
        let mut source = self.reader_task.await.expect("a read does not panic");
        let _ = tokio::time::timeout(SOURCE_FINISH_TIMEOUT, source.finish(self.engine.get_stored_log_position())).await;
    }

    /// Performs the engine's actions until it has to wait, or finishes.
    async fn run_actions(&mut self, reporter: &mut StatusReporter) -> NextStep {
        loop {
            let now = self.started_at.elapsed();
            match self.engine.next_action(now) {
                Some(Action::Read(request)) => {
                    let _ = self.read_requests.send(request);
                    self.read_started_at = Some(self.started_at + now);
                    // The query goes out now, so that the database works on it while this thread publishes.
                    tokio::task::yield_now().await;
                }
                Some(Action::Load(request)) => {
                    let _ = self.store_calls.send(StoreCall::Load(request));
                }
                Some(Action::Settle(settlement)) => {
                    self.report_state(reporter, &settlement);
                    let _ = self.store_calls.send(StoreCall::Settle(settlement));
                }
                Some(Action::Publish(requests)) => self.sink.publish(requests),
                Some(Action::Report(diagnostic)) => reporter.log_diagnostic(diagnostic),
                Some(Action::Finish(stop_reason)) => return NextStep::Finish(stop_reason),
                None => {
                    let deadline = self.engine.get_next_deadline(now).unwrap_or(now + IDLE_WAKE_INTERVAL);
                    return NextStep::Wait(self.started_at + deadline);
                }
            }
        }
    }

    /// Updates the relay's state just before `settlement` stores it, so that commands see the state change together
    /// with the events that caused it.
    fn report_state(&self, reporter: &mut StatusReporter, settlement: &SettleRequest) {
        let totals = self.engine.get_totals();
        let has_results =
            totals.published_count + totals.held_count > 0 || settlement.confirmed_count + settlement.held.len() > 0;
        if let Some(failure) = self.find_broker_error(has_results) {
            reporter.report_broker_error(&self.broker_label, failure);
        } else if self.engine.is_held_limit_reached() {
            reporter.report_reading_paused(
                "held_limit_reached",
                "reading has paused because too much is held. Repair what `outboxd held list` shows",
            );
        } else if self.read_started_at.is_some_and(|started_at| started_at.elapsed() > self.slow_read_threshold) {
            let line = format!(
                "a read of the outbox has not returned for {} s. `outboxd doctor` names a transaction that may lock it",
                self.slow_read_threshold.as_secs_f32()
            );
            reporter.report_reading_paused("slow_read", &line);
        } else {
            reporter.report_healthy();
        }
    }

    /// Describes why the broker is not accepting events, if it is not. `has_results` is whether this term has published
    /// or held any event.
    fn find_broker_error(&self, has_results: bool) -> Option<BrokerFailure> {
        const BROKER_STALL_THRESHOLD: Duration = Duration::from_secs(2);
        let stall_cutoff = self.started_at.elapsed().saturating_sub(BROKER_STALL_THRESHOLD);
        let broker_stall = self.engine.get_broker_wait().filter(|(since, _)| *since < stall_cutoff);
        let stall_error = self.engine.find_stalled_message(stall_cutoff).map(|(message, failure)| match failure {
            Some(failure) => {
                BrokerFailure::EventFailing { event_id: message.event.id.to_string(), error: failure.to_string() }
            }
            None => BrokerFailure::TopicStalled(message.topic.to_string()),
        });
        match broker_stall {
            Some((_, failure)) => {
                let known_error = self.sink.get_last_error().or(failure.map(Into::into)).map(BrokerFailure::Reported);
                known_error.or(stall_error).or(Some(BrokerFailure::NoResponse))
            }
            // Before the first result, report the sink's error even without a stalled message, so that a wrong address
            // shows at once.
            None => self
                .sink
                .get_last_error()
                .filter(|_| stall_error.is_some() || !has_results)
                .map(BrokerFailure::Reported)
                .or(stall_error),
        }
    }
}

/// Rounds a `deadline` that is at least 500 ms away up to a process-wide 250 ms tick, so that idle relays share timer
/// wake-ups. Those are most of the cost of an idle outbox.
fn align_deadline(deadline: Instant) -> Instant {
    const TICK_INTERVAL: Duration = Duration::from_millis(250);
    static FIRST_TICK: LazyLock<Instant> = LazyLock::new(Instant::now);
    if deadline < Instant::now() + TICK_INTERVAL * 2 {
        return deadline;
    }
    let tick_count = (deadline - *FIRST_TICK).as_millis() / TICK_INTERVAL.as_millis() + 1;
    *FIRST_TICK + TICK_INTERVAL * tick_count as u32
}

enum NextStep {
    Wait(Instant),
    Finish(StopReason),
}

type StoreTask = AbortOnDropHandle<()>;

enum StoreCall {
    Load(LoadRequest),
    Settle(Arc<SettleRequest>),
}

enum TaskReply {
    Read(Result<EventBatch>),
    Store(Result<Input>),
}

/// Serves `requests` until that channel closes, and then returns `source`.
async fn serve_reads(
    mut source: Box<dyn Source>,
    mut requests: UnboundedReceiver<ReadRequest>,
    replies: UnboundedSender<TaskReply>,
) -> Box<dyn Source> {
    while let Some(request) = requests.recv().await {
        tokio::select! {
            result = source.read(request) => {
                let _ = replies.send(TaskReply::Read(result));
            }
            // The engine sends no request during a read, so this means that the channel has closed.
            _ = requests.recv() => break,
        }
    }
    source
}

/// Replies with the stored discards, and then serves `calls` until that channel closes or a call fails.
async fn serve_store(
    mut store: impl Store,
    mut calls: UnboundedReceiver<StoreCall>,
    replies: UnboundedSender<TaskReply>,
) {
    let _ = replies.send(TaskReply::Store(store.load_discards().await.map(Input::Discards)));
    while let Some(call) = calls.recv().await {
        let reply = match call {
            StoreCall::Load(request) => store.load_held(&request).await.map(Input::Loaded),
            StoreCall::Settle(settlement) => apply_settlement(&mut store, &settlement).await,
        };
        let has_failed = reply.is_err();
        let _ = replies.send(TaskReply::Store(reply));
        if has_failed {
            return;
        }
    }
}

/// Replies that no discards are stored, and then acknowledges each settlement. These are the only calls under
/// [`RejectionPolicy::Skip`].
async fn acknowledge_settlements(mut calls: UnboundedReceiver<StoreCall>, replies: UnboundedSender<TaskReply>) {
    let _ = replies.send(TaskReply::Store(Ok(Input::Discards(DiscardState::default()))));
    while let Some(StoreCall::Settle(_)) = calls.recv().await {
        let _ = replies.send(TaskReply::Store(Ok(Input::Settled(SettleResponse::default()))));
    }
}

/// Commits `settlement`, and logs its discards.
async fn apply_settlement(store: &mut impl Store, settlement: &SettleRequest) -> Result<Input> {
    let response = store.settle(settlement).await?;
    for held in &settlement.discarded {
        log_discard(&held.event);
    }
    Ok(Input::Settled(response))
}
