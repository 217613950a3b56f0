//! The file being moved, handed out to the threads piece by piece.

use std::env;
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::{SysconfVar, sysconf};

use super::direct;

const GENERATED: &str = "generated data";

pub struct Source {
    file: File,
    /// The same file with `O_DIRECT`, if transfers use that.
    direct: Option<File>,
    pub name: String,
    at_open: Metadata,
}

/// A piece of the source, with the bytes that an ordinary read of it gave.
pub struct Chunk<'a> {
    pub file: &'a File,
    pub offset: u64,
    pub bytes: &'a [u8],
    /// The length to ask for. `O_DIRECT` wants whole blocks even at the file's end.
    pub room: usize,
}

pub fn page_size() -> usize {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().expect("Linux has a page size") as usize
}

fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes
}

impl Chunk<'_> {
    /// Calls `read` with the rest of `buffer` and its offset in the file, until the chunk is there.
    pub fn read_into(
        &self,
        buffer: &mut [u8],
        mut read: impl FnMut(&mut [u8], u64) -> io::Result<usize>,
    ) -> io::Result<()> {
        let mut done = 0;
        while done < self.bytes.len() {
            match read(&mut buffer[done..], self.offset + done as u64) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(count) => done += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Makes each byte of `buffer` wrong, so that one that does not arrive shows, whatever the file holds.
    pub fn spoil(&self, buffer: &mut [u8]) {
        for (byte, expected) in buffer.iter_mut().zip(self.bytes) {
            *byte = !expected;
        }
    }

    pub fn wrong_bytes(&self, buffer: &[u8]) -> u64 {
        if buffer.starts_with(self.bytes) {
            return 0;
        }
        buffer.iter().zip(self.bytes).filter(|(got, expected)| got != expected).count() as u64
    }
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
        let mut file =
            crate::pages::memory_file().context("cannot make a file for generated data")?;
        file.write_all(&random_bytes(len)).context("cannot store the generated data")?;
        // Without this, io_uring hands each read of such a file to a worker thread, and the run
        // would mostly measure that.
        fcntl(&file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))
            .context("cannot set up the generated file")?;
        Self::new(file, GENERATED.into())
    }

    /// Random bytes in a temporary file that has no name, and that transfers read with `O_DIRECT`.
    pub fn generate_direct(len: usize) -> Result<Self> {
        let bytes = random_bytes(len);
        let generate_in = |directory: &Path| -> Result<Self> {
            let mut file = tempfile::tempfile_in(directory)?;
            file.write_all(&bytes)?;
            // Or the first transfers would pay for writing it out.
            file.sync_data()?;
            let mut source = Self::new(file, GENERATED.into())?;
            source.go_direct()?;
            Ok(source)
        };
        // /tmp is often in memory, and /var/tmp seldom.
        let directories = match env::var_os("TMPDIR").filter(|name| !name.is_empty()) {
            Some(name) => vec![PathBuf::from(name)],
            None => vec!["/tmp".into(), "/var/tmp".into()],
        };
        let mut refusals = Vec::new();
        for directory in directories {
            match generate_in(&directory) {
                Ok(source) => return Ok(source),
                Err(error) => refusals.push(format!("in {}, {error:#}", directory.display())),
            }
        }
        Err(anyhow!(refusals.join("; ")))
    }

    /// Has transfers use `O_DIRECT`. After an error they go on using the page cache.
    pub fn go_direct(&mut self) -> Result<()> {
        self.direct = Some(direct::reopen(&self.file, page_size())?);
        Ok(())
    }

    pub fn is_direct(&self) -> bool {
        self.direct.is_some()
    }

    /// What the address, offset and length of a transfer must be multiples of.
    pub fn alignment(&self) -> usize {
        if self.is_direct() { page_size() } else { 1 }
    }

    fn new(file: File, name: String) -> Result<Self> {
        let at_open = file.metadata().with_context(|| format!("cannot read {name}"))?;
        ensure!(at_open.len() > 0, "{name} is empty (its size is 0): there is nothing to move");
        Ok(Self { file, direct: None, name, at_open })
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
        let file = self.direct.as_ref().unwrap_or(&self.file);
        Ok(Chunk {
            file,
            offset,
            room: scratch.len().next_multiple_of(self.alignment()),
            bytes: scratch,
        })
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
