//! Request signing with the symmetric scheme of Standard Webhooks.

use std::str::FromStr;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use hmac::{Hmac, KeyInit, Mac};
use outboxd_core::Error;
use sha2::Sha256;

use crate::Result;
use crate::brokers::config::reject_value;

/// The keys in `http.secret`. There are two during a key rotation.
#[derive(Clone)]
pub struct SigningKeys(Vec<Hmac<Sha256>>);

impl SigningKeys {
    /// Returns the value of the `webhook-signature` header, which has one signature per key.
    pub fn sign(&self, id: &str, timestamp: &str, body: &[u8]) -> String {
        let sign_with_key = |key: &Hmac<Sha256>| {
            let parts = [id.as_bytes(), b".", timestamp.as_bytes(), b".", body];
            let digest = parts.into_iter().fold(key.clone(), Mac::chain_update).finalize();
            format!("v1,{}", BASE64_STANDARD.encode(digest.into_bytes()))
        };
        self.0.iter().map(sign_with_key).collect::<Vec<_>>().join(" ")
    }
}

impl FromStr for SigningKeys {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut keys = Vec::new();
        for secret in text.split_whitespace() {
            let encoded_key = secret.strip_prefix("whsec_").unwrap_or(secret).trim_end_matches('=');
            let Some(key) = BASE64_STANDARD_NO_PAD.decode(encoded_key).ok().filter(|key| !key.is_empty()) else {
                return Err(reject_value("the secret is not base64"));
            };
            keys.push(Hmac::<Sha256>::new_from_slice(&key).expect("HMAC accepts a key of any length"));
        }
        if keys.is_empty() {
            return Err(reject_value("the secret is empty"));
        }
        Ok(Self(keys))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected values were computed with Python's `hmac` module, for the keys `old1` and `new`.
    #[test]
    fn each_key_signs_the_id_the_timestamp_and_the_body() {
        let keys: SigningKeys = "whsec_b2xkMQ== bmV3".parse().unwrap();
        let expected =
            "v1,fwjaPu7A/qGs4AGuQEaJJRYoKv+a1VEaokVhJfl3xX4= v1,joiBzK+uKdMSGEfaFbny0wDgbtTwUP/eoIxa1pbykbk=";
        assert_eq!(keys.sign("id1", "1700000000", b"{}"), expected);
    }

    #[test]
    fn empty_or_malformed_secret_is_rejected() {
        for (text, expected_message) in [
            (" ", "the secret is empty"),
            ("whsec_", "the secret is not base64"),
            ("bmV3 !", "the secret is not base64"),
        ] {
            assert_eq!(text.parse::<SigningKeys>().err().unwrap().message(), expected_message);
        }
    }
}
