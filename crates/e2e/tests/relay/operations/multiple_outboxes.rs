//! Several outboxes in one process.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::host::find_free_port;
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::{Kafka, Redis};

use crate::harness::{App, CommandOutput, HttpProcess, audit_records, build_outboxd_command};

/// Builds a command without the settings of `app`, so that it uses only the config file and logs text.
fn build_command(app: &App, arguments: &[&str]) -> std::process::Command {
    build_outboxd_command(&app.get_path(""), arguments)
}

fn run_command(app: &App, arguments: &[&str]) -> CommandOutput {
    CommandOutput::from_command(&mut build_command(app, arguments))
}

#[test]
fn failing_outbox_is_isolated_and_recovers_automatically() {
    let mut orders = App::new(Engine::Postgres);
    let mut mail = App::from_broker(Redis::get_shared());
    let mut late = App::new_unconfigured(Database::new(Engine::MySql)).with_broker(Kafka::get_shared());
    let config_text = format!(
        "broker = '{}'\ntopic = '{{aggregate_type}}'\n\
         [outboxes.orders]\ndatabase = '{}'\n\
         [outboxes.e-mail]\ndatabase = '{}'\n\
         [outboxes.late]\ndatabase = '{}'\n\
         [outboxes.down]\ndatabase = 'postgres://u@127.0.0.1:{}/d'",
        Kafka::get_shared().get_url(),
        orders.database.get_url(),
        mail.database.get_url(),
        late.database.get_url(),
        find_free_port()
    );
    std::fs::write(orders.get_path("outboxd.toml"), config_text).unwrap();
    let mut command = build_command(&orders, &["run", "--listen", "0", "--log-format", "json"]);
    command.env("OUTBOXD_TUNING_FATAL_ERROR_RETRY_DELAY", "1s");
    let mut relays = HttpProcess::start(
        command.env("OUTBOXD_OUTBOXES_E_MAIL_BROKER", Redis::get_shared().get_url()),
        &orders.get_path("log"),
    );
    assert_eq!(relays.process.wait_for_code("table_not_found")["span"]["section"], "late");
    orders.insert_events("k", 1..=3);
    mail.insert_events("k", 1..=2);
    relays.wait_for_metric("published_events_total", 5.0);
    assert_eq!(orders.audit_delivery([("k", 3)]), 0);
    assert_eq!(audit_records(&Redis::get_shared().read_records(&mail.topic), [("k", 2)]), 0);
    relays.wait_for_response("readyz", 503, "late: ");
    assert_eq!(["healthz", "readyz?outbox=orders", "api/held"].map(|path| relays.get(path).status), [200, 200, 404]);

    run_command(&orders, &["init", "--outbox", "late"]).assert_exit_code(0);
    late.insert_events("k", [1]);
    late.wait_for_records(1);
    let statuses = run_command(&orders, &["status", "--json"]).assert_exit_code(1).parse_json();
    assert!(
        statuses[0]["section"] == "down" && statuses[0]["error"].is_string() && statuses[3]["pending"] == 0,
        "{statuses}"
    );
    run_command(&orders, &["status"]).assert_exit_code(1).assert_text("PENDING");
    run_command(&orders, &["doctor"]).assert_exit_code(1).assert_text("error: down: cannot use");
    run_command(&orders, &["held", "list", "--log-format", "json"])
        .assert_invalid_setting("outbox")
        .assert_hint("--outbox");
    run_command(&orders, &["prune", "--older-than", "0s"]).assert_exit_code(1).assert_text("-- orders\nDeleted 3");
    assert_eq!(relays.process.signal_and_wait(Signal::TERM), 0);
    orders.insert_events("k", [4]);
    let mut drain = build_command(&orders, &["run", "--drain", "--drain-timeout", "3s"]);
    CommandOutput::from_command(drain.env("OUTBOXD_OUTBOXES_E_MAIL_BROKER", Redis::get_shared().get_url()))
        .assert_exit_code(1)
        .assert_text("outbox{section=down}: waiting for the database")
        .assert_text("error: down: the drain gave up");
    assert_eq!(orders.audit_delivery([("k", 4)]), 0);
}

#[test]
fn ambiguous_outbox_sections_are_rejected() {
    let app = App::new_unconfigured(Database::new(Engine::Sqlite));
    let two_sections = "broker = 'stdout:'\n[outboxes.a]\ndatabase = 'sqlite:a.db'\n[outboxes.b]\n";
    let cases: [(String, &[&str], &str); 8] = [
        (format!("name = 'shop'\n{two_sections}database = 'sqlite:b.db'"), &[], "section b has the name of a"),
        (format!("{two_sections}database = 'sqlite:a.db'"), &[], "the database and the table of a"),
        (
            format!("{two_sections}database = 'sqlite:b.db'"),
            &["--database", "sqlite:c.db"],
            "would replace the database",
        ),
        (format!("{two_sections}database = 'sqlite:b.db'"), &["--outbox", "c"], "Use one of a, b"),
        (format!("{two_sections}table = 'b'"), &[], "database, under [outboxes.b]"),
        (format!("{two_sections}listen = 9464"), &[], "is for all outboxes"),
        (format!("{two_sections}tabel = 'b'"), &[], "outboxd.toml:5"),
        ("[[outboxes]]\ntable = 'a'".into(), &[], "[outboxes.NAME]"),
    ];
    for (config_text, arguments, expected_error) in cases {
        std::fs::write(app.get_path("outboxd.toml"), config_text).unwrap();
        run_command(&app, &[&["run"], arguments].concat()).assert_exit_code(2).assert_text(expected_error);
    }
}

#[test]
fn two_names_for_one_table_fail_readiness() {
    let app = App::new(Engine::Postgres);
    let database = app.database.get_url();
    let broker = Kafka::get_shared().get_url();
    let config_text = format!(
        "database = '{database}'\nbroker = '{broker}'\n[outboxes.a]\ntable = 'outbox'\n[outboxes.b]\ntable = 'public.outbox'"
    );
    std::fs::write(app.get_path("outboxd.toml"), config_text).unwrap();
    let relays = HttpProcess::start(
        &build_command(&app, &["run", "--listen", "0", "--log-format", "json"]),
        &app.get_path("log"),
    );
    relays.wait_for_response("readyz", 503, "too, which gets all its events");
}
