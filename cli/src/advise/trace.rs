//! Reads trace files. `docs/traces.md` has the format.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use pincache::{Access, MissReason, Mode, Options, Region};

const MAGIC: &str = "pincache-trace ";
const VERSION: u32 = 1;
const LONGEST_HEADER: u64 = 4096;
const LONGEST_RECORD: usize = 1 + 5 * 10;
const CHUNK: usize = 64 << 10;
/// A gap can take the openings of a few caches. A record of one far beyond them is garbage.
const UNANNOUNCED_CACHES: u64 = 16;

/// By their numbers in the format.
pub const SETTINGS: [&str; 14] = [
    "max_bytes",
    "max_regions",
    "max_idle_regions",
    "hard_max_bytes",
    "hard_max_regions",
    "max_device_bytes",
    "max_entry_bytes",
    "idle_timeout",
    "leave_pinned",
    "merge",
    "max_whole_allocation",
    "max_registration",
    "alignment",
    "allow_overlaps",
];

/// The reasons for a miss, in the order of the format.
pub const REASONS: [&str; 8] = [
    MissReason::FirstUse.name(),
    MissReason::Evicted.name(),
    MissReason::Replaced.name(),
    MissReason::MoreRights.name(),
    MissReason::SharedMapping.name(),
    MissReason::Unwatchable.name(),
    MissReason::TooLarge.name(),
    MissReason::Bypass.name(),
];

/// A record. `hold` tells a registration from all others that are held at the time.
pub enum Event {
    Open {
        budget: u64,
    },
    Setting {
        name: &'static str,
        value: u64,
    },
    Close,
    /// `miss` is a place in [`REASONS`]. A request that failed has no `hold`.
    Request {
        region: Region,
        terms: Terms,
        miss: Option<usize>,
        hold: Option<u64>,
    },
    Find {
        region: Region,
        terms: Terms,
        hold: u64,
    },
    Share {
        hold: u64,
    },
    Release {
        hold: u64,
    },
    Revoke {
        hold: u64,
    },
    Invalidate(Region),
    Allocation(pincache::Allocation),
    Registered {
        len: usize,
        nanoseconds: u64,
    },
    Exhausted,
    Deregistered {
        len: usize,
        nanoseconds: u64,
    },
    Flush,
    EvictOne,
    Clock {
        microseconds: u64,
    },
    Gap {
        lost: u64,
    },
    Exit,
    /// One that says nothing to a replay, or that a later version has added.
    Other,
}

#[derive(Clone, Copy)]
pub struct Terms(u64);

impl Terms {
    fn has(self, bit: u32) -> bool {
        self.0 >> bit & 1 != 0
    }

    pub fn access(self) -> Access {
        let rights = Access::from_bits(self.0 as u32 & 0xF).unwrap_or_default();
        if self.has(8) { rights | Access::RELAXED_ORDERING } else { rights }
    }

    pub fn is_exact(self) -> bool {
        self.has(9)
    }

    pub fn options(self) -> Options {
        let mode = match () {
            () if self.has(10) => Mode::Bypass,
            () if self.has(11) => Mode::Persistent,
            () => Mode::Cached,
        };
        // SAFETY: a replay's registrar gives nobody access to any memory.
        let options = unsafe { Options::new(self.access()).mode(mode).allow_remote() };
        if self.is_exact() { options.exact() } else { options }
    }
}

pub struct TraceFile {
    pub path: PathBuf,
    pub program: String,
    pub page_size: usize,
    /// Of the records. A trace that is still being written is read up to here each time.
    start: u64,
    end: u64,
}

impl TraceFile {
    /// Each file is taken once, however often it is named.
    pub fn open_all(names: &[PathBuf]) -> Result<Vec<Self>> {
        let mut seen = BTreeSet::new();
        let is_new = |path: &PathBuf| {
            fs::metadata(path).map_or(true, |file| seen.insert((file.dev(), file.ino())))
        };
        let open = |path: PathBuf| {
            Self::open(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        names.iter().flat_map(|name| files_named(name)).filter(is_new).map(open).collect()
    }

    fn open(path: &Path) -> Result<Self> {
        ensure!(
            path.try_exists()?,
            "No such file. A program that built no cache leaves none, and `pincache run --print-stats` tells why"
        );
        let metadata = fs::metadata(path)?;
        ensure!(metadata.is_file(), "it is not a regular file, and a trace is read many times");
        let mut head = Vec::new();
        File::open(path)?.take(LONGEST_HEADER).read_to_end(&mut head)?;
        let known = head.len().min(MAGIC.len());
        ensure!(head[..known] == MAGIC.as_bytes()[..known], "it is not a pincache trace");

        // One that was cut off in its header has no records.
        let end = metadata.len();
        let mut file =
            Self { path: path.into(), program: "unknown".into(), page_size: 4096, start: end, end };
        let mut lines =
            head.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n"));
        let mut read = 0;
        for (number, line) in lines.by_ref().enumerate() {
            read += line.len() as u64;
            let line = String::from_utf8_lossy(&line[..line.len() - 1]);
            match line.split_once(if number == 0 { ' ' } else { '=' }) {
                Some((_, version)) if number == 0 => check_version(version)?,
                Some(("program", name)) => file.program = name.escape_debug().to_string(),
                Some(("page_size", size)) => {
                    let size = size.parse().ok().filter(|size: &usize| size.is_power_of_two());
                    file.page_size = size.context("its page size is damaged")?;
                }
                None if line.is_empty() => return Ok(Self { start: read, ..file }),
                _ => {}
            }
        }
        ensure!(end < LONGEST_HEADER, "its header is damaged");
        Ok(file)
    }

    /// Of its records.
    pub fn size(&self) -> u64 {
        self.end.saturating_sub(self.start)
    }

    /// Gives `visit` each event with the number of its cache, as far as they can be read. Tells how many bytes
    /// are left over.
    pub fn read(
        &self,
        progress: &ProgressBar,
        mut visit: impl FnMut(u64, Event) -> Result<()>,
    ) -> Result<u64> {
        let mut read = || -> Result<u64> {
            let mut file = File::open(&self.path)?;
            file.seek(SeekFrom::Start(self.start))?;
            let (mut file, mut left) = (file.take(self.size()), self.size());
            let (mut decoder, mut bytes) =
                (Decoder { last: [[0; 2]; 256], last_cache: 0 }, Vec::new());
            loop {
                let added = file.by_ref().take(CHUNK as u64).read_to_end(&mut bytes)?;
                let mut rest = &bytes[..];
                while let Some((cache, event)) = decoder.next(&mut rest) {
                    visit(cache, event)?;
                }
                let used = bytes.len() - rest.len();
                left -= used as u64;
                progress.inc(used as u64);
                if added == 0 || rest.len() >= LONGEST_RECORD {
                    return Ok(left);
                }
                bytes.drain(..used);
            }
        };
        read().with_context(|| format!("cannot replay {}", self.path.display()))
    }

    /// What the cache rounded `region` to, on the machine of the trace.
    pub fn pages(&self, region: Region) -> Region {
        let start = region.addr() & !(self.page_size - 1);
        let end = region.end().checked_next_multiple_of(self.page_size).unwrap_or(usize::MAX);
        if region.is_empty() { region } else { Region::new(start, end - start) }
    }
}

fn check_version(version: &str) -> Result<()> {
    match version.parse::<u32>() {
        Ok(VERSION) => Ok(()),
        Ok(newer) if newer > VERSION => {
            bail!(
                "its format has version {newer}, and this pincache reads up to {VERSION}: use a newer one"
            )
        }
        _ => bail!("it is not a pincache trace"),
    }
}

pub fn is_one(path: &Path) -> bool {
    let mut head = [0; MAGIC.len()];
    let read = |mut file: File| -> io::Result<()> { file.read_exact(&mut head) };
    path.is_file() && File::open(path).and_then(read).is_ok() && head == MAGIC.as_bytes()
}

/// `name` itself, unless there is none and there are files `name.HOST.PID`.
fn files_named(name: &Path) -> Vec<PathBuf> {
    let prefix = format!("{}.", name.file_name().unwrap_or_default().to_string_lossy());
    let directory = name.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let is_made_from_it = |file: &str| {
        let pid = file.strip_prefix(&prefix).and_then(|rest| rest.rsplit_once('.'));
        pid.is_some_and(|(_, pid)| pid.parse::<u32>().is_ok())
    };
    let entries = (!name.is_file()).then(|| fs::read_dir(directory).ok()).flatten();
    let names = entries.into_iter().flatten().flatten().map(|entry| entry.file_name());
    let mut files: Vec<_> = names
        .filter(|it| is_made_from_it(&it.to_string_lossy()))
        .map(|it| name.with_file_name(it))
        .collect();
    files.sort();
    if files.is_empty() { vec![name.into()] } else { files }
}

struct Decoder {
    /// For each kind, the last address and the last extra.
    last: [[u64; 2]; 256],
    /// The highest that has opened.
    last_cache: u64,
}

impl Decoder {
    /// Takes one record off `bytes`. `None`, with nothing taken, if no whole and valid one is there.
    #[inline]
    fn next(&mut self, bytes: &mut &[u8]) -> Option<(u64, Event)> {
        // A file system can leave zeros where a machine has crashed.
        let (&kind, mut rest) = bytes.split_first().filter(|(kind, _)| **kind != 0)?;
        let mut numbers = [0; 5];
        for number in &mut numbers {
            *number = take_number(&mut rest)?;
        }
        let [cache, terms, addr_step, len, extra_step] = numbers;
        if kind == 1 {
            self.last_cache = self.last_cache.max(cache);
        } else if cache.saturating_sub(self.last_cache) > UNANNOUNCED_CACHES {
            return None;
        }
        *bytes = rest;
        let last = &mut self.last[usize::from(kind)];
        for (last, step) in last.iter_mut().zip([addr_step, extra_step]) {
            *last = last.wrapping_add(step >> 1 ^ (step & 1).wrapping_neg());
        }
        Some((cache, event(kind, terms, Region::new(last[0] as usize, len as usize), last[1])))
    }
}

#[inline]
fn take_number(bytes: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let byte = *bytes.split_off_first()?;
        number |= u64::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}

#[inline]
fn event(kind: u8, terms: u64, region: Region, extra: u64) -> Event {
    let len = region.len();
    match (kind, terms) {
        (1, _) => Event::Open { budget: extra },
        (2, number) => SETTINGS
            .get(number as usize)
            .map_or(Event::Other, |name| Event::Setting { name, value: len as u64 }),
        (3, _) => Event::Close,
        (4, _) => {
            // A reason that is not known here counts as the last.
            let miss = (terms as usize >> 4 & 0xF).min(REASONS.len()).checked_sub(1);
            Event::Request {
                region,
                terms: Terms(terms),
                miss,
                hold: (extra != 0).then_some(extra),
            }
        }
        (5, _) => Event::Find { region, terms: Terms(terms), hold: extra },
        (6, _) => Event::Share { hold: extra },
        (7, _) => Event::Release { hold: extra },
        (8, _) => Event::Revoke { hold: extra },
        (9, _) => Event::Invalidate(region),
        (10, device) => Event::Allocation(pincache::Allocation::new(region, extra, device as u32)),
        (11, 0) => Event::Registered { len, nanoseconds: extra },
        (11, 2) => Event::Exhausted,
        (12, 0) => Event::Deregistered { len, nanoseconds: extra },
        (13, _) => Event::Flush,
        (14, _) => Event::EvictOne,
        (15, _) => Event::Clock { microseconds: extra },
        (16, _) => Event::Gap { lost: extra },
        (17, _) => Event::Exit,
        _ => Event::Other,
    }
}
