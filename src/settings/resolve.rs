//! Combines code, environment and defaults, and refuses settings that contradict each other.

use super::table::{Builder, Settings};
use crate::budget::{Amount, Limits};
use crate::error::Cause;
use crate::store::Arbiter;
use crate::{Budget, Constraints, Error, monitor, os};

impl Builder {
    /// The settings in force, and the budget to join.
    pub(crate) fn resolve(&self) -> Result<(Settings, Budget), Error> {
        let mut settings = self.settings;
        settings.fill_from_environment().map_err(Cause::Setting)?;
        let joins_process = settings.joins_process_budget(&self.settings)?;
        settings.let_code_win(&self.settings);
        let new = || Ok(Budget::new(settings.limits()?, monitor::process_check()?));
        let budget = match &self.budget {
            Some(budget) => join(budget, &self.settings)?,
            None if joins_process => Budget::of_process(new)?,
            None => new()?,
        };
        if budget.shared.limits.idle_timeout.is_some() && !settings.reaper() {
            let message = "idle_timeout contradicts reaper=off: only the reaper keeps time";
            return Err(Cause::Setting(message.into()).into());
        }
        Ok((settings, budget))
    }
}

fn join(budget: &Budget, in_code: &Settings) -> Result<Budget, Cause> {
    if budget.shared.is_forked() {
        return Err(Cause::Forked);
    }
    match in_code.given().find(|setting| setting.belongs_to_budget) {
        Some(setting) => Err(Cause::Setting(format!(
            "{} contradicts a shared budget: set it on the cache that the budget came from",
            setting.name
        ))),
        None => Ok(budget.clone()),
    }
}

impl Settings {
    /// Makes each value from the environment give way to one of `code`'s that it contradicts.
    fn let_code_win(&mut self, code: &Self) {
        let reconcile =
            |soft: &mut Option<usize>, hard: &mut Option<usize>, in_code: (bool, bool)| {
                if soft.zip(*hard).is_some_and(|(soft, hard)| contradicts(soft, hard)) {
                    match in_code {
                        (true, false) => *hard = *soft,
                        (false, true) => *soft = *hard,
                        _ => {}
                    }
                }
            };
        reconcile(
            &mut self.max_bytes,
            &mut self.hard_max_bytes,
            (code.max_bytes.is_some(), code.hard_max_bytes.is_some()),
        );
        reconcile(
            &mut self.max_regions,
            &mut self.hard_max_regions,
            (code.max_regions.is_some(), code.hard_max_regions.is_some()),
        );
        match (code.reaper, code.idle_timeout) {
            (Some(false), None) => self.idle_timeout = None,
            (None, Some(Some(timeout))) if !timeout.is_zero() => self.reaper = None,
            (None, _) if code.flush_before_fork == Some(true) => self.reaper = None,
            _ => {}
        }
    }

    /// The variable gives way to what `code` says about a budget.
    fn joins_process_budget(&self, code: &Self) -> Result<bool, Cause> {
        let own = code.given().find(|setting| setting.belongs_to_budget);
        match (code.process_budget, own) {
            (Some(true), Some(own)) => Err(Cause::Setting(format!(
                "{} contradicts process_budget=on: set it in the environment",
                own.name
            ))),
            (_, own) => {
                let lacks_timer = code.reaper == Some(false) && self.idle_timeout().is_some();
                Ok(self.process_budget() && own.is_none() && !lacks_timer)
            }
        }
    }

    /// The stricter of each setting and what the registrar has `stated`.
    pub(crate) fn constraints(&self, stated: Constraints) -> Result<Constraints, Cause> {
        let alignments = [stated.alignment, self.alignment()];
        if let Some(bad) = alignments.iter().find(|bytes| !bytes.is_power_of_two()) {
            return Err(Cause::Setting(format!("alignment={bad} is not a power of two")));
        }
        let max_registration = stated.max_registration.min(self.max_registration());
        if max_registration == 0 {
            let message =
                "max_registration=0 would refuse every request; for no limit say \"unlimited\"";
            return Err(Cause::Setting(message.into()));
        }
        let binds = self.single_thread() && stated.thread.is_none();
        Ok(if binds { stated.single_thread() } else { stated }
            .max_registration(max_registration)
            .alignment(stated.alignment.max(self.alignment()))
            .prefault(stated.prefaults && self.prefault())
            .allow_overlaps(stated.allows_overlaps && self.allow_overlaps()))
    }

    fn limits(&self) -> Result<Limits, Cause> {
        let hard = Amount {
            bytes: self.hard_max_bytes(),
            regions: self.hard_max_regions(),
            ..Amount::UNLIMITED
        };
        check_pair("max_bytes", self.max_bytes, hard.bytes)?;
        check_pair("max_regions", self.max_regions, hard.regions)?;
        Ok(Limits {
            soft: Amount {
                bytes: hard.bytes,
                cacheable_bytes: self.max_bytes().min(hard.bytes),
                device_bytes: self.max_device_bytes(),
                regions: self.max_regions().min(hard.regions),
            },
            hard,
            entry_bytes: self.max_entry_bytes(),
            page_size: os::page_size(),
            idle_regions: self.max_idle_regions(),
            idle_timeout: self.idle_timeout().filter(|timeout| !timeout.is_zero()),
        })
    }
}

/// An unlimited soft limit just leaves it to the hard one.
fn contradicts(soft: usize, hard: usize) -> bool {
    soft > hard && soft != usize::MAX
}

fn check_pair(name: &str, soft: Option<usize>, hard: usize) -> Result<(), Cause> {
    let message = match soft {
        _ if hard == 0 => {
            format!("hard_{name}=0 would refuse every request; for no limit say \"unlimited\"")
        }
        Some(soft) if contradicts(soft, hard) => {
            format!("{name}={soft} contradicts hard_{name}={hard}: it must not be larger")
        }
        _ => return Ok(()),
    };
    Err(Cause::Setting(message))
}
