//! Feeds traces to real caches, whose registrar only keeps count.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use anyhow::{Context, Error, Result, ensure};
use indicatif::ProgressBar;
use pincache::{Budget, Builder, Cache, ErrorKind, MissReason, Mode, Monitor, Region, Setting};

use super::holds::{Hold, Holds};
use super::outcome::Outcome;
use super::stand_ins::{Counting, Devices};
use super::survey::Survey;
use super::trace::{Event, REASONS, SETTINGS, Terms, TraceFile};
use crate::settings;

/// Each needs memory for all the live regions of a trace.
const MOST_THREADS: usize = 8;
// Places in `REASONS`.
const SHARED_MAPPING: usize = MissReason::SharedMapping as usize - 1;
const UNWATCHABLE: usize = MissReason::Unwatchable as usize - 1;
const BYPASS: usize = MissReason::Bypass as usize - 1;

/// A setting in which a replay differs from one with no limits.
#[derive(Clone)]
pub struct Change {
    pub name: String,
    pub value: String,
}

impl Change {
    pub fn new(name: &str, value: impl ToString) -> Self {
        Self { name: name.into(), value: value.to_string() }
    }
}

impl FromStr for Change {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, value) = text.split_once('=').context("expected NAME=VALUE")?;
        let name = name.trim().to_ascii_lowercase().replace('-', "_");
        let name = name.strip_prefix("pincache_").unwrap_or(&name);
        // A trace has no time for each request.
        let names: Vec<_> = SETTINGS.into_iter().filter(|name| *name != "idle_timeout").collect();
        ensure!(names.contains(&name), "a replay can change {}", names.join(", "));
        Ok(Self::new(name, value))
    }
}

/// Refuses bad values before any time is spent.
pub fn check(changes: &[Change]) -> Result<()> {
    builder(&[], changes)
        .and_then(|it| Ok(it.build(Counting::default())?))
        .map(drop)
        .context("--set")
}

/// Of the settings that were `recorded` it keeps those that say how ranges are registered.
fn builder(recorded: &[Change], changes: &[Change]) -> Result<Builder> {
    let is_kept = |it: &&Change| {
        it.name != "leave_pinned"
            && Setting::all()
                .iter()
                .any(|setting| setting.name == it.name && !setting.belongs_to_budget)
    };
    let mut builder = settings::defaults().monitor(Monitor::External).reaper(false);
    for Change { name, value } in recorded.iter().filter(is_kept).chain(changes) {
        builder.set(name, value)?;
    }
    Ok(builder)
}

/// What all replays share.
pub struct Bench<'a> {
    pub files: &'a [TraceFile],
    pub survey: &'a Survey,
    pub progress: &'a ProgressBar,
}

impl Bench<'_> {
    /// Replays every trace under each of `scenarios`.
    pub fn replay_each(&self, scenarios: &[Vec<Change>]) -> Result<Vec<Outcome>> {
        let (next, count) = (AtomicUsize::new(0), scenarios.len() * self.files.len());
        let work = || -> Result<Vec<(usize, Outcome)>> {
            let jobs = std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
                .take_while(|job| *job < count);
            let replay = |job: usize| {
                let (scenario, file) =
                    (job / self.files.len(), &self.files[job % self.files.len()]);
                let mut replay = Replay::new(file, self.survey, &scenarios[scenario]);
                file.read(self.progress, |cache, event| replay.step(cache, event))?;
                Ok((job, replay.finish()))
            };
            jobs.map(replay).collect()
        };
        let threads = thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS);
        let done: Result<Vec<_>> = thread::scope(|scope| {
            let workers: Vec<_> = (0..threads.min(count)).map(|_| scope.spawn(work)).collect();
            workers
                .into_iter()
                .map(|worker| worker.join().expect("a replay does not panic"))
                .collect()
        });
        // In a fixed order, since the sums are rounded.
        let done: BTreeMap<_, _> = done?.into_iter().flatten().collect();
        let mut outcomes = vec![Outcome::default(); scenarios.len()];
        done.into_iter().for_each(|(job, outcome)| outcomes[job / self.files.len()].add(outcome));
        Ok(outcomes)
    }
}

/// A cache of the trace. It is built at its first use, when its settings are known.
#[derive(Default)]
struct Member {
    budget: u64,
    settings: Vec<Change>,
    cache: Option<Cache<Arc<Counting>>>,
}

/// One process, under one scenario.
struct Replay<'a> {
    file: &'a TraceFile,
    survey: &'a Survey,
    changes: &'a [Change],
    holds: Holds,
    members: BTreeMap<u64, Member>,
    budgets: BTreeMap<u64, (Budget, Arc<Counting>)>,
    devices: Arc<Devices>,
    outcome: Outcome,
    /// The misses that the caches count as bypass, and that had another reason.
    relabelled: u64,
}

impl<'a> Replay<'a> {
    fn new(file: &'a TraceFile, survey: &'a Survey, changes: &'a [Change]) -> Self {
        let (holds, members, budgets, devices, outcome) = Default::default();
        Self { file, survey, changes, holds, members, budgets, devices, outcome, relabelled: 0 }
    }

    fn step(&mut self, number: u64, event: Event) -> Result<()> {
        match event {
            Event::Request { region, terms, miss, hold } => {
                self.request(number, region, terms, miss, hold)?
            }
            Event::Release { hold } => drop(self.holds.take(hold)),
            Event::Find { region, terms, hold } => {
                let found = self.cache(number)?.find(region, terms.access());
                found.into_iter().for_each(|found| self.holds.put(hold, found));
            }
            Event::Share { hold } => {
                self.holds.share(hold).into_iter().for_each(|it| self.holds.put(hold, it))
            }
            Event::Revoke { hold } => drop(self.holds.share(hold).map(Hold::revoke)),
            Event::Invalidate(region) => {
                let region = if self.survey.has_devices { region } else { self.file.pages(region) };
                self.built(number).inspect(|cache| cache.invalidate(region));
            }
            Event::Flush => _ = self.built(number).map(Cache::flush),
            Event::EvictOne => _ = self.built(number).map(Cache::evict_one),
            Event::Allocation(allocation) => self.devices.add(allocation),
            // Their releases may be among what was lost.
            Event::Gap { .. } => self.holds = Holds::default(),
            Event::Open { budget } => {
                _ = self.members.insert(number, Member { budget, ..Member::default() })
            }
            Event::Setting { name, value } => {
                let value = if value == u64::MAX { "unlimited".into() } else { value.to_string() };
                self.members.entry(number).or_default().settings.push(Change::new(name, value));
            }
            Event::Close => self.close(number),
            _ => {}
        }
        Ok(())
    }

    fn request(
        &mut self,
        number: u64,
        region: Region,
        terms: Terms,
        miss: Option<usize>,
        hold: Option<u64>,
    ) -> Result<()> {
        let Some(name) = hold else {
            // Why it failed is not known, so it is taken to fail again.
            self.outcome.misses[miss.unwrap_or(BYPASS)] += 1;
            return Ok(());
        };
        let pages = self.file.pages(region);
        let seconds = self.survey.seconds_for(if terms.is_exact() { region } else { pages }.len());
        self.outcome.uncached_seconds += seconds;
        self.outcome.recorded_seconds += if miss.is_some() { seconds } else { 0.0 };

        let mut options = terms.options();
        // No limit would change what the monitor said.
        if let Some(reason @ (SHARED_MAPPING | UNWATCHABLE)) = miss {
            options = options.mode(Mode::Bypass);
            self.outcome.misses[reason] += 1;
            self.relabelled += 1;
        }
        let rounded = if terms.is_exact() || self.survey.has_devices { region } else { pages };
        let cache = self.cache(number)?;
        let result = cache.acquire(rounded, options).or_else(|error| match error.kind() {
            // Only for being rounded.
            ErrorKind::TooLarge => cache.acquire(region, options),
            _ => Err(error),
        });
        match result {
            Ok(hold) => self.holds.put(name, hold),
            Err(_) => self.outcome.seconds += seconds,
        }
        Ok(())
    }

    fn built(&self, number: u64) -> Option<&Cache<Arc<Counting>>> {
        self.members.get(&number)?.cache.as_ref()
    }

    fn cache(&mut self, number: u64) -> Result<&Cache<Arc<Counting>>> {
        let Member { budget, settings, cache } = self.members.entry(number).or_default();
        if cache.is_none() {
            let mut builder = builder(settings, self.changes)?;
            if self.survey.has_devices {
                builder = builder.device_memory(self.devices.clone());
            }
            if !self.budgets.contains_key(budget) {
                let registrar = Counting::new(self.survey.costs.clone());
                self.budgets
                    .insert(*budget, (builder.clone().build_budget()?, Arc::new(registrar)));
            }
            let (budget, registrar) = &self.budgets[budget];
            *cache =
                Some(builder.without_budget_settings().budget(budget).build(registrar.clone())?);
        }
        cache.as_ref().context("the cache was not built")
    }

    fn close(&mut self, number: u64) {
        let Some(Member { budget, .. }) = self.members.remove(&number) else { return };
        if self.members.values().all(|other| other.budget != budget)
            && let Some((budget, registrar)) = self.budgets.remove(&budget)
        {
            let counters = budget.counters();
            let count = |reason: &str| {
                let is_it = |(name, _): &(&str, u64)| name.strip_prefix("misses_") == Some(reason);
                counters.iter().find(is_it).map_or(0, |(_, count)| count)
            };
            self.outcome.add(Outcome {
                hits: counters.hits,
                misses: REASONS.map(count),
                peak_bytes: counters.peak_bytes,
                ..registrar.outcome()
            });
        }
    }

    fn finish(mut self) -> Outcome {
        self.holds = Holds::default();
        while let Some(&number) = self.members.keys().next() {
            self.close(number);
        }
        self.outcome.misses[BYPASS] = self.outcome.misses[BYPASS].saturating_sub(self.relabelled);
        self.outcome
    }
}
