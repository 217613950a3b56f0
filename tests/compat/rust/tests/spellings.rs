//! Each released way of writing a setting or a value still means what it meant.

use std::time::Duration;

use pincache::{Builder, Mode, Monitor, Rung};

const NO_LIMIT: [&str; 7] = ["unlimited", "off", "no", "none", "inf", "infinity", "-1"];

type Method<T> = fn(Builder, T) -> Builder;

/// Setting `name` to each text is the same as calling `method` with `value`. A builder has no
/// getters, so this compares what two of them print, whatever its format is.
fn means<T>(name: &str, method: Method<T>, texts: &[&str], value: T) {
    let expected = format!("{:?}", method(Builder::default(), value));
    assert_ne!(expected, format!("{:?}", Builder::default()), "Debug does not show {name}");
    for text in texts {
        let mut builder = Builder::default();
        builder.set(name, text).unwrap();
        assert_eq!(format!("{builder:?}"), expected, "{name}={text}");
    }
}

#[test]
fn switches() {
    for (name, method) in [
        ("leave_pinned", Builder::leave_pinned as Method<bool>),
        ("merge", Builder::merge),
        ("cache_shared_mappings", Builder::cache_shared_mappings),
        ("reaper", Builder::reaper),
        ("print_stats", Builder::print_stats),
    ] {
        means(name, method, &["on", "yes", "y", "true", "1", "enable", "enabled"], true);
        means(name, method, &["off", "no", "n", "false", "0", "disable", "disabled"], false);
    }
}

#[test]
fn sizes() {
    for (name, method) in [
        ("max_bytes", Builder::max_bytes as Method<usize>),
        ("hard_max_bytes", Builder::hard_max_bytes),
    ] {
        means(name, method, &["1000", "1_000", "1000b", "1000 byte", "1000 bytes"], 1000);
        means(name, method, &["512", ".5k", "0.5 kb", "0.5KiB"], 512);
        means(name, method, &["512M", "512 MB", "512MiB"], 512 << 20);
        means(name, method, &["1.5g", "1.5 GB", "1.5GiB"], 3 << 29);
        means(name, method, &["2t", "2TB", "2 TiB"], 2 << 40);
        means(name, method, &NO_LIMIT, usize::MAX);
    }
    means("max_bytes", Builder::max_bytes, &["0"], 0);
}

#[test]
fn counts() {
    for (name, method) in [
        ("max_regions", Builder::max_regions as Method<usize>),
        ("max_idle_regions", Builder::max_idle_regions),
        ("hard_max_regions", Builder::hard_max_regions),
    ] {
        means(name, method, &["65536", "65_536", "64k", "64 K", "0.0625m"], 64 << 10);
        means(name, method, &["1t", "1024g"], 1 << 40);
        means(name, method, &NO_LIMIT, usize::MAX);
    }
}

#[test]
fn times() {
    let timeout = |texts: &[&str], time| means("idle_timeout", Builder::idle_timeout, texts, time);
    let seconds = |count| Some(Duration::from_secs(count));
    timeout(&["500000us", "500ms", "500 msec", "0.5"], Some(Duration::from_millis(500)));
    timeout(&["2", "2s", "2sec", "2 secs", "2 second", "2 seconds"], seconds(2));
    timeout(&["1.5m", "1.5min", "1.5 mins", "1.5 minute", "1.5 minutes"], seconds(90));
    timeout(&["2h", "2 hour", "2 hours"], seconds(7200));
    timeout(&["0"], seconds(0));
    timeout(&["never"], None);
    timeout(&NO_LIMIT, None);
}

#[test]
fn monitors() {
    for (texts, monitor) in [
        (&["auto"][..], Monitor::Auto),
        (&["hooks"], Monitor::Hooks),
        (&["userfaultfd", "uffd"], Monitor::Userfaultfd),
        (&["external"], Monitor::External),
    ] {
        means("monitor", Builder::monitor, texts, monitor);
        assert_eq!(monitor.to_string(), texts[0]);
        for text in texts {
            assert_eq!(text.parse::<Monitor>().unwrap(), monitor);
        }
    }
}

#[test]
fn case_spaces_quotes_and_hyphens_do_not_matter() {
    means(" Leave-Pinned ", Builder::leave_pinned, &["OFF", " off ", "'off'", "\" No \""], false);
}

#[test]
fn rungs_keep_their_names() {
    for (rung, name) in [
        (Rung::HooksAndUserfaultfd, "hooks+userfaultfd"),
        (Rung::Userfaultfd, "userfaultfd"),
        (Rung::Hooks, "hooks"),
        (Rung::Unwatched, "none"),
        (Rung::External, "external"),
    ] {
        assert_eq!((rung.name(), rung.to_string().as_str()), (name, name));
    }
}

#[test]
fn enums_keep_their_defaults() {
    assert_eq!((Mode::default(), Monitor::default()), (Mode::Cached, Monitor::Auto));
}
