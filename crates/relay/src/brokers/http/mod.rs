//! The adapter for HTTP webhooks.

mod delivery;
mod probe;
mod request;
mod response;
mod signature;
mod target;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use outboxd_core::{Message, Sink, SinkCapabilities, Template};
use percent_encoding::percent_decode_str;
use reqwest::Proxy;
use reqwest::header::HeaderMap;
use sha2::{Digest, Sha256};
use signature::SigningKeys;
use target::TargetUrl;

use super::config::reject_value;
use super::probe::SharedProbe;
use super::{Broker, BrokerAddress, BrokerConfig, BrokerInfo, Setting, SinkFactory, publisher};
use crate::{Address, Finding, Result, Tls, Tuning, format_duration_hint, parse_duration};

/// The adapter for `http:` and `https:` URLs.
pub struct Http;

const SECRET_SETTING: &str = "http.secret";
const HEADERS_SETTING_PREFIX: &str = "http.headers.";
const PROXY_SETTING: &str = "http.proxy";
const TIMEOUT_SETTING: &str = "http.timeout";
const CONCURRENCY_SETTING: &str = "http.concurrency";

const TIMEOUT_RANGE_SECONDS: RangeInclusive<f64> = 0.1..=600.0;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_CONCURRENCY: usize = 1000;
const DEFAULT_CONCURRENCY: usize = 64;

impl Broker for Http {
    fn list_schemes(&self) -> &'static [&'static str] {
        &["http", "https"]
    }

    fn list_settings(&self) -> &'static [Setting] {
        const {
            &[
                Setting::new_secret(SECRET_SETTING),
                Setting::new_secret(HEADERS_SETTING_PREFIX),
                Setting::new_secret(PROXY_SETTING),
                Setting::new(TIMEOUT_SETTING),
                Setting::new(CONCURRENCY_SETTING),
            ]
        }
    }

    fn create_sink_factory(&self, config: &BrokerConfig, _tuning: &Tuning) -> Result<Arc<dyn SinkFactory>> {
        let headers = request::build_static_headers(config)?;
        Ok(Arc::new(Settings {
            secrets_to_redact: collect_secrets(&config.address, &headers),
            target: TargetUrl::new(&config.address)?,
            tls: config.get_tls_for_scheme("https")?,
            address: get_webhook_address(config)?,
            probe: SharedProbe::for_config(config),
            signing_keys: config.parse_setting(
                SECRET_SETTING,
                "Use whsec_ and base64, as from `openssl rand -base64 32`",
                str::parse::<SigningKeys>,
            )?,
            headers,
            proxy: config.parse_setting(PROXY_SETTING, "Write the proxy as http://host:3128", |url| {
                Proxy::all(url).map_err(|_| reject_value("the value is not a URL"))
            })?,
            timeout: config
                .parse_setting(TIMEOUT_SETTING, &format_duration_hint(&TIMEOUT_RANGE_SECONDS), |text| {
                    parse_duration(text, &TIMEOUT_RANGE_SECONDS)
                })?
                .unwrap_or(DEFAULT_TIMEOUT),
            concurrency: config.parse_number(CONCURRENCY_SETTING, 1..=MAX_CONCURRENCY)?.unwrap_or(DEFAULT_CONCURRENCY),
        }))
    }
}

#[derive(Clone)]
struct Settings {
    address: BrokerAddress,
    probe: SharedProbe<reqwest::Client>,
    target: TargetUrl,
    tls: Option<Tls>,
    signing_keys: Option<SigningKeys>,
    headers: HeaderMap,
    proxy: Option<Proxy>,
    timeout: Duration,
    concurrency: usize,
    secrets_to_redact: Vec<String>,
}

/// The path can be a secret, so only its hash is included. The query is left out, so that a token in it can be rotated.
fn get_webhook_address(config: &BrokerConfig) -> Result<BrokerAddress> {
    const HASH_BYTES: usize = 8;
    let default_port = if config.address.scheme == "https" { 443 } else { 80 };
    let path = config.address.path_and_query.split('?').next().unwrap_or_default();
    let path_hash = Sha256::digest(path.trim_matches('/'));
    let namespace = format!("path hash {}", hex::encode(&path_hash[..HASH_BYTES]));
    Ok(BrokerAddress::new("http", &config.list_hosts(default_port)?, namespace))
}

/// Lists the tokens of the headers, path, query and password, which may be secrets, longest first.
fn collect_secrets(address: &Address, headers: &HeaderMap) -> Vec<String> {
    const MIN_SECRET_BYTES: usize = 4;
    let texts = headers
        .values()
        .filter_map(|value| value.to_str().ok())
        .chain([&*address.path_and_query])
        .chain(address.password.as_deref());
    let tokens =
        texts.flat_map(|text| text.split(['/', '?', '&', '=', ' '])).filter(|token| token.len() >= MIN_SECRET_BYTES);
    let mut tokens: Vec<String> =
        tokens.flat_map(|token| [token.into(), percent_decode_str(token).decode_utf8_lossy().into()]).collect();
    tokens.sort_by_key(|token| std::cmp::Reverse(token.len()));
    tokens
}

#[async_trait]
impl SinkFactory for Settings {
    fn open(self: Arc<Self>) -> Result<Box<dyn Sink>> {
        Ok(publisher::open_sink(self))
    }

    fn get_capabilities(&self) -> SinkCapabilities {
        SinkCapabilities {
            topic_separator: None,
            has_key: false,
            requires_content_type: true,
            attribute_prefix: "ce-",
            escapes_attributes: true,
            has_content_type_attribute: false,
        }
    }

    fn check_topic(&self, name: &str) -> Result<()> {
        self.target.build_url(name).map(drop)
    }

    fn check_message(&self, message: &Message) -> Result<()> {
        self.build_request(message).map(drop)
    }

    fn get_address(&self) -> Option<BrokerAddress> {
        Some(self.address.clone())
    }

    async fn probe(&self, _topics: &[&Template]) -> Result<BrokerInfo> {
        Ok(self.probe.run(self).await?.info.clone())
    }

    async fn check_durability(&self, _topics: &[&Template]) -> Result<Vec<Finding>> {
        // Any response shows that the receiver is reachable, and OPTIONS has no side effect.
        let client = publisher::connect_to_any_host(self, 1).await?;
        let request = client.request(reqwest::Method::OPTIONS, self.target.get_origin());
        request.send().await.map_err(|error| response::classify_request_error(error, self).error)?;
        let message = "a 2xx counts as delivered, so a receiver that answers before it has stored an event can lose it";
        let mut findings = vec![Finding::new_warning(
            "confirm_before_commit",
            message,
            "Make the receiver respond only after it has committed the event",
        )];
        if self.signing_keys.is_none() {
            findings.push(Finding::new_warning(
                "unsigned_requests",
                "requests are not signed, so the receiver cannot tell who sent them",
                "Set http.secret",
            ));
        }
        Ok(findings)
    }
}
