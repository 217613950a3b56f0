//! Starts the hooks for a cache.

use super::{function, patch, wrapper};
use crate::monitor::linux::process::Process;
use crate::monitor::status::{HOOKS, PROVING, UNPROVEN};
use crate::sync::poll;

/// A cache keeps the monitors that it starts with, so it waits a second or so for another thread's proof
/// or patch.
const POLLS_FOR_A_PROOF: usize = 15_000;

/// Patches libc unless that is done, and tells whether the hooks work. It asks the loader, so call
/// it with no lock held.
pub(crate) fn start(process: &Process) -> Result<(), String> {
    if wrapper::all().is_empty() {
        patch::install(function::locate()?, process.page_size)?;
    }
    let observer = &process.observer;
    observer.status.set_unless(UNPROVEN, HOOKS | PROVING);
    let mut works = false;
    poll(POLLS_FOR_A_PROOF, || {
        let was_busy = observer.status.has(PROVING)
            || wrapper::all().iter().any(|wrapper| wrapper.exclusion.has_patcher());
        works = observer.working() & HOOKS != 0;
        works || !(was_busy || observer.status.has(HOOKS | PROVING | UNPROVEN))
    });
    match wrapper::first_essential_failure() {
        _ if works => Ok(()),
        Some(name) => Err(format!("the self-test of libc's {name:?} did not reach the hook")),
        None => Err("another library is patching libc".into()),
    }
}
