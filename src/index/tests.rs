//! The tree against a list.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::entry::Key;
use super::state::Life;
use super::{EntryRef, Tree, TreeWriter};
use crate::{Access, Region};

#[derive(Clone, Debug)]
enum Step {
    Publish(Region),
    Unlink(prop::sample::Index),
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
        3 => region().prop_map(Step::Publish),
        3 => any::<prop::sample::Index>().prop_map(Step::Unlink),
        2 => region().prop_map(Step::Query),
        2 => any::<(prop::sample::Index, usize, usize)>().prop_map(|(index, a, b)| Step::QueryInside(index, a, b)),
    ]
}

fn publish(writer: &mut TreeWriter, tree: &Tree, region: Region) -> EntryRef {
    let key = Key { region, access: Access::LOCAL_READ, identity: None };
    writer.publish(tree, key, Life::Cached)
}

fn check(tree: &Tree, list: &[(Region, EntryRef)], query: Region) {
    let mut found = Vec::new();
    tree.for_each_overlapping(query, |entry| found.push(entry.as_ptr()));
    let overlapping = list.iter().filter(|(region, _)| region.overlaps(query));
    let mut expected: Vec<_> = overlapping.map(|(_, entry)| entry.as_ptr()).collect();
    found.sort();
    expected.sort();
    assert_eq!(found, expected, "overlapping {query}");

    let covering = tree.find_covering(query.addr(), query.end(), |_| true);
    let mut candidates = list.iter().filter(|(region, _)| region.covers(query));
    match covering {
        Some(found) => assert!(candidates.any(|(_, entry)| *entry == found)),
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
        let (tree, mut writer) = (Tree::new(), TreeWriter::new(std::ptr::null()));
        let mut list = Vec::new();
        for step in steps {
            match step {
                Step::Publish(region) => list.push((region, publish(&mut writer, &tree, region))),
                Step::Query(region) => check(&tree, &list, region),
                _ if list.is_empty() => {}
                Step::Unlink(index) => {
                    writer.unlink(&tree, list.swap_remove(index.index(list.len())).1);
                    let _ = writer.recycle(&tree);
                }
                Step::QueryInside(index, a, b) => {
                    let whole = index.get(&list).0;
                    let skip = a % whole.len();
                    check(&tree, &list, Region::new(whole.addr() + skip, 1 + b % (whole.len() - skip)));
                }
            }
        }
        check(&tree, &list, Region::EVERYTHING);
        list.into_iter().for_each(|(_, entry)| writer.unlink(&tree, entry));
        prop_assert!(writer.is_empty());
        prop_assert_eq!(tree.classes.load(crate::sync::Relaxed), 0, "empty nodes stay linked");
    }
}

fn churn(tree: &Tree, writer: &mut TreeWriter, rounds: std::ops::Range<usize>) {
    for round in rounds {
        let entry = publish(writer, tree, Region::new(round << 30, 4096));
        writer.unlink(tree, entry);
        let _ = writer.recycle(tree);
    }
}

fn nodes(tree: &Tree) -> usize {
    tree.memory.lock().unwrap().nodes.len()
}

#[test]
fn memory_is_recycled_although_some_walk_is_always_in_progress() {
    let (tree, mut writer) = (Tree::new(), TreeWriter::new(std::ptr::null()));
    let mut walk = tree.walk();
    for round in 0..1000 {
        churn(&tree, &mut writer, round * 10..round * 10 + 10);
        drop(std::mem::replace(&mut walk, tree.walk()));
    }
    assert!(nodes(&tree) < 1000, "{} nodes", nodes(&tree));
}

#[test]
fn nothing_is_recycled_under_a_walk() {
    let (tree, mut writer) = (Tree::new(), TreeWriter::new(std::ptr::null()));
    let _walk = tree.walk();
    churn(&tree, &mut writer, 0..500);
    assert!(nodes(&tree) >= 500 * super::tree::DEPTH, "{} nodes", nodes(&tree));
}
