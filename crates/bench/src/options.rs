//! The command-line options.

use clap::{Parser, value_parser};

/// Measures outboxd, on its default settings, side by side with tuned peers.
#[derive(Parser)]
#[command(after_help = "Example: scripts/bench -s drain -c outboxd-postgres-own --rounds 1 --warm-up 20000")]
pub struct Options {
    /// Only the scenarios whose names contain one of these
    #[arg(short, long, value_delimiter = ',')]
    scenario: Vec<String>,
    /// Only the contenders (combinations of relay, database and table) whose names contain one of these
    #[arg(short, long, value_delimiter = ',')]
    contender: Vec<String>,
    /// Print the selected scenarios and contenders, and exit
    #[arg(long)]
    pub list: bool,
    /// Also write a chart of the drain rates to this SVG file
    #[arg(long)]
    pub chart: Option<std::path::PathBuf>,
    /// Number of drains or starts to take the median of
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u64).range(1..))]
    pub rounds: u64,
    /// Events in each timed backlog
    #[arg(long, default_value_t = 500_000, value_parser = value_parser!(u64).range(1..))]
    pub events: u64,
    /// Events that a relay drains before its rate or latency is measured
    #[arg(long, default_value_t = 300_000)]
    pub warm_up: u64,
    /// How long latency is measured for, after a further warm-up of the same length
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u64).range(1..))]
    pub latency_seconds: u64,
    /// How long an idle relay is measured for; the kernel reports CPU time in steps of 10 ms
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u64).range(1..))]
    pub idle_seconds: u64,
    /// How long the broker is suspended for, in the outage case of the bounds (memory limit) scenario
    #[arg(long, default_value_t = 600)]
    pub outage_seconds: u64,
    /// Rows of the large table that the commands are timed on
    #[arg(long, default_value_t = 5_000_000, value_parser = value_parser!(u64).range(1000..))]
    pub large_rows: u64,
    /// Run as the baseline publisher, which records no progress, with a database URL, a Kafka address and a topic
    #[arg(long, hide = true, num_args = 3)]
    pub bare_loop: Vec<String>,
}

impl Options {
    /// Whether `--scenario` and `--contender` select this pair.
    pub fn is_selected(&self, scenario: &str, contender: &str) -> bool {
        matches_filter(scenario, &self.scenario) && matches_filter(contender, &self.contender)
    }

    /// Returns the `benchmarks` of `scenario` that the options select.
    pub fn select_benchmarks<T>(
        &self,
        scenario: &str,
        benchmarks: &'static [(&str, T)],
    ) -> Vec<&'static (&'static str, T)> {
        benchmarks.iter().filter(|(name, _)| self.is_selected(scenario, name)).collect()
    }
}

fn matches_filter(name: &str, substrings: &[String]) -> bool {
    substrings.is_empty() || substrings.iter().any(|substring| name.contains(substring))
}
