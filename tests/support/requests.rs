//! Short names for the requests that tests make all the time.

use pincache::{Access, Cache, Error, Mode, Options, Region, Registration};

use super::{Backend, Ledger, fill};

pub type TestCache = Cache<Backend>;
pub type Held = Registration<'static, Backend>;

pub const READ: Options = Options::new(Access::LOCAL_READ);

pub trait Requests {
    fn request(&self, region: Region, access: Access, mode: Mode) -> Result<Held, Error>;
    fn backend(&self) -> &Backend;

    /// Closes the cache, and checks that everything was deregistered exactly once.
    fn finish(self);

    fn ledger(&self) -> Ledger {
        self.backend().ledger()
    }

    fn try_hold(&self, region: Region) -> Result<Held, Error> {
        self.request(region, Access::LOCAL_READ, Mode::Cached)
    }

    #[track_caller]
    fn hold(&self, region: Region) -> Held {
        self.try_hold(region).unwrap()
    }

    #[track_caller]
    fn hold_with(&self, region: Region, access: Access) -> Held {
        self.request(region, access, Mode::Cached).unwrap()
    }

    #[track_caller]
    fn hold_as(&self, region: Region, mode: Mode) -> Held {
        self.request(region, Access::LOCAL_READ, mode).unwrap()
    }

    /// Registers and releases. Returns the serial number of the key.
    #[track_caller]
    fn use_once(&self, region: Region) -> u64 {
        self.hold(region).handle().serial
    }

    /// Uses a region twice, and insists that the second use is a hit.
    #[track_caller]
    fn warm(&self, region: Region) -> u64 {
        let serial = self.use_once(region);
        assert_eq!(self.use_once(region), serial, "a repeated use of {region} missed");
        serial
    }

    /// Like `warm`, and gives the pages contents that no later check will expect.
    #[track_caller]
    fn prime(&self, region: Region) -> u64 {
        fill(region, 0x01D);
        self.warm(region)
    }

    /// Whether a request now gets another key than `old`, and new bytes move through it.
    #[track_caller]
    fn is_fresh(&self, region: Region, old: u64) -> bool {
        fill(region, !old);
        let held = self.hold(region);
        let key = held.handle();
        key.serial != old && (!key.is_pinned() || self.backend().sends(key, region, !old))
    }

    /// Whether `transfers` can be used here.
    #[track_caller]
    fn pins(&self, region: Region) -> bool {
        self.hold(region).handle().is_pinned()
    }

    /// Writes `stamp` to a region and sends it through a real pin. False means a stale key.
    #[track_caller]
    fn transfers(&self, region: Region, stamp: u64) -> bool {
        fill(region, stamp);
        self.backend().sends(self.hold(region).handle(), region, stamp)
    }
}

impl Requests for TestCache {
    fn request(&self, region: Region, access: Access, mode: Mode) -> Result<Held, Error> {
        // SAFETY: no peer ever learns a key, and the backend only reads.
        unsafe { self.register_raw(region, access, mode) }
    }

    fn backend(&self) -> &Backend {
        self.registrar()
    }

    #[track_caller]
    fn finish(self) {
        self.close().unwrap();
        self.ledger().assert_balanced();
    }
}
