//! A test call into one of libc's wrappers, to see whether it arrives at the hooks.
//!
//! Its arguments name no memory, so other libraries' hooks on the way have nothing to report. Ours
//! answers it without the kernel.

use std::ffi::c_long;
use std::mem;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed};

use nix::errno::Errno;

use super::calls::Call;
use crate::os::cancel::uncancelled;

/// No system call has this number.
const ARRIVED: c_long = -1;

/// The thread that is making a test call, or zero. Only that thread uses `AWAITED`.
static PROBER: AtomicUsize = AtomicUsize::new(0);
static AWAITED: AtomicI64 = AtomicI64::new(ARRIVED);

fn arguments(number: c_long) -> [usize; 3] {
    match number {
        libc::SYS_madvise => [0, 0, libc::MADV_DONTNEED as usize],
        // No segment has this id, and none is at this address.
        libc::SYS_shmat => [usize::MAX, 0, 0],
        libc::SYS_shmdt => [1, 0, 0],
        _ => [0; 3],
    }
}

/// Async-signal-safe.
fn this_thread() -> usize {
    // SAFETY: it only reads the thread pointer.
    unsafe { libc::pthread_self() as usize }
}

/// Whether a call to `function` reaches [`answer`]. Threads must take turns.
///
/// # Safety
/// `function` stands for libc's wrapper of the system call `number`, or for `syscall()` if that is `None`.
/// It is not `brk`, which has no call without effect.
pub(super) unsafe fn arrives(function: usize, number: Option<c_long>) -> bool {
    let awaited = number.unwrap_or(libc::SYS_munmap);
    let [a, b, c] = arguments(awaited);
    let [a, b, c] = if number.is_some() { [a, b, c] } else { [awaited as usize, a, b] };
    let errno = Errno::last_raw();
    AWAITED.store(awaited, Relaxed);
    PROBER.store(this_thread(), Relaxed);
    // SAFETY: all these functions take integers, in the same registers whether variadic or not, and do
    // nothing with these ones.
    unsafe {
        let function: unsafe extern "C" fn(usize, ...) -> usize = mem::transmute(function);
        // Another library's hook may read a file, which is a cancellation point.
        uncancelled(|| _ = function(a, b, c, 0_usize, 0_usize, 0_usize, 0_usize));
    }
    PROBER.store(0, Relaxed);
    Errno::set_raw(errno);
    AWAITED.load(Relaxed) == ARRIVED
}

/// The result of `call`, if it is the test call. Async-signal-safe.
#[inline]
pub(super) fn answer(call: &Call) -> Option<usize> {
    let prober = PROBER.load(Relaxed);
    if prober == 0 || prober != this_thread() {
        return None;
    }
    // A signal handler or another library's hook may make real calls on this thread meanwhile.
    let number = c_long::from(call.number as i32);
    let [first, second, _] = arguments(number);
    let has_arguments = match number {
        libc::SYS_shmdt => call.args[0] == first,
        libc::SYS_shmat => call.args[0] as i32 == first as i32,
        _ => call.args[..2] == [first, second],
    };
    (has_arguments && AWAITED.compare_exchange(number, ARRIVED, Relaxed, Relaxed).is_ok())
        .then_some(-libc::EINVAL as usize)
}
