//! `pincache transfer`: the same work with the cache and with a registration for each transfer.

mod io_uring;
mod mlock;
mod options;
mod pool;
mod report;
mod run;
mod source;
mod transport;
pub mod verbs;

use anyhow::{Result, ensure};
use pincache::{Builder, Cache, Mode, Monitor, Rung};

pub use self::io_uring::FixedReads;
pub use self::mlock::LockedReads;
use self::options::Backend;
pub use self::options::Options;
use self::pool::Pool;
use self::report::{CACHED, Report, UNCACHED};
use self::run::{Channel, Tally, Workload};
use self::source::Source;
pub use self::transport::Transport;
use self::verbs::{Domain, RdmaWrites};
use crate::memlock::Memlock;
use crate::pages::Pages;
use crate::{describe, settings};

const GENERATED_BYTES: usize = 16 << 20;
const PROBE_BYTES: usize = 64;

pub fn run(options: &Options) -> Result<Report> {
    ensure!(
        options.device.is_none() || matches!(options.backend, Backend::Verbs),
        "--device needs --backend verbs"
    );
    let source = match &options.file {
        Some(path) => Source::open(path)?,
        None => Source::generate(GENERATED_BYTES)?,
    };
    let threads = options.threads.into();
    let largest_buffer = Pool::largest_buffer(Memlock::current()?.in_force(), threads);
    let workload =
        Workload { source: &source, threads, duration: options.duration, largest_buffer };

    match options.backend {
        Backend::IoUring => compare::<FixedReads>(&workload, options.monitor),
        Backend::Mlock => compare::<LockedReads>(&workload, options.monitor),
        Backend::Verbs => {
            Domain::shared(options.device.as_deref())?;
            compare::<RdmaWrites>(&workload, options.monitor)
        }
        Backend::Auto => match probe::<FixedReads>() {
            Ok(()) => compare::<FixedReads>(&workload, options.monitor),
            Err(error) => {
                let mut report = compare::<LockedReads>(&workload, options.monitor)?;
                report
                    .notes
                    .insert(0, format!("io_uring does not work here: {}", describe(&error)));
                Ok(report)
            }
        },
    }
}

/// Finds out whether a backend works, by moving a few bytes through it.
pub fn probe<T: Transport>() -> Result<()> {
    // The question is what the machine can do, whatever the environment sets.
    let wrong =
        wrong_bytes(&uncached::<T>(settings::defaults(), 1)?, &mut Pages::anonymous(PROBE_BYTES)?)?;
    ensure!(wrong == 0, "{wrong} of {PROBE_BYTES} bytes arrived wrong");
    Ok(())
}

/// Whether a buffer that was cached before `event` gets the right bytes while the event's result lives.
pub fn key_survives<T: Transport, G>(
    builder: Builder,
    event: fn(&Pages) -> Result<G>,
) -> Result<bool> {
    let (transport, registrar) = T::open(1)?;
    let channel = Channel { transport, cache: builder.build(registrar)?, mode: Mode::Cached };
    let mut buffer = Pages::anonymous(PROBE_BYTES)?;
    wrong_bytes(&channel, &mut buffer)?;
    let _lasting = event(&buffer)?;
    Ok(wrong_bytes(&channel, &mut buffer)? == 0)
}

/// Writes to `buffer`, moves new bytes into it, and counts those that did not arrive.
fn wrong_bytes<T: Transport>(channel: &Channel<T>, buffer: &mut Pages) -> Result<u64> {
    let source = Source::generate(PROBE_BYTES)?;
    let (mut scratch, mut tally) = ([0; PROBE_BYTES], Tally::default());
    channel.transfer(0, &source.chunk(0, &mut scratch)?, buffer, &mut tally)?;
    Ok(tally.wrong_bytes)
}

fn compare<T: Transport>(workload: &Workload<'_>, monitor: Option<Monitor>) -> Result<Report> {
    // A pin on one page of a huge page is charged whole, and a few of those fill a small memlock
    // limit. If this is refused, the run may still fit.
    let _ = nix::sys::prctl::set_thp_disable(true);

    // Built first, so that a bad setting is reported at once, but run last, so that the memory that
    // it has watched does not slow the other run.
    let (transport, registrar) = T::open(workload.threads)?;
    let cached =
        Channel { transport, cache: crate::builder(monitor).build(registrar)?, mode: Mode::Cached };
    let (rung, monitor_reason) = (cached.cache.rung(), cached.cache.rung_reason());
    let uncached =
        uncached::<T>(Cache::builder(), workload.threads)?.measure(workload, UNCACHED)?;
    let cached = cached.measure(workload, CACHED)?;

    let wrong_bytes = cached.wrong_bytes + uncached.wrong_bytes;
    if wrong_bytes > 0 {
        workload.source.ensure_unchanged()?;
    }
    Ok(Report {
        source: workload.source.name.clone(),
        source_bytes: workload.source.len(),
        backend: T::NAME,
        can_show_staleness: T::USES_KEYS,
        monitor: rung.name(),
        notes: notes::<T>(rung, &monitor_reason),
        monitor_reason,
        threads: workload.threads,
        speedup: cached.bytes_per_second / uncached.bytes_per_second,
        wrong_bytes,
        cached,
        uncached,
    })
}

/// A channel that registers for each transfer, and so needs no monitor.
fn uncached<T: Transport>(builder: Builder, threads: usize) -> Result<Channel<T>> {
    let (transport, registrar) = T::open(threads)?;
    let cache = builder.monitor(Monitor::External).print_stats(false).build(registrar)?;
    Ok(Channel { transport, cache, mode: Mode::Bypass })
}

fn notes<T: Transport>(rung: Rung, reason: &str) -> Vec<String> {
    let mut notes = Vec::new();
    if !T::USES_KEYS {
        notes.push(format!(
            "{} has no key that could go stale, so this run cannot show staleness",
            T::NAME
        ));
    } else if rung == Rung::External {
        notes.push(
            "nothing reports frees to the external monitor, so wrong bytes are expected".into(),
        );
    }
    if rung == Rung::Unwatched {
        notes.push(format!("no monitor works, so idle registrations are not kept: {reason}"));
    }
    notes
}
