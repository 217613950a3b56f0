//! The workload over a backend that fails, stalls and panics at seeded random points.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use pincache::ErrorKind;

use crate::support::rungs::{WATCHING, on_rungs};
use crate::support::*;
use crate::workload::{Workload, small_cache};

/// Counts the faults that it injects.
struct Saboteur {
    rng: Mutex<Rng>,
    faults: AtomicU64,
    most_faults: u64,
}

impl Saboteur {
    fn new(seed: u64, most_faults: u64) -> Arc<Self> {
        Arc::new(Self {
            rng: Mutex::new(Rng::with_seed(seed)),
            faults: AtomicU64::new(0),
            most_faults,
        })
    }

    fn strike(&self) -> io::Result<()> {
        let roll = self.rng.lock().unwrap().u64(..200);
        let one_more = |faults| (faults < self.most_faults).then_some(faults + 1);
        if roll < 12 && self.faults.fetch_update(Relaxed, Relaxed, one_more).is_err() {
            return Ok(());
        }
        match roll {
            0..4 => return Err(io::Error::from_raw_os_error(libc::EIO)),
            4..8 => return Err(io::Error::from_raw_os_error(libc::ENOMEM)),
            // Unlike `panic!`, this prints nothing.
            8..12 => std::panic::resume_unwind(Box::new("injected")),
            12..16 => std::thread::sleep(Duration::from_micros(100 << (roll - 12))),
            16..32 => std::thread::yield_now(),
            _ => {}
        }
        Ok(())
    }
}

#[test]
fn a_faulty_backend_causes_no_wrong_byte_leak_or_hang() {
    const INJECTED: &[ErrorKind] =
        &[ErrorKind::Backend, ErrorKind::Exhausted, ErrorKind::Deregistration];
    const LEAKS: usize = 20;
    const HARD_LIMIT: usize = 12 + LEAKS;
    on_rungs(&WATCHING, |stage| {
        let Some(backend) = Backend::pinning() else {
            return;
        };
        let (on_register, on_deregister) =
            (Saboteur::new(seed(), u64::MAX), Saboteur::new(!seed(), LEAKS as u64));
        let deregister_faults = on_deregister.clone();
        let backend = backend
            .on_register(move |_| on_register.strike())
            .on_deregister(move || on_deregister.strike());
        let cache = stage.build(small_cache().hard_max_regions(HARD_LIMIT), backend);
        let workload = Workload::new(cache.clone(), INJECTED);
        workload.run(scaled(6000).max(1000));
        assert!(cache.stats().failures > 0 && cache.stats().retries > 0);

        // Only the failed deregistrations have used up room under the limit for good.
        assert_eq!(deregister_faults.faults.load(Relaxed), LEAKS as u64);
        let memory = Mapping::for_buffers(HARD_LIMIT);
        let hold = |index| (0..100).find_map(|_| cache.try_hold(memory.buffer(index)).ok());
        assert_eq!((0..HARD_LIMIT).filter_map(hold).collect::<Vec<_>>().len(), HARD_LIMIT - LEAKS);

        workload.finish();
        assert!(cache.ledger().books().peak_keys <= HARD_LIMIT);
        assert_eq!(cache.stats().failed_deregistrations, deregister_faults.faults.load(Relaxed));
    });
}
