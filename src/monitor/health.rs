//! Which monitors work now, and stepping down when one stops.

use super::kernel::Kernel;
use super::listeners::Change;
use super::observer::Observer;
use super::status::{HOOKS, USERFAULTFD};
use crate::Region;

impl<K: Kernel> Observer<K> {
    /// The monitors that work now. This is where another library's patch is noticed.
    /// Async-signal-safe.
    pub(super) fn working(&self) -> u64 {
        if self.status.has(HOOKS) && !self.kernel.hooks_are_intact() {
            self.lose(HOOKS);
        }
        self.status.load() & (HOOKS | USERFAULTFD)
    }

    /// Drops everything, since calls may have gone unseen, and only then lets others see the lower rung.
    /// Async-signal-safe.
    #[cold]
    pub(super) fn lose(&self, monitor: u64) {
        self.report_unmapped(Region::EVERYTHING, Change::Possible);
        self.status.clear(monitor);
        // Again, for a miss that still went by the higher rung in deciding what it may cache.
        self.report_unmapped(Region::EVERYTHING, Change::Possible);
    }
}
