//! Counts how many ranges lie over each address.

use std::collections::BTreeMap;
use std::ops::Range;

/// A step function: each key gives the count from that address up to the next key. The count
/// before the first key is zero, and no key repeats the count before it.
#[derive(Debug, Default)]
pub(super) struct LockCounts(BTreeMap<usize, usize>);

impl LockCounts {
    pub(super) fn add(&mut self, range: Range<usize>) {
        self.split_at_ends(&range);
        for (_, count) in self.0.range_mut(range.clone()) {
            *count += 1;
        }
        self.join_at_ends(&range);
    }

    /// Takes away a range that was added, and returns the parts of it that nothing covers now.
    pub(super) fn remove(&mut self, range: Range<usize>) -> Vec<Range<usize>> {
        self.split_at_ends(&range);
        let mut uncovered = Vec::new();
        let mut step_end = range.end;
        for (&step_start, count) in self.0.range_mut(range.clone()).rev() {
            *count -= 1;
            if *count == 0 {
                uncovered.push(step_start..step_end);
            }
            step_end = step_start;
        }
        self.join_at_ends(&range);
        uncovered
    }

    fn count_before(&self, addr: usize) -> usize {
        self.0.range(..addr).next_back().map_or(0, |(_, &count)| count)
    }

    fn split_at_ends(&mut self, range: &Range<usize>) {
        for addr in [range.start, range.end] {
            let count = self.count_before(addr);
            self.0.entry(addr).or_insert(count);
        }
    }

    fn join_at_ends(&mut self, range: &Range<usize>) {
        for addr in [range.start, range.end] {
            if self.0.get(&addr) == Some(&self.count_before(addr)) {
                self.0.remove(&addr);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn agrees_with_a_count_for_each_address(ranges in prop::collection::vec((0..48usize, 1..16usize), 1..24)) {
            let ranges: Vec<_> = ranges.into_iter().map(|(start, len)| start..start + len).collect();
            let mut counts = LockCounts::default();
            for range in &ranges {
                counts.add(range.clone());
            }
            for (index, range) in ranges.iter().enumerate() {
                let remaining = &ranges[index + 1..];
                let expected: Vec<_> =
                    range.clone().filter(|addr| !remaining.iter().any(|other| other.contains(addr))).collect();
                let uncovered: Vec<_> = counts.remove(range.clone()).into_iter().rev().flatten().collect();
                prop_assert_eq!(uncovered, expected);
            }
            prop_assert!(counts.0.is_empty());
        }
    }
}
