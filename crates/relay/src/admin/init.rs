//! Creates the outbox, the state tables and the inbox, or builds the SQL that creates them.

use outboxd_client::schema;

use crate::catalog::{SessionInfo, Table};
use crate::databases::OrderingTrigger;
use crate::discovery::{discover_pipeline, find_outbox_table};
use crate::outbox::{Cursor, Outbox};
use crate::pipeline::Pipeline;
use crate::preflight::{self, Severity};
use crate::sql::{Dialect, Session, Sql, sql};
use crate::store::{PipelineState, StateTables, read_cdc_checkpoint};
use crate::{AfterPublish, Config, Finding, Format, Ordering, Result, cdc, databases};

/// What [`init`] created and found.
pub struct InitResult {
    /// The name of the outbox table.
    pub table: String,
    /// Descriptions of the created objects. Empty if all of them existed.
    pub created_objects: Vec<String>,
    /// Lines that describe how the outbox will be read.
    pub summary_lines: Vec<String>,
    /// Warnings about the table and the server.
    pub findings: Vec<Finding>,
    /// Whether a relay needs the `topic` setting, because the table does not have outboxd's standard columns.
    pub needs_topic: bool,
    /// Whether the first run needs a start position, because the table records no progress.
    pub needs_start: bool,
}

/// Creates what is missing, and changes no table that it did not create.
pub async fn init(config: &Config) -> Result<InitResult> {
    let log = databases::find_cdc_log(config)?;
    let mut session = databases::connect(&config.database, true).await?;
    let existing_table = find_outbox_table(&mut session, config).await?;
    let is_new_table = existing_table.is_none();
    let scripts = list_missing_tables(&mut session, config, existing_table).await?;
    let mut created_objects = create_tables(&mut session, config, scripts).await?;
    let pipeline = discover_pipeline(&mut session, config).await?;
    PipelineState::read(&mut session, &pipeline).await?;
    let mut findings = Vec::new();
    if let Some(trigger) = databases::find_driver(&config.database)?.get_ordering_trigger()
        && let Some(outbox) = pipeline.get_outbox()
        && needs_trigger(&mut session, config, outbox, trigger, is_new_table).await?
    {
        let description = format!("the ordering trigger of {}", outbox.table);
        match create_trigger(config, &outbox.table, trigger).await {
            Ok(()) if is_new_table => {}
            Ok(()) => created_objects.push(description),
            Err(error) => findings.push(Finding::new_warning(
                "trigger_creation_failed",
                format!("cannot create {description}: {}", error.message()),
                "Everything else has been created, and `outboxd init` can be run again",
            )),
        }
    }
    findings.extend(check_preconditions(&mut session, config, &pipeline).await?);
    if let Some(log) = log {
        created_objects.extend(cdc::initialize(&mut session, config, &pipeline, log).await?);
    }
    let summary_lines = pipeline.describe();
    findings.extend(pipeline.list_warnings(&mut session).await?);
    let needs_topic = pipeline.has_custom_outbox();
    let needs_start = pipeline.relies_on_log() && !pipeline.has_marker_column();
    Ok(InitResult {
        table: pipeline.table.to_string(),
        created_objects,
        summary_lines,
        findings,
        needs_topic,
        needs_start,
    })
}

/// Fails if any violation is [`Severity::Fatal`], and otherwise returns the violations as warnings.
async fn check_preconditions(session: &mut Session, config: &Config, pipeline: &Pipeline) -> Result<Vec<Finding>> {
    let mut violations = preflight::check(session, config, pipeline).await?;
    let findings: Vec<Finding> = violations
        .list
        .extract_if(.., |violation| violation.severity != Severity::Fatal)
        .map(|violation| Finding::new_warning(violation.code, violation.message, violation.hint))
        .collect();
    violations.enforce()?;
    Ok(findings)
}

async fn needs_trigger(
    session: &mut Session,
    config: &Config,
    outbox: &Outbox,
    trigger: &dyn OrderingTrigger,
    is_new_table: bool,
) -> Result<bool> {
    if !outbox.has_standard_columns
        || !outbox.row_decoder.mapping.get_id_column().is_auto_increment
        || config.ordering == Ordering::BestEffort
    {
        return Ok(false);
    }
    // The log already has commit order, and the writers of such a table do not expect to wait for each other.
    let uses_cdc = match config.capture {
        Some(_) => outbox.is_cdc,
        None => read_cdc_checkpoint(session, &outbox.table).await?.is_some(),
    };
    let is_missing = (is_new_table || !uses_cdc) && trigger.is_missing(session, &outbox.table).await?;
    Ok(is_missing || trigger.is_unrestorable(session, &outbox.table).await?)
}

/// Creates or repairs the ordering trigger, on a separate connection.
async fn create_trigger(config: &Config, table: &Table, trigger: &dyn OrderingTrigger) -> Result<()> {
    let session = databases::connect(&config.database, false).await?;
    trigger.create(session, table).await
}

/// Returns the SQL for a migration tool: the state tables, and the outbox unless the application defines its own.
///
/// If the database is unreachable, the script is for an empty database.
pub async fn build_init_script(config: &Config) -> Result<String> {
    let dialect = databases::find_driver(&config.database)?.get_dialect();
    // Names stay as they were given, since a migration runs in other schemas too.
    let mut table = Table::from_name(dialect, &SessionInfo::default(), &config.table);
    let mut is_custom_table = config.changes.is_some() || config.format == Format::Debezium;
    match databases::connect(&config.database, false).await {
        Ok(mut session) => {
            if let Some(existing_table) = Table::find(&mut session, &config.get_qualified_table()).await? {
                is_custom_table = !existing_table.has_standard_columns(&mut session).await?;
                table =
                    Table::new(dialect, existing_table.schema.filter(|_| table.schema.is_some()), existing_table.name);
            }
        }
        Err(error) => tracing::info!(
            code = "database_unavailable",
            cause = error.code(),
            "printing every table, since the database cannot be queried: {}",
            error.message()
        ),
    }
    let outbox_script = if is_custom_table {
        None
    } else {
        Some(build_outbox_script(config, dialect, &table, table.get_index_identifier(dialect))?)
    };
    let locks_script = plan_locks_table(dialect, &table).filter(|_| !is_custom_table).map(|(_, script)| script);
    let has_trigger = !is_custom_table && config.ordering == Ordering::Strict;
    let is_cursor_table = find_cursor(config)?.is_some();
    let trigger = databases::find_driver(&config.database)?.get_ordering_trigger().filter(|_| has_trigger);
    let trigger_script = trigger.map(|trigger| trigger.build_script(&table, is_cursor_table));
    let state_scripts =
        StateTables::for_outbox(dialect, &table).build_create_scripts(dialect).map(|(_, script)| script);
    let log = databases::find_cdc_log(config)?.filter(|_| config.changes.is_none() && config.adopted.is_none());
    let log_script = log.and_then(|log| log.build_setup_script(&table));
    let scripts =
        outbox_script.into_iter().chain(locks_script).chain(state_scripts).chain(trigger_script).chain(log_script);
    Ok(Sql::join(scripts, "\n").to_string())
}

/// Creates the inbox, and nothing else. Returns its name if it was missing.
pub async fn init_inbox(config: &Config) -> Result<Option<String>> {
    let mut session = databases::connect(&config.database, true).await?;
    let outbox =
        Table::from_name(session.dialect, &SessionInfo::read(&mut session).await?, &config.get_qualified_table());
    let (inbox, script) = plan_inbox_table(session.dialect, &outbox);
    let scripts = if inbox.exists(&mut session).await? { Vec::new() } else { vec![(inbox, script)] };
    Ok(create_tables(&mut session, config, scripts).await?.pop())
}

/// Returns the SQL of [`init_inbox`], for a migration tool.
pub fn build_inbox_script(config: &Config) -> Result<String> {
    let dialect = databases::find_driver(&config.database)?.get_dialect();
    let outbox = Table::from_name(dialect, &SessionInfo::default(), &config.table);
    let (_, script) = plan_inbox_table(dialect, &outbox);
    Ok(script.to_string())
}

/// Runs each table's script, and returns the names of the tables that this call created.
async fn create_tables(session: &mut Session, config: &Config, scripts: Vec<(Table, Sql)>) -> Result<Vec<String>> {
    let mut created_objects = Vec::new();
    for (table, script) in scripts {
        match session.run_script(&sql!(session.dialect.atomic_script, script)).await {
            Ok(()) => created_objects.push(table.to_string()),
            Err(error) if error.is_fatal() => {
                *session = databases::connect(&config.database, false).await?;
                // Another `init` may have won the race.
                if !table.exists(session).await? {
                    let hint =
                        "Connect as a user who may create tables there, or run what `outboxd init --print` shows";
                    return Err(error.escalate("table_creation_failed", format!("cannot create {table}"), hint));
                }
            }
            Err(error) => return Err(error),
        }
    }
    Ok(created_objects)
}

async fn list_missing_tables(
    session: &mut Session,
    config: &Config,
    existing_table: Option<Table>,
) -> Result<Vec<(Table, Sql)>> {
    let dialect = session.dialect;
    let mut scripts = Vec::new();
    let table = match existing_table {
        Some(table) => table,
        None if config.format == Format::Debezium => return Ok(Vec::new()),
        None => {
            let table = Table::from_name(dialect, &SessionInfo::read(session).await?, &config.get_qualified_table());
            let index_name = table.choose_index_name(session).await?;
            scripts.push((table.clone(), build_outbox_script(config, dialect, &table, index_name)?));
            table
        }
    };
    StateTables::for_outbox(dialect, &table).require_held_table_if_in_use(session).await?;
    let is_standard_table = !scripts.is_empty() || table.has_standard_columns(session).await?;
    let locks = plan_locks_table(dialect, &table).filter(|_| is_standard_table);
    for (table, script) in
        locks.into_iter().chain(StateTables::for_outbox(dialect, &table).build_create_scripts(dialect))
    {
        if !table.exists(session).await? {
            scripts.push((table, script));
        }
    }
    Ok(scripts)
}

/// The cursor of a new outbox, unless its rows are to be marked or deleted.
fn find_cursor(config: &Config) -> Result<Option<&'static dyn Cursor>> {
    let keeps_rows = matches!(config.after_publish, None | Some(AfterPublish::Keep));
    Ok(databases::find_driver(&config.database)?.get_cursor().filter(|_| keeps_rows))
}

fn build_outbox_script(config: &Config, dialect: &Dialect, table: &Table, index_name: Sql) -> Result<Sql> {
    let template = find_cursor(config)?.map_or(dialect.create_outbox, |cursor| cursor.get_create_outbox_template());
    Ok(sql!(template, table = &table.sql, index = index_name))
}

fn plan_locks_table(dialect: &Dialect, outbox: &Table) -> Option<(Table, Sql)> {
    let locks = outbox.get_sibling(dialect, schema::LOCKS_TABLE);
    schema::get_locks_template(dialect.client_dialect)
        .map(|template| (locks.clone(), sql!(template, table = &locks.sql)))
}

fn plan_inbox_table(dialect: &Dialect, outbox: &Table) -> (Table, Sql) {
    let inbox = outbox.get_sibling(dialect, schema::DEFAULT_INBOX_TABLE);
    let age_index =
        Sql::quote_identifier(&schema::build_age_index_name(schema::DEFAULT_INBOX_TABLE), dialect.identifier_quote);
    (inbox.clone(), sql!(schema::get_inbox_template(dialect.client_dialect), table = &inbox.sql, age_index))
}
