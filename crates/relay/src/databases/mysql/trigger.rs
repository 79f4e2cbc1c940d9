//! The ordering trigger on MySQL and MariaDB, where it consists of several triggers and a table.

use async_trait::async_trait;
use outboxd_client::schema;
use outboxd_core::ErrorKind;

use super::DIALECT;
use crate::Result;
use crate::catalog::Table;
use crate::databases::trigger::{
    CONCURRENT_INIT_TIMEOUT, OrderingTrigger, TRIGGER_LOCK_TIMEOUT, build_template_arguments,
};
use crate::sql::{Session, Sql, define_row, sql};

const TEMPLATE: &str = schema::get_trigger_template(outboxd_client::Dialect::MySql).unwrap();

/// The suffixes of the triggers that are on the outbox itself.
const TRIGGER_SUFFIXES: [&str; 4] = ["_lock_key", "_draw_id", "_delete_id", "_assign_id"];

/// The [`OrderingTrigger`] for MySQL and MariaDB.
pub struct MySqlTrigger;

define_row! {
    /// One of outboxd's triggers in a schema.
    struct StoredTrigger {
        name: String,
        table_name: String,
        /// Its stored body ends with a semicolon.
        has_terminator: bool,
    }
}

#[async_trait]
impl OrderingTrigger for MySqlTrigger {
    async fn is_missing(&self, session: &mut Session, table: &Table) -> Result<bool> {
        let comment_query = table.build_catalog_query(include_str!("has_comment.sql"));
        if session.fetch_optional::<()>(&comment_query).await?.is_none() {
            return Ok(false);
        }
        let mut triggers = list_triggers(session, table).await?;
        triggers.retain(|trigger| trigger.table_name == table.name);
        if !triggers.is_empty() {
            let has_suffix = |suffix: &&str| triggers.iter().any(|trigger| trigger.name.ends_with(*suffix));
            return Ok(!TRIGGER_SUFFIXES.iter().all(has_suffix));
        }
        // Without the TRIGGER privilege, information_schema shows no triggers. The error of SHOW CREATE TRIGGER still
        // distinguishes a trigger that does not exist from one that this user may not see.
        for table_name in [&table.name, &table.pipeline_id] {
            let name = format!("{}_assign_id", schema::build_trigger_prefix(table_name));
            let query = sql!("SHOW CREATE TRIGGER {name}", name = table.get_sibling(&DIALECT, &name).sql);
            match session.run_script(&query).await {
                // It is visible, so it belongs to another table.
                Ok(()) => {}
                Err(error) if error.is_permission_denied() => return Ok(false),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                // Any other error is no evidence. If the connection has failed, so does the next statement.
                Err(_) => return Ok(false),
            }
        }
        Ok(true)
    }

    /// MySQL stores the closing semicolon of a trigger that is created in a multi-statement query, and the output of
    /// `mysqldump` then has a syntax error.
    async fn is_unrestorable(&self, session: &mut Session, table: &Table) -> Result<bool> {
        let triggers = list_triggers(session, table).await?;
        Ok(triggers.iter().any(|trigger| trigger.table_name == table.name && trigger.has_terminator))
    }

    fn build_script(&self, table: &Table, _is_cursor_table: bool) -> Sql {
        Sql::join(build_create_statements(table, &schema::build_trigger_prefix(&table.name)), "\n")
    }

    async fn build_repair_hint(&self, session: &mut Session, table: &Table, alternatives: &str) -> Result<String> {
        let script = Sql::join(build_repair_statements(session, table).await?, "\n");
        Ok(format!(
            "Have an administrator run `outboxd init`, or the SQL that creates the trigger. {alternatives}.\n\n{script}"
        ))
    }

    async fn create(&self, mut session: Session, table: &Table) -> Result<()> {
        // DDL is not transactional, so two scripts must not interleave. Galera refuses GET_LOCK.
        let seconds = CONCURRENT_INIT_TIMEOUT.as_secs() as usize;
        let name = Sql::bind_text(table.to_string());
        let lock = sql!("DO GET_LOCK(concat('outboxd init ', crc32({name})), {seconds})", name, seconds);
        if let Err(error) = session.run_script(&lock).await {
            tracing::debug!("cannot exclude a concurrent init: {}", error.message());
        }
        if !self.is_missing(&mut session, table).await? && !self.is_unrestorable(&mut session, table).await? {
            return Ok(());
        }
        let lock_seconds = TRIGGER_LOCK_TIMEOUT.as_secs() as usize;
        session.run_script(&sql!("SET SESSION lock_wait_timeout = {lock_seconds}", lock_seconds)).await?;
        // One query for each statement. See `is_unrestorable`.
        for statement in build_repair_statements(&mut session, table).await? {
            session.run_script(&statement).await?;
        }
        Ok(())
    }
}

/// Returns the statements that add the triggers to the existing `table`, and replace what is left of earlier ones.
async fn build_repair_statements(session: &mut Session, table: &Table) -> Result<Vec<Sql>> {
    let triggers = list_triggers(session, table).await?;
    let mut statements = Vec::new();
    // The reverse of the order of creation keeps concurrent inserts working.
    for suffix in TRIGGER_SUFFIXES.iter().rev() {
        for trigger in &triggers {
            if trigger.table_name == table.name && trigger.name.ends_with(suffix) {
                let name = table.get_sibling(&DIALECT, &trigger.name).sql;
                statements.push(sql!("DROP TRIGGER {name};", name));
            }
        }
    }
    // A trigger's name is unique in its schema, and a table that was renamed keeps its triggers.
    let is_taken = |prefix: &str| {
        let name = format!("{prefix}_lock_key");
        triggers.iter().any(|trigger| trigger.name == name && trigger.table_name != table.name)
    };
    let base_prefix = schema::build_trigger_prefix(&table.name);
    let mut prefix = base_prefix.clone();
    let mut number = 1;
    while is_taken(&prefix) {
        number += 1;
        prefix = format!("{base_prefix}_{number}");
    }
    // MariaDB dumps a trigger's text as it was written, and a qualified name would not restore into another database.
    if let Some(schema) = &table.schema {
        statements.push(sql!("USE {schema};", schema = Sql::quote_identifier(schema, DIALECT.identifier_quote)));
    }
    let unqualified_table = Table::new(&DIALECT, None, table.name.clone());
    statements.extend(build_create_statements(&unqualified_table, &prefix));
    Ok(statements)
}

fn build_create_statements(table: &Table, prefix: &str) -> Vec<Sql> {
    let arguments = build_template_arguments(&DIALECT, table, prefix);
    TEMPLATE.split_inclusive(";\n").map(|statement| Sql::fill_template(statement.trim(), &arguments)).collect()
}

/// Lists outboxd's triggers in the schema of `table` that the session's user may see.
async fn list_triggers(session: &mut Session, table: &Table) -> Result<Vec<StoredTrigger>> {
    let template = "SELECT trigger_name, event_object_table, right(action_statement, 1) = ';' \
                    FROM information_schema.triggers \
                    WHERE event_object_schema = {schema} AND left(trigger_name, 8) = 'outboxd_'";
    session.fetch_all(&table.build_catalog_query(template)).await
}
