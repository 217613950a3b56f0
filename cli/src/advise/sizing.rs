//! Finds how hits depend on `max_bytes` and on `max_regions`, with few replays: a coarse curve over all
//! sizes, and then more points where it levels off.

use std::collections::BTreeMap;

use anyhow::Result;

use super::outcome::Outcome;
use super::replay::{Bench, Change};

const COARSE_POINTS: u32 = 7;
const REFINEMENTS: u32 = 3;
pub const MOST_REPLAYS: u64 = 2 * (COARSE_POINTS + REFINEMENTS) as u64;
/// A limit is enough if it costs at most this share of the requests in hits, and of the time in savings.
const TOLERANCE: f64 = 0.01;
/// Below this share of the registrar's time, a cache is not worth what watching memory costs.
const WORTHWHILE: f64 = 0.05;

/// What came of each value of one limit, with no other. The last is as much as was ever needed.
#[derive(Default)]
pub struct Curve {
    pub points: BTreeMap<u64, Outcome>,
    /// The lowest that does about as well as no limit.
    pub enough: u64,
}

pub struct Sizing {
    pub unlimited: Outcome,
    /// For bytes and for regions. `None` if a cache does not help.
    pub curves: Option<[Curve; 2]>,
}

pub const LIMITS: [&str; 2] = ["max_bytes", "max_regions"];

impl Sizing {
    pub fn find(bench: &Bench<'_>) -> Result<Self> {
        let unlimited = bench.replay_each(&[Vec::new()])?[0];
        if unlimited.seconds_saved() <= WORTHWHILE * unlimited.uncached_seconds {
            return Ok(Self { unlimited, curves: None });
        }
        let is_enough = |outcome: &Outcome| {
            outcome.hits as f64
                >= unlimited.hits as f64 - TOLERANCE * bench.survey.requests() as f64
                && outcome.seconds <= unlimited.seconds + TOLERANCE * unlimited.uncached_seconds
        };
        let lowest = [bench.survey.shortest_request.unwrap_or(1) as u64, 1];
        let peaks = [unlimited.peak_bytes, unlimited.peak_regions];
        let mut curves =
            peaks.map(|peak| Curve { points: [(peak, unlimited)].into(), enough: peak });

        let mut wanted = [0, 1].map(|axis| powers_of_two(lowest[axis], peaks[axis]));
        for _ in 0..=REFINEMENTS {
            let points: Vec<_> = (0..2)
                .flat_map(|axis| wanted[axis].iter().map(move |limit| (axis, *limit)))
                .collect();
            let scenario = |(axis, limit): &(usize, u64)| vec![Change::new(LIMITS[*axis], limit)];
            let outcomes = bench.replay_each(&points.iter().map(scenario).collect::<Vec<_>>())?;
            for ((axis, limit), outcome) in points.into_iter().zip(outcomes) {
                curves[axis].points.insert(limit, outcome);
            }
            wanted = curves.each_mut().map(|curve| Vec::from_iter(curve.narrow(is_enough)));
        }
        Ok(Self { unlimited, curves: Some(curves) })
    }
}

impl Curve {
    /// Updates `enough`, and gives the limit to try next, which lies between that and the one below.
    fn narrow(&mut self, is_enough: impl Fn(&Outcome) -> bool) -> Option<u64> {
        // From the top, since a larger cache can do worse.
        self.enough = *self.points.iter().rev().take_while(|(_, it)| is_enough(it)).last()?.0;
        let (below, _) = self.points.range(..self.enough).next_back()?;
        Some(round_up((*below as f64 * self.enough as f64).sqrt() as u64))
            .filter(|it| it > below && *it < self.enough)
    }
}

/// Evenly spaced, from just below `peak` down towards `lowest`.
fn powers_of_two(lowest: u64, peak: u64) -> Vec<u64> {
    let Some(top) = peak.saturating_sub(1).checked_ilog2() else { return Vec::new() };
    let bottom = lowest.max(1).ilog2();
    let step = (top.saturating_sub(bottom) + 1).div_ceil(COARSE_POINTS);
    (bottom..=top).rev().step_by(step as usize).map(|power| 1 << power).collect()
}

/// To a number with four significant bits, which is short to write in binary units.
pub fn round_up(number: u64) -> u64 {
    let unit = 1 << number.max(1).ilog2().saturating_sub(3);
    number.checked_next_multiple_of(unit).unwrap_or(number)
}
