//! Where every hooked system call arrives.
//!
//! Async-signal-safe, all of it.

use std::ffi::c_long;

use super::calls::{Call, dispatch};
use super::{patch, probe, wrapper};
use crate::Region;
use crate::monitor::linux::process::Process;
use crate::os::raw;

const NAP_NANOSECONDS: i64 = 100_000;
/// A patcher's wait must end, since a test call may need a lock that it holds. A call that has got that
/// far has left the bytes that the patcher writes.
const MOST_NAPS: usize = 1000;

/// Returns what the kernel would.
pub(super) extern "C" fn enter(call: &Call) -> usize {
    // A forked child may lack the pages of our other statics.
    let Some(process) = Process::current() else { return call.run() };
    if let Some(result) = probe::answer(call) {
        return result;
    }
    let result = dispatch(process, call);
    if c_long::from(call.number as i32) == libc::SYS_mprotect && raw::decode(result).is_ok() {
        notice_patcher(process, call);
    }
    result
}

/// Another library's two `mprotect` calls bracket its write to libc's code. Nothing else shows that it
/// has restored the code and patched it again, although the calls in between went round us.
fn notice_patcher(process: &Process, mprotect: &Call) {
    let [addr, len, protection, ..] = mprotect.args;
    let Some(pages) = Region::new(addr, len).whole_pages(process.page_size) else { return };
    let mut noticed = false;
    for wrapper in wrapper::all() {
        if wrapper.function.code.overlaps(pages) {
            noticed = true;
            if protection as i32 & libc::PROT_WRITE != 0 {
                let mut naps = 0..MOST_NAPS;
                wrapper.exclusion.admit_patcher(|| naps.next().inspect(|_| nap()).is_some());
            } else {
                // On the patcher's own thread, so it cannot be writing. After a failure the proof retries.
                let _ = patch::mend(wrapper);
                // Also now, or a new cache could find neither a patcher nor a doubt, and give up.
                process.observer.doubt_hooks();
                wrapper.exclusion.dismiss_patcher();
            }
        }
    }
    if noticed {
        process.observer.doubt_hooks();
    }
}

fn nap() {
    let mut nap = libc::timespec { tv_sec: 0, tv_nsec: NAP_NANOSECONDS };
    // SAFETY: the kernel only reads the `timespec`.
    let _ = unsafe { raw::call(libc::SYS_nanosleep, [raw::address_of(&mut nap)]) };
}
