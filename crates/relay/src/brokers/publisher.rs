//! The sink for brokers whose connection outboxd manages itself. It connects, delivers, and reconnects after an error.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use outboxd_core::{Backoff, Error, PublishRequest, PublishResult, Sink};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::SinkFactory;
use super::publish_queue::PublishQueue;
use crate::Result;

/// The protocol-specific part of a sink.
///
/// The errors of `connect` and `deliver` become the results of requests, so they must be transient:
/// [`Error::unavailable`] or [`Error::timeout`].
#[async_trait]
pub trait Publisher: Send + Sync + 'static {
    /// An open connection to the broker.
    type Connection: Send;

    /// Connects and logs in. `attempt` increases with each call, so that the hosts can be tried in rotation.
    async fn connect(&self, attempt: usize) -> Result<Self::Connection>;

    /// Publishes requests from `queue` until `connection` becomes unusable, and returns the reason. The caller then
    /// fails the requests that are still in flight. If the connection has closed, this method calls
    /// [`PublishQueue::fail_disconnected`] before it returns.
    async fn deliver(&self, connection: Self::Connection, queue: &PublishQueue) -> Error;
}

/// Starts the delivery task for `publisher`. Dropping the returned sink aborts the task.
pub fn open_sink(publisher: Arc<impl Publisher>) -> Box<dyn Sink> {
    let queue = Arc::<PublishQueue>::default();
    Box::new(PublisherSink { task: crate::task::spawn(run_delivery_loop(publisher, queue.clone())), queue })
}

/// Opens sinks for a [`Publisher`] that has no checks of its own.
pub struct PublisherSinkFactory<P>(pub Arc<P>);

impl<P: Publisher> SinkFactory for PublisherSinkFactory<P> {
    fn open(self: Arc<Self>) -> Result<Box<dyn Sink>> {
        Ok(open_sink(self.0.clone()))
    }
}

/// Tries up to `host_count` hosts in order. Returns the first connection, or else the last error.
pub async fn connect_to_any_host<C: Publisher>(publisher: &C, host_count: usize) -> Result<C::Connection> {
    let mut result = connect(publisher, 0).await;
    for attempt in 1..host_count {
        if result.is_err() {
            result = connect(publisher, attempt).await;
        }
    }
    result
}

/// Connects to one host, with a timeout.
pub async fn connect<C: Publisher>(publisher: &C, attempt: usize) -> Result<C::Connection> {
    const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
    timeout(CONNECT_TIMEOUT, publisher.connect(attempt))
        .await
        .unwrap_or_else(|_| Err(Error::timeout(format!("no connection within {} s", CONNECT_TIMEOUT.as_secs()))))
}

async fn run_delivery_loop(publisher: Arc<impl Publisher>, queue: Arc<PublishQueue>) {
    const MIN_RECONNECT_DELAY: Duration = Duration::from_millis(20);
    const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(2);
    let mut backoff = Backoff::new(MIN_RECONNECT_DELAY, MAX_RECONNECT_DELAY, fastrand::u64(..));
    let mut failure_count = 0;
    for attempt in 0..=usize::MAX {
        let error = match connect(&*publisher, attempt).await {
            Ok(connection) => {
                let connected_at = Instant::now();
                queue.set_last_error(None);
                let error = publisher.deliver(connection, &queue).await;
                // A disconnect that one message caused is no reason to delay the others.
                if queue.take_isolated_disconnect() || connected_at.elapsed() > MAX_RECONNECT_DELAY {
                    failure_count = 0;
                }
                queue.fail_in_flight(error.clone());
                error
            }
            Err(error) => {
                // Otherwise a shutdown would wait for the results of requests that were never sent.
                queue.fail_queued(&Arc::new(error.clone()));
                error
            }
        };
        tracing::debug!("connecting to the broker again: {error}");
        queue.set_last_error(Some(error.to_string()));
        failure_count += 1;
        sleep(backoff.compute_delay(failure_count)).await;
    }
}

struct PublisherSink {
    queue: Arc<PublishQueue>,
    task: AbortOnDropHandle<()>,
}

#[async_trait]
impl Sink for PublisherSink {
    fn publish(&mut self, requests: Vec<PublishRequest>) {
        self.queue.enqueue(requests);
    }

    async fn wait_for_results(&mut self) -> Vec<PublishResult> {
        tokio::select! {
            biased;
            results = self.queue.wait_for_results() => results,
            join_result = &mut self.task => panic!("the delivery task ended unexpectedly: {join_result:?}"),
        }
    }

    fn get_pipeline_limit(&self) -> Option<usize> {
        self.queue.get_pipeline_limit()
    }

    fn get_last_error(&self) -> Option<String> {
        self.queue.get_last_error()
    }
}
