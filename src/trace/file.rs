//! A process's trace file.
//!
//! It is written and not mapped, since a full disk would end a program that writes to a mapping. Only the
//! recorder's thread writes, which has the signals of `ulimit -f` blocked.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::IntoRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process;

use super::record::MAGIC_AND_VERSION;
use crate::os;
use crate::os::checked_fd::CheckedFd;
use crate::os::raw::{self, Fd};

/// One process can come to the same name again: after `exec`, or with two copies of the library.
const MOST_NAMESAKES: u32 = 1000;
/// A program that closes every descriptor could get ours back between a check and a write. It is given low
/// numbers first.
const HIGH_NUMBER: usize = 900;

pub(super) struct TraceFile(CheckedFd);

impl TraceFile {
    /// Creates `stem.HOST.PID`, and never opens a file that exists. Addresses are for their owner's eyes only.
    pub(super) fn create(stem: &Path) -> io::Result<Self> {
        if stem.is_dir() {
            return Err(io::Error::new(ErrorKind::IsADirectory, "it is a directory"));
        }
        let system = nix::sys::utsname::uname()?;
        let host = system.nodename().to_string_lossy().replace('/', "_");
        let create = |attempt: u32| {
            let mut name = stem.as_os_str().to_owned();
            name.push(format!(".{host}.{}", process::id()));
            name.push(if attempt == 0 { String::new() } else { format!(".{attempt}") });
            File::options().write(true).create_new(true).mode(0o600).open(name)
        };
        let is_taken = |it: &io::Result<File>| {
            it.as_ref().is_err_and(|it| it.kind() == ErrorKind::AlreadyExists)
        };
        let file = (0..MOST_NAMESAKES).map(create).find(|result| !is_taken(result));
        let file = file.unwrap_or(Err(ErrorKind::AlreadyExists.into()))?;
        let (fd, checked) = (Fd(file.into_raw_fd() as usize), CheckedFd::default());
        // SAFETY: it only creates a descriptor.
        let high = unsafe {
            raw::call(libc::SYS_fcntl, [fd.0, libc::F_DUPFD_CLOEXEC as usize, HIGH_NUMBER])
        };
        checked.adopt(high.map_or(fd, Fd)).map_err(io::Error::from_raw_os_error)?;
        Ok(Self(checked))
    }

    pub(super) fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let closed = || io::Error::other("the program has closed the file's descriptor");
            let fd = self.0.get_tagged().ok_or_else(closed)?;
            let args = [fd.0, bytes.as_ptr().expose_provenance(), bytes.len()];
            // SAFETY: the kernel only reads the bytes.
            match unsafe { raw::call(libc::SYS_write, args) } {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => bytes = &bytes[written..],
                Err(libc::EINTR) => {}
                Err(errno) => return Err(io::Error::from_raw_os_error(errno)),
            }
        }
        Ok(())
    }
}

impl Drop for TraceFile {
    fn drop(&mut self) {
        self.0.close();
    }
}

pub(super) fn header() -> String {
    let name = fs::read_to_string("/proc/self/comm").unwrap_or_default();
    let program = name.lines().next().unwrap_or_default();
    format!("{MAGIC_AND_VERSION}\npage_size={}\nprogram={program}\n\n", os::page_size())
}
