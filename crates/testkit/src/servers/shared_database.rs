//! Databases on the servers that all tests share.

use std::cell::RefCell;
use std::sync::{LazyLock, Mutex};

use super::{MySql, Postgres};
use crate::database::{Database, Engine};
use crate::generate_unique_name;
use crate::host::TempDir;

/// The MySQL and MariaDB databases whose tests have ended. Their catalog queries take longer with each database.
static UNUSED_DATABASES: Mutex<Vec<Database>> = Mutex::new(Vec::new());

/// The databases of one test. Each test has its own thread, so they are unused once that thread ends.
#[derive(Default)]
struct TestDatabases(Vec<Database>);

impl Drop for TestDatabases {
    fn drop(&mut self) {
        UNUSED_DATABASES.lock().unwrap().append(&mut self.0);
    }
}

thread_local! {
    static TEST_DATABASES: RefCell<TestDatabases> = RefCell::default();
}

impl Database {
    /// Creates an empty database on the shared server of `engine`. It may be dropped once the calling thread has ended.
    pub fn new(engine: Engine) -> Self {
        static SQLITE_DIRECTORY: LazyLock<TempDir> = LazyLock::new(TempDir::new);
        match engine {
            Engine::Postgres => Postgres::get_shared().create_database(),
            Engine::MySql => create_temporary_database(MySql::get_shared()),
            Engine::MariaDb => create_temporary_database(MySql::get_shared_mariadb()),
            Engine::Sqlite => Self {
                engine,
                port: 0,
                name: format!("{}/{}.db", SQLITE_DIRECTORY.path().display(), generate_unique_name("app")),
            },
        }
    }
}

fn create_temporary_database(server: &MySql) -> Database {
    let unused_databases = std::mem::take(&mut *UNUSED_DATABASES.lock().unwrap());
    for database in unused_databases {
        // The test may have dropped the database itself, or have left a lock on one of its tables.
        let script = format!("SET lock_wait_timeout = 1; DROP DATABASE {}", database.name);
        let _ = database.try_connect().and_then(|mut session| session.try_execute(&script));
    }
    let database = server.create_database();
    TEST_DATABASES.with_borrow_mut(|databases| databases.0.push(database.clone()));
    database
}
