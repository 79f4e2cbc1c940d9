//! `outboxd find`: looks up events by id or key.

use std::time::Duration;

use outboxd_relay::Result;
use outboxd_relay::admin::{Admin, EventMatch, EventView};
use serde_json::json;

use crate::exit::ExitStatus;
use crate::settings::Settings;
use crate::terminal::{create_table, escape_single_line, format_nullable, print_json, print_line};

/// The arguments of `outboxd find`.
#[derive(clap::Args)]
pub struct Arguments {
    /// An event id, a row id, an aggregate id, or an aggregate type and an aggregate id separated by a space
    #[arg(value_name = "ID|KEY")]
    text: String,
    /// Print a JSON array that includes headers and payloads
    #[arg(long)]
    json: bool,
}

/// Prints the events that match `arguments`, as a table or as JSON.
pub async fn run(arguments: &Arguments, settings: &Settings) -> Result<ExitStatus> {
    let mut objects = Vec::new();
    let mut table = create_table(["ID", "ROW", "KEY", "TYPE", "OCCURRED AT", "STATE", "OUTCOME", "MATCHED BY"]);
    let on_match = |EventMatch { event, occurred_at, state, outcome, matched_by, held_seq }| {
        let mut object = json!(EventView::new(&event, occurred_at, arguments.json.then_some(usize::MAX)));
        object["state"] = json!(state);
        object["outcome"] = json!(outcome);
        object["matched_by"] = json!(matched_by);
        object["held_seq"] = json!(held_seq);
        let column_keys = ["id", "row", "aggregate_id", "type", "occurred_at", "state", "outcome", "matched_by"];
        table.add_row(column_keys.map(|name| match object[name].as_str() {
            None if name == "outcome" => "-".to_owned(),
            value => escape_single_line(format_nullable(value)),
        }));
        objects.push(object);
    };
    let is_complete =
        Admin::connect(&settings.build_config()?).await?.find_events(&arguments.text, Duration::MAX, on_match).await?;
    match (arguments.json, objects.is_empty()) {
        (true, _) => print_json(&objects)?,
        (false, true) => print_line("No event has that id or key. One that has been pruned is only in the archive.")?,
        (false, false) => print_line(table.trim_fmt())?,
    }
    if !is_complete {
        tracing::info!(
            code = "results_truncated",
            "these are the newest; `outboxd replay --key KEY --dry-run` starts from the oldest"
        );
    }
    Ok(ExitStatus::Success)
}
