//! The report, as JSON and as text.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use indicatif::{HumanBytes, HumanCount};
use serde::Serialize;

use super::outcome::Outcome;
use super::recommendation;
use super::replay::Change;
use super::sizing::{Curve, LIMITS, Sizing};
use super::survey::{Summary, Survey};
use super::trace::REASONS;

const BAR: usize = 20;
/// Of a large job, the text names only so many traces.
const LISTED: usize = 8;

#[derive(Serialize)]
pub struct Report {
    traces: Vec<Summary>,
    requests: u64,
    pub uncached_seconds: f64,
    recorded: Run,
    unlimited: Run,
    cache_helps: bool,
    by_max_bytes: Vec<Point>,
    by_max_regions: Vec<Point>,
    settings: BTreeMap<String, String>,
    recommended: Run,
    what_if: Option<Run>,
    notes: Vec<String>,
    #[serde(skip)]
    changes: Vec<Change>,
}

#[derive(Serialize)]
struct Run {
    hit_rate: f64,
    seconds_saved: f64,
    misses: BTreeMap<&'static str, u64>,
}

#[derive(Serialize)]
pub struct Point {
    pub limit: u64,
    pub hit_rate: f64,
    pub seconds_saved: f64,
    /// It is the lowest that does about as well as no limit.
    pub enough: bool,
}

impl Report {
    /// `predictions` are for the recommended settings and, if there are any, for `changes`.
    pub fn new(
        survey: &Survey,
        sizing: &Sizing,
        settings: BTreeMap<String, String>,
        predictions: &[Outcome],
        changes: &[Change],
    ) -> Self {
        let (requests, unlimited) = (survey.requests(), &sizing.unlimited);
        let run = |outcome: &Outcome| Run {
            hit_rate: outcome.hits as f64 / requests.max(1) as f64,
            seconds_saved: outcome.seconds_saved(),
            misses: REASONS.into_iter().zip(outcome.misses).collect(),
        };
        let points = |curve: &Curve| {
            let point = |(&limit, outcome)| {
                let Run { hit_rate, seconds_saved, .. } = run(outcome);
                Point { limit, hit_rate, seconds_saved, enough: limit == curve.enough }
            };
            curve.points.iter().map(point).collect()
        };
        let [by_max_bytes, by_max_regions] =
            sizing.curves.as_ref().map(|curves| curves.each_ref().map(points)).unwrap_or_default();
        let recorded = Outcome {
            hits: survey.hits,
            misses: survey.misses,
            seconds: unlimited.recorded_seconds,
            ..*unlimited
        };
        Self {
            traces: survey.traces.clone(),
            requests,
            uncached_seconds: unlimited.uncached_seconds,
            recorded: run(&recorded),
            unlimited: run(unlimited),
            cache_helps: sizing.curves.is_some(),
            by_max_bytes,
            by_max_regions,
            settings,
            recommended: run(&predictions[0]),
            what_if: predictions.get(1).map(run),
            notes: recommendation::notes(survey, sizing),
            changes: changes.to_vec(),
        }
    }

    /// Each with the name of its limit.
    pub fn curves(&self) -> impl Iterator<Item = (&'static str, &[Point])> {
        let curves = LIMITS.into_iter().zip([&self.by_max_bytes[..], &self.by_max_regions[..]]);
        curves.filter(|(_, points)| !points.is_empty())
    }

    pub fn verdict(&self) -> String {
        let (hits, saved) = (
            100.0 * self.unlimited.hit_rate,
            100.0 * self.share_of_time(self.unlimited.seconds_saved),
        );
        match () {
            () if self.requests == 0 => {
                "No request was traced, so there is nothing to go by.".into()
            }
            () if self.cache_helps => "Recommended, for each process:".into(),
            () => format!(
                "A cache will not help: with no limit at all, {hits:.1}% hit and {saved:.1}% of the time is saved."
            ),
        }
    }

    pub fn share_of_time(&self, seconds: f64) -> f64 {
        if self.uncached_seconds > 0.0 { seconds / self.uncached_seconds } else { 0.0 }
    }

    fn traces(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Summary { path, program, events, seconds, .. } in self.traces.iter().take(LISTED) {
            writeln!(
                f,
                "trace     {path} ({program}): {} events in {}",
                HumanCount(*events),
                time(*seconds)
            )?;
        }
        if self.traces.len() > LISTED {
            writeln!(f, "          and {} more", self.traces.len() - LISTED)?;
        }
        let (requests, uncached) = (HumanCount(self.requests), time(self.uncached_seconds));
        writeln!(f, "requests  {requests}, which with no cache take the registrar about {uncached}")
    }

    fn chart(&self, f: &mut fmt::Formatter<'_>, name: &str, points: &[Point]) -> fmt::Result {
        writeln!(f, "\n{name:>11}  {:<width$}  time saved", "hit rate", width = BAR + 7)?;
        for point in points {
            let (hits, saved) = (bar(point.hit_rate), bar(self.share_of_time(point.seconds_saved)));
            let (limit, rate, seconds) =
                (label(name, point.limit), 100.0 * point.hit_rate, time(point.seconds_saved));
            let mark = if point.enough { "  enough" } else { "" };
            writeln!(f, "{limit:>11}  {hits} {rate:5.1}%  {saved} {seconds:>8}{mark}")?;
        }
        Ok(())
    }

    fn table(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut runs = vec![
            ("traced", &self.recorded),
            ("no limit", &self.unlimited),
            ("recommended", &self.recommended),
        ];
        runs.extend(self.what_if.as_ref().map(|run| ("--set", run)));
        let mut row = |title: &str, cell: &dyn Fn(&str, &Run) -> String| {
            let cells: String =
                runs.iter().map(|(name, run)| format!("{:>14}", cell(name, run))).collect();
            writeln!(f, "{title:<22}{cells}")
        };
        row("", &|name, _| name.into())?;
        row("hit rate", &|_, run| format!("{:.1}%", 100.0 * run.hit_rate))?;
        row("time saved", &|_, run| time(run.seconds_saved))?;
        let mut reasons =
            REASONS.iter().filter(|reason| runs.iter().any(|(_, run)| run.misses[*reason] > 0));
        reasons.try_for_each(|reason| {
            row(&format!("misses: {reason}"), &|_, run| HumanCount(run.misses[reason]).to_string())
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.traces(f)?;
        self.curves().try_for_each(|(name, points)| self.chart(f, name, points))?;
        if self.requests > 0 {
            writeln!(f)?;
            self.table(f)?;
        }
        if !self.changes.is_empty() {
            let changes: Vec<_> =
                self.changes.iter().map(|it| format!("{}={}", it.name, it.value)).collect();
            writeln!(f, "--set is {}, and no other limit.", changes.join(" "))?;
        }
        writeln!(f, "\n{}", self.verdict())?;
        self.settings
            .iter()
            .try_for_each(|(name, value)| writeln!(f, "    export {name}={value}"))?;
        self.notes.iter().try_for_each(|note| writeln!(f, "- {note}"))
    }
}

pub fn label(limit: &str, value: u64) -> String {
    if limit == "max_bytes" {
        HumanBytes(value).to_string().replace(".00", "")
    } else {
        HumanCount(value).to_string()
    }
}

pub fn time(seconds: f64) -> String {
    let length = Duration::try_from_secs_f64(seconds.abs()).unwrap_or(Duration::MAX);
    format!("{}{length:.1?}", if seconds < 0.0 && !length.is_zero() { "-" } else { "" })
}

fn bar(share: f64) -> String {
    let full = (share.clamp(0.0, 1.0) * BAR as f64).round() as usize;
    "█".repeat(full) + &"·".repeat(BAR - full)
}
