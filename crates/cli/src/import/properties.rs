//! A connector's or a worker's settings, from JSON or from Java properties.

use std::collections::BTreeMap;

use outboxd_core::Error;
use outboxd_relay::Result;
use serde_json::Value;

use crate::settings::read_text_file;

/// The settings in one file, by key. Keys and values are trimmed, and empty values are dropped.
#[derive(Default)]
pub struct Properties(BTreeMap<String, String>);

impl Properties {
    /// Reads the file at `path`, and detects whether it is JSON or Java properties.
    pub fn read(path: &str) -> Result<Self> {
        let text = read_text(path)?;
        let entries = if text.lines().any(|line| line.starts_with(['{', '['])) {
            parse_json_entries(path, &text)?
        } else {
            parse_properties_entries(path, &text)?
        };
        let trimmed = entries.into_iter().map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned()));
        Ok(Self(trimmed.filter(|(_, value)| !value.is_empty()).collect()))
    }

    /// Returns the value of `key`.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    /// Removes `key` and returns its value.
    pub fn take(&mut self, key: &str) -> Option<String> {
        self.0.remove(key)
    }

    /// Removes the entries whose keys start with `prefix`, and returns them without the prefix.
    pub fn take_section(&mut self, prefix: &str) -> BTreeMap<String, String> {
        let taken = self.0.extract_if(.., |key, _| key.starts_with(prefix));
        taken.map(|(key, value)| (key[prefix.len()..].to_owned(), value)).collect()
    }
}

/// Reads and parses the JSON file at `path`.
pub fn read_json(path: &str) -> Result<Value> {
    parse_json(path, &read_text(path)?)
}

/// Replaces each Kafka Connect placeholder in `value`, such as `${file:/run/db.properties:password}`, with
/// `${env:NAME}`. `choose_variable` takes a proposed name and the placeholder, and returns the name to use.
pub fn replace_placeholders(mut value: &str, mut choose_variable: impl FnMut(&str, &str) -> String) -> String {
    let mut converted = String::new();
    while let Some((before, (placeholder, after))) =
        value.split_once("${").and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
    {
        converted += before;
        // Drops the default in `${NAME:-default}`, because it may be a secret.
        let placeholder = placeholder.split(":-").next().unwrap_or_default();
        let sanitize =
            |key: &str| -> String { key.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect() };
        let name = match placeholder.rsplit_once(':') {
            Some(("env", key)) => Some(sanitize(key)),
            // The prefix avoids variables that are already set, such as USER and HOST.
            Some((_, key)) => Some(format!("CONNECT_{}", sanitize(key).to_uppercase())),
            None => (!placeholder.contains(char::is_lowercase)).then(|| sanitize(placeholder)),
        };
        converted += &name
            .map_or(format!("${{{placeholder}}}"), |name| format!("${{env:{}}}", choose_variable(&name, placeholder)));
        value = after;
    }
    converted + value
}

fn read_text(path: &str) -> Result<String> {
    let text = read_text_file(path)
        .map_err(|message| Error::invalid_config(path, message, "Give the path of a file in UTF-8"))?;
    Ok(text.trim_start().to_owned())
}

fn parse_json(path: &str, text: &str) -> Result<Value> {
    let to_error = |error| {
        Error::invalid_config(
            path,
            format!("the file is not valid JSON: {error}"),
            "Give the whole file, with straight quotes, and no comments or trailing commas",
        )
    };
    serde_json::from_str(text).map_err(to_error)
}

fn parse_json_entries(path: &str, text: &str) -> Result<Vec<(String, String)>> {
    let document = parse_json(path, text)?;
    // `/connectors?expand=info` nests each connector under its name, and a Strimzi resource nests it under `spec`.
    let expanded_info =
        document.as_object().filter(|object| object.len() == 1).and_then(|object| object.values().next()?.get("info"));
    let connector = expanded_info.or(document.get("spec")).unwrap_or(&document);
    let Some(settings) = connector.get("config").unwrap_or(connector).as_object() else {
        return Err(Error::invalid_config(path, "the file is not one connector", "Save what /connectors/NAME returns"));
    };
    let outer_entries =
        [("name", "name"), ("connector.class", "class")].map(|(key, outer_key)| Some((key, connector.get(outer_key)?)));
    let to_entry = |(key, value): (&str, &Value)| match value {
        Value::String(text) => Ok((key.into(), text.clone())),
        Value::Null => Ok((key.into(), String::new())),
        Value::Bool(_) | Value::Number(_) => Ok((key.into(), value.to_string())),
        _ => Err(Error::invalid_config(
            path,
            format!("{key} is neither text nor a number"),
            "Save what /connectors/NAME returns, for one connector",
        )),
    };
    outer_entries
        .into_iter()
        .flatten()
        .chain(settings.iter().map(|(key, value)| (key.as_str(), value)))
        .map(to_entry)
        .collect()
}

fn parse_properties_entries(path: &str, text: &str) -> Result<Vec<(String, String)>> {
    let mut entries = Vec::new();
    let result = java_properties::PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8)
        .read_into(|key, value| entries.push((key, value)));
    // The error's own text could quote a password.
    let format_location =
        |error: java_properties::PropertiesError| format!("{path}:{}", error.line_number().unwrap_or(1));
    result.map(|()| entries).map_err(|error| {
        Error::invalid_config(
            format_location(error),
            "the file is neither JSON nor Java properties",
            "Correct its escapes",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_become_environment_variables() {
        let cases = [
            ("${file:/run/db.properties:db.password}", "${env:CONNECT_DB_PASSWORD}"),
            ("${env:HOST}:${PORT:-5432}/shop", "${env:HOST}:${env:PORT}/shop"),
            ("events.${routedByValue}", "events.${routedByValue}"),
        ];
        for (value, expected) in cases {
            assert_eq!(replace_placeholders(value, |name, _| name.to_owned()), expected);
        }
    }

    #[test]
    fn connector_is_found_in_each_json_layout() {
        let layouts = [
            r#"{"port": 5432}"#,
            r#"{"config": {"port": 5432}}"#,
            r#"{"spec": {"config": {"port": "5432"}}}"#,
            r#"{"shop": {"info": {"config": {"port": 5432}}}}"#,
        ];
        for text in layouts {
            assert_eq!(parse_json_entries("connector.json", text).unwrap(), [("port".to_owned(), "5432".to_owned())]);
        }
    }
}
