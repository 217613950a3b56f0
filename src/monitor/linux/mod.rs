//! The real system: libc's hooks, userfaultfd, and the process's one observer.

mod census;
mod hooks;
pub(super) mod ladder;
mod maps;
mod pinned_pages;
mod process;
mod reader;
mod self_test;
mod session;
mod system;
mod userfaultfd;
