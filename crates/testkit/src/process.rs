//! A child process that cannot outlive the test run.

use std::cell::RefCell;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::Once;
use std::sync::mpsc::RecvTimeoutError;

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process, test_kill_process};
use serde_json::{Value, json};

use crate::log_records::{has_fields, parse_log_records};
use crate::{TEST_TIMEOUT, wait_until};

/// How much of a process's log is printed when a test fails.
const LOG_TAIL_LINE_COUNT: usize = 40;

/// A running program whose output goes to a log file.
pub struct Process {
    child: Child,
    pid: Pid,
    log_path: PathBuf,
}

impl Process {
    /// Starts `command` under a supervisor script, and writes its standard output and standard error to `log_path`.
    pub fn spawn(command: &Command, log_path: &Path) -> Self {
        install_panic_hook();
        let mut supervisor = Command::new("bash");
        supervisor.args(["-c", SUPERVISOR_SCRIPT, "supervisor"]).arg(command.get_program()).args(command.get_args());
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => supervisor.env(name, value),
                None => supervisor.env_remove(name),
            };
        }
        if let Some(directory) = command.get_current_dir() {
            supervisor.current_dir(directory);
        }
        supervisor.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create(log_path).unwrap());
        let mut child = supervisor.spawn().unwrap();
        let mut pid = String::new();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut pid).unwrap();
        let pid = Pid::from_raw(pid.trim().parse().unwrap()).unwrap();
        Self { child, pid, log_path: log_path.to_owned() }
    }

    /// The process id of the program, not of its supervisor.
    pub fn pid(&self) -> i32 {
        self.pid.as_raw_pid()
    }

    /// Returns the peak resident set size.
    pub fn read_peak_memory_megabytes(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        kibibytes.trim().trim_end_matches(" kB").parse::<u64>().unwrap() * 1024 / 1_000_000
    }

    /// Sends `signal`. Panics if the process has exited.
    pub fn send_signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "the process has already ended:\n{}", self.read_log());
        kill_process(self.pid, signal).unwrap();
    }

    /// Returns whether the process has not exited yet.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits for the process to exit. Returns its exit status, which is 128 plus the signal number if a signal killed
    /// it.
    pub fn wait(&mut self) -> i32 {
        wait_until("the process ends", || !self.is_running());
        self.child.wait().unwrap().code().unwrap()
    }

    /// Sends `signal`, waits for the process to exit, and returns its exit status.
    pub fn signal_and_wait(&mut self, signal: Signal) -> i32 {
        self.send_signal(signal);
        self.wait()
    }

    /// Returns the standard output and standard error so far.
    pub fn read_log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log_path).unwrap_or_default()).into_owned()
    }

    /// Returns the JSON log records so far whose `code` field is `code`.
    pub fn list_records(&self, code: &str) -> Vec<Value> {
        parse_log_records(&self.read_log()).into_iter().filter(|record| record["code"] == code).collect()
    }

    /// Waits for a JSON log record whose `code` field is `code`, and returns the first.
    #[track_caller]
    pub fn wait_for_code(&self, code: &str) -> Value {
        self.wait_for_record(json!({ "code": code }))
    }

    /// Waits for a JSON log record that has all of `fields`, and returns the first.
    #[track_caller]
    pub fn wait_for_record(&self, fields: Value) -> Value {
        let find_record = |log: &str| parse_log_records(log).into_iter().find(|record| has_fields(record, &fields));
        self.wait_for_match(&fields.to_string(), find_record)
    }

    /// Waits until the log contains `text`. It is for text that outboxd does not choose, such as a server's.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        self.wait_for_match(text, |log| log.contains(text).then_some(()));
    }

    /// Waits until `find` returns a value for the log. Panics if the process exits first.
    #[track_caller]
    fn wait_for_match<T>(&self, description: &str, find: impl Fn(&str) -> Option<T>) -> T {
        let mut found = None;
        wait_until(&format!("the log contains {description}"), || {
            let is_alive = test_kill_process(self.pid).is_ok();
            found = find(&self.read_log());
            assert!(is_alive || found.is_some(), "the process ended before its log contained {description}");
            found.is_some()
        });
        found.unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.read_log();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!(
                "--- {}\n{}",
                self.log_path.display(),
                lines[lines.len().saturating_sub(LOG_TAIL_LINE_COUNT)..].join("\n")
            );
            PANIC_MESSAGE.with_borrow(|message| eprintln!("--- the test {message}"));
        }
        // `wait` first closes the supervisor's standard input, which makes it kill the program.
        let _ = self.child.wait();
    }
}

thread_local! {
    static PANIC_MESSAGE: RefCell<String> = RefCell::default();
}

/// Saves each panic message so that it can be printed again after the process logs. Some CI systems keep only the end
/// of the output, from which the logs would displace the message.
fn install_panic_hook() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let previous_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANIC_MESSAGE.set(panic.to_string());
            previous_hook(panic);
        }));
    });
}

/// Runs `command` to completion, and kills it after [`TEST_TIMEOUT`].
pub fn run_with_timeout(command: &mut Command) -> Output {
    let child = command.spawn().unwrap();
    let pid = Pid::from_child(&child);
    // The sender is dropped when this function returns, which ends the watchdog thread.
    let (_sender, receiver) = std::sync::mpsc::channel::<()>();
    std::thread::spawn(move || {
        if receiver.recv_timeout(TEST_TIMEOUT) == Err(RecvTimeoutError::Timeout) {
            let _ = kill_process(pid, Signal::KILL);
        }
    });
    child.wait_with_output().unwrap()
}

/// Runs a program, prints its process id, and kills it when standard input closes. The pipe closes even when `Drop`
/// does not run, as for a static or a killed test.
const SUPERVISOR_SCRIPT: &str = r#"
exec 3<&0
"$@" >&2 </dev/null 3<&- &
program=$!
echo $program
{ read -r _ <&3; kill -KILL $program; } >/dev/null 2>&1 &
watcher=$!
wait $program 2>/dev/null
status=$?
kill $watcher 2>/dev/null
exit $status
"#;
