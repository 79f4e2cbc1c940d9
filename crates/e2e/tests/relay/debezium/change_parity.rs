//! Compares Debezium's and outboxd's events for the same changes of an ordinary table.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::servers::{Kafka, RawRecord};
use serde_json::{Value, json};

use super::{Connector, JSON_CONVERTERS, create_mysql_database, create_postgres_database, partition_by_sender};
use crate::harness::{App, suite};

suite!(
    postgres: create_postgres_database(),
    mysql: create_mysql_database()
    => [snapshot_and_change_events_match_debezium]
);

/// Each entry is a column type and two SQL values of that type.
const POSTGRES_COLUMNS: &[(&str, &str, &str)] = &[
    ("boolean", "true", "false"),
    ("smallint", "-32768", "1"),
    ("bigint", "9223372036854775807", "-1"),
    ("real", "1.1", "'NaN'"),
    ("double precision", "12345678.9", "1e-5"),
    ("numeric(10, 2)", "-12.5", "0"),
    ("numeric", "123456789012345678901234567890.10", "1200"),
    ("text", "E'\"주문\"\\n🧾'", "''"),
    ("char(5)", "'ab'", "'abcde'"),
    ("uuid", "'f3b6e0d4-91a7-4f0c-8d3e-5a2b7c9e1f00'", "NULL"),
    ("json", "'{\"b\": 1,  \"a\": 1.50}'", "'null'"),
    ("jsonb", "'{\"b\": 1,  \"a\": 1.50}'", "'[]'"),
    ("bytea", "'\\x00ff10'", "''"),
    ("date", "'1969-12-31'", "'9999-12-31'"),
    ("time", "'23:59:59.000001'", "'00:00'"),
    ("time(3)", "'01:02:03.4'", "'00:00'"),
    ("timestamp", "'1969-12-31 23:59:59.999999'", "'9999-12-31 23:59:59'"),
    ("timestamp(3)", "'2027-01-02 03:04:05.678'", "'1960-01-01 00:00:00.001'"),
    ("timestamptz", "'2027-01-02 03:04:05.6+09'", "'2027-01-02 03:04:05Z'"),
    ("mood", "'glad'", "'sad'"),
    ("inet", "'10.0.0.1'", "'::1'"),
    ("integer[]", "'{1,NULL,-3}'", "'{}'"),
    ("text[]", "ARRAY['a,b', 'NULL', NULL, '\"\\', '']", "'{x}'"),
];
const MYSQL_COLUMNS: &[(&str, &str, &str)] = &[
    ("tinyint", "-128", "1"),
    ("mediumint", "-8388608", "1"),
    ("int unsigned", "4294967295", "0"),
    ("bigint", "-9223372036854775808", "1"),
    ("bit(1)", "1", "0"),
    ("bit(12)", "b'101000000001'", "1"),
    ("float", "1.5", "0"),
    ("double", "12345678.9", "1e-5"),
    ("decimal(10, 2)", "-12.5", "0"),
    ("varchar(20)", "'\"주문\"\\n🧾'", "''"),
    ("varchar(20) CHARACTER SET latin1", "'café'", "'plain'"),
    ("char(5)", "'ab'", "NULL"),
    ("text", "'long'", "''"),
    ("varbinary(9)", "x'00ff10'", "''"),
    ("blob", "x'00ff10'", "''"),
    ("enum('sad', 'glad')", "'glad'", "'sad'"),
    ("set('a', 'b')", "'a,b'", "''"),
    ("year", "2027", "1999"),
    ("date", "'1969-12-31'", "'9999-12-31'"),
    ("time(6)", "'-838:59:58.000001'", "'00:00'"),
    ("datetime", "'2027-01-02 03:04:05'", "'9999-12-31 23:59:59'"),
    ("datetime(6)", "'1969-12-31 23:59:59.999999'", "'2027-01-02'"),
    ("timestamp NULL", "'2027-01-02 03:04:05'", "NULL"),
    ("timestamp(3) NULL", "'2027-01-02 03:04:05.678'", "NULL"),
];

fn snapshot_and_change_events_match_debezium(database: Database) {
    let mut app = App::new_unconfigured(database);
    let (columns, schema) = match app.database.engine {
        Engine::Postgres => (POSTGRES_COLUMNS, "public".into()),
        _ => (MYSQL_COLUMNS, app.database.name.clone()),
    };
    if app.database.engine == Engine::Postgres {
        app.sql.execute("CREATE TYPE mood AS ENUM ('sad', 'glad')");
    }
    let join_columns =
        |format_column: &dyn Fn(usize) -> String| (0..columns.len()).map(format_column).collect::<Vec<_>>().join(", ");
    let first_values = join_columns(&|index| columns[index].1.into());
    let second_values = join_columns(&|index| columns[index].2.into());
    app.sql.execute(&format!(
        "CREATE TABLE things (id integer, shop varchar(9), secret text, {}, PRIMARY KEY (shop, id));
         INSERT INTO things VALUES (1, '키', 's3cret', {first_values}), (2, '키', 's3cret', {second_values})",
        join_columns(&|index| format!("c{index} {}", columns[index].0))
    ));
    let connector = Connector::create(
        &app,
        "things",
        &format!("{JSON_CONVERTERS}\ncolumn.exclude.list={schema}.things.secret\nskipped.operations=none"),
    );
    let topic = format!("{}.{schema}.things", connector.name);
    connector.wait_until("the connector has read the table", || Kafka::get_shared().count_messages(&topic) == 2);
    connector.import_config(&["--start", "beginning"]);
    connector.run_successfully(&["init"]);
    connector.run_successfully(&["run", "--drain"]);
    for statement in [
        format!("INSERT INTO things VALUES (3, 'b', 's3cret', {first_values}), (4, 'b', 's3cret', {second_values})"),
        format!("UPDATE things SET {} WHERE id = 1", join_columns(&|index| format!("c{index} = {}", columns[index].2))),
        "UPDATE things SET id = 5 WHERE id = 3".into(),
        "DELETE FROM things WHERE id = 4".into(),
        "TRUNCATE things".into(),
    ] {
        app.sql.execute(&statement);
    }
    connector
        .wait_until("the connector has sent every change", || Kafka::get_shared().count_messages(&topic) == 2 + 11);
    connector.run_successfully(&["run", "--drain"]);

    let (debezium_records, outboxd_records) = partition_by_sender(Kafka::get_shared().read_raw_records(&topic));
    let [expected_records, actual_records] = [debezium_records, outboxd_records].map(|records| {
        let mut records: Vec<Value> = records.into_iter().map(normalize_record).collect();
        records.sort_by_key(|record| record["key"].to_string());
        records
    });
    let mut differences = Vec::new();
    for (expected, actual) in expected_records.iter().zip(&actual_records) {
        if expected != actual {
            differences.push(format!("Debezium {expected}\noutboxd  {actual}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    assert_eq!(actual_records.len(), expected_records.len());
}

/// Returns the fields to compare, which exclude timestamps and log positions.
fn normalize_record(RawRecord { partition, key, value, headers, .. }: RawRecord) -> Value {
    let value: Value = value.map_or(Value::Null, |value| serde_json::from_str(&value).unwrap());
    let source = ["connector", "name", "db", "schema", "table"].map(|name| &value["source"][name]);
    let key_change_headers = ["__debezium.oldkey", "__debezium.newkey"].map(|name| headers.get(name).cloned());
    let partition = key.as_ref().map(|_| partition);
    json!({ "key": key, "partition": partition, "op": value["op"], "before": value["before"], "after": value["after"], "source": source, "key_change_headers": key_change_headers })
}
