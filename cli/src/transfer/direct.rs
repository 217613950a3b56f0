//! Finds out whether `O_DIRECT` really bypasses the page cache for a file.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use anyhow::{Context, Result, ensure};
use nix::libc;
use nix::sys::resource::{UsageWho, getrusage};

use crate::pages::Pages;

/// Opens `file` again with `O_DIRECT`, if reads that are aligned to `alignment` then reach a device.
pub fn reopen(file: &File, alignment: usize) -> Result<File> {
    // By descriptor, since the file may have no name, or its name may have moved on.
    let direct = File::options()
        .read(true)
        .custom_flags(libc::O_DIRECT)
        .open(format!("/proc/self/fd/{}", file.as_raw_fd()))
        .context("the file cannot be opened with it")?;

    // tmpfs, an overlay on it and some others accept the flag, and copy from memory all the same.
    // Once a block is in the page cache, only a truly direct read of it counts as input.
    let mut block = Pages::anonymous(alignment)?;
    let blocks_read = || getrusage(UsageWho::RUSAGE_THREAD).map(|usage| usage.block_reads());
    file.read_at(&mut block, 0).context("the file cannot be read")?;
    let before = blocks_read()?;
    direct.read_at(&mut block, 0).context("a read with it failed")?;
    ensure!(blocks_read()? > before, "a read with it reached no device");
    Ok(direct)
}
