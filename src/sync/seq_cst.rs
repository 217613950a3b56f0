//! Atomics for a protocol that needs `SeqCst`. Outside the models they are simply `std`'s.
//!
//! Loom takes a `SeqCst` access for a mere acquire or release. These wrappers add the missing rule,
//! that a `SeqCst` read sees every earlier `SeqCst` write of the same variable. They go by the
//! ordering that each call passes, so weakening one in the shipped code fails a model.

#[cfg(not(pincache_loom))]
pub(crate) use std::sync::atomic::{AtomicPtr, AtomicU64};

#[cfg(pincache_loom)]
pub(crate) use modelled::{AtomicPtr, AtomicU64};

#[cfg(pincache_loom)]
mod modelled {
    use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

    /// The place of one variable's accesses in the total order of all `SeqCst` accesses.
    #[derive(Default)]
    struct TotalOrder {
        writes: loom::sync::atomic::AtomicUsize,
        /// Hidden from loom: it only spares the steps that would do nothing.
        was_written: std::sync::atomic::AtomicBool,
    }

    impl TotalOrder {
        fn after_write(&self, order: Ordering) {
            if order == SeqCst {
                self.was_written.store(true, Relaxed);
                self.writes.fetch_add(1, Release);
            }
        }

        /// A failing exchange is loom's one way to read the newest value without writing.
        fn before_read(&self, order: Ordering) {
            if order == SeqCst && self.was_written.load(Relaxed) {
                let _ = self.writes.compare_exchange(usize::MAX, 0, Acquire, Acquire);
            }
        }
    }

    macro_rules! wrapper {
        ($name:ident $(<$generic:ident>)?, $value:ty, $($exchange:ident),+) => {
            pub(crate) struct $name$(<$generic>)?(loom::sync::atomic::$name$(<$generic>)?, TotalOrder);

            impl$(<$generic>)? $name$(<$generic>)? {
                pub(crate) fn new(value: $value) -> Self {
                    Self(loom::sync::atomic::$name::new(value), TotalOrder::default())
                }

                pub(crate) fn load(&self, order: Ordering) -> $value {
                    self.1.before_read(order);
                    self.0.load(order)
                }

                pub(crate) fn store(&self, value: $value, order: Ordering) {
                    self.0.store(value, order);
                    self.1.after_write(order);
                }

                pub(crate) fn compare_exchange(
                    &self,
                    old: $value,
                    new: $value,
                    success: Ordering,
                    failure: Ordering,
                ) -> Result<$value, $value> {
                    let result = self.0.compare_exchange(old, new, success, failure);
                    result.inspect(|_| self.1.after_write(success))
                }

                $(pub(crate) fn $exchange(&self, value: $value, order: Ordering) -> $value {
                    let before = self.0.$exchange(value, order);
                    self.1.after_write(order);
                    before
                })+
            }
        };
    }

    wrapper!(AtomicU64, u64, swap, fetch_add, fetch_sub, fetch_or, fetch_max);
    wrapper!(AtomicPtr<T>, *mut T, swap);
}
