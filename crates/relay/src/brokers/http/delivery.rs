//! Concurrent delivery of webhook requests. The engine publishes one event per key at a time, which preserves key
//! order.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use outboxd_client::format_error_chain;
use outboxd_core::{Error, ErrorKind, FailureScope, Message};
use reqwest::{Certificate, Client, ClientBuilder, Identity};

use super::Settings;
use super::response::{RequestFailure, classify_request_error, classify_response};
use crate::Result;
use crate::brokers::publish_queue::PublishQueue;
use crate::brokers::publisher::Publisher;
use crate::tls::{Tls, format_setup_error};

#[async_trait]
impl Publisher for Settings {
    type Connection = Client;

    async fn connect(&self, _attempt: usize) -> Result<Client> {
        self.create_client_builder()?.build().map_err(convert_setup_error)
    }

    async fn deliver(&self, client: Client, queue: &PublishQueue) -> Error {
        let consecutive_failure_count = AtomicUsize::new(0);
        let mut post_loops: FuturesUnordered<_> =
            (0..self.concurrency).map(|_| self.run_post_loop(&client, queue, &consecutive_failure_count)).collect();
        post_loops.next().await.expect("http.concurrency is positive")
    }
}

impl Settings {
    /// Returns a builder with the timeout, the proxy and the certificates set.
    pub fn create_client_builder(&self) -> Result<ClientBuilder> {
        let mut builder = Client::builder()
            // A redirect could turn the POST into a GET, or send the event to another host.
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            .user_agent(concat!("outboxd/", env!("CARGO_PKG_VERSION")))
            .timeout(self.timeout)
            .no_proxy();
        if let Some(proxy) = &self.proxy {
            builder = builder.proxy(proxy.clone());
        }
        match &self.tls {
            Some(tls) => add_certificates(builder, tls),
            None => Ok(builder),
        }
    }

    /// Posts one request at a time. Returns only during an outage that a certificate may have caused, so that a new
    /// client reads the certificate files, which may have been renewed.
    async fn run_post_loop(
        &self,
        client: &Client,
        queue: &PublishQueue,
        consecutive_failure_count: &AtomicUsize,
    ) -> Error {
        /// Consecutive failures after which the receiver counts as down, and queued requests fail without being sent.
        const OUTAGE_FAILURE_COUNT: usize = 8;
        loop {
            let request = queue.take_one().await;
            let RequestFailure { error, may_involve_certificate } =
                match self.post_message(client, &request.message).await {
                    Err(failure) if may_affect_all_keys(&failure.error) => failure,
                    result => {
                        consecutive_failure_count.store(0, Ordering::Relaxed);
                        queue.report_result(request.delivery_id, result.map_err(|failure| Arc::new(failure.error)));
                        continue;
                    }
                };
            let error = Arc::new(error);
            let is_outage = consecutive_failure_count.fetch_add(1, Ordering::Relaxed) >= OUTAGE_FAILURE_COUNT;
            let must_wait = error.retry_after().is_some_and(|delay| delay > Duration::ZERO);
            // The unsent requests fail before this one, so that the engine retries them first.
            if is_outage || must_wait {
                let not_sent =
                    Error::new(ErrorKind::Undelivered(FailureScope::NotSent), error.message()).with_code(error.code());
                queue.fail_queued(&Arc::new(not_sent));
            }
            queue.report_result(request.delivery_id, Err(error.clone()));
            if is_outage && may_involve_certificate {
                return Error::unavailable(error.message()).with_code(error.code());
            }
        }
    }

    async fn post_message(&self, client: &Client, message: &Message) -> std::result::Result<(), RequestFailure> {
        let request =
            self.build_request(message).map_err(|error| RequestFailure { error, may_involve_certificate: false })?;
        let response = client.execute(request).await.map_err(|error| classify_request_error(error, self))?;
        classify_response(response, &self.secrets_to_redact).await
    }
}

/// Converts an error from building a client.
pub fn convert_setup_error(error: reqwest::Error) -> Error {
    Error::unavailable(format_error_chain(&error)).with_source(error.without_url())
}

/// Whether the receiver is unreachable or overloaded, as opposed to failing one message.
fn may_affect_all_keys(error: &Error) -> bool {
    error.is_transient() || error.failure_scope() == Some(FailureScope::Broker)
}

fn add_certificates(mut builder: ClientBuilder, tls: &Tls) -> Result<ClientBuilder> {
    if let Some(authorities) = tls.load_ca_certificates().map_err(Error::unavailable)? {
        let mut certificates = Vec::new();
        for authority in &authorities {
            let der = authority.to_der().map_err(|error| Error::unavailable(format_setup_error(error)))?;
            certificates.push(Certificate::from_der(&der).map_err(convert_setup_error)?);
        }
        builder = builder.tls_certs_only(certificates);
    }
    if let Some(archive) = tls.build_pkcs12_identity().map_err(Error::unavailable)? {
        builder = builder.identity(Identity::from_pkcs12_der(&archive, "").map_err(convert_setup_error)?);
    }
    Ok(builder.tls_version_min(reqwest::tls::Version::TLS_1_2))
}
