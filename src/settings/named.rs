//! The settings by name, for `Builder::set` and the environment.

use std::env;
use std::time::Duration;

use super::parse;
use crate::Monitor;

/// Declares each setting once: its name, its type and its parser.
macro_rules! settings {
    ($($name:ident: $type:ty = $parse:path,)*) => {
        /// `None` is a setting that nobody has set.
        #[derive(Clone, Copy, Debug, Default)]
        pub(super) struct Settings {
            $(pub(super) $name: Option<$type>,)*
        }

        impl Settings {
            pub(super) fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
                match name.trim().to_ascii_lowercase().replace('-', "_").as_str() {
                    $(stringify!($name) => self.$name = Some(read(stringify!($name), value, $parse)?),)*
                    _ => {
                        let names = [$(stringify!($name)),*].join(", ");
                        return Err(format!("unknown setting {name:?}: the settings are {names}"));
                    }
                }
                Ok(())
            }

            pub(super) fn fill_from_environment(&mut self) -> Result<(), String> {
                $(if self.$name.is_none() {
                    self.$name = read_variable(stringify!($name), $parse)?;
                })*
                Ok(())
            }
        }
    };
}

settings! {
    leave_pinned: bool = parse::switch,
    max_bytes: usize = parse::bytes,
    max_regions: usize = parse::count,
    max_idle_regions: usize = parse::count,
    hard_max_bytes: usize = parse::bytes,
    hard_max_regions: usize = parse::count,
    idle_timeout: Option<Duration> = parse::timeout,
    merge: bool = parse::switch,
    cache_shared_mappings: bool = parse::switch,
    monitor: Monitor = Monitor::parse,
    reaper: bool = parse::switch,
    print_stats: bool = parse::switch,
}

impl Settings {
    /// Makes each value from the environment give way to one of `code`'s that it contradicts.
    pub(super) fn let_code_win(&mut self, code: &Self) {
        let reconcile =
            |soft: &mut Option<usize>, hard: &mut Option<usize>, in_code: (bool, bool)| {
                if soft.zip(*hard).is_some_and(|(soft, hard)| soft > hard && soft != usize::MAX) {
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
            _ => {}
        }
    }

    pub(super) fn first_budget_setting(&self) -> Option<&'static str> {
        [
            ("max_bytes", self.max_bytes.is_some()),
            ("max_regions", self.max_regions.is_some()),
            ("max_idle_regions", self.max_idle_regions.is_some()),
            ("hard_max_bytes", self.hard_max_bytes.is_some()),
            ("hard_max_regions", self.hard_max_regions.is_some()),
            ("idle_timeout", self.idle_timeout.is_some()),
        ]
        .into_iter()
        .find_map(|(name, is_set)| is_set.then_some(name))
    }
}

/// Takes trimmed lower-case text. Its error lists the forms that it accepts.
type Parser<T> = fn(&str) -> Result<T, &'static str>;

fn read<T>(name: &str, value: &str, parse: Parser<T>) -> Result<T, String> {
    // Quotes survive in files of variables that no shell reads.
    let text = value.trim().trim_matches(['"', '\'']).trim().to_ascii_lowercase();
    parse(&text).map_err(|forms| format!("bad value {value:?} for {name}: expected {forms}"))
}

/// An empty variable counts as unset.
fn read_variable<T>(name: &str, parse: Parser<T>) -> Result<Option<T>, String> {
    let variable = format!("PINCACHE_{}", name.to_ascii_uppercase());
    let value = env::var_os(&variable).unwrap_or_default();
    let value = value.to_string_lossy();
    (!value.trim().is_empty()).then(|| read(&variable, &value, parse)).transpose()
}

impl std::str::FromStr for Monitor {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        read("monitor", text, Self::parse).map_err(super::invalid)
    }
}
