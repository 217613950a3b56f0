//! A program may close descriptors that it did not open, and reuse their numbers.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use pincache::Cache;

use crate::operations::refill;
use crate::support::rungs::{WITH_USERFAULTFD, on_rungs};
use crate::support::*;

fn the_librarys_userfaultfd() -> i32 {
    let is_userfaultfd = |fd: &i32| {
        std::fs::read_link(format!("/proc/self/fd/{fd}"))
            .is_ok_and(|target| target.to_string_lossy().contains("userfaultfd"))
    };
    (3..100).find(is_userfaultfd).unwrap()
}

fn assert_inline_unmaps_leave_no_stale_key(cache: &TestCache, cached_earlier: &Mapping) {
    for memory in [cached_earlier, &Mapping::new(1), cached_earlier] {
        let old = cache.use_once(memory.all());
        memory.unmap_inline(memory.all());
        refill(memory.all()).unwrap();
        assert!(cache.is_fresh(memory.all(), old));
    }
}

#[test]
fn closing_every_descriptor_causes_no_hang_and_no_stale_key() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        let (cache, memory) = (stage.build(Cache::builder(), Backend::counting()), Mapping::new(1));
        cache.warm(memory.all());
        // SAFETY: only the library has descriptors in this range.
        unsafe {
            (3..100).for_each(|fd| _ = libc::close(fd));
            // These can be polled, and never become ready.
            (3..100).for_each(|_| _ = libc::epoll_create1(0));
        }
        assert_inline_unmaps_leave_no_stale_key(&cache, &memory);
    });
}

#[test]
fn the_reader_takes_no_data_from_whatever_gets_its_number() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        let (cache, memory) = (stage.build(Cache::builder(), Backend::counting()), Mapping::new(1));
        cache.warm(memory.all());
        let (mut sender, mut receiver) = UnixStream::pair().unwrap();
        receiver.set_nonblocking(true).unwrap();
        // SAFETY: the call takes no pointer.
        assert!(unsafe { libc::dup2(receiver.as_raw_fd(), the_librarys_userfaultfd()) } >= 0);
        sender.write_all(b"hello").unwrap();
        assert_inline_unmaps_leave_no_stale_key(&cache, &memory);
        assert_eq!(receiver.read(&mut [0; 8]).unwrap(), 5);
    });
}
