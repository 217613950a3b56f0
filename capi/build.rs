//! Link options of the shared library.

fn main() {
    // capi.mk installs the library under this name.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libpincache.so.0");
    // Hooks and the userfaultfd reader outlive every cache, so `dlclose` must leave their code.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
