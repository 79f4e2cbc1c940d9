//! Loads settings from the config file, the environment and the command line, and records the origin of each.

mod catalog;
mod debezium;
mod file;
mod keys;
#[cfg(test)]
mod manual;
mod operations;
mod outboxes;
mod tuning;
mod values;

use std::collections::BTreeMap;
use std::error::Error as _;
use std::fmt;
use std::path::Path;

pub use catalog::build_flags;
use catalog::{CONFIG_FLAG, FLAGS, SET_FLAG};
use clap::ArgMatches;
pub use debezium::{BINARY_MODES, CONVERTERS, DECIMAL_MODES, parse_start};
pub use file::read_text_file;
pub use operations::{RETENTION_SECONDS_RANGE, parse_listen_address};
use outboxd_core::Error;
use outboxd_relay::Result;
pub use outboxes::require_distinct_outboxes;

const DEFAULT_CONFIG_PATH: &str = "outboxd.toml";

/// The settings of a process, or of one of its outboxes, as text by canonical key.
#[derive(Default)]
pub struct Settings {
    values: BTreeMap<String, SettingValue>,
    /// The values in each `[outboxes.NAME]` section, by `NAME`.
    sections: BTreeMap<String, BTreeMap<String, SettingValue>>,
    /// The name of the `[outboxes.NAME]` section that these settings were resolved for.
    pub section: Option<String>,
}

impl Settings {
    /// Loads the config file, then the environment variables, then the flags in `matches`.
    pub fn load(&mut self, matches: &ArgMatches) -> Result<()> {
        let config_path = matches.get_one::<String>(CONFIG_FLAG).cloned();
        let config_path = config_path
            .or_else(|| std::env::var(catalog::to_variable_name(CONFIG_FLAG)).ok().filter(|path| !path.is_empty()));
        if let Some(path) =
            config_path.as_deref().or(Path::new(DEFAULT_CONFIG_PATH).exists().then_some(DEFAULT_CONFIG_PATH))
        {
            for file::Entry { key, value, origin } in file::read(path)? {
                self.set(&key, &value, origin, Layer::File)?;
            }
        }
        self.load_variables()?;
        for pair in matches.get_many::<String>(SET_FLAG).into_iter().flatten() {
            let missing_value_error = || {
                Error::invalid_config("--set", "the value of --set has no =", "Write it as --set columns.payload=body")
            };
            let (key, value) = pair.split_once('=').ok_or_else(missing_value_error)?;
            self.set(key, value, "--set".into(), Layer::Flag)?;
        }
        for (key, ..) in FLAGS {
            if let Some(value) = matches.get_one::<String>(key) {
                self.set(key, value, format!("--{}", key.replace('_', "-")), Layer::Flag)?;
            }
        }
        Ok(())
    }

    /// Returns the key and the origin of the setting that `error` is about, if there is one.
    pub fn describe_setting(&self, error: &Error) -> Option<String> {
        let key = error.setting()?;
        match error.source().and_then(|source| source.downcast_ref::<SettingOrigin>()) {
            Some(origin) => Some(format!("{key}, {origin}")),
            None => Some(self.describe_origin(key)),
        }
    }

    /// Returns `key` with where it was set, or else with where it can be set.
    fn describe_origin(&self, key: &str) -> String {
        let variable = catalog::to_variable_name(key);
        match (self.values.get(key), key.split_once('.')) {
            (Some(setting), _) => format!("{key}, from {}", setting.origin),
            (None, _) if keys::resolve_key(key).is_none() => key.into(),
            (None, _) if let Some(section) = &self.section => format!("{key}, under [outboxes.{section}]"),
            (None, Some((section, name))) => {
                format!("{key} (--set {key}=..., {variable}, or {name} under [{section}] in outboxd.toml)")
            }
            (None, None) => format!("{key} (--{}, {variable}, or {key} in outboxd.toml)", key.replace('_', "-")),
        }
    }

    /// Replaces each `${env:NAME}` in the values from the config file. An overridden value is not expanded, so its
    /// variable need not be set.
    fn expand_variables(&mut self) -> Result<()> {
        for (key, setting) in
            self.values.iter_mut().filter(|(_, setting)| setting.layer == Layer::File && !setting.is_from_secret_file)
        {
            let mut expanded = String::new();
            let mut rest = setting.value.as_str();
            while let Some((before, (name, after))) =
                rest.split_once("${env:").and_then(|(before, placeholder)| Some((before, placeholder.split_once('}')?)))
            {
                let to_unset_error = |_| {
                    let message = format!("the variable {name} is not set");
                    build_setting_error(key, &setting.origin, message, "Set it")
                };
                expanded.extend([before, &std::env::var(name).map_err(to_unset_error)?]);
                rest = after;
            }
            setting.value = expanded + rest;
        }
        Ok(())
    }

    fn load_variables(&mut self) -> Result<()> {
        for (name, value) in std::env::vars_os() {
            let name = name.to_string_lossy().into_owned();
            let (section, name_without_section) = self.split_section_variable(&name);
            let Some(key) = keys::parse_variable_name(&name_without_section).filter(|_| !value.is_empty()) else {
                continue;
            };
            // Other programs may use the prefix too, so an unknown name is an error only if it is one edit away from a
            // setting.
            let is_setting = keys::resolve_secret_file_key(&key)
                .or_else(|| keys::resolve_key(&key))
                .or_else(|| keys::find_closest_key(&key, 1))
                .is_some();
            if is_setting || name.starts_with(outboxes::SECTION_VARIABLE_PREFIX) {
                let not_utf8_error =
                    || Error::invalid_config(&name, "the variable's value is not UTF-8", "Set it again as UTF-8 text");
                self.set(&(section + &key), value.to_str().ok_or_else(not_utf8_error)?, name.clone(), Layer::Variable)?;
            }
        }
        Ok(())
    }

    fn set(&mut self, full_key: &str, value: &str, origin: String, layer: Layer) -> Result<()> {
        let build_error = |message: String, hint: String| build_setting_error(full_key, &origin, message, hint);
        let (section, key) =
            outboxes::split_section_key(full_key).map_err(|(message, hint)| build_error(message, hint.into()))?;
        let secret_key = keys::resolve_secret_file_key(key);
        let is_from_secret_file = secret_key.is_some();
        let (canonical_key, value) = match (secret_key, keys::resolve_key(key)) {
            (Some(canonical_key), _) => {
                let text = file::read_text_file(value.trim())
                    .map_err(|message| build_error(message, "Name a file that has the secret as text".into()))?;
                (canonical_key, text.trim_end_matches(['\r', '\n']).to_owned())
            }
            (None, Some(canonical_key)) => (canonical_key, value.to_owned()),
            (None, None) => {
                return Err(build_error(format!("{key} is not a setting"), keys::build_unknown_key_hint(key)));
            }
        };
        if section.is_some() && catalog::PROCESS_WIDE_KEYS.contains(&canonical_key.as_str()) {
            return Err(build_error(
                format!("{canonical_key} is for all outboxes"),
                format!("Put {canonical_key} above the first [section]"),
            ));
        }
        let value = if canonical_key.ends_with("password") { value } else { value.trim().to_owned() };
        let values = section.map_or(&mut self.values, |name| self.sections.entry(name.into()).or_default());
        match values
            .insert(canonical_key.clone(), SettingValue { value, origin: origin.clone(), layer, is_from_secret_file })
        {
            // Within the file or the environment, no order defines which of two values takes precedence.
            Some(previous) if previous.layer == layer && layer != Layer::Flag => {
                let message = format!("{canonical_key} is set twice, first in {}", previous.origin);
                Err(build_setting_error(&canonical_key, &origin, message, "Remove one"))
            }
            _ => Ok(()),
        }
    }
}

/// Creates the error for a value that the caller's `Settings` may not contain, so the error itself carries the `origin`.
fn build_setting_error(key: &str, origin: &str, message: String, hint: impl Into<String>) -> Error {
    Error::invalid_config(key, message, hint).with_source(SettingOrigin(origin.to_owned()))
}

/// The file and line, variable or flag that an invalid value came from. It is attached to an error as its source.
#[derive(Debug)]
struct SettingOrigin(String);

impl fmt::Display for SettingOrigin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "from {}", self.0)
    }
}

impl std::error::Error for SettingOrigin {}

#[derive(Clone)]
struct SettingValue {
    value: String,
    origin: String,
    layer: Layer,
    is_from_secret_file: bool,
}

/// The source of a value, in increasing precedence.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Layer {
    File,
    Variable,
    Flag,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn duplicate_setting_is_reported_with_its_second_origin() {
        for key in ["table", "routes.type.OrderPaid"] {
            let mut settings = Settings::default();
            settings.set(key, "first", "outboxd.toml:1".into(), Layer::File).unwrap();
            let error = settings.set(key, "second", "outboxd.toml:2".into(), Layer::File).unwrap_err();
            assert_eq!(error.setting(), Some(key));
            assert_eq!(Settings::default().describe_setting(&error), Some(format!("{key}, from outboxd.toml:2")));
        }
    }
}
