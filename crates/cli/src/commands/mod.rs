//! The subcommands, and the helpers that they share.

pub mod demo;
pub mod doctor;
pub mod find;
pub mod held;
pub mod import;
pub mod init;
pub mod prune;
pub mod reference;
pub mod replay;
pub mod run;
pub mod status;

use outboxd_core::Error;
use outboxd_relay::Result;
use outboxd_relay::admin::Preview;
use outboxd_relay::brokers::write_line;
use tokio_util::sync::CancellationToken;

use crate::exit::ExitStatus;
use crate::settings::Settings;
use crate::terminal::{self, escape_single_line};

/// The maximum number of outboxes that a command queries concurrently.
const MAX_CONCURRENT_OUTBOXES: usize = 8;

/// Runs `command` on each of `outboxes` in turn, even after a failure, and returns the most severe status.
pub async fn run_on_each_outbox(
    outboxes: &[Settings],
    command: impl AsyncFn(&Settings) -> Result<ExitStatus>,
) -> Result<ExitStatus> {
    let mut exit_status = ExitStatus::Success;
    for outbox in outboxes {
        if let Some(name) = outbox.section.as_ref().filter(|_| outboxes.len() > 1) {
            // The header is an SQL comment, because the command's output may be SQL.
            terminal::print_line(format!("-- {name}"))?;
        }
        exit_status = exit_status.max(ExitStatus::from_result(command(outbox).await, outbox));
    }
    Ok(exit_status)
}

/// Runs `command` on the only outbox. Fails if `outboxes` has several.
pub async fn run_on_single_outbox(
    outboxes: &[Settings],
    command: impl AsyncFn(&Settings) -> Result<ExitStatus>,
) -> Result<ExitStatus> {
    if outboxes.len() > 1 {
        let names: Vec<&str> = outboxes.iter().filter_map(|outbox| outbox.section.as_deref()).collect();
        let hint = format!("Choose with --outbox: {}", outboxd_relay::Finding::format_truncated_list(&names));
        return Err(Error::invalid_config("outbox", "this command is for one outbox, and there are several", hint));
    }
    run_on_each_outbox(outboxes, command).await
}

/// Prints one event of a dry run. `failure_action` is `held` or `skipped`, for an event that cannot be published.
fn print_preview(preview: Preview, failure_action: &str) -> Result<()> {
    let mut line = Vec::new();
    match preview {
        Preview::Publish(message) => write_line(&message, &mut line),
        Preview::Hold { id, reason } => {
            tracing::warn!(
                code = "event_unpublishable",
                event_id = id,
                "event {} would be {failure_action}: {reason}",
                escape_single_line(&id)
            )
        }
    }
    terminal::write(&line)
}

/// Returns a token that the first SIGTERM or SIGINT cancels, for a graceful shutdown. A second signal exits at once.
fn install_shutdown_handler() -> CancellationToken {
    use tokio::signal::unix::{SignalKind, signal};
    let register_signal = |kind| signal(kind).expect("cannot register a handler for SIGTERM or SIGINT");
    let mut terminate = register_signal(SignalKind::terminate());
    let mut interrupt = register_signal(SignalKind::interrupt());
    let token = CancellationToken::new();
    let shutdown = token.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            if shutdown.is_cancelled() {
                tracing::warn!(code = "forced_shutdown", "stopping at once; the latest events may be repeated");
                std::process::exit(1);
            }
            tracing::info!(
                code = "stopping",
                "finishing what is in flight, for up to 15 s; a second signal stops at once"
            );
            shutdown.cancel();
        }
    });
    token
}
