//! Buffers of whole pages, and system calls that libc does not see.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, PROT_WRITE};
use pincache::Region;

pub fn page_size() -> usize {
    // SAFETY: sysconf has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The bytes in `count` pages.
pub fn pages(count: usize) -> usize {
    count * page_size()
}

/// Writes `stamp` to every word of a region, which the test must own.
pub fn fill(region: Region, stamp: u64) {
    // SAFETY: the tests pass only aligned, writable memory that no reference points into.
    unsafe { std::slice::from_raw_parts_mut(region.addr() as *mut u64, region.len() / 8) }
        .fill(stamp);
}

/// An anonymous file of `page_count` pages.
pub fn memfd(page_count: usize) -> File {
    // SAFETY: the name is a C string, and nobody else owns the descriptor.
    let file = unsafe {
        let fd = libc::memfd_create(c"test".as_ptr(), libc::MFD_CLOEXEC);
        assert!(fd >= 0, "{}", io::Error::last_os_error());
        File::from_raw_fd(fd)
    };
    file.set_len(pages(page_count) as u64).unwrap();
    file
}

/// A mapping between two inaccessible pages, which keep it from merging with others.
///
/// It lies far from where the kernel puts mappings, so that no other thread fills a hole that
/// a test makes in it.
pub struct Mapping(Region);

impl Mapping {
    /// Private anonymous memory.
    pub fn new(page_count: usize) -> Self {
        Self::map(page_count, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1)
    }

    /// As `new`, at a multiple of its length, which is a power of two.
    pub fn aligned(page_count: usize) -> Self {
        let (len, wider) =
            (pages(page_count), std::mem::ManuallyDrop::new(Self::new(2 * page_count)));
        let inner = Region::new(wider.0.addr().next_multiple_of(len), len);
        let (start, end) = (wider.0.addr() - pages(1), wider.0.end() + pages(1));
        // SAFETY: all of it is within what `new` has reserved, and nothing uses it yet.
        unsafe {
            for guard in [inner.addr() - pages(1), inner.end()] {
                libc::mprotect(guard as _, pages(1), libc::PROT_NONE);
            }
            libc::munmap(start as _, inner.addr() - pages(1) - start);
            libc::munmap((inner.end() + pages(1)) as _, end - inner.end() - pages(1));
        }
        Self(inner)
    }

    /// Puts new private memory in the place of `part`.
    pub fn map_over(&self, part: Region) {
        self.replace(part, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    }

    pub fn map_file_over(&self, part: Region, file: &File) {
        self.replace(part, libc::MAP_SHARED, file.as_raw_fd());
    }

    fn replace(&self, part: Region, flags: i32, fd: i32) {
        assert!(self.0.addr() <= part.addr() && part.end() <= self.0.end());
        let access = PROT_READ | PROT_WRITE;
        // SAFETY: the pages are this mapping's, to which nothing has a reference.
        let new =
            unsafe { libc::mmap(part.addr() as _, part.len(), access, flags | MAP_FIXED, fd, 0) };
        assert_eq!(new as usize, part.addr());
    }

    pub fn resident_pages(&self) -> usize {
        let mut flags = vec![0u8; self.0.len() / page_size()];
        // SAFETY: it writes one byte for each page.
        let result = unsafe { libc::mincore(self.0.addr() as _, self.0.len(), flags.as_mut_ptr()) };
        assert_eq!(result, 0);
        flags.iter().filter(|flag| *flag & 1 != 0).count()
    }

    /// The start of a file, with `MAP_SHARED` or `MAP_PRIVATE`.
    pub fn of_file(file: &impl AsRawFd, page_count: usize, sharing: i32) -> Self {
        Self::map(page_count, sharing, file.as_raw_fd())
    }

    fn map(page_count: usize, flags: i32, fd: i32) -> Self {
        static NEXT_HINT: AtomicUsize = AtomicUsize::new(64 << 30);
        let (len, outer_len) = (pages(page_count), pages(page_count + 2));
        let hint = NEXT_HINT.fetch_add(outer_len, Relaxed);
        // SAFETY: the first call picks free addresses, and the second stays within them.
        let inner = unsafe {
            let reserve = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
            let outer = libc::mmap(hint as _, outer_len, libc::PROT_NONE, reserve, -1, 0);
            assert_ne!(outer, libc::MAP_FAILED, "{}", io::Error::last_os_error());
            libc::mmap(outer.add(pages(1)), len, PROT_READ | PROT_WRITE, flags | MAP_FIXED, fd, 0)
        };
        assert_ne!(inner, libc::MAP_FAILED, "{}", io::Error::last_os_error());
        Self(Region::new(inner as usize, len))
    }

    pub fn all(&self) -> Region {
        self.0
    }

    pub fn span(&self, first_page: usize, page_count: usize) -> Region {
        assert!(pages(first_page + page_count) <= self.0.len());
        Region::new(self.0.addr() + pages(first_page), pages(page_count))
    }

    /// Room for `count` buffers; see [`Self::buffer`].
    pub fn for_buffers(count: usize) -> Self {
        Self::new(2 * count)
    }

    /// A buffer of one page that touches no other.
    pub fn buffer(&self, index: usize) -> Region {
        self.span(2 * index, 1)
    }

    pub fn protect(&self, protection: i32) {
        // SAFETY: the pages are this mapping's.
        let result = unsafe { libc::mprotect(self.0.addr() as _, self.0.len(), protection) };
        assert_eq!(result, 0);
    }

    pub fn unmap(&self, part: Region) {
        self.assert_contains(part);
        // SAFETY: the pages are this mapping's.
        assert_eq!(unsafe { libc::munmap(part.addr() as _, part.len()) }, 0);
    }

    /// Like `unmap`, but only the kernel knows.
    pub fn unmap_inline(&self, part: Region) {
        self.assert_contains(part);
        // SAFETY: the pages are this mapping's.
        unsafe { inline_syscall(libc::SYS_munmap, [part.addr(), part.len(), 0, 0, 0, 0]) }.unwrap();
    }

    pub fn advise(&self, part: Region, advice: i32) -> io::Result<()> {
        self.assert_contains(part);
        // SAFETY: the pages are this mapping's.
        match unsafe { libc::madvise(part.addr() as _, part.len(), advice) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Replaces the pages with fresh ones.
    pub fn discard(&self, part: Region) {
        self.advise(part, libc::MADV_DONTNEED).unwrap();
    }

    fn assert_contains(&self, part: Region) {
        assert!(self.0.addr() <= part.addr() && part.end() <= self.0.end());
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` reserved.
        unsafe { libc::munmap((self.0.addr() - pages(1)) as _, self.0.len() + pages(2)) };
    }
}

/// Enters the kernel without passing through libc.
///
/// # Safety
/// As for the system call itself.
pub unsafe fn inline_syscall(number: libc::c_long, args: [usize; 6]) -> io::Result<usize> {
    let result: isize;
    // SAFETY: this is the kernel's calling convention; the call itself is the caller's concern.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "syscall",
            inlateout("rax") number as isize => result,
            in("rdi") args[0], in("rsi") args[1], in("rdx") args[2],
            in("r10") args[3], in("r8") args[4], in("r9") args[5],
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            "svc 0",
            in("x8") number,
            inlateout("x0") args[0] as isize => result,
            in("x1") args[1], in("x2") args[2], in("x3") args[3],
            in("x4") args[4], in("x5") args[5],
            options(nostack),
        );
    }
    match result {
        -4095..0 => Err(io::Error::from_raw_os_error(-result as i32)),
        _ => Ok(result as usize),
    }
}
