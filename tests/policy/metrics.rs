//! The page for Prometheus.

use std::collections::BTreeSet;

use pincache::Metrics;

use crate::support::*;
use crate::{counting, quiet, unlimited};

#[test]
fn a_page_has_each_family_once_with_the_samples_of_all_its_sources() {
    let budget = unlimited().max_regions(5).build_budget().unwrap();
    let [one, other] = [(); 2].map(|()| counting(quiet().budget(&budget)));
    let memory = Mapping::new(1);
    one.warm(memory.all());
    let _held = other.hold(memory.all());
    let metrics = Metrics::new().cache("one", &other).cache("a\"\\\n", &other).cache("one", &one);
    let page = metrics.budget("nic", &budget).to_string();

    let seconds = one.counters().register_nanoseconds as f64 / 1e9;
    for line in [
        "# TYPE pincache_hits_total counter",
        "# TYPE pincache_pinned_bytes gauge",
        r#"pincache_hits_total{cache="one"} 1"#,
        r#"pincache_entries{cache="a\"\\\n",status="held"} 1"#,
        r#"pincache_misses_by_reason_total{cache="one",reason="first_use"} 1"#,
        &format!(r#"pincache_register_seconds_total{{cache="one"}} {seconds}"#),
        r#"pincache_rung{cache="one",rung="external"} 1"#,
        r#"pincache_rung{cache="one",rung="hooks"} 0"#,
        r#"pincache_budget_misses_total{budget="nic"} 2"#,
        r#"pincache_budget_max_regions{budget="nic"} 5"#,
        r#"pincache_budget_max_bytes{budget="nic"} +Inf"#,
    ] {
        assert!(page.lines().any(|it| it == line), "no {line} in\n{page}");
    }
    let (mut family, mut seen) = ("", BTreeSet::new());
    for line in page.lines().filter(|line| !line.starts_with("# HELP ")) {
        let (series, _) = line.rsplit_once(' ').unwrap();
        assert!(seen.insert(series), "{series} comes twice");
        match series.strip_prefix("# TYPE ") {
            Some(name) => family = name,
            None => assert_eq!(series.split('{').next(), Some(family)),
        }
    }
}
