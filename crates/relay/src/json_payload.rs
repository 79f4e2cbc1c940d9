//! Serializes a payload in JSON output.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;

/// A payload of arbitrary bytes, as one member of a JSON object.
#[derive(Serialize)]
pub enum JsonPayload<'a> {
    /// A payload that is valid UTF-8, or NULL.
    #[serde(rename = "payload")]
    Text(Option<&'a str>),
    /// Any other payload, in base64.
    #[serde(rename = "payload_base64")]
    Base64(String),
}

impl<'a> JsonPayload<'a> {
    /// Converts at most the first `max_bytes` of `payload`.
    pub fn new(payload: Option<&'a [u8]>, max_bytes: usize) -> Self {
        match payload.map(|bytes| std::str::from_utf8(bytes).map_err(|_| bytes)).transpose() {
            Ok(text) => Self::Text(text.map(|text| &text[..text.floor_char_boundary(max_bytes)])),
            Err(bytes) => Self::Base64(BASE64_STANDARD.encode(&bytes[..bytes.len().min(max_bytes)])),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_truncated_at_a_character_boundary_and_binary_is_base64() {
        let to_json = |payload: Option<&[u8]>| serde_json::to_string(&JsonPayload::new(payload, 2)).unwrap();
        assert_eq!(to_json(Some("aé".as_bytes())), r#"{"payload":"a"}"#);
        assert_eq!(to_json(Some(&[255, 0, 1])), r#"{"payload_base64":"/wA="}"#);
        assert_eq!(to_json(None), r#"{"payload":null}"#);
    }
}
