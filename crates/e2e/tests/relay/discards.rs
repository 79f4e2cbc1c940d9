//! Discards are final and recorded, and a command addresses exactly one held event.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use outboxd_relay::Config;
use outboxd_relay::admin::{Admin, HeldKeyQuery};
use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::{Postgres, Reply, Webhook};
use outboxd_testkit::{block_on, generate_unique_name, wait_until};
use serde_json::{Value, json};

use crate::harness::{App, suite};

const EVENT_ID: &str = "8c2f5a16-6e4d-4a9b-a7c0-3d1e9f8b7a62";

suite! {
    postgres: Engine::Postgres,
    mysql: Engine::MySql,
    mariadb: Engine::MariaDb,
    sqlite: Engine::Sqlite
    => [
        event_discarded_during_outage_is_never_delivered,
        events_with_same_id_are_addressed_individually,
        held_keys_are_paginated_and_searched,
    ]
}

fn event_discarded_during_outage_is_never_delivered(engine: Engine) {
    let webhook = Webhook::start();
    let mut app =
        App::from_database_and_broker(Database::new(engine), &webhook).with_setting("max_retry_delay", "500ms");
    let response = MockResponse::install(&webhook, "400 Bad");
    app.insert_event_with_values("k", &[("event_id", EVENT_ID)]);
    app.insert_events("k", [2]);
    let relay = app.spawn_leader();
    app.wait_for_status(0, 2);
    response.set_head(Some("503 Busy"));
    response.wait_for_request();

    app.run_successfully(&["held", "discard", EVENT_ID]).assert_text("Discarded.");
    response.set_head(None);
    app.wait_for_status(0, 0);
    assert_eq!(app.read_payloads(&webhook), ["2"]);
    relay.wait_for_record(json!({ "code": "event_discarded", "event_id": EVENT_ID, "row_id": "1" }));
    assert_eq!(
        find_fields(&app, "k", ["state", "outcome"]),
        json!([["settled", "published"], ["settled", "discarded"]])
    );
    app.run_successfully(&["find", EVENT_ID]).assert_text("discarded");
    assert_eq!(app.sql.query_column("SELECT event_id FROM outboxd_discarded"), [EVENT_ID]);

    // The discard record remains after the outbox row is deleted.
    app.sql.execute("DELETE FROM outbox");
    assert_eq!(find_fields(&app, EVENT_ID, ["aggregate_id", "outcome"]), json!([["k", "discarded"]]));
}

fn events_with_same_id_are_addressed_individually(engine: Engine) {
    let mut app = App::new_unconfigured(Database::new(engine)).with_setting("broker", "stdout:").initialize();
    for key in ["2", "1001"] {
        let values = [("event_id", EVENT_ID), ("aggregate_type", "Order"), ("headers", "not json")];
        app.insert_event_with_values(key, &values);
    }
    app.insert_event_with_values("1001", &[("aggregate_type", "Invoice")]);
    app.run(&["run", "--drain"]).assert_held_keys(2);
    let held = app.list_held_events();
    let seq = held.iter().find(|event| event["key"] == "1001").unwrap()["seq"].clone();

    let upper_case_id = EVENT_ID.to_uppercase();
    let fields = ["row", "matched_by"];
    assert_eq!(find_fields(&app, &upper_case_id, fields), json!([["2", "event_id"], ["1", "event_id"]]));
    assert_eq!(find_fields(&app, "2", fields), json!([["1", "key"], ["2", "row_id"]]));
    assert_eq!(find_fields(&app, "Order 1001", ["row", "state", "held_seq"]), json!([["2", "held", seq]]));

    let seq = seq.to_string();
    for action in ["show", "retry", "discard"] {
        app.run(&["held", action, EVENT_ID])
            .assert_error(1, "ambiguous_event_id")
            .assert_hint(&format!("--seq {seq}  (row 2, key 1001"));
    }
    app.run(&["held", "discard", "1", "--seq", &seq]).assert_error(1, "not_found");
    app.run_successfully(&["held", "show", &upper_case_id, "--seq", &seq]).assert_text("1001");
    app.run_successfully(&["held", "discard", EVENT_ID, "--seq", &seq]).assert_code("event_discarded");
    assert_eq!(find_fields(&app, EVENT_ID, ["aggregate_id", "outcome"]), json!([["1001", "discarded"], ["2", null]]));
}

fn held_keys_are_paginated_and_searched(engine: Engine) {
    let mut app = App::new_unconfigured(Database::new(engine)).with_setting("broker", "stdout:").initialize();
    app.insert_interleaved_events(12, 2);
    app.sql.execute("UPDATE outbox SET headers = 'not json', aggregate_type = 'Order'");
    app.run(&["run", "--drain"]).assert_held_keys(12);
    let config = Config::from_url(&app.database.get_url()).unwrap();
    let mut admin = block_on(Admin::connect(&config)).unwrap();
    let mut list_pages = |search| {
        let mut query = HeldKeyQuery { search, limit: 5, ..HeldKeyQuery::default() };
        let mut pages = Vec::new();
        loop {
            let page = block_on(admin.list_held_keys(query, 1)).unwrap();
            assert!(page.keys.iter().all(|key| key.event_count == 2 && key.is_stuck));
            pages.push((page.keys.len(), page.total_count));
            let Some(after_seq) = page.next_after_seq else { return pages };
            query.after_seq = after_seq;
        }
    };
    assert_eq!(list_pages(None), [(5, 12), (5, 12), (2, 12)]);
    assert_eq!(list_pages(Some("order KEY1")), [(3, 3)]);
    assert_eq!(list_pages(Some("key_")), [(0, 0)]);
}

#[test]
fn discard_reports_event_as_published_if_broker_confirms_first() {
    let webhook = Webhook::start();
    let mut app = App::from_broker(&webhook);
    webhook.set_handler(|_| Reply::StatusAndHeaders("400 Bad"));
    app.insert_event_with_values("k", &[("event_id", EVENT_ID)]);
    let relay = app.spawn_leader();
    app.wait_for_status(0, 1);

    let is_in_flight = Arc::new(AtomicBool::new(false));
    let may_confirm = Arc::new(AtomicBool::new(false));
    let handler_is_in_flight = is_in_flight.clone();
    let handler_may_confirm = may_confirm.clone();
    webhook.set_handler(move |_| {
        handler_is_in_flight.store(true, Ordering::SeqCst);
        wait_until("the test allows the confirmation", || handler_may_confirm.load(Ordering::SeqCst));
        Reply::Normal
    });
    wait_until("the retry is in flight", || is_in_flight.load(Ordering::SeqCst));
    let mut discard = app.spawn(&["held", "discard", EVENT_ID]);
    wait_until("the request is stored", || {
        app.sql.query_integer("SELECT count(*) FROM outboxd_held WHERE request = 'discard'") == 1
    });
    may_confirm.store(true, Ordering::SeqCst);

    assert_eq!(discard.wait(), 1);
    discard.wait_for_code("already_published");
    assert_eq!(app.read_payloads(&webhook), ["1"]);
    assert_eq!(find_fields(&app, EVENT_ID, ["outcome"]), json!([["published"]]));
    assert!(relay.list_records("event_discarded").is_empty());
}

#[test]
fn discarded_event_is_not_redelivered_after_crash() {
    let with_cursor = App::new_unconfigured(Database::new(Engine::Postgres));
    let with_wal =
        App::new_unconfigured(Postgres::get_shared_logical().create_database()).with_setting("capture", "cdc");
    let with_binlog = App::new_unconfigured(Database::new(Engine::MySql)).with_log_only_table();
    for app in [with_cursor, with_wal, with_binlog] {
        let webhook = Webhook::start();
        let mut app = app.with_broker(&webhook).with_setting("lease", "2s").initialize();
        // The stored position cannot pass the first event while it fails.
        webhook.set_handler(|request| match request.get_header("aggregate_id") {
            Some("first") => Reply::StatusAndHeaders("502 Bad Gateway"),
            _ => Reply::StatusAndHeaders("400 Bad"),
        });
        let mut relay = app.spawn_leader();
        app.insert_events("first", [1]);
        app.insert_events("by_relay", [2]);
        app.insert_events("by_command", [3]);
        wait_until("two events are held", || {
            app.sql.query_integer("SELECT count(*) FROM outboxd_held") >= 2 && app.list_held_events().len() == 2
        });

        app.run_successfully(&["held", "discard", "2"]).assert_text("Discarded.");
        relay.signal_and_wait(Signal::KILL);
        app.run_successfully(&["held", "discard", "3"]).assert_text("Discarded.");
        webhook.set_handler(|_| Reply::Normal);
        let _relay = app.spawn_leader();
        app.insert_events("by_relay", [4]);
        app.insert_events("by_command", [5]);
        webhook.wait_for_message_count(&app.topic, 3);
        wait_until("the tombstones have expired", || app.sql.query_integer("SELECT count(*) FROM outboxd_held") == 0);
        let mut payloads = app.read_payloads(&webhook);
        payloads.sort();
        assert_eq!(payloads, ["1", "4", "5"]);
    }
}

#[test]
fn discard_works_without_discarded_table_or_its_grant() {
    for engine in [Engine::Postgres, Engine::MySql] {
        let webhook = Webhook::start();
        let mut app = App::from_database_and_broker(Database::new(engine), &webhook);
        let admin_url = app.database.get_url();
        let relay_url = create_user_with_format_1_grants(&mut app);
        app.insert_malformed_event("k", 1);
        app.insert_events("k", [2]);
        app = app.with_setting("database", &relay_url);
        let relay = app.spawn_leader();
        app.wait_for_status(0, 2);
        app.run_successfully(&["held", "discard", "1"]).assert_text("Discarded.");
        app.wait_for_status(0, 0);
        relay.wait_for_record(json!({ "code": "event_discarded", "row_id": "1" }));
        assert_eq!(find_fields(&app, "k", ["outcome"]), json!([[null], ["discarded"]]));
        app = app.with_setting("database", &admin_url);
        assert_eq!(find_fields(&app, "k", ["outcome"]), json!([["published"], ["discarded"]]));

        app.sql.execute("DROP TABLE outboxd_discarded");
        app.run_successfully(&["init"]).assert_text("Nothing was missing");
        app.insert_malformed_event("k", 3);
        app.insert_events("k", [4]);
        app.wait_for_status(0, 2);
        app.run_successfully(&["held", "discard", "3"]).assert_text("Discarded.");
        app.wait_for_status(0, 0);
        relay.wait_for_record(json!({ "code": "event_discarded", "row_id": "3" }));
        assert_eq!(find_fields(&app, "k", ["outcome"]), json!([[null], ["discarded"], [null], ["discarded"]]));
        assert_eq!(app.read_payloads(&webhook), ["2", "4"]);
    }
}

/// The test's transaction takes a settlement's locks, so that it can stop between two of them.
#[test]
fn retry_all_does_not_deadlock_with_settlement() {
    for engine in [Engine::Postgres, Engine::MySql] {
        let mut app = App::new_unconfigured(Database::new(engine)).with_setting("broker", "stdout:").initialize();
        app.insert_malformed_event("j", 1);
        app.insert_malformed_event("k", 1);
        app.run(&["run", "--drain"]).assert_held_keys(2);
        let update_held_row =
            |seq| format!("UPDATE outboxd_held SET attempts = 2 WHERE outbox = 'outbox' AND seq = {seq}");
        let lock_wait_query = match engine {
            Engine::Postgres => {
                "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
            }
            _ => {
                "SELECT count(*) FROM performance_schema.data_locks \
                 WHERE object_schema = database() AND lock_status = 'WAITING'"
            }
        };

        let mut settlement = app.database.connect();
        settlement.execute("BEGIN");
        settlement.query_column("SELECT outbox FROM outboxd_state FOR UPDATE");
        settlement.execute(&update_held_row(2));
        let mut retry = app.spawn(&["held", "retry", "--all"]);
        wait_until("the command waits for a lock", || app.sql.query_integer(lock_wait_query) > 0);
        settlement.execute(&update_held_row(1));
        settlement.execute("COMMIT");
        assert_eq!(retry.wait(), 0, "{}", retry.read_log());
    }
}

#[test]
fn held_event_does_not_mark_new_row_with_same_id() {
    for (engine, time_column) in [(Engine::Postgres, "created_at timestamptz DEFAULT now(),"), (Engine::MySql, "")] {
        let webhook = Webhook::start();
        let mut app =
            App::new_unconfigured(Database::new(engine)).with_broker(&webhook).with_setting("after_publish", "delete");
        app.sql.execute(&format!(
            "CREATE TABLE outbox (id serial PRIMARY KEY, aggregate_type varchar(99), aggregate_id varchar(99), \
             type varchar(99), headers text, payload text, {time_column} published boolean NOT NULL DEFAULT FALSE, \
             attempts integer NOT NULL DEFAULT 0)"
        ));
        app.run_successfully(&["init"]);
        webhook.set_handler(|_| Reply::StatusAndHeaders("400 Bad"));
        app.insert_events("k", [1]);
        app.run(&["run", "--drain"]).assert_held_keys(1);
        assert_eq!(app.sql.query_integer("SELECT attempts FROM outbox"), 1);

        app.sql.execute(if engine == Engine::Postgres {
            "TRUNCATE outbox RESTART IDENTITY"
        } else {
            "TRUNCATE outbox"
        });
        app.insert_events("k", [2]);
        app.run(&["run", "--drain"]).assert_held_keys(1);
        assert_eq!(app.sql.query_column("SELECT attempts FROM outbox WHERE id = 1"), ["0"]);

        webhook.set_handler(
            |request| if request.body == b"1" { Reply::Normal } else { Reply::StatusAndHeaders("400 Bad") },
        );
        app.run(&["run", "--drain"]).assert_held_keys(1);
        assert_eq!(webhook.count_messages(&app.topic), 1);
        assert_eq!(app.sql.query_column("SELECT payload FROM outbox"), ["2"]);
    }
}

/// The response that a webhook returns for every request.
#[derive(Default)]
struct MockResponse {
    /// The status line and headers. `None` means a successful response.
    head: Mutex<Option<&'static str>>,
    request_count: AtomicUsize,
}

impl MockResponse {
    fn install(webhook: &Webhook, head: &'static str) -> Arc<Self> {
        let response = Arc::new(Self::default());
        response.set_head(Some(head));
        let handler_response = response.clone();
        webhook.set_handler(move |_| {
            let head = handler_response.head.lock().unwrap();
            handler_response.request_count.fetch_add(1, Ordering::SeqCst);
            head.map_or(Reply::Normal, Reply::StatusAndHeaders)
        });
        response
    }

    fn set_head(&self, head: Option<&'static str>) {
        *self.head.lock().unwrap() = head;
    }

    fn wait_for_request(&self) {
        let earlier_count = self.request_count.load(Ordering::SeqCst);
        wait_until("the webhook gets a request", || self.request_count.load(Ordering::SeqCst) > earlier_count);
    }
}

/// Returns the values of `fields` for each event that `find --json` prints for `text`.
fn find_fields<const N: usize>(app: &App, text: &str, fields: [&str; N]) -> Value {
    let events = app.run_successfully(&["find", text, "--json"]).parse_json();
    let select_fields = |event: &Value| fields.iter().map(|field| event[field].clone()).collect::<Value>();
    events.as_array().unwrap().iter().map(select_fields).collect()
}

/// Returns the URL of a new user who has no grant on `outboxd_discarded`.
fn create_user_with_format_1_grants(app: &mut App) -> String {
    let user = generate_unique_name("relay");
    let Database { engine, port, name } = app.database.clone();
    let (scheme, account, password_clause) = match engine {
        Engine::Postgres => ("postgres", user.clone(), "PASSWORD"),
        _ => ("mysql", format!("{user}@localhost"), "IDENTIFIED BY"),
    };
    app.sql.execute(&format!("CREATE USER {account} {password_clause} 'secret'"));
    let grants = [
        ("outbox", "SELECT, UPDATE"),
        ("outboxd_state", "SELECT, INSERT, UPDATE"),
        ("outboxd_held", "SELECT, INSERT, UPDATE, DELETE"),
    ];
    for (table, privileges) in grants {
        app.sql.execute(&format!("GRANT {privileges} ON {table} TO {account}"));
    }
    format!("{scheme}://{user}:secret@127.0.0.1:{port}/{name}")
}
