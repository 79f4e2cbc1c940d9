//! The requirements for every sink, in both capture modes. A new sink adds only a [`Fixture`].

use std::sync::LazyLock;

use outboxd_testkit::broker::{Broker, Record};
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::servers::{Kafka, Nats, Postgres, RabbitMq, Redis, Webhook};

use super::json_lines;
use crate::harness::{App, CommandOutput, audit_records, select_size, suite};

suite!(
    kafka: Fixture::from_broker(create_polling_app(), Kafka::get_shared()),
    kafka_cdc: Fixture::from_broker(create_cdc_app(), Kafka::get_shared()),
    rabbitmq: Fixture::from_broker(create_polling_app(), RabbitMq::get_shared()).without_pipelining(),
    rabbitmq_cdc: Fixture::from_broker(create_cdc_app(), RabbitMq::get_shared()).without_pipelining(),
    rabbitmq_quorum: Fixture::from_broker(with_quorum_queue(create_polling_app()), RabbitMq::get_shared())
        .without_pipelining(),
    nats: Fixture::from_broker(create_polling_app(), Nats::get_shared()).with_header_lines(),
    nats_cdc: Fixture::from_broker(create_cdc_app(), Nats::get_shared()).with_header_lines(),
    redis: Fixture::from_broker(create_polling_app(), Redis::get_shared()),
    redis_cdc: Fixture::from_broker(create_cdc_app(), Redis::get_shared()),
    http: Fixture::from_broker(create_polling_app(), &*WEBHOOK).with_header_lines().without_pipelining(),
    http_cdc: Fixture::from_broker(create_cdc_app(), &*WEBHOOK).with_header_lines().without_pipelining(),
    file: Fixture::from_local_url(create_polling_app(), "file:events.jsonl", read_file_output),
    file_cdc: Fixture::from_local_url(create_cdc_app(), "file:events.jsonl", read_file_output),
    stdout: Fixture::from_local_url(create_polling_app(), "stdout:", |_, output| output.stdout.clone())
    => [
        absent_empty_and_binary_values_stay_distinct,
        special_characters_are_preserved_in_keys_and_headers,
        line_break_injects_no_header,
        many_keys_each_keep_their_order,
        hot_key_keeps_its_order,
    ]
);

static WEBHOOK: LazyLock<Webhook> = LazyLock::new(Webhook::start);

struct Fixture {
    app: App,
    /// Returns the records that a consumer receives after a drain with the given output.
    read_records: Box<RecordReader>,
    /// The protocol's headers are lines of text, so they cannot contain a line break.
    has_header_lines: bool,
    /// The number of events in the test with a single key.
    hot_key_event_count: usize,
    /// The number of keys, with five events each, in the test with many keys.
    key_count: usize,
}

type RecordReader = dyn Fn(&App, &CommandOutput) -> Vec<Record>;

impl Fixture {
    fn from_broker(app: App, broker: &'static dyn Broker) -> Self {
        Self::new(app.with_broker(broker), Box::new(|app, _| broker.read_records(&app.topic)))
    }

    fn from_local_url(app: App, url: &str, read_lines: fn(&App, &CommandOutput) -> String) -> Self {
        Self::new(
            app.with_setting("broker", url),
            Box::new(move |app, output| json_lines::parse_records(app, &read_lines(app, output))),
        )
    }

    /// The first drain lets later events come from the log, not from the scan that CDC begins with.
    fn new(app: App, read_records: Box<RecordReader>) -> Self {
        let app = app.initialize();
        app.drain();
        Self {
            app,
            read_records,
            has_header_lines: false,
            // More than the relay's 8,192 events in memory.
            hot_key_event_count: select_size(10_000, 15_000),
            // With five events each, these keys exceed that limit too.
            key_count: select_size(2000, 3000),
        }
    }

    fn with_header_lines(self) -> Self {
        Self { has_header_lines: true, ..self }
    }

    /// Lowers the event count, for a sink that has only one event of each key in flight.
    fn without_pipelining(self) -> Self {
        Self { hot_key_event_count: select_size(200, 500), ..self }
    }

    fn drain(&self) -> Vec<Record> {
        (self.read_records)(&self.app, &self.app.drain())
    }
}

fn read_file_output(app: &App, _output: &CommandOutput) -> String {
    json_lines::read_events_file(app)
}

fn create_polling_app() -> App {
    App::new_unconfigured(Database::new(Engine::Sqlite))
}

fn create_cdc_app() -> App {
    App::new_unconfigured(Postgres::get_shared_logical().create_database()).with_setting("capture", "cdc")
}

fn with_quorum_queue(mut app: App) -> App {
    app.topic.push_str("_quorum");
    app
}

fn absent_empty_and_binary_values_stay_distinct(mut fixture: Fixture) {
    let topic = &fixture.app.topic;
    let binary_literal = if fixture.app.database.engine == Engine::Sqlite { "x'00ff0a'" } else { r"'\x00ff0a'" };
    fixture.app.sql.execute(&format!(
        "INSERT INTO outbox (aggregate_type, type, aggregate_id, payload, payload_bytes) VALUES \
         ('{topic}', 'a', NULL, NULL, NULL), ('{topic}', 'b', '', '', NULL), \
         ('{topic}', 'c', 'k', NULL, {binary_literal})"
    ));
    let mut records = fixture.drain();
    records.sort_by_key(|record| record.headers["type"].clone());
    let actual: Vec<_> = records.iter().map(|record| (record.key.as_deref(), record.value.as_deref())).collect();
    assert_eq!(actual, [(None, None), (Some(""), Some(&[][..])), (Some("k"), Some(&[0, 0xff, 0x0a][..]))]);
}

fn special_characters_are_preserved_in_keys_and_headers(mut fixture: Fixture) {
    let special_text = "a, id: \"b\" \\ {type} *.> %0a 주문";
    let headers = serde_json::json!({ "x-special": special_text, "empty": "" }).to_string();
    fixture.app.insert_event_with_values(
        special_text,
        &[("type", special_text), ("headers", &headers), ("payload", special_text)],
    );
    let [record] = fixture.drain().try_into().unwrap();
    assert_eq!(
        [record.key.as_deref().unwrap(), record.as_text(), &record.headers["type"], &record.headers["x-special"]],
        [special_text; 4]
    );
    assert_eq!((record.headers.len(), &*record.headers["empty"]), (6, ""));
}

fn line_break_injects_no_header(mut fixture: Fixture) {
    let special_text = "a\r\nforged: 주문";
    let headers_with_special_name = serde_json::json!({ special_text: "" }).to_string();
    let headers_with_special_value = serde_json::json!({ "x": special_text }).to_string();
    fixture.app.insert_event_with_values(special_text, &[]);
    fixture.app.insert_event_with_values("type", &[("type", special_text)]);
    fixture.app.insert_event_with_values("name", &[("headers", &headers_with_special_name)]);
    fixture.app.insert_event_with_values("value", &[("headers", &headers_with_special_value)]);
    fixture.app.insert_event_with_values("payload", &[("payload", special_text)]);
    let output = fixture.app.run(&["run", "--drain"]).assert_held_keys(if fixture.has_header_lines { 4 } else { 0 });
    let records = (fixture.read_records)(&fixture.app, &output);
    let find_record = |key| records.iter().find(|record| record.key.as_deref() == Some(key)).unwrap();
    assert!(
        find_record("payload").as_text() == special_text
            && records.iter().all(|record| !record.headers.contains_key("forged"))
    );
    if fixture.has_header_lines {
        for key in [special_text, "type", "value"] {
            fixture.app.assert_held(key, "has a line break");
        }
        fixture.app.assert_held("name", "header name");
        assert_eq!(records.len(), 1);
    } else {
        assert_eq!(
            [
                &find_record("type").headers["type"],
                &find_record("value").headers["x"],
                &find_record("name").headers[special_text]
            ],
            [special_text, special_text, ""]
        );
        assert_eq!(find_record(special_text).as_text(), "1");
    }
}

fn many_keys_each_keep_their_order(mut fixture: Fixture) {
    let committed = fixture.app.insert_interleaved_events(fixture.key_count, 5);
    assert_eq!(audit_records(&fixture.drain(), committed), 0);
}

fn hot_key_keeps_its_order(mut fixture: Fixture) {
    let committed = fixture.app.insert_interleaved_events(1, fixture.hot_key_event_count);
    assert_eq!(audit_records(&fixture.drain(), committed), 0);
}
