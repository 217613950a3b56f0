# shellcheck shell=sh
# Sourced, from the repository's root, by the scripts that rebuild the standard library.

# Sanitizers and -Zbuild-std are unstable. This lets the stable compiler use them.
export RUSTC_BOOTSTRAP=1

# Uses the toolchain's own rust-src component, or else conda-forge's package of the same version.
provide_rust_source() {
    library=lib/rustlib/src/rust/library
    [ ! -d "$(rustc --print sysroot)/$library" ] || return 0
    version=$(rustc --version | cut -d ' ' -f 2)
    prefix=${XDG_CACHE_HOME:-$HOME/.cache}/pincache/rust-src-$version
    if [ ! -d "$prefix/$library" ]; then
        tool=$(command -v micromamba || command -v mamba || command -v conda) || {
            echo "The standard library's source is missing: run 'rustup component add rust-src'." >&2
            return 1
        }
        "$tool" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "rust-src=$version"
    fi
    # The only way to point cargo at a source outside the toolchain.
    export __CARGO_TESTS_ONLY_SRC_ROOT="$prefix/$library"
}
