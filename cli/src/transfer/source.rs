//! The file being moved, handed out to the threads piece by piece.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, bail, ensure};
use nix::fcntl::{FcntlArg, OFlag, fcntl};

pub struct Source {
    pub file: File,
    pub name: String,
    at_open: Metadata,
}

/// A piece of the source, with the bytes that an ordinary read of it gave.
pub struct Chunk<'a> {
    pub file: &'a File,
    pub offset: u64,
    pub bytes: &'a [u8],
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let cannot_read = || format!("cannot read {name}");
        // Checked first, because opening a FIFO blocks.
        ensure!(
            fs::metadata(path).with_context(cannot_read)?.is_file(),
            "{name} is not a regular file"
        );
        let file = File::open(path).with_context(cannot_read)?;
        Self::new(file, name)
    }

    /// Random bytes in a file that lives in memory.
    pub fn generate(len: usize) -> Result<Self> {
        let mut bytes = vec![0; len];
        fastrand::fill(&mut bytes);
        let mut file =
            crate::pages::memory_file().context("cannot make a file for generated data")?;
        file.write_all(&bytes).context("cannot store the generated data")?;
        // Without this, io_uring hands each read of such a file to a worker thread, and the run
        // would mostly measure that.
        fcntl(&file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))
            .context("cannot set up the generated file")?;
        Self::new(file, "generated data".into())
    }

    fn new(file: File, name: String) -> Result<Self> {
        let at_open = file.metadata().with_context(|| format!("cannot read {name}"))?;
        ensure!(at_open.len() > 0, "{name} is empty (its size is 0): there is nothing to move");
        Ok(Self { file, name, at_open })
    }

    pub fn len(&self) -> u64 {
        self.at_open.len()
    }

    /// Reads `scratch.len()` bytes at `offset` with no registration involved.
    pub fn chunk<'a>(&'a self, offset: u64, scratch: &'a mut [u8]) -> Result<Chunk<'a>> {
        match self.file.read_exact_at(scratch, offset) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                bail!("{} ended before its size of {} bytes", self.name, self.len())
            }
            read => read.with_context(|| format!("cannot read {}", self.name))?,
        }
        Ok(Chunk { file: &self.file, offset, bytes: scratch })
    }

    /// A file that changes under us would make good transfers look wrong.
    pub fn ensure_unchanged(&self) -> Result<()> {
        let version = |metadata: &Metadata| (metadata.len(), metadata.modified().ok());
        let unchanged = version(&self.file.metadata()?) == version(&self.at_open);
        ensure!(unchanged, "{} changed while it was being moved", self.name);
        Ok(())
    }
}

/// Deals out consecutive pieces of a file, and starts again at its end.
pub struct Cursor {
    file_len: u64,
    dealt: AtomicU64,
}

impl Cursor {
    pub fn new(file_len: u64) -> Self {
        Self { file_len, dealt: AtomicU64::new(0) }
    }

    /// The offset and length of the next piece, of at most `max_len` bytes.
    pub fn next(&self, max_len: usize) -> (u64, usize) {
        let len_after = |dealt: u64| (self.file_len - dealt % self.file_len).min(max_len as u64);
        let (Ok(dealt) | Err(dealt)) =
            self.dealt.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |dealt| {
                Some(dealt + len_after(dealt))
            });
        (dealt % self.file_len, len_after(dealt) as usize)
    }

    /// How many times the file has been dealt out.
    pub fn passes(&self) -> f64 {
        self.dealt.load(Ordering::Relaxed) as f64 / self.file_len as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_cover_the_file_and_then_start_again() {
        let cursor = Cursor::new(10);
        assert_eq!(
            [4, 4, 4, 3].map(|max_len| cursor.next(max_len)),
            [(0, 4), (4, 4), (8, 2), (0, 3)]
        );
        assert_eq!(cursor.passes(), 1.3);
    }

    #[test]
    fn a_file_that_shrinks_is_an_error() {
        let source = Source::generate(100).unwrap();
        source.ensure_unchanged().unwrap();
        source.file.set_len(50).unwrap();
        assert!(source.chunk(0, &mut [0; 100]).is_err());
        assert!(source.ensure_unchanged().is_err());
    }
}
