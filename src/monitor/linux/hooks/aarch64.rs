//! The hooks' machine code for aarch64.
//!
//! A site is the `svc` instruction. It becomes a branch, which is one of the few changes that the
//! architecture allows while other processors run the code.

use std::arch::{asm, naked_asm};
use std::sync::atomic::{AtomicU32, Ordering::Release};

use super::entry::enter;
use super::function::{Function, intercepted};
use super::wrapper::{Edit, Site};
use crate::Region;

pub(super) const JUMP_REACH: usize = 1 << 27;

const WORD: usize = size_of::<u32>();
const SVC: u32 = 0xd400_0001;
const BRANCH: u32 = 0x1400_0000;

fn jump(from: usize, to: usize) -> u32 {
    BRANCH | (to.wrapping_sub(from) / WORD) as u32 & 0x03ff_ffff
}

/// Finds the sites, and writes their stubs.
pub(super) struct Planner {
    base: usize,
    stubs: Vec<u8>,
}

impl Planner {
    /// The stubs are to stand at `base`.
    pub(super) fn new(base: usize) -> Self {
        Self { base, stubs: Vec::new() }
    }

    pub(super) fn stubs(&self) -> &[u8] {
        &self.stubs
    }

    /// A site for every `svc` instruction in the function, or `None`.
    pub(super) fn divert(&mut self, function: &Function) -> Option<Vec<Site>> {
        let mut sites = Vec::new();
        for addr in (function.code.addr()..function.code.end()).step_by(WORD) {
            if *function.original_from(addr).first_chunk()? == SVC.to_le_bytes() {
                let at = self.base + self.stubs.len();
                self.stubs.extend(stub(at, addr, function.number.is_none()));
                let bytes = jump(addr, at).to_le_bytes().into();
                sites.push(Site { jump: Edit { addr, bytes }, relay: None });
            }
        }
        Some(sites)
    }
}

/// The stub that is to stand at `at`.
fn stub(at: usize, site: usize, makes_any_call: bool) -> Vec<u8> {
    let mut code: Vec<u32> = Vec::new();
    let jump_back = |code: &[u32]| jump(at + code.len() * WORD, site + WORD);
    if makes_any_call {
        // Other calls, such as clone and rt_sigreturn, must be made on an untouched stack.
        for (index, (_, hooked)) in intercepted().enumerate() {
            let tests_left = (intercepted().count() - 1 - index) as u32;
            code.push(0x7100_011f | (hooked as u32) << 10); // cmp w8, #hooked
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
        "bl {enter}",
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
        enter = sym enter,
    )
}

/// # Safety
/// It is the jump of one of the planner's sites, which is writable.
pub(super) unsafe fn write_jump(jump: &Edit) {
    let (site, jump) = (jump.addr, bytemuck::pod_read_unaligned(&jump.bytes));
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
