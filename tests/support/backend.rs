//! The registrar of the tests: it keeps books, injects faults, and can pin for real.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};

use pincache::backend::io_uring::FixedBuffer;
use pincache::{Access, Constraints, Memory, Region, RegisterError, Registrar, Request};

use super::knobs::required;
use super::ring::Ring;
use super::waiting::Gate;

type BeforeRegister = Box<dyn Fn(&Request<'_>) -> io::Result<()> + Send + Sync>;
type BeforeDeregister = Box<dyn Fn() -> io::Result<()> + Send + Sync>;

pub struct Backend {
    ledger: Ledger,
    ring: Option<Ring>,
    /// Whether memory that the kernel cannot pin is only counted.
    lenient: bool,
    keys: usize,
    constraints: Constraints,
    before_register: BeforeRegister,
    before_deregister: BeforeDeregister,
}

#[derive(Debug)]
pub struct Key {
    /// Counts successful registrations from 1. Two requests with one serial share a registration.
    pub serial: u64,
    pin: Option<FixedBuffer>,
}

impl Key {
    pub fn is_pinned(&self) -> bool {
        self.pin.is_some()
    }
}

impl Backend {
    /// Pins nothing.
    pub fn counting() -> Self {
        Self {
            ledger: Ledger::default(),
            ring: None,
            lenient: false,
            keys: usize::MAX,
            constraints: Constraints::new(),
            before_register: Box::new(|_| Ok(())),
            before_deregister: Box::new(|| Ok(())),
        }
    }

    /// Pins with io_uring. `None` means that the test is skipped.
    pub fn pinning() -> Option<Self> {
        let ring = required("io_uring", Ring::new(1024))?;
        Some(Self { ring: Some(ring), ..Self::counting() })
    }

    /// For tests that still mean something when only the registrations are counted.
    pub fn pinning_if_possible() -> Self {
        Self { lenient: true, ..Self::pinning().unwrap_or_else(Self::counting) }
    }

    pub fn pins(&self) -> bool {
        self.ring.is_some()
    }

    /// Reports exhaustion while this many registrations are live.
    pub fn with_keys(self, keys: usize) -> Self {
        Self { keys, ..self }
    }

    pub fn stating(self, constraints: Constraints) -> Self {
        Self { constraints, ..self }
    }

    /// Says so, and notes a fault if it is asked for one all the same.
    pub fn refusing_overlaps(self) -> Self {
        self.ledger.books().refuses_overlaps = true;
        Self { constraints: self.constraints.allow_overlaps(false), ..self }
    }

    /// Counts the calls that come from other threads than this one.
    pub fn noting_threads(self) -> (Self, Threads) {
        let (here, threads) = (std::thread::current().id(), Threads::default());
        let count = threads.0.clone();
        let note = move || {
            count.fetch_add((std::thread::current().id() != here).into(), SeqCst);
            Ok(())
        };
        (self.on_deregister(note.clone()).on_register(move |_| note()), threads)
    }

    /// Keeps the books together with another backend, as two devices do that draw on one pool.
    pub fn with_ledger(self, ledger: &Ledger) -> Self {
        Self { ledger: ledger.clone(), ..self }
    }

    /// Runs `hook` first in each `register`, which fails if the hook does.
    pub fn on_register(
        self,
        hook: impl Fn(&Request<'_>) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { before_register: Box::new(hook), ..self }
    }

    /// Runs `hook` first in each `deregister`. The key is given back even if the hook fails.
    pub fn on_deregister(self, hook: impl Fn() -> io::Result<()> + Send + Sync + 'static) -> Self {
        Self { before_deregister: Box::new(hook), ..self }
    }

    /// Makes each `register` wait at the gate.
    pub fn stalling_register(self, gate: &Arc<Gate>) -> Self {
        let gate = gate.clone();
        self.on_register(move |_| {
            gate.pass();
            Ok(())
        })
    }

    /// Makes each `deregister` wait at the gate.
    pub fn stalling_deregister(self, gate: &Arc<Gate>) -> Self {
        let gate = gate.clone();
        self.on_deregister(move || {
            gate.pass();
            Ok(())
        })
    }

    pub fn ledger(&self) -> Ledger {
        self.ledger.clone()
    }

    /// Whether a transfer of `region` with this key moves `stamp` in every word.
    pub fn sends(&self, key: &Key, region: Region, stamp: u64) -> bool {
        let ring = self.ring.as_ref().expect("a backend that pins");
        ring.sends(key.pin.as_ref().unwrap(), region, stamp)
    }

    fn pin(&self, request: &Request<'_>) -> Result<Option<FixedBuffer>, RegisterError> {
        use io::ErrorKind::{InvalidInput, Unsupported};
        match self.ring.as_ref().map(|ring| ring.buffers.register(request)) {
            // Before Linux 6.5, io_uring refuses most memory that is backed by a file.
            Some(Err(RegisterError::Failed(error)))
                if self.lenient && matches!(error.kind(), InvalidInput | Unsupported) =>
            {
                Ok(None)
            }
            attempt => attempt.transpose(),
        }
    }

    fn unpin(&self, pin: Option<FixedBuffer>) {
        if let Some((ring, pin)) = self.ring.as_ref().zip(pin) {
            let result = ring.buffers.deregister(pin);
            self.ledger.books().faults.extend(result.err().map(|error| error.to_string()));
        }
    }
}

impl Registrar for Backend {
    type Handle = Key;

    fn register(&self, request: &Request<'_>) -> Result<Key, RegisterError> {
        self.ledger.books().calls += 1;
        (self.before_register)(request).map_err(|error| match error.raw_os_error() {
            None if error.kind() == io::ErrorKind::OutOfMemory => RegisterError::Exhausted(error),
            _ => error.into(),
        })?;
        let pin = self.pin(request)?;
        match self.ledger.enter(request, self.keys) {
            Some(serial) => Ok(Key { serial, pin }),
            None => {
                self.unpin(pin);
                Err(io::Error::from_raw_os_error(libc::ENOMEM).into())
            }
        }
    }

    fn deregister(&self, key: Key) -> io::Result<()> {
        let outcome =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(&self.before_deregister));
        self.unpin(key.pin);
        self.ledger.strike(key.serial);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn constraints(&self) -> Constraints {
        self.constraints
    }
}

#[derive(Default)]
pub struct Threads(Arc<AtomicUsize>);

impl Threads {
    pub fn elsewhere(&self) -> usize {
        self.0.load(SeqCst)
    }
}

/// A registration as the backend saw it.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub serial: u64,
    pub region: Region,
    pub access: Access,
    pub memory: Memory,
}

/// A backend's books. They outlive it.
#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<Books>>);

#[derive(Default)]
pub struct Books {
    /// Calls of `register`, failed ones included.
    pub calls: u64,
    pub registrations: u64,
    pub registered_bytes: usize,
    pub live_bytes: usize,
    pub peak_bytes: usize,
    pub peak_keys: usize,
    refuses_overlaps: bool,
    live: BTreeMap<u64, Record>,
    /// Kept for later, because the cache would catch a panic.
    faults: Vec<String>,
}

impl Ledger {
    pub fn books(&self) -> MutexGuard<'_, Books> {
        self.0.lock().unwrap()
    }

    pub fn calls(&self) -> u64 {
        self.books().calls
    }

    pub fn is_live(&self, serial: u64) -> bool {
        self.books().live.contains_key(&serial)
    }

    pub fn live_count(&self) -> usize {
        self.books().live.len()
    }

    /// Oldest first.
    pub fn live(&self) -> Vec<Record> {
        self.books().live.values().copied().collect()
    }

    /// Every registration was deregistered exactly once.
    #[track_caller]
    pub fn assert_balanced(&self) {
        let (live, faults) = (self.live(), self.books().faults.clone());
        assert!(faults.is_empty(), "{faults:?}");
        assert!(live.is_empty(), "still registered: {live:?}");
    }

    fn enter(&self, request: &Request<'_>, keys: usize) -> Option<u64> {
        let mut books = self.books();
        if books.live.len() >= keys {
            return None;
        }
        let (serial, region) = (books.registrations + 1, request.region());
        let overlaps =
            |old: &Record| old.region.addr() < region.end() && region.addr() < old.region.end();
        if books.refuses_overlaps && books.live.values().any(overlaps) {
            books.faults.push(format!("{region} overlaps another registration"));
        }
        let (access, memory) = (request.access(), request.memory());
        books.live.insert(serial, Record { serial, region, access, memory });
        books.registrations = serial;
        books.registered_bytes += region.len();
        books.live_bytes += region.len();
        books.peak_bytes = books.peak_bytes.max(books.live_bytes);
        books.peak_keys = books.peak_keys.max(books.live.len());
        Some(serial)
    }

    fn strike(&self, serial: u64) {
        let mut books = self.books();
        match books.live.remove(&serial) {
            Some(record) => books.live_bytes -= record.region.len(),
            None => books.faults.push(format!("key {serial} was deregistered twice")),
        }
    }
}
