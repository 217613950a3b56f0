use serde_json::Value;

use crate::program::Facility::{IoUring, Userfaultfd};
use crate::program::{assert_mentions, pincache, skipped_without};

/// Rows that every kernel can try, on memory that is cached by default.
const THROUGH_LIBC: [&str; 9] = [
    "munmap",
    "mmap(MAP_FIXED)",
    "mremap, source",
    "mremap, destination",
    "brk shrink",
    "free",
    "madvise(DONTNEED)",
    "madvise(FREE)",
    "syscall(SYS_munmap)",
];

fn rows_with<'a>(report: &'a Value, verdict: &str) -> Vec<&'a str> {
    let rows = report["replacements"].as_array().unwrap().iter();
    rows.filter(|row| row["verdict"] == verdict)
        .map(|row| row["operation"].as_str().unwrap())
        .collect()
}

#[track_caller]
fn assert_verdict(report: &Value, verdict: &str, operations: &[&str]) {
    let rows = rows_with(report, verdict);
    for operation in operations {
        assert!(rows.contains(operation), "{operation} is not {verdict}: {report:#}");
    }
}

pub fn backend<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["backends"].as_array().unwrap().iter().find(|backend| backend["name"] == name).unwrap()
}

/// The `result` of one of the report's `checks`.
pub fn result<'a>(report: &'a Value, name: &str) -> &'a Value {
    &report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap()["result"]
}

#[test]
fn the_top_rung_misses_nothing() {
    if skipped_without(&[IoUring, Userfaultfd]) {
        return;
    }
    let report = pincache("doctor").ordinary_user(8 << 20).report(0);
    assert_eq!(report["monitor"], "hooks+userfaultfd");
    assert_eq!(backend(&report, "io_uring")["works"], true);
    assert_eq!(backend(&report, "mlock")["works"], true);
    assert_eq!(rows_with(&report, "missed"), [""; 0]);
    assert_verdict(&report, "noticed", &THROUGH_LIBC);
    assert_verdict(&report, "noticed", &["inline munmap", "shmat(SHM_REMAP)"]);
    assert_verdict(&report, "not_cached", &["shmdt", "truncating the file", "punching the file"]);
    assert!(!report["advice"].to_string().contains("userfaultfd"));
    for check in ["unhooked_memory", "key_after_mprotect", "key_after_fork"] {
        assert_eq!(result(&report, check), "fresh", "{check}");
    }
    assert_eq!(result(&report, "idle_at_fork"), "dropped");
}

#[test]
fn in_a_container_it_says_what_is_blocked_and_what_that_hides() {
    let report = pincache("doctor").blocking(IoUring).blocking(Userfaultfd).report(0);
    assert_eq!(report["monitor"], "hooks");
    assert_mentions(&report["monitor_reason"], &["userfaultfd"]);
    assert_eq!(backend(&report, "io_uring")["works"], false);
    assert_mentions(&backend(&report, "io_uring")["error"], &["not permitted"]);
    assert_eq!(backend(&report, "mlock")["works"], true);
    assert_verdict(&report, "noticed", &THROUGH_LIBC);
    assert_verdict(&report, "missed", &["inline munmap"]);
    assert_mentions(&report["advice"], &["io_uring", "Allow the userfaultfd", "inline munmap"]);
    assert_eq!(result(&report, "unhooked_memory"), "not_cached");
    if backend(&report, "verbs")["works"] == false {
        assert_eq!(result(&report, "key_after_fork"), "not_tried");
    }
}

#[test]
fn userfaultfd_alone_misses_a_segment_attached_over_the_pages() {
    if skipped_without(&[Userfaultfd]) {
        return;
    }
    let report = pincache("doctor --monitor userfaultfd").report(0);
    assert_verdict(&report, "noticed", &THROUGH_LIBC);
    assert_verdict(&report, "noticed", &["inline munmap"]);
    assert_verdict(&report, "missed", &["shmat(SHM_REMAP)"]);
}

#[test]
fn with_nobody_watching_every_row_is_missed() {
    let report = pincache("doctor --monitor external").report(0);
    assert_verdict(&report, "missed", &THROUGH_LIBC);
    assert_eq!(rows_with(&report, "noticed"), [""; 0]);
    assert_eq!(rows_with(&report, "not_cached"), [""; 0]);
    assert_mentions(&report["advice"], &["watches nothing"]);
    assert_eq!(result(&report, "unhooked_memory"), "stale");
}

#[test]
fn risky_and_useless_settings_are_pointed_out() {
    let report =
        pincache("doctor --monitor hooks").env("PINCACHE_CACHE_SHARED_MAPPINGS", "on").report(0);
    assert_verdict(&report, "missed", &["truncating the file", "punching the file"]);
    assert_verdict(&report, "noticed", &["shmdt", "madvise(REMOVE)", "remap_file_pages"]);
    assert_mentions(&report["advice"], &["PINCACHE_CACHE_SHARED_MAPPINGS"]);

    let report = pincache("doctor").env("PINCACHE_LEAVE_PINNED", "off").report(0);
    assert_verdict(&report, "not_cached", &THROUGH_LIBC);
    assert_mentions(&report["advice"], &["PINCACHE_LEAVE_PINNED"]);
}

#[test]
fn a_memlock_limit_of_zero_leaves_no_backend() {
    let report = pincache("doctor").ordinary_user(0).report(0);
    assert_eq!(report["memlock"]["soft_bytes"], 0);
    assert_eq!(report["memlock"]["exempt"], false);
    assert_eq!(backend(&report, "io_uring")["works"], false);
    assert_eq!(backend(&report, "mlock")["works"], false);
    assert_mentions(&report["advice"], &["Raise the memlock limit"]);
}

#[test]
fn the_text_report_has_every_section() {
    let outcome = pincache("doctor").ordinary_user(64 << 10).run();
    assert_eq!((outcome.status, outcome.stderr.as_str()), (Some(0), ""));
    assert_mentions(
        &outcome.stdout,
        &["memlock  64.00 KiB", "monitor", "Backends", "munmap", "noticed", "What to change"],
    );
    assert_mentions(
        &outcome.stdout,
        &["glibc", "cgroup", "max_bytes", "vm.max_map_count", "peers", "after fork"],
    );
}

#[test]
fn a_bad_setting_or_an_impossible_monitor_is_an_error() {
    pincache("doctor")
        .env("PINCACHE_MONITOR", "hope")
        .assert_refuses(&["PINCACHE_MONITOR", "hope"]);
    pincache("doctor --monitor userfaultfd").blocking(Userfaultfd).assert_refuses(&["userfaultfd"]);
}
