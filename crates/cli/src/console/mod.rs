//! The HTTP server of `--listen`: metrics, health checks, the console's files and its API.

mod access;
mod api;
mod assets;
mod hint;
mod probes;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use outboxd_core::Error;
use outboxd_relay::Result;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::telemetry::Monitor;

struct Console {
    monitors: Vec<Arc<Monitor>>,
    token: Option<String>,
    is_bound_to_loopback: bool,
    /// Bounds the connections that requests open to databases.
    query_permits: Semaphore,
}

/// Binds to `address`. Also returns the local address, whose port the system chooses if it was 0.
pub async fn bind(address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let result = TcpListener::bind(address).await.and_then(|listener| Ok((listener.local_addr()?, listener)));
    // This is not `InvalidConfig`, after which a supervisor would not restart the process: the address may soon be
    // free.
    let to_error = |error| {
        Error::needs_operator(
            "listen_failed",
            format!("cannot listen on {address}: {error}"),
            "Free the address, or choose another with --listen",
        )
    };
    let (address, listener) = result.map_err(to_error)?;
    tracing::info!(code = "listening", %address, "listening on http://{address}/");
    Ok((listener, address))
}

/// Serves HTTP on `listener`. The number and duration of connections are limited, so that no client can exhaust the
/// file descriptors that the relays need.
pub async fn serve(listener: TcpListener, address: SocketAddr, monitors: Vec<Arc<Monitor>>, token: Option<String>) {
    const MAX_CONNECTIONS: usize = 128;
    const CONNECTION_TIMEOUT: Duration = Duration::from_secs(60);
    const HEADER_READ_TIMEOUT: Duration = Duration::from_secs(5);
    const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
    const MAX_CONCURRENT_QUERIES: usize = 4;
    let console = Arc::new(Console {
        monitors,
        token,
        is_bound_to_loopback: address.ip().is_loopback(),
        query_permits: Semaphore::new(MAX_CONCURRENT_QUERIES),
    });
    let routes = Router::new()
        .merge(probes::build_routes())
        .merge(assets::build_routes())
        .nest("/api", api::build_routes(&console));
    let routes = routes.layer(axum::middleware::map_response(access::add_security_headers)).with_state(console);
    let mut http_builder = http1::Builder::new();
    let mut connections = JoinSet::new();
    http_builder.timer(TokioTimer::new()).header_read_timeout(HEADER_READ_TIMEOUT).keep_alive(false);
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let connection = http_builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes.clone()));
        connections.spawn(tokio::time::timeout(CONNECTION_TIMEOUT, connection));
    }
}
