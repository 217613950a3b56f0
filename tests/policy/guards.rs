//! Guards that are cloned, own their buffer, or are asked about their pages.

use std::ops::Deref;
use std::sync::Arc;

use pincache::{Access, ErrorKind, Mode};

use crate::support::rungs::{WITH_USERFAULTFD, on_rungs};
use crate::support::*;
use crate::{counting, unlimited};

#[test]
fn a_key_lives_until_its_last_clone_goes() {
    for mode in [Mode::Cached, Mode::Bypass, Mode::Persistent] {
        let (cache, memory) = (counting(unlimited()), Mapping::new(1));
        cache.use_once(memory.all());
        let first = cache.hold_as(memory.all(), mode);
        cache.invalidate(memory.all());
        let second = first.clone();
        let key = first.handle().serial;
        drop(first);
        cache.flush();
        assert!(second.handle().serial == key && cache.ledger().is_live(key));
        std::thread::spawn(move || drop(second)).join().unwrap();
        cache.ledger().assert_balanced();
    }
}

#[test]
fn clones_end_before_their_count_overflows() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(1));
    let held = cache.hold(memory.all());
    let clones: Vec<_> = std::iter::from_fn(|| held.try_clone()).take(3 << 20).collect();
    assert!((2_000_000..3 << 20).contains(&clones.len()));
    drop((clones, held));
    cache.finish();
}

#[test]
fn a_guard_knows_of_an_inline_unmap_as_soon_as_that_returns() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        let cache = stage.cache();
        for _ in 0..scaled(2000) {
            let memory = Mapping::new(3);
            let held = cache.hold(memory.span(0, 2));
            memory.unmap_inline(memory.span(2, 1));
            cache.flush();
            assert!(!held.has_lost_pages());
            memory.unmap_inline(memory.span(1, 1));
            assert!(held.has_lost_pages());
        }
    });
}

#[test]
fn an_owned_buffer_travels_with_its_key_and_comes_back() {
    let cache = counting(unlimited());
    let mut owned = cache.register_owned(vec![0u8; 10_000], Access::LOCAL_WRITE).unwrap();
    let key = owned.registration().handle().serial;
    owned[9999] = 7;
    let buffer = std::thread::spawn(move || owned.into_inner()).join().unwrap();
    assert_eq!((buffer[9999], cache.stats().held.entries), (7, 0));
    assert_eq!(cache.register(&buffer, Access::LOCAL_WRITE).unwrap().handle().serial, key);

    let shared: Arc<[u64]> = Arc::from([1, 2, 3]);
    assert_eq!(*cache.register_owned(shared, Access::LOCAL_READ).unwrap(), [1, 2, 3]);
}

#[test]
fn a_buffer_that_cannot_be_owned_is_not_lost() {
    struct Inline([u8; 64]);

    impl Deref for Inline {
        type Target = [u8];

        fn deref(&self) -> &[u8] {
            &self.0
        }
    }

    let cache = counting(unlimited());
    let refused = cache.register_owned(Inline([5; 64]), Access::LOCAL_READ).unwrap_err();
    assert_eq!(
        (refused.error().kind(), refused.into_inner().0),
        (ErrorKind::InvalidRequest, [5; 64])
    );
    let refused = cache.register_owned(vec![5; 1000], Access::REMOTE_READ).unwrap_err();
    assert!(format!("{refused:?}").len() < 200 && refused.into_inner() == [5; 1000]);
}
