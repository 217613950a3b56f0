//! Statistics in Prometheus' text format.

use std::fmt;

use crate::stats::Measure;
use crate::{Budget, Cache, Counters, Limits, Registrar, Rung, Stats};

/// A snapshot of some caches and budgets. `Display` writes it in Prometheus' text format, version 0.0.4.
///
/// ```
/// # fn demo<R: pincache::Registrar>(cache: pincache::Cache<R>) {
/// let page = pincache::Metrics::new().cache("send", &cache).budget("nic0", &cache.budget()).to_string();
/// assert!(page.contains("pincache_hits_total{cache=\"send\"}"));
/// # }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Metrics {
    /// In the order in which they first came. The format wants each one's samples together.
    families: Vec<Family>,
}

#[derive(Clone, Debug)]
struct Family {
    name: String,
    help: String,
    lines: Vec<(String, f64)>,
}

/// Whose samples are being added.
struct Owner {
    prefix: &'static str,
    label: String,
}

impl Owner {
    fn new(prefix: &'static str, key: &str, name: &str) -> Self {
        let name = name.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        Self { prefix, label: format!("{key}=\"{name}\"") }
    }
}

impl Metrics {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a cache's [`stats`](Cache::stats) and rung, as `pincache_*` with the label `cache`. A later one of
    /// the same name takes its place.
    pub fn cache<R: Registrar>(mut self, name: &str, cache: &Cache<R>) -> Self {
        self.add_cache(&Owner::new("pincache", "cache", name), cache.stats(), cache.rung());
        self
    }

    /// Adds a budget's [`counters`](Budget::counters) and limits, as `pincache_budget_*` with the label `budget`.
    pub fn budget(mut self, name: &str, budget: &Budget) -> Self {
        let owner = Owner::new("pincache_budget", "budget", name);
        self.add_counters(&owner, budget.counters());
        budget.limits().into_iter().for_each(|limits| self.add_limits(&owner, limits));
        self
    }

    fn add_cache(&mut self, owner: &Owner, stats: Stats, rung: Rung) {
        self.add_counters(owner, stats.counters());
        for (status, usage) in stats.classes() {
            let label = Some(("status", status));
            self.add(
                owner,
                "entries",
                "The registrations of each status.",
                label,
                usage.entries as f64,
            );
            self.add(
                owner,
                "entry_bytes",
                "The size of the registrations of each status.",
                label,
                usage.bytes as f64,
            );
        }
        use Rung::*;
        for other in [HooksAndUserfaultfd, Userfaultfd, Hooks, Unwatched, External] {
            let (label, is_it) = (Some(("rung", other.name())), u8::from(other == rung));
            self.add(
                owner,
                "rung",
                "1 for the way in which replaced pages are noticed.",
                label,
                is_it.into(),
            );
        }
    }

    fn add_counters(&mut self, owner: &Owner, counters: Counters) {
        for ((name, value), (measure, help)) in counters.iter().zip(Counters::DESCRIPTIONS) {
            let value = value as f64;
            if let Some(reason) = name.strip_prefix("misses_") {
                let label = Some(("reason", reason));
                self.add(owner, "misses_by_reason_total", "Why requests missed.", label, value);
            } else if let Some(call) = name.strip_suffix("_nanoseconds") {
                self.add(owner, &format!("{call}_seconds_total"), help, None, value / 1e9);
            } else {
                let suffix = if *measure == Measure::Count { "_total" } else { "" };
                self.add(owner, &format!("{name}{suffix}"), help, None, value);
            }
        }
    }

    fn add_limits(&mut self, owner: &Owner, limits: Limits) {
        let number = |limit| if limit == usize::MAX { f64::INFINITY } else { limit as f64 };
        let timeout = limits.idle_timeout.map_or(f64::INFINITY, |timeout| timeout.as_secs_f64());
        for (name, value) in [
            ("max_bytes", number(limits.max_bytes)),
            ("max_regions", number(limits.max_regions)),
            ("max_idle_regions", number(limits.max_idle_regions)),
            ("hard_max_bytes", number(limits.hard_max_bytes)),
            ("hard_max_regions", number(limits.hard_max_regions)),
            ("max_device_bytes", number(limits.max_device_bytes)),
            ("max_entry_bytes", number(limits.max_entry_bytes)),
            ("idle_timeout_seconds", timeout),
        ] {
            self.add(owner, name, "The setting of that name.", None, value);
        }
    }

    fn add(
        &mut self,
        owner: &Owner,
        name: &str,
        help: &str,
        label: Option<(&str, &str)>,
        value: f64,
    ) {
        let name = format!("{}_{name}", owner.prefix);
        let place =
            self.families.iter().position(|family| family.name == name).unwrap_or_else(|| {
                self.families.push(Family { name, help: help.trim().into(), lines: Vec::new() });
                self.families.len() - 1
            });
        let more = label.map(|(key, value)| format!(",{key}=\"{value}\"")).unwrap_or_default();
        let (lines, labels) = (&mut self.families[place].lines, format!("{}{more}", owner.label));
        // Prometheus refuses a page that has a series twice.
        lines.retain(|(other, _)| *other != labels);
        lines.push((labels, value));
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Family { name, help, lines } in &self.families {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            writeln!(f, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
            for (labels, value) in lines {
                match value.is_infinite() {
                    true => writeln!(f, "{name}{{{labels}}} +Inf")?,
                    false => writeln!(f, "{name}{{{labels}}} {value}")?,
                }
            }
        }
        Ok(())
    }
}
