#!/bin/sh
# Installs pincache into DIRECTORY/prefix, and builds the programs of this folder into DIRECTORY.
#
# Usage: build.sh DIRECTORY
set -eu
out=$1
cd "$(dirname "$0")/../../../.."
. tests/system/paths.sh
conda=$PINCACHE_CONDA_PREFIX
here=tests/system/guest/stacks

make -s install install-openmpi MPICC="$conda/bin/mpicc" DESTDIR= PREFIX="$out/prefix"

# compile NAME SOURCE ARGUMENT...
compile() {
    name=$1 source=$2
    shift 2
    "${CC:-cc}" -O2 -Wall -Wextra -Werror -pthread "$here/$source.c" -o "$out/$name" "$@"
}

for program in verbs_rounds verbs_answers verbs_pressure; do
    compile $program $program -libverbs
done
compile with_library with_library "-I$out/prefix/include" "-L$out/prefix/lib" -lpincache -libverbs
compile with_own_copy with_library "-I$out/prefix/include" "$out/prefix/lib/libpincache.a" -ldl -lm -libverbs
compile fabric_rounds fabric_rounds -lfabric
compile ucx_rounds ucx_rounds -isystem "$conda/include" "-L$conda/lib" "-Wl,-rpath,$conda/lib" -lucp -lucs
compile mpi_rounds mpi_rounds -isystem "$conda/include" "-L$conda/lib" "-Wl,-rpath,$conda/lib" -lmpi

# Under this name the probes get what UCX gets: whole pages, and the union of their rights.
compile libuct_ib.so verbs_answers -shared -fPIC -libverbs
"${CC:-cc}" -o "$out/answers_as_ucx" "-L$out" "-Wl,-rpath,$out" -luct_ib
