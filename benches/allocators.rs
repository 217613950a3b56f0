//! The hit rate of a program that allocates a buffer, registers it once and frees it, over and over.
//! It starts itself again under each allocator that is installed.

mod support;

use std::env;
use std::process::Command;

use pincache::Region;

const ROUNDS: u64 = 1000;
const KEEPS_MEMORY: &str = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x40000000";
const ALLOCATORS: [(&str, &str, &str); 5] = [
    ("glibc", "LD_PRELOAD", ""),
    ("glibc, told to keep memory", "GLIBC_TUNABLES", KEEPS_MEMORY),
    ("jemalloc", "LD_PRELOAD", "libjemalloc.so.2"),
    ("mimalloc", "LD_PRELOAD", "libmimalloc.so.2"),
    ("tcmalloc", "LD_PRELOAD", "libtcmalloc_minimal.so.4"),
];
/// Each with whether it comes from `calloc`.
const SIZES: [(&str, usize, bool); 6] = [
    ("4 KiB", 4 << 10, false),
    ("64 KiB", 64 << 10, false),
    ("1 MiB", 1 << 20, false),
    ("16 MiB", 16 << 20, false),
    ("64 MiB", 64 << 20, false),
    ("64 KiB, `calloc`", 64 << 10, true),
];

fn hit_rate(len: usize, is_zeroed: bool) -> u64 {
    let cache = support::builder().build(support::Null).unwrap();
    for _ in 0..ROUNDS {
        // SAFETY: the block is only named, and is freed once.
        unsafe {
            let block = if is_zeroed { libc::calloc(len, 1) } else { libc::malloc(len) };
            support::touch(&cache, Region::new(std::hint::black_box(block).addr(), len));
            libc::free(block);
        }
    }
    (100 * cache.counters().hits + ROUNDS / 2) / ROUNDS
}

fn main() {
    if let Ok(column) = env::var("PINTEST_COLUMN") {
        let (_, len, is_zeroed) = SIZES[column.parse::<usize>().unwrap()];
        return print!("{}%", hit_rate(len, is_zeroed));
    }
    println!("| Allocator | {} |", SIZES.map(|size| size.0).join(" | "));
    println!("|---|{}", "--:|".repeat(SIZES.len()));
    for (name, variable, value) in ALLOCATORS {
        // A process for each, since allocators adapt to what they have seen.
        let cell = |column: usize| {
            let mut command = Command::new(env::current_exe().unwrap());
            let output = command
                .env("PINTEST_COLUMN", column.to_string())
                .env(variable, value)
                .output()
                .unwrap();
            // The loader only warns of a library that is missing.
            if output.stderr.is_empty() {
                String::from_utf8(output.stdout).unwrap()
            } else {
                "n/a".into()
            }
        };
        println!("| {name} | {} |", (0..SIZES.len()).map(cell).collect::<Vec<_>>().join(" | "));
    }
}
