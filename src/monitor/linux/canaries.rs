//! A canary for each hooked function. A forked child inherits them with the patches.

use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::*};

use crate::monitor::fast_path::PatchCanary;

static CANARIES: AtomicPtr<Vec<PatchCanary>> = AtomicPtr::new(ptr::null_mut());

/// Empty until libc is patched. Async-signal-safe.
pub(super) fn all() -> &'static [PatchCanary] {
    // SAFETY: it is null or leaked.
    unsafe { CANARIES.load(Acquire).as_ref() }.map_or(&[], Vec::as_slice)
}

pub(super) fn publish(canaries: Vec<PatchCanary>) {
    CANARIES.store(Box::into_raw(Box::new(canaries)), Release);
}
