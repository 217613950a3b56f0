//! The list of settings, for a program that passes them on from a configuration of its own.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;

use pincache::Setting;

use crate::boundary::{Failure, status, uncancelled};

/// The setting belongs to the budget, so a cache that shares another's must leave it alone.
pub const PINCACHE_SETTING_BUDGET: u32 = 1;

/// One setting. Only the library fills one in, so later versions may add fields at the end.
#[repr(C)]
pub struct pincache_setting {
    /// Its name for pincache_config_set().
    pub name: *const c_char,
    /// What it does and which values it takes, in words for a person.
    pub summary: *const c_char,
    pub values: *const c_char,
    /// As pincache_config_set() takes it, or NULL if it depends on the machine.
    pub default_value: *const c_char,
    /// PINCACHE_SETTING_* bits.
    pub flags: u32,
}

pub type pincache_setting_t = pincache_setting;

/// Receives one setting from pincache_list_settings(). It and its strings are valid during the call.
pub type pincache_setting_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, setting: *const pincache_setting_t)>;

/// Calls `visit` on this thread for each setting of this version. `context` may be NULL. Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_list_settings(
    visit: pincache_setting_fn,
    context: *mut c_void,
) -> c_int {
    status(|| {
        let visit = visit.ok_or_else(|| Failure::null("visit"))?;
        let text = |text: &str| CString::new(text).unwrap_or_default();
        for setting in Setting::all() {
            let [name, summary, values] = [setting.name, setting.summary, setting.values].map(text);
            let default = setting.default.map(text);
            let setting = pincache_setting {
                name: name.as_ptr(),
                summary: summary.as_ptr(),
                values: values.as_ptr(),
                default_value: default.as_ref().map_or(ptr::null(), |default| default.as_ptr()),
                flags: if setting.belongs_to_budget { PINCACHE_SETTING_BUDGET } else { 0 },
            };
            // SAFETY: the caller vouched for the callback; the setting and its strings outlive the call.
            uncancelled(|| unsafe { visit(context, &setting) });
        }
        Ok(())
    })
}
