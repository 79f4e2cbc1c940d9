//! Fails the messages that are pipelined behind a failed one. Sending them would break the order of their key.

use std::sync::Arc;

use foldhash::HashMap;
use outboxd_core::{Error, KeyHash, Message, PublishRequest};

/// The keys with a failed message. The engine may pipeline more messages of such a key until it receives the failure.
#[derive(Default)]
pub struct FailedKeys {
    errors: HashMap<KeyHash, Arc<Error>>,
}

impl FailedKeys {
    /// Records that `message` failed with `error`.
    pub fn record_failure(&mut self, message: &Message, error: &Arc<Error>) {
        self.errors.insert(message.event.compute_key_hash(), error.clone());
    }

    /// Returns the error with which `request` must fail, if it has a predecessor and its key has failed.
    pub fn find_predecessor_error(&self, request: &PublishRequest) -> Option<&Arc<Error>> {
        if self.is_empty() {
            return None;
        }
        self.errors.get(&request.predecessor.as_ref()?.event.compute_key_hash())
    }

    /// Whether no key has failed.
    pub fn is_empty(&self) -> bool {
        self.errors.is_empty()
    }

    /// Removes all failures. Call it only when they are returned to the engine, and no successor is left to check.
    pub fn clear(&mut self) {
        self.errors.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::brokers::fixtures::{create_request, create_successor};

    #[test]
    fn direct_and_indirect_successors_fail_until_the_failure_is_cleared() {
        let first = create_request(0, "orders", "a");
        let second = create_successor(1, &first);
        let third = create_successor(2, &second);
        let error = Arc::new(Error::undelivered("full"));
        let mut failed_keys = FailedKeys::default();
        failed_keys.record_failure(&first.message, &error);
        assert_eq!(failed_keys.find_predecessor_error(&second), Some(&error));
        assert_eq!(failed_keys.find_predecessor_error(&third), Some(&error));
        failed_keys.clear();
        assert_eq!(failed_keys.find_predecessor_error(&second), None);
    }

    #[test]
    fn other_keys_and_requests_without_a_predecessor_do_not_fail() {
        let failed = create_request(0, "orders", "a");
        let other_key = create_successor(2, &create_request(1, "orders", "b"));
        let mut failed_keys = FailedKeys::default();
        failed_keys.record_failure(&failed.message, &Arc::new(Error::undelivered("full")));
        assert_eq!(failed_keys.find_predecessor_error(&other_key), None);
        assert_eq!(failed_keys.find_predecessor_error(&failed), None);
    }
}
