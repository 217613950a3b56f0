#!/bin/sh
# Builds what suite.sh needs, and runs it in the default guest.
set -eu
cd "$(dirname "$0")/../../../.."
. tests/system/paths.sh
tests/system/install.sh packages conda

here=tests/system/guest/component
stage=$(realpath -m "${CARGO_TARGET_DIR:-target}/guest/component")
mpicc=$PINCACHE_CONDA_PREFIX/bin/mpicc
rm -rf "$stage"
make -s install-openmpi MPICC="$mpicc" DESTDIR= PREFIX="$stage"
OMPI_CC=${CC:-cc} "$mpicc" -D_GNU_SOURCE -O2 -Wall -Wextra -Werror -Icapi/tests -Itests/system/host \
    $here/put_rounds.c -o "$stage/put_rounds"
cp $here/suite.sh "$stage"
chmod -R a+rX "$stage"

exec tests/system/guest/boot.sh --share "$stage" --share "$PINCACHE_CONDA_PREFIX" \
    env PINCACHE_CONDA_PREFIX="$PINCACHE_CONDA_PREFIX" "$stage/suite.sh"
