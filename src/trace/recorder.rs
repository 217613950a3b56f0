//! The thread that empties the ring into the file. It runs while a traced cache is open. The ring and the file
//! last as long as the process, so that caches which come and go make one trace.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, PoisonError};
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

/// In the count of open caches: a thread is writing, and has not decided to end.
const RUNNING: u32 = 1;
const ONE_CACHE: u32 = 2;

static RECORDERS: PerProcess<Vec<&'static Recorder>> = PerProcess::new();

pub(super) struct Recorder {
    stem: PathBuf,
    ring: Ring,
    doorbell: CachePadded<Doorbell>,
    /// How many caches there have ever been.
    caches: AtomicU32,
    /// `RUNNING`, and the number of those that are open.
    state: AtomicU32,
    /// Its thread has it all along, and the next waits for that one to end.
    writer: Mutex<Option<Writer>>,
    /// The records that have found the ring full, since the last gap was written.
    lost: CachePadded<AtomicU64>,
    /// How many of the ring's records are in the file.
    written: Counter,
    /// One more than that, as it was when somebody last gave up waiting.
    stalled_at: Counter,
    failure: OnceLock<io::Error>,
}

/// What one thread hands on to the next.
struct Writer {
    file: TraceFile,
    began: Instant,
    encoder: Encoder,
    /// Encoded and not yet written.
    bytes: Vec<u8>,
    /// How many records were lost, and a position in the ring that they all came before.
    gap: Option<(u64, u64)>,
}

impl Recorder {
    /// A name that cannot work is an error. Lack of room is not: it only stops the trace.
    pub(super) fn for_stem(stem: &Path) -> Result<&'static Self, Error> {
        let mut recorders = RECORDERS.lock()?;
        if let Some(existing) = recorders.iter().find(|it| it.stem == stem) {
            return Ok(existing);
        }
        let file = match TraceFile::create(stem) {
            Err(error) if !is_lack_of_room(&error) => {
                let message = format!("cannot create the trace {}: {error}", stem.display());
                return Err(Cause::Setting(message).into());
            }
            file => file,
        };
        let new = Box::leak(Box::new(Self::new(stem, file)?));
        recorders.push(new);
        Ok(new)
    }

    fn new(stem: &Path, file: io::Result<TraceFile>) -> Result<Self, Cause> {
        let no_memory = || io::Error::from(ErrorKind::OutOfMemory);
        let ring = Ring::new(SLOTS);
        let writer = file.and_then(|file| {
            let mut bytes = file::header().into_bytes();
            bytes.try_reserve((BATCH + 2) * LONGEST_RECORD)?;
            let (began, encoder) = (Instant::now(), Encoder::default());
            ring.as_ref()
                .map(|_| Writer { file, began, encoder, bytes, gap: None })
                .ok_or_else(no_memory)
        });
        let (writer, failure) = match writer {
            Ok(writer) => (Some(writer), OnceLock::new()),
            Err(error) => (None, error.into()),
        };
        Ok(Self {
            stem: stem.to_owned(),
            ring: ring
                .or_else(|| Ring::new(1))
                .ok_or_else(|| Cause::System("start the trace", no_memory()))?,
            doorbell: CachePadded::default(),
            caches: AtomicU32::new(0),
            state: AtomicU32::new(0),
            writer: Mutex::new(writer),
            lost: CachePadded::default(),
            written: Counter::default(),
            stalled_at: Counter::default(),
            failure,
        })
    }

    /// Gives the new cache's number.
    pub(super) fn open_cache(&'static self) -> u32 {
        let before =
            self.state.fetch_update(Relaxed, Relaxed, |state| Some((state + ONE_CACHE) | RUNNING));
        if before.is_ok_and(|state| state & RUNNING == 0) && self.failure().is_none() {
            let run = || {
                let mut writer = self.writer.lock().unwrap_or_else(PoisonError::into_inner);
                if let Some(Err(error)) = writer.as_mut().map(|writer| self.run(writer)) {
                    _ = self.failure.set(error);
                    *writer = None;
                }
            };
            _ = BareThread::spawn(c"pincache-trace", run).map_err(|error| self.failure.set(error));
        }
        self.caches.fetch_add(1, Relaxed)
    }

    pub(super) fn close_cache(&self, cache: u32) {
        self.push_and_flush(Record { cache, ..Record::bare(Kind::Close, 0) });
        self.state.fetch_sub(ONE_CACHE, Relaxed);
        self.doorbell.ring_urgently();
    }

    pub(super) fn failure(&self) -> Option<&io::Error> {
        self.failure.get()
    }

    /// Async-signal-safe.
    pub(super) fn push(&self, record: Record) {
        // A hold that outlives the last cache must not fill the ring, which nobody empties then.
        if self.state.load(Relaxed) < ONE_CACHE {
            return;
        }
        match self.ring.push(record.to_words()) {
            Some(position) if (position + 1).is_multiple_of(BATCH as u64) => {
                self.doorbell.ring_urgently()
            }
            Some(_) => {}
            None => _ = self.lost.fetch_add(1, Relaxed),
        }
    }

    /// Waits until `record`, and all before it, is in the file. It gives up on a disk that does not answer.
    fn push_and_flush(&self, record: Record) {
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
                || self.state.load(Relaxed) < ONE_CACHE
                || self.stalled_at.get() == written + 1
        });
    }

    /// Returns once no cache is open.
    fn run(&self, Writer { file, began, encoder, bytes, gap }: &mut Writer) -> io::Result<()> {
        while self.state.compare_exchange(RUNNING, 0, Relaxed, Relaxed).is_err() {
            *gap = gap.or_else(|| {
                let lost = Some(self.lost.swap(0, Relaxed)).filter(|lost| *lost > 0)?;
                Some((lost, self.ring.claimed()))
            });
            let taken =
                self.ring.drain(BATCH, |words| encoder.encode(Record::from_words(words), bytes));
            if let Some((lost, _)) = gap.take_if(|(_, end)| taken >= *end) {
                encoder.encode(Record::bare(Kind::Gap, lost), bytes);
            }
            if !bytes.is_empty() {
                encoder
                    .encode(Record::bare(Kind::Clock, began.elapsed().as_micros() as u64), bytes);
                file.write(bytes)?;
                bytes.clear();
            }
            let is_behind = taken - self.written.get() == BATCH as u64;
            self.written.set(taken);
            if !is_behind {
                let _ = self.doorbell.answer(PERIOD);
            }
        }
        Ok(())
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
    /// About 70 ms.
    const POLLS_AT_EXIT: usize = 1000;

    extern "C" fn flush() {
        let Some(recorders) = RECORDERS.existing() else { return };
        let (_no_cancel, mut list) = (NoCancel::new(), None);
        // Another thread may be building a cache. Or this one was, and is in a signal handler.
        crate::sync::poll(POLLS_AT_EXIT, || list.insert(recorders.try_lock()).is_ok());
        let open = list.iter().flatten().flat_map(|list| list.iter());
        open.for_each(|it| it.push_and_flush(Record::bare(Kind::Exit, 0)));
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
        let recorder = Box::leak(Box::new(Recorder::new(&directory, Ok(file)).unwrap()));
        recorder.push(Record::bare(Kind::Flush, 0));
        assert_eq!(recorder.ring.claimed(), 0, "no cache is open");
        // As if one were, and the thread had stalled.
        recorder.state.store(ONE_CACHE, Relaxed);
        (0..SLOTS + 21).for_each(|_| recorder.push(Record::bare(Kind::Flush, 0)));
        recorder.open_cache();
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
