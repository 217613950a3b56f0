//! One thread-local word that a shared library can read in a few instructions.
//!
//! On x86-64 a shared library's `thread_local!` calls `__tls_get_addr`, which costs a tenth of a hit and
//! makes its caller save registers. A TLS descriptor saves them itself, and unlike the initial-exec model
//! cannot make `dlopen` fail. Stable Rust has no way to ask for one.

cfg_if::cfg_if! {
    if #[cfg(all(feature = "tls-descriptors", target_arch = "x86_64", not(pincache_loom)))] {
        use std::arch::{asm, global_asm};

        // It starts as zero on each thread.
        global_asm!(
            ".pushsection .tbss.pincache_thread_word,\"awT\",@nobits",
            ".balign 8",
            ".globl __pincache_thread_word",
            ".hidden __pincache_thread_word",
            ".type __pincache_thread_word, @object",
            ".size __pincache_thread_word, 8",
            "__pincache_thread_word: .zero 8",
            ".popsection",
        );

        /// Runs `$instruction` with the word at `fs:[rax]`.
        macro_rules! with_word {
            ($instruction:literal, $($operands:tt)*) => {
                asm!(
                    "lea rax, [rip + __pincache_thread_word@tlsdesc]",
                    "call [rax + __pincache_thread_word@tlscall]",
                    $instruction,
                    $($operands)*,
                    // Before 2.40, glibc saves no vector or mask register when it allocates a thread's storage.
                    out("xmm0") _, out("xmm1") _, out("xmm2") _, out("xmm3") _,
                    out("xmm4") _, out("xmm5") _, out("xmm6") _, out("xmm7") _,
                    out("xmm8") _, out("xmm9") _, out("xmm10") _, out("xmm11") _,
                    out("xmm12") _, out("xmm13") _, out("xmm14") _, out("xmm15") _,
                    out("zmm16") _, out("zmm17") _, out("zmm18") _, out("zmm19") _,
                    out("zmm20") _, out("zmm21") _, out("zmm22") _, out("zmm23") _,
                    out("zmm24") _, out("zmm25") _, out("zmm26") _, out("zmm27") _,
                    out("zmm28") _, out("zmm29") _, out("zmm30") _, out("zmm31") _,
                    out("k0") _, out("k1") _, out("k2") _, out("k3") _,
                    out("k4") _, out("k5") _, out("k6") _, out("k7") _,
                )
            };
        }

        #[inline(always)]
        pub(crate) fn get() -> usize {
            let word;
            // SAFETY: the sequence that the ABI gives for a TLS descriptor, and a read of this thread's word.
            unsafe { with_word!("mov rax, qword ptr fs:[rax]", out("rax") word) };
            word
        }

        #[inline]
        pub(crate) fn set(word: usize) {
            // SAFETY: the same, and a write.
            unsafe { with_word!("mov qword ptr fs:[rax], {}", in(reg) word, out("rax") _) };
        }
    } else {
        use std::cell::Cell;

        #[cfg(not(pincache_loom))]
        thread_local!(static WORD: Cell<usize> = const { Cell::new(0) });
        #[cfg(pincache_loom)]
        loom::thread_local!(static WORD: Cell<usize> = Cell::new(0));

        #[inline(always)]
        pub(crate) fn get() -> usize {
            WORD.with(Cell::get)
        }

        #[inline]
        pub(crate) fn set(word: usize) {
            WORD.with(|cell| cell.set(word));
        }
    }
}
