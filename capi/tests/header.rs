//! The committed header is what cbindgen makes of the Rust sources. `make header` rewrites it.

use std::path::Path;
use std::{env, fs};

#[test]
fn the_header_matches_the_sources() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    config.after_includes = config.after_includes.map(|macros| {
        macros
            .replace("@MAJOR@", env!("CARGO_PKG_VERSION_MAJOR"))
            .replace("@MINOR@", env!("CARGO_PKG_VERSION_MINOR"))
            .replace("@PATCH@", env!("CARGO_PKG_VERSION_PATCH"))
    });
    let builder = cbindgen::Builder::new().with_config(config);
    let mut generated = Vec::new();
    let bindings = builder.with_src(root.join("src/lib.rs")).generate();
    bindings.unwrap().write(&mut generated);

    let header = root.join("include/pincache.h");
    if env::var_os("REWRITE_HEADER").is_some() {
        fs::write(&header, &generated).unwrap();
    }
    assert!(
        fs::read(&header).unwrap() == generated,
        "capi/include/pincache.h is out of date: run `make header`"
    );
}
