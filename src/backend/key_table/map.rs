//! A hash map from `u64` to `Arc<T>`: open addressing with linear probing and tombstones, resized by
//! read-copy-update, with epoch-based reclamation.
//!
//! Only lookups are lock-free; writers take a mutex. As in Cliff Click's table, a slot keeps its
//! first key for good, so a lookup never sees an entry move, or one key beside another's value.
//! Tombstones therefore count as load, and go when the table is copied.

use std::hash::{BuildHasher, RandomState};
use std::marker::PhantomData;
use std::mem::{self, ManuallyDrop};
use std::ops::Deref;
use std::panic::RefUnwindSafe;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crossbeam_epoch::{self as epoch, Atomic, Owned};
use crossbeam_utils::CachePadded;

const MIN_SLOTS: usize = 16;
/// No `Arc` has this address, because its counts come before its value.
const TOMBSTONE: usize = 1;

pub(super) struct Map<T> {
    /// Never null. A table that has been replaced is not written again.
    table: Atomic<Table<T>>,
    /// The writers' lock, kept off the cache line that lookups read.
    load: CachePadded<Mutex<Load>>,
    values: PhantomData<Arc<T>>,
}

// A writer runs none of `T`'s code, so no panic leaves the map half changed.
impl<T> RefUnwindSafe for Map<T> {}

#[derive(Default)]
struct Load {
    values: usize,
    /// Slots with a value or a tombstone. At most half of all, so that probes are short and end.
    claimed: usize,
}

struct Table<T> {
    /// Keyed, since callers may choose the keys.
    hasher: RandomState,
    /// A power of two of them.
    slots: Box<[Slot<T>]>,
}

struct Slot<T> {
    /// Fixed once `value` is not null.
    key: AtomicU64,
    /// Null until the slot is claimed, and then a tombstone or from `Arc::into_raw`. The map owns
    /// one count of each value in its current table.
    value: AtomicPtr<T>,
}

/// Keeps what lookups find from being freed. It delays all reclamation, so keep it briefly.
///
/// Crossbeam's own type would admit a guard of another collector, which protects nothing here.
pub(super) struct Guard(epoch::Guard);

/// It may drop values that were removed earlier, from any map.
pub(super) fn pin() -> Guard {
    Guard(epoch::pin())
}

/// The map's own `Arc`, borrowed without a write to its count.
pub(super) struct Found<'g, T>(ManuallyDrop<Arc<T>>, PhantomData<&'g T>);

impl<T> Deref for Found<'_, T> {
    type Target = Arc<T>;

    fn deref(&self) -> &Arc<T> {
        &self.0
    }
}

impl<T: Send + Sync + 'static> Map<T> {
    pub(super) fn new() -> Self {
        Self {
            table: Atomic::new(Table::with_room_for(0)),
            load: CachePadded::default(),
            values: PhantomData,
        }
    }

    /// What `key` had at some moment during the call. It may have been removed since.
    pub(super) fn get<'g>(&'g self, key: u64, guard: &'g Guard) -> Option<Found<'g, T>> {
        let (_, value) = self.table(guard).probe(key);
        // SAFETY: the map gives up its count only after the guards that could find the value are
        // gone, or when it is dropped. `Found` outlives neither, and never drops this `Arc`.
        is_value(value)
            .then(|| Found(ManuallyDrop::new(unsafe { Arc::from_raw(value) }), PhantomData))
    }

    /// Gives `value` back if `key` is in use.
    pub(super) fn insert(&self, key: u64, value: T) -> Result<Arc<T>, T> {
        let guard = pin();
        let mut load = self.lock();
        let table = self.table(&guard);
        let (slot, old) = table.probe(key);
        if is_value(old) {
            return Err(value);
        }
        let value = Arc::new(value);
        slot.fill(key, Arc::into_raw(value.clone()).cast_mut());
        load.values += 1;
        load.claimed += usize::from(old.is_null());
        if load.claimed == table.slots.len() / 2 {
            self.replace_table(load, &guard);
        }
        Ok(value)
    }

    /// Removes `key` if it has this very `value`, and tells whether it did. The map's count of the
    /// value is dropped later, on any thread.
    pub(super) fn remove(&self, key: u64, value: &Arc<T>) -> bool {
        let guard = pin();
        let mut load = self.lock();
        let table = self.table(&guard);
        let (slot, old) = table.probe(key);
        if !ptr::eq(old, Arc::as_ptr(value)) {
            return false;
        }
        // Release pairs with the Acquire in `probe`, which reads a tombstone's key too.
        slot.value.store(ptr::without_provenance_mut(TOMBSTONE), Release);
        // SAFETY: this is the map's count, and only one removal finds it.
        let count = unsafe { Arc::from_raw(old) };
        guard.0.defer(move || drop(count));
        load.values -= 1;
        if table.slots.len() > MIN_SLOTS && load.values < table.slots.len() / 16 {
            self.replace_table(load, &guard);
        }
        true
    }

    /// Copies the values to a table of the right size. Lookups under way finish in the old one.
    fn replace_table(&self, mut load: MutexGuard<'_, Load>, guard: &Guard) {
        let new = Table::with_room_for(load.values);
        for (key, value) in self.table(guard).entries() {
            new.probe(key).0.fill(key, value);
        }
        load.claimed = load.values;
        // Release pairs with the Acquire in `table`.
        let old = self.table.swap(Owned::new(new), Release, &guard.0);
        drop(load);
        // SAFETY: no later guard can reach the old table, and dropping it touches no value.
        unsafe { guard.0.defer_destroy(old) };
        // Or a large table would wait in this thread's own list of garbage until that fills.
        guard.0.flush();
    }

    fn table<'g>(&'g self, guard: &'g Guard) -> &'g Table<T> {
        // SAFETY: it is never null, and a replaced table outlives the guards that could load it.
        unsafe { self.table.load(Acquire, &guard.0).deref() }
    }

    fn lock(&self) -> MutexGuard<'_, Load> {
        self.load.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Drop for Map<T> {
    fn drop(&mut self) {
        // SAFETY: it is never null, and no lookup's borrow of the map is left.
        let table = unsafe { mem::take(&mut self.table).into_owned() };
        for (_, value) in table.entries() {
            // SAFETY: this is the map's count.
            drop(unsafe { Arc::from_raw(value) });
        }
    }
}

impl<T> Table<T> {
    /// At most a third full, so that the writes before the next copy pay for it.
    fn with_room_for(values: usize) -> Self {
        let len = (3 * values).next_power_of_two().max(MIN_SLOTS);
        let empty = |_| Slot { key: AtomicU64::new(0), value: AtomicPtr::default() };
        Self { hasher: RandomState::new(), slots: (0..len).map(empty).collect() }
    }

    /// The slot that `key` has claimed, or else the one that it would claim, and what was in it.
    fn probe(&self, key: u64) -> (&Slot<T>, *mut T) {
        let mut index = self.hasher.hash_one(key) as usize;
        loop {
            let slot = &self.slots[index & (self.slots.len() - 1)];
            // Acquire pairs with each store to the slot, so that its key and value can be read.
            let value = slot.value.load(Acquire);
            if value.is_null() || slot.key.load(Relaxed) == key {
                return (slot, value);
            }
            index = index.wrapping_add(1);
        }
    }

    /// Complete only while there is no other writer.
    fn entries(&self) -> impl Iterator<Item = (u64, *mut T)> {
        let entry = |slot: &Slot<T>| (slot.key.load(Relaxed), slot.value.load(Relaxed));
        self.slots.iter().map(entry).filter(|(_, value)| is_value(*value))
    }
}

impl<T> Slot<T> {
    fn fill(&self, key: u64, value: *mut T) {
        self.key.store(key, Relaxed);
        // Release pairs with the Acquire in `probe`.
        self.value.store(value, Release);
    }
}

fn is_value<T>(pointer: *mut T) -> bool {
    pointer.addr() > TOMBSTONE
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::sync::atomic::AtomicBool;
    use std::thread;
    use std::time::{Duration, Instant};

    use super::*;

    fn slots<T: Send + Sync + 'static>(map: &Map<T>) -> usize {
        map.table(&pin()).slots.len()
    }

    /// The mean number of claimed slots that a lookup of an absent key passes.
    fn mean_probe(map: &Map<u64>) -> f64 {
        let guard = pin();
        let slots = &map.table(&guard).slots;
        let is_claimed = |slot: &&Slot<u64>| !slot.value.load(Relaxed).is_null();
        let run = |start| slots[start..].iter().chain(slots).take_while(is_claimed).count();
        (0..slots.len()).map(run).sum::<usize>() as f64 / slots.len() as f64
    }

    #[test]
    fn it_agrees_with_a_hash_map_as_it_grows_and_shrinks() {
        let (map, mut model) = (Map::new(), HashMap::new());
        let mut random = fastrand::Rng::with_seed(1);
        for step in 0..200_000 {
            // From both ends of the range, since no key is reserved.
            let key = random.i64(-1000..1000) as u64;
            let percent_inserts = [90, 50, 1, 50][step / 20_000 % 4];
            if random.u8(..100) < percent_inserts {
                match map.insert(key, step) {
                    Ok(value) => assert!(model.insert(key, value).is_none()),
                    Err(value) => assert!(value == step && model.contains_key(&key)),
                }
            } else if let Some(value) = model.remove(&key) {
                assert!(!map.remove(key, &Arc::new(*value)), "an equal value is not the same");
                assert!(map.remove(key, &value));
                assert!(!map.remove(key, &value));
            }
            for key in [key, random.i64(-1000..1000) as u64] {
                let found = map.get(key, &pin()).map(|value| **value);
                assert_eq!(found, model.get(&key).map(|value| **value), "step {step}");
            }
            assert!(slots(&map) <= 16 * (model.len() + 1), "step {step}");
        }
    }

    #[test]
    fn probes_stay_short_under_churn_of_patterned_keys() {
        const KEPT: u64 = 1000;
        let patterns: [fn(u64) -> u64; 3] = [|n| n, |n| n << 40, |n| n % (KEPT + 1)];
        for key in patterns {
            let map = Map::new();
            let mut values = Vec::new();
            for n in 0..50 * KEPT {
                values.push(map.insert(key(n), n).unwrap());
                if let Some(old) = n.checked_sub(KEPT) {
                    assert!(map.remove(key(old), &values[old as usize]));
                }
                if n > KEPT && n % 500 == 0 {
                    // Theory gives 1.5 for a table that is half full.
                    assert!(mean_probe(&map) < 3.0 && slots(&map) <= 8 * KEPT as usize);
                }
            }
        }
    }

    #[test]
    fn a_value_is_dropped_once_but_not_under_a_guard() {
        let (map, token) = (Map::new(), Arc::new(()));
        let values: Vec<_> = (0..100).map(|key| map.insert(key, token.clone()).unwrap()).collect();
        let guard = pin();
        (0..90).zip(values).for_each(|(key, value)| assert!(map.remove(key, &value)));
        guard.0.flush();
        thread::spawn(|| (0..100).for_each(|_| pin().0.flush())).join().unwrap();
        assert_eq!(Arc::strong_count(&token), 1 + 100);

        drop((guard, map));
        let deadline = Instant::now() + Duration::from_secs(60);
        while Arc::strong_count(&token) != 1 {
            assert!(Instant::now() < deadline, "a value was leaked, or dropped twice");
            pin().0.flush();
        }
    }

    #[test]
    fn lookups_are_right_beside_resizes_and_removals() {
        const KEPT: u64 = 8;
        const CHURNED: u64 = 200;
        let (map, done) = (Map::new(), AtomicBool::new(false));
        (0..KEPT).for_each(|key| drop(map.insert(key, key).unwrap()));
        let read = || {
            while !done.load(Relaxed) {
                for churned in KEPT..KEPT + 2 * CHURNED {
                    let (guard, kept) = (pin(), churned % KEPT);
                    assert_eq!(map.get(kept, &guard).map(|value| **value), Some(kept));
                    assert!(map.get(churned, &guard).is_none_or(|value| **value == churned));
                }
            }
        };
        let write = |first: u64| {
            for _ in 0..2000 {
                let keys = first..first + CHURNED;
                let values: Vec<_> = keys.map(|key| map.insert(key, key).unwrap()).collect();
                for value in values {
                    assert!(map.remove(*value, &value));
                    assert!(map.get(*value, &pin()).is_none());
                }
            }
        };
        thread::scope(|scope| {
            let _readers = [scope.spawn(read), scope.spawn(read)];
            let writers = [KEPT, KEPT + CHURNED].map(|first| scope.spawn(move || write(first)));
            let results = writers.map(|writer| writer.join());
            done.store(true, Relaxed);
            assert!(results.iter().all(Result::is_ok));
        });
    }
}
