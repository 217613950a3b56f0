//! The io_uring backend, on real rings.
#![cfg(feature = "io-uring")]

mod support;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::thread;

use io_uring::{IoUring, opcode, types};
use nix::sys::resource::{Resource, setrlimit};
use pincache::backend::io_uring::FixedBuffers;
use pincache::{Access, Cache, Error, ErrorKind, Mode, Monitor, Region, Registration};
use support::process::forked;
use support::{Mapping, fill, isolated, page_size, required, skip};

fn ring() -> Option<IoUring> {
    required("io_uring", IoUring::new(1))
}

/// No monitor and no reaper, so that only the test decides when the backend is called.
fn cache_on(ring: &IoUring, slots: u16) -> Cache<FixedBuffers> {
    let table = FixedBuffers::new(ring.as_fd(), slots).unwrap();
    Cache::builder().monitor(Monitor::External).reaper(false).build(table).unwrap()
}

fn pin(
    cache: &Cache<FixedBuffers>,
    region: Region,
) -> Result<Registration<'static, FixedBuffers>, Error> {
    // SAFETY: no remote right is granted, and the kernel only reads the pinned pages.
    unsafe { cache.register_raw(region, Access::LOCAL_READ, Mode::Cached) }
}

/// The first word of `region`, as the kernel sees it through slot `index`.
fn word_behind(ring: &mut IoUring, index: u16, region: Region) -> io::Result<u64> {
    let (sender, mut receiver) = UnixStream::pair()?;
    let send = opcode::WriteFixed::new(types::Fd(sender.as_raw_fd()), region.addr() as _, 8, index);
    // SAFETY: the kernel reads only pinned pages, and is done before this returns.
    unsafe { ring.submission().push(&send.build()) }.unwrap();
    ring.submit_and_wait(1)?;
    match ring.completion().next().unwrap().result() {
        8 => {}
        failure => return Err(io::Error::from_raw_os_error(-failure)),
    }
    let mut word = [0; 8];
    receiver.read_exact(&mut word)?;
    Ok(u64::from_ne_bytes(word))
}

#[track_caller]
fn assert_says(error: impl ToString, words: &str) {
    let message = error.to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn a_slot_pins_the_pages_until_it_is_deregistered() {
    let Some(mut ring) = ring() else { return };
    let (cache, memory) = (cache_on(&ring, 4), Mapping::new(1));
    fill(memory.all(), 1);
    let index = pin(&cache, memory.all()).unwrap().handle().index();

    memory.discard(memory.all());
    fill(memory.all(), 2);
    assert_eq!(
        word_behind(&mut ring, index, memory.all()).unwrap(),
        1,
        "the old pages are still pinned"
    );

    cache.flush();
    assert_eq!(
        word_behind(&mut ring, index, memory.all()).unwrap_err().raw_os_error(),
        Some(libc::EFAULT)
    );
    let index = pin(&cache, memory.all()).unwrap().handle().index();
    assert_eq!(word_behind(&mut ring, index, memory.all()).unwrap(), 2);
}

#[test]
fn a_full_table_evicts_and_fails_only_when_all_is_held() {
    let Some(mut ring) = ring() else { return };
    let (cache, memory) = (cache_on(&ring, 2), Mapping::for_buffers(8));
    for stamp in 0..8 {
        let buffer = memory.buffer(stamp as usize);
        fill(buffer, stamp);
        let pinned = pin(&cache, buffer).unwrap();
        assert_eq!(word_behind(&mut ring, pinned.handle().index(), buffer).unwrap(), stamp);
    }

    let _held = [0, 1].map(|index| pin(&cache, memory.buffer(index)).unwrap());
    let error = pin(&cache, memory.buffer(2)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Exhausted);
    assert_says(error, "every slot");
}

#[test]
fn memory_that_cannot_be_pinned_costs_no_slot_and_no_entry() {
    let Some(ring) = ring() else { return };
    let (cache, good) = (cache_on(&ring, 2), Mapping::for_buffers(2));
    drop(pin(&cache, good.buffer(0)).unwrap());
    let (read_only, holed) = (Mapping::new(1), Mapping::new(3));
    read_only.protect(libc::PROT_READ);
    holed.unmap(holed.span(1, 1));

    let error = pin(&cache, read_only.all()).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EFAULT));
    assert_says(error, "writable");
    assert_says(pin(&cache, holed.all()).unwrap_err(), "mapped");

    drop(pin(&cache, good.buffer(1)).unwrap());
    assert_eq!((cache.stats().idle.entries, cache.stats().evictions), (2, 0));
}

#[test]
fn bad_arguments_are_explained() {
    let Some(ring) = ring() else { return };
    for slots in [0, FixedBuffers::MAX_SLOTS + 1] {
        assert_says(FixedBuffers::new(ring.as_fd(), slots).unwrap_err(), "1 to 16384 slots");
    }
    let not_a_ring = File::open("/dev/null").unwrap();
    assert_says(FixedBuffers::new(not_a_ring.as_fd(), 1).unwrap_err(), "not an io_uring");

    let _first = FixedBuffers::new(ring.as_fd(), 1).unwrap();
    assert_says(FixedBuffers::new(ring.as_fd(), 1).unwrap_err(), "already has a buffer table");
}

#[test]
fn the_ring_and_the_cache_can_go_in_either_order() {
    let Some(ring) = ring() else { return };
    let memory = Mapping::new(1);
    let first = cache_on(&ring, 1);
    drop(pin(&first, memory.all()).unwrap());
    drop(first);

    let second = cache_on(&ring, 1);
    drop(ring);
    drop(pin(&second, memory.all()).unwrap());
    second.close().unwrap();
}

#[test]
fn a_single_issuer_ring_serves_its_own_thread_and_explains_itself_to_others() {
    let single_issuer = IoUring::builder().setup_single_issuer().build(1);
    if single_issuer.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL)) {
        return skip("this kernel lacks IORING_SETUP_SINGLE_ISSUER");
    }
    let Some(ring) = required("a single-issuer io_uring", single_issuer) else {
        return;
    };
    let (cache, memory) = (cache_on(&ring, 1), Mapping::new(1));

    let refused = thread::scope(|scope| scope.spawn(|| pin(&cache, memory.all())).join().unwrap());
    assert_says(refused.unwrap_err(), "on another thread");
    drop(pin(&cache, memory.all()).unwrap());
    cache.close().unwrap();
}

#[test]
fn a_forked_child_leaves_the_parents_table_alone() {
    isolated(|| {
        let Some(mut ring) = ring() else { return };
        let (cache, memory) = (cache_on(&ring, 1), Mapping::new(1));
        fill(memory.all(), 7);
        let index = pin(&cache, memory.all()).unwrap().handle().index();
        let mut cache = Some(cache);
        forked(|| drop(cache.take()));
        assert_eq!(word_behind(&mut ring, index, memory.all()).unwrap(), 7);

        // A child's new cache works, but not with a table that it inherited.
        drop(cache);
        let mut table = Some(FixedBuffers::new(ring.as_fd(), 1).unwrap());
        forked(|| {
            let cache =
                Cache::builder().monitor(Monitor::External).build(table.take().unwrap()).unwrap();
            assert_says(pin(&cache, memory.all()).unwrap_err(), "parent process");
        });
        assert_says(FixedBuffers::new(ring.as_fd(), 1).unwrap_err(), "already has a buffer table");
    });
}

/// Kernels before 6.4 give the room back a second late.
#[test]
fn memlock_room_can_be_reused_right_after_an_eviction() {
    isolated(|| {
        const LIMIT: u64 = 2 << 20;
        let limited = setrlimit(Resource::RLIMIT_MEMLOCK, LIMIT, LIMIT);
        let Some(()) = required("a memlock limit of 2 MiB", limited) else {
            return;
        };
        // SAFETY: neither call takes a pointer. Root is not charged; this id shares with nobody.
        assert!(unsafe {
            libc::geteuid() != 0 || libc::setuid(40_000 + std::process::id() % 20_000) == 0
        });

        let Some(ring) = ring() else { return };
        let table = FixedBuffers::new(ring.as_fd(), 4).unwrap();
        let cache =
            Cache::builder().monitor(Monitor::External).max_bytes(usize::MAX).build(table).unwrap();
        let over_half = || Mapping::new(LIMIT as usize / 2 / page_size() + 1);
        for memory in &[over_half(), over_half(), over_half()] {
            drop(pin(&cache, memory.all()).unwrap());
        }
        assert_eq!(cache.stats().evictions, 2);
    });
}
