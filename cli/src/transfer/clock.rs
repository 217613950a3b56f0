//! CPU time, in nanoseconds. It is signed, since differences of noisy readings can be below zero.

use nix::sys::time::{TimeSpec, TimeValLike};
use nix::time::ClockId;

fn read(clock: ClockId) -> i64 {
    clock.now().as_ref().map(TimeSpec::num_nanoseconds).expect("Linux has CPU-time clocks")
}

pub fn of_this_thread() -> i64 {
    read(ClockId::CLOCK_THREAD_CPUTIME_ID)
}

/// What all other threads have used, dead or alive. io_uring's workers are among them.
pub fn of_other_threads() -> i64 {
    read(ClockId::CLOCK_PROCESS_CPUTIME_ID) - of_this_thread()
}

/// Does `work`, and adds the time that this thread spent on it to `total`.
pub fn charge<R>(total: &mut i64, work: impl FnOnce() -> R) -> R {
    // A reading is a system call, and costs as much as a small transfer. Two in a row tell how much.
    let (before, start) = (of_this_thread(), of_this_thread());
    let result = work();
    *total += (of_this_thread() - start) - (start - before);
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_of_a_thread_that_has_ended_is_still_counted() {
        let before = of_other_threads();
        let spin = || std::iter::repeat_with(of_this_thread).find(|&spent| spent > 20_000_000);
        let spent = std::thread::spawn(spin).join().unwrap().unwrap();
        // Half, because the two readings in `of_other_threads` are not taken at once.
        assert!(of_other_threads() - before > spent / 2);
    }
}
