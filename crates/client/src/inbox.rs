//! Deduplicates events by recording their ids in the consumer's transaction.

use std::time::Duration;

use crate::driver_error::DriverErrorKind;
use crate::statement::{CachePolicy, Statement};
use crate::table::Table;
use crate::transaction::{Execute, build_guarded_statement, poll_once};
use crate::{BlockingTransaction, Dialect, Error, Result, Transaction, schema};

/// The size of the inbox's `consumer` and `event_id` columns.
const MAX_ID_BYTES: usize = 255;

/// The events that one consumer has handled, in the table that `outboxd init --inbox` creates.
///
/// ```
/// # use outboxd_client::{Claim, Inbox};
/// async fn bill(pool: &sqlx::PgPool, inbox: &Inbox, event_id: &str) -> Result<(), Box<dyn std::error::Error>> {
///     let mut transaction = pool.begin().await?;
///     if inbox.claim(&mut transaction, event_id).await? == Claim::First {
///         sqlx::query("INSERT INTO invoices (order_id) VALUES (42)").execute(&mut *transaction).await?;
///     }
///     Ok(transaction.commit().await?)
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Inbox {
    consumer: String,
    table: Table,
}

/// Whether a consumer has handled an event before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a duplicate must not be handled again"]
pub enum Claim {
    /// The event is new. Handle it in this transaction.
    First,
    /// The event is a duplicate. Acknowledge it without handling it.
    Repeat,
}

impl Inbox {
    /// Creates the inbox of `consumer`. All instances of a consumer use the same name, and it must never change.
    pub fn new(consumer: impl Into<String>) -> Self {
        Self { consumer: consumer.into(), table: Table::from_qualified_name(schema::DEFAULT_INBOX_TABLE) }
    }

    /// Sets the table to `name` or `schema.name`, spelled exactly as in the database. The default is `outboxd_inbox`.
    #[must_use]
    pub fn table(self, name: &str) -> Self {
        Self { table: Table::from_qualified_name(name), ..self }
    }

    /// The name that was given to [`Self::new`].
    pub fn consumer(&self) -> &str {
        &self.consumer
    }

    /// Records the event as handled, if the transaction commits. Call it before the handler's work.
    ///
    /// `event_id` is the message's header `dedup_id`, or else `id`. It has 1 to 255 bytes, which are compared exactly.
    /// If another transaction has claimed it and is still open, this waits until that transaction ends.
    pub async fn claim(&self, transaction: &mut impl Transaction, event_id: &str) -> Result<Claim> {
        self.insert_claim(transaction, event_id).await
    }

    /// [`Self::claim`] for a blocking driver.
    pub fn claim_blocking(&self, transaction: &mut impl BlockingTransaction, event_id: &str) -> Result<Claim> {
        poll_once(self.insert_claim(transaction, event_id))
    }

    /// Deletes up to 1,000 of this consumer's claims that are older than `age`, and returns the count. Commit, and call
    /// it again until it returns 0.
    ///
    /// An event whose claim was deleted is handled again if it is redelivered, so keep claims for longer than the
    /// broker and the outbox keep events. Nothing is deleted unless you call this.
    pub async fn prune(&self, transaction: &mut impl Transaction, age: Duration) -> Result<u64> {
        self.delete_old_claims(transaction, age).await
    }

    /// [`Self::prune`] for a blocking driver.
    pub fn prune_blocking(&self, transaction: &mut impl BlockingTransaction, age: Duration) -> Result<u64> {
        poll_once(self.delete_old_claims(transaction, age))
    }

    /// The SQL that creates the table, for your migration tool.
    pub fn schema(&self, dialect: Dialect) -> String {
        schema::render_template(schema::get_inbox_template(dialect), &self.table, dialect)
    }

    async fn insert_claim(&self, transaction: &mut impl Execute, event_id: &str) -> Result<Claim> {
        for (description, text) in [("a consumer's name", &*self.consumer), ("an event's id", event_id)] {
            if !is_valid_id(text) {
                return Err(Error::Invalid(format!("{description} must have 1 to {MAX_ID_BYTES} bytes, and no NUL")));
            }
        }
        self.table.require_transactional(transaction).await?;
        let dialect = transaction.get_dialect();
        let mut statement = build_guarded_statement(transaction, CachePolicy::Cached).await?;
        statement
            .push_sql("INSERT INTO ")
            .push_sql(&self.table.to_sql(dialect))
            .push_sql(" (consumer, event_id) VALUES (");
        statement.bind_text(Some(&self.consumer)).push_sql(", ").bind_text(Some(event_id)).push_sql(")");
        // On MySQL the affected row count depends on the driver, and INSERT IGNORE hides other errors too. A duplicate
        // key error aborts only its own statement there, so it is safe to catch.
        let is_first = if dialect == Dialect::MySql {
            match transaction.execute(&statement).await {
                Err(driver_error) if driver_error.kind == DriverErrorKind::UniqueViolation => false,
                Err(driver_error) => return Err(driver_error.into()),
                Ok(_) => true,
            }
        } else {
            transaction.execute(statement.push_sql(" ON CONFLICT (consumer, event_id) DO NOTHING")).await? > 0
        };
        Ok(if is_first { Claim::First } else { Claim::Repeat })
    }

    async fn delete_old_claims(&self, transaction: &mut impl Execute, age: Duration) -> Result<u64> {
        const MAX_CLAIM_AGE: Duration = Duration::from_secs(100 * 365 * 86_400);
        let dialect = transaction.get_dialect();
        let seconds = age.min(MAX_CLAIM_AGE).as_secs_f64().ceil();
        let cutoff = match dialect {
            Dialect::Postgres => format!("now() - interval '{seconds} seconds'"),
            Dialect::MySql => format!("UTC_TIMESTAMP(6) - INTERVAL {seconds} SECOND"),
            Dialect::Sqlite => format!("strftime('%Y-%m-%d %H:%M:%f', 'now', '-{seconds} seconds')"),
        };
        let table = self.table.to_sql(dialect);
        let (sql_prefix, sql_suffix) = match dialect {
            // A ctid is unique only within one partition. The first condition gives a TID scan, the second is exact.
            Dialect::Postgres => (
                format!("WITH batch AS (SELECT tableoid, ctid FROM {table} WHERE "),
                format!(
                    ") DELETE FROM {table} WHERE ctid = ANY (ARRAY (SELECT ctid FROM batch)) \
                     AND (tableoid, ctid) IN (SELECT tableoid, ctid FROM batch)"
                ),
            ),
            Dialect::MySql => (format!("DELETE FROM {table} WHERE "), String::new()),
            Dialect::Sqlite => (
                format!(
                    "DELETE FROM {table} WHERE (consumer, event_id) IN (SELECT consumer, event_id FROM {table} WHERE "
                ),
                ")".to_owned(),
            ),
        };
        let mut statement = Statement::new(dialect, CachePolicy::Uncached, format!("{sql_prefix}consumer = "));
        statement
            .bind_text(Some(&self.consumer))
            .push_sql(&format!(" AND claimed_at < {cutoff} ORDER BY claimed_at LIMIT 1000{sql_suffix}"));
        Ok(transaction.execute(&statement).await?)
    }
}

/// Whether the inbox can store `id`. Outside strict mode, MySQL would truncate a longer id and confuse it with another.
pub fn is_valid_id(id: &str) -> bool {
    (1..=MAX_ID_BYTES).contains(&id.len()) && !id.contains('\0')
}
