//! `pincache transfer`: the same work through the cache, and in the ways that one could do without it.

mod clock;
mod comparison;
mod direct;
mod io_uring;
mod lanes;
mod measurement;
mod meter;
mod mlock;
mod options;
mod outliers;
mod pool;
mod probe;
mod report;
mod schedule;
mod source;
mod transport;
pub mod verbs;
mod way;
mod worker;

use anyhow::{Result, ensure};
use pincache::Rung;

use self::comparison::Comparisons;
pub use self::io_uring::FixedReads;
use self::lanes::Lanes;
use self::measurement::{Measurement, Record, cpu_per_byte};
pub use self::mlock::LockedReads;
use self::options::Backend;
pub use self::options::Options;
use self::pool::Pool;
pub use self::probe::{key_survives, probe};
use self::report::Report;
use self::source::Source;
pub use self::transport::Transport;
use self::verbs::{Domain, RdmaWrites};
use self::way::Way;
use self::worker::Workload;
use crate::describe;
use crate::memlock::Memlock;

const GENERATED_BYTES: usize = 16 << 20;

pub fn run(options: &Options) -> Result<Report> {
    ensure!(
        options.device.is_none() || matches!(options.backend, Backend::Verbs),
        "--device needs --backend verbs"
    );
    // A pin on one page of a huge page is charged whole, and a few of those fill a small memlock
    // limit. If this is refused, the run may still fit.
    let _ = nix::sys::prctl::set_thp_disable(true);

    let file = options.file.as_deref().map(Source::open).transpose()?;
    match options.backend {
        Backend::IoUring => compare::<FixedReads>(options, file, Vec::new()),
        Backend::Mlock => compare::<LockedReads>(options, file, Vec::new()),
        Backend::Verbs => {
            Domain::shared(options.device.as_deref())?;
            compare::<RdmaWrites>(options, file, Vec::new())
        }
        Backend::Auto => match check_room_for_io_uring().and_then(|()| probe::<FixedReads>()) {
            Ok(()) => compare::<FixedReads>(options, file, Vec::new()),
            Err(error) => {
                let note = format!("io_uring does not work here: {}", describe(&error));
                compare::<LockedReads>(options, file, vec![note])
            }
        },
    }
}

/// Before Linux 6.4 an unpinned page stays charged for a second, so a small limit allows only a few transfers in each.
fn check_room_for_io_uring() -> Result<()> {
    let system = nix::sys::utsname::uname()?;
    let release = system.release().to_string_lossy();
    let version: Vec<u32> = release.split(['.', '-']).take(2).flat_map(str::parse).collect();
    let is_small = Memlock::current()?.in_force().is_some_and(|limit| limit < 1 << 20);
    ensure!(
        !is_small || version >= vec![6, 4],
        "under a memlock limit below 1 MiB it would take many minutes on Linux {release}"
    );
    Ok(())
}

fn compare<T: Transport>(
    options: &Options,
    file: Option<Source>,
    mut notes: Vec<String>,
) -> Result<Report> {
    let (threads, memlock_limit) = (options.threads.into(), Memlock::current()?.in_force());
    let rings = T::rings(threads, memlock_limit)?;
    let lanes = Lanes::<T>::open(rings.unwrap_or(1), threads, crate::builder(options.monitor))?;
    let (rung, monitor_reason) = lanes.monitor();
    let source = choose_source(file, T::READS_THE_FILE && !options.buffered, &mut notes)?;

    let workload = Workload::new(&source, threads, Pool::largest_buffer(memlock_limit, threads));
    let mut records = schedule::run(&lanes, &workload, options.duration)?;
    notes.extend(set_outliers_aside(&mut records));
    let [cached, uncached, plain, bounce] = records;
    let plain = T::READS_THE_FILE.then_some(plain);
    let cpu_ratios = Comparisons::new(&cached, &uncached, plain.as_ref(), &bounce);
    let [cached, uncached] = [(cached, Way::Cached), (uncached, Way::Uncached)]
        .map(|(record, way)| Measurement::new(&record).with_cache(record, &lanes.stats(way)));
    let (plain, bounce) = (plain.as_ref().map(Measurement::new), Measurement::new(&bounce));
    notes.extend(remarks::<T>(rung, &monitor_reason, lanes.waits()));
    lanes.close()?;

    let all = [&cached, &uncached, &bounce].into_iter().chain(&plain);
    let wrong_bytes = all.map(|run| run.wrong_bytes).sum();
    if wrong_bytes > 0 {
        source.ensure_unchanged()?;
    }
    Ok(Report {
        source: source.name.clone(),
        source_bytes: source.len(),
        direct_io: source.is_direct(),
        backend: T::NAME,
        can_show_staleness: T::USES_KEYS,
        monitor: rung.name(),
        monitor_reason,
        threads,
        rings,
        speedup: cached.bytes_per_second / uncached.bytes_per_second,
        cpu_ratios,
        wrong_bytes,
        cached,
        uncached,
        plain,
        bounce,
        notes,
    })
}

/// The user's file or generated data, with `O_DIRECT` if that is wanted and works.
fn choose_source(
    mut file: Option<Source>,
    wants_direct: bool,
    notes: &mut Vec<String>,
) -> Result<Source> {
    if wants_direct {
        let attempt = match &mut file {
            Some(source) => source.go_direct(),
            None => Source::generate_direct(GENERATED_BYTES).map(|source| file = Some(source)),
        };
        if let Err(error) = attempt {
            notes.push(format!(
                "O_DIRECT, where registered buffers gain most, is not used: {}",
                describe(&error)
            ));
        }
    }
    file.map_or_else(|| Source::generate(GENERATED_BYTES), Ok)
}

/// Returns a note of what is left out, if anything is.
fn set_outliers_aside(records: &mut [Record]) -> Option<String> {
    let mut parts = Vec::new();
    for (way, record) in Way::ALL.into_iter().zip(records) {
        let (count, with) = (record.slices.len(), cpu_per_byte(&record.slices));
        let removed = outliers::remove(&mut record.slices).len();
        if removed > 0 {
            let label = way.label();
            parts.push(format!("{removed} of {count} for {label} ({with:.4} ns with them)"));
        }
    }
    let parts = parts.join(", ");
    (!parts.is_empty()).then(|| format!("the CPU time leaves out disturbed slices: {parts}"))
}

fn remarks<T: Transport>(rung: Rung, reason: &str, waits: u64) -> Vec<String> {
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
    if !T::READS_THE_FILE {
        notes.push(format!(
            "the CPU time of {} includes polling for completions, and not a software device's kernel threads",
            T::NAME
        ));
    }
    if waits > 0 {
        notes.push(format!(
            "{waits} of the registrations had to wait for room, so the limits on pinned memory shape these figures"
        ));
    }
    notes
}
