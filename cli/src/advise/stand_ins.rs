//! What takes the place of the registrar and of the devices in a replay.

use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;

use pincache::{Allocation, DeviceMemory, Region, RegisterError, Registrar, Request};

use super::costs::Cost;
use super::outcome::Outcome;

/// The registrar of a budget's caches.
#[derive(Default)]
pub struct Counting {
    costs: [Cost; 2],
    /// With the number of live registrations.
    outcome: Mutex<(Outcome, u64)>,
}

impl Counting {
    pub fn new(costs: [Cost; 2]) -> Self {
        Self { costs, outcome: Mutex::default() }
    }

    /// Only what a registrar sees is filled in.
    pub fn outcome(&self) -> Outcome {
        self.outcome.lock().unwrap().0
    }
}

impl Registrar for Counting {
    type Handle = ();

    fn register(&self, request: &Request<'_>) -> Result<(), RegisterError> {
        let (len, (outcome, live)) = (request.region().len(), &mut *self.outcome.lock().unwrap());
        *live += 1;
        outcome.seconds += self.costs.iter().map(|cost| cost.seconds(len)).sum::<f64>();
        outcome.peak_regions = outcome.peak_regions.max(*live);
        outcome.longest = outcome.longest.max(len as u64);
        Ok(())
    }

    fn deregister(&self, (): ()) -> io::Result<()> {
        self.outcome.lock().unwrap().1 -= 1;
        Ok(())
    }
}

/// The latest device allocations that a trace has told of, by address.
#[derive(Default)]
pub struct Devices(Mutex<BTreeMap<usize, Allocation>>);

impl Devices {
    pub fn add(&self, mut new: Allocation) {
        let mut all = self.0.lock().unwrap();
        let overlaps = |new: Allocation, old: &Allocation| old.region().end() > new.region().addr();
        while let Some(old) = all.range(..new.region().end()).next_back().map(|it| *it.1)
            && overlaps(new, &old)
        {
            all.remove(&old.region().addr());
            // A large allocation is registered, and so told of, in parts.
            if (old.id(), old.device()) == (new.id(), new.device()) {
                let addr = old.region().addr().min(new.region().addr());
                let len = old.region().end().max(new.region().end()) - addr;
                new = Allocation::new(Region::new(addr, len), new.id(), new.device());
            }
        }
        all.insert(new.region().addr(), new);
    }
}

impl DeviceMemory for Devices {
    fn allocation_at(&self, addr: usize) -> io::Result<Option<Allocation>> {
        let all = self.0.lock().unwrap();
        Ok(all.range(..=addr).next_back().map(|it| *it.1).filter(|it| addr < it.region().end()))
    }
}
