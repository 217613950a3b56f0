//! Never stale, on each rung of the monitor ladder, and harmless to the program.
//!
//! Monitors belong to the process and stay once started, so every test here runs in processes
//! of its own. A lower rung is reached by blocking the facility with seccomp.
#![cfg(feature = "io-uring")]

#[path = "../support/mod.rs"]
mod support;

mod address_reuse;
mod allocators;
mod churn;
mod descriptors;
mod explaining;
mod forking;
mod host_program;
mod kinds_of_memory;
mod ladder;
mod loader_and_heap;
mod old_kernels;
mod operations;
mod parted;
mod peers;
mod reader;
mod replaced_pages;
mod shared_anonymous;
mod sharing;
mod signals_and_threads;
mod stand_in_peer;
mod ucx;
mod unhooked_memory;
mod uprobes;
mod vouching;
mod watch_extent;

use std::ffi::CStr;

/// A function of some loaded library.
///
/// # Safety
/// `F` must be a function pointer of the right type.
unsafe fn symbol<F: Copy>(name: &CStr) -> Result<F, String> {
    // SAFETY: `name` is a C string, and the caller vouches for the type.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        if address.is_null() {
            Err(format!("no symbol {name:?}"))
        } else {
            Ok(std::mem::transmute_copy(&address))
        }
    }
}

fn load_library(name: &CStr) -> Result<*mut libc::c_void, String> {
    // SAFETY: the tests load only system libraries with ordinary initialisers.
    let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) };
    if library.is_null() { Err(format!("cannot load {name:?}")) } else { Ok(library) }
}
