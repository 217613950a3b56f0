//! `pincache doctor`: what works for this machine and user, found by trying it.

mod advice;
mod replacements;
mod report;
mod witness;

use std::env;

use anyhow::{Context, Result};
use clap::Args;
use nix::sys::utsname::uname;
use pincache::Monitor;

use self::report::{BackendCheck, Report};
use self::witness::Witness;
use crate::describe;
use crate::memlock::Memlock;
use crate::transfer::verbs::{self, RdmaWrites};
use crate::transfer::{self, FixedReads, LockedReads, Transport};

#[derive(Args)]
pub struct Options {
    /// The monitor to examine: auto, hooks, userfaultfd or external [default: PINCACHE_MONITOR, or auto]
    #[arg(short, long)]
    monitor: Option<Monitor>,
}

pub fn run(options: &Options) -> Result<Report> {
    let witness = Witness::new(options.monitor)?;
    let mut report = Report {
        kernel: uname()
            .context("cannot read the kernel's version")?
            .release()
            .to_string_lossy()
            .into_owned(),
        memlock: Memlock::current()?,
        backends: vec![check::<FixedReads>(), check::<LockedReads>(), check::<RdmaWrites>()],
        rdma_ports: verbs::ports(),
        replacements: replacements::try_all(&witness),
        monitor: witness.cache().rung().name(),
        monitor_reason: witness.cache().rung_reason(),
        advice: Vec::new(),
    };
    let chosen = options.monitor.or_else(|| env::var("PINCACHE_MONITOR").ok()?.parse().ok());
    report.advice =
        advice::for_report(&report, witness.cache().rung(), chosen.unwrap_or(Monitor::Auto));
    Ok(report)
}

fn check<T: Transport>() -> BackendCheck {
    let error = transfer::probe::<T>().err().map(|error| describe(&error));
    BackendCheck { name: T::NAME, works: error.is_none(), error }
}
