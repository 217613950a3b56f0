//! What `advise` predicts is what a real run then gets.

use std::fs;

use serde_json::Value;

use crate::program::{assert_mentions, pincache};
use crate::workloads::{Traced, rate, run, sample};

/// Traces with a limit that is too low, and then runs with the recommendation and with two other limits.
fn check_predictions(workload: &str) -> Value {
    let traced =
        Traced::new(workload, &[("PINCACHE_MAX_BYTES", "192K"), ("PINCACHE_MAX_REGIONS", "5")]);
    let report = traced.advise("").report(0);
    assert!((rate(&report["recorded"]) - traced.run.hit_rate()).abs() < 1e-9);
    assert_eq!(report["traces"][0]["lost_events"], 0);

    let settings = report["settings"].as_object().unwrap().iter();
    let recommended: Vec<_> =
        settings.map(|(name, value)| (&**name, value.as_str().unwrap())).collect();
    let mut cases = vec![(recommended, rate(&report["recommended"]))];
    for (name, value) in [("PINCACHE_MAX_BYTES", "1M"), ("PINCACHE_MAX_REGIONS", "6")] {
        let what_if = &traced.advise(&format!("--set {name}={value}")).report(0)["what_if"];
        cases.push((vec![(name, value)], rate(what_if)));
    }
    for (settings, predicted) in &cases {
        let real = run(workload, settings.iter().copied()).hit_rate();
        println!("{workload} {settings:?}: predicted {predicted:.4}, got {real:.4}");
        assert!((real - predicted).abs() < 0.02);
    }
    assert!(
        cases[0].1 > traced.run.hit_rate() + 0.2,
        "the control: repeating the trace would not do"
    );
    assert!(cases[0].1 > rate(&report["unlimited"]) - 0.011);
    report
}

#[test]
fn it_predicts_a_zipf_workload() {
    check_predictions("zipf");
}

#[test]
fn it_predicts_a_cyclic_workload_and_finds_its_cliff() {
    let report = check_predictions("cyclic");
    let points = report["by_max_bytes"].as_array().unwrap();
    let enough = points.iter().position(|point| point["enough"] == true).unwrap();
    assert!(rate(&points[enough]) > 0.98 && rate(&points[0]) < 0.02, "{report:#}");
    let limit = |index: usize| points[index]["limit"].as_f64().unwrap();
    assert!(limit(enough) < 1.4 * limit(enough - 1), "{report:#}");
}

#[test]
fn it_predicts_an_allocators_churn() {
    let report = check_predictions("churn");
    assert!(report["recommended"]["misses"]["replaced"].as_u64().unwrap() > 1000, "{report:#}");
}

#[test]
fn it_says_when_a_cache_will_not_help() {
    let traced = Traced::new("streaming", &[("PINTEST_REQUESTS", "100")]);
    let report = traced.advise("").report(0);
    assert_eq!(report["cache_helps"], false, "{report:#}");
    assert_eq!(report["settings"]["PINCACHE_LEAVE_PINNED"], "off");
    assert_mentions(
        &traced.advise("").run().stdout,
        &["A cache will not help", "misses: replaced", "MALLOC_MMAP_THRESHOLD_"],
    );
}

#[test]
fn it_draws_both_curves_and_heeds_no_variable() {
    let traced = Traced::new("zipf", &[("PINTEST_REQUESTS", "2000")]);
    let svg = traced.path("curves.svg");
    let text = traced.advise("--set max_bytes=1M").arg("--svg").arg(&svg).run().stdout;
    assert_mentions(
        &text,
        &["max_bytes  hit rate", "max_regions  hit rate", "█", "enough", "--set is max_bytes=1M"],
    );
    assert_mentions(&text, &["misses: first_use", "export PINCACHE_MAX_BYTES="]);

    let report = traced
        .advise("")
        .env("PINCACHE_MAX_REGIONS", "1")
        .env("PINCACHE_TRACE", "/no/such")
        .report(0);
    assert_eq!(report, traced.advise("").report(0));
    let svg = fs::read_to_string(svg).unwrap();
    let lines = svg.lines().filter(|line| line.starts_with("<polyline"));
    let points = ["by_max_bytes", "by_max_regions"]
        .map(|curve| [report[curve].as_array().unwrap().len(); 2]);
    assert_eq!(lines.map(|line| line.matches(',').count()).collect::<Vec<_>>(), points.concat());
}

#[test]
fn bad_options_are_refused_and_cost_no_trace() {
    let advise = |options: &str| pincache(&format!("advise {options}")).arg(sample());
    advise("--set max_bytes=much").assert_refuses(&["bad value", "max_bytes"]);
    advise("--set monitor=hooks").assert_refuses(&["a replay can change"]);
    advise("--set max_bytes").assert_refuses(&["NAME=VALUE"]);
    let copy = tempfile::NamedTempFile::new().unwrap();
    fs::copy(sample(), &copy).unwrap();
    advise("").arg("--svg").arg(copy.path()).assert_refuses(&["would overwrite"]);
    assert_eq!(fs::read(copy).unwrap(), fs::read(sample()).unwrap());
}
