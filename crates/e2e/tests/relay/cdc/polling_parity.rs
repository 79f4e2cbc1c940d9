//! Seeded random rows of every type give the same messages from the log as from a poll.

use fastrand::Rng;

use super::*;
use crate::harness::App;

/// Returns a random value as an SQL expression.
type ValueGenerator = fn(&mut Rng) -> String;

/// A column's SQL type, and the generator of its values.
type ColumnType = (&'static str, ValueGenerator);

#[test]
fn postgres_types_match() {
    let database = create_postgres_database();
    database.connect().execute(&format!(
        "CREATE TYPE mood AS ENUM ('a', 'b'); CREATE DOMAIN code AS varchar(999); CREATE DOMAIN deep AS code; \
         ALTER DATABASE {0} SET timezone = 'Asia/Seoul'; ALTER DATABASE {0} SET datestyle = 'SQL, DMY'; \
         ALTER DATABASE {0} SET bytea_output = escape; ALTER DATABASE {0} SET intervalstyle = iso_8601",
        database.name
    ));
    let relay_formatted_types: &[ColumnType] = &[
        ("text", generate_text),
        ("char(300)", generate_text),
        ("jsonb", generate_json),
        ("json", generate_json),
        ("smallint", |rng| rng.i16(..).to_string()),
        ("bigint", |rng| rng.i64(..).to_string()),
        ("uuid", generate_uuid),
        ("mood", |rng| choose_string(rng, &["'a'", "'b'"])),
        ("code", generate_text),
    ];
    let server_formatted_types: &[ColumnType] = &[
        ("numeric(30, 7)", generate_decimal),
        ("double precision", generate_double),
        ("boolean", |rng| rng.bool().to_string()),
        ("date", generate_timestamp),
        ("timestamptz", generate_timestamp),
        ("interval", |rng| format!("'{} minutes'", rng.i32(..))),
        ("inet", |rng| format!("'10.0.0.{}'", rng.u8(..))),
        ("deep", generate_text),
        ("text[]", |rng| format!("ARRAY[{}, {}]", generate_text(rng), generate_text(rng))),
    ];
    let payload_types: &[ColumnType] = &[
        ("bytea", |rng| format!("decode('{}', 'hex')", generate_hex(rng, 99))),
        ("oid", |rng| format!("lo_from_bytea(0, decode('{}', 'hex'))", generate_hex(rng, 99))),
        ("text", generate_text),
    ];
    let time_types: &[ColumnType] = &[
        ("timestamptz", generate_timestamp),
        ("timestamp(3)", generate_timestamp),
        ("bigint", generate_epoch_millis),
        ("date", generate_timestamp),
    ];
    let id_types: &[ColumnType] =
        &[("bigint", generate_epoch_millis), ("uuid", generate_uuid), ("numeric(19)", generate_epoch_millis)];
    compare_types(&database, relay_formatted_types, payload_types, time_types, id_types);
    compare_types(&database, server_formatted_types, payload_types, time_types, id_types);
}

#[test]
fn postgres_latin1_text_matches() {
    let database = create_postgres_database();
    let latin1_database = Database { name: format!("{}_latin", database.name), ..database.clone() };
    database.connect().execute(&format!("CREATE DATABASE {} ENCODING LATIN1 TEMPLATE template0", latin1_database.name));
    let types: &[ColumnType] =
        &[("text", generate_latin1_text), ("char(9)", generate_latin1_text), ("jsonb", |_| r#"'"é"'"#.into())];
    compare_types(
        &latin1_database,
        types,
        types,
        &[("timestamp", generate_timestamp)],
        &[("bigint", generate_epoch_millis)],
    );
}

#[test]
fn mysql_types_match() {
    let generate_typed_json: ValueGenerator = |rng| {
        let decimal = generate_decimal(rng);
        let timestamp = generate_timestamp(rng);
        let time = generate_time(rng);
        let hex = generate_hex(rng, 200);
        let typed = format!("CAST({timestamp} AS datetime(6)), CAST({timestamp} AS date), CAST({time} AS time(6))");
        let escaped = format!("char({}, 34, 92 USING utf8mb4)", rng.u8(..40));
        format!("json_array({decimal}, {typed}, x'{hex}', {escaped}, 70000, repeat('x', {}))", rng.u32(..99) * 999)
    };
    compare_mysql_types(
        create_mysql_database(),
        &[
            ("json", generate_json),
            ("json", generate_typed_json),
            ("json", |rng| format!("CAST({} AS json)", generate_double(rng))),
        ],
    );
}

#[test]
fn mariadb_types_match() {
    compare_mysql_types(
        create_mariadb_database(),
        &[("json", generate_json), ("uuid", generate_uuid), ("uuid", |_| "uuid()".into())],
    );
}

fn compare_mysql_types(database: Database, vendor_types: &[ColumnType]) {
    let common_types: &[ColumnType] = &[
        ("varchar(300)", generate_text),
        ("char(255)", generate_text),
        ("char(60)", generate_latin1_text),
        ("tinytext CHARACTER SET latin1", generate_latin1_text),
        ("varchar(20) CHARACTER SET euckr", |rng| choose_string(rng, &["'주문 a'", "'a\\\\b'", "''"])),
        ("char(255) CHARACTER SET utf16", generate_text),
        ("tinyint", |rng| rng.i8(..).to_string()),
        ("mediumint", |rng| rng.i32(-8_388_608..8_388_608).to_string()),
        ("int unsigned zerofill", |rng| rng.u32(..).to_string()),
        ("bigint unsigned", |rng| rng.u64(..).to_string()),
        ("binary(16)", |rng| format!("x'{:032x}'", rng.u128(..) << 16)),
        ("decimal(30, 7)", generate_decimal),
        ("decimal(18, 0)", |rng| rng.i32(..).to_string()),
        ("decimal(10, 10)", |rng| format!("-0.{}", rng.u16(..))),
        ("year", |rng| rng.u16(1901..2156).to_string()),
        ("date", |rng| format!("date({})", generate_timestamp(rng))),
        ("time", generate_time),
        ("time(1)", generate_time),
        ("time(4)", generate_time),
        ("time(6)", generate_time),
        ("datetime(5)", generate_timestamp),
        ("timestamp(2) NULL", generate_timestamp),
        (r"enum('a', 'it''s', 'b\\c', '주문')", |rng| rng.u8(1..5).to_string()),
        ("set('a', 'b', 'c', 'd', 'e', 'f', 'g', 'h', 'i')", |rng| rng.u16(..512).to_string()),
    ];
    let generate_bytes: ValueGenerator = |rng| format!("x'{}'", generate_hex(rng, 99));
    let payload_types = [
        &[
            ("longblob", generate_bytes),
            ("varbinary(999)", generate_bytes),
            ("binary(200)", generate_bytes),
            ("mediumtext", generate_text),
        ],
        vendor_types,
    ];
    let time_types: &[ColumnType] = &[
        ("datetime(6)", generate_timestamp),
        ("timestamp(3) NULL", generate_timestamp),
        ("datetime", generate_timestamp),
        ("bigint", generate_epoch_millis),
    ];
    let generate_binary_id: ValueGenerator = |rng| format!("x'{:032x}'", rng.u128(..) << 8);
    let id_types: &[ColumnType] = &[
        ("bigint", generate_epoch_millis),
        ("char(36)", generate_uuid),
        ("binary(16)", generate_binary_id),
        ("binary(255)", generate_binary_id),
    ];
    compare_types(&database, &[common_types, vendor_types].concat(), &payload_types.concat(), time_types, id_types);

    let columns_read_from_table: [(&str, ColumnType); 4] = [
        ("id", id_types[0]),
        ("aggregate_id", ("double", generate_double)),
        ("type", ("float", generate_decimal)),
        ("payload", ("decimal(9, 2) zerofill", |rng| rng.u16(..).to_string())),
    ];
    compare_table(&database, &columns_read_from_table, &mut Rng::with_seed(get_seed()), false);
}

/// The rows are deleted before the log is read, so that nothing can come from the table.
fn compare_types(
    database: &Database,
    text_types: &[ColumnType],
    payload_types: &[ColumnType],
    time_types: &[ColumnType],
    id_types: &[ColumnType],
) {
    let rng = &mut Rng::with_seed(get_seed());
    let is_postgres = database.engine == Engine::Postgres;
    for round in 0..text_types.len().div_ceil(3).max(payload_types.len()) {
        let get_type = |types: &[ColumnType], index: usize| types[index % types.len()];
        let text_columns = ["aggregate_type", "aggregate_id", "type"]
            .into_iter()
            .zip(0..)
            .map(|(name, offset)| (name, get_type(text_types, 3 * round + offset)));
        let other_columns = [
            ("id", get_type(id_types, round)),
            ("payload", get_type(payload_types, round)),
            ("created_at", get_type(time_types, round)),
        ];
        let unmapped_columns = if is_postgres {
            vec![("spare", ("point", (|_| "'(1,2)'".into()) as ValueGenerator))]
        } else {
            vec![
                ("spare", ("bit(9)", (|_| "300".into()) as ValueGenerator)),
                ("more", ("float", (|_| "1.5".into()) as ValueGenerator)),
            ]
        };
        let mut columns: Vec<(&str, ColumnType)> = text_columns.chain(other_columns).chain(unmapped_columns).collect();
        rng.shuffle(&mut columns);
        compare_table(database, &columns, rng, true);
    }
}

/// Inserts random rows into a new table with `columns`, and compares the messages from polling with those from CDC.
fn compare_table(database: &Database, columns: &[(&str, ColumnType)], rng: &mut Rng, deletes_rows: bool) {
    let table = outboxd_testkit::generate_unique_name("events");
    let definitions: Vec<String> = columns.iter().map(|(name, (sql_type, _))| format!("{name} {sql_type}")).collect();
    let definitions = definitions.join(", ");
    let app = App::new_unconfigured(database.clone())
        .with_setting("table", &table)
        .with_setting("topic", "t")
        .with_setting("broker", "stdout:");
    let mut app = app.with_setting("time_zone", "America/New_York").with_setting("columns.order", "id");
    app.sql.execute(&format!("CREATE TABLE {table} ({definitions}, PRIMARY KEY (id))"));
    app.run_successfully(&["init", "--capture", "cdc"]);
    let mut generate_row = || {
        let generate_cell = |(name, (_, generate_value)): &(&str, ColumnType)| {
            if *name != "id" && rng.u8(..10) == 0 { "NULL".into() } else { generate_value(rng) }
        };
        format!("({})", columns.iter().map(generate_cell).collect::<Vec<_>>().join(", "))
    };
    let rows: Vec<String> = (0..200).map(|_| generate_row()).collect();
    app.sql.execute(&format!("INSERT INTO {table} VALUES {}", rows.join(", ")));
    let run_and_sort_messages = |arguments: &[&str]| {
        // The dry run escapes more control characters than `stdout:` does, which gives the same JSON values.
        let mut lines = app.run_successfully(arguments).parse_json_lines();
        lines.sort_by_cached_key(|line| line["headers"]["id"].to_string());
        lines
    };
    let polled_messages = run_and_sort_messages(&["run", "--dry-run", "--limit", "999", "--after-publish", "delete"]);
    database.connect().execute(&format!("DELETE FROM {table} WHERE {deletes_rows}"));
    let cdc_messages =
        run_and_sort_messages(&["run", "--drain", "--force", "--capture", "cdc", "--start", "beginning"]);
    assert_eq!((polled_messages.len(), cdc_messages.len()), (rows.len(), rows.len()), "{definitions}");
    for (polled_message, cdc_message) in polled_messages.iter().zip(&cdc_messages) {
        assert_eq!(polled_message, cdc_message, "SEED={}: {definitions}", get_seed());
    }
}

fn get_seed() -> u64 {
    std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap())
}

fn choose_string(rng: &mut Rng, choices: &[&str]) -> String {
    (*rng.choice(choices).unwrap()).into()
}

fn generate_string(rng: &mut Rng, alphabet: &[&str]) -> String {
    let max_length = if rng.u8(..5) == 0 { 250 } else { 9 };
    (0..rng.usize(..max_length)).map(|_| choose_string(rng, alphabet)).collect()
}

fn generate_text(rng: &mut Rng) -> String {
    format!("'{}'", generate_string(rng, &["a", "Z", " ", "\t", "''", "\"", "é", "주", "🧾", "?", "{"]))
}

fn generate_latin1_text(rng: &mut Rng) -> String {
    choose_string(rng, &["'plain'", "'café ÿ '", "''", "' ß'"])
}

fn generate_hex(rng: &mut Rng, max_length: usize) -> String {
    (0..rng.usize(..max_length)).map(|_| format!("{:02x}", rng.u8(..))).collect()
}

fn generate_uuid(rng: &mut Rng) -> String {
    let [first, second, third] = [0; 3].map(|_| rng.u32(..));
    format!("'{first:08x}-{:04x}-4abc-8def-{second:08x}{:04x}'", third >> 16, third & 0xff00)
}

fn generate_decimal(rng: &mut Rng) -> String {
    format!("{}.{:07}", rng.i64(..) >> rng.u32(..64), rng.u32(..10_000_000))
}

fn generate_double(rng: &mut Rng) -> String {
    let exponent = if rng.bool() { rng.i32(-35..20) } else { rng.i32(-300..280) };
    format!("{}e{exponent}", rng.i64(..) >> rng.u32(..64))
}

fn generate_epoch_millis(rng: &mut Rng) -> String {
    rng.i64(1_000_000_000_000..2_000_000_000_000).to_string()
}

fn generate_timestamp(rng: &mut Rng) -> String {
    let timestamp = jiff::Timestamp::from_microsecond(rng.i64(1_000_000_000_000..2_000_000_000_000_000)).unwrap();
    format!("'{}'", timestamp.strftime("%Y-%m-%d %H:%M:%S%.6f"))
}

fn generate_time(rng: &mut Rng) -> String {
    let sign = choose_string(rng, &["", "-"]);
    let micros = rng.u32(..1_000_000);
    format!("'{sign}{}:{}:{}.{micros:06}'", rng.u16(..838) >> rng.u8(..10), rng.u8(..60), rng.u8(..60))
}

fn generate_json(rng: &mut Rng) -> String {
    fn generate_json_value(rng: &mut Rng, depth: usize) -> serde_json::Value {
        let generate_json_string = |rng: &mut Rng| generate_string(rng, &["a", "b", "é", "🧾", "/", "\u{7f}", " "]);
        match rng.u8(..if depth < 3 { 8 } else { 6 }) {
            0 => [None, Some(true), Some(false)][rng.usize(..3)].into(),
            1 => (rng.i64(..) >> rng.u32(..64)).into(),
            2 => (rng.u64(..) >> rng.u32(..64)).into(),
            3 => generate_double(rng).parse::<f64>().unwrap().into(),
            4 | 5 => generate_json_string(rng).into(),
            6 => (0..rng.u8(..6)).map(|_| generate_json_value(rng, depth + 1)).collect(),
            _ => (0..rng.u8(..6)).map(|_| (generate_json_string(rng), generate_json_value(rng, depth + 1))).collect(),
        }
    }
    format!("'{}'", generate_json_value(rng, 0))
}
