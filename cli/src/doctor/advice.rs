//! Turns findings into things to change.

use std::fs;

use indicatif::HumanBytes;
use pincache::{Monitor, Rung};

use super::checks::{Outcome, UNHOOKED_MEMORY};
use super::report::Report;
use super::witness::Verdict;
use crate::memlock::Memlock;

/// Below this, a runtime's ordinary working set keeps being evicted.
const COMFORTABLE_MEMLOCK: u64 = 64 << 20;
/// The kernel's own default.
const USUAL_MAX_MAPPINGS: u64 = 65_530;

const ALLOW_USERFAULTFD: &str = "Allow the userfaultfd system call (in a container, in its seccomp profile; \
    it needs Linux 5.11). Without it, page changes that bypass libc go unseen, and memory that libc \
    did not map is not cached.";
const ALLOW_HOOKS: &str = "Let libc be patched: use a dynamically linked glibc, no policy against writing to code, \
    and no library whose memory hooks go round libc's syscall(). Without hooks, each hit costs a system call.";
const STOP_PATCHER: &str = "Another library has patched libc, and pincache's hooks do not work beside it. \
    Turn that library's memory hooks off. Without hooks, each hit costs a system call.";

pub fn for_report(report: &Report, rung: Rung, chosen: Monitor) -> Vec<String> {
    let mut advice = Vec::from_iter(memlock(&report.memlock));
    if report.backends.iter().any(|backend| backend.name == "io_uring" && !backend.works) {
        advice.push(io_uring());
    }
    advice.extend(budget(report));
    if let Some(limit) = report.limits.max_mappings.filter(|&limit| limit < USUAL_MAX_MAPPINGS) {
        advice.push(format!(
            "vm.max_map_count is only {limit}, and from 70% of it new mappings are not watched. \
             Set that sysctl to {USUAL_MAX_MAPPINGS} or more."
        ));
    }
    let beside_patcher = !report.peers.patched_functions.is_empty();
    advice.extend(monitor(rung, chosen, beside_patcher).into_iter().map(String::from));

    let with_verdict =
        |verdict| report.replacements.iter().filter(move |row| row.verdict == verdict);
    let missed: Vec<_> = with_verdict(Verdict::Missed).map(|row| row.operation).collect();
    if !missed.is_empty() && rung != Rung::External {
        advice.push(format!(
            "If the program does any of these to registered memory, have it call invalidate, \
             or set PINCACHE_LEAVE_PINNED=off: {}.",
            missed.join("; ")
        ));
    }
    if with_verdict(Verdict::Missed).any(|row| row.operation.ends_with("the file"))
        && rung != Rung::External
    {
        advice.push(
            "Unset PINCACHE_CACHE_SHARED_MAPPINGS: no monitor sees a mapped file lose its pages."
                .into(),
        );
    }
    let stale =
        report.checks.iter().filter(|it| it.result == Outcome::Stale && it.name != UNHOOKED_MEMORY);
    advice.extend(stale.map(|check| {
        format!(
            "Here {} is stale. Have the program call invalidate on its buffers after that call.",
            check.title
        )
    }));
    advice
}

/// For a variable that names a monitor, where `auto` takes the top rung.
pub fn monitor_variable(monitor: Monitor) -> String {
    format!(
        "PINCACHE_MONITOR={monitor} gives up a better monitor. Unset it to get hooks+userfaultfd, which works here."
    )
}

/// The default is below both limits, so only the variable can exceed them.
fn budget(report: &Report) -> Option<String> {
    let max_bytes = report.limits.max_bytes.unwrap_or(u64::MAX);
    let limits = [(report.memlock.in_force(), "memlock"), (report.limits.cgroup_bytes, "cgroup's")];
    let (limit, name) =
        limits.into_iter().filter_map(|(limit, name)| Some((limit?, name))).min()?;
    (max_bytes > limit).then(|| {
        format!(
            "PINCACHE_MAX_BYTES is above the {name} limit of {}, so idle registrations can use all of that. \
             Lower it or unset it.",
            HumanBytes(limit)
        )
    })
}

fn memlock(memlock: &Memlock) -> Option<String> {
    let limit = memlock.in_force().filter(|&limit| limit < COMFORTABLE_MEMLOCK)?;
    let how = if memlock.hard_bytes.is_none_or(|hard| hard >= COMFORTABLE_MEMLOCK) {
        "`ulimit -l hard`"
    } else {
        "memlock in /etc/security/limits.conf, LimitMEMLOCK= in a systemd unit, or --ulimit memlock=-1 for a container"
    };
    Some(format!("Only {} can be pinned. Raise the memlock limit with {how}.", HumanBytes(limit)))
}

fn io_uring() -> String {
    match fs::read_to_string("/proc/sys/kernel/io_uring_disabled").as_deref().map(str::trim) {
        Ok(setting @ ("1" | "2")) => {
            format!("io_uring is restricted by kernel.io_uring_disabled={setting}. Set that sysctl to 0.")
        }
        _ => "To use io_uring, allow io_uring_setup, io_uring_enter and io_uring_register (in a container, in its \
              seccomp profile). It needs Linux 5.13, and room in a memlock limit that all the user's processes share."
            .into(),
    }
}

fn monitor(rung: Rung, chosen: Monitor, beside_patcher: bool) -> Vec<&'static str> {
    let hooks = if beside_patcher { STOP_PATCHER } else { ALLOW_HOOKS };
    match rung {
        _ if chosen == Monitor::Unwatched => vec![],
        Rung::External => vec![
            "The external monitor watches nothing. Use it only if the program calls invalidate for every free.",
        ],
        Rung::Hooks | Rung::Userfaultfd if chosen != Monitor::Auto => vec![],
        Rung::Hooks => vec![ALLOW_USERFAULTFD],
        Rung::Userfaultfd => vec![hooks],
        Rung::Unwatched => vec![
            "No monitor works, so every transfer pays for a registration.",
            ALLOW_USERFAULTFD,
            hooks,
        ],
        _ => vec![],
    }
}
