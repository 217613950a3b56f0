//! A mapping that a watch has left in pieces which never merge again can still grow and move.

use libc::{
    MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_NORESERVE, MAP_POPULATE, MREMAP_FIXED, MREMAP_MAYMOVE,
};
use pincache::{Cache, Region};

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

/// Doubles `old` by moving it, and checks that every page has come along.
fn move_away(old: Region, to: Option<usize>) -> std::io::Result<Region> {
    stamps(old).for_each(|(word, stamp)| fill(word, stamp));
    let _ = Route::Inline.map_anonymous(Region::new(old.end(), pages(1)), MAP_FIXED_NOREPLACE);
    let flags = MREMAP_MAYMOVE | to.map_or(0, |_| MREMAP_FIXED);
    let args = [old.addr(), old.len(), 2 * old.len(), flags as usize, to.unwrap_or(0)];
    let new = Region::new(Route::Wrapper.call(libc::SYS_mremap, &args)?, 2 * old.len());
    for (word, stamp) in stamps(part(new, 0, old.len())) {
        // SAFETY: the mapping is there now.
        assert_eq!(unsafe { *(word.addr() as *const u64) }, stamp);
    }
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
                let key = cache.prime(part(old, 0, 64));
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
