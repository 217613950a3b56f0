//! Copies a file with `READ_FIXED` and `WRITE_FIXED`, on a ring that the program owns.
//!
//! Run with `cargo run --example io_uring_copy -- SOURCE NEW_FILE`.

use std::error::Error;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::process::ExitCode;
use std::{env, io};

use io_uring::{IoUring, opcode, squeue, types::Fd};
use pincache::backend::io_uring::FixedBuffers;
use pincache::{Access, Cache};

fn main() -> ExitCode {
    let copied = match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [source, destination] => copy(source, destination),
        _ => Err("usage: io_uring_copy SOURCE NEW_FILE".into()),
    };
    copied.map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn copy(source: &str, destination: &str) -> Result<(), Box<dyn Error>> {
    let mut ring =
        IoUring::new(1).map_err(|error| format!("cannot set up an io_uring: {error}"))?;
    let cache = Cache::builder().build(FixedBuffers::new(ring.as_fd(), 64)?)?;
    let source = File::open(source).map_err(|error| format!("{source}: {error}"))?;
    let destination =
        File::create_new(destination).map_err(|error| format!("{destination}: {error}"))?;

    let mut buffer = vec![0u8; 32 * 1024];
    let mut offset = 0;
    loop {
        // The first round pins the buffer. Later rounds find it in the cache.
        let mut pinned = cache.register_mut(&mut buffer, Access::LOCAL_WRITE)?;
        let index = pinned.registration().handle().index();

        let read = opcode::ReadFixed::new(
            Fd(source.as_raw_fd()),
            pinned.as_mut_ptr(),
            pinned.len() as u32,
            index,
        );
        // SAFETY: the file and the registered buffer outlive the operation.
        let len = unsafe { complete(&mut ring, read.offset(offset).build()) }?;
        if len == 0 {
            break;
        }
        let write =
            opcode::WriteFixed::new(Fd(destination.as_raw_fd()), pinned.as_ptr(), len, index);
        // SAFETY: as above. What a short write leaves over is read again in the next round.
        offset += u64::from(unsafe { complete(&mut ring, write.offset(offset).build()) }?);
    }
    println!("copied {offset} bytes: {}", cache.stats());
    Ok(cache.close()?)
}

/// Submits one operation and returns the number of bytes that it moved.
///
/// # Safety
/// What `operation` refers to must be valid until this returns.
unsafe fn complete(ring: &mut IoUring, operation: squeue::Entry) -> io::Result<u32> {
    // SAFETY: the caller's promise.
    unsafe { ring.submission().push(&operation) }.map_err(io::Error::other)?;
    while ring.completion().is_empty() {
        ring.submit_and_wait(1)?;
    }
    let result = ring.completion().next().expect("a completion is waiting").result();
    result.try_into().map_err(|_| io::Error::from_raw_os_error(-result))
}
