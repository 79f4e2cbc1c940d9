//! Compares the messages of Debezium's outbox router and of outboxd for the same rows.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::servers::{Kafka, RawRecord};

use super::{
    Connector, JSON_CONVERTERS, STRING_CONVERTERS, create_mysql_database, create_postgres_database, partition_by_sender,
};
use crate::harness::{App, suite};

suite!(postgres: create_postgres_database(), mysql: create_mysql_database() => [kafka_records_match_debezium]);

const JSON_PAYLOADS: [&str; 15] = [
    r#"{"total":12.50,"note":"주문","coupon":null,"tags":[]}"#,
    r#"{"text":"a \"quote\", a \\, a /, \n\t\u0001\u007f, é and 🧾 </script>"}"#,
    r#"{"int":-7,"long":5000000000,"tiny":0.00001,"huge":1.5e300,"round":100.0,"big":12345678.9,"exact":0.1}"#,
    r#"{"whole":12000000.0,"below":-999999999999999.0,"at":1e15,"above":1.23e22,"small":-2.5e-7,"zero":0.0}"#,
    r#"{"a":{"b":{"c":[1,2,3],"none":null},"empty":{}},"yes":true}"#,
    r#"{"lines":[{"sku":"a","n":1},{"sku":"b","n":2}]}"#,
    r#"{"mixed":[1,"a"]}"#,
    r#"{"mixed":[1,2.5]}"#,
    r#"{"holes":["a",null],"deep":[[1],[2,3]]}"#,
    r#"{"nulls":[null]}"#,
    "{}",
    r#"[{"a":1},{"a":2}]"#,
    r#""just text""#,
    "12",
    "null",
];
const NON_JSON_PAYLOADS: [&str; 5] = ["", "  ", "not json", " {\"late\":1}", "{\"a\":1} and more"];

const HEADER_PLACEMENT: &str = "T.table.fields.additional.placement=type:header:eventType,number:header,moment:header:at,flag:header,price:header,part:partition";
const ENVELOPE_PLACEMENT: &str = "T.table.fields.additional.placement=type:envelope:eventType,number:envelope,moment:envelope,flag:envelope,price:envelope,type:header";

fn kafka_records_match_debezium(database: Database) {
    let is_postgres = database.engine == Engine::Postgres;
    let (json_type, bytes_type) = if is_postgres { ("jsonb", "bytea") } else { ("json", "blob") };
    let expand_json = "T.table.expand.json.payload=true";
    let binary_converters = "key.converter=org.apache.kafka.connect.storage.StringConverter\nvalue.converter=io.debezium.converters.BinaryDataConverter";
    let regex_routing = "T.route.by.field=type\nT.route.topic.regex=Order(.*)\nT.route.topic.replacement=NAME.Order$1";
    // Each case is the payload's column type, the key's column type, and the connector's settings.
    let cases = [
        (json_type, "varchar(99)", format!("{STRING_CONVERTERS}\n{HEADER_PLACEMENT}")),
        ("text", "bigint", format!("{JSON_CONVERTERS}\nT.table.field.event.timestamp=moment")),
        (json_type, "varchar(99) NOT NULL DEFAULT 'none'", String::new()),
        ("text", "varchar(99)", format!("{JSON_CONVERTERS}\n{expand_json}\nT.route.tombstone.on.empty.payload=true")),
        ("text", "integer", format!("{expand_json}\nT.table.json.payload.null.behavior=optional_bytes")),
        (
            json_type,
            "varchar(99)",
            format!(
                "{JSON_CONVERTERS}\n{expand_json}\n{ENVELOPE_PLACEMENT}\ndecimal.handling.mode=string\n{regex_routing}"
            ),
        ),
        (json_type, "varchar(99)", ENVELOPE_PLACEMENT.to_owned()),
        (bytes_type, "varchar(99)", binary_converters.to_owned()),
        (bytes_type, "varchar(99)", format!("{JSON_CONVERTERS}\nbinary.handling.mode=hex")),
    ];
    let mut app = App::new_unconfigured(database);
    let mut create_connector = |(index, (payload_type, key_type, settings)): (usize, &(&str, &str, String))| {
        let (id_type, time_type) = if is_postgres { ("uuid", "timestamp") } else { ("char(36)", "datetime(6)") };
        let flag_type = if is_postgres { "boolean" } else { "bit(1)" };
        app.sql.execute(&format!(
            "CREATE TABLE outbox{index} (id {id_type} PRIMARY KEY, aggregatetype varchar(99) NOT NULL, aggregateid {key_type}, type varchar(99), \
             payload {payload_type}, number integer, moment {time_type}, flag {flag_type}, price decimal(8, 2), part integer, status varchar(9))"
        ));
        let common_settings = "snapshot.mode=no_data\nT.route.topic.replacement=NAME.${routedByValue}";
        Connector::create(&app, &format!("outbox{index}"), &format!("{common_settings}\n{settings}"))
    };
    let connectors: Vec<Connector> = cases.iter().enumerate().map(&mut create_connector).collect();
    let mut differences = Vec::new();
    for (index, (connector, (payload_type, key_type, settings))) in connectors.iter().zip(&cases).enumerate() {
        let topic = format!("{}.Order", connector.name);
        let table = format!("outbox{index}");
        let mut row_count = 0;
        Kafka::get_shared().create_topic(&topic, 6, &[]);
        connector.import_config(&["--start", "beginning"]);
        connector.run_successfully(&["init"]);
        let mut insert_row = |app: &mut App, values: &str| {
            row_count += 1;
            app.sql.execute(&format!(
                "INSERT INTO {table} VALUES ('00000000-0000-4000-8000-{row_count:012}', 'Order', {values}, 'SENT')"
            ));
            row_count
        };
        let warm_up_values = "'7', 'Order', NULL, 1, '2027-01-01', NULL, NULL, NULL";
        let mut warm_up_count = 0;
        connector.wait_until("the connector streams", || {
            warm_up_count = insert_row(&mut app, warm_up_values);
            Kafka::get_shared().count_messages(&topic) > 0
        });
        let texts = JSON_PAYLOADS.iter().chain(NON_JSON_PAYLOADS.iter().filter(|_| *payload_type != json_type));
        let quote_text =
            |text: &str| format!("'{}'", if is_postgres { text.into() } else { text.replace('\\', r"\\") });
        let payloads: Vec<String> = match (*payload_type == bytes_type, is_postgres) {
            (true, true) => vec![r"'\x00ff10'".into(), "''".into()],
            (true, false) => vec!["x'00ff10'".into(), "''".into()],
            (false, _) => texts.map(|text| quote_text(text)).collect(),
        };
        let mut last_id = 0;
        for (number, payload) in payloads.iter().map(String::as_str).chain(["NULL"]).enumerate() {
            let key =
                if key_type.starts_with("varchar") { format!("'키 \"{number}\" 🧾'") } else { number.to_string() };
            let other_values =
                ["-5, '2027-01-02 03:04:05.678901', TRUE, -12.50, 2", "NULL, '1999-12-31', FALSE, NULL, NULL"]
                    [number % 2];
            last_id = insert_row(&mut app, &format!("{key}, 'Order', {payload}, {other_values}"));
        }
        if !key_type.contains("NOT NULL") {
            last_id =
                insert_row(&mut app, &format!("NULL, 'Order', {}, 1, '2027-01-01', NULL, NULL, NULL", payloads[0]));
        }
        let select_compared_records = |records: Vec<RawRecord>| {
            let parse_row_id =
                |record: &RawRecord| record.headers["id"].as_ref().unwrap()[24..].parse::<usize>().unwrap();
            let mut records: Vec<_> =
                records.into_iter().filter(|record| parse_row_id(record) > warm_up_count).collect();
            records.sort_by_key(parse_row_id);
            for record in &mut records {
                if !settings.contains("event.timestamp") {
                    record.timestamp_millis = None;
                }
                if record.key.is_none() {
                    record.partition = 0;
                }
            }
            records
        };
        connector.wait_until("the connector has sent every row", || {
            select_compared_records(Kafka::get_shared().read_raw_records(&topic)).len() == last_id - warm_up_count
        });
        connector.run_successfully(&["run", "--drain"]);
        let (debezium_records, outboxd_records) = partition_by_sender(Kafka::get_shared().read_raw_records(&topic));
        let expected_records = select_compared_records(debezium_records);
        let actual_records = select_compared_records(outboxd_records);
        assert_eq!(actual_records.len(), expected_records.len());
        assert_eq!(
            app.sql.query_integer(&format!("SELECT count(*) FROM {table} WHERE status = 'SENT'")),
            last_id as i64
        );
        for (expected, actual) in expected_records.iter().zip(&actual_records) {
            if expected != actual {
                differences.push(format!("case {index}\nDebezium {expected:?}\noutboxd  {actual:?}"));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
