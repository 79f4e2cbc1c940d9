//! `outboxd held`: lists, shows, retries, discards and restores held events.

use outboxd_core::Error;
use outboxd_relay::Result;
use outboxd_relay::admin::{Admin, HeldDetail, HeldSelector, RequestResult};

use crate::exit::ExitStatus;
use crate::settings::Settings;
use crate::terminal::{create_table, escape_single_line, format_count, format_nullable, print_json, print_line};

const DEFAULT_LIST_LIMIT: usize = 100;

/// The subcommands of `outboxd held`.
#[derive(clap::Subcommand)]
pub enum Action {
    /// List held events, oldest first
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
        /// The maximum number of events to list [default: 100, or all with --json]
        #[arg(long, value_name = "NUMBER")]
        limit: Option<usize>,
    },
    /// Show a held event, the reason that it is held, and the SQL statement to change it
    Show {
        /// The event id or the row id
        id: String,
        /// The SEQ from `held list`, which selects one of several held events with the same id
        #[arg(long, value_name = "NUMBER")]
        seq: Option<i64>,
    },
    /// Retry a held event now, without waiting for its backoff
    Retry {
        /// The event id or the row id
        #[arg(required_unless_present = "all")]
        id: Option<String>,
        /// The SEQ from `held list`, which selects one of several held events with the same id
        #[arg(long, value_name = "NUMBER", conflicts_with = "all")]
        seq: Option<i64>,
        /// Retry every held key
        #[arg(long, conflicts_with = "id")]
        all: bool,
    },
    /// Delete a held event permanently, so that the later events of its key are published
    Discard {
        /// The event id or the row id
        id: String,
        /// The SEQ from `held list`, which selects one of several held events with the same id
        #[arg(long, value_name = "NUMBER")]
        seq: Option<i64>,
    },
    /// Move every held event back to the outbox as a pending row, before you switch to your own poller
    Restore,
}

/// Runs `action` on the outbox that `settings` describes.
pub async fn run(action: &Action, settings: &Settings) -> Result<ExitStatus> {
    let mut admin = Admin::connect(&settings.build_config()?).await?;
    match action {
        Action::List { json: true, limit } => print_json(&admin.list_held_events(limit.unwrap_or(usize::MAX)).await?),
        Action::List { json: false, limit } => print_held_events(&mut admin, limit.unwrap_or(DEFAULT_LIST_LIMIT)).await,
        Action::Show { id, seq } => print_held_event(admin.get_held_event(build_selector(id, *seq)).await?),
        Action::Retry { id: Some(id), seq, .. } => {
            print_line(admin.retry_event(build_selector(id, *seq)).await?.describe_retry())
        }
        Action::Retry { id: None, .. } => print_line(admin.retry_all().await?.describe_retry()),
        Action::Discard { id, seq } => report_discard(admin.discard_event(build_selector(id, *seq)).await?),
        Action::Restore => {
            print_line(format!("Restored {} to the outbox.", format_count(admin.restore_held_events().await?, "event")))
        }
    }
    .map(|()| ExitStatus::Success)
}

fn build_selector(id: &str, seq: Option<i64>) -> HeldSelector<'_> {
    HeldSelector { id: id.trim(), seq }
}

/// Fails if the event was already published, so that a script does not treat it as discarded.
fn report_discard(result: RequestResult) -> Result<()> {
    if result == RequestResult::AlreadyPublished {
        return Err(Error::needs_operator(
            "already_published",
            result.describe_discard(),
            "Undo its effect in the consumers, if it has one",
        ));
    }
    print_line(result.describe_discard())
}

async fn print_held_events(admin: &mut Admin, limit: usize) -> Result<()> {
    let events = admin.list_held_events(limit.saturating_add(1)).await?;
    if events.is_empty() {
        return print_line("Nothing is held.");
    }
    let mut table = create_table(["ID", "SEQ", "KEY", "TYPE", "HELD SINCE", "ATTEMPTS", "REASON"]);
    for event in events.iter().take(limit) {
        let key = format_nullable(event.key.as_deref());
        let event_type = format_nullable(event.event_type.as_deref());
        let attempts = event.attempt_count.to_string();
        let seq = event.seq.to_string();
        table.add_row(
            [&event.id, &seq, key, event_type, &event.held_at, &attempts, &event.reason].map(escape_single_line),
        );
    }
    print_line(table.trim_fmt())?;
    if events.len() > limit { print_line("There are more; --limit shows them.") } else { Ok(()) }
}

fn print_held_event(HeldDetail { summary, event, occurred_at, repair_statement }: HeldDetail) -> Result<()> {
    const MAX_PAYLOAD_PREVIEW_BYTES: usize = 2000;
    let absent_payload = match event.omitted_bytes {
        0 => "NULL".to_owned(),
        omitted_bytes => format!("({omitted_bytes} bytes, not read because of max_event_size)"),
    };
    let payload = event.payload.as_deref().map_or(absent_payload, |bytes| {
        let preview = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_PAYLOAD_PREVIEW_BYTES)]);
        format!(
            "({}) {preview}{}",
            format_count(bytes.len(), "byte"),
            if bytes.len() > MAX_PAYLOAD_PREVIEW_BYTES { "..." } else { "" }
        )
    });
    let lines = [
        ("id", summary.id.as_str()),
        ("seq", &summary.seq.to_string()),
        ("row", &summary.row_id),
        ("reason", &summary.reason),
        ("attempts", &summary.attempt_count.to_string()),
        ("held since", &summary.held_at),
        ("aggregate_type", format_nullable(event.aggregate_type.as_deref())),
        ("aggregate_id", format_nullable(event.aggregate_id.as_deref())),
        ("type", format_nullable(event.event_type.as_deref())),
        ("occurred_at", &occurred_at.map_or("NULL".into(), |time| time.to_string())),
        ("headers", format_nullable(event.headers.as_deref())),
        ("payload", &payload),
        ("to change it", &repair_statement),
    ];
    for (label, text) in lines {
        print_line(format!("{label:<15} {}", escape_single_line(text)))?;
    }
    Ok(())
}
