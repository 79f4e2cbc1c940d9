//! Concurrent writers that generate load, and the audits of their events.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use outboxd_testkit::broker::Record;
use outboxd_testkit::database::{Database, Engine, Session};
use outboxd_testkit::process::{Process, Signal};
use outboxd_testkit::wait_until;

use super::{App, audit_records, select_size};

const WRITER_COUNT: u64 = 4;
const KEY_COUNT: usize = 6;
const FAULT_TOLERANT_KEY_COUNT: usize = 24;
/// A fault-tolerant writer pads each event whose number is a multiple of this.
const PADDED_EVENT_INTERVAL: usize = 20;

/// Threads whose transactions each lock an aggregate and insert its next events. One in ten is rolled back.
pub struct Writers {
    threads: Vec<JoinHandle<()>>,
    controls: Arc<WriterControls>,
    databases: Vec<Database>,
}

#[derive(Default)]
struct WriterControls {
    should_stop: AtomicBool,
    /// The next transaction's events get a `[` before their headers, so that the relay holds them.
    should_corrupt_headers: AtomicBool,
    should_pause: AtomicBool,
    paused_count: AtomicUsize,
}

struct Writer {
    topic: String,
    key_count: usize,
    is_sqlite: bool,
    /// The writer reconnects after an error, and its events have up to 6 kB of padding from [`build_padding`].
    is_fault_tolerant: bool,
    rng: fastrand::Rng,
}

impl Writers {
    /// Starts writers that panic on any error.
    pub fn start(app: &App) -> Self {
        Self::spawn_threads(app, KEY_COUNT, 0, None)
    }

    /// Starts writers that reconnect after an error, each time to a random one of `ports`.
    pub fn start_fault_tolerant(app: &App, ports: &[u16], seed: u64) -> Self {
        Self::spawn_threads(app, FAULT_TOLERANT_KEY_COUNT, seed, Some(ports))
    }

    fn spawn_threads(app: &App, key_count: usize, seed: u64, ports: Option<&[u16]>) -> Self {
        let mut session = app.database.connect();
        session.execute("CREATE TABLE aggregates (name varchar(20) PRIMARY KEY, version integer NOT NULL)");
        for key in 0..key_count {
            session.execute(&format!("INSERT INTO aggregates VALUES ('key{key}', 0)"));
        }
        let databases =
            Vec::from_iter(ports.unwrap_or(&[app.database.port]).iter().map(|port| app.database.with_port(*port)));
        let controls = Arc::<WriterControls>::default();
        let mut threads = Vec::new();
        for index in 0..WRITER_COUNT {
            let writer = Writer {
                topic: app.topic.clone(),
                key_count,
                is_sqlite: app.database.engine == Engine::Sqlite,
                is_fault_tolerant: ports.is_some(),
                rng: fastrand::Rng::with_seed(seed.wrapping_add(index)),
            };
            let databases = databases.clone();
            let controls = controls.clone();
            threads.push(std::thread::spawn(move || writer.run(&databases, &controls)));
        }
        Self { threads, controls, databases }
    }

    /// Makes the headers of the next transaction's events invalid. Only fault-tolerant writers write headers.
    pub fn corrupt_next_transaction(&self) {
        self.controls.should_corrupt_headers.store(true, Ordering::Relaxed);
    }

    /// Pauses the writers, and waits until none has an open transaction.
    pub fn pause(&self) {
        self.controls.should_pause.store(true, Ordering::SeqCst);
        wait_until("the writers have paused", || {
            self.controls.paused_count.load(Ordering::SeqCst) == self.threads.len()
        });
    }

    /// Resumes the writers, and waits until none is paused.
    pub fn resume(&self) {
        self.controls.should_pause.store(false, Ordering::SeqCst);
        wait_until("the writers have resumed", || self.controls.paused_count.load(Ordering::SeqCst) == 0);
    }

    /// Stops the writers, and returns the committed event count of each key.
    pub fn finish(mut self) -> Vec<(String, usize)> {
        self.controls.should_stop.store(true, Ordering::Relaxed);
        for thread in self.threads.drain(..) {
            thread.join().unwrap();
        }
        let mut session = self.databases.last().unwrap().connect();
        let [names, versions] = ["name", "version"]
            .map(|column| session.query_column(&format!("SELECT {column} FROM aggregates ORDER BY name")));
        names.into_iter().zip(versions.iter().map(|version| version.parse().unwrap())).collect()
    }
}

impl Drop for Writers {
    fn drop(&mut self) {
        self.controls.should_stop.store(true, Ordering::Relaxed);
    }
}

impl Writer {
    fn run(mut self, databases: &[Database], controls: &WriterControls) {
        let mut session = None;
        while !controls.should_stop.load(Ordering::Relaxed) {
            if controls.should_pause.load(Ordering::SeqCst) {
                controls.paused_count.fetch_add(1, Ordering::SeqCst);
                while controls.should_pause.load(Ordering::SeqCst) && !controls.should_stop.load(Ordering::Relaxed) {
                    std::thread::sleep(Duration::from_millis(20));
                }
                controls.paused_count.fetch_sub(1, Ordering::SeqCst);
            }
            let connect_result = match session.take() {
                Some(open_session) => Ok(open_session),
                None => self.rng.choice(databases).unwrap().try_connect(),
            };
            let has_corrupt_headers = controls.should_corrupt_headers.swap(false, Ordering::Relaxed);
            let write_result = connect_result.and_then(|mut open_session| {
                self.write_transaction(&mut open_session, has_corrupt_headers)?;
                Ok(open_session)
            });
            match write_result {
                Ok(open_session) => session = Some(open_session),
                Err(error) => assert!(self.is_fault_tolerant, "{error:#}"),
            }
            sleep_scaled(Duration::from_millis(if self.is_sqlite || session.is_none() { 20 } else { 4 }));
        }
    }

    fn write_transaction(&mut self, session: &mut Session, has_corrupt_headers: bool) -> outboxd_testkit::Result<()> {
        let key = self.rng.usize(..self.key_count);
        let should_commit = self.rng.u8(..10) > 0;
        let payload = match (should_commit, self.is_fault_tolerant) {
            (false, _) => "'rolled_back'".into(),
            (true, false) => "version".into(),
            (true, true) => {
                format!(
                    "concat(version, CASE WHEN version % {PADDED_EVENT_INTERVAL} = 0 THEN '{}' ELSE '' END)",
                    build_padding(0)
                )
            }
        };
        let headers =
            format!(r#", concat('{}{{"number": "', version, '"}}')"#, if has_corrupt_headers { "[" } else { "" });
        let (column, headers) = if self.is_fault_tolerant { (", headers", &*headers) } else { ("", "") };
        session.try_execute(if self.is_sqlite { "BEGIN IMMEDIATE" } else { "BEGIN" })?;
        for _ in 0..self.rng.u8(1..4) {
            session.try_execute(&format!(
                "UPDATE aggregates SET version = version + 1 WHERE name = 'key{key}'; \
                 INSERT INTO outbox (aggregate_type, aggregate_id, type, payload{column}) \
                 SELECT '{}', name, 'Changed', {payload}{headers} FROM aggregates WHERE name = 'key{key}'",
                self.topic
            ))?;
        }
        if self.rng.u8(..10) == 0 {
            session.try_execute(&format!(
                "SAVEPOINT before_insert; INSERT INTO outbox (aggregate_type, aggregate_id, type, payload) \
                 VALUES ('{}', 'key{key}', 'Changed', 'rolled_back'); ROLLBACK TO SAVEPOINT before_insert",
                self.topic
            ))?;
        }
        // Uneven pauses make transactions commit out of the order of their ids.
        sleep_scaled(Duration::from_micros(self.rng.u64(..if self.is_sqlite { 100 } else { 8000 })));
        session.try_execute(if should_commit { "COMMIT" } else { "ROLLBACK" })
    }
}

/// Sleeps for `duration` at full size, and otherwise for a multiple of it. The pauses inside and between transactions
/// have the same factor, so the event rate is lower and transactions overlap as often.
fn sleep_scaled(duration: Duration) {
    std::thread::sleep(duration * select_size(3, 1) as u32);
}

/// Returns the text after `number` in a fault-tolerant writer's payload: white space that is partly non-ASCII.
fn build_padding(number: usize) -> String {
    " \u{3000}\t\n".repeat(if number.is_multiple_of(PADDED_EVENT_INTERVAL) { 1000 } else { 0 })
}

/// Audits the events of [`Writers::start_fault_tolerant`], including each payload, header and id. Returns the duplicate
/// count.
#[track_caller]
pub fn audit_records_and_contents(records: &[Record], committed: Vec<(String, usize)>) -> usize {
    let event_count: usize = committed.iter().map(|(_, count)| count).sum();
    assert!(event_count > 50, "the writers committed only {event_count} events");
    let duplicate_count = audit_records(records, committed);
    for record @ Record { headers, .. } in records {
        assert_eq!(
            record.as_text(),
            format!("{}{}", headers["number"], build_padding(headers["number"].parse().unwrap()))
        );
        assert_eq!(headers["type"], "Changed");
    }
    let ids: HashSet<_> = records.iter().map(|record| &record.headers["id"]).collect();
    assert_eq!(ids.len(), event_count, "events share an id");
    duplicate_count
}

/// Kills three relays in turn under load, and audits the delivery. `spawn_busy_relay` starts each relay, and returns it
/// once it is publishing.
pub fn audit_relay_kills_under_load(app: App, spawn_busy_relay: impl Fn(&App) -> Process) {
    let app = app.with_setting("lease", "2s");
    let writers = Writers::start(&app);
    for _ in 0..3 {
        spawn_busy_relay(&app).signal_and_wait(Signal::KILL);
    }
    let committed = writers.finish();
    app.drain();
    app.audit_delivery(committed);
}
