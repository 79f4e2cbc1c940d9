//! Kafka brokers, as single nodes or as a cluster.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use rdkafka::admin::{AdminClient, AdminOptions, AlterConfig, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use super::{Server, find_newest_java};
use crate::broker::{Broker, Record};
use crate::host::{TempDir, capture_stdout, find_free_port, get_installed_path};
use crate::proxy::Proxy;
use crate::{TEST_TIMEOUT, block_on, certificates, wait_until};

/// A Kafka node, usually the only one in its cluster. Topics have six partitions by default.
pub struct Kafka {
    /// The node's process and directory.
    pub server: Server,
    port: u16,
    admin: AdminClient<DefaultClientContext>,
}

/// A record that preserves null header values and binary data. Bytes that are not UTF-8 are escaped.
#[derive(Clone, Debug, PartialEq)]
pub struct RawRecord {
    /// The partition number.
    pub partition: i32,
    /// The record key.
    pub key: Option<String>,
    /// The payload, or `None` for a tombstone.
    pub value: Option<String>,
    /// The headers, whose values can be null.
    pub headers: BTreeMap<String, Option<String>>,
    /// The record's timestamp, since the Unix epoch.
    pub timestamp_millis: Option<i64>,
}

/// The authenticated listeners of [`Kafka::start_secure`].
pub struct SecurePorts {
    /// TLS, with a required client certificate.
    pub tls: u16,
    /// PLAIN and SCRAM over TLS, for `relay` with the password `s3cret`.
    pub sasl: u16,
}

impl Kafka {
    /// Returns the broker that all tests share.
    pub fn get_shared() -> &'static Self {
        static SHARED: LazyLock<Kafka> = LazyLock::new(|| Kafka::start(&[]));
        &SHARED
    }

    /// Starts a private broker. Each of `settings` is `name=value`.
    pub fn start(settings: &[&str]) -> Self {
        Self::start_on_port(find_free_port(), settings)
    }

    /// Starts a private broker that listens on `port`.
    pub fn start_on_port(port: u16, settings: &[&str]) -> Self {
        Self::launch(port, &generate_cluster_id(), "", settings, &[]).into_ready()
    }

    /// Starts a private broker and a proxy. The broker advertises the proxy's port, so clients connect through it.
    pub fn start_behind_proxy() -> (Self, Proxy) {
        let port = find_free_port();
        let proxy = Proxy::start(port);
        (Self::start_with_advertised_port(proxy.port, port), proxy)
    }

    /// Starts a private broker that listens on `port` and advertises `advertised_port` to its clients.
    pub fn start_with_advertised_port(advertised_port: u16, port: u16) -> Self {
        Self::launch(
            port,
            &generate_cluster_id(),
            "",
            &[&format!("advertised.listeners=PLAINTEXT://127.0.0.1:{advertised_port}")],
            &[],
        )
        .into_ready()
    }

    /// Starts three nodes. Each topic has three replicas, and a write needs two in-sync replicas.
    pub fn start_cluster() -> [Self; 3] {
        let nodes = [1, 2, 3].map(|id| (id, find_free_port(), find_free_port()));
        let voters = nodes.map(|(id, _, controller_port)| format!("{id}@127.0.0.1:{controller_port}")).join(",");
        let cluster_id = generate_cluster_id();
        let launch = |(id, port, controller_port)| {
            let settings = format!(
                "node.id={id}\nlisteners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}\n\
                 controller.quorum.voters={voters}\ndefault.replication.factor=3\nmin.insync.replicas=2\n\
                 broker.heartbeat.interval.ms=500\nbroker.session.timeout.ms=4000"
            );
            Self::launch(port, &cluster_id, "", &[&settings], &[])
        };
        let cluster = nodes.map(launch).map(Self::into_ready);
        let count_brokers =
            || cluster[0].admin.inner().fetch_metadata(None, TEST_TIMEOUT).map(|metadata| metadata.brokers().len());
        wait_until("all three brokers have joined the cluster", || count_brokers() == Ok(3));
        cluster
    }

    /// Returns the index in [`Self::start_cluster`]'s result of the leader of the first partition of `topic`.
    pub fn get_leader_index(&self, topic: &str) -> usize {
        let metadata = self.admin.inner().fetch_metadata(Some(topic), TEST_TIMEOUT).unwrap();
        metadata.topics()[0].partitions()[0].leader() as usize - 1
    }

    /// Starts a private broker that also has a TLS listener and a SASL listener.
    pub fn start_secure() -> (Self, SecurePorts) {
        let tls = find_free_port();
        let sasl = find_free_port();
        let format_login_module = |name: &str| format!("org.apache.kafka.common.security.{name}LoginModule required");
        let settings = [
            &format!("ssl.keystore.location={}", certificates::get_path("server.both")),
            &format!("ssl.truststore.location={}", certificates::get_path("ca.pem")),
            "listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL",
            "ssl.keystore.type=PEM",
            "ssl.truststore.type=PEM",
            "listener.name.ssl.ssl.client.auth=required",
            "sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
            &format!(
                r#"listener.name.sasl_ssl.plain.sasl.jaas.config={} user_relay="s3cret";"#,
                format_login_module("plain.Plain")
            ),
            &format!("listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config={};", format_login_module("scram.Scram")),
            &format!("listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={};", format_login_module("scram.Scram")),
        ];
        let users =
            ["-S", "SCRAM-SHA-256=[name=relay,password=s3cret]", "-S", "SCRAM-SHA-512=[name=relay,password=s3cret]"];
        let listeners = format!(",SSL://localhost:{tls},SASL_SSL://localhost:{sasl}");
        (
            Self::launch(find_free_port(), &generate_cluster_id(), &listeners, &settings, &users).into_ready(),
            SecurePorts { tls, sasl },
        )
    }

    fn launch(
        port: u16,
        cluster_id: &str,
        extra_listeners: &str,
        settings: &[&str],
        format_arguments: &[&str],
    ) -> Self {
        let directory = TempDir::new();
        let controller_port = find_free_port();
        let config = directory.path().join("server.properties");
        let lines = [
            "node.id=1",
            "process.roles=broker,controller",
            &format!(
                "listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}{extra_listeners}"
            ),
            &format!("controller.quorum.voters=1@127.0.0.1:{controller_port}"),
            "controller.listener.names=CONTROLLER",
            &format!("log.dirs={}/data", directory.path().display()),
            "num.partitions=6",
            "offsets.topic.num.partitions=1",
            "group.initial.rebalance.delay.ms=0",
            "offsets.topic.replication.factor=1",
        ];
        std::fs::write(&config, [&lines, settings].concat().join("\n")).unwrap();
        capture_stdout(
            Self::build_java_command()
                .args(["kafka.tools.StorageTool", "format", "-t", cluster_id, "-c"])
                .arg(&config)
                .args(format_arguments),
        );

        let mut command = Self::build_java_command();
        command.args(["-Xms1g", "-Xmx1g", "kafka.Kafka"]).arg(&config);
        let admin = build_client_config(port).create().unwrap();
        Self { server: Server::spawn(command, directory), port, admin }
    }

    fn into_ready(mut self) -> Self {
        self.wait_until_ready();
        self
    }

    /// Returns a `java` command with Kafka's jars on the class path.
    pub fn build_java_command() -> Command {
        let mut command = Command::new(find_newest_java());
        if cfg!(debug_assertions) {
            // Unlike a benchmark, a test is too short to benefit from the optimising JIT compiler.
            command.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]);
        }
        command
            .arg("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn")
            .arg("-cp")
            .arg(get_installed_path("kafka/libs").join("*"));
        command
    }

    /// Returns the `host:port` of the plaintext listener.
    pub fn get_address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// Creates a topic, and waits until each partition has a leader.
    pub fn create_topic(&self, name: &str, partition_count: i32, settings: &[(&str, &str)]) {
        const DEFAULT_REPLICATION_FACTOR: i32 = -1;
        let mut topic = NewTopic::new(name, partition_count, TopicReplication::Fixed(DEFAULT_REPLICATION_FACTOR));
        topic.config = settings.to_vec();
        block_on(self.admin.create_topics([&topic], &AdminOptions::new())).unwrap().remove(0).unwrap();
        wait_until("the topic has leaders", || self.fetch_end_offsets(name).len() == partition_count as usize);
    }

    /// Sets `setting` of the topic `name` to `value`, and resets its other settings to their defaults.
    pub fn configure_topic(&self, name: &str, setting: &str, value: &str) {
        let change = AlterConfig::new(ResourceSpecifier::Topic(name)).set(setting, value);
        block_on(self.admin.alter_configs([&change], &AdminOptions::new())).unwrap().remove(0).unwrap();
    }

    /// Calls `visit` for each record that is now in `topic`, in order within each partition.
    pub fn scan_topic(&self, topic: &str, mut visit: impl FnMut(&BorrowedMessage<'_>)) {
        let end_offsets = self.fetch_end_offsets(topic);
        let mut remaining_count: i64 = end_offsets.iter().sum();
        if remaining_count == 0 {
            return;
        }
        let consumer = self.create_consumer(topic, end_offsets.len());
        let mut last_progress = Instant::now();
        while remaining_count > 0 {
            assert!(
                last_progress.elapsed() < TEST_TIMEOUT,
                "timed out reading {topic}: {remaining_count} records remain"
            );
            if let Some(Ok(message)) = consumer.poll(Duration::from_millis(100))
                && message.offset() < end_offsets[message.partition() as usize]
            {
                visit(&message);
                remaining_count -= 1;
                last_progress = Instant::now();
            }
        }
    }

    /// Returns the records that are now in `topic`, in order within each partition.
    pub fn read_raw_records(&self, topic: &str) -> Vec<RawRecord> {
        let to_escaped_text =
            |bytes: &[u8]| String::from_utf8(bytes.to_vec()).unwrap_or_else(|_| bytes.escape_ascii().to_string());
        let mut records = Vec::new();
        self.scan_topic(topic, |message| {
            let headers = message.headers().into_iter().flat_map(|headers| headers.iter());
            records.push(RawRecord {
                partition: message.partition(),
                key: message.key().map(to_escaped_text),
                value: message.payload().map(to_escaped_text),
                headers: headers.map(|header| (header.key.to_owned(), header.value.map(to_escaped_text))).collect(),
                timestamp_millis: message.timestamp().to_millis(),
            });
        });
        records
    }

    /// Returns a consumer that reads the first `partition_count` partitions of `topic` from offset 0.
    pub fn create_consumer(&self, topic: &str, partition_count: usize) -> BaseConsumer {
        let mut config = build_client_config(self.port);
        config.set("group.id", "unused").set("enable.auto.commit", "false");
        let consumer: BaseConsumer =
            config.set("fetch.wait.max.ms", "10").set("fetch.queue.backoff.ms", "5").create().unwrap();
        let mut assignment = TopicPartitionList::new();
        for partition in 0..partition_count {
            assignment.add_partition_offset(topic, partition as i32, Offset::Offset(0)).unwrap();
        }
        consumer.assign(&assignment).unwrap();
        consumer
    }

    /// Returns the end offset of each partition, or no offsets if `topic` does not exist. Retries while the broker is
    /// unavailable, so that an outage is never mistaken for an empty topic.
    fn fetch_end_offsets(&self, topic: &str) -> Vec<i64> {
        let client = self.admin.inner();
        let timeout = Duration::from_secs(10);
        let try_fetch = || -> KafkaResult<Vec<i64>> {
            let metadata = client.fetch_metadata(Some(topic), timeout)?;
            let error = metadata.topics()[0].error().map(RDKafkaErrorCode::from);
            if let Some(error) = error.filter(|error| *error != RDKafkaErrorCode::UnknownTopicOrPartition) {
                return Err(KafkaError::MetadataFetch(error));
            }
            let partition_count = metadata.topics()[0].partitions().len() as i32;
            (0..partition_count).map(|partition| Ok(client.fetch_watermarks(topic, partition, timeout)?.1)).collect()
        };
        let mut end_offsets = Ok(Vec::new());
        wait_until(&format!("Kafka returns the end offsets of {topic}"), || {
            end_offsets = try_fetch();
            end_offsets.is_ok()
        });
        end_offsets.unwrap()
    }

    fn wait_until_ready(&mut self) {
        self.server.wait_until_ready(|| {
            // A client that has seen the node down or fenced can take minutes to connect again.
            self.admin = build_client_config(self.port).create().unwrap();
            self.admin
                .inner()
                .fetch_metadata(None, Duration::from_secs(1))
                .is_ok_and(|metadata| !metadata.brokers().is_empty())
        });
    }
}

impl Broker for Kafka {
    fn get_url(&self) -> String {
        format!("kafka://{}", self.get_address())
    }

    fn declare_topic(&self, topic: &str) {
        self.create_topic(topic, 3, &[]);
    }

    fn count_messages(&self, topic: &str) -> usize {
        self.fetch_end_offsets(topic).iter().sum::<i64>() as usize
    }

    fn visit_records(&self, topic: &str, visit: &mut dyn FnMut(Record)) {
        self.scan_topic(topic, |message| {
            let to_text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).unwrap();
            let mut headers = BTreeMap::new();
            for header in message.headers().iter().flat_map(|headers| headers.iter()) {
                let previous_value = headers.insert(header.key.to_owned(), to_text(header.value.unwrap_or_default()));
                assert_eq!(previous_value, None, "duplicate header {}", header.key);
            }
            let key = message.key().map(to_text);
            let value = message.payload().map(<[u8]>::to_vec);
            visit(Record { partition: message.partition(), key, value, headers, ..Record::default() });
        });
    }

    fn set_frozen(&mut self, is_frozen: bool) {
        self.server.set_frozen(is_frozen);
    }

    fn crash(&mut self) {
        self.server.crash();
    }

    fn restart(&mut self) {
        self.server.respawn();
        self.wait_until_ready();
    }
}

/// Returns 16 bytes in unpadded base64, which differ for each call in this process.
fn generate_cluster_id() -> String {
    static NEXT_NUMBER: AtomicU16 = AtomicU16::new(0);
    format!("dGVzdGtpdC1jbHVz{:05}Q", NEXT_NUMBER.fetch_add(1, Ordering::Relaxed))
}

fn build_client_config(port: u16) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", format!("127.0.0.1:{port}"));
    config.set("allow.auto.create.topics", "false").set("reconnect.backoff.max.ms", "200");
    config
}
