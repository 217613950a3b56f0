//! A bounded queue with many producers and one consumer, in which nobody ever waits.
//!
//! It is Vyukov's array queue, but a producer that finds no room gives up, where the usual ones spin until
//! the consumer has left its slot. So a hook may push, even one that has interrupted a push.

use std::array;

use crossbeam_utils::CachePadded;

use crate::sync::{Acquire, AtomicU64, Relaxed, Release, zeroed_words};

const WORDS: usize = 4;

/// A queue of four words at a time.
pub struct Ring {
    /// A slot's first word is zero until its others have been written.
    words: Box<[AtomicU64]>,
    /// How many slots have ever been claimed, and how many of them emptied again.
    claimed: CachePadded<AtomicU64>,
    emptied: CachePadded<AtomicU64>,
}

impl Ring {
    /// `slots` is a power of two. `None` if there is no memory.
    pub fn new(slots: usize) -> Option<Self> {
        let zero = || CachePadded::new(AtomicU64::new(0));
        Some(Self { words: zeroed_words(slots * WORDS)?, claimed: zero(), emptied: zero() })
    }

    fn slot(&self, position: u64) -> &[AtomicU64] {
        &self.words[(position as usize).wrapping_mul(WORDS) & (self.words.len() - 1)..][..WORDS]
    }

    /// Tells how many came before `item`, whose first word is not zero. `None` if there is no room.
    /// Async-signal-safe.
    pub fn push(&self, item: [u64; WORDS]) -> Option<u64> {
        let slots = (self.words.len() / WORDS) as u64;
        // Acquire pairs with `drain`, which has then done with the slot.
        let claim = |claimed| (claimed < self.emptied.load(Acquire) + slots).then_some(claimed + 1);
        let position = self.claimed.fetch_update(Relaxed, Relaxed, claim).ok()?;
        let slot = self.slot(position);
        (1..WORDS).for_each(|word| slot[word].store(item[word], Relaxed));
        // Release pairs with `drain`, and publishes the other words.
        slot[0].store(item[0], Release);
        Some(position)
    }

    /// How many have been pushed, or are being pushed.
    pub fn claimed(&self) -> u64 {
        self.claimed.load(Relaxed)
    }

    /// Takes up to `most`, as far as the first that is not yet whole. Tells how many have ever been taken.
    /// Only one thread may call it.
    pub fn drain(&self, most: usize, mut take: impl FnMut([u64; WORDS])) -> u64 {
        let mut position = self.emptied.load(Relaxed);
        for _ in 0..most {
            let slot = self.slot(position);
            let first = slot[0].load(Acquire);
            if first == 0 {
                break;
            }
            take(array::from_fn(|word| if word == 0 { first } else { slot[word].load(Relaxed) }));
            slot[0].store(0, Relaxed);
            position += 1;
        }
        self.emptied.store(position, Release);
        position
    }
}
