//! Checks that an outbox can be pruned by age.

use outboxd_core::Error;

use crate::Result;
use crate::pipeline::Pipeline;
use crate::run_options::Retention;

/// Fails unless the table shows which rows are settled, and how old they are.
pub fn check_retention(retention: &Retention, pipeline: &Pipeline) -> Result<()> {
    let outbox = pipeline.require_outbox("prune")?;
    let (code, setting, reason, hint) = if outbox.relies_on_log() {
        (
            "no_progress_in_rows",
            "after_publish",
            "does not record which rows are published, so none is proven to be settled",
            "Have the relay delete each row as it is published, with --after-publish delete, or have the \
                 application delete it in the transaction that inserts it",
        )
    } else if !retention.age.is_zero() && outbox.find_age_column().is_none() {
        (
            "no_age_column",
            "retain",
            "has no column that says how old a row is",
            "Name one with columns.occurred_at, or give an age of 0s",
        )
    } else {
        return Ok(());
    };
    Err(Error::invalid_config(setting, format!("{} {reason}", outbox.table), hint).with_code(code))
}
