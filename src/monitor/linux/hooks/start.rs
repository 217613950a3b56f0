//! Starts the hooks for a cache.

use super::patch;
use crate::monitor::linux::process::Process;
use crate::monitor::linux::self_test;
use crate::monitor::status::HOOKS;

/// Patches libc unless that is done, and tells whether the hooks work. It asks the loader, so call
/// it with no lock held.
pub(crate) fn start(process: &Process) -> Result<(), String> {
    patch::install(&patch::locate()?, process.page_size)?;
    let observer = &process.observer;
    if !observer.status.has(HOOKS) {
        self_test::hooks(process)?;
        observer.status.set(HOOKS);
    }
    if observer.working() & HOOKS == 0 {
        return Err("another library has patched libc over the hooks".into());
    }
    Ok(())
}
