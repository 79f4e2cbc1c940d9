//! `ssl-mode` and the related URL parameters, interpreted as MySQL's client and the Java connectors interpret them.

use std::path::PathBuf;
use std::sync::OnceLock;

use mysql_async::{ClientIdentity, OptsBuilder, SslOpts};
use outboxd_core::Error;

use crate::databases::{build_unsupported_parameter_error, reject_unknown_ssl_parameters};
use crate::names::normalize_name;
use crate::tls::{Tls, TlsSettingNames, TlsVerifyMode, format_setup_error};
use crate::{Address, Result};

/// The names of the TLS settings, for error hints.
pub const TLS_SETTING_NAMES: TlsSettingNames =
    TlsSettingNames { ca: "ssl-ca in the URL", client_certificate: "ssl-cert and ssl-key in the URL" };
/// The error message for a server that lacks TLS when it is required.
pub const NO_TLS_MESSAGE: &str = "the server does not offer TLS, and the URL requires it";

/// The TLS configuration of a connection.
#[derive(Clone)]
pub struct ConnectionSecurity {
    /// The verification mode and the certificate files.
    pub tls: Tls,
    /// If false, the connection is unencrypted when the server does not offer TLS.
    pub is_required: bool,
}

impl ConnectionSecurity {
    /// Parses the TLS parameters of `address`. Returns `None` if TLS is disabled.
    pub fn from_address(address: &Address) -> Result<Option<Self>> {
        let invalid_config = |message, hint| Err(Error::invalid_config("database", message, hint));
        let known_ssl_suffixes = "mode ca capath cert key crl crlpath cipher verifyservercert accept";
        reject_unknown_ssl_parameters(address, known_ssl_suffixes)?;
        let get_path = |names| address.get_parameter(names).filter(|path| !path.is_empty()).map(PathBuf::from);
        let ca = get_path(&["sslca", "serversslcert"]);
        let certificate = get_path(&["sslcert"]);
        let mode = address.get_parameter(&["sslmode"]).map(|mode| normalize_name(mode.trim()));
        let (verify, is_required) = match mode.as_deref().unwrap_or_else(|| infer_ssl_mode(address, ca.is_some())) {
            "disabled" | "disable" => return Ok(None),
            "preferred" => (TlsVerifyMode::Disabled, false),
            "required" | "trust" => (TlsVerifyMode::Disabled, true),
            "verifyca" => (TlsVerifyMode::Ca, true),
            "verifyidentity" | "verifyfull" => (TlsVerifyMode::CaAndHostname, true),
            _ => {
                return invalid_config(
                    "the URL's ssl-mode is not known",
                    "Use DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY",
                );
            }
        };
        let is_verifying = verify != TlsVerifyMode::Disabled;
        // Each parameter that outboxd does not support, and whether ignoring it would weaken the security.
        let unsupported_parameters = [
            ("trustCertificateKeyStoreUrl", is_verifying && ca.is_none()),
            ("trustStore", is_verifying && ca.is_none()),
            ("ssl-capath", is_verifying && ca.is_none()),
            ("clientCertificateKeyStoreUrl", certificate.is_none()),
            ("keyStore", certificate.is_none()),
            ("ssl-crl", is_verifying),
            ("ssl-crlpath", is_verifying),
        ];
        if let Some((name, _)) = unsupported_parameters.iter().find(|(name, affects_security)| {
            *affects_security && address.get_parameter(&[&normalize_name(name)]).is_some()
        }) {
            return Err(build_unsupported_parameter_error(
                name,
                "Name files in PEM form with ssl-ca, ssl-cert and ssl-key instead",
            ));
        }
        if verify == TlsVerifyMode::Ca && ca.is_none() {
            let hint = "Add ssl-ca=FILE to the URL, or use ssl-mode=VERIFY_IDENTITY for a public authority";
            return invalid_config("the URL asks to verify the server, and names no CA certificate", hint);
        }
        let key_password = address.get_parameter(&["keypassword"]).map(Into::into);
        let tls = Tls { verify, ca, certificate, key: get_path(&["sslkey"]), key_password, crl: None };
        Ok(Some(Self { tls, is_required }))
    }

    /// Converts the configuration to `mysql_async` options. Clones of one builder share a TLS connector.
    pub fn build_driver_options(&self) -> std::result::Result<OptsBuilder, String> {
        static SHARED_OPTIONS: OnceLock<OptsBuilder> = OnceLock::new();
        let options = OptsBuilder::default().ssl_opts(self.build_ssl_options()?);
        Ok(if self.tls.is_encryption_only() { SHARED_OPTIONS.get_or_init(|| options).clone() } else { options })
    }

    fn build_ssl_options(&self) -> std::result::Result<SslOpts, String> {
        let ca_certificates = self.tls.load_ca_certificates()?;
        let verify = self.tls.verify;
        let roots = ca_certificates.iter().flatten().map(|certificate| certificate.to_der().map(Into::into));
        let pkcs12 = self.tls.build_pkcs12_identity()?;
        Ok(SslOpts::default()
            .with_root_certs(roots.collect::<std::result::Result<_, _>>().map_err(format_setup_error)?)
            .with_disable_built_in_roots(ca_certificates.is_some() || verify == TlsVerifyMode::Disabled)
            .with_danger_accept_invalid_certs(verify == TlsVerifyMode::Disabled)
            .with_danger_skip_domain_validation(verify != TlsVerifyMode::CaAndHostname)
            .with_client_identity(pkcs12.map(|pkcs12| ClientIdentity::new(pkcs12.into()))))
    }
}

/// Derives the mode from the parameters that predate `sslMode`.
fn infer_ssl_mode(address: &Address, has_ca: bool) -> &'static str {
    let is_tls_requested = address.is_parameter_enabled("usessl")
        || address.is_parameter_enabled("requiressl")
        || address.is_parameter_enabled("ssl");
    let is_mariadb = address.scheme == "mariadb";
    match () {
        () if address.get_parameter(&["usessl"]).is_some() && !address.is_parameter_enabled("usessl") => "disabled",
        () if is_mariadb && is_tls_requested && address.is_parameter_enabled("trustservercertificate") => "required",
        () if is_mariadb && is_tls_requested && address.is_parameter_enabled("disablesslhostnameverification") => {
            "verifyca"
        }
        () if is_mariadb && is_tls_requested || address.is_parameter_enabled("sslverifyservercert") => "verifyidentity",
        // The parameters of Go's driver and of Prisma.
        () if address.is_parameter_enabled("tls") || address.get_parameter(&["sslaccept"]) == Some("strict") => {
            "verifyidentity"
        }
        () if has_ca || address.is_parameter_enabled("verifyservercertificate") => "verifyca",
        () if is_tls_requested => "required",
        () => "preferred",
    }
}
