//! TLS through OpenSSL, which the databases' own clients also use, so that the same certificates are accepted.

use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::LazyLock;

use openssl::error::ErrorStack;
use openssl::pkey::{PKey, Private};
use openssl::ssl::{Ssl, SslConnector, SslFiletype, SslMethod, SslVerifyMode, SslVersion};
use openssl::x509::store::{X509Lookup, X509StoreBuilder};
use openssl::x509::verify::X509VerifyFlags;
use openssl::x509::{X509, X509VerifyResult};
use outboxd_core::Error;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_openssl::SslStream;

use crate::read_small_file;

/// The TLS settings of a connection. The files are read for each connection, so a renewed certificate needs no restart.
#[derive(Clone, Default)]
pub struct Tls {
    /// How the server's certificate is verified.
    pub verify: TlsVerifyMode,
    /// The file of CA certificates to trust instead of the system's.
    pub ca: Option<PathBuf>,
    /// The file of certificate revocation lists.
    pub crl: Option<PathBuf>,
    /// The file of the client certificate and its intermediate certificates.
    pub certificate: Option<PathBuf>,
    /// The file of the client's private key. The default is `certificate`.
    pub key: Option<PathBuf>,
    /// The password of the private key.
    pub key_password: Option<String>,
}

/// How a server's certificate is verified.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum TlsVerifyMode {
    /// Any certificate is accepted.
    Disabled,
    /// A trusted CA must have signed the certificate.
    Ca,
    /// A trusted CA must have signed the certificate, and it must match the host name.
    #[default]
    CaAndHostname,
}

/// The names of one client's TLS settings, for use in hints.
pub struct TlsSettingNames {
    /// The name of the CA setting.
    pub ca: &'static str,
    /// The name of the client certificate setting.
    pub client_certificate: &'static str,
}

struct ClientIdentity {
    key: PKey<Private>,
    /// Never empty.
    chain: Vec<X509>,
}

/// A bidirectional byte stream, encrypted or not.
pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

impl Tls {
    /// Whether a CA, client certificate or key file is set.
    pub fn has_files(&self) -> bool {
        self.ca.is_some() || self.certificate.is_some() || self.key.is_some()
    }

    /// Whether TLS is used without verification or files, so that one connector can serve every connection. Building a
    /// connector blocks the thread for tens of milliseconds, because OpenSSL always loads the system's CAs.
    pub(crate) fn is_encryption_only(&self) -> bool {
        self.verify == TlsVerifyMode::Disabled && !self.has_files() && self.crl.is_none()
    }

    /// Validates the files without connecting. An error is attributed to `setting`.
    pub(crate) fn check(&self, setting: &str) -> crate::Result<()> {
        let hint = "Name readable files in PEM form, and give the key's password if it has one";
        self.load_ca_certificates()
            .and(self.load_identity())
            .map(drop)
            .map_err(|message| Error::invalid_config(setting, message, hint))
    }

    /// Reads the certificates in `ca`, if it is set.
    pub(crate) fn load_ca_certificates(&self) -> Result<Option<Vec<X509>>, String> {
        self.ca.as_deref().map(read_certificates).transpose()
    }

    fn load_identity(&self) -> Result<Option<ClientIdentity>, String> {
        let Some(certificate) = &self.certificate else {
            return match &self.key {
                Some(key) => Err(format!("the key {} has no certificate", key.display())),
                None => Ok(None),
            };
        };
        let chain = read_certificates(certificate)?;
        let path = self.key.as_ref().unwrap_or(certificate);
        // With no password at all, OpenSSL would ask for one on the terminal.
        let password = self.key_password.as_deref().unwrap_or_default().replace('\0', "");
        let key = match (path.extension().and_then(|extension| extension.to_str()), password.as_bytes()) {
            (Some("pk8" | "der"), []) => PKey::private_key_from_der(&read_small_file(path)?),
            (Some("pk8" | "der"), password) => {
                PKey::private_key_from_pkcs8_passphrase(&read_small_file(path)?, password)
            }
            (_, password) => PKey::private_key_from_pem_passphrase(&read_small_file(path)?, password),
        };
        let key = key.map_err(|_| format!("{} has no private key, or one with another password", path.display()))?;
        if !chain[0].public_key().is_ok_and(|public_key| public_key.public_eq(&key)) {
            return Err(format!("{} is not the key of {}", path.display(), certificate.display()));
        }
        Ok(Some(ClientIdentity { key, chain }))
    }

    /// Returns the client identity as PKCS #12 with an empty password, for clients that accept no other format.
    #[cfg(any(feature = "mysql", feature = "http"))]
    pub(crate) fn build_pkcs12_identity(&self) -> Result<Option<Vec<u8>>, String> {
        let build_archive = |ClientIdentity { key, chain }| {
            let mut intermediates = openssl::stack::Stack::new()?;
            for certificate in chain.iter().skip(1) {
                intermediates.push(certificate.clone())?;
            }
            openssl::pkcs12::Pkcs12::builder().pkey(&key).cert(&chain[0]).ca(intermediates).build2("")?.to_der()
        };
        self.load_identity()?.map(build_archive).transpose().map_err(format_setup_error)
    }

    /// Returns a connector for these settings. It also verifies the host name, unless [`Self::create_session`] disables
    /// that.
    pub(crate) fn get_connector(&self) -> Result<SslConnector, String> {
        static SHARED_CONNECTOR: LazyLock<Result<SslConnector, String>> =
            LazyLock::new(|| Tls { verify: TlsVerifyMode::Disabled, ..Tls::default() }.build_connector());
        if self.is_encryption_only() { SHARED_CONNECTOR.clone() } else { self.build_connector() }
    }

    fn build_connector(&self) -> Result<SslConnector, String> {
        let ca_certificates = self.load_ca_certificates()?;
        let identity = self.load_identity()?;
        let build = || {
            let mut builder = SslConnector::builder(SslMethod::tls_client())?;
            builder.set_min_proto_version(Some(SslVersion::TLS1_2))?;
            builder.set_read_ahead(true);
            if self.verify == TlsVerifyMode::Disabled {
                builder.set_verify(SslVerifyMode::NONE);
            }
            if let Some(ca_certificates) = ca_certificates {
                let mut store = X509StoreBuilder::new()?;
                for certificate in ca_certificates {
                    store.add_cert(certificate)?;
                }
                builder.set_cert_store(store.build());
            }
            if let Some(crl_path) = &self.crl {
                let store = builder.cert_store_mut();
                store.add_lookup(X509Lookup::file())?.load_crl_file(crl_path, SslFiletype::PEM)?;
                store.set_flags(X509VerifyFlags::CRL_CHECK | X509VerifyFlags::CRL_CHECK_ALL)?;
            }
            if let Some(ClientIdentity { key, chain }) = identity {
                builder.set_certificate(&chain[0])?;
                builder.set_private_key(&key)?;
                for certificate in chain.into_iter().skip(1) {
                    builder.add_extra_chain_cert(certificate)?;
                }
            }
            Ok(builder.build())
        };
        build().map_err(format_setup_error)
    }

    /// Creates the TLS session for one connection to `host`.
    pub(crate) fn create_session(&self, host: &str) -> Result<Ssl, String> {
        let configuration = self.get_connector()?.configure().map_err(format_setup_error)?;
        configuration
            .verify_hostname(self.verify == TlsVerifyMode::CaAndHostname)
            .into_ssl(host)
            .map_err(format_setup_error)
    }

    /// Performs the client's TLS handshake with `host` over `stream`.
    pub(crate) async fn perform_handshake<S: Transport>(&self, stream: S, host: &str) -> Result<SslStream<S>, String> {
        let mut stream = SslStream::new(self.create_session(host)?, stream).map_err(format_setup_error)?;
        let Err(error) = Pin::new(&mut stream).connect().await else { return Ok(stream) };
        let verify_result = stream.ssl().verify_result();
        // OpenSSL also records a failed verification that it was told to ignore.
        if self.verify != TlsVerifyMode::Disabled && verify_result != X509VerifyResult::OK {
            return Err(format!("{OPENSSL_VERIFY_FAILED_REASON}: {verify_result}"));
        }
        Err(format!("the TLS handshake failed: {error}"))
    }
}

/// The cause of a failed connection, as far as TLS may explain it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum FailureCause {
    HostnameMismatch,
    OutsideValidityPeriod,
    ClientCertificateRejected,
    CaUsedAsServerCertificate,
    UnknownIssuer,
    VerificationFailed,
    PlaintextPort,
    Disconnected,
}

impl FailureCause {
    /// Classifies the text of a driver's error, because the drivers share no error type. Each pattern is the wording of
    /// OpenSSL, rustls, a driver, a server or the operating system, and none may rely on outboxd's own.
    fn parse(driver_message: &str) -> Option<Self> {
        const CLIENT_REJECTION_PATTERNS: &[&str] = &[
            "certificate",
            "unknown ca",
            "unknownca",
            "handshake failure",
            "handshakefailure",
            "ssl handshake failed",
        ];
        let lowercase_message = driver_message.to_lowercase();
        let contains_any = |patterns: &[&str]| patterns.iter().any(|pattern| lowercase_message.contains(pattern));
        if contains_any(&["hostname mismatch", "ip address mismatch", "not valid for"]) {
            Some(Self::HostnameMismatch)
        } else if contains_any(&["certificate has expired", "certificate expired", "certificate is not yet valid"]) {
            Some(Self::OutsideValidityPeriod)
        } else if contains_any(&["alert", "client certificate"]) && contains_any(CLIENT_REJECTION_PATTERNS) {
            Some(Self::ClientCertificateRejected)
        } else if contains_any(&["causedasendentity"]) {
            Some(Self::CaUsedAsServerCertificate)
        } else if contains_any(&["local issuer", "self-signed", "self signed", "unknownissuer"]) {
            Some(Self::UnknownIssuer)
        } else if contains_any(&[OPENSSL_VERIFY_FAILED_REASON, "invalid peer certificate"]) {
            Some(Self::VerificationFailed)
        } else if contains_any(&["wrong version number", "packet length too long"]) {
            Some(Self::PlaintextPort)
        } else if contains_any(&["broken pipe", "reset", "closed", "aborted", "eof", "failed to parse"]) {
            Some(Self::Disconnected)
        } else {
            None
        }
    }
}

/// The text of a driver's error, with its TLS cause if it has one.
pub struct DriverFailure {
    message: String,
    cause: Option<FailureCause>,
}

impl DriverFailure {
    /// Classifies `message`, which must be a driver's text with no hint added.
    pub fn parse(message: String) -> Self {
        Self { cause: FailureCause::parse(&message), message }
    }

    /// Whether this is a TLS failure or a closed connection, which is how many servers reject a client certificate.
    pub fn may_involve_tls(&self) -> bool {
        self.cause.is_some()
    }

    /// Converts to a transient error. A TLS failure gets [`TLS_FAILED_CODE`], and a hint that refers to `names`.
    pub fn into_error(self, names: &TlsSettingNames) -> Error {
        let hint = self.cause.and_then(|cause| names.build_hint(cause));
        self.into_error_with_hint(hint)
    }

    /// Like [`Self::into_error`], for a failed login. A server that rejects the client's TLS configuration, or requires
    /// TLS, often just closes the connection.
    pub fn into_login_error(self, names: &TlsSettingNames, is_encrypted: bool) -> Error {
        let hint = match self.cause {
            Some(FailureCause::Disconnected) if is_encrypted => {
                format!("if the server wants a client certificate, give one with {}", names.client_certificate)
            }
            Some(FailureCause::Disconnected) => "if that port speaks TLS, ask for it in the URL".into(),
            _ => return self.into_error(names),
        };
        self.into_error_with_hint(Some(hint))
    }

    /// Like [`Self::into_error`], with the given `hint` or none.
    pub fn into_error_with_hint(self, hint: Option<String>) -> Error {
        let error = Error::unavailable(match hint {
            Some(hint) => format!("{} ({hint})", self.message),
            None => self.message,
        });
        match self.cause {
            None | Some(FailureCause::Disconnected) => error,
            Some(_) => error.with_code(TLS_FAILED_CODE),
        }
    }
}

impl TlsSettingNames {
    fn build_hint(&self, cause: FailureCause) -> Option<String> {
        let Self { ca, client_certificate } = self;
        Some(match cause {
            FailureCause::HostnameMismatch => {
                "connect by a name that the server's certificate lists among its alternative names".into()
            }
            FailureCause::OutsideValidityPeriod => "renew the certificate, or correct the clock".into(),
            FailureCause::ClientCertificateRejected => {
                format!("if the server wants a client certificate, give one that it trusts with {client_certificate}")
            }
            FailureCause::CaUsedAsServerCertificate => {
                "this client does not accept a CA certificate as the server's certificate; issue one from that CA"
                    .into()
            }
            FailureCause::UnknownIssuer => format!("name the authority that signed the server's certificate with {ca}"),
            FailureCause::VerificationFailed => {
                format!("name the certificate's authority with {ca}, and connect by a name that it lists")
            }
            FailureCause::PlaintextPort => "that port does not speak TLS".into(),
            FailureCause::Disconnected => return None,
        })
    }
}

/// Formats an OpenSSL `error` that occurred before the handshake.
pub fn format_setup_error(error: ErrorStack) -> String {
    format!("cannot set up TLS: {error}")
}

/// The code of an error that a TLS handshake or a certificate caused.
pub const TLS_FAILED_CODE: &str = "tls_failed";
/// OpenSSL's reason string for `SSL_R_CERTIFICATE_VERIFY_FAILED`.
const OPENSSL_VERIFY_FAILED_REASON: &str = "certificate verify failed";

fn read_certificates(path: &Path) -> Result<Vec<X509>, String> {
    let certificates =
        X509::stack_from_pem(&read_small_file(path)?).ok().filter(|certificates| !certificates.is_empty());
    certificates.ok_or_else(|| format!("{} has no certificate in PEM form", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn driver_text_is_classified() {
        for (message, expected) in [
            ("certificate verify failed: hostname mismatch", FailureCause::HostnameMismatch),
            ("certificate verify failed: certificate has expired", FailureCause::OutsideValidityPeriod),
            ("certificate verify failed: certificate revoked", FailureCause::VerificationFailed),
            ("sslv3 alert handshake failure", FailureCause::ClientCertificateRejected),
            ("received fatal alert: HandshakeFailure", FailureCause::ClientCertificateRejected),
            ("invalid peer certificate: UnknownIssuer", FailureCause::UnknownIssuer),
            ("wrong version number", FailureCause::PlaintextPort),
        ] {
            assert_eq!(FailureCause::parse(message), Some(expected), "{message}");
        }
    }

    #[test]
    fn handshake_error_prefix_does_not_affect_the_cause() {
        assert_eq!(FailureCause::parse("the TLS handshake failed: tlsv1 alert protocol version"), None);
    }

    #[test]
    fn disconnect_gets_a_hint_only_at_login() {
        let names = TlsSettingNames { ca: "sslrootcert", client_certificate: "sslcert" };
        let parse_disconnect = || DriverFailure::parse("Broken pipe".into());
        assert_eq!(parse_disconnect().into_error(&names).message(), "Broken pipe");
        assert!(parse_disconnect().into_login_error(&names, true).message().ends_with("sslcert)"));
        assert!(parse_disconnect().into_login_error(&names, false).message().ends_with("URL)"));
    }

    #[test]
    fn only_a_tls_failure_gets_the_tls_code() {
        let names = TlsSettingNames { ca: "sslrootcert", client_certificate: "sslcert" };
        for (message, expected_code) in
            [("wrong version number", "tls_failed"), ("Broken pipe", "unavailable"), ("refused", "unavailable")]
        {
            assert_eq!(DriverFailure::parse(message.into()).into_login_error(&names, true).code(), expected_code);
        }
    }
}
