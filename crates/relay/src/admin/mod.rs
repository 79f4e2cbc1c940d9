//! Administrative operations on an outbox. All of them work whether or not a relay is running.

mod archive;
pub mod diagnostics;
mod doctor;
mod find;
mod held;
mod held_requests;
mod init;
mod preview;
mod prune;
mod replay;
mod restore;
mod search_terms;
mod status;
mod upgrade;
mod view;

use std::sync::Arc;
use std::time::Duration;

pub use doctor::doctor;
pub use find::{EventMatch, EventOutcome, EventState};
pub use held::{HeldDetail, HeldKey, HeldKeyPage, HeldKeyQuery, HeldSelector, HeldSummary};
pub use held_requests::RequestResult;
pub use init::{InitResult, build_inbox_script, build_init_script, init, init_inbox};
use outboxd_core::engine::{EventVolume, Limits};
use outboxd_core::{Error, ReadRequest};
pub use preview::{Preview, preview};
pub use prune::{PruneResult, Pruner};
pub use replay::{Replay, ReplayOptions, ReplayResult, Selection};
pub use search_terms::MatchedBy;
pub use status::{OpenTransaction, Status};
pub use upgrade::{build_upgrade_script, upgrade};
pub use view::EventView;

pub use crate::cdc::LogStatus;
use crate::cdc::ReplicationLog;
use crate::discovery::PipelineLocation;
use crate::pipeline::Pipeline;
pub use crate::run_options::Retention;
use crate::sql::{Cell, Session};
use crate::store::{HeldTable, LastRun, PipelineState, StateTables};
use crate::{Config, Result, databases};

/// A connection to an outbox that `init` has prepared.
pub struct Admin {
    session: Session,
    pipeline: Arc<Pipeline>,
    held_table: HeldTable,
    /// Present under polling too, because a replication slot may remain from an earlier CDC run.
    replication_log: Option<&'static dyn ReplicationLog>,
    last_run: LastRun,
    /// The configuration, with unset settings filled in from `last_run`.
    config: Config,
}

impl Admin {
    /// Connects to the outbox of `config`. Unset settings take their values from the relay's last run.
    pub async fn connect(config: &Config) -> Result<Self> {
        let mut session = databases::connect(&config.database, false).await?;
        let location = PipelineLocation::find(&mut session, config).await?;
        let mut config = location.apply_stored_capture_settings(&mut session, config).await?;
        let last_run = location.last_run.clone();
        last_run.fill_unset_settings(&mut config);
        let pipeline = Arc::new(location.discover(&mut session, &config, Arc::default()).await?);
        Ok(Self { last_run, ..Self::from_session(session, pipeline, &config).await? })
    }

    async fn from_session(mut session: Session, pipeline: Arc<Pipeline>, config: &Config) -> Result<Self> {
        StateTables::for_outbox(session.dialect, &pipeline.table).require_tables(&mut session).await?;
        PipelineState::read(&mut session, &pipeline).await?;
        let replication_log = databases::find_driver(&config.database)?.get_replication_log();
        Ok(Self {
            held_table: HeldTable::new(session.dialect, pipeline.clone()),
            session,
            pipeline,
            replication_log,
            last_run: LastRun::default(),
            config: config.clone(),
        })
    }

    async fn read_state(&mut self) -> Result<PipelineState> {
        Ok(PipelineState::read(&mut self.session, &self.pipeline).await?.unwrap_or_default())
    }
}

/// How long a command waits for a relay. It exceeds the lease duration, and the time that a running relay takes to see
/// an operator's request.
const RELAY_WAIT_TIMEOUT: Duration = Duration::from_secs(10);
const RELAY_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Returns a request with the relay's default maximum batch size.
fn build_full_batch_request() -> ReadRequest {
    let EventVolume { event_count, byte_count } = Limits::default().max_batch;
    ReadRequest { max_events: event_count, max_bytes: byte_count, ..ReadRequest::default() }
}

/// Returns the first `N` of `cells`, for columns whose types are only known at run time.
fn get_leading_cells<'a, const N: usize>(cells: &[Cell<'a>]) -> Result<[Cell<'a>; N]> {
    cells
        .first_chunk()
        .copied()
        .ok_or_else(|| Error::unavailable(format!("the server's reply has fewer than {N} columns")))
}
