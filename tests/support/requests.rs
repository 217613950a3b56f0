//! Short names for the requests that tests make all the time.

use pincache::{Access, Cache, Error, MissReason, Mode, Options, Region, Registration};

use super::{Backend, Ledger, fill};

pub type TestCache = Cache<Backend>;
pub type Held = Registration<'static, Backend>;

pub const READ: Options = Options::new(Access::LOCAL_READ);

pub trait Requests {
    fn request(&self, region: Region, access: Access, mode: Mode) -> Result<Held, Error>;
    fn backend(&self) -> &Backend;

    /// Explains a request and then makes it. Both must come to `reason`, and the explanation have `words`.
    fn expect(&self, region: Region, options: Options, reason: Option<MissReason>, words: &str);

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
    fn expect(&self, region: Region, options: Options, reason: Option<MissReason>, words: &str) {
        let requests = || {
            let is_wanted = |(name, _): &(&str, u64)| *name == "hits" || name.starts_with("misses");
            self.counters().iter().filter(is_wanted).collect::<Vec<_>>()
        };
        let (before, calls) = (requests(), self.ledger().calls());
        let explanation = self.explain(region, options).unwrap();
        assert_eq!(explanation.miss(), reason, "{explanation}");
        assert!(explanation.to_string().contains(words), "{explanation}");
        assert_eq!((requests(), self.ledger().calls()), (before.clone(), calls));

        drop(self.acquire(region, options).unwrap());
        let moved =
            requests().into_iter().filter(|now| !before.contains(now)).map(|(name, _)| name);
        let expected = reason.map_or("hits".into(), |reason| format!("misses misses_{reason}"));
        assert_eq!(moved.collect::<Vec<_>>().join(" "), expected);
    }

    #[track_caller]
    fn finish(self) {
        self.close().unwrap();
        self.ledger().assert_balanced();
    }
}
