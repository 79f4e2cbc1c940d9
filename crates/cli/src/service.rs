//! Starts the relays of a process, with their monitors, tracing and HTTP server.

use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::join_all;
use outboxd_core::Error;
use outboxd_relay::{Relay, Report, Result};
use reqwest::Url;
use tokio::task::{JoinHandle, JoinSet};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span};

use crate::console;
use crate::relay_spec::RelaySpec;
use crate::telemetry::{Monitor, TraceProvider};
use crate::terminal::show_progress;

/// The process-wide settings of the HTTP server and of tracing.
pub struct TelemetryConfig {
    /// The address of the console, the metrics and the health checks, or `None` to serve nothing.
    pub listen_address: Option<SocketAddr>,
    /// The bearer token that gives full access to the console.
    pub console_token: Option<String>,
    /// The OpenTelemetry collector that receives traces.
    pub otlp_endpoint: Option<Url>,
}

/// The running relays of a process, and their background tasks.
pub struct Service {
    /// The address that the HTTP server is bound to, if there is one.
    pub address: Option<SocketAddr>,
    relay_tasks: Vec<JoinHandle<Result<Report>>>,
    background_tasks: JoinSet<()>,
    trace_provider: Option<TraceProvider>,
}

/// Spawns a relay for each of `specs`. If the listener or the trace exporter cannot start, no relay is spawned.
pub async fn start(specs: Vec<RelaySpec>, telemetry: TelemetryConfig, shutdown: CancellationToken) -> Result<Service> {
    let listener = match telemetry.listen_address {
        Some(address) => Some(console::bind(address).await?),
        None => None,
    };
    let trace_provider = TraceProvider::start(telemetry.otlp_endpoint)?;
    let address = listener.as_ref().map(|(_, address)| *address);
    let mut relay_tasks = Vec::new();
    let mut monitors = Vec::new();
    let mut background_tasks = JoinSet::new();
    let has_progress_bar = specs.len() == 1 && specs[0].options.drain;
    for spec in specs {
        let span = create_outbox_span(spec.options.section.as_deref());
        let mut relay = Relay::new(spec.config.clone(), spec.destination.clone(), spec.options.clone());
        let tracer = trace_provider.as_ref().map(|trace_provider| trace_provider.create_tracer(&spec));
        let monitor = (listener.is_some() || spec.alert_config.is_some()).then(|| Arc::new(Monitor::new(spec, &relay)));
        if let Some(monitor) = &monitor {
            background_tasks.spawn(monitor.clone().run().instrument(span.clone()));
            monitors.push(monitor.clone());
        }
        let latency_monitor = monitor.filter(|_| listener.is_some());
        if latency_monitor.is_some() || tracer.is_some() {
            relay.on_confirmed(move |messages| {
                if let Some(monitor) = &latency_monitor {
                    monitor.record_confirmed(messages);
                }
                if let Some(tracer) = &tracer {
                    tracer.record_confirmed(messages);
                }
            });
        }
        if has_progress_bar {
            background_tasks.spawn(show_progress(relay.subscribe_stats()));
        }
        relay_tasks.push(tokio::spawn(relay.run(shutdown.clone()).instrument(span)));
    }
    if let Some((listener, address)) = listener {
        background_tasks.spawn(console::serve(listener, address, monitors, telemetry.console_token));
    }
    Ok(Service { address, relay_tasks, background_tasks, trace_provider })
}

/// Creates the span that adds the name of `section` to log lines.
pub fn create_outbox_span(section: Option<&str>) -> Span {
    // The span has level ERROR, so that no `log_level` filters it out.
    section.map_or(Span::none(), |name| tracing::error_span!("outbox", section = %name))
}

impl Service {
    /// Waits for every relay to stop, and returns their results in the order of their specs.
    pub async fn wait_for_relays(mut self) -> Vec<Result<Report>> {
        let results = join_all(self.relay_tasks).await;
        self.background_tasks.shutdown().await;
        if let Some(trace_provider) = self.trace_provider {
            trace_provider.flush().await;
        }
        let to_crash_error = |error| {
            Err(Error::needs_operator(
                "relay_crashed",
                format!("the relay crashed: {error}"),
                "Nothing is lost: start it again",
            ))
        };
        results.into_iter().map(|report| report.unwrap_or_else(to_crash_error)).collect()
    }
}
