//! The options of a relay that do not affect how the outbox is read.

use std::path::PathBuf;
use std::time::Duration;

use outboxd_core::engine::Limits;

use crate::Start;

/// The options of one run of a relay.
#[derive(Clone, Debug)]
pub struct RunOptions {
    /// Finish once what was committed at the start is settled.
    pub drain: bool,
    /// A drain fails when it has settled nothing for this long.
    pub drain_timeout: Duration,
    /// Publish to a file or terminal even though the outbox may have real consumers.
    pub force: bool,
    /// Where the first run begins, on a table that records no progress.
    pub start: Option<Start>,
    /// Discard the stored log position, so that this is a first run.
    pub start_over: bool,
    /// Prune settled events while this relay has the lease.
    pub retention: Option<Retention>,
    /// Log and retry an error that needs an operator, instead of ending the run.
    pub retries_fatal_errors: bool,
    /// The relay's name among the relays of this process. No two of them may publish the same outbox.
    pub section: Option<String>,
    /// The fingerprint of the recorded destination that this relay may replace.
    pub reconfigure: Option<String>,
    /// Accept a broker that loses confirmed messages when its process is killed.
    pub allow_volatile_broker: bool,
    /// The engine's limits and timeouts.
    pub limits: Limits,
}

/// The settings for pruning settled events while a relay runs.
#[derive(Clone, Debug)]
pub struct Retention {
    /// The age, from its creation, at which a settled event is deleted. Zero keeps no settled event.
    pub age: Duration,
    /// The directory that events are archived to before they are deleted.
    pub archive: Option<PathBuf>,
}

impl Default for RunOptions {
    fn default() -> Self {
        Self {
            drain: false,
            drain_timeout: Duration::from_secs(30),
            force: false,
            start: None,
            start_over: false,
            retention: None,
            retries_fatal_errors: false,
            section: None,
            reconfigure: None,
            allow_volatile_broker: false,
            limits: Limits::default(),
        }
    }
}
