//! Has the C compiler check Rust declarations against `infiniband/verbs.h`. The library's
//! `tests/verbs_device.rs` uses this file too.

use std::io::Write;
use std::process::{Command, Stdio};

/// Claims, in C, that each field is where Rust puts it. `as` gives C's name of a structure, or its path of a field.
macro_rules! offsets {
    ($($rust:ident $(as $c:ident)? { $($field:ident $(as $path:literal)?),* })*) => {
        [$({
            let name = [$(stringify!($c),)? stringify!($rust)][0];
            vec![$(format!(
                "offsetof(struct {name}, {}) == {}",
                [$($path,)? stringify!($field)][0],
                std::mem::offset_of!($rust, $field),
            )),*]
        }),*].concat()
    };
}

/// Claims that Rust's structures have room for all that libibverbs reads and writes.
macro_rules! sizes {
    ($($structure:ident),*) => {
        [$(format!("sizeof(struct {}) <= {}", stringify!($structure), size_of::<$structure>())),*]
    };
}

macro_rules! constants {
    ($($name:ident)*) => { [$(format!("{} == {}", stringify!($name), $name)),*] };
}

pub(crate) use {constants, offsets, sizes};

pub fn header_agrees(claims: impl IntoIterator<Item = String>, complaints: Stdio) -> bool {
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-include", "infiniband/verbs.h", "-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(complaints)
        .spawn()
        .unwrap();
    for claim in claims {
        writeln!(compiler.stdin.as_ref().unwrap(), "_Static_assert({claim}, \"{claim}\");")
            .unwrap();
    }
    compiler.wait().unwrap().success()
}
