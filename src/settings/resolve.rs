//! Combines code, environment and defaults, and refuses settings that contradict each other.

use super::table::{Builder, Settings};
use crate::error::Cause;
use crate::limits::contradicts;
use crate::os::cancel::NoCancel;
use crate::store::Arbiter;
use crate::{Budget, Constraints, Error, Limits, monitor, os};

impl Builder {
    /// Makes a budget on its own, for caches to [join](Self::budget). It takes the settings that
    /// [belong to a budget](crate::Setting::belongs_to_budget), and `process_budget`. It passes over the
    /// others, so that one builder can make the budget and [its caches](Self::without_budget_settings).
    ///
    /// ```
    /// let budget = pincache::Cache::builder().max_bytes(1 << 30).build_budget()?;
    /// let builder = pincache::Cache::builder().budget(&budget);
    /// # Ok::<(), pincache::Error>(())
    /// ```
    ///
    /// # Errors
    /// A variable has a bad value, or settings contradict each other.
    pub fn build_budget(self) -> Result<Budget, Error> {
        let _no_cancel = NoCancel::new();
        os::loader::keep_this_library_loaded();
        Ok(self.resolve()?.1)
    }

    /// The settings in force, and the budget to join.
    pub(crate) fn resolve(&self) -> Result<(Settings, Budget), Error> {
        let mut settings = self.settings.clone();
        settings.fill_from_environment().map_err(Cause::Setting)?;
        let joins_process = settings.joins_process_budget(&self.settings)?;
        settings.let_code_win(&self.settings);
        let new = || Ok(Budget::new(settings.limits()?, monitor::process_check()?));
        let budget = match &self.budget {
            Some(budget) => join(budget, &self.settings)?,
            None if joins_process => Budget::of_process(new)?,
            None => new()?,
        };
        Ok((settings, budget))
    }
}

impl Budget {
    /// Changes one limit from text, as [`Builder::set`] takes it. Otherwise it is like
    /// [`set_limits`](Self::set_limits).
    ///
    /// # Errors
    /// Also if the name is not that of a budget's setting, or the value is bad.
    pub fn set(&self, name: &str, value: &str) -> Result<(), Error> {
        let mut new = Settings::default();
        new.set(name, value).map_err(Cause::Setting)?;
        if let Some(other) = new.given().find(|setting| !setting.belongs_to_budget) {
            let message =
                format!("{} belongs to a cache, and cannot change once that is built", other.name);
            return Err(Cause::Setting(message).into());
        }
        self.change_limits(|old| {
            *old = Limits {
                max_bytes: new.max_bytes.unwrap_or(old.max_bytes),
                max_regions: new.max_regions.unwrap_or(old.max_regions),
                max_idle_regions: new.max_idle_regions.unwrap_or(old.max_idle_regions),
                hard_max_bytes: new.hard_max_bytes.unwrap_or(old.hard_max_bytes),
                hard_max_regions: new.hard_max_regions.unwrap_or(old.hard_max_regions),
                max_device_bytes: new.max_device_bytes.unwrap_or(old.max_device_bytes),
                max_entry_bytes: new.max_entry_bytes.unwrap_or(old.max_entry_bytes),
                idle_timeout: new.idle_timeout.unwrap_or(old.idle_timeout),
            };
        })
    }
}

fn join(budget: &Budget, in_code: &Settings) -> Result<Budget, Cause> {
    if budget.shared.is_forked() {
        return Err(Cause::Forked);
    }
    match in_code.given().find(|setting| setting.belongs_to_budget) {
        Some(setting) => Err(Cause::Setting(format!(
            "{} contradicts a shared budget: set it where the budget came from, or change it on the budget",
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
        let mut limits = Limits {
            max_bytes: self.max_bytes(),
            max_regions: self.max_regions(),
            max_idle_regions: self.max_idle_regions(),
            hard_max_bytes: self.hard_max_bytes(),
            hard_max_regions: self.hard_max_regions(),
            max_device_bytes: self.max_device_bytes(),
            max_entry_bytes: self.max_entry_bytes(),
            idle_timeout: self.idle_timeout(),
        };
        limits.idle_timeout = limits.running_timeout();
        limits.check([self.max_bytes.is_none().then_some(limits.max_bytes), None])?;
        Ok(limits)
    }
}
