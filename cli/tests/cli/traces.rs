//! Recording a trace never harms the program, and reading one never goes wrong.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;

use serde_json::{Value, json};

use crate::program::{assert_mentions, pincache};
use crate::workloads::{SECRET, Traced, rate, run, sample};

fn assert_is_of_every_kind(report: &Value) {
    assert_eq!((&report["requests"], &report["traces"][0]["complete"]), (&json!(30), &json!(true)));
    let mut misses = json!({
        "first_use": 9, "evicted": 2, "replaced": 3, "more_rights": 2,
        "shared_mapping": 0, "unwatchable": 0, "too_large": 0, "bypass": 5,
    });
    assert_eq!(report["recorded"]["misses"], misses);
    // A replay turns `leave_pinned` on.
    (misses["first_use"], misses["bypass"]) = (json!(10), json!(4));
    assert_eq!(report["unlimited"]["misses"], misses);
    assert_eq!(rate(&report["unlimited"]), rate(&report["recorded"]));
}

#[test]
fn a_replay_follows_every_kind_of_record() {
    let traced = Traced::new("every-kind", &[]);
    let report = traced.advise("").report(0);
    for (reason, count) in report["recorded"]["misses"].as_object().unwrap() {
        assert_eq!(*count, traced.run.number(&format!("misses_{reason}")), "{reason}");
    }
    assert_is_of_every_kind(&report);
}

/// Users keep their traces, so this file is never made anew.
#[test]
fn a_trace_of_version_1_opens_whole() {
    assert_is_of_every_kind(&pincache("advise").arg(sample()).report(0));
}

#[test]
fn a_trace_is_private_and_has_no_contents_of_buffers() {
    let traced = Traced::new("cyclic", &[("PINTEST_REQUESTS", "500")]);
    let [file] = &traced.files()[..] else { panic!("{:?}", traced.files()) };
    let has = |text: &[u8]| fs::read(file).unwrap().windows(text.len()).any(|it| it == text);
    assert!(has(b"pincache-trace 1\n") && !has(&SECRET[..8]));
    assert_eq!(fs::metadata(file).unwrap().permissions().mode() & 0o077, 0);
}

#[test]
fn a_crash_loses_only_the_tail() {
    let traced = Traced::new("crash", &[]);
    assert_eq!(traced.run.status.signal(), Some(9), "{}", traced.run.said);
    let report = traced.advise("").report(0);
    assert!((500..=2000).contains(&report["requests"].as_u64().unwrap()), "{report}");
    assert_eq!(report["traces"][0]["complete"], false);
    assert_mentions(&report["notes"], &["cut short"]);
}

/// `ulimit -f` stands for the disk. Its signal would end a program that wrote on a thread of its own.
#[test]
fn a_full_disk_stops_the_trace_and_not_the_program() {
    let traced = Traced::new("full", &[]);
    assert!(traced.run.status.success(), "{}", traced.run.said);
    assert_eq!([traced.run.number("hits"), traced.run.number("notices")], [200_990, 1]);
    assert_mentions(&traced.run.said, &["the trace has stopped: File too large"]);
    assert!(traced.advise("").report(0)["requests"].as_u64().unwrap() > 10);
}

#[test]
fn the_end_of_a_trace_is_told_although_nothing_misses() {
    for settings in [&[][..], &[("PINCACHE_REAPER", "off")]] {
        assert_eq!(Traced::new("only-hits", settings).run.number("at_close"), 1);
    }
}

#[test]
fn the_thread_ends_with_the_last_cache_and_the_trace_goes_on_with_the_next() {
    let traced = Traced::new("threads", &[]);
    assert!(traced.run.status.success() && traced.files().len() == 1, "{}", traced.run.said);
    let report = traced.advise("").report(0);
    assert_eq!((&report["requests"], &report["traces"][0]["complete"]), (&json!(30), &json!(true)));
}

#[test]
fn a_file_that_gets_the_traces_descriptor_is_left_alone() {
    let traced = Traced::new("closefrom", &[]);
    assert_eq!(traced.run.number("notices"), 1);
    assert_eq!(fs::read(traced.path("own")).unwrap(), SECRET);
}

#[test]
fn each_process_has_one_file_for_all_its_caches() {
    let traced = Traced::new("fork", &[]);
    assert!(traced.run.status.success(), "{}", traced.run.said);
    let requests = |file| pincache("advise").arg(file).report(0)["requests"].as_u64().unwrap();
    let mut each: Vec<_> = traced.files().into_iter().map(requests).collect();
    each.sort_unstable();
    assert_eq!(each, [200, 3000]);
    assert_eq!(traced.advise("").arg(&traced.files()[0]).report(0)["requests"], 3200);
}

#[test]
fn a_name_that_cannot_work_is_an_error_and_doctor_leaves_no_trace() {
    let refused = run("cyclic", [("PINCACHE_TRACE", "/no/such/directory/trace")]);
    assert_mentions(&refused.said, &["cannot create the trace /no/such/directory/trace"]);
    assert_mentions(&run("cyclic", [("PINCACHE_TRACE", "/tmp/")]).said, &["it is a directory"]);
    pincache("run --trace /bin/sh true").assert_refuses(&["put -- before"]);
    pincache("run --trace /no/such/directory/trace -- true").assert_refuses(&["cannot trace to"]);

    let directory = tempfile::tempdir().unwrap();
    pincache("doctor")
        .env("PINCACHE_TRACE", directory.path().join("trace").to_str().unwrap())
        .report(0);
    assert_eq!(fs::read_dir(directory).unwrap().count(), 0);
}

fn with_bytes<T>(bytes: &[u8], test: impl FnOnce(crate::program::Program) -> T) -> T {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    test(pincache("advise").arg(file.path()))
}

#[test]
fn a_trace_that_is_cut_anywhere_is_read_as_far_as_it_goes() {
    let (whole, mut before) = (fs::read(sample()).unwrap(), 0);
    for len in (0..whole.len()).step_by(37) {
        let report = with_bytes(&whole[..len], |advise| advise.report(0));
        let requests = report["requests"].as_u64().unwrap();
        assert!(requests >= before && report["traces"][0]["complete"] == false, "{len}: {report}");
        before = requests;
    }
    assert!(before >= 27);
    let zeroed = with_bytes(&[&whole[..], &[0; 5000]].concat(), |advise| advise.report(0));
    assert_eq!(
        (&zeroed["requests"], &zeroed["traces"][0]["complete"]),
        (&json!(30), &json!(false))
    );
}

#[test]
fn garbage_after_a_trace_is_not_taken_for_requests() {
    let mut random = fastrand::Rng::with_seed(2);
    let garbage: Vec<_> =
        (0..5000).map(|_| if random.bool() { 4 } else { random.u8(2..) }).collect();
    let report =
        with_bytes(&[fs::read(sample()).unwrap(), garbage].concat(), |advise| advise.report(0));
    assert!(report["requests"].as_u64().unwrap() < 33, "{report}");
    assert_mentions(&report["notes"], &["damaged", "too low"]);
}

#[test]
fn a_damaged_trace_gets_a_report_or_a_refusal() {
    let (whole, mut random) = (fs::read(sample()).unwrap(), fastrand::Rng::with_seed(1));
    for round in 0..60 {
        let mut bytes = whole.clone();
        (0..=round / 4).for_each(|_| bytes[random.usize(20..whole.len())] = random.u8(..));
        let outcome = with_bytes(&bytes, |advise| advise.run());
        let is_clean = outcome.status == Some(0) || outcome.stderr.starts_with("pincache: cannot ");
        assert!(is_clean && !outcome.stderr.contains("panicked"), "{round}: {outcome:?}");
    }
}

#[test]
fn a_foreign_or_newer_file_is_refused() {
    let newer = [b"pincache-trace 2", &fs::read(sample()).unwrap()[16..]].concat();
    with_bytes(&newer, |advise| advise.assert_refuses(&["version 2", "use a newer one"]));
    with_bytes(b"#!/bin/sh\n", |advise| advise.assert_refuses(&["not a pincache trace"]));
    pincache("advise /").assert_refuses(&["not a regular file"]);
    pincache("advise /no/such/trace").assert_refuses(&["/no/such/trace", "No such file"]);
}
