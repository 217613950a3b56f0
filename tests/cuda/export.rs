//! `Cuda` as an exporter, with no registrar.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use pincache::backend::DmaBufExporter;
use pincache::backend::cuda::Cuda;
use pincache::{DeviceMemory, Region};

use crate::driver::{self, Contexts, allocate};
use crate::support::{isolated, page_size};
use crate::{MIB, load_stand_in, with_stand_in};

/// The range that the stand-in exported for `region`, and the offset that came with it.
fn exported(cuda: &Cuda, region: Region) -> (Region, u64) {
    let (fd, offset) = cuda.export(region).unwrap();
    let (file, mut start) = (File::from(fd), [0; 8]);
    file.read_exact_at(&mut start, 0).unwrap();
    let len = file.metadata().unwrap().len();
    (Region::new(u64::from_ne_bytes(start) as usize, len as usize), offset)
}

fn mapping() -> Region {
    let buffer = allocate(2 * MIB);
    driver::reserve_around(buffer);
    buffer
}

#[test]
fn whole_pages_are_exported_and_the_offset_finds_the_first_byte() {
    with_stand_in(|cuda| {
        let (start, page) = (allocate(MIB).addr(), page_size());
        let across_a_border = Region::new(start + 2 * page - 5, 10);
        let pages = Region::new(start + page, 2 * page);
        assert_eq!(exported(&cuda, across_a_border), (pages, page as u64 - 5));
    });
}

#[test]
fn mappings_of_a_reserved_range_are_exported_together() {
    with_stand_in(|cuda| {
        let both = Region::new([mapping(), mapping()][0].addr(), 4 * MIB);
        cuda.prepare(both).unwrap();
        assert_eq!(exported(&cuda, both), (both, 0));
    });
}

#[test]
fn each_allocation_under_a_range_gets_sync_memops() {
    with_stand_in(|cuda| {
        let buffers = [(); 4].map(|()| allocate(2 * MIB));
        cuda.prepare(Region::new(buffers[1].end() - 1, 2)).unwrap();
        assert_eq!(buffers.map(driver::syncs_memops), [false, true, true, false]);
    });
}

#[test]
fn a_buffers_own_context_is_used_and_the_threads_is_restored() {
    with_stand_in(|cuda| {
        driver::use_device(2);
        let buffer = allocate(MIB);
        exported(&cuda, buffer);
        assert_eq!(driver::contexts(), Contexts::default());

        driver::enter(1);
        exported(&cuda, buffer);
        driver::fail_exports(1);
        cuda.export(buffer).unwrap_err();
        assert_eq!(driver::contexts(), Contexts { on_this_thread: 1, ..Contexts::default() });
    });
}

#[test]
fn a_mapping_borrows_the_primary_context_unless_the_thread_is_on_its_device() {
    with_stand_in(|cuda| {
        driver::use_device(2);
        let buffer = mapping();
        for (entered, on_this_thread, primary_retains) in
            [(None, 0, 1), (Some(1), 1, 2), (Some(2), 2, 2)]
        {
            if let Some(device) = entered {
                driver::enter(device);
            }
            exported(&cuda, buffer);
            let expected = Contexts { on_this_thread, primary_retains, primary_references: 0 };
            assert_eq!(driver::contexts(), expected);
        }
    });
}

#[test]
fn a_range_that_is_not_device_memory_is_refused() {
    with_stand_in(|cuda| {
        let buffer = allocate(MIB);
        let on_the_host = Region::of(&[0u8; 8]);
        for region in
            [on_the_host, Region::new(buffer.addr(), 0), Region::new(buffer.addr(), usize::MAX)]
        {
            assert_eq!(cuda.export(region).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        let error = cuda.prepare(Region::new(buffer.addr(), MIB + 1)).unwrap_err();
        assert!(error.to_string().contains("is not CUDA device memory"), "{error}");
    });
}

#[test]
fn a_driver_that_lacks_a_call_still_answers_queries() {
    isolated(|| {
        let _stand_in = load_stand_in("libcuda.so", &["-DcuCtxGetDevice=renamed"]);
        let (cuda, buffer) = (Cuda::new().unwrap(), allocate(MIB));
        assert_eq!(cuda.allocation_at(buffer.addr()).unwrap().unwrap().region(), buffer);
        let error = cuda.prepare(buffer).unwrap_err();
        assert_eq!(error.to_string(), "the CUDA driver has no cuCtxGetDevice");
    });
}
