//! Brings a process to a chosen rung of the monitor ladder.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use pincache::{Builder, Cache, Monitor, Rung};

use super::{Backend, Child, TestCache, knob, required, seccomp, skip};

/// The rungs on which the library watches memory itself.
pub const WATCHING: [Rung; 3] = [Rung::HooksAndUserfaultfd, Rung::Userfaultfd, Rung::Hooks];
/// The rungs that also see system calls which bypass libc.
pub const WITH_USERFAULTFD: [Rung; 2] = [Rung::HooksAndUserfaultfd, Rung::Userfaultfd];
pub const WITH_HOOKS: [Rung; 2] = [Rung::HooksAndUserfaultfd, Rung::Hooks];

/// Proof that this process is set up for a rung.
#[derive(Clone, Copy)]
pub struct Stage {
    pub rung: Rung,
}

/// Runs `body` once for each rung, each time in a new process.
pub fn on_rungs(rungs: &[Rung], body: impl Fn(Stage)) {
    for &rung in rungs {
        Child::new(rung).run(|| Stage::reach(rung).into_iter().for_each(&body));
    }
}

/// Runs `body` in a new process with nothing blocked.
pub fn on_top_rung(body: impl Fn(Stage)) {
    on_rungs(&[Rung::HooksAndUserfaultfd], body);
}

impl Stage {
    /// Blocks whatever `auto` would prefer to `rung`. `None` means that the test is skipped.
    pub fn reach(rung: Rung) -> Option<Self> {
        let rung = match (rung, knob("NO_HOOKS", false)) {
            (Rung::HooksAndUserfaultfd, true) => Rung::Userfaultfd,
            (Rung::Hooks, true) => {
                skip("PINTEST_NO_HOOKS is set");
                return None;
            }
            _ => rung,
        };
        let userfaultfd = open_userfaultfd();
        if WITH_USERFAULTFD.contains(&rung) {
            required("userfaultfd", userfaultfd)?;
        } else if rung != Rung::External && userfaultfd.is_ok() {
            seccomp::block_userfaultfd()?;
        }
        if matches!(rung, Rung::Userfaultfd | Rung::Unwatched) {
            seccomp::block_patching()?;
        }
        Some(Self { rung })
    }

    pub fn has_userfaultfd(self) -> bool {
        WITH_USERFAULTFD.contains(&self.rung)
    }

    pub fn has_hooks(self) -> bool {
        WITH_HOOKS.contains(&self.rung)
    }

    /// A cache with default settings, on real pins where there are any.
    #[track_caller]
    pub fn cache(self) -> TestCache {
        self.build(Cache::builder(), Backend::pinning_if_possible())
    }

    /// A cache with default settings on real pins. `None` means that the test is skipped.
    #[track_caller]
    pub fn pinning_cache(self) -> Option<TestCache> {
        Some(self.build(Cache::builder(), Backend::pinning()?))
    }

    #[track_caller]
    pub fn build(self, builder: Builder, backend: Backend) -> TestCache {
        let builder = match self.rung {
            Rung::External => builder.monitor(Monitor::External),
            _ => builder,
        };
        let cache = builder.build(backend).unwrap();
        assert_eq!(cache.rung(), self.rung, "{}", cache.rung_reason());
        cache
    }
}

pub fn open_userfaultfd() -> io::Result<OwnedFd> {
    const USER_MODE_ONLY: i32 = 1;
    // SAFETY: the call takes no pointer, and nobody else owns the descriptor that it returns.
    unsafe {
        match libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | USER_MODE_ONLY) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd as i32)),
        }
    }
}

/// Does what a program with a userfaultfd of its own would.
pub fn watch_with_own_userfaultfd(region: pincache::Region) -> io::Result<OwnedFd> {
    const UFFDIO_API: u32 = 0xC018_AA3F;
    const WRITE_PROTECT_MODE: u64 = 2;
    let fd = open_userfaultfd()?;
    let mut handshake = [0xAA_u64, 0, 0];
    let mut range = [region.addr() as u64, region.len() as u64, WRITE_PROTECT_MODE, 0];
    // SAFETY: the arrays are laid out as `uffdio_api` and `uffdio_register`.
    let watched = unsafe {
        libc::ioctl(fd.as_raw_fd(), UFFDIO_API as _, &raw mut handshake) == 0
            && libc::ioctl(fd.as_raw_fd(), seccomp::UFFDIO_REGISTER as _, &raw mut range) == 0
    };
    if watched { Ok(fd) } else { Err(io::Error::last_os_error()) }
}
