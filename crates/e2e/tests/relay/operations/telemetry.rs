//! Metrics, health probes, JSON logs and traces.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::Engine;
use outboxd_testkit::host::{capture_stdout, find_free_port, get_installed_path};
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::{Postgres, Reply, Webhook};
use prost::Message;
use serde_json::{Value, json};

use super::OLD_TIMESTAMP;
use crate::harness::{App, TAKE_LEASE_SQL};

#[test]
fn metrics_have_expected_values_and_cover_alert_rules_and_dashboard() {
    let mut app = App::with_cdc(Postgres::get_shared_logical().create_database()).with_setting("name", "say \"a\\b\"");
    let relay = app.spawn_http_process(&["run", "--max-attempts", "1"]);
    app.insert_interleaved_events(10, 10);
    app.insert_malformed_event("held", 1);
    app.insert_events("held", [2]);
    let expected = [
        ("published_events_total", 100),
        ("publish_latency_seconds_count", 100),
        ("held_events", 2),
        ("held_keys", 1),
        ("stuck_keys", 1),
        ("pending_events", 0),
        ("leader", 1),
        ("has_leader", 1),
        ("leases_total", 1),
        ("blocked", 0),
        ("database_up", 1),
    ];
    for (name, value) in expected {
        relay.wait_for_metric(name, value.into());
    }
    assert!(relay.read_metric("refusals_total") >= Some(1.0) && relay.read_metric("lag_seconds").is_some());

    let metrics_text = relay.get("metrics").body;
    let monitoring_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../monitoring");
    assert!(metrics_text.contains(r#"outboxd_leader{outbox="say \"a\\b\""} 1"#), "{metrics_text}");
    std::fs::write(app.get_path("metrics.txt"), &metrics_text).unwrap();
    let build_promtool_command = || Command::new(get_installed_path("prometheus/bin/promtool"));
    // promtool lints the Prometheus text format, in which a counter's HELP line also has the `_total` suffix.
    let lint_output = build_promtool_command()
        .args(["check", "metrics"])
        .stdin(std::fs::File::open(app.get_path("metrics.txt")).unwrap())
        .output()
        .unwrap();
    let lint_messages = String::from_utf8(lint_output.stderr).unwrap();
    assert!(lint_messages.lines().all(|line| line.ends_with("_total no help text")), "{lint_messages}");
    capture_stdout(build_promtool_command().args(["check", "rules"]).arg(monitoring_directory.join("alerts.yml")));
    capture_stdout(build_promtool_command().args(["test", "rules"]).arg(monitoring_directory.join("alerts.test.yml")));
    let extract_metric_names = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words.filter(|word| word.starts_with("outboxd_")).map(String::from).collect()
    };
    let exported_names = extract_metric_names(&metrics_text);
    for file in ["alerts.yml", "dashboard.json"] {
        let used_names = extract_metric_names(&std::fs::read_to_string(monitoring_directory.join(file)).unwrap());
        assert!(
            used_names.len() > 8 && used_names.is_subset(&exported_names),
            "{file}: {:?}",
            used_names.difference(&exported_names)
        );
    }
}

#[test]
fn latency_alert_fires_on_exported_histogram() {
    let broker = Webhook::start();
    let mut app = App::from_broker(&broker).with_setting("name", "orders");
    let relay = app.spawn_http_process(&["run"]);
    app.insert_events("recent", 1..=9);
    app.insert_event_with_values("late", &[("occurred_at", OLD_TIMESTAMP)]);
    relay.wait_for_metric("publish_latency_seconds_count", 10.0);
    let metrics_text = relay.get("metrics").body;
    assert!(metrics_text.lines().any(|line| line.contains(r#"le="+Inf""#) && line.ends_with(" 10")), "{metrics_text}");

    // Each bucket grows by its exported count every minute.
    let mut input_series = Vec::new();
    for line in metrics_text.lines().filter(|line| line.starts_with("outboxd_publish_latency_seconds_bucket")) {
        let (series, count) = line.rsplit_once(' ').unwrap();
        input_series.push(json!({ "series": series, "values": format!("0+{count}x30") }));
    }
    let firing = r#"count(ALERTS{alertname="OutboxdLatencyHigh", alertstate="firing", outbox="orders"})"#;
    let rule_test = json!({
        "rule_files": [Path::new(env!("CARGO_MANIFEST_DIR")).join("../../monitoring/alerts.yml")],
        "tests": [{
            "interval": "1m",
            "input_series": input_series,
            "promql_expr_test": [
                { "expr": firing, "eval_time": "15m", "exp_samples": [] },
                { "expr": firing, "eval_time": "16m", "exp_samples": [{ "labels": "{}", "value": 1 }] },
            ],
        }],
    });
    let rule_test_path = app.get_path("latency.test.yml");
    std::fs::write(&rule_test_path, rule_test.to_string()).unwrap();
    capture_stdout(
        Command::new(get_installed_path("prometheus/bin/promtool")).args(["test", "rules"]).arg(rule_test_path),
    );
}

#[test]
fn standby_reports_warnings_stored_by_leader() {
    let broker = Webhook::start();
    let mut app = App::from_broker(&broker);
    app.drain();
    app.sql.execute(&format!(
        r#"{TAKE_LEASE_SQL}, leader = 'other', bulletin = '{{"warnings": ["the order is not exact. Add a column"]}}'"#
    ));
    app.run_successfully(&["status"]).assert_text("warning  the order is not exact. Add a column");
    app.spawn_http_process(&["run"]).wait_for_metric("warnings", 1.0);
}

#[test]
fn probes_fail_during_broker_outage_and_standby_is_ready() {
    let mut broker = Webhook::start();
    let mut app = App::from_broker(&broker);
    let leader = app.spawn_http_process(&["run", "--set", "tuning.unhealthy_after=3s"]);
    leader.wait_for_response("readyz", 200, "ok");
    let standby = app.spawn_http_process(&["run"]);
    standby.wait_for_response("readyz", 200, "ok");
    broker.crash();
    app.insert_events("k", [1]);
    leader.wait_for_response("readyz", 503, "waiting for the broker");
    leader.wait_for_response("healthz", 503, "waiting for the broker");
    assert!(leader.read_metric("retries_total") > Some(0.0));
    assert_eq!(
        (standby.get("healthz").status, standby.read_metric("pending_events"), standby.read_metric("leader")),
        (200, Some(1.0), Some(0.0))
    );
    app.assert_finding(&[], 1, "relay_blocked");
    broker.restart();
    leader.wait_for_response("readyz", 200, "ok");
    assert_eq!(leader.get("healthz").status, 200);
}

#[test]
fn relay_with_blocked_read_is_not_ready() {
    let app = App::new(Engine::Postgres).with_setting("tuning.slow_read_threshold", "2s");
    let relay = app.spawn_http_process(&["run"]);
    let mut migration = app.database.connect();
    relay.wait_for_response("readyz", 200, "ok");
    migration.execute("BEGIN; LOCK TABLE outbox");
    relay.wait_for_response("readyz", 503, "a read of the outbox has not returned");
    migration.execute("COMMIT");
    relay.wait_for_response("readyz", 200, "ok");
}

#[test]
fn metrics_and_api_report_database_outage_without_password() {
    let app = App::from_broker(&Webhook::start());
    let address = format!("127.0.0.1:{}", find_free_port());
    let app = app.with_setting("database", &format!("postgres://u:s3cret@{address}/shop"));
    let relay = app.spawn_http_process(&["run"]);
    relay.wait_for_response("readyz", 503, "shop.outbox: waiting for the database");
    assert_eq!(
        ["database_up", "blocked", "pending_events"].map(|name| relay.read_metric(name)),
        [Some(0.0), Some(1.0), None]
    );

    // Each response describes the outage, so it is one in which the password could appear.
    let get_json = |path: &str, expected_status: u16| {
        let response = relay.get(path);
        assert_eq!(response.status, expected_status, "{path}: {}", response.body);
        assert!(!response.body.contains("s3cret"), "{path}: {}", response.body);
        response.parse_json()
    };
    let overview = get_json("api/overview", 200);
    let outbox = &overview["outboxes"][0];
    assert!(outbox["status"].is_null() && outbox["status_error"].is_string(), "{overview}");
    assert!(outbox["problem"].as_str().is_some_and(|problem| problem.contains(&address)), "{overview}");
    let findings = get_json("api/doctor", 200);
    let is_database_outage = |finding: &Value| {
        finding["stops_delivery"] == true && finding["remedy"].as_str().unwrap().contains("If the database is down")
    };
    assert!(findings.as_array().unwrap().iter().any(is_database_outage), "{findings}");
    let error = get_json("api/held", 503);
    assert!(error["cause"].as_str().is_some_and(|message| !message.is_empty()), "{error}");

    app.run(&["run", "--listen", relay.url.trim_start_matches("http://").trim_end_matches('/')])
        .assert_error(1, "listen_failed");
}

#[test]
fn json_log_format_covers_every_line_including_fatal_error() {
    let mut app = App::new(Engine::Sqlite).with_setting("log_format", "json");
    app.insert_malformed_event("k", 1);
    let parse_log = |log: String| Vec::from_iter(log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let drain_log = parse_log(app.run(&["run", "--drain"]).assert_held_keys(1).stderr);
    assert!(
        drain_log
            .iter()
            .any(|line| line["level"] == "WARN" && line["code"] == "event_held" && line["message"].is_string())
    );
    let failure_log = parse_log(app.run(&["run", "--table", "missing"]).assert_error(1, "table_not_found").stderr);
    assert!(failure_log.len() == 1 && failure_log[0]["level"] == "ERROR" && failure_log[0]["timestamp"].is_string());
}

#[test]
fn span_continues_row_trace_and_message_is_unchanged() {
    let collector = Webhook::start();
    let mut app = App::new(Engine::Sqlite);
    collector.set_handler(|_| Reply::StatusAndHeaders("200 OK"));
    let build_traceparent = |flags| format!("00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-{flags}");
    for (key, traceparent) in
        [("sampled", build_traceparent("01")), ("unsampled", build_traceparent("00")), ("wrong", "00-a".into())]
    {
        app.insert_event_with_values(key, &[("headers", &format!(r#"{{"traceparent": "{traceparent}"}}"#))]);
    }
    app.insert_events("untraced", [1]);
    app.run_successfully(&["run", "--drain", "--otlp-endpoint", &format!("http://127.0.0.1:{}", collector.port)]);
    let [request] = collector.list_accepted_requests("").try_into().unwrap();
    assert!(request.request_line.starts_with("POST /v1/traces "));
    let mut export = ExportTraceServiceRequest::decode(&*request.body).unwrap().resource_spans.remove(0);
    let [span] = export.scope_spans.remove(0).spans.try_into().unwrap();
    assert_eq!(span.trace_id, 0x4bf92f3577b34da6a3ce929d0e0e4736_u128.to_be_bytes());
    assert_eq!(span.parent_span_id, 0x00f067aa0ba902b7_u64.to_be_bytes());
    assert!(span.name == format!("send {}", app.topic) && span.start_time_unix_nano < span.end_time_unix_nano);
    let record = app.read_records().into_iter().find(|record| record.key.as_deref() == Some("sampled")).unwrap();
    assert!(
        record.headers["traceparent"] == build_traceparent("01") && format!("{span:?}").contains(&record.headers["id"])
    );

    let mut relay = app.spawn(&["run", "--otlp-endpoint", &format!("http://127.0.0.1:{}", find_free_port())]);
    app.insert_event_with_values(
        "later",
        &[("headers", &format!(r#"{{"traceparent": "{}"}}"#, build_traceparent("01")))],
    );
    // The event is published without a collector.
    app.wait_for_records(5);
    assert_eq!(app.read_records().len(), 5);
    assert_eq!(relay.signal_and_wait(Signal::TERM), 0);
}
