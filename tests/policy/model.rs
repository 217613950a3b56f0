//! Random programs against a naive model that keeps a few facts for each page.

use std::collections::HashSet;
use std::ops::Range;

use pincache::{Access, Builder, EntryStatus, Error, ErrorKind, Mode, Options, Pieces, Region};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::rungs::{Stage, WATCHING, on_rungs};
use crate::support::*;
use crate::{covers, quiet};

const PAGES: usize = 48;
const ALIGNMENT: usize = 4;
const REMOTE_RIGHTS: [Access; 2] = [Access::REMOTE_READ, Access::REMOTE_WRITE];

#[derive(Clone, Debug)]
enum Step {
    Request { pages: Range<usize>, access: Access, mode: Mode, way: Way, keep: bool },
    Find(Range<usize>, Access),
    Release(prop::sample::Index),
    ReleaseLater(prop::sample::Index),
    Clone(prop::sample::Index),
    Revoke(prop::sample::Index),
    Replace(Range<usize>),
    EvictOne,
    Flush,
    Collect,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Plain,
    Exact,
    Background,
    InPieces,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Constraint {
    None,
    MaxPages(usize),
    MaxEntryPages(usize),
    NoOverlaps,
    Alignment,
}

#[derive(Clone, Copy, Debug)]
struct Settings {
    constraint: Constraint,
    merge: bool,
    leave_pinned: bool,
    limit: Limit,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Limit {
    None,
    Regions(usize),
    Pages(usize),
    IdleRegions(usize),
    HardRegions(usize),
    HardPages(usize),
    BackendKeys(usize),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let span = || {
        (0..PAGES, prop_oneof![3 => 1..4_usize, 1 => 1..24_usize])
            .prop_map(|(first, len)| first..PAGES.min(first + len))
    };
    let access = || {
        prop_oneof![
            4 => Just(Access::LOCAL_READ),
            2 => Just(Access::LOCAL_WRITE),
            1 => Just(Access::REMOTE_READ),
            1 => Just(Access::LOCAL_WRITE | Access::REMOTE_WRITE),
            1 => Just(Access::RELAXED_ORDERING),
        ]
    };
    let mode =
        prop_oneof![10 => Just(Mode::Cached), 1 => Just(Mode::Bypass), 1 => Just(Mode::Persistent)];
    let way = prop_oneof![
        12 => Just(Way::Plain),
        1 => prop_oneof![Just(Way::Exact), Just(Way::Background)],
        2 => Just(Way::InPieces),
    ];
    let request = (span(), access(), mode, way, prop::bool::weighted(0.25));
    let step = prop_oneof![
        24 => request.prop_map(|(pages, access, mode, way, keep)| Step::Request { pages, access, mode, way, keep }),
        4 => (span(), access()).prop_map(|(pages, access)| Step::Find(pages, access)),
        6 => any::<prop::sample::Index>().prop_map(Step::Release),
        2 => any::<prop::sample::Index>().prop_map(Step::ReleaseLater),
        2 => any::<prop::sample::Index>().prop_map(Step::Clone),
        1 => any::<prop::sample::Index>().prop_map(Step::Revoke),
        4 => span().prop_map(Step::Replace),
        1 => prop_oneof![Just(Step::EvictOne), Just(Step::Flush), Just(Step::Collect)],
    ];
    prop::collection::vec(step, 1..150)
}

fn settings() -> impl Strategy<Value = Settings> {
    let limit = prop_oneof![
        4 => Just(Limit::None),
        1 => (1..12_usize).prop_map(Limit::Regions),
        1 => (1..40_usize).prop_map(Limit::Pages),
        1 => (0..4_usize).prop_map(Limit::IdleRegions),
        1 => (1..12_usize).prop_map(Limit::HardRegions),
        1 => (1..40_usize).prop_map(Limit::HardPages),
        1 => (1..12_usize).prop_map(Limit::BackendKeys),
    ];
    let constraint = prop_oneof![
        5 => Just(Constraint::None),
        1 => (1..12_usize).prop_map(Constraint::MaxPages),
        1 => (1..12_usize).prop_map(Constraint::MaxEntryPages),
        1 => Just(Constraint::NoOverlaps),
        1 => Just(Constraint::Alignment),
    ];
    (constraint, prop::bool::weighted(0.8), prop::bool::weighted(0.9), limit).prop_map(
        |(constraint, merge, leave_pinned, limit)| Settings {
            constraint,
            merge,
            leave_pinned,
            limit,
        },
    )
}

impl Settings {
    fn apply(self, builder: Builder) -> (Builder, Backend) {
        let builder = builder.reaper(false).merge(self.merge).leave_pinned(self.leave_pinned);
        let (builder, backend) = match self.constraint {
            Constraint::None => (builder, Backend::counting()),
            Constraint::MaxPages(count) => {
                (builder.max_registration(pages(count)), Backend::counting())
            }
            Constraint::MaxEntryPages(count) => {
                (builder.max_entry_bytes(pages(count)), Backend::counting())
            }
            Constraint::NoOverlaps => (builder, Backend::counting().refusing_overlaps()),
            Constraint::Alignment => (builder.alignment(pages(ALIGNMENT)), Backend::counting()),
        };
        match self.limit {
            Limit::None => (builder, backend),
            Limit::Regions(count) => (builder.max_regions(count), backend),
            Limit::Pages(count) => (builder.max_bytes(pages(count)), backend),
            Limit::IdleRegions(count) => (builder.max_idle_regions(count), backend),
            Limit::HardRegions(count) => (builder.hard_max_regions(count), backend),
            Limit::HardPages(count) => (builder.hard_max_bytes(pages(count)), backend),
            Limit::BackendKeys(count) => (builder, backend.with_keys(count)),
        }
    }
}

struct Model {
    cache: TestCache,
    ledger: Ledger,
    settings: Settings,
    memory: Mapping,
    held: Vec<Held>,
    /// Keys that no request may get any more: stale, revoked or made for a bypass.
    forbidden: HashSet<u64>,
    /// Keys with a range of theirs that is stale. A key with padding may go on serving the rest.
    stale_parts: Vec<(u64, Region)>,
    /// Those that are stale or revoked.
    lost: HashSet<u64>,
    /// Those of a bypass, if there are no hooks.
    unwatched: HashSet<u64>,
    /// All the rights that were ever requested for each page.
    requested: [Access; PAGES],
    /// Requests that must be hits, because nothing since could have cost them their entry.
    promised: Vec<(Region, Access)>,
}

fn overlap(a: Region, b: Region) -> bool {
    a.addr() < b.end() && b.addr() < a.end()
}

fn serves(granted: Access, wanted: Access) -> bool {
    let relaxed = |access: Access| access.contains(Access::RELAXED_ORDERING);
    granted.contains(wanted) && relaxed(granted) == relaxed(wanted)
}

impl Model {
    fn run(cache: TestCache, settings: Settings, steps: Vec<Step>) {
        let mut model = Self {
            ledger: cache.ledger(),
            cache,
            settings,
            memory: Mapping::aligned(PAGES.next_power_of_two()),
            held: Vec::new(),
            forbidden: HashSet::new(),
            stale_parts: Vec::new(),
            lost: HashSet::new(),
            unwatched: HashSet::new(),
            requested: [Access::LOCAL_READ; PAGES],
            promised: Vec::new(),
        };
        for step in steps {
            model.take(step);
            model.check_books();
        }
        model.held.clear();
        model.cache.finish();
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Request { pages, access, mode, way, keep } => {
                let unit =
                    if self.settings.constraint == Constraint::Alignment { ALIGNMENT } else { 1 };
                let exposed = pages.start / unit * unit..pages.end.next_multiple_of(unit);
                self.requested[exposed].iter_mut().for_each(|rights| *rights |= access);
                let held = self.request(self.region(pages), access, mode, way);
                self.held.extend(held.into_iter().filter(|_| keep));
            }
            Step::Find(pages, access) => {
                let (region, calls) = (self.region(pages), self.ledger.calls());
                match self.cache.find(region, access) {
                    Some(held) => self.check_answer(&held, region, access),
                    None => assert!(!self.is_promised(region, access), "not found"),
                }
                assert_eq!(self.ledger.calls(), calls);
            }
            Step::Release(_) | Step::ReleaseLater(_) | Step::Clone(_) | Step::Revoke(_)
                if self.held.is_empty() => {}
            Step::Clone(index) => self.held.push(index.get(&self.held).clone()),
            Step::Release(index) => drop(self.held.swap_remove(index.index(self.held.len()))),
            Step::ReleaseLater(index) => {
                let live = self.ledger.live_count();
                self.held.swap_remove(index.index(self.held.len())).release_later();
                assert_eq!(self.ledger.live_count(), live);
            }
            Step::Revoke(index) => {
                let held = self.held.swap_remove(index.index(self.held.len()));
                self.forbid(held.handle().serial, held.region());
                drop(held.revoke());
            }
            Step::Replace(pages) => self.replace(self.region(pages)),
            Step::EvictOne => {
                self.promised.clear();
                self.cache.evict_one();
            }
            Step::Flush => {
                self.promised.clear();
                self.cache.flush();
                self.assert_only_held_keys_remain();
            }
            Step::Collect => drop(self.cache.collect()),
        }
    }

    fn request(&mut self, region: Region, access: Access, mode: Mode, way: Way) -> Vec<Held> {
        let newest = self.ledger.books().registrations;
        // SAFETY: no peer ever learns a key.
        let options = unsafe { Options::new(access).mode(mode).allow_remote() };
        let whole = |held| vec![(region, held)];
        let result = match way {
            Way::Plain => self.cache.acquire(region, options).map(whole),
            Way::Exact => self.cache.acquire(region, options.exact()).map(whole),
            Way::Background => self.cache.begin(region, options).wait().map(whole),
            Way::InPieces => Pieces::acquire([(&self.cache, region)], options).map(|pieces| {
                pieces
                    .into_iter()
                    .map(|piece| (piece.region(), piece.into_registration()))
                    .collect()
            }),
        };
        let pieces =
            result.map_err(|error| self.check_refusal(&error, region, way)).unwrap_or_default();
        let mut next = region.addr();
        for (piece, held) in &pieces {
            assert_eq!(std::mem::replace(&mut next, piece.end()), piece.addr());
            assert!(way != Way::Exact || (held.region(), held.access()) == (region, access));
            self.check_answer(held, *piece, access);
            self.check_shape(held, *piece, (access, mode, way), newest);
        }
        assert!(pieces.is_empty() || next == region.end());
        pieces.into_iter().map(|(_, held)| held).collect()
    }

    /// `newest` is the last key from before the request.
    fn check_shape(
        &mut self,
        held: &Held,
        region: Region,
        (access, mode, way): (Access, Mode, Way),
        newest: u64,
    ) {
        let constraint = self.settings.constraint;
        let padding =
            if constraint == Constraint::Alignment { 2 * pages(ALIGNMENT - 1) } else { 0 };
        let is_tight = held.region().len() <= region.len() + padding;
        let is_new = held.handle().serial > newest;
        let may_coalesce = self.ledger.books().peak_keys >= 8
            && matches!(
                self.settings.limit,
                Limit::Regions(_) | Limit::HardRegions(_) | Limit::BackendKeys(_)
            );
        assert!(!is_new || may_coalesce || held.region().len() <= 4 * region.len() + padding);
        assert!(!is_new || self.settings.merge || is_tight);
        match mode {
            Mode::Cached => {
                assert!(
                    !is_new || way == Way::Exact || !self.is_promised(region, access),
                    "a needless miss"
                );
                let stays = match constraint {
                    Constraint::MaxEntryPages(count) => region.len() <= pages(count),
                    other => other != Constraint::NoOverlaps,
                };
                if is_new
                    && stays
                    && self.settings.leave_pinned
                    && self.settings.limit == Limit::None
                {
                    self.promised.push((region, access));
                }
            }
            Mode::Bypass => {
                assert!(is_new && is_tight && held.access() == access);
                self.forbidden.insert(held.handle().serial);
                if self.cache.rung() == pincache::Rung::Userfaultfd {
                    self.unwatched.insert(held.handle().serial);
                }
            }
            _ => assert!(is_new),
        }
    }

    fn replace(&mut self, region: Region) {
        for record in self.ledger.live().into_iter().filter(|record| overlap(record.region, region))
        {
            if self.settings.constraint == Constraint::Alignment {
                self.stale_parts.push((record.serial, region));
                self.promised.retain(|&(promised, _)| !overlap(record.region, promised));
            } else {
                self.forbid(record.serial, record.region);
            }
        }
        match self.cache.rung() {
            pincache::Rung::External => self.cache.invalidate(region),
            _ => self.memory.discard(region),
        }
    }

    fn forbid(&mut self, serial: u64, region: Region) {
        self.forbidden.insert(serial);
        self.lost.insert(serial);
        self.promised.retain(|&(promised, _)| !covers(region, promised));
    }

    fn region(&self, pages: Range<usize>) -> Region {
        self.memory.span(pages.start, pages.len())
    }

    fn is_promised(&self, region: Region, access: Access) -> bool {
        self.promised
            .iter()
            .any(|&(outer, granted)| covers(outer, region) && serves(granted, access))
    }

    fn check_answer(&self, held: &Held, region: Region, access: Access) {
        let serial = held.handle().serial;
        assert!(!self.forbidden.contains(&serial), "key {serial} is stale, revoked or private");
        assert!(
            !self.stale_parts.iter().any(|&(key, part)| key == serial && overlap(part, region))
        );
        let record = self
            .ledger
            .live()
            .into_iter()
            .find(|record| record.serial == serial)
            .expect("a live key");
        assert_eq!((record.region, record.access), (held.region(), held.access()));
        assert!(covers(record.region, region) && serves(record.access, access));
    }

    /// A refusal is right only if the held keys alone leave no room.
    fn check_refusal(&self, error: &Error, region: Region, way: Way) {
        let longest = match self.settings.constraint {
            Constraint::MaxPages(count) => pages(count),
            _ => usize::MAX,
        };
        if region.len() > longest && way != Way::InPieces {
            return assert_eq!(error.kind(), ErrorKind::TooLarge);
        }
        assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
        let live = self.ledger.live().into_iter();
        let held: Vec<_> = live.filter(|record| self.is_held(record.serial)).collect();
        let held_bytes: usize = held.iter().map(|record| record.region.len()).sum();
        // A list's own pieces take room too, and each may be a hit on something larger.
        let may_be_cut = way == Way::InPieces
            && (region.len() > longest || self.settings.constraint == Constraint::NoOverlaps);
        let is_blocked = held.iter().any(|record| overlap(record.region, region));
        match self.settings.limit {
            _ if is_blocked && self.settings.constraint == Constraint::NoOverlaps => {}
            Limit::HardRegions(_) | Limit::BackendKeys(_) | Limit::HardPages(_) if may_be_cut => {}
            Limit::HardRegions(count) | Limit::BackendKeys(count) => assert_eq!(held.len(), count),
            Limit::HardPages(count) => assert!(held_bytes + region.len() > pages(count)),
            limit => panic!("refused under {limit:?}"),
        }
    }

    fn is_held(&self, serial: u64) -> bool {
        self.held.iter().any(|held| held.handle().serial == serial)
    }

    fn assert_only_held_keys_remain(&self) {
        assert!(self.ledger.live().iter().all(|record| self.is_held(record.serial)));
    }

    fn check_books(&self) {
        for held in &self.held {
            assert!(self.ledger.is_live(held.handle().serial));
            let key = held.handle().serial;
            let has_lost = self.lost.contains(&key);
            assert!(
                held.has_lost_pages() == has_lost
                    || self.stale_parts.iter().any(|part| part.0 == key)
                    || (has_lost && self.unwatched.contains(&key))
            );
        }
        let live = self.ledger.live();
        for record in &live {
            let first = (record.region.addr() - self.memory.all().addr()) / page_size();
            let requested = &self.requested[first..][..record.region.len() / page_size()];
            for right in REMOTE_RIGHTS.into_iter().filter(|&right| record.access.contains(right)) {
                assert!(
                    requested.iter().all(|rights| rights.contains(right)),
                    "{record:?} exposes too much"
                );
            }
        }

        let longest = |status| {
            let entries = self.cache.entries().into_iter();
            entries
                .filter(|entry| Some(entry.status) == status || status.is_none())
                .map(|entry| entry.region.len())
                .max()
        };
        match self.settings.constraint {
            Constraint::MaxPages(count) => assert!(longest(None) <= Some(pages(count))),
            Constraint::MaxEntryPages(count) => {
                assert!(longest(Some(EntryStatus::Idle)) <= Some(pages(count)))
            }
            _ => {}
        }

        let stats = self.cache.stats();
        let classes = [stats.held, stats.idle, stats.dead, stats.uncached];
        assert_eq!(classes.iter().map(|usage| usage.entries).sum::<u64>(), live.len() as u64);
        assert_eq!(
            classes.iter().map(|usage| usage.bytes).sum::<u64>(),
            self.ledger.books().live_bytes as u64
        );
        match self.settings.limit {
            Limit::Regions(count) => assert!(stats.idle.entries <= count as u64),
            Limit::Pages(count) => assert!(stats.idle.bytes <= pages(count) as u64),
            Limit::IdleRegions(count) => assert!(stats.idle.entries <= count as u64),
            Limit::HardRegions(count) => assert!(self.ledger.books().peak_keys <= count),
            Limit::HardPages(count) => assert!(self.ledger.books().peak_bytes <= pages(count)),
            Limit::None | Limit::BackendKeys(_) => {}
        }
        assert!(self.settings.leave_pinned || stats.idle.entries == 0);
    }
}

fn explore(cases: usize, build: impl Fn(Settings) -> TestCache) {
    let mut runner = TestRunner::new(Config {
        cases: scaled(cases) as u32,
        rng_seed: RngSeed::Fixed(seed()),
        failure_persistence: None,
        ..Config::default()
    });
    let outcome = runner.run(&(settings(), steps()), |(settings, steps)| {
        Model::run(build(settings), settings, steps);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn random_programs_agree_with_the_model() {
    explore(2000, |settings| {
        let (builder, backend) = settings.apply(quiet());
        builder.build(backend).unwrap()
    });
}

#[test]
fn random_programs_agree_with_the_model_when_pages_are_really_replaced() {
    on_rungs(&WATCHING, |stage: Stage| {
        explore(200, |settings| {
            let (builder, backend) = settings.apply(Builder::default());
            stage.build(builder, backend)
        });
    });
}
