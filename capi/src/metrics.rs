//! Statistics in Prometheus' text format.

use std::collections::BTreeSet;
use std::ffi::{c_char, c_int};
use std::slice;

use pincache::Metrics;

use crate::boundary::{Failure, allocating, non_null, status, text, write_text};
use crate::budget::pincache_budget_t;
use crate::cache::pincache_t;

/// What to report under one name. Either of the two may be NULL. It never grows.
#[repr(C)]
pub struct pincache_metrics_source {
    /// The value of the label `cache` or `budget`. The same for two caches, or two budgets, gives -EINVAL.
    pub name: *const c_char,
    pub cache: *const pincache_t,
    pub budget: *const pincache_budget_t,
}

pub type pincache_metrics_source_t = pincache_metrics_source;

/// Writes the statistics of `count` sources as one page in Prometheus' text format, version 0.0.4.
///
/// `buffer`, unless it is NULL, gets as much as fits in `size` bytes, and a null byte. `*length` gets the length
/// of the whole page, so it is complete if that is less than `size`. Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_format_metrics(
    sources: *const pincache_metrics_source_t,
    count: usize,
    buffer: *mut c_char,
    size: usize,
    length: *mut usize,
) -> c_int {
    status(|| {
        let (sources, length) =
            (non_null(sources.cast_mut(), "sources")?, non_null(length, "length")?);
        let (mut metrics, mut taken) = (Metrics::new(), BTreeSet::new());
        // SAFETY: the header's rules, and the caller gave the number of its sources.
        for source in unsafe { slice::from_raw_parts(sources.as_ptr(), count) } {
            // SAFETY: the header's rules.
            let (name, cache, budget) = unsafe {
                (text(source.name, "name")?, source.cache.as_ref(), source.budget.as_ref())
            };
            let kinds = [cache.map(|_| "caches"), budget.map(|_| "budgets")].into_iter();
            if let Some(kind) =
                allocating(|| kinds.flatten().find(|kind| !taken.insert((*kind, name))))?
            {
                return Err(Failure::new(
                    libc::EINVAL,
                    format_args!("two {kind} are called {name:?}"),
                ));
            }
            if let Some(cache) = cache {
                metrics = allocating(|| metrics.cache(name, cache))?;
            }
            if let Some(budget) = budget {
                metrics = allocating(|| metrics.budget(name, &budget.0))?;
            }
        }
        // SAFETY: the header's rules, and the caller gave the size of its buffer.
        unsafe { length.write(write_text(metrics, buffer, size)) };
        Ok(())
    })
}
