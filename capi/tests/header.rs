//! The committed header is what cbindgen makes of the Rust sources. `make generated` rewrites it.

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
    if env::var_os("REWRITE_GENERATED").is_some() {
        fs::write(&header, &generated).unwrap();
    }
    assert!(
        fs::read(&header).unwrap() == generated,
        "capi/include/pincache.h is out of date: run `make generated`"
    );
}

/// `pincache_get_stats` copies the numbers in order, and does not go by name.
#[test]
fn the_statistics_have_the_names_and_the_order_of_the_librarys() {
    let source = include_str!("../src/report.rs");
    let (_, rest) = source.split_once("pub struct pincache_stats {").unwrap();
    let (body, _) = rest.split_once("\n}").unwrap();
    let fields = body.lines().filter_map(|line| line.trim().strip_prefix("pub ")?.split_once(": "));
    let numbers: Vec<String> = fields
        .flat_map(|(name, kind)| match kind {
            "u64," => vec![name.to_owned()],
            "pincache_usage_t," => vec![name.to_owned(), format!("{name}_bytes")],
            _ => panic!("{name} is a {kind}"),
        })
        .collect();
    let expected: Vec<_> = pincache::Stats::default().iter().map(|(name, _)| name).collect();
    assert_eq!(numbers, expected, "give `pincache_stats` a field for each statistic");
}
