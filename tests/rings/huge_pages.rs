//! The error says so when huge pages make the kernel charge more than the cache counts.

use std::fs;
use std::os::fd::AsFd;

use io_uring::IoUring;
use pincache::backend::io_uring::FixedBuffers;
use pincache::{Cache, Error, ErrorKind, Region};

use crate::kernel::*;
use crate::support::process::forked;
use crate::support::{Child, Mapping, READ, fill, isolated, page_size, required, skip};

/// `None` means that the test is skipped.
pub fn huge_pages(count: usize) -> Option<Mapping> {
    let memory = Mapping::aligned(count * 2 * MIB / page_size());
    let _ = memory.advise(memory.all(), libc::MADV_HUGEPAGE);
    fill(memory.all(), 1);
    let usage = fs::read_to_string("/proc/self/smaps").unwrap();
    let (_, own) = usage.split_once(&format!("{:x}-", memory.all().addr())).unwrap();
    let kib = own.split_whitespace().skip_while(|word| *word != "AnonHugePages:").nth(1);
    if kib != Some(&(count * 2 * KIB).to_string()) {
        skip("the kernel gave no transparent huge pages of 2 MiB");
        return None;
    }
    Some(memory)
}

/// Holds buffers of `len` bytes, `stride` apart, until one is refused.
fn refusal(memory: Region, len: usize, stride: usize) -> Option<Error> {
    let ring = required("io_uring", IoUring::new(1))?;
    let table = FixedBuffers::new(ring.as_fd(), 1024).unwrap();
    let cache = Cache::builder().merge(false).build(table).unwrap();
    let buffers = (memory.addr()..memory.end()).step_by(stride).map(|at| Region::new(at, len));
    let held: Result<Vec<_>, _> = buffers.map(|buffer| cache.acquire(buffer, READ)).collect();
    let error = held.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Exhausted);
    eprintln!("{error}");
    Some(error)
}

#[test]
fn a_shortage_that_huge_pages_cause_names_them() {
    // Under the smaller limit even the first buffer is refused.
    for limit in [MIB, 5 * MIB] {
        Child::new(limit).run(|| {
            let Some((memory, ())) = huge_pages(4).zip(limit_memlock(limit)) else { return };
            let Some(error) = refusal(memory.all(), 64 * KIB, 2 * MIB) else { return };
            assert!(error.to_string().contains("huge page"), "{error}");
        });
    }
}

#[test]
fn an_ordinary_shortage_does_not() {
    isolated(|| {
        let (memory, Some(())) = (memory(6 * MIB), limit_memlock(2 * MIB)) else { return };
        let Some(error) = refusal(memory.all(), 768 * KIB, MIB) else { return };
        assert!(!error.to_string().contains("huge page"), "{error}");
    });
}

/// The kernel then refuses while the cache's count still has room, just as it does for huge pages.
#[test]
fn nor_does_one_that_another_process_of_the_user_causes() {
    isolated(|| {
        let (memory, Some(())) = (memory(6 * MIB), limit_memlock(2 * MIB)) else { return };
        let Some(ring) = required("io_uring", IoUring::new(1)) else { return };
        let table = FixedBuffers::new(ring.as_fd(), 1).unwrap();
        let cache = Cache::builder().reaper(false).build(table).unwrap();
        let _held = cache.acquire(Region::new(memory.all().addr(), MIB), READ).unwrap();
        forked(|| {
            let error = refusal(memory.all(), 64 * KIB, 128 * KIB).unwrap();
            assert!(!error.to_string().contains("huge page"), "{error}");
        });
    });
}
