//! Flags, variables and the config file.

use outboxd_testkit::database::{Database, Engine};

use crate::harness::{App, CommandOutput, build_outboxd_command};

#[test]
fn flag_overrides_variable_which_overrides_file() {
    let app = create_app_with_one_event();
    std::fs::write(app.get_path("outboxd.toml"), "topic = 'file'").unwrap();
    assert_eq!(get_preview_topic(&app, &[]), "file");
    let app = app.with_setting("topic", "variable");
    assert_eq!(get_preview_topic(&app, &[]), "variable");
    assert_eq!(get_preview_topic(&app, &["--topic", "flag"]), "flag");
}

#[test]
fn config_file_tolerates_bom_crlf_case_and_whitespace() {
    let app = create_app_with_one_event();
    let config_text = "\u{feff}# 주문\r\n  Topic = \" shop.{ Type } \"\r\nafter-publish = 'MARK'\r\nlease = '10 S'\r\n\r\n[Kafka]\r\nlinger.ms = 5";
    std::fs::write(app.get_path("other.toml"), config_text).unwrap();
    assert_eq!(get_preview_topic(&app, &["--config", "other.toml"]), "shop.Changed");
}

#[test]
fn config_file_error_has_line_number_and_hint() {
    let cases = [
        ("tabel = 'x'", "Did you mean table?"),
        ("after_publish = 'remove'", "Use keep or mark or delete"),
        ("lease = 6", "with a unit"),
        ("topic = '{kind}'", "{kind} is not a field"),
        ("topic = ''", "topic is empty"),
        ("table = ['a']", "cannot be a list"),
        ("columns.topic = 't'", "above the first [section]"),
        ("kafka.table = 't'", "above the first [section]"),
        ("kafka.bootstrap.servers = 'other:9092'", "the broker's URL"),
        ("password = 's3cret'", "Did you mean database_password?"),
        ("username = 'app'", "Did you mean database_user?"),
        ("kafka.acks = 'most'", "librdkafka"),
        ("database_password = s3cret", "not valid TOML"),
        ("database_password = \"s3cret", "not valid TOML"),
        ("Broker = 'stdout:'", "set twice"),
    ];
    for (line, expected_text) in cases {
        let output = run_with_config_file(
            &format!("database = 'sqlite:app.db'\nbroker = 'kafka://127.0.0.1:1'\n{line}\n"),
            &["run"],
        );
        let output = output.assert_exit_code(2).assert_text("outboxd.toml:3").assert_text(expected_text);
        assert!(!output.stderr.contains("s3cret"), "{}", output.stderr);
    }
}

#[test]
fn usage_error_exits_with_2_and_prints_no_password() {
    let cases: [(&[&str], &str); 12] = [
        (&["status", "--database", "jdbc:postgresql://127.0.0.1/shop?user=app;password=s3cret"], "separated by &"),
        (&["status", "--database", "r2dbc:pool:mysql://127.0.0.1/shop?user=app?password=s3cret"], "separated by &"),
        (&["status", "--database", "jdbc:p6spy:mysql://${DB_HOST}/shop?password=s3cret"], "placeholder"),
        (&["status"], "OUTBOXD_DATABASE"),
        (&["status", "postgres://app:s3cret@127.0.0.1/shop"], "goes after --database"),
        (&["status", "--database", "oracle://app:s3cret@127.0.0.1/shop"], "not a supported database"),
        (&["status", "--database", "postgres://app:s3cret/x@127.0.0.1/shop"], "%2F"),
        (&["status", "--database", "postgres://app:s3cret@127.0.0.1/shop?sslmode=verify-full"], "sslrootcert"),
        (&["status", "--database", "mysql://127.0.0.1?password=s3cret"], "names no database"),
        (&["run", "--database", "sqlite:a.db", "--broker", "kafka://app:s3cret@127.0.0.1"], "kafka.sasl.mechanism"),
        (&["run", "--database", "sqlite:a.db", "--broker", "127.0.0.1:9092"], "kafka://host:9092"),
        (&["status", "--config", "absent.toml"], "cannot read absent.toml"),
    ];
    for (arguments, expected_text) in cases {
        let output = run_with_config_file("", arguments).assert_exit_code(2).assert_text(expected_text);
        assert!(!output.stderr.contains("s3cret"), "{}", output.stderr);
    }
}

#[test]
fn mistyped_variable_is_refused_and_unrelated_one_is_ignored() {
    let app = create_app_with_one_event().with_setting("service_host", "10.0.0.1").with_setting("home", "/");
    app.run_successfully(&["status"]);
    app.with_setting("topc", "x").run(&["status"]).assert_exit_code(2).assert_hint("Did you mean topic?");
}

#[test]
fn dry_run_reports_invalid_topic() {
    let app = create_app_with_one_event()
        .with_setting("broker", "kafka://127.0.0.1:1")
        .with_setting("topic", "{aggregate_id}");
    app.database.connect().execute(&app.build_insert_sql("bad name", [1]));
    let output = app
        .run_successfully(&["run", "--dry-run"])
        .assert_code("event_unpublishable")
        .assert_text("would be held: \"bad name\" is not a legal");
    assert_eq!(output.parse_json_lines().len(), 1);
}

#[test]
fn invalid_broker_setting_is_reported_before_connecting() {
    let cases = [
        ("amqp://app:s3cret@127.0.0.1?exchnage=x", "", "parameter exchnage is not known"),
        ("amqp://127.0.0.1", "rabbitmq.exchange = '{kind}'", "{kind} is not a field"),
        ("amqp://127.0.0.1", "broker_ca = 'outboxd.toml'", "amqps://"),
        ("amqps://127.0.0.1", "broker_ca = 'outboxd.toml'", "no certificate in PEM form"),
        ("amqp://127.0.0.1", "rabbitmq.password = 's3cret'", "Did you mean broker_password?"),
        ("nats://127.0.0.1", "topic = 'orders.*'", "not a legal NATS subject"),
        ("nats://127.0.0.1", "routes.type.Paid = '$JS.API.{type}'", "belongs to the server"),
        ("nats://127.0.0.1", "nats.credentials = 's3cret'", ".creds"),
        ("redis://127.0.0.1/orders", "", "not a database's number"),
        ("redis://127.0.0.1?wait=all", "", "redis.wait is not valid"),
        ("redis://127.0.0.1", "redis.maxlen = 0", "from 1"),
        ("https://{topic}.localhost/s3cret", "", "no event can choose it"),
        ("http://127.0.0.1/{type}", "", "the only placeholder"),
        ("http://app:1234/s3cret@127.0.0.1/", "", "%2F"),
        ("http://127.0.0.1", "http.secret = 'whsec_s3cret!'", "not base64"),
        ("http://127.0.0.1", "http.headers.host = 'other'", "sets host itself"),
        ("http://127.0.0.1", "http.secret_file = 'absent'", "cannot read absent"),
        ("kafka://127.0.0.1?security.protocol=plaintext", "kafka.ssl.ca.location = 'ca.pem'", "would ignore"),
        ("stdout:", "[routes.type]\ncapture = 'cdc'", "above the first [section]"),
        ("stdout:", "source = 'my shop'", "not a URI"),
    ];
    for (broker, line, expected_text) in cases {
        let output =
            run_with_config_file(&format!("database = 'sqlite:app.db'\nbroker = '{broker}'\n{line}\n"), &["run"])
                .assert_exit_code(2)
                .assert_text(expected_text);
        assert!(!output.stderr.contains("s3cret"), "{}", output.stderr);
    }
}

#[test]
fn secret_file_tolerates_bom_and_trailing_newline() {
    let app = create_app_with_one_event();
    let directory = tempfile::tempdir().unwrap();
    let build_status_command = || {
        let mut command = build_outboxd_command(directory.path(), &["status"]);
        command.env("OUTBOXD_DATABASE_FILE", "url");
        command
    };
    for (prefix, suffix) in [("", ""), ("", "\n"), ("\u{feff}", "\r\n")] {
        std::fs::write(directory.path().join("url"), format!("{prefix}{}{suffix}", app.database.get_url())).unwrap();
        CommandOutput::from_command(&mut build_status_command()).assert_exit_code(0).assert_text("1 event");
    }
    CommandOutput::from_command(build_status_command().env("OUTBOXD_DATABASE", "sqlite:other.db"))
        .assert_exit_code(2)
        .assert_text("set twice");
}

fn create_app_with_one_event() -> App {
    let mut app = App::new_unconfigured(Database::new(Engine::Sqlite)).initialize();
    app.insert_events("k", [1]);
    app
}

fn get_preview_topic(app: &App, arguments: &[&str]) -> serde_json::Value {
    app.run_successfully(&[&["run", "--dry-run"], arguments].concat()).parse_json_lines()[0]["topic"].clone()
}

/// Runs outboxd with text logs, so that its errors have the wording that a user reads.
fn run_with_config_file(config_text: &str, arguments: &[&str]) -> CommandOutput {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("outboxd.toml"), config_text).unwrap();
    CommandOutput::from_command(&mut build_outboxd_command(directory.path(), arguments))
}
