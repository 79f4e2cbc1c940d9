//! Shows the messages that a relay would publish, without publishing them.

use std::sync::Arc;

use foldhash::HashSet;
use outboxd_core::{Event, KeyHash, Message, ReadRequest, Router, SinkCapabilities};

use super::build_full_batch_request;
use crate::brokers::SinkFactory;
use crate::discovery::PipelineLocation;
use crate::store::{HeldTable, PipelineState, StateTables};
use crate::{Config, Result, Start, cdc, databases, preflight};

/// What a relay would do with a pending event.
pub enum Preview {
    /// The relay would publish this message.
    Publish(Box<Message>),
    /// The relay would hold the event.
    Hold {
        /// The event's id.
        id: String,
        /// Why the event would be held.
        reason: String,
    },
}

/// Calls `on_preview` for up to `limit` pending events. It takes no lease, writes nothing, and needs no `init`.
pub async fn preview(
    config: &Config,
    sink_factory: Option<&dyn SinkFactory>,
    start: Option<Start>,
    limit: usize,
    mut on_preview: impl FnMut(Preview) -> Result<()>,
) -> Result<()> {
    let mut session = databases::connect(&config.database, false).await?;
    let location = PipelineLocation::find(&mut session, config).await?;
    let config = &location.resolve_capture(&mut session, config).await?;
    let pipeline = Arc::new(location.discover(&mut session, config, Arc::default()).await?);
    let mut router = pipeline.build_router(
        session.dialect,
        config,
        sink_factory.map_or(SinkCapabilities::KEYED_RECORD, SinkFactory::get_capabilities),
    )?;
    pipeline.log_startup_summary(&mut session).await?;
    for warning in preflight::check(&mut session, config, &pipeline).await?.enforce()? {
        tracing::warn!(code = warning.code, "{warning}");
    }
    let mut state = PipelineState::default();
    let mut held_keys = HashSet::<KeyHash>::default();
    let tables = StateTables::for_outbox(session.dialect, &pipeline.table);
    if tables.state.exists(&mut session).await? && tables.held.exists(&mut session).await? {
        state = PipelineState::read(&mut session, &pipeline).await?.unwrap_or_default();
        let key_summaries = HeldTable::new(session.dialect, pipeline.clone()).list_key_summaries(&mut session).await?;
        held_keys.extend(key_summaries.iter().map(|summary| summary.key_hash));
    }
    let mut source = if let Some(log) = databases::find_cdc_log(config)?.filter(|_| pipeline.relies_on_log()) {
        // Another consumer's log position cannot be previewed, so the table's rows substitute for the events after it.
        let start = start.filter(|start| *start == Start::Now).unwrap_or(Start::Beginning);
        let start = cdc::resolve_start(&pipeline, state.cdc_checkpoint.as_ref(), Some(&start))?;
        cdc::CdcSource::create_source(
            session,
            databases::create_connector(&config.database),
            log,
            pipeline,
            state,
            start,
            cdc::SourceMode::DryRun,
        )
    } else {
        pipeline.require_outbox("poll")?.create_source(session, state.checkpoint, "1".into())?
    };
    let mut remaining_count = limit;
    while remaining_count > 0 {
        let batch = source
            .read(ReadRequest {
                max_events: remaining_count.min(build_full_batch_request().max_events),
                ..build_full_batch_request()
            })
            .await?;
        let preview_count = batch.events.len().min(remaining_count);
        remaining_count = if batch.is_caught_up { 0 } else { remaining_count - preview_count };
        for event in batch.events.into_iter().take(preview_count) {
            let key_hash = event.compute_key_hash();
            let id = event.id.to_string();
            on_preview(match build_message(sink_factory, &mut router, event) {
                _ if held_keys.contains(&key_hash) => {
                    Preview::Hold { id, reason: "an earlier event of its key is held".into() }
                }
                Ok(message) => Preview::Publish(Box::new(message)),
                Err(reason) => {
                    held_keys.insert(key_hash);
                    Preview::Hold { id, reason }
                }
            })?;
        }
    }
    Ok(())
}

/// Routes `event`. Returns its message, or the reason for a rejection that is detectable without connecting.
pub(super) fn build_message(
    sink_factory: Option<&dyn SinkFactory>,
    router: &mut Router,
    event: Event,
) -> std::result::Result<Message, String> {
    let message = router.route(event).map_err(|unroutable| unroutable.reason)?;
    if let Some(sink_factory) = sink_factory {
        sink_factory.check_message(&message).map_err(|error| error.message().to_owned())?;
    }
    Ok(message)
}
