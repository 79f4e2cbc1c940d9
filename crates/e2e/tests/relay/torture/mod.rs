//! Injects seeded faults into writers, two relays and real servers, and audits the delivery. `scripts/torture` runs the
//! long version.
//!
//! A seed determines the round's configuration and its fault schedule, but not the timing of faults relative to events.

mod environment;
mod round;
mod servers;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use outboxd_testkit::database::Engine;
use round::Round;
use servers::{BrokerKind, Servers};

#[derive(Clone, Copy, Debug)]
struct RoundConfig {
    engine: Engine,
    table_kind: TableKind,
    /// The capture mode in which a relay starts. A fault switches it if the table supports both modes.
    is_cdc: bool,
    broker: BrokerKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum TableKind {
    /// The table that `init` creates by default.
    Standard,
    /// A flag table on PostgreSQL, instead of the cursor table.
    Marked,
    /// A table whose published rows the relay deletes.
    Deleted,
    /// A table that records no progress.
    LogOnly,
}

/// The counts of rounds, events, duplicates and each kind of fault, by name.
type Totals = BTreeMap<String, usize>;

#[test]
fn short_run_loses_no_events() {
    let mut servers = Servers::default();
    // The cursor table to a webhook, and MariaDB's binlog to Redis, because those servers start fastest.
    for seed in [4, 53] {
        Round::run(RoundConfig::from_seed(seed), seed, Duration::from_secs(10), &mut servers, &mut Totals::new());
    }
}

#[test]
#[ignore = "scripts/torture runs it"]
fn run_seeds_for_duration() {
    const ROUND_DURATION: Duration = Duration::from_secs(25);
    let read_integer_variable = |name: &str| std::env::var(name).unwrap().parse::<u64>().unwrap();
    let start = Instant::now();
    let duration = Duration::from_mins(read_integer_variable("TORTURE_MINUTES"));
    let mut servers = Servers::default();
    let mut totals = Totals::new();
    let mut failed_seeds = Vec::new();
    for seed in read_integer_variable("TORTURE_SEED").. {
        let config = RoundConfig::from_seed(seed);
        eprintln!("seed {seed}: {config:?}");
        let run_round = || Round::run(config, seed, ROUND_DURATION, &mut servers, &mut totals);
        if catch_unwind(AssertUnwindSafe(run_round)).is_err() {
            failed_seeds.push(seed);
            servers = Servers::default();
        }
        // Printed after each round, so that an interrupted run still shows its totals.
        eprintln!("in {:.0?}: {totals:?}; failed seeds: {failed_seeds:?}", start.elapsed());
        if start.elapsed() >= duration {
            break;
        }
    }
    assert!(failed_seeds.is_empty(), "these seeds failed: {failed_seeds:?}");
}

impl RoundConfig {
    /// Any 65 consecutive seeds pair each source with each broker, because the two counts are coprime.
    fn from_seed(seed: u64) -> Self {
        use Engine::*;
        use TableKind::*;
        const SOURCES: [(Engine, TableKind, bool); 13] = [
            (MySql, Standard, false),
            (MariaDb, Standard, true),
            (Postgres, Marked, true),
            (Sqlite, Standard, false),
            (Postgres, Standard, false),
            (MySql, LogOnly, true),
            (Postgres, Standard, true),
            (MariaDb, Deleted, false),
            (Postgres, LogOnly, true),
            (MySql, Standard, true),
            (Postgres, Marked, false),
            (Sqlite, Deleted, false),
            (Postgres, Deleted, true),
        ];
        let (engine, table_kind, is_cdc) = SOURCES[seed as usize % SOURCES.len()];
        Self { engine, table_kind, is_cdc, broker: BrokerKind::ALL[seed as usize % BrokerKind::ALL.len()] }
    }
}
