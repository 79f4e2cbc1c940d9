//! The checks that all commands share, at the start and while a relay runs.

use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::{MySql, Postgres, Webhook};
use outboxd_testkit::{generate_unique_name, wait_until};

use crate::harness::{App, suite};

suite!(
    postgres_cursor: App::with_webhook(Database::new(Engine::Postgres), &[]),
    postgres_flag: App::with_webhook(Database::new(Engine::Postgres), &[("after_publish", "mark")])
    => [row_security_is_refused_by_every_command, row_security_stops_running_relay]
);

suite!(
    postgres: Postgres::get_shared_logical().create_database(),
    mariadb: MySql::get_shared_mariadb().create_database()
    => [unset_capture_keeps_cdc, switch_to_polling_publishes_log_first]
);

/// Makes outboxd connect as a new role that has the documented grants. Returns the role's name.
fn connect_as_new_role(app: App) -> (App, String) {
    let role = generate_unique_name("relay");
    let mut app = app.with_setting("database_user", &role).with_setting("database_password", "secret");
    app.sql.execute(&format!(
        "CREATE ROLE {role} LOGIN PASSWORD 'secret'; GRANT SELECT, UPDATE, DELETE ON outbox TO {role}; \
         GRANT SELECT, INSERT, UPDATE, DELETE ON outboxd_state, outboxd_held TO {role}"
    ));
    (app, role)
}

fn row_security_is_refused_by_every_command((app, webhook): (App, Webhook)) {
    let (mut app, role) = connect_as_new_role(app);
    app.insert_events("k", 1..=2);
    app.sql.execute("ALTER TABLE outbox ENABLE ROW LEVEL SECURITY");
    let repair_sql = format!("ALTER ROLE {role} BYPASSRLS");
    let commands: [&[&str]; 4] =
        [&["init"], &["run", "--drain"], &["run", "--dry-run"], &["prune", "--older-than", "0s"]];
    for command in commands {
        app.run(command).assert_error(1, "row_level_security").assert_hint(&repair_sql);
    }
    let finding = app.assert_finding(&[], 1, "row_level_security");
    assert!(finding["remedy"].as_str().unwrap().contains(&repair_sql), "{finding}");

    app.sql.execute(&format!("CREATE POLICY everything ON outbox TO {role} USING (true)"));
    app.sql.execute("CREATE POLICY tenant ON outbox AS RESTRICTIVE USING (payload = '2')");
    app.run(&["run", "--drain"]).assert_error(1, "row_level_security");
    app.sql.execute("DROP POLICY tenant ON outbox; ALTER TABLE outboxd_held ENABLE ROW LEVEL SECURITY");
    app.run(&["run", "--drain"]).assert_error(1, "row_level_security").assert_text("rows of public.outboxd_held");
    app.sql.execute("CREATE POLICY only_reads ON outboxd_held FOR SELECT USING (true)");
    app.run(&["run", "--drain"]).assert_error(1, "row_level_security").assert_text("rows of public.outboxd_held");
    app.sql.execute("ALTER TABLE outboxd_held DISABLE ROW LEVEL SECURITY");
    app.drain();
    assert_eq!(app.read_payloads(&webhook), ["1", "2"]);
}

fn row_security_stops_running_relay((app, webhook): (App, Webhook)) {
    let (mut app, role) = connect_as_new_role(app);
    let mut relay = app.spawn_leader();
    app.sql.execute("ALTER TABLE outbox ENABLE ROW LEVEL SECURITY");
    app.insert_events("k", 1..=2);
    assert_eq!(relay.wait(), 1);
    relay.wait_for_code("row_level_security");
    relay.wait_for_log("BYPASSRLS");

    app.sql.execute(&format!("ALTER ROLE {role} BYPASSRLS"));
    app.drain();
    assert_eq!(app.read_payloads(&webhook), ["1", "2"]);
}

#[test]
fn mysql_grant_on_some_columns_is_refused() {
    let mut app = App::new_unconfigured(Database::new(Engine::MySql))
        .with_setting("broker", "stdout:")
        .with_setting("topic", "t");
    app.sql.execute(
        "CREATE TABLE outbox (id serial PRIMARY KEY, aggregate_id varchar(99), type varchar(99), secret text, payload text); \
         INSERT INTO outbox VALUES (1, 'k', 'T', 'withheld', '1')",
    );
    let mut app = app.with_setting("capture", "cdc").with_setting("start", "now").initialize();
    let user = generate_unique_name("relay");
    app.sql.execute(&format!(
        "CREATE USER {user}; GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {user}; \
         GRANT SELECT (id, aggregate_id, type, payload) ON outbox TO {user}; \
         GRANT ALL ON outboxd_state TO {user}; GRANT ALL ON outboxd_held TO {user}"
    ));
    let app = app.with_setting("database_user", &user);
    let commands: [&[&str]; 2] = [&["run", "--drain", "--force"], &["run", "--dry-run"]];
    for command in commands {
        app.run(command).assert_error(1, "missing_column_privilege");
    }
    app.assert_finding(&[], 1, "missing_column_privilege");
}

fn unset_capture_keeps_cdc(database: Database) {
    let (mut app, webhook) = App::with_webhook(database, &[]);
    app.run_successfully(&["run", "--drain", "--capture", "cdc"]);
    app.insert_and_delete("k", 1..=2);
    app.drain();
    assert_eq!(app.read_payloads(&webhook), ["1", "2"]);
    assert_eq!(app.get_status()["capture"], "cdc");
}

fn switch_to_polling_publishes_log_first(database: Database) {
    let (mut app, webhook) = App::with_webhook(database, &[]);
    app.run_successfully(&["run", "--drain", "--capture", "cdc"]);
    app.insert_and_delete("k", 1..=2);
    app.insert_events("k", [3]);
    app.run_successfully(&["run", "--drain", "--capture", "poll"]);
    assert_eq!(app.read_payloads(&webhook), ["1", "2", "3"]);
    let status = app.get_status();
    assert!(status["capture"] == "poll" && status["log"].is_null(), "{status}");
}

#[test]
fn idle_sqlite_relay_renews_lease_without_database_write() {
    let (mut app, webhook) = App::with_webhook(Database::new(Engine::Sqlite), &[("lease", "2s")]);
    let mut leader = app.spawn_leader();
    let standby = app.spawn_standby();
    let read_expiry = |app: &mut App| app.sql.query_integer("SELECT lease_until FROM outboxd_state");
    wait_until("the lease in the database has expired", || {
        read_expiry(&mut app) < jiff::Timestamp::now().as_microsecond()
    });
    // `data_version` changes whenever another connection commits.
    let data_version = app.sql.query_integer("PRAGMA data_version");
    assert!(app.get_status()["leader"].as_str().is_some_and(|name| name.ends_with(&format!("pid {}", leader.pid()))));
    assert_eq!(app.sql.query_integer("PRAGMA data_version"), data_version);
    assert!(standby.list_records("lease_acquired").is_empty());

    leader.signal_and_wait(Signal::KILL);
    standby.wait_for_code("lease_acquired");
    app.insert_events("k", [1]);
    app.wait_for_status(0, 0);
    assert_eq!(app.read_payloads(&webhook), ["1"]);
}
