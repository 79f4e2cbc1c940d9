//! Databases whose settings, grants or replies differ from the defaults.

mod copied_rows;
mod encodings;
mod managed_services;
mod session_settings;
mod sqlite_file;
mod urls;

use outboxd_testkit::broker::Broker;
use outboxd_testkit::database::Database;
use outboxd_testkit::servers::Webhook;

use crate::harness::{App, get_fixture_path};

/// Returns an application with the table `ob` of the fixture `name`, whose events go to the topic `t` of `webhook`.
pub fn create_fixture_app(database: Database, name: &str, webhook: &Webhook) -> App {
    let mut app = App::new_unconfigured(database)
        .with_setting("broker", &webhook.get_url())
        .with_setting("table", "ob")
        .with_setting("topic", "t");
    app.sql.execute(&std::fs::read_to_string(get_fixture_path(name)).unwrap());
    webhook.declare_topic("t");
    app
}

/// Removes the messages that `webhook` has for `topic`, and returns their payloads in order of arrival.
pub fn take_payloads(webhook: &Webhook, topic: &str) -> Vec<String> {
    webhook.read_records(topic).iter().map(|record| record.as_text().to_owned()).collect()
}

/// Returns the SQL in `message` from `first_words` to `last_words`, inclusive.
#[track_caller]
pub fn extract_sql<'a>(message: &'a str, first_words: &str, last_words: &str) -> &'a str {
    let rest = &message[message.find(first_words).unwrap_or_else(|| panic!("no {first_words:?} in {message}"))..];
    &rest[..rest.find(last_words).unwrap() + last_words.len()]
}
