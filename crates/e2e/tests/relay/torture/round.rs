//! One round: a configuration that runs under faults from the first event to the audit.

use std::time::{Duration, Instant};

use outboxd_testkit::database::Engine;
use outboxd_testkit::process::{Process, Signal};
use outboxd_testkit::proxy::Proxy;
use outboxd_testkit::wait_until;

use super::environment::{Environment, EnvironmentChange, connect_with_lock_timeout, prepare_database};
use super::servers::{BrokerServer, DatabaseServer, Servers};
use super::{RoundConfig, TableKind, Totals};
use crate::harness::{App, Writers, audit_records_and_contents};

/// The processes, servers and active faults of one round.
pub struct Round<'a> {
    /// The source and the broker, and the capture mode of the next relay to start.
    pub config: RoundConfig,
    /// The application, whose outboxd commands connect through the proxies.
    pub app: App,
    /// The state of the environment changes.
    pub environment: Environment,
    relays: [Process; 2],
    /// `None` once the round has stopped the writers.
    pub writers: Option<Writers>,
    database: &'a mut DatabaseServer,
    broker: &'a mut BrokerServer,
    proxies: [&'a Proxy; 2],
    /// Each active fault, with the time at which it is due to be cleared.
    active_faults: Vec<(Instant, FaultKind)>,
    /// Whether a fault of the database, its proxy or the table was cleared since the last injection of any fault. This
    /// defines "recent" by the schedule, so that it does not depend on the machine's speed.
    has_recent_database_fault: bool,
    rng: fastrand::Rng,
}

/// A `usize` field is the index of the relay or the proxy.
#[derive(Clone, Copy, Debug, PartialEq)]
enum FaultKind {
    KillRelay(usize),
    StopRelay(usize),
    FreezeRelay(usize),
    SwitchCapture(usize),
    CrashDatabase,
    RestartDatabase,
    CrashBroker,
    FreezeBroker,
    LimitMessageSize,
    CloseConnections(usize),
    StallConnections(usize),
    HalfCloseConnections(usize),
    CorruptEvent,
    Prune,
    ChangeEnvironment(EnvironmentChange),
}

#[derive(PartialEq)]
enum FaultTarget {
    Relay(usize),
    Database,
    Broker,
    Proxy(usize),
    Events,
    Table,
}

const DATABASE_INDEX: usize = 0;
const BROKER_INDEX: usize = 1;
const MAX_PAUSE_MILLIS: u64 = 1200;
const MAX_FAULT_DURATION_MILLIS: u64 = 4000;

impl<'a> Round<'a> {
    /// Injects faults until the pauses after them add up to `duration`, audits the delivery, and adds to `totals`.
    pub fn run(config: RoundConfig, seed: u64, duration: Duration, servers: &'a mut Servers, totals: &mut Totals) {
        let mut round = Self::start(config, seed, servers);
        let mut schedule_rng = fastrand::Rng::with_seed(seed);
        let mut add_to_total = |name: &str, count: usize| *totals.entry(name.into()).or_default() += count;
        let mut total_pause = Duration::ZERO;
        // Only the pauses count, so that the time in which a server starts does not shorten the round.
        while total_pause < duration {
            let fault = FaultKind::choose_random(&mut schedule_rng);
            let pause = Duration::from_millis(schedule_rng.u64(..MAX_PAUSE_MILLIS));
            let fault_duration = Duration::from_millis(schedule_rng.u64(..MAX_FAULT_DURATION_MILLIS));
            if round.can_inject(fault) && round.inject_fault(fault) {
                eprintln!("  {} {fault:?} for {fault_duration:?}", jiff::Timestamp::now());
                round.active_faults.push((Instant::now() + fault_duration, fault));
                round.has_recent_database_fault = false;
                let name = if let FaultKind::ChangeEnvironment(change) = fault {
                    format!("{change:?}")
                } else {
                    format!("{fault:?}")
                };
                add_to_total(name.split('(').next().unwrap(), 1);
                std::thread::sleep(pause);
                total_pause += pause;
            } else {
                std::thread::sleep(Duration::from_millis(20));
            }
            round.clear_due_faults(Instant::now());
        }
        let (event_count, duplicate_count) = round.finish();
        add_to_total("rounds", 1);
        add_to_total("events", event_count);
        add_to_total("duplicates", duplicate_count);
    }

    fn start(config: RoundConfig, seed: u64, servers: &'a mut Servers) -> Self {
        let ((database, database_proxy), (broker, broker_proxy)) = servers.get_or_start(config.engine, config.broker);
        let mut app = prepare_database(App::new_unconfigured(database.create_database()), seed)
            .with_broker(broker.as_broker_mut())
            .with_setting("lease", "2s");
        app = match config.table_kind {
            TableKind::Standard => app,
            TableKind::Marked => app.with_setting("after_publish", "mark"),
            TableKind::Deleted => app.with_setting("after_publish", "delete"),
            TableKind::LogOnly => app.with_log_only_table(),
        };
        let app = app.with_setting("capture", if config.is_cdc { "cdc" } else { "poll" }).initialize();
        let urls = [
            app.database.with_port(database_proxy.port).get_url(),
            broker.as_broker_mut().get_url().replace(&broker.get_port().to_string(), &broker_proxy.port.to_string()),
        ];
        let app = app
            .with_setting("database", &urls[DATABASE_INDEX])
            .with_setting("broker", &urls[BROKER_INDEX])
            .with_setting("max_retry_delay", "1s");
        let relays = [app.spawn_leader(), app.spawn_standby()];
        let writers = Writers::start_fault_tolerant(&app, &[app.database.port], seed);
        Self {
            config,
            app,
            environment: Environment::default(),
            relays,
            writers: Some(writers),
            database,
            broker,
            proxies: [&*database_proxy, &*broker_proxy],
            active_faults: Vec::new(),
            has_recent_database_fault: false,
            rng: fastrand::Rng::with_seed(!seed),
        }
    }

    fn has_active_fault(&self, target: FaultTarget) -> bool {
        self.active_faults.iter().any(|(_, fault)| fault.get_target() == target)
    }

    fn can_inject(&self, fault: FaultKind) -> bool {
        let has_server = self.config.engine != Engine::Sqlite;
        let has_progress = self.config.table_kind != TableKind::LogOnly;
        let is_possible = match fault {
            FaultKind::SwitchCapture(_) => has_server && has_progress,
            FaultKind::Prune => {
                // A frozen relay could hold SQLite's write lock, for which `prune` would wait until it times out.
                let is_relay_frozen =
                    self.active_faults.iter().any(|(_, active)| matches!(active, FaultKind::FreezeRelay(_)));
                has_progress
                    && (has_server || !is_relay_frozen)
                    && !self.has_active_fault(FaultTarget::Database)
                    && !self.has_active_fault(FaultTarget::Proxy(DATABASE_INDEX))
            }
            FaultKind::ChangeEnvironment(change) => {
                change.is_applicable(self.config) && !self.has_active_fault(FaultTarget::Database)
            }
            // The test's own client goes through the proxy too.
            FaultKind::CrashBroker | FaultKind::LimitMessageSize => {
                !self.has_active_fault(FaultTarget::Proxy(BROKER_INDEX))
            }
            FaultKind::CloseConnections(BROKER_INDEX)
            | FaultKind::StallConnections(BROKER_INDEX)
            | FaultKind::HalfCloseConnections(BROKER_INDEX) => !self.has_active_fault(FaultTarget::Broker),
            // A frozen relay could hold SQLite's write lock.
            FaultKind::CorruptEvent => {
                has_server || !(0..2).any(|relay| self.has_active_fault(FaultTarget::Relay(relay)))
            }
            FaultKind::FreezeRelay(_) => has_server || !self.has_active_fault(FaultTarget::Events),
            _ => {
                has_server || ![FaultTarget::Database, FaultTarget::Proxy(DATABASE_INDEX)].contains(&fault.get_target())
            }
        };
        is_possible && !self.has_active_fault(fault.get_target())
    }

    /// Returns whether `fault` was injected.
    fn inject_fault(&mut self, fault: FaultKind) -> bool {
        // A clean shutdown waits for the readers of the log.
        if fault == FaultKind::RestartDatabase {
            self.clear_all_faults();
        }
        if let FaultTarget::Relay(relay) = fault.get_target()
            && !self.relays[relay].is_running()
        {
            return false;
        }
        let rng = &mut self.rng;
        match fault {
            FaultKind::KillRelay(relay) => {
                self.relays[relay].signal_and_wait(Signal::KILL);
            }
            FaultKind::StopRelay(relay) | FaultKind::SwitchCapture(relay) => {
                self.relays[relay].send_signal(Signal::TERM)
            }
            FaultKind::FreezeRelay(relay) => self.relays[relay].send_signal(Signal::STOP),
            FaultKind::CrashDatabase | FaultKind::RestartDatabase => {
                self.database.stop(fault == FaultKind::CrashDatabase)
            }
            FaultKind::CrashBroker => self.broker.as_broker_mut().crash(),
            FaultKind::FreezeBroker => self.broker.as_broker_mut().set_frozen(true),
            FaultKind::LimitMessageSize => return self.broker.set_message_size_limited(&self.app.topic, true),
            FaultKind::CloseConnections(proxy) => self.proxies[proxy].close_connections(|| rng.u8(..4) > 0),
            FaultKind::StallConnections(proxy) => self.proxies[proxy].set_stalled(true),
            FaultKind::HalfCloseConnections(proxy) => {
                self.proxies[proxy].half_close_connections(rng.bool(), || rng.u8(..4) > 0)
            }
            FaultKind::CorruptEvent => self.writers.as_ref().unwrap().corrupt_next_transaction(),
            FaultKind::Prune => return self.prune_settled_events(),
            FaultKind::ChangeEnvironment(change) => return self.apply_change(change),
        }
        true
    }

    /// Runs `outboxd prune`, and returns whether it succeeded. Panics if it fails with no active or recent fault of the
    /// database, its proxy or the table.
    fn prune_settled_events(&self) -> bool {
        let output = self.app.run(&["prune", "--older-than", "0s", "--table", self.environment.get_table_name()]);
        let may_fail =
            self.has_recent_database_fault || self.active_faults.iter().any(|(_, fault)| fault.affects_database());
        assert!(
            output.exit_code == 0 || may_fail,
            "prune exited with {}, and none of the active faults {:?} explains it:\n{}{}",
            output.exit_code,
            self.active_faults,
            output.stdout,
            output.stderr
        );
        output.exit_code == 0
    }

    /// Waits until every active fault is due and has been cleared.
    pub fn clear_all_faults(&mut self) {
        wait_until("all faults are cleared", || {
            self.clear_due_faults(Instant::now());
            self.active_faults.is_empty()
        });
    }

    fn clear_due_faults(&mut self, time: Instant) {
        let due_faults: Vec<_> = self.active_faults.extract_if(.., |(due_at, _)| *due_at <= time).collect();
        for (_, fault) in due_faults {
            self.has_recent_database_fault |= fault.affects_database();
            self.clear_fault(fault);
        }
        self.restart_exited_relays();
    }

    /// Restarts each relay that an environment change has made exit, as a service manager would.
    fn restart_exited_relays(&mut self) {
        for relay in 0..self.relays.len() {
            if !self.has_active_fault(FaultTarget::Relay(relay))
                && !self.environment.hides_rows
                && !self.relays[relay].is_running()
            {
                let log = self.relays[relay].read_log();
                assert!(self.environment.is_exit_expected(&log), "relay {relay} exited unexpectedly:\n{log}");
                self.start_relay(relay);
            }
        }
    }

    fn start_relay(&mut self, relay: usize) {
        let capture = if self.config.is_cdc { "cdc" } else { "poll" };
        self.relays[relay] =
            self.app.spawn(&["run", "--capture", capture, "--table", self.environment.get_table_name()]);
    }

    fn clear_fault(&mut self, fault: FaultKind) {
        match fault {
            FaultKind::StopRelay(relay) | FaultKind::SwitchCapture(relay) if self.relays[relay].is_running() => {
                self.active_faults.push((Instant::now(), fault));
            }
            FaultKind::KillRelay(relay) | FaultKind::StopRelay(relay) | FaultKind::SwitchCapture(relay) => {
                let exit_code = self.relays[relay].wait();
                // A process that a signal ends has the exit code 128 plus the number of the signal.
                assert!(
                    [0, 128 + 9, 128 + 15].contains(&exit_code)
                        || self.environment.is_exit_expected(&self.relays[relay].read_log()),
                    "relay {relay} exited with {exit_code}:\n{}",
                    self.relays[relay].read_log()
                );
                // The two relays then have different capture modes for a while, as in a rolling deployment.
                self.config.is_cdc ^= fault == FaultKind::SwitchCapture(relay);
                self.start_relay(relay);
            }
            FaultKind::FreezeRelay(relay) => self.relays[relay].send_signal(Signal::CONT),
            FaultKind::CrashDatabase | FaultKind::RestartDatabase => self.database.restart(),
            FaultKind::CrashBroker => self.broker.as_broker_mut().restart(),
            FaultKind::FreezeBroker => self.broker.as_broker_mut().set_frozen(false),
            FaultKind::LimitMessageSize => {
                self.broker.set_message_size_limited(&self.app.topic, false);
            }
            FaultKind::StallConnections(proxy) => self.proxies[proxy].set_stalled(false),
            FaultKind::CorruptEvent => self.repair_corrupt_events(),
            FaultKind::ChangeEnvironment(change) => {
                if !self.revert_change(change) {
                    self.active_faults.push((Instant::now() + Duration::from_millis(300), fault));
                }
            }
            FaultKind::CloseConnections(_) | FaultKind::HalfCloseConnections(_) | FaultKind::Prune => {}
        }
    }

    /// Ignores errors, because the database may be down. [`Self::wait_until_published`] repeats the repair.
    fn repair_corrupt_events(&self) {
        let Some(mut session) = connect_with_lock_timeout(&self.app) else { return };
        for table in ["outbox", "outboxd_held"] {
            let _ = session
                .try_execute(&format!("UPDATE {table} SET headers = substr(headers, 2) WHERE headers LIKE '[%'"));
        }
    }

    /// Repairs the corrupt events, and waits until no event is pending or held.
    pub fn wait_until_published(&mut self) {
        let start = Instant::now();
        wait_until("all events are published", || {
            self.restart_exited_relays();
            self.repair_corrupt_events();
            self.app.has_published_all_before(start)
        });
    }

    /// Waits until the round's own relays have published every event, and audits the delivery. Returns the event count
    /// and the duplicate count.
    fn finish(mut self) -> (usize, usize) {
        self.clear_all_faults();
        let committed = self.writers.take().unwrap().finish();
        self.wait_until_published();
        assert!(self.relays.iter_mut().all(Process::is_running), "a relay has exited");
        let records = self.broker.as_broker_mut().read_records(&self.app.topic);
        (committed.iter().map(|(_, count)| count).sum(), audit_records_and_contents(&records, committed))
    }
}

impl FaultKind {
    fn choose_random(rng: &mut fastrand::Rng) -> Self {
        let index = rng.usize(..2);
        match rng.u8(..48) {
            0..5 => Self::KillRelay(index),
            5..7 => Self::StopRelay(index),
            7..12 => Self::FreezeRelay(index),
            12..15 => Self::SwitchCapture(index),
            15 => Self::CrashDatabase,
            16 => Self::RestartDatabase,
            17 => Self::CrashBroker,
            18..20 => Self::FreezeBroker,
            20..22 => Self::LimitMessageSize,
            22..26 => Self::CloseConnections(index),
            26..30 => Self::StallConnections(index),
            30..33 => Self::HalfCloseConnections(index),
            33..37 => Self::CorruptEvent,
            37..40 => Self::Prune,
            _ => Self::ChangeEnvironment(rng.choice(EnvironmentChange::ALL).unwrap()),
        }
    }

    /// Whether the target is the database, its proxy or the table.
    fn affects_database(self) -> bool {
        matches!(self.get_target(), FaultTarget::Database | FaultTarget::Proxy(DATABASE_INDEX) | FaultTarget::Table)
    }

    /// A target has at most one active fault.
    fn get_target(self) -> FaultTarget {
        match self {
            Self::KillRelay(relay) | Self::StopRelay(relay) | Self::FreezeRelay(relay) | Self::SwitchCapture(relay) => {
                FaultTarget::Relay(relay)
            }
            Self::CrashDatabase | Self::RestartDatabase => FaultTarget::Database,
            Self::CrashBroker | Self::FreezeBroker | Self::LimitMessageSize => FaultTarget::Broker,
            Self::CloseConnections(proxy) | Self::StallConnections(proxy) | Self::HalfCloseConnections(proxy) => {
                FaultTarget::Proxy(proxy)
            }
            Self::CorruptEvent | Self::Prune => FaultTarget::Events,
            Self::ChangeEnvironment(_) => FaultTarget::Table,
        }
    }
}
