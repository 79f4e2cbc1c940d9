//! An application with an outbox, and the outboxd commands that run against it.

mod frozen_broker;
mod http_process;
mod output;
mod writers;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

pub use frozen_broker::{lock_freezable_kafka, stop_inside_backlog};
pub use http_process::HttpProcess;
use outboxd_testkit::audit::Audit;
use outboxd_testkit::broker::{Broker, Record};
use outboxd_testkit::database::{Database, Engine, Session};
use outboxd_testkit::host::find_outboxd_binary;
use outboxd_testkit::process::{Process, Signal};
use outboxd_testkit::servers::{Kafka, Webhook};
use outboxd_testkit::{generate_unique_name, wait_until};
pub use output::CommandOutput;
use serde_json::Value;
use tempfile::TempDir;
pub use writers::{Writers, audit_records_and_contents, audit_relay_kills_under_load};

/// Defines a test for each listed function and each fixture, as `fixture::function`.
macro_rules! suite {
    ($($name:ident: $fixture:expr),+ => $tests:tt) => { $($crate::harness::suite!(@one $name, $fixture, $tests);)+ };
    (@one $name:ident, $fixture:expr, [$($test:ident),+ $(,)?]) => {
        mod $name {
            use super::*;
            $(#[test] fn $test() { super::$test($fixture) })+
        }
    };
}
pub(crate) use suite;

/// A test application: a database, a topic, and the settings and working directory of its outboxd commands.
pub struct App {
    /// The database that has the outbox.
    pub database: Database,
    /// The application's connection to `database`.
    pub sql: Session,
    /// A unique topic name. It is also the aggregate type of the events, which the topic template uses.
    pub topic: String,
    /// The settings, by environment variable name.
    settings: BTreeMap<String, String>,
    directory: TempDir,
}

/// The text after `FROM` in a query for outboxd's connections to the current PostgreSQL database.
pub const BACKENDS_FROM_CLAUSE: &str =
    "pg_stat_activity WHERE application_name = 'outboxd' AND datname = current_database()";

/// Takes the lease as another relay would, and extends it by an hour.
pub const TAKE_LEASE_SQL: &str = "UPDATE outboxd_state SET token = 1, lease_until = lease_until + 3600000000";

impl App {
    /// Creates an application with the table that `init` creates, and a topic on the shared Kafka broker.
    pub fn new(engine: Engine) -> Self {
        Self::from_database_and_broker(Database::new(engine), Kafka::get_shared())
    }

    /// Creates an application with the table that `init` creates, and a topic on `broker`.
    pub fn from_database_and_broker(database: Database, broker: &dyn Broker) -> Self {
        Self::new_unconfigured(database).with_broker(broker).initialize()
    }

    /// Creates an application with `settings` and its own webhook, which starts faster than a broker.
    pub fn with_webhook(database: Database, settings: &[(&str, &str)]) -> (Self, Webhook) {
        let webhook = Webhook::start();
        let mut app = Self::new_unconfigured(database).with_broker(&webhook);
        for (setting, value) in settings {
            app = app.with_setting(setting, value);
        }
        (app.initialize(), webhook)
    }

    /// Creates an application on SQLite that publishes to `broker`, with a short retry delay and a short lease.
    pub fn from_broker(broker: &dyn Broker) -> Self {
        Self::from_database_and_broker(Database::new(Engine::Sqlite), broker)
            .with_setting("max_retry_delay", "500ms")
            .with_setting("lease", "2s")
    }

    /// Creates an application with a flag table, even on PostgreSQL, where the default is a cursor table.
    pub fn with_flag(database: Database) -> Self {
        Self::new_unconfigured(database)
            .with_broker(Kafka::get_shared())
            .with_setting("after_publish", "mark")
            .initialize()
    }

    /// Creates an application that uses CDC on the table that `init` creates.
    pub fn with_cdc(database: Database) -> Self {
        Self::new_unconfigured(database).with_setting("capture", "cdc").with_broker(Kafka::get_shared()).initialize()
    }

    /// Like [`Self::with_cdc`], with a flag table even on PostgreSQL.
    pub fn with_cdc_and_flag(database: Database) -> Self {
        Self::new_unconfigured(database)
            .with_setting("capture", "cdc")
            .with_setting("after_publish", "mark")
            .with_broker(Kafka::get_shared())
            .initialize()
    }

    /// Creates an application that uses CDC on a table that records no progress.
    pub fn with_log_only(database: Database) -> Self {
        Self::new_unconfigured(database).with_log_only_table().with_broker(Kafka::get_shared()).initialize()
    }

    /// Creates a table that records no progress, and configures CDC to start at the beginning.
    pub fn with_log_only_table(mut self) -> Self {
        self.sql.execute(
            "CREATE TABLE outbox (id serial PRIMARY KEY, aggregate_type varchar(99), aggregate_id varchar(99), \
             type varchar(99), headers text, payload text)",
        );
        self.with_setting("capture", "cdc").with_setting("start", "beginning")
    }

    /// Creates an application with no table and no broker. Its commands log in JSON.
    pub fn new_unconfigured(database: Database) -> Self {
        let sql = database.connect();
        let directory = TempDir::new().unwrap();
        let url = database.get_url();
        Self { database, sql, topic: generate_unique_name("topic"), settings: BTreeMap::new(), directory }
            .with_setting("database", &url)
            .with_setting("log_format", "json")
    }

    /// Declares the application's topic on `broker`, and configures outboxd to publish there.
    pub fn with_broker(self, broker: &dyn Broker) -> Self {
        broker.declare_topic(&self.topic);
        self.with_setting("broker", &broker.get_url()).with_setting("topic", "{aggregate_type}")
    }

    /// Runs `outboxd init`.
    pub fn initialize(self) -> Self {
        self.run_successfully(&["init"]);
        self
    }

    /// Sets `setting` for all later commands, through its environment variable.
    pub fn with_setting(mut self, setting: &str, value: &str) -> Self {
        self.settings.insert(format!("OUTBOXD_{}", setting.replace('.', "_").to_uppercase()), value.into());
        self
    }

    /// Returns the path of `name` in the commands' working directory.
    pub fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Builds an outboxd command with `arguments` and the application's settings.
    pub fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = build_outboxd_command(self.directory.path(), arguments);
        command.envs(&self.settings);
        command
    }

    /// Runs outboxd with `arguments`, and waits until it exits.
    pub fn run(&self, arguments: &[&str]) -> CommandOutput {
        CommandOutput::from_command(&mut self.build_command(arguments))
    }

    /// Like [`Self::run`], and asserts exit code 0.
    #[track_caller]
    pub fn run_successfully(&self, arguments: &[&str]) -> CommandOutput {
        self.run(arguments).assert_exit_code(0)
    }

    /// Runs `outboxd run --drain`, and asserts exit code 0.
    #[track_caller]
    pub fn drain(&self) -> CommandOutput {
        self.run_successfully(&["run", "--drain"])
    }

    /// Drains with `arguments` that differ from the recorded destination, and confirms the change with `--reconfigure`.
    #[track_caller]
    pub fn drain_with_reconfigure(&self, arguments: &[&str]) -> CommandOutput {
        let drain_arguments = [&["run", "--drain"], arguments].concat();
        let fingerprint = self.run(&drain_arguments).assert_error(2, "destination_conflict").get_fingerprint();
        self.run(&[&drain_arguments[..], &["--reconfigure", &fingerprint]].concat())
    }

    /// Starts outboxd with `arguments` in the background.
    pub fn spawn(&self, arguments: &[&str]) -> Process {
        Process::spawn(&self.build_command(arguments), &self.get_path(&generate_unique_name("log")))
    }

    /// Starts a relay, and waits until it has the lease.
    pub fn spawn_leader(&self) -> Process {
        let relay = self.spawn(&["run"]);
        relay.wait_for_code("lease_acquired");
        relay
    }

    /// Starts a relay, and waits until it has the lease and reads the log.
    pub fn spawn_cdc_leader(&self) -> Process {
        let relay = self.spawn(&["run"]);
        relay.wait_for_code("following_log");
        relay
    }

    /// Waits until a running relay has settled every event that is in the log now.
    #[track_caller]
    pub fn wait_for_log_catch_up(&self) {
        let start = Instant::now();
        wait_until("the relay has caught up with the log", || {
            let elapsed_seconds = start.elapsed().as_secs_f64();
            self.get_status()["lag_seconds"].as_f64().is_some_and(|lag| lag < elapsed_seconds)
        });
    }

    /// Waits until a running relay has published every event. Calls `before_check` before each status query.
    #[track_caller]
    pub fn wait_until_all_published(&self, before_check: impl Fn()) {
        let start = Instant::now();
        wait_until("all events are published", || {
            before_check();
            self.has_published_all_before(start)
        });
    }

    /// Whether no event is pending or held. If the status has no pending count, because the table records no progress,
    /// the log must have been read up to `time`.
    pub fn has_published_all_before(&self, time: Instant) -> bool {
        let elapsed_seconds = time.elapsed().as_secs_f64();
        let status = self.get_status();
        let is_log_read = status["lag_seconds"].as_f64().is_some_and(|lag| lag < elapsed_seconds);
        status["pending"].as_u64().map_or(is_log_read, |pending| pending == 0) && self.get_status()["held"] == 0
    }

    /// Asserts that a relay with `arguments` waits, logs `expected_message`, logs no password, and holds no event.
    #[track_caller]
    pub fn assert_outage(&self, arguments: &[&str], expected_message: &str) {
        let mut relay = self.spawn(&[&["run", "--lease", "2s", "--max-attempts", "1"], arguments].concat());
        relay.wait_for_log(expected_message);
        relay.signal_and_wait(Signal::KILL);
        let log = relay.read_log();
        let is_waiting =
            ["waiting_for_broker", "waiting_for_database"].iter().any(|code| !relay.list_records(code).is_empty());
        assert!(is_waiting && relay.list_records("event_held").is_empty() && !log.contains("s3cret"), "{log}");
        assert_eq!(self.get_status()["held"], 0);
    }

    /// Asserts that the first held event of `key` has a reason that contains `reason`.
    #[track_caller]
    pub fn assert_held(&self, key: &str, reason: &str) {
        let held_events = self.list_held_events();
        let first = held_events
            .iter()
            .find(|event| event["key"] == key)
            .unwrap_or_else(|| panic!("{key:?} is not in {held_events:?}"));
        assert!(first["reason"].as_str().unwrap().contains(reason), "{first}");
    }

    /// Starts a relay, and waits until it is a standby.
    pub fn spawn_standby(&self) -> Process {
        let relay = self.spawn(&["run"]);
        relay.wait_for_code("standing_by");
        relay
    }

    /// Runs `outboxd doctor --json` with `arguments`, asserts its exit code, and returns its findings.
    #[track_caller]
    pub fn list_findings(&self, arguments: &[&str], exit_code: i32) -> Vec<Value> {
        let output = self.run(&[&["doctor", "--json"], arguments].concat()).assert_exit_code(exit_code);
        output.parse_json().as_array().unwrap().clone()
    }

    /// Like [`Self::list_findings`], but returns the first finding whose code is `code`, and panics if there is none.
    #[track_caller]
    pub fn assert_finding(&self, arguments: &[&str], exit_code: i32, code: &str) -> Value {
        let findings = self.list_findings(arguments, exit_code);
        let finding = findings.iter().find(|finding| finding["code"] == code);
        finding.unwrap_or_else(|| panic!("no finding has the code {code}: {findings:#?}")).clone()
    }

    /// Returns the output of `outboxd status --json`.
    pub fn get_status(&self) -> Value {
        self.run_successfully(&["status", "--json"]).parse_json()
    }

    /// Waits until the status has `pending_count` pending events and `held_count` held events.
    #[track_caller]
    pub fn wait_for_status(&self, pending_count: u64, held_count: u64) {
        wait_until(&format!("{pending_count} events are pending and {held_count} are held"), || {
            let status = self.get_status();
            status["pending"] == pending_count && status["held"] == held_count
        });
    }

    /// Returns the output of `outboxd held list --json`.
    pub fn list_held_events(&self) -> Vec<Value> {
        self.run_successfully(&["held", "list", "--json"]).parse_json().as_array().unwrap().clone()
    }

    /// Builds an `INSERT` of one event of `key` for each of `numbers`. The payload is the number.
    pub fn build_insert_sql(&self, key: &str, numbers: impl IntoIterator<Item = usize>) -> String {
        self.build_insert_rows_sql(numbers.into_iter().map(|number| (key.to_owned(), number.to_string())))
    }

    /// Builds an `INSERT` of one event for each key and payload.
    pub fn build_insert_rows_sql(&self, keys_and_payloads: impl IntoIterator<Item = (String, String)>) -> String {
        let format_row = |(key, payload)| format!("('{}', '{key}', 'Changed', '{payload}')", self.topic);
        let rows: Vec<String> = keys_and_payloads.into_iter().map(format_row).collect();
        format!("INSERT INTO outbox (aggregate_type, aggregate_id, type, payload) VALUES {}", rows.join(","))
    }

    /// Runs the statement of [`Self::build_insert_sql`].
    pub fn insert_events(&mut self, key: &str, numbers: impl IntoIterator<Item = usize>) {
        self.sql.execute(&self.build_insert_sql(key, numbers));
    }

    /// Runs a large `INSERT` that has no concurrent writer. On PostgreSQL it skips the ordering trigger, to save time.
    pub fn insert_in_bulk(&mut self, insert: &str) {
        match self.database.engine {
            Engine::Postgres => self
                .sql
                .execute(&format!("SET session_replication_role = replica; {insert}; RESET session_replication_role")),
            _ => self.sql.execute(insert),
        }
    }

    /// Commits `events_per_key` events for each of `key_count` keys, interleaved. Returns the event count of each key.
    pub fn insert_interleaved_events(&mut self, key_count: usize, events_per_key: usize) -> Vec<(String, usize)> {
        const ROWS_PER_STATEMENT: usize = 5000;
        let rows: Vec<_> = (0..key_count * events_per_key)
            .map(|index| (format!("key{}", index % key_count), (index / key_count + 1).to_string()))
            .collect();
        for chunk in rows.chunks(ROWS_PER_STATEMENT) {
            self.sql.execute(&self.build_insert_rows_sql(chunk.to_vec()));
        }
        (0..key_count).map(|key| (format!("key{key}"), events_per_key)).collect()
    }

    /// Commits event 1 of `key`. `values` are pairs of column and value that override the defaults.
    pub fn insert_event_with_values(&mut self, key: &str, values: &[(&str, &str)]) {
        let mut row = BTreeMap::from([
            ("aggregate_type", &*self.topic),
            ("aggregate_id", key),
            ("type", "Changed"),
            ("payload", "1"),
        ]);
        row.extend(values.iter().copied());
        let (columns, values): (Vec<_>, Vec<_>) =
            row.into_iter().map(|(column, value)| (column, format!("'{value}'"))).unzip();
        self.sql.execute(&format!("INSERT INTO outbox ({}) VALUES ({})", columns.join(", "), values.join(", ")));
    }

    /// Inserts events and deletes their rows in one transaction, so that they are only in the log.
    pub fn insert_and_delete(&mut self, key: &str, numbers: impl IntoIterator<Item = usize>) {
        let insert = self.build_insert_sql(key, numbers);
        self.sql.execute(&format!("BEGIN; {insert}; DELETE FROM outbox WHERE aggregate_id = '{key}'; COMMIT"));
    }

    /// Commits an event whose headers are not JSON, so that the relay holds it.
    pub fn insert_malformed_event(&mut self, key: &str, number: usize) {
        let columns = "aggregate_type, aggregate_id, type, payload, headers";
        let values = format!("'{}', '{key}', 'Changed', '{number}', 'not json'", self.topic);
        self.sql.execute(&format!("INSERT INTO outbox ({columns}) VALUES ({values})"));
    }

    /// Reads the application's topic on the shared Kafka broker.
    pub fn read_records(&self) -> Vec<Record> {
        Kafka::get_shared().read_records(&self.topic)
    }

    /// Returns the payload of each message that `broker` has for the application's topic.
    pub fn read_payloads(&self, broker: &dyn Broker) -> Vec<String> {
        broker.read_records(&self.topic).iter().map(|record| record.as_text().to_owned()).collect()
    }

    /// Waits until the application's topic on the shared Kafka broker has at least `count` records.
    #[track_caller]
    pub fn wait_for_records(&self, count: usize) {
        wait_until(&format!("the topic has {count} records"), || {
            Kafka::get_shared().count_messages(&self.topic) >= count
        });
    }

    /// Runs [`audit_records`] on the application's topic on the shared Kafka broker. Returns the duplicate count.
    #[track_caller]
    pub fn audit_delivery<K: ToString>(&self, committed: impl IntoIterator<Item = (K, usize)>) -> usize {
        audit_records(&self.read_records(), committed)
    }
}

/// Builds an outboxd command with `arguments` and no settings.
pub fn build_outboxd_command(working_directory: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(find_outboxd_binary());
    command.env_remove("OUTBOXD_TEST_BINARY").env_remove("OUTBOXD_TEST_TIMEOUT");
    command
        .args(arguments)
        .current_dir(working_directory)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    // Stops OpenSSL from parsing the system's CA bundle in each run. It still uses the system's certificate directory.
    command.env("SSL_CERT_FILE", "/dev/null");
    command
}

/// Checks `records` against `committed`, the event count of each key, and returns the duplicate count.
///
/// Each payload is the event's number, optionally padded with white space.
#[track_caller]
pub fn audit_records<K: ToString>(records: &[Record], committed: impl IntoIterator<Item = (K, usize)>) -> usize {
    let mut audit = Audit::default();
    for record in records {
        let number = record.as_text().trim().parse().expect("a rolled-back or discarded event was delivered");
        audit.record_delivery(record.key.as_deref().unwrap(), number, (&record.headers, &record.value));
    }
    audit.finish(committed.into_iter().map(|(key, count)| (key.to_string(), count)))
}

/// Returns the path of the file `name` in `tests/fixtures`.
pub fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// Returns `full_size` if `OUTBOXD_TEST_FULL_SIZE` is set, as `scripts/matrix` does, and otherwise `default_size`, which
/// is the smallest size that exceeds the limit under test by a clear margin.
pub fn select_size(default_size: usize, full_size: usize) -> usize {
    if std::env::var_os("OUTBOXD_TEST_FULL_SIZE").is_some() { full_size } else { default_size }
}
