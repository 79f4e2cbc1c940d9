//! Results go to standard output; logs and progress go to standard error.
//!
//! Every function here escapes control and bidirectional characters, so no command has to.

use std::borrow::Cow;
use std::fmt::Debug;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use comfy_table::{Table, presets};
use indicatif::{HumanDuration, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use jiff::SignedDuration;
use outboxd_core::Error;
use outboxd_relay::{RelayStats, Result, escape_controls};
use tokio::sync::watch;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::field::{RecordFields, VisitOutput};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{DefaultVisitor, FormatFields, Writer};
use tracing_subscriber::prelude::*;

/// The active progress bars. Log lines are written above them.
static PROGRESS_BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

static HAS_JSON_LOGS: AtomicBool = AtomicBool::new(false);
static IS_STDOUT_CLOSED: AtomicBool = AtomicBool::new(false);

/// The `log_format` setting.
#[derive(Clone, Copy, PartialEq)]
pub enum LogFormat {
    /// Human-readable lines.
    Text,
    /// One JSON object on each line.
    Json,
}

/// Installs the global log subscriber, which writes to standard error.
pub fn initialize_logging((level, format): (LevelFilter, LogFormat)) {
    let has_colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let layer = tracing_subscriber::fmt::layer()
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(move || LogWriter { format });
    let layer = match format {
        LogFormat::Text => layer.fmt_fields(EscapedFields).with_ansi(has_colour).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).with_span_list(false).boxed(),
    };
    HAS_JSON_LOGS.store(format == LogFormat::Json, Ordering::Relaxed);
    // The logs of client libraries are disabled: they would repeat outboxd's errors for each message, and may quote a
    // URL or credentials.
    tracing_subscriber::registry().with(layer).with(Targets::new().with_target("outboxd", level)).init();
}

/// Creates a progress bar from an indicatif `template`. The bar is drawn only on a terminal.
pub fn create_progress_bar(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    PROGRESS_BARS.add(ProgressBar::no_length().with_style(style)).with_finish(ProgressFinish::AndClear)
}

/// Updates a progress bar from `stats`, until the relay or the replay drops the sender.
pub async fn show_progress(mut stats: watch::Receiver<RelayStats>) {
    let bar = create_progress_bar("{wide_bar} {human_pos}/{human_len} events{msg}");
    while stats.changed().await.is_ok() {
        if let RelayStats { published_count, held_count, expected_count: Some(expected_count), .. } = *stats.borrow() {
            bar.set_length(expected_count.max(published_count + held_count));
            bar.set_position(published_count + held_count);
            if published_count + held_count > 0 {
                bar.set_message(format!(", {:#} left", HumanDuration(bar.eta())));
            }
        }
    }
}

/// Writes `line` and a newline to standard output.
pub fn print_line(line: impl std::fmt::Display) -> Result<()> {
    write(format!("{line}\n").as_bytes())
}

/// Writes `value` to standard output as indented JSON.
pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print_line(serde_json::to_string_pretty(value).expect("reports have only strings and numbers"))
}

/// Writes `bytes` to standard output, replacing invalid UTF-8.
pub fn write(bytes: &[u8]) -> Result<()> {
    write_unescaped(&escape_controls(&String::from_utf8_lossy(bytes)))
}

/// Clears the terminal, and prints `text` at its top.
pub fn replace_screen(text: &str) -> Result<()> {
    write_unescaped(&format!("\x1b[H\x1b[2J{}\n", escape_controls(text)))
}

fn write_unescaped(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => IS_STDOUT_CLOSED.store(true, Ordering::Relaxed),
        Err(error) => {
            let message = format!("cannot write to standard output: {error}");
            return Err(Error::needs_operator(
                "output_write_failed",
                message,
                "Check the file or pipe that standard output is redirected to",
            ));
        }
        Ok(()) => {}
    }
    Ok(())
}

/// Whether a write has failed with a broken pipe, for example because the output is piped to `head`.
pub fn is_stdout_closed() -> bool {
    IS_STDOUT_CLOSED.load(Ordering::Relaxed)
}

/// Whether logging is initialized with [`LogFormat::Json`].
pub fn has_json_logs() -> bool {
    HAS_JSON_LOGS.load(Ordering::Relaxed)
}

/// Writes `text` and a newline to standard error.
pub fn print_error(text: &str) {
    let _ = writeln!(io::stderr(), "{}", escape_controls(text.trim_end()));
}

/// Escapes `text`, including newlines and tabs, for a table cell or a labelled field.
pub fn escape_single_line(text: &str) -> String {
    escape_controls(text).replace('\n', "\\n").replace('\t', "\\t")
}

/// Returns `text`, or `NULL` if it is `None`.
pub fn format_nullable(text: Option<&str>) -> &str {
    text.unwrap_or("NULL")
}

/// Creates a table with no borders.
pub fn create_table<const N: usize>(headers: [&str; N]) -> Table {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(headers);
    table
}

/// Formats `number` with the singular or plural of `noun`: `1 event`, `2 events`.
pub fn format_count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{} {noun}{}", indicatif::HumanCount(number), if number == 1 { "" } else { "s" })
}

/// Formats a duration in whole seconds, such as `2m 5s`.
pub fn format_age(seconds: f64) -> String {
    format!("{:#}", SignedDuration::from_secs(seconds as i64))
}

/// Escapes the fields of a text log line. The whole line cannot be escaped, because it has colour codes.
///
/// Of a record with a `code` field, only the message is written, since the other fields repeat it.
struct EscapedFields;

impl<'writer> FormatFields<'writer> for EscapedFields {
    fn format_fields<R: RecordFields>(&self, mut writer: Writer<'writer>, fields: R) -> std::fmt::Result {
        let mut has_code = false;
        fields.record(&mut |field: &Field, _: &dyn Debug| has_code |= field.name() == "code");
        let mut text = String::new();
        let mut visitor = DefaultVisitor::new(Writer::new(&mut text), true);
        if has_code {
            fields.record(&mut |field: &Field, value: &dyn Debug| {
                if field.name() == "message" {
                    visitor.record_debug(field, value);
                }
            });
        } else {
            fields.record(&mut visitor);
        }
        visitor.finish()?;
        writer.write_str(&escape_controls(&text))
    }
}

struct LogWriter {
    format: LogFormat,
}

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(line);
        let escaped = match self.format {
            LogFormat::Text => Cow::Borrowed(&*text),
            LogFormat::Json => escape_controls(&text),
        };
        PROGRESS_BARS.suspend(|| io::stderr().write_all(escaped.as_bytes()))?;
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn text_log_omits_fields_only_of_records_with_a_code() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let layer = tracing_subscriber::fmt::layer().with_target(false).without_time().with_ansi(false);
        let layer = layer.fmt_fields(EscapedFields).with_writer(Arc::new(file.reopen().unwrap()));
        tracing::subscriber::with_default(tracing_subscriber::registry().with(layer), || {
            let _span = tracing::error_span!("outbox", section = %"orders").entered();
            tracing::error!(code = "drain_finished", published_count = 2, "drained");
            tracing::error!(topic = "paid", "no id");
        });
        let expected = "ERROR outbox{section=orders}: drained\nERROR outbox{section=orders}: no id topic=\"paid\"\n";
        assert_eq!(std::fs::read_to_string(file.path()).unwrap(), expected);
    }

    #[test]
    fn counts_and_ages_are_formatted() {
        assert_eq!([0, 1, 1234].map(|count: u64| format_count(count, "key")), ["0 keys", "1 key", "1,234 keys"]);
        assert_eq!(format_age(125.9), "2m 5s");
    }
}
