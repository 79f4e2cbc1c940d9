//! Commit order from a plain INSERT on the tables that `init` creates, and the order of existing tables.

use std::process::Stdio;
use std::thread;

use outboxd_testkit::database::{Database, Engine, Session};
use outboxd_testkit::host::capture_stdout;
use outboxd_testkit::servers::Postgres;
use outboxd_testkit::{generate_unique_name, wait_until};

use crate::harness::{App, CommandOutput, get_fixture_path, suite};

const INSERT_PREFIX: &str = "INSERT INTO outbox (aggregate_type, aggregate_id, type, payload)";
const NO_TRIGGER_CODE: &str = "missing_ordering_trigger";
/// The same problem in the output of `init`, which has no codes.
const NO_TRIGGER_MESSAGE: &str = "has no ordering trigger";

suite!(
    postgres: create_app(Engine::Postgres),
    postgres_flag: create_app(Engine::Postgres).with_setting("after_publish", "mark"),
    postgres_cdc: create_postgres_cdc_app(),
    postgres_flag_cdc: create_postgres_cdc_app().with_setting("after_publish", "mark"),
    mysql: create_app(Engine::MySql),
    mysql_cdc: create_app(Engine::MySql).with_setting("capture", "cdc"),
    mariadb: create_app(Engine::MariaDb),
    mariadb_cdc: create_app(Engine::MariaDb).with_setting("capture", "cdc")
    => [insert_before_update_is_published_in_commit_order]
);

mod trigger {
    use super::*;

    suite!(
        postgres: create_app(Engine::Postgres),
        mysql: create_app(Engine::MySql),
        mariadb: create_app(Engine::MariaDb)
        => [
            multi_row_insert_waits_only_for_its_keys_at_each_isolation_level,
            transaction_with_100_000_keys_locks_no_other_key,
            init_adds_trigger_to_outbox_in_use_and_rename_keeps_it,
        ]
    );
}

fn create_app(engine: Engine) -> App {
    App::new_unconfigured(Database::new(engine)).with_setting("broker", "stdout:").with_setting("topic", "t")
}

fn create_postgres_cdc_app() -> App {
    App::new_unconfigured(Postgres::get_shared_logical().create_database())
        .with_setting("broker", "stdout:")
        .with_setting("topic", "t")
        .with_setting("capture", "cdc")
}

fn run_drain(app: &App, arguments: &[&str]) -> CommandOutput {
    app.run(&[&["run", "--drain", "--force"], arguments].concat())
}

/// Asserts that a drain succeeded, and returns the payloads that it published for `key`.
fn get_payloads(output: &CommandOutput, key: &str) -> Vec<String> {
    assert_eq!(output.exit_code, 0, "{}", output.stderr);
    let lines = output.parse_json_lines().into_iter().filter(|line| line["key"] == key);
    lines.map(|line| line["payload"].as_str().unwrap().to_owned()).collect()
}

fn build_insert(key: &str, payload: &str) -> String {
    format!("{INSERT_PREFIX} VALUES ('Order', '{key}', 'Changed', '{payload}')")
}

fn build_documented_lock_sql(engine: Engine, key: &str) -> String {
    if engine == Engine::Postgres {
        format!("SELECT pg_advisory_xact_lock(hashtextextended('{key}', hashtextextended('Order', 0)))")
    } else {
        format!(
            "INSERT INTO outboxd_locks VALUES ('Order', '{key}') ON DUPLICATE KEY UPDATE aggregate_id = aggregate_id"
        )
    }
}

/// Runs `blocked_sql` in `waiter`, and `release` once that is waiting for a lock.
fn run_while_blocked(database: &Database, waiter: &mut Session, blocked_sql: &str, release: impl FnOnce()) {
    let query = if database.engine == Engine::Postgres {
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    } else {
        // InnoDB's own list of waits is a cache that frequent reads keep stale.
        "SELECT count(*) FROM information_schema.processlist \
         WHERE db = database() AND time > 0 AND info LIKE 'INSERT INTO outboxd_locks%'"
    };
    let mut observer = database.connect();
    thread::scope(|scope| {
        let statement = scope.spawn(|| waiter.execute(blocked_sql));
        wait_until("the insert waits for the key's lock", || {
            assert!(!statement.is_finished(), "the insert did not wait for the key's lock");
            observer.query_integer(query) > 0
        });
        release();
    });
}

/// JPA flushes inserts before updates. A third of the writers also take the documented lock.
fn insert_before_update_is_published_in_commit_order(app: App) {
    const KEYS: [&str; 2] = ["a", "b"];
    let mut app = app.initialize();
    app.sql.execute(
        "CREATE TABLE aggregates (name varchar(9) PRIMARY KEY, version integer NOT NULL); \
         INSERT INTO aggregates VALUES ('a', 0), ('b', 0); \
         CREATE TABLE history (name varchar(9), version integer, payload varchar(9))",
    );
    let database = &app.database;
    thread::scope(|scope| {
        for writer in 0..6 {
            scope.spawn(move || {
                let mut session = database.connect();
                for round in 0..30 {
                    let key = KEYS[fastrand::usize(..KEYS.len())];
                    let payload = format!("{writer}-{round}");
                    session.execute("BEGIN");
                    if writer % 3 == 0 {
                        session.execute(&build_documented_lock_sql(database.engine, key));
                    }
                    session.execute(&build_insert(key, &payload));
                    for _ in 0..fastrand::usize(..5) {
                        session.execute("SELECT 1");
                    }
                    session.execute(&format!(
                        "UPDATE aggregates SET version = version + 1 WHERE name = '{key}'; \
                         INSERT INTO history SELECT name, version, '{payload}' FROM aggregates WHERE name = '{key}'; \
                         COMMIT"
                    ));
                }
            });
        }
    });
    let output = run_drain(&app, &[]);
    for key in KEYS {
        let expected =
            app.sql.query_column(&format!("SELECT payload FROM history WHERE name = '{key}' ORDER BY version"));
        assert_eq!(get_payloads(&output, key), expected);
    }
    assert_eq!(app.get_status()["pending"], 0);
}

fn multi_row_insert_waits_only_for_its_keys_at_each_isolation_level(app: App) {
    let mut app = app.initialize();
    let is_postgres = app.database.engine == Engine::Postgres;
    let role = generate_unique_name("writer");
    app.sql.execute(&format!("CREATE USER {role}; GRANT INSERT ON outbox TO {role}"));
    let levels = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"];
    for (index, level) in levels.into_iter().enumerate() {
        let rows =
            format!("{INSERT_PREFIX} VALUES ('Order', 'first', 'Changed', '0'), ('Order', '{level}', 'Changed', '3')");
        // The waiter has only INSERT on the outbox. On MySQL, a procedure with that user as definer replaces a login.
        let (begin, insert_rows) = if is_postgres {
            (format!("SET ROLE {role}; BEGIN ISOLATION LEVEL {level}"), rows)
        } else {
            app.sql.execute(&format!("CREATE DEFINER = {role} PROCEDURE insert_{index}() {rows}"));
            app.sql.execute(&format!("GRANT EXECUTE ON PROCEDURE insert_{index} TO {role}"));
            (format!("SET TRANSACTION ISOLATION LEVEL {level}; BEGIN"), format!("CALL insert_{index}()"))
        };
        let mut holder = app.database.connect();
        let mut waiter = app.database.connect();
        holder.execute(&format!("{begin}; {}", build_insert(level, "1")));
        run_while_blocked(&app.database, &mut waiter, &format!("{begin}; {insert_rows}; COMMIT"), || {
            app.sql.execute(&build_insert("other", "0"));
            holder.execute(&format!("{}; COMMIT", build_insert(level, "2")));
        });
    }
    let output = run_drain(&app, &[]);
    for level in levels {
        assert_eq!(get_payloads(&output, level), ["1", "2", "3"], "{level}");
    }
}

fn transaction_with_100_000_keys_locks_no_other_key(app: App) {
    let mut app = app.initialize();
    let digits: Vec<String> = (0..10).map(|digit| format!("('{digit}')")).collect();
    app.sql.execute(&format!("CREATE TABLE digits (n char(1)); INSERT INTO digits VALUES {}", digits.join(", ")));
    let mut bulk_writer = app.database.connect();
    let mut waiter = app.database.connect();
    bulk_writer.execute(&format!(
        "BEGIN; {INSERT_PREFIX} SELECT 'Order', concat(a.n, b.n, c.n, d.n, e.n), 'Changed', '1' \
         FROM digits AS a, digits AS b, digits AS c, digits AS d, digits AS e"
    ));
    run_while_blocked(&app.database, &mut waiter, &build_insert("54321", "3"), || {
        app.sql.execute(&build_insert("other", "1"));
        bulk_writer.execute(&format!("{}; COMMIT", build_insert("54321", "2")));
    });
    assert_eq!(app.sql.query_integer("SELECT count(DISTINCT aggregate_id) FROM outbox"), 100_001);
    assert_eq!(
        app.sql.query_column("SELECT payload FROM outbox WHERE aggregate_id = '54321' ORDER BY id"),
        ["1", "2", "3"]
    );
    let helper_table = if app.database.engine == Engine::Postgres { "outboxd_locks" } else { "outboxd_outbox_ids" };
    assert_eq!(app.sql.query_integer(&format!("SELECT count(*) FROM {helper_table}")), 0);
}

fn init_adds_trigger_to_outbox_in_use_and_rename_keeps_it(mut app: App) {
    // This creates the tables as they were before there was a trigger.
    app.run_successfully(&["init", "--ordering", "best-effort"]);
    app.sql.execute(&build_insert("k", "1"));
    run_drain(&app, &[]).assert_error(2, NO_TRIGGER_CODE).assert_hint("--capture cdc").assert_hint("best-effort");
    assert_eq!(get_payloads(&run_drain(&app, &["--ordering", "best-effort"]), "k"), ["1"]);
    run_drain(&app, &[]).assert_exit_code(0).assert_code(NO_TRIGGER_CODE);

    let mut holder = app.database.connect();
    let mut waiter = app.database.connect();
    holder.execute(&format!("BEGIN; {}", build_insert("k", "2")));
    app.run_successfully(&["init"]).assert_text("cannot create the ordering trigger");
    holder.execute("COMMIT");
    app.run_successfully(&["init"]).assert_text("Created the ordering trigger");
    app.sql.execute(&build_insert("k", "3"));
    let output = run_drain(&app, &[]);
    assert_eq!(get_payloads(&output, "k"), ["2", "3"]);
    assert!(!output.has_code(NO_TRIGGER_CODE), "{}", output.stderr);

    app.sql.execute("ALTER TABLE outbox RENAME TO events");
    let build_renamed_insert = |payload| build_insert("k", payload).replace("outbox", "events");
    holder.execute(&format!("BEGIN; {}", build_renamed_insert("4")));
    run_while_blocked(&app.database, &mut waiter, &build_renamed_insert("6"), || {
        holder.execute(&format!("{}; COMMIT", build_renamed_insert("5")));
    });
    assert_eq!(app.sql.query_column("SELECT payload FROM events ORDER BY id"), ["1", "2", "3", "4", "5", "6"]);
    let output = app.run_successfully(&["init", "--table", "events"]).assert_text("Nothing was missing");
    assert!(!output.stdout.contains(NO_TRIGGER_MESSAGE), "{}", output.stdout);

    // A new table under the old name gets triggers of its own.
    if app.database.engine == Engine::Postgres {
        app.sql.execute("ALTER INDEX outbox_pending RENAME TO events_pending");
    }
    let output = app.run(&["init"]);
    assert!(!output.stdout.contains("ordering trigger"), "{}", output.stdout);
    app.sql.execute(&format!("{}; {}", build_insert("k", "1"), build_renamed_insert("7")));
    assert_eq!(app.sql.query_column("SELECT payload FROM events ORDER BY id DESC LIMIT 1"), ["7"]);
}

#[test]
fn postgres_bulk_writers_wait_for_key_without_serialization_failure() {
    let mut app = create_app(Engine::Postgres).initialize();
    let role = generate_unique_name("writer");
    app.sql.execute(&format!(
        "ALTER SCHEMA public RENAME TO shop; ALTER DATABASE {} SET search_path = shop; SET search_path = shop; \
         CREATE USER {role}; GRANT INSERT ON outbox TO {role}; ANALYZE outboxd_locks",
        app.database.name
    ));
    let build_bulk_insert = |prefix: &str| {
        format!(
            "SET ROLE {role}; BEGIN ISOLATION LEVEL SERIALIZABLE; \
             {INSERT_PREFIX} SELECT 'Order', '{prefix}' || n, 'Changed', '0' FROM generate_series(1, 100) AS n"
        )
    };
    // The holder locks the key with an advisory lock, and then as a bulk writer.
    for (key, begin_holder) in [("single", "BEGIN".into()), ("bulk", build_bulk_insert("holder"))] {
        let mut holder = app.database.connect();
        let mut waiter = app.database.connect();
        let mut other_writer = app.database.connect();
        holder.execute(&format!("{begin_holder}; {}", build_insert(key, "1")));
        waiter.execute(&build_bulk_insert("waiter"));
        other_writer.execute(&build_bulk_insert("other"));
        run_while_blocked(&app.database, &mut waiter, &format!("{}; COMMIT", build_insert(key, "3")), || {
            other_writer.execute("COMMIT");
            holder.execute(&format!("{}; COMMIT", build_insert(key, "2")));
        });
        let query = format!("SELECT payload FROM outbox WHERE aggregate_id = '{key}' ORDER BY id");
        assert_eq!(app.sql.query_column(&query), ["1", "2", "3"]);
    }
}

#[test]
fn postgres_data_only_restore_keeps_ids_and_copied_row_is_published() {
    let mut source = create_app(Engine::Postgres).initialize();
    let mut target = create_app(Engine::Postgres).initialize();
    source.sql.execute(&format!(
        "{INSERT_PREFIX} SELECT 'Order', 'k', 'Changed', n FROM generate_series(1, 100) AS n; DELETE FROM outbox WHERE id % 3 = 0"
    ));
    let mut dump = Postgres::build_client_command("pg_dump", &source.database);
    let mut dump = dump.args(["--data-only", "--table", "outbox"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut restore = Postgres::build_client_command("psql", &target.database);
    capture_stdout(restore.args(["-v", "ON_ERROR_STOP=1"]).stdin(dump.stdout.take().unwrap()));
    assert!(dump.wait().unwrap().success());
    let query = "SELECT concat(id, ' ', payload) FROM outbox ORDER BY id";
    assert_eq!(target.sql.query_column(query), source.sql.query_column(query));
    assert_eq!(get_payloads(&run_drain(&target, &[]), "k").len(), 67);

    target.sql.execute(
        "INSERT INTO outbox (xid, id, aggregate_type, aggregate_id, type, payload) OVERRIDING SYSTEM VALUE \
         SELECT xid, 3, aggregate_type, aggregate_id, type, 'copy' FROM outbox WHERE id = 1",
    );
    assert_eq!(get_payloads(&run_drain(&target, &[]), "k"), ["copy"]);
}

#[test]
fn mysql_data_only_restore_keeps_ids_and_new_ids_are_higher() {
    for engine in [Engine::MySql, Engine::MariaDb] {
        let mut app = create_app(engine).initialize();
        // These are the statements of mysqldump --no-create-info --skip-triggers.
        app.sql.execute(
            "SET sql_mode = 'NO_AUTO_VALUE_ON_ZERO'; LOCK TABLES outbox WRITE; \
             INSERT INTO outbox (id, aggregate_type, aggregate_id, type, payload) \
             VALUES (7, 'Order', 'k', 'Changed', '1'), (900, 'Order', 'k', 'Changed', '2'); UNLOCK TABLES; \
             INSERT INTO outboxd_locks VALUES ('Order', 'k')",
        );
        app.sql.execute(&build_insert("k", "3"));
        assert_eq!(app.sql.query_column("SELECT id FROM outbox ORDER BY payload"), ["7", "900", "901"]);
    }
}

#[test]
fn relay_deletes_unlocked_mysql_lock_rows() {
    for engine in [Engine::MySql, Engine::MariaDb] {
        let mut app = create_app(engine).initialize();
        let rows: Vec<String> = (0..11_000).map(|key| format!("('Order', '{key}')")).collect();
        app.sql.execute(&format!("INSERT INTO outboxd_locks VALUES {}", rows.join(", ")));
        let mut holder = app.database.connect();
        holder.execute(&format!("BEGIN; {}; {}", build_insert("5000", "1"), build_insert("5000 new", "1")));
        let _relay = app.spawn_leader();
        let row_count_query = "SELECT count(*) FROM outboxd_locks";
        wait_until("only the locked row is left", || app.sql.query_integer(row_count_query) <= 1);
        holder.execute("COMMIT");
        assert_eq!(app.sql.query_column("SELECT aggregate_id FROM outboxd_locks ORDER BY 1"), ["5000", "5000 new"]);
    }
}

#[test]
fn mysql_init_without_trigger_privilege_creates_tables_and_lists_options() {
    for engine in [Engine::MySql, Engine::MariaDb] {
        let mut app = create_app(engine);
        let database_name = app.database.name.clone();
        let mut create_login = |privileges: &str| {
            let user = generate_unique_name("user");
            app.sql.execute(&format!(
                "CREATE USER {user}@localhost; GRANT {privileges} ON {database_name}.* TO {user}@localhost"
            ));
            app.database.get_url().replace("root@", &format!("{user}@"))
        };
        // With the binlog on, a trigger needs SUPER. The relay's user cannot even see triggers.
        let owner_url = create_login("ALL");
        let relay_url = create_login("SELECT, INSERT, UPDATE, DELETE");
        app.run_successfully(&["init", "--database", &owner_url]).assert_text("cannot create the ordering trigger");
        app.sql.execute(&build_insert("k", "1"));
        let refusal = run_drain(&app, &["--database", &relay_url]).assert_error(2, NO_TRIGGER_CODE);
        let refusal = refusal.assert_hint("--capture cdc").assert_hint("best-effort").get_text();
        let script_end = refusal.rfind(';').unwrap();
        app.sql.execute(&refusal[refusal.find("CREATE TABLE").unwrap()..script_end]);
        app.sql.execute(&build_insert("k", "2"));
        let output = run_drain(&app, &["--database", &relay_url]);
        assert_eq!(get_payloads(&output, "k"), ["1", "2"]);
        assert!(!output.has_code(NO_TRIGGER_CODE), "{}", output.stderr);
    }
}

#[test]
fn table_ordered_by_time_is_refused_until_configured() {
    let mut app = create_app(Engine::MySql).with_setting("table", "ob");
    app.sql.execute(&std::fs::read_to_string(get_fixture_path("equal-creation-times.mysql.sql")).unwrap());
    app.run_successfully(&["init"]).assert_text("created_at is not an order");
    run_drain(&app, &["--set", "columns.order=created_at"]).assert_error(2, "timestamp_order_column");
    run_drain(&app, &[])
        .assert_error(2, "timestamp_order_column")
        .assert_hint("--capture cdc")
        .assert_hint("ADD COLUMN seq");
    assert_eq!(app.get_status()["pending"], 5);
    let output =
        run_drain(&app, &["--ordering", "best-effort"]).assert_exit_code(0).assert_text("order: created_at, then id");
    assert_eq!(output.parse_json_lines().len(), 5);
    // The outbox is now in use, so the relay continues with a warning.
    run_drain(&app, &[]).assert_exit_code(0).assert_code("timestamp_order_column");
}

#[test]
fn table_without_order_is_polled_only_with_best_effort() {
    let mut app = create_app(Engine::Postgres);
    app.sql.execute(
        "CREATE TABLE outbox (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), aggregate_type text, aggregate_id text, \
         type text, payload text, published boolean)",
    );
    app.sql.execute(&build_insert("k", "1"));
    app.run(&["init"]).assert_error(2, "unknown_order").assert_hint("ADD COLUMN seq");
    let output = run_drain(&app, &["--ordering", "best-effort"]).assert_text("order: insertion, approximately");
    assert_eq!(get_payloads(&output, "k"), ["1"]);
    assert_eq!(app.get_status()["pending"], 0);
    run_drain(&app, &[]).assert_error(2, "unknown_order");
}

#[test]
fn suggested_order_column_orders_events_of_one_transaction() {
    let mut app = create_app(Engine::Postgres);
    app.sql.execute(
        "CREATE TABLE outbox (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), aggregate_type text, aggregate_id text, \
         type text, payload text, created_at timestamptz DEFAULT now(), processed_at timestamptz)",
    );
    app.run_successfully(&["init"]);
    let refusal = run_drain(&app, &[]).assert_error(2, "timestamp_order_column").get_text();
    app.sql.execute(&refusal[refusal.find("ALTER TABLE").unwrap()..refusal.rfind(';').unwrap()]);
    app.sql.execute(&format!("{INSERT_PREFIX} SELECT 'Order', 'k', 'Changed', n FROM generate_series(1, 20) AS n"));
    let expected: Vec<String> = (1..=20).map(|number| number.to_string()).collect();
    assert_eq!(get_payloads(&run_drain(&app, &[]), "k"), expected);
}

#[test]
fn cached_sequence_is_refused_and_effective_order_is_logged() {
    let created_table = create_app(Engine::Postgres).initialize();
    let mut existing_table = create_app(Engine::Postgres);
    existing_table.sql.execute(
        "CREATE TABLE outbox (id bigserial PRIMARY KEY, aggregate_type text, aggregate_id text, type text, \
         payload text, created_at timestamptz DEFAULT now(), processed_at timestamptz)",
    );
    for (mut app, expected_order) in [(created_table, "order: id\n"), (existing_table, "order: created_at, then id\n")]
    {
        app.sql.execute("ALTER SEQUENCE outbox_id_seq CACHE 100");
        app.run_successfully(&["init"]).assert_text(expected_order);
        run_drain(&app, &["--set", "columns.order=id"]).assert_error(2, "cached_sequence");
        let refusal = run_drain(&app, &[]).assert_error(2, "cached_sequence").assert_text("CACHE 100").get_text();
        app.sql.execute(&refusal[refusal.find("ALTER SEQUENCE").unwrap()..refusal.rfind(';').unwrap()]);
        let mut other_session = app.database.connect();
        app.sql.execute(&build_insert("k", "1"));
        other_session.execute(&build_insert("k", "2"));
        app.sql.execute(&build_insert("k", "3"));
        assert_eq!(get_payloads(&run_drain(&app, &[]).assert_text("order: id\n"), "k"), ["1", "2", "3"]);
    }
}

#[test]
fn trigger_disabled_by_owner_change_is_reported_and_repaired() {
    let mut app = App::new_unconfigured(Database::new(Engine::Postgres)).with_setting("broker", "stdout:").initialize();
    let role = generate_unique_name("former_owner");
    app.sql.execute(&format!("CREATE ROLE {role}; ALTER FUNCTION outboxd_lock_key() OWNER TO {role}"));
    app.run(&["run", "--drain"]).assert_error(2, NO_TRIGGER_CODE);
    app.run_successfully(&["init"]).assert_text("Created the ordering trigger");
    assert!(!app.drain().has_code(NO_TRIGGER_CODE));
}

#[test]
fn mariadb_triggers_do_not_name_their_database() {
    let app = App::new_unconfigured(Database::new(Engine::MariaDb)).initialize();
    let mut client = std::process::Command::new("mariadb");
    client.args(["--no-defaults", "-h127.0.0.1", "-uroot", &format!("-P{}", app.database.port), &app.database.name]);
    // A dump has this text, so a qualified name would fail a restore into another database.
    let definition = capture_stdout(client.args(["-e", "SHOW CREATE TRIGGER outboxd_outbox_lock_key"]));
    assert!(definition.contains("BEFORE INSERT ON") && !definition.contains(&app.database.name), "{definition}");
}

#[test]
fn mysql_triggers_are_stored_without_semicolon() {
    const COUNT_QUERY: &str = "SELECT count(*) FROM information_schema.triggers \
                               WHERE trigger_schema = database() AND action_statement LIKE '%;'";
    let mut app = App::new_unconfigured(Database::new(Engine::MySql)).with_setting("broker", "stdout:");
    app.sql.execute(&app.run_successfully(&["init", "--print"]).stdout);
    assert!(app.sql.query_integer(COUNT_QUERY) > 0);
    app.drain().assert_code("unrestorable_trigger");
    app.run_successfully(&["init"]);
    assert_eq!(app.sql.query_integer(COUNT_QUERY), 0);
    assert!(!app.drain().has_code("unrestorable_trigger"));
}
