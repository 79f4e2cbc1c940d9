//! A fixture for scripted tests of a single engine.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use outboxd_core::engine::{Action, Diagnostic, EngineConfig, EngineMode, Input, Limits, StopReason, Time};
use outboxd_core::{Engine, Error, Event, PublishRequest, PublishResult, Router, RowId, SettleRequest};

use crate::database::{Database, Id, OperatorRequest, to_id};
use crate::scenario::Progress;
use crate::source::Source;

/// The number of deliveries in one [`EngineFixture::run_for`] that indicates a retry loop with no backoff.
const MAX_DELIVERIES_PER_RUN: usize = 1000;

/// Inserts and commits one event for `key`. Its id is its index in `database.rows`.
pub fn commit_event(database: &mut Database, key: &str) {
    let id = database.rows.len();
    let row = RowId::Int(id as i64);
    let aggregate_id = Some(key.into());
    database.insert(Event { row, id: id.to_string().into(), aggregate_id, ..Event::default() });
    database.commit(&[id]);
}

/// An engine with a model database that responds immediately. The test supplies the broker's results.
pub struct EngineFixture {
    pub engine: Engine,
    pub database: Database,
    source: Source,
    pub now: Time,
    in_flight_requests: VecDeque<PublishRequest>,
    pub diagnostics: Vec<Diagnostic>,
    pub stop_reason: Option<StopReason>,
    /// While set, a settlement stays in flight until [`Self::finish_settlement`] is called.
    pub is_store_slow: bool,
    in_flight_settlement: Option<Arc<SettleRequest>>,
}

impl EngineFixture {
    /// Creates a fixture with default limits and one committed event for each of `keys`.
    pub fn new(keys: &[&str]) -> Self {
        Self::with_limits(keys, Limits::default())
    }

    pub fn with_limits(keys: &[&str], limits: Limits) -> Self {
        Self::create(keys, limits, EngineMode::default())
    }

    pub fn with_mode(keys: &[&str], mode: EngineMode) -> Self {
        Self::create(keys, Limits::default(), mode)
    }

    fn create(keys: &[&str], limits: Limits, mode: EngineMode) -> Self {
        let mut database = Database::new(Progress::RowState);
        for key in keys {
            commit_event(&mut database, key);
        }
        let router = Router::new("orders".parse().unwrap(), "outbox".into(), None);
        let engine = Engine::new(EngineConfig { limits, mode, router, held_keys: Vec::new(), seed: 1 });
        let source = Source::new(&database);
        let mut fixture = Self {
            engine,
            database,
            source,
            now: Time::ZERO,
            in_flight_requests: VecDeque::new(),
            diagnostics: Vec::new(),
            stop_reason: None,
            is_store_slow: false,
            in_flight_settlement: None,
        };
        fixture.execute_actions();
        fixture
    }

    pub fn with_pipelining(mut self) -> Self {
        self.send_input(Input::PipelineLimit(Some(usize::MAX)));
        self
    }

    pub fn list_in_flight_ids(&self) -> Vec<Id> {
        self.in_flight_requests.iter().map(|request| to_id(&request.message.event.row)).collect()
    }

    /// Fails the in-flight event `id` with `error`, or confirms it if `error` is `None`.
    pub fn complete_delivery(&mut self, id: Id, error: Option<Error>) {
        let index = self
            .list_in_flight_ids()
            .iter()
            .position(|in_flight_id| *in_flight_id == id)
            .expect("the event is in flight");
        let delivery_id = self.in_flight_requests.remove(index).unwrap().delivery_id;
        let result = match error {
            Some(error) => Err(Arc::new(error)),
            None => Ok(()),
        };
        self.send_input(Input::PublishResults(vec![PublishResult { delivery_id, result }]));
    }

    /// Runs the engine for `duration`, and completes every delivery with `error`. Returns the event ids in send order.
    pub fn run_for(&mut self, duration: Duration, error: Option<&Error>) -> Vec<Id> {
        let end_time = self.now + duration;
        let mut completed_ids = Vec::new();
        while self.now < end_time && self.stop_reason.is_none() {
            while let Some(&id) = self.list_in_flight_ids().first() {
                assert!(completed_ids.len() < MAX_DELIVERIES_PER_RUN, "event {id} is retried without backoff");
                completed_ids.push(id);
                self.complete_delivery(id, error.cloned());
            }
            self.sleep_until(end_time);
        }
        // Advance past `settle_delay`, so that the completed deliveries are settled.
        self.now += Limits::default().settle_delay;
        self.execute_actions();
        completed_ids
    }

    pub fn set_first_held_request(&mut self, request: OperatorRequest) {
        self.database.held.values_mut().next().expect("an event is held").request = Some(request);
    }

    /// Advances the clock to the engine's next deadline or to `max_time`, whichever is earlier.
    pub fn sleep_until(&mut self, max_time: Time) {
        assert!(self.now < max_time, "the engine did not finish");
        self.now = self.engine.get_next_deadline(self.now).map_or(max_time, |deadline| deadline.min(max_time));
        self.execute_actions();
    }

    pub fn send_input(&mut self, input: Input) {
        self.engine.handle_input(input, self.now);
        self.execute_actions();
    }

    pub fn finish_settlement(&mut self) {
        if let Some(settlement) = self.in_flight_settlement.take() {
            let response = self.database.settle(self.database.token, Time::MAX, &settlement).unwrap();
            self.engine.handle_input(Input::Settled(response), self.now);
        }
    }

    pub fn execute_actions(&mut self) {
        while self.stop_reason.is_none() {
            if !self.is_store_slow {
                self.finish_settlement();
            }
            let Self { engine, database, now, .. } = self;
            let Some(action) = engine.next_action(*now) else { return };
            match action {
                Action::Read(request) => engine.handle_input(Input::Read(self.source.read(database, &request)), *now),
                Action::Load(request) => engine.handle_input(Input::Loaded(database.load_held(&request)), *now),
                Action::Settle(settlement) => self.in_flight_settlement = Some(settlement),
                Action::Publish(requests) => self.in_flight_requests.extend(requests),
                Action::Report(diagnostic) => self.diagnostics.push(diagnostic),
                Action::Finish(stop_reason) => self.stop_reason = Some(stop_reason),
            }
        }
    }
}
