//! The ordering trigger on PostgreSQL.

use async_trait::async_trait;
use outboxd_client::schema;

use super::DIALECT;
use crate::Result;
use crate::catalog::Table;
use crate::databases::trigger::{
    CONCURRENT_INIT_TIMEOUT, OrderingTrigger, TRIGGER_LOCK_TIMEOUT, build_template_arguments,
};
use crate::sql::{Session, Sql, sql};

const TEMPLATE: &str = schema::get_trigger_template(outboxd_client::Dialect::Postgres).unwrap();

/// The [`OrderingTrigger`] for PostgreSQL.
pub struct PostgresTrigger;

#[async_trait]
impl OrderingTrigger for PostgresTrigger {
    async fn is_missing(&self, session: &mut Session, table: &Table) -> Result<bool> {
        let query = table.build_catalog_query(include_str!("lacks_trigger.sql"));
        Ok(session.fetch_optional::<()>(&query).await?.is_some())
    }

    fn build_script(&self, table: &Table, is_cursor_table: bool) -> Sql {
        let arguments = build_template_arguments(&DIALECT, table, &schema::build_trigger_prefix(&table.name));
        let mut scripts = vec![Sql::fill_template(TEMPLATE, &arguments)];
        if is_cursor_table {
            scripts.push(Sql::fill_template(schema::XID_TRIGGER_TEMPLATE, &arguments));
        }
        Sql::join(scripts, "\n")
    }

    async fn build_repair_hint(&self, _session: &mut Session, _table: &Table, alternatives: &str) -> Result<String> {
        Ok(format!("Run `outboxd init` as the table's owner, which adds it. {alternatives}"))
    }

    async fn create(&self, mut session: Session, table: &Table) -> Result<()> {
        let is_cursor_table = table.has_cursor_column(&mut session).await?;
        let script = self.build_script(table, is_cursor_table);
        let lock_seconds = TRIGGER_LOCK_TIMEOUT.as_secs() as usize;
        session.begin(CONCURRENT_INIT_TIMEOUT).await?;
        session.run_script(&"SELECT pg_advisory_xact_lock(hashtextextended('outboxd init', 0))".into()).await?;
        session.run_script(&sql!("SET LOCAL lock_timeout = '{lock_seconds}s'; {script}", lock_seconds, script)).await?;
        session.commit().await
    }
}
