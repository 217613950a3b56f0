//! How many mappings the process has, and may have.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;

/// Gives descriptors 0 to 2 back at once, since a program that closed them expects to get them next.
fn open(path: &str) -> io::Result<File> {
    let file = File::open(path)?;
    // A clone is never one of them.
    if file.as_raw_fd() <= libc::STDERR_FILENO { file.try_clone() } else { Ok(file) }
}

/// `vm.max_map_count`, or the kernel's default if that cannot be read.
pub(crate) fn limit() -> usize {
    let text = open("/proc/sys/vm/max_map_count").and_then(io::read_to_string);
    text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(65530)
}

/// It takes time in proportion to the answer.
pub(crate) fn count() -> Option<usize> {
    // Not on the stack, which may be small.
    let (mut maps, mut buffer) = (open("/proc/self/maps").ok()?, vec![0; 4096]);
    let mut lines = 0;
    loop {
        match maps.read(&mut buffer).ok()? {
            0 => return Some(lines),
            len => lines += buffer[..len].iter().filter(|byte| **byte == b'\n').count(),
        }
    }
}
