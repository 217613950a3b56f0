//! The cache's CPU time against that of each other way, and what the noise lets one conclude.

use std::cmp::Ordering;
use std::fmt;

use serde::Serialize;

use super::measurement::{Record, cpu_per_byte};
use super::way::Way;
use super::worker::Tally;

/// The noise is judged by how the ratio varies among this many stretches of the run. Single slices
/// would understate it, since neighbours share their disturbances.
const STRETCHES: usize = 10;
/// Student's t for 95% confidence and nine degrees of freedom.
const T_95: f64 = 2.262;
/// A smaller difference decides nothing, however steady: the layout of memory can make as much.
const NEGLIGIBLE: f64 = 0.02;

#[derive(Serialize)]
pub struct Comparisons {
    uncached: Comparison,
    plain: Option<Comparison>,
    bounce: Comparison,
}

#[derive(Clone, Copy, Serialize)]
struct Comparison {
    /// The cache's CPU time for each byte, over the other way's.
    ratio: f64,
    /// Half the width of the ratio's 95% confidence interval, if there were slices enough.
    margin: Option<f64>,
}

impl Comparison {
    fn new(cached: &[Tally], other: &[Tally]) -> Self {
        let stretch = |slices: &[Tally], index: usize| {
            let [start, end] = [index, index + 1].map(|edge| edge * slices.len() / STRETCHES);
            cpu_per_byte(&slices[start..end])
        };
        let margin = (cached.len().min(other.len()) >= STRETCHES).then(|| {
            let ratios: [f64; STRETCHES] =
                std::array::from_fn(|index| stretch(cached, index) / stretch(other, index));
            let count = STRETCHES as f64;
            let mean = ratios.iter().sum::<f64>() / count;
            let squares: f64 = ratios.iter().map(|ratio| (ratio - mean).powi(2)).sum();
            T_95 * (squares / (count - 1.0) / count).sqrt()
        });
        let ratio = cpu_per_byte(cached) / cpu_per_byte(other);
        Self { ratio, margin: margin.filter(|margin| margin.is_finite()) }
    }

    /// `Less` if the cache is clearly cheaper, and `None` if the noise is unknown.
    fn verdict(self) -> Option<Ordering> {
        let is_clear = (self.ratio - 1.0).abs() > self.margin?.max(NEGLIGIBLE);
        Some(if is_clear { self.ratio.total_cmp(&1.0) } else { Ordering::Equal })
    }
}

impl Comparisons {
    pub fn new(
        cached: &Record,
        uncached: &Record,
        plain: Option<&Record>,
        bounce: &Record,
    ) -> Self {
        let against = |other: &Record| Comparison::new(&cached.slices, &other.slices);
        Self { uncached: against(uncached), plain: plain.map(against), bounce: against(bounce) }
    }

    fn iter(&self) -> impl Iterator<Item = (Way, Comparison)> {
        let plain = self.plain.map(|plain| (Way::Plain, plain));
        [Some((Way::Uncached, self.uncached)), plain, Some((Way::Bounce, self.bounce))]
            .into_iter()
            .flatten()
    }

    fn headline(&self) -> String {
        let with = |verdict| {
            let ways = self.iter().filter(|(_, it)| it.verdict() == verdict);
            ways.map(|(way, _)| way.label()).collect::<Vec<_>>().join(", ")
        };
        let [unknown, cheaper, equal] =
            [None, Some(Ordering::Greater), Some(Ordering::Equal)].map(with);
        if !unknown.is_empty() {
            "The run was too short to tell a gain from noise: give it a longer --duration.".into()
        } else if !cheaper.is_empty() {
            format!("Caching does not pay here. Cheaper in CPU time: {cheaper}.")
        } else if !equal.is_empty() {
            format!("Caching has no clear gain here. About as cheap in CPU time: {equal}.")
        } else {
            "Caching takes the least CPU time here.".into()
        }
    }
}

impl fmt::Display for Comparisons {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.headline())?;
        writeln!(
            f,
            "\nThe cache's CPU time as a multiple of the others', with this run's noise (95%):"
        )?;
        for (way, comparison) in self.iter() {
            let margin = match comparison.margin {
                // Rounded up, so that the noise never shows as less than it is.
                Some(margin) => format!("{:.2}", (margin * 100.0).ceil() / 100.0),
                None => "unknown".into(),
            };
            writeln!(f, "  {:22}{:.2} +/- {margin}", way.label(), comparison.ratio)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `count` slices of 100 bytes, whose CPU times repeat `pattern`.
    fn slices(pattern: &[i64], count: usize) -> Vec<Tally> {
        let slice = |&cpu_nanoseconds| Tally { bytes: 100, cpu_nanoseconds, ..Tally::default() };
        pattern.iter().cycle().take(count).map(slice).collect()
    }

    fn headline(cached: &[i64], plain: &[i64], count: usize) -> String {
        let against = |other| Comparison::new(&slices(cached, count), &slices(other, count));
        let dear = against(&[1000]);
        Comparisons { uncached: dear, plain: Some(against(plain)), bounce: dear }.headline()
    }

    #[test]
    fn the_margin_is_that_of_the_stretches() {
        // Ten ratios of 0.5 +/- 0.1 have a standard error of 0.1 / 3.
        let noisy = Comparison::new(&slices(&[40, 60], 10), &slices(&[100], 25));
        assert_eq!(noisy.ratio, 0.5);
        assert!((noisy.margin.unwrap() - 0.0754).abs() < 1e-4);
    }

    #[test]
    fn load_that_hits_both_ways_alike_is_no_noise() {
        let alike = Comparison::new(&slices(&[50, 200], 10), &slices(&[100, 400], 10));
        assert_eq!((alike.ratio, alike.margin), (0.5, Some(0.0)));
    }

    #[test]
    fn the_headline_claims_only_what_is_clear() {
        let no_gain = "Caching has no clear gain here. About as cheap in CPU time: plain I/O.";
        assert_eq!(headline(&[90], &[100], 10), "Caching takes the least CPU time here.");
        assert_eq!(headline(&[50, 130], &[100], 10), no_gain);
        assert_eq!(headline(&[99], &[100], 10), no_gain);
        assert_eq!(
            headline(&[110], &[100], 10),
            "Caching does not pay here. Cheaper in CPU time: plain I/O."
        );
        assert!(headline(&[90], &[100], 9).contains("too short"));
    }
}
