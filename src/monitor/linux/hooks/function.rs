//! Finds libc's wrappers, and their code as it was before anyone patched it.

use std::ffi::{CStr, c_long, c_void};
use std::{mem, ptr};

use super::calls::{HOOKED, PROTECTING};
use crate::Region;
use crate::monitor::linux::process::Process;
use crate::monitor::status::MPROTECT_COPIES;
use crate::os::raw::{self, Fd};

const RTLD_DL_SYMENT: i32 = 1;
/// Functions start at multiples of this, with padding between them.
pub(super) const ALIGNMENT: usize = 16;
/// This much of a library's start holds its headers and its build id.
const IDENTITY_LEN: usize = 1024;

/// One of libc's wrappers.
pub(super) struct Function {
    pub(super) name: &'static CStr,
    /// `None` for `syscall()`, which makes any call.
    pub(super) number: Option<c_long>,
    pub(super) code: Region,
    /// What the program gets under this name, which differs if a library interposes on it.
    pub(super) interposer: usize,
    /// The bytes of [`with_padding`].
    original: Vec<u8>,
}

/// The calls that reach the hooks.
pub(super) fn intercepted() -> impl Iterator<Item = (&'static CStr, c_long)> {
    HOOKED.into_iter().chain(PROTECTING)
}

/// A function and whatever padding it may have on either side.
pub(super) fn with_padding(code: Region) -> Region {
    Region::between(code.addr() - ALIGNMENT, code.end().next_multiple_of(ALIGNMENT))
}

impl Function {
    /// The unpatched bytes from `addr` to the end of the padding.
    pub(super) fn original_from(&self, addr: usize) -> &[u8] {
        &self.original[addr - with_padding(self.code).addr()..]
    }

    /// The bytes that are now at `addr` and after it, up to the end of the padding.
    pub(super) fn current_from(&self, addr: usize) -> impl Iterator<Item = u8> {
        let whole = with_padding(self.code);
        // SAFETY: in libc's text, which stays mapped.
        unsafe { bytes_in(Region::between(addr.max(whole.addr()), whole.end())) }
    }

    /// Whether these bytes are still as libc's file has them.
    pub(super) fn is_unpatched(&self, addr: usize, len: usize) -> bool {
        self.current_from(addr)
            .zip(self.original_from(addr))
            .take(len)
            .all(|(now, was)| now == *was)
    }

    /// Whether a call that goes round this function's hook could replace any page.
    pub(super) fn is_essential(&self) -> bool {
        match self.number {
            Some(libc::SYS_brk) => false,
            Some(libc::SYS_mprotect | libc::SYS_pkey_mprotect) => {
                Process::current().is_some_and(|it| it.observer.status.has(MPROTECT_COPIES))
            }
            _ => true,
        }
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
impl Function {
    /// A `munmap` with no padding around it, for the planner alone: nothing is at `start`.
    pub(super) fn made_up(start: usize, bytes: &[u8]) -> Self {
        let code = Region::new(start, bytes.len());
        let mut original = [&[0xcc; ALIGNMENT], bytes].concat();
        original.resize(with_padding(code).len(), 0xcc);
        Self { name: c"munmap", number: Some(libc::SYS_munmap), code, interposer: start, original }
    }
}

/// # Safety
/// `region` stays readable. Others may be writing it.
unsafe fn bytes_in(region: Region) -> impl Iterator<Item = u8> {
    // SAFETY: the caller's promise.
    (region.addr()..region.end()).map(|addr| unsafe { (addr as *const u8).read_volatile() })
}

/// libc's own definitions, in the order of [`intercepted`], and then `syscall()`.
pub(super) fn locate() -> Result<Vec<Function>, String> {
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
    let wanted = intercepted().map(|(name, number)| (name, Some(number)));
    wanted
        .chain([(c"syscall", None)])
        .filter_map(|(name, number)| match find(libc, name, number) {
            // It came with glibc 2.27.
            None if number == Some(libc::SYS_pkey_mprotect) => None,
            found => Some(found.ok_or_else(|| format!("libc has no function {name:?}"))),
        })
        .collect()
}

fn find(libc: *mut c_void, name: &'static CStr, number: Option<c_long>) -> Option<Function> {
    let mut symbol: *mut c_void = ptr::null_mut();
    // SAFETY: `libc` is a handle. dladdr1 leaves `symbol` null, or points it at a symbol and describes
    // the library, which stays loaded.
    unsafe {
        let mut library: libc::Dl_info = mem::zeroed();
        let addr = libc::dlsym(libc, name.as_ptr());
        libc::dladdr1(addr, &raw mut library, &raw mut symbol, RTLD_DL_SYMENT);
        let len = symbol.cast::<libc::Elf64_Sym>().as_ref()?.st_size as usize;
        let code = (len > 0).then(|| Region::new(addr.expose_provenance(), len))?;
        let whole = with_padding(code);
        // Without the file, a function is recognised only if nobody has patched it yet.
        let original = read_file(&library, whole).unwrap_or_else(|| bytes_in(whole).collect());
        let interposer = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        let interposer = if interposer.is_null() { addr } else { interposer }.expose_provenance();
        Some(Function { name, number, code, interposer, original })
    }
}

/// What a library's file has for `text`, unless an upgrade has replaced the file. In glibc, code is as
/// far from the start in the file as in memory.
///
/// # Safety
/// `library` describes a library that stays loaded.
unsafe fn read_file(library: &libc::Dl_info, text: Region) -> Option<Vec<u8>> {
    let base = library.dli_fbase.expose_provenance();
    // SAFETY: the name is a C string.
    let file = Fd::open(unsafe { CStr::from_ptr(library.dli_fname) }, libc::O_RDONLY).ok()?;
    let read = |region: Region| {
        let mut bytes = vec![0; region.len()];
        let args = [file.0, raw::address_of(&mut bytes[..]), region.len(), region.addr() - base];
        // SAFETY: the kernel writes no more than the buffer's length.
        (unsafe { raw::call(libc::SYS_pread64, args) } == Ok(region.len())).then_some(bytes)
    };
    let identity = Region::new(base, IDENTITY_LEN);
    // SAFETY: a library's first page is mapped.
    read(identity)?.into_iter().eq(unsafe { bytes_in(identity) }).then(|| read(text))?
}
