//! The macro that turns the [table](super::table) of settings into all that follows from it.

use std::env;

use super::parse::Syntax;

/// Describes one setting, for a program that passes settings on from a configuration of its own.
///
/// ```
/// for setting in pincache::Setting::all() {
///     println!("--{} ({}): {}", setting.name, setting.values, setting.summary);
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// Its name for [`Builder::set`](crate::Builder::set), which is also that of its method.
    pub name: &'static str,
    /// What it does, in words for a person.
    pub summary: &'static str,
    /// The values that it takes, in words for a person.
    pub values: &'static str,
    /// Its default, as `set` takes it, or `None` if that depends on the machine.
    pub default: Option<&'static str>,
    /// Whether it belongs to the budget, so that a cache which joins another's must leave it alone.
    pub belongs_to_budget: bool,
}

/// Each row is `method(argument: type) in scope, syntax, default, "summary";`. Doc comments before it
/// follow the summary in the method's documentation. The default is text, or `{ an expression }`.
macro_rules! settings {
    ($(
        $(#[$more:meta])*
        $name:ident($argument:ident: $type:ty) in $scope:ident, $syntax:path, $default:tt, $summary:literal;
    )*) => {
        /// `None` is a setting that nobody has set.
        #[derive(Clone, Debug, Default)]
        pub(crate) struct Settings {
            $(pub(super) $name: Option<$type>,)*
        }

        /// A getter that is never called is a setting that does nothing, and a warning.
        impl Settings {
            $(pub(crate) fn $name(&self) -> $type {
                Option::clone(&self.$name).unwrap_or_else(|| settings!(@default $syntax, $default))
            })*
        }

        impl Settings {
            pub(super) fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
                match name.trim().to_ascii_lowercase().replace('-', "_").as_str() {
                    $(stringify!($name) => self.$name = Some($syntax.read(stringify!($name), value)?),)*
                    _ => {
                        let names = [$(stringify!($name)),*].join(", ");
                        return Err(format!("unknown setting {name:?}: the settings are {names}"));
                    }
                }
                Ok(())
            }

            pub(super) fn fill_from_environment(&mut self) -> Result<(), String> {
                $(if self.$name.is_none() {
                    self.$name = super::declare::read_variable(stringify!($name), $syntax)?;
                })*
                Ok(())
            }

            pub(super) fn unset_those_of_the_budget(&mut self) {
                $(if settings!(@is_budget $scope) {
                    self.$name = None;
                })*
            }

            /// The settings that have been given a value.
            pub(super) fn given(&self) -> impl Iterator<Item = &'static Setting> {
                let given = [$(self.$name.is_some()),*];
                Setting::all().iter().zip(given).filter_map(|(setting, given)| given.then_some(setting))
            }
        }

        impl Setting {
            /// Every setting of this version.
            pub fn all() -> &'static [Self] {
                &[$(Setting {
                    name: stringify!($name),
                    summary: $summary,
                    values: $syntax.forms,
                    default: settings!(@text $default),
                    belongs_to_budget: settings!(@is_budget $scope),
                }),*]
            }
        }

        impl Builder {
            $(#[doc = concat!($summary, settings!(@sentence $default))]
            #[doc = ""]
            $(#[$more])*
            pub fn $name(mut self, $argument: $type) -> Self {
                self.settings.$name = Some($argument);
                self
            })*
        }
    };
    (@default $syntax:path, { $computed:expr }) => { $computed };
    (@default $syntax:path, $text:literal) => { ($syntax.parse)($text).expect("a default is valid") };
    (@text { $computed:expr }) => { None };
    (@text $text:literal) => { Some($text) };
    (@sentence { $computed:expr }) => { "" };
    (@sentence $text:literal) => { concat!(" The default is ", $text, ".") };
    (@is_budget Budget) => { true };
    (@is_budget Cache) => { false };
}

pub(super) use settings;

/// An empty variable counts as unset.
pub(super) fn read_variable<T>(name: &str, syntax: Syntax<T>) -> Result<Option<T>, String> {
    let variable = format!("PINCACHE_{}", name.to_ascii_uppercase());
    let value = env::var_os(&variable).unwrap_or_default();
    let value = value.to_string_lossy();
    (!value.trim().is_empty()).then(|| syntax.read(&variable, &value)).transpose()
}
