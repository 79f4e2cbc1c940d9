//! Moves outboxd's tables from stored format 1 to format 2.

use outboxd_core::Error;

use crate::catalog::{SessionInfo, Table};
use crate::discovery::find_outbox_table;
use crate::format_version::FORMAT_VERSION;
use crate::sql::{Dialect, Session, Sql, sql};
use crate::store::{LastRun, StateTables};
use crate::{Config, Result, databases};

/// Upgrades the tables in the outbox's schema, which all outboxes there share. Relays may keep running.
///
/// Returns false if they are missing, or in the latest format already.
pub async fn upgrade(config: &Config) -> Result<bool> {
    let session = &mut databases::connect(&config.database, false).await?;
    let Some(table) = find_outbox_table(session, config).await? else { return Ok(false) };
    let tables = StateTables::for_outbox(session.dialect, &table);
    if !tables.state.exists(session).await? || tables.read_format_version(session).await? == FORMAT_VERSION {
        return Ok(false);
    }
    require_no_older_leaders(session, &tables).await?;
    let script = sql!(session.dialect.atomic_script, script = build_script(session.dialect, &tables));
    match session.run_script(&script).await {
        Err(error) if error.is_fatal() => Err(error.escalate(
            "upgrade_failed",
            format!("cannot upgrade {}", tables.state),
            "Connect as the table's owner, or run what `outboxd init --upgrade --print` shows",
        )),
        Err(error) if error.is_transient() => Err(error.escalate(
            "upgrade_interrupted",
            format!("cannot upgrade {}", tables.state),
            "Run it again when no backup or long transaction uses that table",
        )),
        result => result.map(|()| true),
    }
}

/// The SQL of [`upgrade`], for a migration tool.
pub fn build_upgrade_script(config: &Config) -> Result<String> {
    let dialect = databases::find_driver(&config.database)?.get_dialect();
    let table = Table::from_name(dialect, &SessionInfo::default(), &config.table);
    Ok(build_script(dialect, &StateTables::for_outbox(dialect, &table)).to_string())
}

fn build_script(dialect: &Dialect, tables: &StateTables) -> Sql {
    let upgrade_state = sql!(dialect.upgrade_state, table = &tables.state.sql);
    Sql::join([tables.build_discarded_upgrade_script(dialect), upgrade_state], "\n")
}

/// Fails if a leader supports only format 1, because it could not restart after the upgrade. Such a relay records no
/// table with its lease.
async fn require_no_older_leaders(session: &mut Session, tables: &StateTables) -> Result<()> {
    let template = "SELECT leader, outbox, last_run FROM {state} WHERE leader IS NOT NULL AND lease_until > {now}";
    let query = sql!(template, state = &tables.state.sql, now = session.dialect.current_time_micros);
    let mut leaders = Vec::new();
    for (leader, outbox, last_run) in session.fetch_all::<(String, String, Option<String>)>(&query).await? {
        if LastRun::parse(last_run.as_deref()).table.is_none() {
            leaders.push(format!("{leader} ({outbox})"));
        }
    }
    if leaders.is_empty() {
        return Ok(());
    }
    Err(Error::needs_operator(
        "outdated_relay",
        format!("a relay that knows only format 1 has the lease: {}", leaders.join(", ")),
        "Upgrade every relay of this schema, standbys included, and run `outboxd init --upgrade` again",
    ))
}
