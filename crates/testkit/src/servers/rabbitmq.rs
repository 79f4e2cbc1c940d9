//! RabbitMQ servers.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use futures_util::StreamExt;
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Connection, ExchangeKind};

use super::Server;
use crate::broker::{Broker, Record};
use crate::host::{TempDir, capture_stdout, find_free_port, get_installed_path};
use crate::process::Process;
use crate::{TEST_TIMEOUT, block_on, certificates, wait_until};

/// A RabbitMQ server. A test topic is a queue that is bound to `amq.topic` with its name as the routing key.
pub struct RabbitMq {
    /// The server's process and directory.
    pub server: Server,
    /// The plaintext AMQP port.
    pub port: u16,
    /// The TLS port, which requires a client certificate.
    pub tls_port: u16,
    epmd_port: u16,
    /// The Erlang port mapper. Otherwise Erlang starts one that listens on all interfaces and outlives the broker.
    _epmd_process: Process,
}

impl RabbitMq {
    /// Returns the server that all tests share.
    pub fn get_shared() -> &'static Self {
        static SHARED: LazyLock<RabbitMq> = LazyLock::new(|| RabbitMq::start(""));
        &SHARED
    }

    /// Starts a private server, with `config` added to its configuration file.
    pub fn start(config: &str) -> Self {
        let directory = TempDir::new();
        let [port, tls_port, epmd_port, node_port] = [(); 4].map(|()| find_free_port());
        let [certificate, key, ca] = ["server.pem", "server.key", "ca.pem"].map(certificates::get_path);
        let config = format!(
            "listeners.tcp.1 = 127.0.0.1:{port}\nlisteners.ssl.1 = 127.0.0.1:{tls_port}\n\
             ssl_options.certfile = {certificate}\nssl_options.keyfile = {key}\nssl_options.cacertfile = {ca}\n\
             ssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true\n\
             ssl_cert_login_from = common_name\nauth_mechanisms.1 = PLAIN\nauth_mechanisms.2 = EXTERNAL\n{config}\n"
        );
        let directory_path = directory.path();
        std::fs::write(directory_path.join("rabbitmq.conf"), config).unwrap();
        std::fs::write(directory_path.join("plugins"), "[rabbitmq_auth_mechanism_ssl].").unwrap();
        let epmd_process =
            Process::spawn(&build_erlang_command("epmd", directory_path, epmd_port), &directory_path.join("epmd.log"));
        wait_until("the port mapper listens", || std::net::TcpStream::connect(("127.0.0.1", epmd_port)).is_ok());
        let mut command = build_erlang_command("rabbitmq-server", directory_path, epmd_port);
        // RABBITMQ_ALLOW_INPUT makes the start script `exec` the server, so that signals reach the server.
        command.env("RABBITMQ_ALLOW_INPUT", "true").env("RABBITMQ_DIST_PORT", node_port.to_string());
        let no_busy_wait_flags = "+sbwt none +sbwtdcpu none +sbwtdio none";
        let arguments = format!("-noinput {no_busy_wait_flags} -kernel inet_dist_use_interface {{127,0,0,1}}");
        command.env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", arguments);
        let rabbit =
            Self { server: Server::spawn(command, directory), port, tls_port, epmd_port, _epmd_process: epmd_process };
        rabbit.server.process.wait_for_log(READY_LOG_MESSAGE);
        rabbit
    }

    /// Runs `rabbitmqctl` with `arguments`, and returns its standard output.
    pub fn run_rabbitmqctl(&self, arguments: &[&str]) -> String {
        capture_stdout(build_erlang_command("rabbitmqctl", self.server.directory(), self.epmd_port).args(arguments))
    }

    /// Suspends or resumes the Ra process of the quorum queue `name`. A suspended queue confirms no message.
    pub fn set_queue_suspended(&self, name: &str, is_suspended: bool) {
        let function = if is_suspended { "suspend" } else { "resume" };
        let lookup = format!(r#"rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"{name}">>))"#);
        let expression = format!("{{ok, Queue}} = {lookup}, sys:{function}(amqqueue:get_pid(Queue)).");
        assert_eq!(self.run_rabbitmqctl(&["eval", &expression]).trim(), "ok");
    }

    /// Declares a durable exchange.
    pub fn declare_exchange(&self, name: &str, kind: ExchangeKind) {
        let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
        self.with_channel(async |channel| {
            channel.exchange_declare(name.into(), kind, options, build_field_table(&[])).await
        });
    }

    /// Declares a durable queue. Values of `arguments` that parse as integers are sent as integers.
    pub fn declare_queue(&self, name: &str, arguments: &[(&str, &str)]) {
        self.with_channel(async |channel| {
            channel.queue_declare(name.into(), QueueDeclareOptions::durable(), build_field_table(arguments)).await
        });
    }

    /// Binds `queue` to `exchange` with `routing_key`.
    pub fn bind_queue(&self, queue: &str, exchange: &str, routing_key: &str, arguments: &[(&str, &str)]) {
        let queue = queue.into();
        let exchange = exchange.into();
        let routing_key = routing_key.into();
        self.with_channel(async |channel| {
            channel.queue_bind(queue, exchange, routing_key, Default::default(), build_field_table(arguments)).await
        });
    }

    /// Runs `operation` on a channel of a new connection, and closes the connection. Panics on failure.
    #[track_caller]
    pub fn with_channel<T>(&self, operation: impl AsyncFnOnce(&Channel) -> lapin::Result<T>) -> T {
        const REPLY_SUCCESS: u16 = 200;
        let result = block_on(async {
            let connection = Connection::connect(&self.get_url(), Default::default()).await?;
            let output = operation(&connection.create_channel().await?).await?;
            connection.close(REPLY_SUCCESS, "done".into()).await.map(|()| output)
        });
        result.unwrap()
    }
}

impl Broker for RabbitMq {
    fn get_url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}/%2f", self.port)
    }

    /// Declares a quorum queue if `topic` contains `quorum`, and otherwise a classic queue.
    fn declare_topic(&self, topic: &str) {
        self.declare_queue(topic, &[("x-queue-type", if topic.contains("quorum") { "quorum" } else { "classic" })]);
        self.bind_queue(topic, "amq.topic", topic, &[]);
    }

    fn count_messages(&self, topic: &str) -> usize {
        let passive_options = QueueDeclareOptions { passive: true, ..Default::default() };
        self.with_channel(async |channel| {
            channel.queue_declare(topic.into(), passive_options, build_field_table(&[])).await
        })
        .message_count() as usize
    }

    fn visit_records(&self, topic: &str, visit: &mut dyn FnMut(Record)) {
        const PREFETCH_COUNT: u16 = 2000;
        const ACK_BATCH_SIZE: usize = 500;
        let count = self.count_messages(topic);
        self.with_channel(async |channel| {
            channel.basic_qos(PREFETCH_COUNT, Default::default()).await?;
            let mut deliveries =
                channel.basic_consume(topic.into(), "".into(), Default::default(), build_field_table(&[])).await?;
            for remaining_count in (0..count).rev() {
                let delivery = tokio::time::timeout(TEST_TIMEOUT, deliveries.next()).await.unwrap().unwrap()?;
                if remaining_count % ACK_BATCH_SIZE == 0 {
                    delivery.ack(BasicAckOptions { multiple: true }).await?;
                }
                visit(convert_delivery(delivery));
            }
            Ok(())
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
        self.server.process.wait_for_log(READY_LOG_MESSAGE);
    }
}

const READY_LOG_MESSAGE: &str = "Server startup complete";

fn build_erlang_command(program: &str, directory_path: &Path, epmd_port: u16) -> Command {
    let bin_directory = get_installed_path("rabbitmq/bin");
    // Erlang yields the CPU often, so next to busy processes it is starved unless it runs in its own session.
    let mut command = Command::new("setsid");
    command.arg(bin_directory.join(program));
    command
        .current_dir(directory_path)
        .env("PATH", format!("{}:{}", bin_directory.display(), std::env::var("PATH").unwrap()));
    command.env("ERL_EPMD_PORT", epmd_port.to_string()).env("ERL_EPMD_ADDRESS", "127.0.0.1");
    command.env("RABBITMQ_NODENAME", "test@localhost").env("RABBITMQ_LOGS", "-").env("LANG", "C.UTF-8");
    let files = [
        ("CONFIG_FILE", "rabbitmq.conf"),
        ("ENABLED_PLUGINS_FILE", "plugins"),
        ("MNESIA_BASE", "data"),
        ("LOG_BASE", ""),
    ];
    command
        .env("HOME", directory_path)
        .envs(files.map(|(name, file)| (format!("RABBITMQ_{name}"), directory_path.join(file))));
    command
}

fn build_field_table(entries: &[(&str, &str)]) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, text) in entries {
        table.insert(
            (*name).into(),
            text.parse().map_or_else(|_| AMQPValue::LongString((*text).into()), AMQPValue::LongInt),
        );
    }
    table
}

fn convert_delivery(Delivery { properties, data, routing_key, .. }: Delivery) -> Record {
    let to_text_header =
        |(name, value): (_, &AMQPValue)| Some((format!("{name}"), value.as_long_string()?.to_string()));
    let headers = properties.headers().iter().flat_map(|headers| headers.inner()).filter_map(to_text_header);
    let content_type = properties.content_type().iter().map(|name| ("content-type".into(), name.to_string()));
    let mut record = Record::from_headers_and_body(headers.chain(content_type), data, |_| false);
    let id = properties.message_id().as_ref().map(ToString::to_string).unwrap_or_default();
    record.properties.extend([("message_id".into(), id), ("routing_key".into(), routing_key.to_string())]);
    record
}
