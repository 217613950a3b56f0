//! Device memory is known by the identity of its allocation, since no monitor sees it freed.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use pincache::{Access, Allocation, Builder, Cache, DeviceMemory, ErrorKind, Memory, Mode, Region};

use crate::support::*;
use crate::{counting, covers, expect_error, os_error, quiet, unlimited};

const ORDINAL: u32 = 3;
const MIB: usize = 1 << 20;

/// Like a GPU driver, it hands out inaccessible addresses, and reuses them under new ids.
struct SimulatedDevice {
    aperture: Mapping,
    allocations: Mutex<Vec<Allocation>>,
    last_id: AtomicU64,
    queries: AtomicU64,
    broken: AtomicBool,
}

impl SimulatedDevice {
    fn new() -> Arc<Self> {
        let aperture = Mapping::new(16 * MIB / page_size());
        aperture.protect(libc::PROT_NONE);
        let (allocations, last_id, queries, broken) = Default::default();
        Arc::new(Self { aperture, allocations, last_id, queries, broken })
    }

    fn cache(self: &Arc<Self>, builder: Builder) -> TestCache {
        counting(builder.device_memory(self.clone()))
    }

    /// Frees whatever is in the way.
    fn allocate(&self, offset: usize, len: usize) -> Region {
        let region = Region::new(self.aperture.all().addr() + offset, len);
        let mut allocations = self.allocations.lock().unwrap();
        allocations.retain(|old| {
            old.region().end() <= region.addr() || region.end() <= old.region().addr()
        });
        allocations.push(Allocation::new(region, self.last_id.fetch_add(1, SeqCst) + 1, ORDINAL));
        region
    }

    fn free_all(&self) {
        self.allocations.lock().unwrap().clear();
    }
}

impl DeviceMemory for SimulatedDevice {
    fn allocation_at(&self, addr: usize) -> io::Result<Option<Allocation>> {
        self.queries.fetch_add(1, SeqCst);
        if self.broken.load(SeqCst) {
            return os_error(libc::EIO);
        }
        let allocations = self.allocations.lock().unwrap();
        Ok(allocations.iter().copied().find(|known| covers(known.region(), Region::new(addr, 1))))
    }
}

fn part(allocation: Region, offset: usize) -> Region {
    Region::new(allocation.addr() + offset, 100)
}

#[test]
fn the_whole_allocation_is_registered_and_the_backend_is_told_the_device() {
    rungs::on_top_rung(|_| {
        for builder in [unlimited(), Cache::builder()] {
            let device = SimulatedDevice::new();
            let (cache, allocation) = (device.cache(builder), device.allocate(0, 4 * MIB));
            let serial = cache.use_once(part(allocation, MIB));
            assert_eq!(cache.use_once(part(allocation, 3 * MIB)), serial);
            let record = cache.ledger().live()[0];
            assert_eq!((record.region, record.memory), (allocation, Memory::Device(ORDINAL)));
            assert_eq!(cache.entries()[0].memory, Memory::Device(ORDINAL));
            cache.finish();
        }
    });
}

#[test]
fn a_reused_address_drops_the_old_entry() {
    for (offset, len) in [(0, 2 * MIB), (0, 4 * MIB), (MIB, MIB)] {
        let device = SimulatedDevice::new();
        let cache = device.cache(unlimited());
        let buffer = part(device.allocate(0, 2 * MIB), MIB);
        let old = cache.warm(buffer);
        let successor = device.allocate(offset, len);
        assert_eq!(cache.hold(buffer).region(), successor);
        assert_ne!(cache.warm(buffer), old);
        cache.collect();
        assert!(!cache.ledger().is_live(old));
        cache.finish();
    }
}

#[test]
fn find_checks_the_identity_too() {
    let device = SimulatedDevice::new();
    let (cache, allocation) = (device.cache(unlimited()), device.allocate(0, MIB));
    cache.warm(allocation);
    assert!(cache.find(allocation, Access::LOCAL_READ).is_some());
    device.allocate(0, MIB);
    assert!(cache.find(allocation, Access::LOCAL_READ).is_none());
    cache.collect();
    cache.ledger().assert_balanced();
}

#[test]
fn a_changed_id_retires_every_entry_of_the_allocation_held_or_not() {
    let device = SimulatedDevice::new();
    let (cache, allocation) = (device.cache(unlimited()), device.allocate(0, MIB));
    let held = cache.hold_with(allocation, Access::RELAXED_ORDERING);
    cache.use_once(allocation);
    device.allocate(0, MIB);
    assert_eq!(cache.use_once(allocation), 3);
    cache.collect();
    assert_eq!([1, 2].map(|serial| cache.ledger().is_live(serial)), [true, false]);
    drop(held);
    cache.collect();
    assert!(!cache.ledger().is_live(1));
}

#[test]
fn a_freed_address_that_becomes_host_memory_gets_a_host_registration() {
    let device = SimulatedDevice::new();
    let (cache, allocation) = (device.cache(unlimited()), device.allocate(0, MIB));
    cache.warm(allocation);
    device.free_all();
    cache.use_once(allocation);
    cache.collect();
    let kinds: Vec<_> = cache.ledger().live().iter().map(|record| record.memory).collect();
    assert_eq!(kinds, [Memory::Host]);
}

#[test]
fn small_allocations_on_one_page_keep_their_own_identities() {
    let device = SimulatedDevice::new();
    let cache = device.cache(unlimited());
    let (left, right) = (device.allocate(0, 512), device.allocate(512, 512));
    let serials = [left, right].map(|allocation| cache.warm(allocation));
    assert_ne!(serials[0], serials[1]);
    assert_eq!([left, right].map(|allocation| cache.use_once(allocation)), serials);
    device.allocate(512, 512);
    assert!(!serials.contains(&cache.use_once(right)));
    cache.finish();
}

#[test]
fn a_request_past_the_end_of_its_allocation_is_refused() {
    let device = SimulatedDevice::new();
    let (cache, allocation) = (device.cache(unlimited()), device.allocate(0, 1000));
    device.allocate(1000, MIB);
    let too_long = Region::new(allocation.addr(), 1001);
    expect_error(cache.try_hold(too_long), ErrorKind::InvalidRequest, &["allocation"]);
    cache.warm(allocation);
    expect_error(cache.try_hold(too_long), ErrorKind::InvalidRequest, &["allocation"]);
}

#[test]
fn a_failed_query_is_an_error_or_a_miss() {
    let device = SimulatedDevice::new();
    let (cache, allocation) = (device.cache(unlimited()), device.allocate(0, MIB));
    cache.warm(allocation);
    device.broken.store(true, SeqCst);
    assert!(cache.find(allocation, Access::LOCAL_READ).is_none());
    for mode in [Mode::Cached, Mode::Bypass, Mode::Persistent] {
        let result = cache.request(allocation, Access::LOCAL_READ, mode);
        expect_error(result, ErrorKind::DeviceQuery, &["Input/output error"]);
    }
    device.broken.store(false, SeqCst);
    cache.warm(allocation);
    cache.finish();
}

#[test]
fn a_query_that_panics_is_an_error() {
    struct Panicking;
    impl DeviceMemory for Panicking {
        fn allocation_at(&self, _: usize) -> io::Result<Option<Allocation>> {
            panic!("injected")
        }
    }
    let (cache, memory) = (counting(unlimited().device_memory(Panicking)), Mapping::new(1));
    expect_error(cache.try_hold(memory.all()), ErrorKind::DeviceQuery, &["panic"]);
    cache.finish();
}

#[test]
fn every_device_hit_asks_the_device_and_no_host_hit_does() {
    let device = SimulatedDevice::new();
    let (cache, host) = (device.cache(unlimited()), Mapping::new(1));
    for (region, queries_per_hit) in [(host.all(), 0), (device.allocate(0, MIB), 1)] {
        cache.use_once(region);
        let before = device.queries.load(SeqCst);
        (0..10).for_each(|_| drop(cache.hold(region)));
        assert_eq!(device.queries.load(SeqCst) - before, 10 * queries_per_hit);
    }
}

#[test]
fn device_memory_counts_as_regions_but_not_as_pinned_bytes() {
    let device = SimulatedDevice::new();
    let (cache, host) = (device.cache(quiet().max_bytes(pages(1)).max_regions(2)), Mapping::new(1));
    let serial = cache.use_once(host.all());
    cache.warm(device.allocate(0, 4 * MIB));
    assert!(cache.ledger().is_live(serial));
    cache.warm(device.allocate(4 * MIB, 4 * MIB));
    assert!(!cache.ledger().is_live(serial));
}

#[test]
fn threads_that_reuse_addresses_never_get_an_old_key() {
    isolated(|| {
        let device = SimulatedDevice::new();
        let cache = device.cache(unlimited().max_regions(3));
        in_parallel(4, |thread| {
            for _ in 0..scaled(5000) {
                let allocation = device.allocate(thread * MIB, MIB);
                let newest_old_key = cache.ledger().books().registrations;
                assert!(cache.use_once(allocation) > newest_old_key);
            }
        });
        cache.finish();
    });
}

#[test]
fn a_range_across_several_mappings_is_checked_against_each() {
    for replaced in 0..3 {
        let device = SimulatedDevice::new();
        let cache = device.cache(unlimited());
        let mappings = [0, 1, 2].map(|index| device.allocate(index * MIB, MIB));
        let tensor = Region::new(mappings[0].end() - 100, MIB + 200);
        let alone = cache.hold_with(mappings[1], Access::LOCAL_WRITE).handle().serial;
        let key = cache.warm(tensor);
        assert_eq!(cache.hold(tensor).region(), Region::new(mappings[0].addr(), 3 * MIB));
        cache.hold_with(mappings[0], Access::LOCAL_WRITE).handle();
        assert_eq!(cache.hold_with(mappings[1], Access::LOCAL_WRITE).handle().serial, alone);
        assert_eq!(cache.use_once(tensor), key, "a miss in one of its mappings cost it its entry");
        device.allocate(replaced * MIB, MIB);
        assert_ne!(cache.warm(tensor), key);
        assert!(!cache.ledger().is_live(key));
        let past_the_end = Region::new(mappings[2].addr(), MIB + 1);
        expect_error(cache.try_hold(past_the_end), ErrorKind::InvalidRequest, &["allocation"]);
        cache.finish();
    }
}

#[test]
fn an_allocation_that_is_refused_or_too_large_is_registered_in_parts_and_evicts_nothing() {
    for errno in [libc::ENOMEM, libc::EINVAL, 0] {
        let backend = Backend::counting().on_register(move |request| {
            if request.region().len() > MIB && errno != 0 { os_error(errno) } else { Ok(()) }
        });
        let (device, host) = (SimulatedDevice::new(), Mapping::new(1));
        let builder = unlimited().max_whole_allocation(if errno == 0 { MIB } else { usize::MAX });
        let cache = builder.device_memory(device.clone()).build(backend).unwrap();
        let idle = cache.use_once(host.all());
        let message = part(device.allocate(0, 8 * MIB), MIB);
        let key = cache.warm(message);
        assert!(cache.hold(message).region() == message && cache.ledger().is_live(idle));
        device.allocate(0, 8 * MIB);
        assert_ne!(cache.use_once(message), key);
        cache.finish();
    }
}

#[test]
fn freed_allocations_are_deregistered_with_no_further_request() {
    for has_reaper in [false, true] {
        let device = SimulatedDevice::new();
        let cache = device.cache(unlimited().reaper(has_reaper));
        let [kept, freed] = [0, 1].map(|index| cache.use_once(device.allocate(index * MIB, MIB)));
        device.allocations.lock().unwrap().pop();
        (!has_reaper).then(|| assert_eq!(cache.collect(), 1));
        eventually("it is deregistered", || !cache.ledger().is_live(freed));
        assert!(cache.ledger().is_live(kept));
        cache.finish();
    }
}

#[test]
fn host_and_device_bytes_each_evict_their_own_kind() {
    let (device, host) = (SimulatedDevice::new(), Mapping::for_buffers(2));
    let cache = device.cache(unlimited().max_bytes(pages(1)).max_device_bytes(2 * MIB));
    let allocations = [0, 1, 2].map(|index| device.allocate(2 * index * MIB, MIB));
    let on_host = cache.use_once(host.buffer(0));
    let keys = allocations.map(|allocation| cache.use_once(part(allocation, 0)));
    let live = || cache.ledger().live().iter().map(|record| record.serial).collect::<Vec<_>>();
    assert_eq!(live(), [on_host, keys[1], keys[2]]);
    let next = cache.use_once(host.buffer(1));
    assert_eq!(live(), [keys[1], keys[2], next]);

    let too_large = device.allocate(8 * MIB, 3 * MIB);
    assert_eq!(cache.hold(part(too_large, 0)).region(), part(too_large, 0));
}

#[test]
fn constraints_shape_device_registrations_too() {
    let device = SimulatedDevice::new();
    let unit = 64 << 10;
    let offset = device.aperture.all().addr().next_multiple_of(unit) - device.aperture.all().addr();
    let allocation = device.allocate(offset + 512, MIB);
    let first_block = Region::new(allocation.addr() - 512, unit);

    let aligning = device.cache(unlimited().alignment(unit));
    assert_eq!(
        aligning.hold(part(allocation, 0)).region(),
        Region::new(first_block.addr(), MIB + unit)
    );
    assert_eq!(
        aligning.acquire(part(allocation, 8), READ.exact()).unwrap().region(),
        part(allocation, 8)
    );

    let short =
        device.cache(unlimited().alignment(unit).max_registration(MIB).allow_overlaps(false));
    let held = short.hold(part(allocation, 0));
    assert_eq!(held.region(), first_block);
    assert_eq!(short.begin(part(allocation, 4096), READ).wait().unwrap().region(), first_block);
    assert_eq!(
        short.begin(part(allocation, unit), READ).wait().unwrap().region().addr(),
        first_block.end()
    );
    short.warm(part(allocation, unit));
}

#[test]
fn an_allocation_that_is_freed_while_its_request_is_queued_is_not_taken_for_host_memory() {
    let (device, gate, host) = (SimulatedDevice::new(), Gate::closed(), Mapping::for_buffers(8));
    let backend = Backend::counting().stalling_register(&gate);
    let cache = unlimited().device_memory(device.clone()).build(backend).unwrap();
    (0..8).for_each(|index| drop(cache.begin(host.buffer(index), READ)));
    gate.await_arrivals(8);
    let queued = cache.begin(device.allocate(0, MIB), READ);
    device.free_all();
    gate.open();
    expect_error(queued.wait(), ErrorKind::Unmapped, &[]);
}
