//! `pincache doctor`: what works for this machine and user, found by trying it.

mod advice;
mod checks;
mod child;
mod inline;
mod limits;
mod peers;
mod replacements;
mod report;
mod variables;
mod witness;

use anyhow::{Context, Result};
use clap::Args;
use nix::sys::utsname::uname;
use pincache::{Monitor, Rung};

use self::limits::Limits;
use self::peers::Peers;
use self::report::{BackendCheck, Report};
pub use self::witness::NoPins;
use self::witness::Witness;
use crate::memlock::Memlock;
use crate::transfer::verbs::{self, RdmaWrites};
use crate::transfer::{self, FixedReads, LockedReads, Transport};
use crate::{describe, settings};

#[derive(Args)]
pub struct Options {
    /// The monitor to examine: auto, or the name of a rung [default: PINCACHE_MONITOR, or auto]
    #[arg(short, long)]
    monitor: Option<Monitor>,
}

pub fn run(options: &Options) -> Result<Report> {
    let peers = Peers::find();
    // The experiments override settings, so only this shows whether a program would get a cache at all.
    crate::builder(options.monitor).print_stats(false).trace(None).build(NoPins)?;
    settings::check_trace()?;
    let from_variable = match (options.monitor, settings::given("monitor")) {
        (None, Some(name)) => Some(name.parse()?),
        _ => None,
    };
    let chosen = options.monitor.or(from_variable).unwrap_or_default();

    let witness = Witness::new(options.monitor)?;
    let memlock = Memlock::current()?;
    let mut report = Report {
        kernel: uname()
            .context("cannot read the kernel's version")?
            .release()
            .to_string_lossy()
            .into_owned(),
        glibc: peers::glibc_version(),
        peers,
        limits: Limits::find(&memlock)?,
        memlock,
        backends: vec![check::<FixedReads>(), check::<LockedReads>(), check::<RdmaWrites>()],
        rdma_ports: verbs::ports(),
        checks: checks::try_all(&witness, chosen),
        replacements: replacements::try_all(&witness),
        monitor: witness.cache().rung().name(),
        monitor_reason: witness.cache().rung_reason(),
        advice: Vec::new(),
    };
    report.advice = variables::advice()?;
    if let Some(monitor) = from_variable
        .filter(|&monitor| !matches!(monitor, Monitor::Auto | Monitor::HooksAndUserfaultfd))
        && settings::defaults().build(NoPins)?.rung() == Rung::HooksAndUserfaultfd
    {
        report.advice.push(advice::monitor_variable(monitor));
    }
    report.advice.extend(advice::for_report(&report, witness.cache().rung(), chosen));
    Ok(report)
}

fn check<T: Transport>() -> BackendCheck {
    let error = transfer::probe::<T>().err().map(|error| describe(&error));
    BackendCheck { name: T::NAME, works: error.is_none(), error }
}
