//! What happens to memory that libc did not map, and across `mprotect` and `fork`.

use std::time::Instant;

use anyhow::{Result, bail};
use nix::errno::Errno;
use nix::libc;
use pincache::{Access, Builder, Mode, Monitor, Region};
use serde::Serialize;

use super::child::Child;
use super::inline;
use super::witness::{Verdict, Witness};
use crate::pages::{Pages, READ_WRITE};
use crate::transfer::verbs::RdmaWrites;
use crate::transfer::{self, FixedReads};
use crate::{describe, settings};

/// A whole number of pages at every page size.
const LEN: usize = 64 << 10;

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    #[serde(skip)]
    pub title: &'static str,
    pub result: Outcome,
    pub detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Fresh,
    Stale,
    Dropped,
    Kept,
    NotCached,
    NotTried,
}

type Finding = Result<(Outcome, String)>;

pub const UNHOOKED_MEMORY: &str = "unhooked_memory";

/// Call it before anything is unmapped behind the hooks' back, which could make an address pass for libc's.
pub fn try_all(witness: &Witness, monitor: Monitor) -> Vec<Check> {
    let check = |name, title, finding: Finding| {
        let (result, detail) = finding.unwrap_or_else(|error| {
            (Outcome::NotTried, format!("not tried: {}", describe(&error)))
        });
        Check { name, title, result, detail }
    };
    // An entry that is flushed at the fork could not show what happens to a held one.
    let keeping = settings::defaults().monitor(monitor).flush_before_fork(false);
    vec![
        check(UNHOOKED_MEMORY, "memory not from libc", unhooked_memory(witness)),
        check("key_after_mprotect", "a key after mprotect", key_after(&keeping, flip_protection)),
        check("key_after_fork", "a key after fork", key_after(&keeping, |_| Child::fork())),
        check("idle_at_fork", "idle entries at fork", idle_at_fork(witness)),
    ]
}

fn unhooked_memory(witness: &Witness) -> Finding {
    let (start, ordinary) = (inline::map(LEN)?, Pages::anonymous(LEN)?);
    let mut times = [0; 2];
    let time_and_unmap = || {
        times = [start, ordinary.start()]
            .map(|start| hit_nanoseconds(witness, Region::new(start.addr(), LEN)));
        // SAFETY: the pages are ours, and are not used again.
        Ok(unsafe { inline::unmap(start, LEN) }?)
    };
    // SAFETY: the pages are ours.
    Ok(match unsafe { witness.watch(start, LEN, time_and_unmap) }? {
        Verdict::Noticed => (
            Outcome::Fresh,
            format!(
                "cached, and hits ask the kernel: {} ns, against {} ns in libc's memory",
                times[0], times[1]
            ),
        ),
        Verdict::Missed => (Outcome::Stale, "STALE: cached, and its unmapping goes unseen".into()),
        Verdict::NotCached | Verdict::NotTried => not_cached(),
    })
}

/// The best of several batches, since the machine may be busy.
fn hit_nanoseconds(witness: &Witness, region: Region) -> u128 {
    const HITS: u128 = 100;
    let batch = |_| {
        let began = Instant::now();
        for _ in 0..HITS {
            // SAFETY: the witness gives nobody access to the memory.
            drop(unsafe { witness.cache().register_raw(region, Access::LOCAL_READ, Mode::Cached) });
        }
        began.elapsed().as_nanos() / HITS
    };
    (0..10).map(batch).min().unwrap_or_default()
}

fn not_cached() -> (Outcome, String) {
    (Outcome::NotCached, Verdict::NotCached.to_string())
}

/// Only a real pin can show whether the kernel moves the program to a copy of the page.
fn key_after<G>(builder: &Builder, event: fn(&Pages) -> Result<G>) -> Finding {
    let is_right = if transfer::probe::<FixedReads>().is_ok() {
        transfer::key_survives::<FixedReads, G>(builder.clone(), event)?
    } else if transfer::probe::<RdmaWrites>().is_ok() {
        transfer::key_survives::<RdmaWrites, G>(builder.clone(), event)?
    } else {
        bail!("it needs io_uring or verbs");
    };
    Ok(if is_right {
        (Outcome::Fresh, "moves the right bytes".into())
    } else {
        (Outcome::Stale, "STALE: moves the wrong bytes".into())
    })
}

fn flip_protection(pages: &Pages) -> Result<()> {
    for protection in [libc::PROT_READ, READ_WRITE] {
        // SAFETY: the pages are ours, and are writable again before they are used.
        Errno::result(unsafe { libc::mprotect(pages.start(), pages.len(), protection) })?;
    }
    Ok(())
}

fn idle_at_fork(witness: &Witness) -> Finding {
    let pages = Pages::anonymous(LEN)?;
    // SAFETY: the pages are ours.
    Ok(match unsafe { witness.watch(pages.start(), LEN, || Child::fork().map(drop)) }? {
        Verdict::Noticed => {
            (Outcome::Dropped, "deregistered first, so the child gets their pages".into())
        }
        Verdict::Missed => (Outcome::Kept, "kept, so the child may lack their pages".into()),
        Verdict::NotCached | Verdict::NotTried => not_cached(),
    })
}
