//! The conformance suite that runs against every driver adapter.

use std::sync::mpsc::channel;
use std::time::Duration;

use outboxd_client::{Claim, Dialect, Error, Event, Inbox, Outbox, Uuid};
use outboxd_testkit::database::{Database, Engine, Session};
use outboxd_testkit::wait_until;

use crate::adapters::{self, Adapter, TestTransaction};

macro_rules! suite {
    ($($name:ident: $adapter:ident on $engine:ident),+ => $tests:tt) => { $(suite!(@one $name, $adapter, $engine, $tests);)+ };
    (@one $name:ident, $adapter:ident, $engine:ident, [$($test:ident),+ $(,)?]) => {
        mod $name {
            use super::*;
            $(#[test] fn $test() { super::$test(&App { database: adapters::create_database(Engine::$engine), adapter: adapters::$adapter }) })+
        }
    };
}

suite!(
    sqlx_postgres: sqlx_postgres on Postgres, sqlx_mysql: sqlx_mysql on MySql, sqlx_mariadb: sqlx_mysql on MariaDb,
    sqlx_sqlite: sqlx_sqlite on Sqlite, tokio_postgres: tokio_postgres on Postgres, rusqlite: rusqlite on Sqlite,
    diesel_postgres: diesel_postgres on Postgres, diesel_mysql: diesel_mysql on MySql, diesel_sqlite: diesel_sqlite on Sqlite,
    diesel_async_postgres: diesel_async_postgres on Postgres, diesel_async_mysql: diesel_async_mysql on MySql,
    sea_orm_postgres: sea_orm on Postgres, sea_orm_mysql: sea_orm on MySql, sea_orm_sqlite: sea_orm on Sqlite
    => [
        events_are_stored_unchanged_and_only_on_commit,
        invalid_event_writes_nothing_and_leaves_transaction_usable,
        writes_fail_after_database_rolls_back_transaction,
        concurrent_claim_blocks_and_is_duplicate_only_if_first_commits,
        similar_ids_are_distinct_and_other_errors_are_not_duplicates,
        prune_deletes_only_old_claims_and_allows_reclaiming,
    ]
);

mod servers {
    use super::*;

    suite!(
        sqlx_postgres: sqlx_postgres on Postgres, sqlx_mysql: sqlx_mysql on MySql, sqlx_mariadb: sqlx_mysql on MariaDb,
        tokio_postgres: tokio_postgres on Postgres, diesel_postgres: diesel_postgres on Postgres,
        diesel_mysql: diesel_mysql on MySql, diesel_async_postgres: diesel_async_postgres on Postgres,
        diesel_async_mysql: diesel_async_mysql on MySql, sea_orm_postgres: sea_orm on Postgres, sea_orm_mysql: sea_orm on MySql
        => [writers_are_serialized_only_per_key]
    );
}

mod trigger {
    use super::*;

    suite!(
        postgres: sqlx_postgres on Postgres, mysql: sqlx_mysql on MySql, mariadb: sqlx_mysql on MariaDb
        => [writers_are_serialized_without_trigger, plain_insert_and_client_are_serialized]
    );
}

mod postgres {
    use super::*;

    suite!(
        sqlx: sqlx_postgres on Postgres, tokio_postgres: tokio_postgres on Postgres, diesel: diesel_postgres on Postgres,
        diesel_async: diesel_async_postgres on Postgres, sea_orm: sea_orm on Postgres
        => [exceeding_advisory_lock_limit_requires_trigger]
    );
}

mod mysql {
    use super::*;

    suite!(
        sqlx: sqlx_mysql on MySql, sqlx_mariadb: sqlx_mysql on MariaDb, diesel: diesel_mysql on MySql,
        diesel_async: diesel_async_mysql on MySql, sea_orm: sea_orm on MySql
        => [non_transactional_table_and_disabled_autocommit_are_rejected]
    );
}

#[test]
fn prune_of_partitioned_inbox_deletes_only_old_claims_of_its_consumer() {
    let app = App { database: adapters::create_database(Engine::Postgres), adapter: adapters::tokio_postgres };
    let mut session = app.database.connect();
    // The first rows of the two partitions have the same ctid.
    session.execute(
        "CREATE TABLE claims (LIKE outboxd_inbox INCLUDING ALL) PARTITION BY LIST (consumer);
         CREATE TABLE billing_claims PARTITION OF claims FOR VALUES IN ('billing');
         CREATE TABLE other_claims PARTITION OF claims DEFAULT;
         INSERT INTO claims VALUES
           ('billing', 'old', '2020-01-01'), ('billing', 'new', now()), ('mail', 'old', '2020-01-01')",
    );
    let inbox = Inbox::new("billing").table("claims");
    let deleted_count =
        app.run_transaction(true, |transaction| transaction.prune(&inbox, Duration::from_hours(24)).unwrap());
    let remaining = session.query_column("SELECT consumer || ' ' || event_id FROM claims ORDER BY 1");
    assert_eq!(remaining, ["billing new", "mail old"]);
    assert_eq!(deleted_count, 1);
}

struct App {
    database: Database,
    adapter: Adapter,
}

impl App {
    fn run_transaction<T>(&self, should_commit: bool, callback: impl FnOnce(&mut dyn TestTransaction) -> T) -> T {
        let mut callback = Some(callback);
        let mut result = None;
        (self.adapter)(&self.database, &mut |transaction| {
            result = callback.take().map(|callback| callback(transaction));
            should_commit
        });
        result.unwrap()
    }

    fn select_column(&self, expression: &str) -> Vec<String> {
        self.database.connect().query_column(&format!("SELECT {expression} FROM outbox ORDER BY id"))
    }

    /// Waits until a transaction is blocked on a lock. Returns immediately on SQLite, which does not expose waiters.
    fn wait_for_blocked_transaction(&self) {
        let blocked_sessions = match self.database.engine {
            Engine::Sqlite => return,
            Engine::Postgres => "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'",
            _ => {
                "information_schema.processlist WHERE db = database() AND time > 0 AND command <> 'Sleep' AND id <> connection_id()"
            }
        };
        let mut session = self.database.connect();
        wait_until("a transaction waits for a lock", || {
            session.query_integer(&format!("SELECT count(*) FROM {blocked_sessions}")) > 0
        });
    }
}

fn build_event(key: &str, event_type: &str) -> Event {
    Event::new("Order", key, event_type)
}

fn events_are_stored_unchanged_and_only_on_commit(app: &App) {
    let outbox = Outbox::new();
    let special_text = "'); -- \\ ? $1 \"주문\" 🙂 ";
    let explicit_id = Uuid::from_u128(7);
    app.run_transaction(false, |transaction| {
        transaction.enqueue(&outbox, vec![build_event("k", "Uncommitted")]).unwrap()
    });
    let mut ids = app.run_transaction(true, |transaction| {
        let json_event = Event::json(special_text, special_text, special_text, &[special_text])
            .unwrap()
            .header(special_text, special_text);
        let byte_events = vec![
            Event::bytes("A", 1, "Nul", "a\0"),
            Event::bytes("A", 1, "Binary", [0xff]),
            Event::bytes("A", 1, "Empty", ""),
        ];
        let batches =
            [vec![json_event], byte_events, vec![], vec![build_event("k", "Bare").without_key().id(explicit_id)]];
        batches.map(|events| transaction.enqueue(&outbox, events).unwrap()).concat()
    });
    let quoted = serde_json::to_string(special_text).unwrap();
    let is_postgres = app.database.engine == Engine::Postgres;
    assert_eq!(app.select_column("type"), [special_text, "Nul", "Binary", "Empty", "Bare"]);
    assert_eq!(app.select_column("aggregate_id"), [special_text, "1", "1", "1", "NULL"]);
    assert_eq!(app.select_column("payload"), [&format!("[{quoted}]"), "NULL", "NULL", "", "NULL"]);
    assert_eq!(
        app.select_column(if is_postgres { "upper(encode(payload_bytes, 'hex'))" } else { "hex(payload_bytes)" })[1..3],
        ["6100", "FF"]
    );
    assert_eq!(app.select_column("headers")[..2], [format!("{{{quoted}:{quoted}}}"), "NULL".to_owned()]);
    assert_eq!(ids[4], explicit_id);

    let bulk_events = (0..2500).map(|number| {
        Event::bytes("A", number % 1200, "Many", vec![b'x'; if number % 500 == 0 { 900_000 } else { 9 }])
    });
    ids.extend(app.run_transaction(true, |transaction| transaction.enqueue(&outbox, bulk_events.collect()).unwrap()));
    assert_eq!(app.select_column("event_id"), ids.iter().map(Uuid::to_string).collect::<Vec<_>>());
}

fn invalid_event_writes_nothing_and_leaves_transaction_usable(app: &App) {
    let outbox = Outbox::new();
    let large_event = Event::bytes("A", 1, "Large", vec![b'x'; 1_000_000]);
    let mut invalid_events = vec![
        build_event(&"주".repeat(256), "Long"),
        build_event("k\0", "Nul"),
        build_event("k", ""),
        build_event("k", "LargeHeader").header("a", "x".repeat(65_536)),
    ];
    invalid_events.extend(
        outboxd_core::Message::RESERVED_HEADERS
            .map(|name| build_event("k", "ReservedHeader").header(name.to_uppercase(), "")),
    );
    app.run_transaction(true, |transaction| {
        for invalid_event in invalid_events {
            assert!(matches!(
                transaction.enqueue(&outbox, vec![build_event("k", "Valid"), invalid_event]),
                Err(Error::Invalid(_))
            ));
        }
        assert!(matches!(
            transaction.enqueue(&outbox, vec![large_event.clone()]),
            Err(Error::TooLarge { bytes: 1_000_007, limit: 1_000_000 })
        ));
        transaction
            .enqueue(
                &outbox.clone().max_event_bytes(2_000_000),
                vec![large_event, build_event(&"주".repeat(255), "Longest")],
            )
            .unwrap();
    });
    assert_eq!(app.select_column("type"), ["Large", "Longest"]);
    let error = app.run_transaction(false, |transaction| {
        transaction.enqueue(&outbox.table("absent"), vec![build_event("k", "Lost")]).unwrap_err()
    });
    assert!(matches!(error, Error::Database(_)) && error.to_string().contains("outboxd init"), "{error:?}");
}

fn writers_are_serialized_only_per_key(app: &App) {
    let outbox = Outbox::new();
    let commit_events =
        |outbox: &Outbox, events| app.run_transaction(true, |transaction| transaction.enqueue(outbox, events).unwrap());
    for blocked_events in [vec![build_event("k", "B")], vec![build_event("a", "Other"), build_event("k", "B")]] {
        app.database.connect().execute("DELETE FROM outbox");
        std::thread::scope(|scope| {
            app.run_transaction(true, |transaction| {
                transaction.enqueue(&outbox, vec![build_event("k", "A1")]).unwrap();
                for other_event in [
                    build_event("K", "Other"),
                    build_event("k ", "Other"),
                    Event::new("Orde", "rk", "Other"),
                    build_event("k", "Other").without_key(),
                ] {
                    commit_events(&outbox, vec![other_event]);
                }
                commit_events(&outbox.clone().without_key_lock(), vec![build_event("k", "Other")]);
                scope.spawn(|| commit_events(&outbox, blocked_events));
                app.wait_for_blocked_transaction();
                transaction.enqueue(&outbox, vec![build_event("k", "A2")]).unwrap();
            });
        });
        assert_eq!(
            app.select_column("type").into_iter().filter(|name| name != "Other").collect::<Vec<_>>(),
            ["A1", "A2", "B"]
        );
    }
}

fn exceeding_advisory_lock_limit_requires_trigger(app: &App) {
    let outbox = Outbox::new();
    let events: Vec<Event> = (0..2001).map(|key| Event::new("Order", key, "Many")).collect();
    app.run_transaction(true, |transaction| transaction.enqueue(&outbox, events.clone()).unwrap());
    app.database.connect().execute("DROP TRIGGER outboxd_lock_key ON outbox");
    let result = app.run_transaction(true, |transaction| transaction.enqueue(&outbox, events));
    assert!(matches!(result, Err(Error::Invalid(_))), "{result:?}");
    assert_eq!(app.select_column("id").len(), 2001);
}

/// The client's lock orders the events on a table without the trigger.
fn writers_are_serialized_without_trigger(app: &App) {
    let dialect = if app.database.engine == Engine::Postgres { Dialect::Postgres } else { Dialect::MySql };
    let schema = Outbox::new().without_key_lock().schema(dialect);
    app.database.connect().execute(&format!("DROP TABLE outbox; {schema}"));
    writers_are_serialized_only_per_key(app);
}

/// The trigger locks the key for a plain INSERT, even after an event that was enqueued without the lock.
fn plain_insert_and_client_are_serialized(app: &App) {
    let build_insert = |event_type| {
        format!("INSERT INTO outbox (aggregate_type, aggregate_id, type) VALUES ('Order', 'k', '{event_type}')")
    };
    std::thread::scope(|scope| {
        app.run_transaction(true, |transaction| {
            transaction.enqueue(&Outbox::new().without_key_lock(), vec![build_event("k", "A1")]).unwrap();
            transaction.execute_sql(&build_insert("A2")).unwrap();
            scope.spawn(|| {
                app.run_transaction(true, |transaction| {
                    transaction.enqueue(&Outbox::new(), vec![build_event("k", "B")]).unwrap()
                })
            });
            app.wait_for_blocked_transaction();
            transaction.execute_sql(&build_insert("A3")).unwrap();
        });
    });
    assert_eq!(app.select_column("type"), ["A1", "A2", "A3", "B"]);
}

fn writes_fail_after_database_rolls_back_transaction(app: &App) {
    let mut other_session = app.database.connect();
    other_session.execute("CREATE TABLE rows_ (id integer PRIMARY KEY, n integer); INSERT INTO rows_ VALUES (1, 0), (2, 0), (3, 0), (4, 0)");
    app.run_transaction(false, |transaction| {
        match app.database.engine {
            Engine::Postgres => assert!(transaction.execute_sql("SELECT 1 / 0").is_err()),
            Engine::Sqlite => assert!(transaction.execute_sql("INSERT OR ROLLBACK INTO rows_ VALUES (1, 0)").is_err()),
            Engine::MySql | Engine::MariaDb => force_deadlock_rollback(app, transaction, &mut other_session),
        }
        let enqueue_errors = [Outbox::new(), Outbox::new().without_key_lock()]
            .map(|outbox| transaction.enqueue(&outbox, vec![build_event("k", "Uncommitted")]).unwrap_err());
        for error in enqueue_errors.into_iter().chain([transaction.claim(&Inbox::new("billing"), "1").unwrap_err()]) {
            assert!(matches!(error, Error::NoTransaction) || app.database.engine == Engine::Postgres, "{error}");
        }
    });
    assert_eq!(
        [
            other_session.query_integer("SELECT count(*) FROM outbox"),
            other_session.query_integer("SELECT count(*) FROM outboxd_inbox")
        ],
        [0, 0]
    );
}

/// Deadlocks `transaction` with `other_session`. InnoDB rolls back `transaction`, because it has changed fewer rows.
fn force_deadlock_rollback(app: &App, transaction: &mut dyn TestTransaction, other_session: &mut Session) {
    transaction.execute_sql("UPDATE rows_ SET n = 1 WHERE id = 1").unwrap();
    other_session.execute("BEGIN; UPDATE rows_ SET n = 2 WHERE id > 1");
    std::thread::scope(|scope| {
        scope.spawn(|| other_session.execute("UPDATE rows_ SET n = 2 WHERE id = 1; COMMIT"));
        app.wait_for_blocked_transaction();
        let error = transaction.execute_sql("UPDATE rows_ SET n = 1 WHERE id = 2").unwrap_err();
        assert!(error.to_string().contains("Deadlock"), "{error}");
    });
}

fn non_transactional_table_and_disabled_autocommit_are_rejected(app: &App) {
    let myisam_script =
        "CREATE TABLE old_outbox ENGINE = MyISAM SELECT * FROM outbox; ALTER TABLE outboxd_inbox ENGINE = MyISAM";
    app.database.connect().execute(myisam_script);
    app.run_transaction(true, |transaction| {
        for name in ["old_outbox".into(), format!("{}.old_outbox", app.database.name)] {
            let result = transaction.enqueue(&Outbox::new().table(&name), vec![build_event("k", "Uncommitted")]);
            assert!(matches!(&result, Err(Error::NotTransactional(_))), "{result:?}");
        }
        assert!(matches!(transaction.claim(&Inbox::new("billing"), "1"), Err(Error::NotTransactional(_))));
    });
    assert_eq!(app.database.connect().query_integer("SELECT count(*) FROM old_outbox"), 0);
    app.run_transaction(false, |transaction| {
        transaction.execute_sql("SET autocommit = 0").unwrap();
        let error = transaction.enqueue(&Outbox::new(), vec![build_event("k", "NoAutocommit")]).unwrap_err();
        assert!(matches!(error, Error::Invalid(_)), "{error:?}");
    });
}

fn concurrent_claim_blocks_and_is_duplicate_only_if_first_commits(app: &App) {
    let inbox = &Inbox::new("billing");
    for (id, should_commit, expected) in [("committed", true, Claim::Repeat), ("rolled back", false, Claim::First)] {
        let (claim_sender, claim_receiver) = channel();
        std::thread::scope(|scope| {
            app.run_transaction(should_commit, |transaction| {
                assert_eq!(transaction.claim(inbox, id).unwrap(), Claim::First);
                scope.spawn(move || {
                    claim_sender.send(app.run_transaction(true, |transaction| transaction.claim(inbox, id).unwrap()))
                });
                app.wait_for_blocked_transaction();
                assert!(claim_receiver.try_recv().is_err());
            });
        });
        assert_eq!(claim_receiver.recv().unwrap(), expected);
        // The transaction remains usable after a `Claim::Repeat`.
        let claims = app.run_transaction(true, |transaction| {
            [inbox, &Inbox::new("mail")].map(|inbox| transaction.claim(inbox, id).unwrap())
        });
        assert_eq!(claims, [Claim::Repeat, Claim::First]);
    }
}

fn similar_ids_are_distinct_and_other_errors_are_not_duplicates(app: &App) {
    let inbox = Inbox::new("billing");
    let long_prefix = "x".repeat(254);
    let ids = [
        "a",
        "A",
        "a ",
        "á",
        "a\u{301}",
        "ss",
        "ß",
        "1",
        "01",
        "1.0",
        "🙂",
        "🙃",
        &format!("{long_prefix}a"),
        &format!("{long_prefix}b"),
    ];
    for expected in [Claim::First, Claim::Repeat] {
        app.run_transaction(true, |transaction| {
            for id in ids {
                assert_eq!(transaction.claim(&inbox, id).unwrap(), expected, "{id:?}");
            }
        });
    }
    app.database.connect().execute("CREATE TABLE strict_inbox (consumer varchar(9), event_id varchar(9), PRIMARY KEY (consumer, event_id), CHECK (event_id <> 'a'))");
    app.run_transaction(false, |transaction| {
        assert!(
            ["", "a\0", &format!("{long_prefix}ab")]
                .iter()
                .all(|id| matches!(transaction.claim(&inbox, id), Err(Error::Invalid(_))))
        );
        assert!(matches!(transaction.claim(&inbox.clone().table("strict_inbox"), "a"), Err(Error::Database(_))));
    });
}

fn prune_deletes_only_old_claims_and_allows_reclaiming(app: &App) {
    let inbox = Inbox::new("billing");
    let max_age = Duration::from_hours(24);
    let old_claims =
        (0..1200).map(|id| format!("('billing', '{id}', '2020-01-01')")).chain(["('mail', '0', '2020-01-01')".into()]);
    app.database
        .connect()
        .execute(&format!("INSERT INTO outboxd_inbox VALUES {}", old_claims.collect::<Vec<_>>().join(",")));
    app.run_transaction(true, |transaction| {
        assert_eq!(transaction.claim(&inbox, "recent").unwrap(), Claim::First);
        assert_eq!(transaction.prune(&inbox, Duration::MAX).unwrap(), 0);
        for expected_count in [1000, 200, 0] {
            assert_eq!(transaction.prune(&inbox, max_age).unwrap(), expected_count);
        }
        let claims = [(&inbox, "0"), (&inbox, "recent"), (&Inbox::new("mail"), "0")]
            .map(|(inbox, id)| transaction.claim(inbox, id).unwrap());
        assert_eq!(claims, [Claim::First, Claim::Repeat, Claim::Repeat]);
    });
}
