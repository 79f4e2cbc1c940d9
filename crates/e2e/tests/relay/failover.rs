//! A server fails permanently under write load, and the same relay continues with its replacement.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::Database;
use outboxd_testkit::process::{Process, Signal};
use outboxd_testkit::servers::{Kafka, MySql, Postgres};
use outboxd_testkit::wait_until;

use crate::harness::{App, Writers, audit_records_and_contents, select_size};

/// Lists the standby first in the database URL, so that the relay has to skip it.
fn add_standby_host(app: App, standby_port: u16) -> App {
    let url = app.database.get_url().replace('@', &format!("@127.0.0.1:{standby_port},"));
    app.with_setting("database", &url).with_setting("lease", "2s")
}

fn wait_for_more_records(app: &App) {
    app.wait_for_records(Kafka::get_shared().count_messages(&app.topic) + 200);
}

fn audit_after_failover(apps: &[App; 2], writers: [Writers; 2], mut relays: [Process; 2]) {
    for app in apps {
        wait_for_more_records(app);
    }
    for ((app, writers), relay) in apps.iter().zip(writers).zip(&mut relays) {
        let committed = writers.finish();
        app.wait_until_all_published(|| ());
        assert_eq!(relay.signal_and_wait(Signal::TERM), 0);
        audit_records_and_contents(&app.read_records(), committed);
    }
}

/// The two outboxes share the servers, because synchronizing a slot to the standby is slow.
#[test]
fn postgres_failover_loses_no_event_with_polling_or_failover_slot() {
    let mut primary = Postgres::start(&["wal_level=logical"]);
    let standby = primary.start_standby(&["wal_level=logical", "hot_standby_feedback=on", "sync_replication_slots=on"]);
    let mut primary_session = primary.get_maintenance_database().connect();
    let mut standby_session = standby.get_maintenance_database().connect();
    for setting in ["synchronous_standby_names", "synchronized_standby_slots"] {
        primary_session.execute(&format!("ALTER SYSTEM SET {setting} = 'standby'"));
    }
    primary_session.execute("SELECT pg_reload_conf()");
    wait_until("the standby is synchronous", || {
        primary_session.query_column("SELECT sync_state FROM pg_stat_replication") == ["sync"]
    });
    // The second outbox records its progress only in the replication slot.
    let apps = [
        App::from_database_and_broker(primary.create_database(), Kafka::get_shared()),
        App::with_log_only(primary.create_database()),
    ];
    let apps = apps.map(|app| add_standby_host(app, standby.port));
    let relays = apps.each_ref().map(App::spawn_leader);
    let writers = apps.each_ref().map(|app| Writers::start_fault_tolerant(app, &[primary.port, standby.port], 1));
    wait_until("the slot is on the standby", || {
        primary_session.execute("SELECT pg_log_standby_snapshot()");
        // A reload wakes the slot synchronization worker, which otherwise sleeps for up to 30 s.
        standby_session.execute("SELECT pg_reload_conf()");
        standby_session.query_integer("SELECT count(*) FROM pg_replication_slots WHERE synced AND NOT temporary") == 1
    });
    for app in &apps {
        wait_for_more_records(app);
    }

    primary.crash();
    standby_session.execute("SELECT pg_promote()");
    audit_after_failover(&apps, writers, relays);
}

#[test]
fn database_missing_on_all_mysql_hosts_is_fatal() {
    let url = format!(
        "mysql://root@127.0.0.1:{},127.0.0.1:{}/absent",
        MySql::get_shared().port,
        MySql::get_shared_mariadb().port
    );
    let app = App::new_unconfigured(MySql::get_shared().get_maintenance_database()).with_setting("database", &url);
    app.run(&["run", "--broker", "stdout:"]).assert_error(1, "database_not_found");
}

#[test]
fn mysql_failover_loses_no_event_with_polling_or_gtids() {
    let start_server = |id_option| MySql::start(&[&MySql::GTID_OPTIONS[..], &[id_option]].concat());
    let mut primary = start_server("--server-id=1");
    let replica = start_server("--server-id=2");
    let mut primary_session = primary.get_maintenance_database().connect();
    let mut replica_session = replica.get_maintenance_database().connect();
    primary_session.execute(
        "INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so'; \
         SET GLOBAL rpl_semi_sync_source_timeout = 1000000, GLOBAL rpl_semi_sync_source_enabled = ON",
    );
    replica_session.execute(&format!(
        "INSTALL PLUGIN rpl_semi_sync_replica SONAME 'semisync_replica.so'; FLUSH BINARY LOGS; \
         SET GLOBAL rpl_semi_sync_replica_enabled = ON, GLOBAL super_read_only = ON; \
         CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {}, SOURCE_USER = 'root', \
         SOURCE_AUTO_POSITION = 1; START REPLICA",
        primary.port
    ));
    let app_factories: [fn(Database) -> App; 2] =
        [|database| App::from_database_and_broker(database, Kafka::get_shared()), App::with_log_only];
    let apps = app_factories.map(|create_app| add_standby_host(create_app(primary.create_database()), replica.port));
    let relays = apps.each_ref().map(App::spawn_leader);
    let writers = apps.each_ref().map(|app| Writers::start_fault_tolerant(app, &[primary.port, replica.port], 1));
    for app in &apps {
        wait_for_more_records(app);
    }

    primary.server.process.signal_and_wait(Signal::KILL);
    replica_session.execute("STOP REPLICA IO_THREAD");
    let is_applied_query = "SELECT gtid_subset(received_transaction_set, @@gtid_executed) \
                    FROM performance_schema.replication_connection_status";
    wait_until("the replica has applied every received transaction", || {
        replica_session.query_integer(is_applied_query) == 1
    });
    relays[0].wait_for_code("waiting_for_database");
    replica_session.execute("STOP REPLICA; SET GLOBAL read_only = OFF");
    audit_after_failover(&apps, writers, relays);
}

#[test]
fn crash_of_kafka_leader_in_url_causes_no_loss_or_duplicate() {
    let mut cluster = Kafka::start_cluster();
    let app = App::new_unconfigured(Postgres::get_shared().create_database()).with_broker(&cluster[0]).initialize();
    let leader_index = cluster[0].get_leader_index(&app.topic);
    let app = app.with_setting("broker", &cluster[leader_index].get_url());
    let relay = app.spawn_leader();
    let writers = Writers::start_fault_tolerant(&app, &[app.database.port], 1);
    let events_per_phase = select_size(250, 500);
    cluster[leader_index].wait_for_message_count(&app.topic, events_per_phase);
    cluster[leader_index].crash();
    let survivor = &cluster[(leader_index + 1) % 3];
    wait_until("the partitions have new leaders", || survivor.count_messages(&app.topic) > 0);
    survivor.wait_for_message_count(&app.topic, survivor.count_messages(&app.topic) + events_per_phase);
    let committed = writers.finish();
    app.wait_for_status(0, 0);
    // The idempotent producer is not restarted, so Kafka deduplicates its retries.
    assert_eq!(audit_records_and_contents(&survivor.read_records(&app.topic), committed), 0, "{}", relay.read_log());
}
