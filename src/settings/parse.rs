//! Values as people type them. Each parser takes trimmed lower-case text.

use std::time::Duration;

const NO_LIMIT: [&str; 7] = ["unlimited", "off", "no", "none", "inf", "infinity", "-1"];

pub(super) fn switch(text: &str) -> Result<bool, &'static str> {
    match text {
        "on" | "yes" | "y" | "true" | "1" | "enable" | "enabled" => Ok(true),
        "off" | "no" | "n" | "false" | "0" | "disable" | "disabled" => Ok(false),
        _ => Err("on or off (also yes, no, true, false, 1, 0)"),
    }
}

pub(super) fn bytes(text: &str) -> Result<usize, &'static str> {
    limit(text, |unit| match unit {
        "b" | "byte" | "bytes" => Some(1),
        _ => binary_prefix(unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(unit))
            .filter(|_| unit != "ib"),
    })
    .ok_or("a size such as 4096, 512M, 512 MB or 1.5GiB (units are powers of 1024), or unlimited")
}

pub(super) fn count(text: &str) -> Result<usize, &'static str> {
    limit(text, binary_prefix).ok_or("a whole number such as 1000 or 64k (k is 1024), or unlimited")
}

pub(super) fn timeout(text: &str) -> Result<Option<Duration>, &'static str> {
    if NO_LIMIT.contains(&text) || text == "never" {
        return Ok(None);
    }
    let nanoseconds_in = |unit: &str| match unit {
        "us" => Some(1_000),
        "ms" | "msec" => Some(1_000_000),
        "" | "s" | "sec" | "secs" | "second" | "seconds" => Some(1_000_000_000),
        "m" | "min" | "mins" | "minute" | "minutes" => Some(60_000_000_000),
        "h" | "hour" | "hours" => Some(3_600_000_000_000),
        _ => None,
    };
    let nanoseconds =
        quantity(text, nanoseconds_in).ok_or("a time such as 500ms, 30s, 1.5min or 2h, or off")?;
    Ok(Some(Duration::from_nanos(nanoseconds)))
}

fn binary_prefix(prefix: &str) -> Option<u64> {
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
    // A fraction of the smallest unit means that the unit was left out.
    if scale == 1 && !digits.is_multiple_of(divisor) {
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
            ("512 mb", 512 << 20),
            ("1.5gib", 3 << 29),
            (".5k", 512),
            ("0", 0),
            ("unlimited", usize::MAX),
        ] {
            assert_eq!(bytes(text), Ok(value), "{text}");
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
            ".",
        ] {
            assert!(bytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn counts_and_times_have_their_own_units() {
        assert_eq!(count("64k"), Ok(65536));
        assert!(count("64kb").is_err() && count("2.5").is_err());
        assert_eq!(timeout("1.5 min"), Ok(Some(Duration::from_secs(90))));
        assert_eq!(timeout("2"), Ok(Some(Duration::from_secs(2))));
        assert_eq!(timeout("off"), Ok(None));
        assert!(timeout("2 weeks").is_err());
    }
}
