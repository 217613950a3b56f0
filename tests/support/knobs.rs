//! What the environment decides: loop lengths, seeds, and whether a test may be skipped.

use std::fmt::Display;
use std::io::Write;
use std::str::FromStr;

/// Starts each line that reports a skip, so that a parent process can pass it on.
pub const SKIPPED: &str = "skipped: ";

/// The value of `PINTEST_<name>`.
pub fn knob<T: FromStr>(name: &str, default: T) -> T {
    match std::env::var(format!("PINTEST_{name}")) {
        Ok(text) => text.parse().unwrap_or_else(|_| panic!("PINTEST_{name}={text} is not valid")),
        Err(_) => default,
    }
}

/// The length of a big loop on this machine.
pub fn scaled(rounds: usize) -> usize {
    (rounds as f64 * knob("SCALE", 1.0)).ceil() as usize
}

pub fn seed() -> u64 {
    knob("SEED", 1)
}

/// Says that a check was left out. For what an old kernel lacks; see also [`required`].
pub fn skip(reason: impl Display) {
    let thread = std::thread::current();
    announce(&format!("{SKIPPED}{}: {reason}", thread.name().unwrap_or("?")));
}

/// Unlike `eprintln!`, this is not swallowed by the test harness.
pub fn announce(line: &str) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}

/// Unwraps a facility that a test needs. Its absence is a skip, or a failure in CI.
pub fn required<T>(facility: &str, attempt: Result<T, impl Display>) -> Option<T> {
    let in_ci = std::env::var("CI").is_ok_and(|value| value == "true");
    match attempt {
        Ok(value) => Some(value),
        Err(error) if in_ci => panic!("CI needs {facility}: {error}"),
        Err(error) => {
            skip(format_args!("needs {facility}: {error}"));
            None
        }
    }
}
