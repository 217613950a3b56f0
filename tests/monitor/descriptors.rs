//! A program may close descriptors that it did not open, and reuse their numbers.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use pincache::{Cache, Rung};

use crate::operations::refill;
use crate::support::rungs::{Stage, WITH_USERFAULTFD, on_rungs, watch_with_own_userfaultfd};
use crate::support::*;

/// Only for a child process that has opened nothing of its own.
pub fn close_the_librarys_descriptors() {
    // SAFETY: only the library has descriptors in this range.
    (3..100).for_each(|fd| _ = unsafe { libc::close(fd) });
}

fn the_librarys_userfaultfd() -> i32 {
    let is_userfaultfd = |fd: &i32| {
        std::fs::read_link(format!("/proc/self/fd/{fd}"))
            .is_ok_and(|target| target.to_string_lossy().contains("userfaultfd"))
    };
    (3..100).find(is_userfaultfd).unwrap()
}

/// It steps down and says so, and still notices all that the lower rung claims.
fn assert_steps_down(stage: Stage, cache: &TestCache, cached_earlier: &Mapping) {
    let old = cache.use_once(cached_earlier.all());
    cached_earlier.unmap_inline(cached_earlier.all());
    refill(cached_earlier.all()).unwrap();
    assert!(cache.is_fresh(cached_earlier.all(), old));

    let memory = Mapping::new(1);
    let old =
        if stage.has_hooks() { cache.warm(memory.all()) } else { cache.use_once(memory.all()) };
    assert_eq!(cache.rung(), if stage.has_hooks() { Rung::Hooks } else { Rung::Unwatched });
    assert!(cache.rung_reason().contains("descriptor was closed"), "{}", cache.rung_reason());
    memory.discard(memory.all());
    assert!(cache.is_fresh(memory.all(), old));
}

#[test]
fn closing_every_descriptor_causes_no_hang_and_no_stale_key() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        let (cache, memory) = (stage.build(Cache::builder(), Backend::counting()), Mapping::new(1));
        cache.warm(memory.all());
        close_the_librarys_descriptors();
        // SAFETY: it only creates descriptors.
        unsafe {
            // These can be polled, and never become ready.
            (3..100).for_each(|_| _ = libc::epoll_create1(0));
        }
        assert_steps_down(stage, &cache, &memory);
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
        assert_steps_down(stage, &cache, &memory);
        assert_eq!(receiver.read(&mut [0; 8]).unwrap(), 5);
    });
}

#[test]
fn the_programs_own_userfaultfd_is_not_taken_for_ours() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        let (cache, memory) = (stage.build(Cache::builder(), Backend::counting()), Mapping::new(1));
        cache.warm(memory.all());
        let (ours, theirs) = (the_librarys_userfaultfd(), Mapping::new(1));
        let their_descriptor = watch_with_own_userfaultfd(theirs.all()).unwrap();
        // SAFETY: the call takes no pointer.
        assert!(unsafe { libc::dup2(their_descriptor.as_raw_fd(), ours) } >= 0);
        assert_steps_down(stage, &cache, &memory);
        drop(cache);
        // SAFETY: as above.
        assert!(unsafe { libc::fcntl(ours, libc::F_GETFD) } >= 0, "it was closed");
    });
}

/// It has the same inode as ours.
#[test]
fn the_programs_own_list_of_mappings_is_not_closed() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        let cache = stage.build(Cache::builder(), Backend::counting());
        close_the_librarys_descriptors();
        let files = [(); 8].map(|()| std::fs::File::open("/proc/self/maps").unwrap());
        drop(cache);
        assert!(files.into_iter().all(|mut file| file.read(&mut [0]).is_ok()));
    });
}

#[test]
fn standard_input_and_output_are_not_taken() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        // SAFETY: none of these calls takes a pointer, and standard output is put back.
        unsafe {
            let output = libc::dup(1);
            (0..2).for_each(|fd| _ = libc::close(fd));
            let cache = stage.build(Cache::builder(), Backend::counting());
            let taken = [0, 1].map(|fd| libc::fcntl(fd, libc::F_GETFD) >= 0);
            (0..2).for_each(|fd| _ = libc::dup2(output, fd));
            assert_eq!(taken, [false; 2]);
            cache.warm(Mapping::new(1).all());
            assert_eq!(cache.rung(), stage.rung);
        }
    });
}
