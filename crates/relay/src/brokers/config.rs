//! The broker settings, and the parsing and validation that all brokers share.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use outboxd_core::{Error, ErrorKind};

use super::Setting;
use crate::names::normalize_name;
use crate::tls::{DriverFailure, TlsSettingNames};
use crate::{Address, Result, Tls};

/// The names of the broker's TLS settings, for hints.
pub(super) const TLS_SETTING_NAMES: TlsSettingNames =
    TlsSettingNames { ca: "broker_ca", client_certificate: "broker_cert and broker_key" };

/// The address and the settings of a broker.
#[derive(Clone, Default)]
pub struct BrokerConfig {
    /// The broker's URL.
    pub address: Address,
    /// The certificates for TLS connections.
    pub tls: Tls,
    /// The broker-specific settings by full key, such as `redis.wait`.
    pub settings: BTreeMap<String, String>,
}

impl BrokerConfig {
    /// Lists the settings whose keys start with `prefix`, with the prefix removed.
    pub fn list_section<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.settings.iter().filter_map(move |(key, value)| Some((key.strip_prefix(prefix)?, value.as_str())))
    }

    /// Returns the value of `key`. A URL parameter takes precedence over the setting of the same name.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.address.get_parameter(&[&to_parameter_name(key)]).or(self.settings.get(key).map(String::as_str))
    }

    /// Parses the value of `key`, if it is set. An error from `parse` becomes a configuration error with `hint`.
    pub fn parse_setting<T, E: Display>(
        &self,
        key: &str,
        hint: &str,
        parse: impl Fn(&str) -> std::result::Result<T, E>,
    ) -> Result<Option<T>> {
        let Some(text) = self.get(key) else { return Ok(None) };
        match parse(text) {
            Ok(value) => Ok(Some(value)),
            Err(error) => Err(Error::invalid_config(key, format!("{key} is not valid: {error}"), hint)),
        }
    }

    /// Parses the value of `key`, if it is set, as an integer in `range`.
    pub fn parse_number(&self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let hint = format!("Use a whole number from {} to {}", range.start(), range.end());
        self.parse_setting(key, &hint, |text| match text.parse::<usize>() {
            Ok(number) if range.contains(&number) => Ok(number),
            _ => Err(reject_value(format!("{text:?} is not an integer in the allowed range"))),
        })
    }

    /// Parses the value of `key` as a boolean. The default is false.
    pub fn parse_bool(&self, key: &str) -> Result<bool> {
        let value = self.parse_setting(key, "Use true or false", |text| {
            text.to_lowercase().parse::<bool>().map_err(|_| reject_value(format!("{text:?} is not a boolean")))
        })?;
        Ok(value.unwrap_or(false))
    }

    /// Lists the URL's hosts with their ports. Fails if the URL has no host.
    pub fn list_hosts(&self, default_port: u16) -> Result<Vec<(String, u16)>> {
        if self.address.hosts.is_empty() {
            let hint = format!("Write the URL as {}://host:{default_port}", self.address.scheme);
            return Err(Error::invalid_config("broker", "the URL names no host", hint));
        }
        Ok(self.address.hosts.iter().map(|(host, port)| (host.clone(), port.unwrap_or(default_port))).collect())
    }

    /// Fails if the URL has a parameter that is not in `settings`. Ignoring one could drop a request for encryption or
    /// durability.
    pub fn reject_unknown_parameters(&self, settings: &[Setting]) -> Result<()> {
        let known_names: Vec<String> = settings.iter().map(|setting| to_parameter_name(setting.key)).collect();
        let unknown_parameter = self
            .address
            .iter_non_credential_parameters()
            .find(|(name, _)| !known_names.contains(&normalize_name(name)));
        let Some((name, _)) = unknown_parameter else { return Ok(()) };
        let names: Vec<&str> = settings.iter().filter_map(|setting| setting.key.split('.').nth(1)).collect();
        let action = if names.is_empty() { "Remove it".into() } else { format!("Use {}", names.join(", ")) };
        let hint = format!("{action}; certificates go in broker_ca, broker_cert and broker_key");
        Err(Error::invalid_config("broker", format!("the URL's parameter {name} is not known"), hint))
    }

    /// Returns the TLS settings if the URL has `secure_scheme`. Fails if certificates are set for any other scheme.
    pub fn get_tls_for_scheme(&self, secure_scheme: &str) -> Result<Option<Tls>> {
        let is_secure = self.address.scheme == secure_scheme;
        if self.tls.has_files() && !is_secure {
            let message = format!("certificates are given, but {}:// is not encrypted", self.address.scheme);
            return Err(Error::invalid_config("broker", message, format!("Start the URL with {secure_scheme}://")));
        }
        self.check_certificates()?;
        Ok(is_secure.then(|| self.tls.clone()))
    }

    /// Checks that the certificate and key files are readable and valid.
    pub fn check_certificates(&self) -> Result<()> {
        Tls { ca: self.tls.ca.clone(), ..Tls::default() }.check("broker_ca").and(self.tls.check("broker_cert"))
    }
}

/// Creates the error of a parser for [`BrokerConfig::parse_setting`], which adds the setting's key and the hint.
pub(super) fn reject_value(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidConfig, message)
}

/// The code of an error for a login that the broker has refused.
pub(super) const AUTHENTICATION_FAILED_CODE: &str = "authentication_failed";

/// Creates the error for a failed login, with the names of the credential settings appended to `message`.
pub(super) fn create_login_error(message: impl Display) -> Error {
    Error::unavailable(format!("{message} (check the URL's user and password, or broker_user and broker_password)"))
        .with_code(AUTHENTICATION_FAILED_CODE)
}

/// Creates the error of a failed connection attempt, with the hint and the code of a TLS failure if they apply.
/// `driver_message` must be a driver's text, with no hint added.
pub(super) fn create_connect_error(driver_message: String, is_encrypted: bool) -> Error {
    DriverFailure::parse(driver_message).into_login_error(&TLS_SETTING_NAMES, is_encrypted)
}

fn to_parameter_name(key: &str) -> String {
    normalize_name(key.split_once('.').map_or(key, |(_, name)| name))
}
