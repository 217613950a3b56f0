//! The software key table, used directly and through a cache.
#![cfg(feature = "key-table")]

#[path = "../support/mod.rs"]
mod support;

mod lifetimes;

use std::collections::HashSet;
use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use pincache::backend::key_table::Operation::{Atomic, Read, Write};
use pincache::backend::key_table::Refusal::{Denied, OutOfBounds, UnknownKey};
use pincache::backend::key_table::{Addressing, Key, KeyTable};
use pincache::{Access, Cache, Mode, Region, Registration};
use proptest::prelude::*;
use support::{Mapping, eventually, fill, pages};

fn read_write() -> Access {
    Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_WRITE
}

fn insert(
    table: &KeyTable,
    buffers: &[Region],
    access: Access,
    requested: Option<u64>,
) -> std::io::Result<Key> {
    // SAFETY: the tests copy only through keys of memory that they own.
    unsafe { table.insert(buffers, access, requested) }
}

fn cached_table(addressing: Addressing) -> (KeyTable, Cache<KeyTable>) {
    let table = KeyTable::new(addressing);
    (table.clone(), Cache::builder().reaper(false).build(table).unwrap())
}

fn expose(cache: &Cache<KeyTable>, region: Region) -> Registration<'static, KeyTable> {
    // SAFETY: as in `insert`.
    unsafe { cache.register_raw(region, read_write(), Mode::Cached) }.unwrap()
}

const SOMEWHERE: [Region; 1] = [Region::new(0x1000, 16)];

#[test]
fn a_put_and_a_get_cross_the_buffers_of_a_vectored_key() {
    let table = KeyTable::new(Addressing::Offset);
    let mut memory = *b"..........";
    let start = memory.as_mut_ptr().expose_provenance();
    let buffers = [Region::new(start + 6, 3), Region::new(start, 1), Region::new(start + 2, 3)];
    let key = insert(&table, &buffers, read_write(), None).unwrap();

    let mut reply = [0; 7];
    // SAFETY: nothing else touches `memory` meanwhile.
    unsafe {
        table.grant(key.value(), 1, 5, Write).unwrap().write(b"abcde").unwrap();
        table.grant(key.value(), 0, 7, Read).unwrap().read(&mut reply).unwrap();
    }
    assert_eq!((&memory, &reply), (b"c.de...ab.", b".abcde."));
}

#[test]
fn a_grant_copies_only_what_was_granted() {
    let (table, memory) = (KeyTable::new(Addressing::Offset), Mapping::new(1));
    let key = insert(&table, &[memory.all()], read_write(), None).unwrap();
    let [get, put] =
        [Read, Write].map(|operation| table.grant(key.value(), 0, 4, operation).unwrap());
    // SAFETY: nothing else touches the mapping.
    unsafe {
        assert_eq!((get.write(&[1; 4]), put.read(&mut [0; 4])), (Err(Denied), Err(Denied)));
        assert_eq!(
            (put.write(&[1; 5]), get.read(&mut [0; 3])),
            (Err(OutOfBounds), Err(OutOfBounds))
        );
    }
}

#[test]
fn each_operation_needs_its_own_right() {
    let table = KeyTable::new(Addressing::Offset);
    for (access, allowed) in [
        (Access::LOCAL_WRITE, None),
        (Access::REMOTE_READ, Some(Read)),
        (Access::REMOTE_WRITE, Some(Write)),
        (Access::REMOTE_ATOMIC, Some(Atomic)),
    ] {
        let key = insert(&table, &SOMEWHERE, access, None).unwrap();
        for operation in [Read, Write, Atomic] {
            let expected = (allowed != Some(operation)).then_some(Denied);
            assert_eq!(table.grant(key.value(), 0, 8, operation).err(), expected);
        }
    }
}

#[test]
fn a_requested_key_is_refused_while_it_is_in_use() {
    let table = KeyTable::new(Addressing::Offset);
    let key = insert(&table, &SOMEWHERE, Access::REMOTE_READ, Some(42)).unwrap();
    assert_eq!(key.value(), 42);
    assert_eq!(
        insert(&table, &SOMEWHERE, read_write(), Some(42)).unwrap_err().kind(),
        ErrorKind::AlreadyExists
    );
    assert_eq!(table.grant(42, 0, 1, Write).err(), Some(Denied), "the first key is untouched");

    let foreign =
        insert(&KeyTable::new(Addressing::Offset), &SOMEWHERE, read_write(), Some(42)).unwrap();
    assert_eq!(table.remove(foreign).unwrap_err().kind(), ErrorKind::NotFound);
    assert!(table.grant(42, 0, 1, Read).is_ok());

    table.remove(key).unwrap().wait();
    assert_eq!(table.grant(42, 0, 1, Read).err(), Some(UnknownKey));
    assert!(insert(&table, &SOMEWHERE, read_write(), Some(42)).is_ok());
}

#[test]
fn bad_buffers_are_refused() {
    let table = KeyTable::new(Addressing::VirtualAddress);
    let half = Region::new(1, usize::MAX / 2 + 1);
    for buffers in
        [&[][..], &[SOMEWHERE[0], Region::new(8, 0)], &[Region::new(usize::MAX, 2)], &[half, half]]
    {
        assert_eq!(
            insert(&table, buffers, read_write(), None).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }
}

#[test]
fn issued_keys_follow_no_pattern() {
    let issue = || {
        insert(&KeyTable::new(Addressing::Offset), &SOMEWHERE, read_write(), None).unwrap().value()
    };
    let keys: Vec<u64> = (0..1000).map(|_| issue()).collect();
    let steps: HashSet<u64> = keys.windows(2).map(|pair| pair[1].wrapping_sub(pair[0])).collect();
    assert_eq!(steps.len(), 999);
    for bit in 0..64 {
        // Nine standard deviations.
        assert!(
            (350..650).contains(&keys.iter().filter(|&key| key >> bit & 1 == 1).count()),
            "bit {bit}"
        );
    }
}

#[test]
fn a_removal_refuses_at_once_and_is_done_after_the_last_grant() {
    let table = KeyTable::new(Addressing::Offset);
    let key = insert(&table, &SOMEWHERE, read_write(), Some(1)).unwrap();
    let grant = table.grant(1, 0, 8, Write).unwrap();
    let removal = table.remove(key).unwrap();
    assert_eq!(table.grant(1, 0, 8, Write).err(), Some(UnknownKey));
    assert!(!removal.wait_timeout(Duration::ZERO));

    thread::spawn(move || drop(grant));
    removal.wait();
    assert!(removal.wait_timeout(Duration::ZERO));
}

#[test]
fn a_cached_key_is_reused_and_works_until_it_is_evicted() {
    for addressing in [Addressing::VirtualAddress, Addressing::Offset] {
        let ((table, cache), memory) = (cached_table(addressing), Mapping::new(2));
        let buffer = Region::new(memory.all().addr() + 100, 50);
        let key = expose(&cache, buffer).handle().value();
        let again = expose(&cache, buffer);
        assert_eq!(again.handle().value(), key);

        let address = again.handle().remote_address(buffer.addr()).unwrap();
        assert_eq!(
            address,
            if addressing == Addressing::Offset { 100 } else { buffer.addr() as u64 }
        );
        drop(again);
        assert_eq!(
            table.grant(key, address, 50, Read).unwrap().segments().collect::<Vec<_>>(),
            [buffer]
        );
        assert_eq!(table.grant(key, address, pages(1) as u64, Read).err(), Some(OutOfBounds));

        assert!(cache.evict_one());
        assert_eq!(table.grant(key, address, 50, Read).err(), Some(UnknownKey));
    }
}

#[test]
fn a_key_fails_as_soon_as_its_memory_is_unmapped() {
    for keep_held in [false, true] {
        let ((table, cache), memory) = (cached_table(Addressing::Offset), Mapping::new(2));
        let registration = expose(&cache, memory.all());
        let key = registration.handle().value();
        let _held = keep_held.then_some(registration);
        assert!(table.grant(key, 0, 8, Read).is_ok());

        memory.unmap(memory.span(1, 1));
        assert_eq!(table.grant(key, pages(1) as u64, 8, Read).err(), Some(UnknownKey));
        assert_eq!(table.grant(key, 0, 8, Read).is_ok(), keep_held, "the page that stays");
        assert_eq!(cache.stats().dead.entries, 1, "it has not been collected");
    }
}

#[test]
fn a_grant_keeps_its_key_through_eviction_and_delays_revocation() {
    let ((table, cache), memory) = (cached_table(Addressing::Offset), Mapping::new(1));
    let key = expose(&cache, memory.all()).handle().value();
    let grant = table.grant(key, 0, 8, Write).unwrap();
    assert_eq!(cache.flush(), 0);

    let revocation = expose(&cache, memory.all()).revoke();
    cache.collect();
    assert!(revocation.wait_timeout(Duration::ZERO).is_none());
    drop(grant);
    revocation.wait().unwrap();
    assert_eq!(table.grant(key, 0, 8, Write).err(), Some(UnknownKey));
    cache.close().unwrap();
}

#[test]
fn an_invalidated_key_refuses_even_while_a_grant_is_under_way() {
    let ((table, cache), memory) = (cached_table(Addressing::Offset), Mapping::new(1));
    let key = expose(&cache, memory.all()).handle().value();
    let _under_way = table.grant(key, 0, 8, Write).unwrap();
    cache.invalidate(memory.all());
    assert_eq!(table.grant(key, 0, 8, Write).err(), Some(UnknownKey));
}

#[test]
fn a_bypass_key_works_until_it_is_released() {
    let ((table, cache), memory) = (cached_table(Addressing::Offset), Mapping::new(1));
    // SAFETY: nothing is copied.
    let registration =
        unsafe { cache.register_raw(memory.all(), read_write(), Mode::Bypass) }.unwrap();
    let key = registration.handle().value();
    assert!(table.grant(key, 0, 8, Write).is_ok());
    drop(registration);
    assert_eq!(table.grant(key, 0, 8, Write).err(), Some(UnknownKey));
}

#[test]
fn no_put_lands_after_a_revocation_is_done() {
    let ((table, cache), memory) = (cached_table(Addressing::Offset), Mapping::new(16));
    let (window, payload) = (memory.all(), vec![0xff; pages(16)]);
    for _ in 0..100 {
        let registration = expose(&cache, window);
        let (key, putting) = (registration.handle().value(), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                while let Ok(grant) = table.grant(key, 0, window.len() as u64, Write) {
                    putting.store(true, SeqCst);
                    // SAFETY: the owner touches the window only after the revocation.
                    unsafe { grant.write(&payload) }.unwrap();
                }
            });
            eventually("a put starts", || putting.load(SeqCst));
            registration.revoke().wait().unwrap();
            fill(window, 0);
        });
        // SAFETY: no key covers the window now.
        let bytes = unsafe { std::slice::from_raw_parts(window.addr() as *const u8, window.len()) };
        assert!(!bytes.contains(&0xff));
    }
}

/// Mostly close to where a sum or a cast could wrap.
fn awkward_number() -> impl Strategy<Value = u64> {
    prop_oneof![
        5 => 0..40u64,
        2 => (0..40u64).prop_map(|below| u64::MAX - below),
        1 => (0..40u64, prop_oneof![Just(32), Just(63)]).prop_map(|(above, bit)| (1 << bit) + above),
        1 => any::<u64>(),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 5000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_request_gets_exactly_its_bytes_or_is_refused(
        buffers in prop::collection::vec((prop_oneof![0..200usize, usize::MAX - 300..usize::MAX - 100], 1..20usize), 1..5),
        addressing in prop_oneof![Just(Addressing::VirtualAddress), Just(Addressing::Offset)],
        distance in awkward_number(),
        len in awkward_number(),
    ) {
        let buffers: Vec<_> = buffers.into_iter().map(|(addr, len)| Region::new(addr, len)).collect();
        let table = KeyTable::new(addressing);
        let key = insert(&table, &buffers, read_write(), None).unwrap();
        let base = if addressing == Addressing::Offset { 0 } else { buffers[0].addr() as u64 };
        let address = base.wrapping_add(distance);

        // The model lists every byte, and does its sums where they cannot overflow.
        let each_byte = |region: Region| region.addr()..region.end();
        let bytes: Vec<usize> = buffers.iter().copied().flat_map(each_byte).collect();
        let start = i128::from(address) - i128::from(base);
        let end = start + i128::from(len);
        let in_bounds = start >= 0 && end <= bytes.len() as i128;
        let expected = in_bounds.then(|| bytes[start as usize..end as usize].to_vec()).ok_or(OutOfBounds);

        let granted = table.grant(key.value(), address, len, Write);
        prop_assert_eq!(granted.map(|grant| grant.segments().flat_map(each_byte).collect()), expected);
        prop_assert_eq!(table.grant(!key.value(), address, len, Write).err(), Some(UnknownKey));

        let local = bytes[distance as usize % bytes.len()];
        let round_trip = table.grant(key.value(), key.remote_address(local).unwrap(), 1, Read).unwrap();
        prop_assert_eq!(round_trip.segments().next(), Some(Region::new(local, 1)));
    }
}

#[test]
fn a_peer_that_never_pauses_cannot_put_off_a_revocation() {
    let ((table, cache), memory) = (cached_table(Addressing::Offset), Mapping::new(1));
    let registration = expose(&cache, memory.all());
    let key = registration.handle().value();
    let _under_way = table.grant(key, 0, 8, Write).unwrap();
    let _revocation = registration.revoke();
    assert_eq!(table.grant(key, 0, 8, Write).err(), Some(UnknownKey));
}
