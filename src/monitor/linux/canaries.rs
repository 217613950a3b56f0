//! A canary for each hooked function. A forked child inherits them with the patches.

use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::*};

use super::system::Linux;
use crate::monitor::fast_path::PatchCanary;
use crate::monitor::patches::Patches;

static CANARIES: AtomicPtr<Vec<PatchCanary>> = AtomicPtr::new(ptr::null_mut());

/// Empty until libc is patched. Async-signal-safe.
pub(super) fn all() -> &'static [PatchCanary] {
    // SAFETY: it is null or leaked.
    unsafe { CANARIES.load(Acquire).as_ref() }.map_or(&[], Vec::as_slice)
}

pub(super) fn publish(canaries: Vec<PatchCanary>) {
    CANARIES.store(Box::into_raw(Box::new(canaries)), Release);
}

impl Patches for Linux {
    fn hooks_are_intact(&self) -> bool {
        all().iter().fold(0, |changed, canary| changed | canary.difference()) == 0
    }

    fn canaries(&self) -> [PatchCanary; 2] {
        all().first_chunk().copied().unwrap_or([PatchCanary::none(); 2])
    }
}
