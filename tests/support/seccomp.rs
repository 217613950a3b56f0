//! Really takes a facility away, as a container runtime would. There is no way back, so call
//! these only in a child process. `None` means that the test is skipped.

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::required;

const USERFAULTFD_IOC_NEW: u64 = 0xAA00;
pub const UFFDIO_REGISTER: u64 = 0xC020_AA00;
pub const UFFDIO_WRITEPROTECT: u64 = 0xC018_AA06;
const PROCMAP_QUERY: u64 = 0xC068_6611;
const IORING_REGISTER_CLONE_BUFFERS: u64 = 30;

pub fn block_userfaultfd() -> Option<()> {
    fail(libc::SYS_userfaultfd, vec![], libc::EPERM)?;
    fail_ioctl(USERFAULTFD_IOC_NEW, libc::EPERM)
}

/// Refuses to make code writable, so that libc cannot be patched.
pub fn block_patching() -> Option<()> {
    let writable_code = (libc::PROT_WRITE | libc::PROT_EXEC) as u64;
    let rule = argument_is(2, SeccompCmpOp::MaskedEq(writable_code), writable_code);
    fail(libc::SYS_mprotect, vec![rule], libc::EACCES)
}

/// Makes userfaultfd refuse every range from now on.
pub fn block_watching() -> Option<()> {
    fail_ioctl(UFFDIO_REGISTER, libc::ENOMEM)
}

/// Keeps every thread from sleeping on a descriptor.
pub fn block_polling() -> Option<()> {
    fail(libc::SYS_ppoll, vec![], libc::EPERM)
}

/// Keeps every thread from asking which file a descriptor stands for.
pub fn block_fstat() -> Option<()> {
    fail(libc::SYS_fstat, vec![], libc::EPERM)
}

/// Makes the kernel answer "no event is outstanding" whatever the truth.
pub fn hide_outstanding_events() -> Option<()> {
    fail_ioctl(UFFDIO_WRITEPROTECT, libc::EINVAL)
}

/// Leaves only the text of `/proc/self/maps`, as before Linux 6.11.
pub fn block_mapping_queries() -> Option<()> {
    fail_ioctl(PROCMAP_QUERY, libc::ENOTTY)
}

/// Makes io_uring refuse to copy a buffer table, as an old kernel does.
pub fn block_cloning() -> Option<()> {
    let rule = argument_is(1, SeccompCmpOp::Eq, IORING_REGISTER_CLONE_BUFFERS);
    fail(libc::SYS_io_uring_register, vec![rule], libc::EINVAL)
}

/// Kills this thread at its next system call.
pub fn forbid_system_calls() {
    let harmless = [(libc::SYS_acct, vec![])];
    let program = compile(harmless, SeccompAction::Allow, SeccompAction::KillThread);
    // Leaked, because freeing could be a system call.
    seccompiler::apply_filter(program.leak()).unwrap();
}

/// Installs a filter that changes nothing.
pub fn available() -> Option<()> {
    fail(libc::SYS_acct, vec![], libc::EPERM)
}

fn fail_ioctl(request: u64, errno: i32) -> Option<()> {
    fail(libc::SYS_ioctl, vec![argument_is(1, SeccompCmpOp::Eq, request)], errno)
}

fn fail(call: i64, rules: Vec<SeccompRule>, errno: i32) -> Option<()> {
    let program =
        compile([(call, rules)], SeccompAction::Errno(errno as u32), SeccompAction::Allow);
    required("seccomp", seccompiler::apply_filter_all_threads(&program))
}

fn argument_is(index: u8, comparison: SeccompCmpOp, value: u64) -> SeccompRule {
    let condition = SeccompCondition::new(index, SeccompCmpArgLen::Dword, comparison, value);
    SeccompRule::new(vec![condition.unwrap()]).unwrap()
}

fn compile(
    calls: [(i64, Vec<SeccompRule>); 1],
    matched: SeccompAction,
    others: SeccompAction,
) -> BpfProgram {
    let arch = std::env::consts::ARCH.try_into().unwrap();
    SeccompFilter::new(calls.into(), others, matched, arch).unwrap().try_into().unwrap()
}
