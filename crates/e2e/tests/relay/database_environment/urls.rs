//! Parameters and JDBC prefixes that decide which database and schema a URL names.

use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::host::find_free_port;

use crate::harness::App;

#[test]
fn postgres_parameters_choose_the_server_database_and_schema() {
    let mut app = App::new_unconfigured(Database::new(Engine::Postgres));
    let Database { port, name, .. } = app.database.clone();
    app.sql.execute("CREATE SCHEMA \"Prisma\"; CREATE SCHEMA listed");
    let overridden_url = format!("postgres://postgres@localhost:{}/other", find_free_port());
    let base_url = format!("{overridden_url}?host=127.0.0.1&port={port}&dbname={name}");
    for parameter in ["", "&schema=Prisma", "&search_path=$user,Listed,public"] {
        let url = format!("{base_url}{parameter}");
        if parameter.contains("search_path") {
            // Like the application, outboxd finds an outbox in a later schema of the search path.
            app.run_successfully(&["status", "--database", &url]).assert_text("public.outbox");
            app.sql.execute("DROP TABLE public.outbox CASCADE");
        }
        app.run_successfully(&["init", "--database", &url]);
    }
    let schemas = app.sql.query_column("SELECT schemaname FROM pg_tables WHERE tablename = 'outbox' ORDER BY 1");
    assert_eq!(schemas, ["Prisma", "listed"]);
    app.run(&["init", "--database", &format!("{base_url}&service=shop")])
        .assert_invalid_setting("database")
        .assert_text("service");
}

#[test]
fn jdbc_wrappers_and_failover_modes_are_accepted() {
    let cases = [
        (Engine::Postgres, "postgres", &["jdbc:aws-wrapper:postgresql"][..]),
        (Engine::MariaDb, "root", &["jdbc:mysql:aurora", "jdbc:mysql:replication", "jdbc:mariadb:sequential"]),
    ];
    for (engine, user, prefixes) in cases {
        let app = App::new_unconfigured(Database::new(engine)).initialize();
        let Database { port, name, .. } = &app.database;
        for prefix in prefixes {
            let url = format!("{prefix}://127.0.0.1:{},127.0.0.1:{port}/{name}?user={user}", find_free_port());
            assert_eq!(app.run_successfully(&["status", "--json", "--database", &url]).parse_json()["pending"], 0);
        }
    }
}
