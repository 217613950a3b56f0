//! Hooks in glibc's memory calls.
//!
//! In each wrapper the system call is replaced by a jump to a stub, and the stub has `calls` make the
//! system call instead. glibc's own `free`, `realloc` and trims go through these wrappers, which is
//! why interposing symbols would not do.
//!
//! A wrapper's first instruction is left to others. Debuggers put breakpoints there. UCX, Open MPI and
//! libfabric put a jump there, to a replacement that ends in libc's `syscall()`, which we hook too. So
//! who has patched what does not matter, only whether a call arrives, and `proof` tests that.

cfg_if::cfg_if! {
    if #[cfg(all(
        target_env = "gnu",
        not(target_feature = "crt-static"),
        any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little")),
    ))] {
        #[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
        #[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
        mod arch;
        mod calls;
        mod entry;
        mod function;
        mod patch;
        mod piecewise;
        mod probe;
        mod proof;
        mod start;
        mod wrapper;
        #[cfg(target_arch = "x86_64")]
        mod x86_decode;

        pub(super) use start::start;
    } else {
        impl crate::monitor::patches::Patches for super::system::Linux {}

        pub(super) fn start(_: &super::process::Process) -> Result<(), String> {
            Err("they need a dynamically linked glibc on x86-64 or aarch64".into())
        }
    }
}
