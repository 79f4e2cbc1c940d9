//! What `doctor` reports about the server.

use crate::databases::hosting::HostingProvider;
use crate::sql::{Session, Sql, sql};
use crate::{Finding, Result};

const UNSAFE_SETTINGS_QUERY: &str = include_str!("unsafe_settings.sql");
const INACTIVE_SLOTS_QUERY: &str = include_str!("inactive_slots.sql");

/// Returns the unsafe settings, old prepared transactions, and inactive replication slots other than `own_slot`.
pub async fn find_risks(session: &mut Session, is_cdc: bool, own_slot: Option<&str>) -> Result<Vec<Finding>> {
    let hosting = detect_hosting(session).await?;
    let settings_query = sql!(UNSAFE_SETTINGS_QUERY, is_cdc = if is_cdc { "TRUE" } else { "FALSE" });
    let mut findings =
        session.fetch_with(&settings_query, |cells| hosting.parse_risk_row(UNSAFE_SETTINGS_QUERY, cells)).await?;
    let slots_query = sql!(INACTIVE_SLOTS_QUERY, slot = Sql::bind_optional_text(own_slot));
    match session.fetch_with(&slots_query, |cells| hosting.parse_risk_row(INACTIVE_SLOTS_QUERY, cells)).await {
        Ok(slot_findings) => findings.extend(slot_findings),
        // Aurora refuses WAL functions unless logical replication is on, and polling does not need them.
        Err(error) if !is_cdc && error.is_fatal() => {}
        Err(error) => return Err(error),
    }
    Ok(findings)
}

/// Recognises a managed service by its administrator role.
pub async fn detect_hosting(session: &mut Session) -> Result<HostingProvider> {
    let query = "SELECT rolname::text FROM pg_roles \
                 WHERE rolname IN ('rds_superuser', 'azure_pg_admin', 'cloudsqlsuperuser')";
    let role = session.fetch_optional::<String>(&query.into()).await?;
    Ok(match role.as_deref() {
        Some("rds_superuser") => HostingProvider::Rds,
        Some("azure_pg_admin") => HostingProvider::Azure,
        Some(_) => HostingProvider::CloudSql,
        None => HostingProvider::SelfHosted,
    })
}
