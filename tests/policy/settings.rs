//! Settings by name and from the environment, as people type them.

use std::time::Duration;

use pincache::{Builder, Cache, ErrorKind, Monitor, Region, Rung};

use crate::support::*;
use crate::{counting, expect_error, quiet, unlimited};

fn with(mut builder: Builder, name: &str, value: &str) -> Builder {
    builder.set(name, value).unwrap_or_else(|error| panic!("{error}"));
    builder
}

/// The `external` monitor inspects nothing, so these addresses need not be mapped.
fn imaginary(len: usize) -> Region {
    Region::new(1 << 44, len)
}

fn caches(cache: &TestCache, region: Region) -> bool {
    cache.use_once(region) == cache.use_once(region)
}

#[test]
fn sizes_take_units_fractions_spaces_and_any_case() {
    let sizes = [
        ("1048576", 1 << 20),
        ("1024k", 1 << 20),
        ("512M", 512 << 20),
        ("512 mb", 512 << 20),
        (" 512MiB ", 512 << 20),
        ("1.5GiB", 3 << 29),
        ("0.5g", 1 << 29),
        ("1T", 1 << 40),
    ];
    for (text, bytes) in sizes {
        let cache = counting(with(quiet(), "max_bytes", text));
        assert!(caches(&cache, imaginary(bytes)), "{text} is too small");
        assert!(!caches(&cache, imaginary(bytes + 1)), "{text} is too large");
    }
    for text in ["unlimited", "Unlimited"] {
        assert!(caches(&counting(with(quiet(), "max_bytes", text)), imaginary(1 << 43)));
    }
}

#[test]
fn switches_take_the_usual_words() {
    let words =
        [(true, ["on", "ON", "yes", "true", "1"]), (false, ["off", "No", "False", "0", " off "])];
    for (expected, texts) in words {
        for text in texts {
            let cache = counting(with(unlimited(), "leave_pinned", text));
            assert_eq!(caches(&cache, imaginary(1)), expected, "{text}");
        }
    }
}

#[test]
fn durations_take_units() {
    for text in ["off", "30", "30s", "1.5 s", "250ms", "2min", "1h"] {
        quiet().set("idle_timeout", text).unwrap();
    }
    let cache = counting(with(unlimited().reaper(true), "idle_timeout", "20ms"));
    cache.use_once(imaginary(1));
    eventually("the entry expires", || cache.ledger().live_count() == 0);
}

#[test]
fn monitors_parse_from_their_own_names() {
    for monitor in [Monitor::Auto, Monitor::Hooks, Monitor::Userfaultfd, Monitor::External] {
        assert_eq!(monitor.to_string().to_uppercase().parse::<Monitor>().unwrap(), monitor);
    }
}

/// Each setting, values that it must reject, and a word from the forms that it accepts.
const BAD_VALUES: [(&str, &[&str], &str); 13] = [
    ("max_bytes", &["lots", "-2", "12 parsecs", "1.2.3M", "M", "nan", "99999999999T"], "unlimited"),
    ("hard_max_bytes", &["1Q"], "unlimited"),
    ("max_regions", &["many", "-3", "1.5"], "unlimited"),
    ("max_idle_regions", &["few"], "unlimited"),
    ("hard_max_regions", &["99999999999999999999999"], "unlimited"),
    ("idle_timeout", &["soon", "-1s", "5 fortnights", "1e400s"], "off"),
    ("leave_pinned", &["maybe", "2"], "off"),
    ("merge", &["ön"], "off"),
    ("cache_shared_mappings", &["y e s"], "off"),
    ("reaper", &["grim"], "off"),
    ("print_stats", &["loud"], "off"),
    ("flush_before_fork", &["maybe"], "off"),
    ("monitor", &["psychic"], "userfaultfd"),
];

#[test]
fn a_bad_value_is_named_with_the_accepted_forms_and_changes_nothing() {
    let mut builder = unlimited();
    for (name, values, form) in BAD_VALUES {
        for value in values {
            expect_error(builder.set(name, value), ErrorKind::InvalidSetting, &[name, value, form]);
        }
    }
    expect_error(
        builder.set("max_bites", "1"),
        ErrorKind::InvalidSetting,
        &["max_bites", "max_bytes"],
    );
    counting(builder).warm(imaginary(1));
}

#[test]
fn a_bad_variable_is_named_with_the_accepted_forms() {
    for (name, values, form) in BAD_VALUES {
        let variable = format!("PINCACHE_{}", name.to_uppercase());
        Child::new(name).env(&variable, values[0]).run(|| {
            let result = Cache::builder().build(Backend::counting());
            expect_error(result, ErrorKind::InvalidSetting, &[&variable, values[0], form]);
        });
    }
}

#[test]
fn the_environment_sets_what_the_code_does_not() {
    let child = Child::new("environment")
        .env("PINCACHE_MONITOR", "external")
        .env("PINCACHE_MAX_REGIONS", "2")
        .env("PINCACHE_MERGE", "");
    child.run(|| {
        let memory = Mapping::for_buffers(8);
        let kept = |builder: Builder| {
            let cache = counting(builder);
            assert_eq!(cache.rung(), Rung::External);
            (0..8).for_each(|index| drop(cache.hold(memory.buffer(index))));
            cache.ledger().live_count()
        };
        assert_eq!(kept(Cache::builder()), 2);
        assert_eq!(kept(Cache::builder().max_regions(5)), 5);
        assert_eq!(kept(with(Cache::builder(), "max_regions", "unlimited")), 8);
    });
}

#[test]
fn contradictory_settings_are_named() {
    let cases = [
        (quiet().max_bytes(2 << 20).hard_max_bytes(1 << 20), ["max_bytes", "hard_max_bytes"]),
        (quiet().max_regions(9).hard_max_regions(3), ["max_regions", "hard_max_regions"]),
        (quiet().idle_timeout(Some(Duration::from_secs(1))), ["idle_timeout", "reaper"]),
    ];
    for (builder, names) in cases {
        expect_error(builder.build(Backend::counting()), ErrorKind::InvalidSetting, &names);
    }
}

#[test]
fn code_wins_over_a_variable_that_contradicts_it() {
    let child = Child::new("environment")
        .env("PINCACHE_MAX_BYTES", "2M")
        .env("PINCACHE_IDLE_TIMEOUT", "1s");
    child.run(|| {
        let cache = counting(quiet().hard_max_bytes(1 << 20));
        cache.warm(imaginary(1 << 20));
        expect_error(cache.try_hold(imaginary(2 << 20)), ErrorKind::Exhausted, &[]);
    });
}

#[test]
fn a_flush_before_fork_that_code_asks_for_gets_its_reaper() {
    Child::new("environment").env("PINCACHE_REAPER", "off").run(|| {
        for (builder, left) in
            [(Cache::builder(), 1), (Cache::builder().flush_before_fork(true), 0)]
        {
            let cache = counting(builder.monitor(Monitor::External));
            cache.use_once(imaginary(1));
            process::forked(|| {});
            eventually("the reaper has done its part", || cache.ledger().live_count() == left);
        }
    });
}
