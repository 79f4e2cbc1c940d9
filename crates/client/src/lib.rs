//! The application's side of the transactional outbox: [`Outbox::enqueue`] writes an event in the transaction that
//! changes the data, and [`Inbox::claim`] lets a handler act on each event once.
//!
//! ```
//! use outboxd_client::{Event, Outbox};
//!
//! async fn place_order(pool: &sqlx::PgPool, outbox: &Outbox) -> Result<(), Box<dyn std::error::Error>> {
//!     let mut transaction = pool.begin().await?;
//!     sqlx::query("INSERT INTO orders (id, cents) VALUES (42, 1250)").execute(&mut *transaction).await?;
//!     let created = Event::json("Order", 42, "OrderCreated", &serde_json::json!({ "cents": 1250 }))?;
//!     outbox.enqueue(&mut transaction, created).await?;
//!     Ok(transaction.commit().await?)
//! }
//! ```
//!
//! These functions accept only a transaction. Neither a pool nor a bare connection compiles:
//!
//! ```compile_fail,E0277
//! async fn not_atomic(pool: &mut sqlx::PgPool, event: outboxd_client::Event) {
//!     outboxd_client::Outbox::new().enqueue(pool, event).await;
//! }
//! ```
//!
//! ```compile_fail,E0277
//! fn not_atomic(connection: &mut diesel::PgConnection, event: outboxd_client::Event) {
//!     outboxd_client::Outbox::new().enqueue_blocking(connection, event);
//! }
//! ```
//!
//! | Feature | Adds |
//! |---|---|
//! | `sqlx-postgres`, `sqlx-mysql`, `sqlx-sqlite` | `sqlx::Transaction` |
//! | `tokio-postgres` | `tokio_postgres::Transaction` |
//! | `diesel-postgres`, `diesel-mysql`, `diesel-mariadb`, `diesel-sqlite` | `DieselTransaction` |
//! | `diesel-async`, with one of those | `AsyncDieselTransaction` |
//! | `sea-orm` | `sea_orm::DatabaseTransaction` |
//! | `rusqlite` | `rusqlite::Transaction` |
//! | `opentelemetry` | the current trace's context in each event |
//! | `kafka`, `rabbitmq` | ready-made consumers, in `consumer` |
//! | `redis` | `guard`, for consumers with no SQL database |
#![deny(missing_docs)]

mod adapters;
#[cfg(feature = "consumer")]
pub mod consumer;
mod driver_error;
mod error;
mod event;
#[cfg(feature = "redis")]
pub mod guard;
mod inbox;
mod outbox;
pub mod schema;
mod statement;
mod table;
#[cfg(feature = "opentelemetry")]
mod trace;
mod transaction;

#[cfg(feature = "diesel")]
pub use adapters::diesel::DieselTransaction;
#[cfg(feature = "diesel-async")]
pub use adapters::diesel_async::AsyncDieselTransaction;
#[doc(hidden)]
pub use error::format_error_chain;
pub use error::{BoxError, Error, Result};
pub use event::Event;
#[doc(hidden)]
pub use event::RESERVED_HEADERS;
pub use inbox::{Claim, Inbox};
pub use outbox::Outbox;
pub use statement::Dialect;
pub use transaction::{BlockingTransaction, Transaction};
pub use uuid::Uuid;
