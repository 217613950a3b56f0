//! Which memory is cached, which is registered each time, and which is an error.

use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;

use pincache::{Access, Cache, ErrorKind, Region, Rung};

use crate::operations::{Route, map_through_libc};
use crate::support::rungs::{WATCHING, WITH_USERFAULTFD, on_rungs, watch_with_own_userfaultfd};
use crate::support::*;

#[test]
fn statics_the_stack_and_the_heap_are_cached() {
    static ZEROED: [AtomicU64; 4096] = [const { AtomicU64::new(0) }; 4096];
    static INITIALISED: [AtomicU64; 4096] = [const { AtomicU64::new(1) }; 4096];
    on_rungs(&WATCHING, |stage| {
        let cache = stage.cache();
        let (stack, heap) = ([0_u64; 1024], vec![0_u64; 1024]);
        for region in [Region::of(&stack), Region::of(&heap)] {
            cache.warm(region);
        }
        // Initialised data lies in the program's file, and so may the first zeroed page.
        let mut statics = vec![Region::of(&ZEROED[2048..]), Region::of(&INITIALISED)];
        if !stage.has_hooks() && process::kernel_version() < (6, 7) {
            skip("this kernel's userfaultfd cannot watch initialised data");
            statics.pop();
        }
        for region in statics {
            cache.warm(region);
            assert!(!cache.pins(region) || cache.transfers(region, 2));
        }
        cache.finish();
    });
}

#[test]
fn huge_pages_are_cached_and_watched() {
    const HUGE: usize = 2 << 20;
    on_rungs(&WATCHING, |stage| {
        // Without reserving or touching them, this needs no pool of huge pages.
        let cache = stage.build(Cache::builder(), Backend::counting());
        let flags = libc::MAP_HUGETLB | libc::MAP_NORESERVE;
        let addr = match Route::Wrapper.map_anonymous(Region::new(0, 2 * HUGE), flags) {
            Ok(addr) => addr,
            Err(error) => return skip(format_args!("this kernel lacks huge pages: {error}")),
        };
        let buffer = Region::new(addr + HUGE + page_size(), page_size());
        let unused = Region::new(addr, HUGE);
        if stage.has_userfaultfd()
            && let Err(error) = watch_with_own_userfaultfd(unused)
            && error.raw_os_error() == Some(libc::EINVAL)
        {
            return skip("this kernel's userfaultfd cannot watch huge pages");
        }
        let old = cache.warm(buffer);
        Route::Wrapper.map_anonymous(Region::new(addr + HUGE, HUGE), libc::MAP_FIXED).unwrap();
        assert!(cache.is_fresh(buffer, old));
    });
}

#[test]
fn a_buffer_across_several_mappings_is_watched_in_each() {
    on_rungs(&WATCHING, |stage| {
        let (cache, memory) = (stage.cache(), Mapping::new(5));
        for page in [1, 3] {
            memory.advise(memory.span(page, 1), libc::MADV_DONTDUMP).unwrap();
        }
        let route = if stage.has_userfaultfd() { Route::Inline } else { Route::Wrapper };
        for page in 0..5 {
            let old = cache.prime(memory.all());
            route.map_anonymous(memory.span(page, 1), libc::MAP_FIXED).unwrap();
            assert!(cache.is_fresh(memory.all(), old), "page {page}");
            if route == Route::Inline && !stage.trusts_userfaultfd() {
                map_through_libc(memory.span(page, 1));
            }
        }
    });
}

fn truncate(file: &std::fs::File) {
    file.set_len(0).unwrap();
    file.set_len(pages(4) as u64).unwrap();
}

fn punch(file: &std::fs::File) {
    let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    // SAFETY: the call takes no pointer.
    let result = unsafe { libc::fallocate(file.as_raw_fd(), mode, pages(1) as _, pages(1) as _) };
    assert_eq!(result, 0);
}

#[test]
fn file_memory_is_not_cached_because_it_can_be_cut_unseen() {
    on_rungs(&WATCHING, |stage| {
        let cache = stage.cache();
        let trusting = stage
            .build(Cache::builder().cache_shared_mappings(true), Backend::pinning_if_possible());
        for (sharing, cut) in [
            (libc::MAP_SHARED, truncate as fn(&_)),
            (libc::MAP_SHARED, punch),
            (libc::MAP_PRIVATE, truncate),
        ] {
            let file = memfd(4);
            let memory = Mapping::of_file(&file, 4, sharing);
            let (old, trusted) = (cache.use_once(memory.all()), trusting.warm(memory.all()));
            cut(&file);
            assert!(cache.is_fresh(memory.all(), old));
            // The control: this is the risk that the setting takes.
            assert!(!trusting.is_fresh(memory.all(), trusted));
            assert!(!trusting.pins(memory.all()) || !trusting.transfers(memory.all(), 2));
        }
    });
}

#[test]
fn a_file_mapped_into_known_anonymous_memory_is_not_cached() {
    on_rungs(&WATCHING, |stage| {
        let (cache, memory, file) = (stage.cache(), Mapping::new(4), memfd(1));
        cache.warm(memory.span(0, 1));
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        let args = [
            memory.span(2, 1).addr(),
            pages(1),
            protection as _,
            flags as _,
            file.as_raw_fd() as _,
        ];
        Route::Wrapper.call(libc::SYS_mmap, &args).unwrap();
        for buffer in [memory.span(2, 1), memory.all()] {
            assert_ne!(cache.use_once(buffer), cache.use_once(buffer));
        }
        cache.warm(memory.span(3, 1));
    });
}

#[test]
fn an_unmapped_range_is_an_error_and_the_other_entries_stay() {
    on_rungs(&WATCHING, |stage| {
        let cache = stage.build(Cache::builder().max_regions(1), Backend::pinning_if_possible());
        let memory = Mapping::new(8);
        let serial = cache.warm(memory.span(0, 2));
        memory.unmap(memory.span(4, 2));
        for bad in [memory.span(4, 1), memory.span(3, 2), memory.span(5, 2), memory.span(1, 7)] {
            let error = cache.try_hold(bad).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unmapped, "{error}");
            assert!(error.to_string().contains("mapped"), "{error}");
            assert!(cache.find(bad, Access::LOCAL_READ).is_none());
            assert_eq!(cache.use_once(memory.span(0, 2)), serial);
        }
        cache.finish();
    });
}

#[test]
fn a_read_only_mapping_is_cached_for_a_backend_that_can_pin_it() {
    on_rungs(&WATCHING, |stage| {
        let memory = Mapping::new(2);
        memory.protect(libc::PROT_READ);
        stage.build(Cache::builder(), Backend::counting()).warm(memory.all());
    });
}

#[test]
fn a_range_that_the_monitor_refuses_is_registered_each_time() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        let (cache, owned_by_the_host) = (stage.cache(), Mapping::new(2));
        let _host = watch_with_own_userfaultfd(owned_by_the_host.all()).unwrap();
        cache.warm(Mapping::new(2).all());
        let Some(()) = seccomp::block_watching() else {
            return;
        };
        for memory in [&owned_by_the_host, &Mapping::new(2)] {
            let old = cache.use_once(memory.all());
            assert!(!cache.ledger().is_live(old));
            assert!(cache.is_fresh(memory.all(), old));
        }
    });
}

#[test]
fn the_external_monitor_caches_any_memory() {
    on_rungs(&[Rung::External], |stage| {
        stage.cache().warm(Mapping::of_file(&memfd(1), 1, libc::MAP_SHARED).all());
    });
}
