//! Settings for a cache that is yet to be created.

use std::ffi::{c_char, c_int};
use std::ptr;

use pincache::Builder;

use crate::boundary::{Failure, allocating, borrow, non_null, or_else, status, text};
use crate::cache::pincache_t;

#[derive(Default)]
pub struct pincache_config {
    pub(crate) builder: Builder,
}

/// Settings for pincache_create(). While one thread changes them, no other may use them.
pub type pincache_config_t = pincache_config;

impl pincache_config {
    /// A failure changes nothing.
    pub(crate) fn update(
        &mut self,
        change: impl FnOnce(Builder) -> Builder,
    ) -> Result<(), Failure> {
        self.builder = allocating(|| change(self.builder.clone()))?;
        Ok(())
    }
}

/// No configuration means the defaults.
pub(crate) fn builder_of(config: Option<&pincache_config>) -> Builder {
    config.map_or_else(Builder::default, |config| config.builder.clone())
}

/// Makes a configuration with nothing set. It may create any number of caches. NULL if there is no
/// memory.
#[unsafe(no_mangle)]
pub extern "C" fn pincache_config_new() -> *mut pincache_config_t {
    or_else(ptr::null_mut(), || allocating(Box::default).ok().map(Box::into_raw))
}

/// Sets one setting, which then takes precedence over the variable `PINCACHE_<NAME>`.
///
/// The value is text, such as "512M", "unlimited", "30s" or "off". pincache_list_settings() tells the
/// names, and what each takes. An unknown name or a bad value gives -EINVAL and changes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_config_set(
    config: *mut pincache_config_t,
    name: *const c_char,
    value: *const c_char,
) -> c_int {
    status(|| {
        // SAFETY: the header's rules, and no other thread uses a configuration that is changing.
        let (config, name, value) = unsafe {
            let config = non_null(config, "config")?.as_mut();
            (config, text(name, "name")?, text(value, "value")?)
        };
        Ok(config.builder.set(name, value)?)
    })
}

/// Makes the caches created from `config` share the limits and the eviction order of `cache`.
///
/// Exhaustion in one then evicts from the others, on the thread that met it. Do not also set a
/// limit or idle_timeout in `config`. The caches may be destroyed in any order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_config_share_budget(
    config: *mut pincache_config_t,
    cache: *const pincache_t,
) -> c_int {
    status(|| {
        // SAFETY: the header's rules, and no other thread uses a configuration that is changing.
        let (config, cache) =
            unsafe { (non_null(config, "config")?.as_mut(), borrow(cache, "cache")?) };
        config.update(|builder| builder.budget(&cache.budget()))
    })
}

/// Frees a configuration. Caches created from it are not affected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_config_free(config: *mut pincache_config_t) {
    or_else((), || {
        // SAFETY: by the header's rules it came from `pincache_config_new` and is freed once.
        (!config.is_null()).then(|| drop(unsafe { Box::from_raw(config) }))
    });
}
