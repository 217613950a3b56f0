//! System calls that no hook in libc sees.

use std::ffi::{c_int, c_long, c_void};
use std::ptr;

use nix::errno::Errno;
use nix::libc;

use crate::pages::{ANONYMOUS, READ_WRITE};

pub fn map(len: usize) -> nix::Result<*mut c_void> {
    let args = [0, len, READ_WRITE as usize, ANONYMOUS as usize, usize::MAX, 0];
    // SAFETY: with no address, mmap replaces nothing.
    unsafe { call(libc::SYS_mmap, args) }.map(ptr::with_exposed_provenance_mut)
}

/// # Safety
/// The pages must be the caller's to give up.
pub unsafe fn unmap(start: *mut c_void, len: usize) -> nix::Result<()> {
    // SAFETY: the caller's promise.
    unsafe { call(libc::SYS_munmap, [start.addr(), len, 0, 0, 0, 0]) }.map(drop)
}

/// # Safety
/// Whatever the system call demands.
unsafe fn call(number: c_long, args: [usize; 6]) -> nix::Result<usize> {
    let result: c_long;
    // SAFETY: the caller's promise, and the registers are those of the kernel's ABI.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("syscall", inlateout("rax") number => result, in("rdi") args[0], in("rsi") args[1],
            in("rdx") args[2], in("r10") args[3], in("r8") args[4], in("r9") args[5],
            lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("svc 0", in("x8") number, inlateout("x0") args[0] as c_long => result, in("x1") args[1],
            in("x2") args[2], in("x3") args[3], in("x4") args[4], in("x5") args[5], options(nostack));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        let _ = (number, args);
        result = -c_long::from(libc::ENOSYS);
    }
    usize::try_from(result).map_err(|_| Errno::from_raw(-result as c_int))
}
