//! Compares a relay's settings with the recorded destination, and checks the durability of a new broker.

use outboxd_core::Error;

use crate::brokers::{BrokerInfo, Destination};
use crate::pipeline::Pipeline;
use crate::store::{PipelineState, RecordedDestination};
use crate::{Config, Result, RunOptions};

/// What a relay must do before it competes for the lease.
pub enum DestinationAction {
    /// Continue, and store this record on taking the lease.
    Accept(Option<RecordedDestination>),
    /// Store this record now, so that the relays with the old one stop.
    Replace(RecordedDestination),
    /// Wait for a probe of the broker, and check again.
    WaitForBroker,
}

/// A relay's settings for the destination.
pub struct DestinationCheck<'a> {
    /// The relay's settings.
    pub config: &'a Config,
    /// The configured destination.
    pub destination: &'a Destination,
    /// The options that override a check, such as `reconfigure` and `force`.
    pub options: &'a RunOptions,
}

impl DestinationCheck<'_> {
    /// Fails if the relay may not run. `probe` is the result of the latest probe, if one has finished.
    pub fn run(
        &self,
        pipeline: &Pipeline,
        state: &PipelineState,
        probe: Option<&Result<BrokerInfo>>,
    ) -> Result<DestinationAction> {
        let stored = state.last_run.destination.as_ref();
        self.check_local_output(pipeline, state)?;
        if !self.destination.sink_factory.is_broker() {
            return Ok(DestinationAction::Accept(stored.cloned()));
        }
        let broker = probe.and_then(|probe| probe.as_ref().ok());
        if probe.is_none() && !stored.is_some_and(|stored| stored.is_verified) {
            return Ok(DestinationAction::WaitForBroker);
        }
        let mut configured = RecordedDestination::new(self.config, self.destination, broker);
        // A recorded broker that no relay has ever reached may be a typo, so it can be changed without --reconfigure.
        let binding_record = stored.filter(|stored| stored.is_verified || state.broker.as_ref() == Some(&stored.label));
        let mut is_replacement = false;
        let last_broker = state.broker.as_ref().filter(|label| binding_record.is_none() && **label != configured.label);
        let inferred = last_broker.and_then(|label| configured.with_last_broker(label, self.config));
        if let Some(recorded) = binding_record.or(inferred.as_ref()) {
            let conflicts = recorded.list_conflicts(&configured, &pipeline.default_name);
            let is_address_only_conflict = conflicts.len() == 1 && recorded.needs_cluster_id_of(&configured);
            is_replacement = !conflicts.is_empty();
            let is_allowed = self.options.reconfigure == Some(recorded.get_fingerprint());
            if is_replacement && broker.is_none() && (is_allowed || is_address_only_conflict) {
                return Ok(DestinationAction::WaitForBroker);
            }
            if is_replacement && !is_allowed {
                return Err(build_conflict_error(pipeline, recorded, conflicts));
            }
            configured =
                if is_replacement { recorded.replace_with(configured) } else { recorded.update_with(configured) };
        }
        let is_new_broker =
            state.broker.as_ref().is_none_or(|last_label| is_replacement && *last_label != self.destination.label);
        if is_new_broker && !self.options.allow_volatile_broker && self.destination.sink_factory.can_be_volatile() {
            let Some(broker) = broker else { return Ok(DestinationAction::WaitForBroker) };
            if let Some(volatility) = &broker.volatility {
                let hint = format!("{}. To accept the risk, set allow_volatile_broker", volatility.hint);
                return Err(Error::invalid_config("broker", &volatility.message, hint).with_code("volatile_broker"));
            }
        }
        Ok(if is_replacement {
            DestinationAction::Replace(configured)
        } else {
            DestinationAction::Accept(Some(configured))
        })
    }

    /// Fails if the destination is not a broker and the outbox may have consumers, unless `force` is set. Publishing
    /// settles events, so those written to a file would never reach the consumers.
    pub fn check_local_output(&self, pipeline: &Pipeline, state: &PipelineState) -> Result<()> {
        let reason = match &state.broker {
            _ if self.options.force || self.destination.sink_factory.is_broker() => return Ok(()),
            _ if pipeline.has_custom_outbox() => {
                format!("outboxd did not create {}", pipeline.table)
            }
            Some(broker) => format!("{} has published to {broker}", pipeline.table),
            None => return Ok(()),
        };
        let message =
            format!("{reason}, and events that go to {} will never reach its consumers", self.destination.label);
        Err(Error::invalid_config("broker", message, "Use --dry-run to see the messages, or --force to consume them")
            .with_code("destination_not_broker"))
    }
}

fn build_conflict_error(
    pipeline: &Pipeline,
    recorded: &RecordedDestination,
    conflicts: Vec<(String, String)>,
) -> Error {
    let (settings, descriptions): (Vec<String>, Vec<String>) = conflicts.into_iter().unzip();
    Error::invalid_config(
        &settings[0],
        format!(
            "these settings differ from the recorded destination of {}: {}",
            pipeline.table,
            descriptions.join("; ")
        ),
        format!(
            "Use the recorded settings. To change the destination, pass --reconfigure {}, and the relays with the \
             recorded settings stop",
            recorded.get_fingerprint()
        ),
    )
    .with_code("destination_conflict")
}
