//! A userfaultfd of the test's own, and what it shows of the kernel.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;
use std::thread;

use pincache::Region;

use super::seccomp::{UFFDIO_REGISTER, UFFDIO_WRITEPROTECT};
use super::{Mapping, inline_syscall, knob, process, skip};

pub fn open_userfaultfd() -> io::Result<OwnedFd> {
    const USER_MODE_ONLY: i32 = 1;
    // SAFETY: the call takes no pointer, and nobody else owns the descriptor that it returns.
    let open = |flags: i32| unsafe {
        match libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | libc::O_NONBLOCK | flags) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd as i32)),
        }
    };
    // Kernels before 5.11 do not know the flag.
    open(USER_MODE_ONLY).or_else(|error| open(0).map_err(|_| error))
}

/// Does what a program with a userfaultfd of its own would.
pub fn watch_with_own_userfaultfd(region: Region) -> io::Result<OwnedFd> {
    watch(region, 0)
}

fn watch(region: Region, features: u64) -> io::Result<OwnedFd> {
    const UFFDIO_API: u64 = 0xC018_AA3F;
    const WRITE_PROTECT_MODE: u64 = 2;
    let fd = open_userfaultfd()?;
    ioctl(&fd, UFFDIO_API, [0xAA, features, 0, 0])?;
    ioctl(
        &fd,
        UFFDIO_REGISTER,
        [region.addr() as u64, region.len() as u64, WRITE_PROTECT_MODE, 0],
    )?;
    Ok(fd)
}

fn ioctl(fd: &impl AsRawFd, request: u64, mut argument: [u64; 4]) -> io::Result<()> {
    // SAFETY: no request here takes more than four words, or writes anywhere else.
    match unsafe { libc::ioctl(fd.as_raw_fd(), request as _, &raw mut argument) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// For a test that needs [`counts_events`]. `None` means that it is skipped.
pub fn userfaultfd_suffices() -> Option<()> {
    if !counts_events() {
        skip("this kernel's userfaultfd does not count unread events, so it needs the hooks");
    }
    counts_events().then_some(())
}

/// Whether userfaultfd is sound without the hooks, and for memory that they did not see being mapped.
///
/// The library is not asked, or a fault in its own probe would skip these tests everywhere.
/// The first call forks, so that the probe leaves no stacks or arenas in the process under test.
pub fn counts_events() -> bool {
    const FORGETS: i32 = 3;
    static VERDICT: OnceLock<bool> = OnceLock::new();
    *VERDICT.get_or_init(|| {
        // ThreadSanitizer lets no forked child start a thread.
        if knob("SANITIZED", false) {
            return tells_of_a_second_event();
        }
        let status = process::wait_for(process::fork(|| {
            if !tells_of_a_second_event() {
                // SAFETY: it ends the child.
                unsafe { libc::_exit(FORGETS) }
            }
        }));
        assert!(status == 0 || libc::WEXITSTATUS(status) == FORGETS, "wait status {status:#x}");
        status == 0
    })
}

/// Whether the kernel still tells of an unread event once the first of two has been read.
fn tells_of_a_second_event() -> bool {
    const EVENT_REMOVE: u64 = 1 << 3;
    let memory = Mapping::new(1);
    let args = [memory.all().addr(), memory.all().len(), libc::MADV_DONTNEED as usize, 0, 0, 0];
    // SAFETY: the page holds nothing.
    let discard = || unsafe { inline_syscall(libc::SYS_madvise, args) }.unwrap();
    thread::scope(|scope| {
        // Closing it lets the second thread go.
        let mut fd = File::from(watch(memory.all(), EVENT_REMOVE).unwrap());
        let mut edge = libc::epoll_event { events: (libc::EPOLLIN | libc::EPOLLET) as u32, u64: 0 };
        // SAFETY: each call uses one event. The descriptor goes with the process.
        let [first, _] = unsafe {
            let epoll = libc::epoll_create1(0);
            assert_eq!(libc::epoll_ctl(epoll, libc::EPOLL_CTL_ADD, fd.as_raw_fd(), &mut edge), 0);
            [(); 2].map(|()| {
                let thread = scope.spawn(discard);
                while libc::epoll_wait(epoll, &mut edge, 1, -1) != 1 {}
                thread
            })
        };
        fd.read_exact(&mut [0; 32]).unwrap();
        first.join().unwrap();
        let refusal = ioctl(&fd, UFFDIO_WRITEPROTECT, [0; 4]).unwrap_err();
        refusal.raw_os_error() == Some(libc::EAGAIN)
    })
}
