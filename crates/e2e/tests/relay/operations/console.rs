//! The web console and its JSON API.

use outboxd_testkit::broker::Broker;
use outboxd_testkit::browser::Browser;
use outboxd_testkit::database::{Database, Engine};
use outboxd_testkit::http::send_request;
use outboxd_testkit::process::Signal;
use outboxd_testkit::servers::{Reply, Webhook};
use outboxd_testkit::wait_until;
use serde_json::json;

use crate::harness::{App, HttpProcess};

const TOKEN: &str = "0123456789abcdef";
const MARKUP: &str = "<img src=x onerror=document.title=1>";

/// Creates an application with two keys that will be held. The webhook quotes a payload in its rejection.
fn create_app_with_held_keys() -> (App, Webhook) {
    let broker = Webhook::start();
    broker.set_handler(|_| {
        Reply::Raw(|socket| socket.write_all(b"HTTP/1.1 400 No\r\nconnection: close\r\n\r\ncard 4242"))
    });
    let mut app = App::from_broker(&broker).with_setting("max_retry_delay", "1h");
    app.insert_event_with_values(MARKUP, &[("payload", &format!("card 4242 {MARKUP}")), ("event_id", "first")]);
    app.insert_event_with_values("other", &[("event_id", "second")]);
    (app, broker)
}

#[test]
fn api_without_token_is_read_only_and_hides_payloads() {
    let (app, _broker) = create_app_with_held_keys();
    let call_api = |relay: &HttpProcess, path: &str, headers: &[(&str, &str)]| {
        let body = (path.contains("discard") || path.contains("retry")).then(|| json!({ "id": "first" }));
        send_request(&format!("{}api/{path}", relay.url), headers, body.as_ref()).unwrap()
    };
    let bearer = format!("Bearer {TOKEN}");
    let relay_without_token = app.spawn_http_process(&["run"]);
    app.wait_for_status(0, 2);
    let relay_with_token = app.spawn_http_process(&["run", "--set", &format!("console_token={TOKEN}")]);
    for (relay, expected_status) in [(&relay_without_token, 403), (&relay_with_token, 401)] {
        relay.wait_for_response("api/overview", 200, "400 Bad Request");
        for path in ["overview", "held", "held/keys", "held/event?id=first", "events?q=first", "doctor", "history"] {
            let response = call_api(relay, path, &[]);
            assert!(response.status == 200 && !response.body.contains("card 4242"), "{path}: {}", response.body);
        }
        for (path, token) in [("held/discard", "Bearer wrong"), ("held/retry", "")] {
            assert_eq!(call_api(relay, path, &[("authorization", token)]).status, expected_status);
        }
        assert_eq!(call_api(relay, "overview", &[("host", "rebound.example")]).status, 403);
        assert_eq!(
            call_api(relay, "held/discard", &[("authorization", &bearer), ("sec-fetch-site", "cross-site")]).status,
            403
        );
        assert!(relay.get("").headers["content-security-policy"].to_str().unwrap().contains("frame-ancestors 'none'"));
    }
    // A filter on the reason would reveal the quoted payload.
    assert_eq!(call_api(&relay_with_token, "held/keys?q=4242", &[]).parse_json()["total"], 0);
    assert_eq!(call_api(&relay_with_token, "held/keys?q=4242", &[("authorization", &bearer)]).parse_json()["total"], 2);
    assert_eq!(call_api(&relay_without_token, "held/discard", &[("authorization", &bearer)]).status, 403);
    assert_eq!(app.list_held_events().len(), 2);
    assert!(call_api(&relay_with_token, "events?q=first", &[("authorization", &bearer)]).body.contains("card 4242"));
    assert_eq!(call_api(&relay_with_token, "held/discard", &[("authorization", &bearer)]).status, 200);
    assert_eq!(app.list_held_events().len(), 1);
    // The discarded event is no longer held.
    for path in ["held/event?id=first", "held/retry", "held/discard"] {
        let response = call_api(&relay_with_token, path, &[("authorization", &bearer)]);
        assert_eq!(response.status, 404, "{path}: {}", response.body);
        let error = response.parse_json();
        assert!(error["code"] == "not_found" && error["cause"].as_str().unwrap().contains("first"), "{path}: {error}");
    }
    app.run(&["run", "--set", "console_token=short"]).assert_invalid_setting("console_token");
}

#[test]
fn browser_shows_hold_reason_and_retries_or_discards_events() {
    let (app, broker) = create_app_with_held_keys();
    let app = app.with_setting("console_token", TOKEN);
    let relay = app.spawn_http_process(&["run"]);
    let browser = Browser::start();
    browser.open(&relay.url);
    browser.wait_for_text("#verdict-headline", "2 keys");
    browser.wait_for_text(".held-key .key", MARKUP);
    browser.wait_for_text(".held-key .reason", "400 Bad Request");
    browser.wait_for_text(".finding .cause", "events are held");
    assert_eq!(
        browser.run_script("return document.querySelectorAll('.retry:enabled, .discard:enabled').length", &[]),
        0
    );

    browser.type_text("#token", &format!("{TOKEN}\n"));
    browser.wait_for_text("#access[data-access=full]", "");
    browser.click(".held-key[data-id=first] .toggle");
    browser.wait_for_text(".held-key .payload", &format!("card 4242 {MARKUP}"));
    // Open details are reloaded, and the browser logs an error for a reload that follows the event's release.
    browser.click(".held-key[data-id=first] .toggle");
    browser.click(".held-key[data-id=second] .discard");
    browser.click("#discard-confirm");
    browser.wait_for_text("#held-outcome", "Discarded.");
    app.wait_for_status(0, 1);
    // Clicks before the webhook is repaired, because an automatic retry could then remove the button.
    browser.click(".held-key[data-id=first] .retry");
    browser.wait_for_text("#held-outcome", "trying again");
    broker.set_handler(|_| Reply::Normal);
    // The relay's own retry delay has grown with the test's duration.
    app.run_successfully(&["held", "retry", "--all"]);
    browser.wait_for_text("#verdict[data-state=flowing]", "");
    assert_eq!(broker.count_messages(&app.topic), 1);
    browser.type_text("#find-query", &format!("{MARKUP}\n"));
    browser.wait_for_text(".found-event[data-id=first][data-state=settled]", MARKUP);
    wait_until("the chart has a line", || {
        browser.run_script("return !!document.querySelector('#chart-rate path.line')?.getAttribute('d')", &[]) == true
    });

    let count_cross_origin_requests =
        "return performance.getEntriesByType('resource').filter(entry => !entry.name.startsWith(arguments[0])).length";
    assert_eq!(browser.run_script(count_cross_origin_requests, &[&relay.url]), 0);
    assert_eq!(browser.run_script("return document.querySelectorAll('img[src=x]').length", &[]), 0);
    assert_eq!(browser.take_console_errors(), [""; 0]);

    // The webhook acts as another origin, whose page has the token.
    broker.set_handler(|_| Reply::StatusAndHeaders("200 OK\r\ncontent-type: text/html"));
    browser.open(&broker.get_url());
    let fetch_overview = "return fetch(arguments[0] + 'api/overview', { headers: { authorization: 'Bearer ' + arguments[1] } }).then(() => 'read', () => 'refused')";
    assert_eq!(browser.run_script(fetch_overview, &[&relay.url, TOKEN]), "refused");
}

/// Held rows 103 and 104 have this event id.
const SHARED_EVENT_ID: &str = "e1a07513-0000-4000-8000-00000000abcd";

#[test]
fn phone_viewport_finds_and_discards_any_of_many_held_keys() {
    let broker = Webhook::start();
    let mut app = App::new_unconfigured(Database::new(Engine::Postgres))
        .with_broker(&broker)
        .with_setting("after_publish", "mark")
        .with_setting("console_token", TOKEN)
        .with_setting("lease", "5m")
        .with_setting("max_retry_delay", "1h")
        .initialize();
    app.sql.execute(&format!(
        "DROP INDEX outbox_pending;
         INSERT INTO outbox (event_id, aggregate_type, aggregate_id, type, headers, payload)
         SELECT CASE WHEN n IN (103, 104) THEN '{SHARED_EVENT_ID}' ELSE gen_random_uuid() END,
                'Order', 1000 + n, 'Paid', 'not json', 'payload ' || n
         FROM generate_series(1, 105) AS n"
    ));
    let mut leader = app.spawn_leader();
    app.wait_for_status(0, 105);
    let standby = app.spawn_http_process(&["run"]);
    let browser = Browser::start();
    browser.set_viewport(390, 700);
    browser.open(&format!("{}#token={TOKEN}", standby.url));
    let wait_for_script =
        |script: &str| wait_until(script, || browser.run_script(&format!("return {script}"), &[]) == true);

    // The copied fix is valid SQL, and the findings are refreshed when the user returns to the window.
    browser.wait_for_text(".finding pre", "CREATE INDEX");
    let copy_fix = "let copied; navigator.clipboard.writeText = text => copied = text;
        [...document.querySelectorAll('.finding .code')].find(code => code.textContent.includes('CREATE INDEX'))
            .querySelector('.copy').click();
        return copied";
    app.sql.execute(browser.run_script(copy_fix, &[]).as_str().unwrap());
    browser.run_script("dispatchEvent(new Event('focus'))", &[]);

    // The second page, where open details follow an edit of the second event with the shared id.
    browser.click("#held-next");
    browser.wait_for_text("#held-page-number", "Page 2");
    browser.wait_for_text(".held-key:nth-child(4) .key", "Order 1104");
    browser.click(".held-key:nth-child(4) .toggle");
    browser.wait_for_text(".held-key .payload", "payload 104");
    app.sql.execute("UPDATE outbox SET payload = 'edited' WHERE aggregate_id = '1104'");
    browser.wait_for_text(".held-key .payload", "edited");
    wait_for_script("!document.querySelector('#doctor-list').textContent.includes('CREATE INDEX')");

    // While the leader is suspended, a backlog forms, and a discard is confirmed while a retry waits.
    leader.send_signal(Signal::STOP);
    app.sql.execute(
        "INSERT INTO outbox (aggregate_type, aggregate_id, type, occurred_at)
         VALUES ('Order', '1001', 'Paid', now() - interval '3 hours')",
    );
    browser.wait_for_text("#verdict-headline", "3 h behind");
    browser.wait_for_text("#verdict-headline", "105 keys held");
    browser.click(".held-key:nth-child(4) .retry");
    browser.click(".held-key:nth-child(4) .discard");
    browser.click("#discard-confirm");
    wait_for_script("document.querySelectorAll('.toast').length == 2");
    leader.send_signal(Signal::CONT);
    wait_for_script("document.querySelectorAll('.held-key').length == 4");
    let shared_id_keys: Vec<_> = app
        .list_held_events()
        .into_iter()
        .filter(|event| event["id"] == SHARED_EVENT_ID)
        .map(|mut event| event["key"].take())
        .collect();
    assert_eq!(shared_id_keys, ["1103"]);

    // The result and the focus are in the viewport, and Discard is large and apart from Retry.
    let measure_layout = "const getBox = selector => document.querySelector(selector).getBoundingClientRect();
        const isVisible = ({top, bottom}) => top >= 0 && bottom > top && bottom <= innerHeight;
        return [
            isVisible(getBox('.toast:last-child')),
            isVisible(document.activeElement.getBoundingClientRect()),
            document.activeElement.closest('.held-key')?.querySelector('.key').textContent,
            getBox('.discard').height >= 44,
            getBox('.discard').left - getBox('.retry').right >= 24,
        ]";
    assert_eq!(browser.run_script(measure_layout, &[]), json!([true, true, "Order 1105", true, true]));

    browser.type_text("#held-filter", "order 1102");
    browser.wait_for_text("#held-summary", "1 key matches");
    browser.wait_for_text(".held-key:only-child .key", "Order 1102");

    // A search accepts the values that the page displays, shows which field matched, and offers the actions.
    let search_events = |query: &str| {
        browser.run_script("document.querySelector('#find-query').value = ''", &[]);
        browser.type_text("#find-query", &format!("{query}\n"));
    };
    search_events(&SHARED_EVENT_ID.to_uppercase());
    browser.wait_for_text(".found-event[data-row='103'] .match", "event id matches");
    browser.wait_for_text(".found-event[data-row='104'] .badge", "discarded");
    search_events("7");
    browser.wait_for_text(".found-event[data-row='7'] .match", "row id matches");
    search_events("Order 1105");
    browser.wait_for_text(".found-event[data-row='105'] .match", "key matches");
    browser.run_script("document.querySelector('.found-event .discard').focus()", &[]);
    browser.click(".found-event .discard");
    browser.click("#discard-confirm");
    browser.wait_for_text(".found-event[data-row='105'] .badge", "discarded");
}

#[test]
fn demo_publishes_continuously() {
    let app = App::new_unconfigured(Database::new(Engine::Sqlite));
    // The demo writes no log records, and prints its URL with the token.
    let process = app.spawn(&["demo", "--listen", "0"]);
    process.wait_for_log("/#token=");
    let url = process.read_log().split_whitespace().find_map(|word| Some(word.split_once("#token=")?.0.to_owned()));
    let mut demo = HttpProcess { process, url: url.unwrap() };
    demo.wait_for_metric("held_keys", 2.0);
    let published_count = demo.read_metric("published_events_total");
    wait_until("more events are published", || demo.read_metric("published_events_total") > published_count);
    assert_eq!(demo.process.signal_and_wait(Signal::TERM), 0);
}
