# shellcheck shell=bash
# What run.sh and runtimes.sh share. Sourcing it builds the library, unless $1 names where one is installed.

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
cd "$here/../../.." || exit
# shellcheck source=capi/tests/runner.sh
. capi/tests/runner.sh

work=$(realpath -m "${CARGO_TARGET_DIR:-target}/system-tools")
prefix=${1:-$work/prefix}
cflags=(-O1 -g -pthread -Wall -Wextra -Werror -I"$prefix/include" -I"$PWD/capi/tests")
ldflags=(-L"$prefix/lib" "-Wl,-rpath,$prefix/lib" -lpincache)

# build NAME SOURCE FLAG...
build() {
    "${CC:-cc}" "${cflags[@]}" "${@:3}" "$here/$2" "${ldflags[@]}" -o "$work/$1"
}

# handover NAME MONITOR. ThreadSanitizer and MemorySanitizer cannot start in a widely randomised address space.
handover() {
    timeout -k 5 120 setarch -R "$work/$1" "$2" 10000
}

# exits_with STATUS COMMAND...
exits_with() {
    local status=0
    "${@:2}" || status=$?
    [ "$status" = "$1" ] || { echo "the status is $status, not $1"; return 1; }
}

exits_stale() {
    exits_with 3 "$@"
}

# on RUNG COMMAND...: the command passes, and its cache was on that rung.
on() {
    "${@:2}" | tee "$work/output"
    grep -qxF "on $1" "$work/output"
}

forget_settings
mkdir -p "$work"
[ $# != 0 ] || make -s install-lib DESTDIR= PREFIX="$prefix"
