//! System calls that bypass libc: they pass no hook, leave `errno` alone, and cannot be cancelled.
//!
//! Async-signal-safe, all of it.

use std::ffi::{CStr, c_long};

/// Makes a system call, and returns what the kernel did: a value, or a negated `errno`.
///
/// # Safety
/// That of the call itself.
#[inline]
pub(crate) unsafe fn syscall(number: usize, args: [usize; 6]) -> usize {
    let result;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the kernel's calling convention; the rest is the caller's promise.
    unsafe {
        std::arch::asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") args[0], in("rsi") args[1], in("rdx") args[2],
            in("r10") args[3], in("r8") args[4], in("r9") args[5],
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!(
            "svc 0",
            in("x8") number,
            inlateout("x0") args[0] => result,
            in("x1") args[1], in("x2") args[2], in("x3") args[3], in("x4") args[4], in("x5") args[5],
            options(nostack),
        );
    }
    // There are no hooks on other processors, so libc will do.
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        let [a, b, c, d, e, f] = args;
        // SAFETY: the caller's promise.
        result = match unsafe { libc::syscall(number as c_long, a, b, c, d, e, f) } {
            -1 => -nix::errno::Errno::last_raw() as usize,
            value => value as usize,
        };
    }
    result
}

/// Splits what [`syscall`] returned into a value or an `errno`.
pub(crate) fn decode(result: usize) -> Result<usize, i32> {
    match result as isize {
        error @ -4095..0 => Err(-error as i32),
        _ => Ok(result),
    }
}

/// # Safety
/// That of the call itself.
#[inline]
pub(crate) unsafe fn call<const N: usize>(number: c_long, given: [usize; N]) -> Result<usize, i32> {
    let mut args = [0; 6];
    args[..N].copy_from_slice(&given);
    // SAFETY: the caller's promise.
    decode(unsafe { syscall(number as usize, args) })
}

/// A descriptor that is closed without libc.
pub(crate) struct Fd(pub(crate) usize);

impl Fd {
    pub(crate) fn open(path: &CStr, access: i32) -> Result<Self, i32> {
        let flags = (access | libc::O_CLOEXEC) as usize;
        let args = [libc::AT_FDCWD as usize, path.as_ptr().expose_provenance(), flags];
        // SAFETY: the kernel only reads the path.
        unsafe { call(libc::SYS_openat, args) }.map(Self)
    }

    /// # Safety
    /// `request` takes a pointer to a `T`, and touches no memory but what that describes.
    pub(crate) unsafe fn ioctl<T>(&self, request: usize, argument: &mut T) -> Result<usize, i32> {
        // SAFETY: the caller's promise.
        unsafe { call(libc::SYS_ioctl, [self.0, request, address_of(argument)]) }
    }

    /// Reads into `buffer`, and tells how many bytes came.
    ///
    /// # Safety
    /// Any bytes are a valid `T`.
    pub(crate) unsafe fn read<T: Copy>(&self, buffer: &mut [T]) -> Result<usize, i32> {
        let len = size_of_val(buffer);
        // SAFETY: the kernel writes at most `len` bytes.
        unsafe { call(libc::SYS_read, [self.0, address_of(buffer), len]) }
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        let _ = unsafe { call(libc::SYS_close, [self.0]) };
    }
}

/// An address through which the kernel may write.
pub(crate) fn address_of<T: ?Sized>(value: &mut T) -> usize {
    std::ptr::from_mut(value).expose_provenance()
}
