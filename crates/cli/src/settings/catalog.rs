//! The list of all settings. A setting's flag and environment variable are derived from its key in the config file.

use clap::{Arg, ArgAction};
use outboxd_relay::{ColumnRole, brokers};

/// The name of the flag that sets any key of the config file.
pub const SET_FLAG: &str = "set";
/// The name of the flag that gives the path of the config file.
pub const CONFIG_FLAG: &str = "config";
/// The key prefix of routing rules by event type.
pub const TYPE_ROUTE_PREFIX: &str = "routes.type.";
/// The key prefix of routing rules by aggregate type.
pub const AGGREGATE_ROUTE_PREFIX: &str = "routes.aggregate_type.";
/// Settings that have no flag, because other users of a machine can read the command line.
const SECRET_KEYS: [&str; 5] =
    ["database_password", "broker_password", "broker_key_password", "console_token", "alert_url"];
/// Settings that cannot differ between the outboxes of one process.
pub const PROCESS_WIDE_KEYS: [&str; 6] =
    ["outbox", "listen", "console_token", "otlp_endpoint", "log_level", "log_format"];

/// The key, value name and help text of each setting that has a flag.
pub const FLAGS: [(&str, &str, &str); 35] = [
    (
        "database",
        "URL",
        "The URL of the database that has the outbox: postgres://, mysql://, mariadb:// or sqlite:PATH. JDBC URLs \
         are also accepted. [required]",
    ),
    (
        "broker",
        "URL",
        "The URL of the broker. Its scheme is kafka, amqp[s], nats, redis[s] or http[s]; file:PATH and stdout: \
         write JSON Lines instead. [required to publish]",
    ),
    ("table", "NAME", "The outbox table. The name may be schema-qualified or quoted. [default: outbox]"),
    (
        "topic",
        "TEMPLATE",
        "The template for each event's topic, routing key, subject or stream. It may use {aggregate_type}, {type} \
         and other fields, and is required for a table that init did not create. [default: \
         outbox.event.{aggregate_type}]",
    ),
    (
        "after_publish",
        "keep|mark|delete",
        "What happens to a published row: mark updates it, delete deletes it, and keep leaves it unchanged. \
         [default: mark if the table has a flag, status or sent time, and otherwise keep]",
    ),
    (
        "capture",
        "poll|cdc",
        "How outboxd finds new events: poll queries the table, and cdc reads the WAL or binlog. [default: the \
         previous relay's mode, or else poll]",
    ),
    (
        "start",
        "POSITION",
        "Where the first CDC run begins on a table that records no progress: beginning, now, slot:NAME, gtid:SET or \
         binlog:FILE:POSITION. [default: beginning for a table with a flag, and otherwise none]",
    ),
    ("format", "plain|cloudevents|debezium", "The format of the published messages. [default: plain]"),
    ("source", "URI", "The source attribute of CloudEvents. [default: /outbox/ and the outbox's name]"),
    (
        "ordering",
        "strict|best-effort",
        "With strict, polling refuses a table whose order is not reliable. With best-effort, it accepts the table, \
         and init creates no ordering trigger. [default: strict]",
    ),
    (
        "reconfigure",
        "FINGERPRINT",
        "Confirms a change of destination. The value is the fingerprint of the recorded destination that this relay \
         replaces. [default: none]",
    ),
    (
        "allow_volatile_broker",
        "true|false",
        "Accepts a broker that loses confirmed messages when its process is killed. [default: false]",
    ),
    (
        "database_user",
        "USER",
        "The database user, which overrides the URL. Set the password in OUTBOXD_DATABASE_PASSWORD. [default: the \
         URL's user]",
    ),
    (
        "broker_user",
        "USER",
        "The broker user, which overrides the URL. Set the password in OUTBOXD_BROKER_PASSWORD. [default: the URL's \
         user]",
    ),
    (
        "broker_ca",
        "FILE",
        "A PEM file with the certificate authorities to trust for the broker. [default: the system's trust store]",
    ),
    ("broker_cert", "FILE", "A PEM file with a client certificate, for mutual TLS with the broker. [default: none]"),
    ("broker_key", "FILE", "A PEM file with the private key of --broker-cert. [default: the certificate's file]"),
    (
        "name",
        "NAME",
        "The outbox's name, which is an input of dedup_id. Shards whose default names are equal must each set a \
         different one. [default: database.schema.table]",
    ),
    (
        "ignore_columns",
        "NAMES",
        "Comma-separated columns of an existing table that outboxd must neither use nor report in its checks. \
         [default: none]",
    ),
    (
        "text_payload",
        "literal|large-object",
        "Whether a number in a PostgreSQL text payload is the payload itself or the OID of a large object. If it is \
         not set, the relay stops at a payload that could be either. [default: none]",
    ),
    (
        "time_zone",
        "ZONE",
        "The time zone of an existing table's time columns that store no zone, such as Asia/Seoul or +09:00. \
         [default: the URL's serverTimezone, or else UTC]",
    ),
    (
        "lease",
        "DURATION",
        "The duration of the leader's lease, which is how long a standby waits before it takes over from a relay \
         that has crashed. [default: 6s]",
    ),
    (
        "max_event_size",
        "SIZE",
        "The limit for an event's payload and headers together. A larger event is held. [default: 32MiB]",
    ),
    (
        "max_attempts",
        "NUMBER",
        "The number of rejected attempts after which a held event is reported as stuck. outboxd still retries it. \
         [default: 10]",
    ),
    ("max_retry_delay", "DURATION", "The maximum backoff between attempts to publish a held event. [default: 30s]"),
    (
        "drain_timeout",
        "DURATION",
        "How long run --drain or replay waits without progress before it fails. [default: 30s]",
    ),
    (
        "idle_poll",
        "DURATION",
        "The maximum interval between polls of an idle outbox. [default: 50ms, or 10ms for each outbox if that is \
         more, up to 1s]",
    ),
    (
        "retain",
        "DURATION",
        "The age, such as 7d, after which the running relay deletes settled rows. [default: keep rows forever]",
    ),
    (
        "archive",
        "DIR",
        "A directory to which rows are written, as gzipped JSON Lines, before --retain or prune deletes them. \
         [default: none]",
    ),
    (
        "listen",
        "ADDR",
        "The address that serves the console, /metrics, /healthz and /readyz. A port alone binds to loopback. \
         [default: off]",
    ),
    (
        "alert_after",
        "DURATION",
        "How long events must have waited, or a warning must have lasted, before outboxd sends an alert to \
         OUTBOXD_ALERT_URL. [default: 5m]",
    ),
    (
        "otlp_endpoint",
        "URL",
        "The OpenTelemetry collector that receives traces by OTLP over HTTP. [default: OTEL_EXPORTER_OTLP_ENDPOINT, \
         or else off]",
    ),
    (
        "outbox",
        "NAME",
        "Restricts the command to one [outboxes.NAME] section of the config file. [default: all outboxes]",
    ),
    ("log_format", "text|json", "The log format: text, or json for one object on each line. [default: text]"),
    ("log_level", "LEVEL", "The minimum log level: error, warn, info or debug. [default: info]"),
];

/// Builds a global argument for each of [`FLAGS`], and for `--config` and `--set`.
pub fn build_flags() -> Vec<Arg> {
    let build_flag = |key: &'static str, value_name, help| {
        let argument = match value_name {
            "true|false" => Arg::new(key).num_args(0..=1).require_equals(true).default_missing_value("true"),
            _ => Arg::new(key),
        };
        argument
            .long(key.replace('_', "-"))
            .value_name(value_name)
            .help(help)
            .allow_hyphen_values(key == "time_zone")
            .global(true)
            .help_heading("Settings")
    };
    let config = build_flag(CONFIG_FLAG, "FILE", "The config file, in TOML. [default: outboxd.toml if it exists]");
    let set = build_flag(
        SET_FLAG,
        "KEY=VALUE",
        "Sets any key of the config file, such as columns.payload=body. It can be repeated. [default: none]",
    );
    FLAGS
        .map(|(key, value_name, help)| build_flag(key, value_name, help))
        .into_iter()
        .chain([config, set.action(ArgAction::Append)])
        .collect()
}

/// Returns every key that has a fixed name. [`list_key_prefixes`] covers the others.
pub fn list_keys() -> Vec<String> {
    let broker_keys = brokers::list_settings().map(|setting| setting.key).filter(|key| !key.ends_with('.'));
    let keys_without_flag = SECRET_KEYS
        .into_iter()
        .chain(["status.pending", "status.published", "status.held"])
        .chain(broker_keys)
        .chain(super::debezium::KEYS)
        .chain(super::tuning::list_keys());
    let fixed_keys = FLAGS.map(|(key, ..)| key).into_iter().chain(keys_without_flag);
    fixed_keys.map(String::from).chain(ColumnRole::ALL.map(|(role, _)| role.get_setting_name())).collect()
}

/// Returns the prefixes of keys whose last part the user chooses, such as `routes.type.`.
pub fn list_key_prefixes() -> impl Iterator<Item = &'static str> {
    let broker_keys = brokers::list_settings().map(|setting| setting.key).filter(|key| key.ends_with('.'));
    broker_keys.chain([TYPE_ROUTE_PREFIX, AGGREGATE_ROUTE_PREFIX])
}

/// Whether the value of `key` may be a secret, in which case it can be read from the file that `KEY_file` names.
pub fn may_be_secret(key: &str) -> bool {
    let matches_key = |secret_key: &str| key == secret_key || secret_key.ends_with('.') && key.starts_with(secret_key);
    let broker_keys = brokers::list_settings().filter(|setting| setting.is_secret).map(|setting| setting.key);
    ["database", "broker"].into_iter().chain(SECRET_KEYS).chain(broker_keys).any(matches_key)
}

/// Returns the name of the environment variable that sets `key`.
pub fn to_variable_name(key: &str) -> String {
    format!("OUTBOXD_{}", key.replace('.', "_").to_uppercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn help_of_each_setting_is_a_sentence_with_its_default() {
        for flag in build_flags() {
            let help = flag.get_help().unwrap().to_string();
            assert!(help.starts_with(char::is_uppercase) && help.ends_with(']'), "{help}");
            assert!(help.contains(". [default: ") || help.contains(". [required"), "{help}");
        }
    }
}
