//! Proves that libc's wrappers lead to the hooks, whoever has rewritten them since.

use std::sync::atomic::{AtomicU64, Ordering::*};

use super::wrapper::{self, Wrapper};
use super::{patch, probe};
use crate::monitor::fast_path::PatchCanary;
use crate::monitor::linux::system::Linux;
use crate::monitor::patches::{Patches, Proof};

/// The sum of the first two wrappers' proven words, for hits.
static PROVEN_SUM: AtomicU64 = AtomicU64::new(0);

impl Patches for Linux {
    #[inline]
    fn is_as_proven(&self) -> bool {
        // Acquire pairs with the release in `test`.
        let change = |it: &Wrapper| it.first_word().load(Relaxed) ^ it.proven_word.load(Acquire);
        wrapper::all().iter().fold(0, |changes, wrapper| changes | change(wrapper)) == 0
    }

    fn prove(&self) -> Proof {
        let all @ [munmap, mmap, .., syscall] = wrapper::all() else { return Proof::Failed };
        // Other libraries' replacements all end in `syscall()`.
        let routes_changed = test(syscall, false);
        for wrapper in &all[..all.len() - 1] {
            test(wrapper, routes_changed);
        }
        let [first, second] = [munmap, mmap].map(|wrapper| wrapper.proven_word.load(Relaxed));
        PROVEN_SUM.store(first.wrapping_add(second), Release);
        if wrapper::first_essential_failure().is_some() {
            Proof::Failed
        } else if wrapper::failures().any(|function| function.number == Some(libc::SYS_brk)) {
            Proof::AllButBrk
        } else {
            Proof::Complete
        }
    }

    fn canary(&self) -> PatchCanary {
        match wrapper::all() {
            [munmap, mmap, ..] => {
                PatchCanary::over([munmap.first_word(), mmap.first_word()], &PROVEN_SUM)
            }
            _ => PatchCanary::none(),
        }
    }
}

/// Brings the wrapper's verdict up to date, and tells whether that took a test.
///
/// Unchanged code is not called: a library that is going through the wrappers may be halfway into it.
fn test(wrapper: &Wrapper, even_if_unchanged: bool) -> bool {
    patch::mend(wrapper);
    // Both are read before the test, so that a change during it is still noticed.
    let word = wrapper.first_word().load(Relaxed);
    let digest = wrapper.digest();
    let needed = even_if_unchanged
        || digest != wrapper.proven_digest.load(Relaxed)
        || !wrapper.works.load(Relaxed);
    if needed {
        let function = &wrapper.function;
        // SAFETY: both addresses stand for this function.
        let arrives = |addr| unsafe { probe::arrives(addr, function.number) };
        let works = !wrapper.has_bare_site()
            && arrives(function.code.addr())
            && (function.interposer == function.code.addr() || arrives(function.interposer));
        wrapper.works.store(works, Relaxed);
        // Release, for a child that is forked between these two.
        wrapper.proven_digest.store(digest, Release);
    }
    wrapper.proven_word.store(word, Release);
    needed
}
