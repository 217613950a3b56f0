//! Which monitors work now: stepping down when one stops, and up again when the hooks are proven anew.
//!
//! Other libraries and debuggers rewrite the hooked functions at any time. The first request to notice
//! takes `PROVING` and tests the new code. Nobody waits for it, since the test runs those libraries'
//! hooks, which take their locks. Other requests do without hooks meanwhile.

use super::kernel::Kernel;
use super::listeners::Change;
use super::observer::Observer;
use super::page_map::Fact;
use super::patches::Proof;
use super::status::{ALIVE, BRK_UNSEEN, HOOKS, PROVING, UNPROVEN, USERFAULTFD};
use crate::Region;

const VERDICT: u64 = HOOKS | USERFAULTFD | BRK_UNSEEN;

impl<K: Kernel> Observer<K> {
    /// The monitors that work now, with `BRK_UNSEEN`. This is where a change to libc is noticed and
    /// tested, so it is not async-signal-safe.
    #[inline]
    pub(super) fn working(&self) -> u64 {
        self.proven_status().unwrap_or_else(|| self.review()) & VERDICT
    }

    /// Has the next request drop everything and look at libc's code again. Async-signal-safe.
    pub fn doubt_hooks(&self) {
        self.status.set(UNPROVEN);
    }

    /// The code is checked first: if it matches a proof that is still under way, `HOOKS` is seen clear.
    #[inline]
    fn proven_status(&self) -> Option<u64> {
        let unchanged = self.kernel.is_as_proven();
        let status = self.status.load();
        (unchanged && status & UNPROVEN == 0).then_some(status)
    }

    /// Returns the status that the caller may go by.
    #[cold]
    fn review(&self) -> u64 {
        // In a forked child the proofs belong to the child's own observer.
        if !self.status.has(ALIVE) {
            return 0;
        }
        if !self.status.set_unless(PROVING, PROVING) {
            // The prover may not have dropped the entries yet.
            if self.status.has(HOOKS) {
                self.drop_everything();
            }
            return self.status.load() & USERFAULTFD;
        }
        if self.proven_status().is_none() {
            self.prove_hooks();
        }
        self.status.clear(PROVING);
        self.status.load()
    }

    fn prove_hooks(&self) {
        if self.status.has(HOOKS) {
            self.lose(HOOKS);
        }
        // Before the proof, so that a change during it calls for another.
        self.status.clear(UNPROVEN | BRK_UNSEEN);
        let regained = match self.kernel.prove() {
            Proof::Complete => HOOKS,
            Proof::AllButBrk => HOOKS | BRK_UNSEEN,
            Proof::Failed => return,
        };
        // What was cached without hooks has missed the calls that only they see.
        self.pages.remove(Fact::Unshared, Region::EVERYTHING);
        self.drop_everything();
        self.status.set(regained);
    }

    /// Drops everything, since calls may have gone unseen, and only then lets others see the lower rung.
    /// Async-signal-safe.
    #[cold]
    pub(super) fn lose(&self, monitor: u64) {
        self.drop_everything();
        self.status.clear(monitor);
        // Again, for a miss that still went by the higher rung in deciding what it may cache.
        self.drop_everything();
    }

    fn drop_everything(&self) {
        self.report_unmapped(Region::EVERYTHING, Change::Possible);
    }
}
