//! Builds and loads `verbs_stand_in.c`, and reads back what it was asked to register.

use std::ffi::{CStr, c_char, c_void};
use std::process::{self, Command};
use std::sync::OnceLock;
use std::sync::atomic::AtomicI32;
use std::{fs, ptr};

use libloading::Library;
use pincache::backend::verbs::{MemoryRegion, Verbs};
use pincache::{Access, Cache, Mode, Region};

use crate::support::required;

/// The stand-in's `struct domain`.
#[repr(C)]
#[derive(Default)]
pub struct Domain {
    pub capacity: AtomicI32,
    pub live: AtomicI32,
    pub register_errno: AtomicI32,
    pub deregister_errno: AtomicI32,
    pub dma_buf_errno: AtomicI32,
}

/// Loads it under the real library's soname, so that the backend finds it instead. Only the `defines`
/// of a process's first call count.
pub fn load(defines: &[&str]) -> Option<&'static Library> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    let build = || {
        required("libibverbs-dev", fs::metadata("/usr/include/infiniband/verbs.h"))?;
        let path = format!("{}/libibverbs-{}.so", env!("CARGO_TARGET_TMPDIR"), process::id());
        let compiled = Command::new("cc")
            .args(["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"])
            .args(["-Wl,-soname,libibverbs.so.1", "-o", &path])
            .args(defines)
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/verbs_stand_in.c"))
            .status();
        assert!(compiled.unwrap().success());
        // SAFETY: the stand-in has no initialisers.
        let library = unsafe { Library::new(&path) }.unwrap();
        fs::remove_file(path).unwrap();
        Some(library)
    };
    LIBRARY.get_or_init(build).as_ref()
}

/// A backend on a new domain with plenty of keys.
pub fn backend() -> Option<(Verbs, &'static Domain)> {
    load(&[])?;
    let domain: &Domain = Box::leak(Box::new(Domain { capacity: 64.into(), ..Domain::default() }));
    // SAFETY: this is a protection domain of the stand-in, and is never freed.
    let verbs = unsafe { Verbs::new(ptr::from_ref(domain).cast_mut().cast()) }.unwrap();
    Some((verbs, domain))
}

/// The range and flags as C sees them, after checking that it sees the same keys.
pub fn describe(region: &MemoryRegion) -> String {
    type Describe = unsafe extern "C" fn(*mut c_void) -> *const c_char;
    // SAFETY: that is the function's type, the region is live, and the text is copied at once.
    let text = unsafe {
        let describe = load(&[]).unwrap().get::<Describe>(b"stand_in_describe\0").unwrap();
        CStr::from_ptr(describe(region.as_ptr())).to_str().unwrap().to_owned()
    };
    let keys = format!("lkey={} rkey={} ", region.lkey(), region.rkey());
    text.strip_prefix(&keys).unwrap_or_else(|| panic!("{text} lacks {keys}")).to_owned()
}

/// Makes a request, and describes the region that it gets.
pub fn registered_as(
    cache: &Cache<Verbs>,
    region: Region,
    access: Access,
    mode: Mode,
) -> Result<String, pincache::Error> {
    // SAFETY: the stand-in's keys reach no memory.
    unsafe { cache.register_raw(region, access, mode) }.map(|held| describe(held.handle()))
}
