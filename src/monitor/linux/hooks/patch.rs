//! Writes the patches into libc. They stay for the life of the process.

use std::ffi::c_void;
use std::io;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, mprotect, munmap};

use super::arch;
use super::function::{Function, with_padding};
use super::wrapper::{self, Edit, Wrapper};
use crate::os::raw::{self, Fd};
use crate::{Region, os};

const READ_EXECUTE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_EXEC);
const SEARCH_STEP: usize = 1 << 20;

/// Gives every site a stub, and diverts those that no other library's patch covers.
pub(super) fn install(functions: Vec<Function>, page_size: usize) -> Result<(), String> {
    let _lock = PatchLock::take().map_err(|errno| {
        format!("cannot lock /proc/self/maps: {}", io::Error::from_raw_os_error(errno))
    })?;
    if !wrapper::all().is_empty() {
        return Ok(());
    }

    // The plan is kept before libc is touched, so that a child that is forked during the patch finishes
    // it, and does not take it for another library's.
    let (text, wrappers) = match wrapper::planned() {
        [] => {
            let (wrappers, stub_page) = plan(functions, page_size)?;
            let text = WritableText::covering(&wrappers, page_size)?;
            std::mem::forget(stub_page);
            (text, wrapper::keep_plan(wrappers))
        }
        inherited => (WritableText::covering(inherited, page_size)?, inherited),
    };
    let edits = wrappers.iter().flat_map(|wrapper| &wrapper.sites);
    for Edit { addr, bytes } in edits.filter_map(|site| site.relay.as_ref()) {
        // SAFETY: writable padding, which no thread runs unless it has these bytes already.
        unsafe { (*addr as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }
    // No handler may run into a half-written site on the thread that is writing it.
    os::without_signals(|| {
        for jump in wrappers.iter().flat_map(Wrapper::missing_jumps) {
            // SAFETY: the planner's own jump, whose site is writable and whose stub is in place for good.
            unsafe { arch::write_jump(jump) };
        }
    });
    drop(text);
    wrapper::publish_plan();
    Ok(())
}

/// Chooses the sites and writes their stubs.
fn plan(functions: Vec<Function>, page_size: usize) -> Result<(Vec<Wrapper>, StubPage), String> {
    let stub_page = StubPage::near(functions[0].code.addr(), page_size)?;
    let mut planner = arch::Planner::new(stub_page.0.addr().get());
    let mut wrappers = Vec::new();
    for function in functions {
        let (name, sites) = (function.name, planner.divert(&function).unwrap_or_default());
        let wrapper = Wrapper::new(function, sites);
        if wrapper.sites.is_empty() && wrapper.function.is_essential() {
            return Err(format!("the code of libc's {name:?} is not recognised"));
        }
        if is_taken(&wrapper) {
            return Err(format!("another library has patched libc's {name:?}"));
        }
        wrappers.push(wrapper);
    }
    stub_page.fill(planner.stubs())?;
    Ok((wrappers, stub_page))
}

/// Whether someone is using what we cannot do without: the padding, or the site in `syscall()`. That
/// is how a second copy of this library finds the first.
fn is_taken(wrapper: &Wrapper) -> bool {
    let Wrapper { function, sites, .. } = wrapper;
    let mut relays = sites.iter().filter_map(|site| site.relay.as_ref());
    relays.any(|relay| !function.is_unpatched(relay.addr, relay.bytes.len()))
        || (function.number.is_none() && wrapper.missing_jumps().count() < sites.len())
}

/// Diverts the sites that another library has laid bare by restoring libc's code. That library must not
/// be writing the function. Async-signal-safe.
///
/// It may go on to others on the same page, and if both used `mprotect`, each could make the page
/// read-only under the other's write. A write to `/proc/self/mem` needs no permission changed. It is not
/// certain to be atomic, but nor was the one that has just restored these bytes.
pub(super) fn mend(wrapper: &Wrapper) -> Result<(), i32> {
    for Edit { addr, bytes } in wrapper.missing_jumps() {
        let memory = Fd::open(c"/proc/self/mem", libc::O_WRONLY)?;
        let args = [memory.0, bytes.as_ptr().expose_provenance(), bytes.len(), *addr];
        // SAFETY: the site has its original instruction, and its relay and stub are in place.
        unsafe { raw::call(libc::SYS_pwrite64, args) }?;
    }
    Ok(())
}

/// Another copy of this library shares no variable with us, but does share a file. Without the lock it
/// could make a page read-only again while we write to it.
struct PatchLock(Fd);

impl PatchLock {
    fn take() -> Result<Self, i32> {
        let lock = Self(Fd::open(c"/proc/self/maps", libc::O_RDONLY)?);
        loop {
            match lock.flock(libc::LOCK_EX) {
                Err(libc::EINTR) => {}
                result => return result.map(|_| lock),
            }
        }
    }

    fn flock(&self, operation: i32) -> Result<usize, i32> {
        // SAFETY: it touches no memory.
        unsafe { raw::call(libc::SYS_flock, [self.0.0, operation as usize]) }
    }
}

impl Drop for PatchLock {
    /// Closing would not do, since a child that was forked meanwhile keeps the file open.
    fn drop(&mut self) {
        let _ = self.flock(libc::LOCK_UN);
    }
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

    /// Writes the stubs, and makes them executable.
    fn fill(&self, code: &[u8]) -> Result<(), String> {
        if code.len() > self.1.get() {
            return Err("the stubs do not fit a page".into());
        }
        // SAFETY: the page is ours, writable until now, and large enough.
        unsafe {
            self.0.cast::<u8>().copy_from_nonoverlapping(NonNull::from(code).cast(), code.len());
            arch::sync_instructions(Region::new(self.0.addr().get(), code.len()));
            mprotect(self.0, self.1.get(), READ_EXECUTE)
                .map_err(|error| format!("cannot make code executable: {error}"))?;
        }
        Ok(())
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
    fn covering(wrappers: &[Wrapper], page_size: usize) -> Result<Self, String> {
        let all =
            wrappers.iter().map(|wrapper| with_padding(wrapper.function.code)).reduce(Region::hull);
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
