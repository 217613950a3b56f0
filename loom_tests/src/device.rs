//! A registrar that remembers which pages each key pinned.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use loom::sync::atomic::AtomicU32;
use loom::thread::{self, Thread};
use pincache::model::SoftwareKey;
use pincache::{RegisterError, Registrar, Request};

use crate::memory::{Memory, PAGES, Pages, pages_of, region};

/// Its own state is relaxed or hidden from loom, so that it lends the cache no ordering.
pub struct Device {
    memory: Memory,
    /// A bit for each key that is registered now.
    live: AtomicU32,
    capacity: u32,
    records: Mutex<Records>,
    /// The thread that sleeps in `await_deregistrations`.
    sleeper: Mutex<Option<Thread>>,
}

#[derive(Default)]
struct Records {
    /// By key.
    versions: Vec<[u32; PAGES]>,
    /// By key, if `serves_in_software` was set from the start.
    software_keys: Vec<Arc<SoftwareKey>>,
    serves_in_software: bool,
    calls_to_fail: usize,
    in_use: u32,
    peak: u32,
    /// The cache catches a registrar's panic, so complaints wait for the end of the model.
    deregistered_twice: bool,
    only_thread: Option<thread::ThreadId>,
    called_by_another: bool,
}

impl Device {
    pub(crate) fn new(memory: Memory, capacity: u32) -> Self {
        let (records, sleeper) = Default::default();
        Self { memory, live: AtomicU32::new(0), capacity, records, sleeper }
    }

    fn records(&self) -> std::sync::MutexGuard<'_, Records> {
        self.records.lock().unwrap()
    }

    /// Makes the next `register` fail.
    pub fn fail_once(&self) {
        self.records().calls_to_fail += 1;
    }

    /// Makes its keys work as a key table's do. Call it before the first registration.
    pub fn serve_in_software(&self) {
        self.records().serves_in_software = true;
    }

    /// Shuts the driver down, but for the exit handlers of the calling thread.
    pub fn serve_only_this_thread(&self) {
        // Shows loom that this races with `deregister`.
        self.live_keys();
        self.records().only_thread = Some(thread::current().id());
    }

    /// Starts a remote access to `pages` through a software key.
    pub fn access(&self, key: usize, pages: Pages) -> Option<impl Send + use<>> {
        let key = self.records().software_keys[key].clone();
        key.access(region(pages))
    }

    /// How many registrations were ever made.
    pub fn registrations(&self) -> usize {
        self.records().versions.len()
    }

    /// The most that were live at once.
    pub fn peak(&self) -> u32 {
        self.records().peak
    }

    /// A read-modify-write, because a relaxed load may be old.
    fn live_keys(&self) -> u32 {
        self.live.fetch_add(0, Relaxed)
    }

    /// How many are live.
    pub fn live(&self) -> u32 {
        assert!(!self.records().deregistered_twice, "a key was deregistered twice");
        assert!(!self.records().called_by_another, "a driver was called after its shutdown");
        self.live_keys().count_ones()
    }

    /// Sleeps until `count` keys have been deregistered.
    pub fn await_deregistrations(&self, count: usize) {
        while self.registrations() - (self.live() as usize) < count {
            *self.sleeper.lock().unwrap() = Some(thread::current());
            thread::park();
        }
    }

    /// Whether `key` is registered.
    pub fn is_live(&self, key: usize) -> bool {
        self.live_keys() & (1 << key) != 0
    }

    pub(crate) fn version(&self, key: usize, page: usize) -> u32 {
        self.records().versions[key][page]
    }
}

impl Registrar for Device {
    type Handle = usize;

    fn register(&self, request: &Request<'_>) -> Result<usize, RegisterError> {
        let in_software = self.records().serves_in_software;
        let software_key = in_software.then(|| Arc::new(SoftwareKey::new(request)));
        let pinned = self.memory.pin(pages_of(request.region()));
        // Shows loom that this call races with `deregister`.
        self.live_keys();
        let mut records = self.records();
        if records.calls_to_fail > 0 {
            records.calls_to_fail -= 1;
            return Err(RegisterError::Failed(io::Error::other("as asked")));
        }
        let versions = pinned.ok_or_else(|| RegisterError::Failed(io::Error::other("unmapped")))?;
        if records.in_use >= self.capacity {
            return Err(RegisterError::Exhausted(io::Error::other("no key is free")));
        }
        records.in_use += 1;
        records.peak = records.peak.max(records.in_use);
        records.versions.push(versions);
        records.software_keys.extend(software_key);
        let key = records.versions.len() - 1;
        drop(records);
        self.live.fetch_or(1 << key, Relaxed);
        Ok(key)
    }

    fn deregister(&self, key: usize) -> io::Result<()> {
        let was_live = self.live.fetch_and(!(1 << key), Relaxed) & (1 << key) != 0;
        let mut records = self.records();
        records.deregistered_twice |= !was_live;
        records.called_by_another |=
            records.only_thread.is_some_and(|it| it != thread::current().id());
        records.in_use -= u32::from(was_live);
        self.sleeper.lock().unwrap().take().inspect(|sleeper| sleeper.unpark());
        Ok(())
    }
}
