#!/usr/bin/env bash
# Runs the hooks beside the real libraries that patch libc, and on other distributions' glibc.
# tests/system/install.sh installs them.
#
# Usage: run.sh [WORD]     runs only the tests whose name contains WORD
set -eu

here=$(cd "$(dirname "$0")" && pwd)
cd "$here/../../.."
# shellcheck source=capi/tests/runner.sh
. capi/tests/runner.sh
# shellcheck source=tests/system/paths.sh
. tests/system/paths.sh

conda=$PINCACHE_CONDA_PREFIX
glibcs=$PINCACHE_GLIBC_PREFIX
work=$(realpath -m "${CARGO_TARGET_DIR:-target}/system-libc")
only=${1:-}
cc=${CC:-cc}

sysroot() {
    echo "$glibcs-$1/x86_64-conda-linux-gnu/sysroot"
}

build() {
    local flags=(-O1 -g -pthread -Wall -Wextra -Werror -Icapi/include -Icapi/tests) archive member oldest
    local library=("$work/prefix/lib/libpincache.a" -lpthread -ldl -lm -lrt -lutil)
    make -s install-lib DESTDIR= PREFIX="$work/prefix"
    archive=$("$cc" -print-file-name=libfabric.a)
    member=$(ar t "$archive" | grep util_mem_hooks)
    ar p "$archive" "$member" >"$work/libfabric_hooks.o"
    "$cc" "${flags[@]}" -DWITH_LIBFABRIC "$here/steps.c" "$work/libfabric_hooks.o" "${library[@]}" -o "$work/steps"

    # What is linked against the oldest glibc runs on them all.
    oldest=$(sysroot "${glibc_versions%% *}")
    "$cc" "${flags[@]}" -c "$here/steps.c" -o "$work/steps.o"
    "$cc" --sysroot="$oldest" -B"$oldest/usr/lib64" -L"$oldest/usr/lib64" -L"$oldest/lib64" \
        -L"$glibcs-${glibc_versions%% *}/lib" "$work/steps.o" "${library[@]}" -o "$work/portable-steps"
}

# steps LIBRARY_PATH STEP...: see steps.c.
steps() {
    LD_LIBRARY_PATH=$1 timeout -k 5 60 "$work/steps" "${@:2}"
}

# on_glibc VERSION STEP...
on_glibc() {
    local libs
    libs=$(sysroot "$1")/lib64
    timeout -k 5 60 "$libs/ld-linux-x86-64.so.2" --library-path "$libs:$glibcs-$1/lib" \
        "$work/portable-steps" "${@:2}"
}

try() {
    [[ $1 != *"$only"* ]] || check "$@"
}

# on_both_rungs NAME RUNNER ARGUMENT STEP...
on_both_rungs() {
    try "$1: ${*:4}" "${@:2}"
    try "$1: no-userfaultfd ${*:4}" "$2" "$3" no-userfaultfd "${@:4}"
}

forget_settings
mkdir -p "$work"
build
try "the control is stale" steps "" unmonitored libfabric
on_both_rungs system steps "" count create count
for version in $glibc_versions; do
    on_both_rungs "glibc $version" on_glibc "$version" count create count
done
for peer in ucx openmpi; do
    for order in "$peer create" "create $peer"; do
        # shellcheck disable=SC2086 # a list of steps
        {
            on_both_rungs system steps "" $order
            on_both_rungs conda steps "$conda/lib" $order
        }
    done
done
try "the control is stale beside MPICH" steps "" mpich unmonitored mpich-stop
on_both_rungs system steps "" mpich create mpich-stop
on_both_rungs system steps "" create mpich mpich-stop
on_both_rungs system steps "" libfabric create libfabric-stop count libfabric libfabric-stop
on_both_rungs system steps "" create libfabric libfabric-stop count
on_both_rungs conda steps "$conda/lib" ucx create libfabric libfabric-stop openmpi
[ "$failures" = 0 ]
