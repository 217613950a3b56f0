//! One thread's buffers: mixed in size and origin, mostly reused and sometimes replaced.
//!
//! The cost of a byte depends much on the size of its transfer. So chance decides the order, but
//! hardly the mix: each buffer keeps its class of size, and all are used and replaced equally often.

use std::io;
use std::ops::{DerefMut, Range};

use crate::pages::Pages;

const BUFFERS: usize = 8;
/// The transfers in a round. One buffer is freed after each round.
const ROUND: usize = 4 * BUFFERS;
const SMALLEST: usize = 1024;
const LARGEST: usize = 512 * 1024;
/// A buffer is up to this much smaller than its class, so that old and new ones overlap unevenly.
const JITTER: f64 = 0.1;
/// Stands in for a higher memlock limit, so that many threads do not take gigabytes.
const AMPLE_LIMIT: u64 = 256 << 20;

struct Buffer {
    memory: Box<dyn DerefMut<Target = [u8]>>,
    aligned: Range<usize>,
    is_mapped: bool,
}

pub struct Pool {
    buffers: [Option<Buffer>; BUFFERS],
    /// The buffers that are still to be used in this round.
    order: Vec<usize>,
    next_to_free: usize,
    largest: usize,
    alignment: usize,
    random: fastrand::Rng,
}

impl Pool {
    /// Buffers of up to `largest` bytes, rounded up. `alignment` is at most a page, and holds for their
    /// addresses and lengths.
    pub fn new(largest: usize, alignment: usize, seed: usize) -> Self {
        Self {
            buffers: Default::default(),
            order: Vec::with_capacity(ROUND),
            next_to_free: seed % BUFFERS,
            largest,
            alignment,
            random: fastrand::Rng::with_seed(seed as u64),
        }
    }

    /// The largest buffer that lets all threads hold one at once under `memlock_limit`, with room
    /// for merged registrations, which can be four times the request.
    pub fn largest_buffer(memlock_limit: Option<u64>, threads: usize) -> usize {
        let share = memlock_limit.unwrap_or(u64::MAX).min(AMPLE_LIMIT) / (8 * threads as u64);
        share.clamp(SMALLEST as u64, LARGEST as u64) as usize
    }

    /// The next buffer of this round, or `None` if it is time to [`renew`](Self::renew).
    pub fn pick(&mut self) -> Option<&mut [u8]> {
        let buffer = self.buffers[self.order.pop()?].as_mut()?;
        Some(&mut buffer.memory[buffer.aligned.clone()])
    }

    /// Replaces one buffer, or at first allocates all, and starts a round.
    pub fn renew(&mut self) -> io::Result<()> {
        // The old buffer is freed first, so that the new one can get its address.
        let was_mapped = self.buffers[self.next_to_free].take().map(|old| old.is_mapped);
        self.next_to_free = (self.next_to_free + 1) % BUFFERS;
        for index in 0..BUFFERS {
            if self.buffers[index].is_none() {
                let is_mapped = was_mapped.map_or_else(|| self.random.bool(), |was| !was);
                self.buffers[index] = Some(self.allocate(index, is_mapped)?);
            }
        }
        self.order.extend((0..ROUND).map(|turn| turn % BUFFERS));
        self.random.shuffle(&mut self.order);
        Ok(())
    }

    fn allocate(&mut self, class: usize, is_mapped: bool) -> io::Result<Buffer> {
        // The classes are a constant factor apart.
        let ratio = self.largest as f64 / SMALLEST as f64;
        let size = SMALLEST as f64 * ratio.powf(class as f64 / (BUFFERS - 1) as f64);
        let len = (size * (1.0 - JITTER * self.random.f64())) as usize;
        let len = len.clamp(SMALLEST, self.largest).next_multiple_of(self.alignment);
        let memory: Box<dyn DerefMut<Target = [u8]>> = if is_mapped {
            Box::new(Pages::anonymous(len)?)
        } else {
            Box::new(vec![0; len + self.alignment - 1])
        };
        let start = memory.as_ptr().align_offset(self.alignment);
        Ok(Buffer { memory, aligned: start..start + len, is_mapped })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_round_has_aligned_buffers_and_about_the_same_bytes() {
        let mut pool = Pool::new(LARGEST, 4096, 1);
        let mut round = || {
            pool.renew().unwrap();
            let mut bytes = 0;
            while let Some(buffer) = pool.pick() {
                assert_eq!((buffer.as_ptr().addr() % 4096, buffer.len() % 4096), (0, 0));
                assert!((1..=LARGEST).contains(&buffer.len()));
                bytes += buffer.len();
            }
            bytes as f64
        };
        let first = round();
        assert!((0..100).all(|_| (round() / first - 1.0).abs() < 1.5 * JITTER));
    }
}
