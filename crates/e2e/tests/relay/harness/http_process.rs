//! An outboxd process that serves HTTP, and requests to it.

use std::path::Path;
use std::process::Command;

use outboxd_testkit::http::{Response, send_request};
use outboxd_testkit::process::Process;
use outboxd_testkit::{generate_unique_name, wait_until};

use super::App;

/// A process that was started with `--listen`.
pub struct HttpProcess {
    /// The outboxd process.
    pub process: Process,
    /// The base URL, with a trailing slash.
    pub url: String,
}

impl App {
    /// Spawns outboxd with `arguments`, listening on a free loopback port.
    pub fn spawn_http_process(&self, arguments: &[&str]) -> HttpProcess {
        HttpProcess::start(
            self.build_command(arguments).args(["--listen", "0"]),
            &self.get_path(&generate_unique_name("log")),
        )
    }
}

impl HttpProcess {
    /// Spawns `command`, which must log in JSON, and waits until it has logged its address.
    pub fn start(command: &Command, log_path: &Path) -> Self {
        let process = Process::spawn(command, log_path);
        let address = process.wait_for_code("listening")["address"].as_str().unwrap().to_owned();
        Self { url: format!("http://{address}/"), process }
    }

    /// Sends a GET request for `path`, which has no leading slash.
    pub fn get(&self, path: &str) -> Response {
        send_request(&format!("{}{path}", self.url), &[], None).unwrap()
    }

    /// Waits until `path` responds with `status` and a body that contains `text`.
    #[track_caller]
    pub fn wait_for_response(&self, path: &str, status: u16, text: &str) {
        wait_until(&format!("{path} returns status {status} and {text:?}"), || {
            let response = self.get(path);
            response.status == status && response.body.contains(text)
        });
    }

    /// Returns the sum of the metric `outboxd_{name}` over all outboxes, or `None` if no outbox exports it.
    pub fn read_metric(&self, name: &str) -> Option<f64> {
        let metrics = self.get("metrics").body;
        let prefix = format!("outboxd_{name}{{");
        let values =
            metrics.lines().filter(|line| line.starts_with(&prefix)).map(|line| line.rsplit(' ').next().unwrap());
        values.map(|value| value.parse::<f64>().unwrap()).reduce(|sum, value| sum + value)
    }

    /// Waits until [`Self::read_metric`] returns `value`.
    #[track_caller]
    pub fn wait_for_metric(&self, name: &str, value: f64) {
        wait_until(&format!("{name} is {value}"), || self.read_metric(name) == Some(value));
    }
}
