//! The records that outboxd writes with `--log-format json`.

use serde_json::Value;

/// Parses the lines of `log` that are JSON objects.
pub fn parse_log_records(log: &str) -> Vec<Value> {
    log.lines().filter_map(|line| serde_json::from_str(line).ok()).filter(Value::is_object).collect()
}

/// Whether `record` has every field of the object `expected_fields`, with the same value.
pub fn has_fields(record: &Value, expected_fields: &Value) -> bool {
    expected_fields.as_object().unwrap().iter().all(|(name, value)| record[name] == *value)
}
