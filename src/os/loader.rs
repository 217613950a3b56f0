//! What the library asks of the dynamic loader. These take the loader's locks, so only building a cache
//! calls them. Each asks just once, since a forked child can inherit one of those locks held.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// Hooks, the reader and threads that end run this library's code after the last cache has gone, so
/// `dlclose` must keep it.
pub(crate) fn keep_this_library_loaded() {
    static KEPT: AtomicBool = AtomicBool::new(false);
    if KEPT.swap(true, Relaxed) {
        return;
    }
    let mut found = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `found` is read only after dladdr has filled it, and NOLOAD runs no constructor.
    unsafe {
        if libc::dladdr(keep_this_library_loaded as *const c_void, found.as_mut_ptr()) != 0 {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            // It fails for the executable, which stays anyway.
            if libc::dlopen(found.assume_init().dli_fname, flags).is_null() {
                libc::dlerror();
            }
        }
    }
}

/// At least the size of the program's static thread-local storage, which glibc takes out of each stack.
pub(super) fn thread_local_bytes() -> usize {
    unsafe extern "C" fn add(object: *mut libc::dl_phdr_info, _: usize, sum: *mut c_void) -> c_int {
        // SAFETY: the loader describes one object, and passes `sum` on.
        unsafe {
            for index in 0..usize::from((*object).dlpi_phnum) {
                let segment = &*(*object).dlpi_phdr.add(index);
                if segment.p_type == libc::PT_TLS {
                    *sum.cast::<usize>() += (segment.p_memsz + segment.p_align) as usize;
                }
            }
        }
        0
    }

    static BYTES: AtomicUsize = AtomicUsize::new(0);
    let mut sum = BYTES.load(Relaxed);
    if sum == 0 {
        // SAFETY: `add` takes this argument.
        unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut sum).cast()) };
        BYTES.store(sum, Relaxed);
    }
    sum
}
