//! Replaces this process with the program, which must not be able to tell that we came first.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{io, mem, ptr};

use nix::libc;

use super::environment::Environment;

/// The statuses of a shell, and of `env`.
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

static IGNORED_SIGPIPE: AtomicBool = AtomicBool::new(false);
static WAS_CLOSED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];

/// Runs before Rust's runtime, which ignores `SIGPIPE` and opens the standard descriptors that are closed.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_WHAT_WAS_INHERITED: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: zeroes are a valid `sigaction`, and the call only fills it in.
        let action = unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(libc::SIGPIPE, ptr::null(), &mut action);
            action
        };
        IGNORED_SIGPIPE.store(action.sa_sigaction == libc::SIG_IGN, Relaxed);
        for (fd, was_closed) in (0..).zip(&WAS_CLOSED) {
            // SAFETY: it takes no pointer and changes nothing.
            was_closed.store(unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0, Relaxed);
        }
    }
    note
};

fn restore_what_was_inherited() -> io::Result<()> {
    if IGNORED_SIGPIPE.load(Relaxed) {
        // SAFETY: it installs no handler.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    }
    for (fd, _) in (0..).zip(&WAS_CLOSED).filter(|(_, was_closed)| was_closed.load(Relaxed)) {
        // SAFETY: the descriptor stays open for as long as this program runs.
        unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
    Ok(())
}

/// Returns only if the program could not be started.
pub fn become_program(program: &OsStr, arguments: &[OsString], changes: &Environment) -> ExitCode {
    let mut command = Command::new(program);
    for (name, value) in &changes.0 {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    // SAFETY: it makes only async-signal-safe calls, and there is no fork.
    let error = unsafe { command.args(arguments).pre_exec(restore_what_was_inherited) }.exec();
    eprintln!("pincache: cannot run {}: {error}", program.display());
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE })
}
