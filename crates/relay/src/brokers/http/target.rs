//! The webhook URL. An event's topic can appear only in the path and query, and only percent-encoded.

use outboxd_core::Error;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Url;

use crate::brokers::reject_event;
use crate::{Address, Result};

const TOPIC_PLACEHOLDER: &str = "{topic}";

/// A webhook URL that may contain the `{topic}` placeholder.
#[derive(Clone)]
pub struct TargetUrl {
    /// The URL with the placeholder removed.
    url_without_topic: Url,
    origin: String,
    /// The path and query, if they have the placeholder.
    template: Option<String>,
}

impl TargetUrl {
    /// Validates `address` as a webhook URL.
    pub fn new(address: &Address) -> Result<Self> {
        let create_config_error = |message: String| {
            let hint = "Write the URL as https://host/path, optionally with {topic} in the path or query";
            Error::invalid_config("broker", message, hint)
        };
        let origin = format!("{}://{}", address.scheme, address.format_hosts());
        let resource = &address.path_and_query;
        if address.hosts.len() != 1 || origin.contains(['{', '}']) {
            return Err(create_config_error("the URL must have one host, and no event can choose it".into()));
        }
        let resource_without_topic = resource.replace(TOPIC_PLACEHOLDER, "");
        if resource_without_topic.contains(['{', '}']) {
            return Err(create_config_error(format!(
                "the only placeholder in a URL is {TOPIC_PLACEHOLDER}, which the topic template fills"
            )));
        }
        let url_without_topic = Url::parse(&format!("{origin}{resource_without_topic}"))
            .map_err(|error| create_config_error(format!("the URL is not valid: {error}")))?;
        let template = resource.contains(TOPIC_PLACEHOLDER).then(|| resource.clone());
        Ok(Self { url_without_topic, origin, template })
    }

    /// Returns the scheme, host and port.
    pub fn get_origin(&self) -> &str {
        &self.origin
    }

    /// Returns the URL for `topic`, or rejects the event if `topic` cannot be part of a URL.
    pub fn build_url(&self, topic: &str) -> Result<Url> {
        const ESCAPED_CHARACTERS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_').remove(b'~');
        const MAX_TOPIC_BYTES: usize = 2048;
        let Some(template) = &self.template else { return Ok(self.url_without_topic.clone()) };
        // A segment that is empty or only dots selects another path, even when it is percent-encoded.
        if topic.bytes().all(|byte| byte == b'.') || topic.len() > MAX_TOPIC_BYTES {
            return Err(reject_event(format!(
                "the topic {topic:.80} cannot be part of a URL: it is empty, only dots, or too long"
            )));
        }
        let resource = template.replace(TOPIC_PLACEHOLDER, &utf8_percent_encode(topic, ESCAPED_CHARACTERS).to_string());
        Url::parse(&format!("{}{resource}", self.origin))
            .map_err(|error| reject_event(format!("the event's URL is not valid: {error}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn topic_cannot_select_another_path() {
        let target = TargetUrl::new(&"http://127.0.0.1:8080/events/{topic}".parse().unwrap()).unwrap();
        assert_eq!(target.build_url("a.b/../c?d").unwrap().as_str(), "http://127.0.0.1:8080/events/a.b%2F..%2Fc%3Fd");
        for topic in ["", ".", ".."] {
            assert_eq!(target.build_url(topic).unwrap_err().code(), "rejected", "{topic:?}");
        }
    }
}
