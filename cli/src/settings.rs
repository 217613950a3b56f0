//! The `PINCACHE_*` variables, and caches that do not read them.

use std::env;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::{AccessFlags, access};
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

/// Absolute, since the program may change its directory.
pub fn trace_stem(file: &Path) -> Result<PathBuf> {
    let refusal = || format!("cannot trace to {}", file.display());
    let stem = path::absolute(file).with_context(refusal)?;
    ensure!(stem.to_str().is_some(), "{}: its path is not UTF-8", refusal());
    ensure!(!stem.is_dir(), "{}: it is a directory", refusal());
    access(stem.parent().unwrap_or(&stem), AccessFlags::W_OK).with_context(refusal)?;
    Ok(stem)
}

/// Whether a cache could create the trace that the variable asks for. It creates none.
pub fn check_trace() -> Result<()> {
    let is_off =
        |value: &str| ["off", "no", "n", "false", "0"].contains(&&*value.to_ascii_lowercase());
    // "on" passes for a name, which is as good: its file is in this directory too.
    let name = given("trace").filter(|value| !is_off(value));
    name.map_or(Ok(()), |name| trace_stem(name.as_ref()).map(drop).context(variable("trace")))
}
