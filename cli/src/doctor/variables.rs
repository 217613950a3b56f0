//! Tries each `PINCACHE_*` variable on its own, so that what it costs is not put down to the machine.

use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};
use pincache::{Access, Mode, Monitor, Region, Setting};
use strsim::damerau_levenshtein;

use super::child::Child;
use super::witness::NoPins;
use crate::settings;

/// The smallest working set that a useful cache holds.
const BUFFERS: usize = 16;
const BUFFER_KIB: usize = 64;
const PAUSE: Duration = Duration::from_millis(250);

/// What to change about the variables.
pub fn advice() -> Result<Vec<String>> {
    let mut advice = Vec::from_iter(unknown());
    // The rest of the report is the monitor's trial, and an option may have overridden its variable.
    // The process's budget has only the limits of the other variables, and refuses those of a trial. A
    // trace would be left behind.
    let is_tried = |it: &&Setting| !["monitor", "process_budget", "trace"].contains(&it.name);
    for Setting { name, .. } in Setting::all().iter().filter(is_tried) {
        if let Some(value) = settings::given(name)
            && let Some(harm) = harm_of(name, &value)?
        {
            advice.push(format!("{}={value} {harm}", settings::variable(name)));
        }
    }
    Ok(advice)
}

fn unknown() -> Option<String> {
    let known: Vec<_> = Setting::all().iter().map(|it| settings::variable(it.name)).collect();
    let with_nearest = |name: String| {
        let nearest =
            known.iter().min_by_key(|it| damerau_levenshtein(it, &name.to_ascii_uppercase()));
        format!("{name} (the nearest is {})", nearest.map_or("", String::as_str))
    };
    let unknown: Vec<_> = env::vars_os()
        .map(|(name, _)| name.to_string_lossy().into_owned())
        .filter(|name| name.starts_with(settings::PREFIX) && !known.contains(name))
        .filter(|name| !crate::run::VARIABLES.contains(&name.as_str()))
        .map(with_nearest)
        .collect();
    (!unknown.is_empty()).then(|| {
        format!("The library has no such setting, so check the spelling: {}.", unknown.join(", "))
    })
}

fn harm_of(setting: &str, value: &str) -> Result<Option<String>> {
    let mut builder = settings::defaults();
    builder.set(setting, value).with_context(|| settings::variable(setting))?;
    // The external monitor inspects nothing, so the buffers need not exist.
    let cache = builder.monitor(Monitor::External).print_stats(false).build(NoPins)?;
    let request = |index| {
        let buffer = Region::new(index << 20, BUFFER_KIB << 10);
        // SAFETY: `NoPins` gives nobody access to the memory.
        unsafe { cache.register_raw(buffer, Access::LOCAL_READ, Mode::Cached) }.ok()
    };
    let buffers = format!("of {BUFFERS} buffers of {BUFFER_KIB} KiB");

    let held = (1..=BUFFERS).filter_map(request).collect::<Vec<_>>().len();
    if held < BUFFERS {
        return Ok(Some(format!(
            "lets only {held} {buffers} be registered at once. Raise it or unset it."
        )));
    }
    if setting == "idle_timeout" {
        thread::sleep(PAUSE);
    }
    let kept = cache.stats().idle.entries;
    if kept < BUFFERS as u64 {
        return Ok(Some(format!(
            "kept {kept} {buffers} cached, so transfers pay for registrations. Unset it, unless you mean that."
        )));
    }
    // Where no child can be made, the report's own check says so.
    let survives_fork = || Child::fork().is_ok() && cache.stats().idle.entries > 0;
    Ok((["reaper", "flush_before_fork"].contains(&setting) && survives_fork()).then(|| {
        "keeps idle registrations across fork, and a child may lack their pages. \
         Unset it, or have the program call flush before it forks."
            .into()
    }))
}
