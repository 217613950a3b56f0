//! Tuned rings, and what the kernel says about their pins.

use std::cell::OnceCell;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use io_uring::{IoUring, opcode, types};
use nix::fcntl::{Flock, FlockArg};
use nix::sys::resource::{Resource, setrlimit};
use pincache::{Region, Stats};

pub use crate::support::seccomp::block_cloning;
use crate::support::{Mapping, page_size, process, required, skip};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

fn try_tuned() -> io::Result<IoUring> {
    IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(4)
}

pub fn tuned() -> IoUring {
    try_tuned().unwrap()
}

/// io_uring charges all of an ordinary user's processes together, so that user's tests run one at a time.
/// The turn ends with the calling thread.
pub fn wait_for_turn() {
    thread_local!(static TURN: OnceCell<Option<Flock<File>>> = const { OnceCell::new() });
    let lock = || {
        let executable = File::open(std::env::current_exe().unwrap()).unwrap();
        Flock::lock(executable, FlockArg::LockExclusive).unwrap()
    };
    TURN.with(|turn| _ = turn.get_or_init(|| (!is_root()).then(lock)));
}

/// `None` means that the test is skipped.
pub fn has_tuned_rings() -> Option<()> {
    wait_for_turn();
    match try_tuned() {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
            skip("this kernel lacks IORING_SETUP_DEFER_TASKRUN");
            None
        }
        ring => required("io_uring", ring).map(drop),
    }
}

/// Subjects this child process to a memlock limit. Some kernels keep no `VmPin` without one.
pub fn limit_memlock(bytes: usize) -> Option<()> {
    wait_for_turn();
    let limited = setrlimit(Resource::RLIMIT_MEMLOCK, bytes as u64, bytes as u64);
    required("a memlock limit of a few MiB", limited)?;
    // SAFETY: no call takes a pointer. The id shares its limit with nobody, and a process must be
    // dumpable to read its own `/proc`.
    unsafe {
        assert!(libc::geteuid() != 0 || libc::setuid(40_000 + std::process::id() % 20_000) == 0);
        libc::prctl(libc::PR_SET_DUMPABLE, 1);
    }
    Some(())
}

pub fn vm_pin() -> usize {
    process::pinned_kib() * KIB
}

/// The bytes in a ring's buffer table.
pub fn in_table(ring: &impl AsRawFd) -> usize {
    let path = format!("/proc/self/fdinfo/{}", ring.as_raw_fd());
    let info = fs::read_to_string(path).unwrap();
    let slots = info.lines().filter_map(|line| line.split_once(": 0x")?.1.split_once('/'));
    // Older kernels list an empty slot with a length but no address.
    let filled = slots.filter(|(addr, _)| {
        u64::from_str_radix(addr, 16).is_ok_and(|it| it >> 32 > 0 && it >> 56 == 0)
    });
    filled.map(|(_, len)| len.parse::<usize>().unwrap()).sum()
}

pub fn counted(stats: Stats) -> usize {
    let Stats { held, idle, dead, uncached, leaked_bytes, .. } = stats;
    (held.bytes + idle.bytes + dead.bytes + uncached.bytes + leaked_bytes) as usize
}

/// Memory that is charged by the small page.
pub fn memory(bytes: usize) -> Mapping {
    let memory = Mapping::new(bytes / page_size());
    // A kernel without huge pages refuses.
    let _ = memory.advise(memory.all(), libc::MADV_NOHUGEPAGE);
    memory
}

/// The first word of `region`, as the kernel sees it through slot `index`.
pub fn word_behind(ring: &mut IoUring, index: u16, region: Region) -> u64 {
    let (sender, mut receiver) = UnixStream::pair().unwrap();
    let send = opcode::WriteFixed::new(types::Fd(sender.as_raw_fd()), region.addr() as _, 8, index);
    assert_eq!(run(ring, &send.build()), 8);
    let mut word = [0; 8];
    receiver.read_exact(&mut word).unwrap();
    u64::from_ne_bytes(word)
}

/// Sleeps in the ring until `descriptor` is readable.
pub fn sleep_on(ring: &mut IoUring, descriptor: &impl AsRawFd) {
    let poll = opcode::PollAdd::new(types::Fd(descriptor.as_raw_fd()), libc::POLLIN as u32);
    assert!(run(ring, &poll.build()) > 0);
}

fn run(ring: &mut IoUring, operation: &io_uring::squeue::Entry) -> i32 {
    // SAFETY: the kernel reads only pinned pages, and is done before this returns.
    unsafe { ring.submission().push(operation) }.unwrap();
    loop {
        if let Err(error) = ring.submit_and_wait(1) {
            assert_eq!(error.kind(), io::ErrorKind::Interrupted);
        }
        if let Some(completion) = ring.completion().next() {
            return completion.result();
        }
    }
}

pub fn is_root() -> bool {
    // SAFETY: it has no preconditions.
    unsafe { libc::geteuid() == 0 }
}

/// Such a kernel goes on charging for a second what the cache has given back.
pub fn unpins_late() -> bool {
    crate::support::process::kernel_version() < (6, 4)
}

/// Puts new pages at the same address.
pub fn remap(region: Region) {
    let (addr, len) = (region.addr() as *mut libc::c_void, region.len());
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
    // SAFETY: the tests pass a whole `Mapping`, which no reference points into.
    unsafe {
        assert_eq!(libc::munmap(addr, len), 0);
        assert_eq!(libc::mmap(addr, len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0), addr);
    }
}

/// Makes no system call, whatever the machine's clock source.
pub fn coarse_seconds() -> f64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes `now`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
    now.tv_sec as f64 + now.tv_nsec as f64 / 1e9
}
