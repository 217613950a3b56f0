#!/bin/sh
# Builds what the named suites of suites.sh need, and runs them in one guest of guests.sh.
# By default they are that guest's own. FILTER goes to the test programs, to pick among their tests.
#
# Usage: [PINCACHE_GUEST=NAME] [FILTER=WORDS] run.sh [SUITE]...
set -eu
cd "$(dirname "$0")/../../.."
. tests/system/paths.sh
. tests/system/guest/guests.sh
tests/system/guest/kernel.sh

cross=
if [ "$architecture" = arm64 ]; then
    . tests/deep/toolchain.sh
    provide_rust_source
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
    cross="-Zbuild-std --target aarch64-unknown-linux-gnu --target-dir ${CARGO_TARGET_DIR:-target}/aarch64"
fi

stage=$(realpath -m "${CARGO_TARGET_DIR:-target}/guest/$PINCACHE_GUEST")
rm -rf "$stage"
mkdir -p "$stage"
cp tests/system/guest/suites.sh "$stage"
cp tests/system/guest/stacks/suites.sh "$stage/stacks.sh"

# Builds one executable with cargo, and copies it to the stage under the name in $1.
stage_executable() {
    name=$1
    shift
    # shellcheck disable=SC2086 # a list of words
    cargo "$@" $cross --message-format json-render-diagnostics >"$stage/artifacts.json"
    cp "$(sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' "$stage/artifacts.json" | tail -n 1)" "$stage/$name"
}

stage_tests() {
    name=$1
    shift
    stage_executable "$name-tests" test --no-run --package pincache "$@"
}

stage_stacks() {
    [ -x "$PINCACHE_CONDA_PREFIX/bin/mpicc" ] || {
        echo "run.sh: no Open MPI in $PINCACHE_CONDA_PREFIX: run tests/system/install.sh" >&2
        exit 1
    }
    [ -d "$stage/prefix" ] || tests/system/guest/stacks/build.sh "$stage"
}

# shellcheck disable=SC2086 # a list of words
[ $# -gt 0 ] || set -- $suites
for suite; do
    case $suite in
    transfers | memlock) stage_executable pincache build --release --package pincache-cli ;;
    verbs)
        stage_executable verbs_loopback build --package pincache --features verbs --example verbs_loopback
        stage_tests verbs --features verbs --test verbs_device
        ;;
    monitors | copying) stage_tests monitor --test monitor ;;
    io_uring)
        stage_tests io_uring --test backend_io_uring
        stage_tests rings --test rings
        stage_tests unit --lib
        ;;
    portable)
        stage_tests policy --test policy
        stage_tests unit --lib
        ;;
    run-verbs | libfabric | ucx | mpi | perftest | more-stacks | hpcc) stage_stacks ;;
    *)
        echo "usage: run.sh [transfers] [verbs] [memlock] [monitors] [copying] [io_uring] [portable]" >&2
        echo "              [run-verbs] [libfabric] [ucx] [mpi] [perftest] [more-stacks] [hpcc]" >&2
        exit 2
        ;;
    esac
done
chmod -R a+rX "$stage"

mkdir -p "$PINCACHE_CONDA_PREFIX"
exec tests/system/guest/boot.sh --share "$stage" --share "$PINCACHE_CONDA_PREFIX" \
    env PINCACHE_CONDA_PREFIX="$PINCACHE_CONDA_PREFIX" FILTER="${FILTER-}" PINTEST_SCALE="${PINTEST_SCALE:-0.002}" \
    "$stage/suites.sh" "$@"
