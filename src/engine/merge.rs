//! Which neighbours a new registration takes in.

use crate::Region;
use crate::entry::Descriptor;
use crate::tree::MAX_LEN;

/// A merged range is at most this many times the request. Without a bound, a window that slides
/// over a buffer would register ever more of it at each step.
const MAX_GROWTH: usize = 4;
/// A neighbour is pinned again only if it adds at most this many times what it shares with the request.
/// So two large buffers that meet in one page stay apart.
const MAX_EXTRA_PER_OVERLAP: usize = 4;
/// How many entries on each side a request looks at, to coalesce them.
const LONGEST_RUN: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Merging {
    /// Only with entries for the very same range.
    RightsOnly,
    IfItPays,
    /// Even for a small overlap, since a neighbour that is left out will have to go.
    Eager,
}

/// Joins `wanted` with those of `neighbours`, all of which overlap it, that it can within `longest`.
pub(super) fn widen(
    wanted: Descriptor,
    neighbours: &[Descriptor],
    merging: Merging,
    longest: usize,
) -> Descriptor {
    let growth = if merging == Merging::RightsOnly { 1 } else { MAX_GROWTH };
    let max_len = wanted.region.len().saturating_mul(growth).min(longest).min(MAX_LEN);
    let pays = |neighbour: &&Descriptor| {
        let overlap = neighbour.region.intersection(wanted.region).len();
        merging == Merging::Eager
            || (neighbour.region.len() - overlap).div_ceil(MAX_EXTRA_PER_OVERLAP) <= overlap
    };
    neighbours.iter().filter(pays).fold(wanted, |so_far, &neighbour| {
        join(so_far, neighbour).filter(|joined| joined.region.len() <= max_len).unwrap_or(so_far)
    })
}

/// Extends `wanted` over a run of entries that adjoin it, up to `max_len`. `entry_at` gives the one that
/// has an address, if its rights are the same.
///
/// Each entry that is taken in grows by half at least, as in a log-structured merge. So a byte is pinned
/// again only a logarithmic number of times.
pub(super) fn coalesce(
    wanted: Region,
    max_len: usize,
    entry_at: impl Fn(usize) -> Option<Region>,
) -> Region {
    let sides: [fn(Region) -> Option<usize>; 2] =
        [|run| run.addr().checked_sub(1), |run| Some(run.end())];
    let mut best = (wanted, 0);
    for beside in sides {
        let (mut run, mut longest) = best;
        for _ in 0..LONGEST_RUN {
            let next =
                beside(run).and_then(&entry_at).filter(|next| run.hull(*next).len() <= max_len);
            let Some(next) = next else { break };
            (run, longest) = (run.hull(next), next.len().max(longest));
            if longest + longest / 2 <= run.len() {
                best = (run, longest);
            }
        }
    }
    best.0
}

/// What serves both, unless it would give a page a right that nobody asked for there.
fn join(a: Descriptor, b: Descriptor) -> Option<Descriptor> {
    let joined = Descriptor { region: a.region.hull(b.region), access: a.access | b.access, ..a };
    // One side's rights reach new pages unless it has all the pages, or the other has those rights.
    let spreads_rights = |from: Descriptor, to: Descriptor| {
        from.region != joined.region && !to.access.contains(from.access)
    };
    (a.access.same_attributes(b.access) && !spreads_rights(a, b) && !spreads_rights(b, a))
        .then_some(joined)
}

#[cfg(all(test, not(pincache_loom)))]
mod tests {
    use std::ops::Range;

    use proptest::prelude::*;

    use super::*;
    use crate::Access;

    const READ: Access = Access::LOCAL_READ;
    const WRITE: Access = Access::LOCAL_WRITE;
    const REMOTE: Access = Access::REMOTE_READ;

    fn of(range: Range<usize>, access: Access) -> Descriptor {
        Descriptor { region: Region::between(range.start, range.end), access, identity: None }
    }

    fn widen(wanted: Descriptor, neighbours: &[Descriptor], merge: bool) -> Descriptor {
        let merging = if merge { Merging::IfItPays } else { Merging::RightsOnly };
        super::widen(wanted, neighbours, merging, usize::MAX)
    }

    #[test]
    fn neighbours_join_up_to_four_times_the_request() {
        let around = [of(7..11, READ), of(11..15, READ)];
        assert_eq!(widen(of(10..12, READ), &around, true), of(7..15, READ));
        let too_far = [of(7..11, READ), of(11..16, READ)];
        assert_eq!(widen(of(10..12, READ), &too_far, true), of(7..12, READ));
    }

    #[test]
    fn with_merging_off_only_the_rights_of_one_range_unite() {
        let around = [of(9..11, WRITE), of(10..12, REMOTE)];
        assert_eq!(widen(of(10..12, WRITE), &around, false), of(10..12, WRITE | REMOTE));
    }

    #[test]
    fn rights_and_attributes_keep_neighbours_apart() {
        let wanted = of(10..12, WRITE);
        for access in [READ, REMOTE, WRITE | REMOTE, WRITE | Access::RELAXED_ORDERING] {
            assert_eq!(widen(wanted, &[of(9..11, access)], true), wanted, "{access:?}");
        }
        assert_eq!(widen(wanted, &[of(10..11, READ)], true), wanted);
    }

    #[test]
    fn a_shared_border_is_no_reason_to_join_a_large_neighbour() {
        let wanted = of(100..200, READ);
        assert_eq!(widen(wanted, &[of(1..101, READ)], true), wanted);
        assert_eq!(widen(wanted, &[of(20..120, READ)], true), of(20..200, READ));
    }

    #[test]
    fn a_run_coalesces_only_as_far_as_its_longest_entry_grows_by_half() {
        let among = |borders: &[usize]| {
            let entries = borders.windows(2).map(|pair| Region::between(pair[0], pair[1]));
            let entry_at = |addr| entries.clone().find(|it| it.covers(Region::new(addr, 1)));
            coalesce(Region::between(100, 110), 100, entry_at)
        };
        assert_eq!(among(&[70, 80, 90, 100]), Region::between(70, 110));
        assert_eq!(among(&[30, 90, 100]), Region::between(90, 110));
        assert_eq!(among(&[20, 80, 90, 100]), Region::between(20, 110));
        assert_eq!(among(&[110, 120, 160, 210]), Region::between(100, 160));
    }

    fn descriptor() -> impl Strategy<Value = Descriptor> {
        let access = prop::sample::select(vec![READ, WRITE, REMOTE, WRITE | REMOTE]);
        (0..12usize, 1..8usize, access)
            .prop_map(|(start, len, access)| of(start..start + len, access))
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_page_gains_a_right_that_nobody_asked_for_there(
            wanted in descriptor(),
            mut others in prop::collection::vec(descriptor(), 0..6),
        ) {
            others.retain(|other| other.region.overlaps(wanted.region));
            let wide = widen(wanted, &others, true);
            prop_assert!(wide.serves(wanted) && wide.region.len() <= MAX_GROWTH * wanted.region.len());
            others.push(wanted);
            for page in wide.region.addr()..wide.region.end() {
                let there = others.iter().filter(|other| other.region.covers(Region::new(page, 1)));
                let asked = there.map(|other| other.access).reduce(Access::union);
                prop_assert!(asked.is_some_and(|asked| asked.contains(wide.access)), "page {}", page);
            }
        }
    }
}
