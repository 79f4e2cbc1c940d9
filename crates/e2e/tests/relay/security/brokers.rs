//! TLS and authentication with each broker.

use async_nats::ConnectOptions;
use base64::Engine as _;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use nkeys::KeyPair;
use outboxd_testkit::broker::Broker;
use outboxd_testkit::certificates::{KEY_PASSWORD, get_path};
use outboxd_testkit::generate_unique_name;
use outboxd_testkit::servers::{Kafka, Nats, RabbitMq, Redis, Webhook};
use serde_json::{Value, json};

use crate::harness::{App, audit_records};

#[test]
fn kafka_accepts_a_client_certificate_or_a_sasl_login() {
    let (kafka, ports) = Kafka::start_secure();
    check_mutual_tls(&kafka, &format!("kafka://localhost:{}", ports.tls));
    for mechanism in ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] {
        let app = App::from_broker(&kafka)
            .with_setting("broker_ca", &get_path("ca.pem"))
            .with_setting("kafka.sasl.mechanism", mechanism);
        check_password_login(app, &kafka, &format!("kafka://localhost:{}", ports.sasl));
    }
}

#[test]
fn rabbitmq_accepts_a_password_or_a_certificate_login() {
    let rabbitmq = RabbitMq::get_shared();
    let url = format!("amqps://localhost:{}", rabbitmq.tls_port);
    check_mutual_tls(rabbitmq, &url);
    rabbitmq.run_rabbitmqctl(&["add_user", "relay", "s3cret"]);
    let mut app = with_client_certificate(App::from_broker(rabbitmq))
        .with_setting("broker", &format!("{url}?auth_mechanism=external"));
    app.insert_events("k", [1]);
    app.assert_outage(&[], "a virtual host that the user may use");
    rabbitmq.run_rabbitmqctl(&["set_permissions", "relay", "", "amq.topic", ""]);
    app.run(&["run", "--drain", "--set", "rabbitmq.exchange=amq.direct"])
        .assert_held_keys(1)
        .assert_text("grant the permission to write");
    app.drain_with_reconfigure(&[]).assert_exit_code(0);
    assert_eq!(audit_records(&rabbitmq.read_records(&app.topic), [("k", 1)]), 0);
    check_password_login(with_client_certificate(App::from_broker(rabbitmq)), rabbitmq, &url);
}

#[test]
fn redis_accepts_a_least_privilege_user() {
    let redis = Redis::start("");
    let url = format!("rediss://localhost:{}", redis.tls_port);
    check_mutual_tls(&redis, &url);
    redis.execute("ACL SETUSER relay on >s3cret ~topic_* +xadd");
    check_password_login(with_client_certificate(App::from_broker(&redis)), &redis, &url);
    for permissions in ["+xadd", "+multi +exec"] {
        redis.execute(&format!("ACL SETUSER relay {permissions}"));
        let mut app =
            App::from_broker(&redis).with_setting("broker_user", "relay").with_setting("broker_password", "s3cret");
        app.insert_event_with_values("other", &[("aggregate_type", "forbidden")]);
        let committed = app.insert_interleaved_events(5, 100);
        app.run(&["run", "--drain"]).assert_held_keys(1).assert_text("may not write to the key \"forbidden\"");
        assert_eq!(audit_records(&redis.read_records(&app.topic), committed), 0);
    }
}

#[test]
fn webhook_accepts_a_client_certificate() {
    let webhook = Webhook::start();
    check_mutual_tls(&webhook, &format!("https://localhost:{}/events", webhook.tls_port));
}

#[test]
fn nats_accepts_a_client_certificate() {
    let [certificate, key, ca] = ["server.pem", "server.key", "ca.pem"].map(get_path);
    let connect_options = ConnectOptions::new().add_root_certificates(ca.clone().into());
    let connect_options =
        connect_options.add_client_certificate(get_path("client.pem").into(), get_path("client.key").into());
    let config = format!("tls {{ cert_file: {certificate:?}, key_file: {key:?}, ca_file: {ca:?}, verify: true }}");
    let nats = Nats::start_with_connect_options(&config, connect_options);
    check_mutual_tls(&nats, &format!("tls://localhost:{}", nats.port));
    with_client_certificate(App::from_broker(Nats::get_shared())).assert_outage(&[], "waiting_for_broker");
}

#[test]
fn nats_accepts_a_password_token_or_nkey_and_holds_forbidden_subjects() {
    let nkey = KeyPair::new_user();
    let restricted_user =
        r#"{ user: relay, password: s3cret, permissions: { publish: "shop.>", subscribe: "mine.>" } }"#;
    let users = format!("authorization {{ users: [{{ nkey: {} }}, {restricted_user}] }}", nkey.public_key());
    let nats = Nats::start_with_connect_options(&users, ConnectOptions::with_nkey(nkey.seed().unwrap()));
    check_secret_setting(
        App::from_broker(&nats),
        &nats,
        "nats.nkey",
        &nkey.seed().unwrap(),
        &KeyPair::new_user().seed().unwrap(),
    );

    let mut app = App::from_broker(&nats).with_setting("broker", &nats.get_url().replace("//", "//relay:s3cret@"));
    nats.declare_topic("shop.a");
    for topic in ["shop.a", "shop.b", "other", "\u{e0067}\\U\""] {
        app.insert_event_with_values(topic, &[("aggregate_type", topic)]);
    }
    app.assert_outage(&[], "nats.inbox_prefix");
    app.assert_outage(&["--set", "broker_password=wrong-s3cret"], "check the user and password");
    app.run(&["run", "--drain", "--set", "nats.inbox_prefix=mine"]).assert_held_keys(3);
    app.assert_held("shop.b", "no stream takes");
    app.assert_held("other", "may not publish to other");
    assert_eq!(nats.count_messages("shop.a"), 1);

    let nats = Nats::start_with_connect_options(
        "authorization { token: s3cret }",
        ConnectOptions::with_token("s3cret".into()),
    );
    check_secret_setting(App::from_broker(&nats), &nats, "nats.token", "s3cret", "wrong-s3cret");
}

#[test]
fn nats_accepts_a_credentials_file() {
    let operator = KeyPair::new_operator();
    let system = KeyPair::new_account();
    let account = KeyPair::new_account();
    let limits = json!({ "subs": -1, "data": -1, "payload": -1, "conn": -1, "wildcards": true, "disk_storage": -1 });
    let config = format!(
        "operator: {}\nsystem_account: {}\nresolver: MEMORY\nresolver_preload {{ {}: {}, {}: {} }}",
        sign_jwt(&operator, &operator, json!({ "type": "operator" })),
        system.public_key(),
        system.public_key(),
        sign_jwt(&operator, &system, json!({ "type": "account" })),
        account.public_key(),
        sign_jwt(&operator, &account, json!({ "type": "account", "limits": limits })),
    );
    let create_credentials = |account: &KeyPair| {
        let user = KeyPair::new_user();
        let token = sign_jwt(account, &user, json!({ "type": "user", "subs": -1, "data": -1, "payload": -1 }));
        let format_block = |name, text| format!("-----BEGIN {name}-----\r\n{text}\r\n------END {name}------\r\n\r\n");
        format_block("NATS USER JWT", token) + &format_block("USER NKEY SEED", user.seed().unwrap())
    };
    let nats = Nats::start_with_connect_options(
        &config,
        ConnectOptions::with_credentials(&create_credentials(&account)).unwrap(),
    );
    check_secret_setting(
        App::from_broker(&nats),
        &nats,
        "nats.credentials",
        &create_credentials(&account),
        &create_credentials(&KeyPair::new_account()),
    );
}

/// Checks mutual TLS with valid and invalid settings. `url` has the host `localhost`, and a port that requires a
/// client certificate.
fn check_mutual_tls(broker: &dyn Broker, url: &str) {
    let mismatched_host_url = url.replace("localhost", "127.0.0.1");
    let other_ca = get_path("other-ca.pem");
    let untrusted_identity = get_path("untrusted.both");
    let cases: [(&[&str], &str); 3] = [
        (&["--broker", &mismatched_host_url], "connect by a name that"),
        (&["--broker-ca", &other_ca], "with broker_ca"),
        (&["--broker-cert", &untrusted_identity, "--broker-key", &untrusted_identity], "broker_cert"),
    ];
    std::thread::scope(|scope| {
        for (arguments, expected_hint) in cases {
            scope.spawn(move || {
                let mut app = with_client_certificate(App::from_broker(broker)).with_setting("broker", url);
                app.insert_events("k", 1..=3);
                app.assert_outage(arguments, expected_hint);
                assert_eq!(broker.count_messages(&app.topic), 0);
                app.drain();
                assert_eq!(audit_records(&broker.read_records(&app.topic), [("k", 3)]), 0);
            });
        }
    });
    let app = with_client_certificate(App::from_broker(broker))
        .with_setting("broker", url)
        .with_setting("broker_key", &get_path("client.locked"));
    app.run(&["doctor"]).assert_invalid_setting("broker_cert").assert_text("another password");
    app.run(&["doctor", "--broker-key", &get_path("untrusted.key")])
        .assert_invalid_setting("broker_cert")
        .assert_text("is not the key of");
    if !url.starts_with("tls") {
        app.run_successfully(&["doctor", "--set", &format!("broker_key_password={KEY_PASSWORD}")]);
    }
}

fn with_client_certificate(app: App) -> App {
    app.with_setting("broker_ca", &get_path("ca.pem"))
        .with_setting("broker_cert", &get_path("client.pem"))
        .with_setting("broker_key", &get_path("client.key"))
}

fn check_password_login(app: App, broker: &dyn Broker, url: &str) {
    check_secret_setting(
        app.with_setting("broker", url).with_setting("broker_user", "relay"),
        broker,
        "broker_password",
        "s3cret",
        "wrong-s3cret",
    );
}

/// Checks that `setting` fails with `invalid_secret` from a variable, and works with `valid_secret` from a file.
fn check_secret_setting(app: App, broker: &dyn Broker, setting: &str, valid_secret: &str, invalid_secret: &str) {
    let mut app = app.with_setting(setting, invalid_secret);
    let file_name = generate_unique_name("secret");
    app.insert_events("k", 1..=3);
    app.assert_outage(&[], "user and password");
    std::fs::write(app.get_path(&file_name), format!("{valid_secret}\n")).unwrap();
    app.run_successfully(&["run", "--drain", "--set", &format!("{setting}_file={file_name}")]);
    assert_eq!(audit_records(&broker.read_records(&app.topic), [("k", 3)]), 0);
}

fn sign_jwt(issuer: &KeyPair, subject: &KeyPair, mut claims: Value) -> String {
    claims["version"] = 2.into();
    let body = json!({ "iss": issuer.public_key(), "sub": subject.public_key(), "iat": 1, "nats": claims });
    let signing_input = [json!({ "typ": "JWT", "alg": "ed25519-nkey" }), body]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    format!("{signing_input}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signing_input.as_bytes()).unwrap()))
}
