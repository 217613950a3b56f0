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
strict=(-D_GNU_SOURCE -O1 -g -pthread -Wall -Wextra -Werror -Icapi/include -Icapi/openmpi -Icapi/tests)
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
    local series mpicc program
    make -s install-lib DESTDIR= PREFIX="$work/prefix"
    for series in 4.1 5.0; do
        mpicc=${bin[$series]}/mpicc
        make -s install-openmpi DESTDIR= MPICC="$mpicc" OPENMPI_CFLAGS=-Werror PREFIX="$work/$series"
        "$mpicc" "${strict[@]}" "$here/threads.c" -o "$work/$series/threads"
        for program in operations staleness accelerator; do
            "$mpicc" "${strict[@]}" "$here/$program.c" -rdynamic -lopen-pal -o "$work/$series/$program"
        done
        "$mpicc" "${strict[@]}" "$here/sharing.c" -lopen-pal -o "$work/$series/sharing" \
            -L"$work/prefix/lib" -Wl,-rpath,"$work/prefix/lib" -lpincache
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

# alone SERIES MPIRUN_ARGUMENT...
alone() {
    mpi "$1" -n 1 --mca btl self "${@:2}"
}

# routes_are PATTERN ROUTE...: see staleness.c, which tries four ways by each.
routes_are() {
    local route
    for route in "${@:2}"; do says "^$route: $1\$"; done
}

never_stale() {
    alone "$1" "$work/$1/staleness"
    routes_are 'stale=0 cached=4' libc syscall inline
    says 'truncate: stale=0 cached=0'
    rcache=grdma alone "$1" "$work/$1/staleness"
    routes_are 'stale=4 cached=4' syscall inline
    says 'truncate: stale=1 '
}

never_stale_without_leave_pinned() {
    local held=(--mca mpi_leave_pinned 0 "$work/$1/staleness" held)
    alone "$1" "${held[@]}"
    routes_are 'stale=0 cached=4' libc syscall inline
    alone "$1" --mca rcache_pincache_monitor external "${held[@]}"
    routes_are 'stale=0 cached=0' libc syscall inline truncate
    alone "$1" --mca mpi_leave_pinned 0 --mca rcache_pincache_leave_pinned on "$work/$1/staleness"
    routes_are 'stale=0 cached=4' libc syscall inline
    rcache=grdma alone "$1" "${held[@]}"
    routes_are 'stale=4 cached=4' libc syscall inline
}

# Open MPI's hook sees neither what mmap nor what mremap puts in the place of other pages.
each_source_works_alone() {
    alone "$1" "$work/$1/staleness" deaf
    routes_are 'stale=0 cached=4' libc syscall inline
    alone "$1" --mca rcache_pincache_monitor external "$work/$1/staleness"
    routes_are 'stale=[0-2] cached=4' libc
    alone "$1" --mca rcache_pincache_monitor external "$work/$1/staleness" deaf
    routes_are 'stale=4 cached=4' libc syscall inline
}

accelerator_memory() {
    alone "$1" "$work/$1/accelerator" rounds
    routes_are 'stale=0 pins=10' flagged unflagged
    alone "$1" "$work/$1/accelerator" constant-id
    routes_are 'stale=9 pins=[01]' flagged unflagged
    alone "$1" --mca rcache_pincache_cache_shared_mappings on "$work/$1/accelerator" unidentified
    routes_are 'stale=0 pins=20' 'no id' 'no range'
    [ "$1" = 5.0 ] || return 0
    routes_are 'stale=0 pins=20' unified
    # 5.0 has no headers here. That grdma can use the stand-in shows that the table's layout is right.
    rcache=grdma alone "$1" "$work/$1/accelerator" rounds
    routes_are 'stale=0 pins=10' flagged
}

hits_take_no_lock() {
    scenario "$1" locks
    says 'locks: 0\.'
    rcache=grdma alone "$1" "$work/$1/operations" locks
    says 'locks: [1-9]'
}

every_setting_is_a_parameter() {
    OMPI_MCA_mca_base_component_path=$work/$1/lib/openmpi \
        "${bin[$1]}/ompi_info" --param rcache pincache --level 9 --parsable >"$work/output"
    # shellcheck disable=SC2016 # Markdown's backquotes
    diff <(sed -n 's/^| `\([a-z_]*\)` |.*| the \(cache\|budget\) |$/\1/p' docs/settings.md | sort) \
        <(sed -n 's/^mca:rcache:pincache:param:rcache_pincache_\([a-z_]*\):value:.*/\1/p' "$work/output" | sort)
    says rcache_pincache_monitor
}

shares_with_the_program() {
    local limited=(-x PINCACHE_PROCESS_BUDGET=on -x PINCACHE_MAX_REGIONS=1)
    alone "$1" "${limited[@]}" "$work/$1/sharing"
    says 'monitor=hooks\+userfaultfd component=0 program=1'
    alone "$1" "${limited[@]}" --mca rcache_pincache_max_regions 5 "$work/$1/sharing"
    says 'monitor=hooks\+userfaultfd component=1 program=1'
}

# from_home COMPONENT MPIRUN_ARGUMENT...: runs a copy of that one file, from ~/.openmpi/components.
from_home() {
    install -D "$1" "$work/home/.openmpi/components/mca_rcache_pincache.so"
    HOME=$work/home on_loopback /usr/bin/mpirun --allow-run-as-root -n 1 --mca rcache pincache \
        --mca pml ob1 --mca btl self --mca oob_tcp_if_include lo "${@:2}" "$work/4.1/operations" hit-once 2>&1 |
        tee "$work/output"
    says 'scenario passed'
}

finds_a_library_or_uses_its_own() {
    local file=lib/openmpi/mca_rcache_pincache.so moved=$work/moved$work/nowhere
    from_home "$work/4.1/$file"
    says "^library: $work/4.1/lib/"

    make -s install-openmpi DESTDIR="$work/moved" PREFIX="$work/nowhere" MPICC=/usr/bin/mpicc
    component_prefix=$moved scenario 4.1 hit-once
    says "^library: $moved/lib/"

    # It stands for an older library, which lacks functions, and for none.
    mkdir -p "$work/older"
    echo 'int pincache_create(void) { return -1; }' | "$OMPI_CC" -shared -fPIC -xc - -o "$work/older/libpincache.so.0"
    from_home "$moved/$file" -x LD_LIBRARY_PATH="$work/older"
    ! grep library: "$work/output" || return 1
    from_home "$moved/$file"
    ! grep "library: $work" "$work/output"
}

# refuses SERIES MESSAGE MPIRUN_ARGUMENT...
refuses() {
    mpi "$1" -n 1 --mca btl self "${@:3}"
    says "rcache pincache: .*$2"
    says 'no cache'
}

stands_aside_unless_selected() {
    rcache=^grdma scenario "$1" hit-once
    rcache='' mpi "$1" -n 1 --mca btl self "$work/$1/operations" hit-once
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
try "the component finds a library, or uses its own" finds_a_library_or_uses_its_own
for series in 4.1 5.0; do
    operations=$work/$series/operations
    try "$series: leave-pinned on" scenario $series leave-pinned-on
    try "$series: leave-pinned off" scenario $series leave-pinned-off --mca mpi_leave_pinned 0
    try "$series: named caches" scenario $series named-caches --mca rcache_pincache_max_regions 1
    try "$series: hooks race with finalize" scenario $series finalize-race -x MALLOC_PERTURB_=165
    try "$series: holds change threads" scenario $series holds-change-threads -x MALLOC_PERTURB_=165
    try "$series: hits take no lock, and grdma's do" hits_take_no_lock $series
    try "$series: never stale, and grdma is" never_stale $series
    try "$series: never stale with leave-pinned off, and grdma is" never_stale_without_leave_pinned $series
    try "$series: each source of unmaps works alone" each_source_works_alone $series
    try "$series: accelerator memory, on a stand-in" accelerator_memory $series
    try "$series: every setting is a parameter" every_setting_is_a_parameter $series
    try "$series: an idle timeout starts the reaper" scenario $series idle-entries-go --mca rcache_pincache_idle_timeout 20ms
    try "$series: shares a monitor and a budget with the program" shares_with_the_program $series
    try "$series: accepts aarch64's mutex" scenario $series hit-once -x PRETEND_MUTEX_SIZE=72
    try "$series: refuses a larger mutex" refuses $series 'mutexes of 80' -x PRETEND_MUTEX_SIZE=80 "$operations" hit-once
    try "$series: refuses an unknown layout" refuses $series 'unknown layout: registrations of 20[08] bytes' \
        "$operations" unknown-layout
    try "$series: refuses an unknown version" refuses $series '6\.0\.0 has an unknown layout' \
        "$work/$series/pretend-6.0" hit-once
    try "$series: refuses a bad setting" refuses $series plenty \
        --mca rcache_pincache_max_bytes plenty "$operations" hit-once
    try "$series: stands aside unless selected" stands_aside_unless_selected $series
    try "$series: MPI_THREAD_MULTIPLE" thread_multiple $series
    try "$series: the manual's program" manual_runs $series
done
try "4.1: NetPIPE's integrity mode" netpipe
try "5.0: mpi4py's one-sided tests" mpi4py_one_sided
[ "$failures" = 0 ]
