//! Threads that do, at random, everything that a program can do to its buffers and its cache.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fastrand::Rng;
use pincache::{Access, Builder, Cache, ErrorKind, Mode, Options, Pieces, Region, Rung};

use crate::support::*;

const THREADS: usize = 4;
const BLOCKS_PER_THREAD: usize = 6;
/// Guards that wait for another thread to release them.
const PARKED_GUARDS: usize = 4;
/// The most registrations that a workload holds at one time.
pub const MOST_HELD: usize = THREADS + PARKED_GUARDS;
const SHARED_PAGES: usize = 32;
const SHARED_STAMP: u64 = u64::MAX;

/// Small enough to evict often, and for several tests to fit an ordinary memlock limit.
pub fn small_cache() -> Builder {
    Cache::builder().max_bytes(768 << 10)
}

pub struct Workload {
    pub cache: TestCache,
    pub prefetches: bool,
    /// The most that one registration may have.
    pub longest: usize,
    sources: Vec<Source>,
    resizes: bool,
    /// Kinds of error that the backend injects.
    tolerated: &'static [ErrorKind],
    /// Never changes, so that all threads can use it at once.
    shared: Mapping,
    parked: Mutex<[Option<Held>; PARKED_GUARDS]>,
    transfers: AtomicU64,
    wrong: AtomicU64,
    next_seed: AtomicU64,
}

impl Workload {
    pub fn new(cache: TestCache, tolerated: &'static [ErrorKind]) -> Self {
        let mut sources = vec![Source::Mmap];
        // A sanitizer's malloc maps and unmaps behind libc's back, which only userfaultfd alone keeps up with.
        if !knob("SANITIZED", false) || cache.rung() == Rung::Userfaultfd {
            sources.push(Source::Malloc);
            // SAFETY: this only tunes glibc's malloc, so that large blocks are always mappings.
            unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10) };
        }
        if rungs::WITH_USERFAULTFD.contains(&cache.rung()) {
            sources.push(Source::InlineMunmap);
        }
        let shared = Mapping::new(SHARED_PAGES);
        fill(shared.all(), SHARED_STAMP);
        let (parked, transfers, wrong) = Default::default();
        Self {
            cache,
            prefetches: false,
            longest: usize::MAX,
            sources,
            resizes: !knob("NO_MREMAP", false),
            tolerated,
            shared,
            parked,
            transfers,
            wrong,
            next_seed: AtomicU64::new(seed() << 32),
        }
    }

    /// Starts new threads, and lets each take this many steps.
    pub fn run(&self, steps: usize) {
        in_parallel(THREADS, |_| {
            let mut rng = Rng::with_seed(self.next_seed.fetch_add(1, Relaxed));
            let mut blocks: Vec<_> =
                (0..BLOCKS_PER_THREAD).map(|_| self.new_block(&mut rng)).collect();
            for _ in 0..steps {
                let block = &mut blocks[rng.usize(..BLOCKS_PER_THREAD)];
                self.step(block, &mut rng);
            }
        });
        *self.parked.lock().unwrap() = Default::default();
    }

    pub fn wrong_transfers(&self) -> u64 {
        self.wrong.load(Relaxed)
    }

    /// Checks the bytes, that the run reached the paths it is meant for, and that nothing is left.
    #[track_caller]
    pub fn finish(self) {
        let stats = self.cache.stats();
        eprintln!("{} transfers, {stats}", self.transfers.load(Relaxed));
        assert_eq!(self.wrong_transfers(), 0);
        assert!(stats.hits > 0 && stats.evictions > 0 && stats.invalidations > 0);
        if let Err(error) = self.cache.close() {
            assert!(self.tolerated.contains(&error.kind()), "{error}");
        }
        self.cache.ledger().assert_balanced();
    }

    fn step(&self, block: &mut Block, rng: &mut Rng) {
        match rng.u32(..100) {
            // The block may be gone, or going, by the time a worker gets to it.
            0..5 if self.prefetches => drop(self.cache.begin(random_part(block.all(), rng), READ)),
            0..55 => {
                let (buffer, stamp) = (random_part(block.all(), rng), rng.u64(..));
                fill(buffer, stamp);
                self.transfer(buffer, stamp, rng);
            }
            55..75 => self.transfer(random_part(self.shared.all(), rng), SHARED_STAMP, rng),
            75..85 => *block = self.new_block(rng),
            85..89 if self.resizes => block.resize(random_len(rng)),
            85..89 => *block = self.new_block(rng),
            89..94 => discard_inner_pages(random_part(block.all(), rng)),
            94 => self.cache.invalidate(random_part(self.shared.all(), rng)),
            95 => drop(self.cache.find(random_part(self.shared.all(), rng), Access::LOCAL_READ)),
            96 => _ = self.cache.evict_one(),
            97 => _ = self.cache.collect(),
            98 => _ = self.cache.stats(),
            _ if rng.u8(..8) == 0 => _ = self.cache.flush(),
            _ => std::thread::yield_now(),
        }
    }

    fn transfer(&self, buffer: Region, stamp: u64, rng: &mut Rng) {
        let (access, mode) = match rng.u8(..32) {
            0 => (Access::LOCAL_READ, Mode::Bypass),
            1 => (Access::LOCAL_READ, Mode::Persistent),
            2 => (Access::REMOTE_READ, Mode::Cached),
            3..8 => (Access::LOCAL_WRITE, Mode::Cached),
            _ => (Access::LOCAL_READ, Mode::Cached),
        };
        // SAFETY: no peer ever learns a key, and the backend only reads.
        let options = unsafe { Options::new(access).mode(mode).allow_remote() };
        // Prefetches take keys that `MOST_HELD` does not count.
        let options = if self.prefetches { options.wait_for_room() } else { options };
        let alone = |held| vec![(buffer, held)];
        let apart = |pieces: Pieces<_>| {
            pieces.into_iter().map(|it| (it.region(), it.into_registration())).collect()
        };
        let list = [(&self.cache, buffer)];
        let pieces = match rng.u8(..32) {
            0 => Pieces::begin(list, options).wait().map(apart),
            way if way == 1 || buffer.len() > self.longest => {
                Pieces::acquire(list, options).map(apart)
            }
            2 => self.cache.begin(buffer, options).wait().map(alone),
            3 => self.cache.acquire(buffer, options.exact()).map(alone),
            _ => self.cache.acquire(buffer, options).map(alone),
        };
        match pieces {
            Ok(pieces) => {
                pieces.into_iter().for_each(|(part, held)| self.send(held, part, stamp, rng))
            }
            Err(error) => assert!(self.tolerated.contains(&error.kind()), "{error}"),
        }
    }

    fn send(&self, held: Held, buffer: Region, stamp: u64, rng: &mut Rng) {
        self.transfers.fetch_add(1, Relaxed);
        if !self.cache.backend().sends(held.handle(), buffer, stamp) {
            self.wrong.fetch_add(1, Relaxed);
        }
        let place = rng.usize(..PARKED_GUARDS);
        let park = |held| self.parked.lock().unwrap()[place].replace(held);
        let released = match rng.u8(..16) {
            0 => return drop(held.revoke()),
            5 => return held.release_later(),
            1..4 => park(held),
            4 => {
                // With the original too, this thread would hold two keys: one more than `MOST_HELD` allows.
                let clone = held.clone();
                drop(held);
                park(clone)
            }
            _ => Some(held),
        };
        assert!(released.is_none_or(|held| self.cache.ledger().is_live(held.handle().serial)));
    }

    fn new_block(&self, rng: &mut Rng) -> Block {
        Block::new(*rng.choice(&self.sources).unwrap(), random_len(rng))
    }
}

fn random_len(rng: &mut Rng) -> usize {
    rng.choice([256, 4 << 10, 20 << 10, 64 << 10, 160 << 10]).unwrap()
}

/// A run of whole words, more often short than long.
fn random_part(region: Region, rng: &mut Rng) -> Region {
    let words = region.len() / 8;
    let len = (rng.usize(..words) >> rng.u8(..6)) + 1;
    Region::new(region.addr() + 8 * rng.usize(..=words - len), 8 * len)
}

/// Discards the pages that lie wholly inside a buffer, if any do.
fn discard_inner_pages(buffer: Region) {
    let start = buffer.addr().next_multiple_of(page_size());
    let len = buffer.end().saturating_sub(start) / page_size() * page_size();
    // SAFETY: the pages belong to the calling thread's block.
    let result = unsafe { libc::madvise(start as _, len, libc::MADV_DONTNEED) };
    assert_eq!(result, 0);
}
