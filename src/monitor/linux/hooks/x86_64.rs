//! The hooks' machine code for x86-64.
//!
//! A site is the `syscall` instruction. It has room only for a short jump, which leads to a *relay*: a
//! long jump in padding nearby. Where that will not do, the site is the five-byte instruction before
//! `syscall`. That one must not be the function's first, because the kernel removes a uprobe by putting
//! back the first byte from libc's file, which would ruin a jump.

use std::arch::{asm, naked_asm};
use std::ffi::c_long;
use std::ptr;

use linux_raw_sys::general::membarrier_cmd::{
    self, MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE,
    MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE,
};

use super::entry::enter;
use super::function::{ALIGNMENT, Function, intercepted};
use super::wrapper::{Edit, Site};
use super::x86_decode::{Role, decode};
use crate::Region;
use crate::os::raw;

pub(super) const JUMP_REACH: usize = 1 << 31;

const SHORT_JUMP_LEN: usize = 2;
const JUMP_LEN: usize = 5;
const ENDBR64_LEN: usize = 4;
const JUMP_TO_SELF: [u8; 2] = [0xeb, 0xfe];
const CACHE_LINE: usize = 64;

/// `mov $number, %eax`, or in `syscall()` the `mov 8(%rsp), %r9` that loads the last argument.
fn last_load(number: Option<c_long>) -> [u8; JUMP_LEN] {
    number.map_or([0x4c, 0x8b, 0x4c, 0x24, 0x08], |number| with_operand(0xb8, number as u32))
}

fn with_operand(opcode: u8, operand: u32) -> [u8; 5] {
    let [a, b, c, d] = operand.to_le_bytes();
    [opcode, a, b, c, d]
}

fn jump(from: usize, to: usize) -> Edit {
    let distance = to.wrapping_sub(from + JUMP_LEN) as u32;
    Edit { addr: from, bytes: with_operand(0xe9, distance).into() }
}

fn short_jump(from: usize, to: usize) -> Option<Edit> {
    let distance = i8::try_from(to.wrapping_sub(from + SHORT_JUMP_LEN) as isize).ok()?;
    Some(Edit { addr: from, bytes: vec![0xeb, distance as u8] })
}

/// Each instruction of `code`, which stands at `start`, up to the first that is not known.
fn instructions(start: usize, code: &[u8]) -> impl Iterator<Item = (Region, Role)> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        let (len, role) = decode(&code[offset..])?;
        offset += len;
        Some((Region::new(start + offset - len, len), role))
    })
}

/// The runs of no-ops that nothing runs: after each `ret` or `jmp`, after the function, and before it.
fn padding(function: &Function) -> Vec<Region> {
    let start = function.code.addr();
    let mut runs = Vec::new();
    let mut run_start = None;
    for (at, role) in instructions(start, function.original_from(start)) {
        match (role, run_start) {
            (Role::Nop, Some(from)) => {
                runs.pop_if(|run: &mut Region| run.addr() == from);
                runs.push(Region::between(from, at.end()));
            }
            _ => {
                run_start =
                    (role == Role::Exit || at.end() == function.code.end()).then(|| at.end())
            }
        }
    }
    // Code cannot be decoded backwards, but a long no-op's opcode is not mistaken for anything else.
    let is_padding = |run: &Region| {
        let code = &function.original_from(run.addr())[..run.len()];
        let nops = instructions(run.addr(), code).take_while(|(_, role)| *role == Role::Nop);
        code.starts_with(&[0x0f, 0x1f]) && nops.last().is_some_and(|(at, _)| at.end() == start)
    };
    let before = (JUMP_LEN..ALIGNMENT).rev().map(|len| Region::new(start - len, len));
    runs.extend(before.into_iter().find(is_padding));
    runs
}

/// Chooses the sites and their relays, and writes their stubs.
pub(super) struct Planner {
    base: usize,
    stubs: Vec<u8>,
    /// Neighbouring functions share the padding between them.
    relays: Vec<usize>,
}

impl Planner {
    /// The stubs are to stand at `base`.
    pub(super) fn new(base: usize) -> Self {
        Self { base, stubs: Vec::new(), relays: Vec::new() }
    }

    pub(super) fn stubs(&self) -> &[u8] {
        &self.stubs
    }

    fn here(&self) -> usize {
        self.base + self.stubs.len()
    }

    /// A site for every `syscall` instruction in the function, or `None`.
    pub(super) fn divert(&mut self, function: &Function) -> Option<Vec<Site>> {
        let start = function.code.addr();
        let code = &function.original_from(start)[..function.code.len()];
        let all: Vec<_> = instructions(start, code).collect();
        if all.last()?.0.end() != function.code.end() || all[0].1 == Role::Syscall {
            return None;
        }
        let mut sites = Vec::new();
        for pair in all.windows(2).filter(|pair| pair[1].1 == Role::Syscall) {
            let (before, syscall) = (pair[0].0, pair[1].0);
            let site = self.at_syscall(function, syscall);
            sites.push(site.or_else(|| self.before_syscall(function, before))?);
            self.call_trampoline(syscall.end());
        }
        Some(sites)
    }

    fn at_syscall(&mut self, function: &Function, syscall: Region) -> Option<Site> {
        // Threads sleep in `syscall()`. They must do so in libc, where their stacks can be unwound.
        if function.number.is_none() || bytes_left_in_line(syscall.addr()) < SHORT_JUMP_LEN {
            return None;
        }
        let (to_relay, relay) = padding(function)
            .into_iter()
            .flat_map(|run| run.addr()..run.end().saturating_sub(JUMP_LEN - 1))
            .filter(|addr| self.relays.iter().all(|taken| taken.abs_diff(*addr) >= JUMP_LEN))
            .find_map(|addr| Some((short_jump(syscall.addr(), addr)?, addr)))?;
        self.relays.push(relay);
        Some(Site { jump: to_relay, relay: Some(jump(relay, self.here())) })
    }

    fn before_syscall(&mut self, function: &Function, load: Region) -> Option<Site> {
        let expected = last_load(function.number);
        if function.original_from(load.addr())[..load.len()] != expected
            || load.addr() <= function.code.addr() + ENDBR64_LEN
            || !can_write_jump(load.addr())
        {
            return None;
        }
        let site = Site { jump: jump(load.addr(), self.here()), relay: None };
        self.stubs.extend(expected);
        if function.number.is_none() {
            // Other calls, such as clone and rt_sigreturn, must be made in place and on an untouched stack.
            for (index, (_, number)) in intercepted().enumerate() {
                let tests_left = intercepted().count() - 1 - index;
                self.stubs.extend(with_operand(0x3d, number as u32)); // cmp $number, %eax
                self.stubs.extend([0x74, (tests_left * 7 + JUMP_LEN) as u8]); // je past the jump back
            }
            self.stubs.extend(jump(self.here(), load.end()).bytes);
        }
        Some(site)
    }

    fn call_trampoline(&mut self, resume: usize) {
        self.stubs.extend([0x48, 0x8d, 0x64, 0x24, 0x80]); // lea -128(%rsp), %rsp: skips the red zone
        self.stubs.extend([0x49, 0xbb]); // movabs $trampoline, %r11, which `syscall` clobbers too
        self.stubs.extend((trampoline as *const ()).addr().to_le_bytes());
        self.stubs.extend([0x41, 0xff, 0xd3]); // call *%r11
        self.stubs.extend([0x48, 0x8d, 0xa4, 0x24, 0x80, 0, 0, 0]); // lea 128(%rsp), %rsp
        self.stubs.extend(jump(self.here(), resume).bytes);
    }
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
        "call {enter}",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        "movaps xmm\\n, [rsp + 16 * \\n]",
        ".endr",
        "lea rsp, [rbp - 48]",
        ".irp register, rdi, rsi, rdx, r10, r8, r9, rbp",
        "pop \\register",
        ".endr",
        "ret",
        enter = sym enter,
    )
}

fn bytes_left_in_line(addr: usize) -> usize {
    CACHE_LINE - addr % CACHE_LINE
}

fn membarrier(command: membarrier_cmd) -> bool {
    // SAFETY: it touches no memory.
    unsafe { raw::call(libc::SYS_membarrier, [command as usize]) }.is_ok()
}

fn can_write_jump(site: usize) -> bool {
    let room = bytes_left_in_line(site);
    room >= JUMP_LEN
        || (room >= JUMP_TO_SELF.len()
            && membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE))
}

/// # Safety
/// It is the jump of one of the planner's sites, which is writable.
pub(super) unsafe fn write_jump(jump: &Edit) {
    let (site, jump) = (jump.addr, &jump.bytes);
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

    /// The offsets of the jump and the relay of each site, in a `munmap` that starts at `start`.
    fn plan(start: usize, code: &[&[u8]]) -> Option<Vec<(usize, Option<isize>)>> {
        let function = Function::made_up(start, &code.concat());
        let sites = Planner::new(1 << 20).divert(&function)?;
        let relay = |site: &Site| Some(site.relay.as_ref()?.addr.wrapping_sub(start) as isize);
        Some(sites.iter().map(|site| (site.jump.addr - start, relay(site))).collect())
    }

    const LOAD: &[u8] = &[0xb8, 11, 0, 0, 0];
    const SYSCALL: &[u8] = &[0x0f, 0x05];
    const NOP: &[u8] = &[0x0f, 0x1f, 0x44, 0, 0];
    const RET: &[u8] = &[0xc3];

    #[test]
    fn every_syscall_instruction_gets_a_site_or_the_function_is_refused() {
        let both = plan(4096, &[LOAD, SYSCALL, RET, NOP, SYSCALL, RET, NOP, RET]);
        assert_eq!(both, Some(vec![(5, Some(8)), (13, Some(16))]));
        assert_eq!(plan(4096, &[LOAD, SYSCALL, RET, NOP, SYSCALL, RET]), None);
        let unknown = &[0xc5, 0xf8, 0x77];
        assert_eq!(plan(4096, &[LOAD, SYSCALL, RET, NOP, unknown, SYSCALL, RET]), None);
        let lookalike = &[0xb9, 0x0f, 0x05, 0, 0];
        assert_eq!(plan(4096, &[lookalike, LOAD, SYSCALL, RET, NOP]), Some(vec![(10, Some(13))]));
    }

    #[test]
    fn neither_a_first_instruction_nor_padding_that_runs_is_overwritten() {
        assert_eq!(plan(4096, &[LOAD, SYSCALL, NOP, RET]), None);
        assert_eq!(plan(4096, &[NOP, LOAD, SYSCALL, NOP, RET]), Some(vec![(5, None)]));
    }

    #[test]
    fn a_syscall_instruction_across_two_cache_lines_is_left_in_place() {
        let code = [NOP, NOP, LOAD, SYSCALL, RET, NOP];
        assert_eq!(plan(4096, &code), Some(vec![(15, Some(18))]));
        assert_eq!(plan(4096 + 48, &code), Some(vec![(10, None)]));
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
                unsafe { write_jump(&jump(site, base)) };
            });
        }
    }
}
