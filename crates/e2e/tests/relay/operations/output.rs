//! Command output contains neither control characters from rows nor secrets.

use outboxd_testkit::database::{Database, Engine};
use serde_json::Value;

use crate::harness::{App, CommandOutput, get_fixture_path};

/// ESC, BEL, CR, DEL, the C1 control sequence introducer, and two bidirectional controls.
const CONTROL_CHARACTERS: &str = "\u{1b}\u{7}\r\u{7f}\u{9b}\u{202e}\u{2067}";

#[track_caller]
fn assert_escaped(output: &CommandOutput) {
    let text = format!("{}{}", output.stdout, output.stderr);
    assert!(!text.contains(|character| CONTROL_CHARACTERS.contains(character)), "{text:?}");
    assert!(text.contains("202e"), "the value is missing from {text}");
}

#[test]
fn commands_escape_control_characters_and_json_preserves_value() {
    let value = format!("주문\\{CONTROL_CHARACTERS}end");
    let mut app = App::new_unconfigured(Database::new(Engine::Sqlite))
        .with_setting("topic", "orders")
        .with_setting("broker", "file:events.jsonl")
        .with_setting("log_format", "text");
    app.sql.execute(&format!(
        "CREATE TABLE outbox (id integer PRIMARY KEY, aggregate_id text, type text, headers text, payload text, status text);
         INSERT INTO outbox VALUES
           (1, 'key', 'Paid', NULL, '1', 'SENT'),
           (2, 'key', 'Paid', NULL, '1', '{value}'),
           (3, '{value}', '{value}', NULL, '{value}', 'PENDING'),
           (4, '{value}', '{value}', 'not json', '{value}', 'PENDING')"
    ));
    assert_escaped(&app.run_successfully(&["init"]));
    let preview = app.run(&["run", "--dry-run"]);
    assert_escaped(&preview);
    let line = preview.parse_json_lines().remove(0);
    assert_eq!([&line["key"], &line["payload"]], [&value, &value]);

    assert_escaped(&app.run(&["run", "--drain", "--force"]).assert_exit_code(3));
    let json_log = app.run(&["run", "--drain", "--force", "--log-format", "json"]).assert_exit_code(3);
    assert_escaped(&json_log);
    assert!(json_log.stderr.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()));

    let commands: [&[&str]; 7] = [
        &["status"],
        &["doctor"],
        &["held", "list"],
        &["held", "show", "4"],
        &["find", "4"],
        &["status", "--table", &value],
        &[&value],
    ];
    for arguments in commands {
        assert_escaped(&app.run(arguments));
    }
    for (arguments, key) in [(["held", "list", "--json"], "key"), (["find", "4", "--json"], "payload")] {
        let output = app.run_successfully(&arguments);
        assert_escaped(&output);
        assert_eq!(output.parse_json()[0][key], value);
    }
}

#[test]
fn import_prints_no_token_or_webhook_url() {
    let app = App::new_unconfigured(Database::new(Engine::Sqlite));
    let connector = get_fixture_path("connector.json");
    let run_import = |arguments: &[&str]| {
        let output = app.run(&[&["import", "debezium", connector.to_str().unwrap()], arguments].concat());
        let text = output.stdout + &output.stderr;
        assert!(!text.contains("s3cret"), "{text}");
        text
    };
    for url in [
        "nats://s3cret@127.0.0.1:4222",
        "https://127.0.0.1/services/s3cret",
        "https://127.0.0.1?code=s3cret",
        "kafka://127.0.0.1?sasl.oauthbearer.config=s3cret",
    ] {
        assert!(run_import(&["--broker", url]).contains("set OUTBOXD_BROKER to the value of --broker"), "{url}");
    }
    assert!(run_import(&["https://127.0.0.1/services/s3cret"]).contains("(hidden)"));
    assert!(run_import(&["--broker", "nats://127.0.0.1:4222"]).contains(r#"broker = "nats://127.0.0.1:4222""#));
}
