//! Where every hooked system call arrives.
//!
//! Async-signal-safe, all of it.

use std::ffi::c_long;

use super::calls::{Call, dispatch};
use super::{probe, wrapper};
use crate::monitor::linux::process::Process;

/// Returns what the kernel would.
pub(super) extern "C" fn enter(call: &Call) -> usize {
    if let Some(result) = probe::answer(call) {
        return result;
    }
    let result = dispatch(call);
    if c_long::from(call.number as i32) == libc::SYS_mprotect {
        notice_patcher(call.args[0], call.args[1]);
    }
    result
}

/// A library that restores libc's code and later patches it again leaves the same bytes as before,
/// although the calls in between went round us. Only its `mprotect` shows that.
fn notice_patcher(addr: usize, len: usize) {
    let Some(process) = Process::current() else { return };
    let end = addr.saturating_add(len).saturating_add(process.page_size - 1);
    let end = end & !(process.page_size - 1);
    let mut code = wrapper::all().iter().map(|wrapper| wrapper.function.code);
    if code.any(|code| addr < code.end() && code.addr() < end) {
        process.observer.doubt_hooks();
    }
}
