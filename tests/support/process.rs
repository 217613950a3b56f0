//! What this process uses, according to `/proc`, and a `fork` for tests.

use std::collections::BTreeSet;
use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub fn kernel_version() -> (u32, u32) {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap());
    (numbers.next().unwrap(), numbers.next().unwrap())
}

pub fn mapping_count() -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

pub fn mapping_limit() -> usize {
    fs::read_to_string("/proc/sys/vm/max_map_count").unwrap().trim().parse().unwrap()
}

pub fn descriptor_count() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Without the workers that io_uring starts and ends as it likes.
pub fn thread_ids() -> BTreeSet<String> {
    fs::read_dir("/proc/self/task")
        .unwrap()
        .map(|task| task.unwrap().file_name().into_string().unwrap())
        .filter(|id| {
            fs::read_to_string(format!("/proc/self/task/{id}/comm"))
                .is_ok_and(|name| !name.starts_with("iou-"))
        })
        .collect()
}

pub fn resident_kib() -> u64 {
    status_field("self", "RssAnon:").parse().unwrap()
}

pub fn pinned_kib() -> usize {
    status_field("self", "VmPin:").parse().unwrap()
}

/// How often a thread has gone to sleep.
pub fn sleep_count(thread_id: &str) -> u64 {
    status_field(thread_id, "voluntary_ctxt_switches:").parse().unwrap()
}

pub fn other_threads_sleep() -> bool {
    let this_thread = status_field("thread-self", "Pid:");
    thread_ids().iter().all(|id| *id == this_thread || status_field(id, "State:") == "S")
}

pub fn blocks_signal(thread_id: &str, signal: i32) -> bool {
    u64::from_str_radix(&status_field(thread_id, "SigBlk:"), 16).unwrap() >> (signal - 1) & 1 == 1
}

fn status_field(task: &str, name: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{task}/status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    value.split_whitespace().next().unwrap().to_owned()
}

/// Runs `body` in a forked child, and fails if it panics, crashes or hangs.
#[track_caller]
pub fn forked(body: impl FnOnce()) {
    let status = wait_for(fork(body));
    assert_eq!(status, 0, "the forked child ended with wait status {status:#x}");
}

/// Starts a child that runs `body`, and exits with 1 if that panics.
pub fn fork(body: impl FnOnce()) -> libc::pid_t {
    let timeout = super::knob("TIMEOUT", 300) / 2;
    // SAFETY: glibc keeps malloc usable in the child, which never returns into the harness.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0, "fork: {}", std::io::Error::last_os_error());
        if child == 0 {
            libc::alarm(timeout);
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        child
    }
}

/// Returns the child's wait status.
pub fn wait_for(child: libc::pid_t) -> i32 {
    let mut status = 0;
    // SAFETY: the kernel writes only the status.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    status
}
