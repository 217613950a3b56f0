//! The settings to recommend, and what else the user should know.

use std::collections::BTreeMap;

use super::replay::Change;
use super::sizing::{Sizing, round_up};
use super::survey::Survey;
use super::trace::REASONS;
use crate::settings::variable;

/// An eighth more, since a cycle that just fails to fit gets no hit at all.
fn with_headroom(needed: u64) -> u64 {
    round_up(needed.saturating_add(needed / 8))
}

/// `None` if a cache does not help.
fn max_bytes(sizing: &Sizing) -> Option<u64> {
    sizing.curves.as_ref().map(|[bytes, _]| with_headroom(bytes.enough))
}

/// How a replay follows [`settings`].
pub fn scenario(sizing: &Sizing) -> Vec<Change> {
    vec![
        max_bytes(sizing)
            .map_or(Change::new("leave_pinned", "off"), |it| Change::new("max_bytes", it)),
    ]
}

/// Variables and their values: `max_bytes`, and each setting of the traced run that would be in its way.
pub fn settings(survey: &Survey, sizing: &Sizing) -> BTreeMap<String, String> {
    let Some(max_bytes) = max_bytes(sizing) else {
        let off = (variable("leave_pinned"), "off".into());
        return (survey.requests() > 0).then_some(off).into_iter().collect();
    };
    let (regions, all) = (with_headroom(sizing.unlimited.peak_regions), &sizing.unlimited);
    let needs = [
        ("hard_max_bytes", max_bytes, size(max_bytes)),
        ("max_regions", all.peak_regions, regions.to_string()),
        ("hard_max_regions", regions, regions.to_string()),
        ("max_idle_regions", all.peak_regions, regions.to_string()),
        ("max_entry_bytes", all.longest, size(round_up(all.longest))),
        (
            "max_device_bytes",
            if survey.has_devices { all.peak_bytes } else { 0 },
            "unlimited".into(),
        ),
        ("idle_timeout", u64::MAX, "off".into()),
        ("leave_pinned", 1, "on".into()),
    ];
    let in_the_way = needs
        .into_iter()
        .filter(|(name, least, _)| survey.settings.get(name).is_some_and(|it| it < least));
    let changes =
        in_the_way.map(|(name, _, value)| (name, value)).chain([("max_bytes", size(max_bytes))]);
    changes.map(|(name, value)| (variable(name), value)).collect()
}

/// As the settings take it, in the largest unit that divides it.
pub fn size(bytes: u64) -> String {
    let power = (bytes.trailing_zeros() / 10).min(4) * u32::from(bytes > 0);
    format!("{}{}", bytes >> (10 * power), ["", "K", "M", "G", "T"][power as usize])
}

pub fn notes(survey: &Survey, sizing: &Sizing) -> Vec<String> {
    let mut notes = Vec::new();
    for trace in &survey.traces {
        if !trace.complete {
            notes.push(format!("{} is cut short or damaged, and was read as far as it goes. For the whole run these limits may be too low.", trace.path));
        }
        if trace.lost_events > 0 {
            notes.push(format!(
                "{} lacks {} events that came faster than they could be written, so the figures are rougher.",
                trace.path, trace.lost_events
            ));
        }
    }
    if let Some(([_, regions], max_bytes)) = sizing.curves.as_ref().zip(max_bytes(sizing)) {
        let had = survey.settings.get("max_bytes").copied().unwrap_or(u64::MAX);
        if max_bytes > had {
            notes.push(format!(
                "The traced run had max_bytes={}. The memlock limit must allow the new one: see `pincache doctor`.",
                size(had)
            ));
        }
        notes.push(format!(
            "If the device is short of keys, max_regions={} is enough.",
            with_headroom(regions.enough)
        ));
    }
    if survey.exhaustions > 0 {
        notes.push(format!(
            "The registrar ran out of room {} times, and that of a replay never does. Raise the memlock limit or \
             the number of keys, or expect fewer hits.",
            survey.exhaustions
        ));
    }
    if survey.costs[0].is_known() && !survey.costs[1].is_known() {
        notes.push("Nothing was deregistered, so the times leave that out.".into());
    }
    let is_common = |count: &u64| *count > survey.requests() / 20;
    let common = REASONS.iter().zip(&sizing.unlimited.misses).filter(|(_, count)| is_common(count));
    notes.extend(common.filter_map(|(reason, _)| remedy(reason)).map(String::from));
    notes
}

/// For misses that no limit would prevent.
fn remedy(reason: &str) -> Option<&'static str> {
    Some(match reason {
        "replaced" => {
            "Many buffers lose their pages between uses. Reuse them, or have the allocator keep freed memory: for \
             glibc, raise MALLOC_MMAP_THRESHOLD_ and MALLOC_TRIM_THRESHOLD_."
        }
        "more_rights" => {
            "Many buffers are asked for again with other rights. Ask for all of them at once."
        }
        "shared_mapping" => {
            "Many requests are for shared or file-backed memory. If nothing truncates it, trace again with \
             PINCACHE_CACHE_SHARED_MAPPINGS=on."
        }
        "unwatchable" => {
            "Many requests are for memory that no monitor could watch: see `pincache doctor`."
        }
        "bypass" => {
            "Many requests ask not to be cached. Under `pincache run` those are the ones with remote rights: see \
             --cache-remote."
        }
        _ => return None,
    })
}
