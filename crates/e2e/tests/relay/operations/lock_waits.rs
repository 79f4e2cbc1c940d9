//! Diagnostics while a schema change waits behind an idle transaction, and every read queues behind it.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use outboxd_testkit::database::{Database, Engine, Session};
use outboxd_testkit::{generate_unique_name, wait_until};

use crate::harness::{App, suite};

suite!(
    postgres: Engine::Postgres,
    mysql: Engine::MySql,
    mariadb: Engine::MariaDb
    => [commands_and_console_report_blocking_session]
);

const MAX_RESPONSE_TIME: Duration = Duration::from_secs(3);

/// An `ALTER TABLE` that waits for an idle transaction.
struct BlockedMigration {
    idle_session: Session,
    idle_session_id: i64,
    thread: JoinHandle<()>,
}

fn create_app(engine: Engine) -> App {
    App::new_unconfigured(Database::new(engine)).with_setting("broker", "file:events.jsonl").initialize()
}

fn start_blocked_migration(app: &mut App) -> BlockedMigration {
    let mut idle_session = app.database.connect();
    let is_postgres = app.database.engine == Engine::Postgres;
    let idle_session_id =
        idle_session.query_integer(if is_postgres { "SELECT pg_backend_pid()" } else { "SELECT CONNECTION_ID()" });
    idle_session.execute("BEGIN");
    idle_session.query_integer("SELECT count(*) FROM outbox");
    let database = app.database.clone();
    let thread = std::thread::spawn(move || database.connect().execute("ALTER TABLE outbox ADD s3cret integer"));
    wait_until("the migration waits", || count_waiting_sessions(app) == 1);
    BlockedMigration { idle_session, idle_session_id, thread }
}

fn count_waiting_sessions(app: &mut App) -> i64 {
    app.sql.query_integer(match app.database.engine {
        Engine::Postgres => {
            "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"
        }
        _ => {
            "SELECT count(*) FROM information_schema.processlist WHERE state LIKE '%metadata lock' AND db = DATABASE()"
        }
    })
}

fn commands_and_console_report_blocking_session(engine: Engine) {
    let mut app = create_app(engine);
    let mut migration = start_blocked_migration(&mut app);
    let holder = format!("held by session {} (", migration.idle_session_id);

    for command in ["status", "doctor"] {
        // The test is repeated, because a loaded machine can delay one run.
        wait_until(&format!("{command} responds within {MAX_RESPONSE_TIME:?}"), || {
            let start = Instant::now();
            let mut process = app.spawn(&[command]);
            assert_eq!(process.wait(), 1);
            let output = process.read_log();
            assert!(output.contains(&holder) && output.contains("running ALTER TABLE)"), "{output}");
            assert!(!output.contains("s3cret"), "{output}");
            start.elapsed() < MAX_RESPONSE_TIME
        });
    }
    app.run(&["find", "key"]).assert_error(1, "lock_wait").assert_text(&holder);
    if engine == Engine::Postgres {
        wait_until("the commands have cancelled their queries", || count_waiting_sessions(&mut app) == 1);
    }

    let relay = app.spawn_http_process(&["run"]);
    relay.wait_for_response("api/overview", 200, &holder);
    relay.wait_for_response("api/held", 409, &holder);
    let findings = relay.get("api/doctor").parse_json();
    assert!(findings[0]["code"] == "lock_wait" && findings[0]["stops_delivery"] == true, "{findings}");
    app.sql.execute(findings[0]["remedy_parts"][1]["code"].as_str().unwrap());
    migration.thread.join().unwrap();
    assert!(migration.idle_session.try_execute("COMMIT").is_err());
    relay.wait_for_response("api/overview", 200, r#""status_error":null"#);
}

#[test]
fn mysql_lock_wait_is_reported_without_process_privilege() {
    let mut app = create_app(Engine::MySql);
    let user = generate_unique_name("relay");
    app.sql.execute(&format!("CREATE USER {user}; GRANT ALL ON {}.* TO {user}", app.database.name));
    let mut migration = start_blocked_migration(&mut app);
    app.run(&["status", "--database", &app.database.get_url().replace("root@", &format!("{user}@"))])
        .assert_error(1, "lock_holder_hidden")
        .assert_text("outbox are blocked")
        .assert_hint("PROCESS");
    migration.idle_session.execute("COMMIT");
    migration.thread.join().unwrap();
}
