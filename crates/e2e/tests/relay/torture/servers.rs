//! Dedicated servers, each behind a proxy, that are reused across rounds.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::process::Signal;
use outboxd_testkit::proxy::Proxy;
use outboxd_testkit::servers::{Kafka, MySql, Nats, Postgres, RabbitMq, Redis, Reply, Webhook};

/// The servers that have been started, indexed by [`Engine`] and by [`BrokerKind`].
#[derive(Default)]
pub struct Servers {
    databases: [Option<(DatabaseServer, Proxy)>; 4],
    brokers: [Option<(BrokerServer, Proxy)>; 5],
}

/// The broker of a round.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BrokerKind {
    Kafka,
    RabbitMq,
    Nats,
    Redis,
    Webhook,
}

/// A running database server. `MySql` also covers MariaDB, and `Sqlite` has no process.
pub enum DatabaseServer {
    Postgres(Postgres),
    MySql(MySql),
    Sqlite,
}

/// A running broker. Those whose message size limit can be changed at run time have their own variant.
pub enum BrokerServer {
    Kafka(Box<Kafka>),
    Webhook(Webhook),
    Other(Box<dyn Broker>),
}

impl Servers {
    /// Returns the servers for `engine` and `broker` with their proxies, and starts them on first use.
    pub fn get_or_start(
        &mut self,
        engine: Engine,
        broker: BrokerKind,
    ) -> (&mut (DatabaseServer, Proxy), &mut (BrokerServer, Proxy)) {
        (
            self.databases[engine as usize].get_or_insert_with(|| DatabaseServer::start(engine)),
            self.brokers[broker as usize].get_or_insert_with(|| broker.start()),
        )
    }
}

impl DatabaseServer {
    fn start(engine: Engine) -> (Self, Proxy) {
        let add_proxy = |server: MySql| (Proxy::start(server.port), Self::MySql(server));
        let (proxy, server) = match engine {
            Engine::Postgres => {
                let server = Postgres::start(&["wal_level=logical", "max_replication_slots=1000"]);
                (Proxy::start(server.port), Self::Postgres(server))
            }
            Engine::MySql => add_proxy(MySql::start(&MySql::GTID_OPTIONS)),
            Engine::MariaDb => {
                add_proxy(MySql::start_mariadb(&["--log-bin", "--binlog-format=ROW", "--sync-binlog=1"]))
            }
            Engine::Sqlite => (Proxy::start(0), Self::Sqlite),
        };
        (server, proxy)
    }

    /// Creates an empty database.
    pub fn create_database(&self) -> Database {
        match self {
            Self::Postgres(server) => server.create_database(),
            Self::MySql(server) => server.create_database(),
            Self::Sqlite => Database::new(Engine::Sqlite),
        }
    }

    /// Kills the server if `is_crash`, and otherwise shuts it down cleanly.
    pub fn stop(&mut self, is_crash: bool) {
        match self {
            Self::Postgres(server) if is_crash => server.crash(),
            Self::Postgres(server) => server.shut_down(),
            Self::MySql(mysql) => {
                mysql.server.process.signal_and_wait(if is_crash { Signal::KILL } else { Signal::TERM });
            }
            Self::Sqlite => {}
        }
    }

    /// Starts the server again after [`Self::stop`].
    pub fn restart(&mut self) {
        match self {
            Self::Postgres(server) => server.restart(),
            Self::MySql(server) => server.restart(),
            Self::Sqlite => {}
        }
    }
}

impl BrokerKind {
    /// Every kind of broker.
    pub const ALL: [Self; 5] = [Self::Kafka, Self::RabbitMq, Self::Nats, Self::Redis, Self::Webhook];

    fn start(self) -> (BrokerServer, Proxy) {
        let mut server = match self {
            Self::Kafka => {
                let (kafka, proxy) = Kafka::start_behind_proxy();
                return (BrokerServer::Kafka(kafka.into()), proxy);
            }
            Self::RabbitMq => BrokerServer::Other(Box::new(RabbitMq::start(""))),
            Self::Nats => BrokerServer::Other(Box::new(Nats::start(""))),
            Self::Redis => BrokerServer::Other(Box::new(Redis::start(""))),
            Self::Webhook => BrokerServer::Webhook(Webhook::start()),
        };
        let proxy = Proxy::start(server.get_port());
        (server, proxy)
    }
}

impl BrokerServer {
    /// Returns the server as a [`Broker`].
    pub fn as_broker_mut(&mut self) -> &mut dyn Broker {
        match self {
            Self::Kafka(kafka) => &mut **kafka,
            Self::Webhook(webhook) => webhook,
            Self::Other(broker) => &mut **broker,
        }
    }

    /// Returns the port in the broker's URL.
    pub fn get_port(&mut self) -> u16 {
        let address: outboxd_relay::Address = self.as_broker_mut().get_url().parse().unwrap();
        address.hosts[0].1.unwrap()
    }

    /// Makes the broker reject or accept padded events on `topic`. Returns false if it cannot change that at run time.
    pub fn set_message_size_limited(&self, topic: &str, is_limited: bool) -> bool {
        let max_bytes = if is_limited { 5000 } else { 1_000_000 };
        match self {
            Self::Kafka(kafka) => kafka.configure_topic(topic, "max.message.bytes", &max_bytes.to_string()),
            Self::Webhook(webhook) => webhook.set_handler(move |request| {
                if request.body.len() > max_bytes { Reply::StatusAndHeaders("413 No") } else { Reply::Normal }
            }),
            Self::Other(_) => return false,
        }
        true
    }
}
