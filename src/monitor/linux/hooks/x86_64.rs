//! The hooks' machine code for x86-64.
//!
//! A site is the five-byte instruction just before `syscall`. It becomes a five-byte jump, so a
//! thread is never in the middle of the bytes that change.

use std::arch::{asm, naked_asm};
use std::ffi::c_long;
use std::ptr;

use linux_raw_sys::general::membarrier_cmd::{
    self, MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE,
    MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE,
};

use super::calls::{HOOKED, dispatch};
use crate::Region;
use crate::os::raw;

pub(super) type Jump = [u8; 5];
pub(super) const JUMP_REACH: usize = 1 << 31;

const SYSCALL: [u8; 2] = [0x0f, 0x05];
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
const JUMP_TO_SELF: [u8; 2] = [0xeb, 0xfe];
const CACHE_LINE: usize = 64;

/// `mov $number, %eax`, or in `syscall()` the `mov 8(%rsp), %r9` that loads the last argument.
fn displaced(number: Option<c_long>) -> Jump {
    number.map_or([0x4c, 0x8b, 0x4c, 0x24, 0x08], |number| with_operand(0xb8, number as u32))
}

fn with_operand(opcode: u8, operand: u32) -> [u8; 5] {
    let [a, b, c, d] = operand.to_le_bytes();
    [opcode, a, b, c, d]
}

/// The ways in which other libraries and debuggers take over a function.
pub(super) fn begins_with_jump(code: &[u8]) -> bool {
    let code = code.strip_prefix(&ENDBR64).unwrap_or(code);
    matches!(code, [0xe9 | 0xeb | 0xcc, ..] | [0xff, 0x25, ..] | [0x48 | 0x49, 0xb8..=0xbf, ..])
}

pub(super) fn sites(code: &[u8], number: Option<c_long>) -> Vec<usize> {
    let pattern = [&displaced(number)[..], &SYSCALL].concat();
    (0..code.len()).filter(|&offset| code[offset..].starts_with(&pattern)).collect()
}

pub(super) fn jump(from: usize, to: usize) -> Jump {
    with_operand(0xe9, to.wrapping_sub(from + size_of::<Jump>()) as u32)
}

/// The stub that is to stand at `at`.
pub(super) fn stub(at: usize, site: usize, number: Option<c_long>) -> Vec<u8> {
    let syscall_instruction = site + size_of::<Jump>();
    let mut code = displaced(number).to_vec();
    if number.is_none() {
        // Other calls, such as clone and rt_sigreturn, must be made in place and on an untouched stack.
        for (index, (_, hooked)) in HOOKED.iter().enumerate() {
            let tests_left = HOOKED.len() - 1 - index;
            code.extend(with_operand(0x3d, *hooked as u32)); // cmp $hooked, %eax
            code.extend([0x74, (tests_left * 7 + size_of::<Jump>()) as u8]); // je past the jump back
        }
        code.extend(jump(at + code.len(), syscall_instruction));
    }
    code.extend([0x48, 0x8d, 0x64, 0x24, 0x80]); // lea -128(%rsp), %rsp: skips the red zone
    code.extend([0x49, 0xbb]); // movabs $trampoline, %r11, which `syscall` clobbers too
    code.extend((trampoline as *const ()).addr().to_le_bytes());
    code.extend([0x41, 0xff, 0xd3]); // call *%r11
    code.extend([0x48, 0x8d, 0xa4, 0x24, 0x80, 0, 0, 0]); // lea 128(%rsp), %rsp
    code.extend(jump(at + code.len(), syscall_instruction + SYSCALL.len()));
    code
}

/// Stands in for the `syscall` instruction, so it changes only `rax`, `rcx`, `r11` and the flags.
#[unsafe(naked)]
unsafe extern "C" fn trampoline() {
    naked_asm!(
        "endbr64",
        "push rbp",
        "mov rbp, rsp",
        ".irp register, r9, r8, r10, rdx, rsi, rdi, rax",
        "push \\register",
        ".endr",
        "mov rdi, rsp", // a `Call`
        "sub rsp, 256",
        "and rsp, -16",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        "movaps [rsp + 16 * \\n], xmm\\n",
        ".endr",
        "call {dispatch}",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        "movaps xmm\\n, [rsp + 16 * \\n]",
        ".endr",
        "lea rsp, [rbp - 48]",
        ".irp register, rdi, rsi, rdx, r10, r8, r9, rbp",
        "pop \\register",
        ".endr",
        "ret",
        dispatch = sym dispatch,
    )
}

fn bytes_left_in_line(addr: usize) -> usize {
    CACHE_LINE - addr % CACHE_LINE
}

fn membarrier(command: membarrier_cmd) -> bool {
    // SAFETY: it touches no memory.
    unsafe { raw::call(libc::SYS_membarrier, [command as usize]) }.is_ok()
}

pub(super) fn can_write_jump(site: usize) -> bool {
    let room = bytes_left_in_line(site);
    room >= size_of::<Jump>()
        || (room >= JUMP_TO_SELF.len()
            && membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE))
}

/// # Safety
/// `site` is writable, is a five-byte instruction, and passed [`can_write_jump`].
pub(super) unsafe fn write_jump(site: usize, jump: Jump) {
    let (head, tail) = jump.split_at(bytes_left_in_line(site).min(jump.len()));
    // SAFETY: each write stays in one cache line, and leaves an instruction that is right to run.
    unsafe {
        if !tail.is_empty() {
            // No one store covers two lines, so threads that arrive meanwhile spin on the site.
            store_in_line(site, &JUMP_TO_SELF);
            membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE);
            store_in_line(site + head.len(), tail);
            membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE);
        }
        store_in_line(site, head);
    }
}

/// # Safety
/// The cache line of `addr` is writable, has no other writer, and has room for `bytes`, at most eight.
unsafe fn store_in_line(addr: usize, bytes: &[u8]) {
    let offset = size_of::<u64>().saturating_sub(bytes_left_in_line(addr));
    let word = ptr::with_exposed_provenance_mut::<[u8; 8]>(addr - offset);
    // SAFETY: the word lies in that line, where a locked exchange is atomic at any alignment.
    unsafe {
        let mut value = word.read();
        value[offset..][..bytes.len()].copy_from_slice(bytes);
        asm!("xchg [{}], {}", in(reg) word, inout(reg) u64::from_ne_bytes(value) => _, options(nostack));
    }
}

/// # Safety
/// None here: the processor keeps its instruction cache coherent.
pub(super) unsafe fn sync_instructions(_code: Region) {}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};

    use super::*;

    #[test]
    fn a_wrapper_is_recognised_and_a_patched_one_is_not() {
        let wrapper = [0xf3, 0x0f, 0x1e, 0xfa, 0xb8, 11, 0, 0, 0, 0x0f, 0x05, 0xc3];
        assert!(!begins_with_jump(&wrapper));
        assert_eq!(sites(&wrapper, Some(11)), [4]);
        assert_eq!(sites(&wrapper, Some(9)), []);
        for patch in [
            &[0xe9, 1, 2, 3, 4][..],
            &[0x48, 0xb8, 0],
            &[0x49, 0xbb, 0],
            &[0xf3, 0x0f, 0x1e, 0xfa, 0xff, 0x25],
        ] {
            assert!(begins_with_jump(patch));
        }
    }

    /// Each site returns 1 until it jumps to code that returns 2. A torn write would crash or differ.
    #[test]
    fn sites_are_patched_under_a_running_thread_at_every_alignment() {
        const SPACING: usize = 4 * CACHE_LINE;
        let len = NonZeroUsize::new((CACHE_LINE + 1) * SPACING).unwrap();
        let all = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE | ProtFlags::PROT_EXEC;
        // SAFETY: a new mapping.
        let base = unsafe { mmap_anonymous(None, len, all, MapFlags::MAP_PRIVATE) }
            .unwrap()
            .as_ptr()
            .expose_provenance();
        let returning = |addr: usize, value: u8| {
            // SAFETY: inside the mapping, and a whole function.
            unsafe {
                (addr as *mut [u8; 6]).write([0xb8, value, 0, 0, 0, 0xc3]);
                std::mem::transmute::<usize, extern "C" fn() -> u32>(addr)
            }
        };
        returning(base, 2);
        let sites = (0..CACHE_LINE).map(|offset| base + (offset + 1) * SPACING + offset);
        let patchable: Vec<usize> = sites.filter(|site| can_write_jump(*site)).collect();
        assert!(patchable.len() >= CACHE_LINE - 4);
        for site in patchable {
            let function = returning(site, 1);
            let running = AtomicBool::new(false);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    while function() == 1 {
                        running.store(true, Relaxed);
                    }
                    assert_eq!(function(), 2);
                });
                while !running.load(Relaxed) {
                    std::thread::yield_now();
                }
                // SAFETY: a five-byte `mov` in writable memory.
                unsafe { write_jump(site, jump(site, base)) };
            });
        }
    }
}
