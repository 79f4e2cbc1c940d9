//! Several outboxes in one config file. Each `[outboxes.NAME]` section inherits the top-level settings.

use outboxd_core::Error;
use outboxd_relay::{Result, normalize_name};

use super::{Settings, keys};

/// The prefix of the environment variables that apply to one section.
pub const SECTION_VARIABLE_PREFIX: &str = "OUTBOXD_OUTBOXES_";

impl Settings {
    /// Returns the settings of each selected outbox. There is at least one.
    pub fn resolve_outboxes(&self) -> Result<Vec<Self>> {
        let selected_name = self.get_string("outbox");
        let is_selected = |name: &&String| {
            selected_name.as_ref().is_none_or(|selected_name| normalize_name(selected_name) == normalize_name(name))
        };
        let names: Vec<&String> = self.sections.keys().filter(is_selected).collect();
        let mut outboxes: Vec<Self> = match (names.as_slice(), selected_name) {
            ([], None) => Ok(vec![Self { values: self.values.clone(), ..Self::default() }]),
            ([], Some(name)) => {
                let message = format!("the config file has no section [outboxes.{name}]");
                let hint = if self.sections.is_empty() {
                    "Leave the setting out; --table names the outbox's table".into()
                } else {
                    format!("Use one of {}", Vec::from_iter(self.sections.keys().cloned()).join(", "))
                };
                Err(Error::invalid_config("outbox", message, hint))
            }
            _ => names.iter().map(|name| self.merge_section(name, names.len() > 1)).collect(),
        }?;
        for outbox in &mut outboxes {
            outbox.expand_variables()?;
        }
        Ok(outboxes)
    }

    /// Splits a variable's `name` into the key prefix `outboxes.NAME.` and the name without that section. The prefix is
    /// empty if the variable is for no section.
    pub(super) fn split_section_variable(&self, name: &str) -> (String, String) {
        let match_section = |section: &String| {
            let rest =
                name.strip_prefix(SECTION_VARIABLE_PREFIX)?.strip_prefix(&section.replace('-', "_").to_uppercase())?;
            let variable = format!("OUTBOXD_{}", rest.strip_prefix('_')?);
            let key = keys::parse_variable_name(&variable)?;
            let is_known = keys::resolve_secret_file_key(&key).or(keys::resolve_key(&key)).is_some();
            Some((is_known, section.len(), format!("outboxes.{section}."), variable))
        };
        let best_match = self.sections.keys().filter_map(match_section).max();
        best_match.map_or((String::new(), name.into()), |(.., section, variable)| (section, variable))
    }

    fn merge_section(&self, name: &str, is_one_of_several: bool) -> Result<Self> {
        let mut values = self.values.clone();
        for (key, section_value) in &self.sections[name] {
            match values.get(key).filter(|shared_value| shared_value.layer > section_value.layer) {
                None => {
                    values.insert(key.clone(), section_value.clone());
                }
                // A leftover variable in a shell would give every outbox the same source or destination.
                Some(_) if is_one_of_several && ["database", "table", "broker", "topic"].contains(&&**key) => {
                    let message = format!(
                        "a flag or a variable would replace the {key} that [outboxes.{name}] has in {}",
                        section_value.origin
                    );
                    let hint = format!("Unset it, or choose one with --outbox, or use --set outboxes.{name}.{key}=...");
                    return Err(Error::invalid_config(key, message, hint));
                }
                Some(_) => {}
            }
        }
        Ok(Self { values, section: Some(name.into()), ..Self::default() })
    }
}

/// Rejects two sections that have the same table, or the same `name` and so possibly the same `dedup_id`.
pub fn require_distinct_outboxes(outboxes: &[Settings]) -> Result<()> {
    let valid_sections =
        outboxes.iter().filter_map(|outbox| Some((outbox.section.as_ref()?, outbox.build_config().ok()?)));
    let sections: Vec<_> = valid_sections.collect();
    for (index, (name, config)) in sections.iter().enumerate() {
        for (other_name, other_config) in &sections[..index] {
            let (setting, message) =
                if (&config.database, &config.table) == (&other_config.database, &other_config.table) {
                    ("table", "the database and the table of {}, and each event would go to only one of the two")
                } else if config.name.is_some() && config.name == other_config.name {
                    ("name", "the name of {}, so events of the two could have one dedup_id")
                } else {
                    continue;
                };
            let message = format!("section {name} has {}", message.replace("{}", other_name));
            return Err(Error::invalid_config(setting, message, format!("Give each section a {setting} of its own")));
        }
    }
    Ok(())
}

/// Splits `outboxes.NAME.KEY` into `NAME` and `KEY`. Any other key has no section. The error is a message and a hint.
pub fn split_section_key(key: &str) -> std::result::Result<(Option<&str>, &str), (String, &'static str)> {
    const SECTION_HINT: &str = "Start each outbox with [outboxes.NAME], where NAME has letters, digits, _ and -";
    let Some((prefix, rest)) =
        key.split_once('.').filter(|(prefix, _)| normalize_name(prefix.trim()).starts_with("outbox"))
    else {
        return Ok((None, key));
    };
    let is_valid_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
    match rest.split_once('.') {
        Some((name, key)) if normalize_name(prefix.trim()) == "outboxes" && is_valid_name(name) => {
            Ok((Some(name), key))
        }
        _ => Err((format!("{key} is in no outbox's section"), SECTION_HINT)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Layer;

    #[test]
    fn section_overrides_inherited_value_of_the_same_layer() {
        let mut settings = Settings::default();
        for (key, value) in [("table", "shared"), ("outboxes.a.table", "own"), ("outboxes.b.topic", "paid")] {
            settings.set(key, value, "outboxd.toml:1".into(), Layer::File).unwrap();
        }
        let outboxes = settings.resolve_outboxes().unwrap();
        let tables: Vec<String> = outboxes.iter().filter_map(|outbox| outbox.get_string("table")).collect();
        assert_eq!(tables, ["own", "shared"]);

        settings.set("table", "other", "--table".into(), Layer::Flag).unwrap();
        assert_eq!(settings.resolve_outboxes().err().unwrap().setting(), Some("table"));
    }

    #[test]
    fn section_name_is_split_from_the_key() {
        assert_eq!(split_section_key("outboxes.eu-1.columns.id"), Ok((Some("eu-1"), "columns.id")));
        assert_eq!(split_section_key("columns.id"), Ok((None, "columns.id")));
        for key in ["outbox.a.table", "outboxes.table", "outboxes.a b.table"] {
            assert!(split_section_key(key).is_err(), "{key}");
        }
    }
}
