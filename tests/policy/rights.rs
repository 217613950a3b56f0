//! Rights, of which a hit needs a superset, and attributes, which must match.

use pincache::{Access, Cache, ErrorKind};

use crate::support::*;
use crate::{counting, expect_error, os_error, unlimited};

#[test]
fn a_hit_needs_a_superset_of_the_rights_and_the_same_attributes() {
    let every_access: Vec<Access> = (0..16)
        .filter_map(Access::from_bits)
        .flat_map(|rights| [rights, rights | Access::RELAXED_ORDERING])
        .collect();
    assert_eq!(every_access.len(), 32);
    let relaxed = |access: Access| access.contains(Access::RELAXED_ORDERING);

    let (cache, memory) = (counting(unlimited()), Mapping::new(1));
    for &first in &every_access {
        let granted = cache.hold_with(memory.all(), first).access();
        assert!(granted.contains(first));
        for &second in &every_access {
            let suffices = granted.contains(second) && relaxed(granted) == relaxed(second);
            assert_eq!(
                cache.find(memory.all(), second).is_some(),
                suffices,
                "{first:?}, {second:?}"
            );
        }
        cache.flush();
    }
}

#[test]
fn more_rights_register_the_union_and_retire_the_old_entry() {
    for merge in [true, false] {
        let (cache, memory) = (counting(unlimited().merge(merge)), Mapping::new(2));
        drop(cache.hold_with(memory.all(), Access::REMOTE_READ));
        let upgraded = cache.hold_with(memory.all(), Access::LOCAL_WRITE).access();
        assert_eq!(upgraded, Access::REMOTE_READ | Access::LOCAL_WRITE, "merge: {merge}");
        cache.collect();
        assert!(!cache.ledger().is_live(1));
        assert_eq!(cache.hold_with(memory.all(), Access::REMOTE_READ).handle().serial, 2);
        cache.finish();
    }
}

#[test]
fn an_upgrade_leaves_the_holder_of_the_old_entry_alone() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(2));
    let reader = cache.hold(memory.all());
    drop(cache.hold_with(memory.all(), Access::LOCAL_WRITE));
    cache.collect();
    assert!(cache.ledger().is_live(1));
    assert_eq!(reader.access(), Access::LOCAL_READ);
    drop(reader);
    cache.collect();
    assert!(!cache.ledger().is_live(1), "the old entry was not retired");
    cache.finish();
}

#[test]
fn a_refused_upgrade_keeps_the_old_entry() {
    let backend = Backend::counting().on_register(|request| {
        if request.access().contains(Access::LOCAL_WRITE) { os_error(libc::EACCES) } else { Ok(()) }
    });
    let (cache, memory) = (unlimited().build(backend).unwrap(), Mapping::new(1));
    let serial = cache.warm(memory.all());
    let refused = cache.request(memory.all(), Access::LOCAL_WRITE, pincache::Mode::Cached);
    expect_error(refused, ErrorKind::Backend, &[]);
    assert_eq!(cache.use_once(memory.all()), serial);
}

#[test]
fn entries_with_different_attributes_live_side_by_side() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(1));
    for _ in 0..3 {
        for access in [Access::LOCAL_WRITE, Access::LOCAL_WRITE | Access::RELAXED_ORDERING] {
            assert_eq!(cache.hold_with(memory.all(), access).access(), access);
        }
    }
    assert_eq!(cache.ledger().calls(), 2);
}

#[test]
fn safe_requests_refuse_remote_rights() {
    let cache = counting(unlimited());
    let mut buffer = [0_u8; 64];
    for remote in [Access::REMOTE_READ, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC] {
        let kind = ErrorKind::InvalidRequest;
        expect_error(cache.register(&buffer, remote), kind, &["remote"]);
        expect_error(
            cache.register_mut(&mut buffer, remote | Access::LOCAL_WRITE),
            kind,
            &["remote"],
        );
    }
    assert_eq!(cache.ledger().calls(), 0);
}

#[test]
fn a_read_only_mapping_is_never_widened_to_write() {
    rungs::on_top_rung(|stage| {
        let memory = Mapping::new(4);
        // SAFETY: the pages are the mapping's.
        let protected =
            unsafe { libc::mprotect(memory.span(2, 2).addr() as _, pages(2), libc::PROT_READ) };
        assert_eq!(protected, 0);
        let read_only_from = memory.span(2, 2).addr();
        let like_a_card = Backend::counting().on_register(move |request| {
            let writes = request.access().contains(Access::LOCAL_WRITE);
            if writes && request.region().end() > read_only_from {
                os_error(libc::EFAULT)
            } else {
                Ok(())
            }
        });
        let cache = stage.build(Cache::builder(), like_a_card);

        drop(cache.hold_with(memory.span(0, 2), Access::LOCAL_WRITE));
        assert_eq!(cache.hold(memory.span(2, 2)).access(), Access::LOCAL_READ);
        assert_eq!(cache.hold(memory.span(1, 2)).access(), Access::LOCAL_READ);
        assert_eq!(cache.ledger().calls(), 3, "write access to read-only pages was tried");
        cache.finish();
    });
}

#[test]
fn unknown_access_bits_are_rejected() {
    assert_eq!(Access::from_bits(Access::REMOTE_READ.bits()), Some(Access::REMOTE_READ));
    assert_eq!(Access::from_bits(1 << 31), None);
}
