//! What the registrar takes for a range of any length, judged from the calls that a trace has timed.
//!
//! It goes by medians, since some calls were preempted, and a buffer's first may have faulted its pages in.

use std::collections::BTreeMap;

/// Times are rounded to this many steps for each doubling, so that their number is bounded.
const STEPS: f64 = 16.0;

/// The calls of one direction, by the logarithm of their length.
#[derive(Default)]
pub struct Timings(BTreeMap<u32, Class>);

#[derive(Default)]
struct Class {
    calls: u64,
    bytes: f64,
    by_time: BTreeMap<u16, u64>,
}

impl Timings {
    pub fn add(&mut self, len: usize, nanoseconds: u64) {
        let class = self.0.entry(len.max(1).ilog2()).or_default();
        class.calls += 1;
        class.bytes += len.max(1) as f64;
        *class.by_time.entry(((nanoseconds as f64).log2() * STEPS).round() as u16).or_default() +=
            1;
    }

    pub fn curve(&self) -> Cost {
        let point = |class: &Class| {
            let mut below = 0;
            let median = class.by_time.iter().find(|(_, calls)| {
                below += **calls;
                2 * below >= class.calls
            });
            let step = median.map_or(0.0, |(step, _)| f64::from(*step));
            (class.bytes / class.calls as f64, (step / STEPS).exp2() / 1e9)
        };
        Cost(self.0.values().map(point).collect())
    }
}

/// Lengths, in rising order, with their seconds.
#[derive(Clone, Default)]
pub struct Cost(Vec<(f64, f64)>);

impl Cost {
    pub fn is_known(&self) -> bool {
        !self.0.is_empty()
    }

    /// A straight line between the known lengths. Beyond them, the cost of a byte stays that of the nearest, so a
    /// hit on a small part of a large registration does not pass for a large saving.
    pub fn seconds(&self, len: usize) -> f64 {
        let len = len as f64;
        let (shorter, longer) = self.0.split_at(self.0.partition_point(|(known, _)| *known < len));
        match (shorter.last(), longer.first()) {
            (Some((from, low)), Some((to, high))) => {
                low + (high - low) * (len - from) / (to - from)
            }
            (Some((known, seconds)), None) | (None, Some((known, seconds))) => {
                seconds * len / known
            }
            (None, None) => 0.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outliers_are_ignored_and_other_lengths_are_estimated() {
        let mut timings = Timings::default();
        for (len, nanoseconds) in
            [(4, 1024), (4, 1024), (4, 1 << 30), (16, 4096), (16, 1), (16, 4096)]
        {
            timings.add(len << 10, nanoseconds);
        }
        let nanoseconds = |len: usize| (timings.curve().seconds(len << 10) * 1e9).round();
        assert_eq!([2, 4, 8, 16, 32].map(nanoseconds), [512.0, 1024.0, 2048.0, 4096.0, 8192.0]);
    }
}
