//! Times the registrar's calls, at a cost that stays small beside theirs.

use std::time::Instant;

use crate::sync::Counter;

/// Hardly any pin is this quick, and reading the clock twice can add a tenth to it.
const TRIVIAL_NANOSECONDS: u64 = 1000;
/// After this many trivial calls in a row, only a sample is timed.
const STREAK: u64 = 64;
/// A prime, so that it keeps step with no pattern of buffers.
const ONE_IN: u64 = 31;

#[derive(Default)]
pub(crate) struct Stopwatch {
    /// The calls since the last one that was seen not to be trivial. It may lose counts.
    streak: Counter,
}

impl Stopwatch {
    /// Adds the time of `call` to `total`. Also gives its nanoseconds, if it was timed.
    #[inline]
    pub(crate) fn time<T>(&self, total: &Counter, call: impl FnOnce() -> T) -> (T, Option<u64>) {
        self.streak.bump();
        let streak = self.streak.get();
        let began = (streak <= STREAK || streak.is_multiple_of(ONE_IN)).then(Instant::now);
        let result = call();
        let nanoseconds = began.map(|began| began.elapsed().as_nanos() as u64);
        if let Some(nanoseconds) = nanoseconds {
            // A sample stands for the calls since the last one too.
            let calls = streak.saturating_sub(STREAK).clamp(1, ONE_IN);
            total.add_shared(nanoseconds.wrapping_mul(calls));
            if nanoseconds > TRIVIAL_NANOSECONDS {
                self.streak.set(0);
            }
        }
        (result, nanoseconds)
    }
}

#[cfg(all(test, not(pincache_loom)))]
mod tests {
    use std::thread::sleep;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_sample_stands_for_the_calls_that_were_not_timed_and_a_slow_one_ends_the_sampling() {
        let (watch, total) = (Stopwatch::default(), Counter::default());
        watch.streak.set(10 * ONE_IN);
        let slow = || watch.time(&total, || sleep(Duration::from_micros(50))).1;
        assert!((1..ONE_IN).all(|_| slow().is_none()));
        let sample = slow().unwrap();
        assert_eq!(total.get(), sample * ONE_IN);
        let later: u64 = (0..2 * STREAK).map(|_| slow().unwrap()).sum();
        assert_eq!(total.get(), sample * ONE_IN + later);
    }
}
