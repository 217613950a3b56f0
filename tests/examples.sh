#!/bin/sh
# Runs the examples, which `cargo test --all-features` has built, and checks what they did.
set -eu
cd "$(dirname "$0")/.."
examples=${CARGO_TARGET_DIR:-target}/debug/examples
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$examples/custom_registrar" | grep -q '^hits=2 misses=6 .* evictions=2 '
"$examples/put_get" | grep -q 'holds: *hello, world'
# With no RDMA device it only says so. The guest's `verbs` suite runs it on Soft-RoCE.
"$examples/verbs_loopback" >"$work/output"
grep -Eq '^48 messages arrived intact|^there is no RDMA device' "$work/output"

head -c 3000000 /dev/urandom >"$work/source"
if "$examples/io_uring_copy" "$work/source" "$work/copy" >"$work/output" 2>&1; then
    cmp "$work/source" "$work/copy"
    "$examples/tokio_rings" >"$work/output"
    if grep -q '^this kernel lacks' "$work/output"; then
        echo "skipped: tokio_rings: $(cat "$work/output")"
        echo "examples: 4 passed, 0 failed, 1 skipped"
    else
        grep -q '^256 blocks came back intact' "$work/output"
        echo "examples: 5 passed, 0 failed"
    fi
elif [ "${CI:-}" != true ] && grep -Eq 'not permitted|not implemented' "$work/output"; then
    echo "skipped: io_uring_copy and tokio_rings need io_uring: $(cat "$work/output")"
    echo "examples: 3 passed, 0 failed, 2 skipped"
else
    cat "$work/output"
    exit 1
fi
