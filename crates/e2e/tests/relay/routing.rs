//! Topic templates and routing rules, from the config file to the broker.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::servers::{Postgres, Redis};

use crate::harness::{App, audit_records, suite};

#[test]
fn config_file_routes_override_topic_template() {
    let mut app = App::new_unconfigured(Database::new(Engine::Sqlite)).initialize();
    let config_text = "topic = 'all.{headers.tenant}'\n[Routes.Type]\nOrderPaid = 'paid.{aggregate_id}'\n'order.sent' = 'sent'\n\
                [routes.aggregate-type]\nOrder = 'orders'";
    std::fs::write(app.get_path("outboxd.toml"), config_text).unwrap();
    for (aggregate_type, event_type) in
        [("Order", "OrderPaid"), ("Order", "order.sent"), ("Order", "Other"), ("User", "Left")]
    {
        app.insert_event_with_values(
            "42",
            &[("aggregate_type", aggregate_type), ("type", event_type), ("headers", r#"{"tenant": "acme"}"#)],
        );
    }
    let lines = app.run_successfully(&["run", "--dry-run"]).parse_json_lines();
    assert_eq!(lines.iter().map(|line| &line["topic"]).collect::<Vec<_>>(), ["paid.42", "sent", "orders", "all.acme"]);
    app.run(&["run", "--dry-run", "--set", "routes.type.Left={destination}"])
        .assert_error(2, "unmapped_role")
        .assert_hint("columns.destination");
}

suite!(
    sqlite: App::new_unconfigured(Database::new(Engine::Sqlite)),
    postgres_cdc: App::new_unconfigured(Postgres::get_shared_logical().create_database()).with_setting("capture", "cdc"),
    mysql_cdc: App::new_unconfigured(Database::new(Engine::MySql)).with_setting("capture", "cdc")
    => [destination_column_routes_held_event_after_row_is_deleted]
);

fn destination_column_routes_held_event_after_row_is_deleted(app: App) {
    let mut app = app.with_setting("broker", &Redis::get_shared().get_url()).with_setting("topic", "{destination}");
    let id_type = if app.database.engine == Engine::Sqlite { "integer" } else { "serial" };
    app.sql.execute(&format!(
        "CREATE TABLE outbox (id {id_type} PRIMARY KEY, aggregate_type text, aggregate_id text, type text, payload text, \
         send_to text, published boolean NOT NULL DEFAULT false)"
    ));
    let mut app = app.with_setting("columns.destination", "send_to").initialize();
    let redis = Redis::get_shared();
    let valid_stream = format!("{}_valid", app.topic);
    let wrong_type_stream = format!("{}_wrong_type", app.topic);
    app.drain();
    redis.execute(&format!("SET {wrong_type_stream} text"));
    for stream in [&valid_stream, &wrong_type_stream] {
        app.insert_event_with_values(stream, &[("send_to", stream)]);
    }
    app.run(&["run", "--drain"]).assert_held_keys(1).assert_text("is not a stream");
    app.sql.execute("DELETE FROM outbox");
    redis.declare_topic(&wrong_type_stream);
    app.drain();
    for stream in [&valid_stream, &wrong_type_stream] {
        assert_eq!(audit_records(&redis.read_records(stream), [(stream, 1)]), 0);
    }
}
