//! A cache's key works for exactly as long as it should: page by page while it is held, and not at
//! all once it is dead and released.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{ptr, thread};

use pincache::backend::key_table::Operation::{Atomic, Write};
use pincache::backend::key_table::{Addressing, KeyTable};
use pincache::{Builder, Cache, Mode, Monitor, Region, Registration, Rung};

use crate::support::rungs::{WATCHING, WITH_HOOKS, WITH_USERFAULTFD, on_rungs};
use crate::support::{Mapping, inline_syscall, page_size, pages, scaled};
use crate::{cached_table, expose, read_write};

const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

type Held = Registration<'static, KeyTable>;

/// For each page of the registration, whether a put to it is granted.
fn reachable(table: &KeyTable, held: &Held) -> Vec<bool> {
    let offsets = (0..held.region().len() as u64).step_by(page_size());
    offsets.map(|offset| table.grant(held.handle().value(), offset, 8, Write).is_ok()).collect()
}

/// # Safety
/// Whatever is mapped in `region` is the caller's to replace.
unsafe fn map_over(region: Region, flags: i32) -> bool {
    // SAFETY: the caller's promise.
    let at = unsafe { libc::mmap(region.addr() as _, region.len(), READ_WRITE, flags, -1, 0) };
    at as usize == region.addr()
}

#[test]
fn a_held_key_refuses_just_the_pages_that_went() {
    on_rungs(&WATCHING, |stage| {
        let (table, cache) = cached_table(Addressing::Offset);
        let memory = Mapping::new(140);
        let held = expose(&cache, memory.all());
        let mut gone = vec![1, 63, 64, 70, 139];
        memory.unmap(memory.span(1, 1));
        memory.discard(memory.span(63, 2));
        cache.invalidate(Region::new(memory.span(70, 1).addr() + 100, 1));
        // SAFETY: the page is this mapping's.
        assert!(unsafe { map_over(memory.span(139, 1), PRIVATE | libc::MAP_FIXED) });
        if stage.has_userfaultfd() {
            memory.unmap_inline(memory.span(100, 1));
            gone.push(100);
        }
        for _ in ["before collection", "after it"] {
            let expected: Vec<_> = (0..140).map(|page| !gone.contains(&page)).collect();
            assert_eq!(reachable(&table, &held), expected);
            cache.collect();
        }
        let across = |len| table.grant(held.handle().value(), 0, len as u64, Write).is_ok();
        assert_eq!([across(pages(1)), across(pages(1) + 1)], [true, false]);
    });
}

#[test]
fn a_call_that_leaves_the_pages_in_place_costs_a_held_key_nothing() {
    on_rungs(&WITH_HOOKS, |stage| {
        let (table, cache) = cached_table(Addressing::Offset);
        let memory = Mapping::new(8);
        let held = expose(&cache, memory.span(0, 2));
        let start = memory.all().addr() as *mut libc::c_void;
        // SAFETY: each call concerns this mapping alone, and leaves its first two pages.
        unsafe {
            assert_eq!(libc::mremap(start, pages(8), pages(4), libc::MREMAP_MAYMOVE), start);
            assert_eq!(libc::mremap(start, pages(4), pages(8), libc::MREMAP_MAYMOVE), start);
            let too_large = libc::mremap(start, pages(8), 1 << 60, libc::MREMAP_MAYMOVE);
            let fixed = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
            let onto_itself = libc::mremap(start, pages(8), pages(8), fixed, start);
            assert_eq!([too_large, onto_itself], [libc::MAP_FAILED; 2]);
            assert!(!map_over(memory.all(), libc::MAP_PRIVATE | libc::MAP_FIXED), "it has no file");
        }
        assert!(memory.advise(memory.all(), libc::MADV_REMOVE).is_err(), "it is private");
        assert_eq!(reachable(&table, &held), [true, true]);
        if stage.has_userfaultfd() {
            memory.unmap_inline(memory.span(1, 1));
            assert_eq!(reachable(&table, &held), [true, false], "the pages are still watched");
        }
    });
}

#[test]
fn the_last_owners_unmap_does_not_end_the_next_owners_key() {
    on_rungs(&WITH_USERFAULTFD, |_| {
        let (table, cache) = cached_table(Addressing::Offset);
        // Large and resident, so that the address is free well before the event is sent.
        let memory = Mapping::new(512);
        let (all, page) = (memory.all(), memory.span(0, 1));
        for round in 0..scaled(1000) {
            // SAFETY: the range is this test's.
            assert!(unsafe { map_over(all, PRIVATE | libc::MAP_FIXED | libc::MAP_POPULATE) });
            drop(expose(&cache, page));
            let start = AtomicBool::new(false);
            let held = thread::scope(|scope| {
                scope.spawn(|| {
                    start.store(true, SeqCst);
                    // SAFETY: as above.
                    unsafe {
                        inline_syscall(libc::SYS_munmap, [all.addr(), all.len(), 0, 0, 0, 0])
                    }
                    .unwrap();
                });
                // SAFETY: this flag replaces nothing.
                let map_again = || unsafe { map_over(all, PRIVATE | libc::MAP_FIXED_NOREPLACE) };
                while !start.load(SeqCst) || !map_again() {
                    thread::yield_now();
                }
                expose(&cache, page)
            });
            assert_eq!(reachable(&table, &held), [true], "round {round}");
        }
    });
}

#[test]
fn a_held_key_survives_the_freeing_of_other_blocks_of_its_entry() {
    on_rungs(&[Rung::HooksAndUserfaultfd], |_| {
        let (table, cache) = cached_table(Addressing::VirtualAddress);
        // SAFETY: the heap grows and shrinks by what this test adds to it, in a process of its own.
        unsafe {
            let start = (libc::sbrk(pages(65) as _) as usize).next_multiple_of(page_size());
            drop(expose(&cache, Region::new(start, pages(64))));
            let held = expose(&cache, Region::new(start, pages(1)));
            assert_eq!(held.region().len(), pages(64), "it is a hit on the older entry");
            assert_eq!(libc::brk(ptr::without_provenance_mut(start + pages(8))), 0);
            let put =
                |page| table.grant(held.handle().value(), (start + pages(page)) as _, 8, Write);
            assert_eq!([0, 7, 8].map(|page| put(page).is_ok()), [true, true, false]);
        }
    });
}

/// Each way in which an entry comes to die at its last release: the settings, the mode, and what
/// happens to it while it is held.
type Doom = (fn(Builder) -> Builder, Mode, fn(&Cache<KeyTable>, &Mapping));

#[test]
fn overlapping_grants_do_not_keep_a_released_key_going() {
    let dooms: [Doom; 6] = [
        (|builder| builder, Mode::Bypass, |_, _| {}),
        (|builder| builder, Mode::Persistent, |_, _| {}),
        (|builder| builder.leave_pinned(false), Mode::Cached, |_, _| {}),
        (|builder| builder.max_regions(0), Mode::Cached, |_, _| {}),
        (|builder| builder, Mode::Cached, |cache, memory| cache.invalidate(memory.span(1, 1))),
        (|builder| builder, Mode::Cached, |cache, memory| drop(expose(cache, memory.all()))),
    ];
    for (index, (settings, mode, meanwhile)) in dooms.into_iter().enumerate() {
        let (table, memory) = (KeyTable::new(Addressing::Offset), Mapping::new(3));
        let builder = Cache::builder().monitor(Monitor::External).reaper(false);
        let cache = settings(builder).build(table.clone()).unwrap();
        // SAFETY: nothing is copied.
        let held = unsafe { cache.register_raw(memory.span(0, 2), read_write(), mode) }.unwrap();
        let key = held.handle().value();
        let under_way = table.grant(key, 0, 8, Write).unwrap();
        meanwhile(&cache, &memory);
        assert!(table.grant(key, 0, 8, Write).is_ok(), "case {index}: it is still held");

        drop(held);
        assert!(table.grant(key, 0, 8, Write).is_err(), "case {index}");
        cache.flush();
        assert_eq!(cache.entries().len(), 1, "case {index}: the grant keeps it registered");
        drop(under_way);
        assert_eq!(cache.entries(), [], "case {index}");
    }
}

#[test]
fn a_key_that_an_evictor_found_in_use_is_idle_again_after_its_last_grant() {
    let ((table, cache), memory) = (cached_table(Addressing::Offset), Mapping::new(1));
    let key = expose(&cache, memory.all()).handle().value();
    let first = table.grant(key, 0, 8, Write).unwrap();
    assert!(!cache.evict_one() && cache.close().is_err());
    let second = table.grant(key, 0, 8, Write).unwrap();
    drop(first);
    assert!(!cache.evict_one());
    drop(second);
    assert!(cache.evict_one());
}

#[test]
fn a_refused_request_never_counts_as_a_use() {
    let ((table, cache), memory) = (cached_table(Addressing::Offset), Mapping::new(1));
    let key = expose(&cache, memory.all()).handle().value();
    let refuse = |_| assert!(table.grant(key, 0, 8, Atomic).is_err());
    crate::support::under_load(1, refuse, || {
        (0..scaled(200_000)).for_each(|_| assert_eq!(cache.stats().held.entries, 0));
    });
}
