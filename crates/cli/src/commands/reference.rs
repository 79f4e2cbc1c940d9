//! `outboxd completions` and `outboxd man`, which are generated from the definition of the command line.

use std::path::Path;

use clap::Command;
use clap_complete::Shell;
use outboxd_core::Error;
use outboxd_relay::Result;

use crate::exit::ExitStatus;
use crate::terminal;

/// Prints the completion script of `command` for `shell`.
pub fn print_completions(shell: Shell, mut command: Command) -> Result<ExitStatus> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, env!("CARGO_PKG_NAME"), &mut script);
    terminal::write(&script).map(|()| ExitStatus::Success)
}

/// Writes a man page for `command` and for each subcommand to `output_directory`.
pub fn write_man_pages(output_directory: &Path, command: Command) -> Result<ExitStatus> {
    std::fs::create_dir_all(output_directory)
        .and_then(|()| clap_mangen::generate_to(command.propagate_version(true), output_directory))
        .map_err(|error| {
            Error::needs_operator(
                "output_write_failed",
                format!("cannot write in {}: {error}", output_directory.display()),
                "Name a writable directory",
            )
        })?;
    Ok(ExitStatus::Success)
}
