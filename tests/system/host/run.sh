#!/usr/bin/env bash
# Runs the C library under libfabric, and the component under both Open MPIs: the system's 4.1, and
# the 5.0 in PINCACHE_CONDA_PREFIX, which also has mpi4py. tests/system/install.sh installs them.
#
# Usage: run.sh [WORD]     runs only the tests whose name contains WORD
set -eu

here=$(cd "$(dirname "$0")" && pwd)
cd "$here/../../.."
# shellcheck source=capi/tests/runner.sh
. capi/tests/runner.sh

conda=${PINCACHE_CONDA_PREFIX:?must name a conda environment with Open MPI 5.0 and mpi4py}
work=$(realpath -m "${CARGO_TARGET_DIR:-target}/system-host")
only=${1:-}
declare -A bin=([4.1]=/usr/bin [5.0]=$conda/bin)
strict=(-O1 -g -pthread -Wall -Wextra -Werror -Icapi/include -Icapi/openmpi -Icapi/tests)
export OMPI_CC=${CC:-cc}

# mpi4py's tests are only in its source distribution.
fetch_mpi4py_tests() {
    local python=$conda/bin/python version
    version=$("$python" -c 'import mpi4py; print(mpi4py.__version__)')
    mpi4py_tests=$work/mpi4py-$version/test
    [ ! -d "$mpi4py_tests" ] || return 0
    "$python" -m pip download --quiet --no-deps --no-binary mpi4py --dest "$work" "mpi4py==$version"
    tar -xzf "$work/mpi4py-$version.tar.gz" -C "$work" "mpi4py-$version/test"
}

build() {
    local series mpicc
    make -s install-lib DESTDIR= PREFIX="$work/prefix"
    for series in 4.1 5.0; do
        mpicc=${bin[$series]}/mpicc
        make -s install-openmpi DESTDIR= MPICC="$mpicc" OPENMPI_CFLAGS=-Werror PREFIX="$work/$series"
        make -s install-openmpi DESTDIR= MPICC="$mpicc" PREFIX="$work/$series/control" \
            OPENMPI_CFLAGS=-DPINCACHE_TEST_IGNORE_INVALIDATION
        "$mpicc" "${strict[@]}" "$here/threads.c" -o "$work/$series/threads"
        "$mpicc" "${strict[@]}" "$here/operations.c" -lopen-pal -o "$work/$series/operations"
        "$mpicc" "${strict[@]}" "$here/operations.c" -lopen-pal -o "$work/$series/pretend-6.0" \
            -DPRETEND_VERSION='"6.0.0"' -rdynamic
    done
}

# on_loopback COMMAND...: runs it in a network namespace that has no other interface.
on_loopback() {
    local unshare=(unshare --net)
    [ "$(id -u)" = 0 ] || unshare+=(--map-root-user)
    "${unshare[@]}" true || { echo "network namespaces are blocked here"; exit 77; }
    PATH=$PATH:/usr/sbin:/sbin timeout -k 5 150 "${unshare[@]}" sh -c 'ip link set lo up && exec "$@"' - "$@"
}

# mpi SERIES MPIRUN_ARGUMENT...: runs with the component, and keeps the output in $work/output.
# $component_prefix picks another build of it, and $rcache another selection.
mpi() {
    local series=$1 path
    path=${component_prefix:-$work/$series}/lib/openmpi
    shift
    [ "$series" = 5.0 ] || path+=:$(/usr/bin/ompi_info --path pkglibdir --parsable | cut -d: -f3)
    FI_PROVIDER=shm on_loopback "${bin[$series]}/mpirun" --allow-run-as-root --oversubscribe --bind-to none \
        -x OMPI_MCA_mca_base_component_path="$path" --mca rcache "${rcache-pincache}" \
        --mca rcache_pincache_print_stats on --mca pml ob1 --mca coll ^ucc --mca accelerator null \
        --mca mpi_yield_when_idle 1 --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo \
        --mca opal_common_ofi_provider_include shm "$@" 2>&1 | tee "$work/output"
}

says() {
    grep -Eq -- "$1" "$work/output" || { echo "the output lacks: $1"; return 1; }
}

# had_hits RANKS: every rank's statistics show that the component was loaded and used.
had_hits() {
    [ "$(grep -Ec 'pincache: hits=[1-9]' "$work/output")" -ge "$1" ] ||
        { echo "fewer than $1 ranks had hits"; return 1; }
}

# scenario SERIES NAME MPIRUN_ARGUMENT...: see operations.c.
scenario() {
    mpi "$1" -n 1 --mca btl self "${@:3}" "$work/$1/operations" "$2"
    says 'scenario passed'
    says 'pincache: hits='
}

never_stale() {
    scenario "$1" stale-rounds
    says 'stale rounds: 0\.'
    says 'pincache: hits=20 '
    component_prefix=$work/$1/control scenario "$1" stale-rounds
    says 'stale rounds: 19\.'
}

# refuses SERIES MESSAGE MPIRUN_ARGUMENT...
refuses() {
    mpi "$1" -n 1 --mca btl self "${@:3}"
    says "rcache pincache: .*$2"
    says 'no cache'
}

stands_aside_unless_selected() {
    rcache=^grdma scenario "$1" stale-rounds
    rcache='' mpi "$1" -n 1 --mca btl self "$work/$1/operations" stale-rounds
    says 'scenario passed'
    ! grep pincache: "$work/output"
}

one_sided=(--mca osc rdma --mca btl "self,tcp,ofi")

thread_multiple() {
    mpi "$1" -n 2 "${one_sided[@]}" "$work/$1/threads"
    had_hits 2
}

netpipe() {
    mpi 4.1 -n 2 --mca btl self,ofi --mca btl_ofi_mode 2 NPopenmpi -i -n 5 -u 1048576 -o "$work/netpipe.out"
    says 'Integrity check passed'
    had_hits 2
    ! grep -i 'integrity check failed' "$work/output"
}

# 5.0 only: on 4.1 these tests crash with the stock cache too.
mpi4py_one_sided() {
    fetch_mpi4py_tests
    mpi 5.0 -n 2 "${one_sided[@]}" "$conda/bin/python" "$mpi4py_tests/main.py" test_rma test_rma_nb test_win
    says '^Ran [1-9][0-9]+ tests'
    had_hits 2
}

layouts_match_the_headers() {
    local gpu
    for gpu in 0 1; do
        /usr/bin/mpicc -Icapi/openmpi -DWITH_GPU_BUFFER_ID=$gpu -fsyntax-only "$here/layout.c"
    done
}

component_exports_one_symbol() {
    [ "$(nm -D --defined-only --just-symbols "$work/4.1/lib/openmpi/mca_rcache_pincache.so")" = \
        mca_rcache_pincache_component ]
}

manual_runs() {
    extract_c_blocks docs/embedding-openmpi.md "$work/manual"
    "${bin[$1]}/mpicc" "${strict[@]}" "$work/manual/1.c" -o "$work/manual/put"
    mpi "$1" -n 2 "${one_sided[@]}" "$work/manual/put"
    had_hits 2
}

# 10 pairs of buffers, each used 20 times. A miss for each shows that every unmap was seen.
libfabric_example() {
    # shellcheck disable=SC2046 # a list of options
    "$OMPI_CC" "${strict[@]}" capi/examples/libfabric.c -o "$work/libfabric" -Wl,-rpath,"$work/prefix/lib" \
        $(PKG_CONFIG_PATH=$work/prefix/lib/pkgconfig pkg-config --cflags --libs pincache libfabric)
    FI_PROVIDER=tcp FI_MR_CACHE_MAX_COUNT=0 on_loopback "$work/libfabric" | tee "$work/output"
    says 'wrong=0 hits=380 misses=20$'
}

# Everything lands under DESTDIR, which appears in no file.
staged_install() {
    local root=$work/stage/opt/pincache
    rm -rf "$work/stage"
    make -s install install-openmpi DESTDIR="$work/stage" PREFIX=/opt/pincache MPICC=/usr/bin/mpicc
    "$root/bin/pincache" --version
    ls -L "$root"/{include/pincache.h,lib/{libpincache.{a,so,so.0},openmpi/mca_rcache_pincache.so}}
    grep -x prefix=/opt/pincache "$root/lib/pkgconfig/pincache.pc"
}

try() {
    [[ $1 != *"$only"* ]] || check "$@"
}

forget_settings
mkdir -p "$work"
build
try "make install with DESTDIR" staged_install
try "libfabric example" libfabric_example
try "layouts match Open MPI's headers" layouts_match_the_headers
try "the component exports one symbol" component_exports_one_symbol
for series in 4.1 5.0; do
    operations=$work/$series/operations
    try "$series: leave-pinned on" scenario $series leave-pinned-on
    try "$series: leave-pinned off" scenario $series leave-pinned-off --mca mpi_leave_pinned 0
    try "$series: named caches" scenario $series named-caches --mca rcache_pincache_max_regions 1
    try "$series: hooks race with finalize" scenario $series finalize-race -x MALLOC_PERTURB_=165
    try "$series: never stale, and the control is" never_stale $series
    try "$series: refuses an unknown layout" refuses $series 'unknown layout: registrations of 20[08] bytes' \
        "$operations" unknown-layout
    try "$series: refuses an unknown version" refuses $series '6\.0\.0 has an unknown layout' \
        "$work/$series/pretend-6.0" stale-rounds
    try "$series: refuses a bad setting" refuses $series plenty \
        --mca rcache_pincache_max_bytes plenty "$operations" stale-rounds
    try "$series: stands aside unless selected" stands_aside_unless_selected $series
    try "$series: MPI_THREAD_MULTIPLE" thread_multiple $series
    try "$series: the manual's program" manual_runs $series
done
try "4.1: NetPIPE's integrity mode" netpipe
try "5.0: mpi4py's one-sided tests" mpi4py_one_sided
[ "$failures" = 0 ]
