//! Values as people type them.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use crate::error::Cause;
use crate::{Error, Monitor};

const NO_LIMIT: [&str; 7] = ["unlimited", "off", "no", "none", "inf", "infinity", "-1"];

/// One kind of value.
pub(super) struct Syntax<T> {
    /// The forms that it takes, for messages and help.
    pub(super) forms: &'static str,
    /// It is given trimmed text, in lower case unless it `keeps_case`.
    pub(super) parse: fn(&str) -> Option<T>,
    keeps_case: bool,
}

impl<T> Syntax<T> {
    const fn new(forms: &'static str, parse: fn(&str) -> Option<T>) -> Self {
        Self { forms, parse, keeps_case: false }
    }

    /// `name` is for the message.
    pub(super) fn read(&self, name: &str, value: &str) -> Result<T, String> {
        // Quotes survive in files of variables that no shell reads.
        let text = value.trim().trim_matches(['"', '\'']).trim();
        let text = if self.keeps_case { text.to_owned() } else { text.to_ascii_lowercase() };
        (self.parse)(&text).ok_or_else(|| {
            let has_separator = text.rsplit_once([',', '.', ' ']).is_some_and(|(_, last)| {
                last.len() == 3 && last.bytes().all(|byte| byte.is_ascii_digit())
            });
            let hint =
                if has_separator { "; a separator has two readings, so leave it out" } else { "" };
            format!("bad value {value:?} for {name}: expected {}{hint}", self.forms)
        })
    }
}

pub(super) const SWITCH: Syntax<bool> =
    Syntax::new("on or off (also yes, no, true, false, 1, 0)", switch);
pub(super) const BYTES: Syntax<usize> = Syntax::new(
    "a size such as 4096, 512M, 512 MB or 1.5GiB (units are powers of 1024), or unlimited",
    bytes,
);
pub(super) const ALIGNMENT: Syntax<usize> =
    Syntax::new("a power of two such as 4096, 64k or 2MiB", |text| {
        bytes(text).filter(|bytes| bytes.is_power_of_two())
    });
pub(super) const COUNT: Syntax<usize> =
    Syntax::new("a whole number such as 1000 or 64k (k is 1024), or unlimited", count);
pub(super) const TIMEOUT: Syntax<Option<Duration>> =
    Syntax::new("a time such as 500ms, 30s, 1.5min or 2h, or off", timeout);
pub(super) const MONITOR: Syntax<Monitor> =
    Syntax::new("auto, hooks, userfaultfd or external (also hooks+userfaultfd, none)", monitor);

pub(super) const FILE: Syntax<Option<PathBuf>> =
    Syntax { forms: "a file's name, on for pincache.trace, or off", parse: file, keeps_case: true };

impl FromStr for Monitor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Ok(MONITOR.read("monitor", text).map_err(Cause::Setting)?)
    }
}

fn monitor(text: &str) -> Option<Monitor> {
    match text {
        "auto" => Some(Monitor::Auto),
        "hooks" => Some(Monitor::Hooks),
        "userfaultfd" | "uffd" => Some(Monitor::Userfaultfd),
        "hooks+userfaultfd" | "hooks+uffd" => Some(Monitor::HooksAndUserfaultfd),
        "none" => Some(Monitor::Unwatched),
        "external" => Some(Monitor::External),
        _ => None,
    }
}

fn file(text: &str) -> Option<Option<PathBuf>> {
    match switch(&text.to_ascii_lowercase()) {
        Some(on) => Some(on.then(|| "pincache.trace".into())),
        None => (!text.is_empty()).then(|| Some(text.into())),
    }
}

fn switch(text: &str) -> Option<bool> {
    match text {
        "on" | "yes" | "y" | "true" | "1" | "enable" | "enabled" => Some(true),
        "off" | "no" | "n" | "false" | "0" | "disable" | "disabled" => Some(false),
        _ => None,
    }
}

fn bytes(text: &str) -> Option<usize> {
    limit(text, |unit| match unit {
        "b" | "byte" | "bytes" => Some(1),
        _ => binary_prefix(unit.strip_suffix('b').unwrap_or(unit)),
    })
}

fn count(text: &str) -> Option<usize> {
    limit(text, binary_prefix)
}

fn timeout(text: &str) -> Option<Option<Duration>> {
    if NO_LIMIT.contains(&text) || text == "never" {
        return Some(None);
    }
    let nanoseconds_in = |unit: &str| match unit {
        "us" => Some(1_000),
        "ms" | "msec" => Some(1_000_000),
        "" | "s" | "sec" | "secs" | "second" | "seconds" => Some(1_000_000_000),
        "m" | "min" | "mins" | "minute" | "minutes" => Some(60_000_000_000),
        "h" | "hour" | "hours" => Some(3_600_000_000_000),
        _ => None,
    };
    Some(Some(Duration::from_nanos(quantity(text, nanoseconds_in)?)))
}

fn binary_prefix(prefix: &str) -> Option<u64> {
    let prefix = prefix.strip_suffix('i').filter(|rest| !rest.is_empty()).unwrap_or(prefix);
    ["", "k", "m", "g", "t"]
        .iter()
        .position(|known| *known == prefix)
        .map(|power| 1 << (10 * power))
}

fn limit(text: &str, scale_of: impl Fn(&str) -> Option<u64>) -> Option<usize> {
    if NO_LIMIT.contains(&text) {
        Some(usize::MAX)
    } else {
        quantity(text, scale_of)?.try_into().ok()
    }
}

/// A decimal number and a unit, rounded down. A comma is refused, since "1,500" has two readings.
fn quantity(text: &str, scale_of: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.' || c == '_');
    let number = text[..text.len() - unit.len()].replace('_', "");
    let scale = scale_of(unit.trim_start())?;
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    // A fraction of the smallest unit means that the unit was left out. "10.000" may be ten thousand.
    if scale == 1 && (!digits.is_multiple_of(divisor) || fraction.len() == 3) {
        return None;
    }
    (digits.checked_mul(scale.into())? / divisor).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, value) in [
            ("4096", 4096),
            ("1_000 bytes", 1000),
            ("512m", 512 << 20),
            ("512mi", 512 << 20),
            ("512 mb", 512 << 20),
            ("1.5gib", 3 << 29),
            (".5k", 512),
            ("0", 0),
            ("unlimited", usize::MAX),
        ] {
            assert_eq!(bytes(text), Some(value), "{text}");
        }
    }

    #[test]
    fn doubtful_sizes_are_refused() {
        for text in [
            "",
            "m",
            "1.5",
            "1,5g",
            "-5",
            "1.2.3k",
            "12 ib",
            "5 apples",
            "99999999999t",
            "1e9",
            "10.000",
            "12i",
            ".",
        ] {
            assert!(bytes(text).is_none(), "{text}");
        }
    }

    #[test]
    fn counts_and_times_have_their_own_units() {
        assert_eq!(count("64k"), Some(65536));
        assert!(count("64kb").is_none() && count("2.5").is_none() && count("10.000").is_none());
        assert_eq!([count("2ki"), count("10.0")], [Some(2048), Some(10)]);
        assert_eq!(timeout("1.5 min"), Some(Some(Duration::from_secs(90))));
        assert_eq!(timeout("2"), Some(Some(Duration::from_secs(2))));
        assert_eq!(timeout("off"), Some(None));
        assert!(timeout("2 weeks").is_none());
    }
}
