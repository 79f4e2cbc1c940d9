//! Ready-made consumers, which receive, begin, claim, run the handler, commit, and only then acknowledge.
//!
//! ```no_run
//! use outboxd_client::consumer::{Consumer, Delivery, Kafka};
//! use outboxd_client::{BoxError, Event, Inbox, Outbox};
//!
//! # async fn bill(pool: sqlx::PgPool) -> Result<(), BoxError> {
//! let outbox = Outbox::new();
//! let orders = Kafka::new("localhost:9092", ["outbox.event.Order"]);
//! // Without `move`, `tokio::spawn` would find that "`Send` is not general enough".
//! let handler = async move |transaction: &mut sqlx::PgTransaction<'static>, order: &Delivery| -> Result<(), BoxError> {
//!     let id: i64 = order.json()?;
//!     sqlx::query("INSERT INTO invoices (order_id) VALUES ($1)").bind(id).execute(&mut **transaction).await?;
//!     outbox.enqueue(transaction, Event::new("Invoice", id, "InvoiceWritten")).await?;
//!     Ok(())
//! };
//! tokio::spawn(Consumer::new(pool, Inbox::new("billing")).run(orders, handler, tokio::signal::ctrl_c())).await??;
//! # Ok(())
//! # }
//! ```

mod delivery;
#[cfg(feature = "kafka")]
mod kafka;
mod key_queues;
pub(crate) mod pool;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
mod subscription;

use std::pin::pin;
use std::time::Duration;

pub use delivery::Delivery;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
#[cfg(feature = "kafka")]
pub use kafka::Kafka;
use key_queues::KeyQueues;
pub use pool::{Diesel, Pool, Pooled, TokioPostgres};
#[cfg(feature = "rabbitmq")]
pub use rabbitmq::RabbitMq;
pub use subscription::Source;
use subscription::{ReceivedMessage, Subscription};
use tokio::sync::Semaphore;

use crate::statement::CachePolicy;
use crate::transaction::{Execute, build_guarded_statement};
use crate::{BoxError, Claim, Inbox, Result, Transaction};

const DEFAULT_CONCURRENCY: usize = 8;
const DEFAULT_MAX_RETRY_DELAY: Duration = Duration::from_secs(30);
/// Before jitter, the delay after attempt `n` is this times `2^n`.
const BASE_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Where a consumer's transactions come from: an sqlx pool, a SeaORM connection, or a [`Pool`].
///
/// Its futures are cancellation safe: dropping one never leaves a transaction open for a connection's next user.
pub trait Database: Send + Sync {
    /// The transaction that the handler receives. Dropping it rolls back.
    type Transaction: Transaction + Send;

    /// Begins a transaction.
    fn begin(&self) -> impl Future<Output = std::result::Result<Self::Transaction, BoxError>> + Send;

    /// Commits `transaction`.
    fn commit(&self, transaction: Self::Transaction) -> impl Future<Output = std::result::Result<(), BoxError>> + Send;
}

/// Runs a handler so that each event takes effect once, and the events of one key are handled in order.
pub struct Consumer<D> {
    database: D,
    inbox: Inbox,
    concurrency: usize,
    max_retry_delay: Duration,
}

impl<D: Database> Consumer<D> {
    /// Creates a consumer with the default settings.
    pub fn new(database: D, inbox: Inbox) -> Self {
        Self { database, inbox, concurrency: DEFAULT_CONCURRENCY, max_retry_delay: DEFAULT_MAX_RETRY_DELAY }
    }

    /// Sets how many keys are handled concurrently, each on its own connection. The default is 8.
    #[must_use]
    pub fn concurrency(self, concurrency: usize) -> Self {
        Self { concurrency: concurrency.clamp(1, key_queues::MAX_BUFFERED_MESSAGES), ..self }
    }

    /// Sets the maximum delay between attempts on a message. The default is 30 s.
    #[must_use]
    pub fn max_retry_delay(self, max_retry_delay: Duration) -> Self {
        Self { max_retry_delay, ..self }
    }

    /// Runs until `stop` is ready, and then lets the handlers that are running finish.
    ///
    /// A handler's error is logged through `tracing`, its transaction is rolled back, and the message is retried
    /// indefinitely. Later messages of its key wait, and other keys continue until 1,000 messages are waiting. To skip
    /// a message, record it and return `Ok`. The consumer also retries during outages of the database or the broker.
    ///
    /// A handler that panics ends the run, and handlers have no timeout. Dropping the future is as safe as a crash.
    pub async fn run<E: Into<BoxError>>(
        self,
        source: impl Source,
        handler: impl AsyncFn(&mut D::Transaction, &Delivery) -> std::result::Result<(), E>,
        stop: impl Future,
    ) -> Result<()> {
        let mut subscription = source.subscribe(self.inbox.consumer())?;
        let handler_permits = Semaphore::new(self.concurrency);
        // This semaphore has no permits. Closing it wakes every message that waits for a retry.
        let stop_signal = Semaphore::new(0);
        let mut key_queues = KeyQueues::default();
        let mut running_handlers = FuturesUnordered::new();
        let mut stop = pin!(stop);
        let result = loop {
            let next = tokio::select! {
                biased;
                _ = &mut stop => break Ok(()),
                Some((message, is_handled)) = running_handlers.next() => {
                    if is_handled {
                        subscription.acknowledge(&message);
                    }
                    key_queues.finish_message(&message)
                }
                message = subscription.receive_message(key_queues.has_capacity()) => match message {
                    Ok(message) => key_queues.admit_message(message),
                    Err(error) => break Err(error),
                },
            };
            if let Some(message) = next {
                running_handlers.push(self.handle_with_retries(message, &handler, &handler_permits, &stop_signal));
            }
        };
        handler_permits.close();
        stop_signal.close();
        while let Some((message, is_handled)) = running_handlers.next().await {
            if is_handled {
                subscription.acknowledge(&message);
            }
        }
        subscription.close().await;
        result
    }

    /// Retries `message` until it is handled, is revoked, or the consumer stops. Returns it, and whether it was
    /// handled.
    ///
    /// The broker redelivers a message that was not handled.
    async fn handle_with_retries<R, E: Into<BoxError>>(
        &self,
        message: ReceivedMessage<R>,
        handler: &impl AsyncFn(&mut D::Transaction, &Delivery) -> std::result::Result<(), E>,
        handler_permits: &Semaphore,
        stop_signal: &Semaphore,
    ) -> (ReceivedMessage<R>, bool) {
        let Delivery { topic, id, key, .. } = &message.delivery;
        for attempt in 1_u32.. {
            let Some(permit) = handler_permits.acquire().await.ok().filter(|_| !message.is_revoked()) else { break };
            let Err(error) = self.handle_delivery(&message.delivery, handler).await else { return (message, true) };
            drop(permit);
            let error = crate::error::format_error_chain(&*error);
            let full_delay = BASE_RETRY_DELAY.saturating_mul(2_u32.saturating_pow(attempt)).min(self.max_retry_delay);
            let pause = full_delay.mul_f64(0.5 + fastrand::f64() / 2.0);
            let consumer = self.inbox.consumer();
            tracing::error!(
                code = "message_failed",
                consumer,
                topic,
                ?id,
                ?key,
                attempt,
                ?pause,
                "a message failed, and will be tried again: {error}"
            );
            let _ = tokio::time::timeout(pause, stop_signal.acquire()).await;
        }
        (message, false)
    }

    async fn handle_delivery<E: Into<BoxError>>(
        &self,
        delivery: &Delivery,
        handler: &impl AsyncFn(&mut D::Transaction, &Delivery) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), BoxError> {
        let mut transaction = self.database.begin().await?;
        let claim = match &delivery.id {
            Some(id) => self.inbox.claim(&mut transaction, id).await?,
            None => {
                tracing::warn!(
                    code = "missing_message_id",
                    topic = delivery.topic,
                    "a message has no id, so a repeat of it would be handled again"
                );
                Claim::First
            }
        };
        if claim == Claim::First {
            handler(&mut transaction, delivery).await.map_err(Into::into)?;
            // If the handler has ignored an error that rolled everything back, the commit would still succeed.
            let mut open_check = build_guarded_statement(&mut transaction, CachePolicy::Cached).await?;
            transaction.execute(open_check.push_sql("SELECT 1")).await.map_err(crate::Error::from)?;
        }
        self.database.commit(transaction).await
    }
}
