//! Runs the commands in the README and the quick start, and checks the manual's links and the Korean README.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::host::{capture_stdout, find_free_port, find_outboxd_binary};
use outboxd_testkit::process::{Process, Signal};
use outboxd_testkit::servers::{Kafka, Postgres};

use crate::harness::{App, CommandOutput, get_fixture_path};

#[test]
fn readme_and_quick_start_commands_publish_documented_messages() {
    let kafka = Kafka::get_shared();
    // No other test may use this topic on the shared broker.
    let topic = "outbox.event.Order";
    let read_messages = || {
        let mut lines: Vec<_> = kafka
            .read_records(topic)
            .iter()
            .map(|record| format!("{} {}", record.key.as_ref().unwrap(), record.as_text()))
            .collect();
        lines.sort();
        lines
    };
    let mut app = App::new_unconfigured(Database::new(Engine::Postgres));
    app.sql.execute(&std::fs::read_to_string(get_fixture_path("hibernate-flag.postgres.sql")).unwrap());
    let mut relays = run_code_blocks("README.md", &mut app, kafka);
    kafka.wait_for_message_count(topic, 1);
    assert_eq!(read_messages(), [r#"42 {"total": 12.50}"#]);
    assert_eq!(relays.iter_mut().map(|relay| relay.signal_and_wait(Signal::TERM)).collect::<Vec<_>>(), [0]);

    let _relays = run_code_blocks(
        "docs/quick-start.md",
        &mut App::new_unconfigured(Postgres::get_shared_logical().create_database()),
        kafka,
    );
    kafka.wait_for_message_count(topic, 5);
    let expected = [
        r#"1 {"total": 12.50}"#,
        r#"3 {"total": 7}"#,
        r#"4 {"total": 30}"#,
        r#"42 {"total": 12.50}"#,
        r#"5 {"total": 9}"#,
    ];
    assert_eq!(read_messages(), expected);
}

#[test]
fn korean_readme_has_same_code_and_figures() {
    let english = read_page("README.md");
    let korean = read_page("README.ko.md");
    assert_eq!(list_code_lines(&korean), list_code_lines(&english));
    assert!(!list_figures(&english).is_empty());
    let missing_figures = find_missing_figures(&english, &korean);
    assert!(missing_figures.is_empty(), "README.ko.md lacks {missing_figures:?}");
}

#[test]
fn figures_are_matched_whole_and_counted() {
    let original = "Since 1.100, 2 relays, 2 cores and 45 MB give 59,000.";
    assert!(find_missing_figures(original, "59,000, 45, 2~2 (1.100) 10").is_empty());
    assert_eq!(find_missing_figures(original, "1.100 2 450 359,000"), ["2", "45", "59,000"]);
}

#[test]
fn links_resolve_and_readme_lists_every_page() {
    let pages = capture_stdout(
        Command::new("find")
            .args([".", "docs", "examples", "examples/spring"])
            .args(["-maxdepth", "1", "-name", "*.md"])
            .current_dir(get_repository_root()),
    );
    for page in pages.lines() {
        assert!(
            !page.starts_with("docs/") || read_page("README.md").contains(&format!("({page})")),
            "{page} is not listed"
        );
        for link in read_page(page).split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                get_repository_root().join(page)
            } else {
                get_repository_root().join(page).with_file_name(file)
            };
            let has_anchor =
                || list_anchors(&std::fs::read_to_string(&target).unwrap()).iter().any(|name| name == anchor);
            assert!(
                link.starts_with("https:") || target.exists() && (anchor.is_empty() || has_anchor()),
                "{page}: {link}"
            );
        }
    }
    assert!(pages.lines().count() > 20);
}

/// Runs the `sql` and `sh` blocks of `page`, and returns the relays that are still running.
///
/// A command must exit with status 0, or with `N` if its line has the comment `# exits with N`.
fn run_code_blocks(page: &str, app: &mut App, kafka: &Kafka) -> Vec<Process> {
    let text = read_page(page)
        .replace("postgres://app:secret@localhost:5432/shop", &app.database.get_url())
        .replace("kafka://localhost:9092", &kafka.get_url())
        .replace("9464", &find_free_port().to_string());
    let mut exports = format!("PATH={}:$PATH", find_outboxd_binary().parent().unwrap().display());
    let mut relays = Vec::new();
    for (language, code) in parse_code_blocks(&text) {
        if language == "sql" {
            app.sql.execute(&code);
        }
        if language != "sh" {
            continue;
        }
        for line in code.lines() {
            let mut shell = Command::new("sh");
            shell.args(["-c", &format!("{exports}\nexec {line}")]).current_dir(app.get_path(""));
            match line.split(' ').next().unwrap() {
                "export" => exports += &format!("\n{line}"),
                "outboxd" if line.contains(" run ") && !line.contains("--dr") => {
                    relays.push(Process::spawn(&shell, &app.get_path("log")));
                    relays[0].wait_for_log("took the lease");
                }
                "outboxd" => {
                    let expected_status =
                        line.split_once("# exits with ").map_or(0, |(_, rest)| rest[..1].parse().unwrap());
                    CommandOutput::from_command(shell.stdout(Stdio::piped()).stderr(Stdio::piped()))
                        .assert_exit_code(expected_status);
                }
                // These commands are skipped, because the test provides the servers and the binary.
                program => {
                    assert!(["docker", "scripts/install", "scripts/demo", "scripts/test"].contains(&program), "{line}")
                }
            }
        }
    }
    relays
}

/// Returns the figures of `original` that `translation` lacks, or has fewer times.
fn find_missing_figures<'a>(original: &'a str, translation: &str) -> Vec<&'a str> {
    let mut unmatched_figures = list_figures(translation);
    let mut missing_figures = Vec::new();
    for figure in list_figures(original) {
        if let Some(index) = unmatched_figures.iter().position(|candidate| *candidate == figure) {
            unmatched_figures.swap_remove(index);
        } else {
            missing_figures.push(figure);
        }
    }
    missing_figures
}

/// Returns each number in `text`, with its thousands separators and decimal point.
fn list_figures(text: &str) -> Vec<&str> {
    const SEPARATORS: [char; 2] = [',', '.'];
    text.split(|character: char| !character.is_ascii_digit() && !SEPARATORS.contains(&character))
        .map(|token| token.trim_matches(SEPARATORS))
        .filter(|figure| !figure.is_empty())
        .collect()
}

/// Returns the lines of every fenced block except `text` blocks, without their trailing comments.
fn list_code_lines(markdown: &str) -> Vec<String> {
    let mut lines = Vec::new();
    for (language, code) in parse_code_blocks(markdown) {
        if language != "text" {
            lines.extend(code.lines().map(|line| line.split(" # ").next().unwrap().trim().to_owned()));
        }
    }
    lines
}

/// Returns the language and the code of each fenced block.
fn parse_code_blocks(markdown: &str) -> Vec<(String, String)> {
    let fenced = markdown.split("```").skip(1).step_by(2);
    fenced.map(|block| block.split_once('\n').unwrap()).map(|(language, code)| (language.into(), code.into())).collect()
}

fn list_anchors(markdown: &str) -> Vec<String> {
    let headings =
        markdown.lines().filter(|line| line.starts_with('#')).map(|line| line.trim_start_matches(['#', ' ']));
    headings
        .map(|text| {
            text.to_lowercase()
                .replace(' ', "-")
                .replace(|character: char| !character.is_alphanumeric() && character != '-', "")
        })
        .collect()
}

fn read_page(page: &str) -> String {
    std::fs::read_to_string(get_repository_root().join(page)).unwrap()
}

fn get_repository_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}
