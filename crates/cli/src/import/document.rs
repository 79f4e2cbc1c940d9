//! The config file that an import prints.

use std::collections::BTreeMap;
use std::fmt;

use outboxd_relay::escape_controls;
use toml::Value;

use super::properties::replace_placeholders;
use crate::terminal::escape_single_line;

/// An `outboxd.toml` under construction. `Display` formats it as TOML.
pub struct ConfigDocument {
    connector_name: String,
    /// The lines of each section. Top-level settings have the empty section name, which sorts first.
    lines_by_section: BTreeMap<&'static str, Vec<String>>,
    /// The Kafka Connect placeholder that each environment variable replaces.
    placeholder_by_variable: BTreeMap<String, String>,
    /// What the user must do before the config file can be used.
    pub manual_steps: Vec<String>,
    omission_notes: Vec<String>,
}

impl ConfigDocument {
    /// Creates an empty document for the connector named `connector_name`.
    pub fn new(connector_name: &str) -> Self {
        Self {
            connector_name: connector_name.into(),
            lines_by_section: BTreeMap::new(),
            placeholder_by_variable: BTreeMap::new(),
            manual_steps: Vec::new(),
            omission_notes: Vec::new(),
        }
    }

    /// Adds the line `key = value`, with `origin` as its comment.
    pub fn set(&mut self, key: &str, value: impl Into<Value>, origin: &str) {
        let section = ["columns", "debezium", "changes", "kafka"]
            .into_iter()
            .find(|section| key.starts_with(&format!("{section}.")));
        let value = match value.into() {
            // In `debezium.route_replacement`, `${...}` refers to a regex group, so it is not converted.
            Value::String(text) if key != "debezium.route_replacement" => self.convert_placeholders(&text).into(),
            other => other,
        };
        let value = match &value {
            // The output layer's escapes are not valid in a TOML literal string. A JSON string is a TOML basic string.
            Value::String(text) if escape_controls(text) != text.as_str() => serde_json::json!(text).to_string(),
            other => other.to_string(),
        };
        let key = section.map_or(key, |section| &key[section.len() + 1..]);
        self.lines_by_section
            .entry(section.unwrap_or_default())
            .or_default()
            .push(format!("{key} = {value}  # {origin}"));
    }

    /// Sets `key` if `value` is a placeholder. A literal secret is never printed, and becomes a manual step instead.
    pub fn set_secret(&mut self, key: &str, value: &str, origin: &str) {
        let is_placeholder = value.starts_with("${")
            && value.find('}') == Some(value.len() - 1)
            && self.convert_placeholders(value).starts_with("${env:");
        if is_placeholder {
            self.set(key, value, origin);
        } else {
            self.manual_steps
                .push(format!("set OUTBOXD_{} to the value of {origin}, which is not printed", key.to_uppercase()));
        }
    }

    /// Adds a comment that lists `keys` as not imported, for `reason`.
    pub fn record_omitted_keys(&mut self, reason: &str, keys: Vec<String>) {
        if !keys.is_empty() {
            self.omission_notes.push(format!("{reason}:"));
            self.omission_notes.extend(keys.iter().map(|key| format!("  {key}")));
        }
    }

    fn convert_placeholders(&mut self, text: &str) -> String {
        replace_placeholders(text, |name, placeholder| {
            // Placeholders for different files may have the same name, so a suffix makes the variable unique.
            let is_available =
                |name: &String| self.placeholder_by_variable.get(name).is_none_or(|existing| existing == placeholder);
            let mut names = [name.to_owned()].into_iter().chain((2..).map(|number| format!("{name}_{number}")));
            let name = names.find(is_available).expect("the sequence of names is infinite");
            if self.placeholder_by_variable.insert(name.clone(), placeholder.into()).is_none() {
                self.manual_steps.push(format!("set {name} to what ${{{placeholder}}} stands for"));
            }
            name
        })
    }
}

impl fmt::Display for ConfigDocument {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            formatter,
            "# Takes the place of the Debezium connector {}.",
            escape_single_line(&self.connector_name)
        )?;
        for step in &self.manual_steps {
            writeln!(formatter, "# To do: {}.", escape_single_line(step))?;
        }
        for (section, lines) in &self.lines_by_section {
            let heading = if section.is_empty() { String::new() } else { format!("[{section}]\n") };
            writeln!(formatter, "\n{heading}{}", lines.join("\n"))?;
        }
        writeln!(formatter)?;
        for line in &self.omission_notes {
            writeln!(formatter, "# {}", escape_single_line(line))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn literal_secret_is_not_printed() {
        let mut document = ConfigDocument::new("shop");
        document.set_secret("database_password", "hunter2", "database.password");
        assert!(!document.to_string().contains("hunter2"));
        assert_eq!(document.manual_steps.len(), 1);
    }

    #[test]
    fn placeholders_of_different_files_get_different_variables() {
        let converted =
            ConfigDocument::new("shop").convert_placeholders("${file:/a:user} ${file:/b:user} ${file:/a:user}");
        assert_eq!(converted, "${env:CONNECT_USER} ${env:CONNECT_USER_2} ${env:CONNECT_USER}");
    }
}
