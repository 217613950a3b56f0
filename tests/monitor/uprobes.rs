//! A tracer puts uprobes on the hooked functions, and takes them away again.
//!
//! The probes are on this process alone, and on a copy of libc that no other process uses.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::FromRawFd;
use std::path::Path;

use crate::peers::{assert_heap_is_never_stale, assert_hooks_work};
use crate::stand_in_peer::WRAPPERS;
use crate::support::rungs::{Stage, WITH_HOOKS};
use crate::support::*;
use crate::symbol;

/// The file that defines a function, and the function's offset in it.
fn place_of(name: &CStr) -> (&'static CStr, usize) {
    // SAFETY: only the function's address is used, and dladdr describes a library that stays loaded.
    unsafe {
        let addr: usize = symbol(name).unwrap();
        let mut library: libc::Dl_info = std::mem::zeroed();
        assert_ne!(libc::dladdr(addr as _, &raw mut library), 0);
        (CStr::from_ptr(library.dli_fname), addr - library.dli_fbase.addr())
    }
}

/// Counts this thread's calls of a function, until it is closed.
fn uprobe(name: &CStr, private_libc: &Path) -> io::Result<File> {
    let kind = fs::read_to_string("/sys/bus/event_source/devices/uprobe/type")?;
    let (file, offset) = place_of(name);
    if Path::new(file.to_str().unwrap()) != private_libc {
        return Err(io::Error::other(format!("{name:?} is in {file:?}")));
    }
    // A `perf_event_attr`: its type and size, and then `config1` and `config2`.
    let mut attributes = [0_u64; 9];
    attributes[0] = kind.trim().parse::<u64>().unwrap() | (size_of_val(&attributes) as u64) << 32;
    attributes[7..].copy_from_slice(&[file.as_ptr() as u64, offset as u64]);
    let args = [attributes.as_ptr() as usize, 0, usize::MAX, usize::MAX, 0, 0];
    // SAFETY: the kernel only reads the attributes, and nobody else owns the descriptor.
    unsafe { Ok(File::from_raw_fd(inline_syscall(libc::SYS_perf_event_open, args)? as i32)) }
}

fn count(mut probe: &File) -> u64 {
    let mut bytes = [0; 8];
    probe.read_exact(&mut bytes).unwrap();
    u64::from_ne_bytes(bytes)
}

fn trace(stage: Stage, tracer_first: bool, private_libc: &Path) -> Option<()> {
    let probe_all = || {
        let names =
            WRAPPERS.map(|wrapper| wrapper.name).into_iter().chain([c"syscall", c"mprotect"]);
        let probes = names.map(|name| uprobe(name, private_libc));
        required("uprobes", probes.collect::<io::Result<Vec<_>>>())
    };
    let early = if tracer_first { Some(probe_all()?) } else { None };
    let cache = stage.cache();
    let probes = early.or_else(probe_all)?;
    assert_hooks_work(stage, &cache, &[]);
    assert_heap_is_never_stale(&cache);
    // The heap's check has called `brk`, and the self-test each of the others.
    assert!(probes.iter().all(|probe| count(probe) > 0), "the tracer went blind");

    drop(probes);
    assert_hooks_work(stage, &cache, &[]);
    assert_heap_is_never_stale(&cache);
    cache.finish();
    Some(())
}

#[test]
fn uprobes_come_and_go_before_and_after_the_patch() {
    // SAFETY: it has no preconditions.
    if unsafe { libc::geteuid() } != 0 {
        return skip("uprobes need root");
    }
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("private-libc");
    let private_libc = directory.join("libc.so.6");
    let loaded = Path::new(place_of(c"remap_file_pages").0.to_str().unwrap());
    if loaded != private_libc {
        fs::create_dir_all(&directory).unwrap();
        _ = fs::remove_file(&private_libc);
        fs::copy(loaded, &private_libc).unwrap();
    }
    for (rung, first) in WITH_HOOKS.into_iter().flat_map(|rung| [(rung, true), (rung, false)]) {
        Child::new(format!("{rung}, tracer first: {first}"))
            .env("LD_LIBRARY_PATH", directory.to_str().unwrap())
            .run(|| _ = Stage::reach(rung).and_then(|stage| trace(stage, first, &private_libc)));
    }
}
