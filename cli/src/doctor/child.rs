//! A forked child that only exists, and so shares its parent's pages.

use std::io::{self, PipeWriter, Read};

use anyhow::{Context, Result};
use nix::libc;
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork};

/// The child ends when this is dropped, or when its parent dies.
pub struct Child {
    pid: Pid,
    lifeline: Option<PipeWriter>,
}

impl Child {
    pub fn fork() -> Result<Self> {
        let (mut end, lifeline) = io::pipe().context("cannot make a pipe")?;
        // SAFETY: the child only closes, reads and exits, which is async-signal-safe.
        match unsafe { fork() }.context("cannot fork")? {
            ForkResult::Parent { child } => Ok(Self { pid: child, lifeline: Some(lifeline) }),
            ForkResult::Child => {
                drop(lifeline);
                let _ = end.read_exact(&mut [0]);
                // SAFETY: it runs none of the parent's handlers.
                unsafe { libc::_exit(0) }
            }
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.lifeline = None;
        let _ = waitpid(self.pid, None);
    }
}
