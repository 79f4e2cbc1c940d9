//! A table's name, and checks of its definition.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::statement::{CachePolicy, Statement};
use crate::transaction::Execute;
use crate::{Dialect, Error, Result};

/// An optionally schema-qualified table name.
#[derive(Clone, Debug)]
pub struct Table {
    /// The schema, or `None` for the connection's default.
    pub schema: Option<String>,
    /// The unquoted table name.
    pub name: String,
    /// Whether [`Self::require_transactional`] has succeeded, on this value or a clone.
    is_checked: Arc<AtomicBool>,
}

impl Table {
    /// Parses `name` or `schema.name`.
    pub fn from_qualified_name(qualified_name: &str) -> Self {
        let (schema, name) = match qualified_name.split_once('.') {
            Some((schema, name)) => (Some(schema.into()), name),
            None => (None, qualified_name),
        };
        Self { schema, name: name.into(), is_checked: Arc::default() }
    }

    /// Returns the table `name` in the same schema.
    pub fn with_name(&self, name: &str) -> Self {
        Self { schema: self.schema.clone(), ..Self::from_qualified_name(name) }
    }

    /// Returns the quoted, qualified name.
    pub fn to_sql(&self, dialect: Dialect) -> String {
        self.schema.iter().chain([&self.name]).map(|part| quote_identifier(part, dialect)).collect::<Vec<_>>().join(".")
    }

    /// Whether this PostgreSQL table has the trigger that locks each row's key, and it fires in this session.
    pub async fn has_lock_trigger(&self, transaction: &mut impl Execute) -> Result<bool> {
        let mut query =
            Statement::new(Dialect::Postgres, CachePolicy::Uncached, "SELECT 1 FROM pg_trigger WHERE tgrelid = ");
        query
            .push_sql("to_regclass(")
            .bind_text(Some(self.to_sql(Dialect::Postgres)))
            .push_sql(") AND tgname = 'outboxd_lock_key'");
        query.push_sql(" AND tgenabled IN ('O', 'A') AND current_setting('session_replication_role') <> 'replica'");
        Ok(transaction.execute(&query).await? > 0)
    }

    /// Fails if the table cannot roll back, or if autocommit is off, which hides a rollback.
    ///
    /// Only MySQL needs this check, and it is skipped after the first success.
    pub async fn require_transactional(&self, transaction: &mut impl Execute) -> Result<()> {
        if transaction.get_dialect() != Dialect::MySql || self.is_checked.load(Ordering::Relaxed) {
            return Ok(());
        }
        let mut engine_query = start_condition_query();
        engine_query
            .push_sql("NOT EXISTS (SELECT 1 FROM information_schema.tables WHERE engine <> 'InnoDB' AND table_name = ")
            .bind_text(Some(&self.name))
            .push_sql(" AND table_schema = coalesce(")
            .bind_text(self.schema.as_ref())
            .push_sql(", database()))");
        if transaction.execute(&engine_query).await? == 0 {
            return Err(Error::NotTransactional(self.name.clone()));
        }
        if transaction.execute(start_condition_query().push_sql("@@autocommit")).await? == 0 {
            return Err(Error::Invalid(
                "with autocommit off, a transaction that a deadlock has rolled back looks like a new one; \
                 have the pool run SET autocommit = 1 on each connection"
                    .into(),
            ));
        }
        self.is_checked.store(true, Ordering::Relaxed);
        Ok(())
    }
}

/// Starts a MySQL query whose affected row count is 1 if the appended condition is true, and otherwise 0.
///
/// Adapters return only that count, which MySQL reports for a `SELECT` only if it has an `INTO` clause.
fn start_condition_query<'a>() -> Statement<'a> {
    Statement::new(Dialect::MySql, CachePolicy::Uncached, "SELECT 1 INTO @outboxd FROM DUAL WHERE ")
}

/// Quotes and escapes the identifier `name` for `dialect`.
pub fn quote_identifier(name: &str, dialect: Dialect) -> String {
    if dialect == Dialect::MySql {
        format!("`{}`", name.replace('`', "``"))
    } else {
        format!("\"{}\"", name.replace('"', "\"\""))
    }
}
