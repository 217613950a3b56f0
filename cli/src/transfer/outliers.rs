//! Sets aside the odd slice that was charged for something else.
//!
//! A virtual CPU that the host stops, or a burst of interrupts, counts as CPU time of whichever thread
//! was running. One such slice can cost as much as ten others.

use std::slice;

use super::measurement::cpu_per_byte;
use super::worker::Tally;

/// An outlier costs more than this many times the median for each byte.
const FACTOR: f64 = 2.0;
/// At most one in this many slices is set aside. What happens more often is part of the way's cost.
const RARITY: usize = 20;

/// Removes the outliers from `slices`, keeping the order of the rest, and returns them.
pub fn remove(slices: &mut Vec<Tally>) -> Vec<Tally> {
    let cost = |tally: &Tally| cpu_per_byte(slice::from_ref(tally));
    let mut costs: Vec<_> = slices.iter().map(cost).collect();
    costs.sort_by(|one, other| other.total_cmp(one));
    let Some(median) = costs.get(costs.len() / 2) else { return Vec::new() };
    let limit = (FACTOR * median).max(costs[costs.len() / RARITY]);
    slices.extract_if(.., |tally| cost(tally) > limit).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The costs that are removed from `dear` and `ordinary` slices that cost 100.
    fn removed(dear: &[i64], ordinary: usize) -> Vec<i64> {
        let slice = |cpu_nanoseconds| Tally { bytes: 1, cpu_nanoseconds, ..Tally::default() };
        let mut slices = vec![slice(100); ordinary];
        slices.extend(dear.iter().copied().map(slice));
        remove(&mut slices).iter().map(|tally| tally.cpu_nanoseconds).collect()
    }

    #[test]
    fn only_what_is_both_dear_and_rare_is_removed() {
        assert_eq!(removed(&[900, 190], 98), [900]);
        assert_eq!(removed(&[700, 900, 800], 37), [900, 800]);
        assert!(removed(&[900; 10], 90).is_empty());
        assert!(removed(&[900], 18).is_empty());
        assert!(removed(&[], 0).is_empty());
    }
}
