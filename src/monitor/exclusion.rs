//! Keeps a proof away from a function while another library rewrites it.
//!
//! It is Dekker's mutual exclusion, with the prover always giving way: each side raises its own flag and
//! then reads the other's. All four are `SeqCst`, so one sees the other.
//!
//! Async-signal-safe, all of it.

use crate::sync::SeqCst;
use crate::sync::seq_cst::AtomicU64;

/// One function's two flags.
pub struct PatchExclusion {
    patcher: AtomicU64,
    prover: AtomicU64,
}

impl Default for PatchExclusion {
    fn default() -> Self {
        Self { patcher: AtomicU64::new(0), prover: AtomicU64::new(0) }
    }
}

impl PatchExclusion {
    /// Another library has made the function writable. Holds it up until a test under way has ended, or
    /// `nap` gives false.
    pub fn admit_patcher(&self, mut nap: impl FnMut() -> bool) {
        self.patcher.store(1, SeqCst);
        while self.prover.load(SeqCst) != 0 && nap() {}
    }

    /// It has made the function read-only again.
    pub fn dismiss_patcher(&self) {
        self.patcher.store(0, SeqCst);
    }

    pub(super) fn has_patcher(&self) -> bool {
        self.patcher.load(SeqCst) != 0
    }

    /// Runs `test`, unless another library has the function writable. Provers must take turns.
    pub fn unless_patching<T>(&self, test: impl FnOnce() -> T) -> Option<T> {
        self.prover.store(1, SeqCst);
        let result = (!self.has_patcher()).then(test);
        self.prover.store(0, SeqCst);
        result
    }
}
