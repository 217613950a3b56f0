//! The hooks' machine code for aarch64.
//!
//! A site is the `svc` instruction. It becomes a branch, which is one of the few changes that the
//! architecture allows while other processors run the code.

use std::arch::{asm, naked_asm};
use std::ffi::c_long;
use std::sync::atomic::{AtomicU32, Ordering::Release};

use super::calls::{HOOKED, dispatch};
use crate::Region;

pub(super) type Jump = u32;
pub(super) const JUMP_REACH: usize = 1 << 27;

const WORD: usize = size_of::<u32>();
const SVC: u32 = 0xd400_0001;
const NOP: u32 = 0xd503_201f;
const BTI_C: u32 = 0xd503_245f;
const BRANCH: u32 = 0x1400_0000;
/// In `syscall()`: `mov w8, w0`.
const NUMBER_FROM_ARGUMENT: u32 = 0x2a00_03e8;

fn words(code: &[u8]) -> impl Iterator<Item = u32> {
    code.as_chunks().0.iter().map(|bytes| u32::from_le_bytes(*bytes))
}

/// The ways in which other libraries and debuggers take over a function: `b`, `brk`, or an early `br`.
pub(super) fn begins_with_jump(code: &[u8]) -> bool {
    let first = words(code).find(|word| ![NOP, BTI_C].contains(word)).unwrap_or(BRANCH);
    first & 0xfc00_0000 == BRANCH
        || first & 0xffe0_001f == 0xd420_0000
        || words(code).take(6).any(|word| word & 0xffff_fc1f == 0xd61f_0000)
}

/// Each `svc` after the instruction that loads the expected number.
pub(super) fn sites(code: &[u8], number: Option<c_long>) -> Vec<usize> {
    // `mov x8, #number`
    let load = number.map_or(NUMBER_FROM_ARGUMENT, |number| 0xd280_0008 | (number as u32) << 5);
    let after_load = words(code).enumerate().skip_while(|(_, word)| *word != load);
    after_load.filter(|(_, word)| *word == SVC).map(|(index, _)| index * WORD).collect()
}

pub(super) fn jump(from: usize, to: usize) -> Jump {
    BRANCH | (to.wrapping_sub(from) / WORD) as u32 & 0x03ff_ffff
}

/// The stub that is to stand at `at`.
pub(super) fn stub(at: usize, site: usize, number: Option<c_long>) -> Vec<u8> {
    let mut code: Vec<u32> = Vec::new();
    let jump_back = |code: &[u32]| jump(at + code.len() * WORD, site + WORD);
    if number.is_none() {
        // Other calls, such as clone and rt_sigreturn, must be made on an untouched stack.
        for (index, (_, hooked)) in HOOKED.iter().enumerate() {
            let tests_left = (HOOKED.len() - 1 - index) as u32;
            code.push(0x7100_011f | (*hooked as u32) << 10); // cmp w8, #hooked
            code.push(0x5400_0000 | (2 * tests_left + 3) << 5); // b.eq past the jump back
        }
        code.push(SVC);
        code.push(jump_back(&code));
    }
    let target = (trampoline as *const ()).addr();
    code.push(0xa9bf_7bf0); // stp x16, x30, [sp, #-16]!
    for (quarter, opcode) in
        [0xd280_0010, 0xf2a0_0010, 0xf2c0_0010, 0xf2e0_0010].into_iter().enumerate()
    {
        code.push(opcode | u32::from((target >> (16 * quarter)) as u16) << 5); // movz, movk: x16 = target
    }
    code.push(0xd63f_0200); // blr x16
    code.push(0xa8c1_7bf0); // ldp x16, x30, [sp], #16
    code.push(jump_back(&code));
    code.into_iter().flat_map(u32::to_le_bytes).collect()
}

/// Stands in for the `svc` instruction, so it changes only `x0`, and the two that the stub saves.
#[unsafe(naked)]
unsafe extern "C" fn trampoline() {
    naked_asm!(
        "hint #34", // bti c
        "stp x29, x30, [sp, #-16]!",
        "mov x29, sp",
        "sub sp, sp, #688",
        "str x8, [sp]", // with x0 to x5 behind it, a `Call`
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,17,18",
        "str x\\n, [sp, #8 + 8 * \\n]",
        ".endr",
        "mrs x9, nzcv",
        "str x9, [sp, #160]",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        "str q\\n, [sp, #176 + 16 * \\n]",
        ".endr",
        "mov x0, sp",
        "bl {dispatch}",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        "ldr q\\n, [sp, #176 + 16 * \\n]",
        ".endr",
        "ldr x9, [sp, #160]",
        "msr nzcv, x9",
        ".irp n, 1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,17,18",
        "ldr x\\n, [sp, #8 + 8 * \\n]",
        ".endr",
        "mov sp, x29",
        "ldp x29, x30, [sp], #16",
        "ret",
        dispatch = sym dispatch,
    )
}

pub(super) fn can_write_jump(site: usize) -> bool {
    site % WORD == 0
}

/// # Safety
/// `site` is a writable `svc` instruction.
pub(super) unsafe fn write_jump(site: usize, jump: Jump) {
    // SAFETY: the caller's promise.
    unsafe {
        AtomicU32::from_ptr(site as *mut u32).store(jump, Release);
        sync_instructions(Region::new(site, WORD));
    }
}

/// Makes every processor's instruction fetch see what was written to `code`.
///
/// # Safety
/// `code` is mapped.
pub(super) unsafe fn sync_instructions(code: Region) {
    for addr in (code.addr()..code.end()).step_by(WORD) {
        // SAFETY: cache maintenance on a mapped address.
        unsafe {
            asm!("dc cvau, {0}", "dsb ish", "ic ivau, {0}", "dsb ish", "isb", in(reg) addr, options(nostack))
        };
    }
}
