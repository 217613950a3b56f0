#!/bin/sh
# Runs the unit, policy and hook tests for aarch64 under qemu-user, on Debian for x86-64.
#
# The emulator has no io_uring, userfaultfd or seccomp. So the tests run on the rung of hooks
# alone, count registrations instead of moving bytes, and say what they skipped.
#
# Usage: aarch64.sh [arguments of the test binaries]
set -eu
cd "$(dirname "$0")/../.."
# shellcheck source=tests/deep/toolchain.sh
. tests/deep/toolchain.sh

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

if ! command -v qemu-aarch64 >/dev/null || ! command -v aarch64-linux-gnu-gcc >/dev/null ||
    [ ! -e /usr/aarch64-linux-gnu/lib/libc.so ]; then
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
fi
provide_rust_source

# Skips are expected here.
unset CI
export PINTEST_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu" PINTEST_SCALE="${PINTEST_SCALE:-0.1}"
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="$PINTEST_RUNNER"
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
# GLib's slice allocator is not fork-safe, so a threaded QEMU's child can hang before it execs.
export G_SLICE=always-malloc
# QEMU 7.2 aborts when a forked child starts a thread, and itself leaks memory for each thread.
set -- --skip children_and_grandchildren --skip fork_works_while --skip a_child_forked_while \
    --skip thousands_of_threads "$@"
exec cargo test -Zbuild-std --target aarch64-unknown-linux-gnu --target-dir target/aarch64 \
    --package pincache --no-fail-fast --lib --test policy --test monitor -- "$@"
