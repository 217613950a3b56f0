//! Device memory through the verbs backend, with a stand-in on each side.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use libc::{EFAULT, EINVAL, ENOMEM, EOPNOTSUPP};
use pincache::backend::cuda::Cuda;
use pincache::backend::verbs::Verbs;
use pincache::{Access, Cache, Error, ErrorKind, Mode, Monitor, Region};

use crate::driver::{self, allocate};
use crate::support::Child;
use crate::verbs::{self, Domain, registered_as};
use crate::{MIB, load_stand_in};

const CUDA_ERROR_INVALID_VALUE: i32 = 1;
const CUDA_ERROR_OUT_OF_MEMORY: i32 = 2;

/// Runs `test` in a process of its own, where both stand-ins were compiled with `define`.
fn with_cache(
    define: &str,
    options: fn(Verbs) -> Verbs,
    test: impl FnOnce(&Cache<Verbs>, &Domain),
) {
    Child::new(define).run(|| {
        let _driver = load_stand_in("libcuda.so", &[define]);
        let Some((verbs, domain)) = verbs::load(&[define]).and_then(|_| verbs::backend()) else {
            return;
        };
        let cuda = Arc::new(Cuda::new().unwrap());
        let builder = Cache::builder().monitor(Monitor::External).device_memory(cuda.clone());
        test(&builder.build(options(verbs.exporter(cuda))).unwrap(), domain);
        assert_eq!(open_dma_bufs(), 0);
    });
}

fn with_plain_cache(test: impl FnOnce(&Cache<Verbs>, &Domain)) {
    with_cache("-DPLAIN", |verbs| verbs, test);
}

fn open_dma_bufs() -> usize {
    let targets = fs::read_dir("/proc/self/fd").unwrap().flat_map(|fd| fs::read_link(fd?.path()));
    targets.filter(|target| target.to_string_lossy().contains("stand-in-dma-buf")).count()
}

fn read_only(cache: &Cache<Verbs>, region: Region) -> Result<String, Error> {
    registered_as(cache, region, Access::LOCAL_READ, Mode::Cached)
}

/// As the stand-in writes it.
fn text(region: Region) -> String {
    format!("{:#x}+{}", region.addr(), region.len())
}

#[test]
fn device_memory_is_a_dma_buf_and_host_memory_is_not() {
    with_plain_cache(|cache, _| {
        let buffer = allocate(MIB + 100);
        let access = Access::REMOTE_WRITE | Access::RELAXED_ORDERING;
        assert_eq!(
            registered_as(cache, Region::new(buffer.addr() + 7, 1), access, Mode::Cached).unwrap(),
            format!("dma-buf {} LOCAL_WRITE REMOTE_WRITE RELAXED_ORDERING", text(buffer))
        );
        assert!(driver::syncs_memops(buffer));

        let on_the_host = Region::new(MIB, MIB);
        assert_eq!(read_only(cache, on_the_host).unwrap(), text(on_the_host));
    });
}

#[test]
fn a_key_reaches_just_the_bytes_of_an_unaligned_range() {
    with_plain_cache(|cache, _| {
        let part = Region::new(allocate(MIB).addr() + 70_001, 100_000);
        let registered = registered_as(cache, part, Access::LOCAL_READ, Mode::Bypass).unwrap();
        assert_eq!(registered, format!("dma-buf {}", text(part)));
    });
}

#[test]
fn only_mappings_of_a_reserved_range_share_a_dma_buf() {
    with_plain_cache(|cache, _| {
        let buffers = [(); 4].map(|()| allocate(2 * MIB));
        buffers[..2].iter().copied().for_each(driver::reserve_around);
        for (first, way) in [(buffers[0], "dma-buf "), (buffers[2], "")] {
            let both = text(Region::new(first.addr(), 4 * MIB));
            let registered = read_only(cache, Region::new(first.end() - 1, 2)).unwrap();
            assert_eq!(registered, format!("{way}{both}"));
        }
    });
}

/// `cause` must show once the peer-memory module has gone too.
fn check_fallback(cache: &Cache<Verbs>, domain: &Domain, flags: &str, cause: &str) {
    let buffer = allocate(MIB);
    assert_eq!(read_only(cache, buffer).unwrap(), text(buffer) + flags);
    assert!(driver::syncs_memops(buffer));

    domain.register_errno.store(EFAULT, SeqCst);
    let error = read_only(cache, allocate(MIB)).unwrap_err();
    assert_eq!((error.kind(), error.raw_os_error()), (ErrorKind::Backend, Some(EFAULT)));
    let message = error.to_string();
    assert!(message.contains(cause) && message.contains("peer-memory module"), "{message}");
    assert_eq!(cache.stats().evictions, 0);
    domain.register_errno.store(0, SeqCst);
}

#[test]
fn what_lacks_dma_bufs_falls_back_on_peer_memory() {
    for (define, cause) in [
        ("-DNO_DMA_BUF", "older than rdma-core 34"),
        ("-DNO_EXPORT", "has no cuMemGetHandleForAddressRange"),
        ("-DDMA_BUF_SUPPORTED=0", "CUDA device 0 cannot export"),
    ] {
        with_cache(define, |verbs| verbs, |cache, domain| check_fallback(cache, domain, "", cause));
    }
}

#[test]
fn a_refused_dma_buf_falls_back_on_peer_memory() {
    with_plain_cache(|cache, domain| {
        for errno in [EOPNOTSUPP, EINVAL] {
            domain.dma_buf_errno.store(errno, SeqCst);
            check_fallback(cache, domain, "", &format!("(os error {errno})"));
        }
        driver::fail_exports(CUDA_ERROR_INVALID_VALUE);
        check_fallback(cache, domain, "", "cuMemGetHandleForAddressRange failed");
    });
}

#[test]
fn memory_windows_need_peer_memory() {
    let options = |verbs: Verbs| verbs.memory_windows(true).on_demand_paging(true);
    with_cache("-DPLAIN", options, |cache, domain| {
        check_fallback(cache, domain, " MW_BIND", "no memory windows");
    });
}

#[test]
fn on_demand_paging_leaves_device_memory_a_dma_buf() {
    let options = |verbs: Verbs| verbs.on_demand_paging(true);
    with_cache("-DPLAIN", options, |cache, _| {
        let buffer = allocate(MIB);
        assert_eq!(read_only(cache, buffer).unwrap(), format!("dma-buf {}", text(buffer)));
    });
}

#[test]
fn a_lack_of_room_evicts_even_with_no_peer_memory_module() {
    with_plain_cache(|cache, domain| {
        domain.register_errno.store(EFAULT, SeqCst);
        domain.capacity.store(2, SeqCst);
        for _ in 0..6 {
            read_only(cache, allocate(MIB)).unwrap();
        }
        domain.capacity.store(0, SeqCst);
        cache.flush();
        let error = read_only(cache, allocate(MIB)).unwrap_err();
        assert_eq!((error.kind(), error.raw_os_error()), (ErrorKind::Exhausted, Some(ENOMEM)));

        driver::fail_exports(CUDA_ERROR_OUT_OF_MEMORY);
        assert_eq!(read_only(cache, allocate(MIB)).unwrap_err().kind(), ErrorKind::Exhausted);
    });
}

#[test]
fn memory_that_should_take_sync_memops_is_not_registered_without() {
    with_plain_cache(|cache, domain| {
        driver::fail_settings(CUDA_ERROR_INVALID_VALUE);
        let error = read_only(cache, allocate(MIB)).unwrap_err();
        assert!(error.to_string().contains("cuPointerSetAttribute failed"), "{error}");
        assert_eq!(domain.live.load(SeqCst), 0);
    });
}

#[test]
fn without_an_exporter_device_memory_takes_peer_memory_and_is_pinned() {
    crate::with_stand_in(|cuda| {
        let Some((verbs, _)) = verbs::backend() else { return };
        let cache = Cache::builder().device_memory(cuda).build(verbs.on_demand_paging(true));
        let buffer = allocate(MIB);
        assert_eq!(read_only(&cache.unwrap(), buffer).unwrap(), text(buffer));
    });
}
