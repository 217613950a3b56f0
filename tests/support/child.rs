//! Runs part of a test in a process of its own, under a watchdog.
//!
//! The test binary is started again with only the current test selected. That test then runs
//! from its top, passes over the children with other labels, runs this child's body and exits.

use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use super::knobs::{SKIPPED, announce, knob};

const LABEL_VARIABLE: &str = "PINTEST_CHILD";
/// Not 0, which the harness also returns when it ran no test.
const BODY_FINISHED: i32 = 42;

/// Runs `body` in a new process.
pub fn isolated(body: impl FnOnce()) {
    Child::new("isolated").run(body);
}

pub struct Child {
    label: String,
    command: Command,
    timeout: Duration,
}

impl Child {
    /// The label must be unique within the test.
    pub fn new(label: impl ToString) -> Self {
        let label = label.to_string();
        let mut command = Command::new(std::env::current_exe().unwrap());
        let thread = std::thread::current();
        let test = thread.name().expect("called on the test's own thread");
        command
            .args([test, "--exact", "--include-ignored", "--nocapture"])
            .env(LABEL_VARIABLE, &label)
            .stdout(Stdio::null())
            .stderr(Stdio::piped());
        for (name, _) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"PINCACHE_") {
                command.env_remove(name);
            }
        }
        let timeout = Duration::from_secs(knob("TIMEOUT", 300));
        Self { label, command, timeout }
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn extra_time(mut self, time: Duration) -> Self {
        self.timeout += time;
        self
    }

    /// Returns what the child wrote to stderr, or `None` when this process is another child.
    pub fn run(self, body: impl FnOnce()) -> Option<String> {
        match std::env::var(LABEL_VARIABLE) {
            Ok(label) if label == self.label => {
                body();
                std::process::exit(BODY_FINISHED)
            }
            Ok(_) => None,
            Err(_) => Some(self.supervise()),
        }
    }

    fn supervise(mut self) -> String {
        let mut child = self.command.spawn().expect("the test binary starts");
        let mut pipe = child.stderr.take().unwrap();
        let (sender, receiver) = mpsc::channel();
        std::thread::spawn(move || {
            let mut bytes = Vec::new();
            pipe.read_to_end(&mut bytes).unwrap();
            sender.send(String::from_utf8_lossy(&bytes).into_owned())
        });

        let label = &self.label;
        let Ok(stderr) = receiver.recv_timeout(self.timeout) else {
            child.kill().unwrap();
            child.wait().unwrap();
            let stderr = receiver.recv_timeout(Duration::from_secs(5)).unwrap_or_default();
            panic!("child `{label}` hung for {:?}\n{stderr}", self.timeout);
        };
        let status = child.wait().unwrap();
        assert!(status.code() == Some(BODY_FINISHED), "child `{label}`: {status}\n{stderr}");
        for line in stderr.lines() {
            if line.starts_with(SKIPPED) {
                announce(&format!("{line} ({label})"));
            } else {
                eprintln!("{label}: {line}");
            }
        }
        stderr
    }
}
