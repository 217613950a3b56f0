//! The LRU against a list of last uses.

use std::collections::HashMap;
use std::sync::Arc;

use proptest::prelude::*;

use super::{LISTS, Lru, Pool};
use crate::Region;
use crate::entry::{Entry, EntryPtr, Registered};
use crate::tree::{Tree, Writer};

/// An LRU of numbered entries, and the tick in which each member was last used.
struct Fixture {
    lru: Lru,
    entries: Vec<EntryPtr>,
    members: HashMap<usize, u64>,
    _tree: Writer<Registered>,
}

impl Fixture {
    fn new(len: usize) -> Self {
        let mut writer: Writer<Registered> = Writer::new(Arc::new(Tree::new()));
        let entries =
            (0..len).map(|at| writer.insert(Region::new(at, 1), |_| {}).unwrap().ptr()).collect();
        Self { lru: Lru::new(), entries, members: HashMap::new(), _tree: writer }
    }

    fn entry<'a>(&self, number: usize) -> Entry<'a> {
        // SAFETY: the fixture keeps the tree and removes nothing, and its methods keep no result.
        unsafe { self.entries[number].as_ref() }
    }

    /// Pushes the entry or, if it is a member, stamps it as a release does.
    fn touch(&mut self, number: usize) {
        if self.members.contains_key(&number) {
            self.lru.clock.stamp(&self.entry(number));
        } else {
            // SAFETY: it is no member.
            unsafe { self.lru.push(self.entry(number)) };
        }
        self.members.insert(number, self.lru.clock.now());
    }

    fn remove(&mut self, number: usize) {
        if self.members.remove(&number).is_some() {
            // SAFETY: it was a member.
            unsafe { self.lru.remove(self.entry(number)) };
        }
    }

    /// Removes the oldest, and checks that it is older than all others or tied with them.
    fn evict(&mut self) -> Option<usize> {
        assert_eq!(self.lru.len(), self.members.len());
        let oldest = self.lru.oldest(Pool::Any)?.entry;
        let number = self.entries.iter().position(|entry| *entry == oldest).unwrap();
        let horizon = (self.lru.clock.now() + 1).saturating_sub(LISTS);
        let least = self.members.values().min().unwrap();
        assert_eq!(self.members[&number].max(horizon), horizon.max(*least));
        self.remove(number);
        Some(number)
    }

    fn evict_all(&mut self) -> Vec<usize> {
        std::iter::from_fn(|| self.evict()).collect()
    }
}

#[test]
fn a_small_cache_leaves_in_exact_order_and_a_use_saves_an_entry() {
    let mut fixture = Fixture::new(5);
    [0, 1, 2, 3, 0, 4].into_iter().for_each(|number| fixture.touch(number));
    fixture.remove(2);
    assert_eq!(fixture.evict_all(), [1, 3, 0, 4]);
}

#[test]
fn entries_that_outlast_every_list_keep_their_order() {
    let mut fixture = Fixture::new(4);
    (0..3).for_each(|number| fixture.touch(number));
    (0..3 * LISTS).for_each(|_| _ = fixture.lru.tick());
    fixture.touch(3);
    assert_eq!(fixture.evict_all(), [0, 1, 2, 3]);
}

#[test]
fn a_large_cache_ticks_sixteen_times_in_a_turnover() {
    let mut fixture = Fixture::new(1601);
    (0..1601).for_each(|number| fixture.touch(number));
    let before = fixture.lru.clock.now();
    for _ in 0..1600 {
        let evicted = fixture.evict().unwrap();
        fixture.touch(evicted);
    }
    assert_eq!(fixture.lru.clock.now() - before, 16);
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_oldest_is_the_least_recently_used_but_for_ties(
        steps in prop::collection::vec((0..10u8, 0..80usize), 1..600),
    ) {
        let mut fixture = Fixture::new(80);
        for (step, number) in steps {
            match step {
                0 => fixture.remove(number),
                1 => _ = fixture.evict(),
                2 => (0..number / 4).for_each(|_| _ = fixture.lru.tick()),
                _ => fixture.touch(number),
            }
        }
        fixture.evict_all();
        prop_assert!(fixture.members.is_empty());
    }
}
