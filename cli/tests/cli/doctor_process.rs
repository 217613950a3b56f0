//! What `doctor` says of the process around it: other libraries, and limits.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::tempdir;

use crate::doctor::result;
use crate::program::Facility::{IoUring, Namespaces, Userfaultfd};
use crate::program::{assert_mentions, pincache, skipped_without};

/// The report with stand_in.c preloaded under the name `file`.
fn preloading(file: &str, flags: &[&str], line: &str) -> Value {
    let directory = tempdir().unwrap();
    let library = directory.path().join(file);
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]).args(flags);
    cc.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/stand_in.c")).arg("-o").arg(&library);
    assert!(cc.status().unwrap().success());
    pincache(line).env("LD_PRELOAD", library.to_str().unwrap()).report(0)
}

#[test]
fn alone_it_finds_no_peer_and_does_not_take_its_own_hooks_for_one() {
    let report = pincache("doctor").report(0);
    assert_eq!(report["peers"], json!({"loaded": [], "patched_functions": []}));
    assert!(report["glibc"].as_str().unwrap().starts_with("2."));
}

#[test]
fn beside_a_peer_it_says_whether_the_rung_holds() {
    if !cfg!(target_arch = "x86_64") || skipped_without(&[Userfaultfd]) {
        return;
    }
    let report = preloading("libucm.so.0", &["-DPEER=1"], "doctor");
    assert_eq!(report["peers"], json!({"loaded": ["UCX"], "patched_functions": ["munmap"]}));
    assert_eq!(report["monitor"], "hooks+userfaultfd");
    assert!(!report["advice"].to_string().contains("hooks"));

    let report = preloading("libother.so", &["-DPEER=2"], "doctor");
    assert_eq!(report["peers"], json!({"loaded": [], "patched_functions": ["munmap"]}));
    assert_eq!(report["monitor"], "userfaultfd");
    assert_mentions(&report["advice"], &["Turn that library's memory hooks off"]);
}

#[test]
fn a_key_that_mprotect_spoils_is_found() {
    if skipped_without(&[IoUring]) {
        return;
    }
    let report = preloading("libcopying.so", &[], "doctor --monitor external");
    assert_eq!(result(&report, "key_after_mprotect"), "stale");
    assert_eq!(result(&report, "key_after_fork"), "fresh");
    assert_mentions(&report["advice"], &["after mprotect is stale"]);
}

#[test]
fn the_default_budget_is_traced_to_the_memlock_limit() {
    let text = pincache("doctor").ordinary_user(1 << 20).run().stdout;
    assert_mentions(&text, &["max_bytes is 896.00 KiB", "seven eighths of the memlock limit"]);
}

#[test]
fn the_default_budget_is_traced_to_the_cgroup() {
    if skipped_without(&[Namespaces]) {
        return;
    }
    let groups = tempdir().unwrap();
    fs::create_dir(groups.path().join("memory")).unwrap();
    for file in ["memory.max", "memory/memory.limit_in_bytes"] {
        fs::write(groups.path().join(file), "1048576\n").unwrap();
    }
    let doctor = || pincache("doctor").seeing(groups.path(), c"/sys/fs/cgroup");
    let report = doctor().report(0);
    assert_eq!(report["limits"]["cgroup_bytes"], 1 << 20);
    assert_eq!(report["limits"]["max_bytes"], 1 << 19);
    assert_mentions(&doctor().run().stdout, &["half the cgroup's limit"]);
    let report = doctor().env("PINCACHE_MAX_BYTES", "2M").report(0);
    assert_mentions(&report["advice"], &["PINCACHE_MAX_BYTES is above the cgroup's limit"]);
}

#[test]
fn a_low_limit_on_mappings_is_pointed_out() {
    if skipped_without(&[Namespaces]) {
        return;
    }
    let directory = tempdir().unwrap();
    let limit = directory.path().join("limit");
    fs::write(&limit, "1000\n").unwrap();
    let report = pincache("doctor").seeing(&limit, c"/proc/sys/vm/max_map_count").report(0);
    assert_eq!(report["limits"]["max_mappings"], 1000);
    assert!((10..1000).contains(&report["limits"]["mappings"].as_u64().unwrap()));
    assert_mentions(&report["advice"], &["vm.max_map_count is only 1000"]);
}
