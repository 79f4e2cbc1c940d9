//! The model relay: one engine for one lease, and the simulated I/O that executes its actions.

use std::time::Duration;

use outboxd_core::engine::{Action, EngineConfig, EngineMode, Input, StopReason, Time};
use outboxd_core::{Engine, PublishRequest, Router, SettleRequest};

use crate::bounds::BoundsChecker;
use crate::broker::Sink;
use crate::database::{Token, to_id};
use crate::event_queue::{RelayStep, Step};
use crate::source::Source;
use crate::world::World;

/// The chance that the requested discards are executed before a relay starts.
const OFFLINE_DISCARD_PERCENT: u8 = 30;

pub struct Relay {
    pub token: Token,
    pub state: State,
    /// The relay's steps are postponed until this time, as if its process were suspended.
    pub frozen_until: Time,
    /// The database's commit count when the drain started, or `None` if the relay is not draining.
    pub drain_commit_count: Option<u64>,
    engine: Engine,
    source: Source,
    sink: Sink,
    bounds: BoundsChecker,
    /// The simulation time at which the engine's clock is zero.
    started_at: Time,
    /// The latest result of [`Engine::get_next_deadline`], in simulation time.
    deadline: Option<Time>,
    /// Whether in-flight messages still arrive at the broker after the relay has exited.
    delivers_after_exit: bool,
}

#[derive(Debug, PartialEq)]
pub enum State {
    Running,
    Crashed,
    Finished(StopReason),
}

impl Relay {
    /// Acquires the lease as `token`, and starts a relay.
    pub fn acquire_lease(world: &mut World, token: Token, drain: bool) -> Self {
        let limits = world.scenario.limits.clone();
        let mode = EngineMode { drain, ..world.scenario.mode };
        let now = world.event_queue.now;
        world.audit.on_takeover(&world.database, &limits);
        if world.rng.sample_bool(OFFLINE_DISCARD_PERCENT) {
            world.database.discard_requested_events();
        }
        let held_keys = world.database.acquire_lease(token, now + limits.lease_duration);
        let bounds = BoundsChecker::new(
            held_keys.iter().map(|summary| summary.key_hash),
            world.scenario.holds_failing_keys,
            mode,
        );
        let router = Router::new("{type}".parse().unwrap(), "outbox".into(), None);
        let mut relay = Self {
            token,
            state: State::Running,
            frozen_until: Time::ZERO,
            drain_commit_count: drain.then_some(world.database.commit_count),
            engine: Engine::new(EngineConfig { limits, mode, router, held_keys, seed: world.rng.0.u64(..) }),
            source: Source::new(&world.database),
            sink: Sink::default(),
            bounds,
            started_at: now,
            deadline: Some(now),
            delivers_after_exit: world.rng.sample_bool(50),
        };
        let discards = Input::Discards(world.database.load_discards());
        relay.bounds.on_input(&discards);
        relay.engine.handle_input(discards, Time::ZERO);
        relay.send_input(Input::PipelineLimit(world.scenario.pipeline_limit), world);
        relay
    }

    pub fn execute_step(&mut self, step: RelayStep, world: &mut World) {
        if world.event_queue.now < self.frozen_until {
            return world.event_queue.schedule_at(self.frozen_until, Step::Relay(self.token, step));
        }
        let is_running = self.state == State::Running;
        match step {
            RelayStep::Arrive(id) if is_running || self.delivers_after_exit => {
                world.audit.on_arrival(&world.database, id);
            }
            // The database executes a settlement even if the relay has exited since sending it.
            RelayStep::Settle(settlement) => self.settle(&settlement, world),
            RelayStep::Arrive(_) => {}
            _ if !is_running => {}
            RelayStep::Wake if self.deadline.is_some_and(|deadline| deadline <= world.event_queue.now) => {
                self.execute_actions(world)
            }
            RelayStep::Wake => {}
            RelayStep::Read(request) => {
                let batch = self.source.read(&world.database, &request);
                self.schedule_with_database_latency(RelayStep::Input(Input::Read(batch)), world);
            }
            RelayStep::Load(request) => {
                let batches = world.database.load_held(&request);
                self.schedule_with_database_latency(RelayStep::Input(Input::Loaded(batches)), world);
            }
            RelayStep::Respond(publish_result) => {
                if self.sink.buffered_results.is_empty() {
                    let delay = world.rng.sample_duration(Duration::from_millis(2));
                    world.event_queue.schedule_after(delay, Step::Relay(self.token, RelayStep::Report));
                }
                self.sink.buffered_results.push(publish_result);
            }
            RelayStep::Report => self.report_publish_results(world),
            RelayStep::Input(input) => self.send_input(input, world),
        }
    }

    fn settle(&mut self, settlement: &SettleRequest, world: &mut World) {
        let expires_at = world.event_queue.now + world.scenario.limits.lease_duration;
        let error_rate = world.scenario.rates.database_error;
        let should_commit = !world.rng.sample_bool(error_rate);
        let response = if should_commit { world.database.settle(self.token, expires_at, settlement) } else { None };
        if response.is_some() {
            world.audit.on_settled(&world.database, settlement);
        }
        // The response can be lost even though the settlement committed.
        match response.filter(|_| !world.rng.sample_bool(error_rate)) {
            Some(response) => self.schedule_with_database_latency(RelayStep::Input(Input::Settled(response)), world),
            None => {
                self.state = State::Crashed;
                world.database.release_lease(self.token);
            }
        }
    }

    fn report_publish_results(&mut self, world: &mut World) {
        let publish_results = std::mem::take(&mut self.sink.buffered_results);
        for publish_result in &publish_results {
            let request = self.sink.report_result(publish_result);
            world.audit.on_publish_result(&world.database, self.token, &request, publish_result);
            self.bounds.on_publish_result(&request, publish_result);
        }
        self.send_input(Input::PublishResults(publish_results), world);
    }

    fn send_input(&mut self, input: Input, world: &mut World) {
        let now = world.event_queue.now - self.started_at;
        if self.deadline.is_none_or(|deadline| world.event_queue.now < deadline) {
            let overdue_action = self.engine.next_action(now);
            assert!(overdue_action.is_none(), "deadline: the engine reported no deadline for {overdue_action:?}");
        }
        self.bounds.on_input(&input);
        self.engine.handle_input(input, now);
        self.execute_actions(world);
    }

    fn execute_actions(&mut self, world: &mut World) {
        const MAX_ACTIONS: usize = 1000;
        let now = world.event_queue.now - self.started_at;
        for _ in 0..MAX_ACTIONS {
            let Some(action) = self.engine.next_action(now) else { return self.schedule_wakeup(world) };
            world.event_queue.trace(&(self.token, &action));
            self.bounds.on_action(&action, self.sink.get_in_flight_count(), &world.scenario.limits, now);
            match action {
                Action::Read(request) => self.schedule_with_database_latency(RelayStep::Read(request), world),
                Action::Load(request) => self.schedule_with_database_latency(RelayStep::Load(request), world),
                Action::Settle(settlement) => {
                    for held in &settlement.discarded {
                        let id = to_id(&held.event.row);
                        assert!(!self.sink.is_in_flight(id), "discard: event {id} is in flight");
                    }
                    self.schedule_with_database_latency(RelayStep::Settle(settlement), world);
                }
                Action::Publish(requests) => self.publish(requests, world),
                Action::Report(_) => {}
                Action::Finish(stop_reason) => return self.finish(stop_reason, world),
            }
        }
        panic!("livelock: the engine returned {MAX_ACTIONS} actions without waiting");
    }

    fn schedule_wakeup(&mut self, world: &mut World) {
        let deadline =
            self.engine.get_next_deadline(world.event_queue.now - self.started_at).map(|time| self.started_at + time);
        match deadline {
            Some(time) if deadline != self.deadline => {
                world.event_queue.schedule_at(time, Step::Relay(self.token, RelayStep::Wake))
            }
            Some(_) => {}
            None => {
                assert!(self.bounds.is_waiting_for_database(), "deadline: no timer is set to renew the lease")
            }
        }
        assert!(
            deadline.is_none_or(|time| time > world.event_queue.now),
            "livelock: the next deadline is not in the future"
        );
        self.deadline = deadline;
    }

    fn publish(&mut self, requests: Vec<PublishRequest>, world: &mut World) {
        for request in &requests {
            world.audit.on_publish(&world.database, self.token, request);
        }
        let planned_results =
            self.sink.publish(requests, &world.broker, &world.scenario, &mut world.rng, world.event_queue.now);
        for planned in planned_results {
            if let Some(time) = planned.arrives_at {
                world.event_queue.schedule_at(time, Step::Relay(self.token, RelayStep::Arrive(planned.id)));
            }
            world
                .event_queue
                .schedule_at(planned.responds_at, Step::Relay(self.token, RelayStep::Respond(planned.result)));
        }
    }

    fn finish(&mut self, stop_reason: StopReason, world: &mut World) {
        if matches!(stop_reason, StopReason::Stopped | StopReason::Drained { .. }) && world.database.token == self.token
        {
            assert_eq!(self.sink.get_in_flight_count(), 0, "a clean stop left messages in flight");
            world.audit.on_clean_stop(self.token);
            if let StopReason::Drained { .. } = stop_reason {
                let commit_count = self.drain_commit_count.expect("the relay was started as a drain");
                world.audit.on_drained(&world.database, commit_count);
            }
        }
        world.database.release_lease(self.token);
        self.state = State::Finished(stop_reason);
    }

    /// Schedules `step`, a database request or response, after a random latency.
    fn schedule_with_database_latency(&self, step: RelayStep, world: &mut World) {
        let latency = world.rng.sample_latency(world.scenario.database_latency, &world.scenario.rates);
        world.event_queue.schedule_after(latency, Step::Relay(self.token, step));
    }
}
