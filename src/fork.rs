//! Drops idle and dead registrations before a `fork`. A registrar may have marked their pages
//! `MADV_DONTFORK`, and the child would lack buffers that the program is done transferring.
//!
//! The forking thread may hold a lock that the registrar takes. So it never calls the registrar: it
//! asks each cache's reaper, and waits only while that makes progress.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering::*};
use std::time::{Duration, Instant};
use std::{process, ptr};

use crate::os::OwnPage;
use crate::os::cancel::uncancelled;
use crate::store::Store;
use crate::sync::{AtomicU64, poll, wait_until};

/// A fork goes ahead when the caches have deregistered nothing for this long.
const PATIENCE: Duration = Duration::from_millis(250);
/// Or after this long, since the deregistrations may be other threads' and the reaper stuck.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// How forking threads ask one cache's reaper to flush.
pub(crate) struct FlushRequests {
    store: Arc<Store>,
    asked: AtomicU64,
    served: AtomicU64,
}

impl FlushRequests {
    pub(crate) fn new(store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self { store, asked: AtomicU64::new(0), served: AtomicU64::new(0) })
    }

    /// From now on each fork asks.
    pub(crate) fn subscribe(self: &Arc<Self>) {
        if !CACHES.0.has_handler.swap(true, Relaxed) {
            // SAFETY: libc forgets the handlers if the library is unloaded, and the child's is
            // async-signal-safe.
            let error =
                unsafe { libc::pthread_atfork(Some(before_fork), None, Some(forget_in_child)) };
            CACHES.0.has_handler.store(error == 0, Relaxed);
        }
        with_list(|| false, |list| list.get_or_insert_default().push(self.clone()));
    }

    pub(crate) fn unsubscribe(self: &Arc<Self>) {
        with_list(
            || false,
            |list| {
                list.take_if(|list| {
                    list.retain(|other| !Arc::ptr_eq(other, self));
                    list.is_empty()
                });
            },
        );
    }

    /// The reaper calls this after it has answered its doorbell, which publishes `asked`.
    pub(crate) fn serve(&self, flush: impl FnOnce()) {
        let asked = self.asked.load(Relaxed);
        if asked != self.served.load(Relaxed) {
            flush();
            // Release pairs with `is_served`.
            self.served.store(asked, Release);
        }
    }

    pub(crate) fn ask(&self) {
        self.asked.fetch_add(1, Relaxed);
        self.store.doorbell.ring_urgently();
    }

    pub(crate) fn is_served(&self) -> bool {
        self.served.load(Acquire) == self.asked.load(Relaxed)
    }
}

type List = Vec<Arc<FlushRequests>>;

/// The subscribed caches. A child can inherit the lock held, and may lack the list's pages, so both
/// count only in the process whose id they carry.
struct Caches {
    locked_in: AtomicU32,
    list: AtomicPtr<List>,
    list_made_in: AtomicU32,
    has_handler: AtomicBool,
}

static CACHES: OwnPage<Caches> = OwnPage(Caches {
    locked_in: AtomicU32::new(0),
    list: AtomicPtr::new(ptr::null_mut()),
    list_made_in: AtomicU32::new(0),
    has_handler: AtomicBool::new(false),
});

/// Runs `work` under the list's lock, unless `give_up` comes true first. It neither allocates nor
/// frees, since an allocator's own fork handler may have taken its locks already.
fn with_list(give_up: impl Fn() -> bool, work: impl FnOnce(&mut Option<Box<List>>)) {
    let (caches, process) = (&CACHES.0, process::id());
    let mut is_locked = false;
    poll(usize::MAX, || {
        is_locked = caches.locked_in.swap(process, Acquire) != process;
        is_locked || give_up()
    });
    if !is_locked {
        return;
    }
    let mut list = None;
    let old = caches.list.swap(ptr::null_mut(), Relaxed);
    if caches.list_made_in.swap(process, Relaxed) == process && !old.is_null() {
        // SAFETY: this process made it from a box below, and the swap has taken it.
        list = Some(unsafe { Box::from_raw(old) });
    }
    work(&mut list);
    if let Some(list) = list {
        caches.list.store(Box::into_raw(list), Relaxed);
    }
    caches.locked_in.store(0, Release);
}

/// In a new PID namespace a child can have its parent's id. Async-signal-safe.
extern "C" fn forget_in_child() {
    CACHES.0.list_made_in.store(0, Relaxed);
    CACHES.0.locked_in.store(0, Relaxed);
}

/// It must not allocate, since an allocator's own handler may have taken its lock.
extern "C" fn before_fork() {
    uncancelled(flush_all);
}

fn flush_all() {
    let began = Instant::now();
    let is_late = || began.elapsed() > LONGEST_WAIT;
    // A signal handler that forks may have interrupted the lock's holder.
    with_list(is_late, |caches| {
        let Some(caches) = caches else { return };
        caches.iter().for_each(|cache| cache.ask());
        let is_done = || caches.iter().all(|cache| cache.is_served());
        let progress = || caches.iter().map(|cache| cache.store.unpins.get()).sum::<u64>();
        loop {
            let (before, since) = (progress(), Instant::now());
            wait_until(|| is_done() || since.elapsed() > PATIENCE);
            if is_done() || progress() == before || is_late() {
                return;
            }
        }
    });
}
