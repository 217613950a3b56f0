//! Proves that libc's wrappers lead to the hooks, whoever has rewritten them since.

use std::sync::atomic::{AtomicU64, Ordering::*};

use super::wrapper::{self, Wrapper};
use super::{patch, probe};
use crate::monitor::fast_path::PatchCanary;
use crate::monitor::linux::process::Process;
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
        let mut may_pass = false;
        for wrapper in all {
            let mended = wrapper.exclusion.unless_patching(|| patch::mend(wrapper));
            may_pass |= matches!(mended, Some(Err(libc::EMFILE | libc::ENFILE | libc::ENOMEM)));
        }
        // Other libraries' replacements all end in `syscall()`.
        let routes_changed = test(syscall, false);
        for wrapper in &all[..all.len() - 1] {
            test(wrapper, routes_changed);
        }
        let [first, second] = [munmap, mmap].map(|wrapper| wrapper.proven_word.load(Relaxed));
        PROVEN_SUM.store(first.wrapping_add(second), Release);
        if wrapper::first_essential_failure().is_some() {
            if may_pass {
                Process::current().inspect(|process| process.observer.doubt_hooks());
            }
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
/// Code that another library has writable is not called, since it may be half written. It fails if it
/// needs a test, and that library's next `mprotect` calls for another.
fn test(wrapper: &Wrapper, even_if_unchanged: bool) -> bool {
    // Both are read before the test, so that a change during it is still noticed.
    let word = wrapper.first_word().load(Relaxed);
    let digest = wrapper.digest();
    let needed = even_if_unchanged
        || digest != wrapper.proven_digest.load(Relaxed)
        || !wrapper.works.load(Relaxed);
    if needed {
        let works = wrapper.exclusion.unless_patching(|| leads_to_hooks(wrapper)) == Some(true);
        wrapper.works.store(works, Relaxed);
        // Release, for a child that is forked between these two.
        wrapper.proven_digest.store(digest, Release);
    }
    wrapper.proven_word.store(word, Release);
    needed
}

fn leads_to_hooks(wrapper: &Wrapper) -> bool {
    let function = &wrapper.function;
    let is_interposed = function.interposer != function.code.addr();
    if function.number == Some(libc::SYS_brk) {
        // Every `brk` stores its result where `sbrk` looks for the heap's end. A test call holds none of
        // `malloc`'s locks, so it could store an old one over another thread's.
        return !is_interposed && wrapper.has_only_our_edits();
    }
    // SAFETY: both addresses stand for this function, which is not `brk`.
    let arrives = |addr| unsafe { probe::arrives(addr, function.number) };
    !wrapper.has_bare_site()
        && arrives(function.code.addr())
        && (!is_interposed || arrives(function.interposer))
}
