//! Several registrations at once, all or nothing.

use std::borrow::Borrow;
use std::num::NonZero;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Engine;
use super::prefault::{LARGE, prefault};
use super::waiting::{RoomWait, Witness};
use crate::budget::Amount;
use crate::entry::thread_id;
use crate::error::{Cause, Shortage};
use crate::os::cancel::NoCancel;
use crate::os::parallel;
use crate::store::Store;
use crate::store::hold::Hold;
use crate::sync::{Mutex, lock, try_collect};
use crate::{Error, Mode, Options, Region};

const MAX_THREADS: usize = 8;
/// For one buffer. More means that its length is garbage.
const MOST_PIECES: usize = 1 << 20;
/// About as many loads as a processor can have waiting for memory.
const PREFETCHED_AT_ONCE: usize = 16;

/// A range that one registration is to serve. `E` is an engine, or a reference to one.
pub(crate) struct Part<E> {
    engine: E,
    /// Its buffer's place in the list.
    pub(crate) buffer: usize,
    pub(crate) region: Region,
    pub(crate) hold: Option<Hold>,
    witness: Option<Arc<Witness>>,
}

/// Its parts are in the order of their buffers, and then of their addresses.
pub(crate) struct List<E> {
    pub(crate) parts: Vec<Part<E>>,
    pub(crate) options: Options,
}

impl<'a> List<&'a Engine> {
    /// Cuts the buffers into parts, and holds those that are hits.
    pub(crate) fn new(
        buffers: impl Iterator<Item = (&'a Engine, Region)>,
        options: Options,
    ) -> Result<Self, Error> {
        let mut list = Self { parts: Vec::new(), options };
        let _ = list.parts.try_reserve(buffers.size_hint().0);
        for (buffer, (engine, whole)) in buffers.enumerate() {
            if whole.len() / MOST_PIECES > engine.policy.longest {
                return Err(Cause::TooManyPieces(whole).into());
            }
            let mut rest = whole;
            while !rest.is_empty() {
                let region = engine.first_part(rest)?;
                list.push(Part { engine, buffer, region, hold: None, witness: None })?;
                rest = Region::between(region.end(), rest.end());
            }
        }
        for parts in list.parts.chunks_mut(PREFETCHED_AT_ONCE) {
            Engine::prefetch(parts.iter().map(|part| (part.engine, part.region)));
            for part in parts {
                part.hold = part.engine.hit(part.region, options)?;
            }
        }
        Ok(list)
    }

    /// The same list, for another thread to complete.
    pub(crate) fn detach(mut self) -> Result<List<Engine>, Error> {
        // While it waits for room it gives up its hits too.
        let may_miss = |part: &&mut Part<_>| part.hold.is_none() || self.options.waits_for_room;
        for part in self.parts.iter_mut().filter(may_miss) {
            part.witness = Some(Arc::new(part.engine.witness(part.region, &self.options)?));
        }
        let own = |Part { engine, buffer, region, hold, witness }: Part<&Engine>| Part {
            engine: engine.clone(),
            buffer,
            region,
            hold,
            witness,
        };
        let parts = try_collect(self.parts.drain(..).map(own)).ok_or(Cause::NoMemoryForRequest)?;
        Ok(List { parts, options: self.options })
    }
}

impl<E> List<E> {
    fn push(&mut self, part: Part<E>) -> Result<(), Error> {
        self.parts.try_reserve(1).map_err(|_| Cause::NoMemoryForRequest)?;
        self.parts.push(part);
        Ok(())
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.parts.iter().all(|part| part.hold.is_some())
    }
}

/// A list that is given up may belong to a progress thread.
impl<E> Drop for List<E> {
    fn drop(&mut self) {
        self.parts.drain(..).filter_map(|part| part.hold).for_each(Hold::release_later);
    }
}

impl<E: Borrow<Engine> + Clone + Send + Sync> List<E> {
    fn missing(&self) -> impl Iterator<Item = &Part<E>> + Clone {
        self.parts.iter().filter(|part| part.hold.is_none())
    }

    /// A range that the program may have freed since the list was made.
    pub(crate) fn freed_part(&self) -> Option<Region> {
        self.parts.iter().find(|part| part.is_freed()).map(|part| part.region)
    }

    /// As [`Self::attempt`], and waits for room if the options say so.
    pub(crate) fn complete(&mut self) -> Result<(), Error> {
        let mut pace = RoomWait::default();
        loop {
            match self.attempt() {
                Err((error, engine)) if engine.borrow().should_wait(&self.options, &error) => {
                    let _no_cancel = NoCancel::new();
                    pace.wait(&engine.borrow().budget, || false);
                }
                result => return result.map_err(|(error, _)| error),
            }
        }
    }

    /// Gives each part a registration, or else none. The error comes with the cache that gave it.
    pub(crate) fn attempt(&mut self) -> Result<(), (Error, E)> {
        if self.is_complete() {
            return Ok(());
        }
        let _no_cancel = NoCancel::new();
        let result = self.check_size().and_then(|()| {
            self.register_large_parts();
            self.register_the_rest()
        });
        if result.is_err() {
            self.parts.iter_mut().for_each(|part| part.hold = None);
        }
        result
    }

    /// Refuses a list that can never fit, before it has evicted anything.
    fn check_size(&self) -> Result<(), (Error, E)> {
        let mut parts = try_collect(self.parts.iter()).unwrap_or_default();
        parts.sort_unstable_by_key(|part| {
            let Engine { budget, store, .. } = part.engine.borrow();
            (Arc::as_ptr(budget), Arc::as_ptr(store), part.region.addr())
        });
        for of_budget in parts.chunk_by(|one, other| one.has_budget_of(other)) {
            let (mut bytes, mut counted) = (0usize, (None, 0));
            let bounds = of_budget[0].engine.borrow().budget.bounds();
            let limit = bounds.map_or(usize::MAX, |bounds| bounds.hard.bytes);
            for part in of_budget.iter().filter(|part| limit != usize::MAX && part.is_on_host()) {
                // Parts of one cache that overlap may share their registration.
                let store = Some(Arc::as_ptr(&part.engine.borrow().store));
                let from = if counted.0 == store { counted.1 } else { 0 };
                let new = Region::between(part.region.addr().max(from), part.region.end());
                bytes = bytes.saturating_add(new.len());
                counted = (store, part.region.end().max(from));

                if bytes > limit {
                    let error =
                        part.engine.borrow().never_fits(part.region, Shortage::Bytes(limit));
                    return Err((error, part.engine.clone()));
                }
            }
        }
        Ok(())
    }

    /// Most of the time of a pin goes into faulting pages in, which threads can share. What fails here is
    /// tried again in turn, where an error cannot be due to the list's other attempts.
    fn register_large_parts(&mut self) {
        let is_large = |part: &&Part<E>| part.region.len() >= LARGE;
        // On other threads a registrar's requests would not be known for reentrant.
        if !self.missing().any(|part| is_large(&part)) || thread_id::in_callback() {
            return;
        }
        let threads = std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
        let ranges =
            self.missing().map(|part| (part.engine.borrow(), part.region, part.witness.as_deref()));
        prefault(ranges, self.options.access, threads);

        let options = self.options;
        let parts = self.parts.iter_mut().filter(|part| {
            part.hold.is_none() && is_large(&&**part) && part.engine.borrow().takes_any_request()
        });
        let tasks = try_collect(parts.map(Mutex::new)).unwrap_or_default();
        let failures = AtomicUsize::new(0);
        if tasks.len() > 1 {
            // A registrar may spend its time waiting for a device.
            parallel::for_each(tasks.len(), threads.max(2), |index| {
                let Part { engine, region, hold, witness, .. } = &mut **lock(&tasks[index]);
                if failures.load(Relaxed) == 0 {
                    *hold = (*engine).borrow().attempt(*region, &options, witness.as_deref()).ok();
                    failures.fetch_add(hold.is_none().into(), Relaxed);
                }
            });
        }
    }

    fn register_the_rest(&mut self) -> Result<(), (Error, E)> {
        let count = self.parts.len();
        let result = (0..count).try_for_each(|mut index| {
            // The part may be cut further, and its rest appended.
            while self.parts.get(index).is_some_and(|part| part.hold.is_none()) {
                let next = self.parts.len();
                self.register(index).map_err(|error| {
                    let failed = &self.parts[index];
                    (self.blame(failed, error), failed.engine.clone())
                })?;
                index = next;
            }
            Ok(())
        });
        if self.parts.len() > count {
            self.parts.sort_unstable_by_key(|part| (part.buffer, part.region.addr()));
        }
        result
    }

    fn register(&mut self, index: usize) -> Result<(), Error> {
        let Part { engine, buffer, region: whole, witness, .. } = &self.parts[index];
        let (engine, buffer, whole, witness) = (engine.clone(), *buffer, *whole, witness.clone());
        let region = engine.borrow().up_to_a_border(whole, &self.options);
        let hold = engine.borrow().attempt(region, &self.options, witness.as_deref())?;
        if region != whole {
            let region = Region::between(region.end(), whole.end());
            self.push(Part { engine, buffer, region, hold: None, witness })?;
        }
        (self.parts[index].region, self.parts[index].hold) = (region, Some(hold));
        Ok(())
    }

    fn blame(&self, part: &Part<E>, error: Error) -> Error {
        let parts = self.parts.iter().filter(|other| other.has_budget_of(part));
        let mut held =
            try_collect(parts.filter_map(|it| Some(it.hold.as_ref()?.entry()))).unwrap_or_default();
        held.sort_unstable_by_key(|entry| entry.ptr().as_raw());
        held.dedup();
        let Engine { policy, store, .. } = part.engine.borrow();
        let bytes = held.iter().map(|entry| Amount::of(*entry, policy.page_size).bytes).sum();
        error.beside_own(held.len(), bytes, |obstacle| {
            held.iter().any(|it| it.registered() == obstacle && ptr::eq(Store::of(*it), &**store))
        })
    }
}

impl<E: Borrow<Engine>> Part<E> {
    fn has_budget_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.engine.borrow().budget, &other.engine.borrow().budget)
    }

    fn is_freed(&self) -> bool {
        self.witness.as_ref().is_some_and(|witness| !witness.is_valid())
    }

    fn is_on_host(&self) -> bool {
        self.engine.borrow().is_on_host(self.region)
    }
}

impl Engine {
    /// As much of the start of `rest` as one registration can serve. It ends where rounding adds nothing.
    fn first_part(&self, rest: Region) -> Result<Region, Error> {
        self.pages_of(rest)?;
        let (longest, unit) =
            (self.policy.longest, self.policy.alignment.max(self.policy.page_size));
        Ok(match () {
            () if rest.whole_pages(unit).is_none_or(|whole| whole.len() <= longest) => rest,
            () if longest < unit => Region::new(rest.addr(), longest).intersection(rest),
            () => Region::between(rest.addr(), rest.addr() / unit * unit + longest / unit * unit),
        })
    }

    /// Whether a part may be registered on any thread, and beside any other.
    fn takes_any_request(&self) -> bool {
        self.policy.allows_overlaps && self.policy.has_reaper
    }

    /// Where overlaps are refused: `region` as far as the first border of a cached entry that could serve it.
    fn up_to_a_border(&self, region: Region, options: &Options) -> Region {
        if self.policy.allows_overlaps || options.is_exact || options.mode != Mode::Cached {
            return region;
        }
        let (mut covered_to, mut free_to) = (None, region.end());
        self.store.tree.read().view().for_each_overlapping(region, |entry| {
            if entry.state.load().is_usable() && entry.access().serves(options.access) {
                match entry.region() {
                    its if its.addr() <= region.addr() => covered_to = Some(its.end()),
                    its => free_to = free_to.min(its.addr()),
                }
            }
        });
        Region::between(region.addr(), covered_to.unwrap_or(free_to).min(region.end()))
    }
}
