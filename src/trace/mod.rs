//! Records what a cache is asked and told, for `pincache advise` to replay. `docs/traces.md` has the format.
//!
//! Any context puts [records](record) into the process's [ring], and the [recorder]'s thread takes them to
//! the [file]. Nobody waits for that thread but a closing cache and `exit`, and those not for long.
//!
//! Async-signal-safe, but for opening and closing.

mod file;
mod record;
mod recorder;
pub(crate) mod ring;

use std::io;
use std::path::Path;

pub(crate) use self::record::{Kind, Record, request_terms};
use self::recorder::Recorder;
use crate::{Error, Region};

/// One cache's way into its process's trace.
#[derive(Clone, Copy)]
pub(crate) struct Trace {
    recorder: &'static Recorder,
    cache: u32,
}

impl Trace {
    /// `budget` tells it from every other that lives. `settings` are in the order of their numbers in the format.
    ///
    /// `None` in a process with raised privileges, whose caller must not choose files for it to create.
    pub(crate) fn open(
        stem: &Path,
        budget: usize,
        settings: &[usize],
    ) -> Result<Option<Self>, Error> {
        // SAFETY: it has no preconditions.
        if unsafe { libc::getauxval(libc::AT_SECURE) } != 0 {
            return Ok(None);
        }
        let recorder = Recorder::for_stem(stem)?;
        let trace = Self { recorder, cache: recorder.open_cache() };
        trace.note(Kind::Open, 0, NOWHERE, budget as u64);
        for (number, value) in (0..).zip(settings) {
            trace.note(Kind::Setting, number, Region::new(0, *value), 0);
        }
        Ok(Some(trace))
    }

    pub(crate) fn note(self, kind: Kind, terms: u32, region: Region, extra: u64) {
        self.recorder.push(Record { kind: kind as u8, cache: self.cache, terms, region, extra });
    }

    /// For a record with no terms and no range.
    pub(crate) fn mark(self, kind: Kind, extra: usize) {
        self.note(kind, 0, NOWHERE, extra as u64);
    }

    /// Once for each that was opened.
    pub(crate) fn close(self) {
        self.recorder.close_cache(self.cache);
    }

    pub(crate) fn failure(self) -> Option<&'static io::Error> {
        self.recorder.failure()
    }
}

const NOWHERE: Region = Region::new(0, 0);
