//! A mapping that a watch has left in pieces which never merge again can still grow and move.

use libc::{
    MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_NORESERVE, MAP_POPULATE, MREMAP_FIXED, MREMAP_MAYMOVE,
};
use pincache::{Cache, Region};

use crate::descriptors::close_the_librarys_descriptors;
use crate::operations::Route;
use crate::support::rungs::on_top_rung;
use crate::support::*;

const MIB: usize = 1 << 20;

fn part(of: Region, offset: usize, len: usize) -> Region {
    Region::new(of.addr() + offset, len)
}

/// Each leaves a range that would be one mapping without the cache, in the first half of `room`.
type Parting = fn(&TestCache, Region) -> Region;

const PARTINGS: [(&str, Parting); 4] = [
    ("a reservation that grows", |cache, room| {
        let protect = |pages: Region, protection| {
            // SAFETY: the pages are the test's own.
            assert_eq!(unsafe { libc::mprotect(pages.addr() as _, pages.len(), protection) }, 0);
        };
        protect(room, libc::PROT_NONE);
        for step in [part(room, 0, MIB), part(room, MIB, MIB)] {
            protect(step, libc::PROT_READ | libc::PROT_WRITE);
            fill(step, 1);
            cache.warm(part(room, 0, 64));
        }
        part(room, 0, 2 * MIB)
    }),
    ("a populated extension", |cache, room| {
        unmap(part(room, MIB, room.len() - MIB));
        fill(part(room, 0, MIB), 1);
        cache.warm(part(room, 0, 64));
        let flags = MAP_FIXED | MAP_POPULATE | MAP_NORESERVE;
        Route::Wrapper.map_anonymous(part(room, MIB, MIB), flags).unwrap();
        part(room, 0, 2 * MIB)
    }),
    ("a replaced edge beside a watch", |cache, room| {
        let (lower, upper) = (part(room, 0, 9 * MIB), part(room, 9 * MIB, MIB));
        unmap(room);
        Route::Wrapper.map_anonymous(upper, MAP_FIXED).unwrap();
        fill(upper, 1);
        cache.warm(upper);
        Route::Inline.map_anonymous(lower, MAP_FIXED).unwrap();
        Route::Wrapper.map_anonymous(part(room, 8 * MIB, MIB), MAP_FIXED).unwrap();
        lower
    }),
    ("growth by an inline call", |cache, room| {
        unmap(part(room, MIB, room.len() - MIB));
        fill(part(room, 0, MIB), 1);
        cache.warm(part(room, 0, 64));
        Route::Inline.call(libc::SYS_mremap, &[room.addr(), MIB, 2 * MIB, 0]).unwrap();
        part(room, 0, 2 * MIB)
    }),
];

fn unmap(pages: Region) {
    Route::Wrapper.call(libc::SYS_munmap, &[pages.addr(), pages.len()]).unwrap();
}

fn stamps(region: Region) -> impl Iterator<Item = (Region, u64)> {
    (0..region.len() / page_size()).map(move |page| (part(region, pages(page), 8), page as u64))
}

fn assert_stamped(region: Region) {
    for (word, stamp) in stamps(region) {
        // SAFETY: the test has mapped it, or else it is to crash.
        assert_eq!(unsafe { *(word.addr() as *const u64) }, stamp);
    }
}

/// Doubles `old` by moving it, and checks that every page has come along.
fn move_away(old: Region, to: Option<usize>) -> std::io::Result<Region> {
    stamps(old).for_each(|(word, stamp)| fill(word, stamp));
    let _ = Route::Inline.map_anonymous(Region::new(old.end(), pages(1)), MAP_FIXED_NOREPLACE);
    let flags = MREMAP_MAYMOVE | to.map_or(0, |_| MREMAP_FIXED);
    let args = [old.addr(), old.len(), 2 * old.len(), flags as usize, to.unwrap_or(0)];
    let new = Region::new(Route::Wrapper.call(libc::SYS_mremap, &args)?, 2 * old.len());
    assert_stamped(part(new, 0, old.len()));
    Ok(new)
}

#[test]
fn it_moves_with_its_contents_again_and_again_and_leaves_no_stale_key() {
    on_top_rung(|stage| {
        let cache = stage.cache();
        for (name, parting) in PARTINGS {
            for is_fixed in [false, true] {
                let (room, destination) =
                    (Mapping::new(21 * MIB / page_size()), Mapping::new(18 * MIB / page_size()));
                let old = parting(&cache, room.all());
                let key = cache.use_once(part(old, 0, 64));
                let new = move_away(old, is_fixed.then(|| destination.all().addr())).expect(name);
                unmap(move_away(new, None).expect(name));
                Route::Inline.map_anonymous(old, MAP_FIXED_NOREPLACE).expect(name);
                assert!(cache.is_fresh(part(old, 0, 64), key), "{name}");
            }
        }
    });
}

#[test]
fn mappings_that_were_never_watched_are_refused_as_ever() {
    on_top_rung(|stage| {
        let (_cache, memory) =
            (stage.build(Cache::builder(), Backend::counting()), Mapping::new(4));
        memory.advise(memory.span(2, 2), libc::MADV_DONTDUMP).unwrap();
        assert_eq!(move_away(memory.all(), None).unwrap_err().raw_os_error(), Some(libc::EFAULT));
    });
}

/// Two pieces of a mebibyte each, with a page after them that keeps them from growing in place.
fn two_pieces(cache: &TestCache) -> (Mapping, Region) {
    let room = Mapping::new(3 * MIB / page_size());
    let pieces = PARTINGS[1].1(cache, room.all());
    stamps(pieces).for_each(|(word, stamp)| fill(word, stamp));
    Route::Inline
        .map_anonymous(Region::new(pieces.end(), pages(1)), MAP_FIXED | MAP_POPULATE)
        .unwrap();
    (room, pieces)
}

#[test]
fn it_can_still_move_after_a_move_of_the_same_size_or_the_loss_of_our_descriptor() {
    on_top_rung(|stage| {
        let cache = stage.build(Cache::builder(), Backend::counting());
        let ((_room, old), to) = (two_pieces(&cache), Mapping::new(2 * MIB / page_size()));
        let args = [
            old.addr(),
            old.len(),
            old.len(),
            (MREMAP_MAYMOVE | MREMAP_FIXED) as usize,
            to.all().addr(),
        ];
        Route::Wrapper.call(libc::SYS_mremap, &args).unwrap();
        move_away(to.all(), None).unwrap();

        let (_room, old) = two_pieces(&cache);
        close_the_librarys_descriptors();
        assert_eq!(cache.rung(), pincache::Rung::Hooks);
        move_away(old, None).unwrap();
    });
}

#[test]
fn a_move_that_runs_out_of_mappings_loses_no_page() {
    on_top_rung(|stage| {
        let limit = process::mapping_limit();
        if limit > scaled(100_000) {
            return skip("it would take too long to reach vm.max_map_count");
        }
        let cache = stage.build(Cache::builder().reaper(false), Backend::counting());
        let all: Vec<_> = (0..16).map(|_| two_pieces(&cache)).collect();
        let filler = Mapping::new(2 * limit);
        let split = |index| filler.advise(filler.buffer(index), libc::MADV_DONTDUMP).is_ok();
        let (splits, mut failures) = ((0..limit).take_while(|index| split(*index)).count(), 0);
        // Each round gives two mappings back.
        for (round, (_, old)) in all.iter().enumerate() {
            let args = [old.addr(), old.len(), 2 * old.len(), MREMAP_MAYMOVE as usize];
            let result = Route::Wrapper.call(libc::SYS_mremap, &args);
            failures += usize::from(result.is_err());
            assert_stamped(Region::new(result.unwrap_or(old.addr()), old.len()));
            filler.advise(filler.buffer(splits - 1 - round), libc::MADV_DODUMP).unwrap();
        }
        assert!((1..all.len()).contains(&failures), "{failures}");
    });
}
