//! A word that a thread can sleep on. Under loom a mutex and a condition variable play the kernel.

use std::time::Duration;

use crate::sync::AtomicU32;

#[derive(Default)]
pub(crate) struct Futex {
    pub(crate) word: AtomicU32,
    #[cfg(pincache_loom)]
    queue: (crate::sync::Mutex<()>, crate::sync::Condvar),
}

#[cfg(not(pincache_loom))]
impl Futex {
    /// Sleeps if the word is `expected`, until a wake or the timeout. It can also end early.
    pub(crate) fn wait(&self, expected: u32, timeout: Option<Duration>) {
        let mut timeout = timeout.map(|timeout| libc::timespec {
            tv_sec: timeout.as_secs().try_into().unwrap_or(i64::MAX),
            tv_nsec: timeout.subsec_nanos().into(),
        });
        let timeout = timeout.as_mut().map_or(0, super::raw::address_of);
        // SAFETY: the timeout is null or a `timespec`.
        unsafe { self.call(libc::FUTEX_WAIT, expected, timeout) };
    }

    /// Wakes one sleeper. Async-signal-safe.
    pub(crate) fn wake(&self) {
        // SAFETY: this operation takes no timeout.
        unsafe { self.call(libc::FUTEX_WAKE, 1, 0) };
    }

    /// # Safety
    /// `timeout` is what `operation` expects.
    unsafe fn call(&self, operation: i32, value: u32, timeout: usize) {
        let word = self.word.as_ptr().expose_provenance();
        let args = [word, (operation | libc::FUTEX_PRIVATE_FLAG) as usize, value as usize, timeout];
        // SAFETY: the caller's promise, and the word is an aligned `u32`.
        let _ = unsafe { super::raw::call(libc::SYS_futex, args) };
    }
}

#[cfg(pincache_loom)]
impl Futex {
    /// Any timeout but the longest is over at once.
    pub(crate) fn wait(&self, expected: u32, timeout: Option<Duration>) {
        if timeout.is_none_or(|timeout| timeout == Duration::MAX) {
            let queue = crate::sync::lock(&self.queue.0);
            if self.word.load(crate::sync::Relaxed) == expected {
                drop(self.queue.1.wait(queue));
            }
        }
    }

    pub(crate) fn wake(&self) {
        let _queue = crate::sync::lock(&self.queue.0);
        self.queue.1.notify_one();
    }
}
