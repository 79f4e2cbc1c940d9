//! PostgreSQL servers and PgBouncer.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use super::{Server, find_daemon_path};
use crate::certificates;
use crate::database::{Database, Engine};
use crate::host::{TempDir, capture_stdout, find_free_port, get_installed_path};
use crate::process::Signal;

/// A shared server has hundreds of databases, and by default autovacuum starts a process for each one every minute.
const RARE_AUTOVACUUM: &str = "autovacuum_naptime=10d";

/// A PostgreSQL server.
pub struct Postgres {
    /// The server's process and directory.
    pub server: Server,
    /// The loopback port.
    pub port: u16,
}

impl Postgres {
    /// Returns the shared server, for tests that do not stop or reconfigure it.
    pub fn get_shared() -> &'static Self {
        static SHARED: LazyLock<Postgres> =
            LazyLock::new(|| Postgres::start(&["max_connections=300", RARE_AUTOVACUUM]));
        &SHARED
    }

    /// Returns the shared server for logical replication. It is separate from [`Self::get_shared`], because creating a
    /// replication slot waits for every open transaction on the server.
    pub fn get_shared_logical() -> &'static Self {
        static SHARED: LazyLock<Postgres> = LazyLock::new(|| {
            Postgres::start(&["wal_level=logical", "max_replication_slots=300", "max_wal_senders=30", RARE_AUTOVACUUM])
        });
        &SHARED
    }

    /// Starts a private server. Each of `settings` is `name=value`.
    pub fn start(settings: &[&str]) -> Self {
        Self::launch(settings, "host all all 127.0.0.1/32 scram-sha-256", None)
    }

    /// Starts a private server with TLS and a Unix socket in its directory. `certificate` names one of
    /// [`certificates`], and `hba_rules` is appended to `pg_hba.conf`.
    pub fn start_secure(certificate: &str, hba_rules: &str, settings: &[&str]) -> Self {
        let ca_setting = format!("ssl_ca_file={}", certificates::get_path("ca.pem"));
        let certificate_setting = format!("ssl_cert_file={}", certificates::get_path(&format!("{certificate}.pem")));
        let default_settings =
            ["wal_level=logical", "ssl=on", "unix_socket_directories=..", &ca_setting, &certificate_setting];
        let settings = [&default_settings, settings].concat();
        Self::launch(&settings, hba_rules, Some(&certificates::get_path(&format!("{certificate}.key"))))
    }

    fn launch(settings: &[&str], hba_rules: &str, key_path: Option<&str>) -> Self {
        let directory = TempDir::new();
        let data_directory = directory.path().join("data");
        let mut initdb = build_unprivileged_command(&get_installed_path("postgres/bin/initdb"), &directory);
        capture_stdout(
            initdb.args(["-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]).arg(&data_directory),
        );
        std::fs::write(
            data_directory.join("pg_hba.conf"),
            format!("host all,replication postgres 127.0.0.1/32 trust\n{hba_rules}\n"),
        )
        .unwrap();
        if let Some(key_path) = key_path {
            // The server requires a key file that its user owns and that no other user can read.
            capture_stdout(build_unprivileged_command("install".as_ref(), &directory).args([
                "-m",
                "600",
                key_path,
                "data/server.key",
            ]));
        }
        Self::spawn_server(directory, settings)
    }

    /// Starts a streaming replica of this server. Its application name and its replication slot are both `standby`.
    pub fn start_standby(&self, settings: &[&str]) -> Self {
        let directory = TempDir::new();
        let primary_url = format!("{}?application_name=standby", self.get_maintenance_database().get_url());
        let mut base_backup = build_unprivileged_command(&get_installed_path("postgres/bin/pg_basebackup"), &directory);
        capture_stdout(base_backup.args([
            "-D",
            "data",
            "-R",
            "-N",
            "-c",
            "fast",
            "-C",
            "-S",
            "standby",
            "-d",
            &primary_url,
        ]));
        Self::spawn_server(directory, settings)
    }

    fn spawn_server(directory: TempDir, settings: &[&str]) -> Self {
        let mut command = build_unprivileged_command(&get_installed_path("postgres/bin/postgres"), &directory);
        let port = find_free_port();
        command.arg("-D").arg(directory.path().join("data")).args([
            "-h",
            "127.0.0.1",
            "-k",
            "",
            "-p",
            &port.to_string(),
        ]);
        // The server is stopped with SIGKILL, which would leave POSIX shared memory segments in /dev/shm.
        command.args(["-c", "dynamic_shared_memory_type=mmap"]);
        command.args(settings.iter().flat_map(|setting| ["-c", setting]));
        let mut postgres = Self { server: Server::spawn(command, directory), port };
        postgres.wait_until_ready();
        postgres
    }

    /// Creates an empty database.
    pub fn create_database(&self) -> Database {
        self.get_maintenance_database().create_database_on_same_server()
    }

    /// Performs an immediate shutdown, with no checkpoint, which loses the commits that were not flushed yet.
    pub fn crash(&mut self) {
        self.server.process.signal_and_wait(Signal::QUIT);
    }

    /// Performs a fast shutdown, which waits for replication clients.
    pub fn shut_down(&mut self) {
        self.server.process.signal_and_wait(Signal::INT);
    }

    /// Starts the server again after it has exited, and waits until it accepts connections.
    pub fn restart(&mut self) {
        self.server.respawn();
        self.wait_until_ready();
    }

    /// Returns a command that runs the client `program`, such as `pg_dump`, on `database`.
    pub fn build_client_command(program: &str, database: &Database) -> Command {
        let mut command = Command::new(get_installed_path(&format!("postgres/bin/{program}")));
        command.args(["--dbname", &database.get_url()]);
        command
    }

    /// Returns the built-in database `postgres`.
    pub fn get_maintenance_database(&self) -> Database {
        Database { engine: Engine::Postgres, port: self.port, name: "postgres".into() }
    }

    fn wait_until_ready(&mut self) {
        let database = self.get_maintenance_database();
        self.server.wait_until_ready(|| database.try_connect().is_ok());
    }
}

/// A connection pooler in transaction mode.
pub struct PgBouncer {
    /// The pooler's process and directory.
    pub server: Server,
    port: u16,
}

impl PgBouncer {
    /// Starts a pooler for all databases of `postgres`.
    pub fn start(postgres: &Postgres) -> Self {
        let directory = TempDir::new();
        let port = find_free_port();
        let config = directory.path().join("pgbouncer.ini");
        let text = format!(
            "[databases]\n* = host=127.0.0.1 port={} user=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\n\
             default_pool_size = 3\nserver_round_robin = 1\nserver_login_retry = 1\n",
            postgres.port
        );
        std::fs::write(&config, text).unwrap();
        let mut command = build_unprivileged_command(&find_daemon_path("pgbouncer"), &directory);
        command.arg(config);
        let mut pooler = Self { server: Server::spawn(command, directory), port };
        let database = pooler.to_pooled_database(&postgres.get_maintenance_database());
        pooler.server.wait_until_ready(|| database.try_connect().is_ok());
        pooler
    }

    /// Returns the address of `database` through the pooler.
    pub fn to_pooled_database(&self, database: &Database) -> Database {
        database.with_port(self.port)
    }
}

/// Returns a command that runs `program` in `directory`. If the tests run as root, it runs as `nobody`, because
/// PostgreSQL and PgBouncer refuse to run as root.
fn build_unprivileged_command(program: &Path, directory: &TempDir) -> Command {
    const NOBODY_ID: u32 = 65534;
    let mut command = Command::new(program);
    if rustix::process::geteuid().is_root() {
        std::os::unix::fs::chown(directory.path(), Some(NOBODY_ID), Some(NOBODY_ID)).unwrap();
        command = Command::new("setpriv");
        command
            .args([format!("--reuid={NOBODY_ID}"), format!("--regid={NOBODY_ID}")])
            .arg("--clear-groups")
            .arg(program);
    }
    command.current_dir(directory.path());
    command
}
