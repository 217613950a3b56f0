//! A cache in that world, with the promises checked at every use.

use std::array;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use loom::sync::atomic::AtomicU32;
use loom::thread::{self, JoinHandle};
use pincache::model::{self, Fresh, Observer, Placement};
use pincache::{Access, Builder, Cache, Error, Mode, Registration, Rung};

use crate::memory::PAGES;
use crate::{Device, Memory, Pages, region};

/// The last page was mapped by an inline system call, and the others through libc.
pub const UNHOOKED: Pages = PAGES - 1..PAGES;

/// Clones are the same world.
#[derive(Clone)]
pub struct World {
    /// The cache under test.
    pub cache: Cache<Arc<Device>>,
    /// Its registrar.
    pub device: Arc<Device>,
    /// The kernel.
    pub memory: Memory,
    observer: Option<&'static Observer<Memory>>,
    /// For each page, how many replacements the program knows to be complete.
    replaced: Arc<[AtomicU32; PAGES]>,
}

/// A registration that must still be live when it is dropped.
#[derive(Clone)]
pub struct Held {
    /// `None` once it is revoked.
    registration: Option<Registration<'static, Arc<Device>>>,
    device: Arc<Device>,
}

impl World {
    /// The settings that every model starts from.
    pub fn builder() -> Builder {
        Cache::builder().reaper(false)
    }

    /// With the external monitor, no limits and keys to spare.
    pub fn plain() -> Self {
        Self::new(Self::builder(), u32::MAX, Rung::External)
    }

    /// As [`Self::plain`], with other settings.
    pub fn with(settings: impl FnOnce(Builder) -> Builder) -> Self {
        Self::new(settings(Self::builder()), u32::MAX, Rung::External)
    }

    /// As [`Self::plain`], on a device with this many keys.
    pub fn with_keys(keys: u32) -> Self {
        Self::new(Self::builder(), keys, Rung::External)
    }

    /// As [`Self::plain`], with real monitors on the modelled kernel.
    pub fn on(rung: Rung) -> Self {
        Self::on_with(rung, |cache| cache)
    }

    /// As [`Self::on`], with other settings.
    pub fn on_with(rung: Rung, settings: impl FnOnce(Builder) -> Builder) -> Self {
        Self::new(settings(Self::builder()), u32::MAX, rung)
    }

    fn new(builder: Builder, keys: u32, rung: Rung) -> Self {
        let builder = builder.max_bytes(usize::MAX);
        let memory = Memory::default();
        let device = Arc::new(Device::new(memory.clone(), keys));
        let observer = (rung != Rung::External)
            .then(|| model::observer(memory.clone(), region(0..UNHOOKED.start)));
        let cache = match observer {
            Some(observer) => model::build(builder, device.clone(), observer, rung),
            None => builder.build(device.clone()).unwrap(),
        };
        Self {
            cache,
            device,
            memory,
            observer,
            replaced: Arc::new(array::from_fn(|_| AtomicU32::new(0))),
        }
    }

    /// A second cache with the same budget and device.
    pub fn sibling(&self) -> Self {
        self.sibling_on(Self::builder(), self.device.clone())
    }

    /// A second cache with the same budget.
    pub fn sibling_on_its_own_device(&self) -> Self {
        self.sibling_on(Self::builder(), self.new_device())
    }

    /// The same, and it uses the budget's reaper.
    pub fn sibling_with_the_reaper(&self) -> Self {
        self.sibling_on(Self::builder().reaper(true).flush_before_fork(false), self.new_device())
    }

    fn new_device(&self) -> Arc<Device> {
        Arc::new(Device::new(self.memory.clone(), u32::MAX))
    }

    fn sibling_on(&self, builder: Builder, device: Arc<Device>) -> Self {
        let builder = builder.budget(&self.cache.budget());
        let cache = match self.observer {
            Some(observer) => model::build(builder, device.clone(), observer, self.cache.rung()),
            None => builder.build(device.clone()).unwrap(),
        };
        Self { cache, device, ..self.clone() }
    }

    /// What hooks report to.
    pub fn observer(&self) -> &'static Observer<Memory> {
        self.observer.expect("this world has monitors")
    }

    /// Runs `work` on a new thread.
    pub fn spawn<T: 'static>(&self, work: impl FnOnce(&Self) -> T + 'static) -> JoinHandle<T> {
        let world = self.clone();
        thread::spawn(move || work(&world))
    }

    /// Runs `here` on this thread and `there` on another.
    pub fn race<T>(&self, here: impl FnOnce(&Self) -> T, there: impl FnOnce(&Self) + 'static) -> T {
        let other = self.spawn(there);
        let result = here(self);
        other.join().unwrap();
        result
    }

    /// Runs `work` beside the userfaultfd reader.
    pub fn with_reader(&self, work: impl FnOnce(&Self)) {
        let read = |world: &Self| {
            while world.memory.await_event() {
                world.observer().read_events(|| world.memory.read_event());
            }
        };
        let work_then_stop = |world: &Self| {
            work(world);
            world.memory.stop_reader();
        };
        self.race(work_then_stop, read);
    }

    /// From now on, a request for `pages` must not get the pages that they had before.
    pub fn note_replaced(&self, pages: Pages) {
        self.replaced[pages].iter().for_each(|count| count.store(1, Release));
    }

    /// Replaces `pages`, and reports it as an embedder would.
    pub fn replace(&self, pages: Pages) {
        self.memory.swap(pages.clone());
        self.cache.invalidate(region(pages.clone()));
        self.note_replaced(pages);
    }

    /// Runs `call` inside the hook of a call that unmaps `pages`.
    pub fn hooked_unmap(&self, pages: Pages, call: impl FnOnce()) {
        self.observer().unmapping(region(pages), || {
            call();
            true
        });
    }

    /// Maps `pages` if they are free, through libc or by a raw system call.
    pub fn try_map(&self, pages: Pages, hooked: bool) -> bool {
        let mapped = self.memory.try_map(pages.clone());
        if mapped {
            self.note_replaced(pages.clone());
        }
        if mapped && hooked {
            let (pages, placement) = (region(pages), Placement::Anywhere);
            self.observer().mapped(Fresh { pages, private: true, readable: true, placement });
        }
        mapped
    }

    /// Requests `pages`, and checks that the answer covers them and is not stale.
    pub fn request(&self, pages: Pages, mode: Mode) -> Result<Held, Error> {
        let oldest_allowed: Vec<u32> =
            self.replaced[pages.clone()].iter().map(|count| count.load(Acquire)).collect();
        // SAFETY: no remote right is granted.
        let registration =
            unsafe { self.cache.register_raw(region(pages.clone()), Access::LOCAL_READ, mode) }?;
        let (got, wanted) = (registration.region(), region(pages.clone()));
        assert!(
            got.addr() <= wanted.addr() && wanted.end() <= got.end(),
            "asked for {wanted}, got {got}"
        );
        for (page, oldest_allowed) in pages.zip(oldest_allowed) {
            assert!(
                self.device.version(*registration.handle(), page) >= oldest_allowed,
                "stale key"
            );
        }
        Ok(Held { registration: Some(registration), device: self.device.clone() })
    }

    /// Whether `find` has something for `pages`, which is then released.
    pub fn finds(&self, pages: Pages) -> bool {
        self.cache.find(region(pages), Access::LOCAL_READ).is_some()
    }

    /// An ordinary request, which must succeed.
    pub fn hold(&self, pages: Pages) -> Held {
        self.request(pages, Mode::Cached).unwrap()
    }

    /// Requests and releases.
    pub fn touch(&self, pages: Pages) {
        drop(self.hold(pages));
    }

    /// Caches `pages` and hits them, so that this thread's next request takes the fast path.
    pub fn warm(&self, pages: Pages) {
        let before = self.device.registrations();
        self.touch(pages.clone());
        self.touch(pages);
        assert_eq!(self.device.registrations(), before + 1, "a repeated use is a hit");
    }

    /// With all threads done: nothing is left behind, `pages` are fresh, and closing frees the rest.
    pub fn finish(&self, pages: Pages) {
        // Before anything collects, since that would mend an entry that has lost its mark.
        for page in pages.clone() {
            if let Some(found) = self.cache.find(region(page..page + 1), Access::LOCAL_READ) {
                let oldest_allowed = self.replaced[page].load(Acquire);
                assert!(self.device.version(*found.handle(), page) >= oldest_allowed, "stale key");
            }
        }
        self.cache.collect();
        let stats = self.cache.stats();
        assert_eq!(
            (stats.held.entries, stats.dead.entries, stats.uncached.entries),
            (0, 0, 0),
            "{stats}"
        );
        assert_eq!(u64::from(self.device.live()), stats.idle.entries, "a key has no entry");
        pages.for_each(|page| self.touch(page..page + 1));
        self.cache.close().unwrap();
        assert_eq!(self.device.live(), 0, "a key was never deregistered");
    }
}

impl Held {
    /// The device's key.
    pub fn key(&self) -> usize {
        *self.registration.as_ref().unwrap().handle()
    }

    /// Revokes the registration.
    pub fn revoke(mut self) -> pincache::Revocation {
        self.registration.take().unwrap().revoke()
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // Loom has stopped, and using its atomics now would abort and hide the first message.
            std::mem::forget(self.registration.take());
        } else if self.registration.is_some() {
            assert!(self.device.is_live(self.key()), "a held key was deregistered");
            // Again, so that loom sees a deregistration that is not ordered after this use.
            self.key();
        }
    }
}
