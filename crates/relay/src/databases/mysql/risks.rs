//! The server settings that `doctor` warns about, and the detection of managed services.

use crate::databases::hosting::HostingProvider;
use crate::sql::{Session, sql};
use crate::{Finding, Result};

const UNSAFE_SETTINGS_QUERY: &str = include_str!("unsafe_settings.sql");

/// The shortest binlog retention that is not reported.
const MIN_RETENTION_HOURS: i64 = 24;

/// Returns the settings under which a crash or a relay's downtime loses events.
pub async fn find_risks(session: &mut Session, is_cdc: bool) -> Result<Vec<Finding>> {
    let hosting = detect_hosting(session).await?;
    // In MySQL, a retention of 0 means unlimited. On Azure, it purges a file as soon as no reader has it open.
    let shortest_retention_seconds: i64 = if hosting == HostingProvider::Azure { 0 } else { 1 };
    let query = sql!(UNSAFE_SETTINGS_QUERY, is_cdc = if is_cdc { "TRUE" } else { "FALSE" }, shortest_retention_seconds);
    let mut findings = session.fetch_with(&query, |cells| hosting.parse_risk_row(UNSAFE_SETTINGS_QUERY, cells)).await?;
    if is_cdc && hosting == HostingProvider::Rds {
        findings.extend(check_rds_retention(session).await?);
    }
    Ok(findings)
}

/// Recognises a managed service by its variables, its version suffix or its own tables.
pub async fn detect_hosting(session: &mut Session) -> Result<HostingProvider> {
    let variables_query =
        "SHOW GLOBAL VARIABLES WHERE variable_name IN ('basedir', 'version', 'aurora_version', 'aad_auth_only')";
    for (name, value) in session.fetch_all::<(String, Option<String>)>(&variables_query.into()).await? {
        let Some(value) = value else { continue };
        match name.as_str() {
            "aurora_version" => return Ok(HostingProvider::Rds),
            "basedir" if value.starts_with("/rdsdbbin/") => return Ok(HostingProvider::Rds),
            "aad_auth_only" => return Ok(HostingProvider::Azure),
            "version" if value.contains("-azure") => return Ok(HostingProvider::Azure),
            "version" if value.contains("-google") => return Ok(HostingProvider::CloudSql),
            _ => {}
        }
    }
    let table_query =
        "SELECT 1 FROM information_schema.tables WHERE table_schema = 'mysql' AND table_name = 'rds_configuration'";
    let has_rds_table = session.fetch_optional::<()>(&table_query.into()).await?.is_some();
    Ok(if has_rds_table { HostingProvider::Rds } else { HostingProvider::SelfHosted })
}

/// RDS purges the binlog by a setting of its own, whose default, NULL, means as soon as possible.
async fn check_rds_retention(session: &mut Session) -> Result<Option<Finding>> {
    const RETENTION_HINT: &str = "CALL mysql.rds_set_configuration('binlog retention hours', 168);";
    let query = "SELECT value FROM mysql.rds_configuration WHERE name = 'binlog retention hours'";
    let retention_hours = match session.fetch_optional::<Option<String>>(&query.into()).await {
        Ok(hours) => hours.flatten().and_then(|hours| hours.parse::<i64>().ok()),
        Err(error) if error.is_fatal() => {
            let message =
                "this user cannot read RDS's binlog retention hours, and by default RDS purges the binlog at once";
            let hint =
                format!("GRANT SELECT ON mysql.rds_configuration to this user. To keep a week: {RETENTION_HINT}");
            return Ok(Some(Finding::new_warning("binlog_retention_unreadable", message, hint)));
        }
        Err(error) => return Err(error),
    };
    if retention_hours >= Some(MIN_RETENTION_HOURS) {
        return Ok(None);
    }
    let value = retention_hours.map_or("NULL".to_owned(), |hours| hours.to_string());
    let message = format!(
        "RDS's binlog retention hours is {value}, so the binlog is kept for less than a day, and a relay that is down \
         for longer loses its position"
    );
    Ok(Some(Finding::new_warning("short_binlog_retention", message, RETENTION_HINT)))
}
