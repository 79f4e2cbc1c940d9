//! Change data capture: events from the PostgreSQL WAL and from the MySQL or MariaDB binlog.

mod binlog;
mod binlog_failures;
mod log_only;
mod mode_switching;
mod polling_parity;
mod unlogged_rows;
mod versioned_tables;
mod wal;
mod wal_repair;

use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering};

use outboxd_testkit::audit::Audit;
use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::servers::{Kafka, MySql, Postgres, Reply, Webhook};
use outboxd_testkit::wait_until;

use crate::harness::{App, select_size};

fn create_postgres_database() -> Database {
    Postgres::get_shared_logical().create_database()
}

/// The server has default settings, so GTIDs are off.
fn create_mysql_database() -> Database {
    Database::new(Engine::MySql)
}

fn create_mysql_gtid_database() -> Database {
    MySql::get_shared_with_gtids().create_database()
}

fn create_mariadb_database() -> Database {
    Database::new(Engine::MariaDb)
}

/// Starts a server for a test that changes server settings, or keeps a transaction open.
fn start_private_postgres(settings: &[&str]) -> Postgres {
    Postgres::start(&[&["wal_level=logical"], settings].concat())
}

/// Inserts interleaved events of 100 keys in the caller's transaction, and returns the event count of each key.
///
/// There are at least 10,000 events, which exceed 4 batches of 2,048. Their 4 MB exceed the 1 MiB of a binlog
/// transaction that the relay keeps in memory.
fn insert_large_transaction(app: &mut App) -> Vec<(String, usize)> {
    const KEY_COUNT: usize = 100;
    const PAYLOAD_BYTES: usize = 400;
    let events_per_key = select_size(100, 1000);
    let keys = Vec::from_iter((0..KEY_COUNT).map(|index| format!("key{index}")));
    for number in 1..=events_per_key {
        let payload = format!("{number:<PAYLOAD_BYTES$}");
        app.sql.execute(&app.build_insert_rows_sql(keys.iter().map(|key| (key.clone(), payload.clone()))));
    }
    keys.into_iter().map(|key| (key, events_per_key)).collect()
}

/// Like [`App::audit_delivery`], for large payloads that are a number followed by spaces. It compares the padding as a
/// slice, because trimming and hashing it takes seconds per 100 MB in a debug build.
fn audit_padded_delivery(app: &App, committed: &[(&str, usize)]) -> usize {
    let mut audit = Audit::default();
    Kafka::get_shared().visit_records(&app.topic, &mut |record| {
        let text = record.as_text();
        let (number, padding) = text.split_once(' ').unwrap_or((text, ""));
        let number: usize = number.parse().expect("a rolled-back event was delivered");
        assert!(padding == " ".repeat(padding.len()), "the padding of event {number} is corrupt");
        audit.record_delivery(record.key.as_deref().unwrap(), number, (&record.headers, text.len()));
    });
    audit.finish(committed.iter().map(|&(key, event_count)| (key.to_owned(), event_count)))
}

/// Blocks a webhook's responses after a number of events, so that a test can interrupt a relay at a known point.
struct ResponseLimiter {
    /// The number of further events that get a response. It is negative while a request is blocked.
    remaining_count: Arc<AtomicIsize>,
}

impl ResponseLimiter {
    /// Replaces the handler of `webhook`. There is initially no limit.
    fn install(webhook: &Webhook) -> Self {
        let remaining_count = Arc::new(AtomicIsize::new(isize::MAX));
        let limiter = Self { remaining_count: remaining_count.clone() };
        webhook.set_handler(move |request| {
            if request.get_header("topic").is_some() && remaining_count.fetch_sub(1, Ordering::SeqCst) <= 0 {
                wait_until("the response limit is removed", || remaining_count.load(Ordering::SeqCst) > 0);
            }
            Reply::Normal
        });
        limiter
    }

    fn set_limit(&self, event_count: isize) {
        self.remaining_count.store(event_count, Ordering::SeqCst);
    }

    fn remove_limit(&self) {
        self.set_limit(isize::MAX);
    }

    fn wait_for_blocked_request(&self) {
        wait_until("a request is blocked", || self.remaining_count.load(Ordering::SeqCst) < 0);
    }
}
