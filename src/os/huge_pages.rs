//! Tells whether memory is on huge pages, for an error's message.

use std::fs::File;
use std::io::{BufRead, BufReader};

use crate::Region;

const SIZES: [&str; 4] =
    ["AnonHugePages:", "ShmemPmdMapped:", "Shared_Hugetlb:", "Private_Hugetlb:"];

/// Whether a mapping that `region` touches has any. Slow: the kernel walks the page tables up to there.
pub(crate) fn are_near(region: Region) -> bool {
    let Ok(file) = File::open("/proc/self/smaps") else { return false };
    let mut is_touched = false;
    for line in BufReader::new(file).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        let mut words = line.split_whitespace();
        let first = words.next().unwrap_or_default();
        match range(first) {
            Some(mapping) if mapping.addr() >= region.end() => break,
            Some(mapping) => is_touched = mapping.overlaps(region),
            None if is_touched && SIZES.contains(&first) && words.next() != Some("0") => {
                return true;
            }
            None => {}
        }
    }
    false
}

fn range(word: &str) -> Option<Region> {
    let address = |hex| usize::from_str_radix(hex, 16).ok();
    let (start, end) = word.split_once('-')?;
    Some(Region::between(address(start)?, address(end)?))
}
