//! Validates topic names, and converts Kafka's error codes to delivery errors.

use outboxd_core::{Error, RejectionScope};
use rdkafka::types::RDKafkaErrorCode as Code;

use crate::Result;
use crate::brokers::reject_event;

/// Rejects an illegal topic `name`. librdkafka treats some illegal names as patterns, and would wait for them forever.
pub fn check_topic(name: &str) -> Result<()> {
    const MAX_TOPIC_BYTES: usize = 249;
    const MAX_EXCERPT_CHARACTERS: usize = 300;
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_' | b'-');
    if (1..=MAX_TOPIC_BYTES).contains(&name.len()) && name.bytes().all(is_legal) && name != "." && name != ".." {
        return Ok(());
    }
    let excerpt: String = name.chars().take(MAX_EXCERPT_CHARACTERS).collect();
    Err(reject_event(format!(
        "{excerpt:?} is not a legal Kafka topic name, which has 1 to {MAX_TOPIC_BYTES} of a-z, A-Z, 0-9, '.', '_' and '-'"
    )))
}

/// Whether `code` means that a message or a batch exceeds a size limit.
pub fn is_too_large(code: Code) -> bool {
    matches!(code, Code::MessageSizeTooLarge | Code::MessageBatchTooLarge)
}

/// Converts the error `code` of a message for `topic` to a rejection or a transient error.
pub fn classify_error(code: Code, topic: &str) -> Error {
    let (message, scope) = match code {
        _ if is_too_large(code) => {
            let hint = "raise the topic's max.message.bytes, or kafka.message.max.bytes if that is lower";
            (format!("the event is too large for topic {topic}; {hint}"), RejectionScope::Event)
        }
        Code::InvalidRecord | Code::InvalidMessage | Code::InvalidTimestamp | Code::PolicyViolation => (
            format!("topic {topic} rejects the event, as a compacted topic does if the event has no key: {code}"),
            RejectionScope::Event,
        ),
        Code::UnknownPartition => {
            (format!("topic {topic} does not exist, or lacks the event's partition"), RejectionScope::Routing)
        }
        Code::UnknownTopic | Code::UnknownTopicOrPartition => {
            (format!("topic {topic} does not exist; create it"), RejectionScope::Destination)
        }
        Code::TopicAuthorizationFailed => {
            (format!("this client may not write to topic {topic}; allow it in the ACLs"), RejectionScope::Destination)
        }
        Code::InvalidTopic => {
            (format!("Kafka does not accept {topic} as a topic to write to"), RejectionScope::Destination)
        }
        _ => return Error::unavailable(code.to_string()),
    };
    Error::rejected(message, scope)
}

#[cfg(test)]
mod tests {
    use outboxd_core::ErrorKind;

    use super::*;

    #[test]
    fn topic_name_has_1_to_249_legal_characters() {
        for name in ["a", "Shop.order_paid-2", "...", &"a".repeat(249)] {
            assert_eq!(check_topic(name), Ok(()), "{name:?}");
        }
        for name in ["", ".", "..", "^a", "a b", &"a".repeat(250)] {
            assert_eq!(check_topic(name).unwrap_err().kind(), ErrorKind::Rejected(RejectionScope::Event), "{name:?}");
        }
    }

    #[test]
    fn error_code_determines_the_rejection_scope() {
        for (code, expected_kind) in [
            (Code::MessageSizeTooLarge, ErrorKind::Rejected(RejectionScope::Event)),
            (Code::UnknownPartition, ErrorKind::Rejected(RejectionScope::Routing)),
            (Code::TopicAuthorizationFailed, ErrorKind::Rejected(RejectionScope::Destination)),
            (Code::NotEnoughReplicas, ErrorKind::Unavailable),
        ] {
            assert_eq!(classify_error(code, "orders").kind(), expected_kind, "{code}");
        }
    }
}
