//! `outboxd replay`: publishes settled events again.

use std::num::NonZeroU32;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use outboxd_core::Error;
use outboxd_relay::admin::{Replay, ReplayOptions, ReplayResult, Selection};
use outboxd_relay::brokers::Destination;
use outboxd_relay::{Config, Result, parse_timestamp};

use super::{install_shutdown_handler, print_preview};
use crate::exit::ExitStatus;
use crate::settings::Settings;
use crate::terminal::{format_count, show_progress};

/// The arguments of `outboxd replay`.
#[derive(clap::Args)]
pub struct Arguments {
    /// Replay events created at or after this time: 2027-01-31T09:00Z, '2027-01-31 09:00' in --time-zone, or an age
    /// such as 2h
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    since: Option<String>,
    /// Replay events created before this time
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    until: Option<String>,
    /// Replay events with this aggregate_id; can be repeated
    #[arg(long)]
    key: Vec<String>,
    /// Replay events of this type; can be repeated
    #[arg(long = "type", value_name = "TYPE")]
    types: Vec<String>,
    /// Skip the row with this primary key; can be repeated
    #[arg(long, value_name = "ROW")]
    skip: Vec<String>,
    /// Replay even if the table does not record the order of its rows
    #[arg(long)]
    any_order: bool,
    /// Give each event a new id, so that no broker or inbox drops it as a duplicate
    #[arg(long)]
    new_ids: bool,
    /// The maximum number of events per second [default: no limit]
    #[arg(long, value_name = "NUMBER")]
    rate: Option<NonZeroU32>,
    /// Count the events and print the first messages, without publishing
    #[arg(long)]
    dry_run: bool,
    /// The maximum number of messages that --dry-run prints
    #[arg(long, default_value_t = 100, requires = "dry_run", value_name = "NUMBER")]
    limit: usize,
}

/// Publishes the selected events again, or previews them with `--dry-run`.
pub async fn run(arguments: &Arguments, settings: &Settings) -> Result<ExitStatus> {
    let config = settings.build_config()?;
    let selection = build_selection(arguments, &config)?;
    let timeout = settings.build_run_options()?.drain_timeout;
    let destination = if arguments.dry_run {
        settings.build_optional_destination(&config)?
    } else {
        Some(settings.build_destination(&config)?)
    };
    let bounds = [("from", selection.since), ("before", selection.until)];
    let bounds: String =
        bounds.iter().filter_map(|(preposition, time)| Some(format!(" {preposition} {:.0}", (*time)?))).collect();
    let options = ReplayOptions {
        selection,
        generates_new_ids: arguments.new_ids,
        max_events_per_second: arguments.rate,
        timeout,
    };
    let replay = Replay::prepare(&config, destination.as_ref(), options).await?;
    tracing::info!(
        code = "replay_prepared",
        event_count = replay.get_event_count(),
        "found {}{bounds}; pending and held ones are left to the relay",
        format_count(replay.get_event_count(), "settled event")
    );
    if replay.get_event_count() == 0 {
        return Ok(ExitStatus::Success);
    }
    warn_about_duplicates(arguments.new_ids, destination.as_ref());
    match destination {
        Some(destination) if !arguments.dry_run => run_replay(replay, &destination).await,
        _ => {
            replay.preview(destination.as_ref(), arguments.limit, |preview| print_preview(preview, "skipped")).await?;
            tracing::info!(code = "dry_run_finished", "dry run: published nothing");
            Ok(ExitStatus::Success)
        }
    }
}

fn build_selection(arguments: &Arguments, config: &Config) -> Result<Selection> {
    let zone = config.time_zone.clone().unwrap_or(TimeZone::UTC);
    let now = Timestamp::now();
    let parse_time_flag = |flag, text: &Option<String>| {
        let hint = "Write 2027-01-31T09:00Z, or 2027-01-31 09:00, or an age such as 2h";
        let build_error = |text| Error::invalid_config(flag, format!("{text:?} is not a time"), hint);
        text.as_ref().map(|text| parse_timestamp(text, &zone, now).map_err(|_| build_error(text.clone()))).transpose()
    };
    let since = parse_time_flag("--since", &arguments.since)?;
    let until = parse_time_flag("--until", &arguments.until)?;
    if let Some((since, until)) = since.zip(until).filter(|(since, until)| since >= until) {
        let message = format!("--since {since:.0} is not before --until {until:.0}");
        return Err(Error::invalid_config(
            "--since",
            message,
            "Give the earlier time first; --until itself is left out",
        ));
    }
    Ok(Selection {
        since,
        until,
        keys: arguments.key.clone(),
        types: arguments.types.clone(),
        skipped_row_ids: arguments.skip.clone(),
        allows_any_order: arguments.any_order,
    })
}

fn warn_about_duplicates(new_ids: bool, destination: Option<&Destination>) {
    if new_ids {
        return tracing::warn!(
            code = "replay_generates_new_ids",
            "the ids are new, so every consumer handles these events again, even with an inbox"
        );
    }
    tracing::warn!(
        code = "replay_keeps_ids",
        "the ids are kept, so a consumer's inbox drops each event that it has handled, unless it has pruned that \
         claim, and then it handles the event again. --new-ids has every event handled again"
    );
    if let Some(deduplication) = destination.and_then(|destination| destination.sink_factory.describe_deduplication()) {
        tracing::warn!(
            code = "broker_deduplication",
            "{deduplication}, and still confirms it. --new-ids avoids that deduplication"
        );
    }
}

async fn run_replay(replay: Replay, destination: &Destination) -> Result<ExitStatus> {
    let progress = show_progress(replay.subscribe_stats());
    let shutdown = install_shutdown_handler();
    let event_count = replay.get_event_count();
    let (result, ()) = tokio::join!(replay.run(destination, &shutdown), progress);
    let ReplayResult { published_count, skipped_count, is_complete } = result?;
    let summary = format!("replayed {} to {}", format_count(published_count, "event"), destination.label);
    if !is_complete {
        tracing::warn!(
            code = "replay_interrupted",
            published_count,
            skipped_count,
            "stopped before the end: {summary}"
        );
        return Ok(ExitStatus::Failure);
    }
    tracing::info!(code = "replay_finished", published_count, skipped_count, "{summary}");
    if skipped_count > 0 {
        tracing::error!(
            code = "replay_events_skipped",
            skipped_count,
            "skipped {skipped_count}. Repair the cause, or leave the row out with --skip, and replay those keys with --key"
        );
    }
    let deleted_count = event_count.saturating_sub(published_count + skipped_count);
    if deleted_count > 0 {
        tracing::error!(
            code = "replay_rows_deleted",
            deleted_count,
            "{} could not be sent, since their rows were deleted meanwhile. Pause pruning for a replay",
            format_count(deleted_count, "event")
        );
    }
    Ok(if published_count == event_count { ExitStatus::Success } else { ExitStatus::Failure })
}
