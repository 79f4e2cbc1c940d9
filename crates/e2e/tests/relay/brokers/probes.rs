//! `SinkFactory::get_address` and `SinkFactory::probe`, called as an embedding program does.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use outboxd_core::{Error, Template};
use outboxd_relay::Config;
use outboxd_relay::brokers::{BrokerConfig, BrokerInfo, Destination};
use outboxd_testkit::broker::Broker;
use outboxd_testkit::host::find_free_port;
use outboxd_testkit::servers::{Kafka, Nats, RabbitMq, Redis};
use outboxd_testkit::{block_on, generate_unique_name, wait_until};
use serde_json::json;

#[test]
fn address_has_default_ports_and_no_secret() {
    let cases = [
        ("kafka://K1,[::1]:9093", "kafka", "k1:9092,[::1]:9093", ""),
        ("amqps://app:s3cret@mq/shop?exchange=orders", "amqp", "mq:5671", "virtual host shop, exchange orders"),
        ("amqp://mq/%2f", "amqp", "mq:5672", "virtual host /, exchange amq.topic"),
        ("tls://s3cret@n1", "nats", "n1:4222", ""),
        ("rediss://cache/2?wait=1", "redis", "cache:6379", "database 2"),
        ("https://hooks/s3cret?token=s3cret", "http", "hooks:443", "path hash 1ec1c26b50d5d3c5"),
    ];
    for (url, protocol, hosts, namespace) in cases {
        let address = create_destination(url).sink_factory.get_address().unwrap();
        assert_eq!([&address.protocol, &address.hosts.join(","), &address.namespace], [protocol, hosts, namespace]);
    }
    assert_eq!(create_destination("stdout:").sink_factory.get_address(), None);
}

#[test]
fn probe_fails_within_its_timeout_on_a_closed_or_unresponsive_port() {
    const MAX_PROBE_DURATION: Duration = Duration::from_secs(6);
    let silent_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let silent_port = silent_listener.local_addr().unwrap().port();
    let closed_port = find_free_port();
    std::thread::scope(|scope| {
        for scheme in ["kafka", "amqp", "nats", "redis", "https"] {
            for port in [silent_port, closed_port] {
                scope.spawn(move || {
                    let destination = create_destination(&format!("{scheme}://127.0.0.1:{port}"));
                    let start = Instant::now();
                    let result = run_probe(&destination, "orders");
                    assert!(result.is_err(), "{scheme} on port {port}: {result:?}");
                    assert!(start.elapsed() < MAX_PROBE_DURATION, "{scheme} on port {port}: {:?}", start.elapsed());
                });
            }
        }
    });
}

#[test]
fn kafka_probe_returns_the_cluster_id() {
    let url = Kafka::get_shared().get_url();
    let info = wait_for_probe(&create_destination(&url), "orders");
    assert!(info.cluster_id.unwrap().starts_with("dGVzdGtpdC1jbHVz"));
    assert_eq!(info.volatility, None);
    let info = wait_for_probe(&create_destination(&format!("{url}?acks=0")), "orders");
    assert_eq!(info.volatility.unwrap().code, "volatile_broker");
}

#[test]
fn rabbitmq_probe_skips_an_unreachable_host_and_fails_on_a_wrong_password() {
    let port = RabbitMq::get_shared().port;
    let destination = create_destination(&format!("amqp://127.0.0.1:{},127.0.0.1:{port}", find_free_port()));
    assert_eq!(wait_for_probe(&destination, "orders"), BrokerInfo::default());
    let destination = create_destination(&format!("amqp://guest:wrong@127.0.0.1:{port}"));
    wait_until("the probe reports the login", || {
        run_probe(&destination, "orders").unwrap_err().code() == "authentication_failed"
    });
}

#[test]
fn redis_probes_share_one_connection_and_track_the_server_state() {
    let mut redis = Redis::start_volatile();
    let destinations: Vec<Destination> = (0..20).map(|_| create_destination(&redis.get_url())).collect();
    for destination in &destinations {
        assert_eq!(wait_for_probe(destination, "orders").volatility.unwrap().code, "volatile_broker");
    }
    let clients: String = redis.query("CLIENT LIST");
    assert_eq!(clients.matches("cmd=info").count(), 1, "{clients}");
    assert_eq!(wait_for_probe(&create_destination(&format!("{}?wait=1", redis.get_url())), "orders").volatility, None);

    // A user that may read neither INFO nor CONFIG has no evidence of volatility.
    redis.execute("ACL SETUSER relay on nopass ~* +xadd");
    let restricted = create_destination(&redis.get_url().replace("//", "//relay@"));
    assert_eq!(wait_for_probe(&restricted, "orders").volatility, None);

    redis.execute("CONFIG SET appendonly yes");
    wait_until("the server is durable", || run_probe(&destinations[0], "orders") == Ok(BrokerInfo::default()));
    redis.execute(&format!("REPLICAOF 127.0.0.1 {}", find_free_port()));
    wait_until("the probe reports the replica", || {
        run_probe(&destinations[0], "orders").is_err_and(|error| error.code() == "broker_read_only")
    });
    redis.crash();
    wait_until("the probe fails", || run_probe(&restricted, "orders").is_err());
}

/// While Redis loads its append-only file, `INFO` reports `aof_enabled:0`.
#[test]
fn redis_that_is_loading_its_append_only_file_is_not_reported_as_volatile() {
    // Loading takes 200 s, which exceeds the test's timeout, unless the test removes the delay.
    const KEY_COUNT: usize = 10_000;
    const KEY_LOAD_DELAY_MICROS: usize = 20_000;
    /// Redis serves clients each time it has loaded this many bytes, which is the size of one value.
    const EVENT_INTERVAL_BYTES: usize = 1024;
    let mut redis = Redis::start(&format!(
        "--key-load-delay {KEY_LOAD_DELAY_MICROS} --loading-process-events-interval-bytes {EVENT_INTERVAL_BYTES} \
         --rdbcompression no"
    ));
    let value = "x".repeat(EVENT_INTERVAL_BYTES);
    let entries: Vec<String> = (0..KEY_COUNT).map(|index| format!("key{index} {value}")).collect();
    redis.execute(&format!("MSET {}", entries.join(" ")));
    // The rewrite moves the keys to the RDB part of the append-only file, where the interval in bytes applies.
    redis.execute("BGREWRITEAOF");
    wait_until("the append-only file is rewritten", || {
        let info: String = redis.query("INFO persistence");
        info.contains("aof_rewrite_in_progress:0") && info.contains("aof_rewrite_scheduled:0")
    });
    let port = redis.port;
    let destination = create_destination(&redis.get_url());
    redis.crash();

    std::thread::scope(|scope| {
        // `restart` returns only after loading has ended.
        scope.spawn(|| redis.restart());
        wait_until("the probe reports that Redis is loading", || {
            let error = run_probe(&destination, "orders").expect_err("the probe succeeded while Redis was loading");
            error.code() == "broker_loading"
        });

        let mut connection = TcpStream::connect(("127.0.0.1", port)).unwrap();
        connection.write_all(b"CONFIG SET key-load-delay 0\r\n").unwrap();
        let mut reply = String::new();
        BufReader::new(connection).read_line(&mut reply).unwrap();
        assert_eq!(reply, "+OK\r\n");
        assert_eq!(wait_for_probe(&destination, "orders").volatility, None);
    });
    assert_eq!(redis.query::<usize>("DBSIZE"), KEY_COUNT);
}

#[test]
fn nats_probe_reports_only_volatile_streams_that_match_the_topic() {
    let mut nats = Nats::start("");
    let prefix = generate_unique_name("shop");
    nats.declare_topic(&format!("{prefix}.file.>"));
    nats.create_volatile_stream(&format!("{prefix}.memory.>"));
    nats.create_volatile_stream(&format!("{prefix}.cache"));
    nats.configure_stream("CREATE", &format!("{prefix}.async"), json!({ "persist_mode": "async" }));
    let destination = create_destination(&nats.get_url());
    let get_volatility_message =
        |topic: &str| wait_for_probe(&destination, topic).volatility.map(|finding| finding.message);
    assert!(get_volatility_message(&format!("{prefix}.memory.{{type}}")).unwrap().contains("memory storage"));
    assert!(get_volatility_message(&format!("{prefix}.async")).unwrap().contains("persist_mode async"));
    assert_eq!(get_volatility_message(&format!("{prefix}.file.{{type}}")), None);
    assert_eq!(get_volatility_message("{type}"), None);
    nats.crash();
    wait_until("the probe fails", || run_probe(&destination, "orders").is_err());
}

#[test]
fn webhook_probe_connects_to_the_receiver_or_its_proxy_and_sends_nothing() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let listener_url = format!("http://{}", listener.local_addr().unwrap());
    let proxied = BrokerConfig {
        address: format!("http://127.0.0.1:{}/events", find_free_port()).parse().unwrap(),
        settings: [("http.proxy".to_owned(), listener_url.clone())].into(),
        ..BrokerConfig::default()
    };
    for destination in [create_destination(&listener_url), Destination::new(&proxied, &create_config()).unwrap()] {
        assert_eq!(wait_for_probe(&destination, "orders"), BrokerInfo::default());
        let mut received = Vec::new();
        listener.accept().unwrap().0.read_to_end(&mut received).unwrap();
        assert_eq!(received, b"");
    }
}

fn create_config() -> Config {
    Config::from_url("sqlite:unused.db").unwrap()
}

fn create_destination(url: &str) -> Destination {
    Destination::from_url(url, &create_config()).unwrap()
}

fn run_probe(destination: &Destination, topic: &str) -> Result<BrokerInfo, Error> {
    let template: Template = topic.parse().unwrap();
    block_on(destination.sink_factory.probe(&[&template]))
}

/// Repeats the probe until it succeeds, because one can time out on a loaded machine.
#[track_caller]
fn wait_for_probe(destination: &Destination, topic: &str) -> BrokerInfo {
    let mut info = None;
    wait_until("the probe succeeds", || {
        info = run_probe(destination, topic).inspect_err(|error| eprintln!("the probe failed: {error}")).ok();
        info.is_some()
    });
    info.unwrap()
}
