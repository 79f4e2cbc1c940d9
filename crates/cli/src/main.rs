//! The `outboxd` binary: parses the command line, loads the settings and runs a command.

mod commands;
mod console;
mod exit;
mod help;
mod import;
mod relay_spec;
mod service;
mod settings;
mod telemetry;
mod terminal;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use exit::ExitStatus;
use outboxd_core::Error;
use outboxd_relay::Result;
use outboxd_relay::admin::diagnostics::abort_on_lock_wait;
use settings::Settings;
use tokio::runtime::Builder;

/// librdkafka allocates on one thread and frees on another, several times per message. That is cheap with mimalloc.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Publishes the events of a transactional outbox, at least once and in order for each key.
#[derive(Parser)]
#[command(version, arg_required_else_help = true, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a demonstration on SQLite, with no servers and no settings; with --listen, also serve a live console
    Demo,
    /// Create outboxd's own tables, and the outbox table if there is none
    Init(commands::init::Arguments),
    /// Publish events from the outbox to the broker
    Run(commands::run::Arguments),
    /// Show the backlog, the held events and the current leader
    Status(commands::status::Arguments),
    /// Check the settings, the database and the broker, and print a fix for each problem
    Doctor(commands::doctor::Arguments),
    /// List, show, retry, discard or restore held events
    #[command(subcommand)]
    Held(commands::held::Action),
    /// Find events by id or key, and show the state of each
    Find(commands::find::Arguments),
    /// Publish settled events again; a running relay is not interrupted
    Replay(commands::replay::Arguments),
    /// Delete old settled events from the outbox
    Prune(commands::prune::Arguments),
    /// Convert another relay's configuration into an outboxd.toml
    #[command(subcommand)]
    Import(commands::import::Source),
    /// Print a shell completion script
    Completions {
        /// The shell to generate the script for
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write the man pages to a directory
    Man {
        /// The output directory, which is created if it does not exist
        #[arg(value_name = "DIR")]
        output_directory: PathBuf,
    },
}

fn main() -> ExitCode {
    // A statically linked OpenSSL does not know the path of this system's trust store.
    #[cfg(feature = "vendored-openssl")]
    #[allow(unsafe_code)]
    // SAFETY: the call sets environment variables, and no other thread exists yet.
    unsafe {
        openssl_probe::try_init_openssl_env_vars();
    }
    let parsed = build_cli().try_get_matches();
    let (cli, matches) = match parsed.and_then(|matches| Ok((Cli::from_arg_matches(&matches)?, matches))) {
        Ok(parsed) => parsed,
        Err(error) if error.use_stderr() => {
            let is_misplaced_url = error.kind() == ErrorKind::UnknownArgument && error.to_string().contains("://");
            let tip = if is_misplaced_url { "A URL goes after --database or --broker." } else { "" };
            terminal::print_error(&exit::redact_secrets(format!("{error}{tip}")));
            return ExitStatus::UsageError.into();
        }
        Err(help) => help.exit(),
    };
    let mut settings = Settings::default();
    let result = match cli.command {
        Command::Demo => block_on(1, commands::demo::run(matches.get_one::<String>("listen"))),
        Command::Import(source) => commands::import::run(&source, &matches),
        Command::Completions { shell } => commands::reference::print_completions(shell, build_cli()),
        Command::Man { output_directory } => commands::reference::write_man_pages(&output_directory, build_cli()),
        command => {
            let log_settings = settings.load(&matches).and_then(|()| settings.get_log_settings());
            terminal::initialize_logging(
                log_settings.clone().unwrap_or_else(|_| settings.get_fallback_log_settings(&matches)),
            );
            log_settings.and_then(|_| run_command(&command, &settings))
        }
    };
    ExitStatus::from_result(result, &settings).into()
}

fn build_cli() -> clap::Command {
    help::add_settings_and_examples(Cli::command())
}

fn run_command(command: &Command, settings: &Settings) -> Result<ExitStatus> {
    let outboxes = settings.resolve_outboxes()?;
    match outboxes.iter().find_map(|outbox| Some((outbox.check().err()?, outbox))) {
        Some((error, outbox)) => Ok(ExitStatus::from_result(Err(error), outbox)),
        None => block_on(outboxes.len(), dispatch_command(command, &outboxes)),
    }
}

async fn dispatch_command(command: &Command, outboxes: &[Settings]) -> Result<ExitStatus> {
    use commands::{doctor, find, held, init, prune, replay, run, run_on_each_outbox, run_on_single_outbox, status};
    match command {
        Command::Demo | Command::Import(_) | Command::Completions { .. } | Command::Man { .. } => {
            unreachable!("main runs the commands that load no settings")
        }
        Command::Init(arguments) => {
            run_on_each_outbox(outboxes, async |outbox| init::run(arguments, outbox).await).await
        }
        Command::Run(arguments) => run::run(arguments, outboxes).await,
        Command::Status(arguments) => status::run(arguments, outboxes).await,
        Command::Doctor(arguments) => doctor::run(arguments, outboxes).await,
        Command::Held(action @ (held::Action::List { .. } | held::Action::Show { .. })) => {
            run_on_single_outbox(outboxes, async |outbox| {
                abort_on_lock_wait(&outbox.build_config()?, held::run(action, outbox)).await?
            })
            .await
        }
        Command::Held(action) => run_on_single_outbox(outboxes, async |outbox| held::run(action, outbox).await).await,
        Command::Find(arguments) => {
            run_on_single_outbox(outboxes, async |outbox| {
                abort_on_lock_wait(&outbox.build_config()?, find::run(arguments, outbox)).await?
            })
            .await
        }
        Command::Replay(arguments) => {
            run_on_single_outbox(outboxes, async |outbox| replay::run(arguments, outbox).await).await
        }
        Command::Prune(arguments) => {
            run_on_each_outbox(outboxes, async |outbox| prune::run(arguments, outbox).await).await
        }
    }
}

/// Runs `command` on a new Tokio runtime. The runtime is single-threaded for one outbox, because that is faster.
fn block_on(outbox_count: usize, command: impl Future<Output = Result<ExitStatus>>) -> Result<ExitStatus> {
    let mut builder = if outbox_count > 1 { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    let runtime = builder.enable_all().build().map_err(|error| Error::unavailable(format!("cannot start: {error}")))?;
    let result = runtime.block_on(command);
    // A blocked write or DNS lookup must not prevent the process from exiting.
    runtime.shutdown_background();
    result
}
