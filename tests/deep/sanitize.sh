#!/bin/sh
# Runs the stress and policy tests under a sanitizer.
#
# Usage: sanitize.sh address|thread [arguments of the test binaries]
set -eu
cd "$(dirname "$0")/../.."
# shellcheck source=tests/deep/toolchain.sh
. tests/deep/toolchain.sh

sanitizer=${1:-}
case $sanitizer in
address)
    build_std=
    # That test leaks on purpose.
    set -- "$@" --skip a_forgotten_guard
    export ASAN_OPTIONS=detect_stack_use_after_return=1
    ;;
thread)
    # It must see the atomics inside the standard library's locks.
    provide_rust_source
    build_std=-Zbuild-std
    export TSAN_OPTIONS=halt_on_error=1
    # libc calls the hooks while a thread starts and ends, when instrumented code cannot run.
    export PINTEST_NO_HOOKS=true
    # It does not see mremap, and takes a moved buffer for the one that another thread had there before.
    export PINTEST_NO_MREMAP=true
    ;;
*)
    echo "usage: sanitize.sh address|thread [arguments of the test binaries]" >&2
    exit 2
    ;;
esac
shift

export RUSTFLAGS="-Zsanitizer=$sanitizer" PINTEST_SANITIZED=true PINTEST_SCALE="${PINTEST_SCALE:-0.25}"
# Naming the target keeps the sanitizer out of build scripts and procedural macros.
exec cargo test $build_std --target "$(rustc --print host-tuple)" --target-dir "target/$sanitizer-sanitizer" \
    --package pincache --no-fail-fast --test stress --test policy -- "$@"
