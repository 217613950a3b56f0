//! The patched wrappers, and what was last proven of each. A forked child inherits all of it.
//!
//! Async-signal-safe, but for making and publishing them.

use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering::*};

use super::function::Function;
use crate::monitor::exclusion::PatchExclusion;

/// How many bytes after a site must be unpatched too, to show that no other patch runs across it.
const CLEARANCE: usize = 4;
/// x86-64's breakpoint, which replaces the first byte of an instruction.
const BREAKPOINT: u8 = 0xcc;

static PLANNED: AtomicPtr<Vec<Wrapper>> = AtomicPtr::new(ptr::null_mut());
static WRAPPERS: AtomicPtr<Vec<Wrapper>> = AtomicPtr::new(ptr::null_mut());

/// New bytes for a place in libc's text.
pub(super) struct Edit {
    pub(super) addr: usize,
    pub(super) bytes: Vec<u8>,
}

/// What diverts one system call instruction to its stub.
pub(super) struct Site {
    /// Replaces exactly one instruction, so that no thread is ever in the middle of it.
    pub(super) jump: Edit,
    /// A longer jump in padding nearby, where `jump` cannot reach the stub.
    pub(super) relay: Option<Edit>,
}

pub(super) struct Wrapper {
    pub(super) function: Function,
    /// One for each system call instruction, or none if the code is not recognised.
    pub(super) sites: Vec<Site>,
    /// [`Self::first_word`] and [`Self::digest`] at the last proof, and how that ended.
    pub(super) proven_word: AtomicU64,
    pub(super) proven_digest: AtomicU64,
    pub(super) works: AtomicBool,
    pub(super) exclusion: PatchExclusion,
}

impl Wrapper {
    pub(super) fn new(function: Function, sites: Vec<Site>) -> Self {
        let (proven_word, proven_digest, works, exclusion) = Default::default();
        Self { function, sites, proven_word, proven_digest, works, exclusion }
    }

    /// Whoever takes the function over changes this. Load it only with `Relaxed`, as it is read-only.
    pub(super) fn first_word(&self) -> &'static AtomicU64 {
        // SAFETY: aligned, and in libc's text, which stays mapped.
        unsafe { AtomicU64::from_ptr((self.function.code.addr() & !7) as *mut u64) }
    }

    /// The FNV-1a hash of all its code.
    pub(super) fn digest(&self) -> u64 {
        let code = self.function.current_from(self.function.code.addr());
        code.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        })
    }

    /// The jumps that are not in place, and that would overwrite nobody else's patch.
    pub(super) fn missing_jumps(&self) -> impl Iterator<Item = &Edit> {
        let jumps = self.sites.iter().map(|site| &site.jump);
        jumps.filter(|jump| self.function.is_unpatched(jump.addr, jump.bytes.len() + CLEARANCE))
    }

    /// Whether one of its system call instructions would still run in place. A test call cannot tell,
    /// since it takes only one path through the function.
    pub(super) fn has_bare_site(&self) -> bool {
        self.sites.is_empty()
            || self.sites.iter().any(|Site { jump, .. }| {
                let skip = self.function.current_from(jump.addr).next() == Some(BREAKPOINT);
                let skip = usize::from(skip);
                self.function.is_unpatched(jump.addr + skip, jump.bytes.len() - skip + CLEARANCE)
            })
    }

    /// Whether its code is libc's own with all our jumps in place, but for a breakpoint at its start.
    pub(super) fn has_only_our_edits(&self) -> bool {
        let Self { function, sites, .. } = self;
        let expected = |addr: usize| {
            let mut edits = sites.iter().flat_map(|site| site.relay.iter().chain([&site.jump]));
            let ours = edits.find_map(|edit| edit.bytes.get(addr.checked_sub(edit.addr)?));
            *ours.unwrap_or(&function.original_from(addr)[0])
        };
        let start = function.code.addr() + self.entry_breakpoint_len();
        let mut code = (start..function.code.end()).zip(function.current_from(start));
        !sites.is_empty() && code.all(|(addr, byte)| byte == expected(addr))
    }

    fn entry_breakpoint_len(&self) -> usize {
        let mut code = self.function.current_from(self.function.code.addr());
        match [(); 4].map(|()| code.next().unwrap_or(0)) {
            [BREAKPOINT, _, _, _] if cfg!(target_arch = "x86_64") => 1,
            // `brk #imm16`
            [_, _, 0x20..0x40, 0xd4] if cfg!(target_arch = "aarch64") => 4,
            _ => 0,
        }
    }
}

/// Empty until libc is patched. `munmap` and `mmap` are first, and `syscall()` is last.
pub(super) fn all() -> &'static [Wrapper] {
    // SAFETY: it is null or leaked.
    unsafe { WRAPPERS.load(Acquire).as_ref() }.map_or(&[], Vec::as_slice)
}

/// What [`all`] will be once libc is patched. Empty until the patch begins.
pub(super) fn planned() -> &'static [Wrapper] {
    // SAFETY: it is null or leaked.
    unsafe { PLANNED.load(Acquire).as_ref() }.map_or(&[], Vec::as_slice)
}

pub(super) fn keep_plan(wrappers: Vec<Wrapper>) -> &'static [Wrapper] {
    PLANNED.store(Box::into_raw(Box::new(wrappers)), Release);
    planned()
}

pub(super) fn publish_plan() {
    WRAPPERS.store(PLANNED.load(Acquire), Release);
}

pub(super) fn failures() -> impl Iterator<Item = &'static Function> {
    all().iter().filter(|wrapper| !wrapper.works.load(Relaxed)).map(|wrapper| &wrapper.function)
}

pub(super) fn first_essential_failure() -> Option<&'static CStr> {
    failures().find(|function| function.is_essential()).map(|function| function.name)
}
