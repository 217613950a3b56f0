//! A parallel loop on threads that last as long as it does.

use std::mem;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::thread::{BareThread, REGISTRAR_STACK};

/// Joins them even if the caller unwinds.
struct Helpers(Vec<BareThread>);

impl Drop for Helpers {
    fn drop(&mut self) {
        self.0.drain(..).for_each(BareThread::join);
    }
}

/// Calls `task` with each index below `count`, on up to `threads` threads. The caller's is one of them, and
/// does it all if the system refuses the others.
pub(crate) fn for_each(count: usize, threads: usize, task: impl Fn(usize) + Sync) {
    let next = AtomicUsize::new(0);
    let take = || Some(next.fetch_add(1, Relaxed)).filter(|index| *index < count);
    let work: &(dyn Fn() + Sync) = &|| std::iter::from_fn(take).for_each(&task);
    // SAFETY: the helpers are joined before `work` goes.
    let lasting = unsafe { mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(work) };
    let mut helpers = Helpers(Vec::with_capacity(threads));
    let spawn = |_| BareThread::spawn_with_stack(c"pincache-piece", REGISTRAR_STACK, lasting).ok();
    helpers.0.extend((1..threads.min(count)).map_while(spawn));
    work();
}
