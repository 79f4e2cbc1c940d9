//! A Kafka Connect worker with Debezium, whose output is compared with outboxd's.

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::{Kafka, Server};
use crate::database::{Database, Engine};
use crate::host::{TempDir, find_free_port, get_installed_path};
use crate::http::{Response, send_request, send_request_with_method};
use crate::wait_until;

/// A standalone Kafka Connect worker.
pub struct KafkaConnect {
    /// The worker's process and directory.
    pub server: Server,
    url: String,
}

impl KafkaConnect {
    /// Returns the worker that all tests share. It publishes to the shared broker, with JSON converters that include
    /// schemas, which is Kafka Connect's default.
    pub fn get_shared() -> &'static Self {
        static SHARED: LazyLock<KafkaConnect> = LazyLock::new(KafkaConnect::start);
        &SHARED
    }

    /// Returns the path of the worker's properties file.
    pub fn get_worker_config_path(&self) -> String {
        self.server.directory().join("worker.properties").display().to_string()
    }

    /// Returns the settings of a connector `name` that captures `table` in `database`.
    pub fn build_connector_settings(&self, database: &Database, name: &str, table: &str) -> Value {
        let (class, user, schema) = match database.engine {
            Engine::Postgres => ("postgresql.PostgresConnector", "postgres", "public"),
            _ => ("mysql.MySqlConnector", "root", &*database.name),
        };
        let mut settings = json!({
            "connector.class": format!("io.debezium.connector.{class}"),
            "database.hostname": "127.0.0.1",
            "database.port": database.port,
            "database.user": user,
            "topic.prefix": name,
            "table.include.list": format!("{schema}.{table}"),
            "poll.interval.ms": 50,
        });
        let engine_settings = match database.engine {
            Engine::Postgres => json!({
                "database.dbname": database.name, "plugin.name": "pgoutput", "slot.name": name, "publication.name": name,
                "publication.autocreate.mode": "filtered",
            }),
            _ => json!({
                "database.include.list": database.name, "database.server.id": find_free_port(), "include.schema.changes": false,
                "schema.history.internal": "io.debezium.storage.file.history.FileSchemaHistory",
                "schema.history.internal.file.filename": self.server.directory().join(name),
                "schema.history.internal.store.only.captured.tables.ddl": true,
                "snapshot.locking.mode": "none",
            }),
        };
        settings.as_object_mut().unwrap().extend(engine_settings.as_object().unwrap().clone());
        settings
    }

    /// Creates a connector, and returns the body of Kafka Connect's response.
    pub fn create_connector(&self, name: &str, settings: &Value) -> String {
        let response =
            send_request(&format!("{}/connectors", self.url), &[], Some(&json!({ "name": name, "config": settings })))
                .unwrap();
        assert_eq!(response.status, 201, "{}", response.body);
        response.body
    }

    /// Sends a request to `/connectors/{name}{path}`. Panics unless it succeeds.
    #[track_caller]
    pub fn send_connector_request(&self, method: &str, name: &str, path: &str, body: Option<&Value>) -> Response {
        let response =
            send_request_with_method(method, &format!("{}/connectors/{name}{path}", self.url), &[], body).unwrap();
        assert!(response.status < 300, "{}", response.body);
        response
    }

    /// Waits until `condition` is true. Panics with the connector's status if its task has failed.
    #[track_caller]
    pub fn wait_until(&self, name: &str, description: &str, mut condition: impl FnMut() -> bool) {
        wait_until(description, || {
            let status = send_request(&format!("{}/connectors/{name}/status", self.url), &[], None).unwrap().body;
            assert!(!status.contains("FAILED"), "{status:.3000}");
            condition()
        });
    }

    /// Stops a connector, and waits until its task has ended and stored its offsets.
    pub fn stop_connector(&self, name: &str) {
        self.send_connector_request("PUT", name, "/stop", None);
        wait_until("the connector has stopped", || {
            self.send_connector_request("GET", name, "/status", None).parse_json()["tasks"] == json!([])
        });
    }

    fn start() -> Self {
        let directory = TempDir::new();
        let url = format!("http://127.0.0.1:{}", find_free_port());
        let config_path = directory.path().join("worker.properties");
        let lines = [
            &format!("bootstrap.servers={}", Kafka::get_shared().get_address()),
            &format!("listeners={url}"),
            &format!("plugin.path={}", get_installed_path("debezium").display()),
            &format!("offset.storage.file.filename={}/offsets", directory.path().display()),
            "offset.flush.interval.ms=500",
            "plugin.discovery=service_load",
            "key.converter=org.apache.kafka.connect.json.JsonConverter",
            "value.converter=org.apache.kafka.connect.json.JsonConverter",
        ];
        std::fs::write(&config_path, lines.join("\n")).unwrap();
        let mut command = Kafka::build_java_command();
        command.args(["-Xmx1g", "org.apache.kafka.connect.cli.ConnectStandalone"]).arg(&config_path);
        let mut server = Server::spawn(command, directory);
        server.wait_until_ready(|| {
            send_request(&format!("{url}/health"), &[], None).is_ok_and(|response| response.status == 200)
        });
        Self { server, url }
    }
}
