#!/usr/bin/env bash
# Runs programs that use the C library under MemorySanitizer and beside Go's runtime.
#
# Usage: runtimes.sh [PREFIX]     tests the library that is installed there, instead of building one
set -eu
# shellcheck source=tests/system/tools/common.sh
. "$(dirname "$0")/common.sh"

# So that a report does not hide what happens to the keys.
despite_reports() {
    MSAN_OPTIONS="halt_on_error=0 exitcode=0" "$@"
}

build_go() {
    local source=$here/heap.go headers
    [ -z "$(gofmt -d "$source" | tee /dev/stderr)" ]
    # Go's build cache does not look at these, but does look at the flags.
    headers=$(cat "$here/pinned.h" capi/tests/*.h "$prefix/include/pincache.h" | cksum)
    # The code that cgo generates has unused parameters and variables.
    export CGO_CFLAGS="${cflags[*]} -Wno-unused-parameter -Wno-unused-variable -DHEADERS=${headers%% *}"
    export CGO_ENABLED=1 CGO_LDFLAGS="${ldflags[*]}" GOCACHE=$work/go-cache
    go vet "$source"
    go build -o "$work/heap" "$source"
}

heap() {
    timeout -k 5 120 "$work/heap" "$1"
}

CC=clang build memory handover.c -fsanitize=memory -fsanitize-recover=memory
check "memory sanitizer: the control is stale" exits_stale despite_reports handover memory external
check "memory sanitizer" on hooks+userfaultfd despite_reports handover memory auto
check "memory sanitizer, hooks alone" on hooks despite_reports handover memory hooks
CC=clang build memory-strict handover.c -fsanitize=memory
check "memory sanitizer reports no error" handover memory-strict auto

build_go
check "Go: the control is stale" exits_stale heap external
check "Go" on hooks+userfaultfd heap auto
check "Go, userfaultfd alone" on userfaultfd heap userfaultfd
check "Go, hooks alone" on hooks heap hooks
[ "$failures" = 0 ]
