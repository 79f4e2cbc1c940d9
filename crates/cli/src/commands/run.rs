//! `outboxd run`: relays events until a signal arrives or the outbox is drained.

use std::time::Instant;

use outboxd_core::Error;
use outboxd_relay::{Report, Result, RunOptions, admin};

use super::{install_shutdown_handler, print_preview, run_on_single_outbox};
use crate::exit::ExitStatus;
use crate::relay_spec::RelaySpec;
use crate::service;
use crate::settings::{Settings, require_distinct_outboxes};
use crate::terminal::format_count;

/// The arguments of `outboxd run`.
#[derive(clap::Args)]
pub struct Arguments {
    /// Exit once every event that was committed before the start is settled
    #[arg(long)]
    drain: bool,
    /// Print the next messages, without taking the lease or writing anything
    #[arg(long)]
    dry_run: bool,
    /// The maximum number of messages that --dry-run prints
    #[arg(long, default_value_t = 100, requires = "dry_run", value_name = "NUMBER")]
    limit: usize,
    /// Allow file: and stdout: to consume events that may have real consumers
    #[arg(long)]
    force: bool,
    /// Delete the stored CDC log position, and start as a first run does
    // It requires --drain, because in a service's command line it would skip events at each restart.
    #[arg(long, requires = "drain", conflicts_with = "dry_run")]
    start_over: bool,
}

/// Runs a relay for each of `outboxes`, and returns the most severe exit status.
pub async fn run(arguments: &Arguments, outboxes: &[Settings]) -> Result<ExitStatus> {
    if arguments.dry_run {
        return run_on_single_outbox(outboxes, async |outbox| dry_run(outbox, arguments.limit).await).await;
    }
    if arguments.start_over && outboxes.len() > 1 {
        return Err(Error::invalid_config("outbox", "--start-over is for one outbox", "Choose it with --outbox"));
    }
    require_distinct_outboxes(outboxes)?;
    let mut specs = Vec::new();
    for outbox in outboxes {
        match build_relay_spec(arguments, outbox, outboxes.len()) {
            Ok(spec) => specs.push(spec),
            Err(error) => return Ok(ExitStatus::from_result(Err(error), outbox)),
        }
    }
    let started_at = Instant::now();
    let reports = service::start(specs, outboxes[0].build_telemetry_config()?, install_shutdown_handler())
        .await?
        .wait_for_relays()
        .await;
    let to_exit_status = |(report, outbox): (Result<Report>, &Settings)| {
        let _span = service::create_outbox_span(outbox.section.as_deref()).entered();
        ExitStatus::from_result(report.map(|report| log_run_summary(report, arguments.drain, started_at)), outbox)
    };
    Ok(reports.into_iter().zip(outboxes).map(to_exit_status).max().unwrap_or(ExitStatus::Success))
}

fn build_relay_spec(arguments: &Arguments, settings: &Settings, outbox_count: usize) -> Result<RelaySpec> {
    let config = settings.build_config()?;
    let &Arguments { drain, force, start_over, .. } = arguments;
    let mut options = RunOptions {
        drain,
        force,
        start_over,
        retries_fatal_errors: outbox_count > 1 && !drain,
        section: settings.section.clone(),
        ..settings.build_run_options()?
    };
    options.limits.idle_poll_interval =
        settings.get_idle_poll_interval(outbox_count, options.limits.idle_poll_interval)?;
    Ok(RelaySpec {
        label: settings.get_label(&config),
        destination: settings.build_destination(&config)?,
        alert_config: settings.build_alert_config()?,
        config,
        options,
    })
}

fn log_run_summary(report: Report, is_drain: bool, started_at: Instant) -> ExitStatus {
    let published_count = report.published;
    let published =
        format!("published {} in {:.1} s", format_count(published_count, "event"), started_at.elapsed().as_secs_f32());
    match report.drained_with_held_keys {
        Some(0) => {
            tracing::info!(code = "drain_finished", published_count, held_key_count = 0, "drained: {published}");
            ExitStatus::Success
        }
        Some(held_key_count) => {
            tracing::warn!(
                code = "drain_finished",
                published_count,
                held_key_count,
                "drained, but with {} held: {published}. See `outboxd held list`",
                format_count(held_key_count, "key")
            );
            ExitStatus::EventsHeld
        }
        None if is_drain => {
            tracing::warn!(code = "drain_interrupted", published_count, "stopped before the drain ended: {published}");
            ExitStatus::Failure
        }
        None => {
            tracing::info!(code = "stopped", published_count, "stopped: {published}");
            ExitStatus::Success
        }
    }
}

async fn dry_run(settings: &Settings, limit: usize) -> Result<ExitStatus> {
    let config = &settings.build_config()?;
    let mut printed_count = 0_usize;
    let on_preview = |preview| {
        printed_count += 1;
        print_preview(preview, "held")
    };
    let destination = settings.build_optional_destination(config)?;
    let sink_factory = destination.as_ref().map(|destination| &*destination.sink_factory);
    admin::preview(config, sink_factory, settings.build_run_options()?.start, limit, on_preview).await?;
    let limit_note = if printed_count >= limit { "; --limit shows more" } else { "" };
    tracing::info!(
        code = "dry_run_finished",
        event_count = printed_count,
        "dry run: showed {}, and changed nothing{limit_note}",
        format_count(printed_count, "pending event")
    );
    Ok(ExitStatus::Success)
}
