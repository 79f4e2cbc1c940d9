//! Reads the retries and discards that operators request in the `request` column of `outboxd_held`.

use outboxd_core::{HeldEvent, HeldSeq, KeyHash, SettleResponse};

use super::HeldTable;
use crate::Result;
use crate::sql::{Session, sql};

/// An operator's request for a held event, stored in the `request` column.
#[derive(Clone, Copy, PartialEq)]
pub enum OperatorRequest {
    /// Retry the event now.
    Retry,
    /// Delete the event without publishing it.
    Discard,
}

impl OperatorRequest {
    /// Returns the SQL literal for the `request` column.
    pub fn to_sql(self) -> &'static str {
        match self {
            Self::Retry => "'retry'",
            Self::Discard => "'discard'",
        }
    }
}

impl HeldTable {
    /// Adds operator requests to `response`. A retry is reported once, and a discard until the event is deleted.
    pub async fn collect_operator_requests(&self, session: &mut Session, response: &mut SettleResponse) -> Result<()> {
        let table = &self.table;
        let template = "SELECT seq, lane, request = {discard} FROM {table} \
                        WHERE request IS NOT NULL AND {outbox_condition} LIMIT 4096";
        let query = sql!(
            template,
            discard = OperatorRequest::Discard.to_sql(),
            table,
            outbox_condition = &self.outbox_condition
        );
        let mut discard_seqs = Vec::new();
        let mut retry_seqs = Vec::new();
        for (seq, key_hash, is_discard) in session.fetch_all::<(HeldSeq, i64, bool)>(&query).await? {
            if is_discard {
                discard_seqs.push(seq);
            } else {
                retry_seqs.push(seq);
                response.retry_requested_keys.push(KeyHash(key_hash));
            }
        }
        if !discard_seqs.is_empty() {
            response.discard_requests = self.read_identities(session, self.build_seq_condition(&discard_seqs)).await?;
        }
        // A discard may have replaced the retry since it was read.
        let clear_retry_statement = sql!(
            "UPDATE {table} SET request = nullif(request, {retry})",
            table,
            retry = OperatorRequest::Retry.to_sql()
        );
        self.execute_in_chunks(session, clear_retry_statement, retry_seqs).await
    }

    /// The held events that an operator has asked to discard.
    pub async fn list_discard_requests(&self, session: &mut Session) -> Result<Vec<HeldEvent>> {
        let condition = sql!(
            "request = {discard} AND {outbox_condition}",
            discard = OperatorRequest::Discard.to_sql(),
            outbox_condition = &self.outbox_condition
        );
        self.read_identities(session, condition).await
    }
}
