//! Bounds MySQL's `outboxd_locks`, which gains a row for each key that is written. The rows hold no state.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outboxd_client::schema;

use crate::catalog::Table;
use crate::pipeline::Pipeline;
use crate::sql::{Session, Sql, Value, define_row, sql};
use crate::{Address, Result, databases};

/// A smaller table is not cleaned up, because a writer locks an existing row faster than it inserts one.
const MAX_ROW_COUNT: usize = 10_000;
/// Rows per transaction. A writer of one of their keys waits until it commits.
const BATCH_ROW_COUNT: usize = 200;
const CLEANUP_INTERVAL: Duration = Duration::from_secs(60);
/// The server ends the transaction of a relay that is frozen for this long.
const IDLE_TRANSACTION_TIMEOUT: Duration = Duration::from_secs(2);

define_row! {
    /// The primary key of a row of `outboxd_locks`.
    struct LockKey {
        aggregate_type: Vec<u8>,
        aggregate_id: Vec<u8>,
    }
}

/// Cleans up periodically on a separate connection, until dropped. Returns at once if the outbox has no locks table.
pub async fn run(database: Address, pipeline: Arc<Pipeline>) {
    let Some(outbox) = pipeline.get_outbox() else { return };
    let Ok(dialect) = databases::find_driver(&database).map(|driver| driver.get_dialect()) else { return };
    if !outbox.has_standard_columns || schema::get_locks_template(dialect.client_dialect).is_none() {
        return;
    }
    let locks = outbox.table.get_sibling(dialect, schema::LOCKS_TABLE);
    loop {
        // Publishing does not depend on this. `doctor` reports a table that keeps growing, with the missing grant.
        if let Err(error) = delete_idle_locks(&database, &locks).await {
            tracing::debug!("cannot delete rows of {locks}: {}", error.message());
        }
        tokio::time::sleep(CLEANUP_INTERVAL).await;
    }
}

/// If the table has more than [`MAX_ROW_COUNT`] rows, deletes those that no writer has locked.
async fn delete_idle_locks(database: &Address, locks: &Table) -> Result<()> {
    let mut session = databases::connect(database, false).await?;
    let excess_row = sql!("SELECT 1 FROM {table} LIMIT 1 OFFSET {offset}", table = &locks.sql, offset = MAX_ROW_COUNT);
    if session.fetch_optional::<()>(&excess_row).await?.is_none() {
        return Ok(());
    }
    let mut last_key = None;
    loop {
        let started_at = Instant::now();
        let mut keys = delete_batch(&mut session, locks, last_key.as_ref()).await?;
        if keys.len() < BATCH_ROW_COUNT {
            return Ok(());
        }
        last_key = keys.pop();
        // This keeps the connection idle for half of the time.
        tokio::time::sleep(started_at.elapsed()).await;
    }
}

/// Deletes the next unlocked rows after `last_key`, and returns their keys in order.
async fn delete_batch(session: &mut Session, locks: &Table, last_key: Option<&LockKey>) -> Result<Vec<LockKey>> {
    const AFTER_KEY_TEMPLATE: &str =
        "aggregate_type > {aggregate_type} OR aggregate_type = {aggregate_type} AND aggregate_id > {aggregate_id}";
    const EQUALS_KEY_TEMPLATE: &str = "aggregate_type = {aggregate_type} AND aggregate_id = {aggregate_id}";
    let dialect = session.dialect;
    let by_primary_key = sql!(dialect.table_with_primary_key_hint, table = &locks.sql);
    let query = sql!(
        "SELECT aggregate_type, aggregate_id FROM {by_primary_key} WHERE {condition} \
         ORDER BY aggregate_type, aggregate_id LIMIT {limit} FOR UPDATE SKIP LOCKED",
        by_primary_key = &by_primary_key,
        condition = last_key.map_or("TRUE".into(), |key| key.build_condition(AFTER_KEY_TEMPLATE)),
        limit = BATCH_ROW_COUNT,
    );
    session.begin(IDLE_TRANSACTION_TIMEOUT).await?;
    session.set_lock_timeout().await?;
    let keys = session.fetch_all::<LockKey>(&query).await?;
    if !keys.is_empty() {
        let delete = sql!(dialect.delete_prefix, table = &locks.sql, by_primary_key);
        // For one statement with every key, the optimizer may scan the table, and wait for the rows that were skipped.
        let delete_key = |key: &LockKey| {
            sql!("{delete} WHERE {condition}", delete = &delete, condition = key.build_condition(EQUALS_KEY_TEMPLATE))
        };
        let script = Sql::join(keys.iter().map(delete_key), "; ");
        session.run_script(&script).await?;
    }
    session.commit().await?;
    Ok(keys)
}

impl LockKey {
    fn build_condition(&self, template: &'static str) -> Sql {
        sql!(
            template,
            aggregate_type = Value::Bytes(self.aggregate_type.clone()),
            aggregate_id = Value::Bytes(self.aggregate_id.clone()),
        )
    }
}
