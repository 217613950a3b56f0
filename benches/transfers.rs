//! What the cache is worth: io_uring reads from a file in memory, with the buffer registered once in
//! advance (the limit), through the cache, and anew for each read. Prints a Markdown table.
//!
//! It pins 48 MiB, so it needs that much memlock or `CAP_IPC_LOCK`.

mod support;

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd};

use io_uring::{IoUring, opcode, types};
use pincache::backend::io_uring::FixedBuffers;
use pincache::{Mode, Region};
use support::{Arena, builder, hold, nanoseconds_each, quantile};

const LARGEST: usize = 16 << 20;
const ROUNDS: usize = 201;
const BYTES_PER_BATCH: usize = 1 << 20;

fn read(ring: &mut IoUring, file: &File, buffer: Region, index: u16) {
    let read = opcode::ReadFixed::new(
        types::Fd(file.as_raw_fd()),
        buffer.addr() as *mut u8,
        buffer.len() as u32,
        index,
    );
    // SAFETY: the buffer outlives the read, which is waited for.
    unsafe { ring.submission().push(&read.build()) }.unwrap();
    ring.submit_and_wait(1).unwrap();
    assert_eq!(ring.completion().next().unwrap().result(), buffer.len() as i32);
}

/// An unlinked file, all of it in the page cache.
fn source() -> File {
    let path = std::env::temp_dir().join(format!("pincache-bench-{}", std::process::id()));
    let mut file = File::options().read(true).write(true).create_new(true).open(&path).unwrap();
    std::fs::remove_file(path).unwrap();
    file.write_all(&vec![7; LARGEST]).unwrap();
    file
}

fn main() {
    let mut ring = IoUring::new(4).unwrap();
    let cache = builder().build(FixedBuffers::new(ring.as_fd(), 64).unwrap()).unwrap();
    let file = source();

    println!(
        "| Size | Registered once | Cached | Registered each time | Cached / once | Each time / cached |"
    );
    println!("|--:|--:|--:|--:|--:|--:|");
    for len in [4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, LARGEST] {
        let arena = Arena::new(len);
        let buffer = arena.region();
        let in_advance = hold(&cache, buffer, Mode::Bypass);
        let reads = (BYTES_PER_BATCH / len).max(2);
        let mut samples = [const { Vec::new() }; 3];
        for round in 0..ROUNDS {
            // Each way takes each place in the order in turn.
            for way in (0..3).map(|place| (place + round) % 3) {
                let mode = [None, Some(Mode::Cached), Some(Mode::Bypass)][way];
                let mut transfer = || {
                    let registration = mode.map(|mode| hold(&cache, buffer, mode));
                    read(
                        &mut ring,
                        &file,
                        buffer,
                        registration.as_ref().unwrap_or(&in_advance).handle().index(),
                    );
                };
                transfer();
                samples[way].push(nanoseconds_each(reads, || (0..reads).for_each(|_| transfer())));
            }
        }
        let [once, cached, each] = samples.map(|mut samples| quantile(&mut samples, 0.5) / 1e3);
        let (overhead, gain) = (cached / once, each / cached);
        println!(
            "| {} KiB | {once:.2} µs | {cached:.2} µs | {each:.2} µs | {overhead:.3} | {gain:.2} |",
            len >> 10
        );
    }
}
