//! TLS and authentication with each database.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::certificates::{KEY_PASSWORD, get_path};
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::host::TempDir;
use outboxd_testkit::servers::{MySql, Postgres, Redis};

use crate::harness::{App, CommandOutput, audit_records};

const HBA_RULES: &str = "hostssl all relay 127.0.0.1/32 scram-sha-256 clientcert=verify-full\n\
                         hostssl all secure 127.0.0.1/32 scram-sha-256\n\
                         hostnossl all plain 127.0.0.1/32 scram-sha-256\n\
                         local all plain scram-sha-256";

#[test]
fn each_sslmode_connects_exactly_when_psql_does() {
    let server = Postgres::start_secure("server", HBA_RULES, &[]);
    let home = TempDir::new();
    let app = create_app_with_roles(&server);
    let app_without_tls = App::new(Engine::Postgres);
    let root_parameters = [
        String::new(),
        format!("&sslrootcert={}", get_path("ca.pem")),
        format!("&sslrootcert={}", get_path("other-ca.pem")),
    ];
    let targets = [
        ("secure", "localhost", &app),
        ("secure", "127.0.0.1", &app),
        ("plain", "localhost", &app),
        ("postgres", "localhost", &app_without_tls),
    ];
    let mut success_count = 0;
    for (user, host, app @ App { database: Database { port, name, .. }, .. }) in targets {
        for mode in ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"] {
            for root_parameter in &root_parameters {
                let url = format!("postgres://{user}:s3cret@{host}:{port}/{name}?sslmode={mode}{root_parameter}");
                let mut psql = Postgres::build_client_command("psql", &app.database);
                let expected =
                    psql.args(["--dbname", &url, "-c", "SELECT 1"]).env("HOME", home.path()).output().unwrap();
                let actual = CommandOutput::from_command(
                    app.build_command(&["status", "--database", &url]).env("HOME", home.path()),
                );
                assert_eq!(actual.exit_code == 0, expected.status.success(), "{url}: {}", actual.stderr);
                success_count += usize::from(actual.exit_code == 0);
            }
        }
    }
    assert!((30..45).contains(&success_count), "{success_count}");
}

#[test]
fn postgres_polling_and_cdc_work_over_tls_or_a_socket_with_scram() {
    let server = Postgres::start_secure("server", HBA_RULES, &[]);
    let mut app = create_app_with_roles(&server);
    let Database { port, name, .. } = app.database.clone();
    let [ca, certificate] = ["ca.pem", "client.pem"].map(get_path);
    let url = format!("postgres://relay:s3cret@localhost:{port}/{name}?sslmode=verify-full&sslrootcert={ca}");
    let build_url_with_key =
        |key| format!("{url}&channel_binding=require&sslcert={certificate}&sslkey={}", get_path(key));
    let valid_url = build_url_with_key("client.key");
    assert_connection_errors(&app, &valid_url, &url, "sslcert and sslkey", "sslrootcert in the URL");
    let socket_directory = server.server.directory().display().to_string();
    let urls = [
        valid_url,
        build_url_with_key("client.pk8")
            .replace("postgres:", "jdbc:postgresql:")
            .replace("sslmode=verify-full", "ssl=true"),
        format!("{}&sslpassword={KEY_PASSWORD}", build_url_with_key("client.locked")),
        format!("postgres://plain:s3cret@localhost:{port}/{name}"),
        format!("postgres://secure:s3cret@localhost:{port}/{name}?sslmode=allow"),
        format!("postgres://plain:s3cret@/{name}?host={socket_directory}&port={port}&sslmode=verify-full"),
        format!("postgres://plain:s3cret@{}:{port}/{name}", socket_directory.replace('/', "%2F")),
    ];
    publish_through_urls(&mut app, &urls);
    app.run(&["status", "--database", &format!("{}?channel_binding=require", urls[3])]).assert_exit_code(1);
}

#[test]
fn legacy_certificate_is_accepted_as_by_libpq() {
    let server = Postgres::start_secure("legacy", HBA_RULES, &[]);
    let app = create_app_with_roles(&server);
    let url = app.database.get_url().replace("postgres@127.0.0.1", "secure:s3cret@localhost");
    app.run_successfully(&[
        "status",
        "--database",
        &format!("{url}?sslmode=verify-full&sslrootcert={}", get_path("ca.pem")),
    ]);
    app.run(&["status", "--database", &format!("{url}?sslrootcert=system")])
        .assert_error(1, "tls_failed")
        .assert_text("sslrootcert in the URL");
}

#[test]
fn mysql_and_mariadb_polling_and_cdc_work_over_tls() {
    let [ca, certificate, key] = [("ca", "ca.pem"), ("cert", "server.pem"), ("key", "server.key")]
        .map(|(option, name)| format!("--ssl-{option}={}", get_path(name)));
    let servers = [
        MySql::start(&[&ca, &certificate, &key]),
        MySql::start_mariadb(&[&ca, &certificate, &key, "--log-bin", "--binlog-format=ROW"]),
    ];
    for server in &servers {
        let mut app = App::from_database_and_broker(server.create_database(), Redis::get_shared());
        for (user, requirement) in [("relay", "X509"), ("secure", "SSL")] {
            app.sql.execute(&format!(
                "CREATE USER {user}@localhost IDENTIFIED BY 's3cret' REQUIRE {requirement}; \
                 GRANT ALL ON *.* TO {user}@localhost"
            ));
        }
        let base_url = app.database.get_url().replace("root@127.0.0.1", "secure:s3cret@localhost");
        let ca = get_path("ca.pem");
        let other_ca = get_path("other-ca.pem");
        let url = format!("{}?ssl-mode=VERIFY_IDENTITY&ssl-ca={ca}", base_url.replace("secure", "relay"));
        let valid_url = format!("{url}&ssl-cert={}&ssl-key={}", get_path("client.pem"), get_path("client.key"));
        assert_connection_errors(&app, &valid_url, &url, "ssl-cert and ssl-key", "ssl-ca in the URL");
        let mismatched_host_url = base_url.replace("localhost", "127.0.0.1");
        let rejected_cases = [
            ("ssl-mode=DISABLED".into(), 1, "authentication_failed", "requires TLS"),
            ("useSSL=false".into(), 1, "authentication_failed", "requires TLS"),
            (format!("ssl-ca={other_ca}"), 1, "tls_failed", "ssl-ca in the URL"),
            ("sslMode=VERIFY_CA".into(), 2, "invalid_config", "ssl-ca=FILE"),
            ("sslMode=VERIFY_IDENTITY".into(), 1, "tls_failed", "ssl-ca in the URL"),
            ("sslMode=VERIFY_IDENTITY&trustCertificateKeyStoreUrl=file:a.jks".into(), 2, "invalid_config", "PEM form"),
        ];
        for (parameters, exit_code, error_code, expected_hint) in rejected_cases {
            app.run(&["status", "--database", &format!("{base_url}?{parameters}")])
                .assert_error(exit_code, error_code)
                .assert_text(expected_hint);
        }
        let accepted_parameters =
            [format!("sslMode=REQUIRED&ssl-ca={other_ca}"), format!("ssl-mode=verify_ca&ssl-ca={ca}")];
        let [required_url, verified_url] =
            accepted_parameters.map(|parameters| format!("{mismatched_host_url}?{parameters}"));
        publish_through_urls(&mut app, &[valid_url, base_url, required_url, verified_url]);
    }
    let app_without_tls = App::new(Engine::MariaDb);
    for parameter in ["ssl-mode=REQUIRED", "useSSL=yes", "requireSSL=True", "ssl=on", "tls=true", "sslaccept=strict"] {
        let url = format!("{}?{parameter}", app_without_tls.database.get_url());
        app_without_tls.run(&["status", "--database", &url]).assert_error(1, "tls_not_offered");
    }
}

#[test]
fn postgres_tls_parameters_never_fall_back_to_plaintext() {
    let app = App::new(Engine::Postgres);
    let cases = [
        ("ssl=require", 2),
        ("ssl=on&sslrootcert=system", 1),
        ("requiressl=1", 1),
        ("require_auth=gss", 2),
        ("sslmod=verify-full", 2),
        ("ssl=false", 0),
    ];
    for (parameter, exit_code) in cases {
        app.run(&["status", "--database", &format!("{}?{parameter}", app.database.get_url())])
            .assert_exit_code(exit_code);
    }
}

fn create_app_with_roles(server: &Postgres) -> App {
    let mut app = App::from_database_and_broker(server.create_database(), Redis::get_shared());
    for role in ["relay", "secure", "plain"] {
        app.sql.execute(&format!("CREATE ROLE {role} LOGIN SUPERUSER PASSWORD 's3cret'"));
    }
    app
}

/// Checks the hints for a wrong host name, CA and password in `valid_url`, and for a missing client certificate.
fn assert_connection_errors(
    app: &App,
    valid_url: &str,
    url_without_certificate: &str,
    certificate_hint: &str,
    ca_hint: &str,
) {
    app.assert_outage(&["--database", &valid_url.replace("localhost", "127.0.0.1")], "connect by a name that");
    app.assert_outage(&["--database", &valid_url.replace("/ca.pem", "/other-ca.pem")], ca_hint);
    app.assert_outage(&["--database", &valid_url.replace(":s3cret", ":wrong-s3cret")], "authentication_failed");
    app.assert_outage(&["--database", url_without_certificate], certificate_hint);
}

/// Through each of `urls`, publishes one event by polling and one that is only in the log.
fn publish_through_urls(app: &mut App, urls: &[String]) {
    for (url, number) in urls.iter().zip((1..).step_by(2)) {
        app.insert_events("k", [number]);
        app.run_successfully(&["run", "--drain", "--database", url]);
        app.run_successfully(&["run", "--drain", "--database", url, "--capture", "cdc"]);
        app.insert_and_delete("k", [number + 1]);
        app.run_successfully(&["run", "--drain", "--database", url, "--capture", "cdc"]);
    }
    audit_records(&Redis::get_shared().read_records(&app.topic), [("k", urls.len() * 2)]);
}
