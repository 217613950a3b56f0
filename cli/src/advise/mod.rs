//! `pincache advise`: replays traces through the real engine under other limits, and says which to set.
//!
//! One pass [surveys](survey) what happened and what it [cost](costs). Each point of the [curves](sizing) is
//! then a [replay] of its own, so memory depends on what is live in a trace and not on its length.

mod chart;
mod costs;
mod holds;
mod outcome;
mod recommendation;
mod replay;
mod report;
mod sizing;
mod stand_ins;
mod survey;
mod trace;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use self::replay::{Bench, Change};
use self::report::Report;
use self::sizing::Sizing;
use self::survey::Survey;
use self::trace::TraceFile;

#[derive(Args)]
pub struct Options {
    /// Trace files, or the name that PINCACHE_TRACE was given, for all that were made from it
    #[arg(value_name = "TRACE", required = true)]
    traces: Vec<PathBuf>,
    /// Also draw the curves into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Also predict a run with this setting, such as max_bytes=64M; may be repeated
    #[arg(long = "set", value_name = "NAME=VALUE")]
    changes: Vec<Change>,
}

pub fn run(options: &Options, json: bool) -> Result<()> {
    if let Some(svg) = &options.svg {
        // As after `--svg trace.*`.
        ensure!(!trace::is_one(svg), "--svg would overwrite the trace {}", svg.display());
    }
    replay::check(&options.changes)?;
    let report = study(&TraceFile::open_all(&options.traces)?, &options.changes)?;
    crate::print(&report, json)?;
    options.svg.iter().try_for_each(|svg| {
        fs::write(svg, chart::Svg(&report).to_string())
            .with_context(|| format!("cannot write {}", svg.display()))
    })
}

fn study(files: &[TraceFile], what_if: &[Change]) -> Result<Report> {
    // Besides the curves: the survey, no limits, the recommendation, and the user's own.
    let passes = sizing::MOST_REPLAYS + 3 + u64::from(!what_if.is_empty());
    // Drawn only if stderr is a terminal.
    let progress = ProgressBar::new(passes * files.iter().map(TraceFile::size).sum::<u64>())
        .with_style(ProgressStyle::with_template("replaying {wide_bar} {percent:>3}% {eta:>4}")?)
        .with_finish(ProgressFinish::AndClear);

    let survey = Survey::of(files, &progress)?;
    let bench = Bench { files, survey: &survey, progress: &progress };
    let sizing = Sizing::find(&bench)?;
    let settings = recommendation::settings(&survey, &sizing);
    let mut scenarios = vec![recommendation::scenario(&sizing)];
    scenarios.extend((!what_if.is_empty()).then(|| what_if.to_vec()));
    let predictions = bench.replay_each(&scenarios)?;
    Ok(Report::new(&survey, &sizing, settings, &predictions, what_if))
}
