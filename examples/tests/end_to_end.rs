//! Runs each example against real servers.

use std::path::Path;
use std::process::Command;

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::{Database, Engine, Session};
use outboxd_testkit::host::{TempDir, capture_stdout, find_free_port, find_outboxd_binary};
use outboxd_testkit::process::{Process, Signal};
use outboxd_testkit::servers::{Kafka, RabbitMq, find_newest_java};
use outboxd_testkit::{block_on, generate_unique_name, wait_until};

#[test]
fn orders_and_billing_write_one_invoice_per_order() {
    let kafka = Kafka::start(&[]);
    let log_directory = TempDir::new();
    let address = format!("127.0.0.1:{}", find_free_port());
    let shop_database = create_initialized_database(Engine::Postgres, &["init"]);
    let billing_database = create_initialized_database(Engine::Postgres, &["init", "--inbox"]);
    let start_service = |program, database: &Database| {
        spawn_process(
            Command::new(program)
                .env("DATABASE_URL", database.get_url())
                .env("KAFKA", kafka.get_address())
                .env("LISTEN", &address),
            &log_directory,
        )
    };
    let mut orders_service = start_service(env!("CARGO_BIN_EXE_orders"), &shop_database);
    let mut billing_service = start_service(env!("CARGO_BIN_EXE_billing"), &billing_database);
    let statuses =
        [100, 0, 250].map(|cents| post_json(&format!("http://{address}/orders"), format!(r#"{{"cents": {cents}}}"#)));
    assert_eq!(statuses, [200, 422, 200]);
    let mut billing_session = billing_database.connect();
    wait_until("the invoices are written", || {
        billing_session.try_execute("SELECT FROM invoices").is_ok()
            && sum_cents(&mut billing_session, "invoices") == 350
    });

    // Enqueue each event again with the same id, and then once more with a new id.
    let copy_events_sql = "INSERT INTO outbox (event_id, aggregate_type, aggregate_id, type, payload) \
                 SELECT event_id, aggregate_type, aggregate_id, type, payload FROM outbox";
    shop_database.connect().execute(&format!(
        "{copy_events_sql}; {}",
        copy_events_sql.replace("SELECT event_id", "SELECT DISTINCT ON (aggregate_id) gen_random_uuid()")
    ));
    wait_until("the duplicates are skipped and the new events are handled", || {
        sum_cents(&mut billing_session, "invoices") >= 700
    });
    assert_eq!([orders_service.signal_and_wait(Signal::INT), billing_service.signal_and_wait(Signal::INT)], [0, 0]);
    assert_eq!((sum_cents(&mut billing_session, "invoices"), kafka.count_messages("outbox.event.Order")), (700, 6));
}

#[test]
fn spring_service_preserves_event_order_and_bills_once() {
    let kafka = Kafka::get_shared();
    let log_directory = TempDir::new();
    let port = find_free_port();
    let project_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("spring");
    let shop_database = create_initialized_database(Engine::MySql, &["init"]);
    capture_stdout(build_outboxd_command(&shop_database).args(["init", "--inbox"]));
    capture_stdout(Command::new("mvn").args(["-q", "-B", "package"]).current_dir(&project_directory));
    kafka.declare_topic("outbox.event.Order");
    let mut java = Command::new(find_newest_java());
    java.arg("-jar")
        .arg(project_directory.join("target/shop.jar"))
        .args([format!("--server.port={port}"), "--server.address=127.0.0.1".into()]);
    java.env("DATABASE_URL", format!("jdbc:mysql://127.0.0.1:{}/{}?user=root", shop_database.port, shop_database.name))
        .env("KAFKA", kafka.get_address());
    let service = spawn_process(&java, &log_directory);
    let _relay = spawn_process(
        build_outboxd_command(&shop_database).args(["run", "--broker", &kafka.get_url()]),
        &log_directory,
    );

    let orders_url = format!("http://127.0.0.1:{port}/orders");
    let mut session = shop_database.connect();
    assert_eq!(post_json(&orders_url, r#"{"cents": 100}"#.into()), 200);
    let add_items =
        || (0..15).filter(|_| post_json(&format!("{orders_url}/1/items"), r#"{"cents": 10}"#.into()) == 200).count();
    let added_count: usize = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..4).map(|_| scope.spawn(add_items)).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    let expected_cents = 100 + 10 * added_count as i64;
    wait_until("the invoice is up to date", || sum_cents(&mut session, "invoices") == expected_cents);
    let actual_payloads: Vec<String> =
        kafka.read_records("outbox.event.Order").iter().map(|record| record.as_text().into()).collect();
    let expected_payloads = (0..=added_count).map(|item_count| {
        format!(
            r#"{{"orderId":1,"added":{},"total":{}}}"#,
            if item_count == 0 { 100 } else { 10 },
            100 + 10 * item_count
        )
    });
    assert!(added_count >= 15 && actual_payloads.iter().cloned().eq(expected_payloads), "{actual_payloads:?}");

    session.execute("UPDATE outbox SET published = false");
    kafka.wait_for_message_count("outbox.event.Order", 2 * actual_payloads.len());
    assert_eq!(post_json(&format!("{orders_url}/1/items"), r#"{"cents": 1}"#.into()), 200);
    wait_until("the event after the duplicates is handled", || sum_cents(&mut session, "invoices") % 10 == 1);
    assert_eq!(sum_cents(&mut session, "invoices"), expected_cents + 1);

    session.execute(
        "INSERT INTO outbox (aggregate_type, aggregate_id, type, payload) VALUES \
         ('Order', '1', 'ItemAdded', 'not JSON'), ('Order', '1', 'ItemAdded', 'null'), ('Order', '1', 'ItemAdded', NULL)",
    );
    assert_eq!(post_json(&format!("{orders_url}/1/items"), r#"{"cents": 1}"#.into()), 200);
    wait_until("the event after the invalid ones is handled", || {
        sum_cents(&mut session, "invoices") == expected_cents + 2
    });
    let dead_letters = kafka.read_raw_records("billing.dead-letter");
    let payloads: Vec<Option<&str>> = dead_letters.iter().map(|record| record.value.as_deref()).collect();
    assert_eq!(payloads, [Some("not JSON"), Some("null"), None]);
    let log = service.read_log();
    assert!(log.lines().any(|line| line.contains("ERROR") && line.contains("failed for outbox.event.Order")), "{log}");
}

#[test]
fn transfers_apply_exactly_once_despite_kills_on_kafka() {
    check_transfers_survive_kills(Kafka::get_shared());
}

#[test]
fn transfers_apply_exactly_once_despite_kills_on_rabbitmq() {
    check_transfers_survive_kills(RabbitMq::get_shared());
}

/// Kills each process in rotation. Two consumers run, so that the partitions or the queue are also reassigned.
fn check_transfers_survive_kills(broker: &dyn Broker) {
    let topic = generate_unique_name("transfers");
    let log_directory = TempDir::new();
    let banks = [
        create_initialized_database(Engine::Postgres, &["init"]),
        create_initialized_database(Engine::Postgres, &["init", "--inbox"]),
    ];
    let [mut sender, mut receiver] = banks.each_ref().map(Database::connect);
    for session in [&mut sender, &mut receiver] {
        session.execute(
            "CREATE TABLE accounts AS SELECT generate_series(0, 19) AS id, 0::bigint AS cents, 0::bigint AS transfers",
        );
    }
    broker.declare_topic(&topic);
    let build_bank_command = |role, database: &Database| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_bank"));
        command.arg(role).env("DATABASE_URL", database.get_url()).env("BROKER", broker.get_url()).env("TOPIC", &topic);
        command
    };
    let mut relay_command = build_outboxd_command(&banks[0]);
    relay_command.args(["run", "--broker", &broker.get_url(), "--topic", &topic, "--lease", "2s"]);
    let commands = [
        build_bank_command("send", &banks[0]),
        relay_command,
        build_bank_command("receive", &banks[1]),
        build_bank_command("receive", &banks[1]),
    ];
    let mut processes = commands.each_ref().map(|command| spawn_process(command, &log_directory));
    for process_index in (0..commands.len()).cycle().take(16) {
        let initial_count = receiver.query_integer("SELECT count(*) FROM outboxd_inbox");
        wait_until("more transfers are received", || {
            receiver.query_integer("SELECT count(*) FROM outboxd_inbox") > initial_count + 50
        });
        processes[process_index].signal_and_wait(Signal::KILL);
        processes[process_index] = spawn_process(&commands[process_index], &log_directory);
    }
    processes[0].signal_and_wait(Signal::KILL);
    let query_accounts = |session: &mut Session, sign| {
        session.query_column(&format!("SELECT ({sign} cents, transfers)::text FROM accounts ORDER BY id"))
    };
    wait_until("every transfer has arrived", || {
        let received = query_accounts(&mut receiver, "+");
        assert!(
            !received.iter().any(|account| account.contains('-')),
            "a transfer was duplicated or reordered: {received:?}"
        );
        received == query_accounts(&mut sender, "-")
    });
    assert_eq!(
        receiver.query_integer("SELECT count(*) FROM outboxd_inbox"),
        sender.query_integer("SELECT count(*) FROM outbox")
    );
}

fn create_initialized_database(engine: Engine, init_arguments: &[&str]) -> Database {
    let database = Database::new(engine);
    capture_stdout(build_outboxd_command(&database).args(init_arguments));
    database
}

fn build_outboxd_command(database: &Database) -> Command {
    let mut command = Command::new(find_outboxd_binary());
    command.env("OUTBOXD_DATABASE", database.get_url());
    command
}

fn spawn_process(command: &Command, log_directory: &TempDir) -> Process {
    Process::spawn(command, &log_directory.path().join(generate_unique_name("log")))
}

/// Posts `json` to `url`, retrying until the service responds. Returns the HTTP status code.
fn post_json(url: &str, json: String) -> u16 {
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let mut status = None;
    wait_until("the service responds", || {
        let request = client.post(url).header("content-type", "application/json").body(json.clone());
        status = block_on(async { request.send().await }).ok().map(|response| response.status().as_u16());
        status.is_some()
    });
    status.unwrap()
}

fn sum_cents(session: &mut Session, table: &str) -> i64 {
    session.query_integer(&format!("SELECT coalesce(sum(cents), 0) FROM {table}"))
}
