//! The commands that need no settings and no server. With these tests, Cargo also builds the binary for the other crates.

use std::path::Path;
use std::process::Command;

/// Runs outboxd in `working_directory`, asserts its exit code, and returns its standard output and standard error.
#[track_caller]
fn run_outboxd(working_directory: &Path, arguments: &[&str], expected_code: i32) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_outboxd"));
    let output = command.args(arguments).current_dir(working_directory).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(expected_code), "{text}");
    text
}

#[test]
fn demo_drops_duplicates_and_loses_no_event() {
    let directory = tempfile::tempdir().unwrap();
    let output = run_outboxd(directory.path(), &["demo"], 0);
    let expected_summary = "5 orders committed, 5 invoices written, 2 repeats dropped: 0 lost, 0 invented";
    assert!(output.contains("rolls back") && output.contains(expected_summary), "{output}");
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[test]
fn completions_and_man_pages_list_commands_and_flags() {
    let directory = tempfile::tempdir().unwrap();
    for shell in ["bash", "zsh", "Fish"] {
        let script = run_outboxd(directory.path(), &["completions", shell], 0);
        assert!(script.contains("older-than") && script.contains("database"), "{shell}");
    }
    run_outboxd(directory.path(), &["man", "man1"], 0);
    let read_man_page = |name: &str| std::fs::read_to_string(directory.path().join("man1").join(name)).unwrap();
    assert!(read_man_page("outboxd.1").contains("Exit status") && read_man_page("outboxd-run.1").contains("drain"));
    assert!(run_outboxd(directory.path(), &["man", "man1/outboxd.1"], 1).contains("a writable directory"));
}
