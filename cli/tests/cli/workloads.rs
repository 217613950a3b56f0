//! Programs to trace. Each is this test binary, started again with settings in its environment.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, thread};

use nix::libc;
use nix::sys::resource::{Resource, setrlimit};
use pincache::backend::mlock::Mlock;
use pincache::{
    Access, Allocation, Builder, Cache, DeviceMemory, Mode, Monitor, Notice, Options, Region,
    RegisterError, Registrar, Request,
};
use serde_json::Value;
use tempfile::TempDir;

use crate::program::{Program, pincache};

const READ: Options = Options::new(Access::LOCAL_READ);
pub const SECRET: &[u8] = b"the contents of a buffer";

/// A directory with the traces of one run.
pub struct Traced {
    directory: TempDir,
    pub run: Run,
}

pub struct Run {
    pub status: ExitStatus,
    /// What it has said, as pairs `name=value`.
    pub said: String,
}

impl Traced {
    pub fn new(workload: &str, settings: &[(&str, &str)]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let stem = directory.path().join("Trace");
        let run = run(workload, [settings, &[("PINCACHE_TRACE", stem.to_str().unwrap())]].concat());
        Self { directory, run }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn files(&self) -> Vec<PathBuf> {
        fs::read_dir(self.directory.path()).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    pub fn advise(&self, options: &str) -> Program {
        pincache(&format!("advise {options}")).arg(self.path("Trace"))
    }
}

pub fn run<'a>(workload: &str, settings: impl IntoIterator<Item = (&'a str, &'a str)>) -> Run {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["workloads::child", "--exact", "--ignored", "--nocapture"]).env_clear();
    let output = command.env("PINTEST_WORKLOAD", workload).envs(settings).output().unwrap();
    Run { status: output.status, said: String::from_utf8(output.stderr).unwrap() }
}

impl Run {
    #[track_caller]
    pub fn number(&self, name: &str) -> u64 {
        let value = self
            .said
            .split_whitespace()
            .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        value.unwrap_or_else(|| panic!("no {name} in {}", self.said)).parse().unwrap()
    }

    pub fn hit_rate(&self) -> f64 {
        self.number("hits") as f64 / (self.number("hits") + self.number("misses")) as f64
    }
}

pub fn rate(run: &Value) -> f64 {
    run["hit_rate"].as_f64().unwrap()
}

#[test]
#[ignore = "other tests start it"]
fn child() {
    let workload = env::var("PINTEST_WORKLOAD").expect("a workload is named");
    let requests = env::var("PINTEST_REQUESTS").map_or(50_000, |count| count.parse().unwrap());
    match &*workload {
        "zipf" | "cyclic" | "churn" | "streaming" => on_real_pins(&workload, requests),
        "every-kind" => every_kind(),
        "crash" => crash(),
        "full" => unharmed(|| setrlimit(Resource::RLIMIT_FSIZE, 1000, 1000).unwrap()),
        "closefrom" => unharmed(take_the_descriptor),
        "fork" => fork(),
        "threads" => threads(),
        "only-hits" => only_hits(),
        _ => panic!("no workload {workload}"),
    }
}

/// A traced run has other random numbers than the rest, so a prediction cannot rely on a repetition.
fn on_real_pins(workload: &str, requests: usize) {
    // SAFETY: it takes no pointer. The larger buffers get mappings of their own, and the others share pages.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 40 << 10);
        libc::mallopt(libc::M_TOP_PAD, 0);
    }
    let cache = Cache::builder().build(Mlock::new()).unwrap();
    let new = |index: usize| SECRET.repeat((8 + 24 * (index % 3)) * 1024 / SECRET.len());
    let mut buffers: Vec<_> = (0..120).map(new).collect();
    fastrand::seed(env::var_os("PINCACHE_TRACE").is_some().into());
    let mut sum = 0.0;
    let zipf: Vec<f64> =
        (1..=buffers.len()).map(|rank| (sum += (rank as f64).powf(-1.1), sum).1).collect();
    let mut in_flight = std::collections::VecDeque::new();
    for round in 0..requests {
        let pick = fastrand::f64() * sum;
        let index = match workload {
            "cyclic" => round % buffers.len(),
            _ => zipf.partition_point(|below| *below < pick),
        };
        if workload == "streaming" || workload == "churn" && fastrand::u8(..4) == 0 {
            in_flight.clear();
            buffers[index] = Vec::new();
            // No hole in the heap is that large, so it is always a mapping of its own.
            buffers[index] = if workload == "churn" { new(index) } else { vec![0; 5 << 20] };
        }
        in_flight.push_front(cache.acquire(Region::of(&buffers[index]), READ).unwrap());
        in_flight.truncate(3);
    }
    eprintln!("{}", cache.counters());
}

struct NoPins;

impl Registrar for NoPins {
    type Handle = ();

    fn register(&self, _: &Request<'_>) -> Result<(), RegisterError> {
        Ok(())
    }

    fn deregister(&self, (): ()) -> io::Result<()> {
        Ok(())
    }
}

/// The external monitor inspects nothing, so the buffers need not exist.
fn external() -> Builder {
    Cache::builder().monitor(Monitor::External)
}

fn buffer(index: usize) -> Region {
    Region::new((index + 1) << 20, 64 << 10)
}

/// It has one allocation, with this id.
struct Gpu(AtomicU64);

impl DeviceMemory for Gpu {
    fn allocation_at(&self, addr: usize) -> io::Result<Option<Allocation>> {
        let whole = Region::new(1 << 40, 1 << 20);
        Ok((addr >= whole.addr()).then(|| Allocation::new(whole, self.0.load(SeqCst), 0)))
    }
}

/// A replay gets the same counts only if it follows each kind of record.
fn every_kind() {
    let gpu = Arc::new(Gpu(AtomicU64::new(1)));
    let one = external().merge(false).device_memory(gpu.clone()).build(NoPins).unwrap();
    let other = external().leave_pinned(false).budget(&one.budget()).build(NoPins).unwrap();
    let touch = |region, options| drop(one.acquire(region, options).unwrap());

    let bytes = Region::new(buffer(0).addr() + 1, 9);
    let variants =
        [Options::new(Access::LOCAL_WRITE), Options::new(Access::RELAXED_ORDERING), READ.exact()];
    for options in
        [READ, READ.mode(Mode::Bypass), READ.mode(Mode::Persistent)].into_iter().chain(variants)
    {
        (0..2).for_each(|_| touch(bytes, options));
    }
    one.invalidate(bytes);
    touch(bytes, READ);
    one.evict_one();
    touch(bytes, READ);
    drop(one.acquire(bytes, READ).unwrap().revoke());
    touch(bytes, READ);

    // A flush spares what is held, whichever way it was got.
    let first = one.acquire(buffer(1), READ).unwrap();
    (2..4).for_each(|index| touch(buffer(index), READ));
    let held = [first.clone(), one.find(buffer(2), Access::LOCAL_READ).unwrap()];
    drop(first);
    one.flush();
    drop(held);
    (1..4).for_each(|index| touch(buffer(index), READ));

    // Without merging, the second does not take in the first.
    for (first, count) in [(0, 4), (1, 4), (0, 5)] {
        touch(Region::new(buffer(4).addr() + (first << 16), count << 16), READ);
    }
    for (id, offset) in [(1, 0), (1, 1 << 19), (2, 0)] {
        gpu.0.store(id, SeqCst);
        touch(Region::new((1 << 40) + offset, 1), READ);
    }
    drop([(); 2].map(|()| other.acquire(buffer(1), READ).unwrap()));
    other.close().unwrap();
    eprintln!("{}", one.budget().counters());
    // Many programs never close their cache.
    std::mem::forget(one);
}

fn touch_many(cache: &Cache<NoPins>, count: usize) {
    (0..count).for_each(|round| drop(cache.acquire(buffer(round % 10), READ).unwrap()));
}

fn trace_file() -> PathBuf {
    let stem = PathBuf::from(env::var_os("PINCACHE_TRACE").unwrap());
    fs::read_dir(stem.parent().unwrap()).unwrap().next().unwrap().unwrap().path()
}

fn eventually(condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(60));
        thread::sleep(Duration::from_millis(5));
    }
}

fn crash() {
    let cache = external().build(NoPins).unwrap();
    touch_many(&cache, 1000);
    // A request and a release take at least twelve bytes.
    eventually(|| fs::metadata(trace_file()).unwrap().len() > 12_000);
    touch_many(&cache, 1000);
    // SAFETY: it takes no pointer.
    unsafe { libc::raise(libc::SIGKILL) };
}

/// After `mishap` the trace stops, the handler hears of it once, and the cache goes on.
fn unharmed(mishap: fn()) {
    static NOTICES: AtomicU64 = AtomicU64::new(0);
    let builder = external().on_notice(|notice| {
        NOTICES.fetch_add(matches!(notice, Notice::TraceStopped { .. }).into(), SeqCst);
        eprintln!("{notice}");
    });
    let cache = builder.build(NoPins).unwrap();
    eventually(|| fs::metadata(trace_file()).unwrap().len() > 0);
    mishap();
    touch_many(&cache, 1000);
    eventually(|| (cache.collect(), NOTICES.load(SeqCst)).1 > 0);
    // More than the recorder has room for.
    touch_many(&cache, 200_000);
    cache.collect();
    cache.close().unwrap();
    eprintln!("{} notices={}", cache.counters(), NOTICES.load(SeqCst));
}

/// With the reaper or without it, no miss follows the end of the trace.
fn only_hits() {
    let notices = Arc::new(AtomicU64::new(0));
    let count = notices.clone();
    let cache =
        external().on_notice(move |_| _ = count.fetch_add(1, SeqCst)).build(NoPins).unwrap();
    touch_many(&cache, 10);
    setrlimit(Resource::RLIMIT_FSIZE, 1, 1).unwrap();
    let hit = || drop(cache.acquire(buffer(0), READ).unwrap());
    if env::var_os("PINCACHE_REAPER").is_none() {
        eventually(|| (hit(), notices.load(SeqCst)).1 > 0);
    }
    hit();
    cache.close().unwrap();
    eprintln!("at_close={}", notices.load(SeqCst));
}

/// A thread that outlived the caches would keep a program from ending by `pthread_exit`.
fn threads() {
    let count = || fs::read_dir("/proc/self/task").unwrap().count();
    let before = count();
    for _ in 0..3 {
        let contradictory = external().reaper(false).idle_timeout(Some(Duration::MAX));
        assert!(contradictory.build(NoPins).is_err());
        touch_many(&external().build(NoPins).unwrap(), 10);
        eventually(|| count() == before);
    }
}

fn take_the_descriptor() {
    let trace = trace_file();
    let is_the_trace =
        |fd: &i32| fs::read_link(format!("/proc/self/fd/{fd}")).is_ok_and(|it| it == trace);
    let fd = (3..1024).find(is_the_trace).unwrap();
    // So that the recorder is not between its check and its write.
    eventually(|| fs::metadata(&trace).unwrap().len() > 100);
    let mut own = File::create(trace.with_file_name("own")).unwrap();
    own.write_all(SECRET).unwrap();
    // SAFETY: it takes no pointer.
    assert_eq!(unsafe { libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&own), fd) }, fd);
}

fn fork() {
    let cache = external().build(NoPins).unwrap();
    touch_many(&cache, 100);
    // SAFETY: the other threads hold no lock that the child takes, and it ends by `exit`.
    unsafe {
        if libc::fork() == 0 {
            cache.invalidate(buffer(0));
            (0..3).for_each(|_| touch_many(&external().build(NoPins).unwrap(), 1000));
            libc::exit(0);
        }
        let mut status = 0;
        assert!(libc::wait(&mut status) > 0 && status == 0);
    }
    touch_many(&cache, 100);
}

pub fn sample() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/version-1.trace"))
}
