//! An address space of eight pages, and its userfaultfd.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use loom::sync::atomic::AtomicU32;
use loom::sync::{Condvar, Mutex, MutexGuard};
use pincache::Region;
use pincache::model::{Event, Kernel, Kind, Mapping, Patches, Proof, Refusal};

const BASE: usize = 0x2_0000;
const PAGE: usize = 4096;
pub(crate) const PAGES: usize = 8;

/// Page numbers.
pub type Pages = Range<usize>;

/// The addresses of `pages`.
pub fn region(pages: Pages) -> Region {
    Region::new(BASE + pages.start * PAGE, pages.len() * PAGE)
}

pub(crate) fn pages_of(region: Region) -> Pages {
    let page = |addr: usize| (addr.saturating_sub(BASE) / PAGE).min(PAGES);
    page(region.addr())..page(region.end())
}

#[derive(Clone, Copy, Default)]
struct Page {
    unmapped: bool,
    watched: bool,
    /// Goes up each time another physical page comes to this address.
    version: u32,
}

#[derive(Default)]
struct Space {
    pages: [Page; PAGES],
    unread: Option<Event>,
    reader_may_stop: bool,
}

/// The kernel's side. Its one lock stands for the kernel's own.
#[derive(Clone, Default)]
pub struct Memory(Arc<Shared>);

#[derive(Default)]
struct Shared {
    space: Mutex<Space>,
    changed: Condvar,
    is_shared: OnceLock<()>,
    /// Models in which no other library patches libc are spared its steps.
    libc: OnceLock<Libc>,
}

#[derive(Default)]
struct Libc {
    /// Goes up each time the code changes.
    version: AtomicU32,
    proven_version: AtomicU32,
    /// What a proof would find, if not that all is well.
    routes: Mutex<Option<Proof>>,
}

impl Memory {
    fn lock(&self) -> MutexGuard<'_, Space> {
        self.0.space.lock().unwrap()
    }

    fn wait_until(&self, done: impl Fn(&Space) -> bool) -> MutexGuard<'_, Space> {
        let mut space = self.lock();
        while !done(&space) {
            space = self.0.changed.wait(space).unwrap();
        }
        space
    }

    /// The versions of all pages, unless one of `pages` is unmapped.
    pub(crate) fn pin(&self, pages: Pages) -> Option<[u32; PAGES]> {
        let space = self.lock();
        space.pages[pages]
            .iter()
            .all(|page| !page.unmapped)
            .then(|| space.pages.map(|page| page.version))
    }

    /// Puts new pages in the place of `pages`, with no event.
    pub fn swap(&self, pages: Pages) {
        self.lock().pages[pages].iter_mut().for_each(|page| page.version += 1);
    }

    /// `SHM_REMAP`: new pages that are not watched, with no event.
    pub fn remap_unseen(&self, pages: Pages) {
        for page in &mut self.lock().pages[pages] {
            *page = Page { unmapped: false, watched: false, version: page.version + 1 };
        }
    }

    /// Makes all of it shared anonymous memory. Call it before any thread starts.
    pub fn make_shared(&self) {
        self.0.is_shared.get_or_init(|| ());
    }

    /// Loads a library that may [`patch`](Self::patch) later. Call it before any thread starts.
    pub fn load_peer(&self) {
        self.0.libc.get_or_init(Libc::default);
    }

    /// That library takes libc's functions over, and goes round the hooks.
    pub fn patch(&self) {
        self.rewrite_libc(Proof::Failed);
    }

    /// It changes the functions' first bytes, to code of which a proof finds `routes`.
    pub fn rewrite_libc(&self, routes: Proof) {
        self.reroute(routes);
        self.0.libc.get().unwrap().version.fetch_add(1, Release);
    }

    /// As [`Self::rewrite_libc`], but the first bytes end up the same.
    pub fn reroute(&self, routes: Proof) {
        *self.0.libc.get().unwrap().routes.lock().unwrap() = Some(routes);
    }

    /// `munmap`: the address is free at once, but the call returns only when its event has been read.
    pub fn unmap(&self, pages: Pages) {
        let mut space = self.lock();
        let watched = space.pages[pages.clone()].iter().any(|page| page.watched);
        for page in &mut space.pages[pages.clone()] {
            *page = Page { unmapped: true, watched: false, version: page.version + 1 };
        }
        if watched {
            self.send(space, Event::Unmapped(region(pages)));
        }
    }

    /// `madvise`: the event comes first, and the pages go once it has been read.
    pub fn discard(&self, pages: Pages) {
        let space = self.lock();
        if space.pages[pages.clone()].iter().any(|page| page.watched) {
            self.send(space, Event::Discarding(region(pages.clone())));
        } else {
            drop(space);
        }
        self.swap(pages);
    }

    fn send(&self, mut space: MutexGuard<'_, Space>, event: Event) {
        assert!(space.unread.replace(event).is_none(), "a model sends one event at a time");
        drop(space);
        self.0.changed.notify_all();
        drop(self.wait_until(|space| space.unread.is_none()));
    }

    /// `mmap` of `pages`, if they are free.
    pub fn try_map(&self, pages: Pages) -> bool {
        let mut space = self.lock();
        let pages = &mut space.pages[pages];
        let free = pages.iter().all(|page| page.unmapped);
        pages.iter_mut().filter(|_| free).for_each(|page| page.unmapped = false);
        free
    }

    /// Whether userfaultfd would report on `page`.
    pub fn is_watched(&self, page: usize) -> bool {
        self.lock().pages[page].watched
    }

    /// `poll`. False once the reader is to stop.
    pub(crate) fn await_event(&self) -> bool {
        self.wait_until(|space| space.unread.is_some() || space.reader_may_stop).unread.is_some()
    }

    pub(crate) fn read_event(&self) -> Option<Event> {
        let event = self.lock().unread.take();
        self.0.changed.notify_all();
        event
    }

    pub(crate) fn stop_reader(&self) {
        self.lock().reader_may_stop = true;
        self.0.changed.notify_all();
    }

    fn set_watched(&self, region: Region, watched: bool) {
        let mut space = self.lock();
        let mapped = space.pages[pages_of(region)].iter_mut().filter(|page| !page.unmapped);
        mapped.for_each(|page| page.watched = watched);
    }
}

impl Kernel for Memory {
    /// Neighbouring pages are one mapping unless only some of them are watched.
    fn mapping_at(&self, addr: usize) -> Option<Mapping> {
        let index = pages_of(Region::new(addr, PAGE)).next()?;
        let pages = self.lock().pages;
        let alike = |other: &usize| {
            !pages[*other].unmapped && pages[*other].watched == pages[index].watched
        };
        let start = (0..=index).rev().take_while(alike).last()?;
        let end = (index..PAGES).take_while(alike).last()? + 1;
        let kind = self.0.is_shared.get().map_or(Kind::Private, |()| Kind::SharedAnonymous);
        Some(Mapping { region: region(start..end), kind })
    }

    fn has_hole(&self, pages: Region) -> bool {
        self.pin(pages_of(pages)).is_none()
    }

    fn write_to(&self, _: usize) -> bool {
        true
    }

    /// Like the real one, it passes over holes.
    fn watch(&self, pages: Region) -> Result<(), Refusal> {
        self.set_watched(pages, true);
        Ok(())
    }

    fn unwatch(&self, pages: Region) -> bool {
        self.set_watched(pages, false);
        true
    }

    fn has_unread_event(&self) -> Option<bool> {
        Some(self.lock().unread.is_some())
    }
}

impl Patches for Memory {
    fn is_as_proven(&self) -> bool {
        let unchanged =
            |libc: &Libc| libc.version.load(Relaxed) == libc.proven_version.load(Acquire);
        self.0.libc.get().is_none_or(unchanged)
    }

    fn prove(&self) -> Proof {
        let libc = self.0.libc.get().unwrap();
        let version = libc.version.load(Acquire);
        let routes = libc.routes.lock().unwrap().unwrap_or(Proof::Complete);
        libc.proven_version.store(version, Release);
        routes
    }
}
