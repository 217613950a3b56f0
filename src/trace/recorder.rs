//! The thread that empties the ring into the file. Both last as long as the process, so that caches which
//! come and go make one trace.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;

use super::file::{self, TraceFile};
use super::record::{Encoder, Kind, LONGEST_RECORD, Record};
use super::ring::Ring;
use crate::Error;
use crate::doorbell::Doorbell;
use crate::error::Cause;
use crate::os::cancel::NoCancel;
use crate::os::thread::BareThread;
use crate::per_process::PerProcess;
use crate::sync::{Counter, wait_until};

/// 8 MiB, which at the highest rate of requests last for about ten milliseconds.
const SLOTS: usize = 1 << 18;
/// A producer wakes the thread after this many, and it writes this many at once.
const BATCH: usize = SLOTS / 32;
/// The most that a crash loses, while the disk keeps up.
const PERIOD: Duration = Duration::from_millis(100);
/// How long a closing cache or `exit` waits for the disk.
const PATIENCE: Duration = Duration::from_secs(2);

static RECORDERS: PerProcess<Vec<Arc<Recorder>>> = PerProcess::new();

pub(super) struct Recorder {
    stem: PathBuf,
    ring: Ring,
    doorbell: CachePadded<Doorbell>,
    caches: AtomicU32,
    /// The records that have found the ring full, since the last gap was written.
    lost: CachePadded<AtomicU64>,
    /// How many of the ring's records are in the file.
    written: Counter,
    /// One more than that, as it was when somebody last gave up waiting.
    stalled_at: Counter,
    failure: OnceLock<io::Error>,
}

impl Recorder {
    /// A name that cannot work is an error. Lack of room is not: it only stops the trace.
    pub(super) fn for_stem(stem: &Path) -> Result<&'static Self, Error> {
        let refusal =
            |error| Cause::Setting(format!("cannot create the trace {}: {error}", stem.display()));
        let mut recorders = RECORDERS.lock()?;
        let recorder = match recorders.iter().find(|it| it.stem == stem) {
            Some(running) => running.clone(),
            None => {
                let file = match TraceFile::create(stem) {
                    Err(error) if !is_lack_of_room(&error) => return Err(refusal(error).into()),
                    file => file,
                };
                let new = Self::start(stem, file)?;
                recorders.push(new.clone());
                new
            }
        };
        // SAFETY: the list keeps it for ever.
        Ok(unsafe { &*Arc::as_ptr(&recorder) })
    }

    fn start(stem: &Path, file: io::Result<TraceFile>) -> Result<Arc<Self>, Cause> {
        let no_memory = || Cause::System("start the trace", ErrorKind::OutOfMemory.into());
        let recorder = Arc::new(Self {
            stem: stem.to_owned(),
            ring: Ring::new(SLOTS).ok_or_else(no_memory)?,
            doorbell: CachePadded::default(),
            caches: AtomicU32::new(0),
            lost: CachePadded::default(),
            written: Counter::default(),
            stalled_at: Counter::default(),
            failure: OnceLock::new(),
        });
        match file {
            Ok(file) => {
                let (its, header) = (recorder.clone(), file::header());
                let run = move || {
                    let Err(error) = its.write_to(&file, &header);
                    _ = its.failure.set(error);
                };
                BareThread::spawn(c"pincache-trace", run)
                    .map_err(|error| Cause::System("start the trace's thread", error))?;
            }
            Err(error) => _ = recorder.failure.set(error),
        }
        Ok(recorder)
    }

    pub(super) fn next_cache(&self) -> u32 {
        self.caches.fetch_add(1, Relaxed)
    }

    pub(super) fn failure(&self) -> Option<&io::Error> {
        self.failure.get()
    }

    /// Async-signal-safe.
    pub(super) fn push(&self, record: Record) {
        match self.ring.push(record.to_words()) {
            Some(position) if (position + 1).is_multiple_of(BATCH as u64) => {
                self.doorbell.ring_urgently()
            }
            Some(_) => {}
            None => _ = self.lost.fetch_add(1, Relaxed),
        }
    }

    /// Waits until `record`, and all before it, is in the file. It gives up on a disk that does not answer.
    pub(super) fn push_and_flush(&self, record: Record) {
        let (_no_cancel, began) = (NoCancel::new(), Instant::now());
        let position = std::cell::Cell::new(None);
        wait_until(|| {
            position.set(position.get().or_else(|| self.ring.push(record.to_words())));
            let written = self.written.get();
            if began.elapsed() > PATIENCE {
                self.stalled_at.set(written + 1);
            }
            self.doorbell.ring_urgently();
            position.get().is_some_and(|position| written > position)
                || self.failure().is_some()
                || self.stalled_at.get() == written + 1
        });
    }

    fn write_to(&self, file: &TraceFile, header: &str) -> io::Result<std::convert::Infallible> {
        let (began, mut encoder, mut bytes) = (Instant::now(), Encoder::default(), Vec::new());
        bytes.try_reserve((BATCH + 2) * LONGEST_RECORD)?;
        file.write(header.as_bytes())?;
        // How many were lost, and a position in the ring that they all came before.
        let mut gap = None::<(u64, u64)>;
        loop {
            gap = gap.or_else(|| {
                let lost = Some(self.lost.swap(0, Relaxed)).filter(|lost| *lost > 0)?;
                Some((lost, self.ring.claimed()))
            });
            let taken = self
                .ring
                .drain(BATCH, |words| encoder.encode(Record::from_words(words), &mut bytes));
            if let Some((lost, _)) = gap.take_if(|(_, end)| taken >= *end) {
                encoder.encode(Record::bare(Kind::Gap, lost), &mut bytes);
            }
            if !bytes.is_empty() {
                let microseconds = began.elapsed().as_micros() as u64;
                encoder.encode(Record::bare(Kind::Clock, microseconds), &mut bytes);
                file.write(&bytes)?;
                bytes.clear();
            }
            let is_behind = taken - self.written.get() == BATCH as u64;
            self.written.set(taken);
            if !is_behind {
                let _ = self.doorbell.answer(PERIOD);
            }
        }
    }
}

fn is_lack_of_room(error: &io::Error) -> bool {
    use libc::{EDQUOT, EIO, EMFILE, ENFILE, ENOMEM, ENOSPC};
    matches!(error.raw_os_error(), Some(EDQUOT | EIO | EMFILE | ENFILE | ENOMEM | ENOSPC))
}

/// Many programs never close their caches. This runs after their exit handlers, and after the destructors
/// of the libraries that use this one.
#[cfg(not(pincache_loom))]
#[used]
#[unsafe(link_section = ".fini_array")]
static FLUSH_AT_EXIT: extern "C" fn() = {
    extern "C" fn flush() {
        // A thread that has the lock is only just starting a trace.
        if let Some(Ok(recorders)) = RECORDERS.existing().map(|it| it.try_lock()) {
            recorders.iter().for_each(|it| it.push_and_flush(Record::bare(Kind::Exit, 0)));
        }
    }
    flush
};

#[cfg(all(test, not(pincache_loom)))]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn what_finds_the_ring_full_is_counted_in_a_gap_after_all_that_came_before() {
        let directory = std::env::temp_dir().join(format!("pincache-gap-{}", std::process::id()));
        fs::create_dir(&directory).unwrap();
        let file = TraceFile::create(&directory.join("trace")).unwrap();
        // With no file it starts no thread.
        let recorder = Recorder::start(&directory, Err(ErrorKind::Other.into())).unwrap();
        (0..SLOTS + 21).for_each(|_| recorder.push(Record::bare(Kind::Flush, 0)));
        let its = recorder.clone();
        std::thread::spawn(move || its.write_to(&file, ""));
        wait_until(|| recorder.written.get() == SLOTS as u64);

        let bytes =
            fs::read(fs::read_dir(&directory).unwrap().next().unwrap().unwrap().path()).unwrap();
        fs::remove_dir_all(directory).unwrap();
        let [flush, gap] =
            [[Kind::Flush as u8, 0, 0, 0, 0, 0], [Kind::Gap as u8, 0, 0, 0, 0, 2 * 21]];
        let place = bytes.windows(6).position(|record| record == gap).unwrap();
        assert_eq!(bytes[..place].windows(6).filter(|record| *record == flush).count(), SLOTS);
    }
}
