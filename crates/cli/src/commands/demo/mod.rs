//! `outboxd demo`: runs the real relay on SQLite, between a small shop and a small billing consumer.

mod live;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use outboxd_client::{BoxError, Claim, Dialect, Event, Inbox, Outbox};
use outboxd_core::{Error, Message};
use outboxd_relay::brokers::Destination;
use outboxd_relay::{Address, Config, Relay, Result, RunOptions, admin};
use rusqlite::Connection;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_util::sync::CancellationToken;

use crate::exit::ExitStatus;
use crate::settings::parse_listen_address;
use crate::terminal::{format_count, print_line};

/// Runs the demonstration. With `listen`, then keeps running with a live console on that address.
pub async fn run(listen: Option<&String>) -> Result<ExitStatus> {
    let listen = listen.map(|text| parse_listen_address(text.trim())).transpose();
    let listen = listen.map_err(|message| Error::invalid_config("--listen", message, "Give a port, such as 9464"))?;
    let directory = tempfile::tempdir().map_err(to_demo_error)?;
    let path = directory.path().join("shop.db");
    let config =
        Config::new(Address { scheme: "sqlite".into(), path: path.display().to_string(), ..Address::default() });
    admin::init(&config).await?;
    let mut shop = Connection::open(&path).map_err(to_demo_error)?;
    let mut billing = BillingConsumer::open().map_err(to_demo_error)?;

    print_line("1. A shop saves each order and its event in one transaction.")?;
    shop.execute_batch("CREATE TABLE orders (id integer PRIMARY KEY, total integer)").map_err(to_demo_error)?;
    for (order, is_paid) in (1..).zip([true, true, false, true, true, true]) {
        place_order(&mut shop, order, is_paid).map_err(to_demo_error)?;
        print_line(format!(
            "   order {order} {}",
            if is_paid { "commits" } else { "rolls back: the card is declined" }
        ))?;
    }

    print_line("\n2. A relay publishes to billing, and dies in mid-batch, before it has recorded any progress.")?;
    let (broker, mut deliveries) = unbounded_channel();
    let crashing_relay =
        build_relay(&config, broker.clone(), Some(DELIVERY_COUNT_BEFORE_CRASH)).run(CancellationToken::new());
    let consume = async {
        for _ in 0..DELIVERY_COUNT_BEFORE_CRASH {
            billing.receive(&deliveries.recv().await.expect("the sender outlives this loop"))?;
        }
        Result::Ok(())
    };
    tokio::select! {
        result = consume => result?,
        result = crashing_relay => drop(result?),
    }
    print_line("   (the relay has exited)")?;

    print_line(
        "\n3. A second relay takes over when the lease runs out, and sends all that is not known to have arrived.",
    )?;
    build_relay(&config, broker, None).run(CancellationToken::new()).await?;
    while let Ok(message) = deliveries.try_recv() {
        billing.receive(&message)?;
    }
    match (verify_invoices(&shop, &billing)?, listen) {
        (ExitStatus::Success, Some(address)) => live::run(config, shop, address).await,
        (status, _) => Ok(status),
    }
}

const DELIVERY_COUNT_BEFORE_CRASH: usize = 2;

fn place_order(shop: &mut Connection, order: i64, is_paid: bool) -> std::result::Result<(), BoxError> {
    let mut transaction = shop.transaction()?;
    let total = order * 10;
    transaction.execute("INSERT INTO orders VALUES (?, ?)", (order, total))?;
    let created = Event::json("Order", order, "OrderCreated", &serde_json::json!({ "total": total }))?;
    Outbox::new().enqueue_blocking(&mut transaction, created)?;
    Ok(if is_paid { transaction.commit() } else { transaction.rollback() }?)
}

/// Builds a relay that publishes to `broker`. With `hang_after_count`, it delivers that many messages and confirms
/// none.
fn build_relay(config: &Config, broker: UnboundedSender<Arc<Message>>, hang_after_count: Option<usize>) -> Relay {
    let sent_count = AtomicUsize::new(0);
    let publish = move |message| {
        let is_delivered = sent_count.fetch_add(1, Ordering::Relaxed) < hang_after_count.unwrap_or(usize::MAX)
            && broker.send(message).is_ok();
        async move { if is_delivered && hang_after_count.is_none() { Ok(()) } else { std::future::pending().await } }
    };
    let mut options = RunOptions { drain: true, ..RunOptions::default() };
    options.limits.lease_duration = Duration::from_secs(1);
    Relay::new(config.clone(), Destination::from_fn("billing", publish), options)
}

fn verify_invoices(shop: &Connection, billing: &BillingConsumer) -> Result<ExitStatus> {
    let orders = query_ids(shop, "SELECT id FROM orders").map_err(to_demo_error)?;
    let invoices = query_ids(&billing.database, "SELECT order_id FROM invoices").map_err(to_demo_error)?;
    let lost_count = orders.iter().filter(|order| !invoices.contains(order)).count();
    let phantom_count = invoices.iter().filter(|invoice| !orders.contains(invoice)).count();
    let committed = format_count(orders.len(), "order");
    let billed = format_count(invoices.len(), "invoice");
    let duplicates = format_count(billing.duplicate_count, "repeat");
    print_line(format!(
        "\n4. {committed} committed, {billed} written, {duplicates} dropped: {lost_count} lost, {phantom_count} invented."
    ))?;
    Ok(if lost_count == 0 && invoices.len() == orders.len() { ExitStatus::Success } else { ExitStatus::Failure })
}

fn query_ids(database: &Connection, query: &str) -> rusqlite::Result<Vec<i64>> {
    database.prepare(query)?.query_map([], |row| row.get(0))?.collect()
}

fn to_demo_error(error: impl std::fmt::Display) -> Error {
    Error::needs_operator(
        "demo_database_failed",
        format!("the demo cannot use its database: {error}"),
        "Point TMPDIR at a writable directory",
    )
}

/// A consumer with an inbox.
struct BillingConsumer {
    database: Connection,
    inbox: Inbox,
    duplicate_count: usize,
}

impl BillingConsumer {
    fn open() -> rusqlite::Result<Self> {
        let database = Connection::open_in_memory()?;
        let inbox = Inbox::new("billing");
        database.execute_batch(&(inbox.schema(Dialect::Sqlite) + "CREATE TABLE invoices (order_id integer)"))?;
        Ok(Self { database, inbox, duplicate_count: 0 })
    }

    fn receive(&mut self, message: &Message) -> Result<()> {
        let order = message.key().unwrap_or_default();
        if self.write_invoice(&message.unique_id(), order).map_err(to_demo_error)? == Claim::First {
            return print_line(format!("   billing gets order {order} and writes its invoice"));
        }
        self.duplicate_count += 1;
        print_line(format!("   billing gets order {order} again: the id is in its inbox, so it drops the repeat"))
    }

    fn write_invoice(&mut self, event_id: &str, order: &str) -> std::result::Result<Claim, BoxError> {
        let mut transaction = self.database.transaction()?;
        let claim = self.inbox.claim_blocking(&mut transaction, event_id)?;
        if claim == Claim::First {
            transaction.execute("INSERT INTO invoices VALUES (?)", [order])?;
        }
        transaction.commit()?;
        Ok(claim)
    }
}
