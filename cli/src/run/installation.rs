//! The files that `make install` puts beside this program.

use std::env;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub struct Installation {
    /// The layers, and the C library. A program that links that then shares this copy with them.
    pub libraries: [PathBuf; 2],
    /// The directory of the Open MPI component, if that is installed.
    pub components: Option<PathBuf>,
}

impl Installation {
    pub fn find() -> Result<Self> {
        let program = env::current_exe().context("cannot tell where this program is")?;
        let lib = program.ancestors().nth(2).unwrap_or(Path::new("/")).join("lib");
        let libraries =
            ["pincache/libpincache-run.so", "libpincache.so.0"].map(|name| lib.join(name));
        for library in &libraries {
            ensure!(
                library.is_file(),
                "{} is missing: run `make install PREFIX=dir`, and use dir/bin/pincache",
                library.display()
            );
        }
        ensure!(
            !lib.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)),
            "LD_PRELOAD cannot name a file in {}: install to a path without a space or a colon",
            lib.display()
        );
        let components =
            Some(lib.join("openmpi")).filter(|it| it.join("mca_rcache_pincache.so").is_file());
        Ok(Self { libraries, components })
    }
}
