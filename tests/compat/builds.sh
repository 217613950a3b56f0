#!/bin/sh
# Checks the configurations that the tests do not build, with warnings denied.
#
# Usage: builds.sh [features] [aarch64]     (both by default)
set -eu
cd "$(dirname "$0")/../.."

# The flag would make cargo rebuild what the other targets have built.
export RUSTFLAGS="-D warnings" CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-target}/builds"

check_features() {
    for feature in "" $(sed -n '/^\[features\]/,/^\[/s/^\([a-z0-9_-]*\) =.*/\1/p' Cargo.toml); do
        echo "features: ${feature:-none}"
        cargo check --quiet --locked --package pincache --no-default-features --features "$feature"
    done
}

# A subshell, since toolchain.sh turns unstable features on.
check_aarch64() (
    target=aarch64-unknown-linux-gnu
    echo "target: $target"
    if [ ! -d "$(rustc --print target-libdir --target $target)" ]; then
        # shellcheck source=tests/deep/toolchain.sh
        . tests/deep/toolchain.sh
        provide_rust_source
        set -- -Zbuild-std
    fi
    cargo check --quiet --locked --target $target --workspace --all-features "$@"
)

[ $# -gt 0 ] || set -- features aarch64
for step; do
    "check_$step"
done
