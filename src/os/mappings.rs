//! How many mappings the process has, and may have.

use std::fs::{self, File};
use std::io::Read;

/// `vm.max_map_count`, or the kernel's default if that cannot be read.
pub(crate) fn limit() -> usize {
    let text = fs::read_to_string("/proc/sys/vm/max_map_count");
    text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(65530)
}

/// It takes time in proportion to the answer.
pub(crate) fn count() -> Option<usize> {
    // Not on the stack, which may be small.
    let (mut maps, mut buffer) = (File::open("/proc/self/maps").ok()?, vec![0; 4096]);
    let mut lines = 0;
    loop {
        match maps.read(&mut buffer).ok()? {
            0 => return Some(lines),
            len => lines += buffer[..len].iter().filter(|byte| **byte == b'\n').count(),
        }
    }
}
