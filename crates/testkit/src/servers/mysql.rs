//! MySQL and MariaDB servers.

use std::process::Command;
use std::sync::LazyLock;

use super::{Server, find_daemon_path};
use crate::database::{Database, Engine};
use crate::host::{TempDir, capture_stdout, find_free_port, get_installed_path};

const MYSQL_PROGRAM: &str = "mysql/bin/mysqld";

/// A MySQL or MariaDB server.
pub struct MySql {
    /// The server's process and directory.
    pub server: Server,
    /// The loopback port.
    pub port: u16,
    engine: Engine,
}

impl MySql {
    /// The options that enable GTIDs on MySQL.
    pub const GTID_OPTIONS: [&str; 2] = ["--gtid-mode=ON", "--enforce-gtid-consistency=ON"];

    /// Returns the shared MySQL server, which has GTIDs disabled. So is TLS, which the other MySQL servers offer.
    pub fn get_shared() -> &'static Self {
        static SHARED: LazyLock<MySql> = LazyLock::new(|| MySql::start(&["--tls-version="]));
        &SHARED
    }

    /// Returns the shared MariaDB server, which writes a row-based binlog.
    pub fn get_shared_mariadb() -> &'static Self {
        static SHARED: LazyLock<MySql> = LazyLock::new(|| MySql::start_mariadb(&["--log-bin", "--binlog-format=ROW"]));
        &SHARED
    }

    /// Returns the shared MySQL server that has GTIDs enabled.
    pub fn get_shared_with_gtids() -> &'static Self {
        static SHARED: LazyLock<MySql> = LazyLock::new(|| MySql::start(&MySql::GTID_OPTIONS));
        &SHARED
    }

    /// Starts a private MySQL server. Each of `options` is `--name=value`.
    pub fn start(options: &[&str]) -> Self {
        static TEMPLATE: LazyLock<TempDir> = LazyLock::new(|| {
            let options = ["--initialize-insecure", "--innodb-redo-log-capacity=8M"];
            let template = initialize_data_directory(Command::new(get_installed_path(MYSQL_PROGRAM)), &options);
            // Each copy then generates its own `server_uuid`.
            std::fs::remove_file(template.path().join("data/auto.cnf")).unwrap();
            template
        });
        // GTIDs are on by default from version 9.5.
        let mut default_options = vec!["--mysqlx=OFF", "--gtid-mode=OFF", "--enforce-gtid-consistency=OFF"];
        if cfg!(debug_assertions) {
            // Unlike a benchmark, tests share few cores, which these threads would keep busy.
            default_options.extend(["--innodb-log-writer-threads=OFF", "--innodb-flush-method=fsync"]);
        }
        let command = Command::new(get_installed_path(MYSQL_PROGRAM));
        Self::launch(Engine::MySql, command, &TEMPLATE, &[&default_options, options].concat())
    }

    /// Starts a private MariaDB server. Each of `options` is `--name=value`.
    pub fn start_mariadb(options: &[&str]) -> Self {
        static TEMPLATE: LazyLock<TempDir> = LazyLock::new(|| {
            let options = ["--auth-root-authentication-method=normal", "--innodb-log-file-size=8M"];
            initialize_data_directory(Command::new("mariadb-install-db"), &options)
        });
        Self::launch(Engine::MariaDb, Command::new(find_daemon_path("mariadbd")), &TEMPLATE, options)
    }

    /// Creates an empty database.
    pub fn create_database(&self) -> Database {
        self.get_maintenance_database().create_database_on_same_server()
    }

    /// Starts the server again after it has exited, and waits until it accepts connections.
    pub fn restart(&mut self) {
        self.server.respawn();
        self.wait_until_ready();
    }

    /// Starts the server on a copy of the data directory in `template`, which is much faster than initializing one.
    fn launch(engine: Engine, mut command: Command, template: &TempDir, options: &[&str]) -> Self {
        let directory = TempDir::new();
        capture_stdout(Command::new("cp").arg("-a").arg(template.path().join("data")).arg(directory.path()));
        let port = find_free_port();
        command.args(build_directory_options(&directory)).args(["--bind-address=127.0.0.1", &format!("--port={port}")]);
        if cfg!(debug_assertions) {
            command.args(["--innodb-sync-spin-loops=0", "--innodb-doublewrite=OFF"]);
        }
        command.arg(format!("--socket={}/socket", directory.path().display())).args(options);
        let mut mysql = Self { server: Server::spawn(command, directory), port, engine };
        mysql.wait_until_ready();
        mysql
    }

    /// Returns the built-in database `mysql`.
    pub fn get_maintenance_database(&self) -> Database {
        Database { engine: self.engine, port: self.port, name: "mysql".into() }
    }

    fn wait_until_ready(&mut self) {
        let database = self.get_maintenance_database();
        self.server.wait_until_ready(|| database.try_connect().is_ok());
    }
}

fn initialize_data_directory(mut command: Command, options: &[&str]) -> TempDir {
    let directory = TempDir::new();
    capture_stdout(command.args(build_directory_options(&directory)).args(options));
    directory
}

fn build_directory_options(directory: &TempDir) -> Vec<String> {
    let path = directory.path().display();
    let mut options = vec!["--no-defaults".into(), format!("--datadir={path}/data"), format!("--tmpdir={path}")];
    if rustix::process::geteuid().is_root() {
        options.push("--user=root".into());
    }
    options
}
