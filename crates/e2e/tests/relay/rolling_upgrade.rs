//! The released binary and this one on the same format 1 database, under load. `scripts/test-upgrade` runs it.

use std::process::Command;

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::process::{Process, Signal};
use outboxd_testkit::servers::{Postgres, Webhook};
use outboxd_testkit::{generate_unique_name, wait_until};

use crate::harness::{App, CommandOutput, Writers, audit_records_and_contents};

#[test]
#[ignore = "scripts/test-upgrade runs it"]
fn postgres() {
    for settings in [[("capture", "poll")], [("capture", "cdc")], [("after_publish", "mark")]] {
        check_rolling_upgrade(Postgres::get_shared_logical().create_database(), &settings);
    }
}

#[test]
#[ignore = "scripts/test-upgrade runs it"]
fn mysql_and_mariadb() {
    for engine in [Engine::MySql, Engine::MariaDb] {
        for capture in ["poll", "cdc"] {
            check_rolling_upgrade(Database::new(engine), &[("capture", capture)]);
        }
    }
}

#[test]
#[ignore = "scripts/test-upgrade runs it"]
fn sqlite() {
    check_rolling_upgrade(Database::new(Engine::Sqlite), &[]);
}

fn build_released_command(app: &App, arguments: &[&str]) -> Command {
    let current_command = app.build_command(arguments);
    let mut command = Command::new(
        std::env::var_os("RELEASED_OUTBOXD").expect("RELEASED_OUTBOXD must be set, as scripts/test-upgrade does"),
    );
    command.args(arguments).envs(current_command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    // The released binary has no codes, so the test reads its text log.
    command.env_remove("OUTBOXD_LOG_FORMAT");
    command.stdout(std::process::Stdio::piped()).stderr(std::process::Stdio::piped());
    command
}

fn check_rolling_upgrade(database: Database, settings: &[(&str, &str)]) {
    let webhook = Webhook::start();
    let mut app = App::new_unconfigured(database)
        .with_broker(&webhook)
        .with_setting("lease", "2s")
        .with_setting("max_retry_delay", "500ms");
    for (setting, value) in settings {
        app = app.with_setting(setting, value);
    }
    let run_released = |arguments| CommandOutput::from_command(&mut build_released_command(&app, arguments));
    let spawn_released =
        || Process::spawn(&build_released_command(&app, &["run"]), &app.get_path(&generate_unique_name("log")));
    let wait_for_events = || webhook.wait_for_message_count(&app.topic, webhook.count_messages(&app.topic) + 100);
    run_released(&["init"]).assert_exit_code(0).assert_text("Created");
    let mut released = spawn_released();
    released.wait_for_log("took the lease");
    let writers = Writers::start_fault_tolerant(&app, &[app.database.port], 1);
    writers.corrupt_next_transaction();
    wait_until("an event is held", || app.get_status()["held"].as_u64() > Some(0));
    let mut current = app.spawn_standby();
    app.run(&["init", "--upgrade"]).assert_error(1, "outdated_relay");

    // The lease passes to the new relay, back to the released one, and to the new one again.
    wait_for_events();
    assert_eq!(released.signal_and_wait(Signal::TERM), 0);
    current.wait_for_code("lease_acquired");
    let mut released = spawn_released();
    released.wait_for_log("standing by");
    wait_for_events();
    current.signal_and_wait(Signal::KILL);
    released.wait_for_log("took the lease");
    let mut current = app.spawn_standby();
    wait_for_events();
    released.signal_and_wait(Signal::KILL);
    current.wait_for_code("lease_acquired");

    app.run_successfully(&["init", "--upgrade"]).assert_text("Upgraded");
    run_released(&["run"]).assert_exit_code(1).assert_text("Upgrade outboxd");
    wait_for_events();
    let committed = writers.finish();
    let repair_sql = "UPDATE outbox SET headers = substr(headers, 2) WHERE headers LIKE '[%'";
    app.wait_until_all_published(|| {
        // A failed repair is repeated at the next poll.
        let _ = app.database.connect().try_execute(repair_sql);
    });
    assert!(current.is_running(), "{}", current.read_log());
    audit_records_and_contents(&webhook.read_records(&app.topic), committed);
}
