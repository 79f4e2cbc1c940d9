//! Changes to the outbox's environment: what operators and migrations do while the relays run.

use outboxd_testkit::database::{Engine, Session};
use outboxd_testkit::generate_unique_name;
use outboxd_testkit::log_records::parse_log_records;
use outboxd_testkit::process::Process;

use super::round::Round;
use super::{RoundConfig, TableKind};
use crate::harness::App;

/// A change that stays in effect until it is reverted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EnvironmentChange {
    /// Hides every row from the relays, which must stop until it is reverted.
    RowSecurity,
    /// The relays stop, and are restarted with the new name.
    RenameTable,
    /// Adds a column that outboxd does not use.
    AddColumn,
    /// Restarts the ids, once every event has been published.
    Truncate,
    /// An event is held, discarded and then repaired. The audit fails if it is delivered.
    Discard,
    /// A third relay with another topic, which must be refused.
    ConflictingRelay,
}

/// The state of one round's environment changes.
#[derive(Default)]
pub struct Environment {
    /// Whether the table is named `renamed`.
    pub is_renamed: bool,
    /// Whether row-level security hides the rows from the relays.
    pub hides_rows: bool,
    /// The codes of the errors with which a relay may exit.
    expected_codes: Vec<&'static str>,
    /// A substring of each database error with which a relay may exit, if a statement fails before a check does.
    expected_server_messages: Vec<&'static str>,
    conflicting_relay: Option<Process>,
    pending_discard: Option<PendingDiscard>,
}

struct PendingDiscard {
    key: String,
    was_held: bool,
}

impl EnvironmentChange {
    /// Every change.
    pub const ALL: [Self; 6] =
        [Self::RowSecurity, Self::RenameTable, Self::AddColumn, Self::Truncate, Self::Discard, Self::ConflictingRelay];

    /// Whether a round with `config` supports this change.
    pub fn is_applicable(self, config: RoundConfig) -> bool {
        let has_progress = config.table_kind != TableKind::LogOnly;
        match self {
            Self::RowSecurity => config.engine == Engine::Postgres && has_progress,
            // MySQL's log identifies a table by its name, so a table with no progress is refused after a rename.
            Self::RenameTable => config.engine == Engine::Postgres || has_progress,
            // The audit needs distinct event ids, which a table with no progress takes from its row ids.
            Self::Truncate => has_progress,
            Self::AddColumn | Self::Discard | Self::ConflictingRelay => true,
        }
    }
}

impl Environment {
    /// Returns the current name of the outbox table.
    pub fn get_table_name(&self) -> &'static str {
        if self.is_renamed { "renamed" } else { "outbox" }
    }

    /// Whether a change of this round explains the final error in a relay's `log`.
    pub fn is_exit_expected(&self, log: &str) -> bool {
        let records = parse_log_records(log);
        let Some(error) = records.iter().rfind(|record| record["kind"].is_string()) else { return false };
        let message = error["message"].as_str().unwrap();
        self.expected_codes.iter().any(|code| error["code"] == *code)
            || self.expected_server_messages.iter().any(|text| message.contains(text))
    }
}

/// Gives the database a default isolation level that `seed` selects. On PostgreSQL, also makes outboxd connect as a
/// role to which row-level security can apply.
pub fn prepare_database(mut app: App, seed: u64) -> App {
    let level = fastrand::Rng::with_seed(seed).choice(["read committed", "repeatable read", "serializable"]).unwrap();
    match app.database.engine {
        Engine::Postgres => {
            let database = &app.database.name;
            let role = generate_unique_name("relay");
            app.sql.execute(&format!(
                "CREATE ROLE {role} LOGIN REPLICATION PASSWORD 'secret'; ALTER DATABASE {database} OWNER TO {role}; SET ROLE {role}; \
                 ALTER DATABASE {database} SET default_transaction_isolation = '{level}'"
            ));
            app.with_setting("database_user", &role).with_setting("database_password", "secret")
        }
        Engine::MySql | Engine::MariaDb => {
            app.sql.execute(&format!("SET GLOBAL TRANSACTION ISOLATION LEVEL {level}"));
            app
        }
        Engine::Sqlite => app,
    }
}

/// Connects with a short lock timeout, because a wait for the lock of a frozen relay would block the thread that
/// resumes that relay.
pub fn connect_with_lock_timeout(app: &App) -> Option<Session> {
    let mut session = app.database.try_connect().ok()?;
    let statement = match app.database.engine {
        Engine::Postgres => "SET lock_timeout = 500; SET default_transaction_isolation = 'read committed'",
        Engine::MySql | Engine::MariaDb => "SET innodb_lock_wait_timeout = 1, lock_wait_timeout = 1",
        Engine::Sqlite => "PRAGMA busy_timeout = 500",
    };
    session.try_execute(statement).ok()?;
    Some(session)
}

impl Round<'_> {
    /// Applies `change`, and returns whether that succeeded.
    pub fn apply_change(&mut self, change: EnvironmentChange) -> bool {
        match change {
            EnvironmentChange::RowSecurity => {
                self.environment.expected_codes.push("row_level_security");
                self.environment.expected_server_messages.push("row-level security");
                self.environment.hides_rows =
                    self.try_execute("ALTER TABLE outbox ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY");
                self.environment.hides_rows
            }
            EnvironmentChange::RenameTable => {
                self.environment.expected_codes.push("table_not_found");
                self.environment.expected_server_messages.extend(["does not exist", "doesn't exist", "no such table"]);
                self.environment.is_renamed = self.try_execute("ALTER TABLE outbox RENAME TO renamed");
                self.environment.is_renamed
            }
            EnvironmentChange::AddColumn => self.try_execute("ALTER TABLE outbox ADD COLUMN note integer"),
            EnvironmentChange::Truncate => self.truncate_when_published(),
            EnvironmentChange::Discard => {
                let key = generate_unique_name("discarded");
                let is_inserted = self.try_execute(&format!(
                    "INSERT INTO outbox (aggregate_type, aggregate_id, type, payload, headers) \
                     VALUES ('{}', '{key}', 'Changed', 'discarded', 'not json')",
                    self.app.topic
                ));
                self.environment.pending_discard = is_inserted.then_some(PendingDiscard { key, was_held: false });
                is_inserted
            }
            EnvironmentChange::ConflictingRelay => {
                self.environment.conflicting_relay = Some(self.app.spawn(&["run", "--topic", "elsewhere"]));
                true
            }
        }
    }

    /// Reverts `change`, and returns whether that is complete. If it is not, the caller retries.
    pub fn revert_change(&mut self, change: EnvironmentChange) -> bool {
        match change {
            EnvironmentChange::RowSecurity => {
                self.environment.hides_rows = !self.try_execute("ALTER TABLE outbox DISABLE ROW LEVEL SECURITY");
                !self.environment.hides_rows
            }
            EnvironmentChange::RenameTable => {
                self.environment.is_renamed = !self.try_execute("ALTER TABLE renamed RENAME TO outbox");
                !self.environment.is_renamed
            }
            EnvironmentChange::AddColumn => self.try_execute("ALTER TABLE outbox DROP COLUMN note"),
            EnvironmentChange::Truncate => true,
            EnvironmentChange::Discard => self.continue_discard(),
            EnvironmentChange::ConflictingRelay => {
                let relay = self.environment.conflicting_relay.as_mut().unwrap();
                let has_exited = !relay.is_running();
                assert!(relay.list_records("lease_acquired").is_empty(), "{}", relay.read_log());
                assert!(!has_exited || !relay.list_records("destination_conflict").is_empty(), "{}", relay.read_log());
                has_exited
            }
        }
    }

    fn truncate_when_published(&mut self) -> bool {
        self.clear_all_faults();
        self.writers.as_ref().unwrap().pause();
        self.wait_until_published();
        let is_truncated = self.try_execute(match self.config.engine {
            Engine::Postgres => "TRUNCATE outbox RESTART IDENTITY",
            Engine::MySql | Engine::MariaDb => "TRUNCATE outbox",
            Engine::Sqlite => "DELETE FROM outbox; DELETE FROM sqlite_sequence",
        });
        self.writers.as_ref().unwrap().resume();
        is_truncated
    }

    /// Performs the next step of the discard. Returns whether the event is discarded and its row is repaired.
    fn continue_discard(&mut self) -> bool {
        // Connects directly, because the proxy may be stalled.
        let url = self.app.database.get_url();
        let run_command = |arguments: &[&str]| self.app.run(&[arguments, &["--database", &url]].concat());
        let listing = run_command(&["held", "list", "--json", "--limit", "1000000"]);
        if listing.exit_code != 0 {
            return false;
        }
        let discard = self.environment.pending_discard.as_mut().unwrap();
        let held_events = listing.parse_json();
        if let Some(event) = held_events.as_array().unwrap().iter().find(|event| event["key"] == discard.key) {
            discard.was_held = true;
            run_command(&["held", "discard", event["id"].as_str().unwrap()]);
            return false;
        }
        let repair_statement = format!("UPDATE outbox SET headers = NULL WHERE aggregate_id = '{}'", discard.key);
        discard.was_held && self.try_execute(&repair_statement)
    }

    fn try_execute(&self, statement: &str) -> bool {
        connect_with_lock_timeout(&self.app).is_some_and(|mut session| session.try_execute(statement).is_ok())
    }
}
