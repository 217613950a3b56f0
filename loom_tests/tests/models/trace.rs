//! The ring through which hooks and requests reach a trace's recorder.

use std::sync::Arc;

use loom::thread;
use pincache::model::Ring;
use pincache_loom_tests::check_large;

#[test]
fn each_record_arrives_whole_and_once_or_is_known_to_be_lost() {
    check_large(|| {
        // Two slots, of which one is taken, so that the producers go round and can find it full.
        let ring = Arc::new(Ring::new(2).unwrap());
        let mut pushed = vec![(ring.push([1; 4]).unwrap(), [1; 4])];
        let producers = [2, 3].map(|word| {
            let ring = ring.clone();
            thread::spawn(move || ring.push([word; 4]).map(|position| (position, [word; 4])))
        });
        let mut taken = Vec::new();
        (0..2).for_each(|_| _ = ring.drain(1, |record| taken.push(record)));
        pushed.extend(producers.into_iter().filter_map(|producer| producer.join().unwrap()));
        assert_eq!(ring.drain(4, |record| taken.push(record)), ring.claimed());
        pushed.sort_unstable();
        assert!(pushed.len() >= 2);
        assert_eq!(taken, pushed.iter().map(|(_, record)| *record).collect::<Vec<_>>());
    });
}
