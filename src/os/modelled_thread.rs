//! The library's own threads, as loom's.

use std::ffi::CStr;
use std::io;

pub(crate) struct BareThread(loom::thread::JoinHandle<()>);

// SAFETY: all of a model's threads take turns on one real thread.
unsafe impl Send for BareThread {}

impl BareThread {
    pub(crate) fn spawn(_name: &'static CStr, work: impl Fn() + 'static) -> io::Result<Self> {
        Ok(Self(loom::thread::spawn(work)))
    }

    pub(crate) fn join(self) {
        self.0.join().expect("a panic has already failed the model");
    }
}
