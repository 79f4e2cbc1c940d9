//! Real servers and the delivery audit, for outboxd's tests and benchmark.
//!
//! Functions block, and panic on failure. `scripts/install servers` installs the server programs.

pub mod audit;
pub mod broker;
pub mod browser;
pub mod certificates;
pub mod database;
pub mod host;
pub mod http;
pub mod latency_proxy;
pub mod log_records;
pub mod process;
pub mod proxy;
pub mod servers;

use std::future::Future;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub use anyhow::Result;

/// The default timeout of every wait. It is long enough for a loaded machine, so only a failing test reaches it.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(90);

/// Polls until `condition` is true. Panics with `description` after [`TEST_TIMEOUT`], or after the number of seconds in
/// the environment variable `OUTBOXD_TEST_TIMEOUT`.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    let timeout = match std::env::var("OUTBOXD_TEST_TIMEOUT") {
        Ok(seconds) => Duration::from_secs(seconds.parse().expect("OUTBOXD_TEST_TIMEOUT must be a number of seconds")),
        Err(_) => TEST_TIMEOUT,
    };
    while !condition() {
        assert!(start.elapsed() < timeout, "timed out waiting until {description}");
        std::thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(100)));
    }
}

/// Returns a guard that runs `action` when it is dropped, including during a panic.
pub fn on_drop(action: impl FnMut()) -> impl Sized {
    struct DropGuard<F: FnMut()>(F);
    impl<F: FnMut()> Drop for DropGuard<F> {
        fn drop(&mut self) {
            self.0();
        }
    }
    DropGuard(action)
}

/// Returns `prefix` with a suffix that is unique in this process. The name is valid for a database or a topic.
pub fn generate_unique_name(prefix: &str) -> String {
    static NEXT_SUFFIX: AtomicU32 = AtomicU32::new(1);
    format!("{prefix}_{}", NEXT_SUFFIX.fetch_add(1, Ordering::Relaxed))
}

/// Runs `future` to completion on a shared runtime.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> =
        LazyLock::new(|| tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());
    RUNTIME.block_on(future)
}
