//! The relay as a task in another program.

use std::sync::{Arc, Mutex};

use outboxd_relay::brokers::Destination;
use outboxd_relay::{Config, Error, RejectionScope, Relay, RunOptions};
use outboxd_testkit::audit::Audit;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::{block_on, wait_until};

use crate::harness::App;

#[derive(Default)]
struct SinkState {
    audit: Audit,
    call_count: usize,
}

#[test]
fn callback_sink_preserves_key_order_through_failures_and_clean_stops() {
    const CALLS_PER_FAILURE: usize = 97;
    const REJECTION_REASON: &str = "the callback rejects this key";
    let mut app = App::new_unconfigured(Database::new(Engine::Postgres)).initialize();
    let committed = app.insert_interleaved_events(50, 100);
    let sink_state = Arc::new(Mutex::new(SinkState::default()));
    app.insert_events("rejected", [1]);
    let spawn_relay = |url: &str| {
        let sink_state = sink_state.clone();
        let destination = Destination::from_fn("memory", move |message| {
            let SinkState { audit, call_count } = &mut *sink_state.lock().unwrap();
            *call_count += 1;
            std::future::ready(match message.key().unwrap() {
                "rejected" => Err(Error::rejected(REJECTION_REASON, RejectionScope::Event)),
                _ if call_count.is_multiple_of(CALLS_PER_FAILURE) => Err(Error::unavailable("injected failure")),
                key => {
                    let number = str::from_utf8(message.payload().unwrap()).unwrap().parse().unwrap();
                    audit.record_delivery(key, number, ());
                    Ok(())
                }
            })
        });
        let relay = Relay::new(Config::from_url(url).unwrap(), destination, RunOptions::default());
        block_on(async { relay.spawn() })
    };
    let first_relay = spawn_relay(&app.database.get_url());
    wait_until("the sink has had 500 calls", || sink_state.lock().unwrap().call_count > 500);
    let first_published_count = block_on(first_relay.stop()).unwrap().published;
    let second_relay = spawn_relay(&app.database.get_url());
    app.wait_for_status(0, 1);
    app.assert_held("rejected", REJECTION_REASON);
    assert_eq!(first_published_count + block_on(second_relay.stop()).unwrap().published, 5000);
    assert_eq!(std::mem::take(&mut sink_state.lock().unwrap().audit).finish(committed), 0);

    let relay_without_outbox = spawn_relay(&Database::new(Engine::Postgres).get_url());
    let result = block_on(relay_without_outbox.stop_when(std::future::pending::<()>()));
    assert_eq!(result.unwrap_err().code(), "table_not_found");
}

#[test]
fn init_inbox_creates_only_inbox_which_accepts_documented_insert() {
    for engine in [Engine::Postgres, Engine::MySql, Engine::MariaDb, Engine::Sqlite] {
        let mut initialized_app = App::new_unconfigured(Database::new(engine));
        let mut migrated_app = App::new_unconfigured(Database::new(engine));
        initialized_app.run_successfully(&["init", "--inbox"]).assert_text("outboxd_inbox.");
        initialized_app.run_successfully(&["init", "--inbox"]).assert_text("Nothing was missing");
        migrated_app.sql.execute(&migrated_app.run_successfully(&["init", "--inbox", "--print"]).stdout);
        for sql in [&mut initialized_app.sql, &mut migrated_app.sql] {
            let claim_sql = "INSERT INTO outboxd_inbox (consumer, event_id) VALUES ('billing', '1')";
            assert_eq!(
                [claim_sql, claim_sql, "SELECT 1 FROM outbox"].map(|statement| sql.try_execute(statement).is_ok()),
                [true, false, false]
            );
        }
    }
}
