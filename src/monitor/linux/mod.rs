//! The real system: libc's hooks, userfaultfd, and the process's one observer.

mod hooks;
pub(super) mod ladder;
mod maps;
mod process;
mod self_test;
mod system;
mod userfaultfd;
