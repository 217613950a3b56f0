//! Finds libc's wrappers and patches them: once, all or none, and for the life of the process.

use std::ffi::{CStr, c_long, c_void};
use std::fs::File;
use std::mem::MaybeUninit;
use std::num::NonZeroUsize;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::AtomicU64;

use nix::fcntl::{Flock, FlockArg};
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, mprotect, munmap};

use super::arch;
use super::calls::HOOKED;
use crate::monitor::fast_path::PatchCanary;
use crate::monitor::linux::canaries;
use crate::{Region, os};

const RTLD_DL_SYMENT: i32 = 1;
const READ_EXECUTE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_EXEC);
const SEARCH_STEP: usize = 1 << 20;

/// One of libc's wrappers.
pub(crate) struct Function {
    name: &'static CStr,
    /// `None` for `syscall()`, which makes any call.
    number: Option<c_long>,
    code: Region,
}

/// An instruction that is to become a jump.
struct Site {
    addr: usize,
    number: Option<c_long>,
}

/// libc's own definitions, whatever interposes on them.
pub(crate) fn locate() -> Result<Vec<Function>, String> {
    // SAFETY: NOLOAD runs no constructor, and libc is never unloaded.
    let libc = unsafe { libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    if libc.is_null() {
        return Err("libc.so.6 is not loaded".into());
    }
    let mut namespace: c_long = 0;
    // SAFETY: this request writes one `Lmid_t`.
    unsafe { libc::dlinfo(libc, libc::RTLD_DI_LMID, (&raw mut namespace).cast()) };
    if namespace != libc::LM_ID_BASE {
        return Err("this library was loaded with dlmopen, and has a libc of its own".into());
    }
    let wanted =
        HOOKED.iter().map(|&(name, number)| (name, Some(number))).chain([(c"syscall", None)]);
    wanted
        .map(|(name, number)| {
            let code =
                code_of(libc, name).ok_or_else(|| format!("libc has no function {name:?}"))?;
            Ok(Function { name, number, code })
        })
        .collect()
}

fn code_of(library: *mut c_void, name: &CStr) -> Option<Region> {
    let mut symbol: *mut c_void = ptr::null_mut();
    // SAFETY: `library` is a handle, and dladdr1 leaves `symbol` null or points it at a symbol.
    unsafe {
        let addr = libc::dlsym(library, name.as_ptr());
        libc::dladdr1(addr, MaybeUninit::uninit().as_mut_ptr(), &raw mut symbol, RTLD_DL_SYMENT);
        let len = symbol.cast::<libc::Elf64_Sym>().as_ref()?.st_size as usize;
        (len > 0).then(|| Region::new(addr.expose_provenance(), len))
    }
}

pub(crate) fn install(functions: &[Function], page_size: usize) -> Result<(), String> {
    // Another copy of this library shares no variable with us, but does share this file. Without the
    // lock it could make a page read-only again while we write to it.
    let maps = File::open("/proc/self/maps")
        .map_err(|error| format!("cannot open /proc/self/maps: {error}"))?;
    let _lock = Flock::lock(maps, FlockArg::LockExclusive)
        .map_err(|(_, error)| format!("cannot lock: {error}"))?;
    if !canaries::all().is_empty() {
        return Ok(());
    }

    let mut sites = Vec::new();
    for function in functions {
        sites.extend(recognise(function)?);
    }
    let stubs = StubPage::near(sites[0].addr, page_size)?;
    let jumps = stubs.fill(&sites)?;
    let text = WritableText::covering(&sites, page_size)?;
    // No handler may run into a half-written site on the thread that is writing it.
    os::without_signals(|| {
        for (site, jump) in sites.iter().zip(&jumps) {
            // SAFETY: the site was recognised and is writable, and its stub is in place for good.
            unsafe { arch::write_jump(site.addr, *jump) };
        }
    });
    std::mem::forget(stubs);
    drop(text);

    let first_word = |function: &Function| {
        // SAFETY: aligned, and in libc's text, which stays mapped. It is only loaded, with `Relaxed`.
        PatchCanary::over(unsafe { AtomicU64::from_ptr((function.code.addr() & !7) as *mut u64) })
    };
    canaries::publish(functions.iter().map(first_word).collect());
    Ok(())
}

fn recognise(function: &Function) -> Result<Vec<Site>, String> {
    let Function { name, number, code } = *function;
    // SAFETY: the symbol's extent, in libc's text.
    let bytes = unsafe { slice::from_raw_parts(code.addr() as *const u8, code.len()) };
    if arch::begins_with_jump(bytes) {
        return Err(format!("another library has patched libc's {name:?}"));
    }
    let site_at = |offset: usize| {
        let addr = code.addr() + offset;
        arch::can_write_jump(addr).then_some(Site { addr, number })
    };
    let sites: Option<Vec<Site>> = arch::sites(bytes, number).into_iter().map(site_at).collect();
    sites
        .filter(|sites| !sites.is_empty())
        .ok_or_else(|| format!("the code of libc's {name:?} is not recognised"))
}

/// A page for the stubs, unmapped again if it is dropped.
struct StubPage(NonNull<c_void>, NonZeroUsize);

impl StubPage {
    /// Tries where the kernel likes, and then ever further from `target` on both sides.
    fn near(target: usize, page_size: usize) -> Result<Self, String> {
        let reach = arch::JUMP_REACH / 2;
        let base = target & !(SEARCH_STEP - 1);
        let distances = (SEARCH_STEP..reach).step_by(SEARCH_STEP);
        let hints = distances.flat_map(|distance| [base.wrapping_sub(distance), base + distance]);
        let len = NonZeroUsize::new(page_size).ok_or("the page size is unknown")?;
        let map = |hint| {
            let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
            // SAFETY: without MAP_FIXED this replaces nothing.
            unsafe { mmap_anonymous(NonZeroUsize::new(hint), len, access, MapFlags::MAP_PRIVATE) }
                .ok()
        };
        let mut pages = [0].into_iter().chain(hints).filter_map(map).map(|page| Self(page, len));
        pages
            .find(|page| page.0.addr().get().abs_diff(target) < reach)
            .ok_or("no page is free near libc".into())
    }

    /// Writes the stubs, makes them executable, and returns the jump to each.
    fn fill(&self, sites: &[Site]) -> Result<Vec<arch::Jump>, String> {
        let mut code = Vec::new();
        let mut jumps = Vec::new();
        for site in sites {
            let stub = self.0.addr().get() + code.len();
            jumps.push(arch::jump(site.addr, stub));
            code.extend(arch::stub(stub, site.addr, site.number));
        }
        if code.len() > self.1.get() {
            return Err("the stubs do not fit a page".into());
        }
        // SAFETY: the page is ours, writable until now, and large enough.
        unsafe {
            self.0
                .cast::<u8>()
                .copy_from_nonoverlapping(NonNull::from(&code[..]).cast(), code.len());
            arch::sync_instructions(Region::new(self.0.addr().get(), code.len()));
            mprotect(self.0, self.1.get(), READ_EXECUTE)
                .map_err(|error| format!("cannot make code executable: {error}"))?;
        }
        Ok(jumps)
    }
}

impl Drop for StubPage {
    fn drop(&mut self) {
        // SAFETY: nothing jumps here yet.
        let _ = unsafe { munmap(self.0, self.1.get()) };
    }
}

/// The part of libc's text that has the sites. It stays executable, since other threads run in it.
struct WritableText(NonNull<c_void>, usize);

impl WritableText {
    fn covering(sites: &[Site], page_size: usize) -> Result<Self, String> {
        let all = sites
            .iter()
            .map(|site| Region::new(site.addr, size_of::<arch::Jump>()))
            .reduce(Region::hull);
        let pages =
            all.and_then(|all| all.whole_pages(page_size)).ok_or("there is nothing to patch")?;
        let start = NonNull::new(pages.addr() as *mut c_void).ok_or("libc is at address zero")?;
        // SAFETY: this only adds a permission.
        unsafe { mprotect(start, pages.len(), READ_EXECUTE | ProtFlags::PROT_WRITE) }
            .map_err(|error| format!("cannot make libc's code writable: {error}"))?;
        Ok(Self(start, pages.len()))
    }
}

impl Drop for WritableText {
    fn drop(&mut self) {
        // SAFETY: this restores the permissions of program text.
        let _ = unsafe { mprotect(self.0, self.1, READ_EXECUTE) };
    }
}
