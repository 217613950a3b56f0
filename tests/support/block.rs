//! Buffers whose addresses the allocator or the kernel picks, and soon hands out again.

use libc::{MAP_ANONYMOUS, MAP_PRIVATE, PROT_READ, PROT_WRITE};
use pincache::Region;

use super::inline_syscall;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Malloc,
    Mmap,
    /// Mapped through libc, and unmapped behind its back.
    InlineMunmap,
    /// Mapped and unmapped behind libc's back.
    InlineBoth,
}

pub struct Block {
    region: Region,
    source: Source,
}

impl Block {
    pub fn new(source: Source, len: usize) -> Self {
        let (protection, flags) = (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
        // SAFETY: each call only makes new memory.
        let addr = unsafe {
            match source {
                Source::Malloc => libc::malloc(len) as usize,
                Source::Mmap | Source::InlineMunmap => {
                    libc::mmap(0 as _, len, protection, flags, -1, 0) as usize
                }
                Source::InlineBoth => inline_syscall(
                    libc::SYS_mmap,
                    [0, len, protection as _, flags as _, usize::MAX, 0],
                )
                .unwrap(),
            }
        };
        assert!(addr != 0 && addr != usize::MAX, "out of memory");
        Self { region: Region::new(addr, len), source }
    }

    pub fn all(&self) -> Region {
        self.region
    }

    pub fn part(&self, offset: usize, len: usize) -> Region {
        assert!(offset + len <= self.region.len());
        Region::new(self.region.addr() + offset, len)
    }

    /// With `realloc` or `mremap`, so the block may move.
    pub fn resize(&mut self, len: usize) {
        let old = self.region.addr() as _;
        // SAFETY: the block is ours, and is resized by the family of calls that made it.
        let addr = unsafe {
            match self.source {
                Source::Malloc => libc::realloc(old, len),
                _ => libc::mremap(old, self.region.len(), len, libc::MREMAP_MAYMOVE),
            }
        } as usize;
        assert!(addr != 0 && addr != usize::MAX, "{}", std::io::Error::last_os_error());
        self.region = Region::new(addr, len);
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let (addr, len) = (self.region.addr(), self.region.len());
        // SAFETY: the block is ours, and is freed by the family of calls that made it.
        unsafe {
            match self.source {
                Source::Malloc => libc::free(addr as _),
                Source::Mmap => assert_eq!(libc::munmap(addr as _, len), 0),
                _ => assert_eq!(
                    inline_syscall(libc::SYS_munmap, [addr, len, 0, 0, 0, 0]).unwrap(),
                    0
                ),
            }
        }
    }
}
