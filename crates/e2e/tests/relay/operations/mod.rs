//! The commands, the console and the telemetry with which an operator maintains an outbox.

mod alerts;
mod console;
mod doctor;
mod lock_waits;
mod multiple_outboxes;
mod output;
mod pruning;
mod replay;
mod status;
mod suite;
mod telemetry;
mod unknown_status;

use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::host::capture_stdout;
use outboxd_testkit::servers::Kafka;
use serde_json::Value;

use crate::harness::App;

const OLD_TIMESTAMP: &str = "2020-01-01 00:00:00";

fn count_rows(app: &mut App) -> i64 {
    app.sql.query_integer("SELECT count(*) FROM outbox")
}

/// Commits `event_count` events at [`OLD_TIMESTAMP`], on 1,000 keys, to a table that `init` has created.
fn insert_old_events(app: &mut App, event_count: usize, is_published: bool) {
    let flag_columns = if is_published { ", published, published_at" } else { "" };
    let flag_values = if is_published { format!(", TRUE, '{OLD_TIMESTAMP}'") } else { String::new() };
    let topic = &app.topic;
    let numbers = match app.database.engine {
        Engine::Postgres => format!("generate_series(0, {event_count} - 1) AS numbers (n)"),
        _ => format!(
            "(WITH RECURSIVE few (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM few WHERE n < 999) \
             SELECT a.n * 1000 + b.n AS n FROM few AS a, few AS b WHERE a.n * 1000 < {event_count}) AS numbers"
        ),
    };
    app.insert_in_bulk(&format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, type, occurred_at{flag_columns}) \
         SELECT '{topic}', n % 1000, 'Changed', '{OLD_TIMESTAMP}'{flag_values} FROM {numbers}"
    ));
}

/// Creates an application whose outbox is an existing table, which `statements` create.
fn create_app_with_table(engine: Engine, statements: &str) -> App {
    let mut app = App::new_unconfigured(Database::new(engine)).with_broker(Kafka::get_shared());
    app.sql.execute(statements);
    let topic = app.topic.clone();
    app.with_setting("topic", &topic).initialize()
}

/// Returns the archived events. Uses `gzip`, so that the check is independent of the code that wrote the files.
fn read_archive(app: &App) -> Vec<Value> {
    let files = std::fs::read_dir(app.get_path("archive")).unwrap().map(|entry| entry.unwrap().path());
    let text = capture_stdout(std::process::Command::new("gzip").arg("-dc").args(files));
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
