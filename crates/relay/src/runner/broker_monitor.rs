//! Probes the broker in the background, so that a relay knows whether it could publish even while it stands by.

use std::sync::Arc;
use std::time::Duration;

use outboxd_core::Template;
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::brokers::{BrokerInfo, Destination};
use crate::leader_loop::RelayStats;
use crate::pipeline::list_topics;
use crate::{Config, Result};

const PROBE_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// A handle to the probing task, which ends with the last clone.
#[derive(Clone)]
pub struct BrokerMonitor {
    results: watch::Receiver<Option<Result<BrokerInfo>>>,
    probe_requests: Arc<Notify>,
    _task: Arc<AbortOnDropHandle<()>>,
}

impl BrokerMonitor {
    /// Starts probing. Each result also sets [`RelayStats::broker_error`].
    pub fn spawn(config: &Config, destination: &Destination, stats: watch::Sender<RelayStats>) -> Self {
        let topics: Vec<Template> = list_topics(config).into_iter().cloned().collect();
        let destination = destination.clone();
        let probe_interval = config.tuning.broker_probe_interval;
        let (sender, results) = watch::channel(None);
        let probe_requests = Arc::new(Notify::new());
        let requests = probe_requests.clone();
        let task = crate::task::spawn(async move {
            let topics: Vec<&Template> = topics.iter().collect();
            let mut last_published_count = 0;
            loop {
                let result = destination.sink_factory.probe(&topics).await;
                stats.send_modify(|stats| {
                    // Connections that are already open may still work.
                    let is_publishing = stats.published_count > last_published_count;
                    last_published_count = stats.published_count;
                    let error = result.as_ref().err().filter(|_| !is_publishing);
                    stats.broker_error = error.map(|error| format!("cannot connect to {}: {error}", destination.label));
                });
                let interval = if result.is_ok() { probe_interval } else { PROBE_RETRY_INTERVAL };
                sender.send_replace(Some(result));
                let _ = tokio::time::timeout(interval, requests.notified()).await;
            }
        });
        Self { results, probe_requests, _task: Arc::new(task) }
    }

    /// Returns `None` until the first probe has finished.
    pub fn get_latest(&mut self) -> Option<Result<BrokerInfo>> {
        self.results.borrow_and_update().clone()
    }

    /// Waits for a result that [`Self::get_latest`] has not returned yet.
    pub async fn wait_for_result(&mut self) {
        self.results.changed().await.expect("the probing task ends only with its handles");
    }

    /// Waits for the next probe to finish, and starts it now unless it is running. Returns whether it succeeded.
    pub async fn probe_now(&mut self) -> bool {
        self.results.mark_unchanged();
        self.probe_requests.notify_one();
        self.wait_for_result().await;
        matches!(self.get_latest(), Some(Ok(_)))
    }
}
