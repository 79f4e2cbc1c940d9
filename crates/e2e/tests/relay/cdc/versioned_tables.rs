//! MariaDB's system-versioned tables, whose history rows are in the binlog.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::servers::Webhook;
use serde_json::{Value, json};

use super::*;
use crate::database_environment::{create_fixture_app, take_payloads};
use crate::harness::App;

#[test]
fn history_row_of_an_update_is_not_an_event() {
    let webhook = Webhook::start();
    let mut app = create_fixture_app(create_mariadb_database(), "system-versioned.mariadb.sql", &webhook)
        .with_setting("capture", "cdc")
        .with_setting("start", "beginning")
        .initialize();
    app.drain();
    app.sql.execute(
        "INSERT INTO ob (aggregate_id, event_type, payload) VALUES ('k', 'T', '1'); \
         INSERT INTO ob (aggregate_id, event_type, payload) VALUES ('k', 'T', '2'); \
         UPDATE ob SET event_type = 'U' WHERE id = 1; \
         SET system_versioning_alter_history = KEEP; ALTER TABLE ob ADD note text; \
         UPDATE ob SET event_type = 'U' WHERE id = 2; \
         INSERT INTO ob (aggregate_id, event_type, payload) VALUES ('k', 'T', '3'); DELETE FROM ob",
    );
    app.drain();
    assert_eq!(take_payloads(&webhook, "t"), ["1", "2", "3"]);
}

#[test]
fn change_events_of_a_versioned_table_omit_history_rows() {
    let declared_period = ", valid_from timestamp(6) AS ROW START, valid_until timestamp(6) AS ROW END, \
                           PERIOD FOR SYSTEM_TIME (valid_from, valid_until)";
    for period in ["", declared_period] {
        let webhook = Webhook::start();
        webhook.declare_topic("t");
        let mut app = App::new_unconfigured(create_mariadb_database())
            .with_setting("broker", &webhook.get_url())
            .with_setting("topic", "t");
        app.sql.execute(&format!("CREATE TABLE orders (id int PRIMARY KEY, total int{period}) WITH SYSTEM VERSIONING"));
        let mut app = app
            .with_setting("changes.tables", "orders")
            .with_setting("changes.tombstones", "false")
            .with_setting("start", "now")
            .initialize();
        app.drain();
        app.sql.execute(
            "INSERT INTO orders (id, total) VALUES (1, 10); UPDATE orders SET total = 20; DELETE FROM orders; \
             DELETE HISTORY FROM orders",
        );
        app.drain();
        let summarize = |payload: &String| {
            let change: Value = serde_json::from_str(payload).unwrap();
            json!([change["op"], change["before"]["total"], change["after"]["total"]])
        };
        let changes: Vec<Value> = take_payloads(&webhook, "t").iter().map(summarize).collect();
        assert_eq!(changes, [json!(["c", null, 10]), json!(["u", 10, 20]), json!(["d", 20, null])]);
    }
}
