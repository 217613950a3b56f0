//! Puts threads in a chosen order.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

/// Waits until `condition` holds. The deadline is only there to turn a hang into a failure.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Polls a future once, runs `meanwhile`, and polls it again only when it has been woken.
#[track_caller]
pub fn block_on<T>(future: impl Future<Output = T>, meanwhile: impl FnOnce()) -> T {
    #[derive(Default)]
    struct Flag(AtomicBool);
    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, SeqCst);
        }
    }

    let (mut future, flag) = (pin!(future), Arc::<Flag>::default());
    let mut poll = || future.as_mut().poll(&mut Context::from_waker(&Waker::from(flag.clone())));
    let first = poll();
    meanwhile();
    if let Poll::Ready(output) = first {
        return output;
    }
    eventually("the future is woken", || flag.0.load(SeqCst));
    let Poll::Ready(output) = poll() else { panic!("woken for nothing") };
    output
}

/// Runs `work(0)` to `work(threads - 1)` at the same time.
pub fn in_parallel<T: Send>(threads: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (start, work) = (&Barrier::new(threads), &work);
    thread::scope(|scope| {
        let spawn = |index| {
            scope.spawn(move || {
                start.wait();
                work(index)
            })
        };
        let workers: Vec<_> = (0..threads).map(spawn).collect();
        workers.into_iter().map(|worker| worker.join().unwrap()).collect()
    })
}

/// Stops threads, typically inside a backend call, until the test opens it.
#[derive(Default)]
pub struct Gate {
    arrivals: AtomicUsize,
    open: AtomicBool,
}

impl Gate {
    pub fn closed() -> Arc<Self> {
        Arc::default()
    }

    /// Blocks until the gate is open, and returns how many threads came earlier.
    pub fn pass(&self) -> usize {
        let earlier = self.arrivals.fetch_add(1, SeqCst);
        eventually("the gate opens", || self.open.load(SeqCst));
        earlier
    }

    #[track_caller]
    pub fn await_arrivals(&self, threads: usize) {
        eventually("threads reach the gate", || self.arrivals.load(SeqCst) >= threads);
    }

    pub fn open(&self) {
        self.open.store(true, SeqCst);
    }

    /// Opens once other threads have had time to run into whoever is waiting. A thread that is
    /// late only makes the test easier to pass.
    pub fn open_after_a_pause(&self) {
        thread::sleep(Duration::from_millis(50));
        self.open();
    }
}

/// Runs `work` while `threads` other threads repeat `load`.
pub fn under_load<T>(threads: usize, load: impl Fn(usize) + Sync, work: impl FnOnce() -> T) -> T {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }

    let (stopped, started, load) = (&AtomicBool::new(false), &Barrier::new(threads + 1), &load);
    thread::scope(|scope| {
        let _stop = StopOnDrop(stopped);
        for index in 0..threads {
            scope.spawn(move || {
                started.wait();
                while !stopped.load(SeqCst) {
                    load(index);
                }
            });
        }
        started.wait();
        work()
    })
}
