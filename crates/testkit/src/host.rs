//! The resources of the test host: directories, loopback ports and installed programs.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

/// A directory that is deleted when it is dropped or the test run ends.
pub struct TempDir {
    path: PathBuf,
    _cleanup_process: std::process::Child,
}

impl TempDir {
    /// Creates an empty directory under [`get_servers_directory`].
    pub fn new() -> Self {
        let parent = get_servers_directory().join("run");
        std::fs::create_dir_all(&parent).unwrap();
        let path = tempfile::tempdir_in(parent).unwrap().keep();
        // Servers that refuse to run as root run as another user, which also needs access.
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
        // Ctrl-C and `timeout` signal the whole process group, so the cleanup process ignores those signals.
        let script = r#"trap '' INT TERM HUP; read -r _; for _ in 1 2 3; do sleep 1; rm -rf "$0" && break; done"#;
        let mut cleanup_command = Command::new("bash");
        cleanup_command.args(["-c", script]).arg(&path).stdin(std::process::Stdio::piped());
        cleanup_command.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null());
        Self { path, _cleanup_process: cleanup_command.spawn().unwrap() }
    }

    /// The path of the directory.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Default for TempDir {
    fn default() -> Self {
        Self::new()
    }
}

/// Returns the directory in which `scripts/install` keeps programs between runs.
pub fn get_servers_directory() -> PathBuf {
    std::env::var_os("OUTBOXD_SERVERS").map_or_else(|| "/var/tmp/outboxd-servers".into(), PathBuf::from)
}

/// Returns a free port below the kernel's ephemeral range, so that it stays free while a server restarts.
pub fn find_free_port() -> u16 {
    static NEXT_PORT_OFFSET: AtomicU16 = AtomicU16::new(0);
    const MIN_PORT: u16 = 10_000;
    const PORT_RANGE_COUNT: u32 = 100;
    const PORT_RANGE_SIZE: u16 = 200;
    // The process id selects a range, so that concurrent test processes rarely try the same ports.
    let first_port = MIN_PORT + (std::process::id() % PORT_RANGE_COUNT) as u16 * PORT_RANGE_SIZE;
    loop {
        let port = first_port + NEXT_PORT_OFFSET.fetch_add(1, Ordering::Relaxed);
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

/// Runs `command` to completion and returns its standard output. Panics if it fails.
pub fn capture_stdout(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}; run scripts/install servers"));
    assert!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Resolves `path` in the directory that `scripts/install servers` installs into. Panics if it does not exist.
pub fn get_installed_path(path: &str) -> PathBuf {
    let path = get_servers_directory().join("opt").join(path);
    assert!(path.exists(), "{} is missing; run scripts/install servers", path.display());
    path
}

/// Returns the path of the `outboxd` binary that was built with the running test, or else `OUTBOXD_TEST_BINARY`.
/// Another binary, such as a release, shows whether a test fails without its fix.
pub fn find_outboxd_binary() -> PathBuf {
    if let Some(path) = std::env::var_os("OUTBOXD_TEST_BINARY") {
        return path.into();
    }
    let test_binary = std::env::current_exe().unwrap();
    let mut candidates = test_binary.ancestors().map(|directory| directory.join("outboxd"));
    candidates.find(|path| path.is_file()).expect("outboxd has not been built; run the tests with scripts/test")
}
