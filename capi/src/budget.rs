//! A budget on its own: its limits and its totals.

use std::ffi::{c_char, c_int};

use pincache::Budget;

use crate::boundary::{
    Failure, allocating, borrow, non_null, or_else, status, text, write_numbers,
};
use crate::cache::pincache_t;
use crate::config::{builder_of, pincache_config_t};
use crate::report::{as_stats, pincache_stats_t};

pub struct pincache_budget(pub(crate) Budget);

/// A reference to the limits and the eviction order that some caches share. Any number of threads may use
/// it at once. It and its caches may be freed in any order. It and its functions are since 0.2.0.
pub type pincache_budget_t = pincache_budget;

/// The settings of these names. UINT64_MAX is unlimited, or off. Where a hard limit is lower than its soft
/// one, that is in force. Later versions may add fields at the end.
#[repr(C)]
pub struct pincache_limits {
    pub max_bytes: u64,
    pub max_regions: u64,
    pub max_idle_regions: u64,
    pub hard_max_bytes: u64,
    pub hard_max_regions: u64,
    pub max_device_bytes: u64,
    pub max_entry_bytes: u64,
    pub idle_timeout_nanoseconds: u64,
}

pub type pincache_limits_t = pincache_limits;

/// # Safety
/// `out` is null or writable.
unsafe fn hand_out(
    out: *mut *mut pincache_budget_t,
    make: impl FnOnce() -> Result<Budget, pincache::Error>,
) -> Result<(), Failure> {
    let out = non_null(out, "budget")?;
    let budget = allocating(|| make().map(|budget| Box::new(pincache_budget(budget))))??;
    // SAFETY: this function's contract.
    unsafe { out.write(Box::into_raw(budget)) };
    Ok(())
}

/// Makes a budget with no cache, from the settings in `config` that belong to one, and process_budget.
/// `config` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_budget_create(
    config: *const pincache_config_t,
    budget: *mut *mut pincache_budget_t,
) -> c_int {
    // SAFETY: the header's rules.
    status(|| unsafe { hand_out(budget, || builder_of(config.as_ref()).build_budget()) })
}

/// Gives a new reference to the budget of `cache`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_get_budget(
    cache: *const pincache_t,
    budget: *mut *mut pincache_budget_t,
) -> c_int {
    // SAFETY: the header's rules.
    status(|| unsafe {
        let cache = borrow(cache, "cache")?;
        hand_out(budget, || Ok(cache.budget()))
    })
}

/// Like pincache_config_share_budget(), for the budget itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_config_set_budget(
    config: *mut pincache_config_t,
    budget: *const pincache_budget_t,
) -> c_int {
    status(|| {
        // SAFETY: the header's rules, and no other thread uses a configuration that is changing.
        let (config, budget) =
            unsafe { (non_null(config, "config")?.as_mut(), borrow(budget, "budget")?) };
        config.update(|builder| builder.budget(&budget.0))
    })
}

/// Reads the limits, whether they come from code, the environment or the defaults. `size` is as in
/// pincache_get_stats().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_budget_get_limits(
    budget: *const pincache_budget_t,
    limits: *mut pincache_limits_t,
    size: usize,
) -> c_int {
    status(|| {
        // SAFETY: the header's rules.
        let it = unsafe { borrow(budget, "budget") }?.0.limits()?;
        let timeout = it.idle_timeout.and_then(|timeout| timeout.as_nanos().try_into().ok());
        let numbers = [
            it.max_bytes,
            it.max_regions,
            it.max_idle_regions,
            it.hard_max_bytes,
            it.hard_max_regions,
            it.max_device_bytes,
            it.max_entry_bytes,
            timeout.unwrap_or(usize::MAX),
        ];
        // SAFETY: the caller gave the size of its structure.
        unsafe { write_numbers(numbers.into_iter().map(|it| it as u64), limits, "limits", size) }
    })
}

/// Changes one limit while the caches are in use. `name` and `value` are as in pincache_config_set().
///
/// It deregisters what is idle beyond the new limit before it returns, so it runs the callbacks of the
/// budget's caches. Those of a single_thread cache wait for their thread. What is held beyond it stays valid,
/// and goes at its release. Gives -EDEADLK inside one of those callbacks, and -EINVAL for a setting of a cache,
/// a soft limit above its hard one, or an idle_timeout where a cache has no reaper. Nothing has changed then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_budget_set(
    budget: *mut pincache_budget_t,
    name: *const c_char,
    value: *const c_char,
) -> c_int {
    // SAFETY: the header's rules.
    status(|| unsafe {
        Ok(borrow(budget, "budget")?.0.set(text(name, "name")?, text(value, "value")?)?)
    })
}

/// Like pincache_get_counters(), for the totals of all the caches that the budget has had. `peak_bytes` is
/// that of the budget as a whole. It takes the budget's lock for a moment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_budget_get_counters(
    budget: *const pincache_budget_t,
    stats: *mut pincache_stats_t,
    size: usize,
) -> c_int {
    // SAFETY: the header's rules, and the caller gave the size of its structure.
    status(|| unsafe {
        write_numbers(as_stats(borrow(budget, "budget")?.0.counters()), stats, "stats", size)
    })
}

/// Frees this reference.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_budget_free(budget: *mut pincache_budget_t) {
    or_else((), || {
        // SAFETY: by the header's rules it came from `hand_out` and is freed once.
        (!budget.is_null()).then(|| drop(unsafe { Box::from_raw(budget) }))
    });
}
