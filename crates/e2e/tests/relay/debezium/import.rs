//! `outboxd import debezium`, and the settings of Debezium's format.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::servers::Kafka;
use serde_json::{Map, Value, json};

use crate::harness::{App, CommandOutput, build_outboxd_command, get_fixture_path};

fn read_sample_settings() -> Map<String, Value> {
    let connector: Value = serde_json::from_slice(&std::fs::read(get_fixture_path("connector.json")).unwrap()).unwrap();
    let mut settings = connector["config"].as_object().unwrap().clone();
    settings.insert("name".into(), connector["name"].clone());
    settings
}

fn run_import(app: &App, text: &str, arguments: &[&str]) -> CommandOutput {
    std::fs::write(app.get_path("connector"), text).unwrap();
    app.run(&[&["import", "debezium", "connector"], arguments].concat())
}

fn build_connector_json(overrides: Value) -> String {
    let mut settings = read_sample_settings();
    settings.extend(overrides.as_object().unwrap().clone());
    Value::from(settings).to_string()
}

#[test]
fn every_connector_format_yields_same_config() {
    let app = App::new_unconfigured(Database::new(Engine::Sqlite));
    let connector_json = std::fs::read_to_string(get_fixture_path("connector.json")).unwrap();
    let expected = run_import(&app, &connector_json, &[])
        .assert_exit_code(0)
        .assert_text("to do: set CONNECT_DB_PASSWORD")
        .assert_text(r#"start = "slot:debezium""#)
        .stdout;
    let properties: String = read_sample_settings()
        .iter()
        .map(|(key, value)| format!(" {key} = {}  \r\n", value.as_str().unwrap()))
        .collect();
    for text in [
        build_connector_json(json!({})),
        build_connector_json(
            json!({ "database.port": 5432, "value.converter.schemas.enable": false, "transforms.outbox.table.expand.json.payload": " TRUE " }),
        ),
        json!({ "orders-outbox": { "info": { "name": "orders-outbox", "config": read_sample_settings(), "tasks": [] } } })
            .to_string(),
        format!("\u{feff}{}", connector_json.replace('\n', "\r\n")),
        format!("\u{feff}# 주문\r\n{properties}"),
    ] {
        assert_eq!(run_import(&app, &text, &[]).assert_exit_code(0).stdout, expected, "{text}");
    }
}

#[test]
fn unsupported_settings_are_listed_and_no_config_is_printed() {
    let app = App::new_unconfigured(Database::new(Engine::Sqlite));
    let unsupported_settings = json!({
        "value.converter": "io.confluent.connect.avro.AvroConverter",
        "key.converter": null,
        "transforms": "outbox, mask",
        "transforms.mask.type": "org.apache.kafka.connect.transforms.MaskField$Value",
        "time.precision.mode": "connect",
        "exactly.once.support": "required",
        "column.mask.with.5.chars": "public.outboxevent.payload",
        "producer.override.partitioner.class": "com.example.Partitioner",
        "transforms.outbox.route.topic.regex": "(?=a)",
        "table.include.list": "public.outbox.*",
    });
    let mut output = run_import(&app, &build_connector_json(unsupported_settings.clone()), &[]);
    for key in unsupported_settings.as_object().unwrap().keys().filter(|key| *key != "transforms") {
        output = output.assert_exit_code(2).assert_text(&format!("- {key}:"));
    }
    assert_eq!(output.stdout, "");
    let arguments = ["--key-converter", "string", "--table", "outbox", "--ignore", "future.option"];
    run_import(
        &app,
        &build_connector_json(json!({ "key.converter": null, "future.option": "1", "table.include.list": null })),
        &arguments,
    )
    .assert_exit_code(0)
    .assert_text("#   future.option");
    run_import(&app, "{\"name\": 1,}", &[]).assert_exit_code(2).assert_text("not valid JSON");
    run_import(&app, "// orders\n{\"name\": 1}", &[]).assert_exit_code(2).assert_text("not valid JSON");
    run_import(&app, "bootstrap.servers=kafka:9092", &[]).assert_exit_code(2).assert_text("--worker");
}

#[test]
fn secrets_are_omitted_and_placeholders_become_variables() {
    let mut app = App::new_unconfigured(super::create_postgres_database());
    let worker = "bootstrap.servers=SASL_SSL://k1:9093, k2:9093\nproducer.security.protocol=SASL_SSL\nproducer.sasl.mechanism=PLAIN\n\
                  producer.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required \\\n  username=\"me\" password=\"s3cret\";";
    std::fs::write(app.get_path("worker"), worker).unwrap();
    let output =
        run_import(&app, &build_connector_json(json!({ "database.password": "s3cret" })), &["--worker", "worker"]);
    let output = output
        .assert_exit_code(0)
        .assert_text(r#"broker = "kafka://k1:9093,k2:9093""#)
        .assert_text("OUTBOXD_BROKER_PASSWORD")
        .assert_text("OUTBOXD_DATABASE_PASSWORD");
    assert!(
        !output.stdout.contains("s3cret")
            && !output.stderr.contains("s3cret")
            && output.stdout.contains(r#"broker_user = "me""#)
    );

    app.sql.execute(&std::fs::read_to_string(get_fixture_path("debezium.postgres.sql")).unwrap());
    let context =
        r"#Sat Jan 02\ntraceparent=00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01\ntracestate=a\\=b\n";
    app.sql.execute(&format!(
        "ALTER TABLE outboxevent ADD tracingspancontext text; UPDATE outboxevent SET tracingspancontext = E'{context}'"
    ));
    let connection_settings = json!({ "database.hostname": "${env:DB_HOST}", "database.port": app.database.port, "database.dbname": app.database.name, "database.user": "postgres" });
    let broker = Kafka::get_shared().get_url();
    std::fs::write(
        app.get_path("outboxd.toml"),
        run_import(&app, &build_connector_json(connection_settings), &["--broker", &broker]).stdout,
    )
    .unwrap();
    let mut preview = build_outboxd_command(&app.get_path(""), &["run", "--dry-run"]);
    CommandOutput::from_command(preview.env("DB_HOST", "127.0.0.1"))
        .assert_exit_code(2)
        .assert_text("the variable CONNECT_DB_PASSWORD is not set");
    let line = CommandOutput::from_command(preview.env("CONNECT_DB_PASSWORD", "x"))
        .assert_exit_code(0)
        .parse_json_lines()
        .remove(0);
    assert_eq!(
        [&line["topic"], &line["payload"], &line["headers"]["eventType"]],
        ["Order.events", r#"{"n":1,"note":"주문"}"#, "OrderCreated"]
    );
    assert!(
        line["headers"]["traceparent"].as_str().unwrap().ends_with("-01") && line["headers"]["tracestate"] == "a=b"
    );
}

#[test]
fn held_event_keeps_placement_columns_after_row_is_deleted() {
    let mut app = App::with_log_only(Database::new(Engine::MySql))
        .with_setting("format", "debezium")
        .with_setting("debezium.placement", "type:header:kind");
    app.insert_malformed_event("k", 1);
    app.run(&["run", "--drain"]).assert_held_keys(1);
    app.sql.execute("DELETE FROM outbox; UPDATE outboxd_held SET headers = NULL");
    app.drain();
    assert_eq!(app.read_records()[0].headers["kind"], "Changed");
    app.run(&["run", "--set", "debezium.value_converter=bytes"])
        .assert_invalid_setting("debezium.value_converter")
        .assert_text("is not binary");
    app.run(&["run", "--format", "plain"])
        .assert_invalid_setting("debezium.placement")
        .assert_hint("format to debezium");
}

#[test]
fn import_exposes_no_data_that_connector_excluded() {
    let app = App::new_unconfigured(Database::new(Engine::Sqlite));
    let build_properties = |extra_settings: &str| {
        format!(
            "connector.class=PostgresConnector\ndatabase.hostname=${{DB_HOST}}\ndatabase.dbname=shop\ntopic.prefix=shop\n\
             database.password=${{DB_PASSWORD:-s3cret}}\ntable.include.list=public.users,public.cards\n{extra_settings}"
        )
    };
    let flags = ["--key-converter", "json", "--value-converter", "json", "--start", "beginning"];
    for setting in [
        "column.include.list=public.users.id",
        "snapshot.select.statement.overrides=public.users",
        "snapshot.mode=initial_only",
        "include.query=true",
    ] {
        run_import(&app, &build_properties(setting), &flags)
            .assert_exit_code(2)
            .assert_text(&format!("- {}:", setting.split('=').next().unwrap()));
    }
    let broker = ["--broker", "kafka://k?ssl.key.password=s3cret"];
    let output = run_import(
        &app,
        &build_properties("column.exclude.list=public.users.pw,public.other.pw"),
        &[&flags[..], &broker].concat(),
    );
    let output = output
        .assert_exit_code(0)
        .assert_text(r#"["public.users.pw"]"#)
        .assert_text("${env:DB_HOST}")
        .assert_text("${env:DB_PASSWORD}");
    assert!(!output.stdout.contains("s3cret") && !output.stderr.contains("s3cret"));
}
