//! What an entry must know when its key is served in software: which remote accesses are under
//! way, and which of its pages have gone.
//!
//! A network card needs neither, since its key keeps the old pages. A software key reaches whatever
//! is at the address now, so it must refuse a page that was replaced, and only that page.
//!
//! Async-signal-safe, but for making and dropping a tracker.

use std::ops::Range;

use crate::Region;
use crate::monitor::Change;
use crate::sync::{self, AcqRel, Acquire, AtomicBool, AtomicU64, AtomicUsize, Relaxed, Release};

pub(crate) struct Tracker {
    pub(crate) accesses: AccessCount,
    region: Region,
    page_size: usize,
    revoked: AtomicBool,
    /// Whether a page was ever put in `gone`, so that an intact key need not look.
    damaged: AtomicBool,
    gone: PageSet,
    /// The hooked call that is replacing pages just now and may yet fail, or zero.
    call: AtomicUsize,
    /// That call's first page in the high half, and the one after its last in the low half.
    going: AtomicU64,
}

impl Tracker {
    /// For whole pages. `None` if there is no memory.
    pub(crate) fn new(region: Region, page_size: usize) -> Option<Self> {
        let pages = region.len().div_ceil(page_size);
        Some(Self {
            accesses: AccessCount::default(),
            region,
            page_size,
            revoked: AtomicBool::new(false),
            damaged: AtomicBool::new(false),
            gone: PageSet::new(pages)?,
            call: AtomicUsize::new(0),
            going: AtomicU64::new(0),
        })
    }

    /// Refuses every page from now on.
    pub(crate) fn revoke(&self) {
        self.revoked.store(true, Release);
    }

    /// Whether the key refuses every access.
    pub(crate) fn has_ended(&self) -> bool {
        self.revoked.load(Acquire) || self.accesses.is_closed()
    }

    pub(crate) fn note(&self, region: Region, change: Change) {
        let pages = self.pages_in(region);
        match change {
            Change::Possible => {}
            Change::Certain | Change::Delayed => self.lose(pages),
            // There is room for one call. A second at the same time is taken to succeed.
            Change::Imminent { call } => {
                if u32::try_from(pages.end).is_ok()
                    && self.call.compare_exchange(0, call, Acquire, Relaxed).is_ok()
                {
                    self.going.store((pages.start as u64) << 32 | pages.end as u64, Release);
                } else {
                    self.lose(pages);
                }
            }
            // A call that began before the key was made is the last owner's, and is ignored.
            Change::Finished { call, replaced } => {
                if self.call.load(Relaxed) == call {
                    if replaced {
                        self.lose(pages);
                    }
                    self.going.store(0, Release);
                    self.call.store(0, Release);
                }
            }
        }
    }

    fn lose(&self, pages: Range<usize>) {
        self.gone.insert(pages);
        self.damaged.store(true, Release);
    }

    /// False for an entry's padding, of which the tracker hears nothing.
    pub(crate) fn tracks(&self, region: Region) -> bool {
        region.is_empty() || self.region.covers(region)
    }

    /// Whether a page of `region` has gone, or is going.
    pub(crate) fn has_lost(&self, region: Region) -> bool {
        let pages = self.pages_in(region);
        // `going` first, since it is cleared only after its pages have entered `gone`.
        let going = self.going.load(Acquire) as usize;
        (going >> 32 < pages.end && pages.start < going as u32 as usize)
            || (self.damaged.load(Acquire) && self.gone.intersects(pages))
    }

    /// The numbers of the entry's pages that `region` touches.
    fn pages_in(&self, region: Region) -> Range<usize> {
        if region.is_empty() || !region.overlaps(self.region) {
            return 0..0;
        }
        let start = region.addr().saturating_sub(self.region.addr());
        let end = region.end().min(self.region.end()) - self.region.addr();
        start / self.page_size..end.div_ceil(self.page_size)
    }
}

/// A bitmap. It is allocated in advance, because hooks write it.
struct PageSet(Box<[AtomicU64]>);

const WORD_BITS: usize = u64::BITS as usize;

impl PageSet {
    fn new(pages: usize) -> Option<Self> {
        sync::zeroed_words(pages.div_ceil(WORD_BITS)).map(Self)
    }

    fn insert(&self, pages: Range<usize>) {
        words_of(pages).for_each(|(word, mask)| _ = self.0[word].fetch_or(mask, AcqRel));
    }

    fn intersects(&self, pages: Range<usize>) -> bool {
        words_of(pages).any(|(word, mask)| self.0[word].load(Acquire) & mask != 0)
    }
}

/// The words of a bitmap that have `bits`, and which bits of each.
fn words_of(bits: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
    (bits.start / WORD_BITS..bits.end.div_ceil(WORD_BITS)).map(move |word| {
        let first = word * WORD_BITS;
        let below = bits.start.saturating_sub(first);
        let above = (first + WORD_BITS).saturating_sub(bits.end);
        (word, (u64::MAX << below) & (u64::MAX >> above))
    })
}

/// No new access begins.
const CLOSED: u64 = 1 << 0;
/// The end of the last access must be reported, under the lock of whoever set this.
const AWAITED: u64 = 1 << 1;
const ONE_ACCESS: u64 = 1 << 2;

/// The accesses under way through a key: a reference count that can be closed, as in Linux's
/// `percpu_ref` or Windows' rundown protection.
#[derive(Default)]
pub(crate) struct AccessCount(AtomicU64);

impl AccessCount {
    /// Tells the word before, if `step` changed it.
    fn transition(&self, step: impl FnMut(u64) -> Option<u64>) -> Option<u64> {
        self.0.fetch_update(AcqRel, Acquire, step).ok()
    }

    pub(crate) fn under_way(&self) -> u64 {
        self.0.load(Acquire) / ONE_ACCESS
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.0.load(Acquire) & CLOSED != 0
    }

    #[must_use]
    pub(crate) fn try_begin(&self) -> bool {
        self.transition(|now| (now & CLOSED == 0).then_some(now + ONE_ACCESS)).is_some()
    }

    /// Ends an access, unless it is the last and is awaited: then use [`Self::end_locked`].
    ///
    /// # Safety
    /// The caller has begun an access.
    #[must_use]
    pub(crate) unsafe fn try_end(&self) -> bool {
        self.transition(|now| (now & !CLOSED != ONE_ACCESS | AWAITED).then(|| now - ONE_ACCESS))
            .is_some()
    }

    /// Ends an access under the waiter's lock, and tells whether it was the last.
    ///
    /// # Safety
    /// The caller has begun an access.
    #[must_use]
    pub(crate) unsafe fn end_locked(&self) -> bool {
        let is_last = |word: u64| word / ONE_ACCESS == 1;
        self.transition(|now| Some(if is_last(now) { now & CLOSED } else { now - ONE_ACCESS }))
            .is_some_and(is_last)
    }

    /// Tells whether accesses are under way. If so, the end of the last is awaited.
    #[must_use]
    pub(crate) fn await_end(&self) -> bool {
        self.transition(|now| (now >= ONE_ACCESS).then_some(now | AWAITED)).is_some()
    }

    /// As [`Self::await_end`], and refuses new accesses for good.
    #[must_use]
    pub(crate) fn close(&self) -> bool {
        self.0.fetch_or(CLOSED | AWAITED, AcqRel) >= ONE_ACCESS
    }
}

#[cfg(all(test, not(pincache_loom)))]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PAGE: usize = 4096;
    const ENTRY: Range<usize> = 10..210;

    fn pages() -> impl Strategy<Value = Range<usize>> {
        (0..230usize, 1..140usize).prop_map(|(start, len)| start..start + len)
    }

    fn region(pages: &Range<usize>) -> Region {
        Region::new(pages.start * PAGE, pages.len() * PAGE)
    }

    proptest! {
        #[test]
        fn exactly_the_pages_of_calls_that_took_effect_are_lost(
            calls in prop::collection::vec((pages(), any::<bool>()), 0..4),
            query in pages(),
        ) {
            let tracker = Tracker::new(region(&ENTRY), PAGE).unwrap();
            for (pages, replaced) in &calls {
                tracker.note(region(pages), Change::Imminent { call: 1 });
                prop_assert_eq!(tracker.has_lost(region(pages)), region(pages).overlaps(region(&ENTRY)));
                tracker.note(region(pages), Change::Finished { call: 1, replaced: *replaced });
            }
            let went = |page: usize| calls.iter().any(|(pages, replaced)| *replaced && pages.contains(&page));
            let expected = query.clone().any(|page| ENTRY.contains(&page) && went(page));
            prop_assert_eq!(tracker.has_lost(region(&query)), expected);
        }
    }

    #[test]
    fn a_call_that_fails_does_not_undo_another_that_succeeds() {
        for (failing, succeeding) in [(1, 2), (2, 1), (3, 1)] {
            let (tracker, all) = (Tracker::new(region(&ENTRY), PAGE).unwrap(), region(&ENTRY));
            // Call 3 began before the key was made.
            for call in [1, 2].into_iter().filter(|call| [failing, succeeding].contains(call)) {
                tracker.note(all, Change::Imminent { call });
            }
            tracker.note(all, Change::Finished { call: failing, replaced: false });
            tracker.note(all, Change::Finished { call: succeeding, replaced: true });
            assert!(tracker.has_lost(all), "{failing} failed");
        }
    }

    #[test]
    fn the_end_of_a_call_that_began_before_the_key_costs_it_nothing() {
        let tracker = Tracker::new(region(&ENTRY), PAGE).unwrap();
        tracker.note(region(&(10..11)), Change::Certain);
        tracker.note(region(&ENTRY), Change::Finished { call: 1, replaced: true });
        assert!(tracker.has_lost(region(&(10..11))) && !tracker.has_lost(region(&(11..210))));
    }
}
