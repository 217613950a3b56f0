//! The tree against a list.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{ItemPtr, Payload, Tree, Writer};
use crate::Region;

#[derive(Default)]
struct Nothing;

// SAFETY: it has no fields.
unsafe impl Payload for Nothing {
    type Warm = ();
    type Cold = ();
}

#[derive(Clone, Debug)]
enum Step {
    Insert(Region),
    Remove(prop::sample::Index),
    Query(Region),
    QueryInside(prop::sample::Index, usize, usize),
}

/// Clustered around node borders and the point where addresses alias, in sizes up to terabytes.
fn region() -> impl Strategy<Value = Region> {
    let base =
        prop::sample::select(vec![1usize << 21, 1 << 30, 1 << 39, 1 << 48, 3 << 48, 1 << 62]);
    let scale = prop::sample::select(vec![1usize, 4096, 4096, 1 << 16, 1 << 21, 1 << 36]);
    (base, scale, -20isize..20, 1usize..20).prop_map(|(base, scale, offset, len)| {
        Region::new(base.saturating_add_signed(offset * scale as isize), len * scale)
    })
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        3 => region().prop_map(Step::Insert),
        3 => any::<prop::sample::Index>().prop_map(Step::Remove),
        2 => region().prop_map(Step::Query),
        2 => any::<(prop::sample::Index, usize, usize)>().prop_map(|(index, a, b)| Step::QueryInside(index, a, b)),
    ]
}

fn new_tree() -> (Arc<Tree<Nothing>>, Writer<Nothing>) {
    let tree = Arc::new(Tree::new());
    (tree.clone(), Writer::new(tree))
}

fn insert(writer: &mut Writer<Nothing>, region: Region) -> ItemPtr<Nothing> {
    writer.insert(region, |_| {}).unwrap().ptr()
}

/// # Safety
/// As [`Writer::remove`].
unsafe fn remove(writer: &mut Writer<Nothing>, item: ItemPtr<Nothing>) {
    // SAFETY: the caller's promise.
    unsafe { writer.remove(item) };
    writer.recycle();
}

fn check(writer: &Writer<Nothing>, list: &[(Region, ItemPtr<Nothing>)], query: Region) {
    let mut found = Vec::new();
    writer.view().for_each_overlapping(query, |item| found.push(item.ptr().as_raw()));
    let overlapping = list.iter().filter(|(region, _)| region.overlaps(query));
    let mut expected: Vec<_> = overlapping.map(|(_, item)| item.as_raw()).collect();
    found.sort();
    expected.sort();
    assert_eq!(found, expected, "overlapping {query}");

    let mut candidates = list.iter().filter(|(region, _)| region.covers(query));
    match writer.view().find_covering(query, Some) {
        Some(found) => assert!(candidates.any(|(_, item)| *item == found.ptr())),
        None => assert!(candidates.next().is_none(), "covering {query}"),
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_tree_agrees_with_a_list(steps in prop::collection::vec(step(), 1..400)) {
        let (tree, mut writer) = new_tree();
        let mut list = Vec::new();
        for step in steps {
            match step {
                Step::Insert(region) => list.push((region, insert(&mut writer, region))),
                Step::Query(region) => check(&writer, &list, region),
                _ if list.is_empty() => {}
                Step::Remove(index) => {
                    let (_, item) = list.swap_remove(index.index(list.len()));
                    // SAFETY: the list has what is in the tree.
                    unsafe { remove(&mut writer, item) };
                }
                Step::QueryInside(index, a, b) => {
                    let whole = index.get(&list).0;
                    let skip = a % whole.len();
                    check(&writer, &list, Region::new(whole.addr() + skip, 1 + b % (whole.len() - skip)));
                }
            }
        }
        check(&writer, &list, Region::EVERYTHING);
        // SAFETY: as above.
        list.into_iter().for_each(|(_, item)| unsafe { remove(&mut writer, item) });
        prop_assert!(writer.is_empty());
        prop_assert_eq!(tree.classes.load(crate::sync::Relaxed), 0, "empty nodes stay linked");
    }
}

fn churn(writer: &mut Writer<Nothing>, rounds: std::ops::Range<usize>) {
    for round in rounds {
        let item = insert(writer, Region::new(round << 30, 4096));
        // SAFETY: it has just been inserted.
        unsafe { remove(writer, item) };
    }
}

fn nodes(tree: &Tree<Nothing>) -> usize {
    tree.memory.lock().unwrap().nodes.iter().map(super::arena::Arena::len).sum()
}

#[test]
fn memory_is_recycled_although_some_reader_is_always_at_work() {
    let (tree, mut writer) = new_tree();
    let mut guard = tree.read();
    for round in 0..1000 {
        churn(&mut writer, round * 10..round * 10 + 10);
        drop(std::mem::replace(&mut guard, tree.read()));
    }
    assert!(nodes(&tree) < 1000, "{} nodes", nodes(&tree));
}

#[test]
fn nothing_is_recycled_under_a_read_guard() {
    let (tree, mut writer) = new_tree();
    let _guard = tree.read();
    churn(&mut writer, 0..500);
    assert!(nodes(&tree) >= 500 * super::radix::DEPTH, "{} nodes", nodes(&tree));
}
