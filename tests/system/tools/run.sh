#!/usr/bin/env bash
# Runs a program that uses the C library under sanitizers and a debugger.
#
# Usage: run.sh [PREFIX]     tests the library that is installed there, instead of building one
set -eu

here=$(cd "$(dirname "$0")" && pwd)
cd "$here/../../.."
# shellcheck source=capi/tests/runner.sh
. capi/tests/runner.sh

work=$(realpath -m "${CARGO_TARGET_DIR:-target}/system-tools")
prefix=${1:-$work/prefix}
rounds=10000

# build NAME SOURCE FLAG...
build() {
    "${CC:-cc}" -O1 -g -pthread -Wall -Wextra -Werror -I"$prefix/include" -Icapi/tests "${@:3}" \
        "$here/$2" -L"$prefix/lib" -Wl,-rpath,"$prefix/lib" -lpincache -o "$work/$1"
}

# handover NAME MONITOR. ThreadSanitizer cannot start in a widely randomised address space.
handover() {
    timeout -k 5 120 setarch -R "$work/$1" "$2" "$rounds"
}

exits_stale() {
    local status=0
    "$@" || status=$?
    [ "$status" = 3 ]
}

# Each breakpoint stops every thread, the reader among them, while others are inside free() or a purge.
stops_under_gdb() {
    need gdb
    timeout -k 5 60 gdb -nx -batch -return-child-result -ex 'set displaced-stepping off' \
        -ex 'break ring_read_byte' -ex 'ignore 1 100000' -ex run --args "$work/plain" auto 100
}

forget_settings
mkdir -p "$work"
[ $# != 0 ] || make -s install-lib DESTDIR= PREFIX="$prefix"
# Without a quarantine, an address goes straight to the next thread.
export ASAN_OPTIONS=quarantine_size_mb=0
# It cannot see the library's atomics, so it takes what they order for races.
export TSAN_OPTIONS=report_bugs=0
for sanitizer in address thread leak; do
    build "$sanitizer" handover.c -fsanitize="$sanitizer"
    check "$sanitizer sanitizer: the control is stale" exits_stale handover "$sanitizer" external
    check "$sanitizer sanitizer" handover "$sanitizer" auto
    check "$sanitizer sanitizer, hooks alone" handover "$sanitizer" hooks
done
build plain handover.c
check "gdb" stops_under_gdb
build hidden scavenger.c
build go scavenger.c -rdynamic
check "a runtime like Go's: the control is stale" exits_stale "$work/hidden" hooks
check "a runtime like Go's" "$work/go" auto
check "a runtime like Go's, hooks alone" "$work/go" hooks
[ "$failures" = 0 ]
