//! The CUDA code, against a stand-in driver and, where there is one, a real GPU.
//!
//! A process loads one driver for good, so each test has a process of its own.
#![cfg(feature = "cuda")]

mod driver;
mod export;
#[cfg(feature = "verbs")]
mod gpu_direct;
mod real_gpu;
#[path = "../support/mod.rs"]
mod support;
#[cfg(feature = "verbs")]
#[path = "../verbs/stand_in.rs"]
mod verbs;

use std::process::{self, Command};
use std::{env, fs, io, ptr};

use driver::{allocate, free};
use libloading::Library;
use pincache::backend::cuda::Cuda;
use pincache::{
    Access, Cache, DeviceMemory, ErrorKind, Memory, Mode, Monitor, Region, RegisterError,
    Registrar, Request,
};
use support::{isolated, skip};

const MIB: usize = 1 << 20;

/// Compiles the stand-in and loads it. It then answers every search for `soname`.
fn load_stand_in(soname: &str, defines: &[&str]) -> Library {
    let library = format!("{}/libcuda-{}.so", env!("CARGO_TARGET_TMPDIR"), process::id());
    let compiler = Command::new(env::var("CC").unwrap_or("cc".into()))
        .args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o", &library])
        .arg(format!("-Wl,-soname,{soname}"))
        .args(defines)
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda/stand_in.c"))
        .status();
    assert!(compiler.expect("a C compiler").success());
    // SAFETY: the library has no initialisers.
    let loaded = unsafe { Library::new(&library) }.unwrap();
    fs::remove_file(library).unwrap();
    loaded
}

fn with_stand_in(test: impl FnOnce(Cuda)) {
    isolated(|| {
        let _stand_in = load_stand_in("libcuda.so", &[]);
        test(Cuda::new().unwrap());
    });
}

/// Its handle is what it was asked to register.
struct Echo;

impl Registrar for Echo {
    type Handle = (Region, Memory);

    fn register(&self, request: &Request<'_>) -> Result<Self::Handle, RegisterError> {
        Ok((request.region(), request.memory()))
    }

    fn deregister(&self, _: Self::Handle) -> io::Result<()> {
        Ok(())
    }
}

fn cache_with(cuda: Cuda) -> Cache<Echo> {
    Cache::builder().monitor(Monitor::External).device_memory(cuda).build(Echo).unwrap()
}

fn registered(cache: &Cache<Echo>, region: Region) -> Result<(Region, Memory), pincache::Error> {
    // SAFETY: `Echo` gives nobody access to the memory.
    unsafe { cache.register_raw(region, Access::LOCAL_READ, Mode::Cached) }
        .map(|registration| *registration.handle())
}

/// What must hold for any driver. `replace` frees `buffer` and gives a new one at its address.
fn check_a_buffers_life(
    cuda: Cuda,
    device: u32,
    buffer: Region,
    replace: impl FnOnce(Region) -> Region,
) {
    let on_the_stack = 0u8;
    assert!(cuda.allocation_at(ptr::from_ref(&on_the_stack).addr()).unwrap().is_none());

    let cache = cache_with(cuda);
    let [head, tail] = [buffer.addr() + 1, buffer.end() - 10].map(|addr| Region::new(addr, 10));
    assert_eq!(registered(&cache, head).unwrap(), (buffer, Memory::Device(device)));
    assert_eq!(registered(&cache, tail).unwrap(), (buffer, Memory::Device(device)));
    assert_eq!((cache.stats().misses, cache.stats().hits), (1, 1));

    assert_eq!(replace(buffer), buffer, "at another address, a miss would show nothing");
    assert!(cache.find(head, Access::LOCAL_READ).is_none());
    assert_eq!(registered(&cache, buffer).unwrap().0, buffer);
    assert_eq!((cache.stats().misses, cache.stats().hits), (2, 1));
}

fn reallocate(buffer: Region) -> Region {
    free(buffer);
    allocate(buffer.len())
}

#[test]
fn a_new_buffer_at_an_old_address_is_registered_afresh() {
    with_stand_in(|cuda| {
        driver::use_device(3);
        check_a_buffers_life(cuda, 3, allocate(MIB), reallocate);
    });
}

#[test]
fn a_mapping_within_a_reserved_range_is_an_allocation_of_its_own() {
    with_stand_in(|cuda| {
        let [_, buffer] = [allocate(2 * MIB), allocate(2 * MIB)];
        driver::reserve_around(buffer);
        assert_eq!(cuda.allocation_at(buffer.addr() + 5).unwrap().unwrap().region(), buffer);
    });
}

fn check_memory_that_is_not_a_devices(cuda: Cuda) {
    assert!(cuda.allocation_at(driver::allocate_page_locked(MIB)).unwrap().is_none());
    let error = cuda.allocation_at(driver::allocate_managed(MIB)).unwrap_err();
    assert!(error.to_string().contains("managed memory"), "{error}");
}

#[test]
fn page_locked_memory_is_the_hosts_and_managed_memory_is_refused() {
    with_stand_in(check_memory_that_is_not_a_devices);
}

#[test]
fn a_failed_query_is_an_error_or_a_miss() {
    with_stand_in(|cuda| {
        let (cache, buffer) = (cache_with(cuda), allocate(MIB));
        for (status, name) in [(4, "CUDA_ERROR_DEINITIALIZED"), (12345, "an unknown error (12345)")]
        {
            driver::fail_queries(0);
            registered(&cache, buffer).unwrap();

            driver::fail_queries(status);
            assert!(cache.find(buffer, Access::LOCAL_READ).is_none());
            let error = registered(&cache, buffer).unwrap_err();
            assert!(
                error.kind() == ErrorKind::DeviceQuery && error.to_string().contains(name),
                "{error}"
            );
        }
    });
}

#[test]
fn a_driver_that_cannot_be_used_is_an_error() {
    for (define, cause) in [
        ("-DINIT_STATUS=100", "CUDA_ERROR_NO_DEVICE"),
        ("-DDRIVER_VERSION=11040", "CUDA 11.4"),
        ("-DNO_POINTER_QUERY", "no cuPointerGetAttributes"),
    ] {
        support::Child::new(define).run(|| {
            let _stand_in = load_stand_in("libcuda.so", &[define]);
            let error = Cuda::new().unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        });
    }
}

#[test]
fn the_driver_is_found_under_either_name_and_stays_loaded() {
    for soname in ["libcuda.so", "libcuda.so.1"] {
        support::Child::new(soname).run(|| {
            if driver::open().is_some() {
                return skip("this machine has a CUDA driver");
            }
            let stand_in = load_stand_in(soname, &[]);
            Cuda::new().unwrap();
            drop(stand_in);
            assert!(driver::open().is_some(), "its file is gone, so only a loaded copy is found");
        });
    }
}

#[test]
fn a_missing_driver_is_an_error() {
    isolated(|| {
        if driver::open().is_some() {
            return skip("this machine has a CUDA driver");
        }
        assert_eq!(Cuda::new().unwrap_err().kind(), io::ErrorKind::NotFound);
    });
}

#[cfg(all(feature = "io-uring", feature = "mlock", feature = "key-table"))]
#[test]
fn the_host_backends_refuse_device_memory() {
    use std::os::fd::AsFd;

    use pincache::backend::io_uring::FixedBuffers;
    use pincache::backend::key_table::{Addressing, KeyTable};
    use pincache::backend::mlock::Mlock;

    fn assert_refused(registrar: impl Registrar) {
        let cache = Cache::builder().device_memory(Cuda::new().unwrap()).build(registrar).unwrap();
        // SAFETY: no remote right is granted, and nothing touches the memory.
        let error = unsafe { cache.register_raw(allocate(MIB), Access::LOCAL_READ, Mode::Cached) }
            .unwrap_err();
        assert_eq!(
            error.io_error().map(io::Error::kind),
            Some(io::ErrorKind::Unsupported),
            "{error}"
        );
    }
    with_stand_in(|_| {
        assert_refused(Mlock::new());
        assert_refused(KeyTable::new(Addressing::Offset));
        if let Some(ring) = support::required("io_uring", io_uring::IoUring::new(1)) {
            assert_refused(FixedBuffers::new(ring.as_fd(), 1).unwrap());
        }
    });
}
