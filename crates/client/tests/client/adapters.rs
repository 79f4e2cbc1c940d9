//! A common blocking interface to every driver adapter, so that one test suite runs against all of them.

use std::time::Duration;

use diesel::Connection as _;
use diesel::connection::SimpleConnection;
use diesel_async::{
    AsyncConnection, AsyncMysqlConnection, AsyncPgConnection, SimpleAsyncConnection, TransactionManager as _,
};
use outboxd_client::{
    AsyncDieselTransaction, BlockingTransaction, BoxError, Claim, Dialect, DieselTransaction, Error, Event, Inbox,
    Outbox, Result, Transaction, Uuid,
};
use outboxd_testkit::block_on;
use outboxd_testkit::database::{Database, Engine};
use sea_orm::{ConnectionTrait, TransactionTrait};
use sqlx::{AssertSqlSafe, Connection as _};

/// Runs the callback in a transaction on a new connection, and commits if the callback returns `true`.
pub type Adapter = fn(&Database, &mut dyn FnMut(&mut dyn TestTransaction) -> bool);

/// An open transaction of any driver.
pub trait TestTransaction {
    fn execute_sql(&mut self, sql: &str) -> std::result::Result<(), BoxError>;
    fn enqueue(&mut self, outbox: &Outbox, events: Vec<Event>) -> Result<Vec<Uuid>>;
    fn claim(&mut self, inbox: &Inbox, id: &str) -> Result<Claim>;
    fn prune(&mut self, inbox: &Inbox, age: Duration) -> Result<u64>;
}

/// Creates a database with an outbox and an inbox.
pub fn create_database(engine: Engine) -> Database {
    let dialect = match engine {
        Engine::Postgres => Dialect::Postgres,
        Engine::MySql | Engine::MariaDb => Dialect::MySql,
        Engine::Sqlite => Dialect::Sqlite,
    };
    let database = Database::new(engine);
    database.connect().execute(&(Outbox::new().schema(dialect) + &Inbox::new("").schema(dialect)));
    database
}

pub fn build_driver_url(database: &Database) -> String {
    database.get_url().replace("mariadb:", "mysql:")
}

macro_rules! sqlx_adapter {
    ($name:ident, $connection:ty) => {
        pub fn $name(database: &Database, callback: &mut dyn FnMut(&mut dyn TestTransaction) -> bool) {
            let mut connection = block_on(<$connection>::connect(&build_driver_url(database))).unwrap();
            let mut transaction = block_on(connection.begin()).unwrap();
            let should_commit = callback(&mut AsyncAdapter(&mut transaction, |transaction, sql| {
                block_on(sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut **transaction))?;
                Ok(())
            }));
            if should_commit {
                block_on(transaction.commit()).unwrap();
            } else {
                drop(block_on(transaction.rollback()));
            }
        }
    };
}
sqlx_adapter!(sqlx_postgres, sqlx::PgConnection);
sqlx_adapter!(sqlx_mysql, sqlx::MySqlConnection);
sqlx_adapter!(sqlx_sqlite, sqlx::SqliteConnection);

pub async fn connect_postgres_client(
    url: String,
) -> std::result::Result<tokio_postgres::Client, tokio_postgres::Error> {
    let (client, connection) = tokio_postgres::connect(&url, tokio_postgres::NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

pub fn tokio_postgres(database: &Database, callback: &mut dyn FnMut(&mut dyn TestTransaction) -> bool) {
    let mut client = block_on(connect_postgres_client(database.get_url())).unwrap();
    let mut transaction = block_on(client.transaction()).unwrap();
    let should_commit =
        callback(&mut AsyncAdapter(&mut transaction, |transaction, sql| Ok(block_on(transaction.batch_execute(sql))?)));
    if should_commit {
        block_on(transaction.commit()).unwrap();
    } else {
        block_on(transaction.rollback()).unwrap();
    }
}

pub fn sea_orm(database: &Database, callback: &mut dyn FnMut(&mut dyn TestTransaction) -> bool) {
    let pool = block_on(sea_orm::Database::connect(build_driver_url(database))).unwrap();
    let mut transaction = block_on(pool.begin()).unwrap();
    let should_commit = callback(&mut AsyncAdapter(&mut transaction, |transaction, sql| {
        block_on(transaction.execute_unprepared(sql))?;
        Ok(())
    }));
    if should_commit {
        block_on(transaction.commit()).unwrap()
    } else {
        drop(block_on(transaction.rollback()))
    }
    block_on(pool.close()).unwrap();
}

pub fn rusqlite(database: &Database, callback: &mut dyn FnMut(&mut dyn TestTransaction) -> bool) {
    let mut connection = rusqlite::Connection::open(&database.name).unwrap();
    let mut transaction = connection.transaction().unwrap();
    if callback(&mut BlockingAdapter(&mut transaction, |transaction, sql| Ok(transaction.execute_batch(sql)?))) {
        transaction.commit().unwrap();
    }
}

macro_rules! diesel_adapter {
    ($name:ident, $connection:ty) => {
        pub fn $name(database: &Database, callback: &mut dyn FnMut(&mut dyn TestTransaction) -> bool) {
            let mut connection =
                <$connection>::establish(build_driver_url(database).trim_start_matches("sqlite:")).unwrap();
            if database.engine == Engine::Sqlite {
                connection.batch_execute("PRAGMA busy_timeout = 60000").unwrap();
            }
            assert!(matches!(DieselTransaction::of(&mut connection), Err(Error::NoTransaction)));
            let mut should_commit = false;
            let result = connection.transaction(|connection| {
                let mut transaction = DieselTransaction::of(connection).unwrap();
                should_commit = callback(&mut BlockingAdapter(&mut transaction, |transaction, sql| {
                    Ok(transaction.batch_execute(sql)?)
                }));
                if should_commit { Ok(()) } else { Err(diesel::result::Error::RollbackTransaction) }
            });
            assert_eq!(result.is_ok(), should_commit);
        }
    };
}
diesel_adapter!(diesel_postgres, diesel::PgConnection);
diesel_adapter!(diesel_mysql, diesel::MysqlConnection);
diesel_adapter!(diesel_sqlite, diesel::SqliteConnection);

macro_rules! diesel_async_adapter {
    ($name:ident, $connection:ty) => {
        pub fn $name(database: &Database, callback: &mut dyn FnMut(&mut dyn TestTransaction) -> bool) {
            type Manager = <$connection as AsyncConnection>::TransactionManager;
            let mut connection = block_on(<$connection>::establish(&build_driver_url(database))).unwrap();
            assert!(matches!(AsyncDieselTransaction::of(&mut connection), Err(Error::NoTransaction)));
            block_on(Manager::begin_transaction(&mut connection)).unwrap();
            let mut transaction = AsyncDieselTransaction::of(&mut connection).unwrap();
            let should_commit = callback(&mut AsyncAdapter(&mut transaction, |transaction, sql| {
                Ok(block_on(transaction.batch_execute(sql))?)
            }));
            if should_commit {
                block_on(Manager::commit_transaction(&mut connection)).unwrap();
            }
            block_on(async { drop(connection) });
        }
    };
}
diesel_async_adapter!(diesel_async_postgres, AsyncPgConnection);
diesel_async_adapter!(diesel_async_mysql, AsyncMysqlConnection);

type RunSql<T> = fn(&mut T, &str) -> std::result::Result<(), BoxError>;

struct AsyncAdapter<'a, T>(&'a mut T, RunSql<T>);

impl<T: Transaction> TestTransaction for AsyncAdapter<'_, T> {
    fn execute_sql(&mut self, sql: &str) -> std::result::Result<(), BoxError> {
        self.1(self.0, sql)
    }

    fn enqueue(&mut self, outbox: &Outbox, events: Vec<Event>) -> Result<Vec<Uuid>> {
        match <[Event; 1]>::try_from(events) {
            Ok([event]) => block_on(outbox.enqueue(self.0, event)).map(|id| vec![id]),
            Err(events) => block_on(outbox.enqueue_all(self.0, events)),
        }
    }

    fn claim(&mut self, inbox: &Inbox, id: &str) -> Result<Claim> {
        block_on(inbox.claim(self.0, id))
    }

    fn prune(&mut self, inbox: &Inbox, age: Duration) -> Result<u64> {
        block_on(inbox.prune(self.0, age))
    }
}

struct BlockingAdapter<'a, T>(&'a mut T, RunSql<T>);

impl<T: BlockingTransaction> TestTransaction for BlockingAdapter<'_, T> {
    fn execute_sql(&mut self, sql: &str) -> std::result::Result<(), BoxError> {
        self.1(self.0, sql)
    }

    fn enqueue(&mut self, outbox: &Outbox, events: Vec<Event>) -> Result<Vec<Uuid>> {
        match <[Event; 1]>::try_from(events) {
            Ok([event]) => outbox.enqueue_blocking(self.0, event).map(|id| vec![id]),
            Err(events) => outbox.enqueue_all_blocking(self.0, events),
        }
    }

    fn claim(&mut self, inbox: &Inbox, id: &str) -> Result<Claim> {
        inbox.claim_blocking(self.0, id)
    }

    fn prune(&mut self, inbox: &Inbox, age: Duration) -> Result<u64> {
        inbox.prune_blocking(self.0, age)
    }
}
