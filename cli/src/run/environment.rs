//! The variables that put each stack on pincache.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{env, fmt, process};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Serialize, Serializer};

use super::installation::Installation;
use super::{Options, Stack};

const CACHE_REMOTE: &str = "PINCACHE_RUN_CACHE_REMOTE";
const WITHOUT: &str = "PINCACHE_RUN_WITHOUT";
const PID: &str = "PINCACHE_RUN_PID";
/// Those that the preloaded library reads, beside the settings.
pub const VARIABLES: [&str; 3] = [CACHE_REMOTE, WITHOUT, PID];

/// A name and a value.
type Variable = (&'static str, &'static str);

/// They turn UCX's cache off. Older versions, such as 1.13, have a second one in the transport.
const UCX_REQUIRED: [Variable; 2] = [("UCX_RCACHE_ENABLE", "n"), ("UCX_IB_REG_METHODS", "direct")];
const UCX_DEFAULTS: [Variable; 3] = [
    // Without a cache UCX expects a registration for each message, and would rather copy.
    // With this figure 1.22 changes protocol at about the same sizes as with its cache.
    ("UCX_IB_MEM_REG_OVERHEAD", "50ns"),
    ("UCX_IB_MEM_REG_GROWTH", "0ns"),
    // No one version uses all of these, nor does any on a machine without a card.
    ("UCX_WARN_UNUSED_ENV_VARS", "n"),
];
/// Not "pincache", which would also turn off the caches for GPUs.
const NO_GRDMA: Variable = ("OMPI_MCA_rcache", "^grdma");

/// Changes to this process's environment. `None` unsets a variable. Making them twice changes nothing more.
#[derive(Default)]
pub struct Environment(pub BTreeMap<&'static str, Option<OsString>>);

impl Environment {
    pub fn new(options: &Options, installation: &Installation, trace: Option<PathBuf>) -> Self {
        let mut it = Self::default();
        // Last, since a sanitizer's runtime or an allocator may need to be first.
        let libraries = installation.libraries.iter().map(|library| library.as_os_str());
        it.set("LD_PRELOAD", joined(items("LD_PRELOAD", b" :"), libraries));
        // AddressSanitizer refuses to start behind any preloaded library. Ours has none of its functions.
        let any_order = [OsString::from("verify_asan_link_order=0")];
        it.set("ASAN_OPTIONS", joined(any_order, items("ASAN_OPTIONS", b":")));
        it.set_default("PINCACHE_PROCESS_BUDGET", "on");
        it.pass_on(options);
        trace.into_iter().for_each(|stem| it.set("PINCACHE_TRACE", stem));
        // A job script may have put a stack on pincache that this command leaves out.
        let is_nested =
            items("LD_PRELOAD", b" :").contains(&installation.libraries[0].clone().into());
        let was_used = |name: &str| is_nested && !items(WITHOUT, b",").contains(&name.into());
        if options.uses(Stack::Ucx) {
            UCX_REQUIRED.iter().for_each(|(name, value)| it.set(name, value));
            UCX_DEFAULTS.iter().for_each(|(name, value)| it.set_default(name, value));
        } else if was_used("ucx") {
            UCX_REQUIRED.iter().chain(&UCX_DEFAULTS).for_each(|variable| it.take_back(*variable));
        }
        // It would replace the imported monitor. "disabled" turns libfabric's cache off, which is safe.
        if options.uses(Stack::Libfabric)
            && given("FI_MR_CACHE_MONITOR").is_none_or(|name| name != "disabled")
        {
            it.0.insert("FI_MR_CACHE_MONITOR", None);
        }
        if let Some(directory) = &installation.components
            && options.uses(Stack::Openmpi)
        {
            it.select_component(directory.as_os_str());
        } else if installation.components.is_some() && was_used("openmpi") {
            // Beside grdma the component does nothing, so its directory can stay in the path.
            it.take_back(NO_GRDMA);
        }
        it
    }

    /// Tells the program from the processes that it starts.
    pub fn for_this_process(mut self) -> Self {
        self.set(PID, process::id().to_string());
        self
    }

    pub fn check_printable(&self) -> Result<()> {
        for (name, value) in &self.0 {
            ensure!(
                value.as_ref().is_none_or(|value| value.to_str().is_some()),
                "cannot print {name}, which is not UTF-8"
            );
        }
        Ok(())
    }

    fn pass_on(&mut self, options: &Options) {
        if options.print_stats {
            self.set("PINCACHE_PRINT_STATS", "on");
        }
        // These two follow the options alone, since the other variables must agree with them.
        self.0.insert(CACHE_REMOTE, options.cache_remote.then(|| "on".into()));
        let stacks = Stack::value_variants().iter().filter(|stack| !options.uses(**stack));
        let names: Vec<_> = stacks
            .filter_map(Stack::to_possible_value)
            .map(|it| it.get_name().to_owned())
            .collect();
        self.0.insert(WITHOUT, (!names.is_empty()).then(|| names.join(",").into()));
    }

    fn select_component(&mut self, directory: &OsStr) {
        const PATH: &str = "OMPI_MCA_mca_base_component_path";
        let mut rest = items(PATH, b":");
        if rest.is_empty() {
            // Open MPI's own words for its usual directories.
            rest = vec!["SYSTEM_DEFAULT".into(), "USER_DEFAULT".into()];
        }
        self.set(PATH, joined([directory], rest));
        self.set_default(NO_GRDMA.0, NO_GRDMA.1);
    }

    /// Unsets a variable if it has the value that we give it.
    fn take_back(&mut self, (name, value): Variable) {
        if given(name).is_some_and(|given| given == value) {
            self.0.insert(name, None);
        }
    }

    fn set(&mut self, name: &'static str, value: impl Into<OsString>) {
        self.0.insert(name, Some(value.into()));
    }

    fn set_default(&mut self, name: &'static str, value: &str) {
        self.set(name, given(name).unwrap_or_else(|| value.into()));
    }
}

fn given(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

fn items(name: &str, separators: &[u8]) -> Vec<OsString> {
    let list = given(name).unwrap_or_default();
    let items = list.as_bytes().split(|byte| separators.contains(byte));
    items.filter(|item| !item.is_empty()).map(|item| OsStr::from_bytes(item).into()).collect()
}

/// One list with colons, without what `second` repeats of `first`.
fn joined(
    first: impl IntoIterator<Item: Into<OsString>>,
    second: impl IntoIterator<Item: Into<OsString>>,
) -> OsString {
    let first: Vec<OsString> = first.into_iter().map(Into::into).collect();
    let rest = second.into_iter().map(Into::into).filter(|item| !first.contains(item)).collect();
    [first, rest].concat().join(OsStr::new(":"))
}

impl fmt::Display for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(name, value)| match value {
            Some(value) => {
                writeln!(f, "export {name}='{}'", value.to_string_lossy().replace('\'', r"'\''"))
            }
            None => writeln!(f, "unset {name}"),
        })
    }
}

impl Serialize for Environment {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let values = self.0.values().map(|value| value.as_deref().map(OsStr::to_string_lossy));
        serializer.collect_map(self.0.keys().zip(values))
    }
}
