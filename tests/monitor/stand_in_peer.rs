//! Takes libc's wrappers over as UCX, Open MPI and libfabric do: with a jump at the start of each.

use std::ffi::{CStr, c_long};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::operations::Route;
use crate::support::{inline_syscall, page_size};
use crate::symbol;

/// How many calls its replacements have seen.
pub static CALLS: AtomicUsize = AtomicUsize::new(0);

type Replacement = extern "C" fn(usize, usize, usize, usize, usize, usize) -> isize;

#[derive(Clone, Copy)]
pub struct Wrapper {
    pub name: &'static CStr,
    /// One that ends in libc's `syscall()`, and one that ends in an instruction of its own.
    replacements: [Replacement; 2],
}

const fn wrapper<const NUMBER: c_long>(name: &'static CStr) -> Wrapper {
    Wrapper { name, replacements: [replacement::<NUMBER, false>, replacement::<NUMBER, true>] }
}

pub const MUNMAP: Wrapper = wrapper::<{ libc::SYS_munmap }>(c"munmap");
pub const MADVISE: Wrapper = wrapper::<{ libc::SYS_madvise }>(c"madvise");
pub const BRK: Wrapper = wrapper::<{ libc::SYS_brk }>(c"brk");
pub const SHMDT: Wrapper = wrapper::<{ libc::SYS_shmdt }>(c"shmdt");
pub const WRAPPERS: [Wrapper; 8] = [
    MUNMAP,
    MADVISE,
    BRK,
    wrapper::<{ libc::SYS_mmap }>(c"mmap"),
    wrapper::<{ libc::SYS_mremap }>(c"mremap"),
    wrapper::<{ libc::SYS_shmat }>(c"shmat"),
    SHMDT,
    wrapper::<{ libc::SYS_remap_file_pages }>(c"remap_file_pages"),
];

unsafe extern "C" {
    safe static __curbrk: AtomicUsize;
    #[cfg(target_arch = "aarch64")]
    fn __clear_cache(start: usize, end: usize);
}

extern "C" fn replacement<const NUMBER: c_long, const INLINE: bool>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> isize {
    CALLS.fetch_add(1, SeqCst);
    let route = if INLINE { Route::Inline } else { Route::Syscall };
    match route.call(NUMBER, &[a, b, c, d, e, f]) {
        Ok(end) if NUMBER == libc::SYS_brk => {
            __curbrk.store(end, SeqCst);
            -isize::from(end < a)
        }
        Ok(result) => result as isize,
        Err(error) => {
            // SAFETY: this thread's `errno`.
            unsafe { *libc::__errno_location() = error.raw_os_error().unwrap() };
            -1
        }
    }
}

fn jump_to(target: usize) -> Vec<u8> {
    let target = target.to_le_bytes();
    if cfg!(target_arch = "x86_64") {
        [&[0x49, 0xbb][..], &target, &[0x41, 0xff, 0xe3]].concat() // movabs $target, %r11; jmp *%r11
    } else {
        [&[0x50, 0, 0, 0x58, 0, 0x02, 0x1f, 0xd6][..], &target].concat() // ldr x16, target; br x16
    }
}

/// The bytes that a patch has overwritten.
pub struct Patch {
    addr: usize,
    saved: Vec<u8>,
    protect: Route,
}

impl Wrapper {
    pub fn addr(self) -> usize {
        // SAFETY: only the address is used.
        unsafe { symbol(self.name) }.unwrap()
    }

    /// From now on its calls reach the kernel by `route`.
    pub fn patch(self, route: Route) -> Patch {
        self.patch_protecting_by(route, Route::Wrapper)
    }

    /// `protect` is the route of the `mprotect` calls that make libc's code writable.
    pub fn patch_protecting_by(self, route: Route, protect: Route) -> Patch {
        let jump = jump_to(self.replacements[usize::from(route == Route::Inline)] as usize);
        self.patch_with(jump, protect)
    }

    /// Like [`Self::patch`], but its jump leads to a second one, in a new page at `stop`.
    #[cfg(target_arch = "x86_64")]
    pub fn patch_by_way_of(self, stop: usize) -> Patch {
        let onward = jump_to(self.replacements[0] as usize);
        let access = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: the page is new, and has room for the jump.
        unsafe {
            let page = libc::mmap(stop as _, page_size(), access, flags, -1, 0);
            assert_eq!(page.addr(), stop);
            page.cast::<u8>().copy_from(onward.as_ptr(), onward.len());
        }
        self.patch_with(jump_to(stop), Route::Wrapper)
    }

    fn patch_with(self, jump: Vec<u8>, protect: Route) -> Patch {
        let mut patch = Patch { addr: self.addr(), saved: jump, protect };
        patch.toggle();
        patch
    }
}

/// From now on libc's `mprotect` is `replacement`.
pub fn replace_mprotect(replacement: extern "C" fn(usize, usize, i32) -> i32) {
    let mprotect = wrapper::<{ libc::SYS_mprotect }>(c"mprotect");
    mprotect.patch_with(jump_to(replacement as usize), Route::Inline);
}

impl Patch {
    /// Restores what was there, or patches again. No other thread may be calling the wrapper.
    pub fn toggle(&mut self) {
        self.toggle_pausing(|| ());
    }

    /// Runs `pause` just before and just after the write, with libc's code writable.
    pub fn toggle_pausing(&mut self, pause: impl Fn()) {
        let (start, len) = (self.addr & !(page_size() - 1), self.saved.len());
        let span = self.addr + len - start;
        // SAFETY: libc's text stays executable, and is writable for the swap.
        unsafe {
            let protect = |also: i32| {
                let access = libc::PROT_READ | libc::PROT_EXEC | also;
                if self.protect == Route::Inline {
                    inline_syscall(libc::SYS_mprotect, [start, span, access as _, 0, 0, 0])
                        .unwrap();
                } else {
                    assert_eq!(libc::mprotect(start as _, span, access), 0);
                }
            };
            protect(libc::PROT_WRITE);
            pause();
            std::ptr::swap_nonoverlapping(self.addr as *mut u8, self.saved.as_mut_ptr(), len);
            #[cfg(target_arch = "aarch64")]
            __clear_cache(self.addr, self.addr + len);
            pause();
            protect(0);
        }
    }
}
