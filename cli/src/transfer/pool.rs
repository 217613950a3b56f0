//! One thread's buffers: mixed in size and origin, mostly reused and sometimes replaced.

use std::io;
use std::ops::DerefMut;

use crate::pages::Pages;

const BUFFERS: usize = 8;
/// A buffer is freed after this many uses, on average.
const MEAN_USES: u32 = 32;
const SMALLEST: usize = 1024;
const LARGEST: usize = 512 * 1024;

type Buffer = Box<dyn DerefMut<Target = [u8]>>;

pub struct Pool {
    buffers: [Option<Buffer>; BUFFERS],
    largest: usize,
    random: fastrand::Rng,
}

impl Pool {
    pub fn new(largest: usize, seed: u64) -> Self {
        Self { buffers: Default::default(), largest, random: fastrand::Rng::with_seed(seed) }
    }

    /// The largest buffer that lets all threads hold one at once under `memlock_limit`, with room
    /// for merged registrations, which can be four times the request.
    pub fn largest_buffer(memlock_limit: Option<u64>, threads: usize) -> usize {
        let share = memlock_limit.map_or(u64::MAX, |limit| limit / (8 * threads as u64));
        share.clamp(SMALLEST as u64, LARGEST as u64) as usize
    }

    pub fn pick(&mut self) -> io::Result<&mut [u8]> {
        let index = self.random.usize(..BUFFERS);
        // The old buffer is freed first, so that the new one can get its address.
        let kept = self.buffers[index].take().filter(|_| self.random.u32(..MEAN_USES) != 0);
        let buffer = kept.map_or_else(|| self.allocate(), Ok)?;
        Ok(self.buffers[index].insert(buffer))
    }

    fn allocate(&mut self) -> io::Result<Buffer> {
        // Every power of two is equally likely.
        let ratio = self.largest as f64 / SMALLEST as f64;
        let len = (SMALLEST as f64 * ratio.powf(self.random.f64())) as usize;
        Ok(if self.random.bool() {
            Box::new(vec![0; len])
        } else {
            Box::new(Pages::anonymous(len)?)
        })
    }
}
