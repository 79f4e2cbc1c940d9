//! A private certificate authority and its certificates, generated for each test run.
//!
//! `server` is valid only for `localhost`, so `127.0.0.1` fails host name verification. `client` is for the user
//! `relay`. `untrusted` is for the same user, but is issued by `other-ca`. `legacy` is a server certificate in the
//! oldest X.509 format, with no extensions.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::LazyLock;

use crate::host::{TempDir, capture_stdout};

/// Returns the path of `NAME.pem`, `NAME.key`, `NAME.both` (key and certificate), or the client's key as `client.pk8`
/// (DER) or `client.locked` (encrypted).
pub fn get_path(name: &str) -> String {
    static DIRECTORY: LazyLock<TempDir> = LazyLock::new(generate_certificates);
    DIRECTORY.path().join(name).display().to_string()
}

/// The password of `client.locked`.
pub const KEY_PASSWORD: &str = "key-s3cret";

fn generate_certificates() -> TempDir {
    let directory = TempDir::new();
    let run_openssl = |arguments: String| {
        capture_stdout(Command::new("openssl").args(arguments.split(' ')).current_dir(directory.path()))
    };
    let build_key_request =
        |name: &str, subject: &str| format!("req -newkey rsa:2048 -nodes -keyout {name}.key -subj /CN={subject}");
    for name in ["ca", "other-ca"] {
        run_openssl(format!("{} -x509 -out {name}.pem", build_key_request(name, name)));
    }
    let certificates = [
        ("server", "test-server", "ca", Some("subjectAltName=DNS:localhost")),
        ("client", "relay", "ca", Some("extendedKeyUsage=clientAuth")),
        ("untrusted", "relay", "other-ca", Some("extendedKeyUsage=clientAuth")),
        ("legacy", "localhost", "ca", None),
    ];
    for (name, subject, authority, extension) in certificates {
        std::fs::write(directory.path().join("extensions"), extension.unwrap_or_default()).unwrap();
        let extension_option = if extension.is_some() { " -extfile extensions" } else { "" };
        run_openssl(format!("{} -out request", build_key_request(name, subject)));
        run_openssl(format!(
            "x509 -req -in request -CA {authority}.pem -CAkey {authority}.key -out {name}.pem{extension_option}"
        ));
        let read_file = |extension| std::fs::read(directory.path().join(format!("{name}.{extension}"))).unwrap();
        std::fs::write(directory.path().join(format!("{name}.both")), [read_file("key"), read_file("pem")].concat())
            .unwrap();
    }
    run_openssl("pkcs8 -topk8 -in client.key -nocrypt -outform DER -out client.pk8".into());
    run_openssl(format!("pkcs8 -topk8 -in client.key -passout pass:{KEY_PASSWORD} -out client.locked"));
    for entry in std::fs::read_dir(directory.path()).unwrap() {
        std::fs::set_permissions(entry.unwrap().path(), PermissionsExt::from_mode(0o644)).unwrap();
    }
    directory
}
