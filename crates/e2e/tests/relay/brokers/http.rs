//! Webhooks whose receivers send invalid, slow or unbounded responses.

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use outboxd_testkit::broker::Broker;
use outboxd_testkit::servers::{Reply, Webhook};
use outboxd_testkit::wait_until;
use serde_json::json;

use super::cloud_events::consume_with_python;
use crate::harness::{App, audit_records};

#[test]
fn standard_webhooks_library_accepts_only_the_configured_secrets() {
    let webhook = Webhook::start();
    let secrets = ["whsec_b2xkLXMzY3JldC1vbGQtczNjcmV0LW9sZA==", "whsec_bmV3LXMzY3JldC1uZXctczNjcmV0LW5l"];
    let mut app = App::from_broker(&webhook)
        .with_setting("http.secret_file", "secret")
        .with_setting("http.headers.x_api_key", "key");
    std::fs::write(app.get_path("secret"), secrets.join("\r\n") + "\r\n").unwrap();
    app.insert_event_with_values(
        "k",
        &[("payload", r#"{"to": "주문"}"#), ("headers", r#"{"webhook-id": "forged", "X-Api-Key": "forged"}"#)],
    );
    app.drain();
    let [record] = webhook.read_records(&app.topic).try_into().unwrap();
    assert_eq!([&record.properties["webhook-id"], &record.headers["x-api-key"]], [&record.headers["id"], "key"]);
    let results =
        [secrets[0], secrets[1], "whsec_b3RoZXI="].map(|secret| consume_with_python(&["verify", secret], &record));
    assert_eq!(results, [json!({ "to": "주문" }), json!({ "to": "주문" }), json!("No matching signature found")]);
}

#[test]
fn keys_are_posted_concurrently_with_one_request_per_key() {
    let webhook = Webhook::start();
    let in_flight_keys = Mutex::new(HashSet::new());
    let max_in_flight = Arc::new(AtomicUsize::new(0));
    let mut app = App::from_broker(&webhook).with_setting("http.concurrency", "20");
    let handler_max_in_flight = max_in_flight.clone();
    webhook.set_handler(move |request| {
        let key = request.get_header("aggregate_id").unwrap().to_owned();
        let is_only_request_of_key = in_flight_keys.lock().unwrap().insert(key.clone());
        handler_max_in_flight.fetch_max(in_flight_keys.lock().unwrap().len(), SeqCst);
        wait_until("20 requests are in flight", || handler_max_in_flight.load(SeqCst) >= 20);
        in_flight_keys.lock().unwrap().remove(&key);
        if is_only_request_of_key { Reply::Normal } else { Reply::StatusAndHeaders("400 Out of order") }
    });
    let committed = app.insert_interleaved_events(30, 20);
    assert!(!app.drain().has_code("event_held"));
    assert_eq!((audit_records(&webhook.read_records(&app.topic), committed), max_in_flight.load(SeqCst)), (0, 20));
}

#[test]
fn redirects_server_errors_and_malformed_responses_are_outages() {
    type ReplyFactory = fn() -> Reply;
    let cases: [(ReplyFactory, &str); 9] = [
        (|| Reply::StatusAndHeaders("302 Found\r\nlocation: /elsewhere"), "redirects are not followed"),
        (|| Reply::StatusAndHeaders("307 Moved\r\nlocation: /elsewhere"), "redirects are not followed"),
        (|| Reply::StatusAndHeaders("401 Unauthorized"), "check http.secret"),
        (|| Reply::StatusAndHeaders("408 Timeout"), "408 Request Timeout"),
        (|| Reply::StatusAndHeaders("500 Oops"), "500 Internal Server Error"),
        (|| Reply::Raw(|_| Ok(())), "connection closed"),
        (|| Reply::Raw(|socket| socket.write_all(b"200 OK\r\n\r\n")), "invalid HTTP"),
        (
            || Reply::Raw(|socket| write_repeatedly(socket, "HTTP/1.1 200 OK\r\n", "a: b\r\n", Duration::ZERO)),
            "too large",
        ),
        (
            || {
                Reply::Raw(|socket| {
                    write_repeatedly(socket, "", "HTTP/1.1 102 Processing\r\n\r\n", SLOW_WRITE_INTERVAL)
                })
            },
            "no answer within 1 s",
        ),
    ];
    std::thread::scope(|scope| {
        for (create_reply, expected_error) in cases {
            scope.spawn(move || {
                let webhook = Webhook::start();
                // On a loaded machine, a short timeout could precede the expected error.
                let timeout = if expected_error.contains("within 1 s") { "1s" } else { "1m" };
                let mut app = App::from_broker(&webhook).with_setting("http.timeout", timeout);
                webhook.set_handler(move |request| {
                    if request.request_line.contains("elsewhere") { Reply::Normal } else { create_reply() }
                });
                app.insert_events("k", [1]);
                app.assert_outage(&[], expected_error);
                assert_eq!((app.get_status()["pending"].as_u64(), webhook.count_messages(&app.topic)), (Some(1), 0));
            });
        }
    });
}

#[test]
fn success_with_an_unbounded_body_uses_bounded_time_and_memory() {
    let webhook = Webhook::start();
    let mut app = App::from_broker(&webhook).with_setting("http.timeout", "10m");
    webhook.set_handler(|request| match request.get_header("aggregate_id") {
        Some("slow") => {
            Reply::Raw(|socket| write_repeatedly(socket, "HTTP/1.1 200 OK\r\n\r\n", "x", SLOW_WRITE_INTERVAL))
        }
        _ => Reply::Raw(|socket| {
            write_repeatedly(socket, "HTTP/1.1 200 OK\r\n\r\n", &"x".repeat(1 << 16), Duration::ZERO)
        }),
    });
    app.insert_events("slow", 1..=2);
    app.insert_interleaved_events(20, 5);
    let relay = app.spawn_leader();
    app.wait_for_status(0, 0);
    assert!(relay.read_peak_memory_megabytes() < 150, "{} MB", relay.read_peak_memory_megabytes());
}

#[test]
fn retry_after_in_seconds_or_as_a_date_pauses_every_key() {
    let response_heads = [
        "429 Slow down\r\nretry-after: 2",
        "503 Busy\r\ndate: Tue, 01 Dec 2026 09:00:00 GMT\r\nretry-after: Tue, 01 Dec 2026 09:00:02 GMT",
    ];
    for response_head in response_heads {
        let webhook = Webhook::start();
        let request_times = Arc::new(Mutex::new(Vec::new()));
        let mut app = App::from_broker(&webhook).with_setting("http.concurrency", "1");
        let handler_request_times = request_times.clone();
        webhook.set_handler(move |_| {
            handler_request_times.lock().unwrap().push(Instant::now());
            if handler_request_times.lock().unwrap().len() == 3 {
                Reply::StatusAndHeaders(response_head)
            } else {
                Reply::Normal
            }
        });
        let committed = app.insert_interleaved_events(10, 2);
        app.drain();
        let request_times = request_times.lock().unwrap();
        assert!(request_times[3] - request_times[2] >= Duration::from_secs(2), "{response_head}");
        assert_eq!(audit_records(&webhook.read_records(&app.topic), committed), 0);
    }
}

#[test]
fn rejected_key_is_held_and_failing_key_is_retried_while_others_are_published() {
    let webhook = Webhook::start();
    let is_repaired = Arc::new(AtomicBool::new(false));
    let mut app = App::from_broker(&webhook);
    let handler_is_repaired = is_repaired.clone();
    webhook.set_handler(move |request| {
        match request.get_header("aggregate_id").filter(|_| !handler_is_repaired.load(SeqCst)) {
            Some("large") => {
                Reply::Raw(|socket| socket.write_all(b"HTTP/1.1 413 No\r\nconnection: close\r\n\r\nat most\x1b 1 kB"))
            }
            Some("failing") => Reply::StatusAndHeaders("500 Oops"),
            _ => Reply::Normal,
        }
    });
    for key in ["large", "failing"] {
        app.insert_events(key, 1..=3);
    }
    app.sql.execute(&app.build_insert_sql("unroutable", 1..=2).replace(&app.topic, "missing"));
    let mut committed = app.insert_interleaved_events(1000, 2);
    let relay = app.spawn_leader();
    webhook.wait_for_message_count(&app.topic, 2000);
    app.wait_for_status(3, 5);
    app.assert_held("large", r#"413 Payload Too Large: "at most\u{1b} 1 kB""#);
    app.assert_held("unroutable", "404");
    relay.wait_for_log("500 Internal Server Error");
    is_repaired.store(true, SeqCst);
    webhook.declare_topic("missing");
    app.wait_for_status(0, 0);
    committed.extend([("large".into(), 3), ("failing".into(), 3)]);
    assert_eq!(audit_records(&webhook.read_records(&app.topic), committed), 0);
    assert_eq!(audit_records(&webhook.read_records("missing"), [("unroutable", 2)]), 0);
}

#[test]
fn row_cannot_change_the_host_or_the_path_around_its_topic() {
    let webhook = Webhook::start();
    let special_topic = "@localhost:1/../a?b=c#d%2f\\주";
    let url = format!("http://app:s3cret@127.0.0.1:{}/hooks/{{topic}}/in?key=s3cret=", webhook.port);
    let mut app = App::from_broker(&webhook).with_setting("broker", &url).with_setting("topic", "{type}");
    webhook.declare_topic(special_topic);
    app.insert_event_with_values("special", &[("type", special_topic)]);
    app.insert_event_with_values("dots", &[("type", "..")]);
    let header_names = ["Host", "content-length", "Transfer-Encoding", "Authorization", "X-Forwarded-Host"];
    for name in header_names {
        app.insert_event_with_values(name, &[("headers", &json!({ name: "1" }).to_string())]);
    }
    assert!(!app.run(&["run", "--drain"]).assert_held_keys(6).stderr.contains("s3cret"));
    app.assert_held("dots", "cannot be part of a URL");
    for name in header_names {
        app.assert_held(name, "would change where the request goes");
    }
    let [request] = webhook.list_accepted_requests(special_topic).try_into().unwrap();
    assert_eq!(
        request.request_line,
        "POST /hooks/%40localhost%3A1%2F..%2Fa%3Fb%3Dc%23d%252f%5C%EC%A3%BC/in?key=s3cret= HTTP/1.1"
    );
    assert_eq!(request.get_header("authorization"), Some("Basic YXBwOnMzY3JldA=="));
    for code in ["event_held", "unsigned_requests"] {
        app.assert_finding(&[], 1, code);
    }
}

#[test]
fn response_that_echoes_the_url_leaks_no_secret() {
    let webhook = Webhook::start();
    let mut app =
        App::from_broker(&webhook).with_setting("broker", &format!("{}/s3cret-a?token=s3cret-b", webhook.get_url()));
    webhook.set_handler(|_| {
        Reply::Raw(|socket| {
            socket.write_all(b"HTTP/1.1 404 No\r\nconnection: close\r\n\r\nCannot POST /s3cret-a?token=s3cret-b")
        })
    });
    app.insert_events("k", [1]);
    assert!(!app.run(&["run", "--drain"]).assert_held_keys(1).assert_text("Cannot POST").stderr.contains("s3cret"));
}

#[test]
fn key_with_many_consecutive_failures_starves_no_other_key() {
    let webhook = Webhook::start();
    let failure_count = Arc::new(AtomicUsize::new(0));
    let mut app = App::from_broker(&webhook).with_setting("http.concurrency", "1");
    let handler_failure_count = failure_count.clone();
    webhook.set_handler(move |request| {
        let is_failing_key = request.get_header("aggregate_id") == Some("failing");
        handler_failure_count.fetch_add(is_failing_key.into(), SeqCst);
        if is_failing_key { Reply::StatusAndHeaders("500 Oops") } else { Reply::Normal }
    });
    app.insert_events("failing", [1]);
    let _relay = app.spawn_leader();
    wait_until("the failures resemble an outage", || failure_count.load(SeqCst) >= 9);
    app.insert_events("good", 1..=3);
    webhook.wait_for_message_count(&app.topic, 3);
}

/// The delay between two writes of a slow response.
const SLOW_WRITE_INTERVAL: Duration = Duration::from_millis(100);

/// Writes `prefix`, and then writes `chunk` every `interval` until the relay closes the connection.
fn write_repeatedly(
    socket: &mut dyn std::io::Write,
    prefix: &str,
    chunk: &str,
    interval: Duration,
) -> std::io::Result<()> {
    socket.write_all(prefix.as_bytes())?;
    loop {
        socket.write_all(chunk.as_bytes())?;
        std::thread::sleep(interval);
    }
}
