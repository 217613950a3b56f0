//! What the traces say of the run that made them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use indicatif::ProgressBar;
use serde::Serialize;

use super::costs::{Cost, Timings};
use super::trace::{Event, REASONS, TraceFile};

#[derive(Clone, Serialize)]
pub struct Summary {
    pub path: String,
    pub program: String,
    pub events: u64,
    /// The recorder could not keep up with them.
    pub lost_events: u64,
    pub seconds: f64,
    /// It ends after its process, or each of its caches, did.
    pub complete: bool,
}

#[derive(Default)]
pub struct Survey {
    pub traces: Vec<Summary>,
    pub hits: u64,
    pub misses: [u64; REASONS.len()],
    /// How often the registrar had no room.
    pub exhaustions: u64,
    pub has_devices: bool,
    pub shortest_request: Option<usize>,
    /// The lowest value that any cache had for each setting.
    pub settings: BTreeMap<&'static str, u64>,
    /// To register, and to deregister.
    pub costs: [Cost; 2],
}

impl Survey {
    pub fn of(files: &[TraceFile], progress: &ProgressBar) -> Result<Self> {
        let (mut survey, mut timings) = (Self::default(), <[Timings; 2]>::default());
        for file in files {
            let summary = survey.add(file, progress, &mut timings)?;
            survey.traces.push(summary);
        }
        Ok(Self { costs: timings.map(|timings| timings.curve()), ..survey })
    }

    fn add(
        &mut self,
        file: &TraceFile,
        progress: &ProgressBar,
        timings: &mut [Timings; 2],
    ) -> Result<Summary> {
        let (mut events, mut lost_events, mut seconds) = (0, 0u64, 0.0);
        let (mut open, mut has_exited) = (BTreeSet::new(), false);
        let unread = file.read(progress, |cache, event| {
            events += 1;
            match event {
                Event::Open { .. } => _ = open.insert(cache),
                Event::Close => _ = open.remove(&cache),
                Event::Exit => has_exited = true,
                Event::Setting { name, value } => {
                    let lowest = self.settings.entry(name).or_insert(value);
                    *lowest = value.min(*lowest);
                }
                Event::Request { region, miss, .. } => {
                    *miss.map_or(&mut self.hits, |reason| &mut self.misses[reason]) += 1;
                    let len = file.pages(region).len();
                    self.shortest_request =
                        Some(self.shortest_request.map_or(len, |it| it.min(len)));
                }
                Event::Allocation(_) => self.has_devices = true,
                Event::Registered { len, nanoseconds } => timings[0].add(len, nanoseconds),
                Event::Deregistered { len, nanoseconds } => timings[1].add(len, nanoseconds),
                Event::Exhausted => self.exhaustions += 1,
                Event::Clock { microseconds } => seconds = microseconds as f64 / 1e6,
                Event::Gap { lost } => lost_events = lost_events.saturating_add(lost),
                _ => {}
            }
            Ok(())
        })?;
        let complete = unread == 0 && events > 0 && (has_exited || open.is_empty());
        let (path, program) = (file.path.display().to_string(), file.program.clone());
        Ok(Summary { path, program, events, lost_events, seconds, complete })
    }

    pub fn requests(&self) -> u64 {
        self.hits + self.misses.iter().sum::<u64>()
    }

    /// One registration and its deregistration.
    pub fn seconds_for(&self, len: usize) -> f64 {
        self.costs.iter().map(|cost| cost.seconds(len)).sum()
    }
}
