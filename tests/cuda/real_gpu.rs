//! The installed driver and its first GPU. These are skipped in CI too, which has none.

use std::io::ErrorKind;
use std::thread;

use pincache::Region;
use pincache::backend::DmaBufExporter;
use pincache::backend::cuda::Cuda;

use crate::driver::{self, allocate, allocate_from_pool};
use crate::support::{isolated, page_size, skip};
use crate::{MIB, check_a_buffers_life, check_memory_that_is_not_a_devices, reallocate};

fn with_gpu(test: impl FnOnce(Cuda)) {
    isolated(|| match Cuda::new() {
        Ok(cuda) => {
            driver::enter_first_device();
            test(cuda);
        }
        Err(error) => skip(format_args!("needs a GPU: {error}")),
    });
}

/// Neighbours in one reserved range.
fn mappings<const N: usize>() -> [Region; N] {
    let start = driver::reserve(N * 2 * MIB);
    std::array::from_fn(|index| driver::map(Region::new(start + index * 2 * MIB, 2 * MIB)))
}

#[test]
fn a_new_buffer_at_an_old_address_is_registered_afresh() {
    with_gpu(|cuda| check_a_buffers_life(cuda, 0, allocate(MIB), reallocate));
}

#[test]
fn a_new_mapping_between_two_that_stay_is_registered_afresh() {
    with_gpu(|cuda| {
        let [_, middle, _] = mappings();
        check_a_buffers_life(cuda, 0, middle, |part| {
            driver::unmap(part);
            driver::map(part)
        });
    });
}

#[test]
fn a_new_buffer_from_a_pool_is_registered_afresh() {
    with_gpu(|cuda| {
        check_a_buffers_life(cuda, 0, allocate_from_pool(MIB), |buffer| {
            driver::free_to_pool(buffer);
            driver::synchronize();
            allocate_from_pool(buffer.len())
        });
    });
}

#[test]
fn page_locked_memory_is_the_hosts_and_managed_memory_is_refused() {
    with_gpu(check_memory_that_is_not_a_devices);
}

fn check_an_export_on_a_thread_with_no_context(cuda: Cuda, buffer: Region) {
    let part = Region::new(buffer.addr() + 5, buffer.len() - 10);
    let export = move || {
        cuda.prepare(part).unwrap();
        cuda.export(part)
    };
    match thread::spawn(export).join().unwrap() {
        Err(error) if error.kind() == ErrorKind::Unsupported => skip(error),
        result => assert_eq!(result.unwrap().1, (part.addr() % page_size()) as u64),
    }
}

#[test]
fn a_buffer_is_exported() {
    with_gpu(|cuda| check_an_export_on_a_thread_with_no_context(cuda, allocate(2 * MIB)));
}

#[test]
fn two_mappings_are_exported_together() {
    with_gpu(|cuda| {
        let [first, _] = mappings();
        check_an_export_on_a_thread_with_no_context(cuda, Region::new(first.addr(), 4 * MIB));
    });
}

#[test]
fn a_buffer_from_a_pool_is_exported() {
    with_gpu(|cuda| check_an_export_on_a_thread_with_no_context(cuda, allocate_from_pool(MIB)));
}
