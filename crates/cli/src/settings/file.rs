//! Reads the config file into dotted keys with line numbers. No error quotes a line, because it may have a password.

use outboxd_core::Error;
use outboxd_relay::{Result, read_small_file};
use toml::de::{DeTable, DeValue};

/// One setting in the config file.
pub struct Entry {
    /// The dotted key as it is written, including its sections.
    pub key: String,
    /// The value as text. The items of a list are joined with commas.
    pub value: String,
    /// The location, as `path:line`.
    pub origin: String,
}

/// Reads all settings from the TOML file at `path`.
pub fn read(path: &str) -> Result<Vec<Entry>> {
    let text = read_text_file(path)
        .map_err(|message| Error::invalid_config("config", message, "Give the path of a TOML file in UTF-8"))?;
    let file = ConfigFile { path, line_end_offsets: text.match_indices('\n').map(|(offset, _)| offset).collect() };
    let table = DeTable::parse(&text).map_err(|error| {
        let location = file.format_location(error.span().unwrap_or_default().start);
        let hint =
            "Write one key = \"value\" a line, in straight quotes; a value with a backslash goes in single quotes";
        Error::invalid_config(location, format!("{path} is not valid TOML: {}", error.message()), hint)
    })?;
    let mut entries = Vec::new();
    file.flatten_table(table.get_ref(), "", &mut entries)?;
    Ok(entries)
}

/// Reads a small UTF-8 file, and removes its byte order mark.
pub fn read_text_file(path: &str) -> std::result::Result<String, String> {
    let text = String::from_utf8(read_small_file(path.as_ref())?).map_err(|_| format!("{path} is not UTF-8 text"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Whether `key` accepts a TOML array. In a flag or a variable, such a setting is comma-separated.
fn is_list_key(key: &str) -> bool {
    ["changes.tables", "_columns", "debezium.placement"].iter().any(|suffix| key.to_lowercase().ends_with(suffix))
}

struct ConfigFile<'a> {
    path: &'a str,
    line_end_offsets: Vec<usize>,
}

impl ConfigFile<'_> {
    fn flatten_table(&self, table: &DeTable<'_>, prefix: &str, entries: &mut Vec<Entry>) -> Result<()> {
        for (name, value) in table {
            let key = format!("{prefix}{}", name.get_ref());
            let origin = self.format_location(name.span().start);
            let value = match value.get_ref() {
                DeValue::String(text) => text.to_string(),
                DeValue::Integer(number) => number.to_string(),
                DeValue::Float(number) => number.to_string(),
                DeValue::Boolean(boolean) => boolean.to_string(),
                DeValue::Table(section) if section.is_empty() && prefix.eq_ignore_ascii_case("outboxes.") => {
                    return Err(Error::invalid_config(
                        origin,
                        format!("[{key}] is empty"),
                        "Give it its table or database",
                    ));
                }
                DeValue::Table(section) => {
                    self.flatten_table(section, &format!("{key}."), entries)?;
                    continue;
                }
                DeValue::Array(items)
                    if is_list_key(&key)
                        && let Some(texts) =
                            items.iter().map(|item| item.get_ref().as_str()).collect::<Option<Vec<_>>>() =>
                {
                    texts.join(",")
                }
                DeValue::Array(_) if key.starts_with("outbox") && prefix.is_empty() => {
                    let hint = "Start each outbox with [outboxes.NAME], in single brackets";
                    return Err(Error::invalid_config(origin, format!("{key} cannot be a list"), hint));
                }
                DeValue::Array(_) | DeValue::Datetime(_) => {
                    let message = format!("{key} cannot be a list or a date");
                    return Err(Error::invalid_config(origin, message, "Write one value in quotes"));
                }
            };
            entries.push(Entry { key, value, origin });
        }
        Ok(())
    }

    fn format_location(&self, offset: usize) -> String {
        format!("{}:{}", self.path, self.line_end_offsets.partition_point(|end| *end < offset) + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sections_and_lists_are_flattened_with_line_numbers() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let path = file.path().to_str().unwrap();
        std::fs::write(path, "\u{feff}max_attempts = 3\n\n[changes]\ntables = [\"a\", \"b\"]\n").unwrap();
        let format_entry = |Entry { key, value, origin }| format!("{key}={value} at {origin}");
        let mut entries: Vec<String> = read(path).unwrap().into_iter().map(format_entry).collect();
        entries.sort();
        assert_eq!(entries, [format!("changes.tables=a,b at {path}:4"), format!("max_attempts=3 at {path}:1")]);
    }
}
