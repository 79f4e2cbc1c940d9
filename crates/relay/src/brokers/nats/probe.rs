//! The probe of NATS, and the detection of streams that lose confirmed messages when the server is killed.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_nats::{Client, Event, ServerError, Subscriber};
use async_trait::async_trait;
use outboxd_core::{Error, Template};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Settings;
use super::acks::send_api_request;
use super::connection::{convert_client_error, explain_connect_error, explain_subscription_violation};
use super::durability::build_subject_filter;
use crate::brokers::BrokerInfo;
use crate::brokers::probe::ProbeClient;
use crate::{Finding, Result};

const STREAM_LIST_SUBJECT: &str = "$JS.API.STREAM.LIST";
/// Maximum age of a cached stream list. In a cluster, listing streams sends a request to each stream's leader.
const MAX_STREAM_LIST_AGE: Duration = Duration::from_secs(30);

/// Stream configurations by subject filter, with the time at which they were requested.
type StreamCache = HashMap<String, (Instant, Arc<[Value]>)>;

/// The probe's connection, with its cache of stream configurations.
pub struct ProbeConnection {
    client: Client,
    status: Arc<ConnectionStatus>,
    stream_cache: Mutex<StreamCache>,
    /// The subscription that publishing needs too. The server reports it if it is forbidden.
    _inbox: Subscriber,
}

/// What the client's event callback has reported.
#[derive(Default)]
struct ConnectionStatus {
    /// The client sends a PING every 5 s, and disconnects after two without a response.
    was_disconnected: AtomicBool,
    subscription_error: OnceLock<Error>,
    /// Cancelled when the server denies a request, so that it is neither awaited nor repeated.
    request_denied: CancellationToken,
}

#[async_trait]
impl ProbeClient for Settings {
    type Connection = ProbeConnection;

    fn get_host_count(&self) -> usize {
        self.servers.len()
    }

    async fn open_probe_connection(&self, host_index: usize) -> Result<ProbeConnection> {
        let status = Arc::<ConnectionStatus>::default();
        let callback_status = status.clone();
        let options = self.build_connect_options()?.event_callback(move |event| {
            callback_status.record_event(&event);
            std::future::ready(())
        });
        let client = options
            .connect(self.servers[host_index].clone())
            .await
            .map_err(|error| explain_connect_error(error, self.tls.is_some()))?;
        let inbox = client.subscribe(format!("{}.*", client.new_inbox())).await.map_err(convert_client_error)?;
        Ok(ProbeConnection { client, status, stream_cache: Mutex::default(), _inbox: inbox })
    }

    async fn check_probe_connection(&self, connection: &ProbeConnection) -> Result<BrokerInfo> {
        if connection.status.was_disconnected.load(Ordering::Relaxed) {
            return Err(Error::unavailable("the connection was lost"));
        }
        Ok(BrokerInfo::default())
    }
}

impl ProbeConnection {
    /// Fails if the user may not subscribe to its inbox, in which case no acknowledgement can arrive.
    pub fn check_inbox_permission(&self) -> Result<()> {
        match self.status.subscription_error.get() {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    /// Returns a finding if messages for one of `templates` go to a volatile stream.
    pub async fn find_volatile_stream(&self, templates: &[&Template]) -> Option<Finding> {
        for template in templates {
            let filter = build_subject_filter(template);
            let configs = self.get_stream_configs(&filter).await;
            let candidates: Vec<&Value> = configs.iter().filter(|config| can_match_stream(config, template)).collect();
            let findings: Vec<Finding> = candidates.iter().filter_map(|config| describe_volatility(config)).collect();
            // A template that starts with a field matches the streams of other applications too.
            let is_ambiguous = filter == ">" && findings.len() < candidates.len();
            if !is_ambiguous && !findings.is_empty() {
                return findings.into_iter().next();
            }
        }
        None
    }

    /// Returns the configuration of each stream that overlaps `filter`, or none if the streams cannot be listed.
    async fn get_stream_configs(&self, filter: &str) -> Arc<[Value]> {
        let mut cache = self.stream_cache.lock().await;
        if let Some((requested_at, configs)) = cache.get(filter)
            && requested_at.elapsed() < MAX_STREAM_LIST_AGE
        {
            return configs.clone();
        }
        let request = self.status.request_denied.run_until_cancelled(list_stream_configs(&self.client, filter));
        let configs: Arc<[Value]> = request.await.and_then(Result::ok).unwrap_or_default().into();
        cache.insert(filter.to_owned(), (Instant::now(), configs.clone()));
        configs
    }
}

impl ConnectionStatus {
    fn record_event(&self, event: &Event) {
        match event {
            Event::Disconnected | Event::Closed => self.was_disconnected.store(true, Ordering::Relaxed),
            Event::ServerError(ServerError::Other(server_message)) => {
                if let Some(error) = explain_subscription_violation(server_message) {
                    self.subscription_error.get_or_init(|| error);
                }
                if server_message.starts_with("Permissions Violation") {
                    self.request_denied.cancel();
                }
            }
            _ => {}
        }
    }
}

async fn list_stream_configs(client: &Client, filter: &str) -> Result<Vec<Value>> {
    let mut configs = Vec::new();
    loop {
        let response =
            send_api_request(client, STREAM_LIST_SUBJECT, json!({ "subject": filter, "offset": configs.len() }))
                .await?;
        let streams = response["streams"].as_array().map(Vec::as_slice).unwrap_or_default();
        configs.extend(streams.iter().map(|stream| stream["config"].clone()));
        if streams.is_empty() || response["total"].as_u64() <= Some(configs.len() as u64) {
            return Ok(configs);
        }
    }
}

/// Whether a subject that `template` renders could match the stream. The server has already compared the prefixes.
fn can_match_stream(config: &Value, template: &Template) -> bool {
    let subjects = config["subjects"].as_array().map(Vec::as_slice).unwrap_or_default();
    // Subjects that start with $ belong to key-value and object stores, and are never published to.
    let mut subjects = subjects.iter().filter_map(Value::as_str).filter(|subject| !subject.starts_with('$'));
    subjects.any(|subject| subject.contains(['*', '>']) || template.matches(subject))
}

/// A replicated stream survives the loss of one server, even with memory storage.
fn describe_volatility(config: &Value) -> Option<Finding> {
    if config["num_replicas"].as_u64() > Some(1) {
        return None;
    }
    let (setting, hint) = if config["storage"] == "memory" {
        ("memory storage", "Recreate the stream with file storage")
    } else if config["persist_mode"] == "async" {
        ("persist_mode async", "Recreate the stream with the default persist_mode")
    } else {
        return None;
    };
    let name = config["name"].as_str().unwrap_or_default().escape_debug();
    let message = format!("stream {name} has {setting}, so it loses confirmed events when the NATS server is killed");
    Some(Finding::new_warning("volatile_broker", message, hint))
}
