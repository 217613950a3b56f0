//! libc, and the other libraries in this process that hook its memory calls.

use std::ffi::{CStr, OsStr, c_char};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::{fmt, mem};

use libloading::os::unix::Library;
use nix::libc;
use serde::Serialize;

/// Each with how its file's name begins. MPICH's hooks are UCX's or libfabric's.
const KNOWN: [(&str, &str); 4] = [
    ("UCX", "libucm."),
    ("Open MPI", "libopen-pal."),
    ("MPICH", "libmpich."),
    ("libfabric", "libfabric."),
];
const FUNCTIONS: [&str; 7] = ["mmap", "munmap", "mremap", "madvise", "brk", "shmat", "shmdt"];

#[derive(Serialize)]
pub struct Peers {
    pub loaded: Vec<&'static str>,
    pub patched_functions: Vec<&'static str>,
}

impl Peers {
    /// Call it before the first cache is built, since that patches libc too.
    pub fn find() -> Self {
        let maps = fs::read("/proc/self/maps").unwrap_or_default();
        let maps = String::from_utf8_lossy(&maps);
        let is_mapped = |file| {
            maps.lines().any(|line| line.rsplit('/').next().is_some_and(|it| it.starts_with(file)))
        };
        Self {
            loaded: KNOWN
                .iter()
                .filter(|(_, file)| is_mapped(*file))
                .map(|(name, _)| *name)
                .collect(),
            patched_functions: FUNCTIONS
                .into_iter()
                .filter(|name| is_patched(name) == Some(true))
                .collect(),
        }
    }
}

/// Looked up at run time, since another libc lacks the function.
pub fn glibc_version() -> Option<String> {
    let glibc = glibc()?;
    // SAFETY: this is the function's type, and it returns a static string.
    let version = unsafe {
        CStr::from_ptr(glibc
            .get::<extern "C" fn() -> *const c_char>(b"gnu_get_libc_version")
            .ok()?())
    };
    Some(version.to_string_lossy().into_owned())
}

fn glibc() -> Option<Library> {
    // SAFETY: NOLOAD runs no constructor.
    unsafe { Library::open(Some("libc.so.6"), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()
}

/// Whether the function begins otherwise than in libc's file, where code is as far from the start as in memory.
pub fn is_patched(name: &str) -> Option<bool> {
    // SAFETY: the symbol is only read, as code that stays mapped. dladdr fills `library` if it succeeds.
    let (code, offset, path) = unsafe {
        let start = *glibc()?.get::<*const [u8; 8]>(name.as_bytes()).ok()?;
        let mut library: libc::Dl_info = mem::zeroed();
        if libc::dladdr(start.cast(), &raw mut library) == 0 {
            return None;
        }
        (start.read(), start.addr() - library.dli_fbase.addr(), CStr::from_ptr(library.dli_fname))
    };
    let mut original = [0; 8];
    let file = File::open(OsStr::from_bytes(path.to_bytes())).ok()?;
    file.read_exact_at(&mut original, offset as u64).ok()?;
    Some(code != original)
}

impl fmt::Display for Peers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (loaded, patched) = (self.loaded.join(", "), self.patched_functions.join(", "));
        match (loaded.as_str(), patched.as_str()) {
            ("", "") => write!(f, "none loaded (try yours with LD_PRELOAD)"),
            (_, "") => write!(f, "{loaded} loaded; libc is not patched so far"),
            ("", _) => write!(f, "an unknown library has patched libc's {patched}"),
            _ => write!(f, "{loaded} loaded; libc is patched in {patched}"),
        }
    }
}
