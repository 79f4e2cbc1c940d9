//! Finds what would stop delivery or lose events, without publishing or changing anything.

mod competing_writer;
mod health;
mod table_size;

use std::sync::Arc;

use outboxd_core::{Error, SinkCapabilities};

use super::Admin;
use crate::brokers::Destination;
use crate::discovery::PipelineLocation;
use crate::pipeline::{Pipeline, list_topics};
use crate::preflight::{self, DestinationCheck, Severity, Violation};
use crate::store::PipelineState;
use crate::{Config, Finding, Result, RunOptions, databases};

/// Checks the settings, the database and the broker. Findings that stop delivery come first.
pub async fn doctor(config: &Config, destination: Option<&Destination>, options: &RunOptions) -> Vec<Finding> {
    let mut context = DoctorContext { config, findings: Vec::new(), fatal_violations: Vec::new() };
    let database_checks = async {
        let result = context.check_database(destination, options).await;
        context.record_findings(result.map(|()| None));
    };
    let ((), broker_findings) = tokio::join!(database_checks, check_broker(config, destination));
    context.findings.extend(broker_findings);
    context.findings.sort_by_key(|finding| !finding.stops_delivery);
    context.findings
}

struct DoctorContext<'a> {
    config: &'a Config,
    findings: Vec<Finding>,
    /// The fatal violations and errors that `findings` includes.
    fatal_violations: Vec<Violation>,
}

impl DoctorContext<'_> {
    /// Continues after a failed check where possible, so that one run reports every problem.
    async fn check_database(&mut self, destination: Option<&Destination>, options: &RunOptions) -> Result<()> {
        let sink_capabilities = destination
            .map_or(SinkCapabilities::KEYED_RECORD, |destination| destination.sink_factory.get_capabilities());
        let mut session = databases::connect(&self.config.database, false).await?;
        let location = PipelineLocation::find(&mut session, self.config).await?;
        let config = &location.apply_stored_capture_settings(&mut session, self.config).await?;
        let pipeline = Arc::new(location.discover(&mut session, config, Arc::default()).await?);
        let violations = preflight::check_for_relay(&mut session, config, &pipeline, sink_capabilities, options).await;
        if let Ok(violations) = &violations {
            let is_fatal = |violation: &&Violation| violation.severity == Severity::Fatal;
            self.fatal_violations.extend(violations.list.iter().filter(is_fatal).cloned());
        }
        self.record_findings(violations.map(|violations| violations.into_findings()));
        if let Some(retention) = &options.retention
            && let Err(error) = retention.check_archive()
        {
            self.findings.push(Finding::new_warning(error.code(), error.message(), error.hint().unwrap_or_default()));
        }
        if let Some(log) = databases::find_cdc_log(config)?
            && let Err(error) = log.require_no_other_reader(&mut session, &pipeline).await
        {
            self.findings.push(Finding::new_error(
                error.code(),
                error.message(),
                "The relay then takes over the slot automatically",
            ));
        }
        self.record_findings(pipeline.list_warnings(&mut session).await);
        let admin = &mut Admin::from_session(session, pipeline, config).await?;
        let status = admin.get_status(options.limits.max_attempts).await?;
        let state = admin.read_state().await?;
        self.findings.extend(health::check_status(&status, admin));
        if let Some(destination) = destination.filter(|destination| destination.sink_factory.is_broker()) {
            let destination_check = DestinationCheck { config, destination, options };
            self.record_findings(check_destination(&destination_check, &admin.pipeline, &state).await.map(|()| None));
        }
        let slot = status.log.and_then(|log| log.slot);
        self.record_risks(find_server_risks(admin, config, slot.as_deref()).await);
        let Some(outbox) = admin.pipeline.get_outbox().cloned() else { return Ok(()) };
        self.record_risks(competing_writer::detect_competing_writer(admin, &outbox, &state).await);
        self.record_risks(
            table_size::check_table_sizes(&mut admin.session, &outbox, &state, options.retention.as_ref()).await,
        );
        Ok(())
    }

    /// Records the findings of a check that the relay also runs, so an error becomes a finding that stops delivery.
    fn record_findings(&mut self, result: Result<impl IntoIterator<Item = Finding>>) {
        let error = match result {
            Ok(findings) => return self.findings.extend(findings),
            Err(error) => error,
        };
        // A precondition that does not hold also fails the later checks that rely on it.
        if self.fatal_violations.iter().any(|violation| has_same_cause(violation, &error)) {
            return;
        }
        self.fatal_violations.extend(Violation::from_error(error.clone()).ok());
        let hint = error.hint().unwrap_or_default();
        self.findings.push(match error.setting() {
            Some(setting) => {
                Finding::new_error(error.code(), error.message(), format!("{hint} (the setting is {setting})"))
            }
            None if error.is_transient() => Finding::new_error(
                error.code(),
                format!("cannot use {}: {}", self.config.database, error.message()),
                build_connection_hint("database"),
            ),
            None => Finding::new_error(error.code(), error.message(), hint),
        });
    }

    /// Records the findings of an advisory check, so an error becomes a warning.
    fn record_risks(&mut self, result: Result<impl IntoIterator<Item = Finding>>) {
        match result {
            Ok(findings) => self.findings.extend(findings),
            Err(error) => self.findings.push(Finding::new_warning(
                "check_failed",
                format!("a check could not be made: {}", error.message()),
                error.hint().unwrap_or("Run `outboxd doctor` again"),
            )),
        }
    }
}

/// Whether `error` reports `violation` again.
fn has_same_cause(violation: &Violation, error: &Error) -> bool {
    let has_specific_code =
        error.code() != error.kind().as_str() && !matches!(error.code(), "permission_denied" | "statement_failed");
    if has_specific_code || error.setting().is_some() {
        violation.code == error.code() && violation.setting.as_deref() == error.setting()
    } else {
        // This error is from the database server, and only the server's text identifies the object.
        violation.message.starts_with(error.message())
    }
}

async fn find_server_risks(admin: &mut Admin, config: &Config, own_slot: Option<&str>) -> Result<Vec<Finding>> {
    let is_cdc = admin.pipeline.is_cdc;
    databases::find_driver(&config.database)?.find_risks(&mut admin.session, is_cdc, own_slot).await
}

/// Fails if a relay with the settings of `destination_check` would refuse to start.
async fn check_destination(
    destination_check: &DestinationCheck<'_>,
    pipeline: &Pipeline,
    state: &PipelineState,
) -> Result<()> {
    let probe = destination_check.destination.sink_factory.probe(&list_topics(destination_check.config)).await;
    destination_check.run(pipeline, state, Some(&probe)).map(drop)
}

async fn check_broker(config: &Config, destination: Option<&Destination>) -> Vec<Finding> {
    let Some(Destination { label, sink_factory }) = destination else { return Vec::new() };
    sink_factory.check_durability(&list_topics(config)).await.unwrap_or_else(|error| {
        vec![Finding::new_error(error.code(), format!("cannot use {label}: {error}"), build_connection_hint("broker"))]
    })
}

fn build_connection_hint(server: &str) -> String {
    format!(
        "If the {server} is down, start it, and a running relay resumes automatically. \
         If the setting `{server}` or the login is wrong, correct it and restart the relay"
    )
}

#[cfg(test)]
mod tests {
    use outboxd_core::ErrorKind;

    use super::*;

    fn is_duplicate(first_error: Error, second_error: Error) -> bool {
        has_same_cause(&Violation::from_error(first_error).unwrap(), &second_error)
    }

    #[test]
    fn code_and_setting_identify_a_cause_whatever_the_message() {
        let build_error = |code, message: &str| Error::needs_operator(code, message, "hint");
        assert!(is_duplicate(build_error("first_code", "a"), build_error("first_code", "b")));
        assert!(!is_duplicate(build_error("first_code", "a"), build_error("second_code", "a")));
        let build_config_error = |setting: &str| Error::invalid_config(setting, "message", "hint");
        assert!(is_duplicate(build_config_error("topic"), build_config_error("topic")));
        assert!(!is_duplicate(build_config_error("topic"), build_config_error("table")));
    }

    #[test]
    fn server_errors_about_different_objects_are_not_duplicates() {
        let build_error =
            |table: &str| Error::new(ErrorKind::PermissionDenied, format!("permission denied for {table}"));
        assert!(is_duplicate(build_error("outboxd_held"), build_error("outboxd_held")));
        assert!(!is_duplicate(build_error("outboxd_held"), build_error("outboxd_state")));
        let build_statement_error = |message: &str| Error::needs_operator("statement_failed", message, "hint");
        assert!(!is_duplicate(build_statement_error("no column a"), build_statement_error("no column b")));
    }
}
