//! The `PINCACHE_*` variables, and caches that do not read them.

use std::env;

use pincache::{Builder, Cache, Setting};

pub const PREFIX: &str = "PINCACHE_";

/// A cache that no variable affects, and that has no limit.
pub fn defaults() -> Builder {
    let mut builder = Cache::builder();
    for setting in Setting::all() {
        // Only a limit's default depends on the machine.
        let value = setting.default.unwrap_or("unlimited");
        builder.set(setting.name, value).expect("a setting takes its default");
    }
    builder
}

pub fn variable(setting: &str) -> String {
    format!("{PREFIX}{}", setting.to_ascii_uppercase())
}

/// The value of the setting's variable. As in the library, an empty one is unset.
pub fn given(setting: &str) -> Option<String> {
    env::var(variable(setting)).ok().filter(|value| !value.trim().is_empty())
}
