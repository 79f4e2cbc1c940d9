//! Compatibility with Debezium, and migration from it. A real Debezium connector is the test oracle.

mod change_parity;
mod changes;
mod cutover;
mod import;
mod message_parity;

use outboxd_testkit::database::Database;
use outboxd_testkit::generate_unique_name;
use outboxd_testkit::servers::{KafkaConnect, MySql, Postgres, RawRecord};
use serde_json::{Value, json};

use crate::harness::{App, CommandOutput, build_outboxd_command};

fn create_postgres_database() -> Database {
    Postgres::get_shared_logical().create_database()
}

fn create_mysql_database() -> Database {
    MySql::get_shared_with_gtids().create_database()
}

/// A connector on the shared Kafka Connect worker, and a directory for the outboxd config that is imported from it.
struct Connector {
    name: String,
    directory: std::path::PathBuf,
}

impl Connector {
    /// `settings` has one `key=value` a line. `T.` stands for the router's prefix, and `NAME` for the connector's name.
    fn create(app: &App, table: &str, settings: &str) -> Self {
        let name = generate_unique_name("dbz");
        let connect = KafkaConnect::get_shared();
        let mut config = connect.build_connector_settings(&app.database, &name, table);
        if settings.contains("T.") {
            config["transforms"] = json!("outbox");
            config["transforms.outbox.type"] = json!("io.debezium.transforms.outbox.EventRouter");
        }
        for (key, value) in settings.lines().filter_map(|line| line.trim().split_once('=')) {
            config[key.replace("T.", "transforms.outbox.")] = Value::from(value.replace("NAME", &name));
        }
        let directory = app.get_path(&name);
        std::fs::create_dir(&directory).unwrap();
        std::fs::write(directory.join("connector.json"), connect.create_connector(&name, &config)).unwrap();
        Self { name, directory }
    }

    fn import_config(&self, arguments: &[&str]) {
        let worker_config_path = KafkaConnect::get_shared().get_worker_config_path();
        let output = self.run_successfully(
            &[&["import", "debezium", "connector.json", "--worker", &worker_config_path], arguments].concat(),
        );
        std::fs::write(self.directory.join("outboxd.toml"), output.stdout).unwrap();
    }

    #[track_caller]
    fn run_successfully(&self, arguments: &[&str]) -> CommandOutput {
        CommandOutput::from_command(&mut build_outboxd_command(&self.directory, arguments)).assert_exit_code(0)
    }

    #[track_caller]
    fn wait_until(&self, description: &str, condition: impl FnMut() -> bool) {
        KafkaConnect::get_shared().wait_until(&self.name, description, condition);
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            KafkaConnect::get_shared().send_connector_request("DELETE", &self.name, "", None);
        }
    }
}

/// Splits `records` into Debezium's and outboxd's, and removes the context headers that identify Debezium's.
fn partition_by_sender(records: Vec<RawRecord>) -> (Vec<RawRecord>, Vec<RawRecord>) {
    let is_context_header = |name: &String| name.starts_with("__debezium.context.");
    let (mut debezium_records, outboxd_records): (Vec<_>, Vec<_>) =
        records.into_iter().partition(|record| record.headers.keys().any(is_context_header));
    for record in &mut debezium_records {
        record.headers.retain(|name, _| !is_context_header(name));
    }
    (debezium_records, outboxd_records)
}

const STRING_CONVERTERS: &str = "key.converter=org.apache.kafka.connect.storage.StringConverter
                       value.converter=org.apache.kafka.connect.storage.StringConverter";
const JSON_CONVERTERS: &str = "key.converter=org.apache.kafka.connect.json.JsonConverter
                    value.converter=org.apache.kafka.connect.json.JsonConverter
                    key.converter.schemas.enable=false
                    value.converter.schemas.enable=false";
