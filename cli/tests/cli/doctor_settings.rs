//! `doctor` puts what a variable costs down to that variable.

use pincache::Setting;
use serde_json::Value;

use crate::doctor::result;
use crate::program::Facility::Userfaultfd;
use crate::program::{Program, assert_mentions, pincache, skipped_without};

fn doctor() -> Program {
    pincache("doctor").ordinary_user(8 << 20)
}

fn variable(setting: &str) -> String {
    format!("PINCACHE_{}", setting.to_ascii_uppercase())
}

/// The advice that the variable adds, once it is clear that the machine looks the same with it.
#[track_caller]
fn added_advice(setting: &str, value: &str, plain: &Value) -> Vec<String> {
    let report = doctor().env(&variable(setting), value).report(0);
    for field in ["backends", "memlock", "monitor"] {
        assert_eq!(report[field], plain[field], "{setting}={value}");
    }
    for check in ["key_after_mprotect", "key_after_fork"] {
        assert_eq!(result(&report, check), result(plain, check), "{setting}={value}");
    }
    let advice = report["advice"].as_array().unwrap().iter();
    let added = advice.filter(|line| !plain["advice"].as_array().unwrap().contains(line));
    added.map(Value::to_string).collect()
}

#[test]
fn a_value_that_no_program_could_run_with_is_an_error() {
    for setting in Setting::all() {
        doctor()
            .env(&variable(setting.name), "/no/such/junk")
            .assert_refuses(&[&variable(setting.name), "junk"]);
    }
    for setting in ["hard_max_bytes", "hard_max_regions"] {
        doctor().env(&variable(setting), "0").assert_refuses(&[setting]);
    }
    for [(first, a), (second, b)] in [
        [("max_bytes", "2M"), ("hard_max_bytes", "1M")],
        [("idle_timeout", "1s"), ("reaper", "off")],
    ] {
        doctor()
            .env(&variable(first), a)
            .env(&variable(second), b)
            .assert_refuses(&[first, second]);
    }
}

#[test]
fn an_unhelpful_value_gets_one_line_that_names_it() {
    let plain = doctor().report(0);
    for (setting, value, harm) in [
        ("leave_pinned", "off", "kept 0 of"),
        ("max_bytes", "0", "kept 0 of"),
        ("max_bytes", "128k", "kept 2 of"),
        ("max_bytes", "1G", "above the memlock limit"),
        ("max_bytes", "unlimited", "above the memlock limit"),
        ("max_regions", "0", "kept 0 of"),
        ("max_regions", "1", "kept 1 of"),
        ("max_idle_regions", "0", "kept 0 of"),
        ("hard_max_bytes", "1", "only 0 of"),
        ("hard_max_regions", "1", "only 1 of"),
        ("idle_timeout", "1us", "kept 0 of"),
        ("reaper", "off", "across fork"),
        ("flush_before_fork", "off", "across fork"),
        ("max_byte", "1M", "the nearest is PINCACHE_MAX_BYTES"),
    ] {
        let advice = added_advice(setting, value, &plain);
        assert_eq!(advice.len(), 1, "{setting}={value}: {advice:?}");
        assert_mentions(&advice[0], &[&variable(setting), harm]);
    }
}

#[test]
fn a_harmless_value_gets_no_advice() {
    let plain = doctor().report(0);
    let defaults = Setting::all().iter().map(|it| (it.name, it.default.unwrap_or("")));
    let others =
        [("merge", "off"), ("print_stats", "on"), ("idle_timeout", "1h"), ("max_bytes", "1M")];
    for (setting, value) in defaults.chain(others) {
        assert_eq!(added_advice(setting, value, &plain), [""; 0], "{setting}={value}");
    }
}

#[test]
fn a_lower_rung_is_put_down_to_the_variable() {
    if skipped_without(&[Userfaultfd]) {
        return;
    }
    for monitor in ["hooks", "userfaultfd", "external", "none"] {
        let advice = doctor().env("PINCACHE_MONITOR", monitor).report(0)["advice"].to_string();
        assert_mentions(&advice, &[&format!("PINCACHE_MONITOR={monitor} gives up")]);
        assert!(!advice.contains("Allow") && !advice.contains("Let libc"), "{advice}");
    }
    let advice =
        doctor().env("PINCACHE_MONITOR", "hooks+userfaultfd").report(0)["advice"].to_string();
    assert!(!advice.contains("gives up"), "{advice}");
}

#[test]
fn the_option_beats_even_a_bad_variable() {
    let report = pincache("doctor --monitor external").env("PINCACHE_MONITOR", "junk").report(0);
    assert!(!report["advice"].to_string().contains("PINCACHE_MONITOR"));
}

#[test]
fn the_checks_and_the_budget_follow_the_variables() {
    let report = doctor().env("PINCACHE_FLUSH_BEFORE_FORK", "off").report(0);
    assert_eq!(result(&report, "idle_at_fork"), "kept");
    for variable in ["PINCACHE_MAX_BYTES", "PINCACHE_HARD_MAX_BYTES"] {
        let text = doctor().env(variable, "512k").run().stdout;
        assert_mentions(&text, &[&format!("max_bytes is 512.00 KiB (from {variable})")]);
    }
}
