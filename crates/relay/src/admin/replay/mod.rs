//! Publishes settled events again, through a separate engine that stores nothing and needs no lease.

mod reader;
mod selection;

use std::num::NonZeroU32;
use std::time::Duration;

use outboxd_core::engine::{EngineConfig, EngineMode, Limits, RejectionPolicy, StopReason};
use outboxd_core::{Error, Router, SinkCapabilities};
use reader::ReplayReader;
pub use selection::Selection;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::preview::build_message;
use super::{Admin, Preview, build_full_batch_request};
use crate::brokers::Destination;
use crate::leader_loop::{LeaderLoop, StatusReporter, wait_for_stall};
use crate::{Config, RelayStats, Result};

/// The options of a [`Replay`].
#[derive(Clone, Debug)]
pub struct ReplayOptions {
    /// The events to publish.
    pub selection: Selection,
    /// Whether each event gets a new id, so that consumers do not treat it as a duplicate.
    pub generates_new_ids: bool,
    /// The rate limit, or `None` for no limit.
    pub max_events_per_second: Option<NonZeroU32>,
    /// The replay fails when it has made no progress for this long.
    pub timeout: Duration,
}

/// A replay whose events have been selected.
pub struct Replay {
    reader: ReplayReader,
    router: Router,
    reporter: StatusReporter,
    timeout: Duration,
    event_count: u64,
}

/// The result of [`Replay::run`].
#[derive(Debug)]
pub struct ReplayResult {
    /// The number of events that the broker confirmed.
    pub published_count: u64,
    /// The number of rejected events, and of later events of their keys.
    pub skipped_count: u64,
    /// False if the replay was stopped before its last event.
    pub is_complete: bool,
}

impl Replay {
    /// Connects to the outbox, and lists the events that `options` selects.
    pub async fn prepare(config: &Config, destination: Option<&Destination>, options: ReplayOptions) -> Result<Self> {
        let mut admin = Admin::connect(config).await?;
        let outbox = admin.pipeline.require_outbox("replay")?.clone();
        admin.last_run.require_same_progress(&outbox)?;
        admin.last_run.require_message_settings(config)?;
        let sink_capabilities = destination
            .map_or(SinkCapabilities::KEYED_RECORD, |destination| destination.sink_factory.get_capabilities());
        let router = admin.pipeline.build_router(admin.session.dialect, config, sink_capabilities)?;
        let selected = options.selection.list_events(&mut admin, &outbox).await?;
        let mut reporter = StatusReporter::default();
        let event_count = selected.event_count;
        reporter.set_pending_count(event_count);
        Ok(Self {
            reader: ReplayReader::new(admin.session, outbox, selected, &options),
            router,
            reporter,
            timeout: options.timeout,
            event_count,
        })
    }

    /// Returns the number of selected events.
    pub fn get_event_count(&self) -> u64 {
        self.event_count
    }

    /// Returns a receiver of the replay's progress.
    pub fn subscribe_stats(&self) -> watch::Receiver<RelayStats> {
        self.reporter.stats.subscribe()
    }

    /// Calls `on_preview` for the first `limit` events, and publishes nothing.
    pub async fn preview(
        mut self,
        destination: Option<&Destination>,
        mut limit: usize,
        mut on_preview: impl FnMut(Preview) -> Result<()>,
    ) -> Result<()> {
        while limit > 0 && !self.reader.is_finished() {
            for event in self.reader.fetch_events(build_full_batch_request()).await?.into_iter().take(limit) {
                let id = event.id.to_string();
                let sink_factory = destination.map(|destination| &*destination.sink_factory);
                on_preview(match build_message(sink_factory, &mut self.router, event) {
                    Ok(message) => Preview::Publish(Box::new(message)),
                    Err(reason) => Preview::Hold { id, reason },
                })?;
                limit -= 1;
            }
        }
        Ok(())
    }

    /// Publishes the selected events to `destination`, until all are sent or `stop` is cancelled.
    pub async fn run(mut self, destination: &Destination, stop: &CancellationToken) -> Result<ReplayResult> {
        // Skipped events are not stored, and their keys are never released, so neither may pause reading.
        let limits = Limits { max_held_bytes: u64::MAX, max_held_keys: usize::MAX, ..Limits::default() };
        let mode = EngineMode {
            drain: true,
            rejection_policy: RejectionPolicy::Skip,
            lists_published_rows: false,
            ..EngineMode::default()
        };
        let stats = self.subscribe_stats();
        let seed = fastrand::u64(..);
        let engine_config = EngineConfig { limits, mode, router: self.router, held_keys: Vec::new(), seed };
        let leader_loop = LeaderLoop::start_without_store(destination, engine_config, Box::new(self.reader))?;
        let result = tokio::select! {
            result = leader_loop.run(&mut self.reporter, stop) => result,
            stall_message = wait_for_stall(stats.clone(), self.timeout) => Err(Error::unavailable(format!("the replay {stall_message}"))),
        };
        let RelayStats { published_count, held_count: skipped_count, .. } = *stats.borrow();
        match result {
            Err(error) if error.is_transient() => Err(error.escalate(
                "replay_interrupted",
                format!("the replay ended after {published_count} of {} events", self.event_count),
                "Run the replay again, which also repeats the events that were already published",
            )),
            Err(error) | Ok(StopReason::Failed(error)) => Err(error),
            Ok(stop_reason) => Ok(ReplayResult {
                published_count,
                skipped_count,
                is_complete: matches!(stop_reason, StopReason::Drained { .. }),
            }),
        }
    }
}
