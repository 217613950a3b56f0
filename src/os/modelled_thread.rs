//! The library's own threads, as loom's.

use std::ffi::CStr;
use std::io;

pub(crate) const REGISTRAR_STACK: usize = 0;

pub(crate) struct BareThread(loom::thread::JoinHandle<()>);

// SAFETY: all of a model's threads take turns on one real thread.
unsafe impl Send for BareThread {}

impl BareThread {
    pub(crate) fn spawn(name: &'static CStr, work: impl Fn() + 'static) -> io::Result<Self> {
        Self::spawn_with_stack(name, 0, work)
    }

    pub(crate) fn spawn_with_stack(
        _name: &'static CStr,
        _stack: usize,
        work: impl Fn() + 'static,
    ) -> io::Result<Self> {
        Ok(Self(loom::thread::spawn(work)))
    }

    pub(crate) fn join(self) {
        self.0.join().expect("a panic has already failed the model");
    }
}

/// Tells a thread from all others, even from one that starts after it has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ThreadId(loom::thread::ThreadId);

impl ThreadId {
    pub(crate) fn current() -> Self {
        Self(loom::thread::current().id())
    }
}
