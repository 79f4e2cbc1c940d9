//! The JSON Lines destinations, `file:` and `stdout:`.

use base64::Engine as _;
use outboxd_testkit::broker::Record;
use outboxd_testkit::database::{Database, Engine};
use serde_json::Value;

use crate::harness::{App, CommandOutput};

#[test]
fn truncated_record_is_replaced_and_other_text_is_kept() {
    for (initial_contents, expected_prefix) in [(r#"{"topic":"to"#, ""), ("{\"to", ""), ("notes", "notes\n")] {
        let mut app = create_app("file:events.jsonl");
        std::fs::write(app.get_path("events.jsonl"), initial_contents).unwrap();
        app.insert_events("k", [1]);
        app.drain();
        assert_eq!(parse_records(&app, read_events_file(&app).strip_prefix(expected_prefix).unwrap()).len(), 1);
    }
}

#[test]
fn events_that_cannot_be_written_stay_pending() {
    let mut app = create_app("file:/dev/full").with_setting("drain_timeout", "4s");
    app.insert_events("k", 1..=3);
    app.run(&["run", "--drain"]).assert_error(1, "drain_timeout").assert_text("No space left");
    app.run(&["run", "--drain", "--broker", "file:missing/events.jsonl"]).assert_error(1, "file_not_writable");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    CommandOutput::from_command(app.build_command(&["run", "--drain", "--broker", "stdout:"]).stdout(writer))
        .assert_error(1, "stdout_not_writable");
    app.wait_for_status(3, 0);
}

fn create_app(broker_url: &str) -> App {
    App::new_unconfigured(Database::new(Engine::Sqlite)).with_setting("broker", broker_url).initialize()
}

/// Returns the contents of `events.jsonl` in the application's directory.
pub fn read_events_file(app: &App) -> String {
    std::fs::read_to_string(app.get_path("events.jsonl")).unwrap()
}

/// Parses JSON Lines output, and checks that each record has the application's default topic.
pub fn parse_records(app: &App, lines: &str) -> Vec<Record> {
    let parse_record = |line| {
        let line: Value = serde_json::from_str(line).unwrap();
        assert_eq!(line["topic"], format!("outbox.event.{}", app.topic));
        let value = match line["payload_base64"].as_str() {
            Some(encoded) => Some(base64::prelude::BASE64_STANDARD.decode(encoded).unwrap()),
            None => line["payload"].as_str().map(Into::into),
        };
        let headers = serde_json::from_value(line["headers"].clone()).unwrap();
        Record { key: line["key"].as_str().map(Into::into), value, headers, ..Record::default() }
    };
    lines.lines().map(parse_record).collect()
}
