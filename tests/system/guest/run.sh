#!/bin/sh
# Builds what the named suites of suites.sh need (all by default), and runs them in one guest.
#
# Usage: run.sh [transfers] [memlock] [monitors] [mpi]
set -eu
cd "$(dirname "$0")/../../.."
. tests/system/paths.sh

stage=$(realpath -m "${CARGO_TARGET_DIR:-target}/guest")
rm -rf "$stage"
mkdir -p "$stage"
cp tests/system/guest/suites.sh "$stage"

# Builds one executable with cargo, and copies it to the stage under the name in $1.
stage_executable() {
    name=$1
    shift
    cargo "$@" --message-format json-render-diagnostics >"$stage/artifacts.json"
    cp "$(sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' "$stage/artifacts.json" | tail -n 1)" "$stage/$name"
}

stage_mpi() {
    mpicc=$PINCACHE_CONDA_PREFIX/bin/mpicc
    [ -x "$mpicc" ] || {
        echo "run.sh: no Open MPI in $PINCACHE_CONDA_PREFIX: run tests/system/install.sh" >&2
        exit 1
    }
    OMPI_CC=${CC:-cc} "$mpicc" -O2 -Wall -Wextra -Werror tests/system/guest/put_rounds.c -o "$stage/put_rounds"
    make -s install-openmpi MPICC="$mpicc" DESTDIR= PREFIX="$stage/blind" OPENMPI_CFLAGS=-DPINCACHE_TEST_IGNORE_INVALIDATION
    make -s install-openmpi MPICC="$mpicc" DESTDIR= PREFIX="$stage/component"
}

[ $# -gt 0 ] || set -- transfers memlock monitors mpi
for suite; do
    case $suite in
    transfers | memlock) stage_executable pincache build --release --package pincache-cli ;;
    monitors) stage_executable monitor-tests test --no-run --package pincache --test monitor ;;
    mpi) stage_mpi ;;
    *)
        echo "usage: run.sh [transfers] [memlock] [monitors] [mpi]" >&2
        exit 2
        ;;
    esac
done
chmod -R a+rX "$stage"

mkdir -p "$PINCACHE_CONDA_PREFIX"
exec tests/system/guest/boot.sh --share "$stage" --share "$PINCACHE_CONDA_PREFIX" \
    env PINCACHE_CONDA_PREFIX="$PINCACHE_CONDA_PREFIX" "$stage/suites.sh" "$@"
