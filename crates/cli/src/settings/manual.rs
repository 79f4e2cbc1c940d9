//! Checks the manual against the commands, flags and settings that the code has.

use std::collections::BTreeSet;
use std::path::Path;

use clap::Command;

use super::{catalog, keys};

#[test]
fn every_command_flag_and_setting_is_in_the_manual() {
    let manual = read_manual_pages().concat();
    let words: BTreeSet<&str> = manual.split(|c: char| !c.is_alphanumeric() && !"_-.".contains(c)).collect();
    let is_documented = |name: &str| words.contains(name) || words.contains(&*format!("{name}."));
    let commands = list_commands(crate::build_cli());
    let names = commands.iter().map(|command| command.get_name().to_owned());
    let command_flags = list_flags(&commands).into_iter().filter(|flag| keys::resolve_key(&flag[2..]).is_none());
    let missing: Vec<String> = names.chain(command_flags).filter(|name| !is_documented(name)).collect();
    assert_eq!(missing, [""; 0]);

    // A section's page may list its keys without the section's name.
    let is_listed =
        |key: &String| is_documented(key) || manual.contains(&format!("`{}`", key.rsplit('.').next().unwrap()));
    assert_eq!(catalog::list_keys().into_iter().filter(|key| !is_listed(key)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn every_flag_that_the_manual_gives_to_outboxd_exists() {
    let known_flags = list_flags(&list_commands(crate::build_cli()));
    let mut checked_count = 0;
    for page in read_manual_pages() {
        let invocations = page.split(['\n', '`']).filter(|code| code.starts_with("outboxd ") || code.starts_with("--"));
        for word in invocations.flat_map(|invocation| invocation.split([' ', '[', ']', '=', '|', ','])) {
            if word.starts_with("--") && word.trim_matches('-').len() > 1 {
                assert!(known_flags.contains(word) || ["--help", "--version"].contains(&word), "{word} is not a flag");
                checked_count += 1;
            }
        }
    }
    assert!(checked_count > 100);
}

#[test]
fn reference_matches_the_settings_and_their_defaults() {
    let reference = std::fs::read_to_string(get_repository_root().join("docs/configuration.md")).unwrap();
    let table = reference.split_once("| Key | Default | Meaning |\n|---|---|---|\n").unwrap().1;
    let mut listed_keys = BTreeSet::new();
    let mut documented_defaults = super::Settings::default();
    for cells in table.lines().take_while(|line| !line.is_empty()).map(|line| line.split('|').collect::<Vec<_>>()) {
        for key in cells[1].split(',').map(|key| key.trim().trim_matches('`')).filter(|key| !key.starts_with('[')) {
            assert_eq!(keys::resolve_key(key).as_deref(), Some(key));
            listed_keys.insert(key.to_owned());
            // Only a cell that is a single code span is a literal default.
            let code_span = cells[2].trim().strip_prefix('`').and_then(|rest| rest.strip_suffix('`'));
            let Some(default) = code_span.filter(|text| !text.contains('`')) else {
                continue;
            };
            if let Some((.., help)) = catalog::FLAGS.iter().find(|(flag, ..)| *flag == key) {
                assert!(help.contains(&format!("[default: {default}")), "--help has another default for {key}");
            }
            documented_defaults.set(key, default, "the manual".into(), super::Layer::File).unwrap();
        }
    }
    let unlisted_keys = catalog::list_keys().into_iter().filter(|key| !key.contains('.') && !listed_keys.contains(key));
    assert_eq!(unlisted_keys.collect::<Vec<_>>(), [""; 0]);

    let get_effective_values = |settings: &super::Settings| {
        let options = settings.build_run_options().unwrap();
        let limits = options.limits;
        (
            limits.lease_duration,
            limits.max_retry_delay,
            limits.max_attempts,
            options.drain_timeout,
            settings.get_log_settings().unwrap().0,
        )
    };
    assert_eq!(get_effective_values(&documented_defaults), get_effective_values(&super::Settings::default()));
}

#[test]
fn reference_has_every_tuning_key_with_its_default() {
    let reference = std::fs::read_to_string(get_repository_root().join("docs/configuration.md")).unwrap();
    let mut documented_defaults = super::Settings::default();
    for key in super::tuning::list_keys() {
        let (_, cells) = reference.split_once(&format!("| `{key}` | ")).unwrap_or_else(|| panic!("{key} has no row"));
        if let Some((default, _)) = cells.strip_prefix('`').and_then(|rest| rest.split_once('`')) {
            documented_defaults.set(key, default, "the manual".into(), super::Layer::File).unwrap();
        }
    }
    assert_eq!(documented_defaults.build_tuning().unwrap(), outboxd_relay::Tuning::default());
}

fn list_commands(command: Command) -> Vec<Command> {
    let subcommands = command.get_subcommands().cloned().flat_map(list_commands).collect();
    [vec![command], subcommands].concat()
}

fn list_flags(commands: &[Command]) -> BTreeSet<String> {
    let arguments = commands.iter().flat_map(Command::get_arguments);
    arguments.filter_map(|argument| Some(format!("--{}", argument.get_long()?))).collect()
}

fn read_manual_pages() -> Vec<String> {
    let docs = std::fs::read_dir(get_repository_root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    let readmes = ["README.md", "README.ko.md"].map(|name| get_repository_root().join(name));
    pages.chain(readmes).map(|path| std::fs::read_to_string(path).unwrap()).collect()
}

fn get_repository_root() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}
