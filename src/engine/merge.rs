//! Which neighbours a new registration takes in.

use crate::index::entry::Key;
use crate::index::{EntryRef, MAX_LEN};

/// A merged range is at most this many times the request. Without a bound, a window that slides
/// over a buffer would register ever more of it at each step.
const MAX_GROWTH: usize = 4;

/// A key that is wider than the request, and the entries whose pages or rights it borrows.
pub(super) struct Widening {
    pub(super) key: Key,
    pub(super) sources: Vec<EntryRef>,
}

/// Joins `wanted` with those of `neighbours`, all of which overlap it, that it can. With `merge` off
/// that is only entries for the very same range, whose rights it then unites.
pub(super) fn widen(wanted: Key, neighbours: &[EntryRef], merge: bool) -> Option<Widening> {
    let growth = if merge { MAX_GROWTH } else { 1 };
    let max_len = wanted.region.len().saturating_mul(growth).min(MAX_LEN);
    let mut key = wanted;
    let mut sources = Vec::new();
    for &neighbour in neighbours {
        if let Some(joined) = join(key, neighbour.key())
            && joined != key
            && joined.region.len() <= max_len
        {
            key = joined;
            sources.push(neighbour);
        }
    }
    (key != wanted).then_some(Widening { key, sources })
}

/// The key that serves both, unless it would give a page a right that nobody asked for there.
fn join(a: Key, b: Key) -> Option<Key> {
    let joined = Key { region: a.region.hull(b.region), access: a.access | b.access, ..a };
    // One side's rights reach new pages unless it has all the pages, or the other has those rights.
    let spreads_rights =
        |from: Key, to: Key| from.region != joined.region && !to.access.contains(from.access);
    (a.access.same_attributes(b.access) && !spreads_rights(a, b) && !spreads_rights(b, a))
        .then_some(joined)
}
