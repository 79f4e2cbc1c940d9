//! A span for each confirmed event whose row has a `traceparent`, from its creation to its confirmation.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use opentelemetry::KeyValue;
use opentelemetry::propagation::{Extractor, TextMapPropagator};
use opentelemetry::trace::{Span, SpanKind, TraceContextExt, Tracer, TracerProvider};
use opentelemetry_otlp::{SpanExporter as OtlpExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, SpanData, SpanExporter};
use outboxd_core::{Error, Message};
use outboxd_relay::Result;
use reqwest::Url;

use crate::relay_spec::RelaySpec;

const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// The process's OTLP span exporter.
pub struct TraceProvider(SdkTracerProvider);

/// Creates the spans of one outbox.
pub struct OutboxTracer {
    tracer: SdkTracer,
    outbox_attributes: [KeyValue; 2],
}

impl TraceProvider {
    /// Starts exporting to `endpoint`, or else as the `OTEL_` variables specify. Returns `None` if tracing is off.
    pub fn start(endpoint: Option<Url>) -> Result<Option<Self>> {
        let get_variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let is_disabled = get_variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let has_endpoint_variable = get_variable("OTEL_EXPORTER_OTLP_ENDPOINT")
            .or(get_variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"))
            .is_some();
        let exporter = match endpoint {
            None if is_disabled || !has_endpoint_variable => return Ok(None),
            None => OtlpExporter::builder().with_http(),
            Some(mut url) => {
                url.set_path(&format!("{}/v1/traces", url.path().trim_end_matches('/').trim_end_matches("/v1/traces")));
                OtlpExporter::builder().with_http().with_endpoint(url)
            }
        };
        let to_error = |error| {
            Error::invalid_config(
                "otlp_endpoint",
                format!("cannot send spans: {error}"),
                "Correct otlp_endpoint, or the OTEL_ variables",
            )
        };
        let exporter = ErrorLoggingExporter { exporter: exporter.build().map_err(to_error)?, has_failed: false.into() };
        let has_service_name = get_variable("OTEL_SERVICE_NAME").is_some()
            || get_variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|attributes| attributes.contains("service.name="));
        let resource =
            if has_service_name { Resource::builder() } else { Resource::builder().with_service_name("outboxd") };
        Ok(Some(Self(
            SdkTracerProvider::builder().with_resource(resource.build()).with_batch_exporter(exporter).build(),
        )))
    }

    /// Creates a tracer whose spans have the messaging system and the outbox of `spec` as attributes.
    pub fn create_tracer(&self, spec: &RelaySpec) -> OutboxTracer {
        let system = match spec.destination.label.split(':').next().unwrap_or_default() {
            "amqp" | "amqps" => "rabbitmq",
            "rediss" => "redis",
            scheme => scheme,
        };
        let outbox_attributes =
            [KeyValue::new("messaging.system", system.to_owned()), KeyValue::new("outboxd.outbox", spec.label.clone())];
        OutboxTracer { tracer: self.0.tracer("outboxd"), outbox_attributes }
    }

    /// Exports the remaining spans and shuts down, waiting up to `FLUSH_TIMEOUT`.
    pub async fn flush(self) {
        let _ = tokio::task::spawn_blocking(move || self.0.shutdown_with_timeout(FLUSH_TIMEOUT)).await;
    }
}

impl OutboxTracer {
    /// Records a span for each of `messages` that has a sampled `traceparent`.
    pub fn record_confirmed(&self, messages: &[Arc<Message>]) {
        for message in messages.iter().filter(|message| message.find_row_header("traceparent").is_some()) {
            let parent = TraceContextPropagator::new().extract(&HeaderExtractor(message));
            if !parent.span().span_context().is_sampled() {
                continue;
            }
            let now = SystemTime::now();
            let topic = &message.topic;
            let message_attributes = [
                KeyValue::new("messaging.operation.name", "send"),
                KeyValue::new("messaging.operation.type", "send"),
                KeyValue::new("messaging.destination.name", topic.clone()),
                KeyValue::new("messaging.message.id", message.event.id.to_string()),
            ];
            let span = self.tracer.span_builder(format!("send {topic}")).with_kind(SpanKind::Producer);
            let age = message.occurred_at.and_then(|time| Timestamp::now().duration_since(time).try_into().ok());
            let span = span.with_start_time(now - age.unwrap_or(Duration::ZERO));
            let span = span.with_attributes(message_attributes.into_iter().chain(self.outbox_attributes.clone()));
            span.start_with_context(&self.tracer, &parent).end_with_timestamp(now);
        }
    }
}

struct HeaderExtractor<'a>(&'a Message);

impl Extractor for HeaderExtractor<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.find_row_header(name)
    }

    fn keys(&self) -> Vec<&str> {
        ["traceparent", "tracestate"].into_iter().filter(|name| self.get(name).is_some()).collect()
    }
}

/// Logs a warning when exports start to fail, because the SDK drops those spans silently.
#[derive(Debug)]
struct ErrorLoggingExporter {
    exporter: OtlpExporter,
    has_failed: AtomicBool,
}

impl SpanExporter for ErrorLoggingExporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let result = self.exporter.export(batch).await;
        if !self.has_failed.swap(result.is_err(), Ordering::Relaxed) && result.is_err() {
            tracing::warn!(
                code = "trace_export_failed",
                "spans are being dropped: the export to the collector failed. The collector must accept OTLP over HTTP, usually on port 4318"
            );
        }
        result
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}
